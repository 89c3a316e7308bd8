"""The loop: evaluate at the trial point, apply the transition, and repeat."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._method import access
from jaxlbfgs._method.lifecycle import with_next_point, with_problem
from jaxlbfgs._method.state import State
from jaxlbfgs._method.transition import Pending, at_rest, consult, judge, settle, transition
from jaxlbfgs._problem.objective import evaluate
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.control import any_lane, count_lanes, this_lane, when
from jaxlbfgs._vectors.vector import Vector


class Task(NamedTuple):
    """A solve, which goes on until it ends, or pauses once either of its counts reaches the given total."""

    objective: Program
    state: State
    iterations: jax.Array
    evaluations: jax.Array

    def is_open(self, state: State) -> jax.Array:
        now = access.summary(state)
        return ~state.done & (now.iterations < self.iterations) & (now.evaluations < self.evaluations)


def iterate(task: Task) -> State:
    """The state that `task` leads to, without its problem.

    The inner loop is the descent, and leaves it to the outer one to consult the check. On a CPU, XLA makes one kernel
    of a loop with few enough array operations, and the check's would be too many: `python -m benchmarks.speed`.
    So that the objective is there once, a trip first settles the previous evaluation, and then makes the next.
    """
    problem = task.state.problem
    if task.state.x.is_split:  # Here it matters more that `judge` and `settle` can share an all-reduce.
        return iterate_in_step(task)

    def next_evaluation(is_open: jax.Array, carry: Pending, trial: Vector) -> Pending:
        state = with_next_point(carry.with_problem(problem).unsettled_state(), trial)
        return judge(state, *evaluate(task.objective, trial), is_open).with_problem(None)

    def trip(loop: tuple[Pending, jax.Array]) -> tuple[Pending, jax.Array]:
        state = settle(loop[0].with_problem(problem))
        is_open = task.is_open(state)
        carry = loop[0].settled(state).with_problem(None)
        return when(is_open, next_evaluation, carry, access.next_point(state)), any_lane(is_open)

    def descend(loop: tuple[Pending, jax.Array]) -> tuple[Pending, jax.Array]:
        carry, going = lax.while_loop(lambda loop: loop[1] & ~any_lane(loop[0].needs_check), trip, loop)
        return consult(carry.with_problem(problem)).with_problem(None), going

    start = at_rest(task.state, task.objective.output_shapes().value.dtype).with_problem(None)
    return lax.while_loop(lambda loop: loop[1], descend, (start, any_lane(task.is_open(task.state))))[
        0
    ].unsettled_state()


def iterate_in_step(task: Task, patience: jax.Array | None = None) -> State:
    """The same, with one whole transition in each trip.

    Under `vmap`, all lanes pause early once those that have finished have sat out `patience` trips between them.
    """

    def going(loop: tuple[State, Any]) -> jax.Array:
        is_open = any_lane(task.is_open(loop[0]))
        return is_open if patience is None else is_open & (loop[1] < patience)

    def trip(loop: tuple[State, Any]) -> tuple[State, Any]:
        state, is_open = with_problem(loop[0], task.state.problem), task.is_open(loop[0])
        state = transition(state, *evaluate(task.objective, access.next_point(state)), this_lane(is_open))
        idle = None if patience is None else loop[1] + count_lanes((~is_open).astype(jnp.int32))
        return with_problem(state, None), idle

    idle = None if patience is None else jnp.zeros_like(patience)
    return lax.while_loop(going, trip, (with_problem(task.state, None), idle))[0]
