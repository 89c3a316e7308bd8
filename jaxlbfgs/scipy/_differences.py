"""Gradients from finite differences that stay inside the bounds."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxlbfgs.scipy._stepper import Bounds

Scalar = Callable[[np.ndarray], Any]

EPS = float(np.finfo(float).eps)
FORWARD_STEP = 1e-8

# Schemes with their steps relative to an unknown's size, each for a noisier objective than the one before. The last
# suits float32.
LADDER = (("2-point", FORWARD_STEP), ("3-point", EPS ** (1 / 3)), ("3-point", 5e-4))

# An unknown's width is the distance over which its curvature alone would double f.
MOST_WIDTHS, WIDTHS = 300, 10  # A size of more widths than the first gives way to the second.
LEAST_EASING = 30  # Over such a shorter step f bends this many times less, unless the bend is noise.
MOST_ROUNDS = 4  # of shortening. A step across the whole of a narrow well understates its curvature.


def fits_float32(value: float) -> bool:
    """Whether the 29 bits that float64 adds to the significand are all zero."""
    return not struct.unpack("Q", struct.pack("d", value))[0] % 2**29


class Differences:
    """`scheme` is "2-point", "3-point" or "cs". A step that the user gave, `absolute` or `relative`, is kept.

    A variable that its bounds fix is never moved, and its derivative is given as zero.
    """

    def __init__(self, scheme: str, absolute: Any, relative: Any, bounds: Bounds, mapper: Callable[..., Any] | None):
        self._rung = int(scheme == "3-point")
        self._scheme, self._absolute, self._relative = scheme, absolute, relative
        self._adaptive = scheme != "cs" and absolute is None and relative is None
        self._lower, self._upper = bounds
        self._free = np.flatnonzero(self._lower < self._upper)
        self._mapper = mapper
        self._caps: np.ndarray = np.full(self._lower.shape, np.inf)  # of the sizes
        self._lowest = math.inf
        self.calls = 0

    @property
    def cost(self) -> int:
        return self._free.size * (2 if self._scheme == "3-point" else 1)

    @property
    def is_provisional(self) -> bool:
        """Forward differences are cheap, but move a minimum by the step times the condition number."""
        return self._adaptive and self._scheme == "2-point"

    def coarsen(self, rungs: int = 1) -> bool:
        """Change to a scheme that stands more noise, if there is one."""
        if not self._adaptive or self._rung == len(LADDER) - 1:
            return False
        self._rung = min(self._rung + rungs, len(LADDER) - 1)
        self._scheme = LADDER[self._rung][0]
        return True

    def sizes(self, x: np.ndarray) -> np.ndarray:
        """max(|x|, 1), or less for a narrow unknown."""
        return np.clip(self._caps, self._least_sizes(x), np.maximum(np.abs(x), 1))

    def _least_sizes(self, x: np.ndarray) -> np.ndarray:
        """Shorter steps would get lost in the rounding of x."""
        return 10 * LADDER[max(self._rung, 1)][1] * np.abs(x)

    def fit_sizes(self, fun: Scalar, x: np.ndarray, value: float, typical: float, budget: float) -> bool:
        """Shorten the steps that are long against their unknown's width, where f is about `typical`.

        Such differences vanish at a point that is no minimum. Returns whether the steps have changed.
        """
        if not self._adaptive:
            return False
        step, before, budget = LADDER[max(self._rung, 1)][1], self.sizes(x), self.calls + budget
        sizes, least = np.maximum(np.abs(x), 1), self._least_sizes(x)
        which, first, caps = self._free, None, np.full(x.size, np.inf)
        for _ in range(MOST_ROUNDS):
            if not 0 < 2 * which.size <= budget - self.calls:
                break
            bends = np.zeros(x.size)
            bends[which] = self._bends(fun, x, value, self._ends(x, step * sizes, "3-point"), which)
            first = bends if first is None else first
            eased = (bends > 0) & (LEAST_EASING * bends < first)
            caps[eased] = sizes[eased]
            with np.errstate(over="ignore"):
                widths = np.sqrt(np.minimum(bends / typical, 1)) / step
            which = np.flatnonzero((widths > MOST_WIDTHS) & (sizes > least))
            sizes[which] = np.maximum(sizes[which] * WIDTHS / widths[which], least[which])
        self._caps = caps
        return bool((np.abs(np.log10(self.sizes(x) / before)) > 1).any())

    def _bends(self, fun: Scalar, x: np.ndarray, value: float, ends: np.ndarray, which: np.ndarray) -> np.ndarray:
        """The second differences of f, with infinity where a sample has left its domain."""
        (near, far), samples = ends[:, which] - x[which], self._sample(fun, x, ends, which)
        with np.errstate(all="ignore"):
            bends = np.abs(2 * near * ((samples[1] - value) * near / far - (samples[0] - value)) / (far - near))
        return np.where(np.isfinite(samples).all(axis=0), np.nan_to_num(bends), np.inf)

    def steps(self, x: np.ndarray) -> np.ndarray:
        """Signed steps, before the bounds have their say. One that would not change x gives way to the default."""
        sign = np.where(x < 0, -1.0, 1.0)
        default = LADDER[self._rung][1] * sign * self.sizes(x)
        if self._absolute is None and self._relative is None:
            return default
        given = self._relative * x if self._absolute is None else self._absolute
        return np.where(x + given == x, default, given)

    def gradient(self, fun: Scalar, x: np.ndarray, value: float) -> np.ndarray:
        if not (math.isfinite(value) and np.isfinite(x).all()):
            return np.full(x.size, np.nan)
        ends = self._ends(x, self.steps(x), self._scheme)
        samples = self._sample(fun, x, ends, self._free)

        # A step that the objective does not resolve would pass for a zero gradient, or give a random one. A trial
        # that is worse than the iterate says nothing of that: it may have met a plateau, or a constant penalty.
        unresolved, self._lowest = (samples == value).all(), min(self._lowest, value)
        too_fine = self._adaptive and value == self._lowest and (unresolved or all(map(fits_float32, samples.flat)))
        if too_fine and self.coarsen(1 if unresolved else len(LADDER)):
            return self.gradient(fun, x, value)

        grad = np.zeros(x.size)
        with np.errstate(all="ignore"):
            grad[self._free] = _slopes((ends - x)[:, self._free], samples - value)
        return grad

    def _ends(self, x: np.ndarray, h: np.ndarray, scheme: str) -> np.ndarray:
        """Where each variable is moved to: a row for each sample of the scheme."""
        if scheme == "cs":
            return (x + 1j * h)[None]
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
    secants = changes / moves
    if len(moves) == 1:
        return secants[0]
    near, far = moves
    # Bounds that are neighbouring floats leave room for one sample only.
    return np.where((near == 0) | (near == far), secants[1], (secants[0] * far - secants[1] * near) / (far - near))
