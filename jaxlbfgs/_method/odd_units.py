"""Find the unknowns whose unit is so far from the others' that the steps hardly move them.

If such an unknown starts at zero, neither its size nor its share of a pair shows it. But its slope stays put while the
others' vanish. Each entry's lag, |g| / |y|, is free of units, and the usual lag is sqrt(g . D g / y . D y).
"""

import jax
import jax.numpy as jnp

from jaxlbfgs._method.curvature import Gradient, Pair, Preconditioner
from jaxlbfgs._vectors.vector import Vector, each

ODD = 1e3  # times the usual lag
SLIGHT = 1e-6  # While a step lowers f by a greater share than this, a constant slope is just that.
MOST_WATCHED = 999  # Among more unknowns, some lag by chance at every step.


def are_watched(like: Vector, precondition: Preconditioner) -> bool:
    return precondition is None and like.size <= MOST_WATCHED and not like.is_split


def lagging(pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Vector:
    """1 for each unknown that the step left far behind the others, which does not happen near a minimum."""
    if not are_watched(pair.y, precondition):
        return pair.y.full(0)
    bar = abs(pair.y) * jnp.maximum(ODD * pair.lag, pair.y_unit / gradient.unit / ODD)
    return each(lambda g, bar: (jnp.abs(g) > bar).astype(g.dtype), gradient.g, bar)


def wake(D: Vector, learning: jax.Array, pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Vector:
    """Raise the diagonal D for the unknowns that moved without changing their slope."""
    if not are_watched(D, precondition):
        return D
    usual = jnp.maximum(jnp.where(pair.usable, pair.lag, 0), pair.y_unit / gradient.unit)
    bar = abs(pair.y) * (ODD * max(1, D.size / 32) * usual)
    learning &= pair.slight & (pair.usable | (pair.yDy == 0))
    ceiling = 0.01 / float(jnp.finfo(D.dtype).tiny)

    def raised(D: jax.Array, s: jax.Array, g: jax.Array, bar: jax.Array) -> jax.Array:
        behind = learning & (g > bar) & (s != 0)
        return jnp.where(behind, jnp.minimum(D * jnp.minimum(g / bar, ODD), ceiling), D)

    return each(raised, D, pair.s, abs(gradient.g), bar)
