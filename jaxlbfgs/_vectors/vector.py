"""Vector algebra on tuples of real blocks, and on histories: blocks with a leading axis of rows.

This is the only module that reduces over the unknowns, so it alone needs to know how to reduce across devices, and
which wordings XLA compiles well. `python -m benchmarks.speed` shows the effect of each wording.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlbfgs._vectors import sharding
from jaxlbfgs._vectors.sharding import MAX, NO_AXES, SUM, Axes, may_be_split, vary, varying

# Reduced-precision products (TF32 on a GPU, bfloat16 on a TPU) are too coarse for curvature pairs.
HIGHEST = lax.Precision.HIGHEST
MOST_UNROLLED = 16  # Up to this many rows, a sum written out is fused with its readers and runs on every core.
SHORT = 4096  # On a shorter block, a reduction costs more in launching kernels than in reading numbers.
FEW = 32  # Up to this length, one kernel that adds term after term is the quickest to run and to compile.
# A CPU's matrix product adds term after term: over 1e8 equal float32 terms it is 15% short. So a long one is
# taken in parts, which fit in the cache.
LONG, PART = 2**22, 2**15


def by_platform(on_cpu: Callable[..., Any], elsewhere: Callable[..., Any], *operands: Any) -> Any:
    """One of two wordings. The choice is made on lowering, so it is right for `jax.export` too, and costs no branch."""
    return lax.platform_dependent(*operands, cpu=on_cpu, default=elsewhere)


def contract(a: jax.Array, b: jax.Array) -> jax.Array:
    """`tensordot` over one axis, at full precision. A CPU always gives that, but is fast only if it is not asked to."""
    return by_platform(functools.partial(_product, precision=None), _product, a, b)


def _product(a: jax.Array, b: jax.Array, precision: Any = HIGHEST) -> jax.Array:
    return lax.dot_general(a, b, (((a.ndim - 1,), (0,)), ((), ())), precision)


def scalar_dtype() -> np.dtype:
    """The dtype of the solver's scalars: the widest that JAX offers, whatever the dtype of the unknowns."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def scalar(value: Any) -> jax.Array:
    return jnp.asarray(value).astype(scalar_dtype())


def each(function: Callable[..., jax.Array], *vectors: Vector) -> Vector:
    """Apply an elementwise function, block by block."""
    return Vector(map(function, *(vector.blocks for vector in vectors)), max(vector.across for vector in vectors))


@jax.tree_util.register_pytree_node_class
class Vector:
    """A point or a direction. Arithmetic is elementwise, and a scalar takes the dtype of the blocks.

    Inside `shard_map` the blocks may be one device's part of a vector that is split `across` some axes.
    """

    def __init__(self, blocks: Iterable[Any], across: Axes = NO_AXES):
        self.blocks, self.across = tuple(blocks), across

    def tree_flatten(self) -> tuple[tuple[Any, ...], Axes]:
        return self.blocks, self.across

    @classmethod
    def tree_unflatten(cls, across: Axes, blocks: Iterable[Any]) -> Vector:
        return cls(blocks, across)

    def __repr__(self) -> str:
        return f"Vector{self.blocks}"

    @property
    def dtype(self) -> np.dtype:
        return self.blocks[0].dtype

    @property
    def size(self) -> int:
        return sum(block.size * sharding.device_count(self.across & varying(block)) for block in self.blocks)

    @property
    def is_split(self) -> bool:
        """Whether a reduction may need other devices."""
        return bool(self.across) or any(map(may_be_split, self.blocks))

    def _apply(self, op: Callable[[Any, Any], jax.Array], other: Any) -> Vector:
        if isinstance(other, Vector):
            return each(op, self, other)
        other = jnp.asarray(other).astype(self.dtype)
        return each(lambda block: op(block, other), self)

    def __add__(self, other: Any) -> Vector:
        return self._apply(operator.add, other)

    def __sub__(self, other: Any) -> Vector:
        return self._apply(operator.sub, other)

    def __mul__(self, other: Any) -> Vector:
        return self._apply(operator.mul, other)

    def __truediv__(self, other: Any) -> Vector:
        return self._apply(operator.truediv, other)

    def __neg__(self) -> Vector:
        return each(operator.neg, self)

    def __abs__(self) -> Vector:
        return each(jnp.abs, self)

    def astype(self, dtype: Any) -> Vector:
        return each(lambda block: block.astype(dtype), self)

    def full(self, value: float, dtype: Any = None) -> Vector:
        """A constant vector with this one's shapes and shardings."""
        return each(lambda block: jnp.full_like(block, value, dtype), self)

    def sum(self) -> jax.Array:
        return sums(self)[0]

    def dot(self, other: Vector) -> jax.Array:
        return (self * other).sum()

    def max_abs(self) -> jax.Array:
        """The max-norm. Not a test for NaN: some of XLA's kernels skip it."""
        if self.is_split:
            return _largest(lambda bits: bits.max(initial=0), self)
        return functools.reduce(jnp.maximum, (scalar(jnp.abs(b).max(initial=0)) for b in self.blocks))

    def ravel(self) -> jax.Array:
        """All the unknowns as one array on every device, for the dense methods."""
        return jnp.concatenate([sharding.conform(block, None, NO_AXES).reshape(-1) for block in self.blocks])

    def unravel(self, flat: jax.Array) -> Vector:
        parts = jnp.split(flat, np.cumsum([block.size for block in self.blocks])[:-1])
        return each(lambda part, block: sharding.conform_to(part.reshape(block.shape), block), Vector(parts), self)


def _fold(how: sharding.Fold, local: Callable[..., Any], *vectors: Vector) -> Any:
    groups = list(zip(*(vector.blocks for vector in vectors), strict=True))
    return sharding.fold(how, local, groups, max(vector.across for vector in vectors))


def sums(*vectors: Vector) -> list[jax.Array]:
    """The sum of each of some vectors of one dtype. Across devices all sums have one dtype, to share an all-reduce."""
    is_split = vectors[0].is_split

    def one_by_one(*blocks: jax.Array) -> list[jax.Array]:
        return [block.sum(dtype=scalar_dtype() if is_split else None) for block in blocks]

    def stacked(*blocks: jax.Array) -> list[jax.Array]:
        return list(jnp.unstack(_product(jnp.stack(blocks), jnp.ones_like(blocks[0]), None)))

    def fused(*blocks: jax.Array) -> list[jax.Array]:
        zeros = (np.zeros((), blocks[0].dtype),) * len(blocks)
        return list(lax.reduce(blocks, zeros, lambda a, b: tuple(map(lax.add, a, b)), range(blocks[0].ndim)))

    def of_blocks(*blocks: jax.Array) -> list[jax.Array]:
        size = blocks[0].size
        if is_split or blocks[0].ndim != 1 or size >= SHORT:
            return list(map(scalar, one_by_one(*blocks)))
        on_cpu = fused if size <= FEW else stacked if len(blocks) > 1 else one_by_one
        return list(map(scalar, by_platform(on_cpu, one_by_one, *blocks)))

    return _fold(SUM, of_blocks, *vectors)


def _largest(maxima: Callable[..., Any], *vectors: Vector) -> Any:
    """Max-norms, NaN included. Magnitudes have the order of their bits, and on a CPU the maximum of integers
    vectorises where that of floats does not."""
    dtype = vectors[0].dtype
    integer = np.dtype(f"i{dtype.itemsize}")

    def of_blocks(*blocks: jax.Array) -> Any:
        return maxima(*(lax.bitcast_convert_type(lax.abs(block), integer) for block in blocks))

    bits = _fold(MAX, of_blocks, *vectors)
    return jax.tree.map(lambda largest: scalar(lax.bitcast_convert_type(largest, dtype)), bits)


def max_norms(first: Vector, second: Vector) -> tuple[jax.Array, jax.Array]:
    """The max-norms of two vectors in one pass, NaN included.

    On a CPU only a reduction with two operands is fused with the work that produces them. XLA cannot spread
    such a reduction over devices without an all-gather.
    """
    if first.is_split:
        return first.max_abs(), second.max_abs()

    def both(*bits: jax.Array) -> tuple[jax.Array, ...]:
        zero = np.zeros((), bits[0].dtype)
        return lax.reduce(bits, (zero, zero), lambda a, b: tuple(map(lax.max, a, b)), range(bits[0].ndim))

    def apart(*bits: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(lax.reduce_max(part, range(part.ndim)) for part in bits)

    return _largest(functools.partial(by_platform, both, apart), first, second)


def shrink(vector: Vector, size: jax.Array, dtype: Any) -> Vector:
    """`vector / size` in `dtype`, with the factor held in range."""
    tiny = float(jnp.finfo(vector.dtype).tiny)  # Below this, a CPU flushes to zero.
    return (vector * jnp.clip(1 / size, tiny, 1 / tiny)).astype(dtype)


def select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` with one scalar condition, over two pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, other)


def randomised(vector: Vector, seed: jax.Array) -> Vector:
    """Each entry times a pseudo-random sign and a factor from 0.5 to 1.

    It is a hash of the entry's position, which needs no communication and compiles much faster than `jax.random`.
    """

    def of_block(number: int, block: jax.Array) -> jax.Array:
        bits = seed.astype(np.uint32) * np.uint32(1021) + np.uint32(number + 1)
        bits = bits * np.uint32(1021) + sharding.device_index(vector.across & varying(block)).astype(np.uint32)
        for axis in range(block.ndim):
            bits = bits * np.uint32(0x9E3779B1) + lax.broadcasted_iota(np.uint32, block.shape, axis)
        for factor in (0x7FEB352D, 0x846CA68B, 0x2C1B3C6D):
            bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(factor)
        uniform = lax.bitcast_convert_type(bits, np.int32).astype(block.dtype) * 2.0**-32
        return block * (uniform + jnp.where(uniform < 0, -0.5, 0.5))

    return Vector(map(of_block, itertools.count(), vector.blocks), vector.across)


def empty_history(like: Vector, rows: int) -> Vector:
    return each(lambda block: jnp.broadcast_to(jnp.zeros_like(block), (rows, *block.shape)), like)


def entry(array: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def row(history: Vector, index: jax.Array) -> Vector:
    return each(lambda rows: entry(rows, index), history)


def write_row(history: Vector, index: jax.Array, vector: Vector, condition: jax.Array) -> Vector:
    """Replace one row if `condition` holds. Writing the old row back keeps the update in place."""
    vector = select(condition, vector, row(history, index))
    return each(
        lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, index, 0, allow_negative_indices=False),
        history,
        vector,
    )


def project(history: Vector, vector: Vector) -> jax.Array:
    """The inner product of each row with `vector`."""

    def of_blocks(rows: jax.Array, block: jax.Array) -> jax.Array:
        if may_be_split(block):  # A matrix product would cross the devices in the history's dtype.
            shape = sharding.in_tiles(block, SHORT)  # Without tiles, a CPU holds all the terms in memory.
            terms = rows.reshape(len(rows), *shape) * block.reshape(1, *shape)
            return terms.sum(range(1, terms.ndim), scalar_dtype())
        rows, block = rows.reshape(len(rows), -1), block.reshape(-1)
        if block.size > LONG and block.dtype == np.float32:
            return scalar(by_platform(_product_in_parts, _product, rows, block))
        return scalar(contract(rows, block))

    return _fold(SUM, of_blocks, history, vector)


def _product_in_parts(rows: jax.Array, block: jax.Array) -> jax.Array:
    if block.size >= 2**31:  # Slices with constant ends need no 32-bit index.
        half = block.size // 2
        return _product_in_parts(rows[:, :half], block[:half]) + _product_in_parts(rows[:, half:], block[half:])

    # The last part overlaps the one before. With a shorter part outside the loop, XLA copies the history.
    def part(first: jax.Array) -> jax.Array:
        start = jnp.minimum(first, block.size - PART)
        a, b = (lax.dynamic_slice_in_dim(whole, start, PART, whole.ndim - 1) for whole in (rows, block))
        return _product(a, jnp.where(jnp.arange(PART) >= first - start, b, 0), None)

    return lax.map(part, jnp.arange(0, block.size, PART)).sum(0)


def combine(coefficients: jax.Array, history: Vector) -> Vector:
    """The sum of the rows, each times its coefficient."""
    coefficients = coefficients.astype(history.dtype)

    def unrolled(coefficients: jax.Array, rows: jax.Array) -> jax.Array:
        return functools.reduce(operator.add, map(operator.mul, jnp.unstack(coefficients), jnp.unstack(rows)))

    def of_block(rows: jax.Array) -> jax.Array:
        if len(rows) <= MOST_UNROLLED and rows.size >= SHORT * len(rows):
            return by_platform(unrolled, _product, coefficients, rows)
        return contract(coefficients, rows)

    return each(of_block, history)


def place(tree: Any, x: Vector) -> Any:
    """Put the vectors and histories in `tree` where `x` is, and give everything the type that it will keep."""

    def is_vector(node: Any) -> bool:
        return isinstance(node, Vector)

    def follow(node: Any) -> Any:
        return each(sharding.follow, node, x) if is_vector(node) else node

    tree = sharding.onto_mesh(tree, x.blocks)
    if x.is_split:
        tree = jax.tree.map(follow, tree, is_leaf=is_vector)
    return vary(tree, varying(tree) - x.across)
