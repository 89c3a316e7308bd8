"""A checkpoint as a directory that Orbax manages, in which each device writes and reads its own part.

Orbax replaces a checkpoint by deleting it first. So each save is a new numbered step, and the older one goes only
when that is complete.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from jaxlbfgs._saving.format import FOREIGN, Arrays, Header, Reader

PREFIX = "jaxlbfgs"  # of each step's name, so that nothing else in the directory is ever deleted


def _manager(path: Path, **options: Any) -> ocp.CheckpointManager:
    settings = ocp.CheckpointManagerOptions(step_prefix=PREFIX, enable_async_checkpointing=False, **options)
    return ocp.CheckpointManager(path, options=settings)


def _key(name: str) -> str:
    """Orbax makes a file name of a key."""
    return name.replace("/", "-")


def _foreign_entry(path: Path) -> Path | None:
    return next((entry for entry in path.iterdir() if not entry.name.startswith((PREFIX, "."))), None)


def write(path: Path, header: Header, arrays: Arrays) -> None:
    if path.is_dir() and (other := _foreign_entry(path)):
        raise IsADirectoryError(f"Cannot save to {str(path)!r}: it is a directory that holds {other.name!r}.")
    items = ocp.args.Composite(
        header=ocp.args.JsonSave(header | {"entries": list(arrays)}),
        arrays=ocp.args.PyTreeSave({_key(name): array for name, array in arrays.items()}),
    )
    with _manager(path, max_to_keep=1, cleanup_tmp_directories=True) as manager:
        manager.save((manager.latest_step() or 0) + 1, args=items, force=True)


def read(path: Path) -> tuple[Header, Reader]:
    def restore(**item: Any) -> Any:
        try:
            return manager.restore(step, args=ocp.args.Composite(**item))
        except Exception as error:  # Orbax and TensorStore raise many types, the base class among them.
            raise ValueError(f"it is incomplete or damaged ({error}).") from error

    def entries(shardings: Mapping[str, Any]) -> Arrays:
        def how(name: str) -> Any:
            if name in shardings:
                return ocp.ArrayRestoreArgs(sharding=shardings[name])
            return ocp.RestoreArgs(restore_type=np.ndarray)

        found = restore(arrays=ocp.args.PyTreeRestore(restore_args={_key(n): how(n) for n in header["entries"]})).arrays
        return {name: found[_key(name)] for name in header["entries"]}

    manager = _manager(path, create=False)
    if (step := manager.latest_step()) is None:
        if _foreign_entry(path):
            raise ValueError(FOREIGN)
        raise FileNotFoundError(f"No save to {str(path)!r} has finished.")
    header = restore(header=ocp.args.JsonRestore()).header
    return header, entries
