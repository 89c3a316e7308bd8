"""The inverse of the true Hessian at a solution, from an eigendecomposition or from linear solves."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.hessian import Product
from jaxlbfgs._local.newton import MOST_DRIFT, Newton, Solution, curvature_model
from jaxlbfgs._local.stationary import at_kink, ended_well
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.objective import evaluate
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.record import record
from jaxlbfgs._vectors.vector import Vector, contract, each, select

BATCH = 32  # Hessian products taken at once, which bounds their memory.
ROUNDING = 16  # An eigenvalue below this many eps of the largest is zero.
MOST_DOUBT = 0.1  # The share of a variance that may hang on eigenvalues that count as zero.
MOST_DISTANCE = 0.3  # From x to the minimum, in standard errors.


class Fault(enum.IntEnum):
    NONE = 0
    UNSOLVED = 1
    NOT_STATIONARY = 2
    NOT_A_MINIMUM = 3
    AT_KINK = 4


@record
class Spectrum:
    """H^-1 = W diag(variance) W', in the order of `Vector.ravel`."""

    W: jax.Array
    variance: jax.Array  # zero for a flat direction
    doubt: jax.Array  # for a flat direction, the least variance that it may have

    def solve(self, b: Vector) -> Solution:
        c = contract(b.ravel(), self.W)
        u = b.full(0) + b.unravel(contract(self.W, c * self.variance))
        return Solution(u, self.determines(c))

    def determines(self, c: jax.Array) -> jax.Array:
        """Whether the combination with the coordinates `c`, along its last axis, keeps clear of the flat directions."""
        doubt, variance = (contract(c * c, part) for part in (self.doubt, self.variance))
        return doubt <= MOST_DOUBT * variance


class Survey(NamedTuple):
    fault: jax.Array
    distance: jax.Array  # from x to the minimum of the quadratic model, in standard errors
    held: Vector  # at a bound, or at zero under L1
    fixed: Vector  # between equal bounds
    undetermined: Vector
    spectrum: Spectrum | None


def survey_densely(objective: Program, state: State) -> Survey:
    return _survey(objective, state, dense=True)


def survey_by_solves(objective: Program, state: State) -> Survey:
    return _survey(objective, state, dense=False)


def _survey(objective: Program, state: State, dense: bool) -> Survey:
    value, g, _ = evaluate(objective, state.x)  # It need not be scaled like the function that was minimised.
    newton = Newton(objective, state, g=g)
    r, none, box = newton.gradient, state.x.full(False, bool), state.problem.box
    if dense:
        spectrum, minimum = _decompose(newton)
        step = spectrum.solve(r).u
        undetermined = each(jnp.logical_or, none, none.unravel(~spectrum.determines(spectrum.W)))
    else:
        # Rounding puts some of a tiny gradient along any flat direction, and it then has no Newton step.
        first = newton.descent(newton.hessian.at(state.x), curvature_model(state, newton.walled))
        spectrum, (step, trusted) = None, newton.solve(r)
        step = select(trusted, step, first)
        undetermined, minimum = newton.undetermined(newton.solve, ended_well(state))
    decrement = r.dot(step)
    near = decrement <= MOST_DISTANCE**2 + ROUNDING * newton.eps * abs(value)
    faults = {
        Fault.UNSOLVED: ~ended_well(state),
        Fault.AT_KINK: at_kink(newton, value),
        Fault.NOT_A_MINIMUM: ~minimum,
        Fault.NOT_STATIONARY: ~near,
    }
    fault = jnp.select(list(faults.values()), [jnp.int32(fault.value) for fault in faults], jnp.int32(0))
    fixed = none
    if box.lower is not None and box.upper is not None:
        fixed = each(lambda none, lower, upper: none | (lower == upper), none, box.lower, box.upper)
    undetermined = each(lambda mask: mask & (fault == 0), undetermined)
    return Survey(fault, jnp.sqrt(decrement), newton.walled or none, fixed, undetermined, spectrum)


def _decompose(newton: Newton) -> tuple[Spectrum, jax.Array]:
    """The spectrum, and whether it is that of a minimum. Scaling to a unit diagonal makes it free of units."""
    x, hessian = newton.state.x, newton.hessian
    size = newton.state.problem.layout.size
    batch = None if isinstance(hessian.mode, Exception) else min(size, BATCH)  # A callback may have no vmap.

    def times(product: Product, rows: jax.Array) -> jax.Array:
        return lax.map(lambda row: product(x.full(0) + x.unravel(row)).ravel(), rows, batch_size=batch)

    free = jnp.ones(size, bool) if newton.walled is None else ~newton.walled.ravel()
    product = hessian.at(x)
    H = times(product, jnp.eye(size, dtype=x.dtype)) + jnp.diag((~free).astype(x.dtype))
    diagonal = abs(jnp.diagonal(H))
    unit = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    eigenvalues, V = jnp.linalg.eigh(unit[:, None] * H * unit[None, :])
    W = jnp.where(free, unit, 0)[:, None] * V

    # An eigenvalue that is zero at the exact minimum is only as small as the gradient, but changes with it.
    nearby = newton.nearby(newton.descent(product, curvature_model(newton.state, newton.walled)))[0]
    again = (times(hessian.at(nearby, stretch=2), W.T) * W.T).sum(1) + jnp.where(free[:, None], 0, V * V).sum(0)
    rounding = ROUNDING * newton.eps * jnp.maximum(abs(eigenvalues).max(), 1)
    flat = (abs(eigenvalues) <= rounding) | (abs(again - eigenvalues) > MOST_DRIFT * abs(eigenvalues))
    most = jnp.maximum(jnp.maximum(abs(eigenvalues), abs(again)), rounding)
    spectrum = Spectrum(W, jnp.where(flat, 0, 1 / eigenvalues), jnp.where(flat, 1 / most, 0))
    return spectrum, ((flat | (eigenvalues > 0)) & jnp.isfinite(again)).all()
