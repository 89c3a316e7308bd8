"""`vmap` of `run`: whichever way a batch is laid out, each lane gets the answer of its own solve."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxlbfgs
from jaxlbfgs import Status
from jaxlbfgs._engine.batches.lanes import lanes_last
from jaxlbfgs._engine.batches.plan import Plan

RNG = np.random.default_rng(0)


def bowl(x, centre):
    return jnp.sum(jnp.arange(1, len(x) + 1) * jnp.cosh(x - centre)), x[0] - centre[0]


@pytest.mark.parametrize(
    ("plan", "memory"),
    [(Plan(1), 3), (Plan(4), 3), (Plan(8, lanes_last=True), None)],
    ids=["one by one", "pool", "pool with lanes last"],
)
@pytest.mark.standard_dtypes
def test_nested_lanes_of_starts_data_bounds_and_budgets(plan, memory, monkeypatch):
    monkeypatch.setattr("jaxlbfgs._engine.batches.batch.plan", lambda *_: plan)

    def solve(start, budget, centre, upper):
        options = {"bounds": (None, upper), "gtol": 1e-8, "max_evaluations": budget, "memory": memory, "trace": 2}
        return jaxlbfgs.run(bowl, start, (centre,), has_aux=True, **options)

    starts, centres, uppers = RNG.normal(size=(7, 3)), RNG.normal(size=(5, 3)), RNG.uniform(0, 1, 5)
    budgets, centres[1, 0] = np.array([1000, 1000, 2, 1000, 1000, 1000, 1000]), np.nan
    over_starts = jax.vmap(solve, (0, 0, None, None))
    result = jax.jit(jax.vmap(over_starts, (None, None, 0, 0)))(starts, budgets, centres, uppers)

    expected = np.full((5, 7), Status.GTOL_REACHED)
    expected[:, 2], expected[1] = Status.MAX_EVALUATIONS, Status.NOT_FINITE
    assert_array_equal(result.status, expected)
    good = expected == Status.GTOL_REACHED
    answers = np.broadcast_to(np.minimum(centres, uppers[:, None])[:, None], (5, 7, 3))
    assert_allclose(result.params[good], answers[good], atol=1e-7)
    assert_allclose(result.aux, result.params[..., 0] - centres[:, :1])
    assert (result.evaluations[[0, 2, 3, 4], 2] == 2).all() and (result.trace.value[..., 0] >= result.value)[good].all()


@pytest.mark.x32
def test_lanes_follow_their_own_solves_with_their_own_tolerances():
    def solve(start, gtol):
        result = jaxlbfgs.run(lambda x: jnp.sum((x**2 - 1) ** 2) + 0.1 * x[0] * x[1], start, gtol=gtol)
        return result.params, result.converged, jnp.abs(result.grad).max()

    starts, gtols = RNG.uniform(-2, 2, (40, 2)).astype("f4"), np.resize(np.float32([1e-1, 1e-3]), 40)
    params, converged, slope = jax.jit(jax.vmap(solve))(starts, gtols)
    assert converged.all() and (slope <= gtols).all() and slope.max() > 1e-3
    assert_allclose(
        params, jax.jit(lambda *lanes: lax.map(lambda lane: solve(*lane), lanes))(starts, gtols)[0], atol=1e-3
    )


def test_an_empty_batch():
    solve = jax.vmap(lambda x: jaxlbfgs.run(lambda x: jnp.sum(x**2), x).params)
    assert jax.eval_shape(solve, np.zeros((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.standard_dtypes
def test_sharded_lanes_are_not_gathered(kind):
    sharding = NamedSharding(jax.make_mesh((4,), ("lanes",), (kind,)), PartitionSpec("lanes"))
    centres = jax.device_put(RNG.normal(size=(64, 2)), sharding)
    solve = jax.vmap(lambda centre: jaxlbfgs.run(bowl, 0 * centre, (centre,), has_aux=True, memory=3).params)
    compiled = jax.jit(solve).lower(centres).compile()
    assert "all-gather" not in compiled.as_text()
    assert_allclose(compiled(centres), centres, atol=1e-5)


def test_shared_data_are_not_copied_for_each_lane():
    def solve(start, matrix):
        return jaxlbfgs.run(lambda x: jnp.sum(jnp.cos(matrix @ x)), start).value

    starts, matrices = jax.ShapeDtypeStruct((300, 40), float), jax.ShapeDtypeStruct((2, 2000, 40), float)
    compiled = jax.jit(jax.vmap(jax.vmap(solve, (0, None)), (None, 0))).lower(starts, matrices).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * matrices.size * 8


def tangle(x, matrix, key, count):
    """Some of everything: what has a rule of its own, and what falls to JAX's."""
    outer = x[:, None] * x[None, :]
    counted = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[2], c[1] + x), (0, jnp.zeros(3), jnp.ones(3)))
    return (
        jnp.einsum("ijk,kj->i", matrix.reshape(10, 2, 3)[:, ::-1], outer[:, :2]),
        jnp.einsum("bi,bj->bij", outer, outer.T).max(axis=(0, 2)),
        jnp.tanh(matrix.reshape(20, 3) @ x).repeat(2).sum(),
        jax.grad(lambda x: jnp.sum(jax.nn.softplus(x[1:] * x[:-1])) + jax.nn.relu(x)[count])(x),
        jnp.concatenate([x, jnp.ones(2)]).cumsum(),
        jnp.stack([jnp.sort(x), jnp.linalg.solve(outer + jnp.eye(3), x)], axis=1),
        jnp.abs(jnp.exp(1j * x) + 1).astype("f4").view("i4") > 0,
        lax.reduce((x, -x), (-np.inf, -np.inf), lambda a, b: tuple(map(lax.max, a, b)), (0,)),
        counted,
        lax.fori_loop(0, count, lambda i, y: y * x, x),
        lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
        lax.cond(matrix[0] > 0, lambda: x, lambda: jnp.zeros(3)),
        jax.random.normal(key, (2,)),
        matrix.sum(),
    )


def test_lanes_last_is_vmap():
    lanes = RNG.normal(size=(5, 3)), RNG.normal(size=60), jax.random.split(jax.random.key(0), 5), np.arange(5) % 3
    found, expected = (jax.jit(jax.vmap(f, (0, None, 0, 0)))(*lanes) for f in (lanes_last(tangle), tangle))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12, atol=1e-14), found, expected)


def test_lanes_last_keeps_a_check_on_all_lanes_a_branch():
    def checked(x, count):
        x, count = eqx.error_if((x, count), x > 9, "too large")
        return x + eqx.internal.nonbatchable(count)

    assert_array_equal(jax.jit(jax.vmap(lanes_last(checked), (0, None)))(np.arange(3.0), 1), [1, 2, 3])
