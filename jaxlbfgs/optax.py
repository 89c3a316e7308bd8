"""L-BFGS as an Optax transformation. `docs/migrating.md` lists the differences from `optax.lbfgs`.

An update is one iteration of the solver. What Optax adds is that the caller moves the parameters, by a sum that
rounds, and may change them or the objective between updates.
"""

import functools
import inspect
import math
import operator
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxlbfgs._ask_tell import NO_DERIVATIVE
from jaxlbfgs._method import access
from jaxlbfgs._method.box import Box
from jaxlbfgs._method.lifecycle import halt, reopen, with_next_point, with_problem
from jaxlbfgs._method.state import Aux, State
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.transition import transition
from jaxlbfgs._problem.objective import cacheable, check_value, evaluate, trace_objective
from jaxlbfgs._problem.options import MOST_MEMORY, Options, Request, read_options, read_size
from jaxlbfgs._problem.start import NO_AUX, begin, start
from jaxlbfgs._tracing.autodiff import refuse_derivatives
from jaxlbfgs._tracing.fingerprint import WORDS, fingerprint
from jaxlbfgs._tracing.program import Program, call_compiled, split
from jaxlbfgs._vectors.layout import Layout, PyTree
from jaxlbfgs._vectors.leaves import is_traced, like_params, split_params
from jaxlbfgs._vectors.vector import Vector, each

__all__ = ["LbfgsState", "LinesearchInfo", "lbfgs"]

_OWN_SEARCH: Any = "built in"
_NOT_THE_GRADIENT = (
    "updates differs from grad, as when weight decay or clipping comes before jaxlbfgs.optax.lbfgs in a chain. "
    "The solver minimises value_fn, so that change would have no effect. Take the transformation out, and put any "
    "penalty in value_fn."
)


class LinesearchInfo(NamedTuple):
    num_linesearch_steps: jax.Array
    """Evaluations of `value_fn` in the latest update."""


class LbfgsState(NamedTuple):
    """Nothing but arrays, so any checkpointer takes it. `optax.tree.get` finds each field by name."""

    count: jax.Array  # type: ignore[assignment]
    """Updates so far."""
    params: PyTree
    """Where the latest update leads."""
    value: jax.Array
    """`value_fn` at `params`. Infinite before the first update."""
    grad: PyTree
    """What `jax.grad(value_fn)` gives at `params`."""
    gradient_norm: jax.Array
    """The max-norm of the projected gradient, which unlike `grad` vanishes at a minimum on a bound."""
    done: jax.Array
    """Whether no step is left to take. Updates are then zero until the parameters or the problem change."""
    info: LinesearchInfo
    fingerprint: jax.Array
    solver: tuple[jax.Array, ...]  # Flat, or `optax.tree.get` would find the solver's own "value" too.


def lbfgs(
    learning_rate: Any = None,
    memory_size: int | None = None,
    scale_init_precond: bool = True,
    linesearch: Any = _OWN_SEARCH,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    l1: PyTree = None,
    scale: PyTree = None,
    max_line_search: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.lbfgs`, and adds the `bounds`, `l1`, `scale` and `max_line_search` of `jaxlbfgs.run`.

    Call `update(grad, state, params, value=value, grad=grad, value_fn=fun, **kwargs)`, where `fun(params, **kwargs)`
    is the objective. The step follows from `fun` alone, so it is an error if an earlier member of a chain changes
    the gradient.
    `memory_size` is the `memory` of `run`. The solver chooses its own step lengths and initial matrix, and warns if
    given `learning_rate`, `scale_init_precond` or `linesearch`.

    Example:
        >>> import jax.numpy as jnp, jaxlbfgs, optax
        >>> fun = lambda x: jnp.sum((x - 3) ** 2)
        >>> solver, params = jaxlbfgs.optax.lbfgs(bounds=(0, jnp.array([1, 5]))), jnp.zeros(2)
        >>> state = solver.init(params)
        >>> for _ in range(6):
        ...     value, grad = optax.value_and_grad_from_state(fun)(params, state=state)
        ...     updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=fun)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round())
        [1. 3.]
    """
    if linesearch is None:
        raise ValueError("linesearch=None asks for fixed steps, but this solver always searches. Leave it out.")
    given = {
        "learning_rate": learning_rate is not None,
        "scale_init_precond": not scale_init_precond,
        "linesearch": linesearch is not _OWN_SEARCH,
    }
    if unused := [name for name in given if given[name]]:
        warnings.warn(
            f"jaxlbfgs.optax.lbfgs ignores {' and '.join(unused)}: it has its own line search and initial matrix.",
            stacklevel=2,
        )
    memory = None if memory_size is None else read_size("memory_size", memory_size, 1, MOST_MEMORY)
    # The caller's loop decides when to stop.
    options = Options(bounds=bounds, l1=l1, scale=scale, memory=memory, max_line_search=max_line_search)
    options.update({"gtol": 0.0, "max_iterations": math.inf})

    def init(params: PyTree) -> LbfgsState:
        solver = start(params, **options)
        return _first_state(solver, _leaves(params, solver.problem.layout))

    def update(
        updates: PyTree,
        state: LbfgsState,
        params: PyTree = None,
        *,
        value: Any,
        grad: PyTree,
        value_fn: Callable[..., Any],
        **kwargs: Any,
    ) -> tuple[PyTree, LbfgsState]:
        if params is None:
            raise ValueError("L-BFGS needs params: call update(grad, state, params, value=, grad=, value_fn=).")
        layout, leaves, carried = split_params(params)
        request = read_options(layout, None, **options)
        solver = _restore(state, jax.eval_shape(begin, request, leaves, carried))
        kwargs = _accepted(value_fn, kwargs)
        objective = trace_objective(lambda p, kwargs: value_fn(p, **kwargs), solver, (kwargs,), False, "reverse")
        value, slopes = jnp.asarray(check_value(value, "value")).reshape(()), like_params("grad", grad, layout)
        if any(map(operator.is_not, jax.tree.leaves(updates), jax.tree.leaves(grad))):
            value = _require_gradient(like_params("updates", updates, layout), slopes, value)
        given = state._replace(solver=()), _leaves(params, layout), value, slopes
        inputs = cacheable(objective, solver.x), solver, request, *given
        return call_compiled(_update, *refuse_derivatives(inputs, NO_DERIVATIVE))

    return optax.GradientTransformationExtraArgs(init, update)


def _require_gradient(updates: list[Any], grad: list[Any], value: jax.Array) -> jax.Array:
    """Raise if `updates` is not `grad`, now or as the program runs. Returns `value`, so that XLA keeps the test."""
    differs = _differs(updates, grad)
    if not is_traced(differs):
        _refuse_if(differs)
        return value

    def ask_host(differs: jax.Array) -> jax.Array:
        return jax.pure_callback(_refuse_if, jax.ShapeDtypeStruct((), bool), differs, vmap_method="expand_dims")

    return jnp.where(lax.cond(differs, ask_host, lambda differs: differs, differs), jnp.nan, value)


def _refuse_if(differs: Any) -> Any:
    if np.any(np.asarray(differs)):  # Under `vmap` both branches of a `cond` run.
        raise ValueError(_NOT_THE_GRADIENT)
    return differs


@jax.jit
def _differs(updates: list[Any], grad: list[Any]) -> jax.Array:
    """By more than rounding. Loops differ on whether they conjugate a complex gradient."""

    def same(update: jax.Array, slope: jax.Array) -> jax.Array:
        slope = slope.astype(update.dtype)
        close = functools.partial(jnp.allclose, rtol=float(jnp.finfo(update.dtype).eps) ** 0.5, atol=0, equal_nan=True)
        return close(update, slope) | close(update, slope.conj())

    return ~jnp.stack(list(map(same, updates, grad))).all()


def _accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A chain hands every keyword to each of its members, so some may be meant for another."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in kwargs.items() if takes_all or name in parameters}


def _leaves(params: PyTree, layout: Layout) -> list[Any]:
    for position, leaf in enumerate(leaves := jax.tree.leaves(params)):
        if not (
            isinstance(leaf, float | complex) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact))
        ):
            raise TypeError(
                f"params{layout.path(position)} is {getattr(leaf, 'dtype', type(leaf).__name__)}, but every leaf must "
                "be floating-point or complex. Convert it, or keep it out of params."
            )
    return [leaves[leaf.position] for leaf in layout.leaves]


def _without_box(solver: State) -> State:
    """The box is built at each update, from the options as they are then."""
    return with_problem(solver, replace(solver.problem, box=Box()))


def _restore(state: LbfgsState, like: State) -> State:
    shapes, tree = jax.tree.flatten(_without_box(like))
    if [(a.shape, a.dtype) for a in shapes] != [(a.shape, a.dtype) for a in state.solver]:
        raise ValueError("state does not fit params, or comes from an optimiser with other options. Call init(params).")
    return jax.tree.unflatten(tree, state.solver)


def _tree(solver: State, leaves: list[jax.Array]) -> PyTree:
    """`leaves` in the structure of params, whose empty arrays the solver only carries."""
    return solver.problem.layout.merge(leaves, solver.problem.carried)


@jax.jit
def _first_state(solver: State, params: list[Any]) -> LbfgsState:
    layout = solver.problem.layout
    x = layout.pack(params)
    unknown = jnp.full((), jnp.inf, functools.reduce(jnp.promote_types, layout.block_dtypes))
    return LbfgsState(
        count=jnp.int32(0),
        params=_tree(solver, layout.unpack(x)),
        value=unknown,
        grad=_tree(solver, layout.unpack(x.full(0))),
        gradient_norm=unknown,
        done=jnp.bool_(False),
        info=LinesearchInfo(jnp.int32(0)),
        fingerprint=jnp.zeros(WORDS, jnp.uint32),
        solver=tuple(jax.tree.leaves(_without_box(solver))),
    )


def _update(
    objective: Program,
    solver: State,
    request: Request,
    state: LbfgsState,
    params: list[Any],
    value: jax.Array,
    grad: list[Any],
) -> tuple[PyTree, LbfgsState]:
    layout, hashed = solver.problem.layout, fingerprint(objective, request)
    solver = _with_options(solver, begin(request, params, solver.problem.carried))
    x, g = layout.pack(params), layout.pack_gradient(grad)

    # Has anything changed since the latest update? Loops differ on whether they conjugate a complex gradient.
    edited = each(operator.ne, x, layout.pack(_leaves(state.params, layout)))
    changed = _any(edited) | (hashed != state.fingerprint).any()
    cached = (value.astype(state.value.dtype) == state.value) & ~_any(each(operator.ne, abs(g), abs(solver.g)))
    unsettled = solver.done & _any(each(operator.ne, x, solver.x))
    reopened = changed | ~cached | unsettled
    solver = reopen(solver, each(jnp.where, edited, x, solver.x), reopened)

    # `optax.value_and_grad_from_state` hands back the cache even after such a change.
    trusted = reopened & ~(cached & changed) & ~_any(each(operator.ne, x, solver.x))
    trusted &= not any(leaf.is_complex for leaf in layout.leaves)
    value = value.astype(objective.output_shapes().value.dtype)
    last_iteration = access.summary(solver).iterations + 1

    # The solver keeps the auxiliary output of its iterate: here, the update that leads there and the value.
    def trip(carry: tuple[State, jax.Array, jax.Array]) -> tuple[State, jax.Array, jax.Array]:
        solver, known, evaluations = carry
        step = _step_to(solver, x)
        landing = layout.round(x + step)
        new_value, new_g = lax.cond(known, lambda: (value, g), lambda: evaluate(objective, landing)[:2])
        # A bound that the sum misses by rounding must still hold its variable. The next update reaches it.
        asked = access.next_point(solver)
        trial = each(jnp.where, solver.problem.box.at_wall(asked), asked, landing)
        solver = transition(with_next_point(solver, trial), new_value, new_g, Aux(*split((step, new_value))))
        return solver, jnp.bool_(False), evaluations + (~known).astype(jnp.int32)

    solver, _, evaluations = lax.while_loop(
        lambda carry: ~carry[0].done & (access.summary(carry[0]).iterations < last_iteration),
        trip,
        (replace(solver, aux=Aux(*split((x.full(0), value)))), trusted, jnp.int32(0)),
    )
    step, value = solver.result().aux
    return _tree(solver, layout.unpack(step)), LbfgsState(
        count=optax.safe_increment(state.count),
        params=_tree(solver, layout.unpack(layout.round(x + step))),
        value=value.astype(state.value.dtype),
        grad=_tree(solver, layout.unpack_gradient(solver.g)),
        gradient_norm=access.summary(solver).gradient_norm.astype(state.value.dtype),
        done=solver.done,
        info=LinesearchInfo(evaluations),
        fingerprint=hashed,
        solver=tuple(jax.tree.leaves(_without_box(replace(solver, aux=NO_AUX)))),
    )


def _with_options(solver: State, first: State) -> State:
    """`solver` with the options of `first`, a new state. Traced ones may have become invalid, or valid again."""
    problem = first.problem if first.problem.scaled else replace(first.problem, typical=solver.problem.typical)
    solver = halt(with_problem(solver, problem), Status.RUNNING.value, Status.INVALID_INPUT.value)
    now, verdict = access.summary(solver).status, access.summary(first).status
    return halt(solver, jnp.where(verdict == Status.INVALID_INPUT.value, verdict, now), now)


def _any(flags: Vector) -> jax.Array:
    return functools.reduce(operator.or_, (block.any() for block in flags.blocks))


def _step_to(solver: State, x: Vector) -> Vector:
    """The update that takes `x` to the trial point, as nearly as a rounded sum can without leaving the box."""
    layout, box = solver.problem.layout, solver.problem.box
    step = layout.round(each(lambda new, old: jnp.where(new == old, 0, new - old), access.next_point(solver), x))
    if box.is_free:
        return step
    landing = layout.round(x + step)

    def nudge(step: jax.Array, excess: jax.Array, dtype: np.dtype) -> jax.Array:
        return jnp.where(excess == 0, step, step - jnp.sign(excess) * jnp.abs(step) * float(jnp.finfo(dtype).eps))

    return layout.round(Vector(map(nudge, step.blocks, (landing - box.clip(landing)).blocks, layout.block_dtypes)))
