"""Small inputs of kinds that have broken other L-BFGS solvers, on default options unless a test says otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der

from jaxlbfgs import Status, run
from tests.problems import recorded, rosenbrock


@pytest.mark.x32
@pytest.mark.parametrize("start", [1.6, 30.0, 100.0])
def test_nan_beyond_the_domain(start):
    result = run(lambda x: x - 10 * jnp.log(x), np.float32(start))
    assert result.converged, result.message
    assert_allclose(result.params, 10, rtol=2e-3)


def test_infinite_on_a_bound():
    result = run(lambda x: 100 * (1 + x) - 95 * jnp.log(1 + x), 0.0, bounds=(-1, 1))
    assert result.converged, result.message
    assert_allclose(result.params, -0.05, atol=1e-6)


def test_infinite_slope_at_the_answer():
    result = run(jnp.sqrt, 1.0, bounds=(0, 10))
    assert result.converged, result.message
    assert result.params == 0


@pytest.mark.parametrize(
    ("fun", "start"), [(lambda x: 0 * x + jnp.nan, 1.0), (jnp.abs, np.inf)], ids=["nan", "infinite start"]
)
def test_never_finite(fun, start):
    result = run(fun, start)
    assert (result.status, result.converged, result.evaluations) == (Status.NOT_FINITE, False, 1)
    assert result.params == start


@pytest.mark.x32
def test_value_is_zero_at_the_start():
    result = run(lambda x: jnp.sum(x**2) - 2, np.ones(2, np.float32))
    assert result.converged, result.message
    assert_allclose(result.params, 0, atol=1e-3)


def test_start_is_the_answer():
    result = run(lambda x: jnp.sum(x**2), np.zeros(2, np.float32))
    assert (result.converged, result.iterations) == (True, 0)
    assert result.params.dtype == result.value.dtype == result.grad.dtype == np.float32


@pytest.mark.x32
def test_tolerance_out_of_reach():
    result = run(lambda x: x**2 + jnp.exp(x), np.float32(0), gtol=1e-10)
    assert_allclose(result.params, -0.3517337, atol=1e-6)
    if result.grad == 0:  # Rounding can cancel the two terms exactly, which does meet the tolerance.
        assert result.status == Status.GTOL_REACHED
    else:
        assert result.status == Status.PRECISION_LIMIT
        assert "precision" in result.message


@pytest.mark.x32
def test_tolerance_out_of_reach_in_many_unknowns():
    weights = np.linspace(1, 2, 30, dtype=np.float32)
    result = run(lambda x: jnp.sum(x**2 + weights * jnp.exp(x)), np.zeros(30, np.float32), gtol=1e-10)
    assert_allclose(result.params[0], -0.3517337, atol=1e-4)
    assert result.status == Status.PRECISION_LIMIT
    assert "precision" in result.message


def test_plateau_past_the_first_step():
    def fun(x):
        s = 5 / (1 + jnp.exp(-x))
        return jnp.log(s) + 2.1**2 / (2 * s**2)

    result = run(fun, -2.442347)
    assert result.converged, result.message
    assert_allclose(result.params, -0.3227734, atol=1e-5)


def test_far_start():
    result = run(rosenbrock, np.array([76, 97, 20, 120, 0.01, 1e4]))
    assert result.converged, result.message
    assert result.value < 1e-12 or abs(result.value - 3.9739405) < 1e-6


@pytest.mark.x32
@pytest.mark.parametrize("factor", [1e-8, 1.0, 1e8])
def test_mixed_units(factor):
    truth, start = np.float32([6300, 3600, 2.9]), np.float32([5800, 3350, 2.7])
    result = run(lambda x, c: c * jnp.sum((x / truth - 1) ** 2), start, (factor,))
    assert result.converged, result.message
    assert_allclose(result.params, truth, rtol=1e-4)


def test_wrong_gradient():
    def fun(point):
        x, y = point
        return 10 * (y - x**2) ** 2 + (1 - x) ** 2, jnp.array([-20 * x * (y - x**2) - 2 * (1 - x), 20 * (y - x**2)])

    result = run(fun, np.array([-1.0, 1.0]), gradient="given")
    if result.converged:
        assert_allclose(result.params, 1, atol=1e-4)
    else:
        assert "check_gradient" in result.message or "check that gradient" in result.message


@pytest.mark.parametrize(
    ("option", "count", "status"),
    [
        ("max_iterations", "iterations", Status.MAX_ITERATIONS),
        ("max_evaluations", "evaluations", Status.MAX_EVALUATIONS),
    ],
)
def test_budgets(option, count, status):
    fun, points = recorded(rosenbrock)
    for budget in range(13):
        points.clear()
        result = run(fun, np.zeros(3), **{option: budget})
        assert (result.status, getattr(result, count)) == (status, budget)
        jax.effects_barrier()
        assert len(points) == result.evaluations
        if points:
            assert_allclose(result.value, rosen(np.asarray(result.params)), rtol=1e-14)
            assert_allclose(result.grad, rosen_der(np.asarray(result.params)), rtol=1e-10, atol=1e-12)
            assert result.value <= 2
        else:
            assert np.isnan(result.value)
            assert_array_equal(result.params, 0)


def test_kink():
    fun, points = recorded(jnp.abs)
    result = run(fun, 1.1)
    assert result.value == abs(result.params) < 1e-8
    jax.effects_barrier()
    assert result.value <= np.abs(points).min() + 1e-12


@pytest.mark.parametrize("start", [(1.0, 0.0), (0.5, 0.5)])
def test_no_curvature(start):
    result = run(lambda x: -x[0], np.array(start), bounds=(-1, 1))
    assert result.converged, result.message
    assert_array_equal(result.params, [1, start[1]])


def test_unbounded():
    result = run(lambda x: -x[0], np.zeros(2))
    assert (result.status, result.converged) == (Status.DIVERGED, False)
    assert np.isfinite(result.params).all()
    assert "unbounded" in result.message


def test_box_is_kept_to_the_last_bit():
    fun, points = recorded(lambda x: jnp.log(1 + 1e-8 - x))
    result = run(fun, 0.0, bounds=(0, 1))
    assert result.converged, result.message
    assert result.params == 1
    jax.effects_barrier()
    assert 0 <= min(points) <= max(points) <= 1


def test_fixed_variable():
    result = run(rosenbrock, np.full(3, 2.0), bounds=([0, 0, 2], [10, 10, 2]))
    assert result.converged, result.message
    assert_allclose(result.params, [1.18861414, 1.41359699, 2], atol=1e-6)
    assert result.params[2] == 2


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_floats(dtype):
    result = run(lambda x: jnp.mean(x**2), np.array([1, 2, 3], dtype))
    assert result.converged, result.message
    assert result.params.dtype == result.grad.dtype == result.value.dtype == dtype
    assert_allclose(np.asarray(result.params, float), 0, atol=2e-2)


def test_float32_beside_float64():
    start = {"single": np.float32([1, 2, 3]), "double": np.float64([1, 2, 3])}
    result = run(lambda p: jnp.mean(p["single"] ** 2).astype(float) + jnp.mean(p["double"] ** 2), start)
    assert result.converged, result.message
    for name, leaf in result.params.items():
        assert leaf.dtype == start[name].dtype
        assert_allclose(leaf, 0, atol=1e-5)


def test_complex():
    centre = np.complex64([1 + 1j, 1 - 1j])
    result = run(lambda z: jnp.sum(jnp.abs(z - centre) ** 2), np.zeros(2, np.complex64))
    assert result.converged, result.message
    assert result.params.dtype == np.complex64
    assert_allclose(result.params, centre, atol=1e-5)


def test_one_bad_lane(capfd):
    targets = np.array([1.0, np.nan, -3.0])
    results = jax.vmap(lambda y: run(lambda x: (y - x) ** 2, 0.0))(targets)
    assert_array_equal(results.converged, [True, False, True])
    assert results.status[1] == Status.NOT_FINITE
    assert_allclose(results.params, [1, 0, -3], atol=1e-8)
    assert capfd.readouterr() == ("", "")
