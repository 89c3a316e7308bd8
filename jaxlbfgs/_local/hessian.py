"""The objective near the iterate of a solve: its gradient, and products with its Hessian, exact or by differences."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlbfgs._local.loops import map_rows
from jaxlbfgs._local.point import Point, at_bounds, random_like, zero_where
from jaxlbfgs._method import access
from jaxlbfgs._method.box import Box
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.objective import evaluate
from jaxlbfgs._tracing.autodiff import equations, obstacle
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.vector import Vector, each, scalar

Product = Callable[[Vector], Vector]
Mode = Callable[[Program, Vector], Product]  # from the objective and a point to the exact product there

STRETCH = 1.7  # A vector is scaled by this for a second product whose rounding and truncation differ from the first's.
JITTER = 8  # Up to this many units in the last place move x enough to change all the rounding.


def _forward(objective: Program, x: Vector) -> Product:
    return jax.linearize(lambda x: evaluate(objective, x).g, x)[1]


def _reverse(objective: Program, x: Vector) -> Product:
    pull = jax.vjp(lambda x: evaluate(objective, x).g, x)[1]
    return lambda v: pull(v)[0]  # The Hessian is its own transpose.


def hessian_mode(objective: Program, like: Vector) -> Mode | None:
    """How JAX can differentiate the gradient, if it can."""
    for mode in (_forward, _reverse):
        if obstacle(lambda x, mode=mode: mode(objective, x)(x), like) is None:
            return mode
    return None


def _takes_complex_abs(objective: Program) -> bool:
    taken = (equation.invars[0] for equation in equations(objective.code.jaxpr) if equation.primitive.name == "abs")
    return any(getattr(atom.aval, "dtype", None) in (jnp.complex64, jnp.complex128) for atom in taken)


@dataclasses.dataclass(frozen=True)
class Local:
    """An objective, which need not be the solver's own, with the box and the sizes of the solve in `state`."""

    state: State
    evaluate: Callable[[Vector], tuple[jax.Array, Vector]]  # to the value and the gradient
    exact: Callable[[Vector], Product] | None  # None if products come from differences of the gradient
    eps: float  # the relative spacing of the unknowns or of the value, whichever is coarser
    units: Vector  # of the unknowns, up to a common factor
    takes_complex_abs: bool = False
    trusts_model: jax.Array | bool = True  # whether the solver's curvature model is fit to be a preconditioner

    @staticmethod
    def of(objective: Program, state: State, mode: Mode | None) -> Local:
        eps = max(state.problem.layout.eps, float(jnp.finfo(objective.output_shapes().value.dtype).eps))
        exact = None if mode is None else functools.partial(mode, objective)
        units = access.units(state)
        units = units / units.max_abs()  # The common factor could overflow a square.
        return Local(state, lambda x: evaluate(objective, x)[:2], exact, eps, units, _takes_complex_abs(objective))

    @property
    def box(self) -> Box:
        return self.state.problem.box

    def point(self, x: Vector, release: bool = False) -> Point:
        return Point.of(self.box, x, self.evaluate(x)[1], release)

    def typical(self) -> Vector:
        """The typical sizes. Where a start of zero is also the answer, x is only rounding, and they are taken as 1."""
        typical = self.state.problem.typical
        sizeless = (typical.max_abs() == 0) & (self.state.x.max_abs() < self.eps ** (2 / 3))
        return each(lambda typical: jnp.where(sizeless, 1, typical), typical)

    def steps(self, x: Vector, use_units: bool = True) -> Vector:
        """How far each unknown moves in a difference: eps^(1/3) of its size, and a quarter of the way to a bound.

        No unknown counts as smaller than eps^(1/6) of the largest, unless the units show that it is small by nature.
        """
        problem, share = self.state.problem, self.eps ** (1 / 6)
        sizes = each(jnp.maximum, abs(x), self.typical() * share)

        def least_size(units: Vector) -> Vector:
            largest = (sizes / units).max_abs()
            return units * (share * jnp.where(largest > 0, largest, 1))

        least = least_size(x.full(1))
        if use_units:
            least = each(jnp.fmin, least, least_size(problem.typical if problem.scaled else self.units))
        steps = each(jnp.maximum, abs(x), least) * self.eps ** (1 / 3)
        for bound in (self.box.lower, self.box.upper):
            if bound is not None:
                steps = each(
                    lambda step, gap: jnp.where(gap > 0, jnp.minimum(step, gap / 4), step), steps, abs(x - bound)
                )
        return steps

    def differences(self, function: Callable[[Vector], PyTree], x: Vector, stretch: float = 1) -> Any:
        """`v ->` the derivative of `function` along `v`, by central differences that stay within the bounds."""
        steps, (below, above) = self.steps(x), at_bounds(self.box, x)
        inward = below.astype(x.dtype) - above.astype(x.dtype)

        def derivative(v: Vector) -> PyTree:
            reach = each(lambda v, step: jnp.where(v == 0, 0, v / step), v, steps).max_abs()
            length = stretch / jnp.where(reach > 0, reach, 1)
            centre = x + inward * abs(v * length)
            ends = map_rows(lambda t: function(self.box.clip(centre + v * t)), scalar([1, -1]) * length)
            return jax.tree.map(lambda end: (end[0] - end[1]) / (2 * length).astype(end.dtype), ends)

        return derivative

    def jitter(self, x: Vector, seed: jax.Array | int = 0) -> Vector:
        return x * random_like(x, seed) * (JITTER * self.eps)

    def nudge(self, point: Point) -> Vector:
        """A tiny move off the points where JAX's second derivatives are wrong.

        An infinite slope at a bound gives NaN even times zero. The curvature of `abs(z) ** 2` comes out as zero
        where a complex z is exactly zero, as the residuals of a perfect fit often are. Its third derivative has
        an error of eps / |z|, so a move of a few roundings would not do.
        """
        x, eps, nudge = point.x, self.state.problem.layout.eps, point.x.full(0)
        if self.takes_complex_abs:
            nudge = zero_where(point.held, random_like(x) * self.steps(x, use_units=False) * eps ** (1 / 3))
        if point.held is not None:
            tiny = each(lambda x, g: jnp.where(jnp.isinf(g), jnp.maximum(eps * abs(x), eps**2), 0), x, point.g)
            nudge += tiny * point.inward(self.box)
        return nudge

    def hessian(self, point: Point, x: Vector | None = None, stretch: float = 1) -> Product:
        """`v -> H v` on the free variables of `point`: there, or at an `x` close by."""
        x = point.x if x is None else x
        if self.exact is None:
            product = self.differences(lambda x: self.evaluate(x)[1], x, stretch)
        else:
            exact = self.exact(x + self.nudge(point))
            product = exact if stretch == 1 else lambda v: exact(v * stretch) / stretch
        return lambda v: zero_where(point.held, product(zero_where(point.held, v)))
