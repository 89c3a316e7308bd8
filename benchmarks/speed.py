"""One solve at memory 10: time per iteration, evaluations, time to solution, first call and peak memory.

us/iter     the time between iteration 10, when the history is full, and iteration 40 (20 from n = 1e7),
            objective included; from iteration 1 when n <= 10
evals/iter  evaluations per iteration over the same stretch
evals       evaluations, and then time, to a projected gradient of 1e-5 (float32: 1e-2), checked on the
solve ms    host; "failed" if 1,000 iterations did not get there
first s     tracing, compilation and 10 iterations; left out under --cache
peak MB     XLA's temporary and output buffers; for SciPy, what `tracemalloc` sees, up to n = 1e5
speed-up    the fastest peer's us/iter over that of jaxlbfgs
bandwidth   from n = 1e6: the bytes of the 4 m n numbers that the two-loop recursion reads per iteration, over the
            time taken, as a share of the best rate at which this machine was seen to read memory

Unless --full is given, a peer that is four times slower than the fastest peer is dropped from larger sizes
once n is 1e4 or more, and bounded problems from n = 1e6 run on the first objective only.
"""

import argparse
import itertools
import os
import tracemalloc
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl

from benchmarks import native, objectives, peers, timing

MEMORY = 10
CASE = ["objective", "dtype", "box", "n"]


@cache
def read_bandwidth() -> float:
    """Bytes per second of the best of several kernels, each reading 400 MB once."""
    rows = np.ones((10, 10_000_000), np.float32)
    device_rows, weights = jnp.asarray(rows), jnp.arange(10, dtype="float32")
    kernels = {
        "sum": partial(jax.jit(jnp.sum), device_rows),
        "combination": partial(jax.jit(lambda w, c: sum(c[i] * w[i] for i in range(10))), device_rows, weights),
        "blas": partial(np.dot, rows.reshape(-1, 1000), rows[0, :1000]),
    }
    with threadpoolctl.threadpool_limits(os.cpu_count(), "blas"):
        return rows.nbytes / min(seconds for seconds, _ in timing.race(kernels).values())


def per_iteration(calls: dict[str, Callable], caps: tuple[int, int], gtol: float, args: tuple) -> dict[str, timing.Row]:
    """Time `call(stop, args)` to two iteration caps, whose difference leaves out the set-up."""
    runs = {(name, cap): partial(call, peers.Stop(cap, gtol), args) for name, call in calls.items() for cap in caps}
    best = timing.race(runs, least=3)  # One slow run to the first cap would make a solver look fast.
    rows = {}
    for name in calls:
        (early_time, early), (late_time, late) = (best[name, cap] for cap in caps)
        iterations = int(late.iterations - early.iterations)
        rows[name] = {"us/iter": None, "evals/iter": None}
        if iterations >= 3 and late_time > early_time:
            rows[name]["us/iter"] = 1e6 * (late_time - early_time) / iterations
            rows[name]["evals/iter"] = int(late.evaluations - early.evaluations) / iterations
    return rows


def to_solution(calls: dict[str, Callable], case: objectives.Instance, gtol: float) -> dict[str, timing.Row]:
    stop = peers.Stop(1000, gtol)
    best = timing.race({name: partial(call, stop, (case.data,)) for name, call in calls.items()}, 0.1)
    rows = {}
    for name, (seconds, outcome) in best.items():
        solved = objectives.solved(case, outcome.params, gtol)
        rows[name] = {"evals": int(outcome.evaluations), "solve ms": 1e3 * seconds if solved else "failed"}
    return rows


def peak_megabytes(name: str, program: Any, first_iteration: Callable, n: int) -> float | None:
    if isinstance(program, jax.stages.Compiled):
        sizes = program.memory_analysis()
        return (sizes.temp_size_in_bytes + sizes.output_size_in_bytes) / 1e6
    # Tracing is slow on the lists of n tuples that SciPy makes.
    if name != "scipy" or n > 100_000:
        return None
    tracemalloc.start()
    first_iteration()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure(key: timing.Row, names: list[str], options: argparse.Namespace) -> list[timing.Row]:
    n, dtype, gtol = key["n"], key["dtype"], objectives.GTOL[key["dtype"]]
    case = objectives.instance(key["objective"], n, dtype, key["box"] == "bounded")
    start = (case.x0, case.bounds, peers.Stop(MEMORY, gtol), (case.data,))
    calls, costs = {}, {}
    for name in names:
        # A fresh wrapper, so that no solver inherits another's trace of the objective.
        solve = native.build(MEMORY) if name == native.NAME else peers.build(name, partial(case.fun), MEMORY)
        seconds, program = timing.timed(partial(timing.compiled, solve, *start))
        calls[name] = partial(program, case.x0, case.bounds)
        if options.precompile:
            continue
        first_iteration = partial(calls[name], peers.Stop(1), (case.data,))
        costs[name] = {"peak MB": peak_megabytes(name, program, first_iteration, n)}
        if not options.cache and name != native.NAME:
            costs[name]["first s"] = seconds + timing.timed(partial(program, *start))[0]
    if options.precompile:
        return []
    # The smallest problems are nearly solved by the time the history is full.
    caps = (MEMORY if n > MEMORY else 1, 40 if n < 10_000_000 else 20)
    rows = per_iteration(calls, caps, gtol, (case.data,))
    solutions = to_solution(calls, case, gtol) if n <= options.solve_up_to else {}
    times = {name: row["us/iter"] for name, row in rows.items()}
    for name, row in rows.items():
        row |= solutions.get(name, {}) | costs[name]
        if n >= 1_000_000 and times[name]:
            itemsize = {peers.OURS: 4, "scipy": 8}.get(name, case.x0.itemsize)  # of the history
            row["bandwidth"] = 4 * MEMORY * n * itemsize / (1e-6 * times[name]) / read_bandwidth()
    if times.get(peers.OURS):
        rows[peers.OURS][timing.RATIO] = timing.speed_up(times)
        if times.get(native.NAME):
            rows[peers.OURS]["over native"] = times[native.NAME] / times[peers.OURS]
    return [key | {"solver": name} | row for name, row in rows.items()]


def outclassed(rows: list[timing.Row]) -> set[str]:
    times = {row["solver"]: row["us/iter"] for row in rows if row["solver"] in peers.PEERS and row["us/iter"]}
    return {name for name, time in times.items() if time > 4 * min(times.values())}


def main() -> None:
    parser = timing.make_parser(__doc__)
    timing.add_choice(parser, "--objectives", objectives.OBJECTIVES)
    timing.add_choice(parser, "--boxes", ["free", "bounded"])
    timing.add_sizes(parser, "--sizes", [10**k for k in range(1, 7)])
    parser.add_argument("--solve-up-to", type=float, default=1e4, help="largest n to solve to the end (1e4)")
    parser.add_argument("--native", action="store_true", help="add liblbfgs (Debian's liblbfgs-dev)")
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()
    timing.configure(options.cache or options.precompile)
    everything = []
    for objective, dtype, box in itertools.product(options.objectives, options.dtypes, options.boxes):
        timing.use_dtype(dtype)
        names, table = peers.applicable(options.solvers, box == "bounded"), []
        if options.native and (objective, dtype, box) == ("rosenbrock", "float64", "free"):
            names.append(native.NAME)
        for n in sorted(options.sizes):
            if not options.full and box == "bounded" and n >= 1_000_000 and objective != options.objectives[0]:
                break
            rows = measure(dict(zip(CASE, (objective, dtype, box, n), strict=True)), names, options)
            table += rows
            if not options.full and n >= 10_000:
                names = [name for name in names if name not in outclassed(rows)]
        timing.report("speed", table, [*CASE, "solver"])
        everything += table
    ours = [row for row in everything if row["solver"] == peers.OURS]
    for box, large in itertools.product(options.boxes, (False, True)):
        chosen = [row for row in ours if row["box"] == box and (row["n"] >= 1000) == large]
        timing.print_ratios(chosen, label=f"{box}, n {'>=' if large else '<'} 1000, ")
    if any("bandwidth" in row for row in everything):
        print(f"read bandwidth: {read_bandwidth() / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
