"""The gradient of an outer loss through a solve, in n hyperparameters, at equal accuracy.

Times are for the solve and its derivative together, under `jit`, in float64, with 10 pairs for every solver.
Each solver gets the loosest `gtol` that brings its gradient within --accuracy of a reference, relatively, in the
2-norm. The peers then also get the loosest tolerance for conjugate gradients, and up to n = 1,000 a Cholesky
factorisation in its place if that is faster. Tolerances lie on a grid of half decades.

--precompile finds the tolerances and times nothing; --cache reuses the tolerances that are known.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import lineax
import numpy as np
import optimistix
from jax import Array

from benchmarks import peers, timing

MEMORY = 10
MOST_DENSE = 1_000
LEVELS = range(2, 25)  # Level k is a tolerance of 10^(-k/2).


class Case(NamedTuple):
    fun: Callable[[Array, Array, Any], Array]  # of the unknowns, the logarithms of the weights, and the data
    truth: np.ndarray  # The outer loss is the squared distance from it.
    log_weights: np.ndarray
    data: Any


def denoising(n: int, rng: np.random.RandomState) -> Case:
    """A step signal under a smoothed total variation, with a weight for each difference."""

    def fun(x: Array, log_weights: Array, noisy: Array) -> Array:
        return jnp.sum((x - noisy) ** 2) / 2 + jnp.exp(log_weights) @ jnp.sqrt(jnp.diff(x) ** 2 + 0.1**2)

    truth = rng.randn(n // 20 + 1)[np.arange(n) // 20]
    return Case(fun, truth, np.full(n - 1, np.log(0.5)), truth + 0.3 * rng.randn(n))


def deblurring(n: int, rng: np.random.RandomState) -> Case:
    """A quadratic that costs next to nothing, with a ridge weight for each unknown."""

    def blur(x: Array) -> Array:
        return x / 2 + (jnp.roll(x, 1) + jnp.roll(x, -1)) / 4

    def fun(x: Array, log_weights: Array, blurred: Array) -> Array:
        return jnp.sum((blur(x) - blurred) ** 2) / 2 + jnp.exp(log_weights) @ x**2 / 2

    truth = rng.randn(n)
    return Case(fun, truth, np.log(0.01) + rng.randn(n), blur(truth) + 0.1 * rng.randn(n))


def logistic(n: int, rng: np.random.RandomState) -> Case:
    """n samples, each with four of n features whose scales vary, and a ridge weight for each feature."""

    def fun(x: Array, log_weights: Array, samples: tuple[Array, Array]) -> Array:
        features, signed = samples
        return jnp.sum(jnp.logaddexp(0, -(signed * x[features]).sum(0))) + jnp.exp(log_weights) @ x**2 / 2

    truth, features = rng.randn(n), rng.randint(n, size=(4, n), dtype=np.int32)
    values = rng.randn(4, n) * np.exp(0.5 * rng.randn(n))[features]
    labels = np.sign((values * truth[features]).sum(0) + rng.logistic(size=n))
    return Case(fun, truth, np.full(n, np.log(0.1)), (features, values * labels))


CASES = {make.__name__: make for make in (denoising, deblurring, logistic)}


def minimiser(name: str, linear: str, fun: Callable, x0: Array, t: Array, data: Any, gtol: Array, tol: Array) -> Array:
    stop = peers.Stop(500, gtol)
    if name == "optimistix":
        cg = lineax.CG(rtol=0, atol=tol, stabilise_every=None)
        return optimistix.minimise(
            lambda x, args: fun(x, *args),
            peers._Optimistix(rtol=0, atol=0, history_length=MEMORY),
            x0,
            (t, data),
            options={"stop": stop},
            max_steps=None,
            throw=False,
            adjoint=optimistix.ImplicitAdjoint(cg if linear == "cg" else lineax.Cholesky()),
            tags=frozenset({lineax.positive_semidefinite_tag}),
        ).value

    def solve(x0: Array, t: Array) -> Array:
        return peers.build(name, fun, MEMORY)(x0, None, stop, (t, data)).params

    if name == "jaxopt":  # This is how its own `run` gets a derivative.
        cg = functools.partial(jaxopt.linear_solve.solve_cg, tol=tol)
        chosen = cg if linear == "cg" else jaxopt.linear_solve.solve_cholesky
        solve = jaxopt.implicit_diff.custom_root(lambda x, t: jax.grad(fun)(x, t, data), solve=chosen)(solve)
    return solve(x0, t)


def outer_gradient(name: str, linear: str, case: Case) -> Callable[[int, int], Array]:
    """A compiled function of the levels of the two tolerances."""

    def loss(t: Array, truth: Array, data: Any, gtol: Array, tol: Array) -> Array:
        return jnp.sum((minimiser(name, linear, case.fun, jnp.zeros_like(truth), t, data, gtol, tol) - truth) ** 2) / 2

    inputs = jax.device_put((case.log_weights, case.truth, case.data))
    tolerances = {level: jnp.asarray(np.float64(10 ** (-level / 2))) for level in LEVELS}
    program = jax.jit(jax.grad(loss)).lower(*inputs, *[tolerances[LEVELS[0]]] * 2).compile()
    return lambda first, second: program(*inputs, tolerances[first], tolerances[second])


@functools.partial(jax.jit, static_argnums=0)
def reference(fun: Callable, truth: Array, t: Array, data: Any) -> Array:
    """The implicit function theorem written out, with tight tolerances."""
    x = peers.build(peers.OURS, fun)(jnp.zeros_like(truth), None, peers.Stop(2_000, 1e-9), (t, data)).params
    hessian = jax.linearize(lambda x: jax.grad(fun)(x, t, data), x)[1]
    u = jax.scipy.sparse.linalg.cg(hessian, truth - x, tol=1e-10)[0]
    return jax.grad(lambda t: jax.grad(fun)(x, t, data) @ u)(t)


def loosest(error: Callable[[int], float], accuracy: float, level: int) -> int | None:
    """The first level that is accurate enough, searched from `level`. None if a tighter one changes nothing."""
    while not error(level) <= accuracy:
        if level + 1 not in LEVELS or error(level + 1) == error(level):
            return None
        level += 1
    while level - 1 in LEVELS and error(level - 1) <= accuracy:
        level -= 1
    return level


def tune(error: Callable[[int, int], float], accuracy: float, has_second: bool, guess: list[int]) -> list[int] | None:
    tight = min(guess[1] + 2, LEVELS[-1])
    first = loosest(lambda level: error(level, tight), accuracy, guess[0])
    if first is None or not has_second:
        return first and [first, guess[1]]
    return [first, loosest(lambda level: error(first, level), accuracy, guess[1]) or tight]


def tolerances_path() -> Path:
    return timing.results_path("derivative-tolerances")


def measure(kind: str, n: int, options: Any, levels: dict[str, list[int] | None]) -> timing.Row:
    case = CASES[kind](n, np.random.RandomState(0))
    exact = np.asarray(reference(case.fun, case.truth, case.log_weights, case.data))
    peer_solvers = ["cg", "cholesky"] if n <= MOST_DENSE else ["cg"]

    def error_of(gradient: Array) -> float:
        return float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact))

    calls = {}
    for name in [name for name in (peers.OURS, "optimistix", "jaxopt") if name in options.solvers]:
        for linear in ["own"] if name == peers.OURS else peer_solvers:
            gradient, key = outer_gradient(name, linear, case), f"{kind} {name} {linear} {options.accuracy}"
            if f"{key} {n}" not in levels:
                error = functools.cache(lambda *pair, gradient=gradient: error_of(gradient(*pair)))
                guess = levels.get(key) or [round(-2 * np.log10(options.accuracy))] * 2
                levels[key] = levels[f"{key} {n}"] = tune(error, options.accuracy, linear == "cg", guess)
                tolerances_path().write_text(json.dumps(levels))
            if chosen := levels[f"{key} {n}"]:
                calls[name, linear] = functools.partial(gradient, *chosen)
    if options.precompile:
        return {}

    row, times = {"problem": kind, "n": n}, {}
    for (name, linear), (seconds, gradient) in timing.race(calls).items():
        if error_of(gradient) <= options.accuracy and seconds < times.get(name, np.inf):
            times[name] = seconds
            row[f"{name} ms"], row[f"{name} error"] = 1e3 * seconds, f"{error_of(gradient):.0e} ({linear})"
    return row | {timing.RATIO: timing.speed_up(times)}


def main() -> None:
    parser = timing.make_parser(__doc__, dtypes=False)
    timing.add_choice(parser, "--problems", CASES)
    timing.add_sizes(parser, "--sizes", [100, 10_000, 1_000_000])
    parser.add_argument("--accuracy", type=float, default=1e-5)
    options = parser.parse_args()
    cache = options.cache or options.precompile
    timing.configure(cache)
    levels = json.loads(tolerances_path().read_text()) if cache and tolerances_path().exists() else {}
    rows = list(filter(None, (measure(kind, n, options, levels) for n in options.sizes for kind in options.problems)))
    timing.report("derivatives", rows, ["problem", "n"])
    timing.print_ratios(rows)


if __name__ == "__main__":
    main()
