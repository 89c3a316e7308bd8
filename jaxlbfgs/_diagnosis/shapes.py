"""Why a point is no smooth minimum: a saddle, a plateau, a kink, or a slope that is left.

These verdicts rest on values: curvature and slopes only say where to look.
"""

import math

import numpy as np

from jaxlbfgs._diagnosis.case import NEAR, UNFINISHED, Case, Finding
from jaxlbfgs._diagnosis.check_gradient import listing
from jaxlbfgs._diagnosis.landscape import Descent
from jaxlbfgs._local.kinks import HALVINGS, find_kink


def saddle(case: Case) -> Finding | None:
    land, probe = case.land, case.probe
    below, above = probe.exits()
    for value, direction in zip(case.curvature.values, case.curvature.lowest, strict=False):
        if value >= 0:
            break
        rise = max(case.material, case.gain.drop)
        sides = [case.best(land.walk(land.outward(d, math.sqrt(rise / -value)), rise)) for d in (direction, -direction)]
        walled = land.distance(direction * (below | above)) > land.distance(direction) / 10
        best = case.best(sides)
        if _is_escape(case, best) and (walled or min(side.drop for side in sides) > case.material):
            direction = direction / np.linalg.norm(direction)
            before = (
                "The slope vanishes here, but this is a saddle point or a maximum: along one direction the "
                f"curvature is {direction @ land.product(direction):.3g}."
            )
            after = "A symmetric start, such as all zeros, often ends at one; add a little noise to it."
            return _lower(case, "saddle", best, before, after)
    return None


def plateau(case: Case) -> Finding | None:
    land, probe = case.land, case.probe
    best, level, idle = case.best([]), True, np.zeros_like(land.free)
    directions = (*land.axes(), case.downhill[2])
    for direction in directions:
        points = land.walk(land.outward(direction), case.material)
        best = case.best([best, *(p for p in points + land.brink(points, case.escape) if _is_escape(case, p))])
        level &= all(abs(point.drop) <= case.material for point in points[:5])
        idle |= (direction != 0) & (len(points) > 5) & all(point.drop == 0 for point in points[:6])
    after = (
        "Look for a function that has saturated (sigmoid, exp, relu) or has no slope (round, argmax, a "
        "comparison). Start where the value responds, and use bounds or scale to stay there."
    )
    slope = f"The objective is flat here: the largest slope is {abs(land.slope).max():.3g}."
    if best.drop:
        return _lower(case, "plateau", best, slope, after)
    if level and not case.progress and land.free.any() and abs(land.slope) @ land.sizes <= case.material:
        text = f"{slope} The solver made no progress, and moving the unknowns by 6% changes nothing. {after}"
        return Finding("plateau", probe.leaves(land.free), text)
    if idle.any():
        names = listing([probe.name(int(i)) for i in np.flatnonzero(idle)] if idle.sum() < 6 else probe.leaves(idle))
        case.notes.append(f"Around the result the value does not respond to {names}.")
    return None


def is_saturated(case: Case) -> bool:
    """Whether the value has levelled off as the unknowns grew in proportion, as on data that a classifier separates."""
    land, probe, x = case.land, case.probe, case.probe.here.x
    if not x.any() or not np.array_equal(np.clip(32 * x, probe.lower, probe.upper), 32 * x):
        return False
    outward = land.walk((x * (2**k - 1) for k in range(1, 6)), case.material)
    if not all(-case.material <= point.drop <= case.level for point in outward):
        return False
    return land.walk([-x], 0)[0].drop < -1e3 * case.level


def kink(case: Case) -> Finding | None:
    land, probe = case.land, case.probe
    if case.solve.converged and min(abs(land.value), abs(land.slope) @ land.sizes / 100) <= case.material:
        return None
    if (found := find_kink(land.local, land.point, land.value)).found:
        jump = abs(probe.flatten(found.jump))
        effects = jump * land.sizes
        entry, leaves = int(np.argmax(effects)), probe.leaves(effects > effects.max() / 10)
        what = f"the slope for {probe.name(entry)} jumps by {jump[entry]:.3g}"
        mend = "Use l1= for a penalty on abs(params), bounds for a clip, or smooth the abs, max or norm."
    elif rise := _cliff(case):
        what, leaves = f"the value jumps by {rise:.3g}", ()
        mend = "Look for a branch, a comparison or rounding. Use bounds in place of a fixed penalty."
    else:
        return None
    text = (
        f"The objective is not smooth here: {what} right beside the result. "
        f"The method can stall at such a point, whether or not it is the minimum. {mend}"
    )
    return Finding("kink", leaves, text)


def _cliff(case: Case) -> float:
    """A rise of the value a little way downhill that outlasts bisection, or else 0."""
    land, downhill = case.land, -np.sign(case.land.slope) * case.land.sizes / 30

    def rise(t: float) -> float:
        return -land.walk([downhill * t], 0)[0].drop

    near, far, height = 0.0, 1.0, rise(1)
    if not height > 1e3 * case.rounding:
        return 0.0
    for _ in range(HALVINGS):
        middle = (near + far) / 2
        near, far = (near, middle) if rise(middle) > height / 2 else (middle, far)
    return jump if (jump := rise(far) - rise(near)) > height / 2 else 0.0


def stopped_early(case: Case) -> Finding | None:
    solve, gain = case.solve, case.gain
    if solve.status in UNFINISHED or gain.drop <= case.worthwhile():
        return None
    if solve.converged and case.land.distance(gain.x - case.probe.here.x) < NEAR:
        return None
    after = "Tighten the tolerance, or give none: gtol and ftol depend on the units of the value."
    after = after if solve.converged and not solve.default_rule else ""
    return _lower(case, "stopped_early", gain, "This is not yet a minimum.", after)


def _is_escape(case: Case, point: Descent) -> bool:
    """Whether `point` is far lower than the gradient can account for."""
    return point.drop > max(case.escape, 10 * abs(point.promised))


def _lower(case: Case, verdict: str, point: Descent, before: str, after: str) -> Finding:
    """A finding that comes with a lower point."""
    probe, land = case.probe, case.land
    moves = np.nan_to_num(abs(point.x - probe.here.x) / land.sizes)
    entry, others = int(np.argmax(moves)), np.count_nonzero(moves > moves.max() / 100) > 1
    text = (
        f"{before} The value falls by {point.drop:.3g}, to {land.value - point.drop:.6g}, when {probe.name(entry)} "
        f"moves from {probe.here.x[entry]:.6g} to {point.x[entry]:.6g}{', along with others' if others else ''}. "
        f"Run again from that point, which is diagnosis.better_params. {after}"
    )
    return Finding(verdict, probe.leaves(moves > moves.max() / 10), text.strip(), probe.params(point.x))
