"""`save` and `load`: a state in one file, or in a directory if it is split over devices."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxlbfgs._method.state import State
from jaxlbfgs._problem.result import Result
from jaxlbfgs._saving import archive
from jaxlbfgs._saving.entries import FOREIGN, Arrays
from jaxlbfgs._saving.format import decode, encode
from jaxlbfgs._saving.migration import VERSION, migrate
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.leaves import is_traced, spans_processes

FORMAT = "jaxlbfgs"


def save(path: str | os.PathLike[str], state: State | Result) -> None:
    """Write a `State` or a `Result`, of one solve or of a batch, to `path`.

    The file is a NumPy `.npz` archive with no pickled object in it. It replaces an older one in a single step,
    with that one's permissions, so a crash or a power cut leaves the old file or the new one. Every later release
    will read it.

    A state that is split over devices goes to a directory instead, through Orbax and as safely, unless `path`
    ends in ".npz" or is a file already. If several processes share the state, all must make this call.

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
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {str(path)!r}: its directory does not exist.")
    with jax.enable_x64(True):  # Each array keeps its dtype, whatever the setting is here.
        header, arrays = encode(state.state if isinstance(state, Result) else state)
        value_dtype = state.value.dtype.name if isinstance(state, Result) else None
        header = {"format": FORMAT, "version": VERSION, "result": value_dtype, **header}
        _store_for(path, arrays, spans_processes(state)).write(path, header, arrays)


def _store_for(path: Path, arrays: Arrays, is_shared: bool) -> ModuleType:
    if path.is_dir():
        return _directory()
    if path.suffix != ".npz" and not path.exists():
        is_split = any(isinstance(array, jax.Array) for array in arrays.values())
        return _directory() if is_shared or is_split else archive
    if is_shared:
        raise ValueError(
            f"Several processes share this state, and they cannot all write the one file {str(path)!r}. "
            'Give the name of a directory, which must not end in ".npz".'
        )
    return archive


def _directory() -> ModuleType:
    """Orbax is optional, and takes seconds to import."""
    try:
        from jaxlbfgs._saving import directory
    except ModuleNotFoundError as error:
        error.add_note('A sharded checkpoint needs Orbax: pip install "jaxlbfgs[sharded]". A ".npz" file does not.')
        raise
    return directory


def load(path: str | os.PathLike[str], like: PyTree = None, *, aux: PyTree = None) -> Any:
    """Read what `save` wrote: a `State` or a `Result`, whichever it was given.

    `run(fun, state)` then goes on exactly as the first solve would have or, if another release wrote the file,
    from its point and curvature model. The file holds the bounds, weights, scale and tolerances, but no code: give
    `fun`, its `args` and any `precondition` again.

    Args:
        like: Parameters with the same structure and shapes, such as the start; their values are ignored.
            Needed where they hold more than lists, tuples, dicts, arrays, numbers and strings: a named tuple,
            or an Equinox or Flax model. The state is sharded as they are, on any number of devices. Without
            them it goes back to the devices that it came from, or to one device if those are not all here.
        aux: The same for the auxiliary output. Without it, a custom node there comes back as a dict of its
            children, and any other object as None.

    Raises:
        FileNotFoundError: No save to `path` has finished.
        ValueError: The file is damaged, foreign, from a later release, or does not match `like`.
    """
    try:
        header, entries = (_directory() if Path(path).is_dir() else archive).read(Path(path).resolve())
        if header.get("format") != FORMAT:
            raise ValueError(FOREIGN)
        state = decode(*migrate(header, entries), like, aux)
        return state if header["result"] is None else Result.of(state, jnp.dtype(header["result"]))
    except KeyError as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: it is damaged, and lacks the entry {error}.") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: {error}") from None
