"""The check: hold x still, measure f around it, and only then say whether it is a minimum.

Its probes are ordinary evaluations, so the objective stays in the program once. `docs/stopping.md` tells the story:

    FLOOR      what rounding and noise do to f                     `probe`
    UNITS      in which units the unknowns respond alike           `units`
    NEWTON     the Newton step, and the decrease that it promises  `newton`
    VERDICT    a line search along that step, and the outcome      `verdict`

Everything here is rare, and stays out of the descent's trip.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method import descent, newton, units, verdict
from jaxlbfgs._method.curvature import Gradient, Model, Pair
from jaxlbfgs._method.findings import Finding, Findings, Workspace
from jaxlbfgs._method.precision import Precision
from jaxlbfgs._method.probe import ABOVE_NOISE, DISAGREEING, FLOOR_PLACES, Probe, Sizes, probe_size
from jaxlbfgs._method.state import Phase, Problem
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.turn import Turn
from jaxlbfgs._vectors.control import Bundle, changes_together, rarely, together
from jaxlbfgs._vectors.vector import Vector, each, max_norms, randomised, select, shrink, sums

UNEVEN = 6  # The power of its random factors that spreads a probe in a corner over two orders of magnitude.
UNSIZED = 1e-3  # The length of a probe in the unknowns' units, if nothing has shown a size of f.


class Points(NamedTuple):
    """The iterate, and the trial that has just been evaluated."""

    x: Vector
    g: Vector
    trial: Vector
    trial_g: Vector


class Carry(NamedTuple):
    """What the check can change."""

    turn: Bundle[Turn]
    findings: Bundle[Findings]
    work: Workspace
    units: Vector
    model: Model


@jax.named_scope("check")  # `benchmarks.collectives` knows its all-reduces by this name.
def advance(problem: Problem, precision: Precision, mask: jax.Array, carry: Carry, points: Points) -> Carry:
    """Take in a probe, if this evaluation was one, and prepare what the next phase needs."""
    check = _Check(problem, precision, mask, carry, points)
    is_taken = check.judge_probe()
    is_offset = check.seek_units(is_taken)
    check.solve(is_taken, is_offset)
    check.decide()
    check.restart()
    check.aim()
    turn, found = select(mask, (check.turn, check.found), check.entry)
    return Carry(
        Bundle.of(turn._replace(needs_check=jnp.bool_(False))), Bundle.of(found), check.work, check.units, check.model
    )


class _Check:
    """The stages of `advance`, while it is traced. Each leaves the vectors alone in lanes outside the `mask`."""

    def __init__(self, problem: Problem, precision: Precision, mask: jax.Array, carry: Carry, points: Points):
        self.problem, self.box, self.precision, self.mask, self.points = problem, problem.box, precision, mask, points
        turn, found = carry.turn.open(), carry.findings.open()
        self.entry = self.settled = turn, found
        begun = descent.begin(turn, problem.limits, carry.model.pairs), Findings.start()
        self.turn, self.found = select(turn.was_in(Phase.START), begun, self.entry)
        self.work, self.units, self.model = carry.work, carry.units, carry.model

        self.s, now, seen = points.trial - points.x, turn.now, turn.seen
        # A bound may hold an unknown whose slope is infinite.
        self.y = each(lambda y: jnp.where(jnp.isfinite(y), y, 0), points.trial_g - points.g)
        at_z = newton.gradient(self.work, self.box, points.x) * self.s
        first_order, across = self.box.first_order_changes(points.x, points.g, self.s), self.work.step * self.y
        slope, self.slope_at_z, self.z_dot_y = sums(first_order, at_z, across)
        is_finite, spacing = seen.finite & jnp.isfinite(seen.curvature), precision.eps * jnp.abs(turn.value)
        self.probe = Probe(seen.value - turn.value, slope, seen.curvature, is_finite, spacing)
        self.weight = now.search.step * now.length / seen.pair.y_unit  # s over y, where both are of size 1

    def _settle[T](self, *others: T) -> tuple[T, ...]:
        """Compute the scalars that have changed, or XLA would repeat that work in each kernel that reads them."""
        new, old = (self.turn, self.found, others), (*self.settled, jax.tree.map(lambda _: 0, others))
        self.turn, self.found, others = changes_together(new, old)
        self.settled = self.turn, self.found
        return others

    def _flatness(self) -> jax.Array:
        """The stiffest curvature, over that along this probe."""
        pair = self.entry[0].seen.pair
        return self.weight * pair.sDs / jnp.abs(pair.sy) / self.entry[1].inverse_curvature

    def judge_probe(self) -> jax.Array:
        """Take the probe again, or go where it found a lower point. Otherwise it counts, and this returns True."""
        turn, probe, precision = self.turn, self.probe, self.precision
        is_floor, is_newton, is_units = (turn.was_in(phase) for phase in (Phase.FLOOR, Phase.NEWTON, Phase.UNITS))
        is_probe = turn.was_in(Phase.REVIEW, Phase.UNITS, Phase.NEWTON)
        found = select(is_floor, probe.floor(self.found), self.found)

        # Noise that the floor's probe was too short to meet, as from float32 inside a float64 objective, shows now.
        sizes = Sizes.of(turn.now, found, precision)
        is_rough = is_units & (turn.now.search.trials == 0) & (probe.mismatch < precision.noisy * sizes.varying)
        is_rough &= probe.mismatch > jnp.abs(probe.curvature) + 4 * found.noise
        found = found._replace(noise=jnp.where(is_rough, probe.mismatch, found.noise))

        # On the way down a probe is as long as a step, so that it meets what the steps will.
        aim, is_review = probe_size(turn.now, found, precision), turn.now.is_in(Phase.REVIEW) & ~is_probe
        aim = jnp.where(is_review, jnp.maximum(aim, jnp.abs(turn.seen.predicted)), aim)
        aim = jnp.where(is_rough, ABOVE_NOISE * probe.mismatch, jnp.where(is_floor | is_review, aim, found.probe_size))
        found = found._replace(probe_size=jnp.where(is_probe & (aim == 0), jnp.abs(probe.curvature), aim))
        sizes = Sizes.of(turn.now, found, precision)

        # Negative curvature is followed until the values show it, or at least do not deny it.
        least, has_effect = precision.handover * sizes.size, (turn.seen.pair.yDy != 0) | (turn.now.gradient_norm != 0)
        search, again = probe.retake(turn.now.search, aim, has_effect | is_newton, is_newton & (probe.curvature < 0))
        is_concave = is_newton & ~again & (probe.change <= 0) & (probe.mismatch < -DISAGREEING * probe.curvature)
        is_stiff = self._flatness() < newton.SOFT  # Far out along a flat direction, f can look like anything.
        is_concave &= is_stiff & (found.floor <= precision.material * sizes.magnitude)
        is_concave |= is_newton & probe.curves_down(found)
        escapes = ((is_units | is_newton) & probe.is_lower(found)) | is_concave
        is_taken = is_probe & ~again & ~escapes
        turn = select(is_probe & again, turn.noting(search=search), select(is_floor, turn.to(Phase.UNITS), turn))
        self.turn = select(escapes, self.turn.stepped().to(Phase.DESCEND).restarted(escapes), turn)

        disagrees = probe.disagrees(found, precision.material * sizes.varying)
        finding = jnp.where(disagrees, jnp.int32(Finding.DISAGREEMENT), jnp.int32(Finding.NONE))
        self.found = found._replace(
            finding=jnp.where(is_taken & is_units, finding, found.finding),
            kinked=jnp.where(is_taken, probe.shows_kink(found, least) & (is_stiff | ~is_newton), found.kinked),
            rounds=jnp.where(is_floor | is_review, 0, found.rounds),
        )
        is_taken, *scalars = self._settle(is_taken & self.mask, *sizes)
        self.sizes = Sizes(*scalars)
        return is_taken

    def seek_units(self, is_taken: jax.Array) -> jax.Array:
        """A round of equilibration. Returns whether the Newton step comes next."""
        turn, found, pair, x = self.turn, self.found, self.turn.seen.pair, self.points.x
        is_random = is_taken & turn.was_in(Phase.REVIEW, Phase.UNITS)

        def equilibrate(
            last: units.Round, x: Vector, g: Vector, pair: Pair, D: Vector, number: jax.Array
        ) -> units.Round:
            r = self.box.reduce(x, g) * last.units
            slopes, walled = shrink(r, pair.y_unit, D.dtype), self.box.at_wall(x)
            return units.equilibrate(last, pair, slopes, D, walled, number)

        no = jnp.bool_(False)
        last = units.Round(self.units, self.work.step, self.work.inert, no, no, found.inverse_curvature)
        wanted = is_random & self.probe.is_finite
        this = rarely(wanted, equilibrate, last, x, self.points.g, pair, self.model.D, found.rounds)
        self.units, self.work = this.units, self.work._replace(step=this.responses, inert=this.inert)

        inverse = self.weight * this.inverse_curvature
        measured = found._replace(
            rounds=found.rounds + 1,
            inverse_curvature=jnp.where(wanted & (inverse > 0) & (inverse < jnp.inf), inverse, self.model.gain),
        )
        phase = jnp.where(this.is_odd, turn.phase, Phase.DESCEND.value)
        after = turn.to(phase).restarted(this.changed | (self.model.pairs == 0))
        self.turn, self.found = select(is_random, (after, measured), (turn, found))
        return is_random & ~this.is_odd & turn.was_in(Phase.UNITS)

    def solve(self, is_taken: jax.Array, is_offset: jax.Array) -> None:
        """A step of conjugate gradients, or their start from the last random probe."""
        points, probe, precision, pair, D = self.points, self.probe, self.precision, self.turn.seen.pair, self.model.D
        is_step = is_taken & self.turn.was_in(Phase.NEWTON)
        slope = jnp.where(is_offset, probe.slope, self.slope_at_z)
        flatness = self._flatness()
        multiple = newton.offset(probe, self.found.probe_size, precision)
        multiple = jnp.where(is_offset, multiple, newton.multiple(probe, slope, self.z_dot_y, flatness))
        multiple = jnp.where((is_offset | is_step) & probe.is_finite, multiple, 0)
        multiple, is_offset = together((multiple, is_offset))
        self.work = newton.advance(self.work, points.g, self.s, self.y, multiple, is_offset)

        r = shrink(newton.gradient(self.work, self.box, points.x) * self.units, pair.y_unit, D.dtype)
        squares, along = sums(r * D * r, r * pair.s)
        distance = (self.work.step / (self.units * each(jnp.sqrt, D).astype(self.units.dtype))).max_abs()
        turn, found, has_moved = self.turn, self.found, is_step & (multiple != 0)
        residual = found.inverse_curvature * pair.y_unit * (pair.y_unit * squares)
        gained = jnp.where(multiple == 0, 0, -multiple * (slope + multiple * probe.curvature / 2))
        is_measured = is_step & probe.is_quadratic & (probe.curvature > 0)
        response = self.weight * pair.sy / pair.yDy / found.inverse_curvature
        strayed = is_step & (found.strayed | newton.strays(multiple, gained, flatness, self.sizes, precision))
        found = found._replace(
            rounds=jnp.where(is_offset, 0, found.rounds + 1),
            condition=jnp.fmax(found.condition, jnp.where(is_measured, flatness, 1)),
            spread=jnp.fmax(found.spread, jnp.where(is_measured, response, 1)),
            strayed=strayed,
            kinked=found.kinked | (is_step & newton.straddles_kink(probe, slope, self.z_dot_y, found.probe_size)),
            flats=jnp.where(is_offset, 0, found.flats + (multiple == 0).astype(jnp.int32)),
            recovered=~is_offset & (distance <= newton.RECOVERED * found.offset),
            offset=jnp.where(is_offset, distance, found.offset),
            decrease=jnp.where(is_offset, 0, found.decrease) + gained,
            residual=jnp.where(is_offset, residual, jnp.minimum(found.residual, residual)),
        )
        budget = newton.budget(turn.now.iterations, points.x.size)
        found, is_final = newton.review(found, residual, budget, self.sizes, precision)
        is_final |= ((multiple == 0) & (is_offset | (self.model.pairs == 0) | ~probe.is_finite)) | found.kinked
        found = select(is_final, verdict.find(found, turn.now, probe.is_finite, self.sizes, precision), found)

        # The model sees the step that z took. Rounding can have made it indefinite.
        usable = has_moved & (pair.yDy > 0) & jnp.isfinite(self.weight * pair.sy / pair.yDy + pair.sDs)
        if self.problem.memory is not None:  # L-BFGS takes y from its gradients, and the next one is no longer at z.
            usable &= ~is_final
        turn = turn.teaching(y_unit=multiple * pair.y_unit, weight=self.weight, sg=along * pair.y_unit)
        is_misled = (turn.now.search.slope >= 0) | ((multiple == 0) & ~is_final)
        turn = turn.teaching(usable=usable, scales=jnp.bool_(False)).restarted(is_step & is_misled)
        turn = turn.to(jnp.where(is_final, Phase.VERDICT.value, Phase.NEWTON.value))
        turn = turn._replace(step=jnp.where(newton.is_drift(found, distance, self.sizes, precision), 0, turn.step))
        self.turn, self.found = select(is_offset | is_step, (turn, found), (self.turn, self.found))

    def decide(self) -> None:
        """The verdict, if the search along the Newton step has ended."""
        turn, points, problem = self.turn, self.points, self.problem
        self.x, self.g = select(turn.moves, (points.trial, points.trial_g), (points.x, points.g))
        largest = self.x.max_abs()
        is_corner = (turn.now.gradient_norm == 0) & self.box.has_loose_walls(self.x, self.g)
        decided = verdict.decide(turn, self.found, problem, largest, is_corner, self.sizes, self.precision)
        turn, found = select(turn.was_in(Phase.VERDICT), decided, (turn, self.found))
        stopped = turn.noting(status=jnp.int32(Status.DIVERGED)), found._replace(finding=jnp.int32(Finding.RUNAWAY))
        turn, found = select(verdict.has_run_away(problem, largest), stopped, (turn, found))
        self.turn = turn._replace(restarts=turn.restarts & self.mask)
        self.found = found._replace(probes=found.probes + turn.turns.astype(jnp.int32))
        self._settle()

    def restart(self) -> None:
        """Forget the pairs. What the diagonal has learnt goes into the units, which at the start are guessed."""
        turn, problem = self.turn, self.problem

        def guess(_: tuple[Vector, jax.Array], x: Vector, g: Vector, value: jax.Array) -> tuple[Vector, jax.Array]:
            r = problem.box.reduce(x, g)
            guessed = units.guess(problem, x, r)
            precondition = problem.preconditioner(guessed)
            return guessed, units.first_gain(problem, x / guessed, value, r * guessed, precondition, self.precision)

        root = each(jnp.sqrt, self.model.D).astype(self.units.dtype)
        known = select(turn.restarts, self.units * root, self.units), self.found.inverse_curvature
        is_start = turn.restarts & turn.was_in(Phase.START)
        self.units, gain = rarely(is_start, guess, known, self.points.trial, self.points.trial_g, turn.now.value)
        self.found = self.found._replace(inverse_curvature=gain)
        if problem.precondition is not None:  # It sizes the steps itself, except for the first one with `scale`.
            gain = jnp.where(is_start & problem.scaled, gain, self.model.gain)
        self.model = self.model.forget(turn.restarts, gain)
        self.turn = turn.teaching(usable=turn.seen.pair.usable & ~turn.restarts)

    def aim(self) -> None:
        """The gradient from which the model aims, or the direction itself in the phases that do not use the model."""
        turn, found, now, x, D = self.turn, self.found, self.turn.now, self.x, self.model.D
        r = self.box.reduce(x, self.g) * self.units
        source = select(now.is_in(Phase.NEWTON), newton.gradient(self.work, self.box, x) * self.units, r)
        at_x, unit = map(Gradient.unit_of, max_norms(r, source))
        gradient = Gradient(select(self.mask, shrink(source, unit, D.dtype), turn.seen.gradient.g), unit)
        turn = turn.teaching(sg=turn.seen.pair.sg / jnp.where(turn.was_in(Phase.NEWTON), unit, 1))

        gain = jnp.where(found.rounds > 0, found.inverse_curvature, self.model.gain)
        length = jnp.where(found.probe_size > 0, jnp.sqrt(found.probe_size / float(x.size)) * jnp.sqrt(gain), UNSIZED)
        is_given = self.mask & turn.turns & ~now.is_in(Phase.DESCEND, Phase.NEWTON)
        scalars = now.phase, length, found.probes, found.rounds > 0, now.gradient_norm == 0
        operands = x, self.g, self.units, D, self.work, *scalars
        direction, length = rarely(
            is_given,
            functools.partial(_direction, self.problem, self.precision),
            (turn.direction, now.length),
            *operands,
        )
        turn = turn._replace(seen=turn.seen._replace(gradient=gradient), direction=direction)
        self.turn = turn.noting(unit=at_x, length=length)


def _direction(
    problem: Problem,
    precision: Precision,
    _: tuple[Vector, jax.Array],
    x: Vector,
    g: Vector,
    scales: Vector,
    D: Vector,
    work: Workspace,
    phase: jax.Array,
    length: jax.Array,
    seed: jax.Array,
    is_repeated: jax.Array,
    is_stationary: jax.Array,
) -> tuple[Vector, jax.Array]:
    """A random probe, or the Newton step, in the scaled unknowns: a direction and its length."""
    box, is_floor = problem.box, phase == Phase.FLOOR.value
    places = Vector(map(lambda block, eps: block * (FLOOR_PLACES * eps), x.blocks, precision.spacings), x.across)
    sizes = select(is_floor, box.off_walls(x, places) / scales, each(jnp.sqrt, D).astype(x.dtype) * length)
    if not box.is_free:  # From a corner, the way down may open only if a few unknowns move and the rest hardly do.
        uneven = each(lambda factor: factor**UNEVEN, randomised(sizes.full(1), ~seed))
        sizes = select(is_stationary & ~is_floor, sizes * uneven, sizes)
    step = box.inward(x, g, randomised(sizes, seed))
    step = units.away_from_plateaus(step, box.reduce(x, g), work.step, work.inert, is_repeated & ~is_floor)
    step = select(phase == Phase.VERDICT.value, work.step / scales, step)
    length = step.max_abs()
    return shrink(step, length, D.dtype), length
