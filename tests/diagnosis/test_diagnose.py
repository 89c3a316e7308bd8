"""`diagnose`: each verdict is provoked, and healthy solves get none.

Most solves have four unknowns and go through `tell`, so that they share one compiled solver.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlbfgs import Status, diagnose, init, run
from tests.problems import drive, lane, promoting, quadratic, random_quadratic, rosenbrock

DTYPES = [np.float64, np.float32]
ONES, ZEROS, START = [1, 1, 1, 1], [0, 0, 0, 0], [-1.2, 1, 0.5, 2]
RNG = np.random.default_rng(0)
TIMES = np.linspace(0, 4, 40, dtype=np.float32)
FEATURES, NOISE = RNG.normal(size=(40, 4)).astype(np.float32), RNG.normal(size=40).astype(np.float32)
MATRIX, CENTRE = (part.astype(np.float32) for part in random_quadratic(0, 4))
UNITS = np.float32([6e4, 3e2, 2.9, 1e-4])


def solve(fun, start, dtype=np.float64, **options):
    state = init(np.array(start, dtype), **{"max_evaluations": 2000} | options)
    return drive(jax.jit(jax.value_and_grad(promoting(fun))), state)[0]


def examine(fun, start, dtype=np.float64, **options):
    return diagnose(promoting(fun), solve(fun, start, dtype, **options))


def examine_untraced(fun, start, **options):
    return diagnose(fun, drive(fun, init(np.array(start, float), **options))[0], traceable=False)


@promoting
def bowl(x):
    return quadratic(x, MATRIX, CENTRE)


def decay(x, noise=0.05):
    data = 3 * jnp.exp(-TIMES.astype(x.dtype)) + noise * NOISE
    return jnp.sum((x[0] * jnp.exp(-x[1] * TIMES) + x[2] - data) ** 2) + (x[3] - 1) ** 2


@promoting
def logistic(x):
    return jnp.mean(jax.nn.softplus(-np.sign(FEATURES[:, 0] + NOISE) * (FEATURES @ x)))


def spectral_line(x):
    def model(height, centre, width, background):
        return height * jnp.exp(-(((640 + 7.5 * TIMES.astype(x.dtype) - centre) / width) ** 2) / 2) + background

    return jnp.sum((model(*x) - model(800, 656.3, 1.4, 120) - 10 * NOISE) ** 2) / 200


def barrier(x):
    return jnp.sum(x - jnp.log(x) / 10)


HEALTHY = {
    "valley": (rosenbrock, [-1.2, 1, 0.5, 2]),
    "minimum at the origin": (lambda x: x @ MATRIX @ x, START),
    "start is the answer": (lambda x: x @ x, ZEROS),
    "tiny value": (lambda x: 1e-8 * (1 + bowl(x)), ZEROS),
    "huge negative value": (lambda x: 1e8 * (bowl(x) - 3), ZEROS),
    "mixed units": (lambda x: jnp.sum((x / UNITS - 1) ** 2), 0.9 * UNITS),
    "fit": (decay, [1, 2, 0.5, 0]),
    "exact fit": (lambda x: decay(x, 0), [1, 2, 0.5, 0]),
    "logistic regression": (logistic, ZEROS),
    "no curvature at the minimum": (lambda x: jnp.sum((x - 1) ** 4), START),
    "a surface of minima": (lambda x: (x @ x - 1) ** 2 + 1, START),
    "narrow peak far from zero": (spectral_line, [500, 655, 2, 0]),
    "local minimum": (lambda x: jnp.sum(x**2 / 50 - jnp.cos(x)), [6, -6, 12, 0.3]),
    "cancellation": (lambda x: jnp.sum(1 - jnp.cos(x)), [0.1, 0.2, -0.3, 0.4]),
    "curvature jumps": (lambda x: jnp.sum(jnp.maximum(FEATURES @ x - NOISE, 0) ** 2), ONES),
    "flat minimum": (lambda x: jnp.sum(jnp.maximum(x, 0) ** 2), START),
    "unused unknown": (lambda x: jnp.sum(jnp.cosh(x[:3] - 1)), START),
    "NaN beyond the domain": (barrier, [3, 30, 1, 100]),
}
WALLED = {
    "valley": (rosenbrock, ZEROS, (-1, 0.5), 0),
    "concave": (lambda x: -x @ x, [0.1, 0.2, -0.3, 0.4], (-1, 1), 0),
    "infinite slope": (lambda x: jnp.sum(jnp.sqrt(x)), ONES, (0, 10), 0),
    "sparse": (logistic, ONES, (-9, 9), 0.05),
    "all zero": (logistic, ONES, (-9, 9), 5),
    "all fixed": (bowl, ONES, (1, 1), 0),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_solve_gets_no_verdict(name, dtype):
    diagnosis = examine(*HEALTHY[name], dtype)
    assert diagnosis and "nothing wrong" in repr(diagnosis) and "proportion" not in "".join(diagnosis.notes), diagnosis


@pytest.mark.parametrize("name", WALLED)
def test_a_healthy_solve_within_bounds_gets_no_verdict_and_stays_within_them(name):
    fun, start, (lower, upper), l1 = WALLED[name]
    result, evaluate = solve(fun, start, bounds=(lower, upper), l1=l1), jax.jit(jax.value_and_grad(fun))

    def guarded(x):
        assert lower <= np.min(np.asarray(x)) and np.max(np.asarray(x)) <= upper
        return evaluate(x)

    for diagnosis in (diagnose(fun, result), diagnose(guarded, result, traceable=False)):
        assert diagnosis, diagnosis


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "features", [FEATURES, np.outer([-3, -2, -1, 1, 2, 3], [1, 0, 0, 0])], ids=["random", "a line"]
)
def test_separable_classes_get_a_note_and_no_verdict(features, dtype):
    def fun(x):
        scores = features.astype(dtype) @ x
        return jnp.sum(jnp.logaddexp(0, scores) - (features[:, 0] > 0) * scores)

    diagnosis = examine(fun, ZEROS, dtype)
    assert diagnosis and "separates its data" in "".join(diagnosis.notes), diagnosis


def test_mixed_units_in_one_leaf_that_starts_at_zero_are_not_noise():
    assert "noisy" not in examine(lambda x: logistic(x / np.sqrt(UNITS)), ZEROS).verdicts


@pytest.mark.parametrize("options", [{"gtol": 1e-4}, {"target": 1.0}])
def test_a_tolerance_that_was_met_is_healthy(options):
    diagnosis = examine(*HEALTHY["fit"], **options)
    assert diagnosis, diagnosis


@pytest.mark.x32
def test_a_network_in_float32_is_healthy_unless_it_starts_from_zero():
    def loss(p, x, y):
        misfit = jnp.mean((jnp.tanh(x @ p["hidden"]) @ p["out"] - y) ** 2)
        return misfit + 0.01 * (jnp.sum(p["hidden"] ** 2) + jnp.sum(p["out"] ** 2)), {"misfit": misfit}

    rng, data = np.random.default_rng(0), (FEATURES, np.tanh(FEATURES[:, 0]) + NOISE / 10)
    for size, verdicts in [(0.3, ()), (0, ("saddle",))]:
        start = {"hidden": size * rng.normal(size=(4, 20)), "out": size * rng.normal(size=20)}
        diagnosis = diagnose(loss, run(loss, start, data, has_aux=True, gtol=None if size else 1e-6), data)
        assert diagnosis.verdicts == verdicts, diagnosis


def test_wrong_gradient():
    def fun(p):
        x, y = p["x"], p["y"]
        return (x - 1) ** 2 + (x - y) ** 2, {"x": 2 * (x - 1) + 2 * (x - y), "y": 2 * (x - y)}

    diagnosis = diagnose(fun, run(fun, {"x": -1.0, "y": 3.0}, gradient="given"))
    assert diagnosis.verdicts == ("wrong_gradient",) and diagnosis.leaves == ("params['y']",), diagnosis


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_gradient_that_converges_to_the_wrong_point(dtype):
    diagnosis = examine(lambda x: bowl(x) + jax.lax.stop_gradient(x[2] / 2), START, dtype)
    assert diagnosis.verdicts == ("wrong_gradient",) and "params[2]" in repr(diagnosis), diagnosis


def test_a_wrong_factor_is_found_even_at_the_minimum():
    diagnosis = examine_untraced(lambda x: (np.cosh(x - 1).sum(), 2 * np.sinh(x - 1)), START)
    assert diagnosis.verdicts == ("wrong_gradient",), diagnosis


@pytest.mark.parametrize("noise", [1e-2, 1e-5])
def test_random_noise(noise):
    rng = np.random.default_rng(0)

    def fun(x):
        error = np.asarray(x) - CENTRE
        return 1 + error @ MATRIX @ error / 2 + noise * rng.normal(), MATRIX @ error + noise * rng.normal(size=4)

    diagnosis = examine_untraced(fun, START)
    assert diagnosis.verdicts == ("noisy",) and "random numbers" in repr(diagnosis), diagnosis


@pytest.mark.parametrize(
    ("ripple", "start"),
    [(lambda x: jax.lax.stop_gradient(jnp.sin(1e12 * x)), START), (lambda x: jnp.sin(1e7 * x), ZEROS)],
    ids=["in the value alone", "in the gradient too"],
)
def test_repeatable_noise(ripple, start):
    diagnosis = examine(lambda x: 1 + bowl(x) + 1e-3 * ripple(x).sum(), start)
    assert diagnosis.verdicts == ("noisy",) and "inner solver" in diagnosis.findings[0].text, diagnosis


@pytest.mark.parametrize("dtype", DTYPES)
def test_non_finite_values_in_the_way_are_located_and_counted(dtype):
    def fun(x):
        return jnp.where(x[2] > 2, jnp.nan, jnp.sum((x - 3) ** 2))

    result, points = drive(jax.jit(jax.value_and_grad(fun)), init(np.array(START, dtype), max_evaluations=300))
    failures = np.sum(np.array(points)[:, 2] > 2)
    diagnosis = diagnose(fun, result)
    assert set(diagnosis.verdicts) - {"unfinished"} == {"non_finite"}, diagnosis
    text = diagnosis.findings[0].text
    assert f"{failures} of {len(points)} evaluations" in text and "params[2]" in text and "above 2," in text


def test_non_finite_at_the_start():
    assert "the value is nan" in examine(barrier, START).findings[0].text
    diagnosis = examine(lambda x: x[0] ** 2 + jnp.linalg.norm(x[1:]), ZEROS)
    assert diagnosis.verdicts == ("non_finite",) and "gradient for params[1] is nan" in diagnosis.findings[0].text


@pytest.mark.parametrize(("dtype", "gtol"), [(np.float32, 1e-10), (np.float64, 1e-30)])
def test_precision(dtype, gtol):
    diagnosis = examine(*HEALTHY["fit"], dtype, gtol=gtol)
    assert diagnosis.verdicts == ("precision",) and dtype.__name__ in repr(diagnosis), diagnosis


def test_a_constant_that_swamps_the_value():
    diagnosis = examine(lambda x: 1e9 + rosenbrock(x), START, np.float32, ftol=1e-6)
    assert diagnosis.verdicts == ("precision",), diagnosis


def test_bad_scaling_comes_with_a_scale_that_mends_it():
    def fun(x):
        return bowl(x / UNITS)

    diagnosis = examine(fun, ZEROS, max_iterations=6)
    assert diagnosis.verdicts == ("bad_scaling", "unfinished"), diagnosis
    assert np.ptp(np.log10(diagnosis.scale / UNITS)) < 1
    assert examine(fun, ZEROS, max_iterations=1, scale=diagnosis.scale).verdicts == ("unfinished",)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("far", [30, 1000])
def test_plateau(dtype, far):
    def fun(x):
        return jnp.sum((jnp.tanh(x) - 0.5) ** 2)

    diagnosis = examine(fun, [1, far, 0, 0], dtype)
    assert diagnosis.verdicts == ("plateau",) and "params[1]" in repr(diagnosis), diagnosis
    assert solve(fun, diagnosis.better_params, dtype).value < diagnosis.value / 2


@pytest.mark.parametrize(
    ("fun", "start"),
    [
        (lambda x: jnp.sum(jnp.round(x) ** 2), START),
        (lambda x: -jnp.exp(-jnp.sum((x - 90) ** 2)), START),
    ],
)
def test_a_plateau_without_any_slope(fun, start):
    assert examine(fun, start).verdicts == ("plateau",)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fun", "start"),
    [
        (lambda x: jnp.sum((x[:3] - 1) ** 2) + (x[3] ** 2 - 1) ** 2, ZEROS),
        (lambda x: (x[0] * x[1] - 1) ** 2 + jnp.sum(x[2:] ** 2), [0, 0, 1, 1]),
        (lambda x: 1e-8 * jnp.sum(((100 * x / UNITS) ** 2 - 1) ** 2), ZEROS),
    ],
)
def test_saddle(fun, start, dtype):
    diagnosis = examine(fun, start, dtype, gtol=1e-5)
    assert diagnosis.verdicts == ("saddle",), diagnosis
    assert solve(fun, diagnosis.better_params, dtype).value < diagnosis.value - abs(diagnosis.value) / 10


def test_a_saddle_among_many_unknowns_from_gradients_alone():
    stiffness = np.geomspace(1, 100, 300)

    def fun(x):
        x = np.asarray(x)
        grad = 2 * stiffness * (x - 1)
        grad[0] = 4 * x[0] * (x[0] ** 2 - 1)
        return stiffness[1:] @ (x[1:] - 1) ** 2 + (x[0] ** 2 - 1) ** 2, grad

    diagnosis = examine_untraced(fun, np.zeros(300), gtol=1e-8)
    assert diagnosis.verdicts == ("saddle",) and "curvature is -4" in diagnosis.findings[0].text, diagnosis


def test_kink():
    assert examine(lambda x: abs(x).sum(), START, max_evaluations=200).verdicts[0] == "kink"
    diagnosis = examine(lambda x: bowl(x) + 500 * abs(x[1] - 0.3), START)
    assert diagnosis.verdicts == ("kink",) and "params[1]" in repr(diagnosis), diagnosis


def test_a_jump_of_the_value_is_not_noise():
    diagnosis = examine(lambda x: jnp.sum((x - 3) ** 2) + jnp.where(x[2] > 2, 100, 0), START, max_evaluations=300)
    assert diagnosis.verdicts[0] == "kink" and "value jumps by 100" in diagnosis.findings[0].text, diagnosis


def test_stopped_early():
    diagnosis = examine(lambda x: 1e-8 * bowl(x), START, gtol=1e-4)
    assert diagnosis.verdicts == ("stopped_early",) and "tolerance" in repr(diagnosis), diagnosis
    assert bowl(diagnosis.better_params) < 1e-6


def test_unbounded():
    assert examine(lambda x: -x[0], START).verdicts == ("unbounded",)


@pytest.mark.parametrize("budget", [0, 5])
def test_unfinished(budget):
    diagnosis = examine(rosenbrock, START, max_evaluations=budget)
    assert diagnosis.verdicts == ("unfinished",) and "result.state" in repr(diagnosis), diagnosis


def test_one_lane_of_a_batch_with_invalid_input():
    batch = jax.vmap(lambda upper: init(np.ones(4), bounds=(0, upper)).result())(np.array([1.0, -1.0]))
    with pytest.raises(ValueError, match="batch"):
        diagnose(bowl, batch)
    diagnosis = diagnose(bowl, lane(batch, 1))
    assert diagnosis.status == Status.INVALID_INPUT and diagnosis.verdicts == ("invalid_input",)


def test_misuse():
    result = solve(bowl, START)
    with pytest.raises(ValueError, match="fun and args that produced"):
        diagnose(rosenbrock, result)
    with pytest.raises(TypeError, match="must be a Result"):
        diagnose(bowl, result.params)
    with pytest.raises(TypeError, match="callable"):
        diagnose(result.params, result)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda result: diagnose(bowl, result))(result)
