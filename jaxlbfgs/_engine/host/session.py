"""What the host does between two stretches of work: it reads the clock, calls back, hears Ctrl-C and moves the bar."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlbfgs._engine.host.interrupt import HeldInterrupt
from jaxlbfgs._engine.host.progress import Bar
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.options import UNLIMITED, read_seconds
from jaxlbfgs._problem.result import Result
from jaxlbfgs._vectors.layout import is_array
from jaxlbfgs._vectors.leaves import is_traced

STRETCH_SECONDS = 0.25  # Soon enough for Ctrl-C, and long against a pause: `python -m benchmarks.watching`.


class Report(NamedTuple):
    """A few scalars on the stretch that has just ended. Under `vmap` each has the shape of the batch."""

    status: Any
    value: Any
    gradient_norm: Any  # None where the work is many solves
    count: Any  # type: ignore[assignment]  # for the bar: the iterations of this call, or the solves that have ended
    evaluations: Any  # of this stretch
    stepped: Any  # whether there is a new iterate for the callback


class Reply(NamedTuple):
    """The host's answer to a report."""

    evaluations: Any  # for the next stretch, or 0 to end. It is the same for all the lanes of a `vmap`.
    status: Any  # the reported one, or why a solve that is running must stop
    seconds: Any  # since the first report


@dataclasses.dataclass
class Pace:
    """How fast the evaluations go. A stretch of unknown pace has only one."""

    per_second: float = 0

    def learn(self, evaluations: int, seconds: float) -> None:
        """`seconds` includes the overhead, and any compilation, so the estimate errs on the slow side."""
        if evaluations:
            self.per_second = evaluations / max(seconds, 1e-5)

    def evaluations(self, seconds: float) -> np.int32:
        return np.int32(min(max(self.per_second * seconds, 1), UNLIMITED))


class Watching(NamedTuple):
    """The options that need the host."""

    progress: bool = False
    callback: Callable[[Result], Any] | None = None
    seconds: Any = None  # `max_seconds`, which may be traced
    total: int | None = None  # the length of the bar

    @classmethod
    def read(cls, progress: Any, callback: Any, max_seconds: Any, max_iterations: Any = None) -> Watching:
        if not isinstance(progress, bool | np.bool_):
            raise TypeError(f"progress must be True or False, not {progress!r}. Under jit, make it static.")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of a Result, not a {type(callback).__name__}.")
        known = progress and max_iterations is not None and not is_traced(max_iterations)
        total = int(max_iterations) if known and max_iterations < UNLIMITED else None
        return cls(bool(progress), callback, read_seconds(max_seconds), total)

    @property
    def wanted(self) -> bool:
        return self.progress or self.callback is not None or self.seconds is not None


UNWATCHED = Watching()


class Session:
    """The host's side of one execution."""

    def __init__(self, watching: Watching, pace: Pace):
        self.watching, self.pace, self.interrupt = watching, pace, HeldInterrupt()
        self._bar: Bar | None = None
        self._resumed = time.perf_counter()
        self._first_report: float | None = None  # The clock starts there, so that compilation does not count.

    def first_evaluations(self) -> np.int32:
        return self.pace.evaluations(STRETCH_SECONDS if self.watching.seconds is None else 0)

    def pause(
        self, report: Report, result: Result | None, budget: Any, agree: Callable[[float], float] = float
    ) -> Reply:
        """`budget` is `max_seconds` or None. Processes that share the work `agree` on the time."""
        status = np.array(report.status)  # This waits for the stretch.
        now = time.perf_counter()
        self.pace.learn(int(np.asarray(report.evaluations).max(initial=0)), now - self._resumed)
        self._first_report = self._first_report or now

        def stop(where: Any, reason: Status) -> None:
            status[(status == Status.RUNNING.value) & where] = reason

        if result is not None:
            stop(self._call_back(result, np.asarray(report.stepped)), Status.STOPPED)
        if self.interrupt.error:
            stop(True, Status.INTERRUPTED)
        elapsed, seconds = time.perf_counter() - self._first_report, STRETCH_SECONDS
        if budget is not None:
            left = np.asarray(budget) - (elapsed := agree(elapsed))
            stop(~(left > 0), Status.MAX_SECONDS)
            seconds = float(np.min(left, where=left > 0, initial=seconds))
        if self.watching.progress:
            self._show(report, status)
        self._resumed = time.perf_counter()
        is_running = (status == Status.RUNNING.value).any()
        return Reply(self.pace.evaluations(seconds) if is_running else np.int32(0), status, np.float32(elapsed))

    def _call_back(self, result: Result, stepped: np.ndarray) -> np.ndarray:
        """Which solves the callback stops. It sees those of a batch one by one."""
        stops = np.zeros_like(stepped)
        for lane in map(tuple, np.argwhere(stepped).tolist()):
            stops[lane] = self._stops_at(_lane(result, lane) if lane else result)
        return stops

    def _stops_at(self, result: Result) -> bool:
        """Only a boolean counts, so a one-line lambda may return anything."""
        assert self.watching.callback is not None
        try:
            answer = self.watching.callback(result)
        except StopIteration:
            return True
        return answer is True or (is_array(answer) and answer.dtype == bool and bool(answer))

    def _show(self, report: Report, status: np.ndarray) -> None:
        total = self.watching.total
        if report.gradient_norm is None:
            self._bar = self._bar or Bar(total and total * status.size, "solve")
            self._bar.show_solves(int(np.sum(report.count)), report.value)
        elif status.ndim:
            self._bar = self._bar or Bar(status.size, "solve")
            self._bar.show_solves(np.count_nonzero(status != Status.RUNNING), report.value, report.gradient_norm)
        else:
            self._bar = self._bar or Bar(total, "it")
            figures = f"value={float(report.value):.9g}, gradient={float(report.gradient_norm):.2g}"
            ending = "" if status == Status.RUNNING else f", {Status(int(status)).name}"
            self._bar.show(int(report.count), figures + ending)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _lane(result: Result, lane: tuple[int, ...]) -> Result:
    return jax.tree.map(lambda array: array[lane], result)
