"""One solve, or under `vmap` a batch of them, as a job for the host loop."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._engine.batches.batch import advance
from jaxlbfgs._engine.host.loop import Job, run_eagerly, run_traced
from jaxlbfgs._engine.host.session import Pace, Report, Watching
from jaxlbfgs._method import access
from jaxlbfgs._method.lifecycle import halt
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.options import UNLIMITED
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.program import MOST_COMPILED, Program, call_compiled
from jaxlbfgs._vectors.leaves import is_traced


def run_to_end(objective: Program, state: State, watching: Watching) -> Result:
    """Go on until the solve ends or the host stops it. `state` is consumed."""
    iterations = np.asarray(UNLIMITED if watching.callback is None else 1, np.int32)  # in one stretch
    if not is_traced((objective, state, watching.seconds)):
        problem = state.problem
        pace = _pace((hash(objective.code), problem.method, problem.memory, problem.precondition is None))
        return run_eagerly(SOLVE, objective, state, iterations, watching, pace)[0]
    if watching.wanted:
        return run_traced(SOLVE, objective, state, iterations, watching)[0]
    return call_compiled(advance, objective, state, iterations, iterations)


@functools.lru_cache(maxsize=4 * MOST_COMPILED)
def _pace(program: Hashable) -> Pace:
    """Remembered between calls, so that a small solve is one dispatch from its second time on."""
    return Pace()


def _stretch(objective: Program, state: State, iterations: Any, evaluations: Any, status: Any) -> tuple[Result, Report]:
    """Go on for at most this many more iterations and evaluations."""
    state = state if status is None else halt(state, status)
    before = access.summary(state)

    def total(used: jax.Array, more: Any) -> jax.Array:
        return used + jnp.minimum(more, UNLIMITED - used)

    result = advance(objective, state, total(before.iterations, iterations), total(before.evaluations, evaluations))
    return result, Report(
        status=result.status,
        value=access.summary(result.state).value,
        gradient_norm=access.summary(result.state).gradient_norm,
        count=result.iterations - state.problem.first_iteration,
        evaluations=result.evaluations - before.evaluations,
        stepped=result.iterations > before.iterations,
    )


def _finish(objective: Program, result: Result, iterations: Any, status: Any) -> Result:
    if status is None:
        return result
    state = halt(result.state, status)
    return dataclasses.replace(result, status=access.summary(state).status, state=state)


SOLVE = Job(
    stretch=_stretch,
    carry=lambda result: result.state,
    output=lambda objective, state: Result.of(state, objective.output_shapes().value.dtype),
    finish=_finish,
    best=lambda objective, result, iterations: result,
)
