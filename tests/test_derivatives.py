"""Derivatives of a solve, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxlbfgs
from jaxlbfgs import Status

RNG = np.random.default_rng(0)
A, Y = RNG.normal(size=(12, 4)), RNG.normal(size=12)
START = np.zeros(4)
T = np.array([0.5, 2.0, 1.5, 3.0])


def squares(x, y=Y):
    return jnp.sum((A @ x - y) ** 2) / 2


def ridge(x, weights, y=Y):
    return squares(x, y) + weights @ x**2 / 2


def ridge_solution(weights, y=Y):
    return jnp.linalg.solve(A.T @ A + jnp.diag(weights), A.T @ y)


def softened(x, t, exp=jnp.exp):
    """Least at x = log(t), with a Hessian that depends on x and on t."""
    return t @ (exp(x) - t * x)


def assert_trees_close(found, expected, **tolerances):
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, **{"atol": 1e-6, "equal_nan": False, **tolerances}), found, expected
    )


def both_modes(function, *args):
    """The forward and the reverse Jacobian in every argument, from one compilation."""
    every = tuple(range(len(args)))
    return jax.jit(lambda *args: (jax.jacfwd(function, every)(*args), jax.jacrev(function, every)(*args)))(*args)


def test_ridge_in_arguments_and_closed_over_values():
    def solved(weights, y):
        def fun(x, weights):
            return ridge(x, weights, y), {"fit": A @ x * weights[0], "count": jnp.sum(x > 0)}

        result = jaxlbfgs.run(fun, START, (weights,), has_aux=True, gtol=1e-10)
        return result.params, result.value, result.aux["fit"]

    def exact(weights, y):
        x = ridge_solution(weights, y)
        return x, ridge(x, weights, y), A @ x * weights[0]

    for found in both_modes(solved, T, Y):
        assert_trees_close(found, jax.jit(jax.jacfwd(exact, (0, 1)))(T, Y), atol=1e-7)


def test_lasso_in_its_weights_and_data():
    weights = np.array([0.1, 9.0, 0.2, 0.1])

    def solved(weights, y):
        result = jaxlbfgs.run(squares, START, (y,), l1=weights)
        return result.params, result.value

    def exact(weights, y):
        support = np.array([0, 2, 3])
        B = A[:, support]
        signs = np.sign(np.linalg.lstsq(B, Y)[0])
        x = jnp.zeros(4).at[support].set(jnp.linalg.solve(B.T @ B, B.T @ y - weights[support] * signs))
        return x, squares(x, y) + weights[support] @ (signs * x[support])

    for found in both_modes(solved, weights, Y):
        assert_trees_close(found, jax.jit(jax.jacfwd(exact, (0, 1)))(weights, Y))


def test_quadratic_in_a_box_in_its_bounds():
    lower, upper = np.array([1.0, -9, -9, -2]), np.array([9.0, -1, 9, -2])  # held below, above, free, and fixed

    def solved(lower, upper, y):
        result = jaxlbfgs.run(squares, START, (y,), bounds=(lower, upper))
        return result.params, result.value

    def exact(lower, upper, y):
        x = jnp.array([lower[0], upper[1], 0, upper[3]])  # The last presses upward.
        x = x.at[2].set(A[:, 2] @ (y - A @ x) / (A[:, 2] @ A[:, 2]))
        return x, squares(x, y)

    for found in both_modes(solved, lower, upper, Y):
        assert_trees_close(found, jax.jit(jax.jacfwd(exact, (0, 1, 2)))(lower, upper, Y))


def test_at_a_bound_under_vmap_with_one_failed_lane():
    def solved(t, upper):
        return jaxlbfgs.run(lambda p: (p - 1 - t) ** 2 / 2, 0.0, bounds=(0, upper)).params

    by_t, by_upper = jax.jit(jax.vmap(jax.grad(solved, (0, 1)), (0, None)))(np.array([0.5, 12, np.nan]), 10.0)
    assert_allclose(by_t, [1, 0, np.nan])
    assert_allclose(by_upper, [0, 1, np.nan])


def test_closure_to_second_order_in_every_mode():
    def solved(t):
        return jaxlbfgs.run(lambda z: (6 - t * z) ** 2 / 2, 5.0).params

    def derivatives(t):
        first = jax.grad(jax.jit(solved))
        return first(t), jax.grad(first)(t), jax.jacfwd(jax.jacfwd(solved))(t)

    assert_allclose(jax.jit(derivatives)(2.0), [-1.5, 1.5, 1.5], rtol=1e-6)


def test_hessians_against_finite_differences():
    def outputs(t):
        def fun(x):
            return squares(x) + t[0] * jnp.sum(jnp.cosh(x - t[1])), jnp.sin(x) @ x * t[0]

        result = jaxlbfgs.run(fun, START, bounds=(None, t[2]), l1=t[3], has_aux=True, gtol=1e-12)
        return jnp.array([result.params @ T, result.value, result.aux])

    t, h = np.array([2.0, 0.7, 0.2, 0.3]), 1e-3
    steps = h * np.eye(4)
    points = [[[t + a * u + b * v for v in steps] for u in steps] for a in (1, -1) for b in (1, -1)]
    pp, pm, mp, mm = jax.jit(jax.vmap(outputs))(np.reshape(points, (-1, 4))).reshape(4, 4, 4, 3)
    expected = np.moveaxis(pp - pm - mp + mm, -1, 0) / (4 * h * h)
    assert abs(expected[1]).min(where=np.eye(4, dtype=bool), initial=1) > 1e-2  # The bound and the penalty both act.
    assert_allclose(jax.jit(jax.hessian(outputs))(t), expected, atol=2e-5)


def test_mixed_and_complex_leaves_of_which_only_some_vary():
    def solved(c):
        def fun(p):
            return jnp.abs(p["z"] * (1 + 2j) - c) ** 2 + jnp.sum((p["narrow"] - 1) ** 2)

        z = jaxlbfgs.run(fun, {"z": 0j, "narrow": np.zeros(2, np.float32), "count": np.arange(2)}).params["z"]
        return (z**3).imag

    def slope_and_curvature(function):
        return jax.jit(jax.value_and_grad(lambda c: jax.grad(function)(c).real))(1 - 3j)

    assert_trees_close(
        slope_and_curvature(solved), slope_and_curvature(lambda c: ((c / (1 + 2j)) ** 3).imag), atol=1e-4
    )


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
        return jnp.append(result.params, jnp.array([result.value, result.aux]))

    def exact(t):
        return jnp.append(jnp.log(t), jnp.array(with_aux(softened)(jnp.log(t), t)))

    for (found,) in both_modes(solved, T):
        assert_allclose(found, jax.jit(jax.jacfwd(exact))(T), atol=1e-6)


def test_second_order_through_a_forward_only_objective():
    def value(t):
        return jaxlbfgs.run(looped, START, (t,), gradient="forward").value

    assert_allclose(jax.jit(jax.hessian(value))(T), np.diag(-2 * np.log(T) - 1), atol=1e-5)


def test_data_that_jax_cannot_differentiate_is_an_error():
    with pytest.raises(ValueError, match="with respect to args"):
        jax.eval_shape(jax.grad(lambda t: jaxlbfgs.run(lambda x: ridge(x, host_exp(t)), START).value), T)


def test_the_gradient_of_the_value_solves_nothing():
    def loops(function):
        return jax.jit(function).lower(T).as_text().count("stablehlo.while")

    def solved(weights):
        return jaxlbfgs.run(ridge, START, (weights,))

    plain = loops(lambda t: solved(t).value)
    assert loops(jax.grad(lambda t: solved(t).value)) == plain < loops(jax.grad(lambda t: solved(t).params[0]))


@pytest.mark.parametrize("penalty", [jnp.cosh, jax.nn.softplus], ids=["plain", "with a custom rule"])
def test_eager_gradient_compiles_once(penalty, compilations):
    def loss(t):
        return jaxlbfgs.run(lambda x: squares(x) + t @ penalty(x), START).params[0]

    first = jax.grad(loss)(T)
    compilations.clear()
    assert not np.allclose(jax.grad(loss)(2 * T), first)
    assert compilations == []


def test_a_changed_rule_is_not_served_from_a_cache():
    def slope(factor):
        identity = jax.custom_jvp(lambda t: t)
        identity.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
        return jax.grad(lambda t: jaxlbfgs.run(lambda x: (x - identity(t)) ** 2, 0.0).params)(1.0)

    assert_allclose([slope(2.0), slope(3.0)], [2, 3])


def test_only_a_solution_has_a_derivative():
    def solved(t, start, budget, ftol, target):
        result = jaxlbfgs.run(softened, start, (t,), max_iterations=budget, ftol=ftol, target=target)
        return jnp.array([result.params[0], result.value]), result.status

    @jax.jit
    def derivatives(*options):
        return [mode(solved, (0, 1), has_aux=True)(T, START, *options) for mode in (jax.jacfwd, jax.jacrev)]

    least = softened(np.log(T), T, np.exp)
    for options, expected, solution in [
        ((100, 1e-12, -np.inf), Status.FTOL_REACHED, True),
        ((100, 0.0, least + 1e-10), Status.TARGET_REACHED, True),
        ((100, 0.1, -np.inf), Status.FTOL_REACHED, False),
        ((100, 0.0, least + 0.1), Status.TARGET_REACHED, False),
        ((2, 0.0, -np.inf), Status.MAX_ITERATIONS, False),
    ]:
        for (by_t, by_start), status in derivatives(*options):
            assert status == expected
            if solution:
                assert_allclose(by_t, [[2, 0, 0, 0], T * (1 - 2 * np.log(T))], atol=1e-3)
                assert_array_equal(by_start, 0)
            else:
                assert np.isnan(by_t).all() and np.isnan(by_start).all()


def test_a_masked_failure_does_not_spoil_the_other_lanes():
    def total(t):
        result = jax.vmap(lambda budget: jaxlbfgs.run(softened, START, (t,), max_iterations=budget))(np.array([1, 99]))
        return jnp.where(result.converged, result.params.sum(1), 0).sum()

    assert_allclose(jax.jit(jax.grad(total))(T), 1 / T, rtol=1e-5)


def test_a_flat_direction_gives_nan_only_where_it_matters():
    def solved(t):
        def fun(x):  # Only the product of the first two is determined.
            return (x[0] * x[1] - t) ** 2 + 0.3 * (x[0] * x[1]) ** 2 + (x[2] - t**2) ** 2

        result = jaxlbfgs.run(fun, np.array([1.0, 3, 0]))
        x = result.params
        return jnp.array([x[0], x[0] * x[1], x[2], result.value])

    (forward,), (reverse,) = both_modes(solved, 2.0)
    assert_allclose(reverse, [np.nan, 1 / 1.3, 4, 1.2 / 1.3], rtol=1e-5)
    assert np.isnan(forward[:2]).all()
    assert_allclose(forward[3], 1.2 / 1.3, rtol=1e-5)


def test_forward_mode_spares_the_entries_that_are_determined():
    def solved(t):
        return jaxlbfgs.run(lambda x: (x[0] + x[1] - t) ** 2 + (x[2] - 3 * t) ** 2, np.ones(4)).params

    assert_allclose(jax.jit(jax.jacfwd(solved))(1.5), [np.nan, np.nan, 3, np.nan])


def test_saddle_and_degenerate_minimum_give_nan():
    def solved(t, curvature, start):
        return jaxlbfgs.run(lambda x: curvature * x**2 + x**4 - t * x, start, gtol=1e-9).params

    slopes = jax.jit(jax.vmap(jax.grad(solved), (None, 0, 0)))(0.0, np.array([-1.0, 0, 1]), np.array([0.0, 1, 1]))
    assert_allclose(slopes, [np.nan, np.nan, 0.5])


def test_fields_without_a_rule_are_nan():
    def fields(t):
        result = jaxlbfgs.run(softened, START, (t,), trace=2)
        x = result.state.result().params
        return jnp.array([result.grad[0], result.trace.value[0], x[0] - x[1], result.inverse_hessian(T)[0]])

    for (found,) in both_modes(fields, T):
        assert np.isnan(found).all()


def test_resuming_from_a_result_in_a_scan():
    def total(t, upper):
        def again(state, scale):
            result = jaxlbfgs.run(softened, state, (scale * t,))
            return result.state, result.params.sum()

        state = jaxlbfgs.run(softened, START, (t,), bounds=(None, upper), max_iterations=1).state
        return lax.scan(again, state, np.array([1.0, 2.0]))[1].sum()

    by_t, by_upper = jax.jit(jax.grad(total, (0, 1)))(T, 1.2)  # The bound holds two entries in the second solve.
    assert_allclose(by_t, np.array([2, 1, 2, 1]) / T, rtol=1e-5)
    assert_allclose(by_upper, 2, rtol=1e-5)


def test_step_and_tell_refuse():
    state = jaxlbfgs.init(START)
    with pytest.raises(TypeError, match=r"run\(fun, state"):
        jax.jacfwd(lambda t: jaxlbfgs.ask(jaxlbfgs.step(softened, state, (t,))))(T)
    with pytest.raises(TypeError, match=r"run\(fun, state"):
        jax.grad(jax.jit(lambda t: jaxlbfgs.ask(jaxlbfgs.tell(state, 1.0, t))[0]))(T)


def test_a_variable_just_short_of_its_bound_belongs_to_it():
    def solved(lower):
        return jaxlbfgs.run(lambda x: x**2, 1 + 1e-7, bounds=(lower, None), gtol=1e-5).params

    assert jax.jit(jax.grad(solved))(1.0) == 1


@pytest.mark.x32
def test_float32_at_the_limit_of_precision():
    def loss(t):
        result = jaxlbfgs.run(ridge, START, (t,), gtol=0)
        return result.params.sum(), result.status

    found, status = jax.jit(jax.grad(loss, has_aux=True))(T)
    assert status == Status.PRECISION_LIMIT
    assert_allclose(found, jax.jit(jax.grad(lambda t: ridge_solution(t).sum()))(T), rtol=1e-3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded(axis_type):
    mesh = jax.make_mesh((4,), ("i",), (axis_type,))
    t, start = jax.device_put((np.tile(T, 2), np.zeros(8)), NamedSharding(mesh, P("i")))

    def total(t, start):
        return jaxlbfgs.run(lambda x: jnp.sum(t * (jnp.exp(x) - t * x)), start, bounds=(None, 1.0)).params.sum()

    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(total))(t, start)
    assert found.sharding.is_equivalent_to(t.sharding, 1)
    assert_allclose(found, np.tile([1, 1, 1, 0] / T, 2), rtol=1e-5)
