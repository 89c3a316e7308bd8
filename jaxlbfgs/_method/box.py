"""Bounds and the L1 penalty: which variables are free, and the projection.

A *wall* is a place where a variable can come to rest with a nonzero gradient: a bound, or zero under an L1
weight. Steps follow the projected path `project(x, x + t d)`, which stops each variable at the first wall
in its way. There is no Cauchy point and no sorting, so a bounded iteration costs about what a free one does.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._vectors.vector import Vector, each, scalar


class Box(NamedTuple):
    """Each part is None, or a vector whose blocks are full or scalars."""

    lower: Vector | None = None
    upper: Vector | None = None
    l1: Vector | None = None

    @property
    def is_free(self) -> bool:
        return all(part is None for part in self)

    def is_valid(self) -> jax.Array:
        """Whether the box holds a finite point and the weights are usable. NaN fails each test."""
        tests = []
        if self.lower is not None:
            tests.append(each(lambda lower: lower < jnp.inf, self.lower))
        if self.upper is not None:
            tests.append(each(lambda upper: upper > -jnp.inf, self.upper))
        if self.lower is not None and self.upper is not None:
            tests.append(each(operator.le, self.lower, self.upper))
        if self.l1 is not None:
            tests.append(each(lambda l1: (l1 >= 0) & (l1 < jnp.inf), self.l1))
        return functools.reduce(operator.and_, (b.all() for b in jax.tree.leaves(tests)), jnp.bool_(True))

    def clip(self, x: Vector) -> Vector:
        if self.lower is not None:
            x = each(jnp.maximum, x, self.lower)
        return x if self.upper is None else each(jnp.minimum, x, self.upper)

    def project(self, x: Vector, moved: Vector) -> Vector:
        """Where the variables stop on the way from `x` to `moved`."""
        if self.l1 is not None:
            moved = each(lambda a, b, l1: jnp.where((l1 > 0) & (jnp.sign(a) * b < 0), 0, b), x, moved, self.l1)
        return self.clip(moved)

    def penalty(self, x: Vector) -> jax.Array:
        return scalar(0) if self.l1 is None else abs(x).dot(self.l1)

    def _exits(self, x: Vector) -> tuple[Vector, Vector]:
        """Whether each variable has no room below it, and above it."""
        below, above = (
            x.full(False, bool) if bound is None else each(reached, x, bound)
            for bound, reached in ((self.lower, operator.le), (self.upper, operator.ge))
        )
        return below, above

    def at_wall(self, x: Vector) -> Vector:
        walled = each(operator.or_, *self._exits(x))
        if self.l1 is not None:
            walled = each(lambda w, x, l1: w | ((x == 0) & (l1 > 0)), walled, x, self.l1)
        return walled

    def reduce(self, x: Vector, g: Vector) -> Vector:
        """The gradient of the objective and the penalty, with zeros for the variables that a wall holds.

        An infinite slope into a wall is held like any other. NaN is kept, unless the variable is fixed.
        """
        if self.is_free:
            return g
        if self.l1 is not None:
            g = each(
                lambda x, g, l1: jnp.where(x == 0, g - jnp.clip(g, -l1, l1), g + jnp.sign(x) * l1),
                x,
                g,
                self.l1,
            )

        def mask(g: jax.Array, below: jax.Array, above: jax.Array) -> jax.Array:
            return jnp.where((below & (g > 0)) | (above & (g < 0)) | (below & above), 0, g)

        return each(mask, g, *self._exits(x))

    def first_order_changes(self, x: Vector, g: Vector, s: Vector) -> Vector:
        """What each variable's part of the step `s` adds to the value, by its slope and its penalty."""
        if self.l1 is not None:
            g = g + each(lambda x, s, l1: jnp.sign(jnp.where(x == 0, s, x)) * l1, x, s, self.l1)
        return each(lambda g, s: jnp.where(s == 0, 0, g * s), g, s)

    def restrict(self, x: Vector, reduced: Vector, d: Vector) -> Vector:
        """`d`, where a variable at a wall moves only if that leads downhill and into the box."""
        if self.is_free:
            return d
        return each(lambda w, g, d: jnp.where(w & (jnp.sign(g) * d >= 0), 0, d), self.at_wall(x), reduced, d)

    def inward(self, x: Vector, g: Vector, v: Vector) -> Vector:
        """`v`, with zeros for the variables that a wall holds, and turned so that those at other walls can leave."""
        if self.is_free:
            return v

        def turned(v: jax.Array, r: jax.Array, g: jax.Array, walled: jax.Array, above: jax.Array) -> jax.Array:
            sign = jnp.where(g == 0, jnp.where(above, -1, 1), -jnp.sign(r))
            return jnp.where(walled, sign * jnp.abs(v), v)

        slope = g if self.l1 is None else abs(g) + self.l1
        return each(turned, v, self.reduce(x, g), slope, self.at_wall(x), self._exits(x)[1])

    def has_loose_walls(self, x: Vector, g: Vector) -> jax.Array:
        """Whether some variable is at a wall that does not hold it."""
        if self.is_free:
            return jnp.bool_(False)
        return self.inward(x, g, self.at_wall(x).astype(x.dtype)).max_abs() > 0

    def off_walls(self, x: Vector, v: Vector) -> Vector:
        """`v`, with zeros for the variables at a wall."""
        return v if self.is_free else each(lambda w, v: jnp.where(w, 0, v), self.at_wall(x), v)

    def gradient_change(self, trial: Vector, s: Vector, y: Vector) -> Vector:
        """`y`, with zeros for the variables that stayed at a wall: their curvature was not probed."""
        if self.is_free:
            return y
        return each(lambda w, s, y: jnp.where(w & (s == 0), 0, y), self.at_wall(trial), s, y)

    def projected_gradient(self, x: Vector, reduced: Vector) -> Vector:
        """`x - clip(x - g)`, on which `gtol` is tested, in a form that a large `x` cannot round to zero."""
        if self.lower is not None:
            reduced = each(jnp.minimum, reduced, x - self.lower)
        return reduced if self.upper is None else each(jnp.maximum, reduced, x - self.upper)
