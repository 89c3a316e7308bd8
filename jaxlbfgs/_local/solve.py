"""Solve H u = b at a minimum, with the true Hessian of the free variables, and say whether u can be trusted.

A singular H is no obstacle as long as b lies in its range, up to rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.condition import measure_condition
from jaxlbfgs._local.conjugate_gradients import Goal, conjugate_gradients
from jaxlbfgs._local.hessian import STRETCH, Local, Product
from jaxlbfgs._local.minimum import Minimum, most_iterations
from jaxlbfgs._local.point import Point, random_like, zero_where
from jaxlbfgs._method import access
from jaxlbfgs._vectors.vector import Vector, each, select

TOLERANCE = 1e-8  # of the residual, relative to b: less than the default stopping rule leaves in x
TOLERANCE_RANGE = (1e-10, 1e-5)  # within which it follows the accuracy of x, where the user has chosen that
LEAST_TOLERANCE = 30  # in eps
MOST_ERROR = 1e-3  # of u. In an ill-conditioned problem this asks for a residual below the tolerance.
MOST_HIDDEN = 2e-3  # of u, in the norm of H, along the directions that the solve has not explored
FINE = 1e-10  # An eps below this is that of float64.
MOST_FLAT = 3  # The share of b that may lie along a flat direction, in sqrt(eps). Rounding puts some there.
MOST_RESIDUAL = 1e-2  # when computed afresh, which rounding keeps above eps times the condition number
MOST_STEADY_RESIDUAL, STEADY = 100, 3e-3  # A larger one will do if the curvature along u repeats to within this share.
MOST_DRIFT = 0.3  # of a curvature, between two points that are equally good; more means that it is really zero
FARTHEST, MOST_STEPS = 1e-3, 30  # The second point is up to this far from x: relative to x, and in Newton steps.
NULL_SHARE = 1e-4  # of the largest entry of a null vector, below which an entry is the error of the solve


class Solution(NamedTuple):
    u: Vector
    trusted: jax.Array


class _Attempt(NamedTuple):
    u: Vector
    reached: jax.Array
    left: jax.Array


Solve = Callable[[Vector], Solution]


def linear_solver(local: Local, point: Point, minimum: Minimum, like_x: bool = False) -> Solve:
    """Solves at `point`, none of which is differentiated. With `like_x`, only as accurate as a tolerance has made x."""
    state, units = local.state, local.units
    tolerances = TOLERANCE_RANGE if like_x and not state.problem.limits.default_rule else (TOLERANCE,) * 2
    tolerance = jnp.maximum(
        jnp.clip(10 * minimum.error, *tolerances), LEAST_TOLERANCE * float(jnp.finfo(units.dtype).eps)
    )
    # Along a curved valley, the curvature is zero only at the exact minimum, and grows with the distance from it.
    away = (state.x - minimum.point.x) * jnp.fmin(jnp.maximum(FARTHEST / minimum.error, 1), MOST_STEPS)
    nearby = local.box.project(point.x, point.x + zero_where(point.held, away + local.jitter(point.x)))
    trusts_model = jnp.logical_or(local.trusts_model, state.problem.precondition is not None)

    def preconditioner(use_model: jax.Array) -> Product:
        model = access.hessian_preconditioner(state)
        return lambda r: select(use_model, zero_where(point.held, model(r)), r * (units * units))

    # A residual along the softest direction is an error sqrt(condition) times as large in the norm of H, and so is the
    # rounding of b. In float64 that takes a condition number which the solver's own check does not miss.
    suspect = (local.eps > FINE) | (access.findings(state).condition > local.eps**-0.5)
    most, wanted = (MOST_HIDDEN / local.eps) ** 2, suspect & minimum.accurate
    condition = measure_condition(local, point, away, preconditioner(trusts_model), most, wanted)
    resolved, harmless = condition <= most, MOST_HIDDEN * lax.rsqrt(jnp.minimum(condition, most))
    goal = Goal(jnp.minimum(tolerance, harmless), most_iterations(state), MOST_ERROR, most)
    most_left = jnp.minimum(jnp.maximum(MOST_FLAT * local.eps**0.5, tolerance), harmless)

    @jax.jit  # Traced once, however many callers it has.
    def solve(b: Vector) -> Solution:
        b = zero_where(point.held, b)
        size = (b * units).max_abs()
        b = b / jnp.where(size > 0, size, 1)
        scaled, product = b * units, local.hessian(point)

        def attempt(last: _Attempt) -> _Attempt:
            end = conjugate_gradients(product, units, b, goal, preconditioner(last.left == 2))
            reached = end.converged | (end.progress.residual <= most_left)
            return _Attempt(end.best, reached, last.left - 1)

        # If the solver's model misleads the first attempt, a second one goes without it.
        attempts = jnp.where(trusts_model, 2, 1)
        start = _Attempt(b * 0, scaled.dot(scaled) == 0, attempts + jnp.zeros_like(size, attempts.dtype))
        u, reached, _ = lax.while_loop(lambda last: ~last.reached & (last.left > 0), attempt, start)

        # The recursion's residual falls even where H is singular up to rounding, or up to the error in x. A
        # fresh residual shows the first, and the curvature along u at the nearby point shows the second.
        r = (b - product(u)) * units
        squared = r.dot(r) / scaled.dot(scaled)
        drift = abs(u.dot(local.hessian(point, nearby, STRETCH)(u)) / b.dot(u) - 1)
        solved = (squared <= max(MOST_RESIDUAL**2, local.eps)) & (drift <= MOST_DRIFT)
        solved |= (squared <= MOST_STEADY_RESIDUAL**2) & (drift <= STEADY)
        return Solution(u * size, (resolved & reached & solved) | (scaled.dot(scaled) == 0))

    return solve


class Nullity(NamedTuple):
    undetermined: Vector  # the variables that move along a flat direction; every free one unless `semidefinite`
    semidefinite: jax.Array
    sample: Vector  # a random direction that is not flat


def find_nullity(local: Local, point: Point, solve: Solve, wanted: jax.Array | bool = True) -> Nullity:
    """A random b has a solution only if H is regular. If it has none, `v - solve(H v)` is a null vector."""
    units, noise = local.units, zero_where(point.held, random_like(point.x) * wanted)

    def attempt(b: Vector, _: None) -> tuple[Vector, Solution]:
        solution = solve(b)
        return select(solution.trusted, b.full(0), local.hessian(point)(noise * units)), solution

    u, (regular, located) = lax.scan(attempt, noise / units, length=2)[1]  # A scan compiles one solve for both.
    first, second = (each(lambda rows, i=i: rows[i], u) for i in range(2))  # type: ignore[misc]
    null = abs(noise - second / units)
    largest = null.max_abs()
    located &= largest > 100 * NULL_SHARE
    flat = each(lambda n: ~regular & ~(located & (n <= (NULL_SHARE * largest).astype(n.dtype))), null)
    return Nullity(zero_where(point.held, flat), regular | located, select(regular, first, second))
