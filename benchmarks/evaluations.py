"""Evaluations to solution on CUTEst and on the realistic fits.

Every solver reaches the objective through a referee on the host, which counts the evaluations and decides
when the problem is solved; no solver's own verdict is used. A CUTEst problem is solved at the first point
inside the bounds, no higher than the start, whose projected gradient is at most 1e-5, within 2,000
evaluations. A fit is solved at the first point inside the bounds that reaches its target, within 10,000.
Asking for the same point twice running counts once. Optax and Optimistix take no bounds, so they run on the
free problems only, and our dense methods on those of up to 400 unknowns.

Counts are kept in `benchmarks/results/evaluations/`. The peers' are reused unless `--rerun` names them.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlbfgs
from benchmarks import cutest_problems, fits, peers, timing

DENSE = {f"{peers.OURS}-{method}": {"method": method} for method in ("bfgs", "sr1")}
OUR_OPTIONS = {peers.OURS: {}, f"{peers.OURS}-m10": {"memory": 10}} | DENSE
SOLVERS = [*OUR_OPTIONS, *peers.PEERS]
DENSE_SIZE = 400
HALVES = ["tuning", "held-out"]
FOLDER = timing.RESULTS / "evaluations"
GTOL = 1e-5
# A compiled loop cannot be interrupted. To end one, the referee answers with a value below this target.
GAME_OVER = -1e300

Counts = dict[str, dict[str, int | None]]  # solver -> problem -> evaluations, or None if it was not solved


@dataclass(frozen=True)
class Task:
    name: str
    group: str
    half: str
    value_and_grad: Callable
    x0: np.ndarray
    bounds: fits.Bounds
    budget: int
    target: float | None = None


class Referee:
    """Evaluates one task for one solver."""

    def __init__(self, task: Task) -> None:
        self.task, self.calls, self.evaluations, self.solved = task, 0, 0, False
        self.x, self.answer = None, None
        self.start_value = float(task.value_and_grad(task.x0)[0])

    @property
    def finished(self) -> bool:
        # The limit on calls ends a solver that keeps asking for the same point.
        return self.solved or self.evaluations >= self.task.budget or self.calls >= 3 * self.task.budget

    def __call__(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        x = np.array(x)
        if self.finished:
            return np.asarray(2 * GAME_OVER), np.zeros_like(x)
        self.calls += 1
        if not np.array_equal(x, self.x):
            self.x, self.answer = x, tuple(np.asarray(part) for part in self.task.value_and_grad(x))
            self.evaluations += 1
            self.solved = self._solves(x, *self.answer)
        return self.answer

    def _solves(self, x: np.ndarray, value: np.ndarray, grad: np.ndarray) -> bool:
        bounds = self.task.bounds
        # SciPy and JAXopt can overstep a bound by a rounding error.
        inside = bounds is None or np.allclose(x, np.clip(x, *bounds), rtol=1e-12, atol=1e-12)
        if not (inside and np.isfinite(value) and np.isfinite(x).all()):
            return False
        if self.task.target is not None:
            return bool(value <= self.task.target)
        return bool(value <= self.start_value and peers.projected_gradient(x, grad, bounds) <= GTOL)


class Peer:
    """A peer built around a host callback, so that it compiles once for all problems of one size."""

    def __init__(self, name: str) -> None:
        self.referee: Any = None

        def value_and_grad(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.pure_callback(lambda x: self.referee(x), (jax.ShapeDtypeStruct((), x.dtype), x), x)

        @jax.custom_jvp
        def fun(x: jax.Array) -> jax.Array:
            return value_and_grad(x)[0]

        @fun.defjvp
        def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
            value, grad = value_and_grad(*primals)
            return value, jnp.vdot(grad, tangents[0])

        self.solve = peers.build(name, fun)

    def __call__(self, referee: Referee) -> None:
        self.referee, task = referee, referee.task
        jax.block_until_ready(self.solve(task.x0, task.bounds, peers.Stop(task.budget, 0.0, GAME_OVER)))


def drive_ours(referee: Referee, options: dict[str, Any]) -> None:
    task = referee.task
    limits = {"max_iterations": task.budget, "max_evaluations": 3 * task.budget}
    state = jaxlbfgs.init(task.x0, bounds=task.bounds, gtol=0.0, **limits, **options)
    while not (referee.finished or state.done):
        state = jaxlbfgs.tell(state, *referee(jaxlbfgs.ask(state)), donate=True)


def load(suites: list[str]) -> list[Task]:
    tasks = []
    if "cutest" in suites:
        for p in cutest_problems.load():
            group, bounds = ("CUTEst bounded", (p.lower, p.upper)) if p.bounded else ("CUTEst free", None)
            tasks.append(Task(p.name, group, p.half, p.value_and_grad, p.x0, bounds, 2000))
    if "fits" in suites:
        for f in fits.load():
            both = jax.jit(jax.value_and_grad(f.fun))
            tasks.append(Task(f.name, "fits", HALVES[f.held_out], both, f.x0, f.bounds, 10_000, f.target))
    return tasks


def takes(solver: str, task: Task) -> bool:
    if solver in DENSE:
        return task.x0.size <= DENSE_SIZE
    return task.bounds is None or solver in OUR_OPTIONS or solver in peers.TAKE_BOUNDS


def count(tasks: list[Task], solvers: list[str], rerun: list[str]) -> Counts:
    FOLDER.mkdir(parents=True, exist_ok=True)
    paths = {solver: FOLDER / f"{solver}.json" for solver in solvers}
    counts = {solver: json.loads(path.read_text()) if path.exists() else {} for solver, path in paths.items()}
    drivers = {solver: Peer(solver) for solver in peers.PEERS}
    drivers |= {solver: functools.partial(drive_ours, options=options) for solver, options in OUR_OPTIONS.items()}
    for _, same_size in itertools.groupby(sorted(tasks, key=lambda t: t.x0.size), lambda t: t.x0.size):
        for task in same_size:
            due = [s for s in solvers if takes(s, task) and (s in rerun or task.name not in counts[s])]
            for solver in due:
                referee = Referee(task)
                drivers[solver](referee)
                counts[solver][task.name] = referee.evaluations if referee.solved else None
                paths[solver].write_text(json.dumps(counts[solver]))
            if due:
                print(task.name, task.x0.size, *(f"{s}={counts[s][task.name]}" for s in due), flush=True)
        # Hundreds of live programs would exhaust the process's memory mappings.
        jax.clear_caches()
    return counts


def summary(tasks: list[Task], counts: Counts) -> list[timing.Row]:
    """Failures, and evaluations over SciPy's on the problems that both solve."""
    rows = []
    sets = {g: [t for t in tasks if t.group.startswith(g)] for g in ("CUTEst", "CUTEst free", "CUTEst bounded", "fits")}
    sets["CUTEst small"] = [task for task in sets["CUTEst"] if task.x0.size <= DENSE_SIZE]
    for group, half, solver in itertools.product(sets, [*HALVES, "both"], counts):
        chosen = [task for task in sets[group] if half in (task.half, "both")]
        if not chosen or not all(takes(solver, task) for task in chosen):
            continue
        pairs = [(counts[solver][task.name], counts["scipy"][task.name]) for task in chosen]
        ratios = [own / scipy for own, scipy in pairs if own and scipy]
        row = {"set": group, "half": half, "solver": solver, "problems": len(chosen)}
        row |= {"failures": sum(own is None for own, _ in pairs), "both solve": len(ratios)}
        if ratios:
            row |= {"geometric mean": geometric_mean(ratios), "worst": max(ratios)}
        rows.append(row)
    return rows


def draw_profiles(tasks: list[Task], counts: Counts) -> None:
    """Dolan-More profiles: the share of problems solved within a factor of the fewest evaluations."""
    groups = sorted({task.group for task in tasks})
    figure, panels = plt.subplots(
        2, len(groups), figsize=(4 * len(groups), 6.5), sharey=True, squeeze=False, layout="constrained"
    )
    factors = np.geomspace(1, 32, 400)
    for panel, (half, group) in zip(panels.flat, itertools.product(HALVES, groups), strict=True):
        chosen = [task for task in tasks if (task.half, task.group) == (half, group)]
        solvers = [solver for solver in counts if all(takes(solver, task) for task in chosen)]
        table = np.array([[counts[s][task.name] or np.inf for task in chosen] for s in solvers])
        for solver, row in zip(solvers, table if chosen else [], strict=False):
            within = np.isfinite(row) & (row <= factors[:, None] * table.min(0))
            panel.plot(factors, within.mean(1), label=solver, color=f"C{SOLVERS.index(solver)}")
        panel.set_xscale("log", base=2)
        panel.set(title=f"{group}, {half} ({len(chosen)})", ylim=(0, 1.02))
        if chosen:
            panel.legend(loc="lower right")
    figure.supxlabel("evaluations, over the fewest that any solver took")
    figure.supylabel("share of problems solved")
    figure.savefig(timing.RESULTS / "profiles.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    timing.add_choice(parser, "--suites", ["cutest", "fits"])
    timing.add_choice(parser, "--halves", HALVES)
    timing.add_choice(parser, "--solvers", SOLVERS)
    parser.add_argument("--rerun", nargs="*", choices=SOLVERS, default=list(OUR_OPTIONS))
    parser.add_argument("--problems", nargs="+", help="only the problems of these names")
    parser.add_argument("--max-size", type=int, default=cutest_problems.MAX_SIZE)
    options = parser.parse_args()
    timing.configure(cache=True)
    tasks = [
        task
        for task in load(options.suites)
        if task.half in options.halves
        and task.x0.size <= options.max_size
        and task.name in (options.problems or [task.name])
    ]
    counts = count(tasks, [s for s in SOLVERS if s in (*options.solvers, "scipy")], options.rerun)
    each_fit = [
        {"fit": t.name, "half": t.half} | {s: counts[s][t.name] or "failed" for s in counts if takes(s, t)}
        for t in tasks
        if t.group == "fits"
    ]
    timing.print_table(each_fit)
    timing.print_table(summary(tasks, counts))
    draw_profiles(tasks, counts)


if __name__ == "__main__":
    main()
