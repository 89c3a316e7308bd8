"""Show a checkpoint of an older format version as one of the present version."""

from collections.abc import Mapping
from typing import Any

from jaxlbfgs._saving.entries import Arrays, Header, Reader

VERSION = 2

_NAMES_IN_VERSION_1 = {"scale": "start/typical", "first_iteration": "start/first_iteration"}


def migrate(header: Header, read: Reader) -> tuple[Header, Reader]:
    if header["version"] > VERSION:
        raise ValueError(f"its format has version {header['version']}, but this release reads {VERSION}. Upgrade.")
    return _from_version_1(header, read) if header["version"] == 1 else (header, read)


def _from_version_1(header: Header, read: Reader) -> tuple[Header, Reader]:
    """Two entries had other names. What is now the private part had no stamp, and is never read.

    The model lived in the unknowns themselves, so its units are ones, in the shapes of x.
    """

    def old(name: str) -> str:
        first, slash, rest = name.replace("model/units", "x").partition("/")
        return _NAMES_IN_VERSION_1.get(first, first) + slash + rest

    def renamed(shardings: Mapping[str, Any]) -> Arrays:
        arrays = read({old(name): sharding for name, sharding in shardings.items()})
        return {name: arrays[old(name)] ** 0 if "units" in name else arrays[old(name)] for name in shardings}

    options = header["options"] + ["scale"] * header["scaled"]
    uniform = ["scale" if name == old("scale") else name for name in header["uniform"]]
    return header | {"options": options, "uniform": uniform, "private": None}, renamed
