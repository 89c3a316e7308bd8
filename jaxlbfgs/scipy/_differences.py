"""Gradients from finite differences that stay inside the bounds."""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlbfgs.scipy._stepper import Bounds

Scalar = Callable[[np.ndarray], Any]

EPS, TINY = float(np.finfo(float).eps), float(np.finfo(float).tiny)

# Schemes with their steps relative to an unknown's size. The coarse one suits float32. The last stands as much noise,
# and cancels the error that a long step causes.
LADDER = (("2-point", 1e-8), ("3-point", EPS ** (1 / 3)), ("3-point", 5e-4), ("5-point", 5e-4))
FORWARD, CENTRAL, COARSE, EXTRAPOLATED = range(len(LADDER))
SAMPLES = {"cs": 1, "2-point": 1, "3-point": 2, "5-point": 4}  # for each unknown

# An unknown's width is the distance over which its curvature alone would double f.
MOST_WIDTHS, WIDTHS = 300, 10  # A size of more widths than the first gives way to the second.
LEAST_EASING = 30  # Over such a shorter step f bends this many times less, unless the bend is noise.
MOST_ROUNDS = 3  # of shortening. A step across the whole of a narrow well understates its curvature.

# A step is lengthened while f bends by too few of its roundings over it, unless the slope is clear all the same.
LEAST_BEND, AIMED_BEND, CLEAR_CHANGE = 30, 1e3, 1e8
MOST_BEND = 1e7  # A longer step that bends f by more has left a plateau, and says nothing of the slope on it.
MOST_GROWTH, MOST_GROWTHS = 100, 12  # of a step in one round, and the rounds. They reach a unit of about 1e30.
CHANGED = 5  # A fit that changes no step by this factor leaves the gradient as good as it was.


class Response(NamedTuple):
    """Of f to each unknown's step. It is zero where nothing was sampled, and infinite outside the domain of f."""

    bends: np.ndarray  # the second differences
    changes: np.ndarray  # the larger of the two


Measure = Callable[[np.ndarray, np.ndarray], Response]  # from the sizes, and the indices of the unknowns to sample


class _OverBudget(Exception):
    pass


def fits_float32(value: float) -> bool:
    """Whether the 29 bits that float64 adds to the significand are all zero."""
    return not struct.unpack("Q", struct.pack("d", value))[0] % 2**29


class Differences:
    """`scheme` is "2-point", "3-point" or "cs". A given step, `absolute` or `relative`, is never shortened.

    A variable that its bounds fix is never moved, and its derivative is given as zero.
    """

    def __init__(self, scheme: str, absolute: Any, relative: Any, bounds: Bounds, mapper: Callable[..., Any] | None):
        self._rung = CENTRAL if scheme == "3-point" else FORWARD
        self._scheme, self._absolute, self._relative = scheme, absolute, relative
        self.is_adaptive = scheme != "cs"  # A complex step loses nothing to rounding.
        self._chooses_steps = self.is_adaptive and absolute is None and relative is None
        self._lower, self._upper = bounds
        self._free = np.flatnonzero(self._lower < self._upper)
        self._mapper = mapper
        self._caps: np.ndarray = np.full(self._lower.shape, np.inf)  # of the sizes
        self._floors: np.ndarray = np.zeros(self._lower.shape)
        self._resolution = math.inf  # the least gap between two values of f that the samples have shown
        self._is_rounded = False  # whether a sample has shown no change, so that f may be coarser than a float64
        self.noise = 0.0  # in the values, as far as the solver has measured it
        self._lowest = math.inf
        self.calls = 0

    @property
    def cost(self) -> int:
        return self._free.size * SAMPLES[self._scheme]

    @property
    def is_provisional(self) -> bool:
        """Forward differences are cheap, but move a minimum by the step times the condition number."""
        return self._scheme == "2-point"

    def climb(self, rung: int) -> bool:
        """Change to the scheme at `rung` of the ladder, if that is a later one."""
        if rung <= self._rung:
            return False
        self._rung, self._scheme = rung, LADDER[rung][0]
        return True

    def resolves(self, x: np.ndarray, other: np.ndarray) -> bool:
        """Whether `other` lies beyond the steps from `x`, so that the gradients can tell the two apart."""
        return bool((np.abs(other - x) > np.abs(self.steps(x))).any())

    def sizes(self, x: np.ndarray) -> np.ndarray:
        """The usual ones, or less for a narrow unknown, or more for a wide one."""
        return np.clip(self._caps, self._least_sizes(x), np.maximum(self._usual_sizes(x), self._floors))

    def _usual_sizes(self, x: np.ndarray) -> np.ndarray:
        """max(|x|, 1), or what makes the user's step, if that changes x."""
        given = self._given_steps(x)
        return np.where(x + given == x, np.maximum(np.abs(x), 1), np.abs(given) / LADDER[self._rung][1])

    def _given_steps(self, x: np.ndarray) -> Any:
        if self._relative is not None:
            return self._relative * x
        return 0.0 if self._absolute is None else self._absolute

    def _least_sizes(self, x: np.ndarray) -> np.ndarray:
        """Shorter steps would get lost in the rounding of x."""
        return 10 * LADDER[max(self._rung, CENTRAL)][1] * np.abs(x)

    def fit_sizes(self, fun: Scalar, x: np.ndarray, value: float, typical: float, budget: float) -> bool:
        """Fit the steps of central differences to each unknown, where f is about `typical`.

        With a step that is far too long or too short, they vanish at a point that is no minimum. Returns whether the
        steps have changed, or the `budget` of calls is too small to tell.
        """
        before, most_calls = self.sizes(x), self.calls + budget

        def measure(fun: Scalar, sizes: np.ndarray, which: np.ndarray) -> Response:
            if self.calls + 2 * which.size > most_calls:
                raise _OverBudget
            return self._response(fun, x, value, sizes, which)

        try:
            first = measure(fun, self._usual_sizes(x), self._free)
            if self._chooses_steps:
                self._caps = self._shortened(functools.partial(measure, fun), x, typical, first)
            self._floors = self._lengthened(
                functools.partial(measure, functools.partial(_or_nan, fun)), x, value, first
            )
        except _OverBudget:
            return True
        return bool((np.abs(np.log(self.sizes(x) / before)) > math.log(CHANGED)).any())

    def _shortened(self, measure: Measure, x: np.ndarray, typical: float, first: Response) -> np.ndarray:
        """Caps on the sizes, for the unknowns whose step is long against their width."""
        sizes, least = self._usual_sizes(x), self._least_sizes(x)
        bends, caps = first.bends, np.full(x.size, np.inf)
        for _ in range(MOST_ROUNDS):
            with np.errstate(over="ignore"):
                widths = np.sqrt(np.minimum(bends / typical, 1)) / LADDER[self._rung][1]
            which = np.flatnonzero((widths > MOST_WIDTHS) & (sizes > least) & (bends > LEAST_BEND * self.noise))
            if not which.size:
                break
            sizes[which] = np.maximum(sizes[which] * WIDTHS / widths[which], least[which])
            bends = measure(sizes, which).bends
            eased = (bends > 0) & (LEAST_EASING * bends < first.bends)
            caps[eased] = sizes[eased]
        return caps

    def _lengthened(self, measure: Measure, x: np.ndarray, value: float, first: Response) -> np.ndarray:
        """Floors under the sizes, for the unknowns whose samples are lost in the rounding or the noise of f."""
        sizes, floors, (bends, changes) = self._usual_sizes(x), np.zeros(x.size), first
        which = self._free
        for growths in range(MOST_GROWTHS + 1):
            coarse = self._resolution if self._is_rounded and self._resolution < math.inf else 0
            rounding = max(EPS * abs(value), coarse, self.noise, TINY)
            is_lost = (bends[which] < LEAST_BEND * rounding) & (changes[which] < CLEAR_CHANGE * rounding)
            if growths:
                found = which[~is_lost & (bends[which] < MOST_BEND * rounding)]
                floors[found] = sizes[found]
            which = which[is_lost]
            if not which.size or growths == MOST_GROWTHS:
                break
            with np.errstate(all="ignore"):
                sizes[which] *= np.minimum(np.sqrt(AIMED_BEND * rounding / bends[which]), MOST_GROWTH)
                bends, changes = measure(sizes, which)
        return floors

    def _response(self, fun: Scalar, x: np.ndarray, value: float, sizes: np.ndarray, which: np.ndarray) -> Response:
        ends = self._ends(x, LADDER[self._rung][1] * sizes, "3-point")
        (near, far), changes = ends[:, which] - x[which], self._sample(fun, x, ends, which) - value
        self._note_resolution(changes)
        with np.errstate(all="ignore"):
            bends = np.abs(2 * near * (changes[1] * near / far - changes[0]) / (far - near))
        measured, response = (np.nan_to_num(bends), np.abs(changes).max(axis=0)), np.zeros((2, x.size))
        response[:, which] = np.where(np.isfinite(changes).all(axis=0), measured, np.inf)
        return Response(*response)

    def _note_resolution(self, changes: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            gaps = np.abs([*changes, *np.diff(changes, axis=0)])
        self._resolution = gaps.min(initial=self._resolution, where=gaps > 0)
        self._is_rounded |= not changes.all()

    def steps(self, x: np.ndarray) -> np.ndarray:
        """Signed steps, before the bounds have their say."""
        given = self._given_steps(x)
        return np.where(np.where(given == 0, x, given) < 0, -1, 1) * LADDER[self._rung][1] * self.sizes(x)

    def gradient(self, fun: Scalar, x: np.ndarray, value: float) -> np.ndarray:
        if not (math.isfinite(value) and np.isfinite(x).all()):
            return np.full(x.size, np.nan)
        ends = self._ends(x, self.steps(x), self._scheme)
        samples = self._sample(fun, x, ends, self._free)
        self._note_resolution(samples - value)

        # A step that the objective does not resolve would pass for a zero gradient, or give a random one. A trial
        # that is worse than the iterate says nothing of that: it may have met a plateau, or a constant penalty.
        unresolved, self._lowest = (samples == value).all(), min(self._lowest, value)
        too_fine = (
            self._chooses_steps and value == self._lowest and (unresolved or all(map(fits_float32, samples.flat)))
        )
        if too_fine and self.climb(min(self._rung + 1, COARSE) if unresolved else COARSE):
            return self.gradient(fun, x, value)

        grad = np.zeros(x.size)
        with np.errstate(all="ignore"):
            grad[self._free] = _slopes((ends - x)[:, self._free], samples - value)
        return grad

    def _ends(self, x: np.ndarray, h: np.ndarray, scheme: str) -> np.ndarray:
        """Where each variable is moved to: a row for each sample of the scheme."""
        if scheme == "cs":
            return (x + 1j * h)[None]
        if scheme == "5-point":
            outer = self._ends(x, 2 * h, "3-point")
            return np.concatenate([x + (outer - x) / 2, outer])
        below, above = x - self._lower, self._upper - x
        roomier = np.where(above >= below, 1, -1)
        if scheme == "2-point":
            moves = [np.where((-below <= h) & (h <= above), h, roomier * np.abs(h))]
        else:
            central = np.abs(h) <= np.minimum(below, above)
            inward = roomier * np.minimum(np.abs(h), np.maximum(below, above) / 2)
            moves = [np.where(central, -h, inward), np.where(central, h, 2 * inward)]
        return np.clip(x + np.array(moves), self._lower, self._upper)

    def _sample(self, fun: Scalar, x: np.ndarray, ends: np.ndarray, which: np.ndarray) -> np.ndarray:
        """The values of f, a row for each of `ends` and a column for each variable in `which`."""
        points = _points(x, ends, which)
        samples = [fun(point) for point in points] if self._mapper is None else list(self._mapper(fun, points))
        self.calls += len(samples)
        return np.reshape(samples, (len(ends), which.size))


def _or_nan(fun: Scalar, x: np.ndarray) -> Any:
    """A step that is lengthened on a plateau goes far beyond where the objective was meant to work."""
    try:
        return fun(x)
    except ArithmeticError, ValueError:
        return math.nan


def _points(x: np.ndarray, ends: np.ndarray, which: np.ndarray) -> Iterator[np.ndarray]:
    for row in ends:
        for index in which:
            point = x.astype(ends.dtype)
            point[index] = row[index]
            yield point


def _slopes(moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The slope at zero of the line, or the parabola, through the origin and the samples."""
    if moves.dtype.kind == "c":
        return changes[0].imag / moves[0].imag
    if len(moves) == 4:  # Richardson's extrapolation from two parabolas, of which one is twice as wide
        inner, outer = _slopes(moves[:2], changes[:2]), _slopes(moves[2:], changes[2:])
        return np.where(moves[1] == 0, outer, (4 * inner - outer) / 3)
    secants = changes / moves
    if len(moves) == 1:
        return secants[0]
    near, far = moves
    # Bounds that are neighbouring floats leave room for one sample only.
    return np.where((near == 0) | (near == far), secants[1], (secants[0] * far - secants[1] * near) / (far - near))
