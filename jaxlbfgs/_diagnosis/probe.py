"""Evaluate the objective from the host, at any points around one that is under examination.

Points, directions and gradients are flat float64 NumPy arrays with one entry for each real unknown, so that
the arithmetic on them adds no rounding to that of the objective.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._ask_tell import ask
from jaxlbfgs._method.lifecycle import with_next_point
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.objective import cacheable, check_value, evaluate, trace_objective
from jaxlbfgs._tracing.program import Program, call_compiled
from jaxlbfgs._vectors.layout import Layout, Leaf, PyTree
from jaxlbfgs._vectors.leaves import is_traced, like_params
from jaxlbfgs._vectors.vector import Vector

Evaluator = Callable[[Vector], tuple[Any, Vector]]  # to the value and the gradient


class Sample(NamedTuple):
    x: np.ndarray
    value: float  # without the L1 penalty
    g: np.ndarray


class Span(NamedTuple):
    """Where one leaf lies in a flat array."""

    name: str
    leaf: Leaf
    entries: np.ndarray


def require_concrete(name: str, *trees: PyTree) -> None:
    if is_traced(trees):
        raise TypeError(f"{name} reads numbers on the host. Call it outside jit, vmap and grad.")


def traced(fun: Callable[..., Any], state: State, args: Any, has_aux: bool, gradient: str) -> Program:
    try:
        return trace_objective(fun, state, args, has_aux, gradient)
    except jax.errors.JAXTypeError as error:
        error.add_note("To examine such a function, have it return (value, grad) and pass traceable=False.")
        raise


def compiled(objective: Program, state: State) -> Evaluator:
    return functools.partial(call_compiled, _value_and_gradient, cacheable(objective, state.x))


def _value_and_gradient(objective: Program, x: Vector) -> tuple[jax.Array, Vector]:
    value, g, _ = evaluate(objective, x)
    return value, g


def untraced(fun: Callable[..., Any], state: State, args: Any, gradient: str | None) -> Evaluator:
    """An evaluator that calls `fun` on what `ask` would return, and takes from it what `tell` would."""
    if gradient not in (None, "given"):
        raise ValueError(f"With traceable=False, fun gives its own gradient, so gradient cannot be {gradient!r}.")
    layout = state.problem.layout

    def call(x: Vector) -> tuple[Any, Vector]:
        output = fun(ask(with_next_point(state, x)), *(args if isinstance(args, tuple) else (args,)))
        if not is_pair(output):
            raise TypeError(
                "With traceable=False, fun must return (value, grad) or ((value, aux), grad), "
                f"but it returned {jax.tree.structure(output)}."
            )
        value, grad = output
        value = check_value(value[0] if is_pair(value) else value, "The value of fun")
        if grad is None and not np.isfinite(value):
            return value, x
        return value, _pack_gradient(layout, like_params("grad", grad, layout))

    return call


_pack_gradient = jax.jit(Layout.pack_gradient, static_argnums=0)


def is_pair(output: Any) -> bool:
    return isinstance(output, tuple | list) and len(output) == 2


class Probe:
    """The objective around the iterate of a state. `here` is the sample at that point."""

    def __init__(self, evaluator: Evaluator, state: State):
        self._evaluator, self.state, self._like = evaluator, state, state.x
        self.layout, box = state.problem.layout, state.problem.box
        self.lower, self.upper, self.l1 = (
            np.full(self.layout.size, missing) if part is None else self.flatten(part)
            for part, missing in ((box.lower, -math.inf), (box.upper, math.inf), (box.l1, 0.0))
        )
        self.typical = self.flatten(state.problem.typical)
        self.scale = self.typical if state.problem.scaled else np.zeros(self.layout.size)
        self.spans = _spans(self.layout)
        self._calls = [0]  # shared with the copies that `moved` makes
        self.value_dtype = np.dtype(np.float64)
        self.noise = 0.0  # of the value, once it has been measured
        self.here = self(self.flatten(state.x))

        # An unknown is only as fine as its own dtype and that of the value.
        self.precision = max({self.value_dtype, *self.layout.block_dtypes}, key=_eps).name
        self.spacing, self.tiny = np.empty((2, self.layout.size))
        for _, leaf, entries in self.spans:
            self.spacing[entries] = max(_eps(leaf.dtype), _eps(self.value_dtype))
            self.tiny[entries] = float(jnp.finfo(leaf.dtype).tiny)
        self.eps = float(self.spacing.max())

    def __call__(self, x: np.ndarray) -> Sample:
        """Evaluate at the nearest point that the bounds allow and the leaves can hold."""
        point = self.unflatten(np.clip(x, self.lower, self.upper), rounded=True)
        value, g = self._evaluator(point)
        value = np.asarray(value)
        if jnp.issubdtype(value.dtype, jnp.floating):
            self.value_dtype = value.dtype
        self._calls[0] += 1
        return Sample(self.flatten(point), float(value.item()), self.flatten(g))

    def evaluate(self, x: Vector) -> tuple[jax.Array, Vector]:
        """As a call, for the vectors of `_local`."""
        sample = self(self.flatten(x))
        return jnp.asarray(sample.value), self.unflatten(sample.g)

    @property
    def evaluations(self) -> int:
        return self._calls[0]

    def moved(self, x: np.ndarray) -> Self:
        other = copy.copy(self)
        other.here = self(x)
        return other

    def flatten(self, vector: Vector) -> np.ndarray:
        pairs = zip(vector.blocks, self._like.blocks, strict=True)
        return np.concatenate([np.broadcast_to(np.asarray(b, np.float64), like.shape).ravel() for b, like in pairs])

    def unflatten(self, flat: np.ndarray, rounded: bool = False) -> Vector:
        blocks, start = [], 0
        for like, dtype in zip(self._like.blocks, self.layout.block_dtypes, strict=True):
            block = flat[start : start + like.size].reshape(like.shape)
            block = (block.astype(dtype) if rounded else block).astype(like.dtype)
            blocks.append(jax.device_put(block, like.sharding) if self.layout.on_mesh else block)
            start += like.size
        return Vector(blocks)

    def params(self, x: np.ndarray) -> PyTree:
        return ask(with_next_point(self.state, self.unflatten(x)))

    def as_tree(self, flat: np.ndarray) -> PyTree:
        """A real array for each optimised leaf. A complex entry gets the larger of its two parts."""
        return self.layout.merge([flat[s.entries].reshape(*s.leaf.shape, -1).max(-1) for s in self.spans])

    def nudged(self, entries: np.ndarray, values: np.ndarray) -> Sample:
        """Evaluate with some unknowns replaced."""
        if np.array_equal(values, self.here.x[entries]):
            return self.here
        x = self.here.x.copy()
        x[entries] = values
        return self(x)

    def centre(self, entries: np.ndarray | slice, step: np.ndarray) -> np.ndarray:
        """The point nearest to `here` that has room for `step` on either side."""
        lower, upper = self.lower[entries] + abs(step), self.upper[entries] - abs(step)
        return np.clip(self.here.x[entries], lower, upper)

    def total(self, sample: Sample) -> float:
        """What the solver minimises."""
        return sample.value + float(self.l1 @ abs(sample.x))

    def exits(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each unknown has no room below it, and above it."""
        return self.here.x <= self.lower, self.here.x >= self.upper

    def unusable(self, sample: Sample) -> np.ndarray:
        """The entries of the gradient that the solver cannot work with. A bound may hold an infinite slope."""
        below, above = sample.x <= self.lower, sample.x >= self.upper
        return ~(np.isfinite(sample.g) | (below & (sample.g > 0)) | (above & (sample.g < 0)) | (below & above))

    def is_finite(self, sample: Sample) -> bool:
        return math.isfinite(sample.value) and not self.unusable(sample).any()

    def rounding(self, sample: Sample, entries: np.ndarray | slice = slice(None)) -> float:
        """The least error of a value: its own last digit, the effect of those of the unknowns, and any noise."""
        effects = np.nan_to_num(abs(sample.g[entries] * sample.x[entries]), posinf=0) * self.spacing[entries]
        own = self.spacing[entries].max() * abs(sample.value) + float(jnp.finfo(self.value_dtype).smallest_subnormal)
        return float(own + math.sqrt(effects @ effects)) + self.noise

    def sizes(self, least: np.ndarray) -> np.ndarray:
        """The magnitude of each unknown, no less than `least`. A zero takes that of its leaf, or else 1."""
        sizes = np.maximum(abs(self.here.x), least)
        for _, _, entries in self.spans:
            known = sizes[entries] > self.tiny[entries]
            sizes[entries[~known]] = sizes[entries].max() if known.any() else 1.0
        return np.minimum(sizes, self.upper - self.lower)

    def span(self, entry: int) -> Span:
        return next(span for span in self.spans if span.entries[0] <= entry <= span.entries[-1])

    def leaves(self, mask: np.ndarray) -> tuple[str, ...]:
        return tuple(span.name for span in self.spans if mask[span.entries].any())

    def name(self, entry: int) -> str:
        """One unknown, as in `params['w'][2, 0].imag`."""
        name, leaf, entries = self.span(entry)
        number, part = divmod(entry - int(entries[0]), 2 if leaf.is_complex else 1)
        index = str([int(i) for i in np.unravel_index(number, leaf.shape)]) if leaf.shape else ""
        return name + index + ((".real", ".imag")[part] if leaf.is_complex else "")


def _eps(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps)


def _spans(layout: Layout) -> list[Span]:
    spans, start = {}, 0
    for i in (i for block in layout.blocks for i in block):
        leaf = layout.leaves[i]
        spans[i] = Span("params" + layout.path(leaf.position), leaf, np.arange(start, start + leaf.size))
        start += leaf.size
    return [spans[i] for i in range(len(spans))]
