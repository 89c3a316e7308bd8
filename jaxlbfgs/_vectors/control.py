"""Control flow that stays cheap under `vmap`, and bundles of scalars.

Under `vmap`, a loop or a branch on a per-lane condition selects between whole copies of its state. Here the
condition is "any lane", which is the same for all, and each lane masks only what it writes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.sharding import typed_alike, varying
from jaxlbfgs._vectors.vector import Vector, by_platform, scalar_dtype, select

BUNDLE_WIDTH = 8  # XLA fuses no wider concatenation on a CPU.


@custom_vmap
def any_lane(flag: jax.Array) -> jax.Array:
    """`flag`; under `vmap`, whether it holds in any lane."""
    return flag


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(flag.any(axis=0)), False


@custom_vmap
def count_lanes(count: jax.Array) -> jax.Array:
    """`count`; under `vmap`, its sum over the lanes."""
    return count


@count_lanes.def_vmap
def _count_lanes_batched(size: int, batched: Any, count: jax.Array) -> tuple[jax.Array, bool]:
    return count_lanes(count.sum(axis=0, dtype=count.dtype)), False


@custom_vmap
def this_lane(flag: jax.Array) -> jax.Array:
    """`flag`, given that it holds in some lane. Outside `vmap` that is a constant, and its masks compile away."""
    return jnp.ones_like(flag)


@this_lane.def_vmap
def _this_lane_batched(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return flag, True


def when[T](flag: jax.Array, update: Callable[..., T], carry: T, *operands: Any) -> T:
    """`update(mask, carry, *operands)`, which must change nothing unless `mask` holds. Skipped unless `flag` does.

    It is a loop of at most one trip, because a loop updates `carry` in place where `lax.cond` copies it.
    """
    mask = this_lane(flag)

    def once(loop: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # Tied to the loop's variable, or XLA would move the work on them in front of the loop.
        if varying(operands):  # Inside `shard_map`, one barrier would make each of them vary like all the others.
            going, tied = loop[0], jax.tree.map(lambda leaf: lax.optimization_barrier((loop[0], leaf))[1], operands)
        else:
            going, tied = lax.optimization_barrier((loop[0], operands))
        return ~going, update(mask, loop[1], *tied)

    return lax.while_loop(lambda loop: loop[0], once, (any_lane(flag), carry))[1]


def rarely[T](flag: jax.Array, update: Callable[..., T], carry: T, *operands: Any) -> T:
    """`update(carry, *operands)` if `flag` holds, and otherwise `carry`. The scalars go in and out in bundles."""

    def bundled(mask: jax.Array, carry: Bundle[T], operands: Bundle[Any]) -> Bundle[T]:
        before = carry.open()
        return Bundle.of(select(mask, update(before, *operands.open()), before))

    return when(flag, bundled, Bundle.of(carry), Bundle.of(operands)).open()


def usually[T](flag: jax.Array, update: Callable[..., T], carry: T, *operands: Any, like: Vector) -> T:
    """As `when`, for a `flag` that mostly holds, and work on vectors `like` this one.

    Only one CPU takes the branch. An accelerator would wait for the host there, and on a mesh the reductions
    inside could not share an all-reduce with those outside.
    """
    if like.is_split:
        return update(flag, carry, *operands)
    update = jax.jit(update)  # One trace serves both wordings.

    def branch(flag: jax.Array, carry: T, *operands: Any) -> T:
        return when(flag, lambda mask, carry, bundle: update(mask, carry, *bundle.open()), carry, Bundle.of(operands))

    return by_platform(branch, update, flag, carry, *operands)


@record
class Bundle[T]:
    """A pytree with all its scalars in one array.

    XLA gives each output a kernel of its own, which repeats the arithmetic that the outputs share. A bundle is one
    output, so it costs one kernel to compile and to launch: `python -m benchmarks.speed --sizes 100`.
    """

    tree: Any = static()
    dtypes: tuple[np.dtype, ...] = static()
    array: jax.Array
    others: list[jax.Array | None]  # the leaves, with None for each scalar

    @staticmethod
    def of(contents: T) -> Bundle[T]:
        leaves, tree = jax.tree.flatten(contents)
        scalars, others = [leaf for leaf in leaves if not leaf.ndim], [leaf if leaf.ndim else None for leaf in leaves]
        cells = [lax.reshape(_to_cell(leaf), (1, 1)) for leaf in scalars]
        cells += [lax.full_like(cells[0], 0)] * (-len(cells) % BUNDLE_WIDTH)
        cells = typed_alike(cells)
        rows = [lax.concatenate(cells[i : i + BUNDLE_WIDTH], 1) for i in range(0, len(cells), BUNDLE_WIDTH)]
        array = lax.optimization_barrier(lax.concatenate(rows, 0))
        return Bundle(tree, tuple(leaf.dtype for leaf in scalars), array, others)

    def open(self) -> T:
        corners = (divmod(i, BUNDLE_WIDTH) for i in range(len(self.dtypes)))  # Flattening would cost a kernel.
        cells = (lax.reshape(lax.slice(self.array, (i, j), (i + 1, j + 1)), ()) for i, j in corners)
        scalars = map(_from_cell, cells, self.dtypes)
        return self.tree.unflatten(next(scalars) if leaf is None else leaf for leaf in self.others)


def _is_stored_as_bits(dtype: np.dtype) -> bool:
    return dtype == np.int32 and scalar_dtype() == np.float32  # which would round a count above 2^24


def _to_cell(leaf: jax.Array) -> jax.Array:
    convert = lax.bitcast_convert_type if _is_stored_as_bits(leaf.dtype) else lax.convert_element_type
    return convert(leaf, scalar_dtype())


def _from_cell(cell: jax.Array, dtype: np.dtype) -> jax.Array:
    return (lax.bitcast_convert_type if _is_stored_as_bits(dtype) else lax.convert_element_type)(cell, dtype)


@custom_vmap
def together[T](scalars: T) -> T:
    """`scalars`, computed once and in one kernel."""
    return Bundle.of(scalars).open()


def changes_together[T](new: T, old: T) -> T:
    """`new`, whose scalars are computed `together` except for those that it shares with `old`."""
    leaves, tree = jax.tree.flatten(new)
    changed = {
        i: a for i, (a, b) in enumerate(zip(leaves, jax.tree.leaves(old), strict=True)) if a is not b and not a.ndim
    }
    changed = together(changed)
    return jax.tree.unflatten(tree, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])


@together.def_vmap
def _together_batched(size: int, batched: Any, scalars: Any) -> tuple[Any, Any]:
    return scalars, batched[0]
