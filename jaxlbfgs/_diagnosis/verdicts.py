"""Judge the measurements around a result, and put each finding into words. `docs/diagnosis.md` has the rules.

A verdict on the shape of the objective rests on values: curvature and slopes only say where to look.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxlbfgs._diagnosis.check_gradient import advice, examine, listing
from jaxlbfgs._diagnosis.landscape import Descent, Landscape
from jaxlbfgs._diagnosis.probe import Probe, Sample
from jaxlbfgs._method.status import Status
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.program import Program

BAD_SPREAD = 1e3  # of the unknowns' natural units, which puts a factor of a million between their curvatures
NEAR = 1e-3  # a relative distance
UNFINISHED = (Status.RUNNING, Status.MAX_ITERATIONS, Status.MAX_EVALUATIONS, Status.STOPPED, Status.INTERRUPTED)


class Finding(NamedTuple):
    verdict: str
    leaves: tuple[str, ...]
    """The leaves concerned, such as `"params['w']"`, where the finding is about some."""
    text: str
    """What was measured, and what to try."""
    suggestion: PyTree = None
    """For "bad_scaling", a `scale`. For "saddle", "plateau" and "stopped_early", `params` with a lower value."""


class Solve(NamedTuple):
    """What the solver reported."""

    status: Status
    converged: bool
    progress: float  # how far the value fell from the start
    value: float
    evaluations: int
    non_finite: int
    default_rule: bool
    preconditioned: bool


def judge(probe: Probe, objective: Program | None, solve: Solve) -> tuple[list[Finding], list[str]]:
    """The findings, causes first, and remarks on what is no fault."""
    if not probe.is_finite(probe.here):
        return [_not_finite_here(probe, solve)], []
    if solve.status == Status.DIVERGED:
        entry = int(np.argmax(abs(probe.here.x)))
        text = (
            f"The value fell to {solve.value:.6g} while {probe.name(entry)} ran off to {probe.here.x[entry]:.3g}, so "
            "the objective seems to have no minimum. Check its sign, or add bounds or a penalty."
        )
        return [Finding("unbounded", (probe.span(entry).name,), text)], []
    case = _Case(Landscape(probe, objective, solve.progress), solve)
    return case.findings(), case.notes


def _culprit(probe: Probe, sample: Sample) -> str:
    if not math.isfinite(sample.value):
        return f"the value is {sample.value}"
    entry = int(np.argmax(probe.unusable(sample)))
    return f"the value is finite, but the gradient for {probe.name(entry)} is {sample.g[entry]}"


def _not_finite_here(probe: Probe, solve: Solve) -> Finding:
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


class _Case:
    def __init__(self, land: Landscape, solve: Solve):
        self.land, self.probe, self.solve, self.notes = land, land.probe, solve, list[str]()
        probe, value = self.probe, abs(land.value)
        self.curvature, self.progress = land.curvature, solve.progress

        # Where the minimum is zero, the value's own size says nothing. Its natural range stands in: the progress
        # made, or the change from moving each unknown by its size, whichever is less.
        changes = (land.sizes / self.curvature.units) ** 2
        natural = float(np.nansum(changes))
        self.range = min(natural, self.progress or math.inf)
        certain = min(self.range, float(np.nansum(changes[probe.here.x != 0])))  # The size of a zero is a guess.
        self.rounding = probe.rounding(probe.here)
        self.noise = probe.noise = land.noise()
        # A change of the value that is more than rounding, noise and the tail of a converging sequence.
        self.material = probe.eps ** (2 / 3) * value + 10 * probe.rounding(probe.here) + max(probe.eps, 1e-10) * certain
        if abs(land.value - solve.value) > 10 * self.material + 100 * probe.eps * natural:
            raise ValueError(
                f"fun gives {land.value:.9g} at result.params, but result.value is {solve.value:.9g}. "
                "Pass the fun and args that produced this result."
            )

        # What plain descent still gains, as far as the gradient accounts for it.
        self.downhill = [self.curvature.newton, -land.slope * np.nan_to_num(self.curvature.units) ** 2]
        self.downhill.append(-land.slope * land.sizes**2)
        walks = [land.walk((step * 2.0**k for k in range(-12, 6)), self.material) for step in self.downhill[:2]]
        walks.append(land.walk(land.outward(self.downhill[2]), self.material))
        self.blocked = any(math.isnan(p.drop) and p.promised > self.material for p in walks[0][:13])
        self.gain = self._best([p for walk in walks for p in walk if p.drop <= 3 * p.promised])
        self.escape = max(self.material, 1e-4 * min(value, self.progress), 10 * self.gain.drop)

    def findings(self) -> list[Finding]:
        solve = self.solve
        wrong, noisy, edge = self._wrong_gradient(), self._noisy(), self._non_finite()
        found = [finding for finding in (wrong, noisy, edge) if finding]
        if not found and solve.status != Status.TARGET_REACHED:
            shape = self._saddle() or self._plateau() or self._kink() or self._stopped_early()
            found += [shape] if shape else []
        if all(finding.verdict == "stopped_early" for finding in found) and (
            found or not solve.converged or self._blind()
        ):
            found += filter(None, [self._bad_scaling()])
            if solve.status not in UNFINISHED and self.gain.drop <= self._worthwhile():
                found.insert(0, self._precision())
        return found + ([self._unfinished(bool(found))] if solve.status in UNFINISHED else [])

    def _blind(self) -> bool:
        """Whether the gradient puts the minimum well away, and the value is too coarse to tell."""
        land, (units, _, _, newton) = self.land, self.curvature
        far = np.nansum((newton / units) ** 2) > 1e-3 * np.nansum((land.sizes / units) ** 2)
        return bool(far and 1e-3 * self.progress < -land.slope @ newton / 2 < self.material)

    def _best(self, points: list[Descent]) -> Descent:
        return max([Descent(self.probe.here.x, 0.0, 0.0), *(p for p in points if p.drop > 0)], key=lambda p: p.drop)

    def _lower(self, verdict: str, point: Descent, before: str, after: str) -> Finding:
        """A finding that comes with a lower point."""
        probe, land = self.probe, self.land
        moves = np.nan_to_num(abs(point.x - probe.here.x) / land.sizes)
        entry, others = int(np.argmax(moves)), np.count_nonzero(moves > moves.max() / 100) > 1
        text = (
            f"{before} The value falls by {point.drop:.3g}, to {land.value - point.drop:.6g}, when {probe.name(entry)} "
            f"moves from {probe.here.x[entry]:.6g} to {point.x[entry]:.6g}{', along with others' if others else ''}. "
            f"Run again from that point, which is diagnosis.better_params. {after}"
        )
        return Finding(verdict, probe.leaves(moves > moves.max() / 10), text.strip(), probe.params(point.x))

    def _wrong_gradient(self) -> Finding | None:
        probe, land = self.probe, self.land
        (check, refuted), place = examine(probe), "at the result"
        if refuted and self.solve.converged:  # At a minimum even a harmless error is large beside the slope.
            steps = np.zeros((len(refuted), land.sizes.size))
            for step, (entries, size) in zip(steps, refuted, strict=True):
                step[entries] = size
            walks = (land.walk(land.outward(step), self.material) for step in (*steps, *-steps))
            if not any(point.drop > self.material for walk in walks for point in walk):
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

    def _noisy(self) -> Finding | None:
        probe, floor = self.probe, 100 * self.probe.eps * self.range
        if self.solve.converged:
            floor = max(floor, 1e-10 * self.range, 1e-6 * abs(self.land.value))
        if not self.noise > max(1e3 * self.rounding, floor):
            return None
        text = (
            f"Values at nearly the same point scatter by {self.noise:.2g}, where {probe.precision} rounding explains "
            f"{self.rounding:.2g}. The solver cannot see a decrease below that. "
        )
        if any(probe(probe.here.x).value != probe.here.value for _ in range(2)):
            text += "Two calls at the very same point differ too: draw the random numbers once, outside fun."
        else:
            text += (
                "Calls at the very same point agree, so look for an inner solver with a loose tolerance or adaptive "
                "steps, a narrower dtype inside fun, or large terms that cancel."
            )
        return Finding("noisy", (), text)

    def _non_finite(self) -> Finding | None:
        probe, solve = self.probe, self.solve
        if not solve.non_finite:
            return None
        text, leaves = (
            f"{solve.non_finite} of {solve.evaluations} evaluations were NaN or infinite. ",
            tuple[str, ...](),
        )
        if (edge := self.land.edge(self.downhill)) is None:
            text += "No point tried around the result is, so they lay far away or fun fails at random. "
        else:
            x, there, moved = probe.here.x, edge.outside, np.flatnonzero(edge.moved)
            leaves, entry = probe.leaves(edge.moved != 0), int(moved[0])
            if len(moved) == 1:
                side = "below" if edge.moved[entry] < 0 else "above"
                edge_at = np.round(there.x[entry], 5 - math.floor(math.log10(self.land.sizes[entry]))) + 0.0
                text += f"Once {probe.name(entry)}, now {x[entry]:.6g}, goes {side} {edge_at:.6g}, "
            else:
                text += (
                    f"When {len(moved)} entries of {listing(leaves)} move together by a relative {edge.distance:.2g}, "
                )
            text += f"{_culprit(probe, there)}. "
        in_the_way = edge is not None and edge.distance < NEAR
        if self.blocked if solve.converged else in_the_way or 4 * solve.non_finite > solve.evaluations > 20:
            text += "Keep the solver inside the domain with bounds, or with a change of variable such as exp."
            return Finding("non_finite", leaves, text)
        self.notes.append(text + "The solver stepped back from them.")
        return None

    def _worthwhile(self) -> float:
        """A drop that is worth another solve."""
        value, tolerance = abs(self.land.value), max(self.probe.eps, 1e-10)
        if self.solve.converged and not self.solve.default_rule:
            tolerance = 1e-2  # Whoever gives a tolerance accepts some remainder.
        return max(self.material, tolerance * self.progress, min(1e-3 * value, max(self.progress, 1e3 * self.material)))

    def _is_escape(self, point: Descent) -> bool:
        """Whether `point` is far lower than the gradient can account for."""
        return point.drop > max(self.escape, 10 * abs(point.promised))

    def _saddle(self) -> Finding | None:
        land, probe = self.land, self.probe
        below, above = probe.exits()
        for value, direction in zip(self.curvature.values, self.curvature.lowest, strict=False):
            if value >= 0:
                break
            rise = max(self.material, self.gain.drop)
            sides = [
                self._best(land.walk(land.outward(d, math.sqrt(rise / -value)), rise)) for d in (direction, -direction)
            ]
            walled = land.distance(direction * (below | above)) > land.distance(direction) / 10
            best = self._best(sides)
            if self._is_escape(best) and (walled or min(side.drop for side in sides) > self.material):
                direction = direction / np.linalg.norm(direction)
                before = (
                    "The slope vanishes here, but this is a saddle point or a maximum: along one direction the "
                    f"curvature is {direction @ land.product(direction):.3g}."
                )
                after = "A symmetric start, such as all zeros, often ends at one; add a little noise to it."
                return self._lower("saddle", best, before, after)
        return None

    def _plateau(self) -> Finding | None:
        land, probe = self.land, self.probe
        best, level, idle = self._best([]), True, np.zeros_like(land.free)
        directions = (*land.axes(), self.downhill[2])
        for direction in directions:
            points = land.walk(land.outward(direction), self.material)
            best = self._best([best, *filter(self._is_escape, points + land.brink(points, self.escape))])
            level &= all(abs(point.drop) <= self.material for point in points[:5])
            idle |= (direction != 0) & (len(points) > 5) & all(point.drop == 0 for point in points[:6])
        after = (
            "Look for a function that has saturated (sigmoid, exp, relu) or has no slope (round, argmax, a "
            "comparison). Start where the value responds, and use bounds or scale to stay there."
        )
        slope = f"The objective is flat here: the largest slope is {abs(land.slope).max():.3g}."
        if best.drop:
            return self._lower("plateau", best, slope, after)
        if level and not self.progress and land.free.any() and abs(land.slope) @ land.sizes <= self.material:
            text = f"{slope} The solver made no progress, and moving the unknowns by 6% changes nothing. {after}"
            return Finding("plateau", probe.leaves(land.free), text)
        if idle.any():
            names = listing(
                [probe.name(int(i)) for i in np.flatnonzero(idle)] if idle.sum() < 6 else probe.leaves(idle)
            )
            self.notes.append(f"Around the result the value does not respond to {names}.")
        return None

    def _kink(self) -> Finding | None:
        land = self.land
        settled = min(abs(land.value), abs(land.slope) @ land.sizes / 100) <= self.material
        if (self.solve.converged and settled) or (jump := land.jump()) is None:
            return None
        effects = abs(jump.g) * land.sizes
        entry, leaves = int(np.argmax(effects)), self.probe.leaves(effects > effects.max() / 10)
        what = f"the slope for {self.probe.name(entry)} jumps by {abs(jump.g[entry]):.3g}"
        mend = "Use l1= for a penalty on abs(params), bounds for a clip, or smooth the abs, max or norm."
        if jump.value:
            what, leaves = f"the value jumps by {abs(jump.value):.3g}", ()
            mend = "Look for a branch, a comparison or rounding. Use bounds in place of a fixed penalty."
        text = (
            f"The objective is not smooth here: {what} within a relative {jump.distance:.1g} of the result. "
            f"The method can stall at such a point, whether or not it is the minimum. {mend}"
        )
        return Finding("kink", leaves, text)

    def _stopped_early(self) -> Finding | None:
        solve, gain = self.solve, self.gain
        if solve.status in UNFINISHED or gain.drop <= self._worthwhile():
            return None
        if solve.converged and self.land.distance(gain.x - self.probe.here.x) < NEAR:
            return None
        after = "Tighten the tolerance, or give none: gtol and ftol depend on the units of the value."
        after = after if solve.converged and not solve.default_rule else ""
        return self._lower("stopped_early", gain, "This is not yet a minimum.", after)

    def _bad_scaling(self) -> Finding | None:
        probe, units = self.probe, self.curvature.units
        relative = units / np.where(probe.scale > 0, probe.scale, 1)
        known = np.flatnonzero(np.isfinite(relative))
        if self.solve.preconditioned or not len(known):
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
        scale = units / np.median(units[known] / self.land.sizes[known])
        scale = np.where(np.isfinite(scale), scale, np.where(self.land.sizes > 0, self.land.sizes, 1))
        text = (
            f"The unknowns are badly scaled: {probe.name(soft)} must move about {spread:.0e} times as far as "
            f"{probe.name(stiff)} for the same effect on the value{', counted in scale' if probe.scale.any() else ''}. "
            "Run again with scale=diagnosis.scale, or change their units."
        )
        leaves = tuple(dict.fromkeys(probe.span(entry).name for entry in (soft, stiff)))
        return Finding("bad_scaling", leaves, text, probe.as_tree(scale))

    def _precision(self) -> Finding:
        probe = self.probe
        mends = ["loosen the tolerance, or give none"] if not self.solve.default_rule else []
        mends += ["use float64 (jax_enable_x64), inside fun too"] if probe.precision != "float64" else []
        mends.append("remove any large constant or cancelling terms from the value")
        text = (
            f"The solve is at the limit of {probe.precision}. The value is uncertain by "
            f"{max(self.rounding, self.noise):.2g} from rounding, and the best step tried lowers it by "
            f"{self.gain.drop:.2g}. The point may well be good enough. To go further: {'; '.join(mends)}."
        )
        return Finding("precision", (), text)

    def _unfinished(self, faulty: bool) -> Finding:
        text = f"The solve was cut short after {self.solve.evaluations} evaluations. "
        if self.gain.drop > self.material:
            text += f"One more step can lower the value by {self.gain.drop:.3g}. "
        else:
            text += "No single step that was tried lowers the value by much, so it may be close to the end. "
        text += "Mend the above before giving it more." if faulty else "Go on with run(fun, result.state)."
        values = abs(self.curvature.values)
        if not faulty and not self.solve.preconditioned and len(values) and values.max() > 1e3 * values.min() > 0:
            text += (
                f" Even with ideal units, the curvatures differ by a factor of {values.max() / values.min():.0e} or "
                'more: a larger memory, method="bfgs" or precondition= may speed it up.'
            )
        return Finding("unfinished", (), text)
