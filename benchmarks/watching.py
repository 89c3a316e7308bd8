"""What it costs to watch a solve: pauses for Ctrl-C, the bar, and a callback that does nothing.

Each solve minimises the chained Rosenbrock function for about `--seconds`. The baseline is the same solve
under `jit`, as one compiled loop. Times are the best of `--rounds`, taken in turns.
"""

import argparse
import contextlib
import io
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxlbfgs
from benchmarks import objectives, timing


def solve(start: Any, iterations: Any, **options: Any) -> jax.Array:
    fun = partial(objectives.rosenbrock, data=None)
    return jaxlbfgs.run(fun, start, max_iterations=iterations, gtol=0, **options).iterations


def measure(size: int, seconds: float, rounds: int) -> timing.Row:
    start = jax.device_put(np.resize([-1.2, 1.0], size))
    calls = {
        "jit": jax.jit(solve),
        "jit, bar": jax.jit(partial(solve, progress=True)),
        "eager": solve,
        "eager, bar": partial(solve, progress=True),
        "eager, callback": partial(solve, callback=lambda result: None),
    }
    for call in calls.values():
        timing.timed(partial(call, start, 3))
    probe = max(10, 2_000_000 // size)
    iterations = round(probe * seconds / timing.timed(partial(calls["jit"], start, probe))[0])
    best = dict.fromkeys(calls, np.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            elapsed, done = timing.timed(partial(call, start, iterations))
            best[name] = min(best[name], elapsed / int(done))
    base = best.pop("jit")
    extra = {f"{name} %": 100 * (time / base - 1) for name, time in best.items()}
    return {"n": size, "iterations": iterations, "jit us/iteration": 1e6 * base, **extra}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_sizes(parser, "--sizes", [10_000, 1_000_000])
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    with contextlib.redirect_stderr(io.StringIO()):
        rows = [measure(size, arguments.seconds, arguments.rounds) for size in arguments.sizes]
    timing.print_table(rows)


if __name__ == "__main__":
    main()
