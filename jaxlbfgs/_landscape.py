"""Measure the objective around a point: its curvature, noise and kinks, lower ground, and the edge of its domain.

Distances are relative: a distance of 1 moves some unknown by its own size. Nothing here passes judgement.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlbfgs._check_gradient import MOST_SINGLE
from jaxlbfgs._hessian import hessian_mode
from jaxlbfgs._probe import Probe, Sample
from jaxlbfgs._program import Program, call_compiled, trace
from jaxlbfgs._vector import Vector

LANCZOS_STEPS = 60
BALANCING_ROUNDS = 6  # Each at least halves the logarithm of the spread that is left.


class Descent(NamedTuple):
    """A point on a walk."""

    x: np.ndarray
    drop: float  # of the value; NaN if the point is not finite
    promised: float  # the drop that the gradient predicts


class Curvature(NamedTuple):
    """The Hessian on the free unknowns, each measured in the unit that gives its row a norm of 1."""

    units: np.ndarray  # NaN for an unknown that is held, or has no curvature
    values: np.ndarray  # estimates of the eigenvalues, in rising order
    lowest: np.ndarray  # the directions of the first few, in the unknowns' own units
    newton: np.ndarray  # the Newton step, with every eigenvalue taken as positive


class Edge(NamedTuple):
    """Where the objective stops being finite."""

    outside: Sample
    moved: np.ndarray  # the unknowns that had to move to get there
    distance: float


class Landscape:
    def __init__(self, probe: Probe, objective: Program | None):
        self.probe, self.rng = probe, np.random.default_rng(0)
        x, _, g = probe.here
        self.value = probe.total(probe.here)

        # An unknown that started at zero and stayed near it takes its size from its leaf.
        least = probe.typical.copy()
        for _, _, entries in probe.spans:
            least[entries[least[entries] == 0]] = abs(x[entries]).max()
        self.sizes = probe.sizes(least)

        # An unknown at a wall is free unless a slope holds it there.
        below, above = probe.exits()
        slope = np.where(x == 0, g - np.clip(g, -probe.l1, probe.l1), g + np.sign(x) * probe.l1)
        held = (below & (slope > 0)) | (above & (slope < 0)) | (below & above) | ((x == 0) & (abs(g) < probe.l1))
        self.free, self.slope = ~held, np.where(held, 0, slope)
        self._exact = None if objective is None else _exact_product(probe, objective)

    def distance(self, step: np.ndarray) -> float:
        return float(np.max(abs(step) / self.sizes, where=self.sizes > 0, initial=0))

    def random(self) -> np.ndarray:
        """Signs, with weights that keep two terms from cancelling exactly."""
        return self.rng.uniform(0.5, 1, self.sizes.size) * self.rng.choice([-1, 1], self.sizes.size)

    def _around(self, step: np.ndarray) -> np.ndarray:
        """The change of the gradient from -step to +step."""
        centre = self.probe.centre(slice(None), step)
        return np.where(self.free, self.probe(centre + step).g - self.probe(centre - step).g, 0)

    def product(self, v: np.ndarray) -> np.ndarray:
        """H v on the free unknowns: from differences of the gradient, where JAX gives no finite product."""
        v = np.where(self.free, v, 0)
        if not (length := self.distance(v)):
            return v
        if self._exact is not None:
            exact = np.where(self.free, self._exact(v / length), 0)
            if np.isfinite(exact).all():
                return exact * length
        step = self.probe.eps ** (1 / 3) / length
        return np.nan_to_num(self._around(step * v) / (2 * step), posinf=0, neginf=0)

    def curvature(self) -> Curvature:
        """Balance the rows of H by random products, then run Lanczos' method with full reorthogonalisation."""
        units, curved = self.sizes, np.zeros_like(self.free)
        for _ in range(BALANCING_ROUNDS):
            rows = units * np.sqrt(sum(self.product(units * self.random()) ** 2 for _ in range(4)) / 4)
            curved = (rows > 0) & (rows < math.inf)
            units = units / np.sqrt(np.where(curved, rows, 1))

        slope = units * self.slope
        v = _unit(slope) + _unit(self.rng.normal(size=slope.size) * self.free) / 2
        steps = min(LANCZOS_STEPS, int(self.free.sum()))
        basis, projected = np.zeros((steps, slope.size)), np.zeros((steps, steps))
        for i in range(steps):
            basis[i] = _unit(v)
            v = units * self.product(units * basis[i])
            projected[i] = basis @ v
            v = _orthogonal(v, basis[: i + 1])
            if not np.linalg.norm(v) > 1e-10:  # The subspace is invariant, so go on outside it.
                v = _orthogonal(self.rng.normal(size=v.size) * self.free, basis[: i + 1])
        values, vectors = np.linalg.eigh(np.nan_to_num(projected, posinf=0, neginf=0))
        weights = vectors.T @ (basis @ slope) / np.maximum(abs(values), self.probe.eps)
        newton = -units * (vectors @ weights @ basis)
        return Curvature(np.where(curved, units, math.nan), values, units * (vectors.T[:3] @ basis), newton)

    def walk(self, steps: Iterable[np.ndarray], rise: float) -> list[Descent]:
        """Try ever longer steps, up to the first that raises the value by more than `rise` or is not finite."""
        points, here = list[Descent](), self.probe.here
        for step in steps:
            sample = self.probe(here.x + step)
            if points and np.array_equal(sample.x, points[-1].x) and not np.array_equal(sample.x, here.x):
                continue
            drop = self.value - self.probe.total(sample) if self.probe.is_finite(sample) else math.nan
            points.append(Descent(sample.x, drop, float(self.slope @ (here.x - sample.x))))
            if not drop >= -rise:
                break
        return points

    def outward(self, direction: np.ndarray) -> Iterator[np.ndarray]:
        """Steps from a small fraction of the sizes to 32 times them, or to 32 if they are below 1."""
        if length := self.distance(direction):
            direction = direction / length
            farthest = 32 * max(1, 1 / abs(direction).max())
            far = np.geomspace(1 / 8, farthest, min(round(2 * math.log2(8 * farthest)) + 1, 40))
            yield from (direction * t for t in (*4.0 ** np.arange(-6, -1), *far))

    def axes(self) -> Iterator[np.ndarray]:
        """Each free unknown of a small problem, or a random direction in each leaf; then the way to the origin."""
        x, few = self.probe.here.x, self.free.sum() <= MOST_SINGLE
        groups = np.flatnonzero(self.free)[:, None] if few else [span.entries for span in self.probe.spans]
        for entries in groups:
            direction = np.zeros_like(x)
            direction[entries] = (self.sizes * self.free * self.random())[entries]
            yield from (direction, -direction)
        yield -x * self.free

    def noise(self) -> list[tuple[float, float, float]]:
        """For each width at which the values look like noise: the width, the noise, and the lowest value seen.

        The scatter of ten values around a cubic falls with the width for a smooth function, and for a kink.
        It is noise if a tenth of the width leaves it as it is.
        """
        probe, found, lowest = self.probe, [], math.inf
        direction = self.random() * self.sizes * self.free
        direction = np.where(probe.centre(slice(None), direction / 100) < probe.here.x, -abs(direction), direction)
        direction = np.where(probe.here.x + direction / 100 < probe.lower, abs(direction), direction)
        widths = [10.0**-k for k in range(2, 11) if 10.0**-k > 5 * probe.eps]
        for width in widths:
            places = (np.arange(1, 11) + self.rng.uniform(-0.4, 0.4, 10)) / 10
            values = np.array([probe.total(probe(probe.here.x + t * width * direction)) for t in places]) - self.value
            powers = np.vander(places, 4)
            scatter = values - powers @ np.linalg.pinv(powers) @ values
            found.append(float(np.linalg.norm(scatter)) / math.sqrt(10 - 4))
            lowest = float(np.fmin.reduce(values + self.value, initial=lowest))
        pairs = zip(widths, itertools.pairwise(found), strict=False)
        return [(width, min(pair), lowest) for width, pair in pairs if 0 < max(pair) < 4 * min(pair)]

    def kink(self) -> tuple[float, np.ndarray] | None:
        """A distance across which the gradient jumps, and the jump: one that a step 16 times shorter still sees."""
        direction, shortest = self.random() * self.sizes * self.free, 4 * self.probe.eps
        steps = [step for step in 16.0 ** np.arange(-7, -1) * 2 if step > shortest]
        for step, (near, far) in zip(
            steps, itertools.pairwise(self._around(s * direction) for s in steps), strict=False
        ):
            size, wider = (float(np.linalg.norm(jump * self.sizes)) for jump in (near, far))
            if wider / 2 < size < wider * 2 and size > 1e3 * self.probe.rounding(self.probe.here):
                return float(step), near
        return None

    def edge(self, first: Iterable[np.ndarray]) -> Edge | None:
        """Look for a point that is not finite, then for the fewest unknowns and the shortest step that lead there."""
        probe, x = self.probe, self.probe.here.x
        others = [self.sizes, self.sizes * self.random(), self.sizes * self.random()]
        directions = [d / self.distance(d) for d in (*first, *others, *(-d for d in others)) if self.distance(d)]
        steps = (t * direction for t in (1e-6, 1e-3, 0.03, 0.3, 1.5, 8) for direction in directions)

        def fails(step: np.ndarray) -> bool:
            return not probe.is_finite(probe(x + step))

        if (step := next(filter(fails, steps), None)) is None:
            return None
        while len(moved := np.flatnonzero(step)) > 1:
            half = np.where(np.arange(x.size) < moved[len(moved) // 2], step, 0)
            if (smaller := next(filter(fails, (half, step - half)), None)) is None:
                break
            step = smaller
        inside, outside = 0.0, 1.0
        for _ in range(24):
            middle = (inside + outside) / 2
            inside, outside = (inside, middle) if fails(middle * step) else (middle, outside)
        return Edge(probe(x + outside * step), step, outside * self.distance(step))


def _unit(v: np.ndarray) -> np.ndarray:
    v = v / (abs(v).max() or 1)
    return v / (np.linalg.norm(v) or 1)


def _orthogonal(v: np.ndarray, basis: np.ndarray) -> np.ndarray:
    v = v - basis @ v @ basis
    return v - basis @ v @ basis  # Once is not enough where most of v cancels.


def _exact_product(probe: Probe, objective: Program) -> Callable[[np.ndarray], np.ndarray] | None:
    x = probe.unflatten(probe.here.x)
    if isinstance(mode := hessian_mode(objective, x), Exception):
        return None
    product = trace(lambda v, x: mode(objective, x)(v), x, (x,))
    return lambda v: probe.flatten(call_compiled(_apply, product, probe.unflatten(v)))


def _apply(program: Program, v: Vector) -> Vector:
    return program(v)
