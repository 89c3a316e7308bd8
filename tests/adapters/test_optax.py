"""`jaxlbfgs.optax.lbfgs`, in loops written for `optax.lbfgs`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlbfgs
from jaxlbfgs.optax import lbfgs
from tests.problems import ROSENBROCK_START as START
from tests.problems import recorded, rosenbrock

SOLVER = lbfgs(memory_size=10)


def shifted(x, shift):
    return rosenbrock(x - shift)


def iterate(solver, fun, params, state, **kwargs):
    value, grad = optax.value_and_grad_from_state(fun)(params, state=state, **kwargs)
    updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=fun, **kwargs)
    return optax.apply_updates(params, updates), state


def solve(solver, fun, params, gtol=1e-9):
    """The usual loop, which reads the state by name."""

    def unfinished(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 300) & (optax.tree.norm(grad) >= gtol))

    return jax.lax.while_loop(unfinished, lambda carry: iterate(solver, fun, *carry), (params, solver.init(params)))


def steps(count, params=START, state=None, shift=0.0):
    """Eager updates, with the value and gradient from the state."""
    state = SOLVER.init(params) if state is None else state
    for _ in range(count):
        value, grad = state.value, state.grad
        if not np.isfinite(value):
            value, grad = evaluate(params, shift)
        updates, state = SOLVER.update(grad, state, params, value=value, grad=grad, value_fn=shifted, shift=shift)
        params = optax.apply_updates(params, updates)
    return params, state


evaluate = jax.jit(jax.value_and_grad(shifted))
step = jax.jit(functools.partial(iterate, SOLVER, shifted))


def finish(params, state, shift=0.0):
    for _ in range(300):
        params, state = step(params, state, shift=shift)
        if state.done:
            return params, state
    raise AssertionError("The solve did not end.")


def test_in_a_chain_and_a_compiled_loop_with_every_evaluation_counted():
    fun, points = recorded(rosenbrock)
    solver = optax.chain(optax.identity(), lbfgs())

    def body(carry, _):
        carry = iterate(solver, fun, *carry)
        return carry, optax.tree.get(carry[1], "num_linesearch_steps")

    (params, state), counts = jax.lax.scan(body, (START, solver.init(START)), length=120)
    np.testing.assert_allclose(params, 1, atol=1e-8)
    assert optax.tree.get(state, "count") == 120
    assert optax.tree.get(state, "done")
    assert counts[-1] == 0
    assert len(points) == 1 + counts.sum()  # The first is the caller's.


def test_an_update_is_an_iteration_of_run():
    params, state = steps(8)
    result = jaxlbfgs.run(rosenbrock, START, memory=10, max_iterations=8)
    np.testing.assert_allclose(params, result.params, rtol=1e-7)
    np.testing.assert_array_equal(state.params, params)
    jax.tree.map(np.testing.assert_allclose, (state.value, state.grad), evaluate(params, 0.0))


def test_values_that_the_caller_computes_cost_no_evaluation():
    params, state = START, SOLVER.init(START)
    evaluations = 0
    for _ in range(20):
        value, grad = evaluate(params, 0.0)
        value = np.nextafter(value, np.inf)  # as another compilation of the same function may round
        updates, state = SOLVER.update(grad, state, params, value=value, grad=grad, value_fn=shifted, shift=0.0)
        params = optax.apply_updates(params, updates)
        evaluations += state.info.num_linesearch_steps
    result = jaxlbfgs.run(rosenbrock, START, memory=10, max_iterations=20)
    assert evaluations <= result.evaluations + 2
    assert state.value <= 1.5 * result.value


def test_a_finished_solve_stays_until_its_data_or_parameters_change():
    params, state = finish(START, SOLVER.init(START))
    np.testing.assert_array_equal(step(params, state, shift=0.0)[0], params)
    np.testing.assert_allclose(finish(params, state, shift=0.25)[0], 1.25, atol=1e-7)

    moved, state = step(params + 0.5, state, shift=0.0)  # The cached value and gradient are now stale.
    assert state.value == pytest.approx(rosenbrock(moved))
    assert 0 < state.value < rosenbrock(params + 0.5)
    np.testing.assert_allclose(finish(moved, state)[0], 1, atol=1e-7)


def test_a_finished_solve_goes_on_when_a_python_constant_of_the_objective_changes():
    params, state = finish(START, SOLVER.init(START))
    moved = jax.jit(functools.partial(iterate, SOLVER, lambda x, shift: shifted(x, shift + 0.25)))
    for _ in range(100):
        params, state = moved(params, state, shift=0.0)
    np.testing.assert_allclose(params, 1.25, atol=1e-7)


def first_update_after(fun, new_fun, solver=SOLVER, new_solver=None, data=(), new_data=None):
    """Finish on one problem. Then take an update on another, with the value and gradient from the state."""
    update = jax.jit(functools.partial(iterate, solver, fun))
    params, state = jnp.zeros(2), solver.init(jnp.zeros(2))
    while not state.done:
        params, state = update(params, state, data=data)
    if new_fun is not fun or new_solver is not None:
        update = jax.jit(functools.partial(iterate, new_solver or solver, new_fun))
    return params, *update(params, state, data=data if new_data is None else new_data)


def distance(x, data):
    return jnp.sum((x - data[:2]) ** 2)


def test_a_change_of_any_entry_or_bit_of_the_data_is_noticed():
    data = np.ones((1100, 5))
    other = data.copy()
    other[777, 3] = np.nextafter(1, 2)

    def fun(x, data):
        return jnp.sum((x - 1 - 2.0**52 * (data[777, 3] - 1)) ** 2)

    before, after, state = first_update_after(fun, fun, data=data, new_data=other)
    assert (after > before).all() and state.value == pytest.approx(fun(after, other))


def test_another_slice_is_noticed():
    before, after, _ = first_update_after(distance, lambda x, data: jnp.sum((x - data[2:]) ** 2), data=np.arange(4.0))
    assert (after > before).all()


def test_new_bounds_on_an_old_state():
    _, after, _ = first_update_after(distance, distance, SOLVER, lbfgs(memory_size=10, bounds=(-1, 1)), np.full(2, 3.0))
    np.testing.assert_array_equal(after, 1)


def test_a_weight_that_inject_hyperparams_changes():
    solver, data = optax.inject_hyperparams(lbfgs)(l1=1.0), np.array([3.0, 0.7])
    update = jax.jit(functools.partial(iterate, solver, distance))
    params, state = jnp.zeros(2), solver.init(jnp.zeros(2))
    for l1, expected in ((1.0, [2.5, 0.2]), (-1.0, [2.5, 0.2]), (2.0, [2, 0])):  # An invalid one stops the updates.
        state.hyperparams["l1"] = jnp.full_like(state.hyperparams["l1"], l1)
        for _ in range(20):
            params, state = update(params, state, data=data)
        np.testing.assert_allclose(params, expected, atol=1e-7)


def test_keywords_for_other_members_of_a_chain_are_passed_over():
    value, grad = evaluate(START, 0.0)
    keywords = {"value": value, "grad": grad, "value_fn": shifted, "shift": 0.0, "grad_fn": print}
    np.testing.assert_array_equal(START + SOLVER.update(grad, SOLVER.init(START), START, **keywords)[0], steps(1)[0])


def test_weight_decay_earlier_in_a_chain_is_refused():
    def updated(decay):
        solver = optax.chain(optax.add_decayed_weights(decay), SOLVER)
        return iterate(solver, shifted, START, solver.init(START), shift=0.0)[0]

    with pytest.raises(ValueError, match="penalty in value_fn"):
        updated(0.1)
    compiled = jax.jit(updated)
    np.testing.assert_allclose(compiled(0.0), steps(1)[0])
    with pytest.raises(Exception, match="penalty in value_fn"):  # JAX wraps it, in a type that varies with the call.
        compiled(0.1).block_until_ready()


def test_the_state_survives_a_round_trip_through_numpy():
    params, state = steps(5)
    np.testing.assert_array_equal(steps(5, params, jax.device_get(state))[0], steps(10)[0])


def test_a_start_that_is_not_finite_gives_zero_updates():
    params, state = step(START, SOLVER.init(START), shift=np.nan)
    np.testing.assert_array_equal(params, START)
    assert state.done
    assert np.isnan(state.value)


@pytest.mark.x32
def test_bounds_hold_to_the_last_bit_in_a_batch_of_pytrees():
    lower, upper = np.float32(0.1), np.float32(0.7)

    def fun(p):
        return jnp.sum((p["w"] - jnp.array([-3, 0.4, 3])) ** 2) + (p["b"] - p["w"][1]) ** 2

    solver = lbfgs(bounds=({"w": lower, "b": None}, {"w": upper, "b": None}))

    def path(params):
        def body(carry, _):
            carry = iterate(solver, fun, *carry)
            return carry, carry[0]["w"]

        return jax.lax.scan(body, (params, solver.init(params)), length=25)

    rng = np.random.default_rng(0)
    starts = {"w": rng.uniform(-1, 2, (40, 3)).astype(np.float32), "b": rng.normal(size=40).astype(np.float32)}
    (params, state), points = jax.vmap(path)(starts)
    assert lower <= points.min() <= points.max() <= upper
    np.testing.assert_array_equal(params["w"][:, ::2], np.tile([lower, upper], (40, 1)))
    np.testing.assert_allclose([params["w"][:, 1], params["b"]], 0.4, atol=2e-3)
    assert state.gradient_norm.max() < 1e-2 < np.abs(state.grad["w"][:, 0]).min()


def test_l1_and_complex_leaves():
    def fun(p):
        return jnp.sum(jnp.abs(p["z"] - (1 + 2j)) ** 2) + jnp.sum((p["x"] - jnp.array([3, 0.2])) ** 2)

    start = {"z": np.zeros(2, complex), "x": np.ones(2)}
    params, _ = solve(lbfgs(l1={"z": None, "x": 1.0}), fun, start)
    np.testing.assert_allclose(params["z"], 1 + 2j)
    np.testing.assert_allclose(params["x"], [2.5, 0])


@pytest.mark.standard_dtypes  # Adam raises a float to the power of its count.
def test_adam_hands_over():
    adam = optax.adam(0.05)

    def adam_step(carry, _):
        updates, state = adam.update(jax.grad(rosenbrock)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (rough, _), _ = jax.lax.scan(adam_step, (START / 2, adam.init(START)), length=200)
    assert rosenbrock(rough) > 1e-3
    assert finish(rough, SOLVER.init(rough))[1].value < 1e-20


def update(solver=SOLVER, params=START, **keywords):
    keywords = {"value": 1.0, "grad": START, "value_fn": rosenbrock} | keywords
    return solver.update(START, SOLVER.init(START), params, **keywords)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lbfgs(0.1), UserWarning, "learning_rate"),
        (lambda: lbfgs(linesearch=optax.scale_by_backtracking_linesearch(9)), UserWarning, "linesearch"),
        (lambda: lbfgs(memory_size=0), ValueError, "memory_size must"),
        (lambda: lbfgs(linesearch=None), ValueError, "fixed steps"),
        (lambda: lbfgs(bounds=(1, 0)).init(START), ValueError, "bounds"),
        (lambda: lbfgs().init({"w": START, "n": np.arange(2)}), TypeError, r"params\['n'\] is int"),
        (lambda: update(params=None), ValueError, "needs params"),
        (lambda: update(lbfgs(memory_size=3)), ValueError, "other options"),
        (lambda: update(value=START), TypeError, "value must be a scalar"),
        (lambda: update(grad=START[:2]), ValueError, "grad"),
        (lambda: update(value_fn=shifted, shfit=1.0), TypeError, "shift"),
        (lambda: jax.jvp(lambda x: update(params=x)[0], (START,), (START,)), TypeError, "no derivative"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
