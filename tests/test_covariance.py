"""Error bars, against the textbook's for linear regression."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer

import jaxlbfgs
from tests.problems import promoting

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)) * [1e-3, 1, 1e3]
Y = X @ [2e3, -1, 1e-3] + 0.5 + 0.3 * RNG.normal(size=40)
DESIGN = np.column_stack([np.ones(40), X])
START = {"intercept": np.zeros(()), "slopes": np.zeros(3)}
OPEN = np.full(3, np.inf)

either_form = pytest.mark.parametrize("dense", [True, False], ids=["dense", "operator"])


def half_chi_square(params, X, y, variance=1.0):
    return jnp.sum((X @ params["slopes"] + params["intercept"] - y) ** 2) / (2 * variance)


def fit(X=X, lower=-OPEN, upper=OPEN, **options):
    bounds = {"intercept": None, "slopes": lower}, {"intercept": None, "slopes": upper}
    return jaxlbfgs.run(half_chi_square, START, (X, Y), bounds=bounds, **options)


def flat(params):
    return np.append(params["intercept"], params["slopes"])


@either_form
def test_textbook_standard_errors(dense):
    result = fit()
    variance = 2 * float(result.value) / (40 - 4)
    expected = np.linalg.lstsq(DESIGN, Y)[1] / (40 - 4) * np.linalg.inv(DESIGN.T @ DESIGN)
    found = jaxlbfgs.covariance(half_chi_square, result, (X, Y, variance), dense=dense)
    assert found.valid and found.undetermined == () and "every parameter" in repr(found)
    assert_allclose(flat(found.standard_errors(True)), np.sqrt(np.diag(expected)), rtol=1e-6)
    assert_allclose(found.matrix(True), expected, rtol=1e-5)
    assert_allclose(flat(found.apply({"intercept": 1.0, "slopes": X[0]})), expected @ DESIGN[0], rtol=1e-5)

    where = {"intercept": True, "slopes": np.array([False, True, False])}
    assert_allclose(found.matrix(where), expected[::2, ::2], rtol=1e-5)
    assert_array_equal(np.isnan(flat(found.standard_errors(where))), [False, True, False, True])


@either_form
def test_held_and_fixed_variables_are_constants(dense):
    result = fit(lower=np.array([-np.inf, 0, 1e-3]), upper=np.array([np.inf, np.inf, 1e-3]))
    found = jaxlbfgs.covariance(half_chi_square, result, (X, Y), dense=dense)
    expected = np.linalg.inv(DESIGN[:, :2].T @ DESIGN[:, :2])
    assert_array_equal(found.held["slopes"], [False, True, True])
    assert_allclose(found.matrix(True), np.pad(expected, (0, 2)), rtol=1e-5, atol=1e-12)
    assert_allclose(flat(found.standard_errors(True)), [*np.sqrt(np.diag(expected)), np.nan, 0], rtol=1e-6)
    assert "holds entries of params['slopes']" in found.message


def test_a_rescaled_fun_does_not_change_which_variables_are_held():
    result = fit(lower=np.array([-1e9, -1e9, 1e-3]), upper=np.array([1e9, 1e9, 1e-3]), gtol=1e-7)
    found = jaxlbfgs.covariance(half_chi_square, result, (X, Y + 1e-10, 1e-6))  # The gradient is now over gtol.
    expected = 1e-6 * np.linalg.inv(DESIGN[:, :3].T @ DESIGN[:, :3])
    assert_allclose(flat(found.standard_errors()), [*np.sqrt(np.diag(expected)), 0], rtol=1e-6)
    assert found.message == "The data determine every parameter that equal bounds do not fix."


@either_form
def test_collinear_columns_are_named_and_the_rest_keep_their_errors(dense):
    twice = np.column_stack([X[:, 1], 3 * X[:, 1], X[:, 0]])
    found = jaxlbfgs.covariance(half_chi_square, fit(twice), (twice, Y), dense=dense)
    reduced = DESIGN[:, [0, 2, 1]]
    expected = np.diag(np.linalg.inv(reduced.T @ reduced))
    assert found.undetermined == ("params['slopes']",) and "do not determine params['slopes']" in found.message
    assert_allclose(flat(found.standard_errors(True)) ** 2, [expected[0], np.inf, np.inf, expected[2]], rtol=1e-5)
    assert_array_equal(found.matrix(True)[1], [np.nan, np.inf, np.nan, np.nan])

    combination = {"intercept": 0.0, "slopes": np.array([1.0, 3, 0])}
    assert_allclose(flat(combination) @ flat(found.apply(combination)), expected[1], rtol=1e-5)
    assert np.isnan(flat(found.apply({"intercept": 0.0, "slopes": np.array([1.0, 0, 0])}))).all()


@either_form
def test_a_curved_valley_is_flat_although_its_hessian_is_not_quite_singular(dense):
    def fun(p):
        return jnp.sum((p["a"] * p["b"] * X[:, 1] + p["c"] - Y) ** 2) / 2

    result = jaxlbfgs.run(fun, {"a": 1.0, "b": -3.0, "c": 0.0})
    found = jaxlbfgs.covariance(fun, result, dense=dense)
    assert found.undetermined == ("params['a']", "params['b']")
    expected = np.linalg.inv(DESIGN[:, ::2].T @ DESIGN[:, ::2])[0, 0]
    assert_allclose(found.standard_errors(True)["c"], np.sqrt(expected), rtol=1e-4)


@either_form
def test_no_numbers_away_from_a_minimum(dense):
    for result, args, words in [
        (fit(max_iterations=1), (X, Y), "did not converge"),
        (fit(), (X, Y + 1), "standard errors from the minimum"),
        (fit(), (X, Y, -1.0), "not that of a minimum"),
    ]:
        found = jaxlbfgs.covariance(half_chi_square, result, args, dense=dense)
        assert not found.valid and words in found.message
        assert np.isnan(flat(found.standard_errors(True))).all() and np.isnan(found.matrix(True)).all()


@either_form
def test_no_numbers_on_a_kink(dense):
    def fun(x):
        return jnp.sum((x - np.array([0.1, 3])) ** 2) / 2 + 0.15 * abs(x[0])

    found = jaxlbfgs.covariance(fun, jaxlbfgs.run(fun, np.ones(2)), dense=dense)
    assert not found.valid and "kink" in found.message


@pytest.mark.x32
def test_a_batch_of_float32_poisson_fits_under_jit():
    def fun(log_rate, counts):
        return jnp.sum(jnp.exp(log_rate) - counts * log_rate)

    def error(counts):
        return jaxlbfgs.covariance(fun, jaxlbfgs.run(fun, 0.0, (counts,)), (counts,)).standard_errors()

    counts = RNG.poisson(5, (3, 20)).astype(np.float32)
    assert_allclose(jax.jit(jax.vmap(error))(counts), counts.sum(1) ** -0.5, rtol=1e-3)


def test_a_gradient_from_the_host_is_differenced_within_the_bounds():
    seen = []

    def on_host(x):
        seen.append(float(x))
        return np.exp(x) - 2 * x, np.exp(x) - 2

    def fun(x):
        return jax.pure_callback(lambda x: on_host(np.asarray(x)), (jax.ShapeDtypeStruct((), x.dtype),) * 2, x)

    upper = np.log(2) + 1e-6
    result = jaxlbfgs.run(fun, 0.0, gradient="given", bounds=(None, upper), gtol=1e-10)
    assert_allclose(jaxlbfgs.covariance(fun, result, gradient="given").matrix(), [[0.5]], rtol=1e-6)
    assert max(seen) <= upper


def test_entries_follow_the_order_of_the_leaves_whatever_their_dtypes():
    @promoting
    def fun(p):
        return (jnp.abs(p[0] - 1j) ** 2 + 3 * p[0].imag ** 2 + 9 * (p[1] - 1) ** 2 + 16 * p[2] ** 2) / 2

    found = jaxlbfgs.covariance(fun, jaxlbfgs.run(fun, (np.complex128(0), np.float32(0), np.float64(1))))
    assert_allclose(found.matrix(), np.diag([1, 1 / 4, 1 / 9, 1 / 16]), atol=1e-6)
    assert_allclose(found.standard_errors(), [1 + 0.5j, 1 / 3, 1 / 4], rtol=1e-6)


def test_a_large_problem_gives_selected_entries():
    def fun(x):
        return (jnp.sum((x - 1) ** 2) + jnp.sum(jnp.diff(x) ** 2)) / 2

    found = jaxlbfgs.covariance(fun, jaxlbfgs.run(fun, np.zeros(20_000)))
    neighbours = (3 - 5**0.5) / 2  # far from the ends of the chain
    expected = np.array([[1, neighbours], [neighbours, 1]]) / 5**0.5
    assert_allclose(found.matrix(np.isin(np.arange(20_000), [9_000, 9_001])), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="20,000 unknowns costs a linear solve"):
        found.standard_errors()


def test_misuse():
    result = fit()
    found = jaxlbfgs.covariance(half_chi_square, result, (X, Y))
    with pytest.raises(TypeError, match="must be the Result"):
        jaxlbfgs.covariance(half_chi_square, result.params, (X, Y))
    with pytest.raises(ValueError, match=r"where\['slopes'\] must be a boolean"):
        found.matrix({"intercept": False, "slopes": np.array([0, 1, 2])})
    with pytest.raises(ValueError, match="selects no entry"):
        found.matrix(False)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda y: jaxlbfgs.covariance(half_chi_square, result, (X, y)).matrix()[0, 0])(Y)
    with pytest.raises(ValueError, match="holds a batch"):
        jax.tree.map(lambda leaf: leaf[None], found).standard_errors()


@pytest.mark.x32
def test_raw_columns_in_float32_are_as_accurate_as_the_inverse_of_jax_hessian():
    features, labels = load_breast_cancer(return_X_y=True)
    signed = (np.column_stack([features, np.ones(len(labels))]) * (2 * labels - 1)[:, None]).astype(np.float32)

    def fun(w):
        return jnp.sum(jax.nn.softplus(-signed @ w)) + 0.005 * w @ w

    result = jaxlbfgs.run(fun, np.zeros(31))
    p = 1 / (1 + np.exp(signed @ np.asarray(result.params, float)))
    exact = np.sqrt(np.diag(np.linalg.inv(signed.T * (p * (1 - p)) @ signed + 0.01 * np.eye(31))))
    plain = jax.jit(lambda w: jnp.sqrt(jnp.diag(jnp.linalg.inv(jax.hessian(fun)(w)))))(result.params)
    found = jaxlbfgs.covariance(fun, result).standard_errors()
    assert abs(found / exact - 1).max() <= min(0.01, abs(plain / exact - 1).max())


def test_a_fit_in_calendar_years_has_all_its_errors():
    years = np.arange(2000.0, 2021)
    design = np.vander(years, 3)

    def fun(w):
        return jnp.sum((design @ w - np.sin(years)) ** 2) / 2

    found = jaxlbfgs.covariance(fun, jaxlbfgs.run(fun, np.polyfit(years, np.sin(years), 2)))
    norms = np.linalg.norm(design, axis=0)
    assert_allclose(found.standard_errors(), np.linalg.norm(np.linalg.pinv(design / norms), axis=1) / norms, rtol=1e-7)


@either_form
def test_no_numbers_between_kinks(dense):
    y = np.random.default_rng(0).normal(size=2000)
    y -= np.median(y)

    def fun(m):
        return jnp.sum(abs(m - y)) + m**2 / 200

    found = jaxlbfgs.covariance(fun, jaxlbfgs.run(fun, 0.0, gtol=1e-9), dense=dense)
    assert not found.valid and "does not hold over one standard error" in found.message


def test_a_smooth_fit_that_stopped_short_is_no_minimum_and_no_kink():
    found = jaxlbfgs.covariance(half_chi_square, fit(gtol=1e3), (X, Y))
    assert not found.valid and "not a minimum" in found.message and "kink" not in found.message
