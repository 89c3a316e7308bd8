"""Objectives and helpers that tests share. Tests with the same objective and shapes share one compilation."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlbfgs

ROSENBROCK_START = np.array([-1.2, 1.0, -1.2, 1.0, -1.2, 1.0])


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def quadratic(x, matrix, centre):
    return (x - centre) @ matrix @ (x - centre) / 2


def random_quadratic(seed, size, condition=100.0):
    """The `args` of `quadratic`: a dense matrix with eigenvalues from 1 to `condition`, and the minimiser."""
    rng = np.random.default_rng(seed)
    basis, _ = np.linalg.qr(rng.normal(size=(size, size)))
    return basis * np.geomspace(1, condition, size) @ basis.T, rng.normal(size=size)


def promoting(fun):
    """An objective that may mix dtypes, while the code around it stays strict."""

    def lenient(*args):
        with jax.numpy_dtype_promotion("standard"):
            return fun(*args)

    return lenient


def lane(batch, index):
    """One solve out of the result of a `vmap`."""
    return jax.tree.map(lambda leaf: leaf[index], batch)


def drive(value_and_grad, state):
    """Finish a solve through `ask` and `tell`. Returns its result and every point that was evaluated."""
    points = []
    while not state.done:
        points.append(jaxlbfgs.ask(state))
        state = jaxlbfgs.tell(state, *value_and_grad(points[-1]))
    return state.result(), points


def recorded(fun):
    """`fun`, and a list that gains each point at which a compiled solve evaluates it."""
    points = []

    def keep(x):
        points.append(jax.tree.map(np.array, x))

    def recording(x, *args):
        jax.debug.callback(keep, x)
        return fun(x, *args)

    return recording, points
