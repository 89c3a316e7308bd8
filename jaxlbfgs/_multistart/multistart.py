"""`multistart`: one objective, solved from many starts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlbfgs._engine.batches.pool import write_rows
from jaxlbfgs._engine.derivative import differentiable
from jaxlbfgs._engine.host.session import Watching
from jaxlbfgs._engine.linear_maps import motion, undefined
from jaxlbfgs._method.lifecycle import halt
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._multistart.found import Found, Solves
from jaxlbfgs._multistart.search import Outcome, Search, better, for_each_device, rank, result_of, run_search
from jaxlbfgs._multistart.starts import read_point, read_starts, sample_starts
from jaxlbfgs._problem.integers import check_carried_integers
from jaxlbfgs._problem.objective import cacheable, trace_objective, with_carried
from jaxlbfgs._problem.options import UNLIMITED, Options, read_options, read_size
from jaxlbfgs._problem.start import begin
from jaxlbfgs._tracing.program import Program, call_compiled
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.leaves import is_traced
from jaxlbfgs._vectors.sharding import gathered
from jaxlbfgs._vectors.vector import select

MOST_STARTS = 2**30  # Their indices are 32-bit integers, with room to spare for the lanes that have none.


def multistart(
    fun: Callable[..., Any],
    starts: PyTree,
    args: Any = (),
    *,
    samples: int | None = None,
    key: Any = None,
    refine: int | None = None,
    screen: int | None = None,
    devices: Sequence[Any] | None = None,
    has_aux: bool = False,
    gradient: str = "reverse",
    max_seconds: Any = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Found:
    """Minimise `fun(params, *args)` from many starts, and keep the best.

    Only a pool of solves is in memory at a time, and a lane that has finished takes the next start. A start that
    fails does so alone. Ctrl-C leaves the best solve so far in `jaxlbfgs.interrupted()`.

    Args:
        fun: As for `run`, like `args`, `has_aux` and `gradient`.
        starts: A pytree like `params`, with a leading axis on every array. With `samples`, a single point.
        samples: Draw this many starts, spread evenly between the bounds. `starts` then gives their structure,
            and the value of each unknown that lacks a finite bound.
        key: The random key for `samples`.
        refine: Solve to the end only from this many starts: those that have the lowest values after `screen`.
        screen: The iterations that every start gets before that choice. By default 0, which is one evaluation.
        devices: The devices that share the starts. By default those of the mesh that `starts` is on, or else all
            of this process outside `jit`, and one under it.
        max_seconds: For the whole call. Solves that it cuts short, or that never begin, get `Status.MAX_SECONDS`.
        progress: Show a bar with the count of finished solves and the lowest value.
        **options: Those of `run`, except `callback`. They hold for each solve.

    Returns:
        `found.best`, the `Result` with the lowest value; `found.all`, the end of every solve; and `found.minima()`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxlbfgs
        >>> def wells(x):
        ...     return (x**2 - 1) ** 2 + 0.1 * x
        >>> found = jaxlbfgs.multistart(wells, 0.0, bounds=(-2, 2), samples=16, key=jax.random.key(0))
        >>> print(found.minima().params.round(2))
        [-1.01  0.99]
    """
    watching = Watching.read(progress, None, max_seconds)
    if samples is None and key is not None:
        raise ValueError("key is for drawing starts, so pass their number as samples too.")
    if refine is None and screen is not None:
        raise ValueError("screen chooses the starts to go on with, so pass their number as refine too.")
    refine = None if refine is None else read_size("refine", refine, 1, MOST_STARTS)
    screen = 0 if screen is None else read_size("screen", screen, 0, UNLIMITED)

    layout, points = (read_starts if samples is None else read_point)(starts, options.get("fixed"))
    check_carried_integers("starts", layout, points.carried)
    request = read_options(layout, None, **options)
    given = _first_state(request, points)
    if samples is not None:
        points = sample_starts(given, read_size("samples", samples, 1, MOST_STARTS), key)
    objective = _trace(fun, given, starts, args, has_aux, gradient)

    fixed = lax.stop_gradient(cacheable(objective, given.x))
    search = Search.of(fixed, lax.stop_gradient(request), lax.stop_gradient(points), devices)

    def programs(given: State, args: Any) -> tuple[Program, Program | None]:
        again = cacheable(trace_objective(fun, given, args, has_aux, gradient), given.x)
        return again, read_options(layout, None, precondition=options.get("precondition")).precondition

    local = for_each_device(fixed, search, programs, given, args)
    if refine is None or refine >= points.count:
        best, solves = run_search(*local, watching)[0]
    else:
        best, solves = _screened(*local, screen, refine, watching)
    result = call_compiled(result_of, fixed, search, best)
    if is_traced(inputs := (objective, request, points)):
        winner = call_compiled(_state_at, fixed, replace(search, request=request, starts=points), best.start)
        result = differentiable(lambda *_: result, with_carried(objective, winner.problem.carried), winner)
        solves = _no_derivative(inputs, solves)
    return Found(result, solves, layout, *points)


@jax.jit
def _first_state(request: Any, points: Any) -> State:
    return begin(request, *jax.tree.map(lambda rows: rows[0], gathered(points)))


def _state_at(objective: Program, search: Search, index: jax.Array) -> State:
    return search.state(objective, index)


def _trace(fun: Callable[..., Any], given: State, starts: PyTree, *rest: Any) -> Program:
    try:
        return trace_objective(fun, given, *rest)
    except (TypeError, ValueError, IndexError) as error:
        layout = given.problem.layout
        error.add_note(
            f"multistart called fun on one start, with shapes {layout.merge([leaf.shape for leaf in layout.leaves])}. "
            "Unless samples is given, the first axis of each array runs over the starts."
            + (" Stack a list of points with jnp.stack." if isinstance(starts, list) else "")
        )
        raise


def _screened(objective: Program, search: Search, screen: int, refine: int, watching: Watching) -> Outcome:
    """The chosen starts begin again, so that each ends as its own solve would, and no other state need be kept."""
    limits = search.request.limits
    brief = limits._replace(max_iterations=jnp.minimum(limits.max_iterations, np.int32(screen)))
    screened, seconds = run_search(objective, replace(search, request=replace(search.request, limits=brief)), watching)
    chosen, starts = _lowest_starts(screened.solves, search.starts, refine)
    if watching.seconds is not None:
        watching = watching._replace(seconds=watching.seconds - seconds.astype(watching.seconds.dtype))
    best, solves = run_search(objective, replace(search, starts=starts), watching)[0]
    refined = Outcome(best._replace(start=chosen[best.start]), solves)
    if watching.seconds is not None:
        refined = _no_worse_than(screened, chosen, refined)
    return Outcome(refined.best, jax.jit(write_rows)(screened.solves, chosen, refined.solves))


@jax.jit
def _no_worse_than(screened: Outcome, chosen: jax.Array, refined: Outcome) -> Outcome:
    """The clock may have stopped a solve before it was back where the screening had left it."""
    before, after, late = (
        jax.tree.map(lambda rows: rows[chosen], screened.solves),
        refined.solves,
        Status.MAX_SECONDS.value,
    )
    is_cut = after.status == late
    before = replace(before, status=jnp.where(before.status == Status.MAX_ITERATIONS.value, late, before.status))
    solves = jax.vmap(select)(is_cut & ~(after.value <= before.value), before, after)
    earlier = screened.best._replace(state=halt(screened.best.state, late, Status.MAX_ITERATIONS.value))
    return Outcome(select(is_cut.any(), better(refined.best, earlier), refined.best), solves)


@functools.partial(jax.jit, static_argnums=2)
def _lowest_starts(solves: Solves, starts: Any, count: int) -> tuple[jax.Array, Any]:
    chosen = jnp.sort(lax.top_k(-rank(solves.status, solves.value), count)[1])
    return chosen, jax.tree.map(lambda rows: rows[chosen], gathered(starts))


@jax.custom_jvp
def _no_derivative(inputs: PyTree, solves: Solves) -> Solves:
    """`solves`, whose derivatives are NaN rather than a silent zero: only the best solve has kept its state."""
    return solves


@_no_derivative.defjvp
def _no_derivative_jvp(primals: tuple[PyTree, Solves], tangents: tuple[PyTree, Solves]) -> tuple[Solves, Solves]:
    solves, still = _no_derivative(*primals), tangents[1]
    moved = motion([tangent for tangent in jax.tree.leaves(tangents[0]) if tangent.dtype != jax.dtypes.float0])
    params, value = undefined(moved, (solves._params, solves.value))
    return solves, replace(still, _params=params, value=value)
