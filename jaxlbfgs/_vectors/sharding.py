"""Arrays on a device mesh: how they are placed, and how a reduction crosses devices. See `docs/sharding.md`.

JAX has three kinds of mesh axis. Along an *automatic* one XLA places the arrays, and a type only says that there
is a mesh. Along an *explicit* one the type says how an array is split. Inside `shard_map` an axis is *manual*: each
device runs the code on its own part, and the type says along which axes the parts *vary*. There the unknowns may be
split `across` some axes, and along the others each device has a solve of its own.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Axes = frozenset[Any]
NO_AXES: Axes = frozenset()


def manual_axes() -> Axes:
    """The axes of the enclosing `shard_map`, if there is one."""
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def varying(tree: Any) -> Axes:
    tracers = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)) if manual_axes() else ()
    return NO_AXES.union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in tracers))


def _in_order(axes: Axes) -> tuple[Any, ...]:
    """Every process must compile the same program, whatever the order of its sets."""
    return tuple(sorted(axes, key=str))


def vary(tree: Any, axes: Axes) -> Any:
    """`tree`, typed as varying along at least `axes`, as the carry of a loop must be from its start."""

    def cast(leaf: Any) -> Any:
        return lax.pcast(leaf, _in_order(missing), to="varying") if (missing := axes - varying(leaf)) else leaf

    return jax.tree.map(cast, tree) if axes and (axes := axes & manual_axes()) else tree


def device_count(axes: Axes) -> int:
    return math.prod(map(lax.axis_size, axes & manual_axes())) if axes else 1


def device_index(axes: Axes) -> jax.Array:
    return lax.axis_index(_in_order(axes)) if axes else jnp.int32(0)


def _explicit_axes(sharding: Any) -> Axes:
    return frozenset(jax.tree.leaves(tuple(sharding.spec)))


def may_be_split(array: Any) -> bool:
    """Whether `array` is split along an explicit axis, or XLA is free to split it."""
    sharding = jax.typeof(array).sharding
    # An argument of `jit` that only `in_shardings` splits has no mesh in its type.
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    axes = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
    return any(size > 1 and kind == AxisType.Auto for size, kind in axes) or bool(_explicit_axes(sharding))


def in_tiles(array: jax.Array, most: int) -> tuple[int, ...]:
    """The shape of `array` with its last axis cut into pieces of at most `most`, none of which spans two devices."""
    *front, last = array.shape or (1,)
    unsplit = last // math.gcd(last, jax.typeof(array).sharding.mesh.size)
    width = next(width for width in range(most, 0, -1) if unsplit % width == 0)
    return (*front, last // width, width) if unsplit > most and width > 32 else array.shape


def split_sharding(leaf: Any, across: Axes) -> Any:
    """The sharding in the type of one of the user's leaves, or None if every device is known to hold all of it."""
    if not isinstance(leaf, jax.Array):
        return None
    sharding = jax.typeof(leaf).sharding
    if isinstance(leaf, jax.core.Tracer):
        return sharding if may_be_split(leaf) or varying(leaf) & across else None
    return sharding if _explicit_axes(sharding) or (may_be_split(leaf) and not leaf.is_fully_replicated) else None


def conform(array: jax.Array, sharding: Any, axes: Axes) -> jax.Array:
    """`array`, with a type that has `sharding` (None: it is not split) and varies along `axes`."""
    current = jax.typeof(array).sharding
    wanted = NamedSharding(current.mesh, PartitionSpec()) if sharding is None else sharding
    if (_explicit_axes(current) or _explicit_axes(wanted)) and current != wanted:
        array = jax.sharding.reshard(array, NamedSharding(mesh_of(array) or wanted.mesh, wanted.spec))
    return vary(array, axes)


def gathered(tree: Any) -> Any:
    """`tree`, split along no explicit axis."""
    return jax.tree.map(lambda array: conform(array, None, NO_AXES), tree)


def conform_to(array: jax.Array, like: Any) -> jax.Array:
    """The same, for the type of `like`, which may be abstract."""
    like = like if isinstance(like, jax.core.ShapedArray) else jax.typeof(like)
    return conform(array, like.sharding if _explicit_axes(like.sharding) else None, like.manual_axis_type.varying)


def follow(array: jax.Array, like: jax.Array) -> jax.Array:
    """`array`, placed as `like` is along automatic axes, where `like` has the shape of its last axes.

    XLA gives every device all of an output that depends on no input. This dependence never changes a value.
    """
    if not (array.ndim and may_be_split(like)):
        return array
    never = jnp.broadcast_to(like > jnp.inf, array.shape)
    return jnp.where(never, ~array if array.dtype == bool else -array, array)


def mesh_of(array: Any) -> Any:
    """The mesh that holds `array`, or None. That of a tracer counts only if types depend on it."""
    if isinstance(array, jax.core.Tracer):
        mesh = jax.typeof(array).sharding.mesh
        return mesh if mesh.explicit_axes else None
    return getattr(getattr(array, "sharding", None), "mesh", None)


def onto_mesh(tree: Any, arrays: Iterable[Any]) -> Any:
    """If one of `arrays` lives on a mesh, copy the leaves of `tree` that do not to all its devices.

    A compiled call would do so itself, but its outputs would need a second program as its next inputs. And along
    explicit axes, JAX will not write an array that has a mesh into one that has none.
    """
    if (mesh := next(filter(None, map(mesh_of, arrays)), None)) is None:
        return tree
    leaves, whole = jax.tree.leaves(tree), NamedSharding(mesh, PartitionSpec())
    strays = [leaf for leaf in leaves if not mesh_of(leaf)]
    if isinstance(mesh, Mesh) and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        strays = jax.jit(_same, out_shardings=whole)(strays)  # `device_put` would compare them across processes.
    elif mesh.explicit_axes:
        strays = [jax.sharding.reshard(leaf, whole) for leaf in strays]
    placed = iter(strays)
    return jax.tree.map(lambda leaf: leaf if mesh_of(leaf) else next(placed), tree)


def typed_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    """Small arrays that `vmap` can join along an explicit axis. A constant would lose its mesh there."""
    if (mesh := next(filter(None, map(mesh_of, arrays)), None)) is None or not mesh.explicit_axes:
        return arrays
    return [jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec())) for array in arrays]


def _same(tree: Any) -> Any:
    return tree


class Fold(NamedTuple):
    """A reduction, in which zero changes nothing."""

    pair: Callable[[Any, Any], jax.Array]
    devices: Callable[[Any, Any], jax.Array]


SUM, MAX = Fold(lax.add, lax.psum), Fold(lax.max, lax.pmax)


def fold(how: Fold, local: Callable[..., Any], groups: Sequence[Sequence[jax.Array]], across: Axes) -> Any:
    """Fold `local(*group)`, itself such a reduction, over all the groups and devices, with one all-reduce.

    Along automatic axes it is XLA that merges the all-reduces of the groups. It also merges those of separate
    calls, if they have one dtype and neither needs the other's result.
    """
    shardings = [[jax.typeof(array).sharding for array in group] for group in groups]
    split = [sharding for group in shardings for sharding in group if _explicit_axes(sharding)]
    explicit = NO_AXES.union(*map(_explicit_axes, split))

    def on_device(groups: Sequence[Sequence[jax.Array]]) -> Any:
        axes = explicit | (across & varying(groups))

        def share(part: jax.Array) -> jax.Array:
            copied = axes - varying(part)  # Of the devices that hold the same numbers, only the first counts them.
            return jnp.where(lax.axis_index(_in_order(copied)) == 0, part, 0) if copied else part

        by_group = (local(*group) for group in groups)
        folded = jax.tree.map(lambda *parts: functools.reduce(how.pair, map(share, parts)), *by_group)
        return how.devices(folded, _in_order(axes)) if axes else folded

    if not explicit:
        return on_device(groups)
    specs = [[sharding.spec for sharding in group] for group in shardings]
    mapped = jax.shard_map(
        on_device, mesh=split[0].mesh, in_specs=(specs,), out_specs=PartitionSpec(), axis_names=explicit
    )
    return mapped([list(group) for group in groups])


def everywhere(flag: jax.Array, across: Axes) -> jax.Array:
    """Whether `flag` holds on all the devices that share a solve."""
    axes = across & varying(flag)
    return lax.pmin(flag.astype(jnp.int32), _in_order(axes)) > 0 if axes else flag
