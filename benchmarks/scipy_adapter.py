"""`jaxlbfgs.scipy.minimize` against SciPy's L-BFGS-B, on objectives written in NumPy.

Both get the same call: `jac=True`, `maxcor=10`, and a projected gradient of 1e-5 as the only stopping test.
Times are of whole solves, the objective included. The first call, which compiles, is timed apart.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.optimize
import threadpoolctl

import jaxlbfgs.scipy
from benchmarks import objectives, peers, timing

GTOL = objectives.GTOL["float64"]
SOLVERS = {peers.OURS: jaxlbfgs.scipy.minimize, "scipy": scipy.optimize.minimize}


def rosenbrock(x: np.ndarray, data: np.ndarray) -> tuple[float, np.ndarray]:
    valley, gap = x[1:] - x[:-1] ** 2, 1 - x[:-1]
    grad = np.append(-400 * valley * x[:-1] - 2 * gap, 0)
    grad[1:] += 200 * valley
    return 100 * valley @ valley + gap @ gap, grad


def quadratic(x: np.ndarray, data: np.ndarray) -> tuple[float, np.ndarray]:
    error = x - 1
    weighted = (1 + 999 * data**2) * error
    return weighted @ error, 2 * weighted


def robust(x: np.ndarray, data: np.ndarray) -> tuple[float, np.ndarray]:
    def blur(v: np.ndarray) -> np.ndarray:
        return 10 * v + 4.5 * (np.roll(v, 1) + np.roll(v, -1))

    residual = blur(x - 1 - 0.4 * (data - 0.5))
    squares = residual**2
    root = np.sqrt(1 + squares)
    return np.sum(squares / (1 + root)), blur(residual / root)


# Those of `benchmarks.objectives`, which also supplies the instances and checks the answers.
OBJECTIVES = {fun.__name__: fun for fun in (rosenbrock, quadratic, robust)}


def solver_call(minimize: Callable[..., Any], name: str, case: objectives.Instance) -> Callable[[], Any]:
    x0, data, bounds = jax.device_get((case.x0, case.data, case.bounds))
    options = {"maxcor": 10, "ftol": 0, "gtol": GTOL}
    box = bounds and scipy.optimize.Bounds(*bounds)
    return partial(minimize, OBJECTIVES[name], x0, (data,), "L-BFGS-B", jac=True, bounds=box, options=options)


def measure(name: str, size: int, bounded: bool, patience: float) -> timing.Row:
    case = objectives.instance(name, size, "float64", bounded)
    calls = {solver: solver_call(minimize, name, case) for solver, minimize in SOLVERS.items()}
    first, _ = timing.timed(calls[peers.OURS])
    best = timing.race(calls, patience)
    row = {"objective": name, "n": size, "bounds": bounded, "first call ms": 1e3 * first}
    for solver, (seconds, result) in best.items():
        solved = bool(objectives.solved(case, result.x, GTOL))
        row |= {f"{solver} ms": 1e3 * seconds, f"{solver} evaluations": result.nfev, f"{solver} solved": solved}
    (ours, our_result), (theirs, their_result) = best.values()
    return row | {"per evaluation": theirs / their_result.nfev / (ours / our_result.nfev), timing.RATIO: theirs / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_choice(parser, "--objectives", OBJECTIVES)
    timing.add_sizes(parser, "--sizes", [10, 100, 1000, 10_000, 100_000])
    parser.add_argument("--patience", type=float, default=0.3, help="seconds after which a solve is not repeated")
    parser.add_argument("--synchronous", action="store_true", help="turn off JAX's dispatch to another thread")
    arguments = parser.parse_args()
    jax.config.update("jax_cpu_enable_async_dispatch", not arguments.synchronous)
    jax.config.update("jax_enable_x64", True)  # for the instances; the adapter does not need it
    threadpoolctl.threadpool_limits(1, "blas")  # SciPy's best setting on two cores
    for size, bounded in itertools.product(arguments.sizes, (False, True)):
        rows = [measure(name, size, bounded, arguments.patience) for name in arguments.objectives]
        for column in ("per evaluation", timing.RATIO):
            timing.print_ratios(rows, column)
        timing.print_table(rows)


if __name__ == "__main__":
    main()
