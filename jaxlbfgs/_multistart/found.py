"""What `multistart` returns."""

import numbers
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method import access
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status, is_converged
from jaxlbfgs._multistart import minima
from jaxlbfgs._problem.result import Result
from jaxlbfgs._vectors.layout import Layout, PyTree
from jaxlbfgs._vectors.leaves import is_traced
from jaxlbfgs._vectors.record import record, static


def _remaining(state: State) -> tuple[list[jax.Array], jax.Array]:
    """The size of the solver's next step in each unknown, and the decrease that it expects. Zeros if it cannot tell."""
    layout, (step, decrease, known) = state.problem.layout, access.remaining(state)
    pairs = zip(layout.leaves, layout.unpack(step), strict=True)
    parts = [leaf.to_real(part).astype(jnp.bfloat16) for leaf, part in pairs]
    return jax.tree.map(lambda a: jnp.where(known & jnp.isfinite(a), jnp.abs(a), 0), (parts, decrease))


@record
class Solves:
    """The end of each solve, in the order of the starts. Every array has a leading axis."""

    _layout: Layout = static()
    _params: list[jax.Array]
    _carried: list[jax.Array]
    _step: list[jax.Array]
    _decrease: jax.Array
    value: jax.Array
    converged: jax.Array
    status: jax.Array
    iterations: jax.Array
    evaluations: jax.Array

    @classmethod
    def of(cls, state: State, value_dtype: Any) -> Self:
        """One solve, without the leading axis."""
        layout, now = state.problem.layout, access.summary(state)
        outcome = now.value.astype(value_dtype), is_converged(now.status), now.status, now.iterations, now.evaluations
        return cls(layout, layout.unpack(state.x), state.problem.carried, *_remaining(state), *outcome)

    def with_unbegun(self, starts: tuple[list[Any], list[Any]], status: jax.Array) -> Self:
        """Fill the rows of the solves that never began: with their start, no value, and `status`."""
        unbegun = self.status == Status.RUNNING.value

        def fill(new: Any, old: jax.Array) -> jax.Array:
            return jnp.where(unbegun.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        params, carried = jax.tree.map(fill, tuple(starts), (self._params, self._carried))
        value, status = fill(jnp.nan, self.value), fill(status, self.status)
        return replace(self, _params=params, _carried=carried, value=value, status=status)

    @property
    def params(self) -> PyTree:
        """The last iterates, with the structure of the starts."""
        return self._layout.merge(self._params, self._carried)

    def __repr__(self) -> str:
        return f"Solves(value={self.value!r}, status={self.status!r})"


class Minima(NamedTuple):
    """The distinct minima, from the lowest up, as NumPy arrays with a leading axis."""

    params: PyTree
    value: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    """How many starts led to each."""


def _as_rows(leaves: list[Any], order: np.ndarray) -> np.ndarray:
    """The real unknowns of the chosen solves, as one matrix."""
    arrays = [np.asarray(leaf)[order].reshape(len(order), -1) for leaf in leaves]
    return np.concatenate([a.astype(complex if np.iscomplexobj(a) else float).view(float) for a in arrays], axis=1)


@record
class Found:
    """The outcome of `multistart`."""

    best: Result
    """The solve with the lowest value. Check `best.converged`, as after `run`."""
    all: Solves
    """`params`, `value`, `converged`, `status`, `iterations` and `evaluations` of every solve."""
    _layout: Layout = static()
    _starts: list[jax.Array]
    _carried: list[jax.Array]

    @property
    def starts(self) -> PyTree:
        """The starts, as given or as drawn."""
        return self._layout.merge(self._starts, self._carried)

    def minima(self, by: str | None = None, rtol: float | None = None) -> Minima:
        """The distinct minima among the solves that converged, and how often each was hit.

        Args:
            by: "params" tells minima apart by where they are, and "value" by their values alone. The default
                is "params", unless solves keep repeating a value at new points, as the turned copies of a molecule do.
            rtol: Relative differences up to this count as none, beyond the error that each solve estimates for itself.
                By default it follows the dtype.
        """
        if by not in (None, "params", "value"):
            raise ValueError(f'by must be "params", "value" or None, not {by!r}.')
        if rtol is not None and not (isinstance(rtol, numbers.Real) and rtol >= 0):
            raise ValueError(f"rtol must be a number of at least 0, not {rtol!r}.")
        if is_traced(self.all) or self.all.value.ndim != 1:
            raise TypeError("minima() runs on the host, for one multistart. Call it outside jit and vmap.")
        solves = jax.device_get(self.all)
        layout, value = solves._layout, solves.value.astype(float)
        order = np.flatnonzero(solves.converged)
        first = order = order[np.argsort(value[order], kind="stable")]
        if len(order):
            x, step, starts = (_as_rows(leaves, order) for leaves in (solves._params, solves._step, self._starts))
            ends = minima.Ends(x, value[order], step, solves._decrease[order], solves.status[order] == Status.CONVERGED)
            eps = max(layout.eps, float(jnp.finfo(solves.value.dtype).eps))
            point_rtol, value_rtol = (eps ** (1 / 3), eps ** (2 / 3)) if rtol is None else (rtol, rtol)
            values = minima.by_value(ends, value_rtol)
            points = values if by == "value" else minima.by_params(ends, starts, point_rtol, value_rtol)
            first = order[values if by is None and minima.looks_symmetric(points, values) else points]
        chosen, count = np.unique(first, return_counts=True)
        rank = np.argsort(value[chosen], kind="stable")
        kept = jax.tree.map(lambda array: array[chosen[rank]], solves)
        return Minima(kept.params, kept.value, count[rank])

    def __repr__(self) -> str:
        if not isinstance(self.all.value, jax.Array) or is_traced(self.all) or self.all.value.ndim != 1:
            return f"Found(best={self.best!r}, all={self.all!r})"
        minima = self.minima()
        count = f"{len(minima.value)} {'minimum' if len(minima.value) == 1 else 'minima'}"
        lines = [f"{len(self.all.value)} starts, of which {minima.count.sum()} converged, to {count}"]
        lines += [f"{value:.9g} from {hits}" for value, hits in zip(minima.value[:5], minima.count, strict=False)]
        lines += ["..."] * (len(minima.value) > 5) + [f"best: {self.best.message}"]
        return "Found(\n" + "".join(f"  {line}\n" for line in lines) + ")"
