"""Parameters as users write them: containers, scalars, dtypes, and the models of Equinox."""

from collections import OrderedDict
from typing import NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlbfgs import ask, init, run, tell
from tests.problems import rosenbrock


class Line(NamedTuple):
    slope: float
    offset: float


def optimised(params):
    """Which leaves the solver takes as unknowns: those that have a gradient."""
    grad = init(params).result().grad
    return [leaf is not None for leaf in jax.tree.leaves(grad, is_leaf=lambda leaf: leaf is None)]


@pytest.mark.standard_dtypes
def test_nested_containers_and_leaves_that_are_only_carried():
    start = {
        "line": Line(1.0, np.float64(2)),
        "arrays": [np.ones((2, 3)), (jnp.zeros(2),)],
        "carried": {"index": np.array([1, 0]), "key": jax.random.key(0), "on": True, "name": "fit", "power": 2},
        "empty": (None, np.zeros((0, 2))),
    }

    def fun(p):
        assert (p["carried"]["name"], p["carried"]["on"]) == ("fit", True)
        matrix, (vector,) = p["arrays"]
        errors = [p["line"].slope - 3, p["line"].offset + 1, matrix - 4, vector[p["carried"]["index"]] - np.arange(2)]
        return sum(jnp.sum(error ** p["carried"]["power"]) for error in errors)

    result = run(fun, start, fixed={"carried": {"power": True}})
    found = result.params
    assert result.converged, result.message
    assert jax.tree.structure(found) == jax.tree.structure(start)
    chex.assert_trees_all_close(found["line"], Line(3.0, -1.0), atol=1e-7)
    chex.assert_trees_all_close(found["arrays"], [np.full((2, 3), 4.0), (np.array([1.0, 0]),)], atol=1e-7)
    assert jax.tree.all(
        jax.tree.map(
            lambda a, b: jnp.all(a == b) if hasattr(a, "dtype") else a == b, found["carried"], start["carried"]
        )
    )
    assert found["empty"][1].shape == (0, 2)
    assert jax.tree.leaves(result.grad["carried"]) == []


@pytest.mark.parametrize("make", [jnp.array, np.array, np.uint8])
def test_an_integer_start_is_solved_as_floats(make):
    result = run(rosenbrock, make([0] * 6))
    assert result.params.dtype == np.float64
    assert_allclose(result.params, 1, atol=1e-6)


def test_a_list_of_python_numbers_eagerly_and_under_jit():
    def solve(start):
        return run(lambda p: rosenbrock(jnp.array(p)), start).params

    for found in (solve([-1.2, 1]), jax.jit(solve)([-1.2, 1])):
        assert isinstance(found, list)
        assert_allclose(found, 1, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: (0, 0), [True, True]),
        (lambda: (0.5, 3), [True, True]),
        (lambda: (np.ones(2).max(), 3), [True, False]),
        (lambda: (0.5, np.arange(3).max()), [True, False]),
        (lambda: (0.5, np.array([3])), [True, False]),
        (lambda: (np.ones(1), 3), [True, False]),
        (lambda: (jnp.array(0.5), 3), [True, True]),
        (lambda: (0.5, True), [True, False]),
    ],
)
def test_which_integers_are_unknowns(make, expected):
    assert optimised(make()) == expected
    jax.eval_shape(lambda params: chex.assert_equal(optimised(params), expected), make())


@pytest.mark.standard_dtypes
def test_each_leaf_keeps_its_dtype():
    dtypes = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128)
    start = [np.zeros(2, dtype) for dtype in dtypes]
    targets = [np.array([1, -2]) * (1 + 0.5j if leaf.dtype.kind == "c" else 1) for leaf in start]

    def fun(leaves):
        assert [leaf.dtype for leaf in leaves] == list(dtypes)
        return sum(jnp.sum(jnp.abs(leaf.astype(complex) - t) ** 2) for leaf, t in zip(leaves, targets, strict=True))

    result = run(fun, start)
    chex.assert_trees_all_equal_shapes_and_dtypes(result.params, result.grad, start)
    assert_allclose([np.asarray(leaf, complex) for leaf in result.params], targets, atol=2e-2)


@pytest.mark.standard_dtypes
def test_a_coarse_leaf_does_not_cost_the_others_their_accuracy():
    result = run(lambda p: rosenbrock(p[0]) + (p[1] - 2) ** 2 + 1, (np.zeros(6), np.float32(0)))
    assert result.converged, result.message
    assert_allclose(result.params[0], 1, atol=1e-2)
    assert_allclose(result.params[1], 2, atol=1e-2)


@pytest.mark.x32
def test_float64_input_without_x64_is_solved_in_float32():
    result = run(lambda x, y: jnp.sum((x - y) ** 2), np.zeros(2), (np.array([1.0, 3.0]),), bounds=(0, np.full(2, 2.0)))
    assert result.params.dtype == np.float32
    assert_allclose(result.params, [1, 2], atol=1e-5)


def test_complex_least_squares():
    rng = np.random.default_rng(0)
    matrix, data = rng.normal(size=(8, 4, 2)) @ [1, 1j], rng.normal(size=(8, 2)) @ [1, 1j]

    def fun(z):
        return jnp.sum(jnp.abs(matrix @ z - data) ** 2)

    early = run(fun, np.zeros(4, complex), max_iterations=2)
    assert_allclose(early.grad, 2 * matrix.T @ np.conj(matrix @ early.params - data), atol=1e-12)
    assert_allclose(run(fun, np.zeros(4, complex)).params, np.linalg.lstsq(matrix, data)[0], atol=1e-5)


def test_large_and_small_leaves_come_back_where_they_were():
    rng = np.random.default_rng(0)
    start = {"large": rng.normal(size=(300, 300)), "small": [rng.normal(size=i % 3 + 1) for i in range(70)]}
    state = init(start, memory=1)
    chex.assert_trees_all_equal(ask(state), start)
    grad = jax.tree.map(np.cos, start)
    chex.assert_trees_all_equal(tell(state, 1.0, grad).result().grad, grad)


def test_a_plain_dict_of_bounds_for_another_kind_of_mapping():
    assert ask(init(OrderedDict(b=0.0, a=0.0), bounds=({"a": 1, "b": 2}, None))) == OrderedDict(b=2, a=1)


INPUTS = np.linspace(-1, 1, 20)[:, None]
OUTPUTS = np.sin(2 * INPUTS)


def test_equinox_module_with_bounds_on_one_layer():
    model = eqx.nn.MLP(1, 1, 6, 1, jnp.tanh, key=jax.random.key(0))
    lower = eqx.tree_at(lambda m: m.layers[0].weight, jax.tree.map(lambda _: -np.inf, model), 0.0)
    result = run(lambda m: jnp.mean((jax.vmap(m)(INPUTS) - OUTPUTS) ** 2), model, bounds=(lower, None), target=1e-4)
    assert result.converged, result.message
    assert isinstance(result.params, eqx.nn.MLP)
    assert result.params.activation is jnp.tanh
    assert np.min(result.params.layers[0].weight) >= 0
    assert_allclose(jax.vmap(result.params)(INPUTS), OUTPUTS, atol=0.05)


class Polynomial(eqx.Module):
    factor: jax.Array
    degree: int

    def __call__(self, x):
        return self.factor * sum(x**k for k in range(self.degree + 1))


def test_equinox_module_with_an_integer_field_under_filter_jit():
    @eqx.filter_jit
    def fit(model):
        return run(lambda m: (m(2.0) - 21) ** 2, model)

    model = fit(Polynomial(jnp.array(1.0), 2)).params
    assert model.degree == 2
    assert_allclose(model.factor, 3)
