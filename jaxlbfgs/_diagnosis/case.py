"""What every verdict starts from: the solver's report, and which changes of the value count for something."""

import math
from typing import NamedTuple

import numpy as np

from jaxlbfgs._diagnosis.landscape import Descent, Landscape
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.layout import PyTree

NEAR = 1e-3  # a relative distance
UNFINISHED = (
    Status.RUNNING,
    Status.MAX_ITERATIONS,
    Status.MAX_EVALUATIONS,
    Status.STOPPED,
    Status.INTERRUPTED,
    Status.MAX_SECONDS,
)


class Finding(NamedTuple):
    verdict: str
    leaves: tuple[str, ...]
    """The leaves concerned, such as `"params['w']"`, where the finding is about some."""
    text: str
    """What was measured, and what to try."""
    suggestion: PyTree = None
    """For "bad_scaling", a `scale`. For "saddle", "plateau" and "stopped_early", `params` with a lower value."""


class Solve(NamedTuple):
    """What the solver reported."""

    status: Status
    converged: bool
    progress: float  # how far the value fell from the start
    value: float
    evaluations: int
    non_finite: int
    default_rule: bool
    preconditioned: bool


class Case:
    """One solve under examination. `notes` collects the remarks on what is no fault."""

    def __init__(self, land: Landscape, solve: Solve):
        self.land, self.probe, self.solve, self.notes = land, land.probe, solve, list[str]()
        probe, value = self.probe, abs(land.value)
        self.curvature, self.progress = land.curvature, solve.progress

        # Where the minimum is zero, the value's own size says nothing. Its natural range stands in: the progress
        # made, or the change from moving each unknown by its size, whichever is less.
        changes = (land.sizes / self.curvature.units) ** 2
        natural = float(np.nansum(changes))
        self.range = min(natural, self.progress or math.inf)
        certain = min(self.range, float(np.nansum(changes[probe.here.x != 0])))  # The size of a zero is a guess.
        self.rounding = probe.rounding(probe.here)
        self.noise = probe.noise = land.noise()
        # A change of the value that is more than rounding, noise and the tail of a converging sequence.
        self.material = probe.eps ** (2 / 3) * value + 10 * probe.rounding(probe.here) + max(probe.eps, 1e-10) * certain
        self.level = max(self.material, 10 * probe.eps * self.progress)  # or no more than rounding was at the start
        if abs(land.value - solve.value) > 10 * self.material + 100 * probe.eps * natural:
            raise ValueError(
                f"fun gives {land.value:.9g} at result.params, but result.value is {solve.value:.9g}. "
                "Pass the fun and args that produced this result."
            )

        # What plain descent still gains, as far as the gradient accounts for it.
        self.downhill = [self.curvature.newton, -land.slope * np.nan_to_num(self.curvature.units) ** 2]
        self.downhill.append(-land.slope * land.sizes**2)
        walks = [land.walk((step * 2.0**k for k in range(-12, 6)), self.material) for step in self.downhill[:2]]
        walks.append(land.walk(land.outward(self.downhill[2]), self.material))
        self.blocked = any(math.isnan(p.drop) and p.promised > self.material for p in walks[0][:13])
        self.gain = self.best([p for walk in walks for p in walk if p.drop <= 3 * p.promised])
        self.escape = max(self.material, 1e-4 * min(value, self.progress), 10 * self.gain.drop)

    def best(self, points: list[Descent]) -> Descent:
        return max([Descent(self.probe.here.x, 0.0, 0.0), *(p for p in points if p.drop > 0)], key=lambda p: p.drop)

    def worthwhile(self) -> float:
        """A drop that is worth another solve."""
        value, tolerance = abs(self.land.value), max(self.probe.eps, 1e-10)
        if self.solve.converged and not self.solve.default_rule:
            tolerance = 1e-2  # Whoever gives a tolerance accepts some remainder.
        return max(self.material, tolerance * self.progress, min(1e-3 * value, max(self.progress, 1e3 * self.material)))
