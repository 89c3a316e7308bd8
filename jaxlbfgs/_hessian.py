"""Products with the objective's true Hessian, and a way to compile code that takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxlbfgs._layout import PyTree
from jaxlbfgs._objective import evaluate
from jaxlbfgs._program import Program, call_compiled, trace
from jaxlbfgs._state import Problem
from jaxlbfgs._vector import Vector, each, scalar

Product = Callable[[Vector], Vector]


def zero_where(mask: Vector | None, v: Vector) -> Vector:
    return v if mask is None else each(lambda m, block: jnp.where(m, block.dtype.type(0), block), mask, v)


def obstacle(function: Callable[..., Any], *args: PyTree) -> Exception | None:
    """Why JAX could not run `function(*args)`, or None. Tracing is the only way to ask what it can differentiate."""
    try:
        jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    except Exception as error:  # Each primitive and each library refuses with a type of its own.
        return error
    return TypeError("A custom_vjp function has no forward-mode derivative.") if _pushes_custom_vjp(jaxpr) else None


def _pushes_custom_vjp(jaxpr: Jaxpr) -> bool:
    """JAX traces a tangent through a `custom_vjp` without complaint, and fails only on compiling it."""
    return any(
        equation.primitive.name == "custom_lin" or any(map(_pushes_custom_vjp, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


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


def difference_steps(x: Vector, problem: Problem) -> Vector:
    """How far each unknown may move in a difference: eps^(1/3) of its size, and a quarter of the way to a bound.

    No unknown counts as smaller than eps^(1/6) of the largest.
    """
    eps, box = problem.layout.eps, problem.box
    largest = jnp.maximum(x.max_abs(), eps ** (1 / 6) * problem.typical.max_abs())
    least = (eps ** (1 / 6) * jnp.where(largest > 0, largest, 1)).astype(x.dtype)
    span = each(lambda block: jnp.maximum(abs(block), least), x) * eps ** (1 / 3)
    for bound in (box.lower, box.upper):
        span = span if bound is None else each(jnp.minimum, span, abs(x - bound) / 4)
    return span


def by_differences(function: Callable[[Vector], PyTree], x: Vector, problem: Problem, stretch: float = 1) -> Any:
    """`v ->` the derivative of `function` along `v`, by central differences that stay within the bounds."""
    span = difference_steps(x, problem)

    def derivative(v: Vector) -> PyTree:
        reach = each(lambda v, span: jnp.where(v == 0, 0, v / span), v, span).max_abs()
        step = stretch / jnp.where(reach > 0, reach, 1)
        ends = lax.map(lambda side: function(x + v * (side * step)), scalar([1, -1]))
        return jax.tree.map(lambda end: (end[0] - end[1]) / (2 * step).astype(end.dtype), ends)

    return derivative


class Hessian(NamedTuple):
    """The Hessian on the free variables. Where JAX cannot differentiate the gradient, differences stand in."""

    objective: Program
    problem: Problem
    walled: Vector | None
    mode: Callable[[Program, Vector], Product] | Exception

    def at(self, x: Vector, stretch: float = 1) -> Product:
        """`v -> H v`. Another `stretch` gives differences an independent error."""
        if isinstance(self.mode, Exception):
            product = by_differences(lambda x: evaluate(self.objective, x).g, x, self.problem, stretch)
        else:
            product = self.mode(self.objective, x)
        return lambda v: zero_where(self.walled, product(zero_where(self.walled, v)))


def call_differentiating(driver: Callable[..., Any], objective: Program, *rest: PyTree) -> Any:
    """As `call_compiled`, for a driver that differentiates the objective. `rest` holds only arrays.

    Custom derivative rules are not part of a program's key. Where there are any, the driver is traced on every
    call, and what it traced to is the key.
    """
    if not objective.code.has_rules:
        return call_compiled(driver, objective, *rest)
    return call_compiled(_evaluate, trace(lambda _, *inputs: driver(*inputs), Vector(()), (objective, *rest)), None)


def _evaluate(program: Program, _: None) -> Any:
    return program(Vector(()))
