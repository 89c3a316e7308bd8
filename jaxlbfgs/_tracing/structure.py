"""A key for what a jaxpr computes. Whatever is not understood makes the key unique, which costs a compilation."""

import dataclasses
import inspect
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.experimental.hijax import HiPrim
from jax.extend.core import Jaxpr, Literal
from jax.sharding import Mesh

from jaxlbfgs._tracing.callbacks import Callback, weak_key

# Parameters that hold Python rules for differentiation: new objects on every trace, and unused in an evaluation.
RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
}
_REDUNDANT = {"reduce": ("computation",)}  # It is also there as a jaxpr.

# The functions of these libraries depend on nothing but their arguments and closures, and are made on every trace.
_LIBRARIES = frozenset({"jax", "equinox", "lineax", "optimistix", "diffrax"})


@dataclasses.dataclass
class Structure:
    """What a jaxpr is made of, at any depth."""

    key: Hashable = None
    arrays: list[Any] = dataclasses.field(default_factory=list)
    """The constants. Their values are not in the key, since a NumPy array can be refilled."""
    has_rules: bool = False
    """Whether Python code, which may have changed, decides its derivative."""
    is_unique: bool = False
    """Whether it holds something that is not understood, so that no other trace will have its key."""
    calls_back: bool = False
    """Whether it calls a function of the user's on the host."""
    callbacks: list[Callback] = dataclasses.field(default_factory=list)
    """All that it calls there, in order."""


_known: weakref.WeakKeyDictionary[Jaxpr, Structure] = weakref.WeakKeyDictionary()


def structure(jaxpr: Jaxpr) -> Structure:
    if (found := _known.get(jaxpr)) is None:
        found = _known[jaxpr] = _Reader().read(jaxpr)
    return found


def _is_from_library(value: Any) -> bool:
    """A wrapper may have copied `__module__`, so a function is known by its globals."""
    module = value.__globals__.get("__name__", "") if inspect.isfunction(value) else type(value).__module__
    return module.partition(".")[0] in _LIBRARIES


class _Reader:
    def __init__(self) -> None:
        self.found = Structure()
        self.numbers: dict[Any, int] = {}
        self.open_functions: list[Any] = []

    def read(self, jaxpr: Jaxpr) -> Structure:
        # Equinox leaves dead tracers in the jaxprs that it has closure-converted, and passes their values as operands.
        self.found.arrays += (array for array in jaxpr.consts if not isinstance(array, jax.core.Tracer))
        parts: list[Hashable] = [len(jaxpr.consts), self._define([*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            rules = RULES.get(name, ())
            self.found.has_rules |= any(params[rule] is not None for rule in rules)
            skipped = rules or _REDUNDANT.get(name, ())
            settings = tuple((k, self._describe(v, k == "callback")) for k, v in params.items() if k not in skipped)
            if callable(params.get("callback")):
                self.found.callbacks.append(params["callback"])
            inputs = tuple(map(self._use, equation.invars))
            parts.append((equation.primitive, equation.ctx, settings, inputs, self._define(equation.outvars)))
        self.found.key = tuple(parts), tuple(map(self._use, jaxpr.outvars))
        return self.found

    def _define(self, variables: Any) -> Hashable:
        for variable in variables:
            self.numbers[variable] = len(self.numbers)
        return tuple(variable.aval for variable in variables)

    def _use(self, atom: Any) -> Hashable:
        if not isinstance(atom, Literal):
            return self.numbers[atom]
        if isinstance(atom.val, np.ndarray):
            self.found.arrays.append(atom.val)
            return atom.aval
        return atom.aval, np.asarray(atom.val).tobytes()

    def _describe(self, value: Any, on_host: bool) -> Any:
        """One parameter of an equation. A function `on_host` is called as the program runs, so is never stale."""
        if value is None or type(value) in (int, bool, str):
            return value
        if isinstance(value, float | complex | np.generic):
            return type(value), np.asarray(value).tobytes()  # 0.0 == -0.0
        if isinstance(value, Jaxpr):
            return self._include(structure(value))
        if isinstance(value, tuple | list):
            return type(value), *(self._describe(entry, on_host) for entry in value)
        if type(value) is dict:
            return dict, *((name, self._describe(entry, on_host)) for name, entry in value.items())
        if callable(value) and not isinstance(value, type | Mesh):  # A mesh is callable as a decorator.
            return self._describe_code(value, on_host)
        return self._by_equality(value)

    def _include(self, inner: Structure) -> Hashable:
        self.found.arrays += inner.arrays
        self.found.callbacks += inner.callbacks
        self.found.has_rules |= inner.has_rules
        self.found.is_unique |= inner.is_unique
        self.found.calls_back |= inner.calls_back
        return inner.key

    def _describe_code(self, value: Any, on_host: bool) -> Hashable:
        if _is_from_library(value) and not any(value is other for other in self.open_functions):
            self.open_functions.append(value)
            contents = _contents(value)
            key = None if contents is None else (contents[0], self._describe(contents[1:], on_host))
            self.open_functions.pop()
            if key is not None:
                return key
        if not on_host:  # It may be a rule, which JAX calls as it transforms or compiles the program.
            self.found.has_rules = True
            return self._unique()
        self.found.calls_back = True
        return weak_key(value) or self._by_equality(value)

    def _by_equality(self, value: Any) -> Any:
        """JAX demands of a primitive's parameters that equal ones have the same effect."""
        try:
            hash(value)
        except TypeError:
            return self._unique()
        return type(value), value

    def _unique(self) -> Hashable:
        self.found.is_unique = True
        return object()


def _contents(value: Any) -> tuple[Any, ...] | None:
    """The code of a library's callable, and all that it reads. None if that is not known."""
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, cells, value.__defaults__, value.__kwdefaults__
    if isinstance(value, HiPrim):
        return type(value), value.params, value.in_avals, value.out_aval
    if dataclasses.is_dataclass(value):
        return type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]
    if type(value).__name__ == "Flatten":  # Equinox's primitives note the tree of their outputs in one.
        return (type(value),)
    return None
