"""The initial matrix of the curvature models: `gain` times a learnt diagonal D, or times the user's preconditioner."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method.curvature import Pair, Preconditioner
from jaxlbfgs._vectors.vector import Vector, each, scalar

SETTLING = 10  # Pairs after which the rate of learning has halved: early pairs show the units, later ones noise.


def apply(D: Vector, v: Vector, precondition: Preconditioner) -> Vector:
    return D * v if precondition is None else precondition(v)


class DiagonalUpdate(NamedTuple):
    """The scalars with which one pair updates the diagonal."""

    gain: jax.Array
    level: jax.Array
    on_s: jax.Array
    on_y: jax.Array

    @staticmethod
    def of(pair: Pair, pairs: jax.Array, gain: jax.Array, precondition: Preconditioner) -> DiagonalUpdate:
        rate = jnp.maximum(1, pair.s.size**0.5 / (1 + scalar(pairs) / SETTLING))
        # This factor only keeps D in range: the gain takes it out again.
        level = jnp.where(pair.scales, jnp.clip(1 / pair.descent, 0.5, 2), 1) if precondition is None else scalar(1)
        gain = jnp.where(pair.usable, pair.weight * pair.sy / (pair.yDy * level), gain)
        return DiagonalUpdate(gain, level, rate / pair.sDs, rate / pair.yDy)

    def apply(self, D: Vector, pair: Pair, precondition: Preconditioner) -> Vector:
        """Raise D for the variables that took more than their share of the step, and lower it for those that
        took more than their share of the gradient's change. Both shares are free of units."""
        if precondition is not None:
            return D
        new = (pair.s * self.on_s * pair.s + D) * self.level / (D * pair.y * pair.y * self.on_y + 1)
        tiny = float(jnp.finfo(D.dtype).tiny)
        floor, ceiling = tiny**0.75, 0.01 / tiny
        return each(lambda new, old: jnp.where(pair.usable & pair.scales, jnp.clip(new, floor, ceiling), old), new, D)
