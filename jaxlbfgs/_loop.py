"""The loop: evaluate at the trial point, apply the transition, and repeat."""

import jax
from jax import lax

from jaxlbfgs._objective import evaluate
from jaxlbfgs._program import Program
from jaxlbfgs._result import Result
from jaxlbfgs._state import State
from jaxlbfgs._transition import transition


def trip(objective: Program, state: State) -> State:
    return transition(state, *evaluate(objective, state.trial))


def advance(objective: Program, state: State, iterations: jax.Array, evaluations: jax.Array) -> Result:
    """Go on until the solve ends, or pause once either of its counts reaches the given total."""

    def active(state: State) -> jax.Array:
        return ~state.done & (state.scalars.iterations < iterations) & (state.scalars.evaluations < evaluations)

    state = lax.while_loop(active, lambda state: trip(objective, state), state)
    return Result.of(state, objective.output_shapes().value.dtype)
