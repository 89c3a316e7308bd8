"""`success` from `jaxlbfgs.scipy.minimize`: never at a wrong point, and not withheld because of noise."""

import math

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

from jaxlbfgs.scipy import minimize

pytestmark = [pytest.mark.x32, pytest.mark.filterwarnings("ignore::RuntimeWarning:tests")]

# The tolerances that SciPy has by default, which callers such as scikit-learn also pass explicitly.
SCIPY_TOLERANCES = {"ftol": 2.2e-9, "gtol": 1e-5}
UNITS = np.array([6300, 3600, 2.9])
either_rule = pytest.mark.parametrize("options", [{}, SCIPY_TOLERANCES], ids=["default", "tolerances"])
either_method = pytest.mark.parametrize("method", [{}, {"maxcor": 10}], ids=["bfgs", "lbfgs"])
either_gradient = pytest.mark.parametrize("exact", [True, False], ids=["exact", "differences"])


@either_rule
@either_gradient
def test_infinite_on_a_bound(exact, options):
    jac = (lambda x: 100 - 95 / (1 + x)) if exact else None
    result = minimize(lambda x: 100 * (1 + x) - 95 * np.log(1 + x), 0, jac=jac, bounds=[(-1, 1)], options=options)
    assert result.success
    assert result.x == pytest.approx([-0.05], abs=1e-5)


@either_rule
@either_gradient
@pytest.mark.parametrize("x0", [1.6, 30, 100])
def test_nan_beyond_the_domain(x0, exact, options):
    result = minimize(lambda x: x - 10 * np.log(x), x0, jac=(lambda x: 1 - 10 / x) if exact else None, options=options)
    assert result.success
    assert result.x == pytest.approx([10], abs=1e-3)


@either_rule
@either_gradient
def test_far_start(exact, options):
    result = minimize(rosen, [76, 97, 20, 120, 0.01, 1e4], jac=rosen_der if exact else None, options=options)
    assert result.success or not exact
    assert not result.success or min(result.fun, abs(result.fun - 3.9739405)) < 1e-5


@either_gradient
@pytest.mark.parametrize("factor", [1e-8, 1, 1e8])
def test_mixed_units(factor, exact):
    jac = (lambda x: 2 * factor * (x / UNITS - 1) / UNITS) if exact else None
    result = minimize(lambda x: factor * np.sum((x / UNITS - 1) ** 2), [5800, 3350, 2.7], jac=jac)
    assert result.success
    np.testing.assert_allclose(result.x, UNITS, rtol=1e-5)


@either_rule
@pytest.mark.parametrize("x0", [[1e-7, 0], [0, 0]])
def test_an_unknown_that_a_stiff_one_keeps_near_its_start_of_zero(x0, options):
    result = minimize(lambda x: (1e7 * x[0] - 3) ** 2 + (x[1] - 1) ** 2 + 1, x0, options=options)
    assert result.success == (result.fun < 1 + 1e-6)


@either_rule
@pytest.mark.parametrize(("centre", "width"), [(550e-9, 30e-9), (0, 1e-12), (2_458_000.5, 0.1)])
def test_differences_on_a_peak_narrower_than_their_step(centre, width, options):
    t = np.linspace(-5, 5, 80)
    data = 2 * np.exp(-(t**2)) + np.random.default_rng(0).normal(0, 0.02, 80)

    def misfit(p):
        return np.sum((p[0] * np.exp(-(((centre + t * width - p[1]) / p[2]) ** 2)) - data) ** 2)

    result = minimize(misfit, [1, centre - 0.6 * width, 1.6 * width], options=options)
    assert result.success
    assert result.fun <= misfit([2, centre, width])


@either_rule
def test_differences_on_unscaled_features(options):
    rng = np.random.default_rng(0)
    X, truth = rng.normal([1, 5e4, 40], [0, 1e4, 10], (100, 3)), np.array([-7, 1e-4, 0.05])
    y = rng.random(100) < 1 / (1 + np.exp(-X @ truth))

    def loss(w):
        return np.sum(np.logaddexp(0, X @ w) - y * (X @ w))

    result = minimize(loss, np.zeros(3), options=options)
    assert result.success
    assert result.fun <= loss(truth)


@either_method
def test_differences_on_a_column_in_a_huge_unit(method):
    X = np.array([[1] * 6, [0, 1, 0, 1, 0, 1], 1e9 * np.array([1, 1, 2, 2, 4, 4])]).T
    y = np.array([10, 20, 14, 27, 30, 55])
    result = minimize(lambda w: np.mean(np.exp(X @ w) - y * (X @ w)), [3, 0, 0], options=method)
    assert result.success
    assert result.fun == pytest.approx(-62.546, abs=1e-3)


@either_method
@pytest.mark.parametrize("unit", [1e6, 1e8, 1e12, 1e20])
def test_an_unknown_in_a_huge_unit_is_no_plateau(unit, method):
    result = minimize(lambda x: (x[0] / unit - 3) ** 2 + (x[1] - 1) ** 2 + 1, [0, 0], options=method)
    assert result.success
    np.testing.assert_allclose(result.x, [3 * unit, 1], rtol=1e-5)


@pytest.mark.parametrize("eps", [1e-8, 1e-6, 1e-3])
def test_a_given_step_neither_withholds_nor_fakes_a_success(eps):
    result = minimize(rosen, np.zeros(5), options={"eps": eps})
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=1e-4)
    result = minimize(lambda x: (x[0] / 1e12 - 3) ** 2 + (x[1] - 1) ** 2 + 1, [0, 0], options={"eps": eps})
    assert result.success
    np.testing.assert_allclose(result.x, [3e12, 1], rtol=1e-4)


@pytest.mark.parametrize("rest", [lambda z: 0, lambda z: 0 * math.exp(z), lambda z: max(abs(z) - 2, 0) ** 2])
def test_a_true_plateau_is_a_success(rest):
    result = minimize(lambda x: (x[0] - 3) ** 2 + 1 + rest(x[1]), [0, 0.5])
    assert result.success
    np.testing.assert_allclose(result.x, [3, 0.5], atol=1e-3)


@either_method
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["random", "repeatable", "rounded"])
def test_differences_on_noise_do_not_succeed_far_off(kind, seed, method):
    rng = np.random.default_rng(seed)
    fun = {
        "random": lambda x: rosen(x) + 1e-4 * rng.normal(),
        "repeatable": lambda x: rosen(x) + 1e-4 * np.random.default_rng(x.view(np.uint64)).normal(),
        "rounded": lambda x: round(rosen(x), 4),
    }[kind]
    result = minimize(fun, [-1.2, 1] + seed * rng.normal(0, 0.3, 2), options=method)
    assert rosen(result.x) < 2e-3 if result.success else result.status == 2


def test_a_trial_on_a_constant_penalty_does_not_coarsen_the_differences():
    result = minimize(lambda x: 1e10 if abs(x).max() > 1.25 else rosen(x), [-1.2, 1])
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=1e-6)


@either_gradient
@pytest.mark.parametrize("constant", [1e6, 1e9, 1e12])
def test_a_large_constant_in_the_value(constant, exact):
    result = minimize(lambda x: constant + rosen(x), [-1.2, 1], jac=rosen_der if exact else None)
    assert result.success
    assert rosen(result.x) <= max(1e-14 * constant, 1e-4)


@either_rule
@pytest.mark.parametrize(("fun", "x0"), [(lambda x: (np.nan, 0 * x), 1.0), (lambda x: (abs(x), np.sign(x)), np.inf)])
def test_never_finite(fun, x0, options):
    result = minimize(fun, x0, jac=True, options=options)
    assert (result.success, result.status, result.nfev) == (False, 2, 1)
    assert "NaN or infinite" in result.message


@either_rule
def test_wrong_gradient(options):
    def fun(p):
        x, y = p
        return 10 * (y - x**2) ** 2 + (1 - x) ** 2, [-20 * x * (y - x**2) - 2 * (1 - x), 20 * (y - x**2)]

    result = minimize(fun, [-1, 1], jac=True, options=options)
    assert np.allclose(result.x, 1, atol=1e-3) if result.success else "gradient" in result.message


@either_rule
def test_gradient_of_the_wrong_sign(options):
    result = minimize(rosen, [-1.2, 1], jac=lambda x: -rosen_der(x), options=options)
    assert (result.success, result.status) == (False, 2)
    assert "gradient" in result.message


def test_a_minimum_is_a_success_where_the_tolerance_is_out_of_reach():
    result = minimize(lambda x: np.sum(np.exp(x) - [3, 5, 7] * x), np.zeros(3), jac="3-point", options={"gtol": 1e-300})
    assert result.success
    np.testing.assert_allclose(result.x, np.log([3, 5, 7]), atol=1e-7)


def test_a_failure_names_noise():
    rng = np.random.default_rng(0)
    result = minimize(lambda x: rosen(x) + 1e-2 * rng.normal(), [-1.2, 1])
    assert result.status == 2
    assert "noise" in result.message and "finite differences" in result.message


@either_rule
@either_gradient
def test_unbounded(exact, options):
    result = minimize(lambda x: -x[0], [0], jac=(lambda x: [-1]) if exact else None, options=options)
    assert not result.success
    assert np.isfinite(result.x).all()


@either_rule
@either_gradient
def test_start_is_the_answer(exact, options):
    result = minimize(lambda x: x @ x, [0, 0], jac=(lambda x: 2 * x) if exact else None, options=options)
    assert result.success
    np.testing.assert_allclose(result.x, 0, atol=1e-8)


@either_rule
@either_gradient
def test_objective_in_float32(exact, options):
    """SciPy's step of 1e-8 does not change a float32, so it finds a zero gradient and a success at the start."""
    jac = (lambda x: rosen_der(x.astype(np.float32))) if exact else None
    result = minimize(lambda x: rosen(x.astype(np.float32)) + np.float32(1), [-1.2, 1], jac=jac, options=options)
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=1e-2)


@either_gradient
def test_a_minimum_of_zero_in_float32(exact):
    jac = (lambda x: rosen_der(x.astype(np.float32))) if exact else None
    for seed in range(10):
        result = minimize(lambda x: rosen(x.astype(np.float32)), np.random.default_rng(seed).normal(0, 0.3, 3), jac=jac)
        assert result.success
        np.testing.assert_allclose(result.x, 1, atol=1e-3)


@pytest.mark.parametrize("size", [4, 6, 8])
def test_line_searches_do_not_chase_the_error_of_the_differences(size):
    result = minimize(rosen, np.zeros(size))
    assert result.success and result.njev < 3 * result.nit


def test_differences_get_the_budget_that_their_higher_accuracy_takes():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(145, 128)), rng.normal(size=145)
    result = minimize(lambda x: np.sum((A @ x - b) ** 2), np.zeros(128))
    assert result.success and result.nit < 250  # Rounding in the differences must not pass for odd units.
    np.testing.assert_allclose(result.x, np.linalg.lstsq(A, b)[0], atol=1e-3)


@either_rule
@pytest.mark.parametrize("seed", range(8))
def test_ordinary_fits_by_differences(seed, options):
    rng = np.random.default_rng(seed)
    t, truth = np.linspace(0, 4, 50), rng.uniform(0.5, 2, 3) * [10 ** rng.uniform(0, 2), 1, 1]

    def misfit(p):
        return np.sum((p[0] * np.exp(-p[1] * t) + p[2] - data) ** 2)

    data = truth[0] * np.exp(-truth[1] * t) + truth[2] + seed % 2 * 0.05 * rng.normal(size=50)
    result = minimize(misfit, [1, 1, 0], bounds=[(0, None)] * 3, options=options)
    assert result.success
    assert result.fun <= misfit(truth) + 1e-7
