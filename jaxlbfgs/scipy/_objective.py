"""Call a SciPy-style objective, and count the calls."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlbfgs.scipy._differences import Differences, fits_float32


class Point(NamedTuple):
    x: np.ndarray
    value: float
    grad: np.ndarray


class Objective:
    """`jac` is a function, True if `fun` returns the gradient too, or the differences that stand in for it."""

    def __init__(self, fun: Callable[..., Any], jac: Callable[..., Any] | bool | Differences, args: tuple[Any, ...]):
        self._fun, self._jac, self._args = fun, jac, args
        self.differences = jac if isinstance(jac, Differences) else None
        self.sample = functools.partial(_sample, fun, args)
        self.njev = 0
        self.is_float32 = True  # whether every value so far could have been computed in float32

    @property
    def nfev(self) -> int:
        return self.njev + (self.differences.calls if self.differences else 0)

    @property
    def cost(self) -> int:
        """The calls of `fun` that one evaluation takes."""
        return 1 + (self.differences.cost if self.differences else 0)

    def __call__(self, x: np.ndarray) -> Point:
        """The user's functions get copies of `x`, and what they return is copied: they may overwrite either."""
        output = self._fun(x.copy(), *self._args)
        if self._jac is True:
            output, grad = _split(output)
        value = _real(output)
        if self.differences:
            grad = self.differences.gradient(self.sample, x, value)
        elif callable(self._jac):
            grad = self._jac(x.copy(), *self._args)
        self.njev += 1
        self.is_float32 = self.is_float32 and fits_float32(value)
        return Point(x, value, _gradient(grad, x.size, value))


def _sample(fun: Callable[..., Any], args: tuple[Any, ...], x: np.ndarray) -> complex:
    """A module-level function, so that a pool of processes can pickle it."""
    output = fun(x, *args)
    return _scalar(output) if x.dtype.kind == "c" else _real(output)


def _split(output: Any) -> tuple[Any, Any]:
    if not (isinstance(output, tuple | list) or np.ndim(output)) or len(output) < 2:
        raise TypeError(
            f"fun must return (value, gradient), but returned a {type(output).__name__}. If it returns the value "
            "alone, leave out jac=True in minimize, or pass approx_grad=True to fmin_l_bfgs_b."
        )
    return output[0], output[1]


def _scalar(output: Any) -> Any:
    try:
        return np.asarray(output).item()
    except (TypeError, ValueError) as error:
        raise ValueError("The user-provided objective function must return a scalar value.") from error


def _real(output: Any) -> float:
    return float(output if isinstance(output, float) else _real_part(_scalar(output)))


def _real_part(numbers: Any) -> Any:
    """SciPy takes a complex type, as from an expectation value, whose imaginary part is zero or rounding."""
    if np.iscomplexobj(numbers) and np.any(np.imag(numbers)):
        warnings.warn("The objective's imaginary part is discarded.", np.exceptions.ComplexWarning, stacklevel=2)
    return np.real(numbers) if np.iscomplexobj(numbers) else numbers


def _gradient(grad: Any, size: int, value: float) -> np.ndarray:
    if grad is None and not math.isfinite(value):
        return np.full(size, np.nan)
    array = np.asarray(grad)
    if grad is None or array.size != size:
        found = "None" if grad is None else f"{array.dtype} with shape {array.shape}"
        raise ValueError(f"The gradient must hold {size} real numbers, one for each entry of x0, but is {found}.")
    return _real_part(array).astype(float).ravel()
