"""The transition for a NumPy caller: float64 on the CPU, and one dispatch for each evaluation.

A dispatch costs time for every array that goes in or out, so all the small arrays of the state travel as one,
and so do the gradient and value, and the next trial and counts. `python -m benchmarks.scipy_adapter` times it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method import access
from jaxlbfgs._method.findings import Findings
from jaxlbfgs._method.lifecycle import give_up_search, reopen, with_problem, with_start_of
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.transition import transition
from jaxlbfgs._problem.start import start
from jaxlbfgs._vectors.vector import Vector, each

SMALL_ARRAY = 512  # Up to this size, copying an array costs less than handing it over on its own.
ALIGNMENT = 64  # bytes. XLA reads an array that starts on such a boundary without copying it.

# A compilation takes as long as thousands of small solves. So a small problem gets infinite bounds if it has none,
# and idle unknowns up to a power of two, which equal bounds hold: problems of similar size then share their programs.
LEAST_PADDED, MOST_PADDED = 8, 128

Bounds = tuple[np.ndarray, np.ndarray]
Packed = tuple[jax.Array, list[jax.Array]]


class Reply(NamedTuple):
    trial: np.ndarray  # read-only
    status: Status
    iterations: int
    is_checking: bool
    retries: int  # in the descent's line search


class Programs(NamedTuple):
    begin: Callable[..., Packed]
    advance: Callable[[Packed, np.ndarray, str], tuple[Packed, jax.Array]]
    reopen: Callable[[Packed], Packed]
    give_up_search: Callable[[Packed], Packed]
    findings: Callable[[Packed], Findings]


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """The caller's settings, and any trace that it is in, are for its objective. The state holds NaN and infinity."""
    cpu = jax.default_device(_cpu())
    with cpu, jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False), jax.core.eval_context():
        yield


@functools.cache
def _cpu() -> Any:
    """An accelerator may lack float64, and every evaluation would have to travel there and back."""
    return jax.local_devices(backend="cpu")[0]


class Stepper:
    """One solve, whose first evaluation is at `x0`. `limits` holds tolerances and budgets, named as in `run`."""

    def __init__(self, x0: np.ndarray, bounds: Bounds | None, memory: int | None, limits: dict[str, float]):
        self.precision = "float64"  # of the values, from which the solver takes its tolerances
        self._n = self._size = n = x0.size
        if n <= MOST_PADDED:
            self._size = max(LEAST_PADDED, 1 << (n - 1).bit_length())
            lower, upper = bounds or (-np.inf, np.inf)
            x0, bounds = self._pad(x0), (self._pad(lower), self._pad(upper))
        spare = np.zeros(self._size + 1 + ALIGNMENT // 8)
        self._evaluation = spare[-spare.ctypes.data % ALIGNMENT // 8 :][: self._size + 1]
        with _own_settings():
            self._programs = _programs(self._size, bounds is not None, memory, tuple(limits))
            self._state = self._programs.begin(x0, bounds, np.array(list(limits.values()), float))

    def _pad(self, values: Any) -> np.ndarray:
        padded = np.zeros(self._size)
        padded[: self._n] = values
        return padded

    def tell(self, value: float, grad: np.ndarray) -> Reply:
        self._evaluation[: self._n], self._evaluation[-1] = grad, value
        with _own_settings():
            self._state, output = self._programs.advance(self._state, self._evaluation, self.precision)
        reply = np.asarray(output)  # This waits for the program, after which its input can be refilled.
        status, iterations, is_checking, retries = map(int, reply[self._size :].tolist())
        return Reply(reply[: self._n], Status(status), iterations, bool(is_checking), retries)

    def reopen(self) -> None:
        """The next `tell` gives a better value and gradient at the iterate."""
        with _own_settings():
            self._state = self._programs.reopen(self._state)

    def give_up_search(self) -> None:
        """The next `tell` repeats the value and gradient at the iterate, in place of those at the trial."""
        with _own_settings():
            self._state = self._programs.give_up_search(self._state)

    def findings(self) -> Findings:
        """What the latest check measured, in NumPy scalars."""
        with _own_settings():
            return jax.device_get(self._programs.findings(self._state))


def _without_ftol_on_a_slope(state: State, value: jax.Array, g: Vector) -> State:
    """Among mixed units one slow step meets `ftol` far from the minimum. So on a slope, only the check may use it.

    Near a minimum the slope is about the square root of what is left to gain, so a cube root is a loose test.
    """
    problem, x, ftol = state.problem, access.next_point(state), state.problem.limits.ftol
    if ftol is None:
        return state
    slope = each(lambda g, x: g * jnp.maximum(jnp.abs(x), 1), problem.box.reduce(x, g), x).max_abs()
    applies = access.is_checking(state) | (slope <= jnp.cbrt(ftol) * jnp.maximum(jnp.abs(value), 1))
    return with_problem(state, replace(problem, limits=problem.limits._replace(ftol=jnp.where(applies, ftol, 0))))


@functools.lru_cache(maxsize=64)
def _programs(size: int, bounded: bool, memory: int | None, names: tuple[str, ...]) -> Programs:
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

    def advance(packed: Packed, evaluation: jax.Array, precision: str) -> tuple[Packed, jax.Array]:
        state = unpack(packed)
        layout = state.problem.layout
        g, value = layout.pack_gradient([evaluation[:-1]]), evaluation[-1].astype(precision)
        moved = transition(_without_ftol_on_a_slope(state, value, g), value, g, state.aux)
        state = with_start_of(with_problem(moved, state.problem), state)
        now = access.summary(state)
        counts = jnp.array([now.status, now.iterations, access.is_checking(state), access.retries(state)], float)
        return pack(state), jnp.concatenate([*layout.unpack(access.next_point(state)), counts])

    def changing(change: Callable[[State], State]) -> Callable[[Packed], Packed]:
        return jax.jit(lambda packed: pack(change(unpack(packed))), donate_argnums=0)

    return Programs(
        begin=jax.jit(lambda *inputs: pack(first_state(*inputs))),
        advance=jax.jit(advance, static_argnums=2, donate_argnums=0),
        reopen=changing(lambda state: reopen(state, state.x)),
        give_up_search=changing(give_up_search),
        findings=jax.jit(lambda packed: access.findings(unpack(packed))),
    )
