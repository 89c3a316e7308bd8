"""The unknowns' units: guessed from the start, and then measured with probes that move every unknown at once."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method.curvature import Pair, Preconditioner
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.state import Problem
from jaxlbfgs._vectors.control import together
from jaxlbfgs._vectors.vector import Vector, each, shrink, sums

NEGLIGIBLE = 1e-20  # A start this small says nothing about the size of the answer.
SMALLEST = 1e-30  # of a guessed unit, relative to the largest
DOUBT = 4.0  # A sum of squares of log |x| that is as likely to be chance as a difference of units.
CHANCE = 1.5  # The variance of log |x| over a field or a layer of weights, all in one unit, stays below this...
FEW = 10  # ...but this many unknowns are more likely to be separate quantities.
FIRST_SHARE = 1e-2  # The first trial changes x, and f, by at most this share...
LEAST_SHARE = 1e-4  # ...but x by at least this one, since f may be near zero by chance.

ODD = 30.0  # A response this many times above or below the usual one shows an odd unit...
SPREAD, SETTLED = 4.0, 1.0  # ...and so does this variance of the logarithms: at first, and once units are changing.
BY_CHANCE = 0.7  # the variance among unknowns that share one unit
MEMORY = 0.3  # A small response may be chance, so it counts as at least this share of the previous probe's.
SLOPE = 1e-4  # An unknown with a slope but no curvature responds with this share of its slope.
NO_RESPONSE = 1e-12  # What a response that was lost in rounding counts as.
MOST_GROWTH = 100.0  # of a unit in one round. Any more could throw an unknown far out on a plateau.
MOST_ROUNDS = 16
FAINT = (
    -5.0
)  # The logarithm of a response, below which the next probe goes downhill: uphill, a plateau may end in a wall.
VANISHED = 1e-3  # A slope that has fallen to this share has met a plateau.


def guess(problem: Problem, x: Vector, g: Vector) -> Vector:
    """`scale`, or else |x| to a power.

    The power is the slope with which log |g| falls against log |x|. That is 1 if the sizes differ by their units, and 0
    if they differ by chance.
    """
    if problem.scaled:
        return x.full(1) * problem.typical
    largest = x.max_abs()
    sizes = shrink(abs(x), jnp.where(largest > NEGLIGIBLE, largest, jnp.inf), x.dtype)
    logs = each(lambda size: jnp.where(size > SMALLEST, jnp.log(size), 0), sizes)

    known = each(lambda size, slope: ((size > SMALLEST) & (slope != 0)).astype(g.dtype), sizes, g)
    u, v = logs * known, each(lambda slope: jnp.log(jnp.where(slope == 0, 1, jnp.abs(slope))), g) * known
    count, su, sv, suu, suv = sums(known, u, v, u * u, u * v)
    count = jnp.maximum(count, 1)
    spread = jnp.maximum(suu - su * su / count, SMALLEST)
    beyond_chance = jnp.maximum(1 - CHANCE * jnp.maximum(count - FEW, 0) / spread, 0)
    power = jnp.clip((su * sv / count - suv) / (spread + DOUBT), 0, 1) * beyond_chance
    return each(jnp.exp, logs * power) * jnp.where(largest > NEGLIGIBLE, largest, 1)


def first_gain(
    problem: Problem, x: Vector, value: jax.Array, g: Vector, precondition: Preconditioner, precision: Precision
) -> jax.Array:
    """The multiple of the preconditioned gradient that makes the first trial, in the scaled unknowns.

    That trial is short. The curvature that it shows gives a length that depends on neither the origin nor the units.
    """
    largest = g.max_abs()
    g = shrink(g, largest, g.dtype)
    d = g if precondition is None else precondition(g)
    gd, dd, xx = sums(g * d, d * d, x * x)
    norm = jnp.sqrt(dd)
    slope, size = largest * gd / norm, 1 if problem.scaled else jnp.where(xx > NEGLIGIBLE, jnp.sqrt(xx), 1)
    least = max(LEAST_SHARE, 4 * max(precision.spacings))
    length = jnp.maximum(FIRST_SHARE * jnp.minimum(jnp.abs(value) / slope, size), least * size)
    return jnp.where(slope > 0, length / norm / largest, 1 / jnp.where(value == 0, 1, jnp.abs(value)))


class Round(NamedTuple):
    """The outcome of a round of equilibration."""

    units: Vector
    responses: Vector  # logarithms, over the usual one, that the next round should expect at least
    inert: Vector
    is_odd: jax.Array  # whether another round is needed
    changed: jax.Array
    inverse_curvature: jax.Array  # over that of the pair's weight


def equilibrate(last: Round, pair: Pair, slopes: Vector, D: Vector, walled: Vector, number: jax.Array) -> Round:
    """A round of Ruiz's equilibration, from a probe that moved each unknown by about its unit.

    If the units are right, the gradient responds alike in all of them. `slopes` is the gradient at x, scaled as y is.
    """
    root, is_first = each(jnp.sqrt, D), number == 0
    response = (abs(pair.y) + abs(slopes) * SLOPE) * root

    # An unknown that a wall held says nothing. One that did not move at all has far too small a unit.
    was_inert = each(lambda inert: inert & ~is_first, last.inert)
    silent = each(lambda response, s, walled: (response == 0) & ((s != 0) | walled), response, pair.s, walled)
    counted = each(lambda silent, inert: (~silent & ~inert).astype(D.dtype), silent, was_inert)
    logs = each(lambda response: jnp.log(jnp.maximum(response, NO_RESPONSE)), response)
    count, total, yDy = sums(counted, logs * counted, pair.y * D * pair.y)
    mean = total / jnp.maximum(count, 1)
    least = each(lambda log: jnp.where(is_first, -jnp.inf, log.astype(D.dtype)), last.responses)
    logs = each(jnp.maximum, logs - mean, least) * counted

    # The smallest of many responses is small by chance.
    highest, lowest = math.log(ODD), -math.log(ODD * math.sqrt(D.size))
    outliers, squares = sums(each(lambda log: ((log > highest) | (log < lowest)).astype(log.dtype), logs), logs * logs)
    variance = squares / jnp.maximum(count, 1)
    is_odd = ((outliers > 0) | (variance > jnp.where(number > 1, SETTLED, SPREAD))) & (number < MOST_ROUNDS)
    # Until the units have settled, the usual response sizes the next probe better than the stiffest does.
    inverse = jnp.where(is_odd, jnp.exp(-mean), jnp.abs(pair.sy) / yDy)
    trust = jnp.maximum(1 - BY_CHANCE / variance, 0).astype(D.dtype)
    is_odd, changed, inverse, trust = together((is_odd, is_odd & ~is_first, inverse, trust))

    def is_inert(log: jax.Array, slope: jax.Array, y: jax.Array, s: jax.Array, silent: jax.Array) -> jax.Array:
        return (s != 0) & (silent | ((log < lowest) & (jnp.abs(slope + y) < VANISHED * jnp.abs(slope))))

    def growth(log: jax.Array, inert: jax.Array) -> jax.Array:
        wanted = jnp.minimum(-jnp.where(jnp.abs(log) > math.log(10), log, trust * log) / 2, math.log(MOST_GROWTH))
        return jnp.where(changed & ~inert, wanted, 0)

    inert = each(jnp.logical_or, was_inert, each(is_inert, logs, slopes, pair.y, pair.s, silent))
    grown, dtype = each(growth, logs, inert), last.units.dtype
    tiny = float(jnp.finfo(dtype).tiny)
    units = each(lambda unit, log: jnp.clip(unit * jnp.exp(log).astype(dtype), tiny, 1 / tiny), last.units, grown)
    return Round(units, (logs + grown + math.log(MEMORY)).astype(dtype), inert, is_odd, changed, inverse)


def away_from_plateaus(step: Vector, slopes: Vector, responses: Vector, inert: Vector, is_known: jax.Array) -> Vector:
    """The `step` of a random probe, in the light of the previous round."""

    def steered(step: jax.Array, slope: jax.Array, response: jax.Array, inert: jax.Array) -> jax.Array:
        is_faint = is_known & (response < FAINT) & (slope != 0)
        return jnp.where(is_known & inert, 0, jnp.where(is_faint, -jnp.sign(slope) * jnp.abs(step), step))

    return each(steered, step, slopes, responses, inert)
