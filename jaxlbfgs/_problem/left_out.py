"""Refuse the numbers in `params` that could be unknowns, but that the solver would only carry along."""

import dataclasses
import enum
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxpr_as_fun

from jaxlbfgs._method.state import Problem
from jaxlbfgs._tracing.program import contents
from jaxlbfgs._tracing.structure import structure
from jaxlbfgs._vectors.layout import Layout, PyTree, is_array
from jaxlbfgs._vectors.leaves import kind_of, parts_at
from jaxlbfgs._vectors.nodes import declared_integers, is_integer_field

MOST_DEPTH = 4  # to which an object is searched for numbers. It may refer to itself.


def _integers(problem: Problem) -> dict[int, Any]:
    """By position, the integers that nothing marks as constants."""
    layout = problem.layout
    leaves = {position: kept.value for position, kept in layout.constants}
    leaves |= zip(layout.carried, problem.carried, strict=True)
    found = {i: leaf for i, leaf in leaves.items() if kind_of(leaf) == "integer" and i not in layout.fixed}
    return {i: leaf for i, leaf in found.items() if i not in declared_integers(layout.tree)}


def _refusal(layout: Layout, position: int, leaf: Any, evidence: str) -> TypeError:
    path = layout.path(position)
    as_float = "convert it with .astype(float)" if jnp.ndim(leaf) else "write it as a float, such as 0.0 for 0"
    return TypeError(
        f"params{path} is an integer, which cannot be optimised, but {evidence}. If it is an unknown, {as_float}. "
        f"If it is a constant, mark it: give True for it in fixed=, or move it to args."
    )


def check_objective(value: Callable[[PyTree], jax.Array], problem: Problem, x: Any) -> None:
    """An integer could be an unknown if `value` accepts a float in its place, and then has a slope in it.

    So an index, a size, a label that is compared and an integer that is never read all pass.
    """
    layout = problem.layout
    check_objects(layout)
    for position, leaf in _integers(problem).items():

        def shifted(shift: Any, position: int = position, leaf: Any = leaf) -> jax.Array:
            flat = jax.tree.leaves(layout.merge(layout.unpack(x), problem.carried))
            with jax.numpy_dtype_promotion("standard"):
                flat[position] = shift + leaf
            return value(layout.tree.unflatten(flat))

        if _has_slope(shifted):
            raise _refusal(layout, position, leaf, "fun computes with it")


def _traced(function: Callable[[Any], Any]) -> Jaxpr | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return jax.make_jaxpr(function)(0.0)
    except Exception:  # Each way of needing an integer fails with a type of its own.
        return None


def _has_slope(function: Callable[[Any], jax.Array]) -> bool:
    if (values := _traced(function)) is None:
        return _varies_in_python(function)
    if not _reads_input(values):
        return False
    slopes = _traced(lambda tangent: jax.jvp(jaxpr_as_fun(values), (0.0,), (tangent,))[1])
    return slopes is None or _reads_input(slopes)  # Where JAX cannot differentiate, any use counts.


def _varies_in_python(function: Callable[[Any], jax.Array]) -> bool:
    """For a function that takes no tracer, as with `np.exp` or `if`: whether two fractions give different programs."""

    def at(shift: float) -> Jaxpr | None:
        return _traced(lambda _: function(shift))

    if (first := at(0.125)) is None or (second := at(0.375)) is None or _same(first, second):
        return False
    return (again := at(0.125)) is not None and _same(first, again)  # Some programs differ on every trace.


def _same(first: Jaxpr, second: Jaxpr) -> bool:
    one, other = structure(first), structure(second)
    arrays = zip(one.arrays, other.arrays, strict=True)
    return one.key == other.key and all(a is b or contents(a) == contents(b) for a, b in arrays)


def _reads_input(jaxpr: Jaxpr) -> bool:
    reached = set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return not reached.isdisjoint(map(id, jaxpr.outvars))


def check_gradient(grad: PyTree, problem: Problem) -> None:
    """Where the solver never sees the objective, a slope for an integer shows that it is meant as an unknown."""
    if integers := _integers(problem):
        for position, slope in parts_at("grad", grad, problem.layout.tree, integers).items():
            if kind_of(slope) == "float":
                raise _refusal(problem.layout, position, integers[position], "grad has a slope for it")


def check_objects(layout: Layout) -> None:
    for position, kept in layout.constants:
        if position not in layout.fixed and (where := next(_numbers_in(kept.value, MOST_DEPTH), None)):
            raise TypeError(
                f"params{layout.path(position)} is a {type(kept.value).__name__}, which JAX cannot look into, so its "
                f"{where} would not be optimised. If that is an unknown, use a dict, or register the class with "
                "jax.tree_util.register_dataclass. If not, give True for the object in fixed=, or move it to args."
            )


def _numbers_in(value: Any, depth: int) -> Iterator[str]:
    """The paths of the numbers in an object. Integers count only in a record, and a function may have settings."""
    is_code = inspect.isroutine(value) or isinstance(value, type | types.ModuleType | functools.partial | enum.Enum)
    if not depth or is_code or is_array(value) or isinstance(value, str | bytes | range):
        return
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace | Collection)
    for name, path, child in _members(value):
        is_float = kind_of(child) == "float" and (is_array(child) or is_record or not callable(value))
        if is_float or (kind_of(child) == "integer" and is_record and not is_integer_field(type(value), name)):
            yield path
        else:
            yield from (path + rest for rest in _numbers_in(child, depth - 1))


def _members(value: Any) -> Iterator[tuple[Any, str, Any]]:
    if isinstance(value, Collection):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((None, f"[{key!r}]", child) for key, child in items)
        return
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    names = (name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("__"))
    yield from ((name, f".{name}", getattr(value, name, None)) for name in names)
