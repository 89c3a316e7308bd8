"""Products with the objective's true Hessian, and a way to compile code that takes them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxlbfgs._layout import PyTree
from jaxlbfgs._objective import evaluate
from jaxlbfgs._program import Program, call_compiled, trace
from jaxlbfgs._vector import Vector, each

Product = Callable[[Vector], Vector]


def zero_where(mask: Vector | None, v: Vector) -> Vector:
    return v if mask is None else each(lambda m, block: jnp.where(m, 0, block), mask, v)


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


def restrict(product: Product, walled: Vector | None) -> Product:
    """`product`, with zero rows and columns where `walled` is set."""
    return lambda v: zero_where(walled, product(zero_where(walled, v)))


def hessian_product(objective: Program, x: Vector, walled: Vector | None = None) -> Product:
    """`v -> H v` at `x`, on the variables that are not `walled`. The products share one gradient evaluation.

    Raises TypeError if JAX cannot differentiate the gradient.
    """
    mode = hessian_mode(objective, x)
    if isinstance(mode, Exception):
        raise TypeError(f"This needs second derivatives of fun, which JAX cannot take: {mode}") from mode
    return restrict(mode(objective, x), walled)


def call_differentiating(driver: Callable[..., Any], objective: Program, *rest: PyTree) -> Any:
    """As `call_compiled`, for a driver that differentiates the objective. `rest` holds only arrays.

    Custom derivative rules are not part of a program's key. Where there are any, the driver is traced on every
    call, and what it traced to is the key.
    """
    if not objective.code.has_rules:
        return call_compiled(driver, objective, *rest)
    return call_compiled(_evaluate, trace(lambda _: driver(objective, *rest), Vector(())), None)


def _evaluate(program: Program, _: None) -> Any:
    return program(Vector(()))
