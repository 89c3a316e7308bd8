"""`jaxlbfgs.scipy`. Problems of up to eight unknowns share one compilation for each kind of stopping rule."""

import gc
import inspect
import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import Bounds, OptimizeWarning, rosen, rosen_der

from jaxlbfgs.scipy import fmin_l_bfgs_b, minimize
from tests.problems import random_quadratic, rosenbrock

pytestmark = pytest.mark.x32  # as for someone who has never configured JAX

START = np.array([-1.2, 1.0, -0.5])
BOX = [(None, 0.5), (-1, None), (None, None)]
DIFFERENCES = [None, "2-point", "3-point", "cs"]


def both(x):
    return rosen(x), rosen_der(x)


def recording(fun):
    points = []
    return lambda x, *args: points.append(x.copy()) or fun(x, *args), points


def reference(fun=rosen, x0=START, jac=rosen_der, **keywords):
    return scipy.optimize.minimize(fun, x0, jac=jac, method="L-BFGS-B", tol=1e-14, **keywords)


def test_signatures_are_those_of_scipy():
    for ours, theirs in ((minimize, scipy.optimize.minimize), (fmin_l_bfgs_b, scipy.optimize.fmin_l_bfgs_b)):
        names, expected = (list(inspect.signature(function).parameters) for function in (ours, theirs))
        assert names[:10] == expected[:10]
        assert set(names) >= set(expected)


def test_result_has_every_field_with_its_type():
    (fun, points), (jac, gradient_points) = recording(rosen), recording(rosen_der)
    result, expected = minimize(fun, START, jac=jac, bounds=BOX), reference(bounds=BOX)
    assert isinstance(result, scipy.optimize.OptimizeResult)
    assert result.keys() == expected.keys()
    assert all(isinstance(expected[name], type(result[name])) for name in expected)
    assert (result.success, result.status, result.nfev, result.njev) == (True, 0, len(points), len(gradient_points))
    np.testing.assert_allclose(result.x, expected.x, atol=1e-6)
    assert result.fun == rosen(result.x)
    np.testing.assert_array_equal(result.jac, rosen_der(result.x))
    assert result.x.flags.writeable


def test_float64_while_x64_is_off_and_the_objective_sees_it_off():
    def fun(x):
        assert (type(x), x.dtype, jnp.zeros(1).dtype) == (np.ndarray, np.float64, np.float32)
        return both(x - 1e-9)

    result = minimize(fun, START.astype(np.float32), jac=True, options={"gtol": 1e-11})
    np.testing.assert_allclose(result.x, 1 + 1e-9, rtol=1e-10)
    assert not jax.config.jax_enable_x64


def test_the_callers_trace_and_checks_do_not_reach_the_solver():
    expected = minimize(both, START, jac=True).x
    with jax.debug_nans(True), jax.debug_infs(True):
        np.testing.assert_allclose(jax.jit(lambda: minimize(both, START, jac=True).x)(), expected, rtol=1e-6)


def test_the_solver_keeps_to_its_cpu_and_the_objective_to_the_callers_device():
    other = jax.devices()[1]

    def fun(x):
        assert jnp.zeros(1).device == other
        assert not [array for array in jax.live_arrays() if array.dtype == float and array.devices() == {other}]
        return both(x)

    gc.collect()
    with jax.default_device(other):
        assert minimize(fun, START, jac=True, options={"maxiter": 2}).nit == 2


def test_an_objective_from_jax_in_float32():
    result = minimize(jax.jit(jax.value_and_grad(rosenbrock)), START, jac=True)
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=1e-3)


@pytest.mark.parametrize("jac", DIFFERENCES)
def test_differences_stay_inside_the_bounds(jac):
    lower, upper = np.array([-2, 0.3, 0.2, 0.1]), np.array([0.5, 2, 0.2, 0.1 + 1e-9])
    fun, points = recording(rosen)
    result = minimize(fun, [3, 3, 3, 3], jac=jac, bounds=Bounds(lower, upper))
    assert result.success
    assert result.nfev == len(points)
    assert np.all((lower <= np.real(points)) & (np.real(points) <= upper))
    np.testing.assert_allclose(result.x, reference(x0=upper, bounds=Bounds(lower, upper)).x, atol=1e-6)
    assert np.isnan(result.jac[2])  # as in SciPy, for a fixed variable


@pytest.mark.parametrize(
    ("jac", "options", "steps"),
    [
        (None, {"eps": 1e-3}, [1e-3] * 3),
        (None, {"eps": [1e-3, 1e-4, 1e-5]}, [1e-3, 1e-4, 1e-5]),
        ("2-point", {"finite_diff_rel_step": 1e-3}, 1e-3 * START),
    ],
)
def test_steps_of_the_differences(jac, options, steps):
    fun, points = recording(rosen)
    minimize(fun, START, jac=jac, options=options | {"maxiter": 0})
    np.testing.assert_allclose(points[1:] - START, np.diag(steps), atol=1e-15)


def test_workers_evaluate_the_differences():
    batches = []
    with ThreadPoolExecutor(2) as pool:
        result = minimize(rosen, START, options={"workers": lambda *job: batches.append(1) or pool.map(*job)})
    assert len(batches) >= result.njev
    np.testing.assert_array_equal(result.x, minimize(rosen, START).x)


@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 0.5)] * 3,
        [(None, 0.5)],
        ((-np.inf, np.array([0.5])),) * 3,
        np.array([[None, 0.5]] * 3),
        np.array([[-9, 0.5]] * 3),
        zip([-9] * 3, [0.5] * 3, strict=True),
        Bounds(ub=0.5),
    ],
)
def test_forms_of_bounds(bounds):
    result = minimize(rosen, START, jac=rosen_der, bounds=bounds)
    np.testing.assert_allclose(result.x, reference(bounds=Bounds(ub=0.5)).x, atol=1e-6)


@pytest.mark.parametrize("bounds", [None, Bounds(-0.5, 0.5)])
def test_a_problem_too_large_to_be_padded(bounds):
    matrix, centre = random_quadratic(0, 600)

    def fun(x):
        return (x - centre) @ (grad := matrix @ (x - centre)) / 2, grad

    result = minimize(fun, np.zeros(600), jac=True, bounds=bounds, options={"maxcor": 4})
    assert result.success
    assert result.hess_inv.n_corrs == 4
    np.testing.assert_allclose(result.x, reference(fun, np.zeros(600), True, bounds=bounds).x, atol=1e-4)


def test_hess_inv_is_positive_definite_and_meets_the_secant_condition():
    iterates = []
    result = minimize(rosen, START, jac=rosen_der, callback=iterates.append, options={"maxiter": 15})
    old, new = iterates[-2:]
    np.testing.assert_allclose(result.hess_inv @ (rosen_der(new) - rosen_der(old)), new - old)
    assert np.linalg.eigvalsh(result.hess_inv.todense()).min() > 0


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_hess_inv_of_a_small_quadratic_is_its_inverse(seed, exact):
    matrix, centre = random_quadratic(seed, 4)
    jac = (lambda x: matrix @ (x - centre)) if exact else None
    result = minimize(lambda x: (x - centre) @ matrix @ (x - centre) / 2, np.zeros(4), jac=jac)
    np.testing.assert_allclose(result.hess_inv @ matrix, np.eye(4), atol=1e-6 if exact else 0.1)


@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize(("option", "count"), [("maxiter", "nit"), ("maxfun", "nfev")])
def test_budgets_are_kept_exactly(jac, option, count):
    for budget in range(4, 25):
        result = minimize(rosen, [-1.2, 1, -1.2], jac=jac, options={option: budget})
        assert (result.status, result.success) == (1, False)
        assert budget - 4 < result[count] <= budget
        assert result.fun == rosen(result.x) <= rosen([-1.2, 1, -1.2])


def test_tolerances():
    loose, tight = (minimize(rosen, START, jac=rosen_der, options={"gtol": gtol}) for gtol in (1e-1, 1e-9))
    assert np.abs(tight.jac).max() <= 1e-9 < np.abs(loose.jac).max() <= 1e-1
    assert "PGTOL" in loose.message
    slowed = minimize(lambda x: rosen(x) + 1, START, jac=rosen_der, options={"ftol": 1e-4})
    assert slowed.success
    assert "REDUCTION OF F <=" in slowed.message
    assert slowed.nit < tight.nit
    by_options = minimize(rosen, START, jac=rosen_der, tol=1e-12, options={"ftol": 1e-3, "gtol": 1e-3})
    assert minimize(rosen, START, jac=rosen_der, tol=1e-3).nit == by_options.nit < tight.nit


def test_both_forms_of_callback():
    points, results = [], []
    result = minimize(rosen, START, jac=rosen_der, callback=lambda x: (points.append(x.copy()), x.fill(np.nan)))
    minimize(rosen, START, jac=rosen_der, callback=lambda intermediate_result: results.append(intermediate_result))
    assert result.success
    assert len(points) == result.nit
    np.testing.assert_array_equal(points[-1], result.x)
    np.testing.assert_array_equal([r.x for r in results], points)
    assert [r.fun for r in results] == list(map(rosen, points))


def test_stop_iteration():
    def stop(_):
        raise StopIteration

    result, expected = minimize(rosen, START, callback=stop), reference(callback=stop)
    assert all(result[name] == expected[name] for name in ("status", "success", "message", "nit"))
    ours, theirs = (f(both, START, callback=stop)[2] for f in (fmin_l_bfgs_b, scipy.optimize.fmin_l_bfgs_b))
    assert all(ours[name] == theirs[name] for name in ("warnflag", "task", "nit"))


@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize("error", [ZeroDivisionError(), KeyboardInterrupt(), StopIteration()])
def test_the_objectives_exception_passes_through(error, jac):
    calls = itertools.count()

    def fun(x):
        if next(calls) == 6:
            raise error
        return rosen(x)

    with pytest.raises(type(error)) as caught:
        minimize(fun, START, jac=jac)
    assert caught.value is error


def test_the_objective_may_overwrite_x_and_reuse_its_gradient():
    buffer, x0 = np.empty(3), START.copy()

    def fun(x):
        value, buffer[:] = both(x)
        x[:] = np.nan
        return np.array([[value]]), buffer

    result, clean = minimize(fun, x0, jac=True), minimize(both, START, jac=True)
    np.testing.assert_array_equal([result.x, result.jac, x0], [clean.x, clean.jac, START])


def test_the_value_and_a_slope_may_come_as_one_array():
    assert minimize(lambda x: np.hstack([(x - 3) ** 2, 2 * (x - 3)]), 0, jac=True).x == pytest.approx([3])


def test_the_objective_may_run_a_solve_of_its_own():
    def profile(a):
        inner = minimize(lambda b: ((b - a) @ (b - a) + b @ b, 4 * b - 2 * a), [0], jac=True)
        return inner.fun + (a[0] - 3) ** 2, 2 * (a - inner.x) + 2 * (a - 3)

    assert minimize(profile, 0, jac=True).x == pytest.approx([2], abs=1e-5)


@pytest.mark.parametrize("jac", [True, None])
def test_as_the_method_of_scipys_minimize(jac):
    def fun(x, shift):
        return both(x - shift) if jac else rosen(x - shift)

    seen = []
    keywords = {"args": 0.1, "jac": jac, "bounds": BOX, "tol": 1e-9, "options": {"maxiter": 500}}
    result = scipy.optimize.minimize(fun, START, method=minimize, callback=seen.append, **keywords)
    assert result.success
    assert len(seen) == result.nit
    np.testing.assert_array_equal(result.x, minimize(fun, START, **keywords).x)
    assert result.x[0] == 0.5


@pytest.mark.parametrize("jac", [lambda x: 2 * x + 20 * np.pi * np.sin(2 * np.pi * x), None])
def test_in_basinhopping(jac):
    def rastrigin(x):
        return np.sum(x**2 + 10 - 10 * np.cos(2 * np.pi * x))

    local = {"method": minimize, "jac": jac, "bounds": [(-5, 5)] * 2}
    found = scipy.optimize.basinhopping(rastrigin, [3, -2], 60, stepsize=1, minimizer_kwargs=local, rng=0)
    assert found.minimization_failures == 0
    np.testing.assert_allclose(found.x, 0, atol=1e-5)


def test_as_the_optimiser_of_a_gaussian_process():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    def optimizer(objective, theta, bounds):
        theta, value, info = fmin_l_bfgs_b(objective, theta, bounds=bounds)
        assert info["warnflag"] == 0
        return theta, value

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 5, (40, 2))
    y = np.sin(2 * x[:, 0]) + np.cos(x[:, 1]) + 0.1 * rng.normal(size=40)
    kernel = 1.0 * RBF([1.0, 1.0]) + WhiteKernel(0.1)
    ours, theirs = (GaussianProcessRegressor(kernel, optimizer=o).fit(x, y) for o in (optimizer, "fmin_l_bfgs_b"))
    assert ours.log_marginal_likelihood_value_ >= theirs.log_marginal_likelihood_value_ - 1e-9
    np.testing.assert_allclose(ours.kernel_.theta, theirs.kernel_.theta, atol=1e-2)


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f(both, START, bounds=BOX),
        lambda f: f(lambda x, c: c * rosen(x), START, lambda x, c: c * rosen_der(x), [2], bounds=BOX),
        lambda f: f(rosen, START, approx_grad=True, bounds=BOX),
    ],
)
def test_fmin_l_bfgs_b(call):
    (x, value, info), expected = call(fmin_l_bfgs_b), call(scipy.optimize.fmin_l_bfgs_b)
    np.testing.assert_allclose([*x, value], [*expected[0], expected[1]], atol=1e-4)
    assert info.keys() == expected[2].keys()
    assert info["warnflag"] == 0


def test_fmin_l_bfgs_b_takes_positions_as_the_installed_scipy_does():
    given = inspect.signature(scipy.optimize.fmin_l_bfgs_b).bind(both, START, m=None, maxiter=3)
    given.apply_defaults()
    info = fmin_l_bfgs_b(*given.args)[2]
    assert (info["nit"], info["warnflag"]) == (3, 1)


@pytest.mark.parametrize(
    "keywords",
    [
        {"bounds": [(np.nan, 0.5), (-1, np.nan), (np.nan, np.nan)]},
        {"bounds": Bounds([np.nan, -1, np.nan], [0.5, np.nan, np.nan])},
        {"fun": lambda x: np.complex128(rosen(x)), "jac": lambda x: rosen_der(x) + 0j, "x0": START + 0j},
        {"options": {"maxcor": 5000}},
    ],
)
def test_what_scipy_accepts(keywords):
    result = minimize(**{"fun": rosen, "x0": START, "jac": rosen_der, "bounds": BOX} | keywords)
    assert result.success
    np.testing.assert_allclose(result.x, minimize(rosen, START, jac=rosen_der, bounds=BOX).x, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_a_forked_child_raises_and_does_not_hang():
    minimize(rosen, START, jac=rosen_der)
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="spawn"):
        pool.apply_async(minimize, (rosen, START)).get(timeout=60)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"x0": np.ones((2, 2))}, ValueError, "one dimension"),
        ({"x0": []}, ValueError, "x0"),
        ({"x0": [1j, 2]}, ValueError, "complex"),
        ({"fun": lambda x: x}, ValueError, "scalar"),
        ({"jac": True}, TypeError, r"\(value, gradient\)"),
        ({"jac": lambda x: x[:2]}, ValueError, "3 real numbers"),
        ({"jac": "central"}, OptimizeWarning, "jac"),
        ({"bounds": [(0, 1)] * 2}, ValueError, "number of bounds"),
        ({"bounds": [(1, 0)] * 3}, ValueError, "upper bound is less"),
        ({"bounds": (0, 1)}, ValueError, "pair"),
        ({"bounds": [(np.inf, None)] * 3}, ValueError, "finite number"),
        ({"method": "SLSQP"}, ValueError, "L-BFGS-B"),
        ({"constraints": {"type": "eq", "fun": np.sum}}, ValueError, "constraints"),
        ({"options": {"maxls": 0}}, ValueError, "maxls must be positive"),
        ({"options": {"maxcor": 0}}, ValueError, "maxcor"),
        ({"options": {"gtol": "tight"}}, TypeError, "gtol"),
        ({"options": {"eps": [1e-6] * 2}}, ValueError, "eps"),
        ({"options": {"workers": "all"}}, ValueError, "workers"),
        ({"options": {"maxitr": 5}}, OptimizeWarning, "maxitr"),
        ({"hess": scipy.optimize.rosen_hess}, RuntimeWarning, "Hessian"),
    ],
)
def test_misuse(keywords, error, message):
    with pytest.raises(error, match=message):
        minimize(**{"fun": rosen, "x0": START} | keywords)
