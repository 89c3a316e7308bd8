"""Solves on four devices. The oracle is the closed form of ridge regression, or of a separable problem."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlbfgs
from benchmarks.collectives import collectives, per_iteration
from jaxlbfgs._vectors.vector import Vector, project, sums

# Orbax 0.12 uses a name that JAX 0.12 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(64, 40)), RNG.normal(size=64)
ZEROS = {"b": np.zeros(()), "w": np.zeros(40)}


def mesh_of(kind, shape=(4,)):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return Mesh(devices, ("i", "j")[: len(shape)], (kind,) * len(shape))


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def residuals(params, x, y):
    return (x * params["w"][None]).sum(1) + params["b"] - y


def ridge(params, x, y, weight=1.0):
    return jnp.sum(residuals(params, x, y) ** 2) + weight * jnp.sum(params["w"] ** 2)


def ridge_answer(x=X, y=Y):
    """The weights, and their derivative in the weight of the penalty."""
    design, penalty = np.c_[x, np.ones(len(x))], np.diag([1.0] * x.shape[1] + [0.0])
    matrix = design.T @ design + penalty
    answer = np.linalg.solve(matrix, design.T @ y)
    return answer[:-1], -np.linalg.solve(matrix, penalty @ answer)[:-1]


def assert_solved(result):
    assert result.converged
    np.testing.assert_allclose(result.params["w"], ridge_answer()[0], atol=1e-5)


def separable(params, centres):
    """One sum, which is one all-reduce of its own. Its curvatures differ, so that it takes some iterations."""
    return sum(jax.tree.leaves(jax.tree.map(lambda p, c: jnp.sum((1 + c**2) * (p - c) ** 2), params, centres)))


def assert_history_follows(state, params):
    """Every vector of the state is split as its leaf is, so no device holds more than its share of them."""
    for array in jax.tree.leaves(state):
        for leaf in jax.tree.leaves(params):
            if leaf.ndim and array.shape[-leaf.ndim :] == leaf.shape:
                assert array.sharding.shard_shape(array.shape)[-leaf.ndim :] == leaf.sharding.shard_shape(leaf.shape)


def assert_five_all_reduces(compiled, objective):
    assert {one.kind for one in collectives(compiled)} == {"all-reduce"}
    assert 0 < len(per_iteration(compiled)) - objective <= 5
    assert max(one.bytes for one in collectives(compiled)) < 4096


@pytest.mark.parametrize(("kind", "memory", "leaves"), [(AUTO, 3, 4), (EXPLICIT, 20, 2)], ids=["auto", "explicit"])
def test_sharded_parameters_with_bounds_and_l1(kind, memory, leaves):
    """There are enough unknowns for a float32 history, so the sums start out in two dtypes."""
    mesh = mesh_of(kind)
    shapes = [((20_000,), ["i"]), ((3, 44), [None, "i"]), ((12, 5), ["i"]), ((7,), [])][:leaves]
    centres = [put(RNG.normal(size=shape), mesh, *spec) for shape, spec in shapes]
    upper = [np.full(centre.shape, 0.8) for centre in centres]

    def solve(start, centres):
        return jaxlbfgs.run(separable, start, (centres,), bounds=(-1, upper), l1=0.5, memory=memory)

    start = [jnp.zeros_like(centre) for centre in centres]
    with jax.set_mesh(mesh):  # Then `in_shardings` is enough, though it leaves no trace in the types.
        given = [np.zeros(centre.shape) for centre in centres] if kind == AUTO else start
        compiled = jax.jit(solve, in_shardings=([c.sharding for c in centres],) * 2).lower(given, centres).compile()
    assert_five_all_reduces(compiled, objective=1)
    result = compiled(start, centres)
    assert result.converged
    assert_history_follows(result, start)
    for found, c in zip(result.params, map(np.asarray, centres), strict=True):
        expected = np.clip(np.sign(c) * np.maximum(abs(c) - 0.25 / (1 + c**2), 0), -1, 0.8)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        np.testing.assert_array_equal(np.asarray(found) == 0, expected == 0)


def test_five_all_reduces_however_the_leaves_are_split_along_explicit_axes():
    mesh = mesh_of(EXPLICIT, (2, 2))
    start = [put(np.ones((4, 6)), mesh, *spec) for spec in (["i", "j"], ["j"], [("j", "i")], [])]

    def steps(start):
        def told(_, state):  # an objective that needs no collective
            return jaxlbfgs.tell(state, 1.0, jaxlbfgs.ask(state))

        return lax.fori_loop(0, 9, told, jaxlbfgs.init(start, scale=2.0, precondition=lambda v: v))

    assert_five_all_reduces(jax.jit(steps).lower(start).compile(), objective=0)


@pytest.mark.x32
def test_memory_per_device_falls_with_their_number():
    def bytes_per_device(devices):
        x = jax.ShapeDtypeStruct((2**22,), np.float32, sharding=NamedSharding(mesh_of(AUTO, (devices,)), P("i")))
        solve = jax.jit(lambda x: jaxlbfgs.run(lambda x: jnp.sum(jnp.cosh(x)), x, memory=5))
        sizes = solve.lower(x).compile().memory_analysis()
        return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes

    assert bytes_per_device(4) < 1.2 * bytes_per_device(1) / 4


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_new_state_is_already_split(kind):
    start = {"w": put(np.ones((8, 12), complex), mesh_of(kind), None, "i"), "v": put(np.ones(20), mesh_of(kind), "i")}
    state = jaxlbfgs.init(start, bounds=({"w": None, "v": np.zeros(20)}, None), scale={"w": 2.0, "v": 3.0})
    large = [array for array in jax.tree.leaves(state) if {12, 20} & set(array.shape)]
    assert large and all(array.addressable_shards[0].data.size == array.size // 4 for array in large)
    assert jaxlbfgs.ask(state)["w"].sharding.is_equivalent_to(start["w"].sharding, 2)


def test_sharded_data_with_parameters_on_no_mesh(compilations):
    def fun(params, x, y):
        return ridge(params, x, y), residuals(params, x, y)

    mesh = mesh_of(EXPLICIT)
    result = jaxlbfgs.run(fun, ZEROS, (put(X, mesh, "i"), put(Y, mesh, "i")), has_aux=True)
    assert_solved(result)
    assert result.aux.sharding.spec == P("i")
    assert compilations.count("jit(jaxlbfgs_solve)") == 1


@pytest.fixture(scope="module")
def both():
    """Rows and features split over two axes."""
    mesh = mesh_of(AUTO, (2, 2))
    return {"b": 0.0, "w": put(ZEROS["w"], mesh, "j")}, (put(X, mesh, "i", "j"), put(Y, mesh, "i"))


def test_sharded_parameters_and_data(both, compilations):
    result = jaxlbfgs.run(ridge, *both)
    assert_solved(result)
    assert_history_follows(result, both[0]["w"])
    assert compilations.count("jit(jaxlbfgs_solve)") == 1


def test_a_checkpoint_returns_to_its_devices_and_goes_on_bit_for_bit(both, tmp_path):
    whole, path = jaxlbfgs.run(ridge, *both), tmp_path / "solve"
    for iterations in (3, 7):
        jaxlbfgs.save(path, jaxlbfgs.run(ridge, *both, max_iterations=iterations).state)
    assert len(list(path.iterdir())) == 1
    (path / "jaxlbfgs_3.orbax-checkpoint-tmp").mkdir()  # as a save that was killed leaves it
    state = jaxlbfgs.load(path)
    assert state.result().iterations == 7
    assert_history_follows(state, both[0]["w"])
    np.testing.assert_array_equal(jaxlbfgs.run(ridge, state, both[1]).params["w"], whole.params["w"])


@pytest.mark.parametrize("name", ["solve", "solve.npz"])
def test_a_checkpoint_moves_to_other_devices(both, tmp_path, name):
    saved, path = jaxlbfgs.run(ridge, *both, max_iterations=7).state, tmp_path / name
    jaxlbfgs.save(path, saved)
    assert path.is_file() == (name == "solve.npz")
    for mesh in (mesh_of(EXPLICIT, (2,)), mesh_of(AUTO)):
        like = {"b": 0.0, "w": jax.ShapeDtypeStruct((40,), float, sharding=NamedSharding(mesh, P("i")))}
        state = jaxlbfgs.load(path, like)
        assert_history_follows(state, like["w"])
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(state), jax.tree.leaves(saved))
    alone = jaxlbfgs.load(path, ZEROS)
    assert all(len(array.devices()) == 1 for array in jax.tree.leaves(alone))
    assert_solved(jaxlbfgs.run(ridge, alone, (X, Y)))


def test_directories_that_hold_no_checkpoint(both, tmp_path):
    state = jaxlbfgs.init(both[0])
    with pytest.raises(FileNotFoundError, match="has finished"):
        jaxlbfgs.load(tmp_path)
    jaxlbfgs.save(tmp_path / "1", state)
    with pytest.raises(IsADirectoryError, match="holds '1'"):
        jaxlbfgs.save(tmp_path, state)
    with pytest.raises(ValueError, match="not written by"):
        jaxlbfgs.load(tmp_path)
    for file in tmp_path.glob("1/**/d/*"):
        file.write_bytes(file.read_bytes()[:9])
    with pytest.raises(ValueError, match="incomplete or damaged"):
        jaxlbfgs.load(tmp_path / "1")


def test_derivative_along_an_explicit_axis():
    def weights(weight, start, x):
        return jaxlbfgs.run(ridge, start, (x, Y, weight), bounds=(-9, 9)).params["w"].sum()

    mesh = mesh_of(EXPLICIT)
    arguments = 1.0, {"b": 0.0, "w": put(ZEROS["w"], mesh, "i")}, put(X, mesh, None, "i")
    compiled = jax.jit(jax.grad(weights)).lower(*arguments).compile()
    assert {one.kind for one in collectives(compiled)} == {"all-reduce"}
    np.testing.assert_allclose(compiled(*arguments), ridge_answer()[1].sum(), rtol=1e-4)


def test_a_dense_method_under_vmap_along_explicit_axes():
    mesh, centres = mesh_of(EXPLICIT, (2, 2)), RNG.normal(size=(2, 6))
    with jax.set_mesh(mesh):
        solve = jax.vmap(lambda c: jaxlbfgs.run(separable, c * 0, (c,), method="bfgs").params)
        found = jax.jit(solve)(put(centres, mesh, "i", "j"))
    assert found.sharding.spec == P("i", "j")
    np.testing.assert_allclose(found, centres, atol=1e-6)


def mapped(function, in_specs, out_specs, **options):
    return jax.jit(jax.shard_map(function, mesh=mesh_of(AUTO), in_specs=in_specs, out_specs=out_specs, **options))


def summed_over_rows(params, x, y, weight=1.0):
    return lax.psum(ridge(params, x, y, weight / 4), "i")


def summed_over_features(params, x):
    misfit = lax.psum(x @ params["w"], "i") + params["b"] - Y
    return jnp.sum(misfit**2) + lax.psum(jnp.sum(params["w"] ** 2), "i")


def test_shard_map_with_the_data_split():
    solve = mapped(lambda x, y: jaxlbfgs.run(summed_over_rows, ZEROS, (x, y)), P("i"), P())
    assert_solved(solve(X, Y))


def test_shard_map_with_the_parameters_split():
    def solve(w, x):
        result = jaxlbfgs.run(summed_over_features, {"b": 0.0, "w": w}, (x,), bounds=({"b": None, "w": w - 9}, None))
        return result.params["w"], result.converged

    compiled = mapped(solve, (P("i"), P(None, "i")), (P("i"), P())).lower(ZEROS["w"], X).compile()
    assert_five_all_reduces(compiled, objective=1)
    w, converged = compiled(ZEROS["w"], X)
    assert converged
    np.testing.assert_allclose(w, ridge_answer()[0], atol=1e-5)


def test_shard_map_with_a_solve_on_each_device():
    """The start is the same for all, so `jax.grad` on it would add up the devices' gradients."""

    def solve(x, y):
        options = {"has_aux": True, "precondition": lambda v: v, "trace": 2}
        return jaxlbfgs.run(lambda p: (ridge(p, x, y), 1.5 * jnp.ones(2)), ZEROS, **options).params["w"]

    compiled = mapped(solve, P("i"), P("i")).lower(X, Y).compile()
    assert not collectives(compiled)
    expected = [ridge_answer(x, y)[0] for x, y in zip(np.split(X, 4), np.split(Y, 4), strict=True)]
    np.testing.assert_allclose(compiled(X, Y), np.concatenate(expected), atol=1e-5)


def split_ridge(w, x, **options):
    return jaxlbfgs.run(summed_over_features, {"b": 0.0, "w": w}, (x,), **options).value


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x: split_ridge(w, x, method="bfgs"), "shard_map splits it"),
        (lambda w, x: split_ridge(w, x, gradient="forward"), "shard_map splits it"),
        (lambda w, x: jax.grad(split_ridge, 1)(w, x), "Call run outside shard_map"),
        (lambda w, x: jaxlbfgs.init([w, jnp.zeros(2)]), "Only some leaves"),
        (lambda w, x: jaxlbfgs.tell(jaxlbfgs.init(w), lax.psum(w.sum(), "i"), w), "a state of its own"),
        (lambda w, x: jaxlbfgs.step(lambda v: (v + w).sum(), jaxlbfgs.init(np.zeros(10))), "share one state"),
    ],
    ids=["dense", "forward", "derivative", "init", "tell", "step"],
)
def test_shard_map_refuses_what_would_be_wrong(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mapped(call, (P("i"), P(None, "i")), P()).trace(ZEROS["w"], X)


def test_shard_map_without_types_refuses_a_psum():
    with pytest.raises(ValueError, match="check_vma"):
        mapped(split_ridge, (P("i"), P(None, "i")), P(), check_vma=False).trace(ZEROS["w"], X)


@pytest.mark.x32
def test_a_leaf_may_have_more_entries_than_an_int32_counts():
    """Lowered only. JAX raises if a Python integer that does not fit is used as an index."""
    x = jax.ShapeDtypeStruct((2**32 + 4,), np.float32)
    solve = jax.jit(lambda x: jaxlbfgs.run(lambda x: jnp.sum(x**4), x, bounds=(0, 1), l1=1.0, trace=2))
    text = solve.lower(x).as_text()
    assert f"tensor<10x{x.size}xf32>" in text
    computed_indices = re.findall(
        r"dynamic_slice .* : \(tensor<(?:10x)?(\d+)xf32>.* -> tensor<(?:10x)?32768xf32>", text
    )
    assert computed_indices and max(map(int, computed_indices)) < 2**31


@pytest.mark.x32
@pytest.mark.parametrize("devices", [1, 2])
def test_float32_sums_stay_accurate_over_many_terms(devices):
    """Equal terms are the worst case: a plain matrix product of these is off by 1.6%."""

    @jax.jit
    def totals(x):
        return sums(Vector([x * x]))[0], project(Vector([jnp.stack([x, -x])]), Vector([x]))[0]

    x = put(np.full(10**7, 0.3, np.float32), mesh_of(AUTO, (devices,)), "i")
    np.testing.assert_allclose(totals(x), 0.09 * x.size, rtol=2e-4)
