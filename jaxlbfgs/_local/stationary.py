"""Whether the iterate of a finished solve is a stationary point of a smooth function, as derivatives assume."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.hessian import difference_steps
from jaxlbfgs._local.newton import Newton, Solution
from jaxlbfgs._method import access
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status, is_converged
from jaxlbfgs._problem.objective import evaluate
from jaxlbfgs._vectors.vector import Vector, each, scalar, select

MOST_STEP = 1e-2  # The longest Newton step, relative to x, from a point that still counts as a solution.
JUMP = 10  # At a kink the gradient changes this many times more over one short step than over the next...
LEAST_SLOPE = 1e-3  # ...and keeps this share of the change, which sets a kink apart from a narrow, smooth valley.
SUSPICIOUS = 0.1  # The share by which the two changes must differ for a closer look...
CLOSE = 0.01  # ...whose steps are at last this much shorter.
ACROSS = 3  # A step of this many times an unknown's size passes a kink at zero.

_BY_VALUE = (Status.FTOL_REACHED, Status.TARGET_REACHED)


def _ended_with(state: State, *statuses: Status) -> jax.Array:
    return functools.reduce(jnp.logical_or, (access.summary(state).status == status.value for status in statuses))


def ended_well(state: State) -> jax.Array:
    """Whether the status allows the iterate to be a solution."""
    return is_converged(access.summary(state).status) | _ended_with(state, Status.PRECISION_LIMIT)


def _is_short(step: Vector, state: State) -> jax.Array:
    size = jnp.maximum(state.x.max_abs(), MOST_STEP**2 * state.problem.typical.max_abs())  # The answer may be zero.
    return step.max_abs() <= MOST_STEP * size


def at_kink(newton: Newton, value: jax.Array | None = None) -> jax.Array:
    """Whether the gradient jumps just downhill of x, as that of `abs` does. A solve can converge there.

    Over a long step a gradient that levels off seems to jump, and curvature can hide a true jump. So a first look
    only raises the suspicion. In the second no unknown moves much further than across zero, and the third is shorter.
    `value` is that of an objective that is not the solver's own.
    """
    state, problem = newton.state, newton.state.problem
    value = access.summary(state).value - problem.box.penalty(state.x) if value is None else scalar(value)
    blur = newton.eps**0.5 * (abs(value) + abs(access.summary(state).first_value))
    # Where a start of zero is also the answer, x is only rounding, and steps of its size would see only noise.
    sizeless = (problem.typical.max_abs() == 0) & (state.x.max_abs() < problem.layout.eps ** (2 / 3))
    problem = replace(problem, typical=each(lambda typical: jnp.where(sizeless, 1, typical), problem.typical))
    # The model's units are no guide here: a kink looks to it like an unknown with a tiny unit.
    span, downhill = difference_steps(state.x, problem), -each(jnp.sign, newton.gradient)

    def weigh(change: Vector) -> jax.Array:
        weighted = each(lambda change, g, span: jnp.where(g * span == 0, 0, change * span), change, downhill, span)
        return weighted.max_abs()

    def look(last: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        looks = last[0]
        reach = span * scalar(jnp.where(looks == 2, CLOSE, 1))
        closer = each(lambda span, x: jnp.where(x == 0, span, jnp.minimum(span, ACROSS * abs(x))), reach, state.x)
        step = downhill * select(looks == 0, span, closer)

        def advance(last: tuple[Vector, Vector], steps: jax.Array) -> tuple[tuple[Vector, Vector], jax.Array]:
            there, g, _ = evaluate(newton.hessian.objective, state.x + step * steps)
            change = g - last[0]
            unexplained = scalar(there) - value - JUMP * (abs(g) + abs(newton.g)).dot(abs(step))
            return (g, change), jnp.stack([weigh(change), weigh(change - last[1]), unexplained])

        (first, _, unexplained), (second, bend, _) = lax.scan(advance, (newton.g, newton.g * 0), scalar([1, 2]))[1]
        sloped = weigh(newton.gradient) > LEAST_SLOPE * first
        # A step right out of a narrow well also ends on level ground, but far higher than the slopes can explain.
        found = (looks > 0) & sloped & (first > JUMP * second) & ~(unexplained > blur)
        return looks + 1, ~found & ((looks > 0) | (sloped & (bend > SUSPICIOUS * second))), found

    wanted = ended_well(state) & ~_ended_with(state, Status.GTOL_REACHED)
    return lax.while_loop(lambda last: (last[0] < 3) & last[1], look, (jnp.int32(0), wanted, wanted & False))[2]


def stopped_short(newton: Newton) -> jax.Array:
    """Whether a test of the value ended the solve far from the minimum, by the solver's own model."""
    state, limits = newton.state, newton.state.problem.limits
    if limits.ftol is None and limits.target is None:
        return jnp.bool_(False)
    known = access.remaining(state).known | (newton.gradient.max_abs() == 0)
    return _ended_with(state, *_BY_VALUE) & ~(known & _is_short(access.inverse_hessian(state, newton.gradient), state))


def solve_if_stationary(newton: Newton, b: Vector) -> Solution:
    """`newton.solve(b)`, which after a status that did not test the gradient also needs a short Newton step."""
    in_doubt = _ended_with(newton.state, *_BY_VALUE, Status.PRECISION_LIMIT) & (abs(b).sum() != 0)

    def turn(last: tuple[jax.Array, Solution]) -> tuple[jax.Array, Solution]:
        probing = last[0] == 2
        u, trusted = newton.solve(select(probing, newton.gradient, b))
        short = lax.cond(probing, lambda: _is_short(u, newton.state), lambda: ~probing)
        return last[0] - 1, Solution(u, last[1].trusted & trusted & short)

    # A loop of one or two turns compiles one solve for both.
    return lax.while_loop(lambda last: last[0] > 0, turn, (jnp.where(in_doubt, 2, 1), Solution(b, in_doubt | True)))[1]
