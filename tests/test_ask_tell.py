"""`init`, `ask`, `tell` and `step`."""

import math

import chex
import jax
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der

from jaxlbfgs import Status, ask, init, run, step, tell
from tests.problems import drive, rosenbrock

START = np.zeros(6)


def on_host(x):
    return float(rosen(np.asarray(x))), rosen_der(np.asarray(x))


def test_ask_and_tell_follow_run():
    (told, points), ran = drive(on_host, init(START, max_iterations=15)), run(rosenbrock, START, max_iterations=15)
    assert told.evaluations == ran.evaluations == len(points)
    assert_allclose(told.params, ran.params, rtol=1e-7)
    assert_allclose(drive(on_host, init(told.state))[0].params, 1, atol=1e-6)


def test_a_result_while_running():
    state = init(START)
    assert np.isnan(state.result().value)
    result = tell(state, *on_host(START)).result()
    assert (result.status, result.converged, result.value) == (Status.RUNNING, False, 5)


def test_a_finished_state_does_not_change():
    done = drive(on_host, init(START, max_iterations=4))[0]
    for later in (tell(done.state, -1.0, np.ones(6)), step(rosenbrock, done.state)):
        chex.assert_trees_all_equal(jax.tree.map(np.nan_to_num, later), jax.tree.map(np.nan_to_num, done.state))


@pytest.mark.parametrize("failure", [(np.nan, None), (np.inf, None), (math.nan, math.nan)])
def test_a_simulator_that_fails(failure):
    def simulate(x):
        x = float(x)
        bell = 1 + 1e3 * (x - 0.1) ** 2
        return failure if x > 0.2 else (np.log(bell), 2e3 * (x - 0.1) / bell, {"x": x})

    def with_aux(x):
        output = simulate(x)
        return output if output[1] is None else (*output[:2], {"x": float(x)})

    result, points = drive(with_aux, init(-1.0))
    assert max(points) > 0.2
    assert result.converged, result.message
    assert_allclose(result.params, 0.1)
    assert result.aux == {"x": result.params}


def test_a_gradient_as_a_list():
    assert_array_equal(tell(init(START), 1, [1, 2, 3, 4, 5, 6.5]).result().grad, [1, 2, 3, 4, 5, 6.5])


def test_only_donation_consumes_the_state():
    state, grad = init(START), jax.device_put(rosen_der(START))
    copied = tell(state, 5.0, grad)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    asked = ask(state)
    donated = tell(state, 5.0, grad, donate=True)
    assert any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    assert not (grad.is_deleted() or asked.is_deleted())
    assert_array_equal(ask(donated), ask(copied))


def test_each_step_is_one_iteration():
    state = init(START)
    for count in range(1, 9):
        state = step(rosenbrock, state)
        result, ran = state.result(), run(rosenbrock, START, max_iterations=count)
        assert (result.iterations, result.evaluations) == (count, ran.evaluations)
        assert_allclose(result.params, ran.params, rtol=1e-9)


def test_step_inside_scan():
    def body(state, _):
        state = step(lambda x: (rosenbrock(x), x.sum()), state, has_aux=True)
        return state, state.result().value

    state, values = lax.scan(body, init(START, aux=0.0), length=120)
    result = state.result()
    assert result.converged and result.iterations < 120
    assert (np.diff(values) <= 1e-20).all()
    assert_allclose(result.aux, 6, atol=1e-5)


def test_ask_and_tell_inside_a_while_loop_under_vmap():
    def solve(start):
        def body(state):
            return tell(state, *jax.value_and_grad(rosenbrock)(ask(state)))

        return lax.while_loop(lambda state: ~state.done, body, init(start))

    results = jax.jit(jax.vmap(solve))(np.array([START, START + 2])).result()
    assert results.converged.all()
    assert_allclose(results.params, 1, atol=1e-6)
