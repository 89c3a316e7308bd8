"""Arrays as a file holds them: one for each of the user's leaves, in its own shape and in a dtype that NumPy knows."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._saving import placement
from jaxlbfgs._saving.describe import Slot
from jaxlbfgs._vectors.layout import Layout, Leaf, is_key
from jaxlbfgs._vectors.vector import Vector

FOREIGN = "it was not written by jaxlbfgs.save."

Header = dict[str, Any]
Arrays = Mapping[str, Any]
Reader = Callable[[Mapping[str, Any]], Arrays]  # reads these entries, each with its sharding or, for None, into NumPy


def real_shape(leaf: Leaf) -> tuple[int, ...]:
    return (*leaf.shape, 2) if leaf.is_complex else leaf.shape


def by_leaf(vector: Vector, layout: Layout, shapes: Vector) -> Iterator[tuple[int, Any]]:
    """Each leaf's number and its part of `vector`, in its own shape."""
    for members, block, shape in zip(layout.blocks, vector.blocks, shapes.blocks, strict=True):
        block, front, end = placement.fetch(block), block.shape[: block.ndim - shape.ndim], 0
        for i in members:
            leaf = layout.leaves[i]
            end += leaf.size
            yield i, block if leaf.on_mesh else block[..., end - leaf.size : end].reshape(front + real_shape(leaf))


def to_blocks(leaves: list[Any], layout: Layout, front: tuple[int, ...]) -> Vector:
    """The reverse of `by_leaf`, for arrays with the leading axes `front`."""

    def block(members: tuple[int, ...]) -> Any:
        if layout.leaves[members[0]].on_mesh:
            return leaves[members[0]]
        parts = [leaves[i].reshape(*front, layout.leaves[i].size) for i in members]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)  # A whole history is not copied.

    return Vector(map(block, layout.blocks))


def leaf_order(layout: Layout) -> np.ndarray:
    """For each unknown in the order of the blocks, its number in the order of the leaves."""
    ends = np.cumsum([leaf.size for leaf in layout.leaves])
    members = itertools.chain.from_iterable(layout.blocks)
    return np.concatenate([np.arange(ends[i] - layout.leaves[i].size, ends[i]) for i in members])


def reorder(matrix: Any, order: np.ndarray) -> Any:
    return matrix if (np.diff(order) > 0).all() else matrix[..., order, :][..., order]


def dtype_name(array: Any) -> str:
    return f"key:{jax.random.key_impl(array)}" if is_key(array) else array.dtype.name


def widened(array: Any) -> Any:
    """One of the solver's own arrays. NumPy's files lack JAX's narrow floats, all of which fit in float32."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def storable(array: Any) -> Any:
    """One of the user's arrays. Of random keys and of dtypes that NumPy's files lack, the bits are kept."""
    array = placement.fetch(jax.random.key_data(array) if is_key(array) else array)
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")


def restored(arrays: Arrays, slot: Slot, shape: tuple[int, ...]) -> Any:
    """The reverse of `storable`. An empty array has no entry."""
    assert slot.entry is not None
    array: Any
    if slot.dtype.startswith("key:"):
        impl = slot.dtype.removeprefix("key:")
        if not math.prod(shape):
            return jax.random.split(jax.random.key(0, impl=impl), shape)
        array = jax.random.wrap_key_data(arrays[slot.entry], impl=impl)
    else:
        dtype = jnp.dtype(slot.dtype)
        array = arrays[slot.entry].view(dtype) if math.prod(shape) else np.zeros(shape, dtype)
    return checked(slot.entry, array, shape)


def checked(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape != shape:
        raise ValueError(f"its entry {name!r} has shape {array.shape} in place of {shape}.")
    return array
