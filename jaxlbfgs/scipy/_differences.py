"""Gradients from finite differences that stay inside the bounds."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxlbfgs.scipy._stepper import Bounds

EPS = float(np.finfo(float).eps)
FORWARD_STEP = 1e-8

# Schemes with their steps relative to max(|x|, 1), each for a noisier objective than the one before. The last
# suits float32.
LADDER = (("2-point", FORWARD_STEP), ("3-point", EPS ** (1 / 3)), ("3-point", 5e-4))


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

    def steps(self, x: np.ndarray) -> np.ndarray:
        """Signed steps, before the bounds have their say. One that would not change x gives way to the default."""
        sign = np.where(x < 0, -1.0, 1.0)
        default = LADDER[self._rung][1] * sign * np.maximum(np.abs(x), 1)
        if self._absolute is None and self._relative is None:
            return default
        given = self._relative * x if self._absolute is None else self._absolute
        return np.where(x + given == x, default, given)

    def gradient(self, fun: Callable[[np.ndarray], Any], x: np.ndarray, value: float) -> np.ndarray:
        if not (math.isfinite(value) and np.isfinite(x).all()):
            return np.full(x.size, np.nan)
        ends = self._ends(x)[:, self._free]
        points = self._points(x, ends)
        samples = [fun(point) for point in points] if self._mapper is None else list(self._mapper(fun, points))
        self.calls += ends.size

        # A step that the objective does not resolve would pass for a zero gradient, or give a random one.
        unresolved = all(sample == value for sample in samples)
        too_fine = self._adaptive and (unresolved or all(map(fits_float32, samples)))
        if too_fine and self.coarsen(1 if unresolved else len(LADDER)):
            return self.gradient(fun, x, value)

        grad = np.zeros(x.size)
        with np.errstate(all="ignore"):
            grad[self._free] = _slopes(ends - x[self._free], np.reshape(samples, ends.shape) - value)
        return grad

    def _ends(self, x: np.ndarray) -> np.ndarray:
        """Where each variable is moved to: a row for each sample of the scheme."""
        h = self.steps(x)
        if self._scheme == "cs":
            return (x + 1j * h)[None]
        below, above = x - self._lower, self._upper - x
        roomier = np.where(above >= below, 1, -1)
        if self._scheme == "2-point":
            moves = [np.where((-below <= h) & (h <= above), h, roomier * np.abs(h))]
        else:
            central = np.abs(h) <= np.minimum(below, above)
            inward = roomier * np.minimum(np.abs(h), np.maximum(below, above) / 2)
            moves = [np.where(central, -h, inward), np.where(central, h, 2 * inward)]
        return np.clip(x + np.array(moves), self._lower, self._upper)

    def _points(self, x: np.ndarray, ends: np.ndarray) -> Iterator[np.ndarray]:
        for row in ends:
            for index, end in zip(self._free, row, strict=True):
                point = x.astype(ends.dtype)
                point[index] = end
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
