"""`l1=` against scikit-learn and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import Lasso, LogisticRegression

from jaxlbfgs import run
from tests.problems import quadratic, random_quadratic


def squared_error(p, X, y):
    return jnp.mean((X @ p["w"] + p["b"] - y) ** 2) / 2


def assert_same_fit(result, peer, tolerance):
    assert result.converged, result.message
    assert_array_equal(result.params["w"] == 0, peer.coef_.ravel() == 0)
    assert_allclose(result.params["w"], peer.coef_.ravel(), atol=tolerance * np.abs(peer.coef_).max())


@pytest.mark.parametrize("positive", [False, True])
def test_a_lasso_path_by_resuming(positive):
    X, y = load_diabetes(return_X_y=True)
    start, bounds = {"w": np.zeros(10), "b": 0.0}, ({"w": 0 if positive else None, "b": None}, None)
    for alpha in (5.0, 1.0, 0.1, 0.01):
        result = run(squared_error, start, (X, y), l1={"w": alpha, "b": 0}, bounds=bounds)
        peer = Lasso(alpha, tol=1e-14, max_iter=100_000, positive=positive).fit(X, y)
        assert_same_fit(result, peer, 1e-4)
        assert_allclose(result.value, squared_error(result.params, X, y) + alpha * np.abs(result.params["w"]).sum())
        start = result.state


@pytest.mark.parametrize("alpha", [0.3, 0.03, 0.003])
def test_lasso_with_more_unknowns_than_data(alpha):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 150))
    y = X[:, :5] @ [3, -2, 1, 1, -1] + 0.1 * rng.normal(size=40)
    result = run(squared_error, {"w": rng.normal(size=150), "b": 0.0}, (X, y), l1={"w": alpha, "b": None})
    assert_same_fit(result, Lasso(alpha, tol=1e-14, max_iter=1_000_000).fit(X, y), 1e-4)


@pytest.mark.parametrize("C", [0.03, 1.0])
@pytest.mark.standard_dtypes
def test_l1_logistic_regression(C):
    X, y = load_breast_cancer(return_X_y=True)
    X = (X - X.mean(0)) / X.std(0)

    def loss(p, C):
        return C * jnp.sum(jax.nn.softplus((1 - 2 * y) * (X @ p["w"])))

    peer = LogisticRegression(
        l1_ratio=1, solver="saga", fit_intercept=False, tol=1e-9, max_iter=100_000, random_state=0
    ).fit(X, y, sample_weight=np.full(len(y), C))
    assert_same_fit(run(loss, {"w": np.zeros(30)}, (C,), l1=1), peer, 1e-4)


def split_by_sign(args, weights, lower, upper):
    """SciPy's optimum of the equivalent smooth problem, in x = positive - negative."""
    matrix, centre = args

    def fun(parts):
        x = np.subtract(*np.split(parts, 2))
        g = matrix @ (x - centre)
        return quadratic(x, *args) + np.tile(weights, 2) @ parts, np.r_[weights + g, weights - g]

    bounds = np.maximum(np.c_[np.r_[lower, -upper], np.r_[upper, -lower]], 0)
    parts = bounds[:, 0]
    for _ in range(4):  # SciPy can stop short of the optimum, and goes on when restarted.
        found = minimize(fun, parts, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 0, "gtol": 1e-9})
        parts = found.x
    return np.subtract(*np.split(found.x, 2)), found.fun


def test_random_weights_with_bounds_on_either_side_of_zero():
    for seed in range(40):
        rng = np.random.default_rng([seed, 1])
        args, weights = random_quadratic(seed, 10), rng.exponential(10, size=10) * (rng.random(10) < 0.8)
        lower = rng.normal(size=10) - 1
        upper = lower + rng.exponential(3, size=10)
        result = run(quadratic, rng.normal(size=10), args, l1=weights, bounds=(lower, upper))
        x, value = split_by_sign(args, weights, lower, upper)
        assert result.converged, (seed, result.message)
        assert_allclose(result.value, value, rtol=1e-9, err_msg=f"seed {seed}")
        assert_array_equal(result.params == 0, x == 0, err_msg=f"seed {seed}")


@pytest.mark.x32
def test_soft_thresholding_under_vmap_over_the_weight():
    centre, weights = np.float32([-3, -0.4, 0.2, 1.5]), np.float32([0, 0.5, 2, 9])
    results = jax.vmap(lambda w: run(lambda x: jnp.sum((x - centre) ** 2) / 2, np.ones(4), l1=w))(weights)
    expected = np.sign(centre) * np.maximum(np.abs(centre) - weights[:, None], 0)
    assert results.converged.all()
    assert_allclose(results.params, expected, rtol=2e-3)
    assert_allclose(results.grad, np.asarray(results.params) - centre, atol=1e-6)
