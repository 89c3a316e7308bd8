"""Measure the objective around a point: its curvature and noise, lower ground, and the edge of its domain.

Distances are relative: a distance of 1 moves some unknown by its own size. Nothing here passes judgement.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlbfgs._diagnosis.check_gradient import MOST_SINGLE
from jaxlbfgs._diagnosis.probe import Probe, Sample
from jaxlbfgs._local.hessian import Local, Product, hessian_mode
from jaxlbfgs._local.point import Point
from jaxlbfgs._local.units import ROUNDS, balanced, row_norms
from jaxlbfgs._tracing.program import Program, call_compiled, trace
from jaxlbfgs._vectors.vector import Vector

LANCZOS_STEPS = 60
LANCZOS_ENTRIES = 2**27  # A basis of 1 GB. A problem too large for that gets fewer steps, but at least 10.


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
    """The objective around `probe.here`, which the solver reached by lowering the value by `progress`."""

    def __init__(self, probe: Probe, objective: Program | None, progress: float):
        self.probe, self.rng = probe, np.random.default_rng(0)
        x, _, g = probe.here
        self.value = probe.total(probe.here)

        # An unknown that started at zero and stayed near it takes its size from its leaf.
        least = probe.typical.copy()
        for _, _, entries in probe.spans:
            least[entries[least[entries] == 0]] = abs(x[entries]).max()
        self.sizes = probe.sizes(least)

        # An unknown at a bound is free unless a slope holds it there, since the point may be a saddle.
        self.local = Local(probe.state, probe.evaluate, None, probe.eps, probe.unflatten(self.sizes))
        point = Point.of(self.local.box, probe.unflatten(x), probe.unflatten(g), release=True)
        self.slope, self.free = probe.flatten(point.reduced), np.ones(x.size, bool)
        if point.held is not None:
            self.free = (probe.flatten(point.held) == 0) | ((g == 0) & (probe.l1 == 0) & (probe.lower < probe.upper))
        self.point = point._replace(held=probe.unflatten(~self.free).astype(bool))
        self._product = _hessian(self.local, self.point, objective)
        self.curvature = self._curvature()

        # A size from the start or the leaf may be far too large for a stiff unknown. None should change the value
        # by more than the value itself, the progress made, or the effect of the most influential unknown.
        units = self.curvature.units
        if reach := np.fmax.reduce(abs(x) / units, initial=math.sqrt(max(abs(self.value), progress))):
            self.sizes = np.fmin(self.sizes, reach * units)

    def distance(self, step: np.ndarray) -> float:
        return float(np.max(abs(step) / self.sizes, where=self.sizes > 0, initial=0))

    def random(self) -> np.ndarray:
        """Signs, with weights that keep two terms from cancelling exactly."""
        return self.rng.uniform(0.5, 1, self.sizes.size) * self.rng.choice([-1, 1], self.sizes.size)

    def product(self, v: np.ndarray) -> np.ndarray:
        """H v on the free unknowns."""
        length = self.distance(v) or 1
        return (
            np.nan_to_num(self.probe.flatten(self._product(self.probe.unflatten(v / length))), posinf=0, neginf=0)
            * length
        )

    def _curvature(self) -> Curvature:
        """Balance the rows of H, then run Lanczos' method with full reorthogonalisation."""
        balance = self.local.units
        for round in range(ROUNDS):
            rows = row_norms(self._product, balance, round, samples=4)
            balance = balanced(balance, rows)
        units, curved = self.probe.flatten(balance), np.nan_to_num(self.probe.flatten(rows), posinf=0) > 0

        slope = units * self.slope
        v = _unit(slope) + _unit(self.rng.normal(size=slope.size) * self.free) / 2
        steps = min(LANCZOS_STEPS, max(LANCZOS_ENTRIES // slope.size, 10), int(self.free.sum()))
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

    def outward(self, direction: np.ndarray, first: float = math.inf) -> Iterator[np.ndarray]:
        """Steps from a small fraction of the sizes to 32 times them, or to 32 if they are below 1.

        By default the first five reach a distance of 1/16. They begin sooner if `first * direction` is shorter.
        """
        if length := self.distance(direction):
            direction = direction / length
            farthest = 32 * max(1, 1 / abs(direction).max())
            near = 4.0 ** np.arange(np.clip(np.floor(np.log2(first * length) / 2), -30, -6), -1)
            far = np.geomspace(1 / 8, farthest, min(round(2 * math.log2(8 * farthest)) + 1, 40))
            yield from (direction * t for t in (*near, *far))

    def brink(self, points: list[Descent], level: float) -> list[Descent]:
        """Where a walk stays within `level` for long, bisect for the end of that: long steps can jump a valley."""
        end = next((i for i, point in enumerate(points) if not abs(point.drop) <= level), 0)
        if end < 5:
            return []
        flat, beyond, found = points[end - 2], points[end], list[Descent]()
        while len(found) < 16 and not beyond.drop > level:
            found += self.walk([(flat.x + beyond.x) / 2 - self.probe.here.x], 0)
            flat, beyond = (found[-1], beyond) if abs(found[-1].drop) <= level else (flat, found[-1])
        return found

    def axes(self) -> Iterator[np.ndarray]:
        """Each free unknown of a small problem, or a random direction in each leaf; then the way to the origin."""
        x, few = self.probe.here.x, self.free.sum() <= MOST_SINGLE
        groups = np.flatnonzero(self.free)[:, None] if few else [span.entries for span in self.probe.spans]
        for entries in groups:
            direction = np.zeros_like(x)
            direction[entries] = (self.sizes * self.free * self.random())[entries]
            yield from (direction, -direction)
        yield -x * self.free

    def noise(self) -> float:
        """The scatter of ten values around a cubic, if a hundredth of the width leaves it as it is.

        For a smooth function, and for a kink, it falls with the width. Ripples that show only over wide steps may
        be the true shape, so they count only if they hide a lower value.
        """
        probe, direction = self.probe, self.random() * self.sizes * self.free
        if not direction.any():
            return 0.0
        # After a start at zero, small unknowns may only mean that the noise trapped the solver there.
        longest = 1 if probe.typical.any() else max(1, min(1, (probe.upper - probe.lower).min()) / abs(direction).max())
        widths = 10.0 ** np.arange(min(math.ceil(math.log10(longest)), 10) - 2, -11, -1)
        widths, scatters, lowest = widths[widths > 5 * probe.eps], [], 0.0
        for width in widths:
            # Only the lower side, because a solve that met a jump of the value has ended right beside it.
            centre = probe.centre(slice(None), width * direction)
            step = min(width * direction, -width * direction, key=lambda step: probe.total(probe(centre + step)))
            places = (np.arange(1, 11) - self.rng.uniform(0, 0.8, 10)) / 10
            values = np.array([probe.total(probe(centre + t * step)) for t in places]) - self.value
            powers = np.vander(places, 4)
            scatters.append(np.linalg.norm(values - powers @ np.linalg.pinv(powers) @ values) / math.sqrt(10 - 4))
            lowest = np.fmin.reduce(values, initial=lowest)
        steady = [
            float(np.median(run))
            for width, *run in zip(widths, scatters, scatters[1:], scatters[2:], strict=False)
            if 0 < np.max(run) < 5 * np.min(run) and (width <= 1e-4 or lowest < -run[0] / 10)
        ]
        return max(steady, default=0.0)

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


def _hessian(local: Local, point: Point, objective: Program | None) -> Product:
    """Exact products if JAX gives finite ones, and otherwise differences of the gradient."""
    if objective is not None and (mode := hessian_mode(objective, point.x)):
        program = trace(lambda v: Local.of(objective, local.state, mode).hessian(point)(v), point.x)
        if np.isfinite(call_compiled(_apply, program, local.units).sum()):
            return lambda v: call_compiled(_apply, program, v)
    return local.hessian(point)


def _apply(program: Program, v: Vector) -> Vector:
    return program(v)
