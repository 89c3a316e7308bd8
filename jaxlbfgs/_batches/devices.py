"""Which devices share the starts of `multistart`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlbfgs._batches.starts import Starts
from jaxlbfgs._vectors.leaves import is_traced
from jaxlbfgs._vectors.sharding import NO_AXES, manual_axes, mesh_of, split_sharding


def choose_mesh(starts: Starts, shared: Any, devices: Sequence[Any] | None) -> Any:
    """The user's abstract mesh, a concrete one of our own, or None. `shared` is what every solve reads."""
    on_mesh = _mesh_in_types((starts, shared)) is not None
    if devices is not None:
        if not (isinstance(devices, Sequence) and devices and all(isinstance(d, jax.Device) for d in devices)):
            raise TypeError(f"devices must be a list of one or more of jax.devices(), not {devices!r}.")
        if on_mesh:
            raise ValueError("devices cannot be chosen under a mesh, or for arrays that are on one. Leave it out.")
    elif on_mesh:
        # Data that are known to be split stay so, and then all the devices work on each evaluation.
        split = any(mesh_of(leaf) and split_sharding(leaf, NO_AXES) for leaf in jax.tree.leaves(shared))
        return None if split or manual_axes() else _mesh_in_types(starts)
    elif is_traced((starts, shared)) or len(devices := jax.local_devices()[: starts.count]) == 1:
        return None  # An argument of `jit` may turn out to be bound to one device.
    return Mesh(np.array(devices), ("starts",))


def _mesh_in_types(tree: Any) -> Any:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next((mesh for mesh in (jax.sharding.get_abstract_mesh(), *meshes) if not mesh.empty), None)
