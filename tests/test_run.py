"""The options of `run`, and what its result promises."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der

from jaxlbfgs import Status, init, run
from tests.problems import drive, lane, quadratic, random_quadratic, rosenbrock

START = np.zeros(6)


def with_aux(x):
    return rosenbrock(x), {"x": x, "largest": jnp.argmax(x), "label": "fit"}


def given_with_aux(x):
    (value, aux), grad = with_aux(x), jax.grad(rosenbrock)(x)
    return (value, aux), grad


@pytest.mark.parametrize(
    ("fun", "options"),
    [
        (with_aux, {}),
        (with_aux, {"gradient": "forward"}),
        (given_with_aux, {"gradient": "given"}),
        (with_aux, {"line_search": "armijo", "memory": 3}),
    ],
    ids=["reverse", "forward", "given", "armijo"],
)
def test_the_result_is_one_point_wherever_the_solve_ends(fun, options):
    for budget in [*range(1, 25), None]:
        result = run(fun, START, has_aux=True, max_evaluations=budget, **options)
        x = np.asarray(result.params)
        assert_allclose(result.value, rosen(x), rtol=1e-12, atol=1e-25)
        assert_allclose(result.grad, rosen_der(x), rtol=1e-10, atol=1e-12)
        assert_array_equal(result.aux["x"], x)
        assert (result.aux["largest"], result.aux["label"]) == (x.argmax(), "fit")
        assert result.value <= rosen(START)
    assert result.converged, result.message
    assert_allclose(result.params, 1, atol=1e-6)


def test_forward_mode_through_a_while_loop_with_many_unknowns():
    squares = np.linspace(1, 4, 131)

    def fun(x):
        root = lax.while_loop(lambda r: jnp.abs(r * r - x).max() > 1e-13, lambda r: (r + x / r) / 2, x + 1)
        return jnp.sum((root - np.sqrt(squares)) ** 2)

    result = run(fun, np.ones(131), gradient="forward", bounds=(0.5, 5), gtol=1e-9)
    assert_allclose(result.params, squares, atol=1e-6)


def test_args_hold_data_and_python_values():
    def fun(x, data, count, mode, penalty):
        assert (type(count), mode) == (int, "squares")
        return jnp.sum((x - data["y"][:count]) ** 2) + penalty(x)

    result = run(fun, np.zeros(2), ({"y": np.array([2.0, 4.0, 6.0])}, 2, "squares", lambda x: x @ x))
    assert_allclose(result.params, [1, 2], atol=1e-7)


def test_one_argument_needs_no_tuple_and_the_value_may_have_shape_one():
    result = run(lambda x, y: (x - y) ** 2, np.zeros(1), np.array([3.0]))
    assert result.value.shape == ()
    assert_allclose(result.params, [3])


@pytest.mark.parametrize("gtol", [1e-1, 1e-4, 1e-9])
def test_gtol_stops_at_the_first_iterate_that_meets_it(gtol):
    result = run(rosenbrock, START, gtol=gtol, trace=200)
    norms = np.asarray(result.trace.gradient_norm)[: int(result.iterations)]
    assert (result.status, result.converged) == (Status.GTOL_REACHED, True)
    assert norms[-1] == np.abs(result.grad).max() <= gtol < norms[:-1].min()
    assert f"{gtol:.3g}" in result.message


@pytest.mark.parametrize("ftol", [1e-3, 1e-10])
def test_ftol_stops_at_the_first_small_decrease(ftol):
    result = run(rosenbrock, START, ftol=ftol, trace=200)
    values = np.r_[rosen(START), np.asarray(result.trace.value)[: int(result.iterations)]]
    decreases = -np.diff(values) / np.maximum(values[:-1], 1)
    assert (result.status, result.converged) == (Status.FTOL_REACHED, True)
    assert decreases[-1] <= ftol < decreases[:-1].min()


def test_target():
    result = run(rosenbrock, START, target=0.5, trace=200)
    assert (result.status, result.converged) == (Status.TARGET_REACHED, True)
    assert result.value <= 0.5 < np.asarray(result.trace.value)[int(result.iterations) - 2]
    assert run(rosenbrock, START, target=100, trace=200).evaluations == 1
    assert run(rosenbrock, START, target=-1, trace=200).status == Status.CONVERGED


def test_trace_holds_the_first_iterations():
    whole, short = (run(rosenbrock, START, gtol=1e-6, trace=length) for length in (200, 3))
    value, norm, step, evaluations = jax.device_get(whole.trace)
    count = int(whole.iterations)
    assert (value[count - 1], evaluations[count - 1]) == (whole.value, whole.evaluations)
    assert (np.diff(value[:count]) <= 0).all() and (np.diff(evaluations[:count]) > 0).all() and (step[:count] > 0).all()
    assert np.isnan([value[count:], norm[count:], step[count:]]).all() and not evaluations[count:].any()
    chex.assert_trees_all_close(short.trace, jax.tree.map(lambda column: column[:3], whole.trace))
    assert run(rosenbrock, START).trace is None


@pytest.mark.parametrize("most", [1, 2, 3])
def test_max_line_search_caps_the_trials(most):
    def wrong(x):
        return x @ x, -2 * np.asarray(x)

    moves = np.abs(np.array(drive(wrong, init(np.ones(2), max_line_search=most, max_evaluations=6))[1]) - 1).max(1)
    assert (moves[1 : most + 1] > 1e-9).all() and moves[most + 1] < 1e-14  # The check's first probe comes next.


@pytest.mark.parametrize("budget", [1e3, np.inf, 10**12, np.int8(127)])
def test_budgets_as_users_write_them(budget):
    assert run(rosenbrock, START, max_iterations=budget, max_evaluations=budget).converged


@pytest.mark.parametrize(
    ("value", "slope"), [(np.nan, 0.0), (np.inf, 0.0), (-np.inf, 0.0), (-1.0, np.nan), (-1.0, np.inf)]
)
@pytest.mark.parametrize("line_search", ["wolfe", "armijo"])
def test_recovers_from_trials_that_are_not_finite(value, slope, line_search):
    def fun(x, value, slope):
        inside = x < 1.1e-3
        return jnp.where(inside, (1e3 * x - 1) ** 2, value), jnp.where(inside, 2e3 * (1e3 * x - 1), slope)

    result = run(fun, 0.0, (value, slope), gradient="given", line_search=line_search)
    assert result.converged, result.message
    assert_allclose(result.params, 1e-3, rtol=1e-6)


def test_the_message_gives_the_numbers_and_what_to_try():
    result = run(rosenbrock, START, max_iterations=3)
    for phrase in ("max_iterations", "3 iterations", f"{result.evaluations} evaluations", "result.state"):
        assert phrase in result.message
    assert "MAX_ITERATIONS" in repr(result)


def test_jit_and_nested_vmap_agree_with_single_solves():
    matrix, _ = random_quadratic(0, 5)
    centres = np.random.default_rng(1).normal(size=(2, 3, 5))
    budgets = np.array([0, 3, 1000])

    def solve(centre, budget):
        return run(quadratic, np.zeros(5), (matrix, centre), max_iterations=budget)

    batch = jax.jit(jax.vmap(jax.vmap(solve), in_axes=(0, None)))(centres, budgets)
    assert_allclose(batch.params[:, 2], centres[:, 2], atol=1e-6)
    for index in np.ndindex(2, 3):
        together, single = lane(batch, index), solve(centres[index], budgets[index[1]])
        assert together.status == single.status
        assert_allclose(together.params, single.params, atol=1e-6)
    assert "6 solves" in batch.message
