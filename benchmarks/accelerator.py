"""The benchmarks that matter on a GPU or a TPU, in float32, on whatever JAX finds.

In order: one large solve against the JAX peers, with the share of the memory bandwidth reached; batches of small
solves against them; growth with the size; and sparse logistic regression. Each has a process of its own, so that
none inherits another's memory.
"""

import argparse
import subprocess
import sys

SOLVERS = "--solvers jaxlbfgs optax optimistix jaxopt --dtypes float32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=float, default=1e7, help="unknowns of the large solve (1e7)")
    parser.add_argument("--starts", type=int, default=16384, help="solves in a batch (16384)")
    parser.add_argument("--batch-sizes", default="2 10 40 200", help="unknowns of each of those (2 10 40 200)")
    options = parser.parse_args()
    n = options.size
    subprocess.run([sys.executable, "-c", "import jax; jax.print_environment_info()"], check=True)
    for command in (
        f"speed {SOLVERS} --objectives rosenbrock --boxes free --sizes {n}",
        f"batches {SOLVERS} --objectives rosenbrock --starts {options.starts} --sizes {options.batch_sizes}",
        f"large --sizes {n / 10} {n} {10 * n}",
        f"sparse --dtypes float32 --features {n} --rows {n / 10}",
    ):
        print(f"python -m benchmarks.{command}", flush=True)
        subprocess.run([sys.executable, "-m", *f"benchmarks.{command}".split()], check=True)


if __name__ == "__main__":
    main()
