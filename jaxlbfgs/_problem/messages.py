"""Put a state into words, on the host."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np

from jaxlbfgs._method import access
from jaxlbfgs._method.state import Problem, State
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.layout import PyTree

_RESUME = "Raise it, or go on with run(fun, result.state)."

_REASONS = {
    Status.RUNNING: "Still running",
    Status.CONVERGED: "Converged: going on would not lower the value at this precision",
    Status.GTOL_REACHED: "Converged: the projected gradient is within gtol = {gtol:.3g}",
    Status.FTOL_REACHED: "Converged: the last relative decrease was within ftol = {ftol:.3g}",
    Status.TARGET_REACHED: "Converged: the value reached target = {target:.6g}",
    Status.MAX_ITERATIONS: "Not converged: max_iterations was reached",
    Status.MAX_EVALUATIONS: "Not converged: max_evaluations was reached",
    Status.PRECISION_LIMIT: "Not converged: the precision of {precision} params or of fun allows no further progress",
    Status.LINE_SEARCH_FAILED: "Not converged: no step along the descent direction lowers the value",
    Status.NOT_FINITE: "Not converged: the value or the gradient at the start is NaN or infinite",
    Status.DIVERGED: "Not converged: the parameters grow without limit, so the objective seems to be unbounded "
    "below or to have no minimum",
    Status.INVALID_INPUT: "Not started: a traced option is invalid",
    Status.STOPPED: "Not converged: the callback stopped the solve",
    Status.INTERRUPTED: "Not converged: the solve was interrupted",
    Status.MAX_SECONDS: "Not converged: max_seconds was reached",
}

_ADVICE = {
    Status.MAX_ITERATIONS: _RESUME,
    Status.MAX_EVALUATIONS: _RESUME,
    Status.MAX_SECONDS: _RESUME,
    Status.PRECISION_LIMIT: "The point may well be good enough. Otherwise {mend}.",
    Status.LINE_SEARCH_FAILED: "The gradient may be wrong (try jaxlbfgs.check_gradient), or the objective "
    "noisy or not smooth here (try jaxlbfgs.diagnose).",
    Status.NOT_FINITE: "Start where fun is finite and differentiable, or keep it there with bounds.",
    Status.DIVERGED: "Check the sign of the objective, or add bounds or a penalty.",
    Status.INVALID_INPUT: "Check that lower <= upper, that l1, the tolerances and the budgets are not negative, "
    "that scale is positive, and that none is NaN. Outside jit, the same call names the leaf.",
    Status.INTERRUPTED: "Go on with run(fun, result.state).",
}


def describe(state: State) -> str:
    """One solve's reason, numbers and advice, or a count of the statuses in a batch."""
    now, limits = jax.device_get((access.summary(state), state.problem.limits))
    if now.status.ndim:
        counts = Counter(Status(code).name for code in now.status.ravel().tolist())
        return f"{now.status.size} solves: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()) + "."
    status, layout = Status(int(now.status)), state.problem.layout
    precision = max(layout.block_dtypes, key=lambda dtype: float(jax.numpy.finfo(dtype).eps)).name
    mends = ["rescale or precondition the problem"]
    if precision != "float64":
        mends.append("use float64 (jax_enable_x64)")
    else:
        mends.append("look for noise or lower precision inside fun")
    if not limits.default_rule:
        mends.append("loosen the tolerance")
    words = {name: float(getattr(limits, name) or 0) for name in ("gtol", "ftol", "target")}
    sentences = [
        f"{_REASONS[status].format(precision=precision, **words)} (value {float(now.value):.9g}, projected gradient "
        f"{float(now.gradient_norm):.3g}, {now.iterations} iterations, {now.evaluations} evaluations).",
        _ADVICE.get(status, "").format(mend=", or ".join(reversed(mends))),
    ]
    return " ".join(filter(None, [*sentences, *_remarks(state.problem, now, status)]))


def _remarks(problem: Problem, now: access.Summary, status: Status) -> Iterator[str]:
    """Likely causes that the status alone does not show."""
    if status == Status.NOT_FINITE and math.isfinite(now.value):
        yield "The value is finite, so look for sqrt or a norm at zero, or NaN in an unused branch of jnp.where."
    if status in (Status.LINE_SEARCH_FAILED, Status.PRECISION_LIMIT):
        if now.non_finite:
            yield f"{now.non_finite} evaluations were NaN or infinite; bounds can keep fun in its domain."
        if problem.precondition is not None:
            yield "Check too that precondition is linear, symmetric and positive definite."
    if status in (Status.CONVERGED, Status.GTOL_REACHED) and now.iterations == 0 and now.gradient_norm == 0:
        yield "The start was not moved. It may be a saddle or a plateau; jaxlbfgs.diagnose can tell."
    layout = problem.layout
    integers = [position for position, kept in layout.constants if type(kept.value) is int]
    arrays = zip(layout.carried, problem.carried, strict=True)
    integers += [position for position, array in arrays if jax.numpy.issubdtype(array.dtype, np.signedinteger)]
    if integers:
        paths = ", ".join(f"params{layout.path(position)}" for position in sorted(integers)[:3])
        yield f"Integers beside floats are not optimised: {paths}."


def summarise(state: State, params: PyTree) -> str:
    now = jax.device_get(access.summary(state))
    if now.status.ndim:
        lowest = np.fmin.reduce(now.value.ravel(), initial=np.inf)
        return f"Result({describe(state)} Lowest value {lowest:.9g}.)"
    with np.printoptions(threshold=8, edgeitems=2):
        shown = textwrap.shorten(str(jax.tree.map(_show, params)).replace("'", ""), 160, placeholder=" ...")
    message = textwrap.fill(describe(state), 100, initial_indent="  message: ", subsequent_indent=" " * 11)
    lines = [f"status:  {Status(int(now.status)).name}", f"value:   {now.value:.9g}", f"params:  {shown}"]
    return "Result(\n" + textwrap.indent("\n".join(lines), "  ") + f"\n{message}\n)"


def _show(leaf: object) -> object:
    return str(leaf) if isinstance(leaf, jax.Array) else leaf
