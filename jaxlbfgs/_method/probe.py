"""One probe of the check: what it shows, and whether it had the right length.

A probe is an ordinary evaluation at x + s, after which x stays where it is. y is the change of the gradient. Probes
are long, so that y stands clear of the noise however small the gradient is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method.findings import Findings
from jaxlbfgs._method.line_search import Search
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.progress import NEAR_ZERO
from jaxlbfgs._method.state import Scalars
from jaxlbfgs._vectors.vector import scalar

FLOOR_PLACES = 8  # How far the floor's probe moves each unknown, in units of its last place. Less gets lost in sums.
ABOVE_ROUNDING, ABOVE_NOISE = 1e3, 30.0  # s . y stays this many times above each...
MOST_SHARE = 1e-2  # ...but a large constant in f does not push it beyond this share of the part that varies.
TOO_SHORT, TOO_LONG = 1e-2, 1e3  # s . y over its aim, beyond which a probe is taken again
TOO_BENT = 10.0  # That is also too long if f is not quadratic along it.
QUADRATIC = 0.3  # f is quadratic along a probe if the mismatch is below this share of s . y.
LOWER = 0.1  # A probe has found a lower point if f fell by this share of its aim.
MOST_TAKES = 4
LEAST_SHRINK, MOST_SHRINK = 1e-2, 1e-3  # from one take to the next: after NaN, and at most
LEAST_STRETCH, MOST_STRETCH = 30.0, 1e4  # likewise: along negative curvature, and at most
KINK = 0.8  # Beyond its slope, f rises by s . y / 2 if it is quadratic, and by s . y if it has a kink at x.
DISAGREEING = 0.6  # A mismatch beyond this share of s . y is more than a kink or a higher power would cause.


class Sizes(NamedTuple):
    """What changes of f are compared with; see `Progress`."""

    size: jax.Array
    magnitude: jax.Array

    @staticmethod
    def of(now: Scalars, found: Findings, precision: Precision) -> Sizes:
        stiffness = found.stiffness(precision.eps)
        size, magnitude = now.progress.size(now.value, precision, stiffness), now.progress.magnitude(now.value)
        # A value that is only cancellation has no size of its own, and a start at such a minimum gives no decrease.
        is_noise = jnp.abs(now.value) <= ABOVE_NOISE * found.noise
        magnitude = jnp.maximum(magnitude, jnp.where(is_noise, NEAR_ZERO * jnp.minimum(stiffness, 1), 0))
        # If f has been zero from the start, only the probes have shown a size.
        return Sizes(*(jnp.where(one > 0, one, found.probe_size / precision.probe) for one in (size, magnitude)))

    @property
    def varying(self) -> jax.Array:
        """The magnitude, without a large constant in f."""
        return jnp.minimum(self.magnitude, jnp.maximum(self.size, NEAR_ZERO))


class Probe(NamedTuple):
    change: jax.Array  # of f
    slope: jax.Array  # s times the reduced gradient at x
    curvature: jax.Array  # s . y
    is_finite: jax.Array
    spacing: jax.Array  # of f

    @property
    def mismatch(self) -> jax.Array:
        """The part of the change of f that the two gradients do not explain. On a quadratic there is none."""
        return jnp.abs(self.change - self.slope - self.curvature / 2)

    @property
    def is_quadratic(self) -> jax.Array:
        return self.mismatch < QUADRATIC * jnp.abs(self.curvature) + 4 * self.spacing

    def floor(self, found: Findings) -> Findings:
        """What rounding and noise do to f, if this probe moved x only in its last places."""
        noise, curvature = (jnp.where(self.is_finite, part, 0) for part in (self.mismatch, jnp.abs(self.curvature)))
        return found._replace(noise=self.spacing + noise, rounding=curvature / (0.75 * FLOOR_PLACES) ** 2)

    def is_lower(self, found: Findings) -> jax.Array:
        """Whether it found a lower point with no curvature on the way, as beside a saddle."""
        return self.is_finite & (self.curvature <= 0) & (self.change < -4 * found.floor - LOWER * found.probe_size)

    def curves_down(self, found: Findings) -> jax.Array:
        """Whether f fell, however little, and negative curvature rather than the slope brought it down."""
        return (
            self.is_finite
            & (self.change < -4 * found.floor)
            & (self.curvature < 0)
            & (self.slope < -self.curvature / 2)
        )

    def shows_kink(self, found: Findings, least: jax.Array) -> jax.Array:
        """A kink is no obstacle if the slope is negligible."""
        jumped = self.change - self.slope > KINK * self.curvature + ABOVE_NOISE * found.noise
        return jumped & (self.curvature > TOO_SHORT * found.probe_size) & (jnp.abs(self.slope) > least)

    def disagrees(self, found: Findings, material: jax.Array) -> jax.Array:
        """A slope that is wrong by the mismatch hides a decrease of about mismatch^2 / s . y."""
        curvature = jnp.abs(self.curvature)
        allowed = jnp.maximum(DISAGREEING * curvature, jnp.sqrt(material) * jnp.sqrt(curvature))
        return self.mismatch > allowed + 4 * found.floor

    def retake(
        self, search: Search, aim: jax.Array, may_lengthen: jax.Array, must_lengthen: jax.Array
    ) -> tuple[Search, jax.Array]:
        """This probe with a better length, and whether it needs one. Once shortened, it is not lengthened again."""
        got = jnp.maximum(jnp.abs(self.curvature), self.change - self.slope)
        too_long = ~self.is_finite | ((got > jnp.where(self.is_quadratic, TOO_LONG, TOO_BENT) * aim) & (aim > 0))
        is_drowned = (jnp.abs(self.curvature) < self.mismatch - 4 * self.spacing) & (got < aim)
        too_short = (jnp.abs(self.curvature) < TOO_SHORT * aim) | is_drowned | must_lengthen
        too_short &= may_lengthen & jnp.isinf(search.high.step) & ~search.capped

        exact = jnp.sqrt(aim / jnp.where(too_long, got, jnp.abs(self.curvature)))
        shorter = jnp.where(self.is_finite, jnp.maximum(exact, MOST_SHRINK), LEAST_SHRINK)
        longer = jnp.fmin(jnp.maximum(2 * exact, scalar(jnp.where(must_lengthen, LEAST_STRETCH, 1))), MOST_STRETCH)
        retaken = search._replace(
            step=search.step * jnp.where(too_long, shorter, longer),
            high=search.high._replace(step=jnp.where(too_long, search.step, search.high.step)),
            trials=search.trials + 1,
        )
        return retaken, (too_long | too_short) & (retaken.trials < MOST_TAKES)


def probe_size(now: Scalars, found: Findings, precision: Precision) -> jax.Array:
    """The s . y to aim for. It is zero if nothing has shown a size of f yet."""
    stiffness = found.stiffness(precision.eps)
    varying = jnp.maximum(now.progress.first_value - now.value, stiffness)
    above_noise = jnp.minimum(ABOVE_NOISE * found.noise, jnp.where(varying > 0, MOST_SHARE * varying, jnp.inf))
    usual = precision.probe * now.progress.size(now.value, precision, stiffness)
    return jnp.maximum(jnp.maximum(usual, above_noise), ABOVE_ROUNDING * found.rounding)
