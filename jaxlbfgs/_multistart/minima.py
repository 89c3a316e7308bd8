"""Sort the ends of many solves into distinct minima, on the host."""

from typing import NamedTuple

import numpy as np

MARGIN = 10.0  # The solver's own estimate of what remains may be short by this factor.
FLOOR = 0.1  # An unknown that ends near zero is measured against this part of its typical start.
EVIDENCE = 8  # Solves that repeat a value at a new point, before that counts as a symmetry.


class Ends(NamedTuple):
    """Converged solves, one a row, sorted by value."""

    x: np.ndarray
    value: np.ndarray
    step: np.ndarray  # for each unknown, the size of the step that the solver would take next
    decrease: np.ndarray  # what it would expect of that step
    measured: np.ndarray | bool = False  # whether the solver's check has measured both, and not only guessed them


def by_params(ends: Ends, starts: np.ndarray, rtol: float, value_rtol: float = 0) -> np.ndarray:
    """For each solve, the first that ended within its radius. That one is lower, and so the more accurate."""
    # A plateau's long steps say nothing of a minimum at another value, so an estimate holds only within its level.
    guessed = MARGIN * _usual(ends.decrease, np.zeros(len(ends.x), int))
    level = by_value(ends._replace(decrease=np.where(ends.measured, ends.decrease, guessed)), value_rtol)
    typical = np.median(np.abs(starts), axis=0)
    near_by_rtol = 2 * rtol * (np.abs(ends.x) + FLOOR * typical)
    radius = near_by_rtol + 2 * MARGIN * _error(ends, typical, level)
    # Only neighbours along one direction are compared, so a million solves do not take a million squared steps.
    size = np.abs(ends.x).mean(axis=0) + radius.mean(axis=0)
    weights = np.random.default_rng(0).uniform(1, 2, size.shape) / np.where(size > 0, size, 1)
    along, reach = ends.x @ weights, (radius @ weights).max()
    order = np.argsort(along)
    low, high = np.searchsorted(along[order], along - reach), np.searchsorted(along[order], along + reach, "right")
    first = np.full(len(along), -1)
    for i in range(len(first)):
        if first[i] < 0:
            near = order[low[i] : high[i]]
            near = near[first[near] < 0]
            allowed = np.where((level[near] == level[i])[:, None], radius[near], near_by_rtol[near])
            first[near[(np.abs(ends.x[near] - ends.x[i]) <= allowed).all(axis=1)]] = i
    return first


def _error(ends: Ends, typical: np.ndarray, level: np.ndarray) -> np.ndarray:
    """For each unknown, the largest part of the step: as it is, or in the unknowns' own units if that is less."""
    unit = np.abs(ends.x) + typical
    unit[unit == 0] = 1
    absolute, relative = (_usual(step.max(axis=1), level)[:, None] for step in (ends.step, ends.step / unit))
    return np.minimum(absolute, relative * unit)


def _usual(estimates: np.ndarray, group: np.ndarray) -> np.ndarray:
    """`estimates`, of which one may be small by chance, raised to the ninth decile of its `group`. Groups are runs."""
    first, last = np.searchsorted(group, group), np.searchsorted(group, group, "right") - 1
    return np.maximum(estimates, estimates[np.lexsort((estimates, group))][last - (last - first) // 10])


def by_value(ends: Ends, rtol: float) -> np.ndarray:
    """For each solve, the first that ended at the same value."""
    lowest = ends.value - rtol * np.abs(ends.value) - MARGIN * ends.decrease
    first, leader = np.empty(len(lowest), int), 0
    for i in range(len(first)):
        first[i] = leader = leader if lowest[i] <= ends.value[leader] else i
    return first


def looks_symmetric(points: np.ndarray, values: np.ndarray) -> bool:
    """Whether solves that repeat a value mostly do so at a new point, given both groupings."""
    distinct_points, distinct_values = len(np.unique(points)), len(np.unique(values))
    at_new_points, at_known_points = distinct_points - distinct_values, len(points) - distinct_points
    return at_new_points >= max(EVIDENCE, 4 * at_known_points)
