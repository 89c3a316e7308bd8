"""A number in `params` that could be an unknown is optimised or refused. Dicts of options may leave keys out."""

import collections
import dataclasses
import functools
from types import SimpleNamespace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxlbfgs import ask, init, multistart, run, step, tell
from jaxlbfgs._problem.objective import trace_objective
from tests.problem.test_errors import raises

W = np.zeros(2)


def accepted(fun, params, **options):
    """All that `run` checks, without compiling a solve."""
    return trace_objective(fun, init(params, **options), (), False, "reverse")


def offset(p):
    return jnp.sum((p["w"] + p["b"] - 3) ** 2)


@pytest.mark.parametrize("w", [W, np.float32(1)])
@pytest.mark.parametrize("b", [0, np.int64(0), jnp.array(0), np.zeros(2, np.uint8)], ids=repr)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, eqx.filter_jit], ids=["eager", "jit", "filter_jit"])
@pytest.mark.standard_dtypes
def test_an_integer_that_fun_computes_with_is_refused(w, b, wrap):
    with raises(TypeError, "params['b']", "float", "fixed="):
        wrap(lambda params: run(offset, params))({"w": w, "b": b})


@pytest.mark.parametrize("use", [float, np.exp, lambda b: b if b >= 0 else 0.0], ids=["float", "numpy", "if"])
def test_so_is_one_that_it_computes_with_outside_jax(use):
    with raises(TypeError, "params['b']", "float", "fixed="):
        run(lambda p: jnp.sum((p["w"] - use(p["b"])) ** 2), {"w": W, "b": 0})


@pytest.mark.standard_dtypes
def test_every_entry_point_refuses_it():
    params = {"w": W, "b": 0}
    with raises(TypeError, "params['b']", "0.0"):
        step(offset, init(params))
    with raises(TypeError, "params['b']"):
        multistart(offset, {"w": np.zeros((3, 2)), "b": np.arange(3)})
    with raises(TypeError, "params['b']", "grad has a slope"):
        tell(init(params), 1.0, {"w": W, "b": 2.0})
    with raises(TypeError, "params['b']"):
        run(lambda p: (jax.pure_callback(np.sin, p["w"][0], p["w"][0] + p["b"]), p), params, gradient="given")


@pytest.mark.parametrize(
    ("n", "use"),
    [
        (2, lambda w, n: w),
        (2, lambda w, n: sum(w**k for k in range(n))),
        (2, lambda w, n: w.reshape(n, -1) / n),
        (np.array([1, 0]), lambda w, n: w[n]),
        (np.array([1, 0]), lambda w, n: jnp.where(n == 1, w, 0)),
        (np.array([1, 0]), lambda w, n: jax.nn.one_hot(n, 2) @ w),
        (jax.random.PRNGKey(0), lambda w, n: w + jax.random.normal(n, (2,))),
    ],
)
def test_an_integer_that_could_be_no_unknown_is_carried(n, use):
    accepted(lambda p: jnp.sum(use(p["w"], p["n"]) ** 2), {"w": W, "n": n})


class Scaled(eqx.Module):
    weight: jax.Array
    shift: float
    width: int
    activation: object = functools.partial(jax.nn.leaky_relu, negative_slope=0.1)

    def loss(self):
        return jnp.sum(self.activation(self.weight * self.width**-0.5 + self.shift))


def test_the_annotation_of_a_field_decides():
    accepted(Scaled.loss, Scaled(W, 0.0, 4))
    accepted(Scaled.loss, Scaled(W, 0.0, 4, jax.nn.relu))
    with raises(TypeError, "params.shift"):
        accepted(Scaled.loss, Scaled(W, 0, 4))


def test_the_counter_of_an_equinox_state():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch", inference=True)
    accepted(lambda p: jnp.sum(p[0](W, p[1])[0]), (norm, state))


@dataclasses.dataclass(slots=True)
class Record:
    b: object


class Layer:
    def __init__(self):
        self.parts = [SimpleNamespace(b=W)]

    def __call__(self): ...


@pytest.mark.parametrize(
    "hidden",
    [Record(W), Record(0), SimpleNamespace(b=1.0), Layer(), collections.UserDict(b=W)],
    ids=lambda value: type(value).__name__,
)
def test_numbers_in_an_object_that_is_no_pytree(hidden):
    params = {"w": W, "object": hidden}
    for call in (init, functools.partial(run, lambda p: p["w"].sum())):
        with raises(TypeError, "params['object']", "b", "register_dataclass", "fixed="):
            call(params)
    assert ask(init(params, fixed={"object": True}))["object"] is hidden


class Pair(NamedTuple):
    first: float
    second: float


def test_a_dict_names_the_children_of_any_container_and_may_leave_some_out():
    params = {"pair": Pair(0.0, 0.0), "list": [0.0, 0.0], "other": 0.0}
    found = ask(init(params, bounds=({"pair": {"second": 1}, "list": {0: 2}}, {}), l1={}, scale={"other": 3}))
    assert_array_equal(jax.tree.leaves(found), [2, 0, 0, 0, 1])
    with raises(ValueError, "scale['pair']", "'secnod'", "params['pair']", "Did you mean 'second'?"):
        init(params, scale={"pair": {"secnod": 1}})
