"""The method: one pure transition from a state and an evaluation to the next state.

x is the iterate, g its gradient, and r the reduced gradient: g with the L1 term, and with zeros where a wall
holds a variable. s is the step to the trial point, and y the change of g over it.

Nothing here branches. Every evaluation, accepted or not, runs the same code, so the objective is traced once
and no lane of a `vmap` waits for another's line search.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxlbfgs import _line_search as line_search
from jaxlbfgs import _stopping as stopping
from jaxlbfgs._curvature import Gradient, Pair, Preconditioner
from jaxlbfgs._state import Aux, Problem, Scalars, State, Trace
from jaxlbfgs._status import Status
from jaxlbfgs._vector import Vector, each, scalar, select

LEAST_CURVATURE = 1e-10  # s.y relative to the slope: an Armijo step or a wall does not guarantee any.
BOOST = 4.0  # After a step that met no curvature, the next first trial is this much longer.
SECANT_RANGE = (0.3, 3.0)  # How far the values may correct the curvature that the gradients show.


def transition(state: State, value: jax.Array, g: Vector, aux: Aux) -> State:
    """Take in the objective's value and gradient at `state.trial`, and choose the next trial."""
    problem, now = state.problem, state.scalars
    box, limits, live = problem.box, problem.limits, ~state.done
    eps = max(problem.layout.eps, float(jnp.finfo(value.dtype).eps))
    value = scalar(value) + box.penalty(state.trial)
    gradient, gradient_norm = _gradient(state, g)
    pair, slope, predicted = _measure(state, value, g, gradient, eps)
    finite = jnp.isfinite(value) & jnp.isfinite(pair.sg) & jnp.isfinite(gradient.unit)

    # Either the trial was x itself (a start, a resumption or a restart), or the line search judges it.
    searching = live & ~now.unverified & ~now.restarting
    opened = live & now.unverified & ~((value == now.value) & (gradient.unit == now.unit) & (pair.sy == 0))
    restarted = live & now.restarting
    verdict = line_search.advance(
        now.search,
        now.value,
        jnp.where(finite, value, jnp.nan),
        slope,
        predicted=predicted,
        ceiling=stopping.ceiling(now.watch, eps),
        remaining=limits.max_line_search - now.search.trials - 1,
        out_of_budget=now.evaluations + 1 >= limits.max_evaluations,
        wolfe=problem.line_search == "wolfe",
    )
    frozen = (pair.sg == 0) & (pair.sy == 0) & (value == now.value)  # The step is too short to change x.
    stepped = searching & verdict.accepted & ~frozen
    failed = searching & (verdict.failed | frozen)
    moved = stepped | opened | restarted

    # Learn from the step, and aim the next line search.
    pair = pair._replace(accepted=moved, usable=pair.usable & stepped)
    precondition = preconditioner(problem)
    model = state.model.update(pair, gradient, precondition)
    learnt = model.pairs > state.model.pairs
    model = model.forget(restarted, _restart_diagonal(state))
    direction = model.direction(gradient, None if box.is_free else box.at_wall(state.trial), precondition)
    direction = box.restrict(state.trial, gradient.g, direction)
    descent = -direction.dot(gradient.g)
    length = jnp.where(model.pairs > 0, model.gain * gradient.unit, _first_length(state, gradient, descent))
    first_step = jnp.where(stepped & ~learnt, BOOST * now.search.step, 1)
    search = line_search.start(value, -length * descent * gradient.unit, first_step)

    arrived = now._replace(
        value=value,
        unit=gradient.unit,
        gradient_norm=gradient_norm,
        length=length,
        descent=descent,
        search=search,
    )
    now = select(moved, arrived, now._replace(search=select(searching, verdict.search, now.search)))
    now = now._replace(
        iterations=now.iterations + stepped.astype(jnp.int32),
        evaluations=now.evaluations + live.astype(jnp.int32),
        non_finite=now.non_finite + (live & ~finite).astype(jnp.int32),
    )
    x, g, aux, direction = select(
        moved, (state.trial, g, aux, direction), (state.x, state.g, state.aux, state.direction)
    )

    # Stop, restart, or go on to the next trial.
    event = stopping.Event(
        opened=opened,
        stepped=stepped,
        failed=failed,
        finite=finite | ~moved,
        value=now.value,
        previous_value=state.scalars.value,
        gradient_norm=now.gradient_norm,
        decrement=jnp.abs(now.search.slope),
        has_curvature=model.pairs > 0,
        length=now.length,
        iterations=now.iterations,
        evaluations=now.evaluations,
    )
    decision = stopping.decide(
        now.watch, event, limits, eps, stopping.Iterate(x, g, box, problem.typical, problem.reach)
    )
    decided = now._replace(
        watch=decision.watch,
        status=decision.status,
        largest=jnp.where(decision.restart, decision.largest, now.largest),
        unverified=jnp.bool_(False),
        restarting=decision.restart,
    )
    now = select(live, decided, state.scalars)
    trace = _record(state, now, stepped)
    return replace(
        state,
        x=x,
        g=g,
        aux=aux,
        direction=direction,
        trial=_trial(problem, x, direction, now),
        model=model,
        scalars=now,
        trace=trace,
    )


def preconditioner(problem: Problem) -> Preconditioner:
    program = problem.precondition
    return None if program is None else lambda v: program(v.astype(problem.layout.dtype)).astype(v.dtype)


def _reciprocal(size: jax.Array, like: Vector) -> jax.Array:
    """1 / size, held within the range of `like`, below which a CPU flushes to zero."""
    tiny = float(jnp.finfo(like.dtype).tiny)
    return jnp.clip(1 / size, tiny, 1 / tiny)


def _gradient(state: State, g: Vector) -> tuple[Gradient, jax.Array]:
    """The reduced gradient at the trial, and the norm of the projected one."""
    box = state.problem.box
    r = box.reduce(state.trial, g)
    norm = r.max_abs()
    unit = jnp.where(norm == 0, 1, norm)
    projected_norm = norm if box.is_free else box.projected_gradient(state.trial, r).max_abs()
    return Gradient((r * _reciprocal(unit, r)).astype(state.direction.dtype), unit), projected_norm


def _measure(
    state: State, value: jax.Array, g: Vector, gradient: Gradient, eps: float
) -> tuple[Pair, jax.Array, jax.Array]:
    """The pair from x to the trial, the slope of the search there, and the first-order change of f."""
    box, now, dtype = state.problem.box, state.scalars, state.direction.dtype
    step = now.search.step
    s_unit, y_unit = step * now.length, jnp.maximum(gradient.unit, now.unit)
    s = state.trial - state.x
    y = box.gradient_change(state.trial, s, g - state.g)
    s, y = (s * _reciprocal(s_unit, s)).astype(dtype), (y * _reciprocal(y_unit, y)).astype(dtype)
    sy, sg = s.dot(y), s.dot(gradient.g)
    if box.is_free:
        slope, predicted = now.length * sg * gradient.unit, step * now.search.slope
    else:
        slope = now.length * box.off_walls(state.trial, state.direction).dot(gradient.g) * gradient.unit
        predicted = s_unit * s.dot((box.reduce(state.x, state.g) * _reciprocal(now.unit, g)).astype(dtype)) * now.unit

    # The cubic through both values and slopes gives the curvature at the new point rather than the step's
    # average (Biggs, 1971), unless rounding dominates the difference of the values.
    curvature, decrease = s_unit * sy * y_unit, now.value - value
    correction = jnp.clip(4 + 6 * (decrease + predicted) / curvature, *SECANT_RANGE)
    correction = jnp.where(jnp.abs(decrease) > min(1e6 * eps, eps**0.5 * 10) * jnp.abs(value), correction, 1)
    usable = (sy > 0) & (curvature >= LEAST_CURVATURE * jnp.abs(predicted))
    weight = s_unit / (y_unit * correction)
    return (
        Pair(s, y, y_unit, weight, sy, sg, now.length, now.descent, jnp.bool_(True), usable),
        slope,
        predicted,
    )


def _restart_diagonal(state: State) -> Vector:
    """After a stall, take each unknown's own size as its unit: steepest descent fails on mixed units."""
    largest = state.scalars.largest
    sizes = abs(state.trial) * _reciprocal(largest, state.trial)
    return each(
        lambda size: jnp.where(size > 0, jnp.maximum(size, 1e-12) ** 2, 1),
        sizes.astype(state.direction.dtype),
    )


def _first_length(state: State, gradient: Gradient, descent: jax.Array) -> jax.Array:
    """The step to try while no curvature is known: a given distance, in the metric of the diagonal."""
    problem, largest = state.problem, state.scalars.largest
    if problem.precondition is not None:
        return gradient.unit
    return jnp.where(largest > 0, largest, problem.reach) / jnp.sqrt(jnp.where(descent > 0, descent, 1))


def _trial(problem: Problem, x: Vector, direction: Vector, now: Scalars) -> Vector:
    distance = now.search.step * now.length
    searching = (now.status == Status.RUNNING.value) & ~now.restarting
    moved = x + direction.astype(x.dtype) * distance
    # A direction that has broken down must not take the objective outside the bounds, as NaN would.
    moved = each(lambda old, new: jnp.where(searching & jnp.isfinite(new), new, old), x, moved)
    return problem.box.project(x, problem.layout.round(moved))


def _record(state: State, now: Scalars, stepped: jax.Array) -> Trace | None:
    if state.trace is None:
        return None
    index = jnp.where(stepped, now.iterations - state.problem.first_iteration - 1, len(state.trace.value))
    entries = Trace(now.value, now.gradient_norm, state.scalars.search.step, now.evaluations)
    return jax.tree.map(lambda column, entry: column.at[index].set(entry, mode="drop"), state.trace, entries)
