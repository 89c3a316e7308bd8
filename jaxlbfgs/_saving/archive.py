"""A checkpoint as one NumPy `.npz` archive, with no pickled object in it."""

import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlbfgs._saving.format import FOREIGN, Arrays, Header, Reader


def write(path: Path, header: Header, arrays: Arrays) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could keep the new name and lose the contents.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
        return arrays | {
            name: jax.make_array_from_callback(arrays[name].shape, sharding, arrays[name].__getitem__)
            for name, sharding in shardings.items()
            if name in arrays
        }

    text = arrays.pop("header").tobytes()
    return json.loads(text) if text.startswith(b"{") else {}, entries
