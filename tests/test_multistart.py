"""`multistart`. Outside `jit` it runs on all four devices, unless a test names one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import qmc

import jaxlbfgs
from jaxlbfgs import Status, multistart
from jaxlbfgs._multistart.minima import Ends, by_params, by_value
from jaxlbfgs._multistart.starts import halton
from tests.problems import rosenbrock

KEY = jax.random.key(0)
STARTS = np.random.default_rng(0).uniform(-5, 5, (203, 2))  # which four devices cannot share evenly
ROOTS = np.array([[-3.779310, -3.283186], [-2.805118, 3.131312], [3, 2], [3.584428, -1.848126]])


def himmelblau(x, tilt=0.0):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2 + tilt * x[0]


def pair_distances(x):
    i, j = np.triu_indices(len(x), 1)
    return jnp.linalg.norm(x[i] - x[j], axis=1)


def lennard_jones(x):
    attraction = pair_distances(x) ** -6
    return 4 * jnp.sum(attraction**2 - attraction)


def thomson(x):
    return jnp.sum(1 / pair_distances(x / jnp.linalg.norm(x, axis=1, keepdims=True)))


def one_device():
    return jax.devices()[:1]


def test_equal_minima_are_told_apart_and_counted():
    found = multistart(himmelblau, STARTS, (0.0,))
    minima = found.minima()
    order = np.argsort(minima.params[:, 0])
    assert_allclose(minima.params[order], ROOTS, atol=1e-5)
    nearest = np.linalg.norm(np.asarray(found.all.params)[:, None] - ROOTS, axis=2).argmin(axis=1)
    assert_array_equal(minima.count[order], np.bincount(nearest))
    assert found.all.converged.all() and (np.diff(minima.value) >= 0).all()
    assert_array_equal(found.starts, STARTS)
    assert "4 minima" in repr(found)


def test_each_start_ends_as_its_own_solve_and_the_best_is_one_of_them():
    found = multistart(himmelblau, STARTS, (1.0,))
    for i in (0, 50, 51, 202):
        own = jaxlbfgs.run(himmelblau, STARTS[i], (1.0,))
        assert_allclose(found.all.params[i], own.params, rtol=1e-6)
        assert found.all.status[i] == own.status
    winner = int(np.argmin(found.all.value))
    assert found.best.value == found.all.value[winner] and found.best.evaluations == found.all.evaluations[winner]
    assert_array_equal(found.best.params, found.all.params[winner])
    assert_allclose(found.best.grad, jax.grad(himmelblau)(found.best.params, 1.0), atol=1e-9)
    assert len(found.best.params.devices()) == 1
    assert_allclose(jaxlbfgs.run(himmelblau, found.best.state, (0.0,)).params, ROOTS[0], atol=1e-5)


def test_a_bad_start_fails_alone_and_never_wins():
    starts = STARTS.copy()
    starts[[0, 77]] = np.nan
    found = multistart(himmelblau, starts, (1.0,))
    assert_array_equal(np.flatnonzero(~found.all.converged), [0, 77])
    assert found.best.converged and found.minima().count.sum() == len(starts) - 2

    lost = multistart(himmelblau, STARTS, (np.nan,))
    assert lost.best.status == Status.NOT_FINITE and lost.minima().params.shape == (0, 2)


def test_budgets_hold_for_each_solve_and_for_the_best():
    found = multistart(himmelblau, STARTS, (1.0,), max_evaluations=3)
    assert (found.all.evaluations == 3).all() and found.best.status == Status.MAX_EVALUATIONS
    assert not multistart(himmelblau, STARTS, (1.0,), max_evaluations=0).all.evaluations.any()


def test_screening_refines_the_lowest_starts():
    full = multistart(himmelblau, STARTS, (1.0,))
    for screen in (0, 3):
        brief = multistart(himmelblau, STARTS, (1.0,), max_iterations=screen)
        found = multistart(himmelblau, STARTS, (1.0,), refine=5, screen=screen)
        chosen = np.isin(np.arange(len(STARTS)), np.argsort(brief.all.value)[:5])
        assert_array_equal(found.all.converged, chosen)
        assert_allclose(found.all.params, np.where(chosen[:, None], full.all.params, brief.all.params), rtol=1e-6)
        assert found.best.value == found.all.value.min()


@pytest.mark.standard_dtypes
def test_samples_fill_the_bounds_of_a_tree():
    def fun(p):
        return jnp.sum(jnp.cos(3 * p["x"])) + (p["free"] - p["n"]) ** 2, p["x"].sum()

    point = {"x": jnp.zeros(2), "free": 1.5, "n": jnp.int32(2), "name": "kept"}
    bounds = ({"x": [0, 4], "free": 0, "n": None, "name": None}, {"x": [2, 6], "free": None, "n": None, "name": None})
    found = multistart(
        fun, point, bounds=bounds, fixed={"n": True}, samples=8, key=KEY, has_aux=True, devices=one_device()
    )
    assert_array_equal(np.sort(4 * found.starts["x"][:, 0]).astype(int), np.arange(8))
    assert (abs(found.starts["x"][:, 1] - 5) <= 1).all() and (found.starts["free"] == 1.5).all()
    assert_allclose(found.best.params["x"], [np.pi / 3, 5 * np.pi / 3], rtol=1e-6)
    assert_allclose(found.best.aux, 2 * np.pi, rtol=1e-6)
    assert found.minima().params["name"] == "kept" and found.minima().params["n"][0] == 2


def test_samples_are_more_even_than_random_ones_and_follow_the_key():
    points, others = jax.jit(jax.vmap(lambda key: halton(key, 256, 60, float)))(jax.random.split(KEY))
    assert points.min() >= 0 and points.max() < 1 and not np.allclose(points, others)
    assert qmc.discrepancy(points[:, :4]) < qmc.discrepancy(np.random.default_rng(0).random((256, 4))) / 5
    correlations = np.abs(np.corrcoef(points.T)[np.triu_indices(60, 1)])
    assert correlations.mean() < 0.05 and correlations.max() < 0.7  # A plain Halton sequence reaches 0.99.


def test_derivatives_of_the_best_and_of_nothing_else():
    def values(tilt):
        found = multistart(himmelblau, STARTS[:20], (tilt,))
        return jnp.stack([found.best.value, found.all.value.mean()]), found.best.params[0]

    slopes, x = jax.jit(jax.jacrev(values, has_aux=True))(1.0)
    assert_allclose(slopes[0], x, rtol=1e-6)
    assert np.isnan(slopes[1])


def test_under_jit_and_vmap():
    best = jax.jit(jax.vmap(lambda tilt: multistart(himmelblau, STARTS[:20], (tilt,)).best))(jnp.array([0.01, -0.01]))
    assert_allclose(best.params, ROOTS[[0, 3]], atol=1e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_starts_stay_spread_under_jit(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    starts = jax.device_put(STARTS[:20], NamedSharding(mesh, PartitionSpec("a")))
    tilt = jax.device_put(1.0, NamedSharding(mesh, PartitionSpec()))
    lowered = jax.jit(lambda starts, tilt: multistart(himmelblau, starts, (tilt,))).lower(starts, tilt)
    assert "manual_computation" in lowered.as_text()
    found = lowered.compile()(starts, tilt)
    assert_allclose(found.all.params, multistart(himmelblau, STARTS, (1.0,)).all.params[:20], rtol=1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_starts_are_spread_under_set_mesh(kind):
    def wells(x, centre):
        return jnp.sum(jnp.where(x > 0, x - centre, x + centre) ** 2)

    def search(centre):
        return multistart(wells, STARTS[:6], (centre,), precondition=lambda v: jnp.where(v > 0, v, v)).all.params

    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        centre = jnp.ones(2)
        lowered = jax.jit(search).lower(centre)
        assert "manual_computation" in lowered.as_text()
        assert_allclose(abs(lowered.compile()(centre)), 1)
        jax.eval_shape(lambda: multistart(lambda x: wells(x, centre), STARTS))


def test_sharded_data_stay_sharded():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))
    data = jax.device_put(np.arange(8.0), NamedSharding(mesh, PartitionSpec("rows")))
    found = multistart(lambda x, data: jnp.sum((x**2 - data) ** 2), [-1, 1, 3], (data,))
    assert_allclose(found.all.params, np.sqrt(3.5) * np.array([-1, 1, 1]), rtol=1e-6)


def test_an_objective_with_a_mesh_of_its_own():
    def fun(x):
        def part(x, data):
            return jax.lax.psum(jnp.sum((x - data) ** 2), "rows")

        mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
        specs = PartitionSpec(), PartitionSpec("rows")
        return jax.shard_map(part, mesh=mesh, in_specs=specs, out_specs=PartitionSpec())(x, np.arange(8.0))

    assert_allclose(multistart(fun, [-1, 1]).all.params, 3.5)


def test_memory_does_not_grow_with_the_states_of_a_million_starts():
    search = jax.jit(lambda starts: multistart(lambda x: jnp.sum(jnp.cos(x)), starts).all.value)
    starts = jax.ShapeDtypeStruct((10**6, 50), float)
    assert search.lower(starts).compile().memory_analysis().temp_size_in_bytes < 1.5 * starts.size * 8


def test_slow_solves_hold_up_no_others():
    trips = []

    def fun(x):
        jax.debug.callback(lambda: trips.append(None))  # once for all the lanes
        return 1e4 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    starts = np.ones((4000, 2))
    starts[::100] = [-3, 9]  # Any batch of a hundred has a slow solve.
    found = multistart(fun, starts, devices=one_device())
    jax.effects_barrier()
    assert found.all.converged.all() and len(trips) < 6 * found.all.evaluations.max()


def test_progress(capsys):
    multistart(himmelblau, STARTS, (0.0,), progress=True)
    assert "203/203" in capsys.readouterr().err
    search = jax.jit(lambda starts: multistart(himmelblau, starts, progress=True).best.value)
    for _ in range(2):
        search(STARTS[:7]).block_until_ready()
        jax.effects_barrier()
        assert "7/7" in capsys.readouterr().err


def test_ctrl_c_keeps_the_best_so_far(monkeypatch, ctrl_c):
    monkeypatch.setattr("jaxlbfgs._engine.host.session.Pace.learn", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        multistart(himmelblau, STARTS, (1.0,))
    best = jaxlbfgs.interrupted()
    assert best.status == Status.INTERRUPTED and len(best.params.devices()) == 1
    assert_allclose(best.value, min(himmelblau(x, 1.0) for x in STARTS), rtol=1e-12)


@pytest.mark.parametrize(
    ("energy", "bodies", "count", "lowest"),
    [(lennard_jones, 13, 64, -44.326801), (thomson, 12, 16, 49.165253058), (thomson, 50, 16, 1055.182314726)],
)
def test_best_known_energies(energy, bodies, count, lowest):
    found = multistart(energy, np.random.default_rng(0).uniform(-1.2, 1.2, (count, bodies, 3)), devices=one_device())
    assert found.best.converged
    assert_allclose(found.best.value, lowest, rtol=2e-8)
    # Turned copies are one minimum, unless asked otherwise.
    assert found.minima().count[0] == np.isclose(found.all.value, lowest, rtol=2e-8).sum() > 1
    assert found.minima(by="params").count.max() == 1


def test_grouping_allows_for_units_and_for_the_accuracy_of_a_solve():
    x = np.array([[1e6, 1e-6, 0], [1e6 + 1, 1e-6, 1e-9], [1e6, 2e-6, 0], [1e6, 1e-6, 1]])
    ends = Ends(x, np.array([0, 1e-18, 1e-9, 1e-9 + 1e-20]), np.full(x.shape, 1e-10), np.array([0, 1e-18, 0, 0]))
    assert_array_equal(by_params(ends, x, 1e-5), [0, 0, 2, 3])
    assert_array_equal(by_value(ends, 1e-10), [0, 0, 2, 2])


def test_the_error_of_a_large_unknown_hides_no_minimum_of_a_small_one():
    x = np.array([[2e11, 1e-6], [2e11, -1e-6]])
    assert_array_equal(by_params(Ends(x, np.ones(2), 1e-8 * abs(x), np.zeros(2)), x, 1e-5), [0, 1])


def test_the_long_steps_on_a_plateau_hide_no_minimum():
    x, step = np.array([[-1.0], [1], [6], [7], [8]]), np.array([[1e-6], [1e-6], [0.2], [0.2], [0.2]])
    first = by_params(Ends(x, np.array([-1, -1, 0, 0, 0]), step, 1e-5 * step[:, 0]), x, 1e-5)
    assert_array_equal(first, [0, 1, 2, 2, 2])


def test_two_plateaus_at_different_values_are_two_minima():
    x, step = np.array([[0.3, 20], [0.3, 25], [-1, 22], [-1, 30]]), np.tile([1e-4, 3], (4, 1))
    ends = Ends(x, np.array([10, 10, 10.02, 10.02]), step, np.array([1e-6, 1e-6, 1e-6, 1e-3]), measured=True)
    assert_array_equal(by_params(ends, x, 5e-3, 2e-5), [0, 0, 2, 2])


@pytest.mark.x32
def test_the_long_probe_that_ends_a_solve_hides_no_minimum():
    starts = np.random.default_rng(0).normal([0, -1, 1, 1, 1, 1, 1], [1] + [0.01] * 6, (20, 7))
    found = multistart(lambda x: (x[0] ** 2 - 1) ** 2 + rosenbrock(x[1:]), starts, memory=5, devices=one_device())
    assert_allclose(found.all.value, 3.97394, rtol=1e-5)
    assert_allclose(np.sort(found.minima().params[:, 0]), [-1, 1], atol=1e-2)


def test_a_callback_that_cannot_be_mapped():
    def simulated(x):
        return jax.pure_callback(lambda x: (np.sum(np.square(x)), 2 * np.asarray(x)), (x[0], x), x)

    assert multistart(simulated, STARTS[:4], gradient="given", devices=one_device()).all.converged.all()


@pytest.mark.parametrize(
    ("starts", "options", "error", "words"),
    [
        (100, {}, TypeError, "samples=100"),
        (1.0, {}, ValueError, "leading axis"),
        (np.zeros((0, 2)), {}, ValueError, "no start"),
        ({"a": np.zeros(3), "b": np.zeros(4)}, {}, ValueError, r"starts\['b'\] has a leading axis of 4"),
        ([[0, 1], [2]], {}, ValueError, "differ in length"),
        (list(STARTS[:3]), {}, ValueError, r"jnp.stack\(starts\)"),
        (np.zeros(2), {}, IndexError, "runs over the starts"),
        (STARTS, {"key": KEY}, ValueError, "samples"),
        (STARTS[0], {"samples": 4, "bounds": (0, 1)}, TypeError, "key="),
        (STARTS[0], {"samples": 4, "key": KEY}, ValueError, "bounds="),
        (STARTS[0], {"samples": 4, "key": KEY, "bounds": (0, np.inf)}, ValueError, "finite"),
        (STARTS, {"screen": 2}, ValueError, "refine"),
        (STARTS, {"refine": 0}, ValueError, "refine"),
        (STARTS, {"devices": 2}, TypeError, "devices"),
        (STARTS, {"callback": print}, TypeError, "callback"),
    ],
)
def test_misuse(starts, options, error, words):
    with pytest.raises(error, match=words):
        multistart(himmelblau, starts, **options)


def test_starts_from_another_library_are_read_as_an_array():
    class Table:
        def __array__(self, dtype=None, copy=None):
            return np.asarray(STARTS)

    np.testing.assert_array_equal(multistart(himmelblau, Table()).starts, STARTS)
