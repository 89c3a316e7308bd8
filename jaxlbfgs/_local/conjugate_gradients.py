"""Conjugate gradients (Hestenes and Stiefel, 1952) for H u = b, where H may be singular or indefinite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.hessian import Product
from jaxlbfgs._vectors.vector import Vector, select, sums

FIRST_REVIEW = 1_000  # Iterations. From here on, each doubling of their number must halve the residual...
LEAST_GAIN = 0.2  # ...or add this share to b . u, which in a slow but sound solve grows while the residual does not.


class Goal(NamedTuple):
    """When to stop. Residuals are relative to b."""

    residual: Any
    iterations: Any
    error: Any = jnp.inf  # of u, as bounded by the residual times the condition number; needs no residual below eps
    condition: Any = jnp.inf  # beyond which a direction counts as flat


class Progress(NamedTuple):
    residual: jax.Array  # the least so far, in the norm of the units
    work: jax.Array  # b . u
    iterations: jax.Array


class Iterate(NamedTuple):
    best: Vector  # the u with the least residual. Along a flat direction, later ones run off.
    u: Vector
    r: Vector  # b - H u
    p: Vector  # the direction
    rz: jax.Array  # r times the preconditioned r
    converged: jax.Array
    stuck: jax.Array
    shortest: jax.Array  # of the step lengths, which lie between the inverse eigenvalues of the preconditioned H
    longest: jax.Array
    progress: Progress
    reviewed: Progress  # at the latest review


def conjugate_gradients(
    product: Product, units: Vector, b: Vector, goal: Goal, model: Product | None = None
) -> Iterate:
    """Stop at the goal, on stagnating, or before a direction of no positive curvature.

    The preconditioner is `model`, or else the square of `units`. The residual must fall in the norms of both.
    """
    diagonal, eps = units * units, float(jnp.finfo(b.dtype).eps)

    def precondition(r: Vector) -> tuple[Vector, jax.Array, jax.Array]:
        z = r * diagonal if model is None else model(r)
        rz, rr = [r.dot(z)] * 2 if model is None else sums(r * z, r * (r * diagonal))
        return z, rz, rr

    def iterate(now: Iterate) -> Iterate:
        Hp = product(now.p)
        step = now.rz / now.p.dot(Hp)
        blocked = ~((now.rz > 0) & (step > 0) & (step < goal.condition * now.shortest))
        shortest = jnp.where(blocked, now.shortest, jnp.minimum(now.shortest, step))
        step = jnp.where(blocked, 0, step)
        longest = jnp.maximum(now.longest, step)
        u, r = now.u + now.p * step, now.r - Hp * step
        z, rz, rr = precondition(r)

        residual = jnp.sqrt(rr / bb)
        tolerance = jnp.minimum(goal.residual, jnp.fmax(goal.error * shortest / longest, eps))
        converged = (residual <= tolerance) & (abs(rz) <= tolerance**2 * bz)
        old, mark = now.progress, now.reviewed
        best = select(converged | (residual < old.residual), u, now.best)
        new = Progress(jnp.fmin(old.residual, residual), old.work + step * now.rz, old.iterations + 1)
        due = new.iterations >= jnp.maximum(2 * mark.iterations, FIRST_REVIEW)
        stagnant = due & (2 * new.residual > mark.residual) & (new.work <= (1 + LEAST_GAIN) * mark.work)
        p, mark = z + now.p * (rz / now.rz), select(due, new, mark)
        return Iterate(best, u, r, p, rz, converged, blocked | stagnant, shortest, longest, new, mark)

    def going(now: Iterate) -> jax.Array:
        return ~(now.converged | now.stuck) & (now.progress.iterations < goal.iterations)

    z, bz, bb = precondition(b)
    zero, converged = jnp.zeros_like(bb), (bb == 0) | (goal.residual >= 1)
    progress = Progress(jnp.sign(bb), zero, jnp.zeros_like(bb, jnp.int32))
    start = Iterate(b * 0, b * 0, b, z, bz, converged, bb < 0, zero + jnp.inf, zero, progress, progress)
    return lax.while_loop(going, iterate, start)
