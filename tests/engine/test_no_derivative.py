"""Where a solve has no derivative, or it was not reached, the user gets NaN or an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlbfgs
from jaxlbfgs import Status
from jaxlbfgs._local.conjugate_gradients import FIRST_REVIEW, Goal, conjugate_gradients
from jaxlbfgs._vectors.vector import Vector, each
from tests.derivatives import START, T, both_modes, jacobians, jit, softened
from tests.problems import quadratic, random_quadratic

LEAST = float(T @ (T - T * np.log(T)))


@jit
def limited(budget, ftol, target):
    """The Jacobians in t and the start of the first unknown, the value, and four fields that have no rule."""

    def solved(t):
        result = jaxlbfgs.run(softened, t[4:], (t[:4],), max_iterations=budget, ftol=ftol, target=target, trace=2)
        x = result.state.result().params
        others = result.grad[0], result.trace.value[0], x[0] - x[1], result.inverse_hessian(T)[0]
        return jnp.array([result.params[0], result.value, *others, result.status.astype(float)])

    value, *both = jacobians(solved, np.hstack([T, START]))
    return value[-1], jnp.stack(both)[:, :-1]


@pytest.mark.parametrize(
    ("options", "expected", "is_solution"),
    [
        ((100, 1e-10, -np.inf), Status.FTOL_REACHED, True),
        ((100, 0.0, LEAST + 1e-10), Status.TARGET_REACHED, True),
        ((100, 0.3, -np.inf), Status.FTOL_REACHED, False),
        ((100, 0.0, LEAST + 0.5), Status.TARGET_REACHED, False),
        ((100, 0.0, 100.0), Status.TARGET_REACHED, False),
        ((2, 0.0, -np.inf), Status.MAX_ITERATIONS, False),
    ],
)
def test_only_a_solution_has_a_derivative(options, expected, is_solution):
    status, both = limited(*options)
    assert status == expected
    for found in np.asarray(both):
        if options[2] == 100:  # No step was taken, so the model is the identity, which does have a derivative.
            found = found[:-1]
        assert np.isnan(found[2:]).all()
        if is_solution:
            assert_allclose(found[:2, :4], [[2, 0, 0, 0], T * (1 - 2 * np.log(T))], atol=1e-3)
            assert_array_equal(found[:2, 4:], 0)
        else:
            assert np.isnan(found).all()


def test_a_masked_failure_does_not_spoil_the_other_lanes():
    def total(t):
        result = jax.vmap(lambda budget: jaxlbfgs.run(softened, START, (t,), max_iterations=budget))(np.array([1, 99]))
        return jnp.where(result.converged, result.params.sum(1), 0).sum()

    assert_allclose(jit(jax.grad(total))(T), 1 / T, rtol=1e-5)


@jit
def flat(curved):
    """The first two unknowns are determined only in their product, or in their sum. The last is not used."""

    def solved(t):
        def combined(x):
            return jnp.where(curved, x[0] * x[1], x[0] + x[1])

        def fun(x):
            return (combined(x) - t[0]) ** 2 + 0.3 * combined(x) ** 2 + (x[2] - t[0] ** 2) ** 2

        result = jaxlbfgs.run(fun, np.array([1.0, 3, 0, 1]) * t[1])
        return jnp.hstack([result.params, combined(result.params), result.value])

    return jacobians(solved, np.array([2.0, 1.0]))[1:]


@pytest.mark.parametrize("curved", [True, False])
def test_a_flat_direction_gives_nan_only_where_it_matters(curved):
    forward, reverse = np.asarray(flat(curved))
    expected = np.array([[np.nan] * 2, [np.nan] * 2, [4, 0], [np.nan] * 2, [1 / 1.3, 0], [1.2 / 1.3, 0]])
    assert_allclose(reverse, expected, rtol=1e-5)
    expected[4] = np.nan  # Forward mode cannot know that the motions of the first two will cancel.
    certain = [0, 1, 3, 4, 5] if curved else slice(None)
    assert_allclose(forward[certain], expected[certain], rtol=1e-5)


@pytest.mark.parametrize(
    ("terms", "start", "expected"),
    [
        ((1, 0, 0), 1.0, [0.5, 0]),
        ((0, 0, 0), 1.0, [np.nan, 0]),
        ((1, 2, 0), 1.1, [np.nan, np.nan]),
        ((1, 2, 1e-10), 1.1, [1e-10 / 2, 0]),
    ],
    ids=["regular", "degenerate", "kink", "narrow valley"],
)
def test_points_without_curvature(terms, start, expected):
    assert_allclose(
        one_unknown()(np.array(terms, float), start), expected, rtol=1e-3, atol=1e-2 * (terms[2] == 0) + 1e-12
    )


@functools.cache
def one_unknown():
    def solved(t, terms, start):
        def fun(x):
            kink = jnp.where(terms[2] > 0, jnp.sqrt(x**2 + jnp.where(terms[2] > 0, terms[2], 1) ** 2), abs(x))
            return terms[0] * x**2 + x**4 + terms[1] * kink - t * x

        result = jaxlbfgs.run(fun, start)
        return jnp.array([result.params, result.value])

    return jit(functools.partial(jax.jacrev(solved), 0.0))


@pytest.mark.x32
def test_float32_tells_a_kink_beside_strong_curvature_from_rounding_at_an_answer_of_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))

    def solved(t, y, penalty):
        result = jaxlbfgs.run(lambda w: jnp.sum((t * y - X @ w) ** 2) + penalty * abs(w).sum(), np.zeros(3))
        return result.value, abs(result.params).min() < 1e-5

    slopes = jit(jax.vmap(jax.grad(solved, has_aux=True), (None, 0, None)))
    y = rng.normal(X[:, 1], size=(30, 40))
    found, at_zero = slopes(1.0, y, 10.0)
    assert at_zero.sum() > 10 and np.isnan(found[at_zero]).all()
    assert np.isfinite(slopes(1.0, y - y @ X @ np.linalg.pinv(X), 0.0)[0]).mean() > 0.9  # A few solves fail.


@pytest.mark.x32
def test_a_narrow_line_far_from_zero_is_no_kink():
    wavelengths = 6563 + np.linspace(-15, 15, 120)
    flux = 800 * np.exp(-(((wavelengths - 6563.3) / 1.4) ** 2) / 2) + np.random.default_rng(0).normal(120, 10, 120)

    def misfit(p, shift):
        return jnp.sum((p[0] * jnp.exp(-(((wavelengths + shift - p[1]) / p[2]) ** 2) / 2) + p[3] - flux) ** 2) / 200

    def centre(shift):
        result = jaxlbfgs.run(misfit, np.array([500.0, 6562, 2, 0]), (shift,))
        return result.params[1], result

    slope, result = jit(jax.grad(centre, has_aux=True))(0.0)
    assert_allclose(slope, 1, rtol=1e-3)
    assert_allclose(jaxlbfgs.covariance(misfit, result, (0.0,)).standard_errors()[1], 0.008, rtol=0.05)


def test_a_linear_solve_that_does_not_converge():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0]

    def total(t, decades):
        root = basis * 10 ** (-decades / 2 * jnp.linspace(0, 1, 200))[None, :]
        return jaxlbfgs.run(lambda x: jnp.sum((x @ root) ** 2) / 2 - t * x.sum(), np.zeros(200), memory=3).params.sum()

    slope = jit(jax.grad(total))
    assert_allclose(slope(0.0, 4.0), basis.sum(0) ** 2 @ np.logspace(0, 4, 200))
    assert np.isnan(slope(0.0, 14.0))


def test_a_budget_that_ends_the_solve_at_the_answer_leaves_the_derivative():
    matrix, centre = random_quadratic(0, 40, 10)

    def total(ridge, budget):
        result = jaxlbfgs.run(
            lambda x: quadratic(x, matrix, centre) + ridge * x @ x / 2, 0 * centre, max_iterations=budget
        )
        return jnp.array([result.params.sum(), result.value]), result.status

    slopes, inverse = jit(jax.jacrev(total, has_aux=True)), np.linalg.inv(matrix + np.eye(40))
    x, (found, status) = inverse @ matrix @ centre, slopes(1.0, 12)
    assert status == Status.MAX_ITERATIONS
    assert_allclose(found, [-np.sum(inverse @ x), x @ x / 2], rtol=1e-3)
    assert np.isnan(slopes(1.0, 2)[0]).all()


def test_a_fit_in_calendar_years_has_the_derivative_of_the_pseudo_inverse():
    years = np.arange(2000.0, 2021)
    design, y = np.vander(years, 3), 100 + 0.1 * (years - 2010) ** 2 + np.sin(years) + years - 2010
    norms = np.linalg.norm(design, axis=0)
    for found in both_modes(lambda y: jaxlbfgs.run(lambda w: jnp.sum((design @ w - y) ** 2), np.zeros(3)).params, y):
        assert_allclose(found, np.linalg.pinv(design / norms) / norms[:, None], rtol=1e-3)


def test_a_maximum_that_meets_gtol_has_no_derivative():
    assert np.isnan(jit(jax.grad(lambda t: jaxlbfgs.run(lambda x: jnp.cos(x - t), 0.0, gtol=1e-6).params))(0.0))


def test_a_symmetric_start_gives_the_derivative_of_a_minimum():
    def first(a):
        return jaxlbfgs.run(lambda x: (x[0] - a * (1 + x[1] ** 2)) ** 2 + (x[1] ** 2 - 1) ** 2, np.zeros(2)).params[0]

    assert_allclose(jit(jax.grad(first))(1.0), 2, rtol=1e-6)


@pytest.mark.x32
def test_a_small_kink_far_from_zero():
    def solved(a, start):
        return jaxlbfgs.run(lambda x: (x - a) ** 2 + 0.1 * abs(x - 1000), start).params

    slopes = jit(jax.vmap(jax.grad(solved)))
    starts = np.linspace(0, 2000, 20)
    assert np.isnan(slopes(1000 + np.linspace(-0.025, 0.025, 20), starts)).all()
    assert_allclose(slopes(1000 + np.linspace(0.06, 3, 20), starts), 1, rtol=1e-5)


@pytest.mark.x32
def test_float32_resolves_nearly_collinear_columns_and_refuses_collinear_ones():
    def first(y, design):
        return jaxlbfgs.run(lambda w: jnp.sum((design @ w - y) ** 2), np.zeros(3)).params[0]

    slope, rng = jit(jax.grad(first)), np.random.default_rng(0)
    for y, a, b, c in rng.normal(size=(10, 4, 30)).astype(np.float32):
        design = np.column_stack([a, a + 1e-3 * b, 100 * c])
        exact = np.linalg.pinv(design.astype(float))[0]
        assert_allclose(slope(y, design), exact, atol=0.01 * abs(exact).max())
        assert np.isnan(slope(y, np.column_stack([a, 3 * a, c]))).all()


@pytest.mark.x32
def test_an_ill_conditioned_prediction_in_float32_has_the_right_derivative_or_none():
    """Its share in the softest direction is tiny, and yet that direction carries much of the derivative."""

    def predicted(y, design):
        return design[0] @ jaxlbfgs.run(lambda w: jnp.sum((design @ w - y) ** 2), np.zeros(6)).params

    slopes, rng = jit(jax.vmap(jax.grad(predicted))), np.random.default_rng(0)
    for condition in (1e7, 1e8, 1e10, 1e12):
        left, right = (np.linalg.qr(rng.normal(size=(50, rows, 6)))[0] for rows in (30, 6))
        design = ((left * np.geomspace(1, condition**-0.5, 6)) @ right).astype(np.float32)
        y = np.matvec(design, rng.normal(size=(50, 6))) + 0.01 * rng.normal(size=(50, 30))
        exact = np.vecmat(design[:, 0], np.linalg.pinv(design.astype(float)))
        errors = np.linalg.norm(np.asarray(slopes(y, design)) - exact, axis=1) / np.linalg.norm(exact, axis=1)
        assert not (errors > 0.01).any()
        assert condition > 1e7 or np.isfinite(errors).all()


@pytest.mark.x32
def test_a_kink_in_a_soft_unknown_beside_stiff_ones():
    def soft(t, design, y, stiffness, weight):
        def fun(x):
            return stiffness * jnp.sum((design @ x[:3] - y) ** 2) + (x[3] - t) ** 2 + weight * abs(x[3] - 1)

        return jaxlbfgs.run(fun, np.zeros(4)).params[3]

    slopes, rng = jit(jax.vmap(jax.grad(soft), (0, 0, 0, None, None))), np.random.default_rng(0)
    design, t = rng.normal(size=(30, 10, 3)), rng.uniform(0.9, 1.1, 30)
    y = np.matvec(design, rng.normal(size=(30, 3))) + 1e-3 * rng.normal(size=(30, 10))
    for stiffness in (1.0, 1e2, 1e4):
        assert np.isnan(slopes(t, design, y, stiffness, 0.5)).all()
        assert_allclose(slopes(t, design, y, stiffness, 0.0), 1, rtol=1e-3)


def test_a_slow_linear_solve_goes_on_and_a_stagnant_one_gives_up():
    ones, b = np.ones(3000), np.random.default_rng(0).normal(size=3000)

    @jit
    def solve(coupling, diagonal, b):
        def product(v):
            return each(lambda v: diagonal * v - coupling * jnp.diff(v, 2, prepend=0.0, append=0.0), v)

        return conjugate_gradients(product, Vector([ones]), Vector([b]), Goal(1e-8, 60_000))

    slow = solve(1.0, 0 * ones, b)  # On a chain the residual hardly falls until the ends have met.
    assert slow.converged and slow.progress.iterations > 2 * FIRST_REVIEW
    assert_allclose(-np.diff(slow.best.ravel(), 2, prepend=0, append=0), b, atol=1e-6)
    hopeless = solve(0.0, np.logspace(0, -14, 3000), b * np.logspace(0, -7, 3000))
    assert hopeless.stuck and hopeless.progress.iterations <= 8 * FIRST_REVIEW


def test_step_and_tell_refuse():
    state = jax.eval_shape(jaxlbfgs.init, START)
    with pytest.raises(TypeError, match=r"run\(fun, state"):
        jax.eval_shape(jax.jacfwd(lambda t, state: jaxlbfgs.ask(jaxlbfgs.step(softened, state, (t,)))), T, state)
    with pytest.raises(TypeError, match=r"run\(fun, state"):
        jax.eval_shape(jax.grad(jax.jit(lambda t, state: jaxlbfgs.ask(jaxlbfgs.tell(state, 1.0, t))[0])), T, state)
