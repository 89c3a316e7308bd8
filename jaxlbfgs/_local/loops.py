"""Loops that also run on concrete values, so that `diagnose` can analyse a function that JAX cannot trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._vectors.leaves import is_traced


def while_loop[T](going: Callable[[T], jax.Array], trip: Callable[[T], T], carry: T) -> T:
    if is_traced(carry):
        return lax.while_loop(going, trip, carry)
    while going(carry):
        carry = trip(carry)
    return carry


def map_rows(function: Callable[[jax.Array], Any], rows: jax.Array) -> Any:
    if is_traced(rows):
        return lax.map(function, rows)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(function, rows))
