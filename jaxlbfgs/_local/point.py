"""A point with its gradient, and the variables that are held there by a bound or by the L1 penalty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method import access
from jaxlbfgs._method.box import Box
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.vector import Vector, each, randomised


def zero_where(mask: Vector | None, v: Vector) -> Vector:
    return v if mask is None else each(lambda m, block: jnp.where(m, block.dtype.type(0), block), mask, v)


def random_like(like: Vector, seed: jax.Array | int = 0) -> Vector:
    """Random signs, with factors that keep two terms from cancelling exactly."""
    return randomised(like.full(1), jnp.asarray(seed))


def at_bounds(box: Box, x: Vector) -> tuple[Vector, Vector]:
    """Masks of the variables at their lower bound, and at their upper one."""
    below, above = (
        x.full(False, bool) if bound is None else each(reached, x, bound)
        for bound, reached in ((box.lower, jnp.less_equal), (box.upper, jnp.greater_equal))
    )
    return below, above


def resting_point(state: State) -> Vector:
    """The iterate. `gtol` accepts a large gradient just short of a bound, and such a variable is put on the bound."""
    box, x, gtol = state.problem.box, state.x, state.problem.limits.gtol
    if gtol is None:
        return x
    most = jnp.where(access.summary(state).status == Status.GTOL_REACHED.value, gtol, jnp.inf).astype(x.dtype)
    reduced = box.reduce(x, state.g)
    for bound, sign in ((box.lower, 1), (box.upper, -1)):
        x = x if bound is None else each(lambda x, bound, r: jnp.where(r > most, bound, x), x, bound, reduced * sign)
    return x


class Point(NamedTuple):
    x: Vector
    g: Vector  # of the objective alone
    reduced: Vector  # the gradient with the L1 term, and zero for the held variables
    held: Vector | None  # None if there are no bounds and no L1 weights

    @staticmethod
    def of(box: Box, x: Vector, g: Vector, release: bool = False) -> Point:
        """Every variable at a bound, or at zero under L1, is held. With `release`, not one that the slope pulls off."""
        if box.is_free:
            return Point(x, g, g, None)
        reduced, held = box.reduce(x, g), box.at_wall(x)
        held = each(lambda held, r: held & (r == 0), held, reduced) if release else held
        return Point(x, g, zero_where(held, reduced), held)

    def active_bounds(self, box: Box) -> tuple[Vector, Vector]:
        """As `at_bounds`, but a variable between equal bounds belongs only to the one that it presses on."""
        below, above = at_bounds(box, self.x)
        slope = self.g if box.l1 is None else self.g + each(jnp.sign, self.x) * box.l1
        below = each(lambda below, above, slope: below & ~(above & (slope < 0)), below, above, slope)
        return below, each(lambda below, above: above & ~below, below, above)

    def inward(self, box: Box) -> Vector:
        """1 at a lower bound, -1 at an upper one, and 0 elsewhere."""
        below, above = self.active_bounds(box)
        return below.astype(self.x.dtype) - above.astype(self.x.dtype)
