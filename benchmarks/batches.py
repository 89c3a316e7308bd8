"""Many starts of one objective, each solved to a gradient of 1e-5 (float32: 1e-2), in microseconds per start.

jaxlbfgs runs under plain `vmap` on its default method and memory. Each JAX peer runs at memory 10 under both
`vmap` and `lax.map`, and its better time counts. SciPy loops over the first 16 starts only. `solved` names
each solver that left starts short of the tolerance, checked on the host, with the share that it solved. A
peer's time counts all the same.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import objectives, peers, timing

SCIPY_STARTS = 16


def layouts(name: str, case: objectives.Instance, stop: peers.Stop) -> dict[str, Callable]:
    """Compiled calls that return the final points, one for each way to batch the solver."""
    solve = peers.build(name, case.fun, None if name == peers.OURS else 10)

    def one(stop: peers.Stop, data: jax.Array, x0: Any) -> Any:
        return solve(x0, None, stop, (data,)).params

    if name == "scipy":
        starts = np.asarray(case.x0[:SCIPY_STARTS])
        one(stop, case.data, starts[0])
        return {"loop": lambda: np.stack([one(stop, case.data, x0) for x0 in starts])}
    batched = {"vmap": jax.vmap(one, (None, None, 0))}
    if name != peers.OURS:
        batched["map"] = lambda stop, data, starts: jax.lax.map(partial(one, stop, data), starts)
    arguments = (stop, case.data, case.x0)
    return {way: partial(jax.jit(f).lower(*arguments).compile(), *arguments) for way, f in batched.items()}


def measure(key: timing.Row, options: argparse.Namespace) -> list[timing.Row]:
    gtol = objectives.GTOL[key["dtype"]]
    case = objectives.instance(key["objective"], key["n"], key["dtype"], batch=(key["starts"],))
    calls = {
        (name, way): call
        for name in options.solvers
        for way, call in layouts(name, case, peers.Stop(1000, gtol)).items()
    }
    if options.precompile:
        return []
    best = timing.race(calls, patience=0.1)
    row, times, shortfalls = dict(key), {}, []
    for name in options.solvers:
        way = min((way for solver, way in best if solver == name), key=lambda way: best[name, way][0])
        seconds, points = best[name, way]
        times[name] = row[name] = 1e6 * seconds / len(points)
        if name not in (peers.OURS, "scipy"):
            row[f"{name} by"] = way
        if (share := objectives.solved(case, points, gtol).mean()) < 1:
            shortfalls.append(f"{name} {share:.1%}")
    return [row | {timing.RATIO: timing.speed_up(times), "solved": ", ".join(shortfalls) or "all"}]


def main() -> None:
    parser = timing.make_parser(__doc__)
    timing.add_choice(parser, "--objectives", objectives.OBJECTIVES)
    timing.add_sizes(parser, "--sizes", [2, 10, 40, 200])
    parser.add_argument("--starts", type=int, default=256)
    options = parser.parse_args()
    timing.configure(options.cache or options.precompile)
    rows = []
    for objective, dtype, n in itertools.product(options.objectives, options.dtypes, options.sizes):
        timing.use_dtype(dtype)
        rows += measure({"objective": objective, "dtype": dtype, "n": n, "starts": options.starts}, options)
    timing.report("batches", rows, ["objective", "dtype", "n", "starts"])
    timing.print_ratios(rows)


if __name__ == "__main__":
    main()
