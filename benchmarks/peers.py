"""One way to call jaxlbfgs and each of its peers.

`build(name, fun, memory)` returns `solve(params, bounds, stop, args=())`. Every solver gets the same stopping
test, passed as data so that one compiled program serves any cap or tolerance. The JAX solvers have their
whole loop under `jit`; SciPy calls a jitted value and gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxlbfgs

OURS = "jaxlbfgs"
PEERS = ["scipy", "optax", "optimistix", "jaxopt"]
TAKE_BOUNDS = [OURS, "scipy", "jaxopt"]
UNLIMITED = 10**9


class Stop(NamedTuple):
    """Stop at the cap, at a projected gradient of max-norm `gtol`, or at a value of `target`."""

    max_iterations: Any
    gtol: Any = None
    target: Any = None

    def reached(self, iterations: Any, value: Any, gradient_norm: Any) -> Any:
        done = (iterations >= self.max_iterations) | jnp.isnan(value)
        if self.gtol is not None:
            done |= gradient_norm <= self.gtol
        if self.target is not None:
            done |= value <= self.target
        return done


class Outcome(NamedTuple):
    params: Any
    iterations: Any
    evaluations: Any


def build(name: str, fun: Callable, memory: int | None = 10) -> Any:
    """Bind a solver to `fun(params, *args)`. Only jaxlbfgs takes `memory=None`, which is its default."""
    if name == "scipy":
        return partial(_scipy, jax.jit(jax.value_and_grad(fun)), memory)
    loop = {OURS: _jaxlbfgs, "optax": _optax, "optimistix": _optimistix, "jaxopt": _jaxopt}[name]
    return jax.jit(lambda params, bounds, stop, args=(): loop(lambda x: fun(x, *args), memory, params, bounds, stop))


def applicable(names: list[str], bounded: bool) -> list[str]:
    return [name for name in names if not bounded or name in TAKE_BOUNDS]


def projected_gradient(x: np.ndarray, grad: np.ndarray, bounds: Any) -> np.ndarray:
    """SciPy's measure of stationarity, on the host, along the last axis."""
    if bounds is not None:
        grad = np.clip(grad, x - bounds[1], x - bounds[0])
    return np.abs(grad).max(-1)


def _max_norm(tree: Any) -> jax.Array:
    return optax.tree.norm(tree, ord="inf")


def _jaxlbfgs(fun: Callable, memory: int | None, params: Any, bounds: Any, stop: Stop) -> Outcome:
    result = jaxlbfgs.run(fun, params, bounds=bounds, memory=memory, max_evaluations=UNLIMITED, **stop._asdict())
    return Outcome(result.params, result.iterations, result.evaluations)


def flatten(fun: Callable, params: Any) -> tuple[Callable, jax.Array]:
    """The objective and the start as SciPy needs them, with the pytree rebuilt inside the objective."""
    x0, unravel = ravel_pytree(params)
    return lambda x, *args: fun(unravel(x), *args), x0


def _scipy(value_and_grad: Callable, memory: int, x0: Any, bounds: Any, stop: Stop, args: tuple = ()) -> Outcome:
    def fun(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = value_and_grad(x.astype(x0.dtype, copy=False), *args)
        return float(value), np.asarray(grad, np.float64)

    def stop_at_target(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        if intermediate_result.fun <= stop.target:
            raise StopIteration

    limits = {"maxiter": int(stop.max_iterations), "maxfun": UNLIMITED}
    result = scipy.optimize.minimize(
        fun,
        np.asarray(x0, np.float64),
        jac=True,
        method="L-BFGS-B",
        bounds=bounds and scipy.optimize.Bounds(*(np.asarray(side, np.float64) for side in bounds)),
        callback=None if stop.target is None else stop_at_target,
        options={"maxcor": memory, "ftol": 0, "gtol": stop.gtol or 0, **limits},
    )
    return Outcome(result.x, result.nit, result.nfev)


def _optax(fun: Callable, memory: int, params: Any, bounds: None, stop: Stop) -> Outcome:
    solver, value_and_grad = optax.lbfgs(memory_size=memory), optax.value_and_grad_from_state(fun)

    def unfinished(carry: tuple) -> jax.Array:
        count, value, grad = (optax.tree.get(carry[1], key) for key in ("count", "value", "grad"))
        return (count == 0) | ~stop.reached(count, value, _max_norm(grad))

    def iterate(carry: tuple) -> tuple:
        params, state, evaluations = carry
        value, grad = value_and_grad(params, state=state)
        updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=fun)
        evaluations += optax.tree.get(state, "num_linesearch_steps")
        return optax.apply_updates(params, updates), state, evaluations

    params, state, evaluations = jax.lax.while_loop(unfinished, iterate, (params, solver.init(params), 1))
    return Outcome(params, optax.tree.get(state, "count"), evaluations)


class _Optimistix(optimistix.LBFGS):
    """Its own test looks at the changes in x and f, so the common one replaces it."""

    def terminate(self, fn: Any, y: Any, args: Any, options: dict, state: Any, tags: Any) -> tuple:
        done = options["stop"].reached(state.num_accepted_steps - 1, state.f_info.f, _max_norm(state.f_info.grad))
        # Its backtracking has no limit of its own.
        return ~state.first_step & (done | (state.search_state.step_size < 1e-30)), state.result


def _optimistix(fun: Callable, memory: int, params: Any, bounds: None, stop: Stop) -> Outcome:
    solver = _Optimistix(rtol=0, atol=0, history_length=memory)
    solution = optimistix.minimise(
        lambda x, _: fun(x), solver, params, options={"stop": stop}, max_steps=None, throw=False
    )
    return Outcome(solution.value, solution.state.num_accepted_steps - 1, solution.stats["num_steps"])


def _jaxopt(fun: Callable, memory: int, params: Any, bounds: Any, stop: Stop) -> Outcome:
    # Trying the unit step first and, without bounds, allowing longer ones takes fewer evaluations and
    # fails less often than JAXopt's defaults.
    options = {"history_size": memory, "linesearch_init": "max"}
    if bounds is None:
        search = jaxopt.ZoomLineSearch(lambda x: (fun(x), None), has_aux=True, maxiter=30)
        solver, box = jaxopt.LBFGS(fun, linesearch=search, **options), ()
    else:
        solver, box = jaxopt.LBFGSB(fun, **options), (bounds,)

    def unfinished(step: jaxopt.OptStep) -> jax.Array:
        norm = _max_norm(step.state.grad) if bounds is None else step.state.error
        return ~stop.reached(step.state.iter_num, step.state.value, norm)

    first = jaxopt.OptStep(params, solver.init_state(params, *box))
    params, state = jax.lax.while_loop(unfinished, lambda step: solver.update(*step, *box), first)
    # JAXopt counts one evaluation per iteration whose result is unused, and which XLA therefore removes.
    return Outcome(params, state.iter_num, state.num_fun_eval - state.iter_num)
