"""The dense models, BFGS and SR1, which forget nothing. Pairs are scaled so that s . y = 1, and have weight w.

BFGS is held as H = V' D V + C, where V is the product of the factors (I - y s') so far and C is what the updates
make of a zero matrix. So the initial matrix D can go on learning, and H is scaled anew at every pair along the
directions that no pair has explored. That much is L-BFGS with unlimited memory; C is also self-scaled.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp

from jaxlbfgs._method import diagonal
from jaxlbfgs._method.curvature import Conjugation, Gradient, Pair, Preconditioner
from jaxlbfgs._vectors.control import together
from jaxlbfgs._vectors.record import record
from jaxlbfgs._vectors.vector import Vector, contract, scalar, select, sums

SKIP = 1e-8  # SR1 skips a pair whose residual is this close to orthogonal to y (Nocedal and Wright, section 6.2).
TRUST = 100.0  # SR1's step is taken while the decrease that it expects is within this factor of BFGS's.


def _times(matrix: jax.Array, v: Vector) -> Vector:
    return v.unravel(contract(matrix, v.ravel()))


def _outer(a: Vector, b: Vector) -> jax.Array:
    return jnp.outer(a.ravel(), b.ravel())


@record
class Bfgs:
    V: jax.Array
    C: jax.Array  # over `gain`
    s: Vector  # the newest pair
    y: Vector
    weight: jax.Array
    pairs: jax.Array
    D: Vector
    gain: jax.Array

    @classmethod
    def empty(cls, D: Vector) -> Self:
        identity = jnp.eye(D.size, dtype=D.dtype)
        return cls(identity, jnp.zeros_like(identity), D.full(0), D.full(0), scalar(0), jnp.int32(0), D, scalar(1))

    def update(self, moved: jax.Array, pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Self:
        conjugation, scaling = together(
            (
                Conjugation.of(pair, self.weight, *sums(pair.s * self.y, self.s * pair.y)),
                diagonal.DiagonalUpdate.of(pair, self.pairs, self.gain, precondition),
            )
        )
        s, y = conjugation.apply(pair, self.s, self.y)
        rescale = self._growth(pair, precondition) * self.gain / scaling.gain
        weight = jnp.where(pair.usable, pair.weight, 0)
        Cy = _times(self.C, y) * rescale
        u = s * ((weight / scaling.gain + y.dot(Cy)) / 2) - Cy
        return replace(
            self,
            V=self.V - _outer(_times(self.V, y), s),
            C=self.C * rescale.astype(s.dtype) + (_outer(u, s) + _outer(s, u)),
            s=select(moved, s, self.s),
            y=select(moved, y, self.y),
            weight=jnp.where(moved, weight, self.weight),
            pairs=self.pairs + pair.usable.astype(jnp.int32),
            D=scaling.apply(self.D, pair, precondition),
            gain=scaling.gain,
        )

    def _growth(self, pair: Pair, precondition: Preconditioner) -> jax.Array:
        """The self-scaling factor for C (Oren and Luenberger, 1974). BFGS soon corrects an H that is too large, but
        not one that is too small, so it only scales up. Its square root measured better than the factor itself."""
        Vy = _times(self.V, pair.y)
        yHy = (Vy * diagonal.apply(self.D, Vy, precondition) + pair.y * _times(self.C, pair.y)).sum()
        factor = pair.weight / self.gain * pair.sy / yHy
        return jnp.sqrt(jnp.where(pair.usable & (factor > 1) & (factor < jnp.inf), factor, 1))

    def forget(self, condition: jax.Array, gain: jax.Array) -> Self:
        return select(condition, replace(self.empty(self.D.full(1)), gain=gain), self)

    def direction(self, gradient: Gradient, precondition: Preconditioner) -> Vector:
        return -self.apply(gradient.g, precondition)

    def apply(self, v: Vector, precondition: Preconditioner) -> Vector:
        return _times(self.V.T, diagonal.apply(self.D, _times(self.V, v), precondition)) + _times(self.C, v)


@record
class Sr1:
    """The symmetric rank-one model, which may be indefinite. Where its step is not safe, that of BFGS is taken."""

    safe: Bfgs
    C: jax.Array  # the sum of the updates, over `gain`
    first: Vector  # the diagonal after the first pair...
    level: jax.Array  # ...and its factor, over `gain`

    @classmethod
    def empty(cls, D: Vector) -> Self:
        safe = Bfgs.empty(D)
        return cls(safe, jnp.zeros_like(safe.C), D, scalar(1))

    @property
    def D(self) -> Vector:
        return self.safe.D

    @property
    def gain(self) -> jax.Array:
        return self.safe.gain

    @property
    def pairs(self) -> jax.Array:
        return self.safe.pairs

    def update(self, moved: jax.Array, pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Self:
        safe = self.safe.update(moved, pair, gradient, precondition)
        rescale, is_first = self.gain / safe.gain, pair.usable & (self.pairs == 0)
        # Half of the usual first scaling, under which the first residual would be orthogonal to y.
        first, level = select(is_first, (safe.D, scalar(0.5)), (self.first, self.level * rescale))
        model = replace(self, safe=safe, C=self.C * rescale.astype(self.C.dtype), first=first, level=level)
        r = pair.s * (pair.weight / safe.gain) - model.apply(pair.y, precondition)
        ry, size = sums(r * pair.y, abs(r * pair.y))
        used = pair.usable & (jnp.abs(ry) > max(SKIP, 100 * float(jnp.finfo(r.dtype).eps)) * size)
        return replace(model, C=jnp.where(used, model.C + _outer(r, r / ry), model.C))

    def forget(self, condition: jax.Array, gain: jax.Array) -> Self:
        return replace(select(condition, self.empty(self.D.full(1)), self), safe=self.safe.forget(condition, gain))

    def direction(self, gradient: Gradient, precondition: Preconditioner) -> Vector:
        own, safe = -self.apply(gradient.g, precondition), self.safe.direction(gradient, precondition)
        expected, safely = sums(-own * gradient.g, -safe * gradient.g)
        return select((expected * TRUST > safely) & (expected < TRUST * safely), own, safe)

    def apply(self, v: Vector, precondition: Preconditioner) -> Vector:
        return diagonal.apply(self.first, v, precondition) * self.level + _times(self.C, v)
