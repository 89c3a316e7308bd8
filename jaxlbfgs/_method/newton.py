"""The Newton step z, by conjugate gradients on the quadratic that the probes measure.

x stays where it is. Each probe goes along the model's step from the quadratic's gradient at z, and z then moves to the
lowest point on that line. The model learns each pair, which makes the directions conjugate.

z starts from a small random offset. That breaks the symmetry which would hide a saddle, and it tests the iteration:
a direction that has not been explored keeps its part of the offset.
"""

import jax
import jax.numpy as jnp

from jaxlbfgs._method.box import Box
from jaxlbfgs._method.findings import Findings, Workspace
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.probe import Probe, Sizes
from jaxlbfgs._vectors.vector import Vector, each, scalar, select

RECOVERED = 0.1  # The offset is gone when this share of it is left.
BLUR, EXHAUSTED = 10.0, 1e-6  # Multiples of eps^2 |f|: the residual that rounding leaves, and one that counts as none.
THOROUGH = 1e-3  # Rounding leaves a residual along every direction, so with this little the probes have seen them all.
MOST_SEEN = 50.0  # Beyond this condition number times eps, what the probes see is partly rounding.
MOST_UNSEEN = 1e12  # of the condition number that is assumed for a direction that has not been seen
DEEPER = 1e-3  # If it is not, the residual must be smaller by this factor.
ENOUGH = 1e-6  # A material decrease is known well enough when the residual is this share of it.
CLEAR = 3.0  # A slope is faint unless it is this many times the mismatch.
SOFT = 1e3  # A direction is soft if it is flatter than the stiffest by this factor.
FEIGNED = 100.0  # Errors of earlier probes are sought along directions that are flatter by this factor.
FAR = 0.03  # Beyond this share of a probe, the noise of its gradient matters to the residual.
STEEP = 30.0  # A slope that is this many times all else along a probe is neither rounding nor a higher power.
DOUBT = 1e3  # Rounding may leave a residual of up to this many eps^2 |f|.
DRIFT = 30.0  # A Newton step of this many offsets has to show a gain in the values.
LEAST_PROBES = 24  # The usual budget is half the iterations so far, but at least this, and at most twice the unknowns.
MOST_BUDGETS = 4  # It is exceeded while the decrease still grows, or a material one may be hidden.
MOST_FLATS = 2  # A flat direction may be the fault of the model, so the iteration goes on once without its pairs.
GROWING = 1.1  # over a quarter of the budget


def gradient(work: Workspace, box: Box, x: Vector) -> Vector:
    """The quadratic's gradient at z, in the unknowns that are free to follow it."""
    return each(lambda g, inert: jnp.where(inert, 0, g), box.reduce(x, work.gradient), work.inert)


def offset(probe: Probe, aim: jax.Array, precision: Precision) -> jax.Array:
    """How much of the random probe z starts from: enough to raise f by a negligible amount."""
    return jnp.fmin(jnp.sqrt(precision.negligible / precision.probe * aim / jnp.abs(probe.curvature)), 1)


def multiple(probe: Probe, slope: jax.Array, z_dot_y: jax.Array, condition: jax.Array) -> jax.Array:
    """How much of a later probe z takes, given the quadratic's `slope` along it, and how flat it is.

    That is none along a direction on which f does not depend, where the slope is only rounding, or the error of earlier
    probes. The Hessian is symmetric, so this probe measures the slope once more, as s . g + z . y.
    """
    wanted, is_faint = -slope / probe.curvature, jnp.abs(slope) < CLEAR * probe.mismatch
    is_far = jnp.abs(wanted) > FAR
    is_flat = (probe.mismatch > probe.curvature) | ((condition > SOFT) & (~probe.is_quadratic | is_far))
    is_feigned = is_far & (condition > FEIGNED) & (CLEAR * jnp.abs(probe.slope + z_dot_y) < jnp.abs(slope))
    return jnp.where((probe.curvature <= 0) | (is_faint & is_flat) | is_feigned, 0, wanted)


def straddles_kink(probe: Probe, slope: jax.Array, z_dot_y: jax.Array, aim: jax.Array) -> jax.Array:
    """Whether the values confirm a steep slope that the quadratic lacks: an earlier probe took a jump for curvature."""
    lacking = jnp.minimum(jnp.abs(probe.slope), jnp.abs(probe.slope + z_dot_y - slope))
    return probe.is_finite & (lacking > STEEP * (jnp.maximum(jnp.abs(probe.curvature), aim) + probe.mismatch))


def strays(multiple: jax.Array, gain: jax.Array, condition: jax.Array, sizes: Sizes, precision: Precision) -> jax.Array:
    """Whether z went far, for no more gain than rounding in the gradient could feign along so flat a direction."""
    return (jnp.abs(multiple) > FAR) & (gain <= DOUBT * precision.eps**2 * condition * sizes.magnitude)


def is_drift(found: Findings, distance: jax.Array, sizes: Sizes, precision: Precision) -> jax.Array:
    """Whether the final z would only carry x far along a direction on which f does not depend."""
    least = jnp.maximum(4 * found.floor, jnp.where(found.strayed, precision.acceptable * sizes.magnitude, 0))
    return (distance > DRIFT * found.offset) & (found.decrease <= least)


def advance(work: Workspace, g: Vector, s: Vector, y: Vector, multiple: jax.Array, is_offset: jax.Array) -> Workspace:
    z, gradient = select(is_offset, (s.full(0), g), (work.step, work.gradient))
    return work._replace(step=z + s * multiple, gradient=gradient + y * multiple)


def is_resolved(found: Findings, sizes: Sizes, precision: Precision) -> jax.Array:
    """Whether the residual could hide no material decrease, even along the flattest direction.

    While the offset is not recovered, some direction is flatter than all that have been seen. It is taken to be as
    much flatter again, as each further power of a calendar year is. Rounding in the gradient may then hide it.
    But a probe is also flat if it lies mostly along a symmetry of f. So its flatness counts only as far as the spread
    bears it out, or x itself, which lies far along the flat directions of an ill-conditioned problem.
    """
    borne_out = jnp.maximum(found.spread**2, found.stiffness(precision.eps) / sizes.magnitude)
    seen = jnp.minimum(found.condition, borne_out)
    left, coarseness = found.residual / sizes.magnitude / precision.eps**2, seen * precision.eps
    all_seen = (found.recovered | (left <= EXHAUSTED)) & (coarseness <= MOST_SEEN)
    all_seen |= (left <= THOROUGH) & (coarseness <= 1)
    return _hides_nothing(found, jnp.where(all_seen, seen, _with_unseen(seen)), sizes, precision)


def is_certain(found: Findings, sizes: Sizes, precision: Precision) -> jax.Array:
    """Whether it is resolved even if the offset was recovered by luck, and no flat direction is a symmetry."""
    is_solved = (found.flats == 0) | (found.residual <= DOUBT * precision.residual * sizes.magnitude)
    return is_solved & _hides_nothing(found, _with_unseen(found.condition), sizes, precision)


def _with_unseen(condition: jax.Array) -> jax.Array:
    return jnp.maximum(condition, jnp.minimum(condition**2, MOST_UNSEEN))


def _hides_nothing(found: Findings, condition: jax.Array, sizes: Sizes, precision: Precision) -> jax.Array:
    blurred = jnp.maximum(found.residual, BLUR * precision.eps**2 * sizes.magnitude)
    return blurred * condition <= precision.material * sizes.magnitude


def budget(iterations: jax.Array, unknowns: int) -> jax.Array:
    return jnp.minimum(jnp.maximum(iterations >> 1, LEAST_PROBES), min(2 * unknowns + 4, 2**28))


def review(
    found: Findings, residual: jax.Array, budget: jax.Array, sizes: Sizes, precision: Precision
) -> tuple[Findings, jax.Array]:
    """Whether z is final, given the latest `residual`."""
    resolved, is_material = (
        is_resolved(found, sizes, precision),
        found.decrease > precision.acceptable * sizes.magnitude,
    )
    depth = scalar(jnp.where(found.recovered, 1, DEEPER))
    solved = resolved & (residual <= depth * precision.residual * sizes.magnitude)
    solved |= found.residual <= EXHAUSTED * precision.eps**2 * sizes.magnitude
    solved |= is_material & (residual <= ENOUGH * found.decrease)

    is_due = jax.lax.rem(found.rounds, (budget + 3) >> 2) == 0
    steady = found.decrease <= jnp.maximum(GROWING * found.earlier_decrease, precision.handover * sizes.size / 1e3)
    spent = (found.rounds >= budget) & is_due & steady & (resolved | is_material)
    found = found._replace(earlier_decrease=jnp.where(is_due, found.decrease, found.earlier_decrease))
    return found, solved | spent | (found.rounds >= MOST_BUDGETS * budget) | (found.flats >= MOST_FLATS)
