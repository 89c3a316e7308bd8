"""`multistart`: one objective, solved from many starts."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from jaxlbfgs._found import Found, Solves
from jaxlbfgs._layout import PyTree, is_array
from jaxlbfgs._options import Options
from jaxlbfgs._run import run


def multistart(
    fun: Callable[..., Any],
    starts: PyTree,
    args: Any = (),
    *,
    has_aux: bool = False,
    gradient: str = "reverse",
    progress: bool = False,
    **options: Unpack[Options],
) -> Found:
    """Minimise `fun(params, *args)` from each of `starts`, a pytree like `params` with a leading axis."""
    flat, tree = jax.tree.flatten(starts)

    def solve(arrays: list[Any]) -> Any:
        params = tree.unflatten([leaf if array is None else array for leaf, array in zip(flat, arrays, strict=True)])
        result = run(fun, params, args, has_aux=has_aux, gradient=gradient, progress=progress, **options)
        return result, Solves.of(result.state, result.value.dtype)

    results, solves = jax.vmap(solve)([leaf if is_array(leaf) else None for leaf in flat])
    winner = jnp.argmin(jnp.where(jnp.isfinite(solves.value), solves.value, jnp.inf))
    return Found(jax.tree.map(lambda array: array[winner], results), solves)
