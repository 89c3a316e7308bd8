"""How other packages make and change a state, apart from the transition."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method import line_search
from jaxlbfgs._method.curvature import Model
from jaxlbfgs._method.dense import Bfgs, Sr1
from jaxlbfgs._method.findings import Findings, Workspace
from jaxlbfgs._method.lbfgs import Lbfgs
from jaxlbfgs._method.progress import Progress
from jaxlbfgs._method.state import Aux, Phase, Problem, Scalars, State, Trace
from jaxlbfgs._method.status import Status, is_converged
from jaxlbfgs._vectors.control import Bundle
from jaxlbfgs._vectors.vector import Vector, place, scalar, select

# From this many unknowns on, an iteration's time goes into reading the history, which is then kept in
# float32. The iterate, its gradient and every test on them keep the working dtype.
COMPACT_SIZE = 1000


def first_state(problem: Problem, x: Vector, status: jax.Array, aux: Aux, trace: Trace | None) -> State:
    """A state that knows nothing yet, and asks for an evaluation at `x`."""
    compact = problem.layout.size >= COMPACT_SIZE and problem.method == "lbfgs"
    diagonal = x.full(1, np.float32 if compact else None)
    unknown, zero, one = scalar(jnp.nan), jnp.int32(0), scalar(1)
    scalars = Scalars(
        value=unknown,
        unit=one,
        gradient_norm=unknown,
        length=one,
        descent=one,
        search=line_search.start(unknown, unknown, one),
        progress=Progress.start(unknown, unknown),
        phase=jnp.int32(Phase.START),
        iterations=zero,
        evaluations=zero,
        non_finite=zero,
        status=status,
        resuming=jnp.bool_(True),
        standing=jnp.int32(Status.RUNNING),
    )
    model, workspace = _model(problem, diagonal), Workspace(x.full(0), x.full(0), x.full(False, bool))
    return place(
        State(
            problem,
            x,
            x.full(0),
            aux,
            diagonal.full(0),
            x,
            model,
            x.full(1),
            Bundle.of(Findings.start()),
            workspace,
            scalars,
            trace,
        ),
        x,
    )


def _model(problem: Problem, diagonal: Vector) -> Model:
    if problem.memory is not None:
        return Lbfgs.empty(diagonal, problem.memory)
    return (Bfgs if problem.method == "bfgs" else Sr1).empty(diagonal)


def resumed_state(state: State, problem: Problem, status: jax.Array, same_box: jax.Array, trace: Trace | None) -> State:
    """`state` on `problem`, asking for an evaluation at its iterate, since the objective may have changed."""
    now = state.scalars
    phase = jnp.where(same_box & (now.status != Status.NOT_FINITE.value), now.phase, Phase.START.value)
    stands = (now.status == Status.CONVERGED.value) & problem.limits.default_rule
    standing = jnp.where(stands, now.status, Status.RUNNING.value)
    now = now._replace(phase=phase, status=status, resuming=jnp.bool_(True), standing=standing)
    x = problem.box.clip(state.x)
    return place(replace(state, problem=problem, x=x, trial=x, scalars=now, trace=trace), x)


@jax.jit
def reopen(state: State, x: Vector, condition: jax.Array | bool = True) -> State:
    """If `condition` holds, ask for a new evaluation at `x`, and keep the history. A solve that has ended goes on."""
    now = state.scalars
    status = jnp.where(now.status == Status.INVALID_INPUT.value, now.status, Status.RUNNING.value)
    moved = replace(state, x=x)
    resumed = resumed_state(moved, state.problem, status, jnp.bool_(False), state.trace)
    x, trial, now = select(
        jnp.asarray(condition), (resumed.x, resumed.trial, resumed.scalars), (state.x, state.trial, now)
    )
    return replace(state, x=x, trial=trial, scalars=now)


def with_start_of(state: State, earlier: State) -> State:
    """`state`, measuring its progress from where `earlier` did: for an objective that `reopen` has not changed."""
    new, old = state.scalars.progress, earlier.scalars.progress
    kept = new._replace(first_value=old.first_value, first_gradient_norm=old.first_gradient_norm)
    progress = select(jnp.isfinite(old.first_value) & jnp.isfinite(old.first_gradient_norm), kept, new)
    return replace(state, scalars=state.scalars._replace(progress=progress))


def give_up_search(state: State) -> State:
    """Ask for the iterate's own value and gradient. They end the line search, and the check takes over."""
    now = state.scalars
    search = line_search.start(now.value, now.search.slope, now.search.step)
    return replace(state, trial=state.x, scalars=now._replace(search=search))


def question(state: State) -> tuple[State, jax.Array]:
    """If the solve has ended on its own, ask for an evaluation at its iterate, and say so.

    Its status stands unless that evaluation shows a new objective.
    """
    now = state.scalars
    failures = jnp.int32([Status.PRECISION_LIMIT, Status.LINE_SEARCH_FAILED, Status.DIVERGED])
    ended = is_converged(now.status) | (now.status == failures).any()
    asked = now._replace(status=jnp.int32(Status.RUNNING), resuming=jnp.bool_(True), standing=now.status)
    return replace(state, scalars=select(ended, asked, now)), ended


def uncounted(state: State, condition: jax.Array) -> State:
    """`state`, without its latest evaluation in the count if `condition` holds."""
    now = state.scalars
    return replace(state, scalars=now._replace(evaluations=now.evaluations - condition.astype(jnp.int32)))


def halt(state: State, status: Any, instead_of: Any = Status.RUNNING.value) -> State:
    """End the solves that are still running with `status`. Where that is `RUNNING`, they go on."""
    now = state.scalars
    return replace(state, scalars=now._replace(status=_halted(now.status, status, instead_of)))


@jax.jit
def _halted(current: jax.Array, status: jax.Array, instead_of: jax.Array) -> jax.Array:
    return jnp.where(current == instead_of, status, current)


def with_next_point(state: State, x: Vector) -> State:
    """For a caller that evaluates at `x`, and not exactly where the state asked."""
    return replace(state, trial=x)


def with_problem(state: State, problem: Problem | None) -> State:
    """A loop carries states without their problem, which does not change."""
    return replace(state, problem=problem)  # type: ignore[arg-type]


def map_model(function: Callable[[Any], Any], state: State) -> State:
    """`state`, with `function` applied to the pytree of its curvature model."""
    return replace(state, model=function(state.model))


def with_counts(state: State, other: State) -> State:
    """`state`, counting on from the iterations and evaluations of `other`."""
    counts = {name: getattr(other.scalars, name) for name in ("iterations", "evaluations", "non_finite")}
    return replace(state, scalars=state.scalars._replace(**counts))
