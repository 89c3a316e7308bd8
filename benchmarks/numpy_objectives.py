"""The objectives of the generated problems: NumPy functions that compute in the dtype of their argument.

An objective is `function(x, *data) -> (value, gradient)`. All but `linear` also take a complex x, from which the
referee gets exact Hessians by the complex step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.special import expit


class Term(NamedTuple):
    """`weight * sum(loss(matrix @ x, target))`. A loss is convex, and returns its first two derivatives as well."""

    loss: Callable
    matrix: Any
    target: Array
    weight: Any = 1.0


class Objective:
    """`function(x, *data) + constant`."""

    def __init__(self, function: Callable, *data: Any, constant: float = 0.0) -> None:
        self.function, self.data, self.constant = function, data, constant
        self.single_data = _to_single(data)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            value, grad = self.function(x, *(self.single_data if x.dtype == np.float32 else self.data))
            return value + self.constant, grad

    def plus(self, constant: float) -> Objective:
        return Objective(self.function, *self.data, constant=float(np.float32(constant)))


def _to_single(data: Any) -> Any:
    if isinstance(data, tuple):
        parts = [_to_single(part) for part in data]
        return Term(*parts) if isinstance(data, Term) else tuple(parts)
    return data.astype(np.float32) if isinstance(data, Array | np.floating | sparse.sparray) else data


def linear(x: Array, *terms: Term) -> tuple[Array, Array]:
    value, grad = 0, 0
    for loss, matrix, target, weight in terms:
        values, slopes, _ = loss(matrix @ x, target)
        value, grad = value + (weight * values).sum(), grad + matrix.T @ (weight * slopes)
    return value, grad


def squares(z: Array, y: Array) -> tuple:
    return (z - y) ** 2, 2 * (z - y), np.full_like(z, 2)


def logistic(z: Array, y: Array) -> tuple:
    p = expit(z)
    return np.logaddexp(0, z) - y * z, p - y, p * (1 - p)


def poisson(z: Array, y: Array) -> tuple:
    rate = np.exp(z)
    return rate - y * z, rate - y, rate


def pseudo_huber(z: Array, y: Array) -> tuple:
    root = np.sqrt(1 + (z - y) ** 2)
    return root - 1, (z - y) / root, root**-3


def log_utility(z: Array, y: Array) -> tuple:
    return -y * np.log(z), -y / z, y / z**2


def softmax(x: Array, columns: Array, labels: Array, ridge: Array) -> tuple[Array, Array]:
    weights = x.reshape(columns.shape[1], -1)
    z = columns @ weights
    z = z - z.real.max(1, keepdims=True)
    log_p = z - np.log(np.exp(z).sum(1, keepdims=True))
    grad = columns.T @ (np.exp(log_p) - labels) + 2 * ridge * weights
    return (ridge * weights**2).sum() - (labels * log_p).sum(), grad.ravel()


def curve(x: Array, shape: Callable, count: int, t: Array, y: Array, sigma: Array) -> tuple[Array, Array]:
    """The chi-square of a sum of `count` curves of one shape, and of an offset if an unknown is left over."""
    heights, jacobian = predict(x, shape, count, t)
    residual = (heights - y) / sigma
    return residual @ residual, jacobian @ (2 * residual / sigma)


def predict(x: Array, shape: Callable, count: int, t: Array) -> tuple[Array, Array]:
    """A shape has a height of 1, and returns its derivatives as well. The amplitudes come first in x."""
    used = count * shape.__code__.co_argcount
    amplitude, *others = x[:used].reshape(-1, count, 1)
    form, *slopes = shape(t, *others)
    jacobian = np.concatenate([form, *(amplitude * s for s in slopes), np.ones((x.size - used, t.size), x.dtype)])
    return (amplitude * form).sum(0) + x[used:].sum(), jacobian


def decay(t: Array, rate: Array) -> tuple:
    form = np.exp(-rate * t)
    return form, -t * form


def power(t: Array, exponent: Array) -> tuple:
    form = t**exponent
    return form, np.log(t) * form


def saturation(t: Array, half: Array) -> tuple:
    return t / (half + t), -t / (half + t) ** 2


def gaussian(t: Array, centre: Array, width: Array) -> tuple:
    u = (t - centre) / width
    form = np.exp(-(u**2) / 2)
    return form, form * u / width, form * u**2 / width


def lorentzian(t: Array, centre: Array, width: Array) -> tuple:
    u = (t - centre) / width
    form = 1 / (1 + u**2)
    return form, 2 * form**2 * u / width, 2 * form**2 * u**2 / width


def growth(t: Array, centre: Array, width: Array) -> tuple:
    u = (t - centre) / width
    form = (1 + np.tanh(u)) / 2
    slope = -2 * form * (1 - form) / width
    return form, slope, slope * u


def mixture(x: Array, points: Array) -> tuple[Array, Array]:
    """The negative log-likelihood of the means of equally likely Gaussians with unit variance."""
    offsets = x.reshape(-1, 1, points.shape[1]) - points
    z = -(offsets**2).sum(2) / 2
    top = z.real.max(0)
    density = np.exp(z - top)
    grad = ((density / density.sum(0))[..., None] * offsets).sum(1)
    return -(top + np.log(density.mean(0))).sum(), grad.ravel()


def factorisation(x: Array, matrix: Array, ridge: float) -> tuple[Array, Array]:
    factors = x.reshape(sum(matrix.shape), -1)
    left, right = factors[: len(matrix)], factors[len(matrix) :]
    residual = left @ right.T - matrix
    grad = np.concatenate([residual @ right, residual.T @ left]).ravel()
    return (residual**2).sum() + ridge * (x @ x), 2 * (grad + ridge * x)


def rayleigh(x: Array, matrix: Array, stiffness: float) -> tuple[Array, Array]:
    """The lowest eigenvector, with a penalty that keeps its length at 1."""
    image, stretch = matrix @ x, x @ x - 1
    return x @ image + stiffness * stretch**2, 2 * image + 4 * stiffness * stretch * x
