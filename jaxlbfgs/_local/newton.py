"""Solve H u = b at a solution, with the true Hessian H of the free variables, and say whether u can be trusted.

The method is conjugate gradients (Hestenes and Stiefel, 1952), preconditioned by the solver's curvature model M.
A singular H is no obstacle as long as b lies in its range.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlbfgs._local.hessian import (
    Hessian,
    Product,
    difference_steps,
    hessian_mode,
    takes_complex_abs,
    zero_where,
)
from jaxlbfgs._method import access
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.vector import Vector, each, scalar, select, sums

TOLERANCE = 1e-8  # of the residual, relative to b: less than the default stopping rule leaves in x
TOLERANCE_RANGE = (1e-10, 1e-5)  # within which it follows the accuracy of x, where the user has chosen that
MOST_RESIDUAL = 1e-2  # when computed afresh, which rounding keeps above eps times the condition number
MOST_DRIFT = 0.1  # of a curvature, between x and a point just as good; more means that it is really zero
NULL_SHARE = 1e-4  # of the largest entry of a null vector, below which an entry is the error of the solve
FIRST_REVIEW = 1_000  # Iterations. From here on, each doubling of their number must halve the residual...
LEAST_GAIN = 0.2  # ...or add this share to b . u, which in a slow but sound solve grows while the residual does not.


class Solution(NamedTuple):
    u: Vector
    trusted: jax.Array


Solve = Callable[[Vector], Solution]


class Walls(NamedTuple):
    """Masks of the variables that follow their lower bound, their upper bound, and any wall at all."""

    below: Vector
    above: Vector
    any: Vector

    def inward(self, dtype: DTypeLike) -> Vector:
        return self.below.astype(dtype) - self.above.astype(dtype)


def find_walls(state: State) -> Walls | None:
    box, x, gtol = state.problem.box, state.x, state.problem.limits.gtol
    if box.is_free:
        return None
    # `gtol` accepts a large gradient just short of a bound, and that variable belongs to the bound.
    by_gtol = access.summary(state).status == Status.GTOL_REACHED.value
    slack = jnp.inf if gtol is None else jnp.where(by_gtol, gtol, jnp.inf)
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
    apply = access.hessian_preconditioner(state)
    return lambda v: zero_where(walled, apply(v))


class _Record(NamedTuple):
    least: jax.Array  # of `progress`
    work: jax.Array  # b . u
    steps: jax.Array


class _Iterate(NamedTuple):
    u: Vector
    r: Vector  # b - H u
    p: Vector  # the direction
    rz: jax.Array  # r . M r, or r . r while `plain`
    progress: jax.Array  # the square of the relative residual, in the worse of the two norms
    plain: jax.Array  # whether the direction is without M
    unfit: jax.Array  # whether M has been dropped for good, as not positive definite or for stagnating
    broken: jax.Array
    record: _Record  # so far
    reviewed: _Record  # at the latest review
    stagnant: jax.Array  # even without M


def conjugate_gradients(
    product: Product, model: Product, b: Vector, tolerance: jax.Array, limit: int, spell: jax.Array
) -> _Iterate:
    """Stops at the tolerance, at the limit, on stagnating, or before a direction of no positive curvature.

    A positive `spell` says that M may do harm. The first `spell` iterations then go without it, and it is taken up
    and dropped in turn each time that their number has doubled.
    """

    def precondition(r: Vector, unfit: jax.Array, count: jax.Array) -> tuple[Any, ...]:
        z = model(r)
        rMr, rr = sums(r * z, r * r)
        unfit |= ~((rMr > 0) & (rMr < jnp.inf))
        plain = unfit | ((spell > 0) & (lax.clz(lax.div(count, jnp.maximum(spell, 1))) & 1 == 0))
        return select(plain, r, z), rMr, rr, plain, unfit

    def iterate(now: _Iterate) -> _Iterate:
        Hp = product(now.p)
        curvature = now.p.dot(Hp)
        broken = ~((curvature > 0) & (curvature < jnp.inf))
        step = jnp.where(broken, 0, now.rz / curvature)
        r = now.r - Hp * step
        z, rMr, rr, plain, unfit = precondition(r, now.unfit, now.record.steps + 1)
        rz = jnp.where(plain, rr, rMr)
        p = z + now.p * jnp.where(plain == now.plain, rz / now.rz, 0)
        progress = jnp.maximum(rr / bb, jnp.where(unfit, 0, rMr / bMb))

        old, mark = now.record, now.reviewed
        new = _Record(jnp.fmin(old.least, progress), old.work + step * now.rz, old.steps + 1)
        due = new.steps >= jnp.maximum(2 * mark.steps, jnp.maximum(FIRST_REVIEW, 2 * spell))
        stagnant = due & (4 * new.least > mark.least) & (new.work <= (1 + LEAST_GAIN) * mark.work)
        u, mark = now.u + now.p * step, select(due, new, mark)
        return _Iterate(u, r, p, rz, progress, plain, unfit | stagnant, broken, new, mark, stagnant & unfit)

    def active(now: _Iterate) -> jax.Array:
        return (now.progress > tolerance**2) & ~now.broken & ~now.stagnant & (now.record.steps < limit)

    z, bMb, bb, plain, unfit = precondition(b, jnp.bool_(False), jnp.int32(0))
    bz, progress = jnp.where(plain, bb, bMb), jnp.where(bb == 0, bb, bb / bb)
    record = _Record(progress, bb * 0, jnp.zeros_like(bb, jnp.int32))
    start = _Iterate(b * 0, b, z, bz, progress, plain, unfit, bb < 0, record, record, bb < 0)
    return lax.while_loop(active, iterate, start)


class Newton:
    """Linear solves at the iterate of `state`, none of which is differentiated.

    With `like_x`, they are about as accurate as a `gtol` or an `ftol` has made the iterate. `g` is the
    gradient of an `objective` that is not the solver's own; the solve still decides which variables are held.
    """

    def __init__(self, objective: Program, state: State, like_x: bool = False, g: Vector | None = None):
        self.state, self.walls = state, find_walls(state)
        self.walled = None if self.walls is None else self.walls.any
        self.g = state.g if g is None else g
        self.gradient = zero_where(self.walled, state.problem.box.reduce(state.x, self.g))  # with the L1 term
        self.hessian = Hessian(objective, state, self.walled, hessian_mode(objective, state.x), self._nudge(objective))
        self.eps = max(state.problem.layout.eps, float(jnp.finfo(objective.output_shapes().value.dtype).eps))
        self.tolerances = TOLERANCE_RANGE if like_x and not state.problem.limits.default_rule else (TOLERANCE,) * 2
        self.guessed = access.units_are_guessed(state)
        self.solve = jax.jit(self._solve)  # Traced once, however many callers it has.

    def _nudge(self, objective: Program) -> Vector:
        """A tiny move off the points where JAX's second derivatives are wrong.

        An infinite slope at a bound gives NaN even times zero. The curvature of `abs(z) ** 2` comes out as zero
        where a complex z is exactly zero, as the residuals of a perfect fit often are. Its third derivative has
        an error of eps / |z|, so a move of a few roundings would not do.
        """
        state, eps = self.state, self.state.problem.layout.eps
        x, nudge = state.x, state.x.full(0)
        if takes_complex_abs(objective):
            nudge = zero_where(self.walled, _noise(x) * difference_steps(x, state.problem) * eps ** (1 / 3))
        if self.walls is not None:
            hair = each(lambda x, g: jnp.where(jnp.isinf(g), jnp.maximum(eps * abs(x), eps**2), 0), x, state.g)
            nudge += hair * self.walls.inward(x.dtype)
        return nudge

    def descent(self, product: Product, model: Product) -> Vector:
        """The first step of conjugate gradients towards the Newton step, or zeros."""
        d = model(self.gradient / _size(self.gradient))
        length = self.gradient.dot(d) / d.dot(product(d))
        return d * jnp.where(jnp.isfinite(length), length, 0)

    def nearby(self, descent: Vector) -> tuple[Vector, jax.Array]:
        """A point as good as x, for all that is known, and a low estimate of the relative error of x."""
        x = self.state.x
        error = abs(descent).sum() / _size(x)
        return self.state.problem.box.project(x, x - descent * jnp.clip(1e-3 / error, 1, 30)), error

    def _solve(self, b: Vector) -> Solution:
        x, model = self.state.x, curvature_model(self.state, self.walled)
        b = zero_where(self.walled, b)
        size = _size(b)
        b = b / size
        product = self.hessian.at(x)
        nearby, error = self.nearby(self.descent(product, model))
        rounding = 30 * float(jnp.finfo(x.dtype).eps)
        tolerance = jnp.maximum(jnp.clip(10 * error, *self.tolerances), rounding)
        limit = min(max(20 * self.state.problem.layout.size, 2_000), 200_000)
        spell = jnp.where(self.guessed, jnp.clip(2 * access.summary(self.state).iterations, 100, limit // 8), 0)
        end = conjugate_gradients(product, model, b, tolerance, limit, spell)
        # The error in x leaves a little of b along any flat direction, and that much is all that may remain.
        converged = end.progress <= jnp.where(end.broken, max(TOLERANCE, rounding), tolerance**2)

        # The recursion's residual falls even where H is singular up to rounding, or up to the error in x. A
        # fresh residual shows the first, and the curvature along u at a nearby point shows the second.
        r, work = b - product(end.u), b.dot(end.u)
        residual = jnp.where(end.unfit, r.dot(r) / b.dot(b), r.dot(model(r)) / b.dot(model(b)))
        drift = end.u.dot(self.hessian.at(nearby, stretch=2)(end.u)) / work - 1
        trusted = converged & (residual <= max(MOST_RESIDUAL**2, self.eps)) & (abs(drift) <= MOST_DRIFT)
        return Solution(end.u * size, trusted | (b.dot(b) == 0))

    def undetermined(self, solve: Solve, wanted: jax.Array) -> tuple[Vector, jax.Array]:
        """A mask of the variables that move along a flat direction, and whether H is positive semidefinite.

        If it does not seem to be, the mask holds every free variable.
        A random b has a solution only if H is regular. If it has none, `b - solve(H b)` is a null vector.
        """
        x = self.state.x
        units = each(lambda unit: jnp.where(self.guessed, 1, unit), access.units(self.state))
        noise = zero_where(self.walled, _noise(x) * wanted)

        def probe(b: Vector, _: None) -> tuple[Vector, Solution]:
            solution = solve(b)
            return select(solution.trusted, b.full(0), self.hessian.at(x)(noise * units)), solution

        u, (regular, located) = lax.scan(probe, noise / units, length=2)[1]  # A scan compiles one solve for both.
        null = abs(noise - each(lambda rows: rows[1], u) / units)
        largest = null.max_abs()
        located &= largest > 100 * NULL_SHARE
        flat = each(lambda n: ~regular & ~(located & (n <= (NULL_SHARE * largest).astype(n.dtype))), null)
        return zero_where(self.walled, flat), regular | located


def _noise(like: Vector) -> Vector:
    pairs = zip(jax.random.split(jax.random.key(0), len(like.blocks)), like.blocks, strict=True)
    return like.full(0) + Vector(jax.random.normal(key, block.shape, block.dtype) for key, block in pairs)


def _size(v: Vector) -> jax.Array:
    size = abs(v).sum()
    return jnp.where(size > 0, size, scalar(1))
