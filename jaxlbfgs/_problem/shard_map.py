"""A solve inside `shard_map`: which devices share it.

The types decide. Along an axis where the objective's value varies, each device has a solve of its own. Along one
where the parameters vary and the value does not, as after a `psum`, the devices hold parts of one solve. Where
neither varies, they repeat one solve, perhaps on their parts of the data.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxlbfgs._method import access
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.result import Result
from jaxlbfgs._vectors.layout import Layout, PyTree
from jaxlbfgs._vectors.leaves import split_params
from jaxlbfgs._vectors.sharding import NO_AXES, Axes, manual_axes, varying
from jaxlbfgs._vectors.vector import Vector

# `lax.custom_linear_solve` makes all its operands vary alike, which breaks the types in its own rules.
NO_SHARED_DERIVATIVE = (
    "JAX cannot differentiate a solve that several devices share inside shard_map. Call run outside shard_map, "
    "on the sharded arrays, and use shard_map inside fun if you need it."
)


def is_shared(state: State, data: PyTree) -> bool:
    """Whether devices work together on this solve, inside `shard_map`."""
    return bool(manual_axes() and varying((state.x, data)) - varying(access.summary(state).status))


def value_axes(fun: Callable[..., Any], params: PyTree, args: Any, fixed: PyTree) -> Axes | None:
    """The axes along which `fun` varies, at the cost of one more trace. None where no new solve needs them."""
    if not manual_axes() or not callable(fun) or isinstance(params, State | Result):
        return None
    layout, leaves, carried = split_params(params, fixed=fixed)
    args, found = args if isinstance(args, tuple) else (args,), []

    def probe() -> None:
        output = fun(layout.merge(list(map(jnp.asarray, leaves)), carried), *args)
        found.append(varying(jax.tree.leaves(output)[:1]))  # The value comes first, beside aux or a gradient too.

    jax.eval_shape(probe)
    return found[0]


def roles_of_axes(params: PyTree, options: PyTree, of_value: Axes | None) -> tuple[Axes, Axes]:
    """The axes across which one solve is split, and those along which the solves are apart."""
    if not manual_axes():
        return NO_AXES, NO_AXES
    of_params = varying(params)
    if of_value is None:
        of_value = of_params
        floats = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array) and leaf.dtype.kind in "fc"]
        if any(varying(leaf) != varying(floats) for leaf in floats):
            raise ValueError(
                f"Only some leaves of params vary along {sorted(of_params)} of shard_map. For one solve that is "
                "split over the devices, call run. For a solve on each, make every leaf vary with jax.lax.pcast."
            )
    across = of_params - of_value
    return across, (of_value | varying(options)) - across


def check_axes(value: Any, x: Vector, name: str) -> None:
    """A state cannot change which devices share it. They would disagree on the next step, or wait for ever."""
    apart = varying(x) - x.across
    if extra := varying(value) - apart:
        raise ValueError(
            f"{name} varies along {sorted(extra)} of shard_map, but the devices there share one state. Sum it with "
            "jax.lax.psum. Or, for a solve on each device, make params vary with jax.lax.pcast before init."
        )
    if missing := apart - varying(value):
        raise ValueError(
            f"{name} is the same along {sorted(missing)} of shard_map, but each device there has a state of its own. "
            "For one solve that is split over the devices, pass params to run, or call init outside shard_map."
        )


def check_differentiable(objective: Jaxpr, gradient: str, layout: Layout) -> None:
    """Refuse the cases in which JAX would give a wrong gradient without complaint."""
    if gradient == "forward" and layout.across:
        raise ValueError('gradient="forward" needs all of params on one device, but shard_map splits it.')
    if gradient != "given" and (axes := manual_axes()) and _sums_untyped(objective, axes):
        raise ValueError(
            "fun calls psum or pmean inside a shard_map with check_vma=False. JAX then gives each device only its "
            "own part of the gradient, and nothing shows which devices share the solve. Leave check_vma on, "
            "and use shard_map in place of pmap, which turns it off."
        )


def _sums_untyped(jaxpr: Jaxpr, axes: Axes) -> bool:
    """Where the types are kept, a `psum` becomes a primitive of another name."""
    return any(
        (equation.primitive.name == "psum" and not axes.isdisjoint(equation.params["axes"]))
        or any(_sums_untyped(inner, axes) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )
