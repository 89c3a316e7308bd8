"""Draw the time per iteration that `benchmarks.speed` saved under this version of JAX."""

import argparse
import itertools
import json

import jax
import matplotlib.pyplot as plt

from benchmarks import native, objectives, peers, timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objective", choices=list(objectives.OBJECTIVES), default="rosenbrock")
    parser.add_argument("--output", default=timing.results_path("speed", "png"))
    options = parser.parse_args()
    rows = json.loads(timing.results_path("speed").read_text())
    figure, panels = plt.subplots(2, 2, figsize=(9, 7), sharex=True, sharey=True, layout="constrained")
    cases = itertools.product(timing.DTYPES, ["free", "bounded"])
    for panel, (dtype, box) in zip(panels.flat, cases, strict=True):
        for colour, solver in enumerate([peers.OURS, *peers.PEERS, native.NAME]):
            wanted = {"objective": options.objective, "dtype": dtype, "box": box, "solver": solver}
            points = sorted((r["n"], r["us/iter"]) for r in rows if wanted.items() <= r.items() and r["us/iter"])
            if points:
                width = 2.5 if solver == peers.OURS else 1.2
                panel.loglog(*zip(*points, strict=True), ".-", color=f"C{colour}", lw=width, label=solver)
        panel.set_title(f"{box}, {dtype}")
        panel.grid(alpha=0.3)
    panels[0, 0].legend()
    figure.suptitle(f"{options.objective}, memory 10, JAX {jax.__version__}")
    figure.supxlabel("unknowns")
    figure.supylabel("microseconds per iteration")
    figure.savefig(options.output, dpi=110)
    print(options.output)


if __name__ == "__main__":
    main()
