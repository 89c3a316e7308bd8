"""The line search alone, on the first two test functions of Moré and Thuente (1994)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlbfgs._method import line_search


@functools.partial(jax.jit, static_argnums=2)
def advance(search, trial, rules):
    return line_search.accepts(search, trial, rules), *line_search.retry(search, trial, rules)


def rational(t):
    return -t / (t**2 + 2), (t**2 - 2) / (t**2 + 2) ** 2


def quintic(t):
    t = t + 0.004
    return t**5 - 2 * t**4, 5 * t**4 - 8 * t**3


def search_along(phi, step, c1=1e-4, c2=0.9, wolfe=True, most=30):
    """The steps that were tried, and whether the last was accepted."""
    base, first_slope = map(jnp.float64, phi(0.0))
    search, steps = line_search.start(base, first_slope, jnp.float64(step)), []
    rules = line_search.Rules(c1, c2, wolfe, narrow=0)
    while True:
        steps.append(float(search.step))
        value, slope = map(np.float64, phi(steps[-1]))
        value, remaining = np.where(np.isfinite(value), value, np.nan), np.int32(most - len(steps))
        blur = np.float64(1e-13 * abs(value) if np.isfinite(value) else 0)
        predicted, mismatch = search.step * first_slope, abs(value - base - search.step * (first_slope + slope) / 2)
        trial = line_search.Trial(value, slope, predicted, mismatch, base, blur, blur, remaining, np.False_)
        accepted, search, failed = advance(search, trial, rules)
        if accepted or failed:
            return steps, bool(accepted)


FIRST_STEPS = (1e-3, 1e-1, 10.0, 1e3)
TABLES = [(rational, 1e-3, 0.1, (6, 3, 1, 4)), (quintic, 0.1, 0.1, (12, 8, 8, 11))]


@pytest.mark.parametrize(
    ("phi", "c1", "c2", "first", "published"),
    [(*row, first, count) for *row, counts in TABLES for first, count in zip(FIRST_STEPS, counts, strict=True)],
)
def test_ends_on_a_strong_wolfe_point_in_about_the_published_evaluations(phi, c1, c2, first, published):
    steps, accepted = search_along(phi, first, c1, c2)
    (base, first_slope), (value, slope) = phi(0.0), phi(steps[-1])
    assert accepted
    assert value <= base + c1 * steps[-1] * first_slope
    assert abs(slope) <= c2 * abs(first_slope)
    assert len(steps) <= published + 5


def test_armijo_accepts_a_short_step_that_wolfe_extends():
    assert search_along(rational, 1e-3, wolfe=False) == ([1e-3], True)
    assert search_along(rational, 1e-3)[0][-1] > 0.1


@pytest.mark.parametrize("wolfe", [True, False])
@pytest.mark.parametrize("beyond", [np.nan, np.inf, -np.inf])
def test_steps_back_from_values_that_are_not_finite(beyond, wolfe):
    steps, accepted = search_along(lambda t: rational(t) if t < 2 else (beyond, 0.0), 1e12, wolfe=wolfe)
    assert accepted
    assert 0 < steps[-1] < 2


@pytest.mark.parametrize("most", [1, 2, 7])
def test_fails_within_its_budget_where_the_slope_is_wrong(most):
    steps, accepted = search_along(lambda t: (t, -1.0), 1.0, most=most)
    assert not accepted
    assert len(steps) == most
