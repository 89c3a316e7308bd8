"""Bounds: how they are written, that they are never crossed, and that the answers are SciPy's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, minimize

from jaxlbfgs import Status, ask, init, run
from tests.problems import drive, random_quadratic

SIZE = 12


def convex(x, matrix, centre):
    return (x - centre) @ matrix @ (x - centre) / 2 + jnp.sum(jnp.log(jnp.cosh(3 * x)))


def convex_with_gradient(x, matrix, centre):
    pull = matrix @ (x - centre)
    return (x - centre) @ pull / 2 + np.log(np.cosh(3 * x)).sum(), pull + 3 * np.tanh(3 * x)


def random_problem(seed):
    """Free, one-sided, boxed and fixed variables, from a start that may lie outside."""
    rng = np.random.default_rng([seed, 1])
    lower = rng.normal(size=SIZE) - 0.5
    upper = lower + rng.exponential(size=SIZE) * (rng.random(SIZE) > 0.1)
    lower[rng.random(SIZE) < 0.3], upper[rng.random(SIZE) < 0.3] = -np.inf, np.inf
    return 2 * rng.normal(size=SIZE), random_quadratic(seed, SIZE, 10 ** rng.uniform(0, 4)), (lower, upper)


@pytest.mark.parametrize("options", [{}, {"line_search": "armijo", "memory": 4}], ids=["default", "armijo"])
def test_random_problems_against_scipy(options):
    for seed in range(60):
        start, args, bounds = random_problem(seed)
        result = run(convex, start, args, bounds=bounds, **options)
        exact = {"ftol": 0, "gtol": 1e-9}
        peer = minimize(convex_with_gradient, start, args, "L-BFGS-B", True, bounds=Bounds(*bounds), options=exact)
        assert result.converged, (seed, result.message)
        assert result.value <= peer.fun + 1e-9 * abs(peer.fun), seed
        assert_allclose(result.params, peer.x, atol=1e-3, err_msg=f"seed {seed}")
        for bound in bounds:
            assert_array_equal(result.params == bound, peer.x == bound, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seed", range(8))
def test_no_evaluation_is_outside_and_gtol_is_on_the_projected_gradient(seed):
    start, args, (lower, upper) = random_problem(seed)
    state = init(start, bounds=(lower, upper), gtol=1e-6)
    result, points = drive(lambda x: convex_with_gradient(np.asarray(x), *args), state)
    assert_array_equal(points[0], np.clip(start, lower, upper))
    assert ((lower <= np.array(points)) & (np.array(points) <= upper)).all()
    assert result.status == Status.GTOL_REACHED
    x, g = np.asarray(result.params), np.asarray(result.grad)
    assert np.abs(x - np.clip(x - g, lower, upper)).max() <= 1e-6 < np.abs(g).max()


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((None, None), ([[-5, 5]], -5, 5)),
        ((0, None), ([[0, 5]], 0, 5)),
        ((None, 1), ([[-5, 1]], -5, 1)),
        (np.array([0, 1]), ([[0, 1]], 0, 1)),
        ((2, 2), ([[2, 2]], 2, 2)),
        (({"w": None, "rest": 0}, {"w": 1, "rest": (None, 3)}), ([[-5, 1]], 0, 3)),
        (({"w": [-1, None], "rest": [None, 6]}, None), ([[-1, 5]], -5, 6)),
        (({"w": np.array([1, 6]), "rest": np.array([0, 7])}, np.inf), ([[1, 6]], 0, 7)),
    ],
)
def test_ways_to_write_bounds_and_the_start_is_clipped(bounds, expected):
    start = {"w": np.array([[-5.0, 5.0]]), "rest": (-5.0, 5.0)}
    chex.assert_trees_all_close(ask(init(start, bounds=bounds)), {"w": np.array(expected[0]), "rest": expected[1:]})


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_wider_bounds_round_inward_and_equal_ones_to_nearest(dtype):
    lower, upper = np.array([0.7, -1, 0.1]), np.array([1, 0.1, 0.1])
    x = np.asarray(ask(init(np.array([-9, 9, 9], dtype), bounds=(lower, upper))), float)
    assert x[0] >= 0.7 and x[1] <= 0.1
    assert_allclose(x, [0.7, 0.1, 0.1], rtol=float(jnp.finfo(dtype).eps))


def test_an_array_holds_both_bounds_of_a_scalar():
    assert ask(init(5.0, bounds=np.array([1.0, 2.0]))) == 2
    assert_array_equal(jax.vmap(lambda row: ask(init(5.0, bounds=row)))(np.array([[1.0, 2], [6, 7]])), [2, 6])


@pytest.mark.x32
def test_integer_bounds_do_not_wrap_to_32_bits():
    assert_array_equal(ask(init(np.ones(2), bounds=(None, np.array([2**40, 0])))), [1, 0])


def test_bounds_on_the_real_leaves_beside_a_complex_one():
    def fun(p):
        return jnp.abs(p["z"] - (1 - 2j)) ** 2 + (p["x"] + 1) ** 2

    result = run(fun, {"x": 1.0, "z": 0j}, bounds=({"x": 0, "z": None}, None))
    assert result.params["x"] == 0
    assert_allclose(result.params["z"], 1 - 2j, atol=1e-5)


def test_every_variable_fixed():
    start, args, _ = random_problem(0)
    result = run(convex, start, args, bounds=(np.ones(SIZE), np.ones(SIZE)))
    assert (result.converged, result.iterations) == (True, 0)
    assert_array_equal(result.params, 1)


def test_vmap_over_bounds():
    uppers = np.array([-1.0, 0.5, 9.0])
    results = jax.vmap(lambda upper: run(lambda x: (x - 2) ** 2, 0.0, bounds=(None, upper)))(uppers)
    assert results.converged.all()
    assert_allclose(results.params, [-1, 0.5, 2])
