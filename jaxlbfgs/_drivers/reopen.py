"""For the adapters: go on after the objective or the iterate has changed, within the same budgets."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxlbfgs._drivers.start import start
from jaxlbfgs._method.state import State
from jaxlbfgs._vectors.vector import Vector, select


def reopen(state: State, x: Vector, condition: jax.Array | bool = True) -> State:
    """If `condition` holds, ask for a new evaluation at `x`, and keep the history. A solve that has ended goes on."""
    now = state.scalars
    forgotten = now._replace(value=jnp.full_like(now.value, jnp.nan), restarting=jnp.zeros_like(now.restarting))
    resumed = start(replace(state, x=x, scalars=forgotten))
    x, trial, now = select(
        jnp.asarray(condition), (resumed.x, resumed.trial, resumed.scalars), (state.x, state.trial, now)
    )
    return replace(state, x=x, trial=trial, scalars=now)
