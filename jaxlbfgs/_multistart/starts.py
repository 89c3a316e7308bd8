"""The starts of `multistart`: read from the user's tree, or spread over the bounds."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlbfgs._method.state import State
from jaxlbfgs._problem.result import Result
from jaxlbfgs._vectors.layout import Layout, PyTree, is_array, is_key, snapshot
from jaxlbfgs._vectors.leaves import is_foreign_array, is_traced, split_params
from jaxlbfgs._vectors.sharding import varying


class Starts(NamedTuple):
    """The arrays that `split_params` gives, each with a leading axis."""

    leaves: list[Any]
    carried: list[Any]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.leaves[0])


def read_starts(starts: PyTree, fixed: PyTree) -> tuple[Layout, Starts]:
    """The layout of one start, and the arrays of all."""
    if isinstance(starts, Result | State):
        raise TypeError(f"starts is a {type(starts).__name__}. Pass its params, with a leading axis of starts.")
    if isinstance(starts, numbers.Integral):
        raise TypeError(f"starts must be points. For {starts} in the bounds, pass one point and samples={starts}.")
    if _is_list_of_vectors(starts):
        raise ValueError(
            f"starts is a list of {len(starts)} arrays, which has two readings. If each is one point, pass "
            "jnp.stack(starts). If each holds the starts of one parameter, pass tuple(starts)."
        )
    flat, tree = jax.tree.flatten(starts, is_leaf=_is_list_of_numbers)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(starts, _is_list_of_numbers)]
    first = None
    for i, path in enumerate(paths):
        flat[i] = leaf = _as_array(flat[i], path)
        if isinstance(leaf, float | complex) or (is_array(leaf) and not leaf.ndim):
            raise ValueError(
                f"starts{path} is a scalar, but needs a leading axis with one entry for each start. To join a list "
                "of points, use jax.tree.map(lambda *leaves: jnp.array(leaves), *points)."
            )
        if is_array(leaf):
            first = i if first is None else first
            if len(leaf) != len(flat[first]):
                raise ValueError(
                    f"starts{path} has a leading axis of {len(leaf)}, but starts{paths[first]} has one of "
                    f"{len(flat[first])}. Every array needs one entry for each start."
                )
    if first is None or not len(flat[first]):
        raise ValueError("starts holds no start. It must be like params, with a leading axis on every array.")
    layout, _, _ = split_params(jax.tree.unflatten(tree, map(_example, flat)), apart=varying(flat), fixed=fixed)
    leaves = [flat[leaf.position].astype(leaf.dtype) for leaf in layout.leaves]  # which copies a NumPy array
    return layout, Starts(leaves, [snapshot(flat[position]) for position in layout.carried])


def read_point(point: PyTree, fixed: PyTree) -> tuple[Layout, Starts]:
    """The same for a single point, read as `run` reads it."""
    if isinstance(point, Result | State):
        raise TypeError(f"starts is a {type(point).__name__}. With samples, pass one point, such as its params.")
    layout, leaves, carried = split_params(point, fixed=fixed)
    return layout, jax.tree.map(lambda array: array[None], Starts(leaves, carried))


def _is_list_of_numbers(node: Any) -> bool:
    """A list, or a list of lists, of plain numbers. As a tree, it could have no leading axis."""

    def is_row(part: Any) -> bool:
        return isinstance(part, numbers.Number) or (type(part) in (list, tuple) and all(map(is_row, part)))

    return type(node) is list and bool(node) and is_row(node)


def _is_list_of_vectors(starts: PyTree) -> bool:
    """As a tree, a list of points would be read transposed, and `x[0]` in the objective would not notice."""
    if type(starts) is not list or len(starts) < 2 or not all(map(is_array, starts)):
        return False
    return all(part.ndim == 1 and part.shape == starts[0].shape for part in starts)


def _as_array(leaf: Any, path: str) -> Any:
    try:
        return np.asarray(leaf) if is_foreign_array(leaf) or _is_list_of_numbers(leaf) else leaf
    except ValueError as error:
        raise ValueError(f"starts{path} is a list whose rows differ in length.") from error


def _example(leaf: Any) -> Any:
    """One row's shape and dtype, on no mesh."""
    if is_key(leaf):
        return leaf[0]
    return np.zeros(leaf.shape[1:], leaf.dtype) if is_array(leaf) else leaf


def sample_starts(given: State, samples: int, key: Any) -> Starts:
    """Points that fill the bounds of `given` evenly. An unknown without two finite bounds keeps its value."""
    if not (is_key(key) or (is_array(key) and key.dtype == np.uint32)):
        raise TypeError(f"samples needs a key, such as key=jax.random.key(0), not {key!r}.")
    box = given.problem.box
    if box.lower is None or box.upper is None:
        raise ValueError("samples are drawn between the bounds, so pass bounds=(lower, upper) with both sides.")
    starts, has_room = _sample(given, key, samples)
    if not is_traced(has_room) and not has_room:
        raise ValueError("samples are drawn between the bounds, but no unknown has two finite bounds.")
    return starts


@functools.partial(jax.jit, static_argnums=2)
def _sample(given: State, key: jax.Array, samples: int) -> tuple[Starts, jax.Array]:
    x, problem = given.x, given.problem
    lower, upper = ((x.full(0) + side).ravel() for side in (problem.box.lower, problem.box.upper))
    bounded = jnp.isfinite(lower) & jnp.isfinite(upper)

    def start(fraction: jax.Array) -> Starts:
        point = jnp.where(bounded, jnp.clip((1 - fraction) * lower + fraction * upper, lower, upper), x.ravel())
        return Starts(problem.layout.unpack(x.unravel(point)), problem.carried)

    axis = jnp.cumsum(bounded) - 1  # The first axes of the sequence are the most even.
    return jax.vmap(start)(halton(key, samples, x.size, x.dtype)[:, axis]), bounded.any()


def halton(key: jax.Array, count: int, size: int, dtype: Any) -> jax.Array:
    """A randomised Halton sequence in the unit cube: each axis writes the point's index in a prime base, mirrored.

    Each digit goes through a random linear map (Matousek, 1998). Otherwise the axes with large bases, where the
    points have one digit, would all rise together. Within its last digit a point lies anywhere.
    """
    bases = _primes(size)[None, :]
    digits_key, rest_key = jax.random.split(key)

    def add_digit(place: jax.Array, point: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        index, low, cell, cells = point
        factor, shift = jax.random.bits(jax.random.fold_in(digits_key, place), (2, 1, size), np.uint32)
        digit = ((1 + factor % (bases - 1)) * (index % bases) + shift % bases) % bases
        needed = cells < count  # to tell the points apart
        cell = jnp.where(needed, cell / bases.astype(dtype), cell)
        return index // bases, low + jnp.where(needed, digit.astype(dtype) * cell, 0), cell, cells * bases.astype(dtype)

    index, ones = lax.broadcasted_iota(np.uint32, (count, size), 0), jnp.ones((1, size), dtype)
    first = index, jnp.zeros((count, size), dtype), ones, ones
    _, low, cell, _ = lax.fori_loop(0, math.ceil(math.log2(count)), add_digit, first)
    return low + cell * jax.random.uniform(rest_key, (count, size), dtype)


def _primes(count: int) -> np.ndarray:
    is_prime = np.arange(12 + int(2 * count * math.log(count))) > 1
    for factor in range(2, math.isqrt(len(is_prime)) + 1):
        is_prime[factor * factor :: factor] = False
    return np.flatnonzero(is_prime)[:count].astype(np.uint32)
