"""How far the iterate of a solve is from the minimum, measured by Newton's method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.conjugate_gradients import Goal, conjugate_gradients
from jaxlbfgs._local.hessian import Local
from jaxlbfgs._local.point import Point, resting_point
from jaxlbfgs._method import access
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.vector import Vector, each, scalar, select

MOST_ERROR = 1e-2  # The longest Newton step, relative to x, from a point that counts as accurate...
MOST_CHOSEN_ERROR = 0.1  # ...and from one that meets `gtol`, with which the user has accepted some error.
LEAST_SIZE = 1e-2  # of the start, which is the size of x where the answer is zero
ROUGH, THOROUGH = 3e-2, 1e-6  # relative residuals for the Newton step, with and without a passed test of the gradient
NEGLIGIBLE = 1e-4  # A relative error that a rough solve does not pursue. It is 1,000 times below MOST_CHOSEN_ERROR.
ROUNDING = 10  # The same for a thorough solve, in eps...
MOST_ROUNDING = 1000  # ...and what may remain of the gradient along a flat direction.
MOST_ROUNDS = 4  # Newton steps, while each one changes which variables are held.


class Minimum(NamedTuple):
    point: Point  # the best estimate of the minimum; the iterate itself unless that is `accurate`
    error: jax.Array  # of the iterate, relative to its size
    accurate: jax.Array


def most_iterations(state: State) -> int:
    """For one linear solve. Rounding can delay the end far beyond the n iterations of exact arithmetic."""
    return min(max(20 * state.problem.layout.size, 2_000), 200_000)


def has_status(state: State, status: Status) -> jax.Array:
    return access.summary(state).status == status.value


def relative_length(local: Local, step: Vector) -> jax.Array:
    """The max-norm of `step` over that of the iterate, both in the unknowns' units."""
    least = jnp.where(has_status(local.state, Status.GTOL_REACHED), 1, LEAST_SIZE)
    size = each(jnp.maximum, abs(local.state.x), local.typical() * least)
    return (step / local.units).max_abs() / (size / local.units).max_abs()


def newton_step(local: Local, point: Point, rough: jax.Array, iterations: jax.Array | int) -> tuple[Vector, jax.Array]:
    """H^-1 times the reduced gradient, and whether it leaves no more than rounding along any flat direction.

    The solver's model plays no part, so that the step is a second opinion.
    """
    product, size = local.hessian(point), (point.reduced * local.units).max_abs()
    b = point.reduced / jnp.where(size > 0, size, 1)
    # One step of steepest descent gives a low estimate of the error, and so says how much of the residual matters.
    d = b * local.units * local.units
    length = jnp.where(size == 0, 0, size * b.dot(d) / d.dot(product(d)))
    usable = (length >= 0) & (length < jnp.inf)
    first = d * jnp.where(usable, length, 0)
    error = relative_length(local, first)
    negligible = jnp.maximum(jnp.where(rough, NEGLIGIBLE, 0), ROUNDING * local.eps)
    residual = jnp.maximum(negligible / error, jnp.where(rough, ROUGH, THOROUGH))
    goal = Goal(residual, jnp.where(error <= MOST_CHOSEN_ERROR, iterations, 0), condition=1 / (ROUNDING * local.eps))
    end = conjugate_gradients(product, local.units, b, goal)
    complete = ~end.stuck | (end.progress.residual * error <= MOST_ROUNDING * local.eps)
    return select(end.progress.residual < 1, end.best * size, first), usable & complete


def find_minimum(local: Local, refine: bool = True) -> Minimum:
    """Take a Newton step from the iterate, and more while they change which variables are held.

    The solver's own check has measured a `CONVERGED` point. Without `refine`, that point costs nothing here.
    """
    state, box = local.state, local.box
    checked, chosen = has_status(state, Status.CONVERGED), has_status(state, Status.GTOL_REACHED)
    iterations = jnp.where(refine | ~chosen, most_iterations(state), 0)
    begun = Point.of(box, resting_point(state), state.g)

    def step(loop: tuple[Point, jax.Array, jax.Array]) -> tuple[Point, jax.Array, jax.Array]:
        point = local.point(loop[0].x, release=True)
        newton, complete = newton_step(local, point, checked | chosen, iterations)
        x = box.project(point.x, point.x + box.restrict(point.x, point.reduced, -newton))
        if point.held is None:
            return begun._replace(x=x), complete, loop[2] - MOST_ROUNDS
        after = local.point(x, release=True)
        changed = each(lambda a, b: (a != b).astype(x.dtype), point.held, after.held).max_abs() > 0  # type: ignore[arg-type]
        return Point.of(box, x, after.g), complete, jnp.where(changed, loop[2] - 1, 0)

    evaluated = jnp.isfinite(access.summary(state).value) & ~has_status(state, Status.INVALID_INPUT)
    rounds = jnp.where(evaluated & (refine | ~checked), MOST_ROUNDS, 0)
    point, complete, _ = lax.while_loop(lambda loop: loop[2] > 0, step, (begun, evaluated, rounds))
    error = relative_length(local, point.x - state.x)
    close = complete & (error <= jnp.where(chosen, MOST_CHOSEN_ERROR, MOST_ERROR))
    return Minimum(select(close, point, begun), scalar(error), close | checked)
