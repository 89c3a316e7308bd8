"""The host's loop: evaluate, tell and call back. The solver gives the verdict, on the best differences to be had."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxlbfgs._method.findings import Finding, Findings
from jaxlbfgs._method.progress import NEAR_ZERO
from jaxlbfgs._method.status import Status
from jaxlbfgs.scipy._differences import CENTRAL, EXTRAPOLATED
from jaxlbfgs.scipy._hess_inv import DEFAULT_PAIRS
from jaxlbfgs.scipy._objective import Objective, Point
from jaxlbfgs.scipy._stepper import Bounds, Reply, Stepper

STALLS = (Status.PRECISION_LIMIT, Status.LINE_SEARCH_FAILED)
FAILURES = (*STALLS, Status.DIVERGED)
VERDICTS = (*STALLS, Status.NOT_FINITE, Status.CONVERGED, Status.GTOL_REACHED, Status.FTOL_REACHED)
REFIT = 1e-6  # The steps of the differences are fitted again once f has fallen by this share...
NOISIER = 4  # ...or the solver has found this many times more noise in it.
MOST_RETRIES = 2  # A search that needs more, all within the steps of the differences, is only chasing their error.


class Outcome(NamedTuple):
    path: Sequence[Point]  # the latest iterates
    status: Status
    iterations: int
    findings: Findings | None  # of the solver's check, after one of the FAILURES


class Solve:
    """One solve from `x0`, which is within the bounds. `limits` holds tolerances and budgets, named as in `run`."""

    def __init__(
        self, objective: Objective, x0: np.ndarray, bounds: Bounds | None, memory: int | None, limits: dict[str, float]
    ):
        self.objective, self.differences, self.maxfun = objective, objective.differences, limits["max_evaluations"]
        # The path ends at the iterate. With differences, its last steps may all be too short for `hess_inv`.
        self.path = deque([objective(x0)], maxlen=None if self.differences else (memory or DEFAULT_PAIRS) + 1)
        self.stepper = Stepper(x0, bounds, memory, limits)
        self.fitted = math.inf  # the value at which the steps of the differences were last fitted

    def run(self, callback: Callable[[Point], bool] | None) -> Outcome:
        """`callback` sees each iterate, and returns whether to stop."""
        latest, iterations = self.path[-1], 0
        while True:
            reply = self.stepper.tell(latest.value, latest.grad)
            if reply.iterations > iterations:
                iterations = reply.iterations
                self.path.append(latest)
                if callback is not None and callback(latest):
                    return Outcome(self.path, Status.STOPPED, iterations, None)

            status, findings = self._verdict(reply)
            improved = self._lower_precision(status) or self._improve_differences(reply, status)
            if status != Status.RUNNING and not improved:
                return Outcome(self.path, status, iterations, findings)
            if self.objective.nfev + self.objective.cost > self.maxfun:
                return Outcome(self.path, Status.MAX_EVALUATIONS, iterations, None)

            point, differences = self.path[-1], self.differences
            if improved:
                self.stepper.reopen()
                self.path.append(latest := self.objective(point.x))
            elif reply.retries > MOST_RETRIES and differences and not differences.resolves(point.x, reply.trial):
                self.stepper.give_up_search()
                latest = point
            else:
                latest = point if np.array_equal(reply.trial, point.x) else self.objective(reply.trial)

    def _verdict(self, reply: Reply) -> tuple[Status, Findings | None]:
        """As in SciPy, a minimum is a success even if the tolerance is out of reach."""
        if reply.status not in FAILURES:
            return reply.status, None
        findings = self.stepper.findings()
        if reply.status == Status.PRECISION_LIMIT and findings.finding in (Finding.MINIMUM, Finding.NEAR_MINIMUM):
            return Status.CONVERGED, None
        return reply.status, findings

    def _lower_precision(self, status: Status) -> bool:
        """Whether the solver has failed for expecting float64 of an objective in float32, and now knows better."""
        if status not in STALLS or not self.objective.is_float32 or self.stepper.precision == "float32":
            return False
        self.stepper.precision = "float32"
        return True

    def _improve_differences(self, reply: Reply, status: Status) -> bool:
        """Whether they have changed, which voids what the solver has made of their gradient at the iterate."""
        differences, (x, value, _) = self.differences, self.path[-1]
        if not (differences and differences.is_adaptive and math.isfinite(value)):
            return False
        running = status == Status.RUNNING
        at_rest = status in VERDICTS or (running and reply.is_checking)
        if status in VERDICTS and (noise := float(self.stepper.findings().noise)) > NOISIER * differences.noise:
            differences.noise, self.fitted = noise, math.inf
        if differences.is_provisional:
            rung, is_outworn = CENTRAL, at_rest or (running and not differences.resolves(x, reply.trial))
        elif at_rest and self._refit():
            return True
        else:
            rung, is_outworn = EXTRAPOLATED, status in STALLS
        if not (is_outworn and differences.climb(rung)):
            return False
        self.fitted = math.inf
        self._refit()
        return True

    def _refit(self) -> bool:
        """Whether the steps of the differences had to change."""
        (x, value, _), objective = self.path[-1], self.objective
        typical = max(abs(value), NEAR_ZERO * min(self.path[0].value - value, 1)) or 1.0
        if not self.differences or self.fitted - value <= REFIT * typical:
            return False
        self.fitted = value
        return self.differences.fit_sizes(objective.sample, x, value, typical, self.maxfun - objective.nfev)
