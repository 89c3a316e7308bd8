"""Immutable dataclasses that are pytrees."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static() -> Any:
    """A field that is part of the tree's structure, so that each value compiles on its own."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
