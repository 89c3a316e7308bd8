"""The host's loop: evaluate, tell, call back, and judge the stalls."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxlbfgs._method.status import Status
from jaxlbfgs.scipy._differences import FORWARD_STEP
from jaxlbfgs.scipy._hess_inv import DEFAULT_PAIRS
from jaxlbfgs.scipy._noise import FLAT_DECREASE, Standpoint, is_flat, likely_sizes, meets_ftol, probes, rebounds
from jaxlbfgs.scipy._objective import Objective, Point
from jaxlbfgs.scipy._stepper import Bounds, Stepper

STALLS = (Status.PRECISION_LIMIT, Status.LINE_SEARCH_FAILED)
VERDICTS = (*STALLS, Status.CONVERGED, Status.GTOL_REACHED, Status.FTOL_REACHED)
FLOAT32_SPACING = float(np.finfo(np.float32).eps)


class Outcome(NamedTuple):
    path: Sequence[Point]  # the latest iterates
    status: Status
    iterations: int


class Limits(NamedTuple):
    maxiter: float
    maxfun: float
    maxls: float
    gtol: float | None  # None asks for the solver's default rule.
    ftol: float  # Zero turns this test off.


class Solve:
    """One solve from `x0`, which is within the bounds."""

    def __init__(self, objective: Objective, x0: np.ndarray, bounds: Bounds | None, memory: int | None, limits: Limits):
        self.objective, self.differences, self.limits, self.x0 = objective, objective.differences, limits, x0
        self.box = bounds or (np.array(-np.inf), np.array(np.inf))
        # The path ends at the iterate. With differences, its last steps may all be too short for `hess_inv`.
        self.path = deque([objective(x0)], maxlen=None if self.differences else (memory or DEFAULT_PAIRS) + 1)
        options = {"max_iterations": limits.maxiter, "max_evaluations": limits.maxfun, "max_line_search": limits.maxls}
        options |= {} if limits.gtol is None else {"gtol": limits.gtol}
        self.stepper = Stepper(x0, bounds, memory, options, exact=not self.differences)
        self.proposal = x0, x0  # the ends of the latest step that the curvature model chose
        self.probed: Point | None = None
        self.fitted = np.inf  # the value at which the differences were last fitted to the unknowns

    def run(self, callback: Callable[[Point], bool] | None) -> Outcome:
        """`callback` sees each iterate, and returns whether to stop."""
        latest, iterations, reopened = self.path[-1], 0, False
        while True:
            trial, status, count = self.stepper.tell(latest.value, latest.grad)
            stepped, iterations = count > iterations, count
            moved = stepped or reopened
            if moved:
                self.path.append(latest)
            point = self.path[-1]
            stalled = np.array_equal(trial, point.x)  # The solver has ended, or wants to restart.
            if stepped and not stalled:
                self.proposal = point.x, trial

            if stepped and callback is not None and callback(point):
                status, reopened = Status.STOPPED, False
            else:
                status, reopened = self._review(status, trial, stepped, moved, stalled)
                if (reopened or status in VERDICTS) and self._refit():
                    status, reopened = Status.RUNNING, True
            if status == Status.RUNNING and not self._affordable():
                status = Status.MAX_EVALUATIONS
            if status != Status.RUNNING:
                return Outcome(self.path, Status(status), iterations)
            if reopened:
                self.stepper.reopen()
                latest = self.objective(point.x)
            else:
                latest = point if stalled else self.objective(trial)

    def _review(self, status: int, trial: np.ndarray, stepped: bool, moved: bool, stalled: bool) -> tuple[int, bool]:
        """The solver's status in the light of the noise, and whether to go on with coarser differences."""
        differences, limits, point = self.differences, self.limits, self.path[-1]
        running, default_rule = status == Status.RUNNING, limits.gtol is None
        if running and stepped and limits.ftol and meets_ftol(self._here(), self.path[-2].value, limits.ftol):
            return Status.FTOL_REACHED, False
        if running and moved and differences and default_rule:
            drop = np.inf if differences.is_provisional else self.path[0].value - point.value
            status = Status.CONVERGED if is_flat(Standpoint(point, trial - point.x, self.box), drop) else status

        stuck = status in STALLS or (running and self._is_unresolved(trial, moved and not stalled))
        if differences and differences.is_provisional and (stuck or status == Status.CONVERGED):
            return Status.RUNNING, differences.coarsen()
        if status == Status.CONVERGED or (stuck and self._is_minimum()):
            return Status.CONVERGED, False
        if stuck and stalled and differences and differences.coarsen():
            return Status.RUNNING, True
        return status, False

    def _refit(self) -> bool:
        """Whether the steps of the differences had to change, which voids any verdict on their gradient."""
        (x, value, _), differences, objective = self.path[-1], self.differences, self.objective
        typical = max(abs(value), 1e-2 * min(self.path[0].value - value, 1))  # The minimum may be zero.
        if not (differences and typical and self.fitted - value > 1e-2 * typical):
            return False
        self.fitted = value
        changed = differences.fit_sizes(objective.sample, x, value, typical, self.limits.maxfun - objective.nfev)
        if changed and differences.is_provisional:
            differences.coarsen()
        return changed

    def _here(self) -> Standpoint:
        return Standpoint(self.path[-1], self.proposal[1] - self.proposal[0], self.box)

    def _affordable(self) -> bool:
        return self.objective.nfev + self.objective.cost <= self.limits.maxfun

    def _is_minimum(self) -> bool:
        if self.probed is self.path[-1]:
            return False
        self.probed, here = self.path[-1], self._here()
        usual = self.differences.sizes(here.point.x) if self.differences else 1
        return all(
            any(self._affordable() and rebounds(here, self.objective(probe)) for probe in probes(here, sizes))
            for sizes in likely_sizes(here.point.x, self.x0, usual)
        )

    def _is_unresolved(self, trial: np.ndarray, is_first: bool) -> bool:
        """Whether `trial` is too close to be worth evaluating, so that there is no need to wait for a failure."""
        x, value, grad = self.path[-1]
        if self.objective.is_float32 and (self.differences or self.limits.gtol is None):
            # The first trial of a search is always taken: even a tiny step can reveal a flat valley.
            return not is_first and bool((np.abs(trial - x) <= FLOAT32_SPACING * np.abs(x)).all())
        if not self.differences or (np.abs(trial - x) > FORWARD_STEP * self.differences.sizes(x)).any():
            return False
        # An unknown in a tiny unit gains much from a tiny step.
        return self.differences.is_provisional or not (is_first and grad @ (x - trial) > FLAT_DECREASE * abs(value))
