"""Traced functions that are equal when they compute the same thing.

Caching on a function's identity recompiles for every fresh lambda, and returns stale answers once a global
has changed. So the user's function is traced on every call. What it closes over becomes data, and the
structure of the remaining jaxpr is the key under which compiled solvers are kept.
"""

import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxlbfgs._vectors.layout import PyTree, Static, is_array, is_key, snapshot
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.vector import Vector

MOST_COMPILED = 64  # Each entry holds compiled programs, and any data that a nested `jit` closed over.
SMALL_CONSTANT = 1024

# Parameters that hold the Python rules of `custom_jvp` and `custom_vjp`: new objects on every trace, and
# unused when a jaxpr is only evaluated.
_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})
_UNUSED = _RULES | {"computation"}  # That of `lax.reduce`, which is also there as a jaxpr.


class Code:
    """A jaxpr, compared by structure. `has_rules` says that the structure leaves its derivative open."""

    def __init__(self, jaxpr: Jaxpr, outputs: Any):
        self.jaxpr, self.outputs = jaxpr, outputs
        structure, self.has_rules = _structure(jaxpr)
        self._key = (structure, outputs)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._key == other._key

    def __repr__(self) -> str:
        return f"Code({len(self.jaxpr.eqns)} equations)"


_known: weakref.WeakKeyDictionary[Jaxpr | ClosedJaxpr, tuple[Hashable, bool]] = weakref.WeakKeyDictionary()


def _constant_key(constant: Any) -> Hashable:
    """NumPy arrays count by value, since they can be refilled. So do small ones, which Diffrax makes on every trace."""
    is_large = isinstance(constant, jax.Array) and constant.size > SMALL_CONSTANT
    if is_large or is_key(constant) or isinstance(constant, jax.core.Tracer):
        return id(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).digest()


def _structure(closed: Jaxpr | ClosedJaxpr) -> tuple[Hashable, bool]:
    """A key for what a jaxpr computes, and whether it holds custom derivative rules at any depth."""
    if closed in _known:
        return _known[closed]
    jaxpr: Any = getattr(closed, "jaxpr", closed)
    has_rules = False
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def use(atom: Any) -> Hashable:
        if not isinstance(atom, Literal):
            return numbers[atom]
        return atom.aval, np.asarray(atom.val).tobytes()

    def describe(value: Any) -> Hashable:
        nonlocal has_rules
        if isinstance(value, Jaxpr | ClosedJaxpr):
            structure, inner_rules = _structure(value)
            has_rules |= inner_rules
            return structure
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        if isinstance(value, dict):
            return tuple((name, describe(entry)) for name, entry in value.items())
        if getattr(value, "__module__", None) == jax.debug.callback.__module__ and inspect.isfunction(value):
            # `jax.debug.callback` wraps the user's function anew on every trace.
            return value.__code__, describe(inspect.getclosurevars(value).nonlocals)
        return Static(value)

    parts = [tuple(map(_constant_key, getattr(closed, "consts", ()))), define([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        has_rules |= not _RULES.isdisjoint(equation.params)
        settings = tuple((k, describe(v)) for k, v in equation.params.items() if k not in _UNUSED)
        parts.append((equation.primitive, settings, tuple(map(use, equation.invars)), define(equation.outvars)))
    _known[closed] = (tuple(parts), tuple(map(use, jaxpr.outvars))), has_rules
    return _known[closed]


@record
class Program:
    """A traced function of a vector. As a pytree, its leaves are the data that it depends on."""

    code: Code = static()
    data: tuple[Any, ...]

    def __call__(self, vector: Vector) -> PyTree:
        return join(self.code.outputs, jax.core.eval_jaxpr(self.code.jaxpr, [], *self.data, *vector.blocks))

    def output_shapes(self) -> PyTree:
        """The outputs, with a shape and a dtype in place of each array."""
        return join(self.code.outputs, [variable.aval for variable in self.code.jaxpr.outvars])


def split(tree: PyTree, is_data: Callable[[Any], bool] = is_array) -> tuple[Hashable, list[Any]]:
    """Separate a tree into a hashable skeleton and its data."""
    flat, structure = jax.tree.flatten(tree)
    skeleton = structure, tuple(None if is_data(leaf) else Static(leaf) for leaf in flat)
    return skeleton, [leaf for leaf in flat if is_data(leaf)]


def join(skeleton: Any, data: list[Any]) -> PyTree:
    structure, slots = skeleton
    remaining = iter(data)
    return structure.unflatten([next(remaining) if slot is None else slot.value for slot in slots])


def _is_argument_data(leaf: Any) -> bool:
    """Integers, booleans and strings stay Python values, so that they can set shapes and choose branches."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | float | complex)


@record
class Parts:
    """What `split` returns, as a pytree whose leaves are the data."""

    skeleton: Any = static()
    data: list[Any]


def _flat(function: Callable[..., PyTree], skeleton: Hashable) -> Callable[..., tuple[Any, Parts]]:
    def flat(data: list[Any], vector: Vector) -> Parts:
        return Parts(*split(function(vector, *join(skeleton, data))))

    return jax.make_jaxpr(flat, return_shape=True)


_same_flat = functools.lru_cache(maxsize=MOST_COMPILED)(_flat)


def trace(function: Callable[..., PyTree], like: Vector, args: PyTree = (), *, reuse: bool = False) -> Program:
    """Trace `function(vector, *args)` once, for vectors like `like`. With `reuse`, JAX may recall an earlier trace."""
    skeleton, data = split(args, _is_argument_data)
    closed, outputs = (_same_flat if reuse else _flat)(function, skeleton)(data, like)
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    return Program(Code(jaxpr, outputs.skeleton), tuple(map(snapshot, (*closed.consts, *data))))


def call_compiled(driver: Callable[..., Any], program: Program, state: Any, *rest: Any, donate: bool = False) -> Any:
    """`driver(program, state, *rest)`, compiled once for all programs of this structure.

    The driver may evaluate the program, but must not differentiate one that `has_rules`.
    """
    return _compile(driver, program.code, donate)(program.data, state, *rest)


@functools.lru_cache(maxsize=MOST_COMPILED)
def _compile(driver: Callable[..., Any], code: Code, donate: bool) -> Callable[..., Any]:
    def jaxlbfgs_solve(data: tuple[Any, ...], *rest: Any) -> Any:
        return driver(Program(code, data), *rest)

    return jax.jit(jaxlbfgs_solve, donate_argnums=(1,) if donate else ())
