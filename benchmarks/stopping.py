"""Whether `converged` can be believed with no tolerance given: on generated problems, CUTEst and the realistic fits.

The truth does not use the stopping rule. From each returned point a referee goes on in float64. For the generated
problems it is Newton's method. For the others it is SciPy's L-BFGS-B with every tolerance at zero, and then, for up to
32 unknowns, our dense BFGS. With f the value at the returned point, f* the lowest that the referee finds and f0 the
value at the start, all in float64, the solve left a *material* decrease if

    f - f* > t * max(|f*|, 0.01 * min(1, f0 - f*)),    t = 1e-6 in float64 and 1e-3 in float32.

A false success is `converged` with a material decrease left, and a false failure is the reverse. Both are given as
shares of all the problems. A problem is solved if no material decrease is left. The other columns and tables are:

- ratio: evaluations over those of the `--baseline` run, where that run converged and solved the problem;
- cost: evaluations under the default rule over those to a projected gradient of 1e-5, where it passes one;
- invariance: the float64 solves with f, or the unit of the first unknown, multiplied by a constant;
- NIST: correct digits of the worst parameter in float64, against Newton's method from the end of the continuation.

Means are geometric. The rows are written to `--output`, from which `--resume` goes on. The referee's findings and the
compiled programs are kept in `benchmarks/results/`.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxlbfgs
from benchmarks import cutest_problems, fits, generated, peers, stopping_tables, timing

MATERIAL = {"float64": 1e-6, "float32": 1e-3}
HALVES = ["tuning", "held-out"]
CONTINUATION = 500  # evaluations, for each of the two solvers
CONTINUED = timing.RESULTS / "continued"
DENSE_SIZE = 32
METHOD_SIZES = {"default": np.inf, "lbfgs": np.inf, "bfgs": 400}  # The most unknowns on which each is run.
NIST = ("BENNETT", "BOXBOD", "CHWIRUT", "DANIWOOD", "GAUSS1", "GAUSS2", "GAUSS3", "HAHN", "KIRBY", "LANCZOS", "MGH")
NIST += ("MISRA", "NELSON", "RAT4", "ROSZMAN")
CHANGES = {"f * 1e-8": (1e-8, 1.0), "f * 1e8": (1e8, 1.0), "x[0] * 1e-3": (1.0, 1e-3), "x[0] * 1e3": (1.0, 1e3)}


@dataclass(frozen=True)
class Task:
    name: str
    suite: str
    half: str
    value_and_grad: Callable
    x0: np.ndarray
    bounds: fits.Bounds
    family: str | None = None
    convex: bool = False  # Known to be convex.
    lowest: Callable[[np.ndarray], float] | None = None  # Its own referee, if it has one.

    def value(self, x: np.ndarray) -> float:
        return float(self.value_and_grad(x)[0])

    def clip(self, x: np.ndarray) -> np.ndarray:
        return x if self.bounds is None else np.clip(x, *self.bounds)

    def transformed(self, factor: float, unit: np.ndarray, origin: np.ndarray | float = 0.0) -> Task:
        """The task of minimising `factor * f(origin + unit * z)` over z."""

        def value_and_grad(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, grad = self.value_and_grad(self.clip(origin + unit * z))
            return factor * np.asarray(value), factor * unit * np.asarray(grad)

        bounds = self.bounds and tuple((bound - origin) / unit for bound in self.bounds)
        return replace(self, value_and_grad=value_and_grad, x0=(self.x0 - origin) / unit, bounds=bounds)


def load(suites: list[str], dtype: str) -> dict[str, Task]:
    tasks = []
    if "generated" in suites:
        for g in generated.load():
            x0, bounds = g.x0.astype(dtype), g.bounds and tuple(b.astype(dtype) for b in g.bounds)
            tasks.append(Task(g.name, "generated", g.half, g.value_and_grad, x0, bounds, g.family, g.convex, g.lowest))
    if "cutest" in suites:
        for p in cutest_problems.load(dtype=dtype):
            bounds = (p.lower, p.upper) if p.bounded else None
            tasks.append(Task(p.name, "cutest", p.half, p.value_and_grad, p.x0, bounds))
    if "fits" in suites:
        with jax.enable_x64(dtype == "float64"):  # JAX keeps the dtype to which it first converted the data.
            loaded = fits.load()
        for f in loaded:
            both, bounds = jax.jit(jax.value_and_grad(f.fun)), f.bounds and tuple(b.astype(dtype) for b in f.bounds)
            tasks.append(Task(f.name, "fits", HALVES[f.held_out], both, f.x0.astype(dtype), bounds))
    return {task.name: task for task in tasks}


@functools.partial(jax.jit, donate_argnums=0)
def tell_and_ask(state: jaxlbfgs.State, value: jax.Array, grad: jax.Array) -> tuple[jaxlbfgs.State, jax.Array]:
    """The next point, with `done` appended: one call and one transfer cost more than a small objective does."""
    state = jaxlbfgs.tell(state, value, grad)
    return state, jnp.append(jaxlbfgs.ask(state), state.done)


def start(task: Task, budget: int, method: str = "default", gtol: float | None = None) -> jaxlbfgs.State:
    options = {} if method == "default" else {"method": method}
    with jax.enable_x64(task.x0.dtype == np.float64):  # Float32 runs with x64 off.
        return jaxlbfgs.init(task.x0, bounds=task.bounds, gtol=gtol, max_evaluations=budget, **options)


def solve(task: Task, state: jaxlbfgs.State) -> tuple[np.ndarray, timing.Row]:
    """Through `ask` and `tell`, which compile once for all problems of one size."""
    with jax.enable_x64(task.x0.dtype == np.float64):
        x, done = np.asarray(jaxlbfgs.ask(state)), bool(state.done)
        flat = [] if task.suite != "generated" else None  # A gradient of 1e-5 means nothing in raw units.
        while not done:
            value, grad = task.value_and_grad(x)
            if flat is not None and not any(flat[-1:]):
                flat.append(peers.projected_gradient(x, np.asarray(grad), task.bounds) <= 1e-5)
            state, asked = tell_and_ask(state, value, grad)
            asked = np.asarray(asked)
            x, done = asked[:-1], asked[-1]
        result = state.result()
    status = jaxlbfgs.Status(int(result.status)).name
    row = {"status": status, "converged": bool(result.converged), "evaluations": int(result.evaluations)}
    if row["converged"] and flat and flat[-1]:
        row["cost"] = row["evaluations"] / len(flat)
    return np.asarray(result.params, np.float64), row


def go_on(task: Task, x: np.ndarray) -> np.ndarray:
    """The lowest point found from `x`. Units of 1e-3 |x| scale the problem and keep the first step local."""

    def with_scipy(local: Task) -> np.ndarray:
        options = {"maxcor": 30 if x.size <= 1000 else 10, "ftol": 0, "gtol": 0, "maxfun": CONTINUATION, "maxls": 40}
        bounds = local.bounds and scipy.optimize.Bounds(*local.bounds)
        found = scipy.optimize.minimize(
            local.value_and_grad, local.x0, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return found.x

    def with_ours(local: Task) -> np.ndarray:
        return solve(local, start(local, CONTINUATION, gtol=0.0))[0]

    for minimise in (with_scipy, with_ours) if x.size <= DENSE_SIZE else (with_scipy,):
        unit = 1e-3 * np.where(x == 0, 1, np.abs(x))
        found = task.clip(x + unit * minimise(replace(task, x0=x).transformed(1.0, unit, x)))
        x = found if task.value(found) < task.value(x) else x
    return x


def excess(task: Task, value: float, lowest: float) -> float:
    """`value - lowest`, in the measure that `MATERIAL` limits."""
    size = max(abs(lowest), 0.01 * min(1, task.value(task.x0) - lowest))
    return 0.0 if value <= lowest else float(np.divide(value - lowest, size))


def same_value(task: Task, one: float, other: float, tolerance: float) -> bool:
    return excess(task, np.maximum(one, other), np.minimum(one, other)) <= tolerance


def continued(task: Task, x: np.ndarray, dtype: str) -> float:
    """The value that `go_on` reaches. An earlier continuation from all but the same value stands in for a new one."""
    path, value = CONTINUED / f"{task.name}.jsonl", task.value(x)
    for line in path.read_text().splitlines() if path.exists() else []:
        began, ended = json.loads(line)
        if same_value(task, value, began, 0.1 * MATERIAL[dtype]):
            return ended
    ended = task.value(go_on(task, x))
    CONTINUED.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps([value, ended]), file=file)
    return ended


def judge(task: Task, x: np.ndarray, row: timing.Row, dtype: str) -> timing.Row:
    x = task.clip(x)
    value = task.value(x)
    left = excess(task, value, task.lowest(x) if task.lowest else continued(task, x, dtype))
    return row | {"value": value, "left": left, "material": not left <= MATERIAL[dtype]}


def correct_digits(task: Task, x: np.ndarray) -> float:
    exact = go_on(task, x)
    for _ in range(5):
        steps = np.diag(1e-6 * np.abs(exact))
        columns = [task.value_and_grad(exact + step)[1] - task.value_and_grad(exact - step)[1] for step in steps]
        hessian, grad = steps @ np.transpose(columns) / 2, steps @ task.value_and_grad(exact)[1]
        exact = exact - steps @ np.linalg.lstsq(np.nan_to_num(hessian), np.nan_to_num(grad), rcond=0)[0]
    return float(-np.log10(np.clip(np.abs(x / exact - 1).max(), 1e-11, 1)))


def changed(task: Task, base: timing.Row, change: str, budget: int) -> timing.Row:
    """One solve of the changed task."""
    factor, multiple = CHANGES[change]
    unit = np.ones(task.x0.size)
    unit[0] = 1 / multiple
    other = task.transformed(factor, unit)
    z, row = solve(other, start(other, budget))
    row = judge(task, unit * z, row, "float64")
    same = same_value(task, row["value"], base["value"], MATERIAL["float64"])
    return row | {"change": change, "same value": same, "same verdict": row["converged"] == base["converged"]}


def fingerprint(state: jaxlbfgs.State) -> tuple:
    leaves, structure = jax.tree.flatten(state)
    return structure, *(np.asarray(leaf).tobytes() for leaf in leaves)


def measure(exact: Task, task: Task, methods: list[str], options: argparse.Namespace) -> list[timing.Row]:
    """The rows of `task`, whose float64 version is `exact`."""
    dtype, rows, solved = task.x0.dtype.name, [], {}
    for method in methods:
        state = start(task, options.budget, method)
        if (key := fingerprint(state)) not in solved:  # The default is one of the other methods.
            x, row = solve(task, state)
            solved[key] = x, judge(exact, x, row, dtype)
        x, row = solved[key]
        rows.append({"method": method} | row)
        if (dtype, method) != ("float64", "default"):
            continue
        if "nist" in options.tables and task.name.startswith(NIST):
            rows[-1]["digits"] = correct_digits(task, x)
        if "invariance" in options.tables and task.x0.size <= options.invariance_size:
            rows += [{"method": method} | changed(task, row, change, options.budget) for change in CHANGES]
    about = {"problem": task.name, "size": task.x0.size, "bounded": task.bounds is not None, "dtype": dtype}
    about |= {"suite": task.suite, "family": task.family, "half": task.half, "convex": task.convex}
    return [about | row for row in rows]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    timing.add_choice(parser, "--suites", ["generated", "cutest", "fits"])
    timing.add_choice(parser, "--halves", HALVES)
    timing.add_choice(parser, "--dtypes", MATERIAL)
    timing.add_choice(parser, "--methods", METHOD_SIZES)
    timing.add_choice(parser, "--tables", stopping_tables.TABLES, ["wrong", "families", "verdicts"])
    parser.add_argument("--families", nargs="+", help="only the generated problems of these families")
    parser.add_argument("--problems", nargs="+", help="only the problems of these names")
    parser.add_argument("--output", type=Path, default=timing.RESULTS / "stopping.json")
    parser.add_argument("--baseline", type=Path, help="the output of another run, to compare with")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--quiet", action="store_true", help="print the tables only")
    add_number = functools.partial(parser.add_argument, type=int)
    add_number("--sizes", nargs="+", help="only the problems of these sizes")
    add_number("--min-size", default=1)
    add_number("--max-size", default=cutest_problems.MAX_SIZE)
    add_number("--invariance-size", default=10, help="the largest problems to solve in other units")
    add_number("--budget", default=10_000, help="evaluations for each solve")
    return parser.parse_args()


def wanted(task: Task, options: argparse.Namespace) -> bool:
    size = task.x0.size
    filters = [(task.half, options.halves), (task.family, options.families), (task.name, options.problems)]
    listed = all(names is None or name in names for name, names in [*filters, (size, options.sizes)])
    return listed and options.min_size <= size <= options.max_size


def main() -> None:
    options = parse()
    timing.configure(cache=True)
    np.seterr(all="ignore")
    baseline = json.loads(options.baseline.read_text()) if options.baseline else []
    rows = json.loads(options.output.read_text()) if options.resume else []
    finished = {stopping_tables.run_of(row) for row in rows}
    tasks = {dtype: load(options.suites, dtype) for dtype in {"float64", *options.dtypes}}
    chosen = sorted((task for task in tasks["float64"].values() if wanted(task, options)), key=lambda t: t.x0.size)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for size, same_size in itertools.groupby(chosen, lambda t: t.x0.size):
        methods = [method for method in options.methods if size <= METHOD_SIZES[method]]
        for exact, dtype in itertools.product(same_size, options.dtypes):
            due = [method for method in methods if (exact.name, dtype, method) not in finished]
            rows += (found := measure(exact, tasks[dtype][exact.name], due, options))
            if found and not options.quiet:
                ends = [
                    f"{r.get('change', r['method'])}:{r['status']}:{r['evaluations']}:{r['left']:.0e}" for r in found
                ]
                print(exact.name, size, dtype, *ends, flush=True)
        options.output.write_text(json.dumps(rows))
        if "cutest" in options.suites:  # Hundreds of live programs would exhaust the process's memory mappings.
            jax.clear_caches()
    stopping_tables.summarise(rows, baseline, options.tables)


if __name__ == "__main__":
    main()
