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
        return functools.reduce(operator.add, (scalar(block.sum()) for block in self.blocks))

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


def select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` with one scalar condition, over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def empty_history(like: Vector, rows: int) -> Vector:
    return each(lambda block: jnp.broadcast_to(jnp.zeros_like(block), (rows, *block.shape)), like)


def row(history: Vector, index: jax.Array) -> Vector:
    return each(lambda rows: lax.dynamic_index_in_dim(rows, index, keepdims=False), history)


def write_row(history: Vector, index: jax.Array, vector: Vector, condition: jax.Array) -> Vector:
    """Replace one row if `condition` holds. Writing the old row back keeps the update in place."""
    vector = select(condition, vector, row(history, index))
    return each(lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, index, 0), history, vector)


def project(history: Vector, vector: Vector) -> jax.Array:
    """The inner product of each row with `vector`."""
    products = (
        scalar(jnp.tensordot(rows, block, block.ndim, precision=HIGHEST))
        for rows, block in zip(history.blocks, vector.blocks, strict=True)
    )
    return functools.reduce(operator.add, products)


def combine(coefficients: jax.Array, history: Vector) -> Vector:
    """The sum of the rows, each times its coefficient."""
    coefficients = coefficients.astype(history.dtype)
    return each(lambda rows: jnp.tensordot(coefficients, rows, 1, precision=HIGHEST), history)
