"""Products with the objective's true Hessian, and a way to compile code that takes them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxlbfgs._drivers.objective import evaluate
from jaxlbfgs._method.first_step import FEW
from jaxlbfgs._method.state import Problem, State
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.program import Program, call_compiled, trace
from jaxlbfgs._vectors.vector import Vector, each, scalar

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


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _pushes_custom_vjp(jaxpr: Jaxpr) -> bool:
    """JAX traces a tangent through a `custom_vjp` without complaint, and fails only on compiling it."""
    return any(equation.primitive.name == "custom_lin" for equation in equations(jaxpr))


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


def is_guessed(state: State) -> jax.Array:
    """After a late stall the solver has swapped its model for a guess from the sizes of x."""
    return state.model.pairs < state.scalars.iterations // 2


def _units(state: State) -> Vector:
    """The unknowns' units, up to a factor: `scale`, or else the model's. A guess is believed only for a few."""
    if state.problem.scaled:
        return state.problem.typical
    doubtful = is_guessed(state) & (state.problem.layout.size > FEW)
    return each(lambda D: jnp.where(doubtful, 1, jnp.sqrt(D)), state.model.D.astype(state.x.dtype))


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
