"""A checkpoint as one NumPy `.npz` archive, with no pickled object in it."""

import contextlib
import functools
import json
import os
import stat
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlbfgs._saving import disk
from jaxlbfgs._saving.entries import FOREIGN, Arrays, Header, Reader


def write(path: Path, header: Header, arrays: Arrays) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    old = path.stat() if path.exists() else None
    try:
        # Nobody whom the old file shuts out may open the new one, even while it is empty.
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
        if old:
            _copy_permissions(old, partial)
        disk.commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if os.name == "posix":
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(PermissionError):  # Only root may give a file away.
                os.chown(path, owner, group)
    path.chmod(stat.S_IMODE(old.st_mode))


def read(path: Path) -> tuple[Header, Reader]:
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise ValueError(FOREIGN)
        try:
            with zipfile.ZipFile(file) as archive:
                if "header.npy" not in archive.namelist():
                    raise ValueError(FOREIGN)
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                    for name in archive.namelist()
                }
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError) as error:  # all met in damaged archives
            raise ValueError(f"it is truncated or damaged ({error}).") from None

    def entries(shardings: Mapping[str, Any]) -> Arrays:
        def placed(array: np.ndarray, sharding: Any) -> Any:
            return array if sharding is None else jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return {name: placed(arrays[name], sharding) for name, sharding in shardings.items()}

    text = arrays.pop("header").tobytes()
    return json.loads(text) if text.startswith(b"{") else {}, entries
