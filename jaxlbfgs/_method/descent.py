"""The descent, on scalars alone: judge a trial, and decide when to hand over to the check. It declares no success."""

import jax
import jax.numpy as jnp

from jaxlbfgs._method import line_search
from jaxlbfgs._method.findings import Findings
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.progress import CREEP, LEAST, LEAST_ON_KINKS, PATIENCE, Progress
from jaxlbfgs._method.secant import Measurement
from jaxlbfgs._method.state import Phase, Scalars, State
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.stopping import Limits, first_of
from jaxlbfgs._method.turn import Turn
from jaxlbfgs._vectors.vector import select

BOOST = 4.0  # After a step that met no curvature, the next first trial is this much longer.
FIRST_REVIEW = 32  # The units are measured after this many iterations, and whenever their number has doubled.


def begin(turn: Turn, limits: Limits, pairs: jax.Array) -> Turn:
    """After the evaluation at x, on a new objective. A model that has learnt some `pairs` is kept."""
    seen = turn.seen
    status = jnp.where(seen.finite, turn.now.status, Status.NOT_FINITE.value)
    turn = turn.moved().noting(progress=Progress.start(seen.value, seen.gradient_norm), status=status)
    phase = jnp.where(_is_stationary(seen, limits), Phase.FLOOR.value, Phase.DESCEND.value)
    return turn.to(phase).restarted(pairs == 0)


def search(turn: Turn, state: State, seen: Measurement, precision: Precision) -> Turn:
    """After a trial of a line search."""
    old, descending = state.scalars, state.scalars.is_in(Phase.DESCEND)
    guessed = descending & (state.model.pairs == 0)
    rules, trial = line_search.Rules.of(state.problem.line_search, guessed), _as_trial(state, seen, precision)
    trial = trial._replace(value=jnp.where(guessed & line_search.has_leapt(old.search, trial), jnp.nan, trial.value))

    # The step may be too short to change x, and rounding can make a model indefinite.
    hopeless = (seen.unchanged & (seen.pair.sDs == 0) & (old.search.low.step == 0)) | ~(old.search.slope < 0)
    retried, failed = line_search.retry(old.search, trial, rules)
    rejected = select(failed | hopeless, turn.to(Phase.FLOOR), turn.noting(search=retried))
    accepted = _accept(turn, state, seen, precision, descending)
    return select(line_search.accepts(old.search, trial, rules) & ~hopeless, accepted, rejected)


def _as_trial(state: State, seen: Measurement, precision: Precision) -> line_search.Trial:
    now, limits, f = state.scalars, state.problem.limits, jnp.abs(state.scalars.value)
    blur = precision.blur * f + 4 * state.findings.open().noise
    # A step may end above the best value by the blur, but never above the first value.
    ceiling = jnp.minimum(jnp.minimum(now.value, now.progress.value) + blur, now.progress.first_value)
    return line_search.Trial(
        value=jnp.where(seen.finite, seen.value, jnp.nan),
        slope=seen.slope,
        predicted=seen.predicted,
        mismatch=jnp.abs(seen.value - now.value - seen.predicted - seen.curvature / 2) + precision.eps * f,
        base=now.value,
        blur=blur,
        slack=jnp.maximum(ceiling - now.value, 0),
        remaining=limits.max_line_search - now.search.trials - 1,
        last=now.evaluations + 1 >= limits.max_evaluations,
    )


def _accept(turn: Turn, state: State, seen: Measurement, precision: Precision, descending: jax.Array) -> Turn:
    old, limits, found = state.scalars, state.problem.limits, state.findings.open()
    turn, decrement = turn.stepped(), -old.search.slope
    size = old.progress.size(seen.value, precision, found.stiffness(precision.eps))
    progress = old.progress.after(
        seen.value, seen.gradient_norm, _gained(old, found, seen, size, precision, limits.default_rule)
    )

    iterations, modelled = turn.now.iterations, seen.pair.usable & (state.model.pairs > 0)
    is_small = modelled & (jnp.maximum(decrement, -seen.predicted) <= precision.handover * size) & limits.default_rule
    is_idle = progress.idle >= PATIENCE + jnp.where(found.fruitless == 0, iterations >> 2, 0)
    is_due = (iterations >= FIRST_REVIEW) & (iterations & (iterations - 1) == 0)
    phase = first_of(
        (is_small | is_idle | _is_stationary(seen, limits), Phase.FLOOR),
        (is_due, Phase.REVIEW),
        otherwise=Phase.DESCEND,
    )

    # A step that was cut short lowers f by little however far the minimum is, so the model must expect little too.
    decrease = jnp.maximum(jnp.abs(old.value - seen.value), decrement / 10)
    slowed = descending & modelled & limits.meets_ftol(decrease, jnp.maximum(jnp.abs(old.value), jnp.abs(seen.value)))
    turn = turn.noting(progress=progress, status=jnp.where(slowed, Status.FTOL_REACHED.value, old.status)).to(phase)
    step = jnp.where(descending & ~seen.pair.usable, BOOST * old.search.step, 1)
    return turn._replace(step=step).teaching(usable=descending & seen.pair.usable)


def _gained(
    old: Scalars, found: Findings, seen: Measurement, size: jax.Array, precision: Precision, default_rule: bool
) -> jax.Array:
    """Whether this iteration ends a run of idle ones."""
    least = jnp.where(found.kinked, LEAST_ON_KINKS, LEAST if default_rule else 0) * size
    spacing = precision.eps * jnp.abs(seen.value)
    fell = old.progress.value - seen.value > jnp.maximum(jnp.maximum(least, spacing), -CREEP * old.search.slope)
    # Where the values are too coarse to show progress, or a tolerance asks for more, the gradient shows it.
    flattened = (least <= spacing + found.noise) & (2 * seen.gradient_norm < old.progress.gradient_norm)
    return fell | flattened | old.search.capped


def _is_stationary(seen: Measurement, limits: Limits) -> jax.Array:
    return (seen.gradient_norm == 0) & limits.default_rule
