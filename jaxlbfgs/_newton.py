"""Solve H u = b at a solution, with the true Hessian H of the free variables, and say whether u can be trusted.

The method is conjugate gradients (Hestenes and Stiefel, 1952), preconditioned by the solver's curvature model M.
A singular H is no obstacle as long as b lies in its range.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._hessian import Hessian, Product, hessian_mode, zero_where
from jaxlbfgs._program import Program
from jaxlbfgs._state import State
from jaxlbfgs._status import Status, is_converged
from jaxlbfgs._transition import preconditioner
from jaxlbfgs._vector import Vector, each, scalar, select

TOLERANCE = 1e-8  # of the residual, relative to b: about what the default stopping rule leaves in x
MOST_RESIDUAL = 1e-2  # when computed afresh, which rounding keeps above eps times the condition number
MOST_DRIFT = 0.1  # of a curvature, between x and a point just as good; more means that it is really zero
NULL_SHARE = 1e-4  # of the largest entry of a null vector, below which an entry is the error of the solve


class Solution(NamedTuple):
    u: Vector
    trusted: jax.Array


class Walls(NamedTuple):
    """Masks of the variables that follow their lower bound, their upper bound, and any wall at all."""

    below: Vector
    above: Vector
    any: Vector


def ended_well(state: State) -> jax.Array:
    """Whether the status allows the iterate to be a solution."""
    return is_converged(state.scalars.status) | (state.scalars.status == Status.PRECISION_LIMIT.value)


def find_walls(state: State) -> Walls | None:
    box, x, gtol = state.problem.box, state.x, state.problem.limits.gtol
    if box.is_free:
        return None
    # `gtol` accepts a large gradient just short of a bound, and that variable belongs to the bound.
    slack = jnp.inf if gtol is None else jnp.where(state.scalars.status == Status.GTOL_REACHED.value, gtol, jnp.inf)
    r, slack = box.reduce(x, state.g), jnp.asarray(slack).astype(x.dtype)
    below, above = (
        x.full(False, bool) if bound is None else each(lambda gap, r: (gap <= 0) | (r > slack), (x - bound) * s, r * s)
        for bound, s in ((box.lower, 1), (box.upper, -1))
    )
    # A fixed variable follows the bound that it presses on.
    slope = state.g if box.l1 is None else state.g + each(jnp.sign, x) * box.l1
    below = each(lambda below, above, slope: below & ~(above & (slope < 0)), below, above, slope)
    above = each(lambda below, above: above & ~below, below, above)
    return Walls(below, above, each(lambda a, b, c: a | b | c, below, above, box.at_wall(x)))


def curvature_model(state: State, walled: Vector | None) -> Product:
    """`v -> M v / gain`. Linearising does once, here, all the work that does not depend on `v`."""
    given = preconditioner(state.problem)
    if (linear := given) is not None:
        linear = jax.custom_jvp(given)  # The user's function is linear, whether or not JAX can differentiate it.
        linear.defjvp(lambda primals, tangents: (given(*primals), given(*tangents)))
    like = state.direction
    apply = jax.linearize(lambda v: state.model.apply(v, linear), like.full(1))[1]
    return lambda v: zero_where(walled, apply(v.astype(like.dtype)).astype(v.dtype))


class _Iterate(NamedTuple):
    u: Vector
    r: Vector  # b - H u
    p: Vector  # the direction
    rz: jax.Array  # r . M r
    progress: jax.Array  # the square of the relative residual, in the worse of the two norms
    plain: jax.Array  # whether M has been dropped, because it was not positive definite
    broken: jax.Array
    count: jax.Array


def conjugate_gradients(product: Product, model: Product, b: Vector, tolerance: float, limit: int) -> _Iterate:
    """Stops at the tolerance, at the limit, or before a direction of no positive curvature."""

    def precondition(r: Vector, plain: jax.Array) -> tuple[Vector, jax.Array, jax.Array, jax.Array]:
        z = model(r)
        rz, rr = r.dot(z), r.dot(r)
        plain |= ~((rz > 0) & (rz < jnp.inf))
        return select(plain, r, z), jnp.where(plain, rr, rz), rr, plain

    def iterate(now: _Iterate) -> _Iterate:
        Hp = product(now.p)
        curvature = now.p.dot(Hp)
        broken = ~((curvature > 0) & (curvature < jnp.inf))
        step = jnp.where(broken, 0, now.rz / curvature)
        r = now.r - Hp * step
        z, rz, rr, plain = precondition(r, now.plain)
        # This form of the coefficient tolerates an M that is rounded to float32.
        p = z - now.p * jnp.where(plain == now.plain, z.dot(Hp) / curvature, 0)
        progress = jnp.maximum(rr / bb, jnp.where(plain, 0, rz / bz))
        return _Iterate(now.u + now.p * step, r, p, rz, progress, plain, broken, now.count + 1)

    def active(now: _Iterate) -> jax.Array:
        return (now.progress > tolerance**2) & ~now.broken & (now.count < limit)

    z, bz, bb, plain = precondition(b, jnp.bool_(False))
    start = _Iterate(b * 0, b, z, bz, jnp.where(bb == 0, bb, bb / bb), plain, bb < 0, jnp.zeros_like(bb, jnp.int32))
    return lax.while_loop(active, iterate, start)


class Newton:
    """Linear solves at the iterate of `state`, none of which is differentiated."""

    def __init__(self, objective: Program, state: State):
        self.state, self.walls = state, find_walls(state)
        self.walled = None if self.walls is None else self.walls.any
        self.hessian = Hessian(objective, state.problem, self.walled, hessian_mode(objective, state.x))
        self.eps = max(state.problem.layout.eps, float(jnp.finfo(objective.output_shapes().value.dtype).eps))
        self.solve = jax.jit(self._solve)  # Traced once, however many callers it has.

    def gradient(self, g: Vector) -> Vector:
        """The gradient on the free variables, with the L1 term."""
        return zero_where(self.walled, self.state.problem.box.reduce(self.state.x, g))

    def nearby(self, product: Product, model: Product) -> Vector:
        """A point as good as x, for all that is known: one more step, stretched if it is tiny."""
        x, r = self.state.x, self.gradient(self.state.g)
        size = _size(r)
        d = model(r / size)
        d = d * (r.dot(d) / d.dot(product(d)))
        moved = x - d * jnp.clip(1e-3 * x.max_abs() / d.max_abs(), 1, 30)
        return self.state.problem.box.project(x, each(lambda a, b: jnp.where(jnp.isfinite(b), b, a), x, moved))

    def _solve(self, b: Vector) -> Solution:
        x, model = self.state.x, curvature_model(self.state, self.walled)
        b = zero_where(self.walled, b)
        size = _size(b)
        b = b / size
        tolerance = max(TOLERANCE, 30 * float(jnp.finfo(x.dtype).eps))
        limit = min(max(20 * self.state.problem.layout.size, 2_000), 200_000)
        product = self.hessian.at(x)
        end = conjugate_gradients(product, model, b, tolerance, limit)

        # The recursion's residual falls even where H is singular up to rounding, or up to the error in x. A
        # fresh residual shows the first, and the curvature along u at a nearby point shows the second.
        r, work = b - product(end.u), b.dot(end.u)
        residual = jnp.where(end.plain, r.dot(r) / b.dot(b), r.dot(model(r)) / b.dot(model(b)))
        drift = end.u.dot(self.hessian.at(self.nearby(product, model), stretch=2)(end.u)) / work - 1
        trusted = (
            (end.progress <= tolerance) & (residual <= max(MOST_RESIDUAL**2, self.eps)) & (abs(drift) <= MOST_DRIFT)
        )
        return Solution(end.u * size, trusted | (b.dot(b) == 0))

    def undetermined(self, wanted: jax.Array) -> tuple[Vector, jax.Array]:
        """A mask of the variables that move along a flat direction, and whether H is positive semidefinite.

        If it does not seem to be, the mask holds every free variable.
        A random b has a solution only if H is regular. If it has none, `b - solve(H b)` is a null vector.
        """
        x = self.state.x
        keys = jax.random.split(jax.random.key(0), len(x.blocks))
        noise = Vector(jax.random.normal(key, b.shape, b.dtype) for key, b in zip(keys, x.blocks, strict=True))
        noise = zero_where(self.walled, (x.full(0) + noise) * wanted)

        def probe(b: Vector, _: None) -> tuple[Vector, Solution]:
            solution = self.solve(b)
            return select(solution.trusted, b.full(0), self.hessian.at(x)(noise)), solution

        u, (regular, located) = lax.scan(probe, noise, length=2)[1]  # A scan compiles one solve for both.
        null = abs(noise - each(lambda rows: rows[1], u))
        largest = null.max_abs()
        located &= largest > 100 * NULL_SHARE
        flat = each(lambda n: ~regular & ~(located & (n <= (NULL_SHARE * largest).astype(n.dtype))), null)
        return zero_where(self.walled, flat), regular | located


def _size(v: Vector) -> jax.Array:
    size = v.max_abs()
    return jnp.where(size > 0, size, scalar(1))
