"""Vector algebra on tuples of real blocks, and on histories: blocks with a leading axis of rows.

This is the only module that reduces over the unknowns, so it alone needs to know about sharding and about
the wordings that XLA compiles well. `python -m benchmarks.speed` shows the effect of each wording.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Reduced-precision products (TF32 on a GPU, bfloat16 on a TPU) are too coarse for curvature pairs.
HIGHEST = lax.Precision.HIGHEST
MOST_UNROLLED = 16  # Up to this many rows, a sum written out is fused with its readers and runs on every core.
SHORT = 4096  # On a shorter block, a reduction costs more in launching kernels than in reading numbers.


def on_cpu() -> bool:
    """Whether to use the wordings that were tuned for XLA's CPU compiler."""
    return jax.default_backend() == "cpu"


def contract(a: jax.Array, b: jax.Array, axes: int = 1) -> jax.Array:
    """`tensordot` at full precision. A CPU always gives that, but has its fast kernels only if it is not asked to."""
    return jnp.tensordot(a, b, axes, precision=None if on_cpu() else HIGHEST)


def scalar_dtype() -> np.dtype:
    """The dtype of the solver's scalars: the widest that JAX offers, whatever the dtype of the unknowns."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def scalar(value: Any) -> jax.Array:
    return jnp.asarray(value).astype(scalar_dtype())


def each(function: Callable[..., jax.Array], *vectors: "Vector") -> "Vector":
    """Apply an elementwise function, block by block."""
    return Vector(map(function, *(vector.blocks for vector in vectors)))


@jax.tree_util.register_pytree_node_class
class Vector:
    """A point or a direction. Arithmetic is elementwise, and a scalar takes the dtype of the blocks."""

    def __init__(self, blocks: Iterable[Any]):
        self.blocks = tuple(blocks)

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return self.blocks, None

    @classmethod
    def tree_unflatten(cls, _: None, blocks: Iterable[Any]) -> "Vector":
        return cls(blocks)

    def __repr__(self) -> str:
        return f"Vector{self.blocks}"

    @property
    def dtype(self) -> np.dtype:
        return self.blocks[0].dtype

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def _apply(self, op: Callable[[Any, Any], jax.Array], other: Any) -> "Vector":
        if isinstance(other, Vector):
            return each(op, self, other)
        other = jnp.asarray(other).astype(self.dtype)
        return each(lambda block: op(block, other), self)

    def __add__(self, other: Any) -> "Vector":
        return self._apply(operator.add, other)

    def __sub__(self, other: Any) -> "Vector":
        return self._apply(operator.sub, other)

    def __mul__(self, other: Any) -> "Vector":
        return self._apply(operator.mul, other)

    def __truediv__(self, other: Any) -> "Vector":
        return self._apply(operator.truediv, other)

    def __neg__(self) -> "Vector":
        return each(operator.neg, self)

    def __abs__(self) -> "Vector":
        return each(jnp.abs, self)

    def astype(self, dtype: Any) -> "Vector":
        return each(lambda block: block.astype(dtype), self)

    def full(self, value: float, dtype: Any = None) -> "Vector":
        """A constant vector with this one's shapes and shardings."""
        return each(lambda block: jnp.full_like(block, value, dtype), self)

    def sum(self) -> jax.Array:
        return sums(self)[0]

    def dot(self, other: "Vector") -> jax.Array:
        return (self * other).sum()

    def max_abs(self) -> jax.Array:
        """The max-norm. Not a test for NaN: some of XLA's kernels skip it."""
        return functools.reduce(jnp.maximum, (scalar(jnp.abs(b).max(initial=0)) for b in self.blocks))

    def ravel(self) -> jax.Array:
        """All the unknowns as one array, for the dense methods."""
        return jnp.concatenate([block.reshape(-1) for block in self.blocks])

    def unravel(self, flat: jax.Array) -> "Vector":
        parts = jnp.split(flat, np.cumsum([block.size for block in self.blocks])[:-1])
        return Vector(part.reshape(block.shape) for part, block in zip(parts, self.blocks, strict=True))


def sums(*vectors: Vector) -> list[jax.Array]:
    """The sum of each of some vectors of one dtype."""

    def of_blocks(*blocks: jax.Array) -> list[jax.Array]:
        if on_cpu() and blocks[0].ndim == 1 and 32 < blocks[0].size < SHORT and len(blocks) > 1:
            return list(jnp.unstack(contract(jnp.stack(blocks), jnp.ones_like(blocks[0]))))
        return [block.sum() for block in blocks]

    by_block = map(of_blocks, *(vector.blocks for vector in vectors))
    return [functools.reduce(operator.add, map(scalar, parts)) for parts in zip(*by_block, strict=True)]


def max_norms(first: Vector, second: Vector) -> tuple[jax.Array, jax.Array]:
    """The max-norms of two vectors in one pass, NaN included.

    Magnitudes have the order of their bits. On a CPU, the maximum of integers vectorises and that of floats
    does not, and only a reduction with two operands is fused with the work that produces them.
    """
    if not on_cpu():
        return first.max_abs(), second.max_abs()
    integer = np.dtype(f"i{first.dtype.itemsize}")

    def of_blocks(*blocks: jax.Array) -> tuple[jax.Array, ...]:
        bits = tuple(lax.bitcast_convert_type(jnp.abs(block), integer) for block in blocks)
        zero, axes = np.zeros((), integer), range(blocks[0].ndim)
        return lax.reduce(bits, (zero, zero), lambda a, b: tuple(map(lax.max, a, b)), axes)

    by_block = map(of_blocks, first.blocks, second.blocks)
    a, b = (functools.reduce(lax.max, parts) for parts in zip(*by_block, strict=True))
    return scalar(lax.bitcast_convert_type(a, first.dtype)), scalar(lax.bitcast_convert_type(b, first.dtype))


def shrink(vector: Vector, size: jax.Array, dtype: Any) -> Vector:
    """`vector / size` in `dtype`, with the factor held in range."""
    tiny = float(jnp.finfo(vector.dtype).tiny)  # Below this, a CPU flushes to zero.
    return (vector * jnp.clip(1 / size, tiny, 1 / tiny)).astype(dtype)


def select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` with one scalar condition, over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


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
    products = (
        scalar(contract(rows, block, block.ndim)) for rows, block in zip(history.blocks, vector.blocks, strict=True)
    )
    return functools.reduce(operator.add, products)


def combine(coefficients: jax.Array, history: Vector) -> Vector:
    """The sum of the rows, each times its coefficient."""
    coefficients = coefficients.astype(history.dtype)

    def of_block(rows: jax.Array) -> jax.Array:
        if on_cpu() and len(rows) <= MOST_UNROLLED and rows.size >= SHORT * len(rows):
            return functools.reduce(lax.add, map(lax.mul, jnp.unstack(coefficients), jnp.unstack(rows)))
        return contract(coefficients, rows)

    return each(of_block, history)
