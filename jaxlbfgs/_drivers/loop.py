"""The loop: evaluate at the trial point, apply the transition, and repeat."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._drivers.objective import evaluate
from jaxlbfgs._method.state import Problem, State
from jaxlbfgs._method.transition import digest, propose
from jaxlbfgs._vectors.control import Bundle, any_lane, count_lanes, this_lane
from jaxlbfgs._vectors.program import Program


class Task(NamedTuple):
    """A solve, which goes on until it ends, or pauses once either of its counts reaches the given total."""

    objective: Program
    state: State
    iterations: jax.Array
    evaluations: jax.Array

    def is_open(self, state: State) -> jax.Array:
        now = state.scalars
        return ~state.done & (now.iterations < self.iterations) & (now.evaluations < self.evaluations)


def with_problem(state: State, problem: Problem | None) -> State:
    """A loop carries states without their problem, which does not change."""
    return replace(state, problem=problem)  # type: ignore[arg-type]


def iterate(task: Task, patience: jax.Array | None = None, bundled: bool = True) -> State:
    """The state that `task` leads to, without its problem.

    Under `vmap`, all lanes pause early once those that have finished have sat out `patience` trips between them.
    """

    def carried(state: State) -> Any:
        return replace(with_problem(state, None), scalars=Bundle.of(state.scalars) if bundled else state.scalars)  # type: ignore[arg-type]

    def opened(carry: Any) -> State:
        return replace(carry, problem=task.state.problem, scalars=carry.scalars.open() if bundled else carry.scalars)

    def going(loop: tuple[Any, Any]) -> jax.Array:
        is_open = any_lane(task.is_open(opened(loop[0])))
        return is_open if patience is None else is_open & (loop[1] < patience)

    def trip(loop: tuple[Any, Any]) -> tuple[Any, Any]:
        state = opened(loop[0])
        is_open = task.is_open(state)
        carry = carried(digest(state, *evaluate(task.objective, state.trial), this_lane(is_open)))
        idle = None if patience is None else loop[1] + count_lanes((~is_open).astype(jnp.int32))
        return replace(carry, trial=propose(opened(carry)).trial), idle

    idle = None if patience is None else jnp.zeros_like(patience)
    return with_problem(opened(lax.while_loop(going, trip, (carried(task.state), idle))[0]), None)
