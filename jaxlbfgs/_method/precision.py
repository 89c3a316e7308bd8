"""The tolerances of the default rule, each a share of the size of f. `python -m benchmarks.stopping` measures them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Precision(NamedTuple):
    eps: float  # the relative spacing of f: of its own dtype, or of the finest leaf's if that is coarser
    spacings: tuple[float, ...]  # that of each block of x, or of f if that is coarser

    @staticmethod
    def of(leaves: tuple[np.dtype, ...], value: np.dtype) -> Precision:
        spacings = tuple(max(float(jnp.finfo(dtype).eps), float(jnp.finfo(value).eps)) for dtype in leaves)
        return Precision(min(spacings), spacings)

    @property
    def blur(self) -> float:
        """Values may differ by this much through rounding in a long sum."""
        return min(1e3 * self.eps, self.eps ** (2 / 3))

    @property
    def handover(self) -> float:
        """The decrement at which the descent ends. It is well below `negligible`, since the model's is often short."""
        return max(1e-12, 2.5 * self.eps)

    @property
    def negligible(self) -> float:
        """A Newton step that gains no more is the last one."""
        return self.eps ** (2 / 3)

    @property
    def fruitful(self) -> float:
        """A larger fall of the value is progress. Along a curved valley it can go on for thousands of steps."""
        return min(self.negligible, 10 * self.handover)

    @property
    def acceptable(self) -> float:
        """A Newton step that promises no more marks a minimum, once going on has proved fruitless."""
        return 0.3 * self.eps**0.5

    @property
    def material(self) -> float:
        """A success never leaves this much to gain."""
        return max(1e-6, self.eps**0.5)

    @property
    def noisy(self) -> float:
        """With more noise in the values, they can no longer confirm the gradients."""
        return max(1e-4, self.eps**0.5)

    @property
    def probe(self) -> float:
        """s . y for a probe: far above rounding, and yet so short that f is quadratic."""
        return self.eps**0.5

    @property
    def residual(self) -> float:
        """What may be left after conjugate gradients, were all curvature the stiffest. A direction that is flatter by
        some factor can hide that much more, and a quadratic in calendar years has one that is flatter by 1e12."""
        return max(1e-20, self.eps**2)

    @property
    def zero(self) -> float:
        """Towards a minimum of zero, f would fall by large factors for ever. Below this it counts as no smaller."""
        return max(1e-8, 100 * self.eps)
