"""Tell a minimum that noise hides from a point where the search is merely slow or stuck.

The solver's stopping rule expects values and gradients that are right to float64 rounding. SciPy's users also
bring finite differences, float32 models and long sums. Their solves end in a stall, which SciPy calls a success
wherever it happens. Here it is one only if the model expects next to nothing, and a probe bears that out.

The probe of `_method.stalls` does another job: it tries to get a solve going again, and comes only after a failed
line search. That takes up to `maxls` gradients, each of n or 2 n calls with differences.
"""

from typing import NamedTuple

import numpy as np

from jaxlbfgs.scipy._objective import Point
from jaxlbfgs.scipy._stepper import Bounds

# What may be left to gain, as a fraction of |f| + sum |g x|. The sum stands in for f where the minimum is zero.
NEGLIGIBLE = 1e-4
PROBES = (1e-4, 1e-3, 1e-2, 1e-1)  # relative to max(|x|, 1), shortest first
UNMOVED = 1e-2  # From a start of zero. Beyond it, probes in an unknown's own size see it well enough.
REBOUND = 10.0  # Past a minimum, the slope soon outgrows the one that led there. A wrong gradient stays as it is.
KINK = 0.75  # Past a smooth minimum, f has risen by half of what its slope there suggests. Past a kink, by all of it.
# Rounding alone gives a forward difference an error of about 2e-8 |f| / max(|x|, 1).
FLAT_SLOPE, FLAT_DECREASE = 1e-6, 1e-11
LEAST_SHARE = 1e-4  # of |f|. With FLAT_DECREASE, that makes a few roundings.


class Standpoint(NamedTuple):
    point: Point
    step: np.ndarray  # the latest that the curvature model proposed, or zero before there is one
    bounds: Bounds

    def free_gradient(self) -> np.ndarray:
        x, _, g = self.point
        return np.where(np.where(g > 0, x > self.bounds[0], x < self.bounds[1]), g, 0)

    def expected_decrease(self) -> float:
        return abs(float(self.free_gradient() @ self.step))

    def sensitivity(self) -> float:
        """The largest change of f, to first order, if one unknown changed by max(|x|, 1)."""
        return float(np.max(np.abs(self.free_gradient()) * np.maximum(np.abs(self.point.x), 1)))


@np.errstate(all="ignore")
def is_flat(here: Standpoint, drop: float) -> bool:
    """Whether a gradient from differences is down to the size of its rounding error.

    A large constant in f says nothing of what is left to gain, so that is also held against `drop`, the gain so far.
    """
    size = abs(here.point.value)
    left = FLAT_DECREASE * min(max(drop, LEAST_SHARE * size), size)
    return here.sensitivity() <= FLAT_SLOPE * size and here.expected_decrease() <= left


@np.errstate(all="ignore")
def meets_ftol(here: Standpoint, previous_value: float, ftol: float) -> bool:
    """SciPy's test, which one slow step on a steep slope also passes, and a loose one on the gradient."""
    size = max(abs(here.point.value), abs(previous_value), 1)
    return abs(previous_value - here.point.value) <= ftol * size and here.sensitivity() <= ftol ** (1 / 3) * size


def likely_sizes(x: np.ndarray, x0: np.ndarray, usual: np.ndarray | float) -> list[np.ndarray]:
    """An unknown that started at zero and is still small may have a small unit, or may hardly have moved yet."""
    own, unmoved = np.maximum(np.abs(x), np.abs(x0)), (x0 == 0) & (np.abs(x) < UNMOVED)
    return [np.where(own > 0, own, 1), *([np.where(unmoved, usual, own)] if x[unmoved].any() else [])]


@np.errstate(all="ignore")
def probes(here: Standpoint, sizes: np.ndarray) -> list[np.ndarray]:
    """Where to look for a rebound after a stall: downhill, as far as the gradient promises a negligible gain."""
    (x, value, _), g = here.point, here.free_gradient()
    negligible = NEGLIGIBLE * (abs(value) + np.abs(g) @ sizes)
    direction = -sizes * (g * sizes) / np.max(np.abs(g) * sizes)  # steepest, with each unknown in its own unit
    lengths = np.array(PROBES) / np.max(np.abs(direction) / np.maximum(sizes, 1))
    lengths = np.unique(np.minimum(lengths, negligible / -(g @ direction)))
    if not (here.expected_decrease() <= negligible and np.isfinite(lengths).all()):
        return []
    return [np.clip(x + length * direction, *here.bounds) for length in lengths]


@np.errstate(all="ignore")
def rebounds(here: Standpoint, probe: Point) -> bool:
    """Whether a smooth minimum lies close to `here`, on the way to `probe`."""
    step = probe.x - here.point.x
    before, after = here.free_gradient() @ step, np.where(step == 0, 0, probe.grad) @ step
    return bool(after > -REBOUND * before and 0 < probe.value - here.point.value <= KINK * after)
