"""Check the user's options, once, on the host. What only shows under `jit` is left to a status."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method.state import Problem
from jaxlbfgs._method.stopping import Limits
from jaxlbfgs._problem.fixed import Given, read_given
from jaxlbfgs._tracing.program import Program, trace_final
from jaxlbfgs._vectors.layout import Layout, PyTree, is_array
from jaxlbfgs._vectors.leaves import for_each_leaf, is_traced, like_params, spread
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.vector import Vector, scalar_dtype

UNLIMITED = 2**31 - 1
MOST_TRACE = 10**8
DENSE_BY_DEFAULT = 32  # Up to this many unknowns, a matrix costs no more than a history, and saves evaluations.
MOST_DENSE_UNKNOWNS = 10_000
MOST_MEMORY = 4096  # The model holds a few m-by-m arrays, and loops over m at every iteration.


class Options(TypedDict, total=False):
    """The options that `run` and `init` share; `run` documents them."""

    bounds: tuple[PyTree, PyTree] | None
    l1: PyTree
    fixed: PyTree
    method: str | None
    memory: int | None
    line_search: str | None
    scale: PyTree
    max_step: PyTree
    precondition: Callable[[PyTree], PyTree] | None
    gtol: Any
    ftol: Any
    target: Any
    max_iterations: Any
    max_evaluations: Any
    max_line_search: Any
    trace: int


@record
class Request:
    """Checked options. A list holds what `spread` returned; None is an option that was not given."""

    layout: Layout = static()
    method: str = static()
    memory: int | None = static()
    line_search: str = static()
    trace: int = static()
    bounds: tuple[list[Any] | None, list[Any] | None] | None
    l1: list[Any] | None
    scale: list[Any] | None
    max_step: list[Any] | None
    precondition: Program | None
    limits: Limits
    given: Given | None


def default_memory(size: int) -> int:
    """More pairs save evaluations on middle-sized problems. On small ones, the loops over them dominate the time."""
    return 12 if size <= 200 else min(max(30_000 // size, 10), 30)


def read_options(layout: Layout, resumed: Problem | None, **options: Unpack[Options]) -> Request:
    """Check `options`. On resuming, the method, line search and tolerances stay unless they are given."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unknown option {name!r}. The options are: {', '.join(Options.__annotations__)}.")
    method, memory = _method(options.get("method"), options.get("memory"), layout, resumed)
    line_search = options.get("line_search")
    line_search = line_search if line_search is not None else resumed.line_search if resumed else "wolfe"
    if line_search not in ("wolfe", "armijo"):
        raise ValueError(f'line_search must be "wolfe" or "armijo", not {line_search!r}.')
    bounds, l1, scale = options.get("bounds"), options.get("l1"), options.get("scale")
    max_step, precondition = options.get("max_step"), options.get("precondition")
    return Request(
        layout=layout,
        method=method,
        memory=memory,
        line_search=line_search,
        trace=read_size("trace", options.get("trace", 0), 0, MOST_TRACE),
        bounds=None if bounds is None else read_bounds(bounds, layout),
        l1=None if l1 is None else _l1(l1, layout),
        scale=None if scale is None else _scale(scale, layout),
        max_step=None if max_step is None else _max_step(max_step, layout),
        precondition=None if precondition is None else _precondition(precondition, layout),
        limits=_limits(options, layout, resumed.limits if resumed else None),
        given=read_given(layout, options),
    )


def read_size(name: str, value: Any, least: int, most: int) -> int:
    """An option that sets the shape of an array."""
    if is_traced(value):
        raise TypeError(f"{name} sets the size of an array, so it cannot be traced. Under jit, make it static.")
    if _scalar(name, value, least, whole=True) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value!r}.")
    return int(value)


def read_seconds(max_seconds: Any) -> Any:
    if max_seconds is None:
        return None
    seconds = _scalar("max_seconds", max_seconds, 0)
    if is_traced(seconds):
        return jax.lax.stop_gradient(seconds)
    return None if seconds == math.inf else seconds


def _scalar(name: str, value: Any, least: float = -math.inf, whole: bool = False) -> Any:
    """An option that may change, or be traced, without a new compilation."""
    kind = "a whole number" if whole else "a real number"
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number or (is_array(value) and value.ndim == 0 and value.dtype.kind not in "bcOSU")):
        raise TypeError(f"{name} must be {kind}, not {value!r}.")
    if is_traced(value):
        value = value.astype(scalar_dtype())
        if not whole:
            return value
        return jnp.where(value >= UNLIMITED, UNLIMITED, jnp.where(value >= 0, value, -1).astype(jnp.int32))  # NaN too
    number = float(value)
    if not number >= least or (whole and number < math.inf and not number.is_integer()):
        raise ValueError(f"{name} must be {kind}{f' of at least {least}' if least > -math.inf else ''}, not {value}.")
    with np.errstate(over="ignore"):
        return np.asarray(min(number, UNLIMITED), np.int32) if whole else np.asarray(number, scalar_dtype())


def _limits(options: Options, layout: Layout, resumed: Limits | None) -> Limits:
    def read(name: str, default: Any, least: float, whole: bool = False) -> Any:
        value = options.get(name)
        return default if value is None else _scalar(name, value, least, whole)

    gtol, ftol = read("gtol", None, 0), read("ftol", None, 0)
    if resumed is not None and gtol is None and ftol is None:
        gtol, ftol = resumed.gtol, resumed.ftol
    # Chained problems need a few iterations for each unknown. A budget of evaluations replaces this one.
    iterations = min(max(20 * layout.size, 15_000), 200_000) if options.get("max_evaluations") is None else UNLIMITED
    return Limits(
        gtol=gtol,
        ftol=ftol,
        target=read("target", resumed.target if resumed else None, -math.inf),
        max_iterations=read("max_iterations", np.asarray(iterations, np.int32), 0, True),
        max_evaluations=read("max_evaluations", np.asarray(UNLIMITED, np.int32), 0, True),
        max_line_search=read(
            "max_line_search", resumed.max_line_search if resumed else np.asarray(30, np.int32), 1, True
        ),
    )


def _method(method: Any, memory: Any, layout: Layout, resumed: Problem | None) -> tuple[str, int | None]:
    if method not in (None, "lbfgs", "bfgs", "sr1"):
        raise ValueError(f'method must be "lbfgs", "bfgs" or "sr1", not {method!r}.')
    if memory is not None:
        memory = read_size("memory", memory, 1, MOST_MEMORY)
        if method not in (None, "lbfgs"):
            raise ValueError(f'memory is the number of pairs that "lbfgs" keeps, but method is {method!r}.')
    if resumed is not None:
        for name, given, kept in (("method", method, resumed.method), ("memory", memory, resumed.memory)):
            if given not in (None, kept):
                raise ValueError(
                    f"{name}={given!r} cannot resume a state made with {name}={kept!r}. Start from its params instead."
                )
        return resumed.method, resumed.memory
    if method is None and memory is None and layout.size <= DENSE_BY_DEFAULT and not layout.on_mesh:
        return "bfgs", None
    if method in (None, "lbfgs"):
        return "lbfgs", memory or default_memory(layout.size)
    if layout.across:
        raise ValueError(f'method={method!r} needs all of params on one device, but shard_map splits it. Use "lbfgs".')
    if layout.size > MOST_DENSE_UNKNOWNS:
        gigabytes = (2 if method == "bfgs" else 3) * layout.size**2 * layout.dtype.itemsize / 1e9
        raise ValueError(
            f"method={method!r} is limited to {MOST_DENSE_UNKNOWNS:,} unknowns. For {layout.size:,}, its matrices "
            f'alone would need {gigabytes:,.1f} GB. Use method="lbfgs".'
        )
    return method, None


def _require(name: str, layout: Layout, test: Callable[..., Any], need: str, *lists: list[Any]) -> None:
    """Raise at the first entry of the concrete values in `lists` that fails `test`."""
    if any(len(values) > 1 for values in lists):
        lists = tuple(list(for_each_leaf(values, layout)) for values in lists)
    for leaf, *values in zip(layout.leaves, *lists, strict=False):
        if is_traced(values):
            continue
        # A sharded array may not be readable from this process, so it is tested where it lives.
        with jax.ensure_compile_time_eval():
            on_mesh = any(isinstance(value, jax.Array) and len(value.devices()) > 1 for value in values)
            xp: Any = jnp if on_mesh else np
            values = [xp.asarray(value) for value in values]
            passed = test(*values)
            if passed.all():
                continue
            index = tuple(int(i) for i in np.unravel_index(int(passed.argmin()), passed.shape))
            found = " and ".join(str(xp.broadcast_to(value, passed.shape)[index]) for value in values)
        where = f" at index {list(index)}" if index else ""
        raise ValueError(f"{name}: {need}, but found {found} for params{layout.path(leaf.position)}{where}.")


def _spare_complex(name: str, values: list[Any], layout: Layout, neutral: float) -> None:
    if any(leaf.is_complex for leaf in layout.leaves):
        pairs = zip(layout.leaves, for_each_leaf(values, layout), strict=True)
        for leaf, value in pairs:
            if leaf.is_complex and (is_traced(value) or np.any(np.asarray(value) != neutral)):
                raise ValueError(
                    f"{name} applies to real numbers, but params{layout.path(leaf.position)} is complex. "
                    "Give None for that leaf, or optimise its real and imaginary parts as two leaves."
                )


def _looks_like_pairs(bounds: Any, layout: Layout) -> bool:
    """Whether `bounds` is SciPy's list of (min, max), which for two unknowns also reads as (lower, upper)."""
    if len(bounds) != layout.size or not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in bounds):
        return False
    ends = [end for pair in bounds for end in pair]
    if not all(end is None or isinstance(end, numbers.Real) for end in ends):
        return False
    if len(bounds) != 2 or (isinstance(bounds, list) and isinstance(bounds[0], tuple)):
        return True
    ordered = all(low is None or high is None or low < high for low, high in bounds)
    would_fix = any(low is not None and low == high for low, high in zip(*bounds, strict=True))
    is_scipys_form = isinstance(bounds, list) or (isinstance(bounds[0], tuple) and len(layout.leaves) == 1)
    return ordered and (would_fix or is_scipys_form)


def read_bounds(bounds: Any, layout: Layout) -> tuple[list[Any] | None, list[Any] | None]:
    if is_array(bounds) and np.shape(bounds) == (layout.size, 2):
        raise ValueError(
            f"bounds must be (lower, upper), but is an array of shape {np.shape(bounds)}. "
            "If each row is the (min, max) of one unknown, pass bounds=tuple(bounds.T)."
        )
    if is_array(bounds) and np.shape(bounds)[:1] == (2,):
        bounds = bounds[0], bounds[1]
    if isinstance(bounds, tuple | list) and _looks_like_pairs(bounds, layout):
        lower, upper = (reprlib.repr(list(side) if side[1:] else side[0]) for side in zip(*bounds, strict=True))
        raise ValueError(
            f"bounds must be (lower, upper), but looks like one (min, max) pair for each unknown. "
            f"If so, pass bounds=({lower}, {upper}). If not, pass a tuple of two arrays."
        )
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        mend = " Pass bounds=(bounds.lb, bounds.ub)." if hasattr(bounds, "lb") else ""
        if isinstance(bounds, Mapping):
            mend = " Split it in two, as in bounds=({'a': 0, 'b': None}, {'a': 1, 'b': 5})."
        raise TypeError(
            "bounds must be a tuple (lower, upper), each None, a scalar or a pytree like params, "
            f"not {reprlib.repr(bounds)}.{mend}"
        )
    sides: list[list[Any] | None] = []
    for i, (side, missing) in enumerate(zip(bounds, (-math.inf, math.inf), strict=True)):
        sides.append(None if side is None else spread(f"bounds[{i}]", side, layout, missing))
        if (values := sides[-1]) is not None:
            _spare_complex(f"bounds[{i}]", values, layout, missing)
    low, high = sides[0] or [-math.inf], sides[1] or [math.inf]
    need = "lower must be at most upper, with a finite number between them"
    _require("bounds", layout, lambda a, b: (a <= b) & (a < math.inf) & (b > -math.inf), need, low, high)
    return sides[0], sides[1]


def _l1(l1: PyTree, layout: Layout) -> list[Any]:
    values = spread("l1", l1, layout, 0.0)
    _spare_complex("l1", values, layout, 0.0)
    _require("l1", layout, lambda w: (w >= 0) & (w < math.inf), "a weight must be finite and not negative", values)
    return values


def _scale(scale: PyTree, layout: Layout) -> list[Any]:
    values = spread("scale", scale, layout, 1.0)
    _require("scale", layout, lambda s: (s > 0) & (s < math.inf), "a magnitude must be finite and positive", values)
    return values


def _max_step(max_step: PyTree, layout: Layout) -> list[Any]:
    values = spread("max_step", max_step, layout, math.inf)
    _require("max_step", layout, lambda most: most > 0, "a distance must be positive", values)
    return values


def _precondition(precondition: Any, layout: Layout) -> Program:
    if not callable(precondition):
        raise TypeError(
            f"precondition must be a function of a pytree like params, not a {type(precondition).__name__}."
        )

    def on_vector(v: Vector) -> Vector:
        return layout.pack(like_params("precondition(v)", precondition(layout.merge(layout.unpack(v))), layout))

    return trace_final(on_vector, layout.shapes).detached()  # A state holds it, and JAX's caches hold its code.
