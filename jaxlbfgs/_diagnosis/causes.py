"""Faults in what `fun` returns: a wrong gradient, noise, and values that are not finite."""

import math

import numpy as np

from jaxlbfgs._diagnosis.case import NEAR, Case, Finding, Solve
from jaxlbfgs._diagnosis.check_gradient import advice, examine, listing
from jaxlbfgs._diagnosis.probe import Probe, Sample
from jaxlbfgs._method.status import Status


def wrong_gradient(case: Case) -> Finding | None:
    probe, land = case.probe, case.land
    (check, refuted), place = examine(probe), "at the result"
    if refuted and case.solve.converged:  # At a minimum even a harmless error is large beside the slope.
        steps = np.zeros((len(refuted), land.sizes.size))
        for step, (entries, size) in zip(steps, refuted, strict=True):
            step[entries] = size
        walks = (land.walk(land.outward(step), case.material) for step in (*steps, *-steps))
        if not any(point.drop > case.material for walk in walks for point in walk):
            refuted = []
    if not refuted:  # A wrong factor hides where the slope is zero.
        nearby = probe.moved(probe.here.x + land.random() * land.sizes / 30)
        (check, refuted), place = examine(nearby, max(0.02, math.sqrt(probe.eps))), "near the result"
    if not refuted:
        return None
    mismatches = [mismatch for mismatch in check.mismatches if math.isfinite(mismatch.gradient)]
    details = " ".join(map(str, mismatches[:3]))
    text = f"The gradient disagrees with differences of the value {place}. {details} {advice(finite=True)}"
    return Finding("wrong_gradient", tuple(mismatch.leaf for mismatch in mismatches), text)


def noisy(case: Case) -> Finding | None:
    probe, floor = case.probe, 100 * case.probe.eps * case.range
    if case.solve.converged:
        floor = max(floor, 1e-10 * case.range, 1e-6 * abs(case.land.value))
    if not case.noise > max(1e3 * case.rounding, floor):
        return None
    text = (
        f"Values at nearly the same point scatter by {case.noise:.2g}, where {probe.precision} rounding explains "
        f"{case.rounding:.2g}. The solver cannot see a decrease below that. "
    )
    if any(probe(probe.here.x).value != probe.here.value for _ in range(2)):
        text += "Two calls at the very same point differ too: draw the random numbers once, outside fun."
    else:
        text += (
            "Calls at the very same point agree, so look for an inner solver with a loose tolerance or adaptive "
            "steps, a narrower dtype inside fun, or large terms that cancel."
        )
    return Finding("noisy", (), text)


def non_finite(case: Case) -> Finding | None:
    probe, solve = case.probe, case.solve
    if not solve.non_finite:
        return None
    text, leaves = (
        f"{solve.non_finite} of {solve.evaluations} evaluations were NaN or infinite. ",
        tuple[str, ...](),
    )
    if (edge := case.land.edge(case.downhill)) is None:
        text += "No point tried around the result is, so they lay far away or fun fails at random. "
    else:
        x, there, moved = probe.here.x, edge.outside, np.flatnonzero(edge.moved)
        leaves, entry = probe.leaves(edge.moved != 0), int(moved[0])
        if len(moved) == 1:
            side = "below" if edge.moved[entry] < 0 else "above"
            edge_at = np.round(there.x[entry], 5 - math.floor(math.log10(case.land.sizes[entry]))) + 0.0
            text += f"Once {probe.name(entry)}, now {x[entry]:.6g}, goes {side} {edge_at:.6g}, "
        else:
            text += f"When {len(moved)} entries of {listing(leaves)} move together by a relative {edge.distance:.2g}, "
        text += f"{_culprit(probe, there)}. "
    in_the_way = edge is not None and edge.distance < NEAR
    if case.blocked if solve.converged else in_the_way or 4 * solve.non_finite > solve.evaluations > 20:
        text += "Keep the solver inside the domain with bounds, or with a change of variable such as exp."
        return Finding("non_finite", leaves, text)
    case.notes.append(text + "The solver stepped back from them.")
    return None


def not_finite_here(probe: Probe, solve: Solve) -> Finding:
    here, place = probe.here, "the start" if solve.status == Status.NOT_FINITE else "the result"
    if (bad := ~np.isfinite(here.x)).any():
        entry = int(np.argmax(bad))
        return Finding("non_finite", probe.leaves(bad), f"At {place}, {probe.name(entry)} is {here.x[entry]}.")
    leaves, text = probe.leaves(probe.unusable(here)), f"At {place}, {_culprit(probe, here)}. "
    if math.isfinite(here.value):
        return Finding("non_finite", leaves, text + advice(finite=False))
    text += f"So is the gradient of {listing(leaves)}. " if leaves and math.isnan(here.value) else ""
    text += "Look for NaN in the data, and start inside the domain. jax.debug_nans(True) finds the operation."
    return Finding("non_finite", leaves, text)


def _culprit(probe: Probe, sample: Sample) -> str:
    if not math.isfinite(sample.value):
        return f"the value is {sample.value}"
    entry = int(np.argmax(probe.unusable(sample)))
    return f"the value is finite, but the gradient for {probe.name(entry)} is {sample.g[entry]}"
