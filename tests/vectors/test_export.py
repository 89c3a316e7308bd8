"""Every path of the solver lowers for CUDA and for TPU, with no such hardware, and without the CPU's wordings.

The bar and the callback are left out, because `jax.export` cannot hold a call to the host.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlbfgs

pytestmark = pytest.mark.x32

SMALL, MIDDLE, LARGE = (jax.ShapeDtypeStruct((size,), np.float32) for size in (4, 100, 5000))
SPLIT = LARGE.update(sharding=NamedSharding(AbstractMesh((4,), ("i",), (AxisType.Explicit,)), P("i")))


def bowl(x, centre=1.0):
    """It has no matrix product, so every one in the program is the solver's."""
    return sum(jnp.sum(jnp.abs(leaf - centre) ** 4) for leaf in jax.tree.leaves(x))


def solving(**options):
    return lambda x: jaxlbfgs.run(bowl, x, **options).params


def by_hand(x):
    state = jaxlbfgs.init(x)
    state = jaxlbfgs.tell(state, *jax.value_and_grad(bowl)(jaxlbfgs.ask(state)))
    return jaxlbfgs.step(bowl, state).result().inverse_hessian(x)


def by_optax(x):
    solver = jaxlbfgs.optax.lbfgs()
    return solver.update(x, solver.init(x), x, value=bowl(x), grad=x, value_fn=bowl)[0]


def with_odd_leaves(x):
    return jaxlbfgs.run(bowl, [x.astype(jnp.bfloat16), x * 1j], gradient="forward", method="sr1").params


PATHS = {
    "lbfgs": (solving(), LARGE),
    "bounds, l1, armijo": (solving(bounds=(0, 2), l1=0.1, line_search="armijo", gtol=1e-3, trace=3), MIDDLE),
    "bfgs, scale, precondition": (solving(scale=2.0, precondition=lambda v: v / 2), SMALL),
    "sr1, forward, complex": (with_odd_leaves, SMALL),
    "ask, tell, step": (by_hand, MIDDLE),
    "optax": (by_optax, MIDDLE),
    "multistart": (lambda x: jaxlbfgs.multistart(bowl, x.reshape(25, 4)).best.params, MIDDLE),
    "derivative": (jax.grad(lambda x: jaxlbfgs.run(bowl, x, (x[::-1],), bounds=(0, 2)).params.sum()), MIDDLE),
    "sharded": (solving(), SPLIT),
}


def assert_full_precision(text):
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.standard_dtypes
def test_export_for_accelerators(path):
    function, argument = PATHS[path]
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(argument)
    assert exported.platforms == ("cuda", "tpu")
    assert_full_precision(exported.mlir_module())
    assert not re.search(r"custom_call @\w*(cpu|lapack)", exported.mlir_module())


def test_one_trace_gives_each_platform_its_own_wording():
    traced = jax.jit(solving()).trace(LARGE)
    cpu, cuda, tpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda", "tpu"))
    assert "HIGHEST" not in cpu
    for text in (cuda, tpu):
        assert_full_precision(text)
        assert text.count("stablehlo.while") == cpu.count("stablehlo.while") - 1  # no branch around an accepted step
        assert text.count("stablehlo.slice") < cpu.count("stablehlo.slice")  # no sum written out row by row


def test_an_exported_solve_runs():
    exported = jax.export.export(jax.jit(solving()), platforms=["cpu", "cuda"])(SMALL)
    np.testing.assert_allclose(exported.call(np.zeros(4, np.float32)), 1, atol=0.05)
