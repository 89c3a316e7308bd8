"""`check_gradient`: compare each leaf of the gradient with differences of the value."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlbfgs._diagnosis.differences import Comparison, Direction, compare, worst_entry
from jaxlbfgs._diagnosis.probe import Probe, compiled, require_concrete, traced, untraced
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.result import Result
from jaxlbfgs._problem.start import start
from jaxlbfgs._vectors.layout import PyTree

MOST_SINGLE = 64  # Up to this many unknowns, each is moved on its own.
FEW = 4  # So is each unknown of a leaf this small, in a problem of any size.
RESOLVED = 0.1  # A leaf counts as confirmed if its relative error is shown to be below this.


class Mismatch(NamedTuple):
    """One place where the gradient is wrong, with both derivatives."""

    leaf: str
    where: str
    """One unknown, or a random direction within the leaf if no single one shows the error."""
    gradient: float
    differences: float

    def __str__(self) -> str:
        ratio = self.gradient / self.differences if self.differences else math.nan
        remark = ""
        if not math.isfinite(self.gradient):
            return f"{self.where}: the gradient is {self.gradient}."
        if self.gradient == 0:
            remark = " A zero suggests stop_gradient, a value that left JAX, or a term left out."
        elif abs(ratio + 1) < 0.02:
            conjugate = " For a complex leaf, give what jax.grad does: d/dx - i d/dy."
            remark = " The sign is reversed." + (conjugate if self.where.endswith(".imag") else "")
        numbers = f"the gradient gives {self.gradient:.6g}, differences give {self.differences:.6g}"
        return f"{self.where}: {numbers}{f' (ratio {ratio:.4g})' if 1e-3 < abs(ratio) < 1e3 else ''}.{remark}"


@dataclasses.dataclass(frozen=True, repr=False)
class GradientCheck:
    """What `check_gradient` found. It is true if nothing is wrong, and prints as a report."""

    value: float
    mismatches: tuple[Mismatch, ...]
    """The worst place in each leaf whose gradient is wrong or not finite."""
    errors: dict[str, float]
    """For each leaf, a bound on the gradient's error relative to its size: infinite where none was found."""
    evaluations: int

    @property
    def ok(self) -> bool:
        """Whether the value is finite and no leaf disagrees."""
        return math.isfinite(self.value) and not self.mismatches

    @property
    def leaves(self) -> tuple[str, ...]:
        """The leaves that disagree, such as `"params['w']"`."""
        return tuple(mismatch.leaf for mismatch in self.mismatches)

    @property
    def unresolved(self) -> tuple[str, ...]:
        """The leaves that differences could neither confirm nor refute."""
        return tuple(leaf for leaf, error in self.errors.items() if error > RESOLVED and leaf not in self.leaves)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if not math.isfinite(self.value):
            return (
                f"The value is {self.value} here, so the gradient cannot be checked. Choose a point where it is finite."
            )
        confirmed = {leaf: e for leaf, e in self.errors.items() if e <= RESOLVED and leaf not in self.leaves}
        count, lines = len(self.errors), []
        if self.mismatches:
            lines.append(f"The gradient is wrong{f' in {len(self.leaves)} of {count} leaves' if count > 1 else ''}.")
            lines += [paragraph(str(mismatch), "  ") for mismatch in self.mismatches[:10]]
            lines += [paragraph(f"Also {listing(self.leaves[10:])}.", "  ")] if self.leaves[10:] else []
            lines.append(paragraph(advice(all(math.isfinite(m.gradient) for m in self.mismatches))))
        if confirmed:
            which = "" if len(confirmed) == count else f" in {listing(list(confirmed))}"
            bound = max(confirmed.values())
            lines.append(paragraph(f"The gradient agrees with differences{which}, to a relative {bound:.1g}."))
        if self.unresolved:
            lines.append(
                paragraph(
                    f"Differences show no error in {listing(self.unresolved)}, but cannot confirm the gradient "
                    "there: the slope is too small for the precision, or the value is rough or has a kink. "
                    "Check at another point, away from a minimum."
                )
            )
        return "\n".join(lines) or "The bounds fix every unknown, so there is nothing to check."


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def listing(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def advice(finite: bool) -> str:
    """What to do about a gradient that is wrong but finite, or not finite."""
    if finite:
        return "Look at hand-written gradients, custom derivative rules, and the tolerance of any inner solver."
    return (
        "A finite value with such a gradient usually comes from sqrt, norm or a power at zero, or from a branch of "
        "jnp.where that is NaN where it is not taken. Guard that function's argument, or move off the point."
    )


def check_gradient(
    fun: Callable[..., Any],
    params: PyTree,
    args: Any = (),
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    scale: PyTree = None,
    has_aux: bool = False,
    gradient: str | None = None,
    traceable: bool = True,
    rtol: float | None = None,
) -> GradientCheck:
    """Compare the gradient of `fun(params, *args)` with central differences, leaf by leaf.

    Up to 64 unknowns are moved one at a time; beyond that, each leaf moves along two random directions.

    Args:
        fun, params, args, bounds, scale, has_aux, gradient: As in `run`. No evaluation falls outside `bounds`.
            For `params`, a `Result` or a `State` stands for its iterate, bounds and scale.
        traceable: False for a function that JAX cannot trace. It is then called on concrete arrays, and must
            return `(value, grad)` or `((value, aux), grad)`.
        rtol: A relative error this small is accepted. By default 1e-4, or the square root of the dtype's
            epsilon if that is larger.

    Example:
        >>> import jax.numpy as jnp, jaxlbfgs
        >>> def fun(p):
        ...     return p["a"] ** 2 + jnp.sin(p["b"]), {"a": 2 * p["a"], "b": -jnp.cos(p["b"])}
        >>> check = jaxlbfgs.check_gradient(fun, {"a": 1.0, "b": 0.5}, gradient="given")
        >>> print(check.ok, check.leaves)
        False ("params['b']",)
    """
    require_concrete("check_gradient", params, args, bounds, scale)
    if rtol is not None and not 0 <= rtol < 1:
        raise ValueError(f"rtol must be at least 0 and less than 1, not {rtol!r}.")
    params = params.state if isinstance(params, Result) else params
    state = start(params, bounds=bounds, scale=scale, memory=None if isinstance(params, State) else 1)
    if traceable:
        evaluator = compiled(traced(fun, state, args, has_aux, gradient or "reverse"), state)
    else:
        evaluator = untraced(fun, state, args, gradient)
    with np.errstate(all="ignore"):
        return examine(Probe(evaluator, state), rtol)[0]


def examine(probe: Probe, rtol: float | None = None) -> tuple[GradientCheck, list[Direction]]:
    """The check at `probe.here`, and the directions along which differences refute the gradient."""
    here, rng = probe.here, np.random.default_rng(0)
    if not math.isfinite(here.value):
        return GradientCheck(here.value, (), {}, probe.evaluations), []
    unusable, sizes = probe.unusable(here), probe.sizes(probe.scale)
    movable = (probe.lower < probe.upper) & np.isfinite(here.g) & np.isfinite(here.x)
    mismatches, errors, refuted = [], {}, []
    for name, _, entries in probe.spans:
        if unusable[entries].any():
            entry = int(entries[unusable[entries]][0])
            mismatches.append(Mismatch(name, probe.name(entry), float(here.g[entry]), math.nan))
            errors[name] = math.inf
            continue
        if not len(entries := entries[movable[entries]]):
            continue
        tolerance = max(1e-4, math.sqrt(probe.spacing[entries[0]])) if rtol is None else rtol
        directions = _directions(probe, entries, sizes, int(movable.sum()) <= MOST_SINGLE or len(entries) <= FEW, rng)
        found = [compare(probe, direction, tolerance) for direction in directions]
        norm = max(comparison.norm for comparison in found)
        errors[name] = max(comparison.error for comparison in found) / norm if norm else math.inf
        gaps = [abs(comparison.evidence.gap) if comparison.evidence else 0 for comparison in found]
        if max(gaps):
            worst = int(np.argmax(gaps))
            mismatches.append(_locate(probe, name, directions[worst], found[worst], tolerance))
            refuted.append(directions[worst])
    return GradientCheck(here.value, tuple(mismatches), errors, probe.evaluations), refuted


def _directions(
    probe: Probe, entries: np.ndarray, sizes: np.ndarray, singly: bool, rng: np.random.Generator
) -> list[Direction]:
    """Of two random directions, one suits mixed units, and the other also moves the entries near zero."""
    if singly:
        return [Direction(entry, sizes[entry]) for entry in entries[:, None]]
    even = np.minimum(sizes[entries].mean(), probe.upper[entries] - probe.lower[entries])
    weights = rng.uniform(0.5, 1, (2, len(entries))) * rng.choice([-1, 1], (2, len(entries)))
    return [Direction(entries, sizes[entries] * weights[0]), Direction(entries, even * weights[1])]


def _locate(probe: Probe, leaf: str, direction: Direction, found: Comparison, rtol: float) -> Mismatch:
    """Narrow the evidence down to one unknown, if one shows it alone."""
    assert found.evidence is not None
    rung = found.evidence
    if len(direction.entries) > 1:
        single = worst_entry(probe, direction, rung.step)
        if evidence := compare(probe, single, rtol).evidence:
            direction, rung = single, evidence
    if len(direction.entries) > 1:
        where, length = f"{leaf}, along a random direction", float(np.linalg.norm(direction.size))
    else:
        where, length = probe.name(int(direction.entries[0])), float(direction.size[0])
    slope = float(probe.here.g[direction.entries] @ direction.size)
    return Mismatch(leaf, where, slope / length + 0.0, (slope + rung.gap) / length)
