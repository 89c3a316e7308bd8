"""Random problems in every pairing of eager or `jit`, forward or reverse mode, and `args`, `bounds` or `l1`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlbfgs
from tests.derivatives import jit
from tests.problems import quadratic, random_quadratic

SIZE = 4
OPTIONS = {"args": lambda t: {}, "bounds": lambda t: {"bounds": (-t, t)}, "l1": lambda t: {"l1": 3 * t}}


def outputs(t, matrix, centre, varied):
    result = jaxlbfgs.run(
        quadratic, np.zeros(SIZE), (matrix, centre * t if varied == "args" else centre), **OPTIONS[varied](t)
    )
    return jnp.append(result.params, result.value)


def by_coordinate_descent(t, matrix, centre, varied):
    x, centre = np.zeros(SIZE), centre * t if varied == "args" else centre
    bound, weight = np.where(varied == "bounds", t, np.inf), 3 * t * (varied == "l1")
    for i in np.tile(np.arange(SIZE), 150):
        new = x[i] - matrix[i] @ (x - centre) / matrix[i, i]
        x[i] = np.sign(new) * min(max(abs(new) - weight[i] / matrix[i, i], 0), bound[i])
    return np.append(x, quadratic(x, matrix, centre) + weight @ abs(x))


@pytest.mark.parametrize("varied", OPTIONS)
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev], ids=["forward", "reverse"])
@pytest.mark.parametrize("wrap", [lambda function: function, jit], ids=["eager", "jit"])
def test_jacobians_match_differences_of_another_solver(wrap, mode, varied):
    jacobian = wrap(mode(lambda t, matrix, centre: outputs(t, matrix, centre, varied)))
    for seed in range(6):
        problem, t = random_quadratic(seed, SIZE, 10), np.random.default_rng(seed).uniform(0.1, 1.5, SIZE)
        after, before = (
            np.transpose([by_coordinate_descent(t + step, *problem, varied) for step in h * np.eye(SIZE)])
            for h in (1e-6, -1e-6)
        )
        assert_allclose(jacobian(t, *problem), (after - before) / 2e-6, atol=1e-4)


def test_an_eager_jacobian_in_one_l1_weight_for_all():
    def solved(weight):
        return jaxlbfgs.run(lambda x: jnp.sum((x - np.array([-2, 0.2, 3])) ** 2) / 2, jnp.zeros(3), l1=weight).params

    assert_allclose(jax.jacrev(solved)(0.5), [1, 0, -1], atol=1e-8)
