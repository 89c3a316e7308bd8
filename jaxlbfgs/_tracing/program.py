"""Traced functions that are equal when they compute the same thing.

Caching on a function's identity recompiles for every fresh lambda, and returns stale answers once a global
has changed. So the user's function is traced on every call. What it closes over becomes data, and the
structure of the remaining jaxpr is the key under which compiled solvers are kept.
"""

import copy
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxlbfgs._tracing.callbacks import Loan
from jaxlbfgs._tracing.rewrite import detach, hoist, is_large
from jaxlbfgs._tracing.structure import structure
from jaxlbfgs._vectors.layout import PyTree, Static, is_array, is_key, snapshot
from jaxlbfgs._vectors.leaves import is_staging, is_traced
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.vector import Vector

MOST_COMPILED = 64  # structures of objectives, each with its compiled programs
MOST_WITH_CALLBACKS = 4  # Under `vmap` or `grad` alone, a program holds its host callbacks and their closures.


class _Key:
    """A large key, with its hash computed once."""

    def __init__(self, *parts: Hashable):
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.parts == other.parts


class Code:
    """A jaxpr, compared by structure. `has_rules` says that the structure leaves its derivative open."""

    def __init__(self, jaxpr: Jaxpr, outputs: Any):
        self.jaxpr, self.outputs = jaxpr, outputs
        found = structure(jaxpr)
        self.has_rules, self.calls_back = found.has_rules, found.calls_back
        self.key = _Key(found.key, tuple(map(contents, found.arrays)), outputs)

    def detached(self) -> Code:
        """Equal code that keeps nothing of the user's alive. It must not be differentiated if it `has_rules`."""
        code = copy.copy(self)
        code.jaxpr = detach(self.jaxpr, {})
        return code

    def borrowing(self, loan: Loan) -> Code:
        """Detached code without its host callbacks. It equals no other, since it runs only during this `loan`."""
        code = copy.copy(self)
        code.jaxpr = detach(self.jaxpr, loan.stand_ins(structure(self.jaxpr).callbacks))
        code.key = _Key(*self.key.parts, loan)
        return code

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.key == other.key

    def __repr__(self) -> str:
        return f"Code({len(self.jaxpr.eqns)} equations)"


def contents(array: Any) -> Any:
    """A constant's value as a key: its bytes or their digest, or a unique object if they cannot be read."""
    if not ((is_array(array) or np.isscalar(array)) and getattr(array, "is_fully_addressable", True)):
        return object()
    if is_key(array):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    data = np.asarray(array).tobytes()
    return hashlib.sha256(data).digest() if is_large(array) else data


@record
class Program:
    """A traced function of a vector. As a pytree, its leaves are the data that it depends on."""

    code: Code = static()
    data: tuple[Any, ...]

    def __call__(self, vector: Vector) -> PyTree:
        return join(self.code.outputs, jax.core.eval_jaxpr(self.code.jaxpr, [], *self.data, *vector.blocks))

    def detached(self) -> Program:
        return Program(self.code.detached(), self.data)

    def output_shapes(self) -> PyTree:
        """The outputs, with a shape and a dtype in place of each array."""
        return join(self.code.outputs, [variable.aval for variable in self.code.jaxpr.outvars])


def split(tree: PyTree, is_data: Callable[[Any], bool] = is_array) -> tuple[Hashable, list[Any]]:
    """Separate a tree into a hashable skeleton and its data."""
    flat, nodes = jax.tree.flatten(tree)
    skeleton = nodes, tuple(None if is_data(leaf) else Static(leaf) for leaf in flat)
    return skeleton, [leaf for leaf in flat if is_data(leaf)]


def join(skeleton: Any, data: list[Any]) -> PyTree:
    nodes, slots = skeleton
    remaining = iter(data)
    return nodes.unflatten([next(remaining) if slot is None else slot.value for slot in slots])


def is_argument_data(leaf: Any) -> bool:
    """Integers, booleans and strings stay Python values, so that they can set shapes and choose branches."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | float | complex)


@record
class Parts:
    """What `split` returns, as a pytree whose leaves are the data."""

    skeleton: Any = static()
    data: list[Any]


def _flat(function: Callable[..., PyTree], skeleton: Hashable) -> Callable[..., tuple[Any, Parts]]:
    def flat(data: list[Any], vector: Vector) -> Parts:
        return Parts(*split(function(vector, *join(skeleton, data))))

    return jax.make_jaxpr(flat, return_shape=True)


_recalled: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def trace(function: Callable[..., PyTree], like: Vector, args: PyTree = (), *, owner: Any = None) -> Program:
    """Trace `function(vector, *args)` once, for vectors like `like`.

    While an `owner` lives, JAX may recall the trace of an equal function, which must hold that owner only weakly.
    """
    skeleton, data = split(args, is_argument_data)
    flat = _flat if owner is None else _recalled.setdefault(owner, functools.lru_cache(MOST_COMPILED)(_flat))
    closed, outputs = flat(function, skeleton)(data, like)
    jaxpr, constants = hoist(closed)
    return Program(Code(jaxpr, outputs.skeleton), tuple(map(snapshot, (*constants, *data))))


def trace_final(function: Callable[..., PyTree], like: Vector, args: PyTree = ()) -> Program:
    """As `trace`, for a program that will only be evaluated.

    A high-level primitive, such as `lax.custom_root`, is Python code. So it gives way to what it expands to.
    """
    program = trace(function, like, args)
    if not (program.code.jaxpr.is_high and structure(program.code.jaxpr).is_unique):
        return program
    evaluate = functools.partial(jax.core.eval_jaxpr, program.code.jaxpr, [])
    jaxpr, constants = hoist(jax.jit(evaluate).trace(*program.data, *like.blocks).lojax.jaxpr)
    return Program(Code(jaxpr, program.code.outputs), (*map(snapshot, constants), *program.data))


def call_compiled(driver: Callable[..., Any], program: Program, state: Any, *rest: Any, donate: bool = False) -> Any:
    """`driver(program, state, *rest)`, compiled once for all programs of this structure.

    The driver may evaluate the program, but must not differentiate one that `has_rules`.
    """
    code, inputs = program.code, (program.data, state, *rest)
    if code.calls_back and is_staging():  # The enclosing program is compiled anyway, and it alone keeps the callbacks.
        return _jit(driver, code.detached(), donate)(*inputs)
    lends = code.calls_back and not is_traced(inputs)  # Otherwise JAX may run the program after this call.
    compiled = (_compiled_with_callbacks if code.calls_back else _compiled)(code.key)
    if (entry := compiled.get((driver, donate, lends))) is None:
        loan = Loan()
        function = _jit(driver, code.borrowing(loan) if lends else code.detached(), donate)
        entry = compiled[driver, donate, lends] = function, loan
        for holder in _holders(code.jaxpr):
            weakref.finalize(holder, compiled.clear)
    function, loan = entry
    if not lends:
        return function(*inputs)
    with loan.of(structure(code.jaxpr).callbacks):
        return jax.block_until_ready(function(*inputs))


def _jit(driver: Callable[..., Any], code: Code, donate: bool) -> Callable[..., Any]:
    def jaxlbfgs_solve(data: tuple[Any, ...], *rest: Any) -> Any:
        return driver(Program(code, data), *rest)

    return jax.jit(jaxlbfgs_solve, donate_argnums=(1,) if donate else ())


def _holders(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """The innermost jaxprs that hold large data, or an object that is not understood.

    JAX keeps each as long as the function that it came from. What was compiled from it is kept no longer.
    """
    found = structure(jaxpr)
    if found.is_unique or any(map(is_large, found.arrays)):
        bodies = (body for equation in jaxpr.eqns for body in jaxprs_in_params(equation.params))
        inner = [holder for body in bodies for holder in _holders(body)]
        yield from inner if inner and not any(map(is_large, jaxpr.consts)) else [jaxpr]


def _cache(size: int) -> Callable[[_Key], dict[Any, Any]]:
    """From a key to its compiled programs. `jax.clear_caches` empties it."""
    cache: Any = functools.lru_cache(size)(lambda key: {})
    register_backend_cache(cache, "jaxlbfgs")
    return cache


_compiled, _compiled_with_callbacks = _cache(MOST_COMPILED), _cache(MOST_WITH_CALLBACKS)
