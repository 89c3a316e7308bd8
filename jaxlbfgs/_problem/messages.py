"""Put a state into words, on the host."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np

from jaxlbfgs._method import access
from jaxlbfgs._method.findings import Finding, Findings
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.layout import PyTree

MOST_NAMES = 5  # of leaves in one message

_RESUME = "Raise it, or go on with run(fun, result.state)."

_REASONS = {
    Status.RUNNING: "Still running",
    Status.CONVERGED: "Converged: going on would not lower the value at this precision",
    Status.GTOL_REACHED: "Converged: the projected gradient is within gtol = {gtol:.3g}",
    Status.FTOL_REACHED: "Converged: the last relative decrease was within ftol = {ftol:.3g}",
    Status.TARGET_REACHED: "Converged: the value reached target = {target:.6g}",
    Status.MAX_ITERATIONS: "Not converged: max_iterations was reached",
    Status.MAX_EVALUATIONS: "Not converged: max_evaluations was reached",
    Status.NOT_FINITE: "Not converged: the value or the gradient at the start is NaN or infinite",
    Status.INVALID_INPUT: "Not started: a traced option is invalid",
    Status.STOPPED: "Not converged: the callback stopped the solve",
    Status.INTERRUPTED: "Not converged: the solve was interrupted",
    Status.MAX_SECONDS: "Not converged: max_seconds was reached",
}

_ADVICE = {
    Status.MAX_ITERATIONS: _RESUME,
    Status.MAX_EVALUATIONS: _RESUME,
    Status.MAX_SECONDS: _RESUME,
    Status.NOT_FINITE: "Start where fun is finite and differentiable, or keep it there with bounds.",
    Status.INVALID_INPUT: "Check that lower <= upper, that l1, the tolerances and the budgets are not negative, "
    "that scale and max_step are positive, and that none is NaN. Outside jit, the same call names the leaf.",
    Status.INTERRUPTED: "Go on with run(fun, result.state).",
}

_FAILURES = (Status.PRECISION_LIMIT, Status.LINE_SEARCH_FAILED, Status.DIVERGED)
_OUT_OF_REACH = (
    "the tolerance is out of reach, though this is a minimum to the precision of {precision} params or of fun",
    "Loosen the tolerance, or leave it out. Otherwise {finer}.",
)
_RESCALE = "Centre and scale the data, or precondition the problem, or {finer}."

# For each failure, the cause that the check measured, and what to do.
_CAUSES = {
    Finding.MINIMUM: _OUT_OF_REACH,
    Finding.NEAR_MINIMUM: _OUT_OF_REACH,
    Finding.DECREASE: (
        "no step finds the decrease of {decrease:.2g} that the curvature promises, at the precision of {precision}",
        _RESCALE,
    ),
    Finding.CONDITION: (
        "with a condition number of {condition:.0e}, rounding at the precision of {precision} could hide a lower point",
        _RESCALE,
    ),
    Finding.ROUNDING: ("rounding params to the precision of {precision} changes the value by {rounding:.2g}", _RESCALE),
    Finding.NOISE: (
        "the value has noise of {noise:.2g}, from rounding at the precision of {precision} or from inside fun",
        "Tighten the tolerances of any solver inside fun and fix its random keys, or {finer}.",
    ),
    Finding.KINK: (
        "the gradient jumps here, so fun has a kink, as from abs, max or ReLU",
        (
            "The point may be good. Use l1= for abs, bounds for clipping, or a smooth function such as softplus. "
            "If fun is smooth and you give its gradient, check that gradient."
        ),
    ),
    Finding.DISAGREEMENT: (
        "the gradient disagrees with the values",
        "Run jaxlbfgs.check_gradient. Look for a wrong given gradient or custom rule, stop_gradient, or a jump.",
    ),
    Finding.EDGE: (
        "the value falls right up to where fun is NaN or infinite",
        "Keep fun in its domain with bounds, or check whether it is unbounded below there.",
    ),
    Finding.SINGULARITY: (
        "the value falls into a singularity, where the gradient explodes, so fun seems to be unbounded below",
        "Keep a spread or a distance away from zero, with bounds or a prior.",
    ),
    Finding.RUNAWAY: (
        "the parameters grow without limit, so the objective seems to be unbounded below or to have no minimum",
        "Check the sign of the objective, or add bounds or a penalty.",
    ),
}


def describe(state: State) -> str:
    """One solve's reason, numbers and advice, or a count of the statuses in a batch."""
    now, limits = jax.device_get((access.summary(state), state.problem.limits))
    if now.status.ndim:
        counts = Counter(Status(code).name for code in now.status.ravel().tolist())
        return f"{now.status.size} solves: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()) + "."
    status, words = (
        Status(int(now.status)),
        {name: float(getattr(limits, name) or 0) for name in ("gtol", "ftol", "target")},
    )
    reason, advice = (
        _cause(state) if status in _FAILURES else (_REASONS[status].format(**words), _ADVICE.get(status, ""))
    )
    numbers = (
        f"value {float(now.value):.9g}, projected gradient {float(now.gradient_norm):.3g}, "
        f"{now.iterations} iterations, {now.evaluations} evaluations"
    )
    return " ".join(filter(None, [f"{reason} ({numbers}).", advice, *_remarks(state, now, status)]))


def _cause(state: State) -> tuple[str, str]:
    precision = max(state.problem.layout.block_dtypes, key=lambda dtype: float(jax.numpy.finfo(dtype).eps)).name
    cause, advice = measured_cause(access.findings(state), precision)
    return f"Not converged: {cause}", advice


def measured_cause(findings: Findings, precision: str) -> tuple[str, str]:
    """Why a solve failed, and what to do. `precision` names the dtype of its unknowns."""
    found = {name: number.item() for name, number in findings._asdict().items()}
    finer = "look for lower precision inside fun" if precision == "float64" else "use float64 (jax_enable_x64)"
    # A file from another release holds the status, but not what the check measured.
    unknown = "the solve stalled", "Resume it with run(fun, result.state) to measure the cause."
    cause, advice = _CAUSES.get(Finding(found["finding"]), unknown)
    return cause.format(precision=precision, **found), advice.format(finer=finer)


def _remarks(state: State, now: access.Summary, status: Status) -> Iterator[str]:
    """What the status alone does not show."""
    if status == Status.NOT_FINITE and math.isfinite(now.value):
        yield "The value is finite, so look for sqrt or a norm at zero, or NaN in an unused branch of jnp.where."
    if status in (Status.LINE_SEARCH_FAILED, Status.PRECISION_LIMIT):
        if now.non_finite:
            yield f"{now.non_finite} evaluations were NaN or infinite."
        if state.problem.precondition is not None:
            yield "Check too that precondition is linear, symmetric and positive definite."
    if status == Status.GTOL_REACHED and now.iterations == 0 and now.gradient_norm == 0:
        yield "The start was not moved. It may be a saddle, which only the default rule leaves."
    if status == Status.CONVERGED and (names := _inert_leaves(state)):
        shown = ", ".join(names[:MOST_NAMES]) + (
            f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
        )
        yield f"This is a plateau: here the value does not depend on {shown}."


def _inert_leaves(state: State) -> list[str]:
    layout = state.problem.layout
    counts = zip(layout.leaves, jax.device_get(_count_inert(state)), strict=True)
    return [
        ("" if count == leaf.size else f"{count} of the {leaf.size} entries of ")
        + f"params{layout.path(leaf.position)}"
        for leaf, count in counts
        if count
    ]


@jax.jit
def _count_inert(state: State) -> list[jax.Array]:
    layout = state.problem.layout
    flags = layout.unpack(access.inert(state).astype(layout.dtype))
    return [jax.numpy.count_nonzero(part.real) + jax.numpy.count_nonzero(part.imag) for part in flags]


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
