"""Derivatives of a solve, against closed forms and finite differences."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxlbfgs
from jaxlbfgs import Status
from tests.derivatives import START, T, both_modes, jit, softened

RNG = np.random.default_rng(0)
A, Y = RNG.normal(size=(12, 4)), RNG.normal(size=12)


def squares(x, y=Y):
    return jnp.sum((A @ x - y) ** 2) / 2


def ridge(x, weights, y=Y):
    return squares(x, y) + weights @ x**2 / 2


def ridge_solution(weights, y=Y):
    return jnp.linalg.solve(A.T @ A + jnp.diag(weights), A.T @ y)


def assert_same_jacobian(solved, exact, t, atol=1e-6):
    """`exact` is differenced, so JAX's rules play no part in the reference."""
    expected = np.transpose([(exact(t + step) - exact(t - step)) / 2e-5 for step in 1e-5 * np.eye(len(t))])
    for found in both_modes(solved, t):
        assert_allclose(found, expected, atol=atol, equal_nan=False)


def test_ridge_in_arguments_and_closed_over_values():
    def solved(t):
        def fun(x, weights):
            return ridge(x, weights, t[4:]), {"fit": A @ x * weights[0], "count": jnp.sum(x > 0)}

        result = jaxlbfgs.run(fun, START, (t[:4],), has_aux=True, gtol=1e-10)
        return jnp.hstack([result.params, result.value, result.aux["fit"]])

    def exact(t):
        x = ridge_solution(t[:4], t[4:])
        return np.hstack([x, ridge(x, t[:4], t[4:]), A @ x * t[0]])

    assert_same_jacobian(solved, exact, np.hstack([T, Y]), atol=1e-8)


def test_lasso_in_its_weights_and_data():
    def solved(t):
        result = jaxlbfgs.run(squares, START, (t[4:],), l1=t[:4], method="lbfgs")
        return jnp.append(result.params, result.value)

    def exact(t):
        weights, y, x, support = t[:4], t[4:], np.zeros(4), [0, 2, 3]
        B = A[:, support]
        signs = np.sign(np.linalg.lstsq(B, y)[0])
        x[support] = np.linalg.solve(B.T @ B, B.T @ y - weights[support] * signs)
        assert (np.sign(x[support]) == signs).all() and abs(A[:, 1] @ (A @ x - y)) < weights[1]
        return np.append(x, np.sum((A @ x - y) ** 2) / 2 + weights @ abs(x))

    assert_same_jacobian(solved, exact, np.hstack([0.1, 9, 0.2, 0.1, Y + A @ [1, 0, -1, 1]]))


def test_quadratic_in_a_box_in_its_bounds():
    def solved(t):
        result = jaxlbfgs.run(squares, START, (t[8:],), bounds=(t[:4], t[4:8]), method="sr1")
        return jnp.append(result.params, result.value)

    def exact(t):
        x, y = np.array([t[0], t[5], 0, t[7]]), t[8:]  # The last presses upward.
        x[2] = A[:, 2] @ (y - A @ x) / (A[:, 2] @ A[:, 2])
        return np.append(x, np.sum((A @ x - y) ** 2) / 2)

    lower, upper = [1, -9, -9, -2], [9, -1, 9, -2]  # held below, held above, free, and fixed
    assert_same_jacobian(solved, exact, np.hstack([lower, upper, Y]))


def test_at_a_bound_under_vmap_with_one_failed_lane():
    def solved(t, upper, start):
        return jaxlbfgs.run(lambda p: (p - 1 - t) ** 2 / 2, start, bounds=(0, upper), gtol=1e-5).params

    t, start = np.array([0.5, 12, 12, np.nan]), np.array([0, 0, 10 - 1e-7, 0])  # The third stops short of its bound.
    by_t, by_upper = jit(jax.vmap(jax.grad(solved, (0, 1)), (0, None, 0)))(t, 10.0, start)
    assert_allclose(by_t, [1, 0, 0, np.nan])
    assert_allclose(by_upper, [0, 1, 1, np.nan])


def test_an_infinite_slope_at_a_bound_does_not_spoil_the_other_unknowns():
    def solved(t):  # The first ends at zero, and the second at 4 for t = 1.
        return jaxlbfgs.run(
            lambda x: jnp.sum((x - np.array([-1, 4.25])) ** 2 / 2 + t * jnp.sqrt(x)), T[2:], bounds=(0, None)
        ).params

    assert_allclose(both_modes(solved, 1.0), [[[0], [-8 / 31]]] * 2, rtol=1e-5)


def test_closure_to_second_order_in_both_modes():
    @jax.jit
    def solved(t):
        return jaxlbfgs.run(lambda z: (6 - t * z) ** 2 / 2, 5.0).params

    def derivatives(t):
        return *jax.value_and_grad(jax.grad(solved))(t), jax.jacfwd(jax.jacfwd(solved))(t)

    assert_allclose(jit(derivatives)(2.0), [-1.5, 1.5, 1.5], rtol=1e-6)


def test_hessians_against_finite_differences():
    def outputs(t):
        def fun(x):
            return squares(x) + t[0] * jnp.sum(jnp.cosh(x - t[1])), jnp.sin(x) @ x * t[0]

        result = jaxlbfgs.run(fun, START, bounds=(None, t[2]), l1=t[3], has_aux=True, gtol=1e-12)
        return jnp.array([result.params @ T, result.value, result.aux])

    t, h = np.array([2.0, 0.7, 0.2, 0.3]), 1e-3
    steps = h * np.eye(4)
    points = [[[t + a * u + b * v for v in steps] for u in steps] for a in (1, -1) for b in (1, -1)]
    pp, pm, mp, mm = np.reshape(list(map(jit(outputs), np.reshape(points, (-1, 4)))), (4, 4, 4, 3))
    expected = np.moveaxis(pp - pm - mp + mm, -1, 0) / (4 * h * h)
    assert abs(np.diag(expected[1])).min() > 1e-2  # The bound and the penalty both act.
    assert_allclose(jit(jax.hessian(outputs))(t), expected, atol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.standard_dtypes
def test_mixed_and_complex_leaves_of_which_only_some_vary(dtype):
    def solved(c):
        def fun(p):
            return jnp.abs(p["z"] * (1 + 2j) - c) ** 2 + jnp.sum((p["narrow"] - 1) ** 2)

        z = jaxlbfgs.run(fun, {"z": 0j, "narrow": np.zeros(2, dtype), "count": np.arange(2)}).params["z"]
        return (z**3).imag

    def slope_and_curvature(function):
        both = jit(jax.value_and_grad(lambda c: jax.grad(function)(c).real))
        return [both(c) for c in (1 - 3j) * np.exp(1j * np.arange(10))]  # Each leaves another residual of rounding.

    assert_allclose(slope_and_curvature(solved), slope_and_curvature(lambda c: ((c / (1 + 2j)) ** 3).imag), atol=1e-3)


@pytest.mark.standard_dtypes
def test_complex_residuals_that_are_exactly_zero():
    """JAX gives `abs(r) ** 2` no curvature there. Here that is one residual of three, and then all."""

    def solved(t, data):
        def fun(z):
            return jnp.sum(jnp.abs(z - data - t * np.array([1, 0, 0])) ** 2)

        return jaxlbfgs.run(fun, 1j).params.real

    data = 1j + np.array([[0, 1, -1], [0, 0, 0]])
    assert_allclose(jit(jax.vmap(jax.grad(solved), (None, 0)))(0.0, data), 1 / 3)


@jax.custom_vjp
def reverse_only_exp(x):
    return jnp.exp(x)


reverse_only_exp.defvjp(lambda x: (reverse_only_exp(x),) * 2, lambda y, cotangent: (y * cotangent,))


def host_exp(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential")


@jax.custom_vjp
def once_differentiable_exp(x):
    return host_exp(x)


once_differentiable_exp.defvjp(lambda x: (host_exp(x),) * 2, lambda y, cotangent: (y * cotangent,))


def looped(x, t):
    """`softened`, behind a loop that reverse mode cannot pass."""
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + softened(x, t) / 2), (0, 0.0))[1]


def with_aux(fun):
    return lambda x, t: (fun(x, t), fun(2 * x, t))


MODES = {
    "given": ("given", jax.value_and_grad(with_aux(softened), has_aux=True)),
    "forward": ("forward", with_aux(looped)),
    "custom_vjp": ("reverse", with_aux(lambda x, t: softened(x, t, reverse_only_exp))),
    "no second derivative": ("reverse", with_aux(lambda x, t: softened(x, t, once_differentiable_exp))),
}


@pytest.mark.parametrize(("gradient", "fun"), MODES.values(), ids=MODES)
def test_every_kind_of_gradient_in_both_modes(gradient, fun):
    def solved(t):
        result = jaxlbfgs.run(fun, START, (t,), gradient=gradient, has_aux=True, gtol=1e-9)
        return jnp.hstack([result.params, result.value, result.aux])

    def exact(t):
        return np.hstack([np.log(t), *with_aux(softened)(np.log(t), t)])

    assert_same_jacobian(solved, exact, T)


def test_through_a_diffrax_solve():
    def fun(rate, t):
        decay = diffrax.ODETerm(lambda time, y, rate: -rate * y)
        end = diffrax.diffeqsolve(decay, diffrax.Euler(), 0, 1, 0.125, t[0], args=rate, max_steps=8).ys[0]
        return (end - t[1]) ** 2

    def exact(t):
        return 8 * (1 - (t[1] / t[0]) ** (1 / 8))

    t = np.array([2.0, 0.5])
    found = jit(jax.grad(lambda t: jaxlbfgs.run(fun, 1.0, (t,)).params))(t)
    assert_allclose(found, jax.grad(exact)(t), rtol=1e-5)


def test_data_that_jax_cannot_differentiate_is_an_error():
    with pytest.raises(ValueError, match="with respect to args"):
        jax.eval_shape(jax.grad(lambda t: jaxlbfgs.run(lambda x: ridge(x, host_exp(t)), START).value), T)


def test_the_gradient_of_the_value_takes_no_product_with_the_hessian():
    @jax.custom_jvp
    def slope(x):
        return jnp.exp(x)

    @jax.custom_jvp
    def exp(x):
        return jnp.exp(x)

    slope.defjvp(lambda x, dx: (slope(*x), jnp.exp(*x) * (jax.scipy.special.erf(*x) * 0 + 1) * dx[0]))
    exp.defjvp(lambda x, dx: (exp(*x), slope(*x) * dx[0]))

    def program(field):
        def solved(t):
            return getattr(jaxlbfgs.run(lambda x: softened(x, t, exp), START, ftol=1e-12), field).sum()

        return jax.jit(jax.grad(solved)).lower(T).as_text()

    assert "erf" in program("params") and "erf" not in program("value")  # It marks the second derivative.


def test_a_solve_that_is_not_differentiated_takes_no_derivative_in_its_data():
    identity = jax.custom_jvp(lambda t: t)
    identity.defjvp(lambda primals, tangents: pytest.fail("The rule was traced."))
    result = jax.eval_shape(jax.vmap(lambda t: jaxlbfgs.run(lambda x: softened(x, identity(t)), START)), T[None])
    assert result.value.shape == (1,)


def test_through_the_best_of_many_starts():
    def best(t):  # Two wells. The lower one is at x = t.
        found = jaxlbfgs.multistart(lambda x: (x - t) ** 2 * ((x + 2) ** 2 + 0.1) + t**2, np.array([-3, np.nan, 3]))
        return found.best.params + found.best.value

    assert_allclose(jit(jax.grad(best))(1.5), 1 + 2 * 1.5, rtol=1e-6)


def test_eager_gradients_compile_once_and_follow_a_changed_rule(compilations):
    def slope(factor, t):
        identity = jax.custom_jvp(lambda t: t)
        identity.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
        return jax.grad(lambda t: jaxlbfgs.run(lambda x: (x - identity(t)) ** 2, 0.0).params)(t)

    first = slope(2.0, 1.0)
    compilations.clear()
    assert_allclose([first, slope(2.0, 5.0)], 2)
    assert compilations == []
    assert_allclose(slope(3.0, 1.0), 3)


def test_resuming_from_a_result_in_a_scan():
    def total(t, upper):
        def again(state, scale):
            result = jaxlbfgs.run(softened, state, (scale * t,))
            return result.state, result.params.sum()

        return lax.scan(again, jaxlbfgs.init(START, bounds=(None, upper)), np.array([1.0, 2.0]))[1].sum()

    by_t, by_upper = jit(jax.grad(total, (0, 1)))(T, 1.2)  # The bound holds two entries in the second solve.
    assert_allclose(by_t, np.array([2, 1, 2, 1]) / T, rtol=1e-5)
    assert_allclose(by_upper, 2, rtol=1e-5)


def test_a_large_problem_needs_memory_for_no_iteration_and_survives_a_stall():
    def total(y, units, gtol):  # Smoothing keeps the sum.
        def fun(x):
            return jnp.sum((x * units - y) ** 2) + 30 * jnp.sum(jnp.diff(x * units) ** 2)

        return jaxlbfgs.run(fun, np.zeros(1000), gtol=gtol, max_iterations=10**6).params @ units

    y, units = np.append(RNG.normal(size=900), np.zeros(100)), np.logspace(-2, 2, 1000)
    compiled = jit(jax.grad(total)).lower(y, units, 0.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * y.nbytes
    assert_allclose(compiled(y, units, 1e-8), 1, rtol=1e-4)
    # A stall replaces the solver's model by one from the sizes of x, and the tail of this x is tiny.
    assert_allclose(compiled(y, np.ones(1000), 0.0), 1, rtol=1e-6)


@pytest.mark.x32
def test_float32_at_the_limit_of_precision():
    def loss(t):
        result = jaxlbfgs.run(ridge, START, (t,), gtol=0, precondition=lambda v: v / 12)
        return result.params.sum(), result.status

    found, status = jit(jax.grad(loss, has_aux=True))(T)
    inverse = np.linalg.inv(A.T @ A + np.diag(T))
    assert status == Status.PRECISION_LIMIT
    assert_allclose(found, -inverse.sum(0) * (inverse @ A.T @ Y), rtol=1e-3)


@pytest.mark.x32
@pytest.mark.parametrize("exp", [jnp.exp, once_differentiable_exp], ids=["products", "differences"])
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_float32_with_an_unknown_a_millionth_of_another(exp):
    times = np.linspace(0, 5000, 50)
    decay = np.exp(-1e-3 * times)
    J = np.stack([decay, -3e3 * times * decay, np.ones(50)], 1)
    noise = np.random.default_rng(0).normal(size=50)
    noise -= J @ np.linalg.lstsq(J, noise)[0]  # This leaves the minimum where it was.

    def rate(drift, start):
        def fun(p):
            return jnp.mean((p[0] * exp(-p[1] * times) + p[2] - 3e3 * decay - 20 - noise - drift * times) ** 2)

        params = jaxlbfgs.run(fun, start).params
        return params[1], params

    slope, start = jit(jax.grad(rate, has_aux=True)), jnp.array([2e3, 2e-3, 10])
    for _ in range(2):  # The second solve starts at the answer, and so learns no curvature.
        found, start = slope(0.0, start)
        assert_allclose(found, np.linalg.lstsq(J, times)[0][1], rtol=1e-2)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded(axis_type):
    mesh = jax.make_mesh((4,), ("i",), (axis_type,))
    t, start = jax.device_put((np.tile(T, 2), np.zeros(8)), NamedSharding(mesh, P("i")))

    def total(t, start):
        return jaxlbfgs.run(lambda x: jnp.sum(t * (jnp.exp(x) - t * x)), start, bounds=(None, 1.0)).params.sum()

    with jax.set_mesh(mesh):
        found = jit(jax.grad(total))(t, start)
    assert found.sharding.is_equivalent_to(t.sharding, 1)
    assert_allclose(found, np.tile([1, 1, 1, 0] / T, 2), rtol=1e-5)
