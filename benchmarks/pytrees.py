"""Time per iteration and compile time when the parameters are a pytree of many leaves, at memory 10.

The objective sees the leaves joined into one array, so that its own cost grows as little as it can with
their number. `compile s` covers tracing and compilation, and `objective s` the same for the value and gradient
alone; both are left out under --cache.

SciPy is given a flat vector, which its objective splits into the pytree. So are the JAX peers beyond
--tree-up-to leaves, because they take minutes to compile for such a tree. The column `given` says which.
"""

import argparse
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import objectives, peers, speed, timing

SHAPES = [(16, 16), (16,), (8, 16), (8,)]


def measure(key: timing.Row, options: argparse.Namespace) -> list[timing.Row]:
    shapes = list(itertools.islice(itertools.cycle(SHAPES), key["leaves"]))
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    case, gtol = objectives.instance(key["objective"], ends[-1], key["dtype"]), objectives.GTOL[key["dtype"]]
    parts = np.split(np.asarray(case.x0), ends[:-1])
    tree = {f"leaf{i:04}": jnp.asarray(parts[i].reshape(shape)) for i, shape in enumerate(shapes)}

    def on_tree(params: dict, data: jax.Array) -> jax.Array:
        return case.fun(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)]), data)

    calls, compile_times, given = {}, {}, {}
    for name in options.solvers:
        flat = name == "scipy" or (name != peers.OURS and key["leaves"] > options.tree_up_to)
        given[name] = "flat" if flat else "tree"
        fun, params = peers.flatten(on_tree, tree) if flat else (partial(on_tree), tree)
        start = (params, None, peers.Stop(speed.MEMORY, gtol), (case.data,))
        compile_times[name], program = timing.timed(partial(timing.compiled, peers.build(name, fun), *start))
        calls[name] = partial(program, params, None)
    if options.precompile:
        return []
    rows = speed.per_iteration(calls, (speed.MEMORY, 40), gtol, (case.data,))
    if not options.cache:
        alone = timing.timed(lambda: jax.jit(jax.value_and_grad(on_tree)).lower(tree, case.data).compile())[0]
        for name, row in rows.items():
            row |= {"compile s": compile_times[name], "objective s": alone}
    if peers.OURS in rows:
        rows[peers.OURS][timing.RATIO] = timing.speed_up({name: row["us/iter"] for name, row in rows.items()})
    return [key | {"n": int(ends[-1]), "solver": name, "given": given[name]} | row for name, row in rows.items()]


def main() -> None:
    parser = timing.make_parser(__doc__)
    timing.add_choice(parser, "--objectives", objectives.OBJECTIVES, ["rosenbrock"])
    timing.add_sizes(parser, "--leaves", [50, 500])
    parser.add_argument("--tree-up-to", type=int, default=50)
    options = parser.parse_args()
    timing.configure(options.cache or options.precompile)
    rows = []
    for objective, dtype, leaves in itertools.product(options.objectives, options.dtypes, options.leaves):
        timing.use_dtype(dtype)
        rows += measure({"objective": objective, "dtype": dtype, "leaves": leaves}, options)
    timing.report("pytrees", rows, ["objective", "dtype", "leaves", "solver"])
    timing.print_ratios([row for row in rows if row["solver"] == peers.OURS])


if __name__ == "__main__":
    main()
