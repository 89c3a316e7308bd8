"""`run` as a layer of a training loop: 1,000 inner problems under `vmap`, in float32.

Each row compares the gradient of an outer loss with the closed form in float64, by the relative 2-norm. The solves run
to the end, or stop at a budget: the number of iterations after which that task is close to its answer.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxlbfgs

TASKS, SAMPLES, FEATURES, CLASSES = 1000, 25, 8, 5
MOST_ITERATIONS = 1000


class Layer(NamedTuple):
    solve: Callable[..., jaxlbfgs.Result]  # of one task's weights, its data and its budget
    loss: Callable[[Any, Any], Any]  # of the solution and the data
    weights: np.ndarray  # The outer loss is differentiated in these.
    data: Any
    solution: np.ndarray
    gradient: np.ndarray
    close: float  # the relative distance from the solution at which a budget ends the solve


def _normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.normal(size=(TASKS, *shape)).astype(np.float32).astype(float)


def _solve(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]


def softmax(rng: np.random.Generator) -> Layer:
    """A few-shot classifier. Its bias is free, so the Hessian is singular. The weights are each feature's ridge."""
    labels, centres = np.eye(CLASSES)[np.arange(SAMPLES) % CLASSES], _normal(rng, CLASSES, FEATURES)
    ones = np.ones((TASKS, SAMPLES, 1))
    train, test = (np.concatenate([labels @ centres + _normal(rng, SAMPLES, FEATURES), ones], 2) for _ in range(2))
    ridge = np.exp(_normal(rng, FEATURES) / 2 - 2)

    def entropy(w: Any, X: Any) -> Any:
        return -jnp.sum(labels * jax.nn.log_softmax(X @ w)) / SAMPLES

    def solve(ridge: Any, data: Any, budget: Any) -> jaxlbfgs.Result:
        def fun(w: Any) -> Any:
            return entropy(w, data[0]) + ridge @ jnp.sum(w[:-1] ** 2, 1) / 2

        return jaxlbfgs.run(fun, jnp.zeros((FEATURES + 1, CLASSES)), max_iterations=budget)

    def slope(w: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p = np.exp(X @ w)
        p /= p.sum(2, keepdims=True)
        return p, X.mT @ (p - labels) / SAMPLES

    w, size = np.zeros((TASKS, FEATURES + 1, CLASSES)), (FEATURES + 1) * CLASSES
    penalty = np.pad(ridge, [(0, 0), (0, 1)])[:, :, None] + 0 * w
    shift = np.arange(size) >= size - CLASSES  # Pinning the mean of the bias makes the Hessian regular.
    for _ in range(10):
        p, g = slope(w, train)
        scores = (train[:, :, :, None] * p[:, :, None, :]).reshape(TASKS, SAMPLES, size)
        blocks = scores.mT @ np.repeat(train, CLASSES, 2) * np.tile(np.eye(CLASSES), (FEATURES + 1,) * 2)
        H = (blocks - scores.mT @ scores) / SAMPLES + penalty.reshape(TASKS, size, 1) * np.eye(size)
        H += np.outer(shift, shift)
        w -= _solve(H, (g + penalty * w).reshape(TASKS, size)).reshape(w.shape)
    u = _solve(H, slope(w, test)[1].reshape(TASKS, size)).reshape(w.shape)
    return Layer(solve, lambda w, data: entropy(w, data[1]), ridge, (train, test), w, -(u * w).sum(2)[:, :-1], 1e-3)


def _regression(rng: np.random.Generator, kind: str) -> Layer:
    """Least squares with one weight for each unknown: its ridge, its L1 weight, or the half-width of its box."""
    truth = _normal(rng, FEATURES)
    A, B = _normal(rng, SAMPLES, FEATURES), _normal(rng, SAMPLES, FEATURES)
    y, z = (np.matvec(X, truth) + _normal(rng, SAMPLES) for X in (A, B))
    t = np.exp(_normal(rng, FEATURES) / 2) * {"ridge": 5, "lasso": 10, "box": 1}[kind]

    def squares(x: Any, X: Any, y: Any) -> Any:
        return jnp.sum((X @ x - y) ** 2) / 2

    def solve(t: Any, data: Any, budget: Any) -> jaxlbfgs.Result:
        def fun(x: Any) -> Any:
            return squares(x, *data[:2]) + (t @ x**2 / 2 if kind == "ridge" else 0)

        options = {"ridge": {}, "lasso": {"l1": t}, "box": {"bounds": (-t, t)}}[kind]
        return jaxlbfgs.run(fun, jnp.zeros(FEATURES), max_iterations=budget, **options)

    H, x = A.mT @ A + (kind == "ridge") * t[:, :, None] * np.eye(FEATURES), np.zeros((TASKS, FEATURES))
    linear = np.vecmat(y, A)
    for i in np.tile(np.arange(FEATURES), 200):  # coordinate descent
        new = x[:, i] + (linear[:, i] - np.vecdot(H[:, i], x)) / H[:, i, i]
        shrunk = np.sign(new) * np.maximum(abs(new) - t[:, i] / H[:, i, i], 0)
        x[:, i] = {"ridge": new, "lasso": shrunk, "box": np.clip(new, -t[:, i], t[:, i])}[kind]
    free = abs(x) < t if kind == "box" else x != 0
    b = np.vecmat(np.matvec(B, x) - z, B)
    u = _solve(np.where(free[:, :, None] & free[:, None, :], H, np.eye(FEATURES)), b * free)
    gradient = {"ridge": -u * x, "lasso": -u * np.sign(x), "box": (b - np.matvec(H, u)) * np.sign(x) * ~free}[kind]
    return Layer(solve, lambda x, data: squares(x, *data[2:]), t, (A, y, B, z), x, gradient, 1e-4)


LAYERS = {"softmax": softmax} | {k: lambda rng, k=k: _regression(rng, k) for k in ("ridge", "lasso", "box")}


def measure(name: str, seed: int = 0) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each task's relative error and its status, for the solves that ran to the end and for those with a budget."""
    layer = LAYERS[name](np.random.default_rng(seed))

    def outer(weights: Any, data: Any, budget: Any) -> Any:
        result = layer.solve(weights, data, budget)
        x = result.params  # A classifier's weights count only up to a shift that all classes share.
        return layer.loss(x, data), (x - x.mean(1, keepdims=True) if name == "softmax" else x, result.status)

    gradients = jax.jit(jax.vmap(jax.grad(outer, has_aux=True)))
    inputs = jax.tree.map(jnp.float32, (layer.weights, layer.data))

    def relative(found: Any, exact: np.ndarray) -> np.ndarray:
        error, size = (np.linalg.norm(a.reshape(TASKS, -1), axis=1) for a in (np.asarray(found) - exact, exact))
        return error / np.where(size > 0, size, 1)

    # Bisect for each task's budget.
    short, enough = np.zeros(TASKS, np.int32), np.full(TASKS, 64, np.int32)
    while (enough - short > 1).any():
        middle = (short + enough + 1) // 2
        close = relative(gradients(*inputs, middle)[1][0], layer.solution) <= layer.close
        short, enough = np.where(close, short, middle), np.where(close, middle, enough)
    rows = {}
    for ending, budget in (("converged", np.full_like(enough, MOST_ITERATIONS)), ("budget", enough)):
        gradient, (_, status) = gradients(*inputs, budget)
        rows[ending] = relative(gradient, layer.gradient), np.asarray(status)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(
        "| Layer | End | Stopped by the budget | NaN | Off by over 1% | Median error | Largest |\n" + "| --- " * 7 + "|"
    )
    for name in options.layers:
        for ending, (errors, status) in measure(name, options.seed).items():
            counts = np.sum(status == jaxlbfgs.Status.MAX_ITERATIONS), np.isnan(errors).sum(), np.sum(errors > 0.01)
            sizes = f"{np.nanmedian(errors):.0e} | {np.nanmax(errors):.0e}"
            print(f"| {name} | {ending} | {' | '.join(map(str, counts))} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
