"""Whether the gradient jumps just downhill of a point, as that of `abs` does. A solve can come to rest there.

The test bisects an interval, and keeps the half over which the gradient changes more. A smooth change is split evenly
once the interval is short enough, and its entry then drops out. A jump stays whole.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._local.hessian import Local
from jaxlbfgs._local.loops import map_rows, while_loop
from jaxlbfgs._local.point import Point, random_like
from jaxlbfgs._method import access
from jaxlbfgs._vectors.vector import Vector, each, scalar, select

REACH = 4  # The interval ends at this multiple of the distance over which curvature would cancel the slope.
EVEN = 0.55  # A half with no more than this share of the change is smooth. A jump that cancels the slope gives 0.6.
HALVINGS = 12  # A change that outlasts this many is a jump.
ROUNDING = 30  # A jump must exceed this many times the rounding of the gradient...
SCATTER = 10  # ...and this many times the scatter of its own entry, which shows cancellation.
SPACING = 1 / 64  # of the probes for that scatter, in steps: enough to change all the rounding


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
    evaluations: jax.Array
    going: jax.Array


def find_kink(local: Local, point: Point, value: jax.Array | float, wanted: jax.Array | bool = True) -> Kink:
    """`value` is that of the objective at the point. A smooth minimum takes at most eight evaluations, as a rule."""
    # The solver's units are no guide here: to the solver, a kink looks like an unknown with a tiny unit.
    longest = -each(jnp.sign, point.reduced) * local.steps(point.x, use_units=False)
    change, scatter = _responses(local, point, longest)

    # Each unknown is weighed by its own curvature, or else a stiff one would drown a jump in a soft one.
    roots = each(jnp.sqrt, change) * each(jnp.sqrt, abs(longest))
    height = abs(scalar(value)) + abs(access.summary(local.state).first_value)
    noise = ROUNDING * local.eps * (_ratio(change * point.x, roots).max_abs() + jnp.sqrt(height))
    weights = _ratio(abs(longest), each(jnp.fmax, roots, scatter * abs(longest) * (SCATTER / noise)))

    def weigh(change: Vector) -> jax.Array:
        return each(lambda change, weight: jnp.where(weight == 0, 0, change * weight), change, weights).max_abs()

    reach = REACH * weigh(point.reduced)
    step = longest * each(lambda share: jnp.minimum(share, 1), _ratio(roots.full(1) * reach, roots))

    def advance(now: _Search) -> _Search:
        new = _End(now.t, local.evaluate(local.box.clip(point.x + step * now.t))[1])
        even = abs(now.far.g - now.near.g) * EVEN
        first, second = (
            weigh(each(lambda half, even: jnp.where(abs(half) > even, half, 0), half, even))
            for half in (new.g - now.near.g, now.far.g - new.g)
        )
        bisecting = now.evaluations > 0  # The first evaluation is at the end of the interval.
        near, far = select(bisecting & (second > first), (new, now.far), (now.near, new))
        kept = jnp.where(bisecting, jnp.maximum(first, second), first)
        return _Search(near, far, (near.t + far.t) / 2, now.evaluations + 1, kept > noise)

    origin = _End(jnp.zeros_like(reach), point.g)
    start = _Search(origin, origin, origin.t + 1, jnp.int32(0), wanted & (reach > noise))
    end = while_loop(lambda now: now.going & (now.evaluations <= HALVINGS), advance, start)
    return Kink(end.going, each(lambda jump, step: jnp.where(step == 0, 0, jump), end.far.g - end.near.g, step))


def _responses(local: Local, point: Point, step: Vector) -> tuple[Vector, Vector]:
    """By how much each entry of the gradient changes over a step of this size, and how much it scatters at its end.

    Four probes lie in a row near the end of the step. Two more have random signs, since an entry's change along one
    direction may cancel by chance. No change counts as less than the slope itself.
    """

    def probe(i: jax.Array) -> Vector:
        move = select(i < 4, step * (1 - SPACING * scalar(i)), step * each(jnp.sign, random_like(step, i)))
        return local.evaluate(local.box.clip(point.x + move))[1] - point.g

    def scatter(rows: jax.Array) -> jax.Array:
        return abs(jnp.diff(rows[:4], 2, axis=0)).max(0)

    changes = map_rows(probe, jnp.zeros_like(step.max_abs(), jnp.int32) + jnp.arange(6, dtype=jnp.int32))
    largest = each(lambda rows: jnp.where(jnp.isfinite(rows), abs(rows), 0).max(0), changes)
    return each(jnp.maximum, largest, abs(point.reduced)), each(scatter, changes)


def _ratio(a: Vector, b: Vector) -> Vector:
    return each(lambda a, b: jnp.where(b > 0, a / b, 0), a, b)
