"""What other packages may read from a state, besides its `problem`, `x`, `g`, `aux`, `trace` and `done`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method import diagonal
from jaxlbfgs._method.findings import Findings
from jaxlbfgs._method.state import Phase, State
from jaxlbfgs._vectors.vector import Vector, each, select

MOST_PER_PAIR = 2  # Unknowns for each pair, beyond which the pairs save fewer products than they cost.


class Summary(NamedTuple):
    """The numbers that describe a solve so far. For a batch, each has the batch's shape."""

    status: jax.Array
    value: jax.Array  # at x, with the L1 penalty
    first_value: jax.Array  # at the start, on the present objective
    gradient_norm: jax.Array  # the max-norm of the projected gradient at x
    iterations: jax.Array
    evaluations: jax.Array
    non_finite: jax.Array  # evaluations that gave NaN or infinity


class Remaining(NamedTuple):
    """How far x is from the minimum, by the solver's estimate. It means nothing unless it is `known`."""

    step: Vector
    decrease: jax.Array
    known: jax.Array


def summary(state: State) -> Summary:
    now = state.scalars
    counts = now.iterations, now.evaluations, now.non_finite
    return Summary(now.status, now.value, now.progress.first_value, now.gradient_norm, *counts)


def next_point(state: State) -> Vector:
    """Where the objective is to be evaluated next."""
    return state.trial


def is_checking(state: State) -> jax.Array:
    """Whether the descent has handed over, so that the next point belongs to the check."""
    return state.scalars.is_in(Phase.FLOOR, Phase.UNITS, Phase.NEWTON, Phase.VERDICT)


def retries(state: State) -> jax.Array:
    """How many trials the descent's line search has rejected, once one of them has overshot."""
    now = state.scalars
    return jnp.where(now.is_in(Phase.DESCEND) & jnp.isfinite(now.search.high.step), now.search.trials, 0)


def remaining(state: State) -> Remaining:
    now = state.scalars
    step = state.direction.astype(state.x.dtype) * now.length * state.units
    return Remaining(step, jnp.abs(now.search.slope), now.is_in(Phase.DESCEND) & (state.model.pairs > 0))


def findings(state: State) -> Findings:
    """What the latest check measured."""
    return state.findings.open()


def inert(state: State) -> Vector:
    """The unknowns on which the latest check found that f does not depend."""
    return state.workspace.inert


def units(state: State) -> Vector:
    """The unknowns' units, up to a common factor: the root of the model's diagonal of the inverse Hessian."""
    return state.units * each(jnp.sqrt, state.model.D.astype(state.x.dtype))


def inverse_hessian(state: State, v: Vector) -> Vector:
    """The model's product on the variables that are not at a wall."""
    box, model = state.problem.box, state.model
    v = box.off_walls(state.x, v)
    size = (v * state.units).max_abs()
    size = jax.lax.stop_gradient(jnp.where(size > 0, size, 1))
    scaled = (v * state.units / size).astype(state.direction.dtype)
    product = model.apply(scaled, state.problem.preconditioner(state.units)).astype(v.dtype)
    # Without a pair, the gain and the diagonal have arbitrary sizes.
    initial = v if state.problem.precondition is None else product * size * state.units
    return box.off_walls(state.x, select(model.pairs > 0, product * (model.gain * size) * state.units, initial))


def hessian_preconditioner(state: State) -> Callable[[Vector], Vector]:
    """`v -> M v`, where M approximates the inverse Hessian up to a factor, for use at each step of a linear solve.

    Of a large L-BFGS model it is only the initial matrix: see `benchmarks/derivatives.py`.
    """
    problem, like = state.problem, state.model.D
    given = problem.preconditioner(state.units)
    scale = state.units / state.units.max_abs()
    if problem.memory is not None and problem.layout.size > MOST_PER_PAIR * problem.memory:
        return lambda v: diagonal.apply(like.astype(v.dtype), v * scale, given) * scale
    linear = None if given is None else _declared_linear(given)
    # Linearising does once, here, all the work that does not depend on `v`.
    apply = jax.linearize(lambda v: state.model.apply(v, linear), like.full(1))[1]
    return lambda v: apply((v * scale).astype(like.dtype)).astype(v.dtype) * scale


def _declared_linear(function: Callable[[Vector], Vector]) -> Callable[[Vector], Vector]:
    """The user's preconditioner is linear, whether or not JAX can differentiate it."""
    linear = jax.custom_jvp(function)
    linear.defjvp(lambda primals, tangents: (function(*primals), function(*tangents)))
    return linear


def model_arrays(state: State) -> list[jax.Array]:
    """The arrays of the curvature model, which are most of a state's memory."""
    return jax.tree.leaves(state.model)
