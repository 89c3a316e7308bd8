"""When to stop, and with which status. `docs/stopping.md` explains the rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._box import Box
from jaxlbfgs._control import rarely
from jaxlbfgs._status import Status
from jaxlbfgs._vector import Vector, each, scalar, sums

PATIENCE = 5  # Iterations that lower f by no more than rounding, before they count as a stall.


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


class Watch(NamedTuple):
    """What the stopping rule remembers."""

    first: jax.Array  # the value at the start
    best: jax.Array  # the lowest value so far, up to rounding
    idle: jax.Array  # iterations since `best` fell
    stalls: jax.Array  # stalls since `best` fell


class Iterate(NamedTuple):
    x: Vector
    g: Vector
    box: Box
    typical: Vector  # the size of each unknown: `scale`, or else that of the start
    extent: jax.Array  # the largest typical size, and at least 1


class Survey(NamedTuple):
    """Sums over the unknowns at the iterate, too costly to take at every iteration."""

    sensitivity: jax.Array  # sum |g x|: the change of f if each unknown changed by its own size
    typical_sensitivity: jax.Array  # the same, with each |x| raised to its typical size
    escaped: jax.Array  # how many unknowns have grown beyond `extent / eps`


class Event(NamedTuple):
    """What one evaluation led to. Values describe the iterate after it."""

    opened: jax.Array  # it was the first on this objective
    stepped: jax.Array  # it ended an iteration
    failed: jax.Array  # it ended a line search without one
    finite: jax.Array  # the iterate's value and reduced gradient are finite
    value: jax.Array
    previous_value: jax.Array
    gradient_norm: jax.Array  # of the projected gradient, in the max-norm
    decrement: jax.Array  # g . H g, twice the decrease that the model expects
    has_curvature: jax.Array  # whether H rests on at least one pair
    iterations: jax.Array
    evaluations: jax.Array


class Decision(NamedTuple):
    watch: Watch
    status: jax.Array
    restart: jax.Array  # evaluate the iterate again, and go on from there with a fresh model


def start(value: jax.Array) -> Watch:
    return Watch(value, value, jnp.int32(0), jnp.int32(0))


def ceiling(watch: Watch, eps: float) -> jax.Array:
    """The highest value that a step may reach: the best within rounding, and never more than the first."""
    return jnp.minimum(watch.best + min(1e3 * eps, eps ** (2 / 3)) * jnp.abs(watch.best), watch.first)


def _survey(iterate: Iterate, wanted: jax.Array, eps: float) -> Survey:
    """Zeros, at no cost, unless `wanted`."""
    limit = (iterate.extent / min(eps, 1e-7)).astype(iterate.x.dtype)

    def take() -> Survey:
        x, r = abs(iterate.x), abs(iterate.box.reduce(iterate.x, iterate.g))
        beyond = each(lambda size: (~(size < limit)).astype(size.dtype), x)  # A count shares the sums' all-reduce.
        return Survey(*sums(r * x, r * each(jnp.maximum, x, iterate.typical), beyond))

    return rarely(wanted, take, like=iterate.x)


def decide(watch: Watch, event: Event, limits: Limits, eps: float, iterate: Iterate) -> Decision:
    f, decrement = jnp.abs(event.value), event.decrement
    watch = jax.tree.map(lambda new, old: jnp.where(event.opened, new, old), start(event.value), watch)
    improved = event.value < watch.best - eps * jnp.abs(watch.best)
    idle = jnp.where(improved, 0, watch.idle + event.stepped.astype(jnp.int32))
    stalled = event.failed | (idle >= PATIENCE)
    stalls = jnp.where(improved, 0, watch.stalls) + stalled.astype(jnp.int32)
    final = stalled & (stalls >= 2)

    tight, loose = eps**0.75, eps**0.5
    small = event.has_curvature & ((decrement <= tight * f) | (f <= loose * jnp.abs(watch.first)))
    far = event.stepped & (event.iterations % 8 == 0)
    found = _survey(iterate, stalled | far | (small & limits.default_rule) | (event.gradient_norm == 0), eps)
    G, Gx = found.sensitivity, found.typical_sensitivity

    at_minimum = (decrement <= tight * f) & (loose * f >= G)
    at_zero = (f <= jnp.abs(watch.first)) & (jnp.maximum(f, decrement) <= tight * (G + loose * Gx))
    at_floor = final & (decrement <= tight * (f + G + Gx))
    converged = (event.gradient_norm == 0) | (small & (at_minimum | at_zero)) | at_floor

    reasons = [(~event.finite, Status.NOT_FINITE)]
    if limits.target is not None:
        reasons.append((event.value <= limits.target, Status.TARGET_REACHED))
    reasons.append((found.escaped > 0, Status.DIVERGED))
    if limits.default_rule:
        reasons.append((converged, Status.CONVERGED))
    else:
        reasons.append((event.gradient_norm <= (0 if limits.gtol is None else limits.gtol), Status.GTOL_REACHED))
    if limits.ftol is not None:
        size = jnp.maximum(jnp.maximum(f, jnp.abs(event.previous_value)), 1)
        slowed = jnp.abs(event.previous_value - event.value) <= limits.ftol * size
        reasons.append((event.stepped & slowed & (limits.ftol > 0), Status.FTOL_REACHED))
    reasons += [
        (final & (decrement <= loose * (f + G + Gx)), Status.PRECISION_LIMIT),
        (final, Status.LINE_SEARCH_FAILED),
        (event.iterations >= limits.max_iterations, Status.MAX_ITERATIONS),
        (event.evaluations >= limits.max_evaluations, Status.MAX_EVALUATIONS),
    ]
    status = jnp.int32(Status.RUNNING.value)
    for holds, reason in reversed(reasons):
        status = jnp.where(holds, reason.value, status)

    best = jnp.where(improved, event.value, watch.best)
    return Decision(Watch(scalar(watch.first), best, jnp.where(stalled, 0, idle), stalls), status, stalled)
