"""The loop: evaluate at the trial point, apply the transition, and repeat."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._method import access
from jaxlbfgs._method.lifecycle import from_carry, to_carry, with_next_point, with_problem
from jaxlbfgs._method.state import State
from jaxlbfgs._method.transition import digest, propose
from jaxlbfgs._problem.objective import evaluate
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.control import any_lane, count_lanes, this_lane


class Task(NamedTuple):
    """A solve, which goes on until it ends, or pauses once either of its counts reaches the given total."""

    objective: Program
    state: State
    iterations: jax.Array
    evaluations: jax.Array

    def is_open(self, state: State) -> jax.Array:
        now = access.summary(state)
        return ~state.done & (now.iterations < self.iterations) & (now.evaluations < self.evaluations)


def iterate(task: Task, patience: jax.Array | None = None, bundled: bool = True) -> State:
    """The state that `task` leads to, without its problem.

    Under `vmap`, all lanes pause early once those that have finished have sat out `patience` trips between them.
    """

    def opened(carry: Any) -> State:
        return from_carry(carry, task.state.problem, bundled)

    def going(loop: tuple[Any, Any]) -> jax.Array:
        is_open = any_lane(task.is_open(opened(loop[0])))
        return is_open if patience is None else is_open & (loop[1] < patience)

    def trip(loop: tuple[Any, Any]) -> tuple[Any, Any]:
        state = opened(loop[0])
        is_open = task.is_open(state)
        carry = to_carry(
            digest(state, *evaluate(task.objective, access.next_point(state)), this_lane(is_open)), bundled
        )
        idle = None if patience is None else loop[1] + count_lanes((~is_open).astype(jnp.int32))
        return with_next_point(carry, access.next_point(propose(opened(carry)))), idle

    idle = None if patience is None else jnp.zeros_like(patience)
    return with_problem(opened(lax.while_loop(going, trip, (to_carry(task.state, bundled), idle))[0]), None)
