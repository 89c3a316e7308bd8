"""Read the user's trees: the parameters, and whatever must match them (bounds, weights, gradients)."""

import difflib
import functools
import math
import numbers
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import register_backend_cache

from jaxlbfgs._vectors.layout import Layout, Leaf, PyTree, Static, is_array, snapshot
from jaxlbfgs._vectors.nodes import declared_integers, name_of, open_node
from jaxlbfgs._vectors.sharding import NO_AXES, Axes, split_sharding, varying
from jaxlbfgs._vectors.vector import Vector


def is_traced(tree: PyTree) -> bool:
    kinds = set(map(type, jax.tree.leaves(tree)))  # A state has many leaves of few types.
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def is_staging() -> bool:
    """Whether even constants are traced, as under `jit`: what is called now will run later, maybe often."""
    return is_traced(jax.lax.neg(np.int32(0)))


def spans_processes(tree: PyTree) -> bool:
    """Whether part of `tree` lives on the devices of another process."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return jax.process_count() > 1 and not all(array.is_fully_addressable for array in arrays)


def is_foreign_array(leaf: Any) -> bool:
    """Whether `leaf` is another library's array, such as a pandas Series."""
    return hasattr(leaf, "__array__") and not is_array(leaf)


def kind_of(leaf: Any) -> str:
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


def _is_weak_scalar(leaf: Any) -> bool:
    """A Python number, or what `jit` makes of one."""
    return not is_array(leaf) or (leaf.ndim == 0 and getattr(leaf, "weak_type", False))


def _foreign_numbers(leaf: Any) -> str | None:
    """What `leaf` is, if it holds numbers that JAX cannot read. Carried along, they would silently stay unsolved."""
    if is_array(leaf):
        return "an array of dtype object" if leaf.dtype == object else None
    is_number = isinstance(leaf, numbers.Number) and not isinstance(leaf, int)
    return f"a {type(leaf).__name__}" if is_number or is_foreign_array(leaf) else None


def _whole_fixed(fixed: PyTree, tree: Any, flat: list[Any]) -> set[int]:
    """The positions for which `fixed` has a plain True. An array, or a traced boolean, is a mask."""
    if fixed is None:
        return set()
    for path, flag in jax.tree.leaves_with_path(fixed):
        if not (isinstance(flag, bool) or (hasattr(flag, "dtype") and flag.dtype == bool)):
            raise TypeError(
                f"fixed{jax.tree_util.keystr(path)} must be True, False or an array of them, not {reprlib.repr(flag)}. "
                "Write it like params, as in fixed={'b': True}. A fixed unknown keeps the value that it has in params."
            )
    flags = parts_at("fixed", fixed, tree, dict(enumerate(flat)))
    return {position for position, flag in flags.items() if flag is True or flag is np.True_}


def _promoted(tree: Any, flat: list[Any], kinds: list[str], fixed: set[int]) -> set[int]:
    """The integers that are starts: all where there is no float, as in `jnp.array([0, 0])`, or the 1 in `[-1.2, 1]`."""
    floats = [leaf for leaf, kind in zip(flat, kinds, strict=True) if kind == "float"]
    integers = {position for position, kind in enumerate(kinds) if kind == "integer"}
    if not floats:
        return integers - fixed or integers
    if not integers or not all(map(_is_weak_scalar, floats)):
        return set()
    return {position for position in integers - fixed - declared_integers(tree) if _is_weak_scalar(flat[position])}


def split_params(
    params: PyTree, across: Axes = NO_AXES, apart: Axes = NO_AXES, *, fixed: PyTree = None
) -> tuple[Layout, list[Any], list[Any]]:
    """Return the layout, the leaves to optimise, and the arrays that are only carried along.

    Floating leaves are optimised, unless they are `fixed` as a whole.
    Inside `shard_map` one solve is split `across` some axes, and along those `apart` each device has its own.
    """
    flat, tree = jax.tree.flatten(params)
    kinds, held = list(map(kind_of, flat)), _whole_fixed(fixed, tree, flat)
    unknowns = _promoted(tree, flat, kinds, held) | {position for position, kind in enumerate(kinds) if kind == "float"}
    if unknowns <= held:  # A solve needs a vector, so these get equal bounds instead.
        held -= unknowns
    leaves, fixed_leaves, active, constants, carried = [], [], [], [], {}
    for position, leaf in enumerate(flat):
        if position in unknowns:
            if kinds[position] == "integer":
                leaf = leaf.astype(float) if is_array(leaf) else float(leaf)
            leaf = leaf if isinstance(leaf, jax.Array) else snapshot(np.asarray(leaf))
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            found = Leaf(position, leaf.shape, dtype, split_sharding(leaf, across), varying(leaf) | apart)
            if position in held:
                fixed_leaves.append(found)
                carried[position] = leaf.astype(dtype)
            else:
                leaves.append(found)
                active.append(leaf)
        elif isinstance(leaf, jax.Array):
            carried[position] = leaf
        elif position not in held and (foreign := _foreign_numbers(leaf)):
            path = Layout(tree, (), (), ()).path(position)
            raise TypeError(f"params{path} is {foreign}; convert it with np.asarray(..., dtype=float).")
        elif is_array(leaf) and leaf.dtype.kind in "biufc":
            carried[position] = snapshot(leaf)
        else:
            constants.append((position, Static(leaf)))
    if not leaves:
        seen = ", ".join(sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in flat}))
        raise ValueError(
            f"params has nothing to optimise (its leaves: {seen or 'none'}). "
            "It needs a number or a non-empty array of numbers, in containers that are registered as pytrees, "
            "as a dataclass is by jax.tree_util.register_dataclass."
        )
    parts = tuple(leaves), tuple(constants), tuple(carried), across, tuple(sorted(held)), tuple(fixed_leaves)
    return _layout(tree, *parts), active, list(carried.values())


_layout = functools.lru_cache(maxsize=64)(Layout)  # Equal layouts share their cached properties.
register_backend_cache(_layout, "jaxlbfgs layouts")  # They hold the objects in params, until `jax.clear_caches`.


def _distribute(name: str, given: PyTree, wanted: PyTree, prefix: bool, path: str = "") -> Iterator[tuple[int, Any]]:
    """Pair each `Leaf` of the tree `wanted` with its part of `given`. A `prefix` may end above the leaves."""
    leaves = jax.tree.leaves(wanted)
    if isinstance(wanted, Leaf) or given is None or not leaves:
        yield from ((leaf.position, given) for leaf in leaves)
        return
    keys, targets, structure = open_node(wanted)
    is_sequence = isinstance(wanted, list | tuple)
    if is_sequence and is_array(given) and given.ndim == 1 and not any(leaf.shape for leaf in leaves):
        given = list(given)  # An array for a list of scalars: an entry each.
    _, parts, given_structure = open_node(given)
    if prefix and parts and jax.tree_util.treedef_is_leaf(given_structure):
        yield from ((leaf.position, given) for leaf in leaves)
        return
    interchangeable = is_sequence and type(given) in (list, tuple) and len(parts) == len(targets)
    names = list(map(name_of, keys))
    fits = given_structure == structure or interchangeable
    if not fits and isinstance(given, Mapping) and (prefix or set(given) == set(names)):
        _check_keys(name, path, given, names)
        parts = [given.get(key) for key in names]  # A dict can stand for any container, such as a Flax state.
    elif not fits:
        raise ValueError(
            f"{name}{path} does not match params{path}: found {given_structure}, expected {structure}. "
            f"Give it the structure of params{', with None where it does not apply' if prefix else ''}."
        )
    for part, key, target in zip(parts, keys, targets, strict=True):
        yield from _distribute(name, part, target, prefix, path + jax.tree_util.keystr(key))


def _check_keys(name: str, path: str, given: Mapping[Any, Any], names: list[Any]) -> None:
    known = set(names)
    for key in (key for key in given if key not in known):
        spelt = {str(other).lower(): other for other in names}
        nearest = difflib.get_close_matches(str(key).lower(), spelt, n=1, cutoff=0.5)
        hint = f"Did you mean {spelt[nearest[0]]!r}?" if nearest else f"Its keys are {reprlib.repr(names)}."
        raise ValueError(f"{name}{path} has the key {key!r}, which params{path} lacks. {hint}")


def parts_at(name: str, given: PyTree, tree: Any, leaves: Mapping[int, Any]) -> dict[int, Any]:
    """The part of `given`, a prefix of `tree`, for each of these `leaves` by position. They need not be optimised."""
    flat: list[Leaf | None] = [None] * tree.num_leaves
    for position, leaf in leaves.items():
        flat[position] = Leaf(position, leaf.shape if is_array(leaf) else (), np.dtype(bool), None)
    return dict(_distribute(name, given, tree.unflatten(flat), prefix=True))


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


def as_option(vector: Vector, layout: Layout) -> PyTree:
    """Bounds, weights or the like as a user could give them."""
    if len(vector.blocks) == 1 and vector.blocks[0].ndim == 0 and not layout.on_mesh:
        return vector.blocks[0]
    full = jax.tree.map(lambda block, like: jnp.broadcast_to(block, like.shape), vector, layout.shapes)
    return layout.merge([leaf.real for leaf in layout.unpack(full)])
