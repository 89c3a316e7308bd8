"""Compare the gradient with central differences along one direction, without knowing the right step.

No single step suits mixed units, cancellation and kinks, so a ladder of steps is tried, starting from
eps^(1/3) of each unknown's size. One rung that agrees closely confirms the gradient. To refute it, three rungs
in a row must show the same gap, well above their errors: a gap from rounding grows as the step shrinks, one
from truncation grows with the step, and only a wrong slope stays put.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxlbfgs._diagnosis.probe import Probe

MARGIN = 4  # How many times its estimated error a gap must be, to count as evidence.
MOST_RUNGS = 24  # Each way from the first: fourteen decades.


class Direction(NamedTuple):
    entries: np.ndarray  # the unknowns that move
    size: np.ndarray  # by how much, at a step of 1

    def part(self, which: slice) -> Direction:
        return Direction(self.entries[which], self.size[which])


class Rung(NamedTuple):
    """What the three points at -step, 0 and +step show. All are NaN if one of them is not finite."""

    step: float
    slope: float  # the gradient's, at the middle
    gap: float  # the difference quotient, minus the gradient's mean slope by Simpson's rule
    truncation: float  # the second difference of the slopes, which bounds the gap even across a kink
    rounding: float  # of the difference of the values
    steepest: float  # the largest of the three slopes
    change: float  # the larger of the two differences from the middle value
    bend: float  # the second difference of the values, as the slopes predict it
    bend_gap: float  # how far the values miss that

    @property
    def error(self) -> float:
        """A bound on the error of `slope`."""
        return abs(self.gap) + self.truncation + self.rounding / (2 * self.step)


class Comparison(NamedTuple):
    norm: float  # the slope that the gradient would have, if its terms did not cancel
    error: float  # the least of the rungs' bounds
    evidence: Rung | None  # against the gradient


def measure(probe: Probe, direction: Direction, step: float) -> Rung:
    """Next to a bound the three points shift inward, so the difference stays central."""
    entries, half = direction.entries, step * direction.size
    centre = probe.centre(entries, half)
    a, m, b = samples = [probe.nudged(entries, centre + side * half) for side in (-1, 0, 1)]
    xa, xm, xb = (sample.x[entries] for sample in samples)
    ga, gm, gb = (sample.g[entries] for sample in samples)
    width = float(np.mean((xb - xa) / direction.size))  # after rounding
    if not width > 0 or not all(np.isfinite(part).all() for part in (a.value, m.value, b.value, ga, gm, gb)):
        return Rung(*[math.nan] * len(Rung._fields))
    sa, sm, sb = (float(g @ (xb - xa)) / width for g in (ga, gm, gb))
    bend = float((gb + gm) @ (xb - xm) + (ga + gm) @ (xa - xm)) / 2
    return Rung(
        step=width / 2,
        slope=sm,
        gap=(b.value - a.value) / width - (sa + 4 * sm + sb) / 6,
        truncation=abs((sa + sb) / 2 - sm),
        rounding=max(probe.rounding(sample, entries) for sample in samples),
        steepest=max(abs(sa), abs(sm), abs(sb)),
        change=max(abs(a.value - m.value), abs(b.value - m.value)),
        bend=abs(bend),
        bend_gap=abs((a.value - m.value) + (b.value - m.value) - bend),
    )


def compare(probe: Probe, direction: Direction, rtol: float) -> Comparison:
    """Climb down while the error is one of truncation, then up until it is."""
    entries, size = direction
    eps = float(probe.spacing[entries].max())
    ratio = 4.0 if eps < 1e-5 else 2.0  # Half precision has room for few rungs.
    longest = probe.eps ** (1 / 6)
    first = longest / ratio ** round(math.log(longest / eps ** (1 / 3), ratio))

    # A tiny unknown may be a large one that is close to zero, so the ladder goes on to steps that suit a size of 1.
    room = (probe.upper[entries] - probe.lower[entries]) / 2
    stretch = float(np.min(np.minimum(longest * np.maximum(abs(size), 1), room) / abs(size)))
    upward = list(range(1, int(math.log(stretch / first, ratio) + 1e-9) + 1))
    del upward[MOST_RUNGS // 2 : -MOST_RUNGS // 2]

    norm = float(np.linalg.norm(probe.here.g[entries] * size))
    tolerance, rungs = rtol * norm, list[Rung]()
    for level in range(0, -MOST_RUNGS, -1):
        rung = measure(probe, direction, first * ratio**level)
        if rung.error <= tolerance:
            return Comparison(norm, rung.error, None)
        rungs.insert(0, rung)
        if rung.error <= 2 * rung.rounding / rung.step or _evidence(rungs, tolerance):
            break
        if first * ratio**level * abs(size).max() < ratio * eps * abs(probe.here.x[entries]).max():
            break
    for level in upward:
        top = rungs[-1]
        if not top.truncation <= abs(top.gap) + top.rounding / top.step and not _evidence(rungs, tolerance):
            break
        rungs.append(measure(probe, direction, first * ratio**level))
        if rungs[-1].error <= tolerance:
            return Comparison(norm, rungs[-1].error, None)
    error = min((rung.error for rung in rungs if math.isfinite(rung.error)), default=math.inf)
    return Comparison(norm, error, _evidence(rungs, tolerance))


def _noise(rungs: list[Rung]) -> float:
    """The largest mismatch of the values that goes away at a longer step.

    Rounding inside the objective can hide a whole term from short steps, as in `cos(x) - 1`, and the gap then
    stays put just as that of a wrong gradient does.
    """
    noise = 0.0
    for i, short in enumerate(rungs):
        missed = abs(short.gap) * 2 * short.step
        for long in rungs[i + 1 :]:
            expected = long.steepest * long.step
            closes = long.error < 0.2 * abs(short.gap) and expected > 2 * missed
            wakes = short.change == 0 and expected / 3 < long.change < expected * 3
            if closes or wakes:
                noise = max(noise, missed)
            if short.bend_gap > 0.1 * short.bend and long.bend_gap < 0.02 * long.bend:
                noise = max(noise, short.bend_gap)
    return noise


def _evidence(rungs: list[Rung], tolerance: float) -> Rung | None:
    """The most accurate rung among any three in a row that show the same significant gap."""
    noise = _noise(rungs)

    def doubt(rung: Rung) -> float:
        return rung.truncation + (rung.rounding + noise + rung.bend_gap / MARGIN) / (2 * rung.step)

    found = list[Rung]()
    for run in zip(rungs, rungs[1:], rungs[2:], strict=False):
        significant = all(abs(rung.gap) > max(MARGIN * doubt(rung), tolerance) for rung in run)
        if significant and all(abs(rung.gap - run[1].gap) < 0.15 * abs(run[1].gap) for rung in run):
            found += run
    return min(found, key=doubt, default=None)


def worst_entry(probe: Probe, direction: Direction, step: float) -> Direction:
    """Halve a direction that shows a gap at `step`, down to one unknown."""
    while (count := len(direction.entries)) > 1:
        halves = direction.part(slice(count // 2)), direction.part(slice(count // 2, None))
        direction = max(halves, key=lambda half: np.nan_to_num(abs(measure(probe, half, step).gap)))
    return direction
