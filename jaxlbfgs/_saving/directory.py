"""A checkpoint as a directory, in which each device writes and reads its own part through Orbax.

Orbax replaces a checkpoint by deleting it first, and does not sync all that it writes. So each save is a new numbered
step, which gets its name only once it has been read back and is on the disk. Then the older steps go.
"""

import glob
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jaxlbfgs._saving import disk
from jaxlbfgs._saving.entries import FOREIGN, Arrays, Header, Reader

PREFIX = "jaxlbfgs_"
# A step, finished or not. Nothing else in the directory is ever deleted.
_STEP = re.compile(PREFIX + r"\d+(\.partial)?(\.orbax-checkpoint-tmp.*)?")


def _checkpointer(step: Path) -> ocp.Checkpointer:
    # Orbax finds the parts of its OCDBT format by a glob, and so loses them below a name such as `layers=[64,64]`.
    arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=glob.escape(str(step)) == str(step))
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add("arrays", ocp.args.PyTreeSave, arrays)
    registry.add("arrays", ocp.args.PyTreeRestore, arrays)
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=registry))


def _key(name: str) -> str:
    """Orbax makes a file name of a key."""
    return name.replace("/", "-")


def _foreign_entry(path: Path) -> Path | None:
    return next((entry for entry in path.iterdir() if not entry.name.startswith((PREFIX, "."))), None)


def _latest(path: Path) -> int:
    """The number of the newest finished step, or 0."""
    matches = (re.fullmatch(PREFIX + r"(\d+)", entry.name) for entry in path.iterdir())
    return max((int(match[1]) for match in matches if match), default=0)


def write(path: Path, header: Header, arrays: Arrays) -> None:
    path.mkdir(exist_ok=True)
    if other := _foreign_entry(path):
        raise IsADirectoryError(f"Cannot save to {str(path)!r}: it is a directory that holds {other.name!r}.")
    step = path / f"{PREFIX}{_latest(path) + 1}"
    partial = step.with_suffix(".partial")
    items = ocp.args.Composite(
        header=ocp.args.JsonSave(header | {"entries": list(arrays)}),
        arrays=ocp.args.PyTreeSave({_key(name): array for name, array in arrays.items()}),
    )
    with _checkpointer(partial) as checkpointer:
        checkpointer.save(partial, items, force=True)
    try:
        _read_step(partial)[1]({"status": None})
    except ValueError as error:
        raise OSError(f"Cannot save to {str(path)!r}: Orbax cannot read back what it wrote there.") from error
    if jax.process_index() == 0:
        disk.commit(partial, step)
        disk.sync(path.parent)
        for older in set(path.iterdir()) - {step}:
            if _STEP.fullmatch(older.name):
                shutil.rmtree(older)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxlbfgs.save")


def read(path: Path) -> tuple[Header, Reader]:
    if latest := _latest(path):
        return _read_step(path / f"{PREFIX}{latest}")
    if _foreign_entry(path):
        raise ValueError(FOREIGN)
    raise FileNotFoundError(f"No save to {str(path)!r} has finished.")


def _read_step(step: Path) -> tuple[Header, Reader]:
    def restore(**item: Any) -> Any:
        try:
            with _checkpointer(step) as checkpointer:
                return checkpointer.restore(step, ocp.args.Composite(**item))
        except Exception as error:  # Orbax and TensorStore raise many types, the base class among them.
            raise ValueError(f"it is incomplete or damaged ({error}).") from error

    def how(sharding: Any) -> Any:
        return ocp.RestoreArgs(restore_type=np.ndarray) if sharding is None else ocp.ArrayRestoreArgs(sharding=sharding)

    def entries(shardings: Mapping[str, Any]) -> Arrays:
        wanted = {_key(name): how(sharding) for name, sharding in shardings.items()}
        item = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True)
        found = restore(arrays=item).arrays
        return {name: found[_key(name)] for name in shardings}

    return restore(header=ocp.args.JsonRestore()).header, entries
