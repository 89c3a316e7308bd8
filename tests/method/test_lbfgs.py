"""The limited-memory model against dense BFGS, through `inverse_hessian` and the points that it asks for."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der

from jaxlbfgs import ask, init, run, tell
from tests.problems import quadratic, random_quadratic

SIZE, MEMORY = 8, 3
INITIAL = np.diag(np.linspace(1, 2, SIZE)) + 0.3


def iterations(value_and_grad, count, **options):
    """The state after each of the first iterations, the start included."""
    state, states = init(np.zeros(SIZE), memory=MEMORY, **options), []
    while len(states) <= count:
        state = tell(state, *value_and_grad(np.asarray(ask(state))))
        if state.result().iterations == len(states):
            states.append(state)
        assert not state.done
    return states


def on_rosenbrock(x):
    return rosen(x), rosen_der(x)


def on_quadratic(x):
    matrix, centre = random_quadratic(0, SIZE)
    return quadratic(x, matrix, centre), matrix @ (x - centre)


def dense(result):
    return np.array([result.inverse_hessian(column) for column in np.eye(result.params.size)])


def stored(model):
    """The model's pairs (s, y) with H y = s, oldest first, and the diagonal that it starts from."""
    order = np.roll(np.arange(MEMORY), -int(model.head))
    steps, changes = (np.asarray(history.blocks[0], float)[order] for history in (model.S, model.Y))
    pairs = list(zip(steps * np.asarray(model.weights)[order, None], changes, strict=True))
    return [(s, y) for s, y in pairs if s.any()], np.asarray(model.D.blocks[0], float)


@pytest.mark.parametrize("initial", [None, INITIAL], ids=["diagonal", "preconditioned"])
def test_direction_is_that_of_dense_bfgs_as_the_ring_wraps(initial):
    options = {} if initial is None else {"precondition": lambda v: initial @ v}
    states = iterations(on_rosenbrock, 4 * MEMORY, **options)
    assert states[-1].model.pairs > 3 * MEMORY
    for state in states[1:]:
        pairs, diagonal = stored(state.model)
        matrix = float(state.model.gain) * (np.diag(diagonal) if initial is None else initial)
        for s, y in pairs:
            shear = np.eye(SIZE) - np.outer(s, y) / (s @ y)
            matrix = shear @ matrix @ shear.T + np.outer(s, s) / (s @ y)
        result = state.result()
        assert_allclose(dense(result), matrix, atol=1e-9 * np.abs(matrix).max())
        expected = -matrix @ result.grad
        assert_allclose(ask(state) - result.params, expected, atol=1e-8 * np.abs(expected).max())


def test_secant_condition_on_a_quadratic():
    results = [state.result() for state in iterations(on_quadratic, 3 * MEMORY)]
    for old, new in itertools.pairwise(results):
        step = new.params - old.params
        assert_allclose(new.inverse_hessian(new.grad - old.grad), step, atol=1e-6 * np.abs(step).max())


def test_the_model_stays_positive_definite_under_armijo_steps_on_a_concave_stretch():
    def wavy(x):
        shifted = x - np.linspace(0.01, 0.1, SIZE)
        return np.cos(shifted / 5).sum(), -np.sin(shifted / 5) / 5

    for state in iterations(wavy, 6, line_search="armijo"):
        matrix = dense(state.result())
        assert_allclose(matrix, matrix.T, atol=1e-9 * np.abs(matrix).max())
        assert np.linalg.eigvalsh(matrix).min() > 0


def test_inverse_hessian_is_zero_for_variables_at_a_bound():
    args = random_quadratic(0, 5)
    upper = np.where(np.arange(5) == 2, args[1] - 1, np.inf)
    matrix = dense(run(quadratic, np.zeros(5), args, bounds=(None, upper)))
    assert_array_equal([matrix[2], matrix[:, 2]], 0)
    assert np.linalg.eigvalsh(np.delete(np.delete(matrix, 2, 0), 2, 1)).min() > 0


def test_inverse_hessian_is_the_identity_until_a_curvature_is_known():
    args, bounds = random_quadratic(0, 5), (None, np.full(5, np.inf))
    assert_array_equal(dense(run(quadratic, np.zeros(5), args, bounds=bounds, max_iterations=0)), np.eye(5))


def test_inverse_hessian_of_a_pytree_is_linear_at_any_size_and_under_transformations():
    result = run(lambda p: 2 * (p["a"] - 1) ** 2, {"a": 0.0, "n": np.arange(2)})
    sizes = np.array([0, 1e-200, 1, -1e200])
    product = jax.jit(jax.vmap(lambda size: result.inverse_hessian({"a": size, "n": None})))(sizes)
    assert product["n"] is None
    assert_allclose(product["a"], sizes / 4, rtol=1e-6)
