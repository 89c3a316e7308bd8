"""Linear maps of tangents that JAX can evaluate, transpose, batch and differentiate again.

`lax.custom_linear_solve` is JAX's one public operation that takes both directions of a linear map as given and
still has every other rule, so each map here is dressed as a solve.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._tracing.autodiff import obstacle
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.leaves import split_params

Map = Callable[[PyTree], PyTree]


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def _total(tree: PyTree) -> jax.Array:
    return sum((jnp.sum(leaf).real.astype(jnp.float32) for leaf in jax.tree.leaves(tree)), jnp.float32(0))


def _add_to_each(tree: PyTree, amount: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf + amount.astype(leaf.dtype), tree)


def _tie(tree: PyTree) -> PyTree:
    """The identity, with every leaf depending on all. JAX can fail on a solve where only some leaves vary."""
    if len(jax.tree.leaves(tree)) < 2:
        return tree
    return _add_to_each(tree, lax.select(False, _total(tree), jnp.float32(0)))


def solve_symmetric(matrix: Map, b: PyTree, solve: Map, transposed: Map | None = None) -> PyTree:
    """`solve(b)`, or `transposed` in reverse mode. Higher derivatives are those of the inverse of `matrix`."""
    backward = None if transposed is None else lambda _, b: transposed(b)
    forward, product = (lambda _, b: solve(b)), lambda v: _tie(matrix(v))
    return _tie(lax.custom_linear_solve(product, _tie(b), forward, backward, symmetric=True))


def relabel(tangent: PyTree, forward: Map, backward: Map | None = None) -> PyTree:
    """Apply a function that only turns entries into NaN or zero. It must not close over anything that varies."""
    return solve_symmetric(lambda v: v, tangent, forward, backward)


def _nan_unless_zero(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.where(leaf == 0, leaf, jnp.nan), tree)


def motion(tangents: PyTree) -> jax.Array:
    """A scalar tangent: zero if all of `tangents` are, and otherwise NaN. A NaN cotangent for it reaches them all."""
    return _total(relabel(tangents, _nan_unless_zero)) if jax.tree.leaves(tangents) else jnp.float32(0)


def undefined(moved: jax.Array, like: PyTree, condition: Any = True) -> PyTree:
    """Zeros to add to the tangents of `like`, which make their derivative NaN if `condition` holds.

    `moved` is the `motion` of the inputs. A plain product with NaN would also spoil the derivatives of a caller
    who does not use `like`, or who masks a failed lane. This leaves zero tangents and cotangents alone.
    """
    if not jax.tree.leaves(like):
        return like
    moved = relabel(moved, lambda moved: jnp.where(condition, moved, 0))
    return relabel(_add_to_each(zeros_like(like), moved), _nan_unless_zero)


def push(function: Map, primal: PyTree, tangent: PyTree, backward: Callable[[], Map] | None = None) -> PyTree:
    """The tangent of `function`, for use in either mode even if `function` supports only one.

    `backward()` gives the transposed derivative, and is called only if JAX cannot take that itself.
    """
    function = jax.jit(function)  # Its derivatives are then traced once, however often they are asked for.
    like = zeros_like(jax.eval_shape(function, primal))

    def forward(tangent: PyTree) -> PyTree:
        return jax.jvp(function, (primal,), (tangent,))[1]

    def reverse(cotangent: PyTree) -> PyTree:
        return jax.vjp(function, primal)[1](cotangent)[0]

    no_forward, no_reverse = obstacle(forward, tangent), obstacle(reverse, like)
    if no_forward is None and no_reverse is None:
        return forward(tangent)
    if no_reverse is None:
        pull: Map = reverse
    elif backward is not None:
        pull = backward()
    elif no_forward is None:
        pull = _transpose(forward, zeros_like(primal), like)
    else:
        no_reverse.add_note("jaxlbfgs was differentiating fun with respect to args, or to a value that it closes over.")
        raise no_reverse
    pull = jax.jit(pull)
    along = forward if no_forward is None else _transpose(pull, like, zeros_like(primal))
    return _two_sided(jax.jit(along), pull, tangent, like)


def _transpose(linear: Map, inputs: PyTree, outputs: PyTree) -> Map:
    """The transpose of a map from `inputs` to `outputs`: by JAX if it can, or else with one call for each input."""

    def by_jax(cotangent: PyTree) -> PyTree:
        return jax.linear_transpose(linear, inputs)(cotangent)[0]

    if obstacle(by_jax, outputs) is None:
        return by_jax
    layout, leaves, carried = split_params(inputs)
    like = layout.pack(leaves)

    def by_columns(cotangent: PyTree) -> PyTree:
        def entry(index: jax.Array) -> Any:
            unit = like + like.unravel(jax.nn.one_hot(index, layout.size, dtype=like.dtype))
            terms = jax.tree.map(jnp.multiply, linear(layout.merge(layout.unpack(unit), carried)), cotangent)
            return sum(term.sum().real.astype(like.dtype) for term in jax.tree.leaves(terms))

        entries = like + like.unravel(lax.map(entry, jnp.arange(layout.size)))
        return layout.merge(layout.unpack_gradient(entries), carried)

    return by_columns


def _two_sided(forward: Map, backward: Map, tangent: PyTree, like: PyTree) -> PyTree:
    """`forward(tangent)`, whose transpose is `backward`.

    With J the map, M = [[0, J'], [J, 0]] is symmetric, and is a block of the inverse of [[0, I], [I, -M]].
    Only the half of M that a direction can reach is applied.
    """
    add, subtract = (functools.partial(jax.tree.map, op) for op in (jnp.add, jnp.subtract))

    def matrix(v: PyTree) -> PyTree:
        a, b = v
        return b, subtract(a, (backward(b[1]), forward(b[0])))

    def solve(v: PyTree) -> PyTree:
        p, q = v
        return (q[0], add(q[1], forward(p[0]))), p

    def transposed(v: PyTree) -> PyTree:
        p, q = v
        return (add(q[0], backward(p[1])), q[1]), p

    return solve_symmetric(matrix, ((tangent, like), (zeros_like(tangent), like)), solve, transposed)[0][1]
