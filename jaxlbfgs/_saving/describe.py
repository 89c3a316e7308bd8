"""Describe the user's pytrees in JSON, and build them again. `docs/saving.md` lists the forms."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlbfgs._saving import placement
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.nodes import open_node

Node = dict[str, Any]

_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict, "ordered_dict": OrderedDict}


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for an array in a tree."""

    shape: tuple[int, ...]
    dtype: str
    entry: str | None = None  # its name in the file, or None for an optimised leaf, which is part of `x`
    sharding: Any = None  # or None, for an array that every device holds whole


def _is_plain(value: Any) -> bool:
    return type(value) in (bool, int, float, str)


def _is_leaf(tree: PyTree) -> bool:
    return jax.tree_util.all_leaves([tree])


def describe(tree: PyTree) -> Node:
    """`tree` has a `Slot` in place of each array."""
    if tree is None or _is_plain(tree):
        return {"kind": "constant", "value": tree}
    if isinstance(tree, Slot):
        spec = placement.describe_spec(tree.sharding)
        return {"kind": "array", "shape": list(tree.shape), "dtype": tree.dtype, "entry": tree.entry, "spec": spec}
    if _is_leaf(tree):
        return {"kind": "object", "type": type(tree).__name__}
    paths, children, _ = open_node(tree)
    node: Node = {"kind": "custom", "type": type(tree).__name__, "children": list(map(describe, children))}
    node["keys"] = [jax.tree_util.keystr(path, simple=True) for path in paths]
    if type(tree) in (list, tuple):
        return {"kind": type(tree).__name__, "children": node["children"]}
    if type(tree) in (dict, OrderedDict) and all(map(_is_plain, tree)):
        kind = "dict" if type(tree) is dict else "ordered_dict"
        return {"kind": kind, "keys": [path[0].key for path in paths], "children": node["children"]}
    return node


def rebuild(node: Node, mesh: Any, path: str = "", remedy: str | None = None) -> PyTree:
    """The tree of slots that `node` describes, split as they were if there is a `mesh`.

    What JSON could not hold raises, with `remedy` in the message. Without a remedy, a custom node becomes a dict
    of its children, and any other object None.
    """
    kind = node["kind"]
    if kind == "constant":
        return node["value"]
    if kind == "array":
        return Slot(tuple(node["shape"]), node["dtype"], node["entry"], placement.on(mesh, node["spec"]))
    if kind in ("custom", "object") and remedy is not None:
        raise ValueError(f"{path} is a {node['type']}, which the file cannot rebuild by itself. {remedy}")
    if kind == "object":
        return None
    keys = node.get("keys", range(len(node["children"])))
    children = [
        rebuild(child, mesh, f"{path}[{key!r}]", remedy) for key, child in zip(keys, node["children"], strict=True)
    ]
    return _CONTAINERS.get(kind, dict)(zip(keys, children, strict=True) if "keys" in node else children)


def rebuild_like(node: Node, like: PyTree, path: str, batch: tuple[int, ...]) -> PyTree:
    """The same, with the containers, objects and shardings of `like`, which must match the description."""
    if mismatch := next(_mismatches(node, like, batch), None):
        raise ValueError(f"{path} {mismatch}.")
    if node["kind"] == "object":
        return like
    if node["kind"] == "array":
        sharding = placement.of(like, np.ndim(like) - len(node["shape"]), np.ndim(like), node["spec"] is not None)
        return dataclasses.replace(rebuild(node, None), sharding=sharding)
    if "children" not in node:
        return rebuild(node, None)
    paths, children, structure = open_node(like)
    parts = zip(node["children"], children, paths, strict=True)
    return structure.unflatten([rebuild_like(n, c, path + jax.tree_util.keystr(p), batch) for n, c, p in parts])


def _mismatches(node: Node, like: PyTree, batch: tuple[int, ...]) -> Iterator[str]:
    """How the top level of `like` differs from `node`. Values and dtypes come from the file, so they may."""
    is_numeric = _is_leaf(like) and (hasattr(like, "shape") or isinstance(like, int | float | complex))
    saved = node.get("type", node["kind"]) if node["kind"] != "constant" else repr(node["value"])
    if "children" in node:
        fits = like is not None and not _is_leaf(like)
    elif node["kind"] == "array":
        fits = is_numeric
    else:  # An array of strings has a shape too, and so has a dtype.
        fits = (like is None or _is_leaf(like)) and (not hasattr(like, "shape") or type(like).__name__ == saved)
    if not fits:
        yield f"is of type {type(like).__name__}, but the file has {saved} there"
    if node["kind"] == "array" and np.shape(like) not in (tuple(node["shape"]), (*batch, *node["shape"])):
        yield f"has shape {np.shape(like)}, but the file has {tuple(node['shape'])}"
    if "children" in node:
        keys = [jax.tree_util.keystr(path, simple=True) for path in open_node(like)[0]]
        saved_keys = [str(key) for key in node.get("keys", range(len(node["children"])))]
        if keys != saved_keys:
            yield f"has the children {keys}, but the file has {saved_keys}"
