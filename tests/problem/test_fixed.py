"""`fixed=`, against the closed form of a least-squares problem in the unknowns that are left."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlbfgs
from jaxlbfgs import ask, init, run, tell
from tests.saving.test_checkpoint import assert_identical

RNG = np.random.default_rng(0)
A, Y = RNG.normal(size=(12, 4)), RNG.normal(size=12)
START = {"b": 0.5, "w": np.array([1.0, 2.0, 3.0])}
FIXED = {"b": True, "w": np.array([False, True, False])}
FREE = np.array([False, True, False, True])


def flat(p):
    return jnp.concatenate([jnp.atleast_1d(p["b"]), p["w"]])


def fun(p):
    return jnp.sum((A @ flat(p) - Y) ** 2)


def exact(start, free=FREE):
    x = flat(start)
    return x.at[free].set(np.linalg.pinv(A[:, free]) @ (Y - A[:, ~free] @ x[~free]))


def test_a_leaf_and_an_entry_keep_their_values():
    result = run(fun, START, fixed=FIXED)
    assert result.converged, result.message
    assert_allclose(flat(result.params), exact(START), atol=1e-6)
    assert (result.params["b"], result.params["w"][1], result.grad["b"]) == (0.5, 2, None)
    errors = jaxlbfgs.covariance(fun, result).standard_errors(where={"w": True})
    assert_allclose(errors["w"][::2], np.sqrt(np.diag(np.linalg.inv(2 * A[:, FREE].T @ A[:, FREE]))), rtol=1e-6)


def test_a_fixed_leaf_takes_no_room_in_the_history():
    def size(fixed):
        state = jax.eval_shape(lambda: init({"large": jnp.zeros(10_000), "w": jnp.zeros(3)}, memory=5, fixed=fixed))
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    assert size({"large": True}) < 11_000 < 100_000 < size(None)


def test_bounds_do_not_move_it_and_its_penalty_counts():
    state = init(START, fixed=FIXED, bounds=(-1, 0), l1=2.0)
    assert_array_equal(flat(ask(state)), [0.5, 0, 2, 0])
    assert tell(state, 1.0, {"b": None, "w": np.ones(3)}).result().value == 1 + 2 * 2.5
    result = run(fun, state, max_iterations=0)
    assert_allclose(result.value, fun(result.params) + 2 * 2.5)


def test_everything_fixed():
    result = run(fun, START, fixed=True)
    assert result.converged
    assert_array_equal(flat(result.params), flat(START))


def test_derivatives_in_the_fixed_values():
    start = jax.tree.map(jnp.asarray, START)
    found = jax.jit(jax.jacrev(lambda start: flat(run(fun, start, fixed=FIXED).params)))(start)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), found, jax.jacrev(exact)(start))


def test_a_traced_mask():
    solve = jax.vmap(lambda free: flat(run(fun, START, fixed={"b": ~free[0], "w": ~free[1:]}).params))
    assert_allclose(solve(np.stack([FREE, ~FREE])), [exact(START), exact(START, ~FREE)], atol=1e-6)


def test_each_start_keeps_its_own_values():
    starts = {"b": np.array([0.5, -1.0, 0.0]), "w": np.arange(9.0).reshape(3, 3) / 9}
    found = jaxlbfgs.multistart(fun, starts, fixed=FIXED, devices=jax.devices()[:1])
    expected = jax.vmap(exact)(starts)
    assert_allclose(jax.vmap(flat)(found.all.params), expected, atol=1e-6)
    assert_allclose(found.best.value, fun(found.best.params))
    assert len(found.minima().value) == 3


@pytest.mark.parametrize("through_a_file", [False, True])
def test_resuming_with_another_choice(through_a_file, tmp_path):
    first = run(fun, START, fixed=FIXED, bounds=({"b": 0.4}, None))
    state = first.state
    if through_a_file:
        jaxlbfgs.save(tmp_path / "state.npz", state)
        assert_identical(state := jaxlbfgs.load(tmp_path / "state.npz"), first.state)
    same = run(fun, state, bounds=({"b": 0.4, "w": -9}, None))
    assert_allclose(flat(same.params), exact(START), atol=1e-6)
    entry_freed = run(fun, state, fixed={"b": True})
    assert_allclose(flat(entry_freed.params), exact(START, np.arange(4) > 0), atol=1e-6)
    freed = run(fun, state, fixed=False)
    assert freed.converged and freed.evaluations > first.evaluations + 2
    assert_allclose(flat(freed.params), exact(START | {"b": 0.4}, np.arange(4) > 0), atol=1e-6)  # at its bound


def test_fixing_on_resuming_keeps_the_other_options():
    state = init(init(START, bounds=({"b": 1, "w": 2}, None), gtol=1e-3), fixed={"b": True})
    assert_array_equal(flat(ask(init(state, fixed=False))), [1, 2, 2, 3])
    assert state.result().grad["b"] is None and state.problem.limits.gtol == 1e-3
    assert_array_equal(state.problem.box.lower.blocks[0], 2)


def test_a_freed_leaf_gets_back_its_step_limit_from_a_file(tmp_path):
    jaxlbfgs.save(tmp_path / "state.npz", init(START, fixed={"b": True}, max_step={"b": 0.25}))
    freed = init(jaxlbfgs.load(tmp_path / "state.npz"), fixed=False)
    assert_array_equal(freed.problem.max_step.blocks[0], [0.25, np.inf, np.inf, np.inf])
