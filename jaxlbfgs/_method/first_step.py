"""Where no curvature is known, at the start and after a stall: the unknowns' units, and how far to step.

The first step goes down the gradient in the metric of a diagonal D, for a distance of `reach` in that metric.
"""

import jax
import jax.numpy as jnp

from jaxlbfgs._method.state import Problem
from jaxlbfgs._vectors.vector import Vector, each, scalar, shrink, sums

FRACTION = 0.7  # of the start's own norm
NEGLIGIBLE = 1e-20  # A start this small says nothing about the size of the answer.
SMALLEST = 1e-60  # of an unknown's unit, relative to the largest
DOUBT = 4.0  # A sum of squares of log |x| that is as likely to be chance as a difference of units.
CHANCE = 1.5  # The variance of log |x| over a field or a layer of weights, all in one unit, stays below this...
FEW = 10  # ...but this many unknowns are more likely to be separate quantities.


def metric(problem: Problem, x: Vector, g: Vector, restarting: jax.Array) -> tuple[Vector, jax.Array]:
    """D and `reach`.

    An unknown's unit is its `scale`, or else |x| to a power. After a stall the power is 1, because steepest
    descent fails on mixed units. At the start it is the slope with which log |g| falls against log |x|, which is
    1 if the sizes differ by their units, and 0 if they differ by chance.
    """
    sizes = abs(x)
    if problem.scaled:
        sizes = each(lambda own, scale: jnp.where(restarting, own, scale), sizes, problem.typical)
    largest = sizes.max_abs()
    largest = jnp.where(largest > (0 if problem.scaled else NEGLIGIBLE), largest, 0)
    smallest = max(10 * float(jnp.finfo(g.dtype).tiny) ** 0.5, SMALLEST)
    sizes = shrink(sizes, jnp.where(largest > 0, largest, jnp.inf), g.dtype)
    logs = each(lambda size: jnp.where((size > 0) & (largest > 0), jnp.log(jnp.maximum(size, smallest)), 0), sizes)
    power = 1 if problem.scaled else jnp.where(restarting, 1, _power(sizes, logs, g, smallest))
    D = each(jnp.exp, logs * (2 * power))
    descent, squared_norm = sums(D * g * g, sizes / D * sizes)
    norm = 1 if problem.scaled else jnp.where(restarting, 1, FRACTION * jnp.sqrt(squared_norm))

    # Units may span half of the dtype's range. With g . D g = 1, the products that follow stay inside it.
    descent = jnp.maximum(descent, smallest**2)
    return D / descent, jnp.where(largest > 0, norm * largest, 1) * jnp.sqrt(descent)


def _power(sizes: Vector, logs: Vector, g: Vector, smallest: float) -> jax.Array:
    known = each(lambda size, slope: ((size > 0) & (slope != 0)).astype(g.dtype), sizes, g)
    u, v = logs * known, each(lambda slope: jnp.log(jnp.maximum(jnp.abs(slope), smallest)), g) * known
    count, su, sv, suu, suv = sums(known, u, v, u * u, u * v)
    count = jnp.maximum(count, 1)
    spread = jnp.maximum(suu - su * su / count, smallest)
    beyond_chance = jnp.maximum(1 - CHANCE * jnp.maximum(count - FEW, 0) / spread, 0)
    return jnp.clip((su * sv / count - suv) / (spread + DOUBT), 0, 1) * beyond_chance


def length(
    problem: Problem, direction: Vector, D: Vector, descent: jax.Array, reach: jax.Array, unit: jax.Array
) -> jax.Array:
    """The multiple of `direction` that goes as far as `reach`. Without `scale`, a preconditioner sizes the step."""
    if problem.precondition is not None and not problem.scaled:
        return unit
    squared = descent if problem.precondition is None else direction.dot(direction / D)
    return reach * jax.lax.rsqrt(jnp.where(squared > 0, squared, scalar(1)))
