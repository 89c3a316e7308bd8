"""Turn the user's `fun` into a program from a vector to its value and gradient."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._method.state import Aux, State
from jaxlbfgs._problem import fixed
from jaxlbfgs._problem.integers import check_closed_over_integers, check_integer_args
from jaxlbfgs._problem.left_out import check_objective
from jaxlbfgs._problem.shard_map import check_axes, check_differentiable
from jaxlbfgs._tracing.program import Program, is_argument_data, split, trace, trace_final
from jaxlbfgs._vectors.layout import Layout, PyTree, is_array
from jaxlbfgs._vectors.leaves import is_foreign_array, is_traced, like_params
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.vector import Vector

FORWARD_BATCH = 128  # Tangents pushed at once in forward mode, which bounds its memory.
_JITTED = type(jax.jit(abs))


class Evaluation(NamedTuple):
    value: jax.Array
    g: Vector
    aux: Aux


@record
class Undifferentiated:
    """What `fun` returned, where the gradient is still to be taken in `mode`."""

    value: jax.Array
    aux: Aux
    mode: str = static()


def check_value(value: Any, name: str, hint: str = "") -> Any:
    """Return `value`, which must be one real number."""
    if not (is_array(value) or isinstance(value, float | int)):
        raise TypeError(f"{name} must be a real scalar, not a {type(value).__name__}.{hint}")
    if is_array(value) and value.size != 1:
        raise TypeError(f"{name} must be a scalar, but has shape {value.shape}. Reduce it, for instance by a sum.")
    if is_array(value) and value.dtype.kind in "cb":
        raise TypeError(f"{name} must be a real number, but has dtype {value.dtype}.")
    return value


def _pair(output: Any, expected: str, cause: str) -> tuple[Any, Any]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(f"With {cause}, fun must return {expected}, but it returned {jax.tree.structure(output)}.")
    return output[0], output[1]


@dataclasses.dataclass(frozen=True)
class _OnVector:
    """`fun` as a function of a vector, which checks what it returns."""

    fun: Callable[..., Any] = dataclasses.field(compare=False)  # Each function has a cache of its own.
    layout: Layout
    has_aux: bool
    gradient: str

    def __call__(self, x: Vector, args: tuple[Any, ...], l1: list[Any], carried: list[Any]) -> Any:
        layout = self.layout
        value, grad, aux = self.outputs(layout.merge(layout.unpack(x), carried), args)
        check_axes(value, x, "The value of fun")
        value = fixed.with_penalty(value, layout, l1, carried)
        if self.gradient == "given":
            return Evaluation(value, layout.pack_gradient(like_params("grad", grad, layout)), Aux(*split(aux)))
        return Undifferentiated(value, Aux(*split(aux)), self.gradient)

    def outputs(self, params: PyTree, args: tuple[Any, ...]) -> tuple[jax.Array, PyTree, PyTree]:
        """The value, any given gradient, and the auxiliary output."""
        output, grad = _call(self.fun, params, args), None
        if self.gradient == "given":
            expected = "((value, aux), grad)" if self.has_aux else "(value, grad)"
            output, grad = _pair(output, expected, 'gradient="given"')
        value, aux = _pair(output, "(value, aux)", "has_aux=True") if self.has_aux else (output, None)
        hint = ' For (value, aux) pass has_aux=True; for (value, grad) pass gradient="given".'
        value = jnp.asarray(check_value(value, "The value of fun", hint)).reshape(())
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"The value of fun must be floating-point, but has dtype {value.dtype}.")
        return value, grad, aux


def trace_objective(fun: Callable[..., Any], state: State, args: Any, has_aux: bool, gradient: str) -> Program:
    """Call `fun` once, on tracers. A jitted `fun` keeps its first trace in any case, so ours is reused too."""
    if not callable(fun):
        raise TypeError(f"fun must be callable, not a {type(fun).__name__}. The order is (fun, params, args).")
    if gradient not in ("reverse", "forward", "given"):
        raise ValueError(f'gradient must be "reverse", "forward" or "given", not {gradient!r}.')
    if has_aux not in (True, False):
        raise TypeError(f"has_aux must be True or False, not {has_aux!r}.")
    check_integer_args(args)
    problem, layout, args = state.problem, state.problem.layout, args if isinstance(args, tuple) else (args,)

    # Copies, because the state may be donated to a call that also reads the program's data.
    own = fixed.l1_weights(problem), problem.carried
    inputs = args, *jax.tree.map(lambda a: a if is_traced(a) else jax.device_put(a, may_alias=False), own)
    owner = fun if type(fun) is _JITTED else None
    on_vector = _OnVector(weakref.proxy(fun) if owner else fun, layout, has_aux, gradient)
    objective = trace(on_vector, state.x, inputs, owner=owner)
    check_closed_over_integers(objective, fun, lambda: trace(on_vector, state.x, inputs, owner=owner))
    check_differentiable(objective.code.jaxpr, gradient, layout)
    check_objective(lambda params: on_vector.outputs(params, jax.tree.map(_staged, args))[0], problem, state.x)
    return objective


def _staged(leaf: Any) -> Any:
    """A NumPy array could not be indexed by a tracer."""
    return jnp.asarray(leaf) if is_argument_data(leaf) else leaf


def with_carried(objective: Program, carried: list[Any]) -> Program:
    """`objective`, for other values of the arrays in params that are not optimised. They come last in its data."""
    return dataclasses.replace(objective, data=(*objective.data[: len(objective.data) - len(carried)], *carried))


def _note_non_arrays(error: Exception, args: tuple[Any, ...]) -> None:
    for i, arg in enumerate(args):
        if isinstance(arg, list) or is_foreign_array(arg):
            error.add_note(f"args[{i}] is a {type(arg).__name__}. If fun expects an array, pass np.asarray of it.")


def _full_precision() -> contextlib.AbstractContextManager[Any]:
    """An accelerator's default products keep about three digits, which is noise to a line search.

    A CPU always keeps them all, and is slower if it is asked to. A precision that the user chose stands.
    """
    if jax.default_backend() == "cpu" or jax.config.jax_default_matmul_precision is not None:  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def _call(fun: Callable[..., Any], params: PyTree, args: tuple[Any, ...]) -> Any:
    try:
        with _full_precision():
            return fun(params, *args)
    except jax.errors.JAXTypeError as error:
        _note_non_arrays(error, args)
        error.add_note(
            "jaxlbfgs traces fun as jax.jit does: params, and the arrays and floats in args, are abstract. "
            "Write fun with jax.numpy, or drive a function that JAX cannot trace with init, ask and tell. "
            "If fun needs a leaf of params as a Python integer, give True for it in fixed=."
        )
        raise
    except (TypeError, AttributeError) as error:
        if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:  # never entered
            error.add_note(
                f"jaxlbfgs calls fun(params, *args), here with len(args) = {len(args)}. A tuple, named or not, is "
                "unpacked. Any other args, such as a list, a dict or None, is passed as one argument."
            )
        elif type(params) in (list, tuple) and all(
            is_array(leaf) and not leaf.ndim for leaf in jax.tree.leaves(params)
        ):
            raise TypeError(
                f"fun failed on params, which is a {type(params).__name__} and reaches fun as one: {error}. "
                "If fun expects an array, start from jnp.array(params)."
            ) from error
        else:
            _note_non_arrays(error, args)
        raise


def evaluate(objective: Program, x: Vector) -> Evaluation:
    """The value, gradient and auxiliary output at `x`."""
    shapes = objective.output_shapes()
    if isinstance(shapes, Evaluation):
        return objective(x)

    def value_and_aux(x: Vector) -> tuple[jax.Array, Aux]:
        output = objective(x)
        return output.value, output.aux

    try:
        if shapes.mode == "reverse":
            (value, aux), g = jax.value_and_grad(value_and_aux, has_aux=True)(x)
        else:
            (value, aux), g = _forward(value_and_aux, x)
    except (ValueError, TypeError, NotImplementedError) as error:
        error.add_note(
            f'jaxlbfgs was differentiating fun with gradient="{shapes.mode}". A lax.while_loop needs "forward", '
            'a custom_vjp needs "reverse", and a callback needs "given".'
        )
        raise
    return Evaluation(value, g, aux)


def _forward(function: Callable[[Vector], tuple[jax.Array, Aux]], x: Vector) -> tuple[Any, Vector]:
    """What `jax.value_and_grad` returns, from one tangent for each unknown."""
    size = sum(block.size for block in x.blocks)
    batches = math.ceil(size / FORWARD_BATCH)

    def along(index: jax.Array) -> tuple[Any, jax.Array]:
        tangent = x.unravel(jax.nn.one_hot(index, size, dtype=x.dtype))
        value, slope, aux = jax.jvp(function, (x,), (tangent,), has_aux=True)
        return (value, aux), slope

    indices = jnp.arange(batches * math.ceil(size / batches)).reshape(batches, -1)
    outputs, slopes = lax.map(jax.vmap(along, out_axes=(None, 0)), indices)
    return jax.tree.map(lambda leaf: leaf[0], outputs), x.unravel(slopes.ravel()[:size].astype(x.dtype))


def cacheable(objective: Program, like: Vector) -> Program:
    """An equivalent program whose structure decides its gradient too.

    A custom derivative rule is Python code that may have changed, so its gradient is traced now. Any other
    gradient follows from the jaxpr, and tracing it (several times the work) can wait for a compilation.
    """
    if not objective.code.has_rules:
        return objective
    return trace_final(lambda x, objective: evaluate(objective, x), like, (objective,))
