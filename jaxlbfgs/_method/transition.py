"""The method: one pure transition from a state and an evaluation to the next state.

Every evaluation, accepted or not, goes through the same code, so the objective is traced once and no lane of a
`vmap` waits for another's line search.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method import check, descent, line_search
from jaxlbfgs._method.curvature import Gradient, Model, Pair, Preconditioner
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.secant import Measurement, measure
from jaxlbfgs._method.state import Aux, Phase, Problem, Scalars, State, Trace
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.turn import Turn
from jaxlbfgs._vectors.control import Bundle, together, usually, when
from jaxlbfgs._vectors.vector import Vector, each, scalar, select


class Position(NamedTuple):
    """The parts of the state that a rejected trial leaves alone."""

    x: Vector
    g: Vector
    model: Model
    direction: Vector
    descent: jax.Array


def transition(state: State, value: jax.Array, g: Vector, aux: Aux) -> State:
    """Take in the objective's value and gradient at `state.trial`, and choose the next trial."""
    state = digest(state, value, g, aux, ~state.done)
    return propose(replace(state, scalars=together(state.scalars)))


def digest(state: State, value: jax.Array, g: Vector, aux: Aux, live: jax.Array) -> State:
    """Judge the trial, move there if it is accepted, and aim the next one. Nothing changes unless `live`."""
    problem, old = state.problem, state.scalars
    precision = Precision.of(problem.layout.block_dtypes, value.dtype)
    seen = measure(state, value, g, precision.eps, preconditioner(problem, state.units))

    turn, is_rare = _judge(state, seen, precision, live)
    carry = check.Carry(Bundle.of((turn, is_rare)), state.findings, state.workspace, state.units, state.model)
    advance = functools.partial(check.advance, problem, precision)
    carry = when(carry.turn.open()[1], advance, carry, check.Points(state.x, state.g, state.trial, g))
    (turn, _), (_, findings, workspace, units, model) = carry.turn.open(), carry

    by_model = turn.now.is_in(Phase.DESCEND, Phase.NEWTON)
    at = Position(state.x, state.g, model, turn.direction, old.descent)
    operands = state.trial, g, units, turn.seen.pair, turn.seen.gradient, turn.moves, by_model
    at = usually(turn.turns, functools.partial(_turn, problem), at, *operands, like=g)

    now = select(turn.turns, _start_search(turn, at, by_model, findings.open().probe_size), turn.now)
    now = _cap(now, problem, at, units, precision)
    status = problem.limits.status(now.status, now.value, now.gradient_norm, now.iterations, now.evaluations)
    now = now._replace(status=jnp.where(live, status, old.status))
    aux = select(turn.moves | (live & old.resuming), aux, state.aux)
    trace = _record(state, now)
    return State(problem, at.x, at.g, aux, at.direction, state.trial, at.model, units, findings, workspace, now, trace)


def propose(state: State) -> State:
    """Set the next trial, which is x itself at the end."""
    problem, now, x = state.problem, state.scalars, state.x
    going = now.status == Status.RUNNING.value
    moved = problem.layout.round(x + state.direction.astype(x.dtype) * (now.search.step * now.length) * state.units)
    # A direction that has broken down must not take the objective outside the bounds, as NaN would.
    moved = each(lambda old, new: jnp.where(going & jnp.isfinite(new), new, old), x, moved)
    if problem.max_step is not None:  # It may be less than the spacing of x.
        moved = each(lambda old, new, most: jnp.where(jnp.abs(new - old) <= most, new, old), x, moved, problem.max_step)
    return replace(state, trial=problem.box.project(x, moved))


def preconditioner(problem: Problem, units: Vector) -> Preconditioner:
    """The user's, in the scaled unknowns."""
    program = problem.precondition
    return None if program is None else lambda v: (program(v.astype(units.dtype) / units) / units).astype(v.dtype)


def _judge(state: State, seen: Measurement, precision: Precision, live: jax.Array) -> tuple[Turn, jax.Array]:
    """What the descent makes of the evaluation, and whether the check has anything to add."""
    old, no = state.scalars, jnp.bool_(False)
    now = old._replace(
        evaluations=old.evaluations + live.astype(jnp.int32),
        non_finite=old.non_finite + (live & ~seen.finite).astype(jnp.int32),
        resuming=old.resuming & ~live,
        standing=jnp.where(live, Status.RUNNING.value, old.standing),
    )
    turn = Turn(now, no, no, no, scalar(1), old.phase, old.value, seen, state.direction)
    turn = turn.teaching(usable=no)

    is_same = seen.unchanged & ~old.is_in(Phase.START)
    resumed = select(is_same, turn.noting(status=old.standing), descent.begin(turn, state, seen))
    is_trial = old.is_in(Phase.DESCEND, Phase.VERDICT)
    searched = select(is_trial, descent.search(turn, state, seen, precision), turn)
    turn = select(live, select(old.resuming, resumed, searched), turn)

    is_ordinary = turn.now.is_in(Phase.DESCEND) & ~turn.restarts & turn.was_in(Phase.DESCEND)
    return turn, live & jnp.where(is_trial | old.resuming, turn.turns & ~is_ordinary, True)


def _turn(
    problem: Problem,
    mask: jax.Array,
    at: Position,
    trial: Vector,
    g: Vector,
    units: Vector,
    pair: Pair,
    gradient: Gradient,
    moves: jax.Array,
    by_model: jax.Array,
) -> Position:
    """Move, learn the pair, and take the model's direction. The descent and the check share these kernels."""
    precondition = preconditioner(problem, units)
    x, g = select(moves, (trial, g), (at.x, at.g))
    model = at.model.update(mask & (moves | by_model), pair, gradient, precondition)
    direction = problem.box.restrict(x, gradient.g, model.direction(gradient, precondition))
    direction = select(mask & by_model, direction, at.direction)
    return Position(x, g, model, direction, jnp.where(mask, -direction.dot(gradient.g), at.descent))


def _start_search(turn: Turn, at: Position, by_model: jax.Array, probe_size: jax.Array) -> Scalars:
    now, unit = turn.now, turn.seen.gradient.unit
    length = jnp.where(by_model, at.model.gain * unit, now.length)
    slope = -length * at.descent * unit
    step = jnp.where(now.is_in(Phase.NEWTON), jnp.sqrt(probe_size) / jnp.sqrt(jnp.abs(slope)), turn.step)
    return now._replace(length=length, descent=at.descent, search=line_search.start(now.value, slope, step))


def _cap(now: Scalars, problem: Problem, at: Position, units: Vector, precision: Precision) -> Scalars:
    """Shorten the whole step until it is within `max_step`, with room for the rounding of the trial."""
    if problem.max_step is None:
        return now
    eps, moduli = 4 * max(precision.spacings), problem.layout.moduli
    room = each(lambda most, x: jnp.maximum(most * (1 - eps) - eps * x, most / 2), problem.max_step, moduli(at.x))
    longest = 1 / (now.length * (moduli(at.direction.astype(units.dtype) * units) / room).max_abs())
    step = now.search.step
    return now._replace(search=now.search._replace(step=jnp.fmin(step, longest), capped=step >= longest))


def _record(state: State, now: Scalars) -> Trace | None:
    if state.trace is None:
        return None
    stepped = now.iterations > state.scalars.iterations
    index = jnp.where(stepped, now.iterations - state.problem.first_iteration - 1, len(state.trace.value))
    entries = Trace(now.value, now.gradient_norm, state.scalars.search.step, now.evaluations)
    return jax.tree.map(lambda column, entry: column.at[index].set(entry, mode="drop"), state.trace, entries)
