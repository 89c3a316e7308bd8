"""A state as a JSON header and named arrays, and back. `docs/file-format.md` is the specification.

Nothing here knows about files, so another store can hold the same header and names. Nothing in the format
follows the state's Python layout either: the names come from a table, vectors are in the order of the user's
leaves whatever their blocks, and `decode` fills in a state that today's `start` has shaped.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._describe import Slot, describe, rebuild, rebuild_like
from jaxlbfgs._layout import Layout, PyTree, is_key
from jaxlbfgs._program import join, split
from jaxlbfgs._record import record
from jaxlbfgs._start import NO_AUX, start
from jaxlbfgs._state import Aux, State
from jaxlbfgs._vector import Vector

# From the start of an attribute's path in the state to the start of its name in the file; the first match
# counts. The names are fixed for all releases, so a field that moves or is renamed needs a line here.
NAMES = {
    "g": "gradient",
    "problem/box/": "box/",
    "problem/limits/": "limits/",
    "problem/": "start/",
    "scalars/search/": "line_search/",
    "scalars/watch/": "stopping/",
    "scalars/": "",
}
PER_LEAF = "_per_leaf"  # ends the name of a vector that holds one number for each leaf

Header = dict[str, Any]


@record
class LostPreconditioner:
    """Takes the place of the function, which a file cannot hold, until the user gives it again."""

    def __call__(self, vector: Vector) -> NoReturn:
        raise ValueError(
            "This state was saved from a solve with a preconditioner, which is not in the file. "
            "Give it again: run(fun, state, precondition=...), or init(state, precondition=...)."
        )


def _name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    for old, new in NAMES.items():
        if name == old or (old.endswith("/") and name.startswith(old)):
            return new + name.removeprefix(old)
    return name


def _with_users_parts(state: State, carried: list[Any], aux: Aux, precondition: Any) -> State:
    problem = dataclasses.replace(state.problem, carried=carried, precondition=precondition)
    return dataclasses.replace(state, problem=problem, aux=aux)


def _own_parts(state: State) -> tuple[dict[str, Any], Any]:
    """The solver's own arrays and vectors by name, and the structure that puts them together again."""
    bare = _with_users_parts(state, [], NO_AUX, None)
    keyed, structure = jax.tree.flatten_with_path(bare, is_leaf=lambda node: isinstance(node, Vector))
    return {_name(path): part for path, part in keyed}, structure


def encode(state: State) -> tuple[Header, dict[str, np.ndarray]]:
    problem, layout, batch = state.problem, state.problem.layout, np.shape(state.done)
    arrays = {}
    for name, part in _own_parts(state)[0].items():
        if not isinstance(part, Vector):
            arrays[name] = np.asarray(part)
        elif all(block.shape == batch for block in part.blocks) and any(b.ndim for b in layout.shapes.blocks):
            owners = sorted((i, number) for number, block in enumerate(layout.blocks) for i in block)
            arrays[name + PER_LEAF] = np.stack([part.blocks[number] for _, number in owners], axis=-1)
        else:
            arrays[name] = _flatten(part, layout)

    def slots(prefix: str, data: list[Any]) -> list[Slot]:
        arrays.update({f"{prefix}/{i}": _storable(array) for i, array in enumerate(data)})
        return [Slot(a.shape[len(batch) :], _dtype_name(a), f"{prefix}/{i}") for i, a in enumerate(data)]

    optimised = [Slot(leaf.shape, leaf.dtype.name) for leaf in layout.leaves]
    header = {
        "method": problem.method,
        "memory": problem.memory,
        "line_search": problem.line_search,
        "scaled": problem.scaled,
        "preconditioned": problem.precondition is not None,
        "x64": any(array.dtype == np.float64 for array in arrays.values()),
        "batch": list(batch),
        "params": describe(layout.merge(optimised, slots("carried", problem.carried))),
        "aux": describe(join(state.aux.skeleton, slots("aux", state.aux.data))),
    }
    return header, arrays


def decode(header: Header, arrays: Mapping[str, np.ndarray], like: PyTree, aux_like: PyTree) -> State:
    if header["x64"] and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError('it holds float64 numbers. First call jax.config.update("jax_enable_x64", True).')
    batch = tuple(header["batch"])
    if like is None:
        params = rebuild(header["params"], "params", "Pass like=params, for instance the start of the solve.")
    else:
        params = rebuild_like(header["params"], like, "like", batch)
    if aux_like is None:
        aux = rebuild(header["aux"], "aux", None)
    else:
        aux = rebuild_like(header["aux"], aux_like, "aux", batch)

    template = _template(header, arrays, params)
    layout = template.problem.layout
    shapes, structure = _own_parts(template)
    state = structure.unflatten([_read(arrays, name, part, layout, batch) for name, part in shapes.items()])

    def stored(slots: list[Slot]) -> list[Any]:
        return [_restored(arrays[slot.entry], slot.dtype) for slot in slots if slot.entry is not None]

    skeleton, aux_slots = split(aux, _is_slot)
    precondition = LostPreconditioner() if header["preconditioned"] else None
    carried = stored(split(params, _is_slot)[1])
    return jax.device_put(_with_users_parts(state, carried, Aux(skeleton, stored(aux_slots)), precondition))


def _is_slot(leaf: Any) -> bool:
    return isinstance(leaf, Slot)


def _template(header: Header, arrays: Mapping[str, np.ndarray], params: PyTree) -> State:
    """The shapes of a state with the saved options. The options' values come from the file afterwards."""

    def given(name: str, value: Any) -> Any:
        return value if name in arrays or name + PER_LEAF in arrays else None

    skeleton, slots = split(params, _is_slot)
    begin = functools.partial(
        start,
        method=header["method"],
        memory=header["memory"],
        line_search=header["line_search"],
        bounds=(given("box/lower", -math.inf), given("box/upper", math.inf)),
        l1=given("box/l1", 0.0),
        scale=1.0 if header["scaled"] else None,
        gtol=given("limits/gtol", 0.0),
        ftol=given("limits/ftol", 0.0),
        target=given("limits/target", 0.0),
        trace=arrays["trace/value"].shape[-1] if "trace/value" in arrays else 0,
    )
    # Only the place of a carried array matters, and a boolean one is always carried.
    leaves = [jax.ShapeDtypeStruct(slot.shape, bool if slot.entry else jnp.dtype(slot.dtype)) for slot in slots]
    return jax.eval_shape(lambda leaves: begin(join(skeleton, leaves)), leaves)


def _read(arrays: Mapping[str, np.ndarray], name: str, like: Any, layout: Layout, batch: tuple[int, ...]) -> Any:
    def checked(name: str, *shape: int) -> np.ndarray:
        if arrays[name].shape != (*batch, *shape):
            raise ValueError(f"its entry {name!r} has shape {arrays[name].shape} in place of {(*batch, *shape)}.")
        return arrays[name].astype(like.dtype, copy=False)

    if not isinstance(like, Vector):
        return checked(name, *like.shape)
    if name + PER_LEAF in arrays:
        values = checked(name + PER_LEAF, len(layout.leaves))
        return Vector(values[..., block[0]] for block in layout.blocks)
    flat = checked(name, *like.blocks[0].shape[:-1], layout.size)
    parts = _split(flat, [leaf.size for leaf in layout.leaves])
    return Vector(_concatenate([parts[i] for i in block]) for block in layout.blocks)


def _flatten(vector: Vector, layout: Layout) -> np.ndarray:
    """All the unknowns along the last axis, leaf after leaf."""
    parts: dict[int, np.ndarray] = {}
    for members, block, shape in zip(layout.blocks, vector.blocks, layout.shapes.blocks, strict=True):
        flat = np.asarray(block).reshape(*block.shape[: block.ndim - shape.ndim], shape.size)
        parts.update(zip(members, _split(flat, [layout.leaves[i].size for i in members]), strict=True))
    return _concatenate([parts[i] for i in sorted(parts)])


def _split(array: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return np.split(array, np.cumsum(sizes)[:-1], axis=-1)


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    """A single part, which may be a whole history, is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _dtype_name(array: Any) -> str:
    return f"key:{jax.random.key_impl(array)}" if is_key(array) else array.dtype.name


def _storable(array: Any) -> np.ndarray:
    """NumPy's files know neither random keys nor JAX's further dtypes, such as bfloat16. Their bits are kept."""
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")


def _restored(array: np.ndarray, dtype: str) -> Any:
    if dtype.startswith("key:"):
        return jax.random.wrap_key_data(array, impl=dtype.removeprefix("key:"))
    return array.view(jnp.dtype(dtype))
