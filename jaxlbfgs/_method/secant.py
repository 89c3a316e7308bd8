"""What one evaluation shows: the gradient at the trial point, and the pair that leads there from the iterate.

r is the reduced gradient: g with the L1 term, and with zeros where a wall holds a variable. s is the step to the
trial point, and y the change of g over it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method import diagonal
from jaxlbfgs._method.curvature import Gradient, Pair, Preconditioner
from jaxlbfgs._method.state import State
from jaxlbfgs._vectors.control import together
from jaxlbfgs._vectors.vector import Vector, max_norms, scalar, shrink, sums

LEAST_CURVATURE = 1e-10  # s . y relative to the slope: an Armijo step or a wall does not guarantee any.
MOST_CORRECTION = 3.0  # How far the values may correct the curvature that the gradients show.


class Measurement(NamedTuple):
    value: jax.Array  # with the L1 penalty
    gradient: Gradient
    gradient_norm: jax.Array  # of the projected gradient
    pair: Pair
    slope: jax.Array  # of the line search, at the trial
    predicted: jax.Array  # the first-order change of f from the iterate to the trial
    curvature: jax.Array  # s . y, in the unit of f
    finite: jax.Array
    unchanged: jax.Array  # whether the value and the gradient are exactly those at the iterate

    @staticmethod
    def blank(state: State) -> Measurement:
        """Something of the right types, for a loop to start with."""
        vector, number, flag = state.direction, state.scalars.value, state.scalars.resuming
        pair = Pair(vector, vector, number, number, number, number, number, number, number, number, flag, flag)
        return Measurement(number, Gradient(vector, number), number, pair, number, number, number, flag, flag)


def measure(state: State, value: jax.Array, g: Vector, eps: float, precondition: Preconditioner) -> Measurement:
    box, now, D, trial, units = state.problem.box, state.scalars, state.model.D, state.trial, state.units
    r = box.reduce(trial, g)
    norm, gradient_norm = max_norms(r * units, box.projected_gradient(trial, r))
    unit = Gradient.unit_of(norm)
    s_unit, y_unit = now.search.step * now.length, jnp.maximum(unit, now.unit)
    s_unit = jnp.where(s_unit > 0, s_unit, 1)  # NaN, on resuming a solve whose start was not finite
    step = trial - state.x
    # In this order XLA does not store `r * units`.
    r, s = (shrink(r, unit, r.dtype) * units).astype(D.dtype), shrink(step / units, s_unit, D.dtype)
    y = shrink(box.gradient_change(trial, step, g - state.g) * units, y_unit, D.dtype)

    products = [s * y, s * r, s / D * s, y * diagonal.apply(D, y, precondition)]
    if not box.is_free:
        old = shrink(box.reduce(state.x, state.g) * units, now.unit, D.dtype)
        products += [box.off_walls(trial, state.direction) * r, s * old]
    sy, sg, sDs, yDy, *bent = sums(*products)
    slope = now.length * (bent[0] if bent else sg) * unit
    predicted = s_unit * bent[1] * now.unit if bent else now.search.step * now.search.slope
    value = scalar(value) + box.penalty(trial)

    # The cubic through both values and slopes gives the curvature at the new point rather than the step's
    # average (Biggs, 1971), unless noise dominates the difference of the values.
    curvature, decrease = s_unit * sy * y_unit, now.value - value
    correction = jnp.clip(4 + 6 * (decrease + predicted) / curvature, 1 / MOST_CORRECTION, MOST_CORRECTION)
    clear = jnp.abs(decrease) > 10 * (eps ** (2 / 3) * jnp.abs(value) + state.findings.open().noise)
    correction = jnp.where(clear, correction, 1)
    weight = s_unit / (y_unit * correction)
    usable = (sy > 0) & (curvature >= LEAST_CURVATURE * jnp.abs(predicted)) & (jnp.minimum(sDs, yDy) > 0)
    usable &= (weight > 0) & jnp.isfinite(weight * sy / yDy + sDs + yDy)
    finite = jnp.isfinite(value) & jnp.isfinite(sg) & jnp.isfinite(unit)
    unchanged = (value == now.value) & (yDy == 0) & (unit == now.unit)

    pair = Pair(s, y, now.length, now.descent, y_unit, weight, sy, sg, sDs, yDy, usable, jnp.bool_(True))
    seen = Measurement(value, Gradient(r, unit), gradient_norm, pair, slope, predicted, curvature, finite, unchanged)
    return together(seen)
