"""A `vmap` that keeps the lanes on the last axis of every intermediate.

JAX's own rules move them to the front, where a CPU's vector instructions run along a handful of unknowns instead of
along the lanes. So this interprets the jaxpr, with rules of its own for the arithmetic, and JAX's for the rest.
`python -m benchmarks.batches` shows the effect.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn, Literal

from jaxlbfgs._vectors.record import record

MOST_TERMS = 32  # A reduction up to this long is written out, since XLA vectorises none along an outer axis.
MOST_REPEATED = 8  # Operations that several kernels may each repeat, before their result is stored instead.

# fmt: off
ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clamp",
    "complex", "conj", "convert_element_type", "copy", "cos", "cosh", "div", "eq", "erf", "erfc", "exp", "exp2",
    "expm1", "floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt",
    "max", "min", "mul", "ne", "neg", "not", "or", "pow", "real", "reduce_precision", "rem", "round", "rsqrt",
    "select_n", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor",
})
# fmt: on
_FOLDS = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}
CALLS = {"jit": "jaxpr"} | dict.fromkeys(("eval_jaxpr", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")


@record
class _Lanes:
    """A value that differs between the lanes. Any other value is a plain array."""

    array: jax.Array


def _is_lanes(value: Any) -> bool:
    return isinstance(value, _Lanes)


def lanes_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for use under `vmap` on a CPU. It must close over no tracer, and cannot be differentiated."""
    traced = jax.jit(lambda *trees: function(*trees))  # One trace serves with and without the lanes.
    mapped = custom_vmap(traced)

    @mapped.def_vmap
    def rule(width: int, batched: Any, *trees: Any) -> tuple[Any, Any]:
        one = jax.tree.map(lambda array, has: array[0] if has else array, trees, tuple(batched))
        closed, shapes = jax.make_jaxpr(traced, return_shape=True)(*one)
        pairs = zip(jax.tree.leaves(trees), jax.tree.leaves(batched), strict=True)
        values = _Interpreter(width).call(closed, [_Lanes(jnp.moveaxis(a, 0, -1)) if has else a for a, has in pairs])
        outputs = [jnp.moveaxis(value.array, -1, 0) if _is_lanes(value) else value for value in values]
        structure = jax.tree.structure(shapes)
        return jax.tree.unflatten(structure, outputs), jax.tree.unflatten(structure, map(_is_lanes, values))

    return mapped


# XLA computes such an array once and keeps it, rather than again in every kernel and element that reads it.
_stored = lax.optimization_barrier


def _bind(equation: JaxprEqn, *arrays: Any) -> list[Any]:
    primitive = equation.primitive
    outputs = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def _is_short(equation: JaxprEqn, axes: Sequence[int]) -> bool:
    return 0 < math.prod(equation.invars[0].aval.shape[axis] for axis in axes) <= MOST_TERMS  # type: ignore[attr-defined]


def _terms(array: jax.Array, axes: Sequence[int]) -> Sequence[jax.Array]:
    """The slices of `array` that a reduction over `axes` combines."""
    terms = [array]
    for i, axis in enumerate(axes):
        remaining = axis - sum(earlier < axis for earlier in axes[:i])
        terms = [part for term in terms for part in jnp.unstack(term, axis=remaining)]
    return terms


class _Interpreter:
    def __init__(self, width: int):
        self.width = width
        self.costs: WeakKeyDictionary[_Lanes, int] = WeakKeyDictionary()  # operations since the last stored values

    def call(self, closed: Any, values: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *values], strict=True))
        readers = [jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns)]
        uses = collections.Counter(key for atoms in readers for key in set(map(id, atoms)))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, list(map(read, equation.invars)))
            for variable, value in zip(equation.outvars, outputs, strict=True):
                repeated = uses[id(variable)] > 1 and self._cost(value) > MOST_REPEATED
                known[variable] = _Lanes(_stored(value.array)) if repeated else value
        return list(map(read, jaxpr.outvars))

    def _cost(self, *values: Any) -> int:
        return sum(self.costs.get(value, 0) for value in values if _is_lanes(value))

    def _fused(self, array: jax.Array, cost: int) -> list[Any]:
        """The outputs of an equation that XLA may fuse into its readers."""
        value = _Lanes(array)
        self.costs[value] = cost
        return [value]

    def _spread(self, value: Any, shape: Sequence[int] | None = None, axes: Sequence[int] | None = None) -> jax.Array:
        """`value` with lanes, broadcast to `shape`, of which it has the given `axes`."""
        own = value.array.shape[:-1] if _is_lanes(value) else jnp.shape(value)
        shape, axes = own if shape is None else shape, range(len(own)) if axes is None else axes
        if not _is_lanes(value):
            return lax.broadcast_in_dim(value, (*shape, self.width), axes)
        array = _stored(value.array) if self._cost(value) and math.prod(own) < math.prod(shape) else value.array
        return lax.broadcast_in_dim(array, (*shape, self.width), (*axes, len(shape)))

    def _like(self, values: list[Any], others: list[Any]) -> list[Any]:
        """`values`, with lanes wherever `others` have them."""
        return [_Lanes(self._spread(v)) if _is_lanes(o) else v for v, o in zip(values, others, strict=True)]

    def _apply(self, equation: JaxprEqn, values: list[Any]) -> list[Any]:
        if not any(map(_is_lanes, values)):
            return _bind(equation, *values)
        name, params, first = equation.primitive.name, equation.params, values[0]
        shape = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
        if name in ELEMENTWISE or (name == "bitcast_convert_type" and shape == first.array.shape[:-1]):
            return self._fused(_bind(equation, *(self._spread(v, shape) for v in values))[0], self._cost(*values) + 1)
        if name == "broadcast_in_dim":
            array = self._spread(first, shape, params["broadcast_dimensions"])
            return self._fused(array, self._cost(first) if array.size == first.array.size else 0)
        if name == "reshape" and params["dimensions"] is None:
            return self._fused(first.array.reshape(*shape, self.width), self._cost(first))
        if name == "transpose":
            return self._fused(first.array.transpose(*params["permutation"], len(shape)), self._cost(first))
        if name in ("concatenate", "stack"):
            return self._fused(_bind(equation, *map(self._spread, values))[0], self._cost(*values))
        if name in _FOLDS and _is_short(equation, params["axes"]):
            return [_Lanes(_stored(functools.reduce(_FOLDS[name], _terms(first.array, params["axes"]))))]
        if name == "reduce" and _is_short(equation, params["dimensions"]) and not shape:
            return self._reduce(params["jaxpr"], params["dimensions"], values)
        if (
            name == "dot_general"
            and _is_short(equation, (axes := params["dimension_numbers"])[0][0])
            and not axes[1][0]
        ):
            return self._product(*values, axes[0], equation.outvars[0].aval)  # type: ignore[call-arg]
        if name == "optimization_barrier":
            return lax.optimization_barrier(values)
        if name in CALLS:
            return self.call(params[CALLS[name]], values)
        if name == "cond" and not _is_lanes(first):
            return self._branch(params, first, values[1:])
        if name == "while" and (ended := self._loop(params, values)) is not None:
            return ended
        return self._by_vmap(equation, values)

    def _by_vmap(self, equation: JaxprEqn, values: list[Any]) -> list[Any]:
        """JAX's own rule. A result that it leaves the same in all lanes stays so, since branches rest on that:
        those on `any_lane`, and those by which Equinox and Diffrax raise their errors."""
        axes, shared = [-1 if _is_lanes(value) else None for value in values], {}

        def bind(*arrays: Any) -> dict[int, Any]:
            outputs, mapped = dict(enumerate(_bind(equation, *arrays))), type(arrays[axes.index(-1)])
            shared.update({i: output for i, output in outputs.items() if type(output) is not mapped})
            return {i: output for i, output in outputs.items() if i not in shared}

        own = jax.vmap(bind, axes, -1)(*(value.array if _is_lanes(value) else value for value in values))
        cost = self._cost(*values)
        return [self._fused(own[i], cost)[0] if i in own else shared[i] for i in range(len(equation.outvars))]

    def _reduce(self, combine: Any, axes: Sequence[int], values: list[Any]) -> list[Any]:
        operands, totals = values[: len(values) // 2], values[len(values) // 2 :]
        for terms in zip(*(_terms(self._spread(operand), axes) for operand in operands), strict=True):
            totals = self.call(combine, [*totals, *map(_Lanes, terms)])
        return [_Lanes(_stored(self._spread(total))) for total in totals]

    def _product(self, a: Any, b: Any, axes: tuple[Sequence[int], Sequence[int]], result: Any) -> list[Any]:
        a, b = (_stored(v.array) if self._cost(v) else self._spread(v) for v in (a, b))
        shape, split = (*result.shape, self.width), a.ndim - 1 - len(axes[0])
        left = (lax.broadcast_in_dim(term, shape, (*range(split), result.ndim)) for term in _terms(a, axes[0]))
        right = (lax.broadcast_in_dim(term, shape, range(split, len(shape))) for term in _terms(b, axes[1]))
        products = (p.astype(result.dtype) * q.astype(result.dtype) for p, q in zip(left, right, strict=True))
        return [_Lanes(_stored(functools.reduce(jnp.add, products)))]

    def _branch(self, params: Any, index: jax.Array, operands: list[Any]) -> list[Any]:
        if platforms := params.get("branches_platforms"):
            on_cpu = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return self.call(params["branches"][on_cpu], operands)
        branches = [jax.jit(functools.partial(self.call, branch)) for branch in params["branches"]]  # traced once
        ends = [jax.eval_shape(branch, operands) for branch in branches]

        def take(branch: Any, operands: list[Any]) -> list[Any]:
            return functools.reduce(self._like, ends, branch(operands))

        return lax.switch(index, [functools.partial(take, branch) for branch in branches], operands)

    def _loop(self, params: Any, values: list[Any]) -> list[Any] | None:
        """None if the lanes may disagree on whether to go on."""
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        body = jax.jit(functools.partial(self.call, params["body_jaxpr"]))  # traced once for each set of lanes

        def trip(carry: list[Any]) -> list[Any]:
            return self._like(body([*values[tested:fixed], *carry]), carry)

        def going(carry: list[Any]) -> Any:
            return self.call(params["cond_jaxpr"], [*values[:tested], *carry])[0]

        carry = values[fixed:]
        while list(map(_is_lanes, after := jax.eval_shape(trip, carry))) != list(map(_is_lanes, carry)):
            carry = self._like(carry, after)
        return None if _is_lanes(jax.eval_shape(going, carry)) else lax.while_loop(going, trip, carry)
