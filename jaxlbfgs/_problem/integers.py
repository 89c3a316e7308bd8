"""Without x64, JAX silently wraps 64-bit integers, such as timestamps, to 32 bits. Refuse those that would change."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxlbfgs._tracing.program import Program
from jaxlbfgs._tracing.structure import structure
from jaxlbfgs._vectors.layout import Layout

# All but one in 2,000 wrapped integers are larger than this, and most indices and counts are smaller.
SUSPICIOUS = 2**20
MOST_DEPTH = 3  # of functions that name other functions. They may name each other.


def _wraps() -> bool:
    return jax.dtypes.canonicalize_dtype(np.int64) != np.int64


def _out_of_range(array: Any) -> int | None:
    if isinstance(array, np.ndarray | np.generic) and array.dtype in (np.int64, np.uint64) and array.size:
        fits, array = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype)), np.asarray(array)
        return next((int(end) for end in (array.min(), array.max()) if not fits.min <= end <= fits.max), None)
    return None


def _refuse(where: str, integer: int) -> ValueError:
    return ValueError(
        f"{where} holds the integer {integer}, which JAX would wrap to 32 bits. "
        "Convert it with .astype(float), or turn on jax_enable_x64."
    )


def check_integer_args(args: Any) -> None:
    for path, leaf in jax.tree_util.tree_leaves_with_path(args) if _wraps() else ():
        if integer := _out_of_range(leaf):
            raise _refuse(f"args{jax.tree_util.keystr(path)}", integer)


def check_carried_integers(name: str, layout: Layout, carried: list[Any]) -> None:
    for position, leaf in zip(layout.carried, carried, strict=True):
        if _wraps() and (integer := _out_of_range(leaf)):
            raise _refuse(name + layout.path(position), integer)


def _numpy_arrays(program: Program) -> list[np.ndarray]:
    arrays = *program.data, *structure(program.code.jaxpr).arrays
    return [np.asarray(array) for array in arrays if isinstance(array, np.ndarray)]


def check_closed_over_integers(objective: Program, fun: Any, trace_again: Callable[[], Program]) -> None:
    """A trace holds only the wrapped integers. Where there are large ones, look for their originals."""
    if not _wraps():
        return
    narrow = [a for a in _numpy_arrays(objective) if a.dtype in (np.int32, np.uint32) and a.size and a.ndim]
    if not any(max(-int(array.min()), int(array.max())) > SUSPICIOUS for array in narrow):
        return
    wide: list[np.ndarray] = []
    with contextlib.suppress(TypeError, ValueError):  # from an empty cell, or a dict whose keys cannot be sorted
        wide += _named_by(fun, MOST_DEPTH)
    # A trace with x64 shows the others. It fails if the dtypes in `fun` agree only without.
    with contextlib.suppress(TypeError, ValueError), jax.enable_x64(True):
        wide += _numpy_arrays(trace_again())
    for array in wide:
        if (integer := _out_of_range(array)) and any(np.array_equal(array.astype(a.dtype), a) for a in narrow):
            raise _refuse("An array that fun closes over", integer)


def _named_by(value: Any, depth: int) -> Iterator[np.ndarray]:
    """The arrays that a function names. One that is jitted keeps JAX's wrapped copy, which any new trace gets too."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, np.ndarray):
            yield leaf
        elif depth and callable(leaf) and inspect.isfunction(function := inspect.unwrap(leaf)):
            names = inspect.getclosurevars(function)
            yield from _named_by([*names.nonlocals.values(), *names.globals.values(), function.__defaults__], depth - 1)
