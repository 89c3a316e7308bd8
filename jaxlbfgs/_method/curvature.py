"""What every curvature model takes and offers.

Models work on vectors of moderate size, whatever the units of x and f: they see the unknowns divided by the
state's `units`, and the step, the gradient and its change divided by scalars. That makes the method independent of the
scale of f, keeps squares from overflowing, and lets a float64 solve hold its history in float32.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from jaxlbfgs._vectors.vector import Vector, select

Preconditioner = Callable[[Vector], Vector] | None

# A pair is made conjugate to the one before it only where f looks quadratic over both...
ASYMMETRY = 0.02
# ...and where enough of its curvature is left for rounding not to matter.
REMAINDER = 1e-4


class Gradient(NamedTuple):
    """The reduced gradient in the scaled unknowns, which is `unit * g`."""

    g: Vector
    unit: jax.Array

    @staticmethod
    def unit_of(max_norm: jax.Array) -> jax.Array:
        return jnp.maximum(max_norm, float(jnp.finfo(max_norm.dtype).tiny))


class Pair(NamedTuple):
    """The step to the point just evaluated, and the change of gradient over it, each divided by a scalar."""

    s: Vector
    y: Vector
    length: jax.Array  # the model's own step was `length * s`, if no wall was met
    descent: jax.Array  # minus the slope of the direction searched, in the model's units
    y_unit: jax.Array  # the change of gradient is `y_unit * y`
    weight: jax.Array  # the secant condition reads H y = weight * s
    sy: jax.Array  # s . y
    sg: jax.Array  # s . Gradient.g
    sDs: jax.Array  # s . s / D, for the model's diagonal D
    yDy: jax.Array  # y . D y, or y . precondition(y)
    usable: jax.Array  # whether the model is to learn from it, which needs positive curvature
    scales: jax.Array  # whether the diagonal is to learn too


class Model(Protocol):
    """An approximation H of the inverse Hessian, held as `gain` times a matrix of moderate size."""

    @property
    def D(self) -> Vector:
        """The diagonal that it starts from."""

    @property
    def gain(self) -> jax.Array: ...

    @property
    def pairs(self) -> jax.Array:
        """How many pairs were learnt since the last `forget`."""

    def update(self, moved: jax.Array, pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Self:
        """If the iterate has `moved` to the point just evaluated, take note, and learn from a usable pair."""

    def forget(self, condition: jax.Array, gain: jax.Array) -> Self:
        """If `condition` holds, start again from the identity times `gain`."""

    def direction(self, gradient: Gradient, precondition: Preconditioner) -> Vector:
        """`-H g / gain`, for the gradient last given to `update`."""

    def apply(self, v: Vector, precondition: Preconditioner) -> Vector:
        """`H v / gain`, for any `v`."""


class Conjugation(NamedTuple):
    """How to take the previous pair (s0, y0), which has s0 . y0 = 1, out of a new one (Vlcek and Luksan, 2013).

    On a quadratic, the previous secant condition then keeps holding without an exact line search.
    """

    less_s: jax.Array
    less_y: jax.Array
    norm: jax.Array  # makes s . y = 1 for the result

    @classmethod
    def of(cls, pair: Pair, weight0: jax.Array, s_y0: jax.Array, s0_y: jax.Array) -> Self:
        """A `weight0` of zero means that there is no previous pair."""
        ratio, remainder = pair.weight / weight0, pair.sy - s_y0 * s0_y
        symmetric = (s_y0 * ratio - s0_y) ** 2 < ASYMMETRY * remainder * ratio
        conjugate = (weight0 > 0) & symmetric & (remainder > REMAINDER * pair.sy)
        norm = jax.lax.rsqrt(jnp.where(conjugate, remainder, pair.sy))
        return cls(jnp.where(conjugate, s_y0, 0), jnp.where(conjugate, s0_y, 0), norm)

    def apply(self, pair: Pair, s0: Vector, y0: Vector) -> tuple[Vector, Vector]:
        """The pair to store: zeros, which teach nothing, if it is not usable."""
        s, y = (pair.s - s0 * self.less_s) * self.norm, (pair.y - y0 * self.less_y) * self.norm
        return select(pair.usable, (s, y), (s.full(0), y.full(0)))
