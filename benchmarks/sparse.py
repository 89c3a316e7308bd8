"""The sparse logistic regression of `examples/sparse_logistic.py`, against scikit-learn's lbfgs.

scikit-learn runs with its default tolerance on a CSR matrix that is ready, and jaxlbfgs on its default memory until
its loss is as low. Each time is that of one whole call, for jaxlbfgs with its compilation and the transfer of the
data. Both losses are then computed again on the host, in float64.
"""

import argparse
import time

import jax
import numpy as np
import threadpoolctl
from sklearn.linear_model import LogisticRegression

from benchmarks import timing
from examples import sparse_logistic as example


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--features", type=float, default=1e7)
    parser.add_argument("--rows", type=float, default=1e6)
    parser.add_argument("--tol", type=float, default=1e-4, help="scikit-learn's")
    parser.add_argument("--blas-threads", type=int, help="for scikit-learn; by default, all")
    timing.add_choice(parser, "--dtypes", timing.DTYPES)
    options = parser.parse_args()
    table = int(options.features) // example.FIELDS
    data = example.generate(int(options.rows), table)
    matrix = example.as_matrix(data.buckets, table)

    def loss(weights: np.ndarray, bias: float) -> float:
        weights = np.asarray(weights, np.float64).ravel()
        return float(np.logaddexp(0, -data.labels * (matrix @ weights + float(bias))).sum() + weights @ weights / 2)

    rows = []
    for dtype in options.dtypes:
        timing.use_dtype(dtype)
        model, features = LogisticRegression(tol=options.tol, max_iter=1000), matrix.astype(dtype)
        with threadpoolctl.threadpool_limits(options.blas_threads, "blas"):
            began = time.perf_counter()
            model.fit(features, data.labels)
            theirs = time.perf_counter() - began
        target = loss(model.coef_, model.intercept_[0])

        began = time.perf_counter()
        result = jax.block_until_ready(
            example.fit(example.zeros(example.FIELDS, table, dtype), jax.device_put(data), target=target)
        )
        ours = time.perf_counter() - began
        reached = loss(result.params["weights"], result.params["bias"])
        case = {"features": table * example.FIELDS, "dtype": dtype}
        rows += [
            case | {"solver": "scikit-learn", "iterations": int(model.n_iter_[0]), "loss": target, "seconds": theirs},
            case | {"solver": "jaxlbfgs", "iterations": int(result.iterations), "loss": reached, "seconds": ours},
        ]
        rows[-1][timing.RATIO] = theirs / ours if reached <= target * (1 + 1e-6) else None
        del result
    timing.report("sparse", rows, ["features", "dtype", "solver"])


if __name__ == "__main__":
    main()
