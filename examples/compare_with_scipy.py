"""Solve four problems with jaxlbfgs and with SciPy's L-BFGS-B, and print how they compare.

Both get the same compiled objective, start and gradient tolerance, in float64. SciPy's `ftol` and its budgets
are switched off, so that it stops on that tolerance too. A tolerance means nothing for the fit in raw units, so there
each solver uses its own default rule.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import Bounds, minimize, nnls
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression

import jaxlbfgs

GTOL = 1e-5


class Problem(NamedTuple):
    title: str
    fun: Callable[..., Any]
    start: Any
    args: tuple
    reference: str
    optimum: float
    lower: float | None = None
    gtol: float | None = GTOL


def logistic_regression():
    images, labels = load_digits(return_X_y=True)
    args = images / 16, np.eye(10)[labels]

    def loss(params, images, one_hot):
        scores = images @ params["weights"] + params["biases"]
        return jnp.sum(params["weights"] ** 2) / 2 - jnp.sum(one_hot * jax.nn.log_softmax(scores))

    model = LogisticRegression(solver="newton-cg", tol=1e-10).fit(images / 16, labels)
    optimum = loss({"weights": model.coef_.T, "biases": model.intercept_}, *args)
    start = {"weights": np.zeros((64, 10)), "biases": np.zeros(10)}
    return Problem("Multinomial logistic regression on the digits", loss, start, args, "scikit-learn", optimum)


def bounded_fit():
    images = load_digits().data / 16
    others, image = images[1:].T, images[0]

    def loss(weights, others, image):
        return jnp.sum((others @ weights - image) ** 2)

    title = "One digit as a non-negative sum of all the others"
    return Problem(
        title, loss, np.zeros(len(images) - 1), (others, image), "SciPy's nnls", nnls(others, image)[1] ** 2, 0.0
    )


def raw_units():
    cells, labels = load_breast_cancer(return_X_y=True)  # The columns' spreads range from 0.003 to 570.

    def loss(params, cells, labels):
        scores = cells @ params["weights"] + params["bias"]
        return jnp.sum(params["weights"] ** 2) / 2 + jnp.sum(jax.nn.softplus(scores) - labels * scores)

    model = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(cells, labels)
    optimum = loss({"weights": model.coef_[0], "bias": model.intercept_[0]}, cells, labels)
    title, start = "Logistic regression on tumour measurements in raw units", {"weights": np.zeros(30), "bias": 0.0}
    return Problem(title, loss, start, (cells, 1.0 * labels), "scikit-learn", optimum, gtol=None)


def rosenbrock(size):
    def loss(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return Problem("The chained Rosenbrock function", loss, np.resize([-1.2, 1.0], size), (), "exact", 0.0)


def with_jaxlbfgs(problem, max_iterations):
    bounds = None if problem.lower is None else (problem.lower, None)
    result = jaxlbfgs.run(
        problem.fun, problem.start, problem.args, bounds=bounds, gtol=problem.gtol, max_iterations=max_iterations
    )
    return result.params, int(result.evaluations)


def flat_objective(problem):
    start, unravel = ravel_pytree(problem.start)
    compiled = jax.jit(jax.value_and_grad(lambda x, *args: problem.fun(unravel(x), *args)))
    args = jax.device_put(problem.args)
    return lambda x: tuple(map(np.asarray, compiled(x, *args))), np.asarray(start)


def with_scipy(objective, start, problem):
    bounds = None if problem.lower is None else Bounds(problem.lower, np.inf)
    options = {"maxiter": 10**6, "maxfun": 10**6} | ({"gtol": problem.gtol, "ftol": 0} if problem.gtol else {})
    result = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return result.x, result.nfev


def timed(function, *args):
    began = time.perf_counter()
    return function(*args), time.perf_counter() - began


def compare(problem):
    objective, start = flat_objective(problem)
    compiling = {"jaxlbfgs": timed(with_jaxlbfgs, problem, 0)[1], "SciPy": timed(objective, start)[1]}
    solves = {
        "jaxlbfgs": timed(with_jaxlbfgs, problem, 10**6),
        "SciPy": timed(with_scipy, objective, start, problem),
    }
    print(f"\n{problem.title}, {start.size:,} unknowns")
    print(f"  {'':13}{'value':>17}{'gradient':>10}{'evaluations':>13}{'solve (s)':>11}{'compile (s)':>13}")
    for name, ((params, evaluations), seconds) in solves.items():
        x = np.asarray(ravel_pytree(params)[0])
        value, grad = objective(x)
        norm = np.abs(grad if problem.lower is None else np.minimum(grad, x - problem.lower)).max()
        print(f"  {name:13}{value:17.10g}{norm:10.1e}{evaluations:13,}{seconds:11.3f}{compiling[name]:13.2f}")
    print(f"  {problem.reference:13}{problem.optimum:17.10g}")


def main(rosenbrock_size=5000):
    jax.config.update("jax_enable_x64", True)
    for problem in (logistic_regression(), raw_units(), bounded_fit(), rosenbrock(rosenbrock_size)):
        compare(problem)


if __name__ == "__main__":
    main()
