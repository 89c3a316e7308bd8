"""A state as a JSON header and named arrays, and back. `docs/saving.md` is the specification.

Nothing here knows about files, so an archive and a directory hold the same header and names. Nothing in the format
follows the state's Python layout either: the names come from a table, a vector has one entry for each of the
user's leaves whatever its blocks, and `decode` fills in a state that today's `start` has shaped.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method.state import Aux, State
from jaxlbfgs._problem.start import NO_AUX, start
from jaxlbfgs._saving import placement
from jaxlbfgs._saving.describe import Slot, describe, rebuild, rebuild_like
from jaxlbfgs._tracing.program import join, split
from jaxlbfgs._vectors.layout import Layout, Leaf, PyTree, is_key
from jaxlbfgs._vectors.record import record
from jaxlbfgs._vectors.sharding import mesh_of, onto_mesh
from jaxlbfgs._vectors.vector import Vector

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
# The parts that a state has only if an option was given, each with a value that `start` accepts.
OPTIONAL = {
    "box/lower": -math.inf,
    "box/upper": math.inf,
    "box/l1": 0.0,
    "limits/gtol": 0.0,
    "limits/ftol": 0.0,
    "limits/target": 0.0,
}

FOREIGN = "it was not written by jaxlbfgs.save."

Header = dict[str, Any]
Arrays = Mapping[str, Any]
Reader = Callable[[Mapping[str, Any]], Arrays]  # all the entries: with these shardings, or else as NumPy arrays


@record
class LostPreconditioner:
    """Takes the place of the function, which a file cannot hold, until the user gives it again."""

    @property
    def code(self) -> NoReturn:
        self()

    def __call__(self, *_: Vector) -> NoReturn:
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


def encode(state: State) -> tuple[Header, Arrays]:
    """The arrays that are split over devices stay where they are."""
    problem, layout, batch = state.problem, state.problem.layout, np.shape(state.scalars.status)
    shapes, arrays, uniform = layout.shapes, {}, []
    for name, part in _own_parts(state)[0].items():
        if not isinstance(part, Vector):
            part = placement.fetch(part)
            arrays[name] = _reorder(part, np.argsort(_order(layout))) if _is_dense(name, part, problem, batch) else part
        elif all(block.shape == batch for block in part.blocks) and any(block.ndim for block in shapes.blocks):
            uniform.append(name)
            for members, block in zip(layout.blocks, map(placement.fetch, part.blocks), strict=True):
                arrays.update({f"{name}/{i}": block for i in members})
        else:
            arrays.update({f"{name}/{i}": array for i, array in _by_leaf(part, layout, shapes)})

    def slots(prefix: str, data: list[Any]) -> list[Slot]:
        arrays.update({f"{prefix}/{i}": _storable(array) for i, array in enumerate(data) if array.size})
        return [
            Slot(a.shape[len(batch) :], _dtype_name(a), f"{prefix}/{i}", placement.of(a, len(batch), a.ndim))
            for i, a in enumerate(data)
        ]

    def optimised(leaf: Leaf, block: Any) -> Slot:
        sharding = placement.of(block, len(batch), len(batch) + len(leaf.shape), always=True) if leaf.on_mesh else None
        return Slot(leaf.shape, leaf.dtype.name, None, sharding)

    owners = {i: block for members, block in zip(layout.blocks, state.x.blocks, strict=True) for i in members}
    leaves = [optimised(leaf, owners[i]) for i, leaf in enumerate(layout.leaves)]
    carried, aux = slots("carried", problem.carried), slots("aux", state.aux.data)
    header = {
        "method": problem.method,
        "memory": problem.memory,
        "line_search": problem.line_search,
        "scaled": problem.scaled,
        "preconditioned": problem.precondition is not None,
        "options": [name for name in OPTIONAL if name in arrays or f"{name}/0" in arrays],
        "uniform": uniform,
        "trace": 0 if state.trace is None else state.trace.value.shape[-1],
        "x64": any(array.dtype == np.float64 for array in arrays.values()),
        "batch": list(batch),
        "mesh": placement.describe_mesh(mesh_of(state.x.blocks[0])),
        "params": describe(layout.merge(leaves, carried)),
        "aux": describe(join(state.aux.skeleton, aux)),
    }
    return header, arrays


def decode(header: Header, read: Reader, like: PyTree, aux_like: PyTree) -> State:
    if header["x64"] and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError('it holds float64 numbers. First call jax.config.update("jax_enable_x64", True).')
    batch = tuple(header["batch"])
    mesh = placement.find_mesh(header["mesh"]) if like is None else None
    if like is None:
        params = rebuild(header["params"], mesh, "params", "Pass like=params, for instance the start of the solve.")
    else:
        params = rebuild_like(header["params"], like, "like", batch)
    aux = rebuild(header["aux"], mesh) if aux_like is None else rebuild_like(header["aux"], aux_like, "aux", batch)
    (skeleton, aux_slots), slots = split(aux, _is_slot), split(params, _is_slot)[1]
    carried = [slot for slot in slots if slot.entry is not None]

    template = _template(header, params)
    layout, (parts, structure) = template.problem.layout, _own_parts(template)
    shapes = layout.shapes

    def leading(vector: Vector) -> tuple[int, ...]:
        """The axes of the batch, and that of a history's rows."""
        return *batch, *vector.blocks[0].shape[: max(vector.blocks[0].ndim - shapes.blocks[0].ndim, 0)]

    shardings = {slot.entry: placement.behind(slot.sharding, len(batch)) for slot in (*carried, *aux_slots)}
    for name, part in parts.items():
        if isinstance(part, Vector) and name not in header["uniform"]:
            for i, slot in enumerate(slot for slot in slots if slot.entry is None):
                if layout.leaves[i].on_mesh:
                    shardings[f"{name}/{i}"] = placement.behind(slot.sharding, len(leading(part)))
    arrays = read({name: sharding for name, sharding in shardings.items() if sharding is not None})

    def entry(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        if arrays[name].shape != shape:
            raise ValueError(f"its entry {name!r} has shape {arrays[name].shape} in place of {shape}.")
        return arrays[name] if arrays[name].dtype == dtype else arrays[name].astype(dtype)

    def own(name: str, like: Any) -> Any:
        if not isinstance(like, Vector):
            array = entry(name, (*batch, *like.shape), like.dtype)
            return _reorder(array, _order(layout)) if _is_dense(name, array, template.problem, batch) else array
        if name in header["uniform"]:
            return Vector(entry(f"{name}/{members[0]}", batch, like.dtype) for members in layout.blocks)
        front = leading(like)
        leaves = [entry(f"{name}/{i}", (*front, *_real_shape(a)), like.dtype) for i, a in enumerate(layout.leaves)]
        return _to_blocks(leaves, layout, front)

    def stored(slots: list[Slot]) -> list[Any]:
        return [_restored(arrays, slot, (*batch, *slot.shape)) for slot in slots]

    state = structure.unflatten(itertools.starmap(own, parts.items()))
    precondition = LostPreconditioner() if header["preconditioned"] else None
    state = _with_users_parts(state, stored(carried), Aux(skeleton, stored(aux_slots)), precondition)
    state = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), state)
    return onto_mesh(state, jax.tree.leaves(state))


def _is_slot(leaf: Any) -> bool:
    return isinstance(leaf, Slot)


def _template(header: Header, params: PyTree) -> State:
    """The shapes of a state with the saved options. The options' values come from the file afterwards."""
    lower, upper, l1, gtol, ftol, target = (
        value if name in header["options"] else None for name, value in OPTIONAL.items()
    )
    begin = functools.partial(
        start,
        method=header["method"],
        memory=header["memory"],
        line_search=header["line_search"],
        bounds=(lower, upper),
        l1=l1,
        scale=1.0 if header["scaled"] else None,
        gtol=gtol,
        ftol=ftol,
        target=target,
        trace=header["trace"],
    )

    def abstract(slot: Slot) -> jax.ShapeDtypeStruct:
        if slot.entry is not None:  # Only the place of a carried array matters, and a boolean one is always carried.
            return jax.ShapeDtypeStruct(slot.shape, bool)
        return jax.ShapeDtypeStruct(slot.shape, jnp.dtype(slot.dtype), sharding=slot.sharding)

    skeleton, slots = split(params, _is_slot)
    return jax.eval_shape(lambda leaves: begin(join(skeleton, leaves)), list(map(abstract, slots)))


def _real_shape(leaf: Leaf) -> tuple[int, ...]:
    return (*leaf.shape, 2) if leaf.is_complex else leaf.shape


def _by_leaf(vector: Vector, layout: Layout, shapes: Vector) -> Iterator[tuple[int, Any]]:
    """Each leaf's number and its part of `vector`, in its own shape."""
    for members, block, shape in zip(layout.blocks, vector.blocks, shapes.blocks, strict=True):
        block, front, end = placement.fetch(block), block.shape[: block.ndim - shape.ndim], 0
        for i in members:
            leaf = layout.leaves[i]
            end += leaf.size
            yield i, block if leaf.on_mesh else block[..., end - leaf.size : end].reshape(front + _real_shape(leaf))


def _to_blocks(leaves: list[Any], layout: Layout, front: tuple[int, ...]) -> Vector:
    def block(members: tuple[int, ...]) -> Any:
        if layout.leaves[members[0]].on_mesh:
            return leaves[members[0]]
        parts = [leaves[i].reshape(*front, layout.leaves[i].size) for i in members]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)  # A whole history is not copied.

    return Vector(map(block, layout.blocks))


def _is_dense(name: str, array: Any, problem: Any, batch: tuple[int, ...]) -> bool:
    """Whether this is a matrix over the unknowns, which the state orders by block and the file by leaf."""
    return problem.memory is None and name.startswith("model/") and array.ndim == len(batch) + 2


def _order(layout: Layout) -> np.ndarray:
    """For each unknown in the order of the blocks, its number in the order of the leaves."""
    ends = np.cumsum([leaf.size for leaf in layout.leaves])
    members = itertools.chain.from_iterable(layout.blocks)
    return np.concatenate([np.arange(ends[i] - layout.leaves[i].size, ends[i]) for i in members])


def _reorder(matrix: Any, order: np.ndarray) -> Any:
    return matrix if (np.diff(order) > 0).all() else matrix[..., order, :][..., order]


def _dtype_name(array: Any) -> str:
    return f"key:{jax.random.key_impl(array)}" if is_key(array) else array.dtype.name


def _storable(array: Any) -> Any:
    """NumPy's files know neither random keys nor JAX's further dtypes, such as bfloat16. Their bits are kept."""
    array = placement.fetch(jax.random.key_data(array) if is_key(array) else array)
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")


def _restored(arrays: Arrays, slot: Slot, shape: tuple[int, ...]) -> Any:
    """An empty array has no entry."""
    assert slot.entry is not None
    array: Any
    if slot.dtype.startswith("key:"):
        impl = slot.dtype.removeprefix("key:")
        if not math.prod(shape):
            return jax.random.split(jax.random.key(0, impl=impl), shape)
        array = jax.random.wrap_key_data(arrays[slot.entry], impl=impl)
    else:
        dtype = jnp.dtype(slot.dtype)
        array = arrays[slot.entry].view(dtype) if math.prod(shape) else np.zeros(shape, dtype)
    if array.shape != shape:
        raise ValueError(f"its entry {slot.entry!r} has shape {array.shape} in place of {shape}.")
    return array
