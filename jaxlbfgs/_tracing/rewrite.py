"""Take the user's data out of a jaxpr, so that a cache can keep the rest."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import closed_call_p

from jaxlbfgs._tracing.callbacks import Callback
from jaxlbfgs._tracing.structure import RULES, structure
from jaxlbfgs._vectors.layout import snapshot

# Up to this many entries, a cache may keep its own copy of an array that cannot be taken out.
SMALL_CONSTANT = 1024


def is_large(array: Any) -> bool:
    return np.size(array) > SMALL_CONSTANT


def hoist(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes its constants as leading inputs, and their values. Arrays leave nested `jit`s too."""
    inputs = {id(value): (variable, value) for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True)}
    variables, values, equations = list(jaxpr.constvars), list(jaxpr.consts), list(jaxpr.eqns)

    def variable_for(like: Var, value: Any) -> Var:
        if id(value) not in inputs:
            inputs[id(value)] = Var(like.aval), value
            variables.append(inputs[id(value)][0])
            values.append(value)
        return inputs[id(value)][0]

    for i, equation in enumerate(equations):
        if (body := _plain_body(equation)) is not None and _has_data(body):
            body, constants = hoist(body)
            leading = map(variable_for, body.invars, constants)
            equations[i] = _call(equation, body).replace(invars=[*leading, *equation.invars])
    return jaxpr.replace(constvars=[], invars=[*variables, *jaxpr.invars], eqns=equations), values


def _has_data(jaxpr: Jaxpr) -> bool:
    """A jaxpr that is not understood keeps its key only while it stays the same object, so it is rarely rebuilt."""
    found = structure(jaxpr)
    return any(map(is_large if found.is_unique else np.ndim, found.arrays))


def _plain_body(equation: JaxprEqn) -> Jaxpr | None:
    """The body of a `jit` that does nothing but call it."""
    if equation.primitive.name != "jit":
        return None
    params = equation.params
    sharded = any(isinstance(s, jax.sharding.Sharding) for s in (*params["in_shardings"], *params["out_shardings"]))
    laid_out = any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    return None if sharded or laid_out else params["jaxpr"]


def _call(equation: JaxprEqn, body: Jaxpr) -> JaxprEqn:
    return equation.replace(primitive=closed_call_p, params={"call_jaxpr": body})


def detach(jaxpr: Jaxpr, stand_ins: Mapping[int, Callback], done: dict[int, Jaxpr] | None = None) -> Jaxpr:
    """A jaxpr with the same values, which has its own copy of each NumPy array and no derivative rule.

    A rule holds its closure. And while JAX's float32 version of a float64 array lives, JAX hands it out again,
    though the array may have been refilled. A host callback gives way to its entry in `stand_ins`, if it has one.
    """
    done = {} if done is None else done
    if not ((found := structure(jaxpr)).has_rules or found.is_unique or found.arrays or found.calls_back):
        return jaxpr
    if id(jaxpr) not in done:
        done[id(jaxpr)] = jaxpr.replace(
            consts=list(map(snapshot, jaxpr.consts)),
            eqns=[_detach_equation(equation, stand_ins, done) for equation in jaxpr.eqns],
            outvars=list(map(_detach_atom, jaxpr.outvars)),
        )
    return done[id(jaxpr)]


def _detach_equation(equation: JaxprEqn, stand_ins: Mapping[int, Callback], done: dict[int, Jaxpr]) -> JaxprEqn:
    def parameter(value: Any) -> Any:
        if type(value) is tuple and all(isinstance(entry, Jaxpr) for entry in value):
            return tuple(map(parameter, value))
        return detach(value, stand_ins, done) if isinstance(value, Jaxpr) else stand_ins.get(id(value), value)

    rules = RULES.get(equation.primitive.name, ())
    params: Any = {name: None if name in rules else parameter(value) for name, value in equation.params.items()}
    equation = equation.replace(invars=list(map(_detach_atom, equation.invars)), params=params)
    return _call(equation, params["call_jaxpr"]) if rules and "call_jaxpr" in params else equation


def _detach_atom(atom: Any) -> Any:
    return Literal(snapshot(atom.val), atom.aval) if isinstance(atom, Literal) else atom
