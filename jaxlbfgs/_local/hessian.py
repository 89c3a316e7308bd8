"""Products with the objective's true Hessian, and a way to compile code that takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._method import access
from jaxlbfgs._method.state import Problem, State
from jaxlbfgs._problem.objective import evaluate
from jaxlbfgs._tracing.autodiff import equations, obstacle
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.vector import Vector, each, scalar

Product = Callable[[Vector], Vector]

FEW = 10  # ...but this many unknowns are more likely to be separate quantities.


def zero_where(mask: Vector | None, v: Vector) -> Vector:
    return v if mask is None else each(lambda m, block: jnp.where(m, block.dtype.type(0), block), mask, v)


def takes_complex_abs(objective: Program) -> bool:
    taken = (equation.invars[0] for equation in equations(objective.code.jaxpr) if equation.primitive.name == "abs")
    return any(getattr(atom.aval, "dtype", None) in (jnp.complex64, jnp.complex128) for atom in taken)


def _forward(objective: Program, x: Vector) -> Product:
    return jax.linearize(lambda x: evaluate(objective, x).g, x)[1]


def _reverse(objective: Program, x: Vector) -> Product:
    pull = jax.vjp(lambda x: evaluate(objective, x).g, x)[1]
    return lambda v: pull(v)[0]  # The Hessian is its own transpose.


def hessian_mode(objective: Program, like: Vector) -> Callable[[Program, Vector], Product] | Exception:
    """A function from the objective and a point to the product there, or the reason why there is none."""
    reason = obstacle(lambda x: _forward(objective, x)(x), like)
    if reason is None:
        return _forward
    return _reverse if obstacle(lambda x: _reverse(objective, x)(x), like) is None else reason


def _units(state: State) -> Vector:
    """The unknowns' units, up to a factor: `scale`, or else the model's. A guess is believed only for a few."""
    if state.problem.scaled:
        return state.problem.typical
    doubtful = access.units_are_guessed(state) & (state.problem.layout.size > FEW)
    return each(lambda unit: jnp.where(doubtful, 1, unit), access.units(state))


def difference_steps(x: Vector, problem: Problem, units: Vector | None = None) -> Vector:
    """How far each unknown may move in a difference: eps^(1/3) of its size, and a quarter of the way to a bound.

    No unknown counts as smaller than eps^(1/6) of the largest, unless `units` show that it is small by nature.
    """
    eps, box = problem.layout.eps, problem.box
    sizes = each(jnp.maximum, abs(x), problem.typical * eps ** (1 / 6))

    def floor(units: Vector) -> Vector:
        largest = (sizes / units).max_abs()
        return units * (eps ** (1 / 6) * jnp.where(largest > 0, largest, 1))

    least = floor(x.full(1)) if units is None else each(jnp.fmin, floor(x.full(1)), floor(units))
    span = each(jnp.maximum, abs(x), least) * eps ** (1 / 3)
    for bound in (box.lower, box.upper):
        span = span if bound is None else each(jnp.minimum, span, abs(x - bound) / 4)
    return span


def by_differences(function: Callable[[Vector], PyTree], x: Vector, state: State, stretch: float = 1) -> Any:
    """`v ->` the derivative of `function` along `v`, by central differences that stay within the bounds."""
    span = difference_steps(x, state.problem, _units(state))

    def derivative(v: Vector) -> PyTree:
        reach = each(lambda v, span: jnp.where(v == 0, 0, v / span), v, span).max_abs()
        step = stretch / jnp.where(reach > 0, reach, 1)
        ends = lax.map(lambda side: function(x + v * (side * step)), scalar([1, -1]))
        return jax.tree.map(lambda end: (end[0] - end[1]) / (2 * step).astype(end.dtype), ends)

    return derivative


class Hessian(NamedTuple):
    """The Hessian on the free variables. Where JAX cannot differentiate the gradient, differences stand in."""

    objective: Program
    state: State
    walled: Vector | None
    mode: Callable[[Program, Vector], Product] | Exception
    nudge: Vector  # from a point to where its second derivatives are taken

    def at(self, x: Vector, stretch: float = 1) -> Product:
        """`v -> H v`. Another `stretch` gives differences an independent error."""
        if isinstance(self.mode, Exception):
            product = by_differences(lambda x: evaluate(self.objective, x).g, x, self.state, stretch)
        else:
            product = self.mode(self.objective, x + self.nudge)
        return lambda v: zero_where(self.walled, product(zero_where(self.walled, v)))
