"""Build the state that a call starts from: a new one, or one to resume."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlbfgs._method import access, lifecycle
from jaxlbfgs._method.box import Box
from jaxlbfgs._method.state import Aux, Problem, State, Trace
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem import fixed
from jaxlbfgs._problem.integers import check_carried_integers
from jaxlbfgs._problem.options import UNLIMITED, Options, Request, read_options
from jaxlbfgs._problem.result import Result
from jaxlbfgs._problem.shard_map import roles_of_axes
from jaxlbfgs._tracing.program import Program, split
from jaxlbfgs._vectors.layout import Layout, PyTree, real_dtype
from jaxlbfgs._vectors.leaves import for_each_leaf, split_params
from jaxlbfgs._vectors.sharding import Axes, conform_to, everywhere, onto_mesh, vary, varying
from jaxlbfgs._vectors.vector import Vector, each, scalar

NO_AUX = Aux(*split(None))


def start(params: PyTree, value_axes: Axes | None = None, /, **options: Unpack[Options]) -> State:
    """Check the user's input, and return a state whose pending evaluation is at its iterate.

    `value_axes` are those of `shard_map` along which the objective's value varies, if they are known.
    """
    if isinstance(params, Result):
        raise TypeError("params is a Result. Pass result.state to resume, or result.params to start afresh.")
    if isinstance(params, State):
        require_single(params, "params")
        params, options = _refixed(params, options)
        return _resume(read_options(params.problem.layout, params.problem, **options), params)
    layout, leaves, carried = split_params(
        params, *roles_of_axes(params, options, value_axes), fixed=options.get("fixed")
    )
    check_carried_integers("params", layout, carried)
    return begin(read_options(layout, None, **options), leaves, carried)


def _refixed(state: State, options: Any) -> tuple[State, Any]:
    """Where `fixed` is in use, a new box is built from all the options. If other leaves are fixed, so is the state."""
    old, options = state.problem, {name: value for name, value in options.items() if value is not None}
    if fixed.PER_LEAF.isdisjoint(options) or (old.given is None and "fixed" not in options):
        return state, options
    options = fixed.kept_options(old) | options
    axes = old.layout.across, varying(access.summary(state).status)
    layout, leaves, carried = split_params(state.result().params, *axes, fixed=options["fixed"])
    if layout.fixed == old.layout.fixed:
        return state, options
    if old.precondition is not None and "precondition" not in options:
        raise ValueError("fixed changes which leaves are optimised, so give precondition again, for those leaves.")
    new = begin(read_options(layout, None, **options), leaves, carried)
    problem = replace(new.problem, line_search=old.line_search, limits=old.limits)
    return lifecycle.with_counts(lifecycle.with_problem(new, problem), state), options


def require_single(state: State, name: str) -> None:
    if not isinstance(state, State):
        raise TypeError(f"{name} must be a State from jaxlbfgs.init, not a {type(state).__name__}.")
    if shape := jnp.shape(access.summary(state).status):
        raise ValueError(f"{name} holds a batch of solves, of shape {shape}. Make this call under jax.vmap too.")


def with_aux(state: State, like: Aux, *, may_change: bool = False) -> State:
    """Make room in `state` for an auxiliary output with the structure, shapes and dtypes of `like`.

    These `may_change` only where the next evaluation is at the iterate, and so replaces what the state holds.
    """

    def describe(aux: Aux) -> Any:
        return aux.skeleton, [(a.shape, jax.dtypes.canonicalize_dtype(a.dtype, True)) for a in aux.data]

    if describe(state.aux) == describe(like):
        return state
    if state.aux.skeleton != NO_AUX.skeleton and not may_change:
        raise TypeError(
            "aux must keep its structure, shapes and dtypes from one evaluation to the next, but changed from "
            f"{state.aux.skeleton[0]} with {describe(state.aux)[1]} to {like.skeleton[0]} with {describe(like)[1]}."
        )
    zeros = [(np if isinstance(a.dtype, np.dtype) else jnp).zeros(a.shape, a.dtype) for a in like.data]
    return replace(state, aux=Aux(like.skeleton, vary(zeros, varying(access.summary(state).status))))


def beside(objective: Program, state: State) -> State:
    """`state`, placed and typed as evaluations of `objective` will leave it."""
    state = onto_mesh(state, (*state.x.blocks, *objective.data))
    if not state.aux.data:
        return state
    return replace(state, aux=jax.tree.map(conform_to, state.aux, objective.output_shapes().aux))


@jax.jit
def begin(request: Request, leaves: list[Any], carried: list[Any]) -> State:
    layout = request.layout
    box = _box(request, Box(), x := layout.pack(leaves))
    x = box.clip(x)
    typical = abs(x) if request.scale is None else _blocks(request.scale, layout)
    problem = Problem(
        layout=layout,
        method=request.method,
        memory=request.memory,
        line_search=request.line_search,
        carried=carried,
        box=box,
        max_step=None if request.max_step is None else _blocks(request.max_step, layout),
        typical=typical,
        scaled=request.scale is not None,
        precondition=request.precondition,
        limits=request.limits,
        extent=jnp.maximum(typical.max_abs(), 1),
        first_iteration=jnp.int32(0),
        given=request.given,
    )
    return lifecycle.first_state(problem, x, _first_status(request, problem), NO_AUX, _trace(request.trace))


@jax.jit
def _resume(request: Request, state: State) -> State:
    """The objective may have changed, so x is evaluated again. If nothing has, the solve goes on bit for bit."""
    problem, now = state.problem, access.summary(state)
    box = _box(request, problem.box if request.given is None else Box(), state.x)
    same_box = jnp.bool_([part is None for part in box] == [part is None for part in problem.box])
    for new, old in zip(jax.tree.leaves(box), jax.tree.leaves(problem.box), strict=False):
        same_box &= new.shape == old.shape and (new == old).all()

    def extended(used: jax.Array, budget: jax.Array) -> jax.Array:
        return used + jnp.minimum(budget, UNLIMITED - used)

    limits = request.limits._replace(
        max_iterations=extended(now.iterations, request.limits.max_iterations),
        max_evaluations=extended(now.evaluations, request.limits.max_evaluations),
    )
    problem = replace(
        problem,
        line_search=request.line_search,
        box=box,
        max_step=problem.max_step if request.max_step is None else _blocks(request.max_step, request.layout),
        typical=problem.typical if request.scale is None else _blocks(request.scale, request.layout),
        scaled=problem.scaled or request.scale is not None,
        precondition=request.precondition or problem.precondition,
        limits=limits,
        first_iteration=now.iterations,
        given=problem.given if request.given is None else request.given,
    )
    same_box, status = everywhere(same_box, state.x.across), _first_status(request, problem)
    return lifecycle.resumed_state(state, problem, status, same_box, _trace(request.trace))


def _first_status(request: Request, problem: Problem) -> jax.Array:
    valid = problem.box.is_valid() & request.limits.is_valid()
    if request.scale is not None:
        valid &= functools.reduce(jnp.logical_and, (((b > 0) & (b < jnp.inf)).all() for b in problem.typical.blocks))
    if problem.max_step is not None:
        valid &= functools.reduce(jnp.logical_and, ((block > 0).all() for block in problem.max_step.blocks))
    status = jnp.where(request.limits.max_evaluations == 0, Status.MAX_EVALUATIONS.value, Status.RUNNING.value)
    return jnp.where(everywhere(valid, request.layout.across), status, Status.INVALID_INPUT.value).astype(jnp.int32)


def _trace(length: int) -> Trace | None:
    empty = scalar(jnp.full(length, jnp.nan))
    return Trace(empty, empty, empty, jnp.zeros(length, jnp.int32)) if length else None


def _blocks(values: list[Any], layout: Layout, convert: Callable[[Any, np.dtype], Any] = lambda v, _: v) -> Vector:
    """Blocks from what `spread` returned. One scalar stays a scalar, which costs no memory traffic."""
    if len(values) == 1 and jnp.ndim(values[0]) == 0:
        return Vector(jnp.asarray(convert(values[0], dtype)).astype(layout.dtype) for dtype in layout.block_dtypes)
    arrays = []
    for leaf, value in zip(layout.leaves, for_each_leaf(values, layout), strict=True):
        value = jnp.broadcast_to(convert(value, real_dtype(leaf.dtype)), leaf.shape).astype(layout.dtype)
        arrays.append(lax.complex(value, value) if leaf.is_complex else value)
    return layout.pack(arrays)


def _bound(value: jax.Array, dtype: np.dtype, inward: float) -> jax.Array:
    """A bound that `dtype` can hold. A Python number rounds to nearest, as it does in a comparison with the
    leaf. A wider array rounds inward, so that no evaluation falls outside it."""
    if value.dtype == dtype or not jnp.issubdtype(value.dtype, jnp.floating):
        return value.astype(dtype)
    near = lax.optimization_barrier(value.astype(dtype))
    if jax.typeof(value).weak_type or not inward:
        return near
    still = lax.stop_gradient(near)
    outside = (value - still.astype(value.dtype)) * inward > 0
    return near + jnp.where(outside, jnp.nextafter(still, jnp.asarray(inward * np.inf, dtype)) - still, 0)


def _box(request: Request, box: Box, x: Vector) -> Box:
    box, mask = _given_box(request, box), (request.given or {}).get("mask")
    return box if mask is None else fixed.hold(box, _blocks(mask, request.layout), x)


def _given_box(request: Request, box: Box) -> Box:
    """`box`, with the parts that `request` gives replaced."""
    layout = request.layout
    if request.l1 is not None:
        box = box._replace(l1=_blocks(request.l1, layout))
    if request.bounds is None:
        return box

    def side(values: list[Any] | None, inward: float) -> Vector | None:
        return None if values is None else _blocks(values, layout, functools.partial(_bound, inward=inward))

    lower, upper = side(request.bounds[0], 1), side(request.bounds[1], -1)
    if lower is not None and upper is not None:
        # Bounds with no representable number between them, such as equal ones, round to nearest.
        crossed = each(jnp.greater, lower, upper)
        lower, upper = (
            each(jnp.where, crossed, side(values, 0) or kept, kept)
            for values, kept in zip(request.bounds, (lower, upper), strict=True)
        )
    return box._replace(lower=lower, upper=upper)
