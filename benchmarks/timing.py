"""What the benchmark scripts share: their flags, the stopwatch, and the tables."""

import argparse
import json
import math
import time
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
import threadpoolctl

from benchmarks import peers

RESULTS = Path(__file__).parent / "results"
DTYPES = ["float64", "float32"]
RATIO = "speed-up"

Row = dict[str, Any]


def add_choice(parser: argparse.ArgumentParser, flag: str, choices: Iterable[str], default: Iterable[str] = ()) -> None:
    parser.add_argument(flag, nargs="+", choices=list(choices), default=list(default or choices))


def add_sizes(parser: argparse.ArgumentParser, flag: str, default: list[int]) -> None:
    parser.add_argument(flag, nargs="+", type=lambda s: int(float(s)), default=default, help=str(default))


def make_parser(description: str | None, dtypes: bool = True, cache: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add_choice(parser, "--solvers", [peers.OURS, *peers.PEERS])
    if dtypes:
        add_choice(parser, "--dtypes", DTYPES)
    if cache:
        parser.add_argument("--cache", action="store_true", help="reuse compiled programs")
        parser.add_argument("--precompile", action="store_true", help="fill the cache and time nothing")
    return parser


def configure(cache: bool) -> None:
    jax.config.update("jax_enable_x64", True)
    # Handing a program to another thread adds jitter as large as a small solve. It could also deadlock a
    # host callback that runs a JAX program of its own.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # OpenBLAS's spinning threads compete with XLA's, which slows SciPy most.
    threadpoolctl.threadpool_limits(1, "blas")
    if cache:
        jax.config.update("jax_compilation_cache_dir", str(RESULTS / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def use_dtype(dtype: str) -> None:
    """Float32 runs with x64 off, as JAX does by default, so that nothing is promoted."""
    jax.config.update("jax_enable_x64", dtype == "float64")


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    output = jax.block_until_ready(call())
    return time.perf_counter() - start, output


def compiled(solve: Any, *arguments: Any) -> Any:
    """Compile a solver of `peers.build` for these arguments. SciPy compiles its objective in one step."""
    if hasattr(solve, "lower"):
        return solve.lower(*arguments).compile()
    params, _, _, *args = arguments
    solve(params, None, peers.Stop(1), *args)
    return solve


def race(
    calls: dict[Hashable, Callable[[], Any]], patience: float = 0.7, least: int = 1
) -> dict[Any, tuple[float, Any]]:
    """The best time of each call, with its output.

    The calls take turns for five rounds, so that a noisy spell hits them alike. Within a round a call repeats
    for 3 ms. One that has had `least` rounds and used `patience` seconds sits out the rest.
    """
    best = dict.fromkeys(calls, (math.inf, None))
    spent = dict.fromkeys(calls, 0.0)
    for lap in range(5):
        for key, call in calls.items():
            until = min(spent[key] + 0.003, math.inf if lap < least else patience)
            while spent[key] < until:
                seconds, output = timed(call)
                spent[key] += seconds
                best[key] = min(seconds, best[key][0]), output
    return best


def speed_up(times: dict[str, float | None]) -> float | None:
    """The fastest peer's time over ours. A solver that failed has the time None."""
    others = [seconds for name, seconds in times.items() if name in peers.PEERS and seconds]
    return min(others) / times[peers.OURS] if others and times.get(peers.OURS) else None


def print_table(rows: list[Row]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        return "-" if value is None else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.rjust(width) for text, width in zip(line, widths, strict=True)))
    print(flush=True)


def print_ratios(rows: list[Row], column: str = RATIO, label: str = "") -> None:
    ratios = [row[column] for row in rows if row.get(column)]
    if ratios:
        spread = f"geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
        print(f"{label}{column}: {spread}, over {len(ratios)} of {len(rows)} cases")


def results_path(name: str, suffix: str = "json") -> Path:
    RESULTS.mkdir(exist_ok=True)
    return RESULTS / f"{name}-jax-{jax.__version__}.{suffix}"


def report(name: str, rows: list[Row], keys: list[str]) -> None:
    """Print the rows and save them, in place of earlier rows that agree in the columns `keys`."""
    if not rows:
        return
    print_table(rows)
    path = results_path(name)
    earlier = json.loads(path.read_text()) if path.exists() else []
    merged = {tuple(row[key] for key in keys): row for row in earlier + rows}
    path.write_text(json.dumps(list(merged.values()), indent=1))
