"""Inputs on which a guess from the descent goes wrong, and the check has to measure: flat directions, odd units,
saddles, kinks, noise, and no minimum at all.

The solves go through `ask` and `tell`, so that problems of one size share a compiled solver.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxlbfgs
from jaxlbfgs import Status, init, multistart, run, step
from tests.problems import drive

f32 = pytest.mark.x32
rng = np.random.default_rng


@pytest.fixture(params=["lbfgs", "bfgs"])
def method(request):
    return request.param


@pytest.fixture
def solve(method):
    def solve(fun, start, *args, **options):
        both = jax.jit(jax.value_and_grad(fun))
        return drive(lambda x: both(x, *args), init(np.asarray(start, float), method=method, **options))[0]

    return solve


def lsq(w, A, y):
    return jnp.sum((A @ w - y) ** 2)


def least_squares(A, y):
    """The lowest value, in float64 and from an orthogonal basis."""
    basis = np.linalg.qr(np.float64(A) / np.linalg.norm(np.float64(A), axis=0))[0]
    return np.sum((y - basis @ (basis.T @ y)) ** 2)


def assert_minimum(result, value, rtol=1e-6):
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.value, value, rtol=rtol, atol=1e-12)


def assert_minimum_or_failure(result, value, rtol=1e-3):
    assert not result.converged or abs(result.value - value) <= rtol * abs(value), result.message


YEARS = np.arange(2000.0, 2021.0)


def test_quadratic_in_calendar_years(solve):
    A, trend = np.vander(YEARS, 3), 100 + 0.1 * (YEARS - 2010) ** 2 + YEARS - 2010
    assert least_squares(A, trend + np.sin(YEARS)) == pytest.approx(9.878, abs=1e-3)
    for noise in [np.sin(YEARS), *rng(0).normal(size=(10, 21))]:
        assert_minimum(solve(lsq, np.zeros(3), A, trend + noise), least_squares(A, trend + noise))


@f32
def test_logistic_fits_on_a_year_and_its_square(solve):
    def loss(w, A, y):
        return jnp.mean(jax.nn.softplus(A @ w) - y * (A @ w))

    for draw in map(rng, range(12)):
        years = draw.choice(YEARS, 300)
        centred = np.vander((years - 2010) / 10, 3)
        y, w = 1.0 * (draw.random(300) < expit(centred @ draw.normal(size=3))), np.zeros(3)
        for _ in range(20):  # Newton's method
            p = expit(centred @ w)
            w -= np.linalg.solve(centred.T * (p * (1 - p)) @ centred, centred.T @ (p - y))
        lowest = np.mean(np.logaddexp(0, centred @ w) - y * (centred @ w))
        assert_minimum_or_failure(solve(loss, np.zeros(3), np.vander(years, 3), y), lowest)


@f32
def test_mixed_units(solve):
    assert_minimum(solve(lambda x: (1e5 * x[0] - 1) ** 2 + (x[1] / 1e5 - 3) ** 2 + 1, [1, 1]), 1)


def test_one_odd_column_among_many(solve):
    A, y = rng(0).normal(size=(2200, 1100)), rng(1).normal(size=2200)
    y += 2 * A[:, 7]
    A[:, 7] *= 1e-9
    assert_minimum(solve(lsq, np.zeros(1100), jnp.asarray(A), y), least_squares(A, y))


def test_units_are_found_without_scale():
    X, units = rng(0).normal(size=(3000, 1100)), 10 ** rng(1).uniform(-4, 4, 1100)
    y = X @ rng(2).normal(size=1100) / 30 + rng(3).normal(size=3000)
    both = jax.jit(jax.value_and_grad(lsq))
    even, mixed = (
        drive(lambda w, A=A: both(w, A, y), init(np.zeros(1100)))[0] for A in map(jnp.asarray, (X, X * units))
    )
    assert_minimum(mixed, even.value)
    assert mixed.evaluations <= 3 * even.evaluations


@f32
@pytest.mark.parametrize("scale", [None, np.array([1e4, 1e-10, 100, 1e10])], ids=["unscaled", "scaled"])
def test_si_units(solve, scale):
    x, truth = np.linspace(-4e-9, 4e-9, 400), np.array([3e4, 1e-10, 400, 1.2e10])

    def line(p):
        return p[0] * jnp.exp(-((x / p[1]) ** 2) / 2) + p[2] + p[3] * x

    y = line(truth) + rng(0).normal(size=400)
    result = solve(lambda p: jnp.sum((line(p) - y) ** 2), [2e4, 1.5e-10, 300, 0], scale=scale)
    assert result.status == Status.CONVERGED, result.message
    assert_allclose(result.params, truth, rtol=1e-2)
    assert result.evaluations < (100 if scale is None else 45)


@pytest.mark.parametrize("decades", [pytest.param(30, marks=f32), 250])
def test_scale_spans_the_range_of_the_dtype(solve, decades):
    scale = 10.0 ** np.array([-decades, 0, decades, 1])
    result = solve(
        lambda x: jnp.sum(jnp.cosh(x / scale - 2)) + (x[0] / scale[0] - x[2] / scale[2]) ** 2, 0 * scale, scale=scale
    )
    assert_minimum(result, 4)
    assert_allclose(result.params, 2 * scale, rtol=1e-3)


def allocation(x):
    return -jnp.sum(0.5 ** np.arange(8) * jnp.log(x)) + 1e5 * (jnp.sum(x) - 2000) ** 2


@f32
def test_stiff_penalty(solve):
    assert_minimum_or_failure(solve(allocation, np.full(8, 10), bounds=(0, None)), -12.432)


@pytest.mark.parametrize("constant", [0, 7.0, 11.0])
def test_value_that_passes_through_zero(solve, constant):
    weights = 0.5 ** np.arange(8)
    lowest = -weights @ np.log(2000 * weights / weights.sum()) + constant
    assert_minimum(solve(lambda x: allocation(x) + constant, np.full(8, 10), bounds=(0, None)), lowest)


TIMES = np.linspace(0, 5, 60)


def two_decays(p):
    model = p[0] * jnp.exp(-p[1] * TIMES) + p[2] * jnp.exp(-p[3] * TIMES)
    return jnp.sum((model - 2 * np.exp(-0.3 * TIMES) - 3 * np.exp(-3 * TIMES)) ** 2)


def test_symmetric_start(solve):
    assert_minimum(solve(two_decays, np.ones(4)), 0)


@pytest.mark.parametrize("precision", [None, pytest.param(None, marks=f32)], ids=["float64", "float32"])
@pytest.mark.parametrize(
    ("fun", "lowest"),
    [
        (lambda x: jnp.cos(x).sum(), -2),
        (lambda x: jnp.cos(x / 1e4).sum() - 2, -4),
        (lambda x: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, -0.25),
        (lambda x: x[0] ** 2 + x[1] ** 3 + x[1] ** 4 + 1, 1 - 27 / 256),
    ],
    ids=["maximum", "wide maximum of zero", "saddle of zero", "inflection"],
)
def test_stationary_start(solve, fun, lowest, precision):
    assert_minimum(solve(fun, [0, 0]), lowest, rtol=1e-5)


def test_maximum_on_a_bound(solve):
    result = solve(lambda x: jnp.cos(x).sum(), np.zeros(8), bounds=(0, None))
    assert_minimum(result, -8)


def network(w):
    """16 weights fit a curve."""
    t = TIMES / 2.5 - 1
    hidden = jnp.tanh(jnp.outer(t, w[:5]) + w[None, 5:10])
    return jnp.mean((hidden @ w[10:15] + w[15] - np.sin(3 * t) - 0.1 * rng(0).normal(size=60)) ** 2)


def test_network_from_zeros(solve):
    assert solve(network, np.zeros(16), max_evaluations=300).value < 0.02


def test_minima_are_no_saddles(method):
    starts = np.array([[0.0, 0], [1, 0], [0, 1], [2, -1]])
    found = multistart(lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, starts, method=method)
    assert_allclose(found.minima().value, 0, atol=1e-12)


SITES = np.array(list(itertools.product(range(4), repeat=3)))


def rock_salt(x):
    charge, (i, j) = 2.0 * (-1) ** SITES.sum(1), np.triu_indices(64, 1)
    r = jnp.linalg.norm(x.reshape(64, 3)[i] - x.reshape(64, 3)[j], axis=1)
    unlike, anions = charge[i] != charge[j], (charge[i] < 0) & (charge[j] < 0)
    repulsion = jnp.where(unlike, 1428.5 * jnp.exp(-r / 0.2945), 0)
    repulsion += jnp.where(anions, 22764 * jnp.exp(-r / 0.149) - 27.88 / r**6, 0)
    return jnp.sum(14.399645 * charge[i] * charge[j] / r + repulsion)


def test_a_crystal_stays_in_its_basin(solve):
    for seed, origin in zip(range(20, 32), itertools.cycle([0, -3.15, 1e4])):
        start = 2.1 * SITES + 0.05 * rng(seed).normal(size=(64, 3)) + origin
        assert_minimum(solve(rock_salt, start.ravel()), -1279.053)


def test_a_collapsing_crystal_is_no_success(solve):
    start = 2.1 * SITES + 0.05 * rng(22).normal(size=(64, 3))
    start[1] = start[4] + 0.3  # two anions, inside the barrier
    result = solve(rock_salt, start.ravel())
    assert result.status == Status.DIVERGED and "unbounded" in result.message


@pytest.mark.parametrize("scaled", [False, True])
def test_the_nearest_valley(solve, scaled):
    def ripples(x, origin, unit):
        phase = (x - origin) / unit
        return jnp.sum(1 - jnp.cos(phase) + 1e-3 * phase**2)

    for draw in map(rng, range(30)):
        unit = 10 ** draw.uniform(-3, 3, 4) if scaled else np.full(4, 10 ** draw.uniform(-3, 3))
        origin, valley = unit * draw.choice([0, 10, 1e3]) * draw.normal(size=4), 2 * np.pi * draw.integers(-3, 4, 4)
        start = origin + unit * (valley + draw.uniform(-1.5, 1.5, 4))
        result = solve(ripples, start, origin, unit, scale=unit if scaled else None)
        assert result.converged, result.message
        assert_allclose((result.params - origin) / unit, valley, atol=0.1)


@pytest.mark.parametrize("precision", [None, pytest.param(None, marks=f32)], ids=["float64", "float32"])
def test_spread_that_goes_to_zero(solve, precision):
    def equal_data(p):
        return jnp.log(p[1]) + (2.5 - p[0]) ** 2 / (2 * p[1] ** 2)

    def hierarchy(p):
        groups, mean, log_spread = p[:6], p[6], p[7]
        prior = 6 * log_spread + jnp.sum((groups - mean) ** 2) * jnp.exp(-2 * log_spread) / 2
        return prior + jnp.sum((groups - 3 - 0.1 * np.arange(6)) ** 2) / 2

    for result in (
        solve(equal_data, [1, 1], bounds=(np.array([-np.inf, 0]), None)),
        solve(hierarchy, np.zeros(8)),
    ):
        assert not result.converged and "unbounded" in result.message


@f32
@pytest.mark.parametrize("l1", [None, 0.5])
def test_warm_start_with_a_model_in_other_units(method, l1):
    draw, both = rng(4), jax.jit(jax.value_and_grad(lsq))
    A, y = draw.normal(size=(100, 50)), draw.normal(size=100)
    scaled, first = A * 10 ** draw.uniform(-4, 4, 50), init(np.zeros(50), method=method, l1=l1)
    cold, other = drive(lambda w: both(w, A, y), first)[0], drive(lambda w: both(w, scaled, y), first)[0]
    assert l1 or cold.value == pytest.approx(47.27, abs=0.01)
    for state in (init(other.state), init(cold.params * (1 + 0.05 * draw.normal(size=50)), method=method, l1=l1)):
        assert_minimum(drive(lambda w: both(w, A, y), state)[0], cold.value, rtol=1e-4)


def test_step_on_a_finished_state(method):
    def fun(x, centre):
        return jnp.sum(jnp.cosh(x - centre))

    def finish(state, centre):
        while not (state := step(fun, state, (centre,))).done:
            pass
        return state

    done = finish(init(np.zeros(2), method=method), 1.0)
    jax.tree.map(assert_array_equal, step(fun, done, (1.0,)), done)
    assert_minimum(result := finish(done, 3.0).result(), 2)
    assert_allclose(result.params, 3)


@pytest.mark.standard_dtypes
def test_singular_preconditioner(solve):
    result = solve(lambda x: jnp.sum((x - 1) ** 2), [0, 0], precondition=lambda v: v * np.array([1, 0]))
    assert result.value < 1e-12 if result.converged else "precondition" in result.message


def test_kinks_end_the_solve_soon_after_progress_ends(solve):
    X, y = rng(0).normal(size=(200, 3)), rng(1).normal(size=200)

    def relu_network(w):
        hidden = jax.nn.relu(X @ w[:30].reshape(3, 10) + w[None, 30:40])
        return jnp.mean((hidden @ w[40:] - np.sin(2 * X[:, 0]) * X[:, 1] - 0.3 * y) ** 2)

    result = solve(relu_network, 0.5 * rng(2).normal(size=50), trace=20_000)
    assert "kink" in result.message and "check_gradient" not in result.message
    close = np.argmax(result.trace.value <= 1.01 * result.value)
    assert result.evaluations <= 3 * result.trace.evaluations[close] + 800


def test_an_abs_prior_is_told_to_use_l1(solve):
    A, y = rng(0).normal(size=(30, 8)), rng(1).normal(size=30)
    result = solve(lambda w: lsq(w, A, y) + 8 * jnp.abs(w).sum(), np.ones(8))
    assert result.status == Status.LINE_SEARCH_FAILED and "l1=" in result.message


@f32
def test_a_noisy_gaussian_process_is_told_to_use_float64(solve):
    def evidence(p):
        kernel = jnp.exp(p[0] - (TIMES[:, None] - TIMES[None, :]) ** 2 * jnp.exp(-2 * p[1]) / 2) + 4e-6 * np.eye(60)
        root = jnp.linalg.cholesky(kernel)
        white = jax.scipy.linalg.solve_triangular(root, np.sin(TIMES) + 2e-3 * rng(0).normal(size=60), lower=True)
        return white @ white / 2 + jnp.log(jnp.diag(root)).sum()

    result = solve(evidence, [-2, -1])
    assert result.status == Status.PRECISION_LIMIT and "float64" in result.message


def test_a_wrong_gradient_that_vanishes_is_no_success(method):
    def wrong(x):
        return np.sum((np.asarray(x) - 1) ** 2) + 1, 2 * (np.asarray(x) - 0.97)

    result = drive(wrong, init(np.array([-1.0, -2.0]), method=method))[0]
    assert result.status == Status.LINE_SEARCH_FAILED and "disagrees with the values" in result.message


def test_a_plateau_is_named(method):
    def fun(p):
        return (p["used"] - 1) ** 2 + 1 + jnp.exp(-p["saturated"]) + p["partly"][0] ** 2 + 0 * p["unused"]

    start = {"used": 0.0, "saturated": 60.0, "unused": 1.0, "partly": np.ones(3)}
    result = drive(jax.jit(jax.value_and_grad(fun)), init(start, method=method))[0]
    assert_minimum(result, 1)
    assert "2 of the 3 entries of params['partly'], params['saturated'], params['unused']." in result.message


@pytest.mark.parametrize("precision", [None, pytest.param(None, marks=f32)], ids=["float64", "float32"])
def test_max_step_caps_every_evaluation(method, precision):
    def fun(p):
        return jnp.sum(jnp.abs(p["z"] - (3 + 4j)) ** 2) + jnp.sum(jnp.cos(p["x"])) + (p["free"] - 1e3) ** 2

    both, caps = jax.jit(jax.value_and_grad(fun)), {"z": 0.02, "x": np.array([0.5, 1e-2])}
    state, longest = init({"z": 0j, "x": np.zeros(2), "free": 0.0}, method=method, max_step=caps), 0
    while not state.done:
        here, trial = state.result().params, jaxlbfgs.ask(state)
        for name, cap in caps.items():
            assert (np.abs(trial[name] - here[name]) <= cap).all()
        state, longest = jaxlbfgs.tell(state, *both(trial)), max(longest, abs(trial["free"] - here["free"]))
    assert_minimum(state.result(), -2)
    assert longest > 1


def test_max_step_must_be_positive():
    with pytest.raises(ValueError, match=r"max_step.*positive.*params\['b'\]"):
        run(lambda p: p["a"] ** 2 + p["b"] ** 2, {"a": 1.0, "b": 1.0}, max_step={"b": 0})
    assert jax.jit(lambda most: init(1.0, max_step=most).result().status)(-1.0) == Status.INVALID_INPUT


@f32
def test_a_symmetry_of_scale_is_neither_a_failure_nor_a_way_to_infinity(solve):
    def quotient(x, A):
        return -jnp.sum((A @ x) ** 2) / (x @ x)

    matrices = [rng(seed).normal(size=(30, 12)) for seed in range(6)]
    results = [solve(quotient, np.ones(12), A) for A in matrices]
    assert_allclose([result.value for result in results], -(np.linalg.norm(matrices, 2, axis=(1, 2)) ** 2), rtol=1e-4)
    assert sum(bool(result.converged) for result in results) >= 5
    assert all(np.abs(result.params).max() < 1e4 for result in results)


@f32
def test_a_flat_cluster_folds_up_in_spite_of_its_six_symmetries(solve):
    def energy(x):
        atoms, (i, j) = x.reshape(4, 3), np.triu_indices(4, 1)
        inverse = jnp.sum((atoms[i] - atoms[j]) ** 2, -1) ** -3
        return 4 * jnp.sum(inverse**2 - inverse)

    for seed in (1, 26, 27):
        square = 1.1 * np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) + 0.05 * rng(seed).normal(size=(4, 2))
        assert_minimum(solve(energy, np.c_[square, np.zeros(4)].ravel()), -6, rtol=1e-4)


@f32
def test_the_symmetries_of_a_factorisation_are_no_ill_conditioning(solve):
    def misfit(x, M):
        return jnp.sum((x[:30].reshape(10, 3) @ x[30:].reshape(3, 10) - M) ** 2)

    for seed in range(4):
        M = rng(seed).normal(size=(10, 10))
        assert_minimum(solve(misfit, rng(9).normal(size=60), M), np.sum(np.linalg.svd(M)[1][3:] ** 2), rtol=1e-4)


def test_a_narrow_way_out_of_a_corner_is_found(solve):
    def misfit(x, M):
        return jnp.sum((x[:6].reshape(3, 2) @ x[6:].reshape(2, 3) - M) ** 2)

    for entry in range(9):
        M = np.where(np.arange(9) == entry, 1.0, -0.5).reshape(3, 3)
        assert_minimum(solve(misfit, np.zeros(12), M, bounds=(0, None)), 2, rtol=1e-5)
