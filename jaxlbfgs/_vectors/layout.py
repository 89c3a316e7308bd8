"""Pack the optimisable leaves of a pytree into a few real blocks, and back.

Small leaves of one dtype share a block, so that a model of 500 leaves costs what one array does. The largest
leaves get a block each, which saves a copy. A leaf that may be split over devices also keeps its shape, and with
it its sharding. All blocks have one working dtype: the widest among the leaves, and at least float32.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlbfgs._vectors.sharding import NO_AXES, Axes, conform, device_count
from jaxlbfgs._vectors.vector import Vector

PyTree = Any

LARGE_LEAF = 2**16  # From here on, copying a leaf costs more than the extra kernels of a block of its own.
MOST_LARGE_BLOCKS = 4  # Compile time grows with the number of blocks.
# XLA's time and memory to compile a kernel grow with the square of its operands, so more leaves are joined in stages.
MOST_JOINED = 64


class Static:
    """Any Python object as part of a cache key: by type and value if it is hashable, otherwise by identity."""

    def __init__(self, value: Any):
        self.value = value
        try:
            hash(value)
            self.key: Any = (type(value), value)
        except TypeError:
            self.key = id(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key

    def __repr__(self) -> str:
        return repr(self.value)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def snapshot(leaf: Any) -> Any:
    """A copy of a NumPy array. JAX reads it some time after the call returns, when it may have been refilled."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def real_dtype(dtype: Any) -> np.dtype:
    return jnp.finfo(dtype).dtype


def _join(parts: Sequence[jax.Array]) -> jax.Array:
    if len(parts) > MOST_JOINED:
        return _join([lax.optimization_barrier(_join(group)) for group in _groups(parts)])
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts)


def _cut(whole: jax.Array, sizes: Sequence[int]) -> Sequence[jax.Array]:
    """The reverse of `_join`. It has the same stages, since its transpose joins the gradient."""
    if len(sizes) > MOST_JOINED:
        groups = zip(_cut(whole, list(map(sum, _groups(sizes)))), _groups(sizes), strict=True)
        return [part for piece, group in groups for part in _cut(lax.optimization_barrier(piece), group)]
    return [whole] if len(sizes) == 1 else lax.split(whole, sizes)


def _groups[T](items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    return itertools.batched(items, MOST_JOINED, strict=False)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf that is optimised."""

    position: int  # among all the leaves of the tree
    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: Any  # as far as its type tells, or None for a leaf that is not split over devices
    varying: Axes = NO_AXES  # the axes of `shard_map` along which it differs

    @property
    def on_mesh(self) -> bool:
        return self.sharding is not None

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def size(self) -> int:
        """The number of real unknowns."""
        return math.prod(self.shape) * (2 if self.is_complex else 1)

    def to_real(self, array: jax.Array) -> jax.Array:
        array = conform(array, self.sharding, self.varying)
        if self.is_complex:
            array = jnp.stack([array.real, array.imag], axis=-1)
        return array if self.on_mesh else array.reshape(-1)

    def from_real(self, array: jax.Array) -> jax.Array:
        array = array.astype(real_dtype(self.dtype))
        if not self.is_complex:
            return array.reshape(self.shape)
        array = array.reshape(*self.shape, 2)
        return lax.complex(array[..., 0], array[..., 1])


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of the user's tree goes. Hashable, and free of array data."""

    tree: Any
    leaves: tuple[Leaf, ...]
    constants: tuple[tuple[int, Static], ...]  # leaves that are not arrays, with their positions
    carried: tuple[int, ...]  # positions of the arrays that are not optimised
    across: Axes = NO_AXES  # the axes of `shard_map` along which one solve is split
    fixed: tuple[int, ...] = ()  # positions of the leaves that the user has fixed as a whole
    fixed_leaves: tuple[Leaf, ...] = ()  # those of them that would be optimised otherwise

    @functools.cached_property
    def unfixed(self) -> Layout:
        """The layout if no leaf were fixed."""
        leaves = tuple(sorted(self.leaves + self.fixed_leaves, key=lambda leaf: leaf.position))
        carried = tuple(sorted(set(self.carried) - {leaf.position for leaf in self.fixed_leaves}))
        return Layout(self.tree, leaves, self.constants, carried, self.across)

    @functools.cached_property
    def size(self) -> int:
        return sum(leaf.size * device_count(self.across & leaf.varying) for leaf in self.leaves)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The working dtype."""
        return np.dtype(np.float64 if any(dtype.itemsize == 8 for dtype in self.block_dtypes) else np.float32)

    @functools.cached_property
    def eps(self) -> float:
        """The relative spacing of the coarsest leaf."""
        return max(float(jnp.finfo(dtype).eps) for dtype in self.block_dtypes)

    @functools.cached_property
    def on_mesh(self) -> bool:
        return any(leaf.on_mesh for leaf in self.leaves)

    @functools.cached_property
    def blocks(self) -> tuple[tuple[int, ...], ...]:
        """For each block, the indices into `leaves` of what it holds."""
        by_size = sorted(range(len(self.leaves)), key=lambda i: -self.leaves[i].size)
        large = [i for i in by_size[:MOST_LARGE_BLOCKS] if self.leaves[i].size >= LARGE_LEAF]
        groups: dict[Hashable, list[int]] = {}
        for i, leaf in enumerate(self.leaves):
            groups.setdefault(i if leaf.on_mesh or i in large else leaf.dtype.name, []).append(i)
        return tuple(tuple(group) for group in groups.values())

    @functools.cached_property
    def block_dtypes(self) -> tuple[np.dtype, ...]:
        """The real dtype in which the objective sees each block."""
        return tuple(real_dtype(self.leaves[block[0]].dtype) for block in self.blocks)

    @property
    def shapes(self) -> Vector:
        """The shape, dtype and sharding of each block. Not cached, since an enclosing `shard_map` changes them."""
        leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in self.leaves]
        return jax.eval_shape(self.pack, leaves)

    def path(self, position: int) -> str:
        """The name of a leaf in messages, such as `['layer'].weight`."""
        numbered = self.tree.unflatten(range(self.tree.num_leaves))
        return jax.tree_util.keystr(jax.tree_util.tree_leaves_with_path(numbered)[position][0])

    def pack(self, arrays: Sequence[Any]) -> Vector:
        """One array for each optimised leaf -> blocks."""
        parts = [
            leaf.to_real(jnp.asarray(array)).astype(self.dtype) for leaf, array in zip(self.leaves, arrays, strict=True)
        ]
        blocks = (_join([parts[i] for i in block]) for block in self.blocks)
        return Vector(blocks, self.across)

    def unpack(self, vector: Vector) -> list[jax.Array]:
        """Blocks -> one array for each optimised leaf, in that leaf's dtype."""
        arrays = {}
        for block, whole in zip(self.blocks, vector.blocks, strict=True):
            parts = _cut(whole, [self.leaves[i].size for i in block])
            arrays.update({i: self.leaves[i].from_real(part) for i, part in zip(block, parts, strict=True)})
        return [arrays[i] for i in range(len(self.leaves))]

    def pack_gradient(self, arrays: Sequence[Any]) -> Vector:
        """As `pack`. JAX's complex gradient is the conjugate of the direction of steepest ascent."""
        return self.pack(self._conjugate(arrays))

    def unpack_gradient(self, vector: Vector) -> list[jax.Array]:
        return self._conjugate(self.unpack(vector))

    def _conjugate(self, arrays: Sequence[Any]) -> list[Any]:
        return [jnp.conj(a) if leaf.is_complex else a for leaf, a in zip(self.leaves, arrays, strict=True)]

    def moduli(self, vector: Vector) -> Vector:
        """Absolute values, with the modulus in place of both parts of a complex entry."""
        if not any(leaf.is_complex for leaf in self.leaves):
            return abs(vector)
        sizes = zip(self.leaves, map(jnp.abs, self.unpack(vector)), strict=True)
        return self.pack([lax.complex(size, size) if leaf.is_complex else size for leaf, size in sizes])

    def round(self, vector: Vector) -> Vector:
        """The nearest point that the leaves' own dtypes can hold."""

        def narrow(block: jax.Array, dtype: np.dtype) -> jax.Array:
            info = jnp.finfo(dtype)  # XLA may drop a pair of casts, but not `reduce_precision`.
            return block if dtype == block.dtype else lax.reduce_precision(block, info.nexp, info.nmant)

        return Vector(map(narrow, vector.blocks, self.block_dtypes), self.across)

    def merge(self, arrays: Sequence[Any], carried: Sequence[Any] | None = None) -> PyTree:
        """The user's tree around `arrays`. Without `carried`, every other leaf is None, as in a gradient."""
        flat: list[Any] = [None] * self.tree.num_leaves
        for leaf, array in zip(self.leaves, arrays, strict=True):
            flat[leaf.position] = array
        if carried is not None:
            for position, constant in self.constants:
                flat[position] = constant.value
            for position, array in zip(self.carried, carried, strict=True):
                flat[position] = array
        return self.tree.unflatten(flat)
