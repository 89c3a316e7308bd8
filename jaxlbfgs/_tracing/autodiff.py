"""Find out what JAX can differentiate, compile code that differentiates a program, and refuse a derivative."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxlbfgs._tracing.program import Program, call_compiled, trace_final
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.vector import Vector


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


def call_differentiating(driver: Callable[..., Any], objective: Program, *rest: PyTree) -> Any:
    """As `call_compiled`, for a driver that differentiates the objective. `rest` holds only arrays.

    Custom derivative rules are not part of a program's key. Where there are any, the driver is traced on every
    call, and what it traced to is the key.
    """
    if not objective.code.has_rules:
        return call_compiled(driver, objective, *rest)
    program = trace_final(lambda _, *inputs: driver(*inputs), Vector(()), (objective, *rest))
    return call_compiled(_evaluate, program, None)


def _evaluate(program: Program, _: None) -> Any:
    return program(Vector(()))


def is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


def replace_some(tree: PyTree, chosen: Callable[[Any], bool], leaves: list[Any]) -> PyTree:
    remaining = iter(leaves)
    return jax.tree.map(lambda leaf: next(remaining) if chosen(leaf) else leaf, tree)


def refuse_derivatives(tree: PyTree, reason: str) -> PyTree:
    """`tree`, which raises a TypeError with `reason` if anything differentiates through it."""

    def varies(leaf: Any) -> bool:
        return isinstance(leaf, jax.core.Tracer) and is_inexact(leaf)

    leaves = list(filter(varies, jax.tree.leaves(tree)))
    return replace_some(tree, varies, _refuse(reason, leaves)) if leaves else tree


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse(reason: str, leaves: list[jax.Array]) -> list[jax.Array]:
    return leaves


@_refuse.defjvp
def _refuse_jvp(reason: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(reason)
