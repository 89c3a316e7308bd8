"""`check_gradient`. Most objectives are NumPy functions with hand-written gradients, which need no compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlbfgs import check_gradient, run
from tests.problems import rosenbrock

DTYPES = [np.float64, np.float32]
# A function of one unknown, its derivative, and a range of points.
CURVES = {
    "cubic": (lambda x: x**3, lambda x: 3 * x**2, (0.5, 2)),
    "fast sine": (lambda x: np.sin(40 * x), lambda x: 40 * np.cos(40 * x), (-1, 1)),
    "steep": (lambda x: np.exp(10 * x), lambda x: 10 * np.exp(10 * x), (1, 1.1)),
    "large unit": (lambda x: np.log(x), lambda x: 1 / x, (1e8, 1e9)),
    "small unit": (lambda x: np.sin(1e9 * x), lambda x: 1e9 * np.cos(1e9 * x), (2e-10, 1e-9)),
    "near zero": (lambda x: np.exp(x), lambda x: np.exp(x), (1e-12, 1e-11)),
    "at zero": (lambda x: np.exp(x), lambda x: np.exp(x), (0, 0)),
    "near a pole": (lambda x: 1 / (x - 1), lambda x: -1 / (x - 1) ** 2, (1.01, 1.02)),
    "cancelling": (lambda x: np.cos(x) - 1, lambda x: -np.sin(x), (0.05, 0.1)),
    "offset": (lambda x: 100 + x**2, lambda x: 2 * x, (1, 2)),
    "tiny value": (lambda x: 1e-20 * x**2, lambda x: 2e-20 * x, (1, 2)),
    "kinks nearby": (abs, np.sign, (-1e-3, 1e-3)),
}


def check_curve(name, dtype, factor, seed):
    """Three unknowns, of which the second has its slope multiplied by `factor`."""
    curve, slope, span = CURVES[name]
    x = np.random.default_rng(seed).uniform(*span, 3).astype(dtype)

    def fun(x):
        return curve(np.asarray(x)).sum(), slope(np.asarray(x)) * np.array([1, factor, 1], dtype)

    return check_gradient(fun, x, traceable=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CURVES)
def test_a_right_gradient_is_confirmed_and_a_wrong_one_located(name, dtype):
    for seed in range(3):
        right = check_curve(name, dtype, 1, seed)
        assert right and not right.unresolved, right
        for factor in (0, -1, 1.001 if dtype == np.float64 else 1.1):
            wrong = check_curve(name, dtype, factor, seed)
            assert not wrong and wrong.mismatches[0].where == "params[1]", (seed, factor, wrong)


def test_the_report_gives_both_slopes_and_a_hint():
    (mismatch,) = check_curve("at zero", np.float64, 2, 0).mismatches
    assert (mismatch.gradient, mismatch.differences) == pytest.approx((2, 1))
    assert "ratio 2)" in str(mismatch)
    assert "sign is reversed" in str(check_curve("cubic", np.float64, -1, 0).mismatches[0])
    assert "stop_gradient" in str(check_curve("cubic", np.float64, 0, 0).mismatches[0])
    assert "agrees" in repr(check_curve("cubic", np.float64, 1, 0))


def network(p, x, cut):
    """`cut` takes that share of the gradient from the hidden bias."""
    bias = (1 - cut) * p["hidden"][1] + cut * jax.lax.stop_gradient(p["hidden"][1])
    return jnp.mean((jnp.tanh(x @ p["hidden"][0] + bias[None]) @ p["out"] - x[:, 0]) ** 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_many_unknowns_take_few_evaluations_and_the_leaf_is_named(dtype):
    rng = np.random.default_rng(0)
    x, weight, bias, out = ((rng.normal(size=shape) / 5).astype(dtype) for shape in [(50, 30), (30, 100), 100, 100])
    params = {"hidden": (weight, bias), "out": out, "name": "carried", "count": np.arange(2)}
    right, wrong = (check_gradient(network, params, (x, dtype(cut))) for cut in (0, 0.2))
    assert right and not right.unresolved and right.evaluations < 100, right
    assert wrong.leaves == ("params['hidden'][1]",)
    assert "1 of 3 leaves" in repr(wrong)


def test_one_wrong_entry_among_many_is_found():
    def fun(x):
        grad = np.cos(np.asarray(x))
        grad[12345] = 0
        return np.sin(np.asarray(x)).sum(), grad

    check = check_gradient(fun, np.linspace(-1, 1, 20000), traceable=False)
    assert check.mismatches[0].where == "params[12345]" and check.evaluations < 200


@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.parametrize("factor", [1, 2])
def test_no_evaluation_leaves_the_bounds(repeats, factor):
    """At each bound, beyond one, in a narrow box, and fixed."""
    lower, x, upper = np.tile([[0, 0, 0, 1, 2], [0, 1, 5, 1, 2], [1, 1, 1, 1 + 1e-6, 2]], repeats)

    def fun(x):
        x = np.asarray(x)
        assert (lower <= x).all() and (x <= upper).all()
        return np.exp(x).sum(), factor * np.exp(x)

    check = check_gradient(fun, x, bounds=(lower, upper), traceable=False)
    assert check.ok == (factor == 1) and not check.unresolved


def test_a_wrong_custom_rule_beside_an_auxiliary_output():
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, cotangent: (x * cotangent,))
    check = check_gradient(lambda p: (square(p[0]) + p[1] ** 2, "aux"), [1, 2], has_aux=True)
    assert check.leaves == ("params[0]",)


def test_complex_leaves_follow_jax():
    z = np.array([1 + 2j, 3 - 1j])
    assert check_gradient(lambda z: jnp.sum(abs(z) ** 2), z)
    check = check_gradient(lambda z: (jnp.sum(abs(z) ** 2), 2 * z), z, gradient="given")
    assert check.mismatches[0].where.endswith(".imag") and "complex" in repr(check)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision(dtype):
    def fun(x, factor):
        return jnp.sum(x**2), factor * x

    x = jnp.array([1, 2], dtype)
    assert check_gradient(fun, x, (2.0,), gradient="given")
    assert not check_gradient(fun, x, (-2.0,), gradient="given")


def test_float32_inside_a_float64_objective():
    def fun(x, factor):
        x = np.asarray(x, np.float32)
        return float(np.sin(x).sum()), factor * np.cos(x).astype(float)

    for x in np.random.default_rng(0).uniform(-1, 1, (10, 3)):
        assert check_gradient(fun, x, (1,), traceable=False)
        assert not check_gradient(fun, x, (2,), traceable=False)


@pytest.mark.parametrize("noise", [1e-10, 1e-6, 1e-2])
def test_noise_is_not_taken_for_a_wrong_gradient(noise):
    rng = np.random.default_rng(0)

    def fun(x):
        return np.sum(np.asarray(x) ** 2) + noise * rng.normal(), 2 * np.asarray(x)

    assert all(check_gradient(fun, rng.normal(size=3), traceable=False) for _ in range(10))


def test_what_differences_cannot_see_is_reported_as_unconfirmed():
    check = check_gradient(lambda x: (1e30 + x, 1.0), 1.0, traceable=False)
    assert check and check.unresolved == ("params",) and "cannot confirm" in repr(check)


def test_a_result_stands_for_its_point_and_a_minimum_raises_no_alarm():
    assert check_gradient(rosenbrock, run(rosenbrock, np.array([-1.2, 1.0])))


def test_rtol_accepts_a_small_error():
    def fun(x):
        return x**2, 2.02 * x

    assert not check_gradient(fun, 1.0, traceable=False)
    assert check_gradient(fun, 1.0, traceable=False, rtol=0.05)


def test_what_is_not_finite_fails_the_check():
    check = check_gradient(lambda p: jnp.linalg.norm(p["a"]) + p["b"], {"a": np.zeros(2), "b": 1.0})
    assert check.leaves == ("params['a']",) and "nan" in repr(check)
    check = check_gradient(jnp.log, -1.0)
    assert not check and "nan" in repr(check)


def test_misuse():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: check_gradient(jnp.sin, x))(1.0)
    with pytest.raises(ValueError, match="rtol"):
        check_gradient(jnp.sin, 1.0, rtol=-1)
    with pytest.raises(TypeError, match="traceable=False"):
        check_gradient(np.sin, 1.0)
    with pytest.raises(TypeError, match=r"must return \(value, grad\)"):
        check_gradient(np.sin, 1.0, traceable=False)
    with pytest.raises(ValueError, match="own gradient"):
        check_gradient(np.sin, 1.0, traceable=False, gradient="forward")
