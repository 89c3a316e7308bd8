"""When to stop, and with which status. `docs/stopping.md` explains the rule.

d is the decrement g . H g, and G the sensitivity, sum |g x|. d trusts the model. G does not: on a convex function
it bounds the decrease that is left, unless an unknown is wrong by more than its own size. Both have the unit of f,
whatever the units of the unknowns. `python -m benchmarks.stopping` measures the constants.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method.box import Box
from jaxlbfgs._method.stalls import FINAL, MATERIAL, RESTARTED, Event, Watch, observe
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.control import rarely
from jaxlbfgs._vectors.vector import Vector, each, sums

TIGHT = 2e-12  # d over f at a minimum, and the relative error of x where f vanishes
SETTLED = 1e-5  # the model's next step at a minimum, relative to each unknown
ROUNDINGS = 30  # Rounding x to eps changes f by about eps G. This many times that is still the floor.
INSENSITIVE = 0.1  # G over f, up to which a stall on a smooth objective needs no further explanation
SMOOTH = 100.0  # the least `Watch.bend` of a smooth minimum
FAR, RUNAWAY = 1e7, 1e30  # growth of x, or minus f, that means divergence: after a breakdown, and by itself


class Limits(NamedTuple):
    """A tolerance that was not given is None. The budgets are totals, counted from the first call."""

    gtol: jax.Array | None
    ftol: jax.Array | None
    target: jax.Array | None
    max_iterations: jax.Array
    max_evaluations: jax.Array
    max_line_search: jax.Array

    @property
    def default_rule(self) -> bool:
        return self.gtol is None and self.ftol is None

    def is_valid(self) -> jax.Array:
        valid = (self.max_iterations >= 0) & (self.max_evaluations >= 0) & (self.max_line_search >= 1)
        for tolerance in (self.gtol, self.ftol):
            valid &= True if tolerance is None else tolerance >= 0
        return valid if self.target is None else valid & ~jnp.isnan(self.target)


class Precision(NamedTuple):
    value: float  # the relative spacing of f: of its own dtype, or of the finest leaf's if that is coarser
    params: float  # that of the coarsest leaf, or of f if that is coarser

    @staticmethod
    def of(leaves: tuple[np.dtype, ...], value: np.dtype) -> Precision:
        spacings = [max(float(jnp.finfo(dtype).eps), float(jnp.finfo(value).eps)) for dtype in leaves]
        return Precision(min(spacings), max(spacings))


class Iterate(NamedTuple):
    x: Vector
    g: Vector
    direction: Vector
    length: jax.Array  # the model's step is `length * direction`
    lagging: Callable[[], Vector]  # `odd_units.lagging`, left for the survey to compute
    box: Box
    typical: Vector  # the size of each unknown: `scale`, or else that of the start
    extent: jax.Array  # the largest typical size, and at least 1


class Survey(NamedTuple):
    """Sums over the unknowns at the iterate, too costly to take at every iteration."""

    sensitivity: jax.Array
    typical_sensitivity: jax.Array  # with each |x| raised to its typical size
    motion: jax.Array  # the sum of the model's steps, each relative to that size
    growth: jax.Array  # sum |x|, over the extent
    lagging: jax.Array


class Decision(NamedTuple):
    watch: Watch
    status: jax.Array
    restart: jax.Array  # evaluate the iterate again, and apply the remedy that `watch.stalls` names


def _survey(iterate: Iterate, wanted: jax.Array) -> Survey:
    """Zeros, at no cost, unless `wanted`."""

    def take() -> list[jax.Array]:
        x, r = abs(iterate.x), abs(iterate.box.reduce(iterate.x, iterate.g))
        size = each(jnp.maximum, x, iterate.typical)
        motion = each(lambda d, size: jnp.where(d == 0, 0, jnp.abs(d) / size), iterate.direction.astype(x.dtype), size)
        return sums(r * x, r * size, motion, x, iterate.lagging().astype(x.dtype))

    G, typical, motion, total, lagging = rarely(wanted, take, like=iterate.x)
    return Survey(G, typical, motion * iterate.length, total / iterate.extent, lagging)


def _size(watch: Watch, event: Event, found: Survey, decrement: jax.Array, eps: float) -> jax.Array:
    """`watch.size`, raised for a start near the answer. G^2 / d is how much f would rise if x were doubled, which
    tells such a start from a large constant in f."""
    G = found.sensitivity
    return jnp.fmax(watch.size(event.value, eps), jnp.minimum(jnp.abs(event.value), G * (G / decrement)))


def _is_minimum(watch: Watch, event: Event, found: Survey, eps: float) -> jax.Array:
    """Whether the solve may end on its way down, without a stall."""
    f, d, G = jnp.abs(event.value), event.decrement, found.sensitivity
    # One stiff unknown can inflate both sums and hide what the others have left. The caps only add caution.
    at_origin = max(TIGHT / 100, eps**1.5) * found.typical_sensitivity
    near_zero = jnp.minimum(max(TIGHT, eps) * G, MATERIAL) + jnp.minimum(at_origin, MATERIAL**2 / 100)
    vanishes = (f <= jnp.abs(watch.first)) & (jnp.maximum(f, d) <= near_zero)
    if eps > TIGHT:  # With so few digits, a shoulder or an unknown in odd units looks the same. Only a probe can tell.
        return vanishes
    size = _size(watch, event, found, d, eps)
    return vanishes | ((d <= TIGHT * size) & (eps**0.5 * size >= G) & (found.motion <= SETTLED) & (found.lagging == 0))


def _judge_stall(watch: Watch, event: Event, found: Survey, precision: Precision) -> tuple[jax.Array, jax.Array]:
    """After a probe in vain: whether this is a minimum, and whether rounding at least explains the stall."""
    eps, G, drop = precision.value, found.sensitivity, watch.first - event.value
    # Rounding in the gradient can pass for a lag, and inflate the model. At a smooth final stall, G is the bound.
    d = jnp.where((watch.stalls >= FINAL) & (watch.bend >= SMOOTH), jnp.minimum(watch.promise, G), watch.promise)
    size, floor = _size(watch, event, found, d, eps), ROUNDINGS * precision.params * G
    insensitive = INSENSITIVE * watch.size(event.value, eps) >= G
    sharp = (watch.stalls >= FINAL) & (watch.bend >= precision.params**-0.3)
    smooth = sharp | (watch.bend >= SMOOTH)

    # Rounding alone gives a close fit a G far above f, but also a valley too narrow to follow. A valley shows in the
    # pairs, or is reached from far away. Where G is just rounding beside the decrease, the model is spared a restart.
    rounded = (eps * drop <= 10 * G) & (3000 * eps * drop >= G)
    explained = ((eps * watch.condition <= 0.1) & (eps * drop <= 100 * G)) | (jnp.abs(event.value) <= floor)
    noise = jnp.minimum(watch.noise, 10 * MATERIAL * size)
    spent = d <= 10 * eps * size + floor + noise + max(TIGHT, eps) * jnp.minimum(drop, 1)
    # A kink stalls a solve too. So a G that the spacing of f does not explain needs a sign of smoothness.
    plausible = (1e4 * eps**0.5 * watch.size(event.value, eps) >= G) | ((watch.stalls >= FINAL) & smooth)
    slowed = insensitive & plausible & (spent | (d <= 10 * MATERIAL * size))
    minimum = (watch.stalls >= RESTARTED) & (slowed | (spent & explained & (rounded | sharp)))
    return minimum, (insensitive | smooth) & (d <= precision.params**0.5 * (G + jnp.maximum(size, drop)))


def decide(watch: Watch, event: Event, limits: Limits, precision: Precision, iterate: Iterate) -> Decision:
    eps, f = precision.value, jnp.abs(event.value)
    watch, stalled = observe(watch, event, eps, limits.default_rule)
    final = stalled & (watch.stalls >= FINAL)

    close = f <= eps**0.5 * jnp.abs(watch.first)
    close = event.has_curvature & (close if eps > TIGHT else close | (event.decrement <= TIGHT * f))
    periodic = event.stepped & (event.iterations & 7 == 0)
    found = _survey(iterate, (watch.stalls >= RESTARTED) | periodic | (close & limits.default_rule))
    at_floor, rounding = _judge_stall(watch, event, found, precision)

    reasons = [(~event.finite, Status.NOT_FINITE)]
    if limits.target is not None:
        reasons.append((event.value <= limits.target, Status.TARGET_REACHED))
    reasons.append((found.growth > RUNAWAY, Status.DIVERGED))
    if limits.default_rule:
        converged = (event.gradient_norm == 0) | at_floor | (close & _is_minimum(watch, event, found, eps))
        reasons.append((converged, Status.CONVERGED))
    else:
        reasons.append((event.gradient_norm <= (0 if limits.gtol is None else limits.gtol), Status.GTOL_REACHED))
    if limits.ftol is not None:
        # A step that was cut short lowers f by little however far the minimum is.
        enough = limits.ftol * jnp.maximum(jnp.maximum(f, jnp.abs(event.previous_value)), 1)
        slowed = (jnp.abs(event.previous_value - event.value) <= enough) & (event.decrement <= 10 * enough)
        slowed = (event.stepped & slowed) | (at_floor & (watch.promise <= enough))
        reasons.append((slowed & (limits.ftol > 0), Status.FTOL_REACHED))
    reasons += [
        (final & rounding, Status.PRECISION_LIMIT),
        (final & ((found.growth > FAR) | (event.value < -RUNAWAY)), Status.DIVERGED),
        (final, Status.LINE_SEARCH_FAILED),
    ]
    verdict = _first_of(reasons, jnp.int32(Status.RUNNING.value))
    budgets = [
        (event.iterations >= limits.max_iterations, Status.MAX_ITERATIONS),
        (event.evaluations >= limits.max_evaluations, Status.MAX_EVALUATIONS),
    ]
    # A budget only pauses the solve, so a remedy stays pending. After a verdict, the model is kept for a warm start.
    going = verdict == Status.RUNNING.value
    return Decision(watch, jnp.where(going, _first_of(budgets, verdict), verdict), stalled & going)


def _first_of(reasons: list[tuple[jax.Array, Status]], status: jax.Array) -> jax.Array:
    for holds, reason in reversed(reasons):
        status = jnp.where(holds, reason.value, status)
    return status
