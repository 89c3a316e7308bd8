"""A solve outside `jit` and `vmap`: a Python loop over compiled stretches, each of which reuses the state."""

import contextlib
import functools
import sys
import time
from collections.abc import Hashable

import jax
import numpy as np

from jaxlbfgs._engine.host.interrupt import HeldInterrupt, hand_over
from jaxlbfgs._engine.host.monitor import Monitor, Pace, Watching, halt_result, stretch
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.program import MOST_COMPILED, Program, call_compiled
from jaxlbfgs._vectors.leaves import spans_processes

LOCKSTEP_EVALUATIONS = 16  # Processes that share a solve must pause together, so none may go by its own clock.


@functools.lru_cache(maxsize=4 * MOST_COMPILED)
def _pace(program: Hashable) -> Pace:
    """Remembered between calls, so that a small solve is one dispatch from its second time on."""
    return Pace()


def solve_eagerly(objective: Program, state: State, watching: Watching) -> Result:
    """Run to the end, to a stop by the callback, or to Ctrl-C. `state` is consumed."""
    problem = state.problem
    pace = _pace((hash(objective.code), problem.method, problem.memory, problem.precondition is None))
    lockstep = spans_processes((objective, state))
    result = None
    try:
        with HeldInterrupt() as interrupt, contextlib.closing(Monitor(watching)) as monitor:
            while True:
                evaluations = np.asarray(LOCKSTEP_EVALUATIONS if lockstep else pace.evaluations, np.int32)
                result, began = None, time.perf_counter()  # The last result is about to lose its arrays.
                result, report = call_compiled(stretch, objective, state, watching.iterations, evaluations, donate=True)
                state, status = result.state, Status(int(report.status))
                pace.learn(int(report.evaluations), time.perf_counter() - began)

                stop = False
                if watching.callback is not None and report.stepped:
                    stop, state = _call_back(monitor, result)
                if status == Status.RUNNING and (stop or interrupt.error):
                    status = Status.STOPPED if stop else Status.INTERRUPTED
                    result = halt_result(result, status)
                monitor.show(report, status)
                if status != Status.RUNNING:
                    return result
    except KeyboardInterrupt as error:
        if result is not None:
            hand_over(error, halt_result(result, Status.INTERRUPTED))
        raise


def _call_back(monitor: Monitor, result: Result) -> tuple[bool, State]:
    """Whether the callback asks to stop, and a state that is safe to donate afterwards.

    Copying the history at every iteration would cost more than the iteration does, so only the arrays that the
    callback has kept are copied. It is given new containers, which makes any part that it keeps show in the
    reference counts of the arrays.
    """
    arrays, structure = jax.tree.flatten(result.state)
    before = list(map(sys.getrefcount, arrays))
    stop = monitor.stops_at(jax.tree.map(lambda array: array, result))
    kept = [i for i, count in enumerate(list(map(sys.getrefcount, arrays))) if count != before[i]]
    for i, copy in zip(kept, jax.device_put([arrays[i] for i in kept], may_alias=False), strict=True):
        arrays[i] = copy
    return stop, jax.tree.unflatten(structure, arrays)
