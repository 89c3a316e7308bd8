"""The loop: evaluate at the trial point, apply the transition, and repeat."""

from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxlbfgs._control import Bundle, any_lane, this_lane
from jaxlbfgs._objective import evaluate
from jaxlbfgs._program import Program
from jaxlbfgs._result import Result
from jaxlbfgs._state import State
from jaxlbfgs._transition import digest, propose


def advance(objective: Program, state: State, iterations: jax.Array, evaluations: jax.Array) -> Result:
    """Go on until the solve ends, or pause once either of its counts reaches the given total."""
    problem = state.problem

    def carried(state: State) -> Any:
        return replace(state, problem=None, scalars=Bundle.of(state.scalars))  # type: ignore[arg-type]

    def opened(carry: Any) -> State:
        return replace(carry, problem=problem, scalars=carry.scalars.open())

    def active(state: State) -> jax.Array:
        return ~state.done & (state.scalars.iterations < iterations) & (state.scalars.evaluations < evaluations)

    def trip(carry: Any) -> Any:
        state = opened(carry)
        carry = carried(digest(state, *evaluate(objective, state.trial), this_lane(active(state))))
        return replace(carry, trial=propose(opened(carry)).trial)

    end = lax.while_loop(lambda carry: any_lane(active(opened(carry))), trip, carried(state))
    return Result.of(opened(end), objective.output_shapes().value.dtype)
