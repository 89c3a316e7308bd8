"""Pictures of solves. Needs Matplotlib: `pip install "jaxlbfgs[plot]"`.

Each function draws on the axes given, or on a new figure, and returns the axes. None calls `show`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._method.state import Trace
from jaxlbfgs._method.status import Status
from jaxlbfgs._multistart.found import Found
from jaxlbfgs._problem.options import read_bounds
from jaxlbfgs._problem.result import Result
from jaxlbfgs._run import run
from jaxlbfgs._vectors.layout import Layout, PyTree
from jaxlbfgs._vectors.leaves import for_each_leaf, split_params

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import BoundaryNorm, ListedColormap
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError('jaxlbfgs.plot needs Matplotlib. Install it with: pip install "jaxlbfgs[plot]"') from error

__all__ = ["convergence", "multistart", "path"]

GRID = 160  # points along each side of a contour plot
LEVELS = 16
MOST_MINIMA = 12  # bars in a multi-start summary


def _two_axes(axes: Sequence[Axes] | None) -> tuple[Axes, Axes]:
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")[1]
    if np.shape(axes) != (2,):  # type: ignore[arg-type]
        raise ValueError("axes must be a pair of Matplotlib axes, such as plt.subplots(1, 2)[1].")
    return axes[0], axes[1]


def convergence(
    results: Result | Sequence[Result] | Mapping[str, Result],
    *,
    against: str = "evaluations",
    optimum: float | None = None,
    axes: Sequence[Axes] | None = None,
) -> tuple[Axes, Axes]:
    """The value above the optimum, and the norm of the projected gradient, on logarithmic scales.

    Args:
        results: A result, a list of them, or a dict whose keys are the labels. Each needs a `trace=`. A batch
            from `vmap` is drawn as a bundle of curves in one colour.
        against: "evaluations" or "iterations".
        optimum: The least value, if known. By default, the lowest that any of the results reached.
        axes: Two axes to draw on.
    """
    if against not in ("evaluations", "iterations"):
        raise ValueError(f'against must be "evaluations" or "iterations", not {against!r}.')
    if not isinstance(results, Mapping):
        listed = results if isinstance(results, Sequence) else [results]
        results = {f"solve {i}": result for i, result in enumerate(listed)}
    traces = {label: _trace(label, result) for label, result in results.items()}
    values = [np.ravel(v) for label in results for v in (results[label].value, traces[label].value)]
    lowest = np.fmin.reduce(np.concatenate([[np.inf], *values])) if optimum is None else optimum

    left, right = _two_axes(axes)
    for (label, trace), result in zip(traces.items(), results.values(), strict=True):
        first = np.ravel(result.state.problem.first_iteration)
        x = trace.evaluations if against == "evaluations" else first + 1 + np.arange(len(trace.value))[:, None]
        style = {"color": f"C{len({line.get_color() for line in left.lines})}", "alpha": max(first.size**-0.4, 0.1)}
        for ax, y in ((left, np.asarray(trace.value) - lowest), (right, np.asarray(trace.gradient_norm))):
            lines = ax.plot(x, np.where(y > 0, y, np.nan), marker="." if np.isfinite(y).sum() < 30 else "", **style)
            lines[0].set_label(str(label))
    left.set(ylabel=f"value above {'the lowest' if optimum is None else 'the optimum'}, {lowest:.6g}")
    right.set(ylabel="max-norm of the projected gradient")
    for ax in (left, right):
        ax.set(xlabel=against, yscale="log")
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        ax.grid(alpha=0.3)
    if len(traces) > 1:
        for handle in right.legend().legend_handles:
            handle.set_alpha(1)  # type: ignore[union-attr]
    return left, right


def _trace(label: str, result: Result) -> Trace:
    """A result's trace on the host, with a row for each iteration and a column for each solve."""
    if not isinstance(result, Result):
        raise TypeError(f"results must hold results of run, but {label!r} is a {type(result).__name__}.")
    if result.trace is None:
        raise ValueError(f"{label!r} has no trace to draw. Record one, for instance with run(..., trace=1000).")
    return Trace(*(np.asarray(column).reshape(-1, column.shape[-1]).T for column in result.trace))  # type: ignore[arg-type]


def path(
    fun: Callable[..., Any],
    params: PyTree,
    args: Any = (),
    *,
    extent: tuple[float, float, float, float] | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Solve a problem in two unknowns, and draw the iterates over the contours of the objective.

    Args:
        fun, params, args, **options: As for `run`. `params` is any pytree of two real numbers, or one complex.
        extent: `(left, right, bottom, top)`. By default the path, with a margin.
        ax: The axes to draw on.
    """
    layout, leaves, carried = split_params(params, fixed=(fixed := options.get("fixed")))
    if layout.size != 2:
        raise ValueError(f"path draws problems in two unknowns, but params has {layout.size}. Try convergence.")
    if "callback" in options:
        raise TypeError("path collects the iterates with a callback of its own, so it cannot take one.")
    iterates: list[PyTree] = []
    result = run(fun, params, args, callback=lambda now: iterates.append(now.params), **options)
    lower, upper = _corners(options.get("bounds") or (None, None), layout)
    start = np.clip(_point(leaves, layout), lower, upper)
    points = np.array([start, *(_point(split_params(iterate, fixed=fixed)[1], layout) for iterate in iterates)])

    if extent is None:
        spans = np.ptp(points, axis=0)
        margin = 0.2 * np.where(spans > 0, spans, spans.max() or 1)
        extent = tuple(np.stack([points.min(axis=0) - margin, points.max(axis=0) + margin], axis=1).ravel())
    # The objective is not evaluated outside the bounds, which leaves that part of the picture blank.
    across, up = np.linspace(np.clip(extent[::2], lower, upper), np.clip(extent[1::2], lower, upper), GRID).T

    def height(point: jax.Array) -> jax.Array:
        x = layout.shapes.unravel(point.astype(layout.dtype))
        output = fun(layout.merge(layout.unpack(x), carried), *(args if isinstance(args, tuple) else (args,)))
        return jnp.reshape(jax.tree.leaves(output)[0], ()) + result.state.problem.box.penalty(x)

    grid = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    heights = np.asarray(jax.lax.map(height, grid, batch_size=GRID), float).reshape(GRID, GRID)

    ax = ax or plt.subplots(figsize=(6.4, 4.8), layout="constrained")[1]
    _contours(ax, across, up, heights)
    for draw, ends in zip((ax.axvline, ax.axhline), zip(lower, upper, strict=True), strict=True):
        for end in filter(np.isfinite, ends):
            draw(end, color="black", linestyle="--", linewidth=1)
    ax.plot(*points.T, ".-", color="C3", linewidth=1, label=f"{len(iterates)} iterations")
    ax.plot(*points[0], "o", color="white", markeredgecolor="black", label="start")
    ax.plot(*points[-1], "*", color="gold", markeredgecolor="black", markersize=14, label="end")
    names = _names(layout)
    ax.set(xlim=extent[:2], ylim=extent[2:], xlabel=names[0], ylabel=names[1])
    ax.set_title(f"{Status(int(result.status)).name}, value {float(result.value):.6g}")
    ax.legend()
    return ax


def _point(leaves: Sequence[Any], layout: Layout) -> np.ndarray:
    """The two unknowns, from a value for each leaf."""
    full = [np.broadcast_to(value, leaf.shape) for leaf, value in zip(layout.leaves, leaves, strict=True)]
    return np.asarray(layout.pack(full).ravel(), float)


def _corners(bounds: Any, layout: Layout) -> list[np.ndarray]:
    sides = zip(read_bounds(bounds, layout), (-np.inf, np.inf), strict=True)
    unbounded = layout.leaves[0].is_complex
    return [
        np.full(2, missing) if side is None or unbounded else _point(for_each_leaf(side, layout), layout)
        for side, missing in sides
    ]


def _names(layout: Layout) -> list[str]:
    names = [f"params{layout.path(leaf.position)}" for leaf in layout.leaves]
    if len(names) == 2:
        return names
    endings = (".real", ".imag") if layout.leaves[0].is_complex else ("[0]", "[1]")
    return [names[0] + ending for ending in endings]


def _contours(ax: Axes, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> None:
    """Levels at quantiles of the heights, denser towards the bottom, show a valley whatever its scale or sign."""
    finite = heights[np.isfinite(heights)]
    levels = np.unique(np.quantile(finite, np.linspace(0, 1, LEVELS + 1) ** 2)) if finite.size else finite
    if len(levels) > 1:
        colours = ListedColormap(plt.get_cmap("Blues_r")(np.linspace(0.25, 0.95, len(levels) - 1)))
        masked = np.ma.masked_invalid(heights)
        filled = ax.contourf(x, y, masked, levels, cmap=colours, norm=BoundaryNorm(levels, colours.N))
        ax.contour(x, y, masked, levels, colors="white", linewidths=0.4, linestyles="solid")
        ax.figure.colorbar(filled, ax=ax, label="value", format="%.4g")


def multistart(found: Found, *, axes: Sequence[Axes] | None = None) -> tuple[Axes, Axes]:
    """The final value from every start, sorted, and how many starts reached each of the lowest minima.

    Args:
        found: What `jaxlbfgs.multistart` returned.
        axes: Two axes to draw on.
    """
    if not isinstance(found, Found):
        raise TypeError(f"found must be what jaxlbfgs.multistart returns, not a {type(found).__name__}.")
    left, right = _two_axes(axes)
    order = np.argsort(np.asarray(found.all.value))
    value, converged = np.asarray(found.all.value, float)[order], np.asarray(found.all.converged)[order]
    rank, finite = 1 + np.arange(len(value)), np.isfinite(value)
    for chosen, style, label in ((converged, "C0.", "converged"), (finite & ~converged, "C3x", "not converged")):
        if chosen.any():
            left.plot(rank[chosen], value[chosen], style, label=f"{label} ({chosen.sum()})")
    if not finite.all():
        left.plot([], [], " ", label=f"not finite ({(~finite).sum()})")
    left.set(xlabel="starts, sorted by value", ylabel="final value", title=f"{len(value)} starts")
    left.grid(alpha=0.3)
    left.legend()

    minima = found.minima()
    lowest, count = np.asarray(minima.value, float)[:MOST_MINIMA], np.asarray(minima.count)[:MOST_MINIMA]
    right.bar_label(right.barh(range(len(count)), count, color="C0"), padding=3)
    right.set_yticks(range(len(count)), [f"{minimum:.7g}" for minimum in lowest])
    right.margins(x=0.1)
    right.invert_yaxis()
    which = f"The lowest {len(count)} of " if len(minima.count) > len(count) else ""
    title = f"{which}{len(minima.count)} {'minimum' if len(minima.count) == 1 else 'minima'}"
    right.set(xlabel="starts that ended there", ylabel="value", title=title)
    for ax in (left, right):
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return left, right
