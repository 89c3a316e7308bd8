"""SciPy's signatures, options, errors and results."""

import annotationlib
import contextlib
import inspect
import math
import multiprocessing
import numbers
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import scipy.optimize
from scipy.optimize import OptimizeResult, OptimizeWarning

from jaxlbfgs._fork import refuse_if_forked
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.messages import measured_cause
from jaxlbfgs._problem.options import MOST_MEMORY
from jaxlbfgs.scipy._differences import EPS, Differences
from jaxlbfgs.scipy._hess_inv import hess_inv
from jaxlbfgs.scipy._objective import Objective, Point
from jaxlbfgs.scipy._solve import Outcome, Solve
from jaxlbfgs.scipy._stepper import Bounds

OPTIONS = {"maxcor", "ftol", "gtol", "eps", "maxfun", "maxiter", "maxls", "finite_diff_rel_step", "workers"}
SILENT_OPTIONS = {"disp", "iprint"}  # SciPy prints nothing for them either.
AMPLE_PAIRS = 100  # Beyond this, more pairs than unknowns only cost time.
MAXFUN = MAXITER = 15000  # as in SciPy
# The default `maxfun` with differences must not fail a solve that fits SciPy's. Central ones cost double, and the
# solver's check takes some tens of them however short the descent was.
MAXFUN_BY_DIFFERENCES, MAXFUN_PER_UNKNOWN = 3 * MAXFUN, 400
# SciPy 1.18 dropped two arguments from among these, which moved the rest.
LATER_ARGUMENTS = list(inspect.signature(scipy.optimize.fmin_l_bfgs_b).parameters)[10:]

# SciPy's status code, and its message wherever it has one for the same event. Other failures name their cause.
ENDINGS = {
    Status.CONVERGED: (0, "CONVERGENCE: NO FURTHER REDUCTION OF F AT ITS PRECISION"),
    Status.GTOL_REACHED: (0, "CONVERGENCE: NORM OF PROJECTED GRADIENT <= PGTOL"),
    Status.FTOL_REACHED: (0, "CONVERGENCE: RELATIVE REDUCTION OF F <= FACTR*EPSMCH"),
    Status.MAX_ITERATIONS: (1, "STOP: TOTAL NO. OF ITERATIONS REACHED LIMIT"),
    Status.MAX_EVALUATIONS: (1, "STOP: TOTAL NO. OF F,G EVALUATIONS EXCEEDS LIMIT"),
    Status.STOPPED: (2, "STOP: CALLBACK REQUESTED HALT"),
    Status.NOT_FINITE: (2, "ABNORMAL: the value or the gradient at x is NaN or infinite."),
}


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: dict[str, Any] | None = None,
    **keyword_options: Any,
) -> OptimizeResult:
    """Replaces `scipy.optimize.minimize(method="L-BFGS-B")`, and also serves as its `method=`.

    `fun` is ordinary Python, called with a float64 NumPy array. It is never traced.

    Args:
        jac: A function; True if `fun` returns `(value, gradient)`; or None, "2-point", "3-point" or "cs" for
            finite differences, which stay inside the bounds.
        bounds: A `scipy.optimize.Bounds`, or a `(min, max)` pair for each unknown, with None for no bound.
        tol: Sets `ftol` and `gtol`. If neither is given, the default rule of `jaxlbfgs.run` applies, which does
            not depend on units. `ftol` ends a solve only where the gradient is moderately small too, or at a minimum.
        callback: `callback(x)` or `callback(intermediate_result)`, after each iteration. It may raise
            `StopIteration`.
        options: `maxcor`, `ftol`, `gtol`, `eps`, `maxfun`, `maxiter`, `maxls`, `finite_diff_rel_step` and `workers`.
            They can also be given as keywords, which is how SciPy passes them to a custom method.

    Example:
        >>> from scipy.optimize import rosen, rosen_der
        >>> from jaxlbfgs.scipy import minimize
        >>> result = minimize(rosen, [-1.2, 1], jac=rosen_der, bounds=[(None, 0.5), (None, None)])
        >>> print(result.success, result.x.round(4))
        True [0.5  0.25]
    """
    if method is not None and str(method).lower() != "l-bfgs-b":
        raise ValueError(f'Unknown solver {method}. jaxlbfgs.scipy.minimize replaces method="L-BFGS-B" only.')
    if method is None and np.any(constraints):  # SciPy would choose a method that keeps them.
        raise ValueError("L-BFGS-B cannot handle constraints other than bounds. Use SciPy's SLSQP or trust-constr.")
    options = {**(options or {}), **keyword_options}
    for given, complaint in (
        (hess is not None, "does not use Hessian information (hess)"),
        (hessp is not None, "does not use Hessian-vector product information (hessp)"),
        (np.any(constraints), "cannot handle constraints"),
        (options.pop("return_all", False), "does not support the return_all option"),
    ):
        if given:
            warnings.warn(f"Method {method or 'L-BFGS-B'} {complaint}.", RuntimeWarning, stacklevel=2)
    if unknown := [str(name) for name in options if name not in OPTIONS | SILENT_OPTIONS]:
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, stacklevel=2)
    if np.ndim(x0) > 1:
        raise ValueError("'x0' must only have one dimension.")

    options = {"ftol": tol, "gtol": tol} | {name: value for name, value in options.items() if name in OPTIONS}
    result = _minimize(fun, x0, args if isinstance(args, tuple) else (args,), jac, bounds, callback, **options)
    if result.message == ENDINGS[Status.STOPPED][1]:
        result.update(status=99, message="`callback` raised `StopIteration`.")
    return result


def fmin_l_bfgs_b(
    func: Callable[..., Any],
    x0: Any,
    fprime: Callable[..., Any] | None = None,
    args: Any = (),
    approx_grad: Any = 0,
    bounds: Any = None,
    m: int | None = None,
    factr: float | None = None,
    pgtol: float | None = None,
    epsilon: Any = None,
    *later: Any,
    maxfun: float | None = None,
    maxiter: float = 15000,
    callback: Callable[..., Any] | None = None,
    maxls: int = 20,
    iprint: Any = None,
    disp: Any = None,
) -> tuple[np.ndarray, float, dict[str, Any]]:
    """Replaces `scipy.optimize.fmin_l_bfgs_b`, and returns `(x, value, info)` as it does.

    Without `fprime` or `approx_grad`, `func` returns `(value, gradient)`. `m`, `factr * eps`, `pgtol` and `epsilon`
    are the `maxcor`, `ftol`, `gtol` and `eps` of `minimize`. `iprint` and `disp` do nothing, as in SciPy.
    The arguments after `epsilon` have the positions that the installed SciPy gives them.
    """
    given: dict[str, Any] = {"maxfun": maxfun, "maxiter": maxiter, "callback": callback, "maxls": maxls}
    given |= zip(LATER_ARGUMENTS[: len(later)], later, strict=True)
    if not (fprime is None or callable(fprime) or approx_grad):
        raise TypeError(f"fprime must be a function or None, not {fprime!r}.")
    result = _minimize(
        func,
        x0,
        tuple(args),
        None if approx_grad else True if fprime is None else fprime,
        bounds,
        maxcor=m,
        ftol=None if factr is None else _number("factr", factr, 0) * EPS,
        gtol=pgtol,
        eps=epsilon,
        **{name: value for name, value in given.items() if name not in SILENT_OPTIONS},
    )
    names = {"grad": "jac", "task": "message", "funcalls": "nfev", "nit": "nit", "warnflag": "status"}
    return result.x, result.fun, {name: result[field] for name, field in names.items()}


def _minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...],
    jac: Any,
    bounds: Any,
    callback: Callable[..., Any] | None,
    *,
    maxcor: Any = None,
    eps: Any = None,
    finite_diff_rel_step: Any = None,
    workers: Any = None,
    **stopping: Any,
) -> OptimizeResult:
    refuse_if_forked()
    if np.any(np.imag(x0)) or not np.size(x0):
        raise ValueError("x0 must hold at least one number, and no complex ones. jaxlbfgs.run takes complex params.")
    x0 = np.array(np.real(x0), float).ravel()
    box = None if bounds is None else _read_bounds(bounds, x0.size)
    lower, upper = box or (np.broadcast_to(-np.inf, x0.shape), np.broadcast_to(np.inf, x0.shape))
    x0, fixed = np.clip(x0, lower, upper), lower == upper
    memory = None if maxcor is None else int(min(_number("maxcor", maxcor, 1), max(x0.size, AMPLE_PAIRS), MOST_MEMORY))
    by_differences = not (callable(jac) or jac is True)
    limits = _read_limits(
        MAXFUN_BY_DIFFERENCES + MAXFUN_PER_UNKNOWN * x0.size if by_differences else MAXFUN, **stopping
    )

    with _mapper(workers) as mapper:
        if by_differences:
            jac = _read_differences(jac, eps, finite_diff_rel_step, (lower, upper), mapper)
        objective = Objective(fun, jac, args)
        solve = Solve(objective, x0, box, memory, limits)
        outcome = solve.run(None if callback is None else _read_callback(callback))

    x, value, grad = outcome.path[-1]
    status, message = _ending(outcome, solve.stepper.precision, by_differences)
    if status == 0 and fixed.all():
        message = "All independent variables were fixed by bounds."
    return OptimizeResult(
        fun=value,
        jac=np.where(fixed, np.nan, grad) if objective.differences else grad,
        nfev=objective.nfev,
        njev=objective.njev,
        nit=outcome.iterations,
        status=status,
        message=message,
        x=x.copy(),
        success=status == 0,
        hess_inv=hess_inv(outcome.path, memory, objective.differences),
    )


def _ending(outcome: Outcome, precision: str, by_differences: bool) -> tuple[int, str]:
    if outcome.findings is None:
        return ENDINGS[outcome.status]
    cause, _ = measured_cause(outcome.findings, precision)  # The advice is for objectives in JAX.
    return 2, f"ABNORMAL: {cause}." + " The gradient comes from finite differences." * by_differences


def _number(name: str, value: Any, least: float = -math.inf) -> float:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a real number, not {value!r}.")
    if not value >= least:
        raise ValueError(f"{name} must be {'positive' if least > 0 else 'a number, and not negative'}.")
    return float(value)


def _read_limits(
    usual_maxfun: int, ftol: Any = None, gtol: Any = None, maxfun: Any = None, maxiter: Any = None, maxls: Any = None
) -> dict[str, float]:
    """As options of `run`. SciPy takes a fractional or negative budget, and a negative `gtol` to turn that test off."""
    limits = {
        "max_iterations": MAXITER if maxiter is None else np.ceil(max(_number("maxiter", maxiter), 0)),
        "max_evaluations": usual_maxfun if maxfun is None else max(_number("maxfun", maxfun), 1),
        "max_line_search": 20 if maxls is None else _number("maxls", maxls, 1),
    }
    if ftol is not None or gtol is not None:  # Zero turns a test off, and needs no program of its own.
        limits["gtol"] = 0 if gtol is None else max(_number("gtol", gtol), 0)
        limits["ftol"] = 0 if ftol is None else _number("ftol", ftol, 0)
    return limits


def _read_bounds(bounds: Any, size: int) -> Bounds:
    if isinstance(bounds, scipy.optimize.Bounds):
        sides = [bounds.lb, bounds.ub]
    elif isinstance(bounds, np.ndarray) and bounds.shape[1:] == (2,):
        sides = list(bounds.T)
    else:
        try:
            pairs = [(low, high) for low, high in bounds]
        except (TypeError, ValueError) as error:
            raise ValueError("bounds must be a Bounds, or hold a (min, max) pair for each unknown.") from error
        sides = [[pair[0] for pair in pairs], [pair[1] for pair in pairs]]
    lower, upper = _read_side(sides[0], -math.inf), _read_side(sides[1], math.inf)
    if {lower.shape, upper.shape} - {(1,), (size,)}:
        raise ValueError("The number of bounds is not compatible with the length of `x0`.")
    if (upper < lower).any():
        raise ValueError("An upper bound is less than the corresponding lower bound.")
    if not ((lower < math.inf) & (upper > -math.inf)).all():
        raise ValueError("Each pair of bounds must have a finite number between them. None is no bound.")
    return np.broadcast_to(lower, size), np.broadcast_to(upper, size)


def _read_side(side: Any, missing: float) -> np.ndarray:
    """NaN stands for no bound, as None does."""
    if not (isinstance(side, np.ndarray) and side.dtype != object):
        side = [end if isinstance(end, float | int | None) else np.asarray(end).item() for end in side]
    ends = np.array(side, float)
    return np.where(np.isnan(ends), missing, ends)


def _read_differences(jac: Any, eps: Any, relative: Any, bounds: Bounds, mapper: Any) -> Differences:
    """As in SciPy, `eps` is the step of the default scheme and `finite_diff_rel_step` that of a named one."""
    named = isinstance(jac, str) and jac in ("2-point", "3-point", "cs")
    if not named and (np.ndim(jac) or jac):  # SciPy takes differences for anything that it does not know.
        known = 'a function, True, None, "2-point", "3-point" or "cs"'
        warnings.warn(f"jac={jac!r} is not {known}, and counts as None.", OptimizeWarning, stacklevel=4)
    name, step = ("finite_diff_rel_step", relative) if named else ("eps", eps)
    if step is not None:
        step = np.asarray(step, float)
        if step.shape not in ((), (1,), bounds[0].shape) or not np.isfinite(step).all():
            raise ValueError(f"{name} must be a finite number, or one for each entry of x0, not {step}.")
    return Differences(jac, None, step, bounds, mapper) if named else Differences("2-point", step, None, bounds, mapper)


def _read_callback(callback: Callable[..., Any]) -> Callable[[Point], bool]:
    signature = inspect.signature(callback, annotation_format=annotationlib.Format.FORWARDREF)  # They may not resolve.
    takes_result = set(signature.parameters) == {"intermediate_result"}

    def halts(point: Point) -> bool:
        try:
            if takes_result:
                callback(intermediate_result=OptimizeResult(x=point.x.copy(), fun=point.value))
            else:
                callback(point.x.copy())
        except StopIteration:
            return True
        return False

    return halts


@contextlib.contextmanager
def _mapper(workers: Any) -> Iterator[Callable[..., Any] | None]:
    """What evaluates the finite differences, or None for a plain loop."""
    if callable(workers):
        yield workers
    elif workers in (None, 0, 1):
        yield None
    elif isinstance(workers, numbers.Integral) and int(workers) >= -1:
        # Forking a process that runs JAX's threads can deadlock.
        with ProcessPoolExecutor(None if workers == -1 else int(workers), multiprocessing.get_context("spawn")) as pool:
            yield pool.map
    else:
        raise ValueError(f"workers must be a map-like function, a number of processes or -1, not {workers!r}.")
