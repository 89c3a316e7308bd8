"""The cost of calling a solver: the first call, and a repeated eager call on a small problem.

First call: seconds to trace, compile and run 10 iterations with JAX's caches emptied, on a cheap objective
and on one that is slow to compile. Each solver has already run once on another problem, so that imports and
JAX's own start-up are not counted.

Repeated call: microseconds for a whole solve, with `jaxlbfgs.run` called outside `jit`, beside SciPy around
a jitted gradient. A plain objective is traced anew on each call; a jitted one is not.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxlbfgs
from benchmarks import objectives, peers, timing


def unrolled(x: jax.Array, data: jax.Array) -> jax.Array:
    """The start of a nonlinear system from its end, stepped by a Python loop, which makes a long program."""
    coupling = jnp.sin(jnp.outer(data, 50 * data)) / 10
    for _ in range(20):
        x += 0.02 * jnp.tanh(coupling @ x)
        x /= jnp.sqrt(1 + 0.01 * jnp.mean(x**2))
    return jnp.sum((x - data) ** 2)


FIRST_CALLS = {"cheap": objectives.rosenbrock, "slow": unrolled}


def eager(fun: Callable, x0: Any, bounds: None, stop: peers.Stop, args: tuple) -> jax.Array:
    return jaxlbfgs.run(fun, x0, args, max_iterations=stop.max_iterations, gtol=stop.gtol).params


def solver(name: str, fun: Callable) -> Callable:
    return partial(eager, fun) if name == peers.OURS else peers.build(name, fun)


def first_call(objective: str, dtype: str, options: argparse.Namespace) -> timing.Row:
    case, times = objectives.instance("rosenbrock", 100, dtype), {}
    for _, name in itertools.product(range(options.repeats), options.solvers):
        jax.clear_caches()
        solve = solver(name, partial(FIRST_CALLS[objective]))
        seconds, _ = timing.timed(partial(solve, case.x0, None, peers.Stop(10, 0.0), (case.data,)))
        times[name] = min(seconds, times.get(name, seconds))
    row = {"objective": objective, "dtype": dtype} | times
    if peers.OURS in times and "optax" in times:
        row["over optax"] = times["optax"] / times[peers.OURS]
    return row


def repeated_call(objective: str, dtype: str, n: int, options: argparse.Namespace) -> timing.Row:
    case = objectives.instance(objective, n, dtype)
    solvers = {name: solver(name, case.fun) for name in (peers.OURS, "scipy") if name in options.solvers}
    if peers.OURS in solvers:
        solvers["jitted fun"] = solver(peers.OURS, jax.jit(case.fun))
    arguments = (case.x0, None, peers.Stop(1000, objectives.GTOL[dtype]), (case.data,))
    calls = {name: partial(solve, *arguments) for name, solve in solvers.items()}
    for call in calls.values():
        timing.timed(call)
    times = {name: 1e6 * seconds for name, (seconds, _) in timing.race(calls).items()}
    row = {"objective": objective, "dtype": dtype, "n": n} | times | {timing.RATIO: timing.speed_up(times)}
    if peers.OURS in times:
        row["when jitted"] = timing.speed_up(times | {peers.OURS: times["jitted fun"]})
    return row


def main() -> None:
    parser = timing.make_parser(__doc__, cache=False)
    parser.set_defaults(dtypes=["float64"])
    timing.add_choice(parser, "--parts", ["first", "repeated"])
    timing.add_sizes(parser, "--sizes", [2, 20])
    parser.add_argument("--repeats", type=int, default=1, help="first calls to take the best of")
    options = parser.parse_args()
    timing.configure(cache=False)
    first, repeated = [], []
    for dtype in options.dtypes:
        timing.use_dtype(dtype)
        if "first" in options.parts:
            warm = objectives.instance("quadratic", 100, dtype)
            for name in options.solvers:
                solver(name, warm.fun)(warm.x0, None, peers.Stop(1, 0.0), (warm.data,))
            first += [first_call(objective, dtype, options) for objective in FIRST_CALLS]
        if "repeated" in options.parts:
            cases = itertools.product(objectives.OBJECTIVES, options.sizes)
            repeated += [repeated_call(objective, dtype, n, options) for objective, n in cases]
    timing.report("first-call", first, ["objective", "dtype"])
    timing.report("repeated-call", repeated, ["objective", "dtype", "n"])
    timing.print_ratios(repeated)
    timing.print_ratios(repeated, "when jitted")


if __name__ == "__main__":
    main()
