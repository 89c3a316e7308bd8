"""The dense methods, against their textbook properties and SciPy's optima."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear, rosen_der

from jaxlbfgs import ask, init, run, tell
from jaxlbfgs._method.dense import Bfgs
from tests.problems import quadratic, random_quadratic, rosenbrock

SIZE = 6
each_method = pytest.mark.parametrize("method", ["bfgs", "sr1"])


def iterates(gradient, value, count, **options):
    """The result at the start and after each iteration, with the point asked for next."""
    state, seen = init(np.zeros(SIZE), **options), []
    while len(seen) <= count and not state.done:
        x = np.asarray(ask(state))
        state = tell(state, value(x), gradient(x))
        if state.result().iterations == len(seen):
            seen.append((state.result(), np.asarray(ask(state))))
    return seen


def test_bfgs_without_self_scaling_is_lbfgs_with_unlimited_memory(monkeypatch):
    monkeypatch.setattr(Bfgs, "_growth", lambda *_: 1.0)
    jax.clear_caches()
    dense, limited = (
        np.array([result.params for result, _ in iterates(rosen_der, rosenbrock, 12, **options)])
        for options in ({"method": "bfgs"}, {"memory": 20})
    )
    jax.clear_caches()
    assert_allclose(dense, limited, atol=1e-7)


def test_sr1_recovers_the_inverse_hessian_of_a_quadratic():
    matrix, centre = random_quadratic(0, SIZE)
    seen = iterates(lambda x: matrix @ (x - centre), lambda x: quadratic(x, matrix, centre), SIZE + 2, method="sr1")
    product = np.array([seen[-1][0].inverse_hessian(row) for row in matrix])
    assert_allclose(product, np.eye(SIZE), atol=1e-5)


def test_sr1_goes_downhill_while_its_model_is_indefinite():
    seen = iterates(rosen_der, rosenbrock, 25, method="sr1")
    lowest = [np.linalg.eigvalsh([result.inverse_hessian(e) for e in np.eye(SIZE)])[0] for result, _ in seen]
    assert min(lowest) < 0
    assert all((trial - result.params) @ result.grad < 0 for result, trial in seen)


@each_method
def test_bounded_problems_under_jit_and_vmap(method):
    matrices, centres = map(np.array, zip(*(random_quadratic(seed, SIZE) for seed in range(12)), strict=True))
    solve = jax.jit(jax.vmap(lambda *args: run(quadratic, np.zeros(SIZE), args, bounds=(-0.5, 0.5), method=method)))
    results = solve(matrices, centres)
    assert results.converged.all()
    for matrix, centre, found in zip(matrices, centres, results.params, strict=True):
        factor = np.linalg.cholesky(matrix).T
        assert_allclose(found, lsq_linear(factor, factor @ centre, (-0.5, 0.5), method="bvls").x, atol=1e-5)


@each_method
def test_a_perfect_preconditioner_ends_a_quadratic_at_once(method):
    matrix, centre = random_quadratic(0, SIZE)
    inverse = np.linalg.inv(matrix)
    options = {"method": method, "precondition": lambda v: inverse @ v, "gtol": 1e-8}
    result = run(quadratic, np.zeros(SIZE), (matrix, centre), **options)
    assert result.converged and result.iterations == 1
