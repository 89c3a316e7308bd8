"""Which devices share the starts of `multistart`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxlbfgs._multistart.starts import Starts
from jaxlbfgs._tracing.program import Program, join, split
from jaxlbfgs._vectors.leaves import is_traced
from jaxlbfgs._vectors.sharding import NO_AXES, gathered, manual_axes, mesh_of, split_sharding


def choose_mesh(objective: Program, request: Any, starts: Starts, devices: Sequence[Any] | None) -> Any:
    """The user's abstract mesh, a concrete one of our own, or None."""
    shared = objective, request
    on_mesh = _mesh_in_types((starts, shared)) is not None
    on_mesh |= not objective.output_shapes().value.sharding.mesh.empty  # as after a `shard_map` of its own
    if devices is not None:
        if not (isinstance(devices, Sequence) and devices and all(isinstance(d, jax.Device) for d in devices)):
            raise TypeError(f"devices must be a list of one or more of jax.devices(), not {devices!r}.")
        if on_mesh:
            raise ValueError("devices cannot be chosen under a mesh, or for arrays that are on one. Leave it out.")
    elif on_mesh:
        # Data that are known to be split stay so, and then all the devices work on each evaluation.
        stay = any(mesh_of(leaf) and split_sharding(leaf, NO_AXES) for leaf in jax.tree.leaves(shared))
        return None if stay or manual_axes() else _mesh_in_types(starts)
    elif is_traced((starts, shared)) or len(devices := jax.local_devices()[: starts.count]) == 1:
        return None  # An argument of `jit` may turn out to be bound to one device.
    return Mesh(np.array(devices), ("starts",))


def retraced(mesh: Any, programs: Any, trace: Callable[..., Any], *inputs: Any) -> Any:
    """`programs`, which `trace(*inputs)` gave, for use inside a `shard_map` over `mesh`. None if JAX refuses.

    A jaxpr keeps the mesh on which it was traced, so it takes a second trace. That reads the same data.
    """
    (skeleton, arrays), found = split(inputs, lambda leaf: isinstance(leaf, jax.Array)), []

    def probe(arrays: list[jax.Array]) -> None:
        again = trace(*join(skeleton, arrays))
        if list(map(np.shape, jax.tree.leaves(again))) == list(map(np.shape, data := jax.tree.leaves(programs))):
            found.append(jax.tree.unflatten(jax.tree.structure(again), data))

    mapped = jax.shard_map(probe, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
    # The function may close over an array with explicit axes, or use the mesh itself.
    with contextlib.suppress(NotImplementedError, ValueError):
        jax.eval_shape(lambda arrays: mapped(gathered(arrays)), arrays)
    return found[0] if found else None


def _mesh_in_types(tree: Any) -> Any:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next((mesh for mesh in (jax.sharding.get_abstract_mesh(), *meshes) if not mesh.empty), None)
