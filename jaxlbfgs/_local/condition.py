"""The condition number of the Hessian, without the directions along which the objective is exactly flat.

A linear solve cannot tell the two kinds of soft direction apart, since b has next to no share in either. A share along
a flat one is rounding, and may be dropped. Along one that is only nearly flat, it can be most of the derivative.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.conjugate_gradients import Goal, conjugate_gradients
from jaxlbfgs._local.hessian import Local, Product
from jaxlbfgs._local.minimum import most_iterations
from jaxlbfgs._local.point import Point, random_like, zero_where
from jaxlbfgs._vectors.vector import Vector, scalar, select

MISSED = 1e-3  # The chance that a random vector has too small a share in a soft direction to show it.
SAMPLES, CLEAR = 8, 4  # A curvature is real if its mean, over this many roundings, is this many times its deviation...
ROUNDING = 0.5  # ...and its root, relative to the largest, is over this many eps. Rounding a flat direction gives less.
CLEANINGS = 2  # Solves that take the stiff directions out of a soft one, each leaving under sqrt(eps) of them.


def measure_condition(
    local: Local, point: Point, away: Vector, model: Product, most: float, wanted: jax.Array
) -> jax.Array:
    """It is 1 if the softest direction is flat, and may be infinite beyond `most`.

    `model` is a preconditioner, and `away` leads to a point that is as good a minimum as `point`.
    """
    units, noise = local.units, zero_where(point.held, random_like(point.x, 1))
    softest, converged = _softest(local, point, model, noise * wanted / units, most)
    stiff = local.hessian(point)(noise * units) * units  # One step of the power method.
    stiff = stiff / stiff.max_abs() * units

    def sample(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Curvatures: along the softest direction with new rounding each time, then with new signs, then the stiff."""
        i, share = loop[0], scalar(loop[0] % SAMPLES) / SAMPLES
        x = local.box.project(point.x, point.x + zero_where(point.held, away * share + local.jitter(point.x, i)))
        v = select(i < SAMPLES, softest * (1 + share), select(i < 2 * SAMPLES, softest * random_like(x, i), stiff))
        return i + 1, loop[1].at[i].set(v.dot(local.hessian(point, x)(v)) / (v / units).dot(v / units))

    start = jnp.int32(0), jnp.full(2 * SAMPLES + 1, softest.dot(softest) * 0)
    curvatures = lax.while_loop(lambda loop: wanted & (loop[0] <= 2 * SAMPLES), sample, start)[1]
    soft, shuffled, _ = jnp.split(curvatures / curvatures[-1], [SAMPLES, 2 * SAMPLES])
    real = soft.mean() > jnp.maximum(CLEAR * soft.std(), (ROUNDING * local.eps) ** 2)
    # New signs undo the cancellation that makes the direction soft, which gives a ratio that is free of units.
    return jnp.where(real, jnp.where(converged, jnp.maximum(shuffled.max() / soft.mean(), 1), jnp.inf), 1)


def _softest(local: Local, point: Point, model: Product, b: Vector, most: float) -> tuple[Vector, jax.Array]:
    """A solve for a random `b` ends along the softest direction if it converges, and is otherwise blocked by it.

    In that case further solves take what is stiff out of the blocking direction.
    """
    units, product, state = local.units, local.hessian(point), local.state
    searching = scalar(MISSED / state.problem.layout.size**0.5), scalar(most)
    cleaning = scalar(local.eps**0.5 / 10), scalar(1 / local.eps)

    def solve(loop: tuple[Vector, jax.Array, jax.Array]) -> tuple[Vector, jax.Array, jax.Array]:
        z, _, done = loop
        residual, condition = select(done == 0, searching, cleaning)
        goal = Goal(residual, most_iterations(state), condition=condition)
        end = conjugate_gradients(product, units, select(done == 0, z, product(z)), goal, model)
        z = select(done == 0, select(end.converged, end.u, end.p), z - end.best)
        size = (z / units).max_abs()
        return z / jnp.where(size > 0, size, 1), end.converged & (done == 0), done + 1

    start = b, b.max_abs() == 0, jnp.int32(0)
    return lax.while_loop(lambda loop: ~loop[1] & (loop[2] <= CLEANINGS), solve, start)[:2]
