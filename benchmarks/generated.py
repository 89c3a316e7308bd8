"""Seeded problems of the kinds that people bring: fits on raw columns, stiff penalties, awkward starts.

Each recipe is drawn twice, for the tuning half and for the held-out half, and a third of the recipes have bounds.
Starts, bounds and data are exact in float32, so that both precisions solve one problem. The exception is data
without noise, which rounding would turn into noisy data. The sizes are few, since the solver compiles for each.

`python -m benchmarks.generated` lists the problems, with their values at the start and at the referee's minimum.
"""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator
from scipy import sparse
from scipy.special import expit

from benchmarks import numpy_objectives as o
from benchmarks import referee
from benchmarks.numpy_objectives import Objective, Term

MINIMA = Path(__file__).parent / "results" / "minima"
HALVES = ("tuning", "held-out")
SPARSE_SIZE = 1000  # From here on matrices are sparse, which keeps an evaluation cheap.


@dataclass(frozen=True)
class Problem:
    name: str
    family: str
    half: str
    convex: bool
    x0: Array
    bounds: referee.Bounds
    value_and_grad: Objective

    def lowest(self, x: Array) -> float:
        """The value at the local minimum below `x`, in float64."""
        return self._minimum if self.convex else self._descend(x)

    def _descend(self, x: Array) -> float:
        return float(self.value_and_grad(referee.minimise(self.value_and_grad, x, self.bounds))[0])

    @functools.cached_property
    def _minimum(self) -> float:
        content = np.hstack([self.x0, *self.value_and_grad(self.x0), *(self.bounds or ())])
        path = MINIMA / f"{self.name}-{zlib.crc32(content.tobytes()):08x}.txt"
        if not path.exists():
            MINIMA.mkdir(parents=True, exist_ok=True)
            path.write_text(repr(self._descend(self.x0)))
        return float(path.read_text())


class Draft(NamedTuple):
    """`truth` is what made the data, and places the bounds. Without it, the bounded version has x >= 0."""

    objective: Objective
    x0: Array
    truth: Array | None = None


def _round(array: Any) -> Any:
    return array.astype(np.float32).astype(np.float64)


def _columns(rng: Generator, n: int, kind: str) -> tuple[Any, Array, Array]:
    """A design matrix whose first column is constant, the columns' units, and coefficients with a modest effect."""
    rows = 40 + 6 * n if n < 200 else 4 * n
    unit = 10 ** rng.uniform(-4, 4, n) if kind == "units" else np.ones(n)
    truth = rng.normal(size=n) / np.sqrt(n if n < SPARSE_SIZE else 6)
    if kind == "odd":
        unit[-1], truth[-1] = rng.choice([1e-9, 1e-6, 1e7]), 1
    unit[0] = 1
    if n >= SPARSE_SIZE:
        where = np.repeat(np.arange(rows), 6), (np.arange(rows)[:, None] + rng.integers(40, size=(rows, 6))).ravel()
        matrix = sparse.csr_array((rng.normal(size=6 * rows), (where[0], where[1] % n)))
        return _round((matrix * unit).tocsr()), unit, truth / unit
    matrix, means = rng.normal(size=(rows, n)), np.zeros(n)
    if kind == "raw":  # Such as ages, incomes and temperatures in kelvin.
        unit[1:], means[1:] = 10 ** rng.uniform(-2, 4, n - 1), 10 ** rng.uniform(0, 2, n - 1)
    if kind == "twins":  # Some things were measured twice.
        twins = max(1, n // 4)
        matrix[:, -twins:] = matrix[:, 1 : 1 + twins] + 10 ** rng.uniform(-5, -2, twins) * matrix[:, -twins:]
    if kind == "years":  # A polynomial in the calendar year, beside other columns.
        degree, span = min(n - 1, 3 if n == 4 else 2), rng.integers(10, 40)
        years = 2020.0 - rng.integers(2 * span + 1, size=rows)
        matrix[:, : degree + 1] = np.vander(years, degree + 1, increasing=True)
        truth[: degree + 1] = np.polynomial.Polynomial(truth[: degree + 1], [2020 - 2 * span, 2020]).convert().coef
        unit[1 : degree + 1] = 1
    matrix[:, 0], truth[0] = 1, truth[0] - means @ truth
    return _round((matrix + means) * unit), unit, truth / unit


def regression(rng: Generator, n: int, loss: Callable, kind: str, noise: float = 1.0) -> Draft:
    matrix, unit, truth = _columns(rng, n, kind)
    if loss in (o.squares, o.pseudo_huber) and noise:
        truth = truth * 10 ** rng.uniform(0, 2)
    z = matrix @ truth
    if loss is o.logistic:
        y = 1.0 * (rng.random(z.size) < expit(z))
    elif loss is o.poisson:
        y = 1.0 * rng.poisson(np.exp(np.minimum(z + 1, 8)))
    else:
        y = _round(z + rng.standard_t(30 if loss is o.squares else 2, z.size)) if noise else z
    weight = float(np.float32(rng.choice([1, 1 / z.size])))  # Some take the sum, and some the mean.
    terms = [Term(loss, matrix, y, weight)]
    if loss is o.logistic and n >= 30:  # A ridge, or the classes might be separable.
        terms.append(Term(o.squares, sparse.diags_array(_round(unit)).tocsr(), np.zeros(n), weight / 8))
    return Draft(Objective(o.linear, *terms), np.zeros(n), truth)


def multinomial(rng: Generator, n: int, kind: str) -> Draft:
    classes = 3 if n <= 30 else 5
    matrix, unit, _ = _columns(rng, n // classes, kind)
    truth = rng.normal(size=(unit.size, classes)) / np.sqrt(unit.size) / unit[:, None]
    truth[0] -= matrix.mean(0) @ truth
    labels = np.eye(classes)[(matrix @ truth + rng.gumbel(size=(len(matrix), classes))).argmax(1)]
    ridge = _round(0.05 * unit**2 * (np.arange(unit.size) > 0))[:, None]  # The free biases leave a flat direction.
    return Draft(Objective(o.softmax, matrix, labels, ridge), np.zeros(n), truth.ravel())


def curve(rng: Generator, n: int, shape: Callable, noise: float = 0.02, raw: bool = True) -> Draft:
    """Times from nanoseconds to hours, heights from nanoamperes to counts, and a start that is guessed by eye."""
    count, offset = divmod(n, shape.__code__.co_argcount)
    span, height = (10 ** rng.uniform(-9, 4), 10 ** rng.uniform(-9, 6)) if raw else (5.0, 2.0)
    t, jitter = span * np.linspace(0.01, 1, 60 * count), rng.uniform(0.8, 1.25, count)
    amplitudes = height * rng.uniform(0.5, 1.5, count)
    if shape is o.decay:
        others = [2 * 5.0 ** np.arange(count) * jitter / span]
    elif shape is o.saturation:
        others = [0.2 * span * jitter]
    elif shape is o.power:
        t, others = np.geomspace(1, 100, 60) * 10 ** rng.uniform(-3, 3), [rng.choice([-0.7, 0.75, 1.5]) * jitter]
        amplitudes /= (t ** others[0]).max()
    else:
        origin = span * rng.choice([0, 30]) * raw  # A spectral line lies far from zero.
        t, others = t + origin, [origin + span * (np.arange(count) + jitter / 2) / count, 0.1 * span * jitter / count]
    t, truth = _round(t), np.concatenate([amplitudes, *others, [0.3 * height] * offset])
    x0 = truth * np.exp(0.4 * rng.normal(size=n))
    if len(others) == 2:
        x0[count : 2 * count] = others[0] + 0.5 * others[1] * rng.normal(size=count)
    y = o.predict(truth, shape, count, t)[0]
    y = _round(y + noise * height * rng.normal(size=t.size)) if noise else y
    sigma = np.full(t.size, noise * height if noise and rng.random() < 0.5 else 1.0)  # Half have no error bars.
    return Draft(Objective(o.curve, shape, count, t, y, _round(sigma)), x0, truth)


def _stiffness(rng: Generator, least: int, most: int) -> float:
    return float(10 ** rng.integers(least, most + 1))


def allocation(rng: Generator, n: int) -> Draft:
    """Log utilities, with a budget as a penalty. The value passes through zero on its way down."""
    utility = Term(o.log_utility, np.eye(n), _round(10 ** rng.uniform(-2, 0, n)))
    budget = Term(o.squares, np.ones((1, n)), np.array([250.0 * n]), _stiffness(rng, 2, 6))
    return Draft(Objective(o.linear, utility, budget), np.full(n, 10.0))


def equalities(rng: Generator, n: int) -> Draft:
    objective, x0, truth = regression(rng, n, o.squares, "plain")
    rows = _round(rng.normal(size=(min(1 + n // 4, 5), n)))
    penalty = Term(o.squares, rows, _round(rows @ truth + rng.normal(size=len(rows))), _stiffness(rng, 4, 8))
    return Draft(Objective(o.linear, *objective.data, penalty), x0, truth)


def smoothing(rng: Generator, n: int) -> Draft:
    """Whittaker's smoother: a stiff penalty on the second differences of a series."""
    truth = 10 * np.sin(np.arange(n) / min(n / 8, 50)) + 5
    second = sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(n - 2, n)).tocsr()
    data = Term(o.squares, sparse.eye_array(n).tocsr(), _round(truth + rng.normal(size=n)))
    return Draft(Objective(o.linear, data, Term(o.squares, second, np.zeros(n - 2), _stiffness(rng, 2, 4))), 0 * truth)


def eigenvector(rng: Generator, n: int) -> Draft:
    matrix = rng.normal(size=(n, n))
    return Draft(Objective(o.rayleigh, _round(matrix + matrix.T), _stiffness(rng, 2, 5)), rng.uniform(0.1, 1, n))


def equal_decays(rng: Generator, n: int, noise: float) -> Draft:
    return Draft(curve(rng, n, o.decay, noise, raw=False).objective, np.ones(n))


def equal_means(rng: Generator, n: int, count: int) -> Draft:
    means = 6 + 2.5 * rng.normal(size=(count, n // count))
    points = _round(np.repeat(means, 40, 0) + rng.normal(size=(40 * count, n // count)))
    return Draft(Objective(o.mixture, points), np.ones(n))


def equal_factors(rng: Generator, n: int, start: float) -> Draft:
    rank = 2 if n <= 30 else 4
    left, right = np.split(rng.exponential(size=(n // rank, rank)) ** 1.5, [n // rank // 2])
    matrix = _round(left @ right.T + 0.1 * rng.normal(size=(len(left), len(right))))
    return Draft(Objective(o.factorisation, matrix, float(rng.choice([0, 1 / 16]))), np.full(n, start))


def _recipes() -> dict[str, list[tuple]]:
    """For each family, the function that drafts a problem, the size, and the other arguments."""

    def each(draft: Callable, sizes: list[int], *arguments: Any) -> list[tuple]:
        return [(draft, n, *arguments) for n in sizes]

    def fits(loss: Callable, **sizes: list[int]) -> list[tuple]:
        return [(regression, n, loss, kind) for kind in sizes for n in sizes[kind]]

    return {
        "linear": fits(o.squares, raw=[2, 4, 12, 30], units=[2, 6, 80, 200, 1100], odd=[3, 1100, 5000]),
        "collinear": fits(o.squares, years=[2, 3, 3, 4, 6, 12], twins=[3, 6, 30, 200]),
        "logistic": fits(o.logistic, raw=[2, 6, 30], units=[4, 80, 1100], years=[3, 6], twins=[12], plain=[200]),
        "poisson": fits(o.poisson, raw=[3, 12], units=[6, 30, 200], years=[2, 3], twins=[4]),
        "softmax": each(multinomial, [6, 12, 30], "raw") + each(multinomial, [12, 80, 200], "units"),
        "robust": fits(o.pseudo_huber, raw=[2, 6], units=[12, 80], years=[3], twins=[4]),
        "decay": each(curve, [2, 2, 3, 3, 4, 4, 6], o.decay),
        "peak": each(curve, [3, 4, 6, 12], o.gaussian) + each(curve, [3, 4, 6], o.lorentzian),
        "law": each(curve, [2, 2, 3], o.power) + each(curve, [2, 3], o.saturation) + each(curve, [3, 4], o.growth),
        "stiff": each(allocation, [3, 6, 12])
        + each(equalities, [2, 6, 30])
        + each(smoothing, [80, 200, 1100])
        + each(eigenvector, [4, 12]),
        "symmetric": [(equal_decays, 4, 0.0), (equal_decays, 4, 0.01), (equal_decays, 6, 0.002)]
        + [(equal_means, n, count) for n, count in [(2, 2), (6, 3), (12, 4)]]
        + [(equal_factors, n, start) for n, start in [(12, 0.0), (30, 1.0), (80, 0.5), (200, 0.5)]],
        "warm": fits(o.squares, years=[3], units=[30], twins=[6])
        + fits(o.logistic, raw=[4, 12], units=[80])
        + fits(o.poisson, plain=[2])
        + [(curve, 4, o.decay), (curve, 4, o.gaussian), (equalities, 12)],
        "constant": fits(o.squares, raw=[3], units=[12])
        + fits(o.logistic, plain=[2, 30])
        + [(curve, 4, o.decay, 0.02, False), (curve, 6, o.gaussian, 0.02, False)],
        "zero": [(regression, n, o.squares, kind, 0.0) for n, kind in [(2, "plain"), (6, "units"), (12, "twins")]]
        + [(regression, 200, o.squares, "units", 0.0), (regression, 4, o.pseudo_huber, "raw", 0.0)]
        + [(curve, n, shape, 0.0, False) for n, shape in [(2, o.decay), (6, o.decay), (6, o.gaussian)]],
        "crossing": fits(o.squares, years=[3], units=[6])
        + fits(o.logistic, raw=[4])
        + [(equalities, 4), (eigenvector, 6), (allocation, 30)],
    }


def _box(rng: Generator, x0: Array, truth: Array | None) -> tuple[Array, Array]:
    """A quarter of the unknowns, and at least one, meet a bound before their true value. Half have a loose one."""
    if truth is None:
        return np.zeros(x0.size), np.full(x0.size, np.inf)
    rank = rng.permutation(x0.size) / x0.size
    reach = np.select([rank < 0.25, rank < 0.75], [rng.uniform(0.5, 0.95, x0.size), 5], np.inf)
    ahead = x0 + reach * (truth - x0)
    behind = np.where((x0 * truth >= 0) & (np.abs(truth) > np.abs(x0)) & (rank < 0.5), 0, np.sign(x0 - truth) * np.inf)
    return _round(np.minimum(ahead, behind)), _round(np.maximum(ahead, behind))


def _draw(family: str, number: int, bounded: bool, draft: Callable, *arguments: Any) -> Problem:
    name = f"{family}-{number:02}"
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    objective, x0, truth = draft(rng, *arguments)
    x0 = _round(x0)
    if family == "zero":  # Its bounds must not cut off the minimum.
        truth = 2 * truth - x0
    bounds = _box(rng, x0, truth) if bounded else None
    if family == "warm":  # The answer, copied with two to five digits.
        x0 = referee.minimise(objective, x0, bounds)
        x0 = np.array([float(f"{entry:.{digits}e}") for digits in [rng.integers(1, 5)] for entry in x0])
        x0 = np.clip(_round(x0), *(bounds or (None, None)))
    if family == "constant":
        objective = objective.plus(rng.choice([-1, 1]) * 10 ** rng.uniform(1, 4) * objective(x0)[0])
    if family == "crossing":  # The start is above zero, and the minimum is below.
        lowest = objective(referee.minimise(objective, x0, bounds))[0]
        objective = objective.plus(-lowest - min(abs(lowest), (objective(x0)[0] - lowest) / 2))
    return Problem(name, family, HALVES[number % 2], objective.function in (o.linear, o.softmax), x0, bounds, objective)


def load() -> list[Problem]:
    recipes = [(family, i, recipe) for family, listed in _recipes().items() for i, recipe in enumerate(listed)]
    return [
        _draw(family, 2 * i + half, position % 3 == 1, *recipe)
        for position, (family, i, recipe) in enumerate(recipes)
        for half in range(2)
    ]


if __name__ == "__main__":
    for p in load():
        kind = f"{p.half:9}{'convex' if p.convex else '':7}{'bounded' if p.bounds else '':8}"
        print(f"{p.name:14}{p.x0.size:5}  {kind}{p.value_and_grad(p.x0)[0]:14.6g}{p.lowest(p.x0):18.10g}", flush=True)
