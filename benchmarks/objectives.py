"""Three objectives of any size, cheap enough that the solver's own cost shows.

Each takes `(x, data)`, with `data` an array like `x`. Starts are random, so that a solve takes about as many
iterations at every size, and the free minima are at or near zero, so that float32 can approach them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import peers

# Rounding keeps a float32 gradient of these objectives above 1e-5.
GTOL = {"float64": 1e-5, "float32": 1e-2}


def rosenbrock(x: Array, data: Array) -> Array:
    """The chained Rosenbrock function: a curved valley."""
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def quadratic(x: Array, data: Array) -> Array:
    """Separable, with curvatures spread over three decades: next to no cost of its own."""
    return jnp.sum((1 + 999 * data**2) * (x - 1) ** 2)


def robust(x: Array, data: Array) -> Array:
    """Deconvolution under a pseudo-Huber loss: convex, and far from quadratic at the start."""
    error = x - 1 - 0.4 * (data - 0.5)
    squares = (10 * error + 4.5 * (jnp.roll(error, 1) + jnp.roll(error, -1))) ** 2
    return jnp.sum(squares / (1 + jnp.sqrt(1 + squares)))


OBJECTIVES = {fun.__name__: fun for fun in (rosenbrock, quadratic, robust)}


class Instance(NamedTuple):
    fun: Callable[[Array, Array], Array]
    x0: Array
    bounds: tuple[Array, Array] | None
    data: Array


def instance(name: str, n: int, dtype: str, bounded: bool = False, batch: tuple[int, ...] = ()) -> Instance:
    """With bounds, every fifth variable has an upper bound that cuts off the free minimum."""
    rng = np.random.RandomState(0)
    data, x0 = jnp.asarray(rng.rand(n), dtype), jnp.asarray(rng.uniform(0.5, 1.5, (*batch, n)), dtype)
    if not bounded:
        return Instance(OBJECTIVES[name], x0, None, data)
    bounds = jnp.zeros(n, dtype), jnp.asarray(np.where(np.arange(n) % 5, 2.0, 0.99), dtype)
    return Instance(OBJECTIVES[name], jnp.clip(x0, *bounds), bounds, data)


def solved(case: Instance, x: Array, gtol: float) -> np.ndarray:
    """Whether each point of `x` meets the tolerance, with a margin for the rounding of another program."""
    points = jnp.asarray(x, case.x0.dtype).reshape(-1, case.data.size)
    grads = jax.jit(jax.vmap(jax.grad(case.fun), (0, None)))(points, case.data)
    norms = peers.projected_gradient(np.asarray(points), np.asarray(grads), jax.device_get(case.bounds))
    return (norms <= 1.05 * gtol).reshape(np.shape(x)[:-1])
