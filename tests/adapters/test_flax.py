"""Flax NNX modules and their states as parameters."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlbfgs import ask, init, run
from tests.problem.test_params import INPUTS, OUTPUTS

# Flax reads private parts of JAX and can lag behind it: Flax 0.12.12 cannot be imported with JAX 0.12.2.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.last = nnx.Linear(1, 6, rngs=rngs), nnx.Linear(6, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jnp.tanh(self.hidden(x))))


def test_a_plain_dict_of_bounds_for_a_state():
    state = nnx.state(Network(nnx.Rngs(0)), nnx.Param)
    clipped = ask(init(state, bounds=({"last": {"bias": 3, "kernel": None}, "hidden": 2}, None)))
    assert_array_equal(clipped["hidden"]["kernel"][...], 2)
    assert_array_equal(clipped["last"]["bias"][...], 3)
    assert_array_equal(clipped["last"]["kernel"][...], state["last"]["kernel"][...])


@pytest.mark.x32
@pytest.mark.parametrize("whole", [False, True], ids=["state", "module"])
def test_flax_nnx_with_its_random_keys(whole):
    model = Network(nnx.Rngs(0))
    graph, state = nnx.split(model)
    before = np.asarray(model(INPUTS))

    def build(params):
        return params if whole else nnx.merge(graph, params)

    result = run(lambda p: jnp.mean((build(p)(INPUTS) - OUTPUTS) ** 2), model if whole else state, target=1e-4)
    assert result.converged, result.message
    assert_allclose(build(result.params)(INPUTS), OUTPUTS, atol=0.05)
    assert_array_equal(model(INPUTS), before)
