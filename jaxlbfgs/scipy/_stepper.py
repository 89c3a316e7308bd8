"""The transition for a NumPy caller: float64, and one dispatch for each evaluation.

A dispatch costs time for every array that goes in or out, so all the small arrays of the state travel as one,
and so do the gradient and value, and the next trial and counts. `python -m benchmarks.scipy_adapter` times it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method import access
from jaxlbfgs._method.lifecycle import reopen
from jaxlbfgs._method.state import State
from jaxlbfgs._method.transition import transition
from jaxlbfgs._problem.start import start

SMALL_ARRAY = 512  # Up to this size, copying an array costs less than handing it over on its own.
ALIGNMENT = 64  # bytes. XLA reads an array that starts on such a boundary without copying it.

# A compilation takes as long as thousands of small solves. So a small problem gets idle unknowns, up to a
# power of two, and infinite bounds if it has none: problems of similar size then share their programs.
LEAST_PADDED, MOST_PADDED = 8, 128

Bounds = tuple[np.ndarray, np.ndarray]
Packed = tuple[jax.Array, list[jax.Array]]


class Reply(NamedTuple):
    trial: np.ndarray  # read-only
    status: int
    iterations: int


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """The caller's settings, and any trace that it is in, are for its objective. The state holds NaN and infinity."""
    with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False), jax.core.eval_context():
        yield


class Stepper:
    """One solve, whose first evaluation is at `x0`. `limits` holds tolerances and budgets, named as in `run`.

    The gradients are `exact` unless they come from differences.
    """

    def __init__(
        self, x0: np.ndarray, bounds: Bounds | None, memory: int | None, limits: dict[str, float], exact: bool
    ):
        self._n = self._size = n = x0.size
        if n <= MOST_PADDED:
            self._size = max(LEAST_PADDED, 1 << (n - 1).bit_length())
            lower, upper = bounds or (-np.inf, np.inf)
            x0, bounds = self._pad(x0, 0), (self._pad(lower, -np.inf), self._pad(upper, np.inf))
        spare = np.zeros(self._size + 2 + ALIGNMENT // 8)
        self._evaluation = spare[-spare.ctypes.data % ALIGNMENT // 8 :][: self._size + 2]
        self._evaluation[-1] = exact
        with _own_settings():
            begin, self._advance, self._again = _programs(self._size, bounds is not None, memory, tuple(limits))
            self._state = begin(x0, bounds, np.array(list(limits.values()), float))

    def _pad(self, values: Any, fill: float) -> np.ndarray:
        padded = np.full(self._size, fill, float)
        padded[: self._n] = values
        return padded

    def tell(self, value: float, grad: np.ndarray) -> Reply:
        self._evaluation[: self._n], self._evaluation[-2] = grad, value
        with _own_settings():
            self._state, output = self._advance(self._state, self._evaluation)
        reply = np.asarray(output)  # This waits for the program, after which its input can be refilled.
        return Reply(reply[: self._n], int(reply[-2]), int(reply[-1]))

    def reopen(self) -> None:
        """The next `tell` gives a better value and gradient at the iterate."""
        with _own_settings():
            self._state = self._again(self._state)


@functools.lru_cache(maxsize=64)
def _programs(size: int, bounded: bool, memory: int | None, names: tuple[str, ...]) -> tuple[Callable[..., Any], ...]:
    def first_state(x0: jax.Array, bounds: Any, limits: jax.Array) -> State:
        options: Any = dict(zip(names, limits, strict=True))
        return start(x0, bounds=bounds, memory=memory, **options)

    vector, limits = jax.ShapeDtypeStruct((size,), float), jax.ShapeDtypeStruct((len(names),), float)
    shapes, tree = jax.tree.flatten(jax.eval_shape(first_state, vector, (vector, vector) if bounded else None, limits))
    ends = list(itertools.accumulate(like.size for like in shapes if like.size <= SMALL_ARRAY))

    def pack(state: State) -> Packed:
        leaves = jax.tree.leaves(state)
        small = [leaf.astype(float).ravel() for leaf in leaves if leaf.size <= SMALL_ARRAY]
        return jnp.concatenate(small), [leaf for leaf in leaves if leaf.size > SMALL_ARRAY]

    def unpack(packed: Packed) -> State:
        small, large = iter(jnp.split(packed[0], ends[:-1])), iter(packed[1])
        leaves = [
            next(small).reshape(like.shape).astype(like.dtype) if like.size <= SMALL_ARRAY else next(large)
            for like in shapes
        ]
        return jax.tree.unflatten(tree, leaves)

    def advance(packed: Packed, evaluation: jax.Array) -> tuple[Packed, jax.Array]:
        state = unpack(packed)
        layout = state.problem.layout
        g, value = layout.pack_gradient([evaluation[:-2]]), evaluation[-2]
        state = transition(state, value, g, state.aux)
        counts = jnp.stack([access.summary(state).status, access.summary(state).iterations]).astype(float)
        return pack(state), jnp.concatenate([*layout.unpack(access.next_point(state)), counts])

    def again(packed: Packed) -> Packed:
        state = unpack(packed)
        return pack(reopen(state, state.x))

    begin = jax.jit(lambda *inputs: pack(first_state(*inputs)))
    return begin, jax.jit(advance, donate_argnums=0), jax.jit(again, donate_argnums=0)
