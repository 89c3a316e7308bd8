"""`save` and `load`: a state in one file."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlbfgs._format import Header, decode, encode
from jaxlbfgs._layout import PyTree
from jaxlbfgs._leaves import is_traced, spans_processes
from jaxlbfgs._result import Result
from jaxlbfgs._state import State

FORMAT, VERSION = "jaxlbfgs", 1


def save(path: str | os.PathLike[str], state: State | Result) -> None:
    """Write a `State` or a `Result`, of one solve or of a batch, to the file `path`.

    The file is a NumPy `.npz` archive with no pickled object in it. It replaces an older one in a single step,
    so a crash leaves the old file or the new one. Every later release will read it.

    Example:
        Keep a checkpoint every 100 iterations::

            def checkpoint(result):
                if result.iterations % 100 == 0:
                    jaxlbfgs.save("solve.npz", result.state)

            jaxlbfgs.run(fun, params, callback=checkpoint)
    """
    if not isinstance(state, State | Result):
        raise TypeError(f"save takes (path, state), with a State or a Result, not a {type(state).__name__}.")
    if is_traced(state):
        raise TypeError("save cannot run under jit, vmap or grad. Return the result first, or save from a callback.")
    if spans_processes(state):
        raise ValueError("This state is spread over several processes, and one file cannot be written from them all.")
    header, arrays = encode(state.state if isinstance(state, Result) else state)
    value_dtype = state.value.dtype.name if isinstance(state, Result) else None
    header = {"format": FORMAT, "version": VERSION, "result": value_dtype, **header}
    _write(Path(path).resolve(), {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays})


def _write(path: Path, arrays: dict[str, Any]) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {str(path)!r}: its directory does not exist.")
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could keep the new name and lose the contents.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], like: PyTree = None, *, aux: PyTree = None) -> Any:
    """Read what `save` wrote: a `State` or a `Result`, whichever it was given.

    `run(fun, state)` then goes on exactly as the first solve would have. The file holds the bounds, weights,
    scale and tolerances, but no code: give `fun`, its `args` and any `precondition` again.

    Args:
        like: Parameters with the same structure and shapes, such as the start; their values are ignored.
            Needed where they hold more than lists, tuples, dicts, arrays, numbers and strings: a named tuple,
            or an Equinox or Flax model.
        aux: The same for the auxiliary output. Without it, a custom node there comes back as a dict of its
            children, and any other object as None.

    Raises:
        ValueError: The file is damaged, foreign, from a later release, or does not match `like`.
    """
    try:
        header, arrays = _read(path)
        state = decode(header, arrays, like, aux)
        return state if header["result"] is None else Result.of(state, jnp.dtype(header["result"]))
    except KeyError as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: it is damaged, and lacks the entry {error}.") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: {error}") from None


def _read(path: str | os.PathLike[str]) -> tuple[Header, dict[str, np.ndarray]]:
    foreign = ValueError("it was not written by jaxlbfgs.save.")
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise foreign
        try:
            with zipfile.ZipFile(file) as archive:
                if "header.npy" not in archive.namelist():
                    raise foreign
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                    for name in archive.namelist()
                }
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError) as error:  # all met in damaged archives
            raise ValueError(f"it is truncated or damaged ({error}).") from None
    text = arrays.pop("header").tobytes()
    header = json.loads(text) if text.startswith(b"{") else {}
    if header.get("format") != FORMAT:
        raise foreign
    if header["version"] > VERSION:
        raise ValueError(f"its format has version {header['version']}, but this release reads {VERSION}. Upgrade.")
    return header, arrays
