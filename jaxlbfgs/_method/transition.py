"""The method: one pure transition from a state and an evaluation to the next state.

Every evaluation, accepted or not, goes through the same code, so the objective is traced once and no lane of a
`vmap` waits for another's line search.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method import first_step, line_search, odd_units, stalls, stopping
from jaxlbfgs._method.curvature import Gradient, Model, Preconditioner
from jaxlbfgs._method.secant import Measurement, measure
from jaxlbfgs._method.state import Aux, Problem, Scalars, State, Trace
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.control import together, usually, when
from jaxlbfgs._vectors.vector import Vector, each, scalar, select

BOOST = 4.0  # After a step that met no curvature, the next first trial is this much longer.


class Position(NamedTuple):
    """The parts of the state that change only when the iterate does."""

    x: Vector
    g: Vector
    model: Model
    direction: Vector
    length: jax.Array
    descent: jax.Array


def transition(state: State, value: jax.Array, g: Vector, aux: Aux, exact: jax.Array | bool = True) -> State:
    """Take in the objective's value and gradient at `state.trial`, and choose the next trial.

    A gradient that is not `exact` comes from differences, whose rounding makes slopes repeat as if they lagged.
    """
    state = digest(state, value, g, aux, ~state.done, exact)
    return propose(replace(state, scalars=together(state.scalars)))


def digest(
    state: State, value: jax.Array, g: Vector, aux: Aux, live: jax.Array, exact: jax.Array | bool = True
) -> State:
    """Judge the trial, move there if it is accepted, and decide whether to go on. Nothing changes unless `live`."""
    problem, old = state.problem, state.scalars
    precision = stopping.Precision.of(problem.layout.block_dtypes, value.dtype)
    seen = measure(state, value, g, precision.value, preconditioner(problem))

    # Either the trial was x itself (at a start, on resuming or after a stall), or the line search judges it.
    rules, trial = _rules(state), _as_trial(state, seen, precision.value)
    searching = live & ~old.unverified & ~old.restarting
    frozen = seen.unchanged & (seen.pair.sDs == 0) & (old.search.low.step == 0)  # The step is too short to change x.
    stepped = searching & ~frozen & line_search.accepts(old.search, trial, rules)
    opened = live & old.unverified & ~(seen.unchanged & (seen.gradient.unit == old.unit))
    probing = old.restarting & (old.watch.stalls == stalls.PROBED)
    fresh = (live & old.restarting & ~probing) | (opened & (state.model.pairs == 0))
    moved, stretch = stepped | opened | (live & old.restarting), scalar(jnp.where(probing, stalls.STRETCH, 1))
    stepped, opened, fresh, moved, rejected, usable, stretch = together(
        (stepped, opened, fresh, moved, searching & ~stepped, stepped & seen.pair.usable, stretch)
    )

    # Shorten or lengthen a rejected step. Learn from an accepted one, and aim the next line search.
    search, failed = select(rejected, line_search.retry(old.search, trial, rules), (old.search, jnp.bool_(False)))
    model, reach = when(
        fresh, functools.partial(_forget, problem), (state.model, old.reach), state.trial, seen.gradient, old.restarting
    )
    at = Position(state.x, state.g, model, state.direction, old.length, old.descent)
    seen = seen._replace(pair=seen.pair._replace(usable=usable, slight=seen.pair.slight & exact))
    at = usually(moved, functools.partial(_move, problem), at, state.trial, g, seen, reach, stretch, like=g)
    aux = select(moved | (live & old.unverified), aux, state.aux)
    step = jnp.where(stepped & ~usable, BOOST * old.search.step, 1)
    aimed = line_search.start(seen.value, -at.length * at.descent * seen.gradient.unit, step)
    arrived = old._replace(value=seen.value, unit=seen.gradient.unit, gradient_norm=seen.gradient_norm, search=aimed)
    now = select(moved, arrived, old._replace(search=search))._replace(
        length=at.length,
        descent=at.descent,
        reach=reach,
        iterations=old.iterations + stepped.astype(jnp.int32),
        evaluations=old.evaluations + live.astype(jnp.int32),
        non_finite=old.non_finite + (live & ~seen.finite).astype(jnp.int32),
    )

    # Stop, restart, or go on.
    event = stalls.Event(
        opened=opened,
        stepped=stepped,
        failed=failed | (searching & frozen) | (moved & (aimed.slope > 0)),  # Rounding can make a model indefinite.
        finite=seen.finite | ~moved,
        value=now.value,
        previous_value=old.value,
        gradient_norm=now.gradient_norm,
        decrement=jnp.abs(now.search.slope),
        has_curvature=at.model.pairs > 0,
        condition=jnp.where(usable, seen.pair.condition, 1),
        bend=jnp.where(rejected & seen.finite, -seen.slope / old.search.slope, 1),
        unexplained=jnp.where(rejected, line_search.unexplained(old.search, trial), 0),
        iterations=now.iterations,
        evaluations=now.evaluations,
    )
    lagging = functools.partial(odd_units.lagging, seen.pair, seen.gradient, preconditioner(problem))
    iterate = stopping.Iterate(
        at.x, at.g, at.direction, at.length, lagging, problem.box, problem.typical, problem.extent
    )
    watch, status, restart = stopping.decide(old.watch, event, problem.limits, precision, iterate)
    watch, status, restart = select(live, (watch, status, restart), (old.watch, old.status, old.restarting))
    now = now._replace(watch=watch, status=status, restarting=restart, unverified=old.unverified & ~live)
    return State(problem, at.x, at.g, aux, at.direction, state.trial, at.model, now, _record(state, now, stepped))


def propose(state: State) -> State:
    """Set the next trial, which is x itself after a stall and at the end."""
    problem, now, x = state.problem, state.scalars, state.x
    searching = (now.status == Status.RUNNING.value) & ~now.restarting
    moved = x + state.direction.astype(x.dtype) * (now.search.step * now.length)
    # A direction that has broken down must not take the objective outside the bounds, as NaN would.
    moved = each(lambda old, new: jnp.where(searching & jnp.isfinite(new), new, old), x, moved)
    return replace(state, trial=problem.box.project(x, problem.layout.round(moved)))


def preconditioner(problem: Problem) -> Preconditioner:
    program = problem.precondition
    return None if program is None else lambda v: program(v.astype(problem.layout.dtype)).astype(v.dtype)


def _rules(state: State) -> line_search.Rules:
    return line_search.Rules(wolfe=state.problem.line_search == "wolfe").blind(state.model.pairs == 0)


def _as_trial(state: State, seen: Measurement, eps: float) -> line_search.Trial:
    now, limits = state.scalars, state.problem.limits
    return line_search.Trial(
        value=jnp.where(seen.finite, seen.value, jnp.nan),
        slope=seen.slope,
        predicted=seen.predicted,
        base=now.value,
        blur=now.watch.blur(now.value, eps),
        slack=jnp.maximum(now.watch.ceiling(now.value, eps) - now.value, 0),
        remaining=limits.max_line_search - now.search.trials - 1,
        last=now.evaluations + 1 >= limits.max_evaluations,
    )


@jax.named_scope("restart")  # `benchmarks.collectives` knows its all-reduces by this name.
def _forget(
    problem: Problem,
    mask: jax.Array,
    old: tuple[Model, jax.Array],
    x: Vector,
    gradient: Gradient,
    restarting: jax.Array,
) -> tuple[Model, jax.Array]:
    D, reach = first_step.metric(problem, x, gradient.g, restarting)
    return old[0].forget(mask, D), jnp.where(mask, reach, old[1])


def _move(
    problem: Problem,
    mask: jax.Array,
    at: Position,
    x: Vector,
    g: Vector,
    seen: Measurement,
    reach: jax.Array,
    stretch: jax.Array,
) -> Position:
    gradient, precondition = seen.gradient, preconditioner(problem)
    model = at.model.update(mask, seen.pair, gradient, precondition)
    direction = problem.box.restrict(x, gradient.g, model.direction(gradient, precondition, stretch))
    descent = -direction.dot(gradient.g)
    blind = first_step.length(problem, direction, model.D, descent, reach, gradient.unit)
    length = jnp.where(model.pairs > 0, model.gain * stretch * gradient.unit, blind)
    old = at.x, at.g, at.direction, at.length, at.descent
    x, g, direction, length, descent = select(mask, (x, g, direction, length, descent), old)
    return Position(x, g, model, direction, length, descent)


def _record(state: State, now: Scalars, stepped: jax.Array) -> Trace | None:
    if state.trace is None:
        return None
    index = jnp.where(stepped, now.iterations - state.problem.first_iteration - 1, len(state.trace.value))
    entries = Trace(now.value, now.gradient_norm, state.scalars.search.step, now.evaluations)
    return jax.tree.map(lambda column, entry: column.at[index].set(entry, mode="drop"), state.trace, entries)
