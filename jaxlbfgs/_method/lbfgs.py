"""The limited-memory model: a ring of pairs on top of a learnt diagonal.

The rows of S and Y are steps and gradient changes, scaled so that each s . y is 1. R[i, j] is s_i . y_j where
pair i is older than pair j, and zero elsewhere. D is the initial matrix, and w holds the pairs' weights. The
two-loop recursion (Nocedal, 1980) runs over the m coefficients alone, with its n-sized work gathered into four
matrix-vector products (Byrd, Nocedal and Schnabel, 1994):

    a = (I + R)^-1 (S g)          first loop        q = D (g - Y' a)
    b = (I + R)^-T (w a - Y q)    second loop       H g = q + S' b

An empty slot of the ring has a weight of zero.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._method import diagonal
from jaxlbfgs._method.curvature import Conjugation, Gradient, Pair, Preconditioner
from jaxlbfgs._vectors import vector
from jaxlbfgs._vectors.control import together
from jaxlbfgs._vectors.record import record
from jaxlbfgs._vectors.vector import Vector, entry, scalar, select


@record
class Lbfgs:
    S: Vector
    Y: Vector
    head: jax.Array  # the slot of the oldest pair, which the next one replaces
    pairs: jax.Array
    D: Vector
    gain: jax.Array
    R: jax.Array
    weights: jax.Array
    Sg: jax.Array  # S times the reduced gradient at the iterate, in the gradient's true units

    @classmethod
    def empty(cls, D: Vector, memory: int) -> Self:
        S, Y = (vector.empty_history(D, memory) for _ in range(2))
        zeros = scalar(jnp.zeros(memory))
        return cls(S, Y, jnp.int32(0), jnp.int32(0), D, scalar(1), scalar(jnp.zeros((memory, memory))), zeros, zeros)

    def _slot(self, age: jax.Array | int) -> jax.Array:
        """Where the pair is that has this many older ones."""
        return lax.rem(self.head + age, jnp.int32(len(self.weights)))

    def update(self, moved: jax.Array, pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Self:
        memory = len(self.weights)
        Sg = gradient.unit * vector.project(self.S, gradient.g)
        # S y at no extra pass. Just after the free set changes this is inexact, but H stays positive definite.
        Sy = (Sg - self.Sg) / pair.y_unit

        newest = self._slot(memory - 1)
        weight0 = entry(self.weights, newest)
        s_y0 = -weight0 * entry(self.Sg, newest) / pair.length  # since s = -H g, and H maps y0 to s0
        conjugation, scaling = together(
            (
                Conjugation.of(pair, weight0, s_y0, entry(Sy, newest)),
                diagonal.DiagonalUpdate.of(pair, self.pairs, self.gain, precondition),
            )
        )
        s, y = conjugation.apply(pair, vector.row(self.S, newest), vector.row(self.Y, newest))
        sg = (gradient.unit * pair.sg - conjugation.less_s * entry(Sg, newest)) * conjugation.norm

        # A pair that is not usable leaves its slot empty, which saves reading the old rows to keep them.
        slots = jnp.arange(memory, dtype=jnp.int32)
        written = (slots == self.head) & moved
        on_y0 = jnp.where(slots == newest, 1, entry(self.R, newest, axis=1))
        column = jnp.where(pair.usable & (self.weights > 0), (Sy - conjugation.less_y * on_y0) * conjugation.norm, 0)
        return replace(
            self,
            S=vector.write_row(self.S, self.head, s, moved),
            Y=vector.write_row(self.Y, self.head, y, moved),
            head=jnp.where(pair.usable, self._slot(1), self.head),
            pairs=self.pairs + pair.usable.astype(jnp.int32),
            D=scaling.apply(self.D, pair, precondition),
            gain=scaling.gain,
            R=jnp.where(written[:, None], 0, jnp.where(written[None, :], column[:, None], self.R)),
            weights=jnp.where(written, jnp.where(pair.usable, pair.weight, 0), self.weights),
            Sg=jnp.where(written, jnp.where(pair.usable, sg, 0), jnp.where(moved, Sg, self.Sg)),
        )

    def forget(self, condition: jax.Array, gain: jax.Array) -> Self:
        # Any head would do. But with a new one, XLA does not hold copies of rows in memory during a restart.
        head, pairs, R, weights = (jnp.where(condition, 0, a) for a in (self.head, self.pairs, self.R, self.weights))
        D, gain = select(condition, (self.D.full(1), gain), (self.D, self.gain))
        return replace(self, head=head, pairs=pairs, D=D, gain=gain, R=R, weights=weights)

    def direction(self, gradient: Gradient, precondition: Preconditioner) -> Vector:
        return -self._two_loop(gradient.g, self.Sg / gradient.unit, self.R, precondition)

    def apply(self, v: Vector, precondition: Preconditioner) -> Vector:
        exact = jax.vmap(lambda y: vector.project(self.S, y), out_axes=1)(self.Y)
        age, held = (jnp.arange(len(self.weights), dtype=jnp.int32) - self.head) % len(self.weights), self.weights > 0
        R = jnp.where((age[:, None] < age[None, :]) & held[:, None] & held[None, :], exact, 0)
        return self._two_loop(v, vector.project(self.S, v), R, precondition)

    def _two_loop(self, g: Vector, Sg: jax.Array, R: jax.Array, precondition: Preconditioner) -> Vector:
        last, held = len(Sg) - 1, self.weights > 0

        def from_newest(i: jax.Array, a: jax.Array) -> jax.Array:
            slot = self._slot(last - i)
            return a - entry(R, slot, axis=1) * entry(a, slot)

        def from_oldest(i: jax.Array, b: jax.Array) -> jax.Array:
            slot = self._slot(i)
            return b - entry(R, slot) * entry(b, slot)

        a = lax.fori_loop(jnp.int32(0), jnp.int32(last), from_newest, jnp.where(held, Sg, 0))
        q = diagonal.apply(self.D, g - vector.combine(a, self.Y), precondition)
        b = jnp.where(held, self.weights / self.gain * a - vector.project(self.Y, q), 0)
        b = lax.fori_loop(jnp.int32(0), jnp.int32(last), from_oldest, b)
        return q + vector.combine(b, self.S)
