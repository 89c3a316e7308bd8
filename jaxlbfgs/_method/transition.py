"""The method: one pure transition from a state and an evaluation to the next state.

It has three stages. `judge` is the descent's view of the evaluation. `consult` adds the check's, which is rarely
needed. `settle` moves, learns, and aims the next trial. Every evaluation goes through the same code, so the objective
is traced once and no lane of a `vmap` waits for another's line search.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method import check, descent, line_search
from jaxlbfgs._method.curvature import Gradient, Model, Pair
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.secant import Measurement, measure
from jaxlbfgs._method.state import Aux, Phase, Problem, Scalars, State, Trace
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.turn import Turn
from jaxlbfgs._vectors.control import Bundle, changes_together, usually, when
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.sharding import conform_to, manual_axes
from jaxlbfgs._vectors.vector import Vector, each, select


class Position(NamedTuple):
    """The parts of the state that a rejected trial leaves alone."""

    x: Vector
    g: Vector
    model: Model
    direction: Vector
    descent: jax.Array


@record
class Pending:
    """A transition under way. The turn takes the place of the state's scalars and direction."""

    precision: Precision = static()
    state: State
    turn: Bundle[Turn]
    g: Vector  # at the trial
    aux: Aux

    @staticmethod
    def of(state: State, precision: Precision, turn: Turn, g: Vector, aux: Aux) -> Pending:
        return Pending(precision, replace(state, scalars=None, direction=None), Bundle.of(turn), g, aux)  # type: ignore[arg-type]

    @property
    def needs_check(self) -> jax.Array:
        return self.turn.open().needs_check

    def with_problem(self, problem: Problem | None) -> Pending:
        return replace(self, state=replace(self.state, problem=problem))  # type: ignore[arg-type]

    def settled(self, state: State) -> Pending:
        """The same buffers around `state`, with nothing left to do."""
        return Pending.of(state, self.precision, Turn.idle(state, self.turn.open().seen), self.g, self.aux)

    def unsettled_state(self) -> State:
        turn = self.turn.open()
        return replace(self.state, scalars=turn.now, direction=turn.direction)


def transition(state: State, value: jax.Array, g: Vector, aux: Aux, live: jax.Array | None = None) -> State:
    """Take in the objective's value and gradient at `state.trial`, and choose the next trial."""
    return settle(consult(judge(state, value, g, aux, ~state.done if live is None else live)))


def at_rest(state: State, value_dtype: np.dtype) -> Pending:
    """A transition that `settle` turns back into `state`."""
    precision = Precision.of(state.problem.layout.block_dtypes, value_dtype)
    return Pending.of(state, precision, Turn.idle(state, Measurement.blank(state)), state.g, state.aux)


def judge(state: State, value: jax.Array, g: Vector, aux: Aux, live: jax.Array) -> Pending:
    """What the descent makes of an evaluation. Nothing changes unless `live`."""
    problem, old = state.problem, state.scalars
    precision = Precision.of(problem.layout.block_dtypes, value.dtype)
    seen = measure(state, value, g, precision.eps, problem.preconditioner(state.units))
    idle = Turn.idle(state, seen).teaching(usable=jnp.bool_(False))
    turn = idle._replace(live=jnp.bool_(True)).noting(
        evaluations=old.evaluations + 1,
        non_finite=old.non_finite + (~seen.finite).astype(jnp.int32),
        resuming=jnp.bool_(False),
        standing=jnp.int32(Status.RUNNING),
    )

    # The evaluation was a trial of a line search, or a probe, or at x itself, where it may show a new objective.
    is_trial = old.is_in(Phase.DESCEND, Phase.VERDICT) & ~old.resuming
    is_same = old.resuming & seen.unchanged & ~old.is_in(Phase.START)
    turn = turn._replace(phase=jnp.where(old.resuming & ~is_same, Phase.START.value, old.phase))
    turn = turn.noting(status=jnp.where(is_same, old.standing, old.status))
    turn = select(is_trial, descent.search(turn, state, seen, precision), turn)
    descends = turn.was_in(Phase.DESCEND) & turn.now.is_in(Phase.DESCEND)
    turn = turn._replace(needs_check=jnp.where(is_trial, turn.turns & ~descends, ~is_same))
    aux = jax.tree.map(conform_to, aux, state.aux) if manual_axes() else aux
    state = replace(state, aux=select(live & old.resuming, aux, state.aux))
    return Pending.of(state, precision, select(live, turn, idle), g, aux)


def consult(pending: Pending) -> Pending:
    """Let the check have its say, if this turn needs it."""
    state = pending.state
    advance = functools.partial(check.advance, state.problem, pending.precision)
    carry = check.Carry(pending.turn, state.findings, state.workspace, state.units, state.model)
    carry = when(pending.needs_check, advance, carry, check.Points(state.x, state.g, state.trial, pending.g))
    state = replace(state, findings=carry.findings, workspace=carry.work, units=carry.units, model=carry.model)
    return replace(pending, state=state, turn=carry.turn)


def settle(pending: Pending) -> State:
    """Move if the trial was accepted, learn from it, and set the next one."""
    state, turn, problem = pending.state, pending.turn.open(), pending.state.problem
    by_model = turn.now.is_in(Phase.DESCEND, Phase.NEWTON)
    at = Position(state.x, state.g, state.model, turn.direction, turn.now.descent)
    operands = state.trial, pending.g, state.units, turn.seen.pair, turn.seen.gradient, turn.moves, by_model
    at = usually(turn.turns, functools.partial(_turn, problem), at, *operands, like=state.x)

    now = select(turn.turns, _start_search(turn, at, by_model, state.findings.open().probe_size), turn.now)
    now = _cap(now, problem, at, state.units, pending.precision)
    status = problem.limits.status(now.status, now.value, now.gradient_norm, now.iterations, now.evaluations)
    now = changes_together(now._replace(status=jnp.where(turn.live, status, now.status)), turn.now)
    aux, trace = select(turn.moves, pending.aux, state.aux), _record(state, turn)
    state = replace(state, x=at.x, g=at.g, aux=aux, direction=at.direction, model=at.model, scalars=now, trace=trace)
    return replace(state, trial=_next_trial(state))


def _next_trial(state: State) -> Vector:
    """At the end, and on resuming, it is x itself."""
    problem, now, x = state.problem, state.scalars, state.x
    going = (now.status == Status.RUNNING.value) & ~now.resuming
    moved = problem.layout.round(x + state.direction.astype(x.dtype) * (now.search.step * now.length) * state.units)
    # A direction that has broken down must not take the objective outside the bounds, as NaN would.
    moved = each(lambda old, new: jnp.where(going & jnp.isfinite(new), new, old), x, moved)
    if problem.max_step is not None:  # It may be less than the spacing of x.
        moved = each(lambda old, new, most: jnp.where(jnp.abs(new - old) <= most, new, old), x, moved, problem.max_step)
    return problem.box.project(x, moved)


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
    precondition = problem.preconditioner(units)
    x, g = select(moves, (trial, g), (at.x, at.g))
    model = at.model.update(mask, pair, gradient, precondition)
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


def _record(state: State, turn: Turn) -> Trace | None:
    if state.trace is None:
        return None
    now, stepped = turn.now, turn.moves & ~turn.was_in(Phase.START)
    index = jnp.where(stepped, now.iterations - state.problem.first_iteration - 1, len(state.trace.value))
    entries = Trace(now.value, now.gradient_norm, now.search.step, now.evaluations)
    return jax.tree.map(lambda column, entry: column.at[index].set(entry, mode="drop"), state.trace, entries)
