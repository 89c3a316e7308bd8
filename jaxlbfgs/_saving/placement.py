"""Where the arrays of a checkpoint were, and where they go: shardings to JSON and back."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def fetch(array: Any) -> Any:
    """A NumPy array, unless `array` is split over devices."""
    return array if isinstance(array, jax.Array) and not array.is_fully_replicated else np.asarray(array)


def of(array: Any, first: int, end: int, always: bool = False) -> NamedSharding | None:
    """The sharding of the axes from `first` to before `end`. None off a mesh or, unless `always`, if none is split."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    spec = tuple(sharding.spec)[first:end]
    return NamedSharding(sharding.mesh, PartitionSpec(*spec)) if always or any(spec) else None


def behind(sharding: NamedSharding | None, axes: int) -> NamedSharding | None:
    """The sharding of an array with this many more leading axes, which are not split."""
    return sharding and NamedSharding(sharding.mesh, PartitionSpec(*[None] * axes, *sharding.spec))


def describe_spec(sharding: NamedSharding | None) -> list[list[str]] | None:
    return None if sharding is None else [list(map(str, jax.tree.leaves(axes))) for axes in sharding.spec]


def on(mesh: Mesh | None, spec: list[list[str]] | None) -> NamedSharding | None:
    return None if mesh is None or spec is None else NamedSharding(mesh, PartitionSpec(*map(tuple, spec)))


def describe_mesh(mesh: Mesh | None) -> dict[str, Any] | None:
    if mesh is None:
        return None
    explicit = [kind == AxisType.Explicit for kind in mesh.axis_types]
    return {"devices": mesh.device_ids.tolist(), "axes": list(map(str, mesh.axis_names)), "explicit": explicit}


def find_mesh(described: dict[str, Any] | None) -> Mesh | None:
    """The same mesh, if all its devices are here."""
    devices = {device.id: device for device in jax.devices()}
    if described is None or not devices.keys() >= set(np.ravel(described["devices"])):
        return None
    kinds = tuple(AxisType.Explicit if explicit else AxisType.Auto for explicit in described["explicit"])
    return Mesh(np.vectorize(devices.get, [object])(described["devices"]), tuple(described["axes"]), kinds)
