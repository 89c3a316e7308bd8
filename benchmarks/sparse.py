"""The sparse logistic regression of `examples/sparse_logistic.py`, against scikit-learn's lbfgs.

scikit-learn runs on its defaults, on a CSR matrix that is ready. jaxlbfgs runs on its defaults
until its loss is as low. Each time is that of one whole call, for jaxlbfgs with its compilation and the
transfer of the data. Both losses are then computed again on the host, in float64.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from benchmarks import timing
from examples import sparse_logistic as example


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--features", type=float, default=1e7)
    parser.add_argument("--rows", type=float, default=1e6)
    parser.add_argument("--iterations", type=int, default=100, help="the cap for scikit-learn (its default, 100)")
    timing.add_choice(parser, "--dtypes", timing.DTYPES)
    options = parser.parse_args()
    table = int(options.features) // example.FIELDS
    data = example.generate(int(options.rows), table)
    matrix = example.as_matrix(data.buckets, table)

    def loss(weights: np.ndarray, bias: float) -> float:
        weights = np.asarray(weights, np.float64).ravel()
        return float(np.logaddexp(0, -data.labels * (matrix @ weights + float(bias))).sum() + weights @ weights / 2)

    def measure(solver: str, dtype: str, fit: Callable[[], tuple]) -> timing.Row:
        began = time.process_time()
        seconds, (weights, bias, iterations) = timing.timed(fit)
        costs = {"seconds": seconds, "CPU seconds": time.process_time() - began}
        print(f"{solver}, {dtype}: {seconds:.1f} s", flush=True)
        case = {"features": matrix.shape[1], "cap": options.iterations, "dtype": dtype, "solver": solver}
        return case | {"iterations": int(iterations), "loss": loss(weights, bias)} | costs

    def theirs() -> tuple:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(max_iter=options.iterations).fit(matrix, data.labels)
        return model.coef_, model.intercept_[0], model.n_iter_[0]

    def ours(dtype: str) -> tuple:
        result = example.fit(example.zeros(example.FIELDS, table, dtype), jax.device_put(data), target=peer["loss"])
        return result.params["weights"], result.params["bias"], result.iterations

    rows = [peer := measure("scikit-learn", "float64", theirs)]
    for dtype in options.dtypes:
        timing.use_dtype(dtype)
        row = measure("jaxlbfgs", dtype, functools.partial(ours, dtype))
        as_low = row["loss"] <= peer["loss"] * (1 + 1e-6)
        rows.append(row | {timing.RATIO: peer["seconds"] / row["seconds"] if as_low else None})
    timing.report("sparse", rows, ["features", "cap", "dtype", "solver"])


if __name__ == "__main__":
    main()
