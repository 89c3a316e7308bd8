"""Read the user's trees: the parameters, and whatever must match them (bounds, weights, gradients)."""

import functools
import math
import numbers
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._vectors.layout import Layout, Leaf, PyTree, Static, is_array, snapshot
from jaxlbfgs._vectors.sharding import NO_AXES, Axes, split_sharding, varying


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def spans_processes(tree: PyTree) -> bool:
    """Whether part of `tree` lives on the devices of another process."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return jax.process_count() > 1 and not all(array.is_fully_addressable for array in arrays)


def is_foreign_array(leaf: Any) -> bool:
    """Whether `leaf` is another library's array, such as a pandas Series."""
    return hasattr(leaf, "__array__") and not is_array(leaf)


def _kind(leaf: Any) -> str:
    """One of "float" (complex too), "integer" and "other"."""
    if is_array(leaf):
        return _kind_of_dtype(leaf.dtype) if leaf.size else "other"
    if isinstance(leaf, float | complex):
        return "float"
    return "integer" if type(leaf) is int else "other"


@functools.cache
def _kind_of_dtype(dtype: Any) -> str:
    if jnp.issubdtype(dtype, jnp.inexact):
        return "float"
    return "integer" if jnp.issubdtype(dtype, jnp.integer) else "other"


def _firmness(leaf: Any) -> int:
    """0 for a Python or NumPy scalar, 1 for what `jit` makes of one, and 2 for any other array."""
    if not is_array(leaf) or isinstance(leaf, np.generic):
        return 0
    return 1 if leaf.ndim == 0 and getattr(leaf, "weak_type", False) else 2


def _foreign_numbers(leaf: Any) -> str | None:
    """What `leaf` is, if it holds numbers that JAX cannot read. Carried along, they would silently stay unsolved."""
    if is_array(leaf):
        return "an array of dtype object" if leaf.dtype == object else None
    is_number = isinstance(leaf, numbers.Number) and not isinstance(leaf, int)
    return f"a {type(leaf).__name__}" if is_number or is_foreign_array(leaf) else None


def split_params(params: PyTree, across: Axes = NO_AXES, apart: Axes = NO_AXES) -> tuple[Layout, list[Any], list[Any]]:
    """Return the layout, the leaves to optimise, and the arrays that are only carried along.

    Floating leaves are optimised. Beside floating arrays an integer is a count or an index, and is carried.
    It is a start only where there is no such array: `jnp.array([0, 0])`, or the 1 in `[-1.2, 1]`.
    Inside `shard_map` one solve is split `across` some axes, and along those `apart` each device has its own.
    """
    flat, tree = jax.tree.flatten(params)
    kinds = [_kind(leaf) for leaf in flat]
    floats = {_firmness(leaf) for leaf, kind in zip(flat, kinds, strict=True) if kind == "float"}
    leaves, active, constants, carried = [], [], [], {}
    for position, (leaf, kind) in enumerate(zip(flat, kinds, strict=True)):
        if kind == "integer" and (not floats or max(floats) <= _firmness(leaf) < 2):
            leaf, kind = leaf.astype(float) if is_array(leaf) else float(leaf), "float"
        if kind == "float":
            leaf = leaf if isinstance(leaf, jax.Array) else snapshot(np.asarray(leaf))
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            leaves.append(Leaf(position, leaf.shape, dtype, split_sharding(leaf, across), varying(leaf) | apart))
            active.append(leaf)
        elif isinstance(leaf, jax.Array):
            carried[position] = leaf
        elif found := _foreign_numbers(leaf):
            path = Layout(tree, (), (), ()).path(position)
            raise TypeError(f"params{path} is {found}; convert it with np.asarray(..., dtype=float).")
        elif is_array(leaf) and leaf.dtype.kind in "biufc":
            carried[position] = snapshot(leaf)
        else:
            constants.append((position, Static(leaf)))
    if not leaves:
        found = ", ".join(sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in flat}))
        raise ValueError(
            f"params has nothing to optimise (its leaves: {found or 'none'}). "
            "It needs a number or a non-empty array of numbers, in containers that are registered as pytrees, "
            "as a dataclass is by jax.tree_util.register_dataclass."
        )
    return _layout(tree, tuple(leaves), tuple(constants), tuple(carried), across), active, list(carried.values())


_layout = functools.lru_cache(maxsize=64)(Layout)  # Equal layouts share their cached properties.


def _children(node: PyTree) -> tuple[list[Any], Any]:
    """Open one level of a tree."""
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def _distribute(name: str, given: PyTree, wanted: PyTree, prefix: bool, path: str = "") -> Iterator[tuple[int, Any]]:
    """Pair each `Leaf` of the tree `wanted` with its part of `given`. A `prefix` may end above the leaves."""
    leaves = jax.tree.leaves(wanted)
    if isinstance(wanted, Leaf) or given is None or not leaves:
        yield from ((leaf.position, given) for leaf in leaves)
        return
    targets, structure = _children(wanted)
    is_sequence = isinstance(wanted, list | tuple)
    if is_sequence and is_array(given) and given.ndim == 1 and not any(leaf.shape for leaf in leaves):
        given = list(given)  # An array for a list of scalars: an entry each.
    parts, given_structure = _children(given)
    if prefix and parts and jax.tree_util.treedef_is_leaf(given_structure):
        yield from ((leaf.position, given) for leaf in leaves)
        return
    interchangeable = is_sequence and type(given) in (list, tuple) and len(parts) == len(targets)
    keyed = jax.tree_util.tree_leaves_with_path(wanted, is_leaf=lambda child: child is not wanted)
    names = [getattr(key[0], "key", None) for key, _ in keyed]
    if isinstance(wanted, Mapping) and type(given) is dict and given.keys() == set(names):
        parts = [given[key] for key in names]  # A plain dict for a Flax state, or for an OrderedDict.
    elif given_structure != structure and not interchangeable:
        raise ValueError(
            f"{name}{path} does not match params{path}: found {given_structure}, expected {structure}. "
            f"Give it the structure of params{', with None where it does not apply' if prefix else ''}."
        )
    for part, (key, target) in zip(parts, keyed, strict=True):
        yield from _distribute(name, part, target, prefix, path + jax.tree_util.keystr(key))


def _as_numbers(value: Any, missing: float) -> Any:
    """Lists become arrays, with `missing` for None. Python numbers stay weakly typed."""
    if value is None:
        return missing
    if isinstance(value, list | tuple):
        parts = [_as_numbers(part, missing) for part in value]
        return jnp.asarray(parts) if is_traced(parts) else np.asarray(parts)
    if isinstance(value, numbers.Number) and not is_array(value):
        return value if isinstance(value, complex) else float(value)  # type: ignore[arg-type]
    if isinstance(value, jax.Array):
        return value
    value = np.asarray(value)
    return value.astype(float) if value.dtype.kind in "iu" else snapshot(value)  # JAX may wrap an int64 to 32 bits.


def _per_leaf(name: str, given: PyTree, layout: Layout, missing: float | None) -> list[Any]:
    """One value for each optimised leaf. Only with a `missing` value may `given` be a prefix, or hold None."""
    found = dict(_distribute(name, given, layout.merge(layout.leaves), prefix=missing is not None))
    values = []
    for leaf in layout.leaves:
        value = found[leaf.position]
        if value is None and missing is None:
            raise ValueError(f"{name}{layout.path(leaf.position)} is None, but that leaf of params is optimised.")
        try:
            array = _as_numbers(value, math.nan if missing is None else missing)
            numeric = not is_array(array) or _kind_of_dtype(array.dtype) != "other" or array.dtype == bool
        except ValueError:  # a ragged list
            numeric = False
        if not numeric:
            path = layout.path(leaf.position)
            raise TypeError(f"{name}{path} must be a number or an array, not {reprlib.repr(value)}.")
        values.append(array)
    return values


def _mismatch(name: str, value: Any, leaf: Leaf, layout: Layout) -> ValueError:
    path = layout.path(leaf.position)
    return ValueError(f"{name}{path} has shape {np.shape(value)}, but params{path} has shape {leaf.shape}.")


def spread(name: str, given: PyTree, layout: Layout, missing: float) -> list[Any]:
    """Match a scalar or a pytree prefix to the optimised leaves, with `missing` for None.

    Returns one real value that broadcasts to each leaf, or a single scalar where one serves them all.
    """
    if isinstance(given, numbers.Real) or (is_array(given) and given.ndim == 0 and np.isrealobj(given)):
        return [_as_numbers(given, missing)]
    values = _per_leaf(name, given, layout, missing)
    for value, leaf in zip(values, layout.leaves, strict=True):
        shape = np.shape(value)
        if len(shape) > len(leaf.shape) or any(
            a not in (1, b) for a, b in zip(shape[::-1], leaf.shape[::-1], strict=False)
        ):
            raise _mismatch(name, value, leaf, layout)
        if np.iscomplexobj(value):
            raise TypeError(f"{name}{layout.path(leaf.position)} is complex; it must be real.")
    return values


def for_each_leaf(values: Sequence[Any], layout: Layout) -> Sequence[Any]:
    """What `spread` returned, with a value for every leaf."""
    return list(values) * len(layout.leaves) if len(values) == 1 else values


def like_params(name: str, given: PyTree, layout: Layout) -> list[Any]:
    """The optimised leaves of a tree that must have the shapes of params, such as a gradient."""
    values = _per_leaf(name, given, layout, None)
    for value, leaf in zip(values, layout.leaves, strict=True):
        if np.shape(value) != leaf.shape:
            raise _mismatch(name, value, leaf, layout)
        if np.iscomplexobj(value) and not leaf.is_complex:
            raise TypeError(f"{name}{layout.path(leaf.position)} is complex, but that leaf of params is real.")
    return values
