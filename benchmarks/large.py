"""Whole float32 solves at memory 5, from 1e6 to 1e8 unknowns: time, memory and what the devices exchange.

The objective is a convex chain whose minimum is n, so that every sum is over n terms of one sign, and its answer is
known. The call is `run` under `jit`, to a gradient of 1e-3, over all the devices if there are several.

ns/unknown     the whole solve, over its evaluations and n; compilation is left out
error          the largest over the unknowns
bytes/unknown  the peak of the process (of a device, on an accelerator) above that before the first solve, so
               the start, the data and the result count too
XLA            the same for each device, from the buffers of the solve compiled as one program
all-reduces    in one iteration, the objective's included, and the bytes that they carry
"""

import argparse
import resource
import sys

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlbfgs
from benchmarks import timing
from benchmarks.collectives import per_iteration

MEMORY = 5


def chain(x: jax.Array, answer: jax.Array) -> jax.Array:
    error = x - answer
    return jnp.sum(jnp.sqrt(1 + (2 * error + jnp.roll(error, 1)) ** 2))


def solve(start: jax.Array, answer: jax.Array, iterations: int) -> jaxlbfgs.Result:
    return jaxlbfgs.run(chain, start, (answer,), memory=MEMORY, gtol=1e-3, max_iterations=iterations)


def peak_bytes() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] * jax.device_count()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def problem(n: int) -> tuple[jax.Array, jax.Array]:
    split = NamedSharding(jax.make_mesh((jax.device_count(),), ("i",), (AxisType.Auto,)), P("i"))
    make = jax.jit(lambda: (jnp.zeros(n), jax.random.uniform(jax.random.key(0), (n,), maxval=2)), out_shardings=split)
    return make()


def measure(n: int, baseline: int, eager: bool) -> timing.Row:
    start, answer = problem(n)
    program = jax.jit(solve).lower(start, answer, 0).compile()
    call = solve if eager else program
    jax.block_until_ready(call(start, answer, 0))  # A virtual machine is slow to give out memory for the first time.
    seconds, result = timing.timed(lambda: call(start, answer, 1000))
    peak, evaluations = peak_bytes() - baseline, int(result.evaluations)
    sizes = program.memory_analysis()
    exchanged = [one.bytes for one in per_iteration(program) if one.kind == "all-reduce"]
    return {
        "n": n,
        "devices": jax.device_count(),
        "call": "eager" if eager else "jit",
        "status": jaxlbfgs.Status(int(result.status)).name,
        "evals": evaluations,
        "error": float(jax.jit(lambda x, answer: jnp.abs(x - answer).max())(result.params, answer)),
        "seconds": seconds,
        "ns/unknown": 1e9 * seconds / evaluations / n,
        "peak GB": peak / 1e9,
        "bytes/unknown": peak / n,
        "XLA": (sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes) / n,
        "all-reduces": len(exchanged),
        "bytes": sum(exchanged),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    timing.add_sizes(parser, "--sizes", [10**6, 10**7, 10**8])
    parser.add_argument("--cpu-devices", type=int, default=1, help="split the CPU into this many devices")
    parser.add_argument("--eager", action="store_true", help="call run outside jit")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    solve(*problem(1024 * jax.device_count()), 0)  # The compiler's own memory is not the solver's.
    baseline = peak_bytes()
    rows = [measure(n, baseline, options.eager) for n in sorted(options.sizes)]
    timing.report("large", rows, ["n", "devices", "call"])


if __name__ == "__main__":
    main()
