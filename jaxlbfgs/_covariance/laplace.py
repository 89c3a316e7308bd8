"""Whether a point has a covariance, and which of its entries the data leave free."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.hessian import Local, hessian_mode
from jaxlbfgs._local.kinks import find_kink
from jaxlbfgs._local.minimum import Minimum, most_iterations, newton_step, relative_length
from jaxlbfgs._local.point import Point, random_like, resting_point, zero_where
from jaxlbfgs._local.solve import Solve, find_nullity, linear_solver
from jaxlbfgs._local.spectrum import ROUNDING, Spectrum, decompose
from jaxlbfgs._local.units import with_sound_units
from jaxlbfgs._method import access
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status, is_converged
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.vector import Vector, contract, each, scalar

MOST_DISTANCE = 0.3  # From x to the minimum, in standard errors.
MOST_HIDDEN = 2  # The mean curvature over one standard error, as a multiple of the larger one at its two ends.


class Fault(enum.IntEnum):
    NONE = 0
    UNSOLVED = 1
    NOT_STATIONARY = 2
    NOT_A_MINIMUM = 3
    AT_KINK = 4
    BETWEEN_KINKS = 5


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


def solver(objective: Program, state: State) -> Solve:
    local, point, _ = _look(objective, state)
    return _solver(local, point)[0]


def _look(objective: Program, state: State) -> tuple[Local, Point, jax.Array]:
    local, x = Local.of(objective, state, hessian_mode(objective, state.x)), resting_point(state)
    value, g = local.evaluate(x)  # It need not be scaled like the function that was minimised.
    point = Point.of(local.box, x, g)
    return with_sound_units(local, point), point, value


def _solver(local: Local, point: Point) -> tuple[Solve, Vector]:
    step = newton_step(local, point, jnp.bool_(False), most_iterations(local.state))[0]
    minimum = Minimum(point._replace(x=point.x - step), relative_length(local, step), jnp.bool_(True))
    return linear_solver(local, point, minimum), step


def _survey(objective: Program, state: State, dense: bool) -> Survey:
    local, point, value = _look(objective, state)
    x, none, box = point.x, point.x.full(False, bool), local.box
    if dense:
        spectrum, semidefinite = decompose(local, point)
        step = spectrum.solve(point.reduced).u
        undetermined = each(jnp.logical_or, none, none.unravel(~spectrum.determines(spectrum.W)))
        signs = jnp.sign(random_like(x).ravel())
        sample = x.full(0) + x.unravel(contract(spectrum.W, signs * jnp.sqrt(spectrum.variance)))
    else:
        spectrum, (solve, step) = None, _solver(local, point)
        undetermined, semidefinite, sample = find_nullity(local, point, solve)

    # The slope that pulls a variable off its bound, or along a flat direction, is in no Newton step.
    summary, released = access.summary(state), Point.of(box, x, point.g, release=True)
    first = newton_step(local, released, jnp.bool_(True), 0)[0]
    decrement = jnp.maximum(point.reduced.dot(step), released.reduced.dot(first))
    near = decrement <= MOST_DISTANCE**2 + ROUNDING * local.eps * abs(scalar(value))
    evaluated = jnp.isfinite(summary.value) & (summary.status != Status.INVALID_INPUT.value)
    ended = is_converged(summary.status) | (summary.status == Status.PRECISION_LIMIT.value)
    faults = {
        Fault.AT_KINK: find_kink(local, point, value, evaluated).found,
        Fault.UNSOLVED: ~evaluated | (~ended & ~(near & semidefinite & _is_empty(undetermined, x))),
        Fault.NOT_A_MINIMUM: ~semidefinite,
        Fault.NOT_STATIONARY: ~near,
        Fault.BETWEEN_KINKS: _hides_curvature(local, point, sample),
    }
    fault = jnp.select(list(faults.values()), [jnp.int32(fault.value) for fault in faults], jnp.int32(0))
    fixed = none
    if box.lower is not None and box.upper is not None:
        fixed = each(lambda none, lower, upper: none | (lower == upper), none, box.lower, box.upper)
    undetermined = each(lambda mask: mask & (fault == 0), undetermined)
    return Survey(fault, jnp.sqrt(decrement), point.held or none, fixed, undetermined, spectrum)


def _is_empty(mask: Vector, like: Vector) -> jax.Array:
    return mask.astype(like.dtype).max_abs() == 0


def _hides_curvature(local: Local, point: Point, direction: Vector) -> jax.Array:
    """Whether on both sides the slope grows faster over one standard error than the Hessian at either end explains.

    That curvature sits in kinks. A smooth likelihood that is far from Gaussian shows its own in the Hessian.
    """
    product = local.hessian(point)
    direction = zero_where(point.held, direction) * lax.rsqrt(direction.dot(product(direction)))

    def side(sign: jax.Array) -> jax.Array:
        x = local.box.project(point.x, point.x + direction * sign)
        s = x - point.x
        ends = jnp.maximum(s.dot(product(s)), s.dot(local.hessian(point, x)(s)))
        return s.dot(zero_where(point.held, local.evaluate(x)[1] - point.g)) > MOST_HIDDEN * ends

    return lax.map(side, scalar([1, -1])).all()
