"""What happens between two stretches of a solve: the clock, the bar and the callback.

A solve that is watched, or that can be interrupted, runs as a series of stretches of one compiled loop. A pause
changes nothing, so the iterates do not depend on where the pauses fall.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._engine.batches.batch import advance
from jaxlbfgs._engine.host.progress import Bar
from jaxlbfgs._method import access
from jaxlbfgs._method.lifecycle import halt
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.options import UNLIMITED
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import is_array
from jaxlbfgs._vectors.leaves import is_traced

STRETCH_SECONDS = 0.25  # Soon enough for Ctrl-C, and long against a pause: `python -m benchmarks.watching`.


class Report(NamedTuple):
    """A few scalars on the stretch that has just ended."""

    status: jax.Array
    value: jax.Array
    gradient_norm: jax.Array
    iterations: jax.Array  # of this call
    evaluations: jax.Array  # of this stretch
    stepped: jax.Array  # whether the stretch reached a new iterate


def stretch(objective: Program, state: State, iterations: Any, evaluations: Any) -> tuple[Result, Report]:
    """Go on for at most this many more iterations and evaluations."""
    before = access.summary(state)

    def total(used: jax.Array, more: Any) -> jax.Array:
        return used + jnp.minimum(more, UNLIMITED - used)

    result = advance(objective, state, total(before.iterations, iterations), total(before.evaluations, evaluations))
    return result, Report(
        status=result.status,
        value=access.summary(result.state).value,
        gradient_norm=access.summary(result.state).gradient_norm,
        iterations=result.iterations - state.problem.first_iteration,
        evaluations=result.evaluations - before.evaluations,
        stepped=result.iterations > before.iterations,
    )


def halt_result(result: Result, status: Status) -> Result:
    state = halt(result.state, status.value)
    return dataclasses.replace(result, status=access.summary(state).status, state=state)


@dataclasses.dataclass
class Pace:
    """How many evaluations fill a stretch. The first is one, since nothing is known of their cost."""

    evaluations: int = 1

    def learn(self, evaluations: int, seconds: float) -> None:
        """`seconds` includes the overhead, and any compilation, so the estimate errs on the short side."""
        if evaluations:
            self.evaluations = max(1, int(evaluations * STRETCH_SECONDS / max(seconds, 1e-5)))
            self.evaluations = min(self.evaluations, UNLIMITED)


class Watching(NamedTuple):
    """The options of `run` that need the host."""

    progress: bool = False
    callback: Callable[[Result], Any] | None = None
    total: int | None = None  # iterations, for the bar

    @classmethod
    def read(cls, progress: Any, callback: Any, max_iterations: Any) -> Watching:
        if not isinstance(progress, bool | np.bool_):
            raise TypeError(f"progress must be True or False, not {progress!r}. Under jit, make it static.")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of a Result, not a {type(callback).__name__}.")
        known = progress and max_iterations is not None and not is_traced(max_iterations)
        return cls(bool(progress), callback, int(max_iterations) if known and max_iterations < UNLIMITED else None)

    @property
    def wanted(self) -> bool:
        return self.progress or self.callback is not None

    @property
    def iterations(self) -> np.ndarray:
        """The most that one stretch may take."""
        return np.asarray(UNLIMITED if self.callback is None else 1, np.int32)


UNWATCHED = Watching()


class Monitor:
    """The bar and the callback of one solve, or of one batch of solves."""

    def __init__(self, watching: Watching):
        self._watching = watching
        self._bar: Bar | None = None

    def stops_at(self, result: Result) -> bool:
        """Show an iterate to the callback. Only a boolean counts, so a one-line lambda may return anything."""
        assert self._watching.callback is not None
        try:
            answer = self._watching.callback(result)
        except StopIteration:
            return True
        return answer is True or (is_array(answer) and answer.dtype == bool and bool(answer))

    def show(self, report: Report, status: Any) -> None:
        if not self._watching.progress:
            return
        if np.ndim(status):
            self._bar = self._bar or Bar(np.size(status), "solve")
            self._bar.show_solves(status, report.value, report.gradient_norm)
            return
        self._bar = self._bar or Bar(self._watching.total, "it")
        figures = f"value={float(report.value):.9g}, gradient={float(report.gradient_norm):.2g}"
        ending = "" if status == Status.RUNNING else f", {Status(int(status)).name}"
        self._bar.show(int(report.iterations), figures + ending)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
