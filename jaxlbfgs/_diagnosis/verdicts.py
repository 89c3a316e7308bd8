"""Put the verdicts in order: causes, then the shape, then why a sound solve fell short. See `docs/diagnosis.md`."""

import numpy as np

from jaxlbfgs._diagnosis import causes, shapes
from jaxlbfgs._diagnosis.case import UNFINISHED, Case, Finding, Solve
from jaxlbfgs._diagnosis.landscape import Landscape
from jaxlbfgs._diagnosis.probe import Probe
from jaxlbfgs._method.status import Status
from jaxlbfgs._tracing.program import Program

BAD_SPREAD = 1e3  # of the unknowns' natural units, which puts a factor of a million between their curvatures


def judge(probe: Probe, objective: Program | None, solve: Solve) -> tuple[list[Finding], list[str]]:
    """The findings, causes first, and remarks on what is no fault."""
    if not probe.is_finite(probe.here):
        return [causes.not_finite_here(probe, solve)], []
    if solve.status == Status.DIVERGED:
        entry = int(np.argmax(abs(probe.here.x)))
        text = (
            f"The value fell to {solve.value:.6g} while {probe.name(entry)} ran off to {probe.here.x[entry]:.3g}, so "
            "the objective seems to have no minimum. Check its sign, or add bounds or a penalty."
        )
        return [Finding("unbounded", (probe.span(entry).name,), text)], []
    case = Case(Landscape(probe, objective, solve.progress), solve)
    return _findings(case), case.notes


def _findings(case: Case) -> list[Finding]:
    solve = case.solve
    if saturated := solve.converged and shapes.is_saturated(case):
        case.escape = max(case.escape, case.level)
        case.notes.append(
            "The value stays level when all the unknowns grow in proportion. So the minimum is not unique, or lies at "
            "infinity, as when a classifier separates its data. A penalty would settle their size."
        )
    wrong = None if saturated else causes.wrong_gradient(case)  # What is left of the slope there is rounding.
    found = [finding for finding in (wrong, causes.noisy(case), causes.non_finite(case)) if finding]
    if not found and solve.status != Status.TARGET_REACHED:
        shape = shapes.saddle(case) or shapes.plateau(case) or shapes.kink(case) or shapes.stopped_early(case)
        found += [shape] if shape else []
    if all(finding.verdict == "stopped_early" for finding in found) and (found or not solve.converged or _blind(case)):
        found += filter(None, [_bad_scaling(case)])
        if solve.status not in UNFINISHED and case.gain.drop <= case.worthwhile():
            found.insert(0, _precision(case))
    return found + ([_unfinished(case, bool(found))] if solve.status in UNFINISHED else [])


def _blind(case: Case) -> bool:
    """Whether the gradient puts the minimum well away, and the value is too coarse to tell."""
    land, (units, _, _, newton) = case.land, case.curvature
    far = np.nansum((newton / units) ** 2) > 1e-3 * np.nansum((land.sizes / units) ** 2)
    return bool(far and 1e-3 * case.progress < -land.slope @ newton / 2 < case.material)


def _bad_scaling(case: Case) -> Finding | None:
    probe, units = case.probe, case.curvature.units
    relative = units / np.where(probe.scale > 0, probe.scale, 1)
    known = np.flatnonzero(np.isfinite(relative))
    if case.solve.preconditioned or not len(known):
        return None
    # Among many unknowns a few extremes are chance, so take percentiles, and the middle entry of each leaf.
    order = known[np.argsort(relative[known])]
    candidates = [order[len(order) // 50], order[-1 - len(order) // 50]]
    for _, _, entries in probe.spans:
        if len(inside := entries[np.isfinite(relative[entries])]):
            candidates.append(inside[np.argsort(relative[inside])[len(inside) // 2]])
    stiff, soft = (int(choose(candidates, key=relative.__getitem__)) for choose in (min, max))
    if (spread := relative[soft] / relative[stiff]) < BAD_SPREAD:
        return None
    scale = units / np.median(units[known] / case.land.sizes[known])
    scale = np.where(np.isfinite(scale), scale, np.where(case.land.sizes > 0, case.land.sizes, 1))
    text = (
        f"The unknowns are badly scaled: {probe.name(soft)} must move about {spread:.0e} times as far as "
        f"{probe.name(stiff)} for the same effect on the value{', counted in scale' if probe.scale.any() else ''}. "
        "Run again with scale=diagnosis.scale, or change their units."
    )
    leaves = tuple(dict.fromkeys(probe.span(entry).name for entry in (soft, stiff)))
    return Finding("bad_scaling", leaves, text, probe.as_tree(scale))


def _precision(case: Case) -> Finding:
    probe = case.probe
    mends = ["loosen the tolerance, or give none"] if not case.solve.default_rule else []
    mends += ["use float64 (jax_enable_x64), inside fun too"] if probe.precision != "float64" else []
    mends.append("remove any large constant or cancelling terms from the value")
    text = (
        f"The solve is at the limit of {probe.precision}. The value is uncertain by "
        f"{max(case.rounding, case.noise):.2g} from rounding, and the best step tried lowers it by "
        f"{case.gain.drop:.2g}. The point may well be good enough. To go further: {'; '.join(mends)}."
    )
    return Finding("precision", (), text)


def _unfinished(case: Case, faulty: bool) -> Finding:
    text = f"The solve was cut short after {case.solve.evaluations} evaluations. "
    if case.gain.drop > case.material:
        text += f"One more step can lower the value by {case.gain.drop:.3g}. "
    else:
        text += "No single step that was tried lowers the value by much, so it may be close to the end. "
    text += "Mend the above before giving it more." if faulty else "Go on with run(fun, result.state)."
    values = abs(case.curvature.values)
    if not faulty and not case.solve.preconditioned and len(values) and values.max() > 1e3 * values.min() > 0:
        text += (
            f" Even with ideal units, the curvatures differ by a factor of {values.max() / values.min():.0e} or "
            'more: a larger memory, method="bfgs" or precondition= may speed it up.'
        )
    return Finding("unfinished", (), text)
