"""The limited-memory model: a ring of pairs on top of a learnt diagonal.

The rows of S and Y are steps and gradient changes, R = triu(S Y'), E is the diagonal of R, D the initial
matrix and w the pairs' weights. The two-loop recursion (Nocedal, 1980) runs over the m coefficients alone,
with its n-sized work gathered into four matrix-vector products (Byrd, Nocedal and Schnabel, 1994):

    a = R^-1 (S g)            first loop        q = D (g - Y' a)
    b = R^-T (w E a - Y q)    second loop       H g = q + S' b

S and Y are rings, written at `head`. The small arrays are in order of age, newest last, so that the loops'
indices are the same in every lane of a `vmap`. An empty slot has E = 0.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs import _vector as vector
from jaxlbfgs._curvature import Gradient, Pair, Preconditioner
from jaxlbfgs._record import record
from jaxlbfgs._vector import Vector, each, scalar, select

# A pair is made conjugate to the one before it only where f looks quadratic over both...
ASYMMETRY = 1e-2
# ...and where enough of its curvature is left for rounding not to matter.
REMAINDER = 1e-4


@record
class Lbfgs:
    S: Vector
    Y: Vector
    head: jax.Array  # the row that the next pair replaces
    pairs: jax.Array
    D: Vector
    gain: jax.Array
    R: jax.Array
    weights: jax.Array
    Sg: jax.Array  # S times the reduced gradient at the iterate, in the gradient's true units

    @classmethod
    def empty(cls, diagonal: Vector, memory: int) -> Self:
        S, Y = (vector.empty_history(diagonal, memory) for _ in range(2))
        zeros = scalar(jnp.zeros(memory))
        R = scalar(jnp.zeros((memory, memory)))
        return cls(S, Y, jnp.int32(0), jnp.int32(0), diagonal, scalar(1), R, zeros, zeros)

    def _project(self, history: Vector, v: Vector) -> jax.Array:
        return jnp.roll(vector.project(history, v), -self.head)

    def _combine(self, coefficients: jax.Array, history: Vector) -> Vector:
        return vector.combine(jnp.roll(coefficients, self.head), history)

    def _initial(self, v: Vector, precondition: Preconditioner) -> Vector:
        return self.D * v if precondition is None else precondition(v)

    def update(self, pair: Pair, gradient: Gradient, precondition: Preconditioner) -> Self:
        memory = len(self.weights)
        Sg = gradient.unit * self._project(self.S, gradient.g)
        # S y at no extra pass. Just after the free set changes this is inexact, but H stays positive definite.
        Sy = (Sg - self.Sg) / pair.y_unit

        # Make the pair conjugate to the previous one (Vlcek and Luksan, 2013), so that on a quadratic the
        # previous secant condition keeps holding without an exact line search.
        E = jnp.where(self.R[-1, -1] > 0, self.R[-1, -1], jnp.inf)
        s_on_y = -self.weights[-1] * self.Sg[-1] / pair.length  # since s = -H g, and H maps that y to that s
        ratio = jnp.sqrt(pair.weight / self.weights[-1])
        remainder = pair.sy - s_on_y * Sy[-1] / E
        symmetric = (s_on_y * ratio - Sy[-1] / ratio) ** 2 / E < ASYMMETRY * remainder
        conjugate = symmetric & (remainder > REMAINDER * pair.sy)
        less_s, less_y = jnp.where(conjugate, s_on_y / E, 0), jnp.where(conjugate, Sy[-1] / E, 0)
        previous = (self.head + memory - 1) % memory
        s = pair.s - vector.row(self.S, previous) * less_s
        y = pair.y - vector.row(self.Y, previous) * less_y
        column = _push(Sy - less_y * self.R[:, -1], jnp.where(conjugate, remainder, pair.sy))

        D, yDy = self.D, pair.y.dot(self._initial(pair.y, precondition))
        sDs = pair.s.dot(pair.s / D) if precondition is None else yDy
        store = pair.usable & jnp.isfinite(column.sum() + pair.weight * (yDy + sDs)) & (jnp.minimum(yDy, sDs) > 0)
        if precondition is None:
            D = select(store, _learn_diagonal(D, pair, sDs, yDy), D)
            yDy = pair.y.dot(D * pair.y)

        R = jnp.concatenate([jnp.pad(self.R[1:, 1:], ((0, 1), (0, 0))), column[:, None]], axis=1)
        Sg_stored = _push(Sg, gradient.unit * pair.sg - less_s * Sg[-1])
        return replace(
            self,
            S=vector.write_row(self.S, self.head, s, store),
            Y=vector.write_row(self.Y, self.head, y, store),
            head=jnp.where(store, (self.head + 1) % memory, self.head),
            pairs=self.pairs + store.astype(jnp.int32),
            D=D,
            gain=jnp.where(store, pair.weight * pair.sy / yDy, self.gain),
            R=jnp.where(store, R, self.R),
            weights=jnp.where(store, _push(self.weights, pair.weight), self.weights),
            Sg=jnp.where(store, Sg_stored, jnp.where(pair.accepted, Sg, self.Sg)),
        )

    def forget(self, condition: jax.Array, diagonal: Vector) -> Self:
        return replace(
            self,
            pairs=jnp.where(condition, 0, self.pairs),
            D=select(condition, diagonal, self.D),
            R=jnp.where(condition, 0, self.R),
        )

    def direction(self, gradient: Gradient, walled: Vector | None, precondition: Preconditioner) -> Vector:
        return -self._two_loop(gradient.g, self.Sg / gradient.unit, self.R, precondition)

    def apply(self, v: Vector, precondition: Preconditioner) -> Vector:
        exact = jax.vmap(lambda y: self._project(self.S, y), out_axes=1)(self.Y)
        R = jnp.where(jnp.diagonal(self.R) > 0, jnp.roll(exact, -self.head, axis=1), 0)
        return self._two_loop(v, self._project(self.S, v), R, precondition)

    def _two_loop(self, g: Vector, Sg: jax.Array, R: jax.Array, precondition: Preconditioner) -> Vector:
        memory = len(Sg)
        E = jnp.diagonal(R)
        rho = jnp.where(E > 0, 1 / jnp.where(E > 0, E, 1), 0)
        above = jnp.triu(R, 1)
        newer, older = above.T * rho[None, :], above * rho[None, :]

        a = lax.fori_loop(1, memory, lambda i, a: a - newer[memory - i] * a[memory - i], rho * Sg)
        q = self._initial(g - self._combine(a, self.Y), precondition)
        b = jnp.where(E > 0, self.weights / self.gain * a, 0) - rho * self._project(self.Y, q)
        b = lax.fori_loop(0, memory - 1, lambda i, b: b - older[i] * b[i], b)
        return q + self._combine(b, self.S)


def _push(by_age: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.append(by_age[1:], newest)


def _learn_diagonal(D: Vector, pair: Pair, sDs: jax.Array, yDy: jax.Array) -> Vector:
    """Raise D for the variables that took more than their share of the step, and lower it for those that
    took more than their share of the gradient's change. Both shares are free of units."""
    rate = sum(block.size for block in D.blocks) ** 0.25
    level = jnp.clip(1 / pair.descent, 0.5, 2)  # Only keeps D in range: `gain` takes it out again.
    D = D * level * (pair.s * pair.s / D * (rate / sDs) + 1) / (D * pair.y * pair.y * (rate / yDy) + 1)
    floor = float(jnp.finfo(D.dtype).tiny) ** 0.75
    return each(lambda block: jnp.clip(block, floor, 1 / floor), D)
