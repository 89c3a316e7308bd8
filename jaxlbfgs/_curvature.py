"""What every curvature model takes and offers.

Models work on vectors of moderate size, whatever the units of x and f: the transition divides the step, the
gradient and its change by scalars that it keeps. That makes the method independent of the scale of f, keeps
squares from overflowing, and lets a float64 solve hold its history in float32.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax

from jaxlbfgs._vector import Vector

Preconditioner = Callable[[Vector], Vector] | None


class Gradient(NamedTuple):
    """The reduced gradient at the point just evaluated, which is `unit * g`."""

    g: Vector
    unit: jax.Array  # its max-norm, or 1 if that is zero


class Pair(NamedTuple):
    """The step to the point just evaluated, and the change of gradient over it, each divided by a scalar."""

    s: Vector
    y: Vector
    y_unit: jax.Array  # the change of gradient is `y_unit * y`
    weight: jax.Array  # the secant condition reads H y = weight * s
    sy: jax.Array  # s . y
    sg: jax.Array  # s . Gradient.g
    length: jax.Array  # the model's own step was `length * s`, if no wall was met
    descent: jax.Array  # minus the slope of the direction searched, in the model's units
    accepted: jax.Array  # whether the iterate moves to that point
    usable: jax.Array  # whether the pair has positive curvature, on an accepted step


class Model(Protocol):
    """An approximation H of the inverse Hessian, held as `gain` times a matrix of moderate size."""

    @property
    def gain(self) -> jax.Array: ...

    @property
    def pairs(self) -> jax.Array:
        """How many pairs were learnt since the last `forget`. At zero, `gain` means nothing."""

    def update(self, pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Self:
        """Learn from a usable pair. A pair that was not accepted changes nothing."""

    def forget(self, condition: jax.Array, diagonal: Vector) -> Self:
        """If `condition` holds, start again from a diagonal matrix."""

    def direction(self, gradient: Gradient, walled: Vector | None, precondition: Preconditioner) -> Vector:
        """`-H g / gain`, for the gradient last given to `update`. `walled` marks the variables at a wall."""

    def apply(self, v: Vector, precondition: Preconditioner) -> Vector:
        """`H v / gain`, for any `v`."""
