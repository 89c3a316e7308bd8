"""A state as a JSON header and named arrays, and back. `docs/saving.md` is the specification.

The *promised* entries have a meaning outside the method, and fixed names. Every other array of the state is *private*:
it is named after its path, and read back only by a release with the same stamp. Any other release takes the private
arrays of a first state in their place. So the method's own fields can change without an edit here.
"""

import dataclasses
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method.state import Aux, State
from jaxlbfgs._problem.start import NO_AUX, start
from jaxlbfgs._saving import entries, placement
from jaxlbfgs._saving.describe import Slot, describe, rebuild, rebuild_like
from jaxlbfgs._saving.entries import Arrays, Header, Reader
from jaxlbfgs._tracing.program import join, split
from jaxlbfgs._vectors.layout import Leaf, PyTree
from jaxlbfgs._vectors.leaves import as_option
from jaxlbfgs._vectors.record import record
from jaxlbfgs._vectors.sharding import mesh_of, onto_mesh
from jaxlbfgs._vectors.vector import Vector
from jaxlbfgs._version import __version__

# From a path in the state to its name in the file, which is fixed for all releases.
PROMISED = {
    "x": "x",
    "g": "gradient",
    "trial": "trial",
    "units": "model/units",
    "scalars/value": "value",
    "scalars/gradient_norm": "gradient_norm",
    "scalars/status": "status",
    "scalars/iterations": "iterations",
    "scalars/evaluations": "evaluations",
    "scalars/non_finite": "non_finite",
    "problem/first_iteration": "first_iteration",
    "problem/limits/max_iterations": "limits/max_iterations",
    "problem/limits/max_evaluations": "limits/max_evaluations",
    "problem/limits/max_line_search": "limits/max_line_search",
}
PROMISED_WHOLE = ("model/", "trace/")  # Everything below these paths, under the same name.
# Promised where the option was given: its path, its name, and a value that `start` accepts. The last word of the
# name is the option's keyword.
OPTIONS = (
    ("problem/box/lower", "box/lower", -math.inf),
    ("problem/box/upper", "box/upper", math.inf),
    ("problem/box/l1", "box/l1", 0.0),
    ("problem/typical", "scale", 1.0),
    ("problem/max_step", "max_step", 1.0),
    ("problem/limits/gtol", "limits/gtol", 0.0),
    ("problem/limits/ftol", "limits/ftol", 0.0),
    ("problem/limits/target", "limits/target", 0.0),
)
PRIVATE = "private/"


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


def _with_users_parts(state: State, carried: list[Any], aux: Aux, precondition: Any, given: Any) -> State:
    problem = dataclasses.replace(state.problem, carried=carried, precondition=precondition, given=given)
    return dataclasses.replace(state, problem=problem, aux=aux)


def _own_parts(state: State) -> tuple[dict[str, Any], Any]:
    """The solver's own arrays and vectors by name, and the structure that puts them together again."""
    names = PROMISED | {path: name for path, name, _ in OPTIONS if name != "scale" or state.problem.scaled}

    def name(keys: Any) -> str:
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        return path if path.startswith(PROMISED_WHOLE) else names.get(path, PRIVATE + path)

    bare = _with_users_parts(state, [], NO_AUX, None, None)
    keyed, structure = jax.tree.flatten_with_path(bare, is_leaf=lambda node: isinstance(node, Vector))
    return {name(keys): part for keys, part in keyed}, structure


def _private(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if name.startswith(PRIVATE)}


def _stamp(parts: dict[str, Any]) -> dict[str, Any]:
    """The release counts too, since a field can keep its name and change its meaning."""
    return {"release": __version__, "names": sorted(_private(parts))}


def _is_dense(name: str, array: Any, header: Header) -> bool:
    """Whether this is a matrix over the unknowns, which the state orders by block and the file by leaf."""
    return header["memory"] is None and name.startswith("model/") and array.ndim == len(header["batch"]) + 2


def encode(state: State) -> tuple[Header, Arrays]:
    """The arrays that are split over devices stay where they are."""
    problem, layout, batch = state.problem, state.problem.layout, np.shape(state.scalars.status)
    parts, shapes, arrays = _own_parts(state)[0], layout.shapes, {}
    header: Header = {
        "method": problem.method,
        "memory": problem.memory,
        "line_search": problem.line_search,
        "preconditioned": problem.precondition is not None,
        "options": [name for _, name, _ in OPTIONS if name in parts],
        "trace": 0 if state.trace is None else state.trace.value.shape[-1],
        "uniform": [],
        "batch": list(batch),
        "mesh": placement.describe_mesh(mesh_of(state.x.blocks[0])),
        "private": _stamp(parts),
    }
    for name, part in parts.items():
        part = jax.tree.map(entries.widened, part)
        if not isinstance(part, Vector):
            part = placement.fetch(part)
            is_dense = _is_dense(name, part, header)
            arrays[name] = entries.reorder(part, np.argsort(entries.leaf_order(layout))) if is_dense else part
        elif all(block.shape == batch for block in part.blocks) and any(block.ndim for block in shapes.blocks):
            header["uniform"].append(name)
            for members, block in zip(layout.blocks, map(placement.fetch, part.blocks), strict=True):
                arrays.update({f"{name}/{i}": block for i in members})
        else:
            arrays.update({f"{name}/{i}": array for i, array in entries.by_leaf(part, layout, shapes)})

    def slots(prefix: str, data: list[Any]) -> list[Slot]:
        arrays.update({f"{prefix}/{i}": entries.storable(array) for i, array in enumerate(data) if array.size})
        return [
            Slot(a.shape[len(batch) :], entries.dtype_name(a), f"{prefix}/{i}", placement.of(a, len(batch), a.ndim))
            for i, a in enumerate(data)
        ]

    def optimised(leaf: Leaf, block: Any) -> Slot:
        sharding = placement.of(block, len(batch), len(batch) + len(leaf.shape), always=True) if leaf.on_mesh else None
        return Slot(leaf.shape, leaf.dtype.name, None, sharding)

    owners = {i: block for members, block in zip(layout.blocks, state.x.blocks, strict=True) for i in members}
    leaves = [optimised(leaf, owners[i]) for i, leaf in enumerate(layout.leaves)]
    header["params"] = describe(layout.merge(leaves, slots("carried", problem.carried)))
    header["aux"] = describe(join(state.aux.skeleton, slots("aux", state.aux.data)))
    if problem.given is not None:
        given = {name: slots(f"given/{name}", values) for name, values in problem.given.items()}
        header["fixed"] = {"leaves": list(layout.fixed), "given": describe(given)}
    header["x64"] = state.scalars.value.dtype == np.float64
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
    optimised, carried = [s for s in slots if s.entry is None], [s for s in slots if s.entry is not None]

    given = rebuild(header["fixed"]["given"], mesh) if "fixed" in header else None

    template = _template(header, params)
    layout, (parts, structure) = template.problem.layout, _own_parts(template)
    is_own = header["private"] == _stamp(parts)
    wanted = {name: part for name, part in parts.items() if is_own or not name.startswith(PRIVATE)}
    shapes = layout.shapes

    def leading(vector: Vector) -> tuple[int, ...]:
        """The axes of the batch, and that of a history's rows."""
        return *batch, *vector.blocks[0].shape[: max(vector.blocks[0].ndim - shapes.blocks[0].ndim, 0)]

    shardings: dict[Any, Any] = {
        slot.entry: placement.behind(slot.sharding, len(batch))
        for slot in (*carried, *aux_slots, *jax.tree.leaves(given))
        if math.prod((*batch, *slot.shape))
    }
    for name, part in wanted.items():
        if not isinstance(part, Vector):
            shardings[name] = None
            continue
        for i, (leaf, slot) in enumerate(zip(layout.leaves, optimised, strict=True)):
            is_split = leaf.on_mesh and name not in header["uniform"]
            shardings[f"{name}/{i}"] = placement.behind(slot.sharding, len(leading(part))) if is_split else None
    arrays = read(shardings)

    def entry(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        array = entries.checked(name, arrays[name], shape)
        return array if array.dtype == dtype else array.astype(dtype)

    def own(name: str, like: Any) -> Any:
        if not isinstance(like, Vector):
            array = entry(name, (*batch, *like.shape), like.dtype)
            return entries.reorder(array, entries.leaf_order(layout)) if _is_dense(name, array, header) else array
        if name in header["uniform"]:
            return Vector(entry(f"{name}/{members[0]}", batch, like.dtype) for members in layout.blocks)
        front, sizes = leading(like), map(entries.real_shape, layout.leaves)
        leaves = [entry(f"{name}/{i}", (*front, *shape), like.dtype) for i, shape in enumerate(sizes)]
        return entries.to_blocks(leaves, layout, front)

    def stored(slots: list[Slot]) -> list[Any]:
        return [entries.restored(arrays, slot, (*batch, *slot.shape)) for slot in slots]

    found = {name: own(name, part) for name, part in wanted.items()}
    if not is_own:
        found |= _fresh_private_parts(header, template, found["x"], found.get("scale"))
    state = structure.unflatten(found[name] for name in parts)
    precondition = LostPreconditioner() if header["preconditioned"] else None
    given = given and {name: stored(slots) for name, slots in given.items()}
    state = _with_users_parts(state, stored(carried), Aux(skeleton, stored(aux_slots)), precondition, given)
    state = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), state)
    return onto_mesh(state, jax.tree.leaves(state))


def _is_slot(leaf: Any) -> bool:
    return isinstance(leaf, Slot)


def _first_state(header: Header, params: PyTree, **given: Any) -> State:
    """A state with the saved options. Those that are not `given` have stand-in values."""
    options: Any = {name.split("/")[-1]: value for _, name, value in OPTIONS if name in header["options"]} | given
    options["bounds"] = options.pop("lower", None), options.pop("upper", None)
    if "fixed" in header:  # Single entries are held by the saved bounds.
        (flat, tree), whole = jax.tree.flatten(params), set(header["fixed"]["leaves"])
        options["fixed"] = jax.tree.unflatten(tree, [position in whole for position in range(len(flat))])
    return start(params, **options, **{name: header[name] for name in ("method", "memory", "line_search", "trace")})


def _template(header: Header, params: PyTree) -> State:
    """The shapes of the saved state, for `params` with a `Slot` in place of each array."""

    def abstract(slot: Slot) -> jax.ShapeDtypeStruct:
        is_fixed_float = "fixed" in header and slot.dtype.startswith(("float", "bfloat", "complex"))
        if slot.entry is not None and not is_fixed_float:  # Only its place matters, and a boolean is always carried.
            return jax.ShapeDtypeStruct(slot.shape, bool)
        return jax.ShapeDtypeStruct(slot.shape, jnp.dtype(slot.dtype), sharding=slot.sharding)

    skeleton, slots = split(params, _is_slot)
    return jax.eval_shape(lambda leaves: _first_state(header, join(skeleton, leaves)), list(map(abstract, slots)))


def _fresh_private_parts(header: Header, template: State, x: Vector, scale: Vector | None) -> dict[str, Any]:
    """Those of a solve that starts at `x`. Its first evaluation keeps the model and the counts that it finds."""
    layout = template.problem.layout

    def fresh(x: Vector, scale: Vector | None) -> dict[str, Any]:
        params = layout.merge(layout.unpack(x), [np.False_] * len(layout.carried))
        state = _first_state(header, params, scale=None if scale is None else as_option(scale, layout))
        return _private(_own_parts(state)[0])

    for _ in header["batch"]:
        fresh = jax.vmap(fresh)
    return jax.jit(fresh)(x, scale)
