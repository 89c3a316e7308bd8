"""The line search, on scalars alone: from the value and slope at a trial, accept, fail, or try another step.

phi(t) is the objective along the projected path, and t = 1 is the step that the curvature model proposes.
A trial is accepted under the strong Wolfe conditions, or under sufficient decrease alone for "armijo". Where
rounding hides the decrease, the slope stands in for it (Hager and Zhang, 2005).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._vectors.vector import scalar, select

MARGIN = 0.1  # Trials keep this fraction of a bracket from its ends, so that it always shrinks...
FIRST_MARGIN = 0.01  # ...but a first step may be wrong by orders of magnitude.
LEAST_GROWTH = 2.0  # of the step, before the minimum is bracketed
MOST_GROWTH = 1e4  # where f is quadratic as far as the trial can tell...
SAFE_GROWTH = 4.0  # ...and where it is not
LONGEST = 1e30  # A step beyond this would soon overflow float32.
BENT = 1e-3  # A path whose first-order change of f differs this much from a straight one's has met a wall.
LEAP = 0.2  # A guessed step whose mismatch is this share of its first-order decrease may have left the basin.
MOST_LEAPS = 6  # If steps that are ever shorter still look so, f is rough at x.


class Rules(NamedTuple):
    decrease: Any  # c1 and c2 of the Wolfe conditions
    curvature: Any
    wolfe: bool
    narrow: float = 0.01  # A bracket this narrow holds a kink or noise. Its lower end is as good as any point in it.

    @staticmethod
    def of(name: str, guessed: jax.Array) -> Rules:
        """The model's step should usually pass. A `guessed` one may be far too short, or land on a plateau."""
        return Rules(scalar(jnp.where(guessed, 0.1, 1e-4)), scalar(jnp.where(guessed, 0.9, 0.99)), name == "wolfe")


class Sample(NamedTuple):
    step: jax.Array
    value: jax.Array
    slope: jax.Array


class Search(NamedTuple):
    step: jax.Array  # of the pending trial
    slope: jax.Array  # at t = 0
    low: Sample  # the furthest trial that lowered phi and still led downhill, or t = 0
    high: Sample  # the nearest trial beyond the minimum; its step is infinite until there is one
    trials: jax.Array
    capped: jax.Array  # whether `max_step` has shortened the pending trial


class Trial(NamedTuple):
    """The outcome at `Search.step`, and its circumstances."""

    value: jax.Array  # NaN unless both it and the gradient are finite
    slope: jax.Array
    predicted: jax.Array  # the first-order change of f from the base to the trial
    mismatch: jax.Array  # by how much the change of f differs from that of a quadratic with these gradients
    base: jax.Array  # phi(0)
    blur: jax.Array  # Values this close say nothing about the shape of phi.
    slack: jax.Array  # how far above `base` a step may end: as much, unless that would pass the best value so far
    remaining: jax.Array  # how many more trials this search may take
    last: jax.Array  # whether this is the solve's last evaluation, whose gain must not be lost


def start(value: jax.Array, slope: jax.Array, step: jax.Array) -> Search:
    high = Sample(scalar(jnp.inf), scalar(jnp.inf), scalar(0))
    return Search(step, slope, Sample(scalar(0), value, slope), high, jnp.int32(0), jnp.bool_(False))


def _decreases(search: Search, trial: Trial, rules: Rules) -> tuple[jax.Array, jax.Array]:
    """Whether phi fell sufficiently, and whether it did so as far as rounding lets one tell."""
    change = trial.value - trial.base
    sufficient = (change <= rules.decrease * trial.predicted) & (change < 0)
    level = (jnp.abs(change) <= trial.slack) & (trial.slope <= -rules.curvature * search.slope)
    # A slope that grew steeper and then vanished, with no decrease to show for it, has jumped over a dip.
    jumped = (search.low.slope < 2 * search.slope) & (trial.slope >= 0)
    return sufficient, sufficient | (level & ~jumped)


def _is_settled(search: Search, trial: Trial) -> jax.Array:
    """Whether the search ends here, for want of trials or of room, or because it has gone back to its best one."""
    return (trial.remaining <= 0) | (search.step > LONGEST) | (search.step == search.low.step)


def accepts(search: Search, trial: Trial, rules: Rules) -> jax.Array:
    sufficient, decreased = _decreases(search, trial, rules)
    flat = jnp.abs(trial.slope) <= -rules.curvature * search.slope
    # Past a wall the path has kinks, and need not have a flat point.
    bent = (trial.slope > 0) & (trial.predicted > (1 - BENT) * search.step * search.slope)
    best = (trial.value < trial.base) & (trial.last | (_is_settled(search, trial) & (trial.value <= search.low.value)))
    passed = (
        (decreased & flat) | (sufficient & (bent | (not rules.wolfe))) | (decreased & search.capped & (trial.slope < 0))
    )
    return (passed & (trial.value <= search.low.value + trial.slack)) | best  # not on a plateau beyond a dip


def has_leapt(search: Search, trial: Trial) -> jax.Array:
    """Whether a guessed step lowered f in a way that does not fit the slopes, as it would in another basin."""
    unfit = trial.mismatch > LEAP * jnp.abs(trial.predicted) + trial.blur
    return unfit & (trial.value < trial.base) & (search.low.step == 0) & (search.trials < MOST_LEAPS)


def retry(search: Search, trial: Trial, rules: Rules) -> tuple[Search, jax.Array]:
    """After a trial that was not accepted: the search with its next step, and whether it has failed."""
    finite = jnp.isfinite(trial.value) & jnp.isfinite(trial.slope)
    sample = Sample(search.step, jnp.where(finite, trial.value, jnp.inf), trial.slope)
    downhill = (
        _decreases(search, trial, rules)[1] & (trial.slope < 0) & (sample.value <= search.low.value + trial.slack)
    )
    low, high = select(downhill, (sample, search.high), (search.low, sample))

    # Far past the walls, every step gives much the same point. Go on from about where the path met them.
    reached = trial.predicted / search.slope
    clipped = (low.step == 0) & (reached > 0) & (reached < MARGIN * search.step)
    high = high._replace(step=jnp.where(clipped, reached, high.step))

    # A search that must end returns to its best trial, whose gradient was not kept.
    narrow, bracketed = low.step > (1 - rules.narrow) * high.step, jnp.isfinite(high.step)
    retreat = (narrow | (trial.remaining == 1)) & bracketed & (low.value < trial.base)
    failed = _is_settled(search, trial) | (narrow & ~retreat)

    step = jnp.where(
        bracketed, _interpolate(low, high, trial.blur, search.trials), _extrapolate(search.low, sample, trial)
    )
    return search._replace(
        step=jnp.where(retreat, low.step, step), low=low, high=high, trials=search.trials + 1
    ), failed


def _cubic(a: Sample, b: Sample) -> jax.Array:
    """The minimiser of the cubic through both samples, or NaN if it has none."""
    width = b.step - a.step
    z = 3 * (a.value - b.value) / width + a.slope + b.slope
    size = jnp.maximum(jnp.abs(z), jnp.maximum(jnp.abs(a.slope), jnp.abs(b.slope)))  # against overflow
    root = size * jnp.sqrt((z / size) ** 2 - (a.slope / size) * (b.slope / size))
    return b.step - width * (b.slope + root - z) / (b.slope - a.slope + 2 * root)


def _extrapolate(before: Sample, last: Sample, trial: Trial) -> jax.Array:
    """Towards the zero of the slope, as far as f should stay quadratic.

    The mismatch grows as the cube of the step, so this is where it would catch up with the first-order decrease.
    """
    secant = last.step + (last.step - before.step) * last.slope / (before.slope - last.slope)
    secant = jnp.where(last.slope > before.slope, secant, jnp.inf)
    trusted = jnp.sqrt(jnp.abs(trial.predicted) / trial.mismatch)
    least = jnp.where(jnp.abs(trial.predicted) > trial.blur, SAFE_GROWTH, MOST_GROWTH**0.5)
    return jnp.clip(secant, LEAST_GROWTH * last.step, jnp.minimum(jnp.fmax(trusted, least), MOST_GROWTH) * last.step)


def _interpolate(low: Sample, high: Sample, blur: jax.Array, trials: jax.Array) -> jax.Array:
    width = high.step - low.step
    from_base = low.step == 0

    # Against a steep wall a cubic shrinks the step by a third at most. Fit slope * t + c * t^power instead.
    # Where the values differ by rounding alone, power = 2 uses only the slopes.
    power = (high.slope - low.slope) * width / (high.value - low.value - low.slope * width)
    power = jnp.where(jnp.abs(high.value - low.value) <= blur, 2, power)
    # `pow` does not vectorise over a batch, and `log` is slow outside its domain: `python -m benchmarks.batches`.
    is_steep = (power >= 2) & (high.slope > 0)
    steep = jnp.exp(jnp.log(jnp.where(is_steep, low.slope / (low.slope - high.slope), 1)) / (power - 1))
    fraction = jnp.where(is_steep, steep, (_cubic(low, high) - low.step) / width)
    fraction = jnp.where(jnp.isfinite(fraction), fraction, 0.5)
    most = jnp.where(from_base & (trials > 1), 0.5, 1 - MARGIN)  # Noise in the values can make a cubic crawl.
    fraction = jnp.clip(fraction, jnp.where(from_base, FIRST_MARGIN, MARGIN), most)

    # A non-finite trial says nothing about the distance to the domain's edge, so back off ever faster.
    blind = jnp.where(from_base, jnp.exp(math.log(MARGIN) * (1 + scalar(trials) / 2)), 0.5)
    return low.step + width * jnp.where(jnp.isfinite(high.value), fraction, blind)
