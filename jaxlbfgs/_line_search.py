"""The line search, on scalars alone: from the value and slope at a trial, accept, fail, or try another step.

phi(t) is the objective along the projected path, and t = 1 is the step that the curvature model proposes.
A trial is accepted under the strong Wolfe conditions, or under sufficient decrease alone for "armijo". Where
rounding hides the decrease, the slope stands in for it (Hager and Zhang, 2005).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._vector import scalar, select

DECREASE = 1e-4  # c1 and c2 of the Wolfe conditions: loose, so that t = 1 usually passes.
CURVATURE = 0.9
LEAST_GROWTH, MOST_GROWTH = 1.1, 10.0  # of the step, before the minimum is bracketed
MARGIN = 0.1  # Trials keep this fraction of a bracket from its ends, so that it always shrinks...
FIRST_MARGIN = 0.01  # ...but a first step may be wrong by orders of magnitude.
NARROW = 0.01  # A bracket this narrow holds a kink or noise. Its lower end is as good as any point in it.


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


class Verdict(NamedTuple):
    search: Search
    accepted: jax.Array
    failed: jax.Array


def start(value: jax.Array, slope: jax.Array, step: jax.Array) -> Search:
    high = Sample(scalar(jnp.inf), scalar(jnp.inf), scalar(0))
    return Search(step, slope, Sample(scalar(0), value, slope), high, jnp.int32(0))


def advance(
    search: Search,
    base: jax.Array,
    value: jax.Array,
    slope: jax.Array,
    *,
    predicted: jax.Array,
    ceiling: jax.Array,
    remaining: jax.Array,
    out_of_budget: jax.Array,
    wolfe: bool,
    c1: float = DECREASE,
    c2: float = CURVATURE,
) -> Verdict:
    """Judge the trial at `search.step`.

    Args:
        base: phi(0).
        value, slope: phi and phi' at the trial.
        predicted: the first-order change of f from the base to the trial.
        ceiling: the highest value that counts as equal to `base` within rounding.
        remaining: how many more trials this search may take.
        out_of_budget: whether this is the solve's last evaluation, whose gain must not be lost.
    """
    trial = Sample(search.step, value, slope)
    finite = jnp.isfinite(value) & jnp.isfinite(slope)
    sufficient = (value <= base + c1 * jnp.minimum(predicted, 0)) & (value < base)
    decreased = finite & (sufficient | ((value <= ceiling) & (slope <= -CURVATURE * search.slope)))
    flat = jnp.abs(slope) <= -c2 * search.slope
    slack = jnp.maximum(ceiling - base, 0)

    downhill = decreased & (slope < 0) & (value <= search.low.value + slack)
    low, high = select(downhill, trial, search.low), select(downhill, search.high, trial)
    high = high._replace(value=jnp.where(downhill | finite, high.value, jnp.inf))
    narrow = low.step > (1 - NARROW) * high.step

    settled = (remaining <= 0) | out_of_budget | narrow | (search.step == search.low.step)
    best = finite & (value < base) & ((value <= search.low.value) | out_of_budget)
    accepted = (decreased & (flat | (not wolfe))) | (settled & best)

    # A search that must end returns to its best trial, whose gradient was not kept.
    retreat = (narrow | (remaining == 1)) & jnp.isfinite(high.step) & (low.value < base)
    failed = ~accepted & ((remaining <= 0) | (narrow & ~retreat) | (search.step == search.low.step))

    beyond = _extrapolate(search.low, trial, slack)
    within = _interpolate(low, high, slack, search.trials)
    step = jnp.where(retreat, low.step, jnp.where(jnp.isfinite(high.step), within, beyond))
    return Verdict(Search(step, search.slope, low, high, search.trials + 1), accepted, failed)


def _cubic(a: Sample, b: Sample) -> jax.Array:
    """The minimiser of the cubic through both samples, or NaN if it has none."""
    width = b.step - a.step
    z = 3 * (a.value - b.value) / width + a.slope + b.slope
    size = jnp.maximum(jnp.abs(z), jnp.maximum(jnp.abs(a.slope), jnp.abs(b.slope)))  # against overflow
    root = size * jnp.sqrt((z / size) ** 2 - (a.slope / size) * (b.slope / size))
    return b.step - width * (b.slope + root - z) / (b.slope - a.slope + 2 * root)


def _extrapolate(before: Sample, trial: Sample, slack: jax.Array) -> jax.Array:
    cubic = _cubic(before, trial)
    secant = trial.step + (trial.step - before.step) * trial.slope / (before.slope - trial.slope)
    secant = jnp.where(trial.slope > before.slope, secant, jnp.inf)
    step = jnp.where((cubic > trial.step) & (before.value - trial.value > slack), cubic, secant)
    return jnp.clip(step, LEAST_GROWTH * trial.step, MOST_GROWTH * trial.step)


def _interpolate(low: Sample, high: Sample, slack: jax.Array, trials: jax.Array) -> jax.Array:
    width = high.step - low.step
    from_base = low.step == 0

    # Against a steep wall a cubic shrinks the step by a third at most. Fit slope * t + c * t^power instead.
    # Where the values differ by rounding alone, power = 2 uses only the slopes.
    power = (high.slope - low.slope) * width / (high.value - low.value - low.slope * width)
    power = jnp.where(jnp.abs(high.value - low.value) <= slack, 2, power)
    steep = (low.slope / (low.slope - high.slope)) ** (1 / (power - 1))
    fraction = jnp.where((power >= 2) & (high.slope > 0), steep, (_cubic(low, high) - low.step) / width)
    fraction = jnp.where(jnp.isfinite(fraction), fraction, 0.5)
    fraction = jnp.clip(fraction, jnp.where(from_base, FIRST_MARGIN, MARGIN), 1 - MARGIN)

    # A non-finite trial says nothing about the distance to the domain's edge, so back off ever faster.
    blind = jnp.where(from_base, MARGIN ** (1 + scalar(trials) / 2), 0.5)
    return low.step + width * jnp.where(jnp.isfinite(high.value), fraction, blind)
