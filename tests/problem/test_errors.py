"""Misuse raises at once, naming the argument and the leaf. What only shows under `jit` gets a status."""

import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal
from scipy.optimize import Bounds

from jaxlbfgs import Status, ask, init, multistart, run, step, tell
from tests.problems import ROSENBROCK_START, rosenbrock

PARAMS = {"w": np.zeros(3), "b": 0.0}


def fun(p):
    return jnp.sum(p["w"] ** 2) + p["b"] ** 2


def raises(error, *phrases):
    return pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, phrases)))


@pytest.mark.parametrize(
    ("options", "error", "phrases"),
    [
        ({"bounds": 1.0}, TypeError, ["bounds", "(lower, upper)"]),
        ({"bounds": Bounds(0, 1)}, TypeError, ["(bounds.lb, bounds.ub)"]),
        ({"bounds": {"w": (0, 1), "b": (0, 1)}}, TypeError, ["(lower, upper)", "Split it in two"]),
        ({"bounds": (0, 1, 2)}, TypeError, ["bounds", "(lower, upper)"]),
        ({"bounds": ([0, 0], None)}, ValueError, ["bounds[0]", "does not match params"]),
        ({"bounds": ({"W": 0}, None)}, ValueError, ["bounds[0]", "'W'", "Did you mean 'w'?"]),
        ({"l1": {"other": 1}}, ValueError, ["l1", "'other'", "['b', 'w']"]),
        ({"fixed": {"b": 2.0}}, TypeError, ["fixed['b']", "True", "keeps the value"]),
        ({"fixed": ["b"]}, TypeError, ["fixed[0]", "fixed={'b': True}"]),
        ({"fixed": {"w": [True, False]}}, ValueError, ["fixed['w']", "(2,)", "(3,)"]),
        ({"bounds": (None, {"w": np.ones(2), "b": 1})}, ValueError, ["bounds[1]['w']", "(2,)", "(3,)"]),
        ({"bounds": (None, {"w": 1, "b": [1, 2]})}, ValueError, ["bounds[1]['b']", "(2,)", "()"]),
        ({"bounds": ({"w": [0, 2, 0], "b": 0}, 1)}, ValueError, ["bounds", "lower", "params['w']", "index [1]"]),
        ({"bounds": (np.nan, None)}, ValueError, ["bounds", "nan"]),
        ({"bounds": (np.inf, None)}, ValueError, ["bounds", "inf"]),
        ({"bounds": ("low", None)}, TypeError, ["bounds[0]", "'low'"]),
        ({"bounds": (1j, None)}, TypeError, ["bounds[0]", "complex"]),
        ({"bounds": [(0, 1)] * 4}, ValueError, ["(min, max)", "bounds=([0, 0, 0, 0], [1, 1, 1, 1])"]),
        ({"bounds": np.ones((4, 2))}, ValueError, ["(min, max)", "tuple(bounds.T)"]),
        ({"l1": {"w": -1, "b": 0}}, ValueError, ["l1", "not negative", "params['w']"]),
        ({"l1": np.inf}, ValueError, ["l1", "finite"]),
        ({"scale": {"w": 1, "b": 0}}, ValueError, ["scale", "positive", "params['b']"]),
        ({"precondition": np.eye(4)}, TypeError, ["precondition", "function"]),
        ({"precondition": lambda v: {"w": v["w"][:2], "b": v["b"]}}, ValueError, ["precondition(v)['w']", "(2,)"]),
        ({"method": "newton"}, ValueError, ["method", "newton"]),
        ({"method": "bfgs", "memory": 5}, ValueError, ["memory", "bfgs"]),
        ({"memory": 0}, ValueError, ["memory", "at least 1"]),
        ({"memory": 2.5}, ValueError, ["memory", "whole"]),
        ({"memory": 10**9}, ValueError, ["memory", "at most"]),
        ({"line_search": "exact"}, ValueError, ["line_search", "exact"]),
        ({"gradient": "finite"}, ValueError, ["gradient", "finite"]),
        ({"has_aux": "yes"}, TypeError, ["has_aux"]),
        ({"gtol": -1}, ValueError, ["gtol", "at least 0"]),
        ({"gtol": "1e-5"}, TypeError, ["gtol"]),
        ({"gtol": np.ones(2)}, TypeError, ["gtol"]),
        ({"ftol": np.nan}, ValueError, ["ftol", "nan"]),
        ({"target": np.nan}, ValueError, ["target", "nan"]),
        ({"max_iterations": -1}, ValueError, ["max_iterations"]),
        ({"max_evaluations": 1.5}, ValueError, ["max_evaluations", "whole"]),
        ({"max_line_search": 0}, ValueError, ["max_line_search", "at least 1"]),
        ({"trace": True}, TypeError, ["trace", "whole number"]),
        ({"trace": np.inf}, ValueError, ["trace", "at most"]),
    ],
)
def test_bad_option(options, error, phrases):
    with raises(error, *phrases):
        run(fun, PARAMS, **options)


@pytest.mark.parametrize("bounds", [[(0, 1), (2, 3)], ((0, 1), (2, 3)), [(0, 1), (2, 2)], [(0, None), (0, None)]])
def test_scipys_pairs_are_not_misread_for_two_unknowns(bounds):
    with raises(ValueError, "(min, max)"):
        init(np.zeros(2), bounds=bounds)


@pytest.mark.parametrize("params", [(2, 0), [2.0, 0.0], np.zeros(2)])
@pytest.mark.parametrize("bounds", [((0, None), (0, None)), ([0, 10], [0, 10]), ((0, 5), (1, 5))])
def test_scipys_pairs_do_not_silently_fix_an_unknown(params, bounds):
    with raises(ValueError, "(min, max)", "two arrays"):
        init(params, bounds=bounds)


@pytest.mark.x32
def test_integers_that_jax_would_wrap():
    with raises(ValueError, "args[0]['ms']", "1700000000000", "astype(float)"):
        run(lambda p, data: fun(p), PARAMS, ({"ms": np.array([0, 1_700_000_000_000])},))
    timed = {"w": np.zeros(2), "ms": np.array([0, 1_700_000_000_000])}
    with raises(ValueError, "params['ms']", "1700000000000"):
        run(lambda p: p["w"] @ p["w"], timed, fixed={"ms": True})
    with raises(ValueError, "starts['ms']", "1700000000000"):
        multistart(lambda p: p["w"] ** 2, timed, fixed={"ms": True})


@pytest.mark.parametrize("args", [(), None, [1.0, 2.0], {"a": 1.0, "b": 2.0}])
def test_args_that_do_not_fit_fun(args):
    with raises(TypeError, "missing", "fun(params, *args)", "one argument"):
        run(lambda x, a, b: a * x[0] + b, [0.0, 1.0], args)


def test_a_list_in_args_where_fun_expects_an_array():
    with raises(TypeError, "args[1] is a list", "np.asarray"):
        run(lambda x, t, y: jnp.sum((x * t - y) ** 2), 0.0, (np.ones(2), [1.0, 2.0]))


def test_the_message_names_a_cause_that_the_status_does_not_show():
    def told(value, slope, **options):
        state = init({"x": 0.0, "counts": np.array([0, 0])}, max_evaluations=1000, **options)
        while not state.done:
            state = tell(state, value, {"x": slope, "counts": None})
        return state.result().message

    assert "sqrt" in told(1.0, np.nan) and "sqrt" not in told(np.nan, np.nan)
    assert "not moved" in told(1.0, 0.0, gtol=1e-5) and "not moved" not in told(1.0, 1.0, gtol=1e-5)
    assert "positive definite" in told(1.0, 1.0, precondition=lambda v: jax.tree.map(jnp.negative, v))


@pytest.mark.parametrize(
    ("objective", "options", "error", "phrases"),
    [
        (lambda p: p["w"], {}, TypeError, ["fun", "scalar", "(3,)"]),
        (lambda p: None, {}, TypeError, ["fun", "NoneType"]),
        (lambda p: p["b"] * 1j, {}, TypeError, ["fun", "real"]),
        (lambda p: jnp.argmax(p["w"]), {}, TypeError, ["fun", "floating"]),
        (lambda p: (fun(p), p), {}, TypeError, ["has_aux=True", 'gradient="given"']),
        (fun, {"has_aux": True}, TypeError, ["has_aux=True", "(value, aux)"]),
        (fun, {"gradient": "given"}, TypeError, ["given", "(value, grad)"]),
        (lambda p: (fun(p), p["w"]), {"gradient": "given"}, ValueError, ["grad", "does not match params"]),
        (lambda p: (fun(p), p | {"b": None}), {"gradient": "given"}, ValueError, ["grad['b']", "None"]),
        (lambda p: np.sin(p["b"]), {}, TypeError, ["jax.numpy", "ask and tell"]),
        (lambda p: lax.while_loop(lambda b: b < 1, jnp.exp, p["b"]), {}, ValueError, ['while_loop needs "forward"']),
        (PARAMS, {}, TypeError, ["fun", "callable"]),
    ],
)
def test_bad_objective(objective, options, error, phrases):
    with raises(error, *phrases):
        run(objective, PARAMS, **options)


@pytest.mark.parametrize("params", [None, {}, "x", np.zeros(0), {"on": True}])
def test_nothing_to_optimise(params):
    with raises(ValueError, "params", "nothing to optimise"):
        run(fun, params)


def test_a_list_where_fun_expects_an_array():
    with raises(TypeError, "list", "jnp.array(params)"):
        run(rosenbrock, [-1.2, 1.0])


def test_a_list_of_layers_is_not_blamed_for_a_fault_in_fun():
    with raises(AttributeError, "weight"):
        run(lambda layers: layers[0].weight, [(np.ones(2), np.ones(2))])


def test_scipys_one_pair_for_a_scalar():
    with raises(ValueError, "bounds=(0, 1)"):
        init(0.5, bounds=[(0, 1)])


@pytest.mark.parametrize("leaf", [np.array([1.0, 2.0], object), Fraction(1, 2)], ids=["object", "Fraction"])
def test_numbers_that_jax_cannot_read_are_not_silently_carried(leaf):
    with raises(TypeError, "params['a']", "dtype=float"):
        init({"a": leaf, "b": 0.0})


@pytest.mark.parametrize("options", [{"bounds": (0, None)}, {"l1": 1.0}])
def test_walls_on_a_complex_leaf(options):
    with raises(ValueError, "params['z'] is complex"):
        init({"x": 0.0, "z": 1j}, **options)


@pytest.mark.parametrize("name", ["memory", "trace"])
def test_a_traced_size(name):
    with raises(TypeError, name, "static"):
        jax.jit(lambda size: run(fun, PARAMS, **{name: size}))(3)


def test_misuse_of_states_and_results():
    state = init(PARAMS, memory=4)
    with raises(TypeError, "'maxiter'", "max_iterations"):
        init(PARAMS, maxiter=3)
    with raises(TypeError, "result.state", "result.params"):
        run(fun, state.result())
    with raises(ValueError, "memory=5", "memory=4"):
        run(fun, state, memory=5)
    with raises(TypeError, "state", "init"):
        step(fun, PARAMS)
    with raises(ValueError, "batch", "vmap"):
        ask(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), state))
    with raises(TypeError, "result.message", "jit"):
        jax.jit(lambda state: state.result().message)(state)
    with raises(ValueError, "v['w']", "(2,)"):
        state.result().inverse_hessian({"w": np.ones(2), "b": 1.0})


def test_misuse_of_tell():
    state = init({"a": 0.0, "b": 0.0}, aux=np.zeros(2))
    grad = {"a": 1.0, "b": 1.0}
    with raises(TypeError, "value", "scalar"):
        tell(state, np.ones(2), grad)
    with raises(ValueError, "grad", "does not match params"):
        tell(state, 1.0, 1.0)
    with raises(ValueError, "grad['a']", "None"):
        tell(state, 1.0, None)
    with raises(TypeError, "aux", "(2,)", "(3,)"):
        tell(state, 1.0, grad, np.zeros(3))


def test_invalid_traced_options_give_a_status():
    valid = {"lower": -2.0, "upper": 2.0, "l1": 0.0, "scale": 1.0, "gtol": 1e-5, "target": -1.0}
    valid |= {"max_iterations": 500.0, "max_evaluations": np.inf, "max_line_search": 20.0}
    faults = [("lower", 3.0), ("upper", np.nan), ("l1", -1.0), ("scale", 0.0), ("gtol", -1.0), ("target", np.nan)]
    faults += [("max_iterations", -1.0), ("max_evaluations", np.nan), ("max_line_search", 0.0)]
    cases = [valid] + [valid | {name: value} for name, value in faults]

    @jax.jit
    def solve(lower, upper, **options):
        return run(rosenbrock, ROSENBROCK_START, bounds=(lower, upper), **options)

    results = [solve(**case) for case in cases]
    assert_array_equal([r.status for r in results], [Status.GTOL_REACHED] + [Status.INVALID_INPUT] * len(faults))
    assert not any(r.converged or r.evaluations for r in results[1:])
    assert "lower <= upper" in results[1].message
