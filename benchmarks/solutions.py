"""Time to solution on the realistic fits, in milliseconds, compilation excluded, in float64.

Every solver stops at the fit's target, which is checked on the host. jaxlbfgs runs on its defaults. Each peer
runs at its default memory of 10 and at 50. `speed-up` is against the fastest peer at either memory, and
`at memory 10` against the fastest at its default.
"""

import argparse
from functools import partial

import jax
import numpy as np

from benchmarks import fits, peers, timing

MAX_ITERATIONS = 5000


def measure(fit: fits.Fit, options: argparse.Namespace) -> list[timing.Row]:
    calls, start = {}, jax.device_put((fit.x0, fit.bounds))
    for name in peers.applicable(options.solvers, fit.bounds is not None):
        arguments = (*start, peers.Stop(MAX_ITERATIONS, target=fit.target))
        for memory in [None] if name == peers.OURS else options.memories:
            program = timing.compiled(peers.build(name, fit.fun, memory), *arguments)
            calls[name, memory] = partial(program, *arguments)
    if options.precompile:
        return []
    fun, times = jax.jit(fit.fun), {}
    for key, (seconds, outcome) in timing.race(calls, patience=0.15).items():
        x = outcome.params if fit.bounds is None else np.clip(outcome.params, *fit.bounds)
        times[key] = 1e3 * seconds if fun(x) <= fit.target else None

    def speed_up(memories: list[int]) -> float | None:
        fastest_last = sorted((key for key in times if times[key]), key=times.get, reverse=True)
        return timing.speed_up({name: times[name, m] for name, m in fastest_last if m in (None, *memories)})

    row = {"fit": fit.name, "held out": fit.held_out, "n": fit.x0.size}
    row |= {timing.RATIO: speed_up(options.memories), "at memory 10": speed_up([10])}
    return [row | {f"{name}-{m}" if m else name: time or "failed" for (name, m), time in times.items()}]


def main() -> None:
    parser = timing.make_parser(__doc__, dtypes=False)
    timing.add_choice(parser, "--fits", fits.NAMES)
    timing.add_sizes(parser, "--memories", [10, 50])
    options = parser.parse_args()
    timing.configure(options.cache or options.precompile)
    rows = [row for fit in fits.load(options.fits) for row in measure(fit, options)]
    timing.report("solutions", rows, ["fit"])
    timing.print_ratios(rows)
    timing.print_ratios(rows, "at memory 10")


if __name__ == "__main__":
    main()
