"""What the containers of a pytree say about their children: their names, and which are meant to be integers."""

import annotationlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jax

from jaxlbfgs._vectors.layout import PyTree

_INTEGER, _FLOAT = re.compile(r"\bu?int(eger|\d*)\b", re.IGNORECASE), re.compile(r"\bfloat", re.IGNORECASE)


def open_node(node: PyTree) -> tuple[list[Any], list[Any], Any]:
    """The key paths, the children and the structure of one level."""
    visits = itertools.count()
    keyed, structure = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(visits) > 0)
    return [path for path, _ in keyed], [child for _, child in keyed], structure


def name_of(path: Any) -> Any:
    """The key, the attribute's name or the index that leads to a child."""
    return next(getattr(path[0], field) for field in ("key", "name", "idx") if hasattr(path[0], field))


def is_integer_field(kind: type, name: Any) -> bool:
    """Whether the class annotates this field as `int`, `tuple[int, ...]`, `Int[Array, "n"]` or the like."""
    for base in kind.__mro__:
        if text := annotationlib.get_annotations(base, format=annotationlib.Format.STRING).get(name):
            return bool(_INTEGER.search(text)) and not _FLOAT.search(text)
    return False


def _is_model_state(kind: type) -> bool:
    """Flax and Equinox keep their counters in containers of their own."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return ("equinox", "State") in bases or (("flax", "Variable") in bases and ("flax", "Param") not in bases)


@functools.lru_cache(maxsize=64)
def declared_integers(tree: Any) -> frozenset[int]:
    """The positions in this structure at which an integer is plainly no unknown."""
    return frozenset(_declared(tree.unflatten(range(tree.num_leaves))))


def _declared(node: PyTree) -> Iterator[int]:
    if type(node) is int:
        return
    paths, children, _ = open_node(node)
    for path, child in zip(paths, children, strict=True):
        is_attribute = isinstance(path[0], jax.tree_util.GetAttrKey)
        if _is_model_state(type(node)) or (is_attribute and is_integer_field(type(node), name_of(path))):
            yield from jax.tree.leaves(child)
        else:
            yield from _declared(child)
