"""`scale=` and `precondition=`, alone and together."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples import preconditioning
from jaxlbfgs import ask, init, run, tell
from tests.problems import quadratic, random_quadratic

SIZE = 8
MATRIX, CENTRE = random_quadratic(0, SIZE)
UNITS = 2.0 ** np.linspace(-28, 28, SIZE)


def in_units(x, units):
    return quadratic(x / units, MATRIX, CENTRE) + 1


def first_move(**options):
    return np.asarray(ask(tell(init(np.zeros(SIZE), **options), 1.0, -MATRIX @ CENTRE / UNITS)))


def test_scale_makes_the_iterates_independent_of_units():
    for budget in (1, 5, None):
        plain, mixed = (
            run(in_units, np.zeros(SIZE), (units,), scale=units, max_iterations=budget)
            for units in (np.ones(SIZE), UNITS)
        )
        assert_allclose(mixed.params / UNITS, plain.params, atol=1e-5)
    assert mixed.converged, mixed.message
    assert_allclose(mixed.params / UNITS, CENTRE, atol=1e-5)


@pytest.mark.x32
def test_scale_of_a_pytree_in_float32():
    def fun(p):
        mass, rate = p["mass"] / 1e9 - 2, p["rate"] / 1e-9 - 3
        return mass**2 + rate**2 + mass * rate

    result = run(fun, {"mass": 0.0, "rate": 0.0}, scale={"mass": 1e9, "rate": 1e-9})
    assert result.converged, result.message
    assert_allclose([result.params["mass"], result.params["rate"]], [2e9, 3e-9], rtol=1e-4)


@pytest.mark.parametrize("factor", [1e-6, 1.0, 1e6])
def test_scale_sizes_the_first_step(factor):
    assert 1e-5 < np.abs(first_move(scale=factor * UNITS) / (factor * UNITS)).max() <= 1e-2


@pytest.mark.parametrize("gain", [1e-6, 1.0, 1e6])
def test_scale_sizes_the_first_step_of_a_preconditioner(gain):
    inverse = gain * np.linalg.inv(MATRIX) * np.outer(UNITS, UNITS)
    move = first_move(scale=1e-3 * UNITS, precondition=lambda v: inverse @ v) / UNITS
    assert_allclose(move / np.linalg.norm(move), CENTRE / np.linalg.norm(CENTRE), atol=1e-6)
    assert np.linalg.norm(move) / 1e-3 == pytest.approx(1e-2)


@pytest.mark.parametrize("gain", [1.0, 1e-6, 1e6])
def test_an_exact_preconditioner_needs_two_iterations_whatever_its_size(gain):
    inverse = gain * np.linalg.inv(MATRIX) * np.outer(UNITS, UNITS)
    result = run(in_units, np.zeros(SIZE), (UNITS,), precondition=lambda v: inverse @ v, max_iterations=2)
    assert_allclose(result.params / UNITS, CENTRE, atol=1e-6)
    assert_allclose(result.inverse_hessian(1 / UNITS) / UNITS, np.linalg.solve(MATRIX, np.ones(SIZE)), atol=1e-6)


def test_scale_precondition_bounds_and_l1_together_under_vmap():
    def solve(matrix, centre, inverse):
        def fun(x):
            return quadratic(x / UNITS, matrix, centre)

        options = {"bounds": (-UNITS / 2, UNITS), "l1": 2 / UNITS, "scale": UNITS}
        return run(fun, np.zeros(SIZE), precondition=lambda v: UNITS * (inverse @ (UNITS * v)), **options)

    matrices, centres = map(np.array, zip(*(random_quadratic(seed, SIZE) for seed in range(20)), strict=True))
    results = jax.jit(jax.vmap(solve))(matrices, centres, np.linalg.inv(matrices + np.eye(SIZE)))
    assert results.converged.all(), results.message
    x = np.asarray(results.params) / UNITS
    moved = x - np.einsum("bij,bj->bi", matrices, x - centres)
    assert_allclose(np.clip(moved - np.clip(moved, -2, 2), -0.5, 1), x, atol=1e-3)


def test_a_preconditioner_that_points_uphill_does_not_claim_success():
    inverse = -np.linalg.inv(MATRIX)
    result = run(in_units, np.zeros(SIZE), (np.ones(SIZE),), precondition=lambda v: inverse @ v)
    assert not result.converged or np.allclose(result.params, CENTRE, atol=1e-4)


def test_a_preconditioner_keeps_the_iterations_flat_as_the_grid_is_refined():
    coarse, fine, plain = (preconditioning.solve(*case) for case in [(16, True), (64, True), (64, False)])
    assert coarse.converged and fine.converged and plain.converged
    assert fine.iterations <= coarse.iterations + 3
    assert plain.iterations > 8 * fine.iterations
    assert_allclose(fine.params, plain.params, atol=1e-4)
