"""`fixed=`: unknowns that keep their starting value.

A whole leaf leaves the layout, and is carried like an array of integers. A single entry gets equal bounds. Either way
the solver's vectors lose what the options said about it. So a problem with `fixed` also keeps those options as they
were `given`, for a resumed solve that frees it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxlbfgs._method.box import Box
from jaxlbfgs._method.state import Problem
from jaxlbfgs._vectors.layout import Layout, PyTree, is_array
from jaxlbfgs._vectors.leaves import as_option, for_each_leaf, spread
from jaxlbfgs._vectors.vector import Vector, each

# What `spread` returns for the leaves of `layout.unfixed`, by name. "mask" is there if single entries are fixed.
Given = dict[str, list[Any]]

DEFAULTS = {"lower": -math.inf, "upper": math.inf, "l1": 0.0, "scale": 1.0, "max_step": math.inf}
PER_LEAF = frozenset({"fixed", "bounds", "l1", "scale", "max_step"})  # the options that are written like params


def read_given(layout: Layout, options: Any) -> Given | None:
    if options.get("fixed") is None:
        return None
    lower, upper = (None, None) if options.get("bounds") is None else options["bounds"]
    trees = {"lower": lower, "upper": upper} | options
    names = (name for name in DEFAULTS if trees.get(name) is not None)
    given = {name: spread(name, trees[name], layout.unfixed, DEFAULTS[name]) for name in names}
    mask = spread("fixed", options["fixed"], layout, 0.0)
    return given | {"mask": mask} if any(is_array(part) or part for part in mask) else given


def hold(box: Box, mask: Vector, x: Vector) -> Box:
    """`box`, with both bounds at `x` wherever `mask` is not zero."""

    def side(bound: Vector | None, missing: float) -> Vector:
        bound = x.full(missing) if bound is None else bound
        return each(lambda mask, x, bound: jnp.where(mask != 0, x, bound), mask, x, bound)

    return box._replace(lower=side(box.lower, -math.inf), upper=side(box.upper, math.inf))


def l1_weights(problem: Problem) -> list[Any]:
    """Those of the fixed leaves, or none if there is no penalty."""
    layout = problem.layout
    if problem.given is None or "l1" not in problem.given:
        return []
    weights = zip(layout.unfixed.leaves, for_each_leaf(problem.given["l1"], layout.unfixed), strict=True)
    return [weight for leaf, weight in weights if leaf.position in layout.fixed]


def with_penalty(value: jax.Array, layout: Layout, weights: list[Any], carried: list[Any]) -> jax.Array:
    """`value` with the L1 penalty of the fixed leaves, which the method does not see."""
    arrays = dict(zip(layout.carried, carried, strict=True))
    for leaf, weight in zip(layout.fixed_leaves, weights, strict=False):
        size = jnp.abs(arrays[leaf.position]).astype(value.dtype)
        value += jnp.sum(jnp.broadcast_to(weight, size.shape).astype(value.dtype) * size)
    return value


def kept_options(problem: Problem) -> dict[str, PyTree]:
    """The options of `problem` that are written like params, as a user could give them."""
    layout = problem.layout
    if problem.given is None:
        vectors = problem.box._asdict() | {
            "scale": problem.typical if problem.scaled else None,
            "max_step": problem.max_step,
        }
        trees = {name: as_option(vector, layout) for name, vector in vectors.items() if vector is not None}
    else:
        trees = {name: _as_tree(values, layout.unfixed) for name, values in problem.given.items() if name != "mask"}
        flags: list[Any] = [position in layout.fixed for position in range(layout.tree.num_leaves)]
        for leaf, mask in zip(layout.leaves, for_each_leaf(problem.given.get("mask", []), layout), strict=False):
            flags[leaf.position] = mask.astype(bool)
        trees["fixed"] = layout.tree.unflatten(flags)
    bounds = trees.pop("lower", None), trees.pop("upper", None)
    return trees | {"bounds": bounds}


def _as_tree(values: list[Any], layout: Layout) -> PyTree:
    return values[0] if len(values) == 1 and jnp.ndim(values[0]) == 0 else layout.merge(values)
