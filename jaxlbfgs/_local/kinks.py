"""Whether the gradient jumps just downhill of a point, as that of `abs` does. A solve can come to rest there.

The test bisects an interval, and keeps the half over which the gradient changes more. A smooth change is split evenly
once the interval is short enough. A jump stays whole.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._local.hessian import Local
from jaxlbfgs._local.loops import while_loop
from jaxlbfgs._local.point import Point
from jaxlbfgs._method import access
from jaxlbfgs._vectors.vector import Vector, each, scalar, select

REACH = 4  # The interval ends at this multiple of the distance over which curvature would cancel the slope.
EVEN = 0.55  # A half with no more than this share of the change is smooth. A jump that cancels the slope gives 0.6.
HALVINGS = 12  # A change that outlasts this many is a jump.
ROUNDING = 30  # A jump must exceed this many times the rounding of the gradient.


class Kink(NamedTuple):
    found: jax.Array
    jump: Vector  # of the gradient


class _End(NamedTuple):
    t: jax.Array  # the multiple of the step
    g: Vector


class _Search(NamedTuple):
    near: _End
    far: _End
    t: jax.Array  # to be evaluated next
    noise: jax.Array
    evaluations: jax.Array
    going: jax.Array


def find_kink(local: Local, point: Point, value: jax.Array | float, wanted: jax.Array | bool = True) -> Kink:
    """`value` is that of the objective at the point. A smooth minimum takes at most three evaluations, as a rule."""
    # The units are no guide here: to the solver, a kink looks like an unknown with a tiny unit.
    step = -each(jnp.sign, point.reduced) * local.steps(point.x, use_units=False)
    height = abs(scalar(value)) + abs(access.summary(local.state).first_value)

    def weigh(change: Vector, weights: Vector = step) -> jax.Array:
        return each(lambda change, step, w: jnp.where(step == 0, 0, change * w), change, step, weights).max_abs()

    slope = weigh(point.reduced)

    def advance(now: _Search) -> _Search:
        new = _End(now.t, local.evaluate(local.box.clip(point.x + step * now.t))[1])
        change = new.g - now.near.g
        first, second, whole = weigh(change), weigh(now.far.g - new.g), weigh(now.far.g - now.near.g)

        # The first evaluation measures the curvature, and the second is at the end of the interval.
        measuring, bisecting = now.evaluations == 0, now.evaluations >= 2
        noise = ROUNDING * local.eps * (weigh(change, point.x) + jnp.sqrt(first) * jnp.sqrt(height))
        noise = jnp.where(measuring, noise, now.noise)
        near, far = select(bisecting & (second > first), (new, now.far), (now.near, new))
        t = jnp.where(measuring, jnp.fmin(REACH * slope / first, 1), (near.t + far.t) / 2)
        kept = jnp.where(bisecting, jnp.maximum(first, second), first)
        going = jnp.where(measuring, REACH * slope, kept) > noise
        return _Search(near, far, t, noise, now.evaluations + 1, going & (~bisecting | (kept > EVEN * whole)))

    zero = jnp.zeros_like(slope)
    start = _Search(_End(zero, point.g), _End(zero, point.g), zero + 1, zero, jnp.int32(0), wanted & (slope > 0))
    end = while_loop(lambda now: now.going & (now.evaluations < 2 + HALVINGS), advance, start)
    return Kink(end.going, each(lambda jump, step: jnp.where(step == 0, 0, jump), end.far.g - end.near.g, step))
