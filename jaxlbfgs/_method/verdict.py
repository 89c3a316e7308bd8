"""What the check has found, and whether the solve ends with it."""

import jax
import jax.numpy as jnp

from jaxlbfgs._method import newton
from jaxlbfgs._method.findings import Finding, Findings
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.probe import Sizes
from jaxlbfgs._method.progress import CREEP, LEAST_ON_KINKS
from jaxlbfgs._method.state import Phase, Problem, Scalars
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.stopping import first_of
from jaxlbfgs._method.turn import Turn

ROUNDINGS = 16  # A value within this many roundings of zero is zero.
SMALL = 30  # This many times `Precision.material` is small in any usual unit. The dependence only adds caution.
MOST_FRUITLESS = 2  # checks in a row, after one that may have gained something
CORNER_CHECKS = 12  # In a corner without a slope, only trying many directions can find a narrow way down.
FAR, RUNAWAY = 1e7, 1e30  # Growth of x that means that there is no minimum: after a failure, and by itself.
FUNNEL = 1e4  # Growth of the gradient, on the way down to a failure, that means a singularity.


def find(found: Findings, now: Scalars, is_finite: jax.Array, sizes: Sizes, precision: Precision) -> Findings:
    """Once the Newton step is known."""
    decrease, acceptable = jnp.maximum(found.decrease, 0) + found.residual / 2, precision.acceptable * sizes.magnitude
    roundings = ROUNDINGS * found.rounding
    # If x is large enough, even a poor value is within a few roundings of zero. So it must also be small in itself.
    small = jnp.maximum(SMALL * precision.material, precision.eps**2 * (now.progress.first_value - now.value))
    is_zero = (now.value >= 0) & (now.value <= jnp.minimum(roundings, small)) & (decrease <= 2 * roundings)
    # Flat directions that may be symmetries get a second check, which has another chance to show that they are not.
    is_certain = newton.is_certain(found, sizes, precision)
    finding = first_of(
        (~is_finite, Finding.EDGE),
        (found.noise > precision.noisy * sizes.magnitude + jnp.where(is_zero, roundings, 0), Finding.NOISE),
        (found.finding == Finding.DISAGREEMENT.value, Finding.DISAGREEMENT),
        (found.kinked, Finding.KINK),
        (is_zero, Finding.MINIMUM),
        (found.rounding > acceptable, Finding.ROUNDING),
        (now.gradient_norm == 0, Finding.MINIMUM),
        (decrease > acceptable + found.noise, Finding.DECREASE),
        (~newton.is_resolved(found, sizes, precision), Finding.CONDITION),
        (is_certain & (decrease <= precision.negligible * sizes.size), Finding.MINIMUM),
        (decrease <= acceptable + found.noise, Finding.NEAR_MINIMUM),
        otherwise=Finding.DECREASE,  # NaN
    )
    return found._replace(finding=finding, decrease=decrease)


def decide(
    turn: Turn,
    found: Findings,
    problem: Problem,
    largest: jax.Array,
    is_corner: jax.Array,
    sizes: Sizes,
    precision: Precision,
) -> tuple[Turn, Findings]:
    """After the search along the Newton step: end the solve, or descend again. `largest` is the max-norm of x."""
    now, limits = turn.now, problem.limits
    least = jnp.where(found.kinked, LEAST_ON_KINKS, precision.fruitful) * sizes.size + 4 * found.floor
    is_near = (found.finding == Finding.MINIMUM.value) | (found.finding == Finding.NEAR_MINIMUM.value)
    # Below the floor of the values, it is the gradients that show progress.
    has_fallen = found.last_value - now.value > jnp.fmax(least, CREEP * found.decrease)
    fruitful = has_fallen | (is_near & ~is_corner & (found.decrease < found.last_decrease / 4))
    fruitless = jnp.where(fruitful, 0, found.fruitless + 1)
    confirmed = (found.finding == Finding.MINIMUM.value) & (turn.value - now.value <= least)
    has_failed = fruitless >= MOST_FRUITLESS

    steepened = (now.gradient_norm / FUNNEL > now.progress.first_gradient_norm) & (now.progress.first_gradient_norm > 0)
    drop = now.progress.first_value - now.value
    met_edge = (found.finding == Finding.DECREASE.value) & (now.non_finite > 0)
    cause = jnp.maximum(jnp.where(met_edge, Finding.EDGE.value, found.finding), jnp.where(fruitful, 0, found.cause))
    finding = first_of(
        (is_near | ~has_failed, found.finding),
        ((largest > FAR * problem.extent) & (cause == Finding.EDGE.value), Finding.RUNAWAY),
        ((steepened | (2 * found.rounding > drop)) & (drop > precision.material * sizes.size), Finding.SINGULARITY),
        otherwise=cause,
    )
    status = first_of(
        (is_corner & is_near & (fruitless < CORNER_CHECKS), now.status),
        ((confirmed | (is_near & ~fruitful)) & limits.default_rule, Status.CONVERGED),
        (is_near & limits.meets_ftol(found.decrease, now.value), Status.FTOL_REACHED),
        (~has_failed, now.status),
        (finding >= Finding.SINGULARITY.value, Status.DIVERGED),
        ((finding >= Finding.KINK.value) & (finding <= Finding.EDGE.value), Status.LINE_SEARCH_FAILED),
        otherwise=Status.PRECISION_LIMIT,
    )
    turn = turn.noting(status=status, progress=now.progress._replace(idle=jnp.int32(0))).to(Phase.DESCEND)
    found = found._replace(finding=finding, cause=cause, fruitless=fruitless)
    found = found._replace(last_value=now.value, last_decrease=found.decrease)
    return turn.restarted((fruitless > 0) & (status == Status.RUNNING.value)), found


def has_run_away(problem: Problem, largest: jax.Array) -> jax.Array:
    """Far enough out every slope underflows, which would pass for a plateau."""
    is_huge = largest > float(jnp.finfo(problem.layout.dtype).max) ** 0.9
    return largest / problem.extent > jnp.where(is_huge, FAR, RUNAWAY)
