"""`run`: a whole solve in one call."""

import functools
from collections.abc import Callable
from typing import Any

from jaxlbfgs._engine.derivative import differentiable
from jaxlbfgs._engine.host.session import UNWATCHED, Watching
from jaxlbfgs._engine.host.solve import run_to_end
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.objective import cacheable, trace_objective
from jaxlbfgs._problem.result import Result
from jaxlbfgs._problem.shard_map import NO_SHARED_DERIVATIVE, is_shared, value_axes
from jaxlbfgs._problem.start import beside, start, with_aux
from jaxlbfgs._tracing.autodiff import refuse_derivatives
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import PyTree


def run(
    fun: Callable[..., Any],
    params: PyTree,
    args: Any = (),
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    l1: PyTree = None,
    fixed: PyTree = None,
    has_aux: bool = False,
    gradient: str = "reverse",
    method: str | None = None,
    memory: int | None = None,
    line_search: str | None = None,
    scale: PyTree = None,
    max_step: PyTree = None,
    precondition: Callable[[PyTree], PyTree] | None = None,
    gtol: Any = None,
    ftol: Any = None,
    target: Any = None,
    max_iterations: Any = None,
    max_evaluations: Any = None,
    max_seconds: Any = None,
    max_line_search: Any = None,
    trace: int = 0,
    progress: bool = False,
    callback: Callable[[Result], Any] | None = None,
) -> Result:
    """Minimise `fun(params, *args)`.

    A numerical outcome never raises: read `result.converged`, and `result.message` for the reason.
    Ctrl-C raises `KeyboardInterrupt` as usual, and `jaxlbfgs.interrupted()` then has the best point so far.

    Args:
        fun: A function that JAX can trace, returning a real scalar. It is traced once per call.
        params: The start: any pytree, whose floating and complex leaves are optimised. Or a `State`, to resume
            a solve with the options that it had, except for the budgets, the trace and any given here.
        args: Further arguments of `fun`. Arrays and floats are traced; anything else stays a Python value.
        bounds: `(lower, upper)`, each None, a scalar or a pytree prefix of `params`. `fun` is never evaluated
            outside them, and a start outside is clipped. In any prefix, a dict may leave keys out.
        l1: Weights, a scalar or a pytree prefix. Adds `sum(l1 * abs(params))` to the value, with exact zeros.
        fixed: Booleans or masks, a pytree prefix: the unknowns that keep their starting value.
        has_aux: Whether `fun` returns `(value, aux)`.
        gradient: "reverse", "forward", or "given" if `fun` returns what `jax.value_and_grad` would.
        method: "lbfgs", or the dense "bfgs" and "sr1". The default is "bfgs" up to 32 unknowns, and then "lbfgs".
        memory: The number of pairs that "lbfgs" keeps. By default it follows the size, and is 10 when large.
        line_search: "wolfe" (the default) or "armijo".
        scale: The typical magnitude of each parameter, a scalar or a pytree prefix.
        max_step: No evaluation moves an unknown further than this from the iterate. A scalar or a pytree prefix.
        precondition: A function from a pytree `v` to an approximate inverse Hessian times `v`.
        gtol: Stop when the max-norm of the projected gradient is at most this.
        ftol: Stop when one iteration's decrease is at most `ftol * max(abs(value), 1)`. Giving `gtol` or
            `ftol` replaces the default rule, which needs no tolerance and does not depend on units.
        target: Also stop as soon as the value is at most this.
        max_iterations: For this call. By default 20 for each unknown, at least 15,000 and at most 200,000,
            unless `max_evaluations` is given.
        max_evaluations: For this call, counting the one at the start. No limit by default.
        max_seconds: For this call, on the clock, from the end of its first evaluation. No limit by default.
        max_line_search: Trials in one line search; 30 by default.
        trace: Record this many iterations in `result.trace`.
        progress: Show a bar with the value and the gradient's norm. A batch under `vmap` shares one bar.
        callback: Called on the host with the `Result` at each accepted iterate, under `jit` and `vmap` too. It
            stops the solve, with `Status.STOPPED`, by returning True or by raising `StopIteration`.

    Example:
        >>> import jax.numpy as jnp, jaxlbfgs
        >>> result = jaxlbfgs.run(lambda x: jnp.sum((x - 3) ** 2), jnp.zeros(2), bounds=(0, jnp.array([1, 5])))
        >>> print(result.converged, result.params.round())
        True [1. 3.]
    """
    state = start(
        params,
        value_axes(fun, params, args, fixed),
        bounds=bounds,
        l1=l1,
        fixed=fixed,
        method=method,
        memory=memory,
        line_search=line_search,
        scale=scale,
        max_step=max_step,
        precondition=precondition,
        gtol=gtol,
        ftol=ftol,
        target=target,
        max_iterations=max_iterations,
        max_evaluations=max_evaluations,
        max_line_search=max_line_search,
        trace=trace,
    )
    watching = Watching.read(progress, callback, max_seconds, max_iterations)
    objective = trace_objective(fun, state, args, has_aux, gradient)
    return solve(objective, with_aux(state, objective.output_shapes().aux, may_change=True), watching)


def solve(objective: Program, state: State, watching: Watching = UNWATCHED) -> Result:
    """Run to the end, with the derivatives of a solution. `state` is consumed."""
    if is_shared(state, objective.data):
        if watching.seconds is not None:
            raise ValueError(
                "max_seconds cannot end a solve that devices share inside shard_map, since each would read the clock "
                "at another time. Call run outside shard_map, on the sharded arrays."
            )
        objective, state = refuse_derivatives((objective, state), NO_SHARED_DERIVATIVE)
        return _solve(objective, state, watching)
    return differentiable(functools.partial(_solve, watching=watching), objective, state)


def _solve(objective: Program, state: State, watching: Watching) -> Result:
    return run_to_end(cacheable(objective, state.x), beside(objective, state), watching)
