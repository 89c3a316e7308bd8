"""The objective is traced once per call, compiled once per structure, and never stale."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxlbfgs import init, run, step
from jaxlbfgs._tracing.program import trace
from jaxlbfgs._vectors.vector import Vector

START = np.zeros(2)
CENTRE = 1.0


def distance(x, centre):
    return jnp.sum((x - centre) ** 2)


@pytest.mark.parametrize("gradient", ["reverse", "forward", "given"])
def test_traced_once_per_call(gradient):
    calls = []

    def fun(x, centre):
        calls.append(x)
        return (distance(x, centre), 2 * (x - centre)) if gradient == "given" else distance(x, centre)

    for count in (1, 2):
        assert_allclose(run(fun, START, (np.ones(2),), gradient=gradient).params, 1)
        assert len(calls) == count


def test_new_data_options_and_lambdas_do_not_recompile(compilations):
    def solve(k):
        closed_over, on_device = np.full(2, k), jax.device_put(np.full(2, k))
        return run(
            lambda x, array, number: distance(x, closed_over + on_device + array + number) + jax.nn.relu(-x).sum(),
            START + k,
            (np.full(2, k), k),
            bounds=(-k, np.full(2, 9 * k)),
            l1=1e-9 * k,
            scale=k,
            gtol=1e-9 * k,
            target=-k,
            max_iterations=int(100 * k),
            max_evaluations=200 * k,
            max_line_search=int(10 * k),
        )

    solve(1.0)
    assert compilations
    compilations.clear()
    assert_allclose(solve(2.0).params, 8, atol=1e-6)
    assert compilations == []


def test_debug_callbacks_recompile_only_for_another_function(compilations):
    def solve(points):
        def fun(x):
            jax.debug.callback(points.append, x)
            return distance(x, 1.0)

        evaluations = int(run(fun, START).evaluations)
        jax.effects_barrier()
        return evaluations

    first, second = [], []
    evaluations = solve(first)
    compilations.clear()
    solve(first)
    assert compilations == []
    solve(second)
    assert (len(first), len(second)) == (2 * evaluations, evaluations)


def test_steps_do_not_recompile(compilations):
    state = step(lambda x: distance(x**3, 2.0), init(START + 1))
    compilations.clear()
    for _ in range(3):
        state = step(lambda x: distance(x**3, 2.0), state)
    assert compilations == []


def test_a_jitted_objective_is_not_traced_again_until_jax_forgets_it():
    centre = 1.0
    fun = jax.jit(lambda x, shift: distance(x, centre + shift))
    assert_allclose([run(fun, START, (shift,)).params[0] for shift in (0.0, 1.0)], [1, 2])
    centre = 5.0
    jax.clear_caches()
    assert_allclose(run(fun, START, (0.0,)).params, 5)


def test_a_changed_global(monkeypatch):
    def fun(x):
        return distance(x, CENTRE)

    assert_allclose(run(fun, START).params, 1)
    monkeypatch.setitem(globals(), "CENTRE", 2.0)
    assert_allclose(run(fun, START).params, 2)


@pytest.mark.parametrize("closed_over", [False, True], ids=["args", "closure"])
def test_a_buffer_that_is_refilled_before_the_results_are_read(closed_over):
    # XLA reads an array at such an address in place, without a copy.
    space = np.zeros(1032)
    buffer = space[-space.ctypes.data % 64 // 8 :][:1024]

    def fun(x, data=buffer):
        return jnp.sum(jnp.cosh(x[:, None] - data[None, :]))

    results = []
    for centre in range(1, 9):
        buffer[:] = centre
        results.append(run(fun, START, () if closed_over else (buffer,)))
    buffer[:] = 0
    assert_allclose([result.params[0] for result in results], range(1, 9), atol=1e-5)


def test_a_changed_derivative_rule():
    centre = 1.0

    @jax.custom_jvp
    def fun(x):
        return distance(x, 0.0)

    fun.defjvp(lambda primals, tangents: (fun(*primals), 2 * (primals[0] - centre) @ tangents[0]))
    assert_array_equal(run(fun, START, max_iterations=0).grad, -2)
    centre = 3.0
    assert_array_equal(run(fun, START, max_iterations=0).grad, -6)


def test_a_changed_callback():
    def solve(centre):
        def on_host(x):
            return np.sum((x - centre) ** 2), 2 * (x - centre)

        return run(lambda x: jax.pure_callback(on_host, (x[0], x), x), START, gradient="given").params

    assert_allclose([solve(1.0), solve(2.0)], [[1, 1], [2, 2]], atol=1e-7)


@pytest.mark.rank_promotion
@pytest.mark.filterwarnings("ignore::DeprecationWarning:(diffrax|equinox|lineax|optimistix)")
def test_diffrax_on_new_data(compilations):
    def fit(final):
        def fun(rate):
            term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
            return (diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.02, 1.0, rate, max_steps=64).ys - final)[0] ** 2

        return run(fun, 0.1).params

    assert_allclose(fit(np.exp([-0.5])), 0.5, rtol=1e-3)
    compilations.clear()
    assert_allclose(fit(np.exp([-1.5])), 1.5, rtol=1e-3)
    assert compilations == []


def scanned(x, k):
    return lax.scan(lambda total, entry: (total + k * entry, None), 0.0, x)[0]


def scanned_over_array(x, k):
    array = np.full(2, k)
    return lax.scan(lambda total, entry: (total + entry * array, None), x, x)[0]


VARIANTS = {
    "literal": lambda x, k: x * k,
    "literal's last bit": lambda x, k: x * (1 + k * 2.0**-52),
    "sign of zero": lambda x, k: 1 / (x * (0.0 if k == 1 else -0.0)),
    "NumPy scalar": lambda x, k: x * np.float64(k),
    "array": lambda x, k: x * np.full(2, k),
    "power": lambda x, k: x ** int(k + 1),
    "index": lambda x, k: x[int(k) - 1],
    "operation": lambda x, k: jnp.sin(x) if k == 1 else jnp.cos(x),
    "order of operands": lambda x, k: functools.reduce(jnp.subtract, [x, x * x][:: 1 if k == 1 else -1]),
    "choice of output": lambda x, k: (x + 1, x + 2)[int(k) - 1],
    "scan body": scanned,
    "array in a scan body": scanned_over_array,
    "branch": lambda x, k: lax.cond(x[0] > 0, lambda: x * k, lambda: x),
    "while body": lambda x, k: lax.while_loop(lambda y: y[0] < 9, lambda y: y + 4 * k, x)[1] * k,
    "reducer": lambda x, k: lax.reduce(x, 0.0, lambda a, b: a + b if k == 1 else jnp.maximum(a, b), [0]),
    "nested jit": lambda x, k: jax.jit(lambda y: y * k)(x),
    "array in a nested jit": lambda x, k: jax.jit(functools.partial(jnp.multiply, np.full(2, k)))(x),
    "checkpoint": lambda x, k: jax.checkpoint(lambda y: y * k)(x),
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_programs_with_equal_code_differ_only_by_their_data(variant):
    x = Vector([np.array([2.0, 3.0])])
    first, second = (trace(lambda v, k=k: variant(v.blocks[0], k), x) for k in (1.0, 2.0))
    reused = type(first)(first.code if first.code == second.code else second.code, second.data)
    assert_array_equal(reused(x), variant(jnp.array([2.0, 3.0]), 2.0))
    assert np.any(first(x) != reused(x))


def test_no_array_of_the_caller_is_donated():
    start, centre, upper, index = jnp.zeros(2), jnp.ones(2), jnp.full(2, 5.0), jnp.arange(2)
    weights, gtol, budget = jnp.full(2, 0.5), jnp.float64(1e-8), jnp.int32(50)

    def fun(p, centre):
        return distance(p["x"][p["index"]], centre), centre

    options = {"has_aux": True, "bounds": (None, upper), "l1": weights, "scale": upper, "gtol": gtol}
    options |= {"max_iterations": budget, "precondition": lambda v: {"x": weights * v["x"], "index": None}}
    first = run(fun, {"x": start, "index": index}, (centre,), **options)
    run(fun, first.params, (first.aux,), **options)
    run(fun, first.state, (centre,), has_aux=True)
    step(fun, init({"x": start, "index": index}, bounds=(None, upper)), (centre,), has_aux=True, donate=True)
    kept = (start, centre, upper, index, weights, gtol, budget, first)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(kept))
