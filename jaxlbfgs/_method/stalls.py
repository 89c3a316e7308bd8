"""Notice that a solve has stopped making progress, and try to get it going again.

A stall is a failed line search, or a run of iterations without progress. Stalls in a row climb a ladder:

1. Probe. The model is scaled by the stiffest curvature, so it may take steps that are far too short along
   directions that it has not explored. Search once with that part of the step made much longer.
2. Restart. Forget the model, and go down the gradient in the units of the iterate.
3. Give up.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._vectors.vector import scalar, select

PROBED, RESTARTED, FINAL = 1, 2, 3  # `Watch.stalls` once that remedy has been chosen
STRETCH = 1e6  # of a probe
PATIENCE = 10  # Iterations without progress that make a stall. The first stall also waits a quarter of the solve.
MATERIAL = 1e-8  # Under the default rule, a relative decrease that is smaller is no progress.
CREEP = 1e-3  # Nor is this share of what the model expects: such steps are being cut short by a wall of NaN or a kink.
MOST_NOISE = 1e-3  # A relative change of f that the slopes do not explain is noise up to this size, and then a jump.


class Event(NamedTuple):
    """What one evaluation led to. Values describe the iterate after it."""

    opened: jax.Array  # it was the first on this objective
    stepped: jax.Array  # it ended an iteration
    failed: jax.Array  # it ended a line search without one
    finite: jax.Array  # the iterate's value and reduced gradient are finite
    value: jax.Array
    previous_value: jax.Array
    gradient_norm: jax.Array  # of the projected gradient, in the max-norm
    decrement: jax.Array  # g . H g, twice the decrease that the model expects
    has_curvature: jax.Array  # whether H rests on at least one pair
    condition: jax.Array  # a lower bound on the condition number, from the pair that it gave, or else 1
    bend: jax.Array  # for a trial that was rejected: its slope over that at the iterate
    unexplained: jax.Array  # for a trial that was rejected: a change of f that its slopes cannot account for
    iterations: jax.Array
    evaluations: jax.Array


class Watch(NamedTuple):
    first: jax.Array  # the value at the start
    mark: jax.Array  # the value at the last progress...
    gradient_norm: jax.Array  # ...and the gradient there
    idle: jax.Array  # iterations since then, or since the last stall
    stalls: jax.Array  # since then
    bend: jax.Array  # the largest since then: large at a smooth minimum, about 1 at a kink or with a wrong gradient
    promise: jax.Array  # the decrement at the first of these stalls, before a remedy changed it
    condition: jax.Array  # the largest so far
    noise: jax.Array  # the largest seen in the values so far

    @staticmethod
    def start(value: jax.Array, gradient_norm: jax.Array) -> Watch:
        zero, one = jnp.int32(0), scalar(1)
        return Watch(value, value, gradient_norm, zero, zero, one, scalar(jnp.inf), one, scalar(0))

    def blur(self, value: jax.Array, eps: float) -> jax.Array:
        """How far values near this one may differ without meaning anything: by rounding in a long sum, or by noise."""
        f = jnp.abs(value)
        return min(1e3 * eps, eps ** (2 / 3)) * f + jnp.minimum(4 * self.noise, MOST_NOISE * f)

    def ceiling(self, value: jax.Array, eps: float) -> jax.Array:
        """The highest value that a step from `value` may reach: the best within the blur, and at most the first."""
        return jnp.minimum(jnp.minimum(value, self.mark) + self.blur(value, eps), self.first)

    def size(self, value: jax.Array, eps: float) -> jax.Array:
        """What a change of f is compared with: |f|, or the decrease so far where a constant dominates f.

        Towards a flat minimum of zero, f would go on falling by large factors for ever, so the size has a floor.
        That is a share of the decrease, which a far start inflates; hence the cap of 1, which only adds caution.
        """
        f, drop = jnp.abs(value), self.first - value
        return jnp.maximum(jnp.clip(drop, eps * f, f), MATERIAL * jnp.minimum(drop, 1))


def observe(watch: Watch, event: Event, eps: float, default_rule: bool) -> tuple[Watch, jax.Array]:
    """The watch after `event`, and whether that was a stall."""
    watch = select(event.opened, Watch.start(event.value, event.gradient_norm), watch)

    # Where the value is too coarse to show progress, or a tolerance asks for more, the gradient shows it.
    spacing, size = eps * jnp.abs(event.value), watch.size(event.value, eps)
    least = max(MATERIAL, eps) * size if default_rule else 0
    fell = watch.mark - event.value > jnp.maximum(jnp.maximum(least, spacing), CREEP * event.decrement)
    flattened = (least <= spacing + watch.noise) & (2 * event.gradient_norm < watch.gradient_norm)
    progress = event.stepped & (fell | flattened)

    idle = jnp.where(progress, 0, watch.idle + event.stepped.astype(jnp.int32))
    stalls = jnp.where(progress, 0, watch.stalls)
    # Only a step that was a guess, with no model or one from another objective, goes far enough to show the bend.
    guessed = ~event.has_curvature | (watch.condition == 1)
    bend = jnp.where(progress, 1, jnp.fmax(watch.bend, jnp.where(guessed, event.bend, 1)))
    stalled = event.failed | (idle >= PATIENCE + jnp.where(stalls == 0, event.iterations >> 2, 0))
    promise = jnp.where(guessed, event.decrement / bend, event.decrement)
    climbed = jnp.maximum(stalls + 1, jnp.where(event.has_curvature, PROBED, RESTARTED).astype(jnp.int32))
    return Watch(
        first=watch.first,
        mark=jnp.where(progress, jnp.minimum(watch.mark, event.value), watch.mark),
        gradient_norm=jnp.where(progress, event.gradient_norm, watch.gradient_norm),
        idle=jnp.where(stalled, 0, idle),
        stalls=jnp.where(stalled, climbed, stalls),
        bend=bend,
        promise=jnp.where(stalled & (stalls == 0), promise, watch.promise),
        condition=jnp.fmax(watch.condition, event.condition),
        noise=jnp.maximum(watch.noise, jnp.where(event.unexplained <= MOST_NOISE * size, event.unexplained, 0)),
    ), stalled
