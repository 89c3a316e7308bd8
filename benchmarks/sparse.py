"""The sparse logistic regression of `examples/sparse_logistic.py`, against scikit-learn's lbfgs.

scikit-learn runs on its defaults, on a CSR matrix that is ready. jaxlbfgs runs until its loss is as low: on its
defaults, and with the `scale` that the example takes from the features' counts. Each time is that of one whole call,
with any compilation, counting and transfer of data. All losses are then computed again on the host, in float64.
"""

import argparse
import functools
import itertools
import time
import warnings
from collections.abc import Callable

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from benchmarks import timing
from examples import sparse_logistic as example


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def ours(data: example.Data, target: float, table: int, dtype: str, scaled: bool) -> tuple:
    """Under `jit`, XLA allocates its temporary vectors once. An eager solve does so after each pause."""
    start = example.zeros(example.FIELDS, table, dtype)
    result = example.fit(start, data, target=target, **({} if scaled else {"scale": None}))
    return result.params["weights"], result.params["bias"], result.iterations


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

    rows = [peer := measure("scikit-learn", "float64", theirs)]
    for dtype, scaled in itertools.product(options.dtypes, (False, True)):
        timing.use_dtype(dtype)
        name = "jaxlbfgs, scale" if scaled else "jaxlbfgs"
        row = measure(name, dtype, functools.partial(ours, data, peer["loss"], table, dtype, scaled))
        as_low = row["loss"] <= peer["loss"] * (1 + 1e-6)
        rows.append(row | {timing.RATIO: peer["seconds"] / row["seconds"] if as_low else None})
    timing.report("sparse", rows, ["features", "cap", "dtype", "solver"])


if __name__ == "__main__":
    main()
