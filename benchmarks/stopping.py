"""Whether `converged` can be believed with no tolerance given, on CUTEst and on the realistic fits.

The truth does not use the stopping rule. From each returned point, SciPy's L-BFGS-B goes on in float64
with every tolerance at zero, and then, for up to 32 unknowns, so does our dense BFGS.
With f the value at the returned point, f* the lowest that they
find and f0 the value at the start, all in float64, the solve left a *material* decrease if

    f - f* > t * max(|f*|, 0.01 * min(1, f0 - f*)),    t = 1e-6 in float64 and 1e-3 in float32.

A false success is `converged` with a material decrease left, and a false failure is the reverse. Both are
given as shares of all the problems. The other tables are for float64:

- cost: evaluations under the default rule over those to a projected gradient of 1e-5, where it passes one;
- invariance: the same solves with f, or the unit of the first unknown, multiplied by a constant;
- NIST: correct digits of the worst parameter, against Newton's method from the end of the continuation.

Each problem's rows are kept in `benchmarks/results/stopping.json`, from which `--resume` goes on.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import geometric_mean, median

import jax
import numpy as np
import scipy.optimize

import jaxlbfgs
from benchmarks import cutest_problems, fits, peers, timing

MATERIAL = {"float64": 1e-6, "float32": 1e-3}
HALVES = ["tuning", "held-out"]
CONTINUATION = 500  # evaluations, for each of the two solvers
DENSE_SIZE = 32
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

    def value(self, x: np.ndarray) -> float:
        return float(self.value_and_grad(x)[0])

    def clip(self, x: np.ndarray) -> np.ndarray:
        return x if self.bounds is None else np.clip(x, *self.bounds)

    def transformed(self, factor: float, unit: np.ndarray, origin: np.ndarray | float = 0.0) -> "Task":
        """The task of minimising `factor * f(origin + unit * z)` over z."""

        def value_and_grad(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, grad = self.value_and_grad(self.clip(origin + unit * z))
            return factor * np.asarray(value), factor * unit * np.asarray(grad)

        bounds = self.bounds and tuple((bound - origin) / unit for bound in self.bounds)
        return replace(self, value_and_grad=value_and_grad, x0=(self.x0 - origin) / unit, bounds=bounds)


def load(suites: list[str], dtype: str) -> dict[str, Task]:
    tasks = []
    if "cutest" in suites:
        for p in cutest_problems.load(dtype=dtype):
            bounds = (p.lower, p.upper) if p.bounded else None
            tasks.append(Task(p.name, "CUTEst", p.half, p.value_and_grad, p.x0, bounds))
    if "fits" in suites:
        with jax.enable_x64(dtype == "float64"):  # JAX keeps the dtype to which it first converted the data.
            loaded = fits.load()
        for f in loaded:
            both, bounds = jax.jit(jax.value_and_grad(f.fun)), f.bounds and tuple(b.astype(dtype) for b in f.bounds)
            tasks.append(Task(f.name, "fits", HALVES[f.held_out], both, f.x0.astype(dtype), bounds))
    return {task.name: task for task in tasks}


def solve(task: Task, budget: int, gtol: float | None = None) -> tuple[np.ndarray, timing.Row]:
    """Through `ask` and `tell`, which compile once for all problems of one size. Float32 runs with x64 off."""
    with jax.enable_x64(task.x0.dtype == np.float64):
        state = jaxlbfgs.init(task.x0, bounds=task.bounds, gtol=gtol, max_evaluations=budget)
        flat = []
        while not state.done:
            x = np.asarray(jaxlbfgs.ask(state))
            value, grad = task.value_and_grad(x)
            if not any(flat[-1:]):
                flat.append(peers.projected_gradient(x, np.asarray(grad), task.bounds) <= 1e-5)
            state = jaxlbfgs.tell(state, value, grad, donate=True)
        result = state.result()
    status = jaxlbfgs.Status(int(result.status)).name
    row = {"status": status, "converged": bool(result.converged), "evaluations": int(result.evaluations)}
    if row["converged"] and flat[-1]:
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
        return solve(local, CONTINUATION, gtol=0.0)[0]

    for minimise in (with_scipy, with_ours) if x.size <= DENSE_SIZE else (with_scipy,):
        unit = 1e-3 * np.where(x == 0, 1, np.abs(x))
        found = task.clip(x + unit * minimise(replace(task, x0=x).transformed(1.0, unit, x)))
        x = found if task.value(found) < task.value(x) else x
    return x


def excess(task: Task, value: float, lowest: float) -> float:
    """`value - lowest`, in the measure that `MATERIAL` limits."""
    size = max(abs(lowest), 0.01 * min(1, task.value(task.x0) - lowest))
    return (value - lowest) / size if value > lowest else 0.0


def judge(task: Task, x: np.ndarray, row: timing.Row, dtype: str) -> timing.Row:
    x = task.clip(x)
    value = task.value(x)
    left = excess(task, value, task.value(go_on(task, x)))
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
    """One solve of the changed task. An answer with another value gets a continuation of its own."""
    factor, multiple = CHANGES[change]
    unit = np.ones(task.x0.size)
    unit[0] = 1 / multiple
    z, row = solve(task.transformed(factor, unit), budget)
    value = task.value(task.clip(unit * z))
    same = excess(task, max(value, base["value"]), min(value, base["value"])) <= MATERIAL["float64"]
    row = row | {"material": base["material"]} if same else judge(task, unit * z, row, "float64")
    return row | {"same value": same, "same verdict": row["converged"] == base["converged"]}


def measure(name: str, tasks: dict[str, dict[str, Task]], options: argparse.Namespace) -> list[timing.Row]:
    task, rows = tasks["float64"][name], []
    for dtype in options.dtypes:
        x, row = solve(tasks[dtype][name], options.budget)
        row = judge(task, x, row, dtype)
        rows.append({"run": dtype} | row)
        if dtype != "float64":
            continue
        if "nist" in options.tables and name.startswith(NIST):
            rows[-1]["digits"] = correct_digits(task, x)
        if "invariance" in options.tables and task.x0.size <= options.invariance_size:
            rows += [{"run": change} | changed(task, row, change, options.budget) for change in CHANGES]
    return [{"problem": name, "suite": task.suite, "half": task.half} | row for row in rows]


def verdicts(rows: list[timing.Row]) -> timing.Row:
    def share(converged: bool) -> str:
        count = sum(row["converged"] == row["material"] == converged for row in rows)
        return f"{count} ({count / len(rows):.1%})"

    counts = {"problems": len(rows), "converged": sum(row["converged"] for row in rows)}
    return counts | {"false successes": share(True), "false failures": share(False)}


def summarise(rows: list[timing.Row]) -> None:
    def pick(table: list[timing.Row], *columns: str) -> list[timing.Row]:
        return [{column: row.get(column) for column in ("problem", *columns, "status", "evaluations")} for row in table]

    rates, invariance = [], []
    for suite, dtype, half in itertools.product(["CUTEst", "fits"], MATERIAL, [*HALVES, "both"]):
        if chosen := [r for r in rows if (r["suite"], r["run"]) == (suite, dtype) and half in (r["half"], "both")]:
            rates.append({"suite": suite, "dtype": dtype, "half": half} | verdicts(chosen))
            if costs := [row["cost"] for row in chosen if row.get("cost")]:
                rates[-1] |= {"cost": geometric_mean(costs), "median": median(costs), "over": len(costs)}
    for change in CHANGES:
        if chosen := [row for row in rows if row["run"] == change]:
            same = {column: sum(row[column] for row in chosen) for column in ("same value", "same verdict")}
            invariance.append({"change": change} | verdicts(chosen) | same)
    wrong = pick([row for row in rows if row["converged"] == row["material"]], "run", "half", "left")
    for table in (wrong, pick([row for row in rows if "digits" in row], "digits"), invariance, rates):
        timing.print_table(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    timing.add_choice(parser, "--suites", ["cutest", "fits"])
    timing.add_choice(parser, "--halves", HALVES)
    timing.add_choice(parser, "--dtypes", MATERIAL)
    timing.add_choice(parser, "--tables", ["verdicts", "nist", "invariance"])
    parser.add_argument("--problems", nargs="+", help="only the problems of these names")
    parser.add_argument("--resume", action="store_true")
    add_number = functools.partial(parser.add_argument, type=int)
    add_number("--min-size", default=1)
    add_number("--max-size", default=cutest_problems.MAX_SIZE)
    add_number("--invariance-size", default=10, help="the largest problems to solve in other units")
    add_number("--budget", default=10_000, help="evaluations for each solve")
    options = parser.parse_args()
    timing.configure(cache=True)
    np.seterr(all="ignore")

    tasks = {dtype: load(options.suites, dtype) for dtype in {"float64", *options.dtypes}}
    chosen = [
        task
        for task in tasks["float64"].values()
        if task.half in options.halves
        and options.min_size <= task.x0.size <= options.max_size
        and task.name in (options.problems or [task.name])
    ]
    path = timing.RESULTS / "stopping.json"
    rows = json.loads(path.read_text()) if options.resume else []
    chosen = [task for task in chosen if task.name not in {row["problem"] for row in rows}]
    for _, same_size in itertools.groupby(sorted(chosen, key=lambda t: t.x0.size), lambda t: t.x0.size):
        for task in same_size:
            found = measure(task.name, tasks, options)
            print(
                task.name,
                task.x0.size,
                *(f"{r['status']}:{r['evaluations']}:{r['left']:.0e}" for r in found if "left" in r),
                flush=True,
            )
            rows += found
            path.write_text(json.dumps(rows))
        jax.clear_caches()  # Hundreds of live programs would exhaust the process's memory mappings.
    summarise(rows)


if __name__ == "__main__":
    main()
