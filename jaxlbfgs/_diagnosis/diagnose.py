"""`diagnose`: say in plain words what, if anything, went wrong with a solve."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlbfgs._diagnosis.case import Finding, Solve
from jaxlbfgs._diagnosis.check_gradient import paragraph
from jaxlbfgs._diagnosis.probe import Probe, compiled, is_pair, require_concrete, traced, untraced
from jaxlbfgs._diagnosis.verdicts import judge
from jaxlbfgs._method import access
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import PyTree


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. It is true if nothing is wrong, and prints as a report."""

    status: Status
    value: float
    findings: tuple[Finding, ...]
    """Each has a `verdict`, the `leaves` concerned, and a `text`."""
    notes: tuple[str, ...]
    """Things worth knowing that did no harm."""
    evaluations: int
    """How many the diagnosis took, not counting exact Hessian-vector products."""

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def verdicts(self) -> tuple[str, ...]:
        """The names of the findings, such as `"saddle"`."""
        return tuple(finding.verdict for finding in self.findings)

    @property
    def leaves(self) -> tuple[str, ...]:
        """The leaves that the findings name, such as `"params['w']"`."""
        return tuple(dict.fromkeys(leaf for finding in self.findings for leaf in finding.leaves))

    @property
    def better_params(self) -> PyTree:
        """With "saddle", "plateau" or "stopped_early": a point with a lower value, if one was found. Else None."""
        return next((f.suggestion for f in self.findings if f.verdict in ("saddle", "plateau", "stopped_early")), None)

    @property
    def scale(self) -> PyTree:
        """With "bad_scaling": a `scale` for `run` that evens out the curvatures. Else None."""
        return next((f.suggestion for f in self.findings if f.verdict == "bad_scaling"), None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        summary = ", ".join(self.verdicts) or "nothing wrong was found"
        lines = [f"{self.status.name} at value {self.value:.9g}: {summary}."]
        for title, text in (*((f.verdict, f.text) for f in self.findings), *(("note", note) for note in self.notes)):
            lines += [f"{title}:", paragraph(text, "  ")]
        return "\n".join(lines)


def diagnose(
    fun: Callable[..., Any],
    result: Result | State,
    args: Any = (),
    *,
    has_aux: bool | None = None,
    gradient: str | None = None,
    traceable: bool = True,
) -> Diagnosis:
    """Probe `fun` around a result, within its bounds, and say what went wrong. A healthy solve gets no verdict.

    The verdicts are "wrong_gradient", "noisy", "non_finite", "saddle", "plateau", "kink", "stopped_early",
    "precision", "bad_scaling", "unbounded", "unfinished" and "invalid_input". It takes a few hundred evaluations.

    Args:
        fun, args: Those of the solve.
        result: One solve's `Result` or `State`. It supplies the bounds, `l1` and `scale`.
        has_aux, gradient: As in `run`. Only `gradient="forward"` must be repeated: the rest shows in `result` and
            in what `fun` returns.
        traceable: False for a function that JAX cannot trace. It is then called on concrete arrays, and must
            return `(value, grad)` or `((value, aux), grad)`.

    Example:
        >>> import jax.numpy as jnp, jaxlbfgs
        >>> fun = lambda x: (x[0] * x[1] - 1) ** 2
        >>> jaxlbfgs.diagnose(fun, jaxlbfgs.run(fun, jnp.zeros(2), gtol=1e-6)).verdicts
        ('saddle',)
    """
    if not isinstance(result, Result | State):
        raise TypeError(
            f"result must be a Result or a State, not a {type(result).__name__}. The order is (fun, result, args)."
        )
    require_concrete("diagnose", result, args)
    result = result.result() if isinstance(result, State) else result
    if result.status.ndim:
        raise ValueError(
            f"result holds a batch of solves, of shape {result.status.shape}. "
            "Diagnose one, with its own args: jax.tree.map(lambda leaf: leaf[i], result)."
        )
    state = result.state
    solve = Solve(
        status=Status(int(result.status)),
        converged=bool(result.converged),
        progress=float(np.fmax(float(access.summary(state).first_value) - float(result.value), 0)),
        value=float(result.value),
        evaluations=int(result.evaluations),
        non_finite=int(access.summary(state).non_finite),
        default_rule=state.problem.limits.default_rule,
        preconditioned=state.problem.precondition is not None,
    )
    if solve.status == Status.INVALID_INPUT:  # There may be no point within such bounds.
        return Diagnosis(solve.status, solve.value, (Finding("invalid_input", (), result.message),), (), 0)
    with np.errstate(all="ignore"):
        objective = _trace(fun, result, args, has_aux, gradient) if traceable else None
        probe = Probe(compiled(objective, state) if objective else untraced(fun, state, args, gradient), state)
        findings, notes = judge(probe, objective, solve)
    return Diagnosis(solve.status, solve.value, tuple(findings), tuple(notes), probe.evaluations)


def _trace(fun: Callable[..., Any], result: Result, args: Any, has_aux: bool | None, gradient: str | None) -> Program:
    """A result does not record how `fun` was called, so whatever is not given is read from what `fun` returns."""
    state, has_aux = result.state, result.aux is not None if has_aux is None else has_aux
    if gradient is None and callable(fun):
        outputs = []

        def keep_output(*inputs: Any) -> float:
            outputs.append(fun(*inputs))
            return 0.0

        traced(keep_output, state, args, False, "reverse")
        gradient = "given" if is_pair(outputs[0]) and (not has_aux or is_pair(outputs[0][0])) else None
    return traced(fun, state, args, has_aux, gradient or "reverse")
