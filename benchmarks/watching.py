"""What it costs to watch a solve: the bar, the pauses for Ctrl-C, and a callback that does nothing.

Each solve minimises the chained Rosenbrock function for about `--seconds`. A bar is compared with the same call
without one, and an eager solve with one compiled loop. Times are the best of `--rounds`, taken in turns.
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

LANES = 100  # A batch splits the same unknowns among this many solves.


def solve(start: Any, iterations: Any, **options: Any) -> jax.Array:
    fun = partial(objectives.rosenbrock, data=None)
    return jaxlbfgs.run(fun, start, max_iterations=iterations, memory=10, gtol=0, **options).iterations


def solve_batch(start: Any, iterations: Any, **options: Any) -> jax.Array:
    return jax.vmap(lambda lane: solve(lane, iterations, **options))(start.reshape(LANES, -1)).max()


def measure(size: int, seconds: float, rounds: int) -> timing.Row:
    start = jax.device_put(np.resize([-1.2, 1.0], size))
    modes = {"jit": solve, "eager": solve, "vmap": solve_batch}
    calls = {(mode, bar): partial(call, progress=bar) for mode, call in modes.items() for bar in (False, True)}
    calls = {key: call if key[0] == "eager" else jax.jit(call) for key, call in calls.items()}
    for call in calls.values():
        timing.timed(partial(call, start, 3))
    probe = max(10, 2_000_000 // size)
    iterations = round(probe * seconds / timing.timed(partial(calls["jit", False], start, probe))[0])

    def per_iteration(call: Any, iterations: int) -> float:
        elapsed, done = timing.timed(partial(call, start, iterations))
        return elapsed / int(done)

    times = [[per_iteration(call, iterations) for call in calls.values()] for _ in range(rounds)]
    best = dict(zip(calls, np.min(times, axis=0).tolist(), strict=True))
    called_back = per_iteration(partial(solve, callback=lambda result: None), min(iterations, 2000))
    short = timing.race({bar: partial(calls["jit", bar], start, 0) for bar in (False, True)})
    return {
        "n": size,
        "us/iteration": 1e6 * best["jit", False],
        **{f"bar, {mode} %": 100 * (best[mode, True] / best[mode, False] - 1) for mode in modes},
        "bar ms/call": 1e3 * (short[True][0] - short[False][0]),
        "eager over jit %": 100 * (best["eager", False] / best["jit", False] - 1),
        "callback us/iteration": 1e6 * (called_back - best["eager", False]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_sizes(parser, "--sizes", [30_000, 1_000_000])
    parser.add_argument("--seconds", type=float, default=0.8)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    with contextlib.redirect_stderr(io.StringIO()):
        rows = [measure(size, arguments.seconds, arguments.rounds) for size in arguments.sizes]
    timing.print_table(rows)


if __name__ == "__main__":
    main()
