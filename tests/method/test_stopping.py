"""The default stopping rule, the tolerances, and the statuses of a solve that stalls.

Most problems have two unknowns and go through `ask` and `tell`, so that they share a compiled solver.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

from jaxlbfgs import Status, init
from tests.problems import drive, rosenbrock

DTYPES = [np.float64, pytest.param(np.float32, marks=pytest.mark.x32)]
both_dtypes = pytest.mark.parametrize("dtype", DTYPES)

START = (-1.2, 1.0)
TIMES = np.linspace(0, 10, 60)
NOISE = np.random.default_rng(0).normal(size=60)


def solve(fun, start, dtype=np.float64, gradient_of=None, **options):
    both = jax.jit(lambda x: (fun(x), jax.grad(gradient_of or fun)(x)))
    return drive(both, init(np.array(start, dtype), **options))[0]


def bowl(x):
    """Smooth and not quadratic, with a minimiser that no float holds."""
    return jnp.sum(jnp.exp(x) - np.array([3.0, 7.0]) * x) + (x[0] - x[1]) ** 2


def decay(p, noise):
    return p[0] * jnp.exp(-TIMES / p[1]) - (5 * np.exp(-TIMES / 2) + noise * NOISE)


def fit(residuals, start):
    with jax.enable_x64(True):
        return least_squares(jax.jit(residuals), start, jax.jit(jax.jacfwd(residuals)), xtol=1e-15, ftol=1e-15).x


@both_dtypes
@pytest.mark.parametrize("noise", [0, 1e-3, 0.1])
def test_data_fit(dtype, noise):
    result = solve(lambda p: jnp.sum(decay(p, noise) ** 2), (1, 1), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, fit(lambda p: decay(p, noise), [5, 2]), rtol=np.finfo(dtype).eps ** 0.45)


@both_dtypes
def test_logistic_regression(dtype):
    labels = np.sign(TIMES - 5 + 2 * NOISE)
    result = solve(lambda w: jnp.mean(jax.nn.softplus(-labels * (w[0] * TIMES + w[1]))), (0, 0), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert np.abs(result.grad).max() < np.finfo(dtype).eps ** 0.45


@both_dtypes
@pytest.mark.parametrize(("factor", "unit"), [(1, 1), (1e-8, 1), (1e8, 1), (1, 1e-4), (1, 1e4)])
def test_units_do_not_matter(dtype, factor, unit):
    units = np.array([unit, 1.0])
    result = solve(lambda x: factor * rosenbrock(x / units), START * units, dtype)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, units, rtol=np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize(
    ("dtype", "constant"),
    [(np.float64, 1e10), (np.float64, -1e14), pytest.param(np.float32, 1e6, marks=pytest.mark.x32)],
)
def test_large_constant(dtype, constant):
    result = solve(lambda x: rosenbrock(x) + constant, START, dtype)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, 1, rtol=np.finfo(dtype).eps ** 0.35)


@both_dtypes
@pytest.mark.parametrize(
    ("fun", "answer"),
    [
        (lambda x: x[0] ** 2 + 10 * (x[0] - x[1]) ** 2, 0),
        (lambda x: jnp.sum(x**4), 0),
        (lambda x: jnp.sum((x - 0.3) ** 4), 0.3),
        (lambda x: jnp.sum(jnp.cosh(3 * x - 1) - 1), 1 / 3),
        (lambda x: jnp.log(1 + x[0] ** 2 + 3 * x[1] ** 2), 0),
        (lambda x: jnp.sum(x**4) + 1, 0),
    ],
    ids=["quadratic", "quartic", "shifted quartic", "cancellation", "cancellation at the origin", "raised quartic"],
)
def test_minimum_where_value_or_unknowns_vanish(dtype, fun, answer):
    result = solve(fun, (1, 2), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert result.value - fun(np.full(2, answer, dtype)) <= 10 * np.finfo(dtype).eps
    assert result.evaluations < 300


@both_dtypes
@pytest.mark.parametrize("fun", [bowl, lambda p: jnp.sum(decay(p, 0.1) ** 2), lambda p: jnp.sum(decay(p, 0) ** 2)])
def test_start_is_the_answer_to_rounding(dtype, fun):
    answer = solve(fun, (1, 1), dtype, gtol=0).params
    result = solve(fun, np.nextafter(answer, dtype(9)), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert result.evaluations < 60


@both_dtypes
def test_value_that_crosses_zero(dtype):
    result = solve(lambda x: rosenbrock(x) - 4, (-1, 1), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, 1, rtol=1e-2)


@both_dtypes
def test_start_on_a_plateau(dtype):
    result = solve(lambda x: 1 - jnp.exp(-jnp.sum(x**2)), (3, 3), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, 0, atol=1e-3)


@pytest.mark.x32
def test_well_that_the_values_do_not_show_from_the_start():
    result = solve(lambda x: 1 - jnp.exp(-jnp.sum((x - 3.7) ** 2)), (0, 0), np.float32)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, 3.7, atol=1e-3)


@both_dtypes
def test_stiff_unknown_that_starts_far_away_does_not_hide_the_other(dtype):
    result = solve(lambda x: (1e14 * x[0] - 1) ** 2 + (x[1] - 1) ** 2, (1.5, 1.5), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, [1e-14, 1], rtol=1e-3)


@pytest.mark.x32
def test_far_answer_is_not_divergence():
    result = solve(lambda x: jnp.sum((x / 2e11 - 1) ** 2), (1, 1), np.float32)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, 2e11, rtol=1e-4)


@both_dtypes
@pytest.mark.parametrize(
    "fun",
    [lambda x: -x[0], lambda x: x[1] ** 2 - x[0], lambda x: -jnp.log(x).sum(), lambda x: -x @ x],
    ids=["linear", "trough", "logarithm", "concave"],
)
def test_unbounded_below(dtype, fun):
    result = solve(fun, (1, 2), dtype)
    assert result.status == Status.DIVERGED, result.message
    assert np.isfinite(result.params).all()


@both_dtypes
@pytest.mark.parametrize(
    "fun",
    [lambda x: jnp.exp(-x).sum(), lambda w: jnp.mean(jax.nn.softplus(-np.sign(TIMES - 5) * (w[0] * TIMES + w[1])))],
    ids=["exponential", "separable"],
)
def test_infimum_at_infinity_is_reached_in_value(dtype, fun):
    result = solve(fun, (0, 0), dtype)
    assert result.status == Status.CONVERGED, result.message
    assert result.value < np.finfo(dtype).eps
    assert np.isfinite(result.params).all()


@both_dtypes
@pytest.mark.parametrize("constant", [0, 1e4])
@pytest.mark.parametrize(
    ("fun", "gradient_of", "cause"),
    [
        (bowl, lambda x: -bowl(x), "check_gradient"),
        (bowl, lambda x: bowl(x) - 9 * x[0], "check_gradient"),
        (lambda x: 100 * jnp.abs(x[1] - x[0] ** 2) + (1 - x[0]) ** 2 + 1, None, "kink"),
        (lambda x: jnp.where(x[0] < 0.5, bowl(x), jnp.nan), bowl, "where fun is NaN"),
    ],
    ids=["gradient of the wrong sign", "biased gradient", "kink", "NaN wall"],
)
def test_broken_objective(dtype, constant, fun, gradient_of, cause):
    result = solve(lambda x: fun(x) + constant, START, dtype, gradient_of)
    assert result.status == Status.LINE_SEARCH_FAILED, result.message
    assert cause in result.message


def test_slight_noise_is_no_failure():
    rng, both = np.random.default_rng(1), jax.jit(jax.value_and_grad(bowl))

    def noisy(x):
        value, grad = both(x)
        return value + 1e-10 * rng.normal(), grad + 1e-7 * rng.normal(size=2)

    result, _ = drive(noisy, init(np.array(START)))
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, solve(bowl, START).params, rtol=1e-4)


def test_values_that_are_noisier_than_the_gradients():
    rng, both = np.random.default_rng(2), jax.jit(jax.value_and_grad(lambda x: rosenbrock(x) + 1))

    def noisy(x):
        value, grad = both(x)
        return value + 1e-5 * rng.normal(), grad

    result, _ = drive(noisy, init(np.array(START)))
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, 1, rtol=1e-6)


@pytest.mark.x32
def test_ill_conditioned_fits_in_float32_are_right_or_say_so():
    statuses = []
    for reach in (1, 2, 4, 8):
        columns = np.vander(1 + reach * TIMES, 8).astype(np.float32)
        data = (np.sin(TIMES) + 0.01 * NOISE).astype(np.float32)
        scaled = columns / np.linalg.norm(np.float64(columns), axis=0)
        lowest = np.linalg.lstsq(scaled, np.float64(data))[1][0]

        def both(p, columns=columns, data=data):
            residuals = columns @ np.asarray(p) - data
            return residuals @ residuals, 2 * residuals @ columns

        result, _ = drive(both, init(np.zeros(8, np.float32)))
        statuses.append(Status(int(result.status)))
        if result.converged:
            assert result.value < 1.01 * lowest
        else:
            assert result.status == Status.PRECISION_LIMIT
            assert "float32" in result.message
    assert Status.PRECISION_LIMIT in statuses


@both_dtypes
@pytest.mark.parametrize("unit", [1e-8, 1e-4, 1e4, 1e8])
def test_regression_from_zero_on_a_feature_in_odd_units(dtype, unit):
    columns = np.stack([np.sin(TIMES), unit * np.cos(TIMES)], 1).astype(dtype)
    data = (np.sin(TIMES + 1) + 0.1 * NOISE).astype(dtype)

    def both(p):
        residuals = columns @ np.asarray(p) - data
        return residuals @ residuals, 2 * residuals @ columns

    result, _ = drive(both, init(np.zeros(2, dtype)))
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params * np.array([1, unit]), np.linalg.lstsq(columns / [1, unit], data)[0], rtol=1e-4)


def test_units_that_span_twenty_decades():
    units = np.array([1e-10, 1e12])
    result = solve(lambda x: bowl(x / units), START * units)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params / units, solve(bowl, START).params, rtol=1e-6)
    assert result.evaluations < 30


@pytest.mark.x32
def test_creeping_along_a_wall_of_nan_is_a_stall():
    result = solve(lambda x: jnp.where(x[1] > 2, jnp.nan, jnp.sum((x - 3) ** 2)), (-1.2, 1e-3), np.float32)
    assert result.status == Status.LINE_SEARCH_FAILED
    assert result.evaluations < 1000


@both_dtypes
def test_resuming_a_converged_solve_costs_one_evaluation(dtype):
    both = jax.jit(jax.value_and_grad(bowl))
    result, _ = drive(both, init(np.array(START, dtype)))
    again, points = drive(both, init(result.state))
    assert (again.status, len(points)) == (Status.CONVERGED, 1)


@pytest.mark.standard_dtypes
def test_a_coarse_value_sets_the_precision():
    result = solve(lambda x: bowl(x.astype(np.float32)).astype(np.float32), START, gtol=1e-14)
    assert result.status == Status.PRECISION_LIMIT
    assert "lower precision" in result.message


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
def test_coarse_leaf_does_not_stop_a_fine_one(half):
    def fun(p):
        return jnp.sum((p["coarse"].astype(np.float32) - 0.3) ** 2) + rosenbrock(p["fine"]) + 1

    start = {"coarse": np.array([1, 2], half), "fine": np.float32(START)}
    result, _ = drive(jax.jit(jax.value_and_grad(fun)), init(start))
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params["fine"], 1, rtol=3e-3)
    assert_allclose(np.float32(result.params["coarse"]), 0.3, rtol=2 * float(jnp.finfo(half).eps))


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("constant", [0, 1])
def test_half_precision(half, constant):
    result = solve(lambda x: (x[0] - 0.3) ** 2 + 5 * (x[0] + x[1] - 1) ** 2 + constant, (2, 3), half)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(np.float32(result.params), [0.3, 0.7], atol=float(jnp.finfo(half).eps) ** 0.5)


def test_ftol_stops_at_a_small_decrease():
    result = solve(bowl, START, ftol=1e-4, trace=40)
    last, before = result.trace.value[result.iterations - 1], result.trace.value[result.iterations - 2]
    assert result.status == Status.FTOL_REACHED
    assert 0 <= before - last <= 1e-4 * max(abs(last), 1)
    assert result.iterations < solve(bowl, START).iterations


@pytest.mark.parametrize(
    ("fun", "gradient_of"),
    [(bowl, lambda x: -bowl(x)), (lambda x: jnp.where(x[0] < 0.5, bowl(x), jnp.nan), bowl)],
    ids=["wrong gradient", "NaN wall"],
)
def test_ftol_ignores_steps_that_were_cut_short(fun, gradient_of):
    assert solve(fun, START, gradient_of=gradient_of, ftol=1e-4, trace=40).status == Status.LINE_SEARCH_FAILED


def test_ftol_from_the_answer():
    answer = solve(bowl, START, gtol=0).params
    assert solve(bowl, answer, ftol=1e-4, trace=40).converged


@both_dtypes
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_unknown_in_an_odd_unit_that_starts_at_zero(dtype, unit):
    features = np.stack([TIMES / 10, NOISE], axis=1)
    data, raw = np.sin(TIMES) + NOISE, (features * [1, unit] / unit**0.5).astype(dtype)
    result = solve(lambda w: jnp.sum((raw @ w - data.astype(dtype)) ** 2), (0, 0), dtype)
    assert_allclose(result.value, np.linalg.lstsq(features, data)[1][0], rtol=1e-5)


@pytest.mark.x32
def test_an_unknown_that_starts_and_ends_at_zero_is_no_failure_in_float32():
    """Rounding in the slope of a centred fit's intercept looks like a lag."""
    both = jax.jit(jax.value_and_grad(lambda p, X, y: jnp.sum((X @ p[1:] + p[0] - y) ** 2)))
    for rng in map(np.random.default_rng, range(30)):
        X = rng.normal(size=(200, 6))
        y = X @ rng.normal(size=6) + rng.normal(size=200)
        centred = functools.partial(both, X=X - X.mean(0), y=y - y.mean())
        assert drive(centred, init(np.zeros(7)))[0].converged
