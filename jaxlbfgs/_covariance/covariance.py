"""`covariance`: error bars for a fit, from the Laplace approximation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlbfgs._covariance.laplace import Fault, Survey, solver, survey_by_solves, survey_densely
from jaxlbfgs._local.solve import Solve
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.objective import trace_objective
from jaxlbfgs._problem.result import Result
from jaxlbfgs._problem.start import require_single
from jaxlbfgs._tracing.autodiff import call_differentiating, refuse_derivatives
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import Layout, PyTree
from jaxlbfgs._vectors.leaves import for_each_leaf, is_traced, like_params, spread
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.vector import Vector, each, select

MOST_DENSE = 2_000  # unknowns by default: 32 MB for the matrix, and seconds for its eigenvectors
MOST_NAMED = 8  # leaves in a message

_NO_DERIVATIVE = "A covariance has no derivative. Apply jax.lax.stop_gradient to the result, and to what fun uses."


def covariance(
    fun: Callable[..., Any],
    result: Result,
    args: Any = (),
    *,
    has_aux: bool = False,
    gradient: str = "reverse",
    dense: bool | None = None,
) -> Covariance:
    """The inverse of the true Hessian of `fun` at `result.params`.

    It is the covariance of the estimate if `fun` is a negative log-likelihood, such as half of a chi-square.

    Args:
        fun, args, has_aux, gradient: As for `run`. `fun` may be a multiple of the function that was minimised.
        result: What `run` returned. It supplies the point, the bounds and the L1 weights.
        dense: Whether to factorise the Hessian; by default up to 2,000 unknowns. Otherwise nothing of size n x n
            is stored, and each row of the covariance costs one iterative solve.

    Example:
        >>> import jax.numpy as jnp, jaxlbfgs
        >>> fun = lambda mean: jnp.sum((jnp.array([1.0, 2.0, 4.0, 5.0]) - mean) ** 2) / 2
        >>> print(jaxlbfgs.covariance(fun, jaxlbfgs.run(fun, 0.0)).standard_errors().round(3))
        0.5
    """
    if not isinstance(result, Result):
        raise TypeError(
            f"result must be the Result of jaxlbfgs.run, not a {type(result).__name__}. "
            "For a point found elsewhere, start run from it."
        )
    if dense not in (None, True, False):
        raise TypeError(f"dense must be True, False or None, not {dense!r}.")
    require_single(result.state, "result")
    layout = result.state.problem.layout
    objective = trace_objective(fun, result.state, args, has_aux, gradient)
    objective, state = refuse_derivatives((objective, result.state), _NO_DERIVATIVE)
    if layout.size <= MOST_DENSE if dense is None else dense:
        return Covariance(layout, call_differentiating(survey_densely, objective, state), None, None)
    return Covariance(layout, call_differentiating(survey_by_solves, objective, state), objective, state)


@record
class Covariance:
    """What `covariance` returns. It is a pytree, and its methods work under `jit` and `vmap`.

    Variables that a bound or the L1 penalty holds are taken as constants. `where` selects entries: a boolean, or a
    pytree prefix of params whose leaves are booleans or concrete masks.
    """

    _layout: Layout = static()
    _survey: Survey
    _objective: Program | None
    _state: State | None

    @property
    def valid(self) -> jax.Array:
        """Whether the point is a minimum of `fun`. If not, every number is NaN, and `message` says why."""
        return self._survey.fault == Fault.NONE.value

    @property
    def held(self) -> PyTree:
        """Masks like params of the variables that rest at a bound, or at zero under `l1`."""
        self._require_single()
        return self._layout.merge(_masks(self._layout, self._survey.held))

    @property
    def undetermined(self) -> tuple[str, ...]:
        """The names of the leaves with an entry that the data leave free. Only available outside `jit`."""
        return self._names(self._survey.undetermined)

    def standard_errors(self, where: PyTree = None) -> PyTree:
        """Square roots of the diagonal, shaped like params.

        An entry is infinite if the data do not determine it, zero if its bounds are equal, and NaN if it is
        otherwise held or was not selected. A complex entry has the errors of its real and imaginary parts.
        """
        return self._layout.merge(self._call(_standard_errors, self._select(where)))

    def matrix(self, where: PyTree = None) -> jax.Array:
        """The covariance of the selected entries, in the order of the flattened leaves.

        Held entries have zero rows. Undetermined ones have NaN rows, with infinity on the diagonal.
        """
        return self._call(_matrix, self._select(where))

    def apply(self, v: PyTree) -> PyTree:
        """The covariance times `v`, a pytree like params, or NaN if the data do not determine `v . params`."""
        self._require_single()
        return self._layout.merge(self._call(_apply, like_params("v", v, self._layout)))

    @property
    def message(self) -> str:
        """What the numbers can be trusted for. Only available outside `jit`."""
        survey, undetermined = self._survey, self.undetermined
        held = self._names(each(lambda held, fixed: held & ~fixed, survey.held, survey.fixed))
        if not self.valid:
            return _FAULTS[Fault(int(self._survey.fault))].format(distance=float(self._survey.distance))
        parts = []
        if undetermined:
            parts.append(
                f"The data do not determine {_list(undetermined)}: fun is flat along a combination of entries, to the "
                f"precision of this {self._layout.dtype} solve. Fix one with equal bounds, or add a prior."
            )
        if held:
            parts.append(f"A bound or the L1 penalty holds entries of {_list(held)}; the errors take them as constant.")
        rest = " that equal bounds do not fix" if self._names(survey.fixed) else ""
        return " ".join(parts) or f"The data determine every parameter{rest}."

    def __repr__(self) -> str:
        fault = self._survey.fault
        readable = isinstance(fault, jax.Array) and not is_traced(fault) and not fault.ndim
        return f"Covariance({self._layout.size} unknowns{'. ' + self.message if readable else ''})"

    def _require_single(self) -> None:
        if self._survey.fault.ndim:
            raise ValueError("This Covariance holds a batch. Use it inside the function that jax.vmap maps.")

    def _names(self, mask: Vector) -> tuple[str, ...]:
        self._require_single()
        if is_traced(mask):
            raise TypeError("Names and messages are Python strings. Return the Covariance from jit, and read it there.")
        found = zip(self._layout.leaves, _masks(self._layout, mask), strict=True)
        return tuple(f"params{self._layout.path(leaf.position)}" for leaf, entries in found if np.any(entries))

    def _select(self, where: PyTree) -> np.ndarray:
        """The positions in `Vector.ravel` of the selected entries, in the order of the leaves."""
        self._require_single()
        layout = self._layout
        if where is None and self._state is not None:
            raise ValueError(
                f"Without the dense matrix, each of the {layout.size:,} unknowns costs a linear solve. "
                "Select some with where=, or pass where=True for all."
            )
        if is_traced(where):
            raise TypeError("where decides a shape, so it cannot be traced. Build it with NumPy.")
        masks = for_each_leaf(spread("where", True if where is None else where, layout, 0), layout)
        order = [i for block in layout.blocks for i in block]
        starts = dict(zip(order, np.cumsum([0, *(layout.leaves[i].size for i in order)]), strict=False))
        positions = []
        for i, (leaf, mask) in enumerate(zip(layout.leaves, masks, strict=True)):
            if not np.isin(mask, (0, 1)).all():
                raise ValueError(f"where{layout.path(leaf.position)} must be a boolean or a mask, not indices.")
            reals = np.repeat(np.broadcast_to(mask, leaf.shape), 2 if leaf.is_complex else 1)
            positions.append(starts[i] + np.flatnonzero(reals))
        if not sum(map(len, positions)):
            raise ValueError("where selects no entry of params.")
        return np.concatenate(positions)

    def _call(self, reader: Callable[..., Any], argument: Any) -> Any:
        argument = refuse_derivatives(argument, _NO_DERIVATIVE)
        if self._objective is None:
            return _read_dense(reader, self, argument)
        bare = Covariance(self._layout, self._survey, None, self._state)
        return call_differentiating(_by_solves(reader), self._objective, bare, argument)


_FAULTS = {
    Fault.UNSOLVED: "There is no covariance, because the solve did not converge: see result.message.",
    Fault.AT_KINK: (
        "There is no covariance, because the solve ended on a kink of fun, such as that of abs. Express it with l1 or "
        "bounds, or smooth it."
    ),
    Fault.NOT_STATIONARY: (
        "There is no covariance, because the point is not a minimum: it is {distance:.3g} standard errors from the "
        "minimum of fun. Pass the fun and args of the solve, or solve with a tighter tolerance."
    ),
    Fault.BETWEEN_KINKS: (
        "There is no covariance, because the curvature at the point does not hold over one standard error: most of it "
        "sits in kinks of fun nearby, such as those of a sum of abs. Smooth them, or use a bootstrap."
    ),
    Fault.NOT_A_MINIMUM: (
        "There is no covariance, because the Hessian is not finite, or not that of a minimum as far as it can be "
        "resolved. The solve may have stopped on a saddle: try another start."
    ),
}


def _list(names: tuple[str, ...]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more} more leaves" if more > 0 else "")


@functools.partial(jax.jit, static_argnums=0)
def _masks(layout: Layout, mask: Vector) -> list[jax.Array]:
    return [leaf != 0 for leaf in layout.unpack(mask.astype(layout.dtype))]


@functools.partial(jax.jit, static_argnums=0)
def _read_dense(reader: Callable[..., Any], found: Covariance, argument: Any) -> Any:
    assert found._survey.spectrum is not None
    return reader(found, found._survey.spectrum.solve, argument)


@functools.cache
def _by_solves(reader: Callable[..., Any]) -> Callable[..., Any]:
    return lambda objective, found, argument: reader(found, solver(objective, found._state), argument)


def _rows(found: Covariance, solve: Solve, positions: jax.Array, columns: Callable[[jax.Array], Any]) -> jax.Array:
    """For each position, the entries `columns(position)` of its row, or NaN if it has none."""
    layout, survey = found._layout, found._survey
    zero = survey.held.full(0, layout.dtype)

    def row(position: jax.Array) -> jax.Array:
        usable = found.valid & ~survey.undetermined.ravel()[position]
        u, trusted = solve(zero + zero.unravel(jax.nn.one_hot(position, layout.size, dtype=layout.dtype)) * usable)
        return jnp.where(usable & trusted, u.ravel()[columns(position)], jnp.nan)

    return lax.map(row, positions, batch_size=None if survey.spectrum is None else min(len(positions), 256))


def _standard_errors(found: Covariance, solve: Solve, positions: jax.Array) -> list[jax.Array]:
    layout, survey = found._layout, found._survey
    errors = jnp.sqrt(_rows(found, solve, positions, lambda position: position))
    errors = jnp.where((survey.held.ravel() & ~survey.fixed.ravel())[positions], jnp.nan, errors)
    errors = jnp.where(survey.undetermined.ravel()[positions], jnp.inf, errors)
    return layout.unpack(survey.held.unravel(jnp.full(layout.size, jnp.nan, layout.dtype).at[positions].set(errors)))


def _matrix(found: Covariance, solve: Solve, positions: jax.Array) -> jax.Array:
    rows = _rows(found, solve, positions, lambda _: positions)
    return jnp.where(jnp.diag(found._survey.undetermined.ravel()[positions]), jnp.inf, (rows + rows.T) / 2)


def _apply(found: Covariance, solve: Solve, v: list[Any]) -> list[jax.Array]:
    u, trusted = solve(found._layout.pack(v) * found.valid)
    return found._layout.unpack(select(trusted & found.valid, u, u.full(jnp.nan)))
