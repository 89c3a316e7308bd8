"""Resuming from a state, on the same objective and on a changed one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlbfgs import Status, run
from tests.problems import quadratic, random_quadratic, rosenbrock

START = np.zeros(6)


@pytest.mark.parametrize("options", [{}, {"bounds": (0, 0.9), "l1": 0.01, "memory": 3, "gtol": 1e-7}])
@pytest.mark.parametrize("length", [1, 7])
def test_pieces_give_the_whole_solve_bit_for_bit(options, length):
    whole = run(rosenbrock, START, **options)
    piece, calls = run(rosenbrock, START, max_iterations=length, **options), 1
    while piece.status == Status.MAX_ITERATIONS:
        assert piece.iterations == calls * length
        piece, calls = run(rosenbrock, piece.state, max_iterations=length), calls + 1
    assert_array_equal(piece.params, whole.params)
    assert (piece.status, piece.value, piece.iterations) == (whole.status, whole.value, whole.iterations)
    assert piece.evaluations == whole.evaluations + calls - 1


def test_the_budget_of_evaluations_is_per_call():
    result = run(rosenbrock, START, max_evaluations=0)
    for calls in range(1, 5):
        result = run(rosenbrock, result.state, max_evaluations=5)
        assert (result.status, result.evaluations) == (Status.MAX_EVALUATIONS, 5 * calls)
    assert run(rosenbrock, result.state).converged


def test_a_state_can_be_resumed_twice_and_stays_converged():
    done = run(rosenbrock, START)
    first, second = run(rosenbrock, done.state), run(rosenbrock, done.state)
    assert first.converged and first.value <= done.value
    assert_array_equal(first.params, second.params)


@pytest.mark.standard_dtypes
def test_a_tighter_tolerance_and_a_trace_of_this_call():
    loose = run(rosenbrock, START, gtol=1e-1, trace=200)
    tight = run(rosenbrock, loose.state, gtol=1e-9, trace=200)
    assert np.abs(tight.grad).max() <= 1e-9
    assert np.isfinite(tight.trace.value).sum() == tight.iterations - loose.iterations > 0


def test_changed_data():
    matrix, centre = random_quadratic(0, 5)
    result = run(quadratic, np.zeros(5), (matrix, centre))
    for args in [(matrix, centre + 1e-3), (matrix, -centre), (1e8 * matrix, centre), random_quadratic(1, 5)]:
        result = run(quadratic, result.state, args)
        assert result.converged, result.message
        assert_allclose(result.params, args[1], atol=1e-6)


def test_changed_data_with_the_same_value_and_gradient_norm():
    matrix, centre = random_quadratic(0, 5)
    before = run(quadratic, np.zeros(5), (matrix, centre), max_iterations=0)
    after = run(quadratic, before.state, (matrix, -centre), max_iterations=0)
    assert_array_equal(after.grad, -before.grad)


def test_data_that_is_no_longer_nan():
    matrix, centre = random_quadratic(0, 5)
    result = run(quadratic, np.zeros(5), (matrix, centre), max_iterations=3)
    result = run(quadratic, result.state, (matrix, centre * np.nan))
    assert result.status == Status.NOT_FINITE
    result = run(quadratic, result.state, (matrix, centre))
    assert result.converged, result.message
    assert_allclose(result.params, centre, atol=1e-6)


def test_changed_bounds():
    options = {"l1": 0.0, "memory": 3, "gtol": 1e-7}
    result = run(rosenbrock, START, bounds=(0, 0.9), **options)
    narrower = run(rosenbrock, result.state, bounds=(0, 0.3))
    assert narrower.converged and narrower.params.max() == 0.3
    assert_allclose(run(rosenbrock, narrower.state, bounds=(0, 2)).params, 1, atol=1e-6)


def labelled(x, label):
    return rosenbrock(x), (x, label)


@pytest.mark.parametrize("budget", [{"max_iterations": 0}, {"max_evaluations": 0}])
def test_aux_survives_a_resumption_that_takes_no_step(budget):
    first = run(labelled, START, (1.0,), has_aux=True, max_iterations=5)
    assert_array_equal(run(labelled, first.state, (1.0,), has_aux=True, **budget).aux[0], first.params)


def test_aux_follows_the_new_objective():
    first = run(labelled, START, (1.0,), has_aux=True, max_iterations=5)
    assert run(labelled, first.state, (2.0,), has_aux=True, max_iterations=0).aux[1] == 2
    assert run(rosenbrock, first.state).aux is None
    plain = run(rosenbrock, START, max_iterations=5)
    assert_array_equal(run(labelled, plain.state, (1.0,), has_aux=True, max_iterations=0).aux[0], plain.params)


def test_a_batch_resumes_under_vmap():
    def solve(params, budget):
        return run(lambda x: jnp.sum(jnp.cosh(x - 1)), params, max_iterations=budget)

    paused = jax.vmap(solve)(np.array([[0.0, 3], [4, -2]]), np.array([1, 2]))
    done = jax.vmap(solve)(paused.state, np.array([100, 0]))
    assert_array_equal(done.status, [Status.CONVERGED, Status.MAX_ITERATIONS])
    assert_allclose(done.params, [[1, 1], paused.params[1]], atol=1e-5)
