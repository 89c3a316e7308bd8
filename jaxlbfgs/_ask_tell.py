"""`init`, `ask`, `tell` and `step`: the transition, for callers who own the loop."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxlbfgs._engine.batches.batch import advance
from jaxlbfgs._method import access, lifecycle
from jaxlbfgs._method.state import Aux, State
from jaxlbfgs._method.transition import transition
from jaxlbfgs._problem import fixed
from jaxlbfgs._problem.left_out import check_gradient, check_objects
from jaxlbfgs._problem.objective import cacheable, check_value, trace_objective
from jaxlbfgs._problem.options import UNLIMITED, Options
from jaxlbfgs._problem.shard_map import check_axes
from jaxlbfgs._problem.start import beside, require_single, start, with_aux
from jaxlbfgs._tracing.autodiff import refuse_derivatives
from jaxlbfgs._tracing.program import Program, call_compiled, split
from jaxlbfgs._vectors.layout import PyTree, is_array, snapshot
from jaxlbfgs._vectors.leaves import like_params
from jaxlbfgs._vectors.sharding import onto_mesh

NO_DERIVATIVE = (
    "One step of a solve has no derivative. Differentiate run(fun, state, args), which finishes the solve, "
    "or apply jax.lax.stop_gradient to what goes in."
)


def init(params: PyTree, *, aux: PyTree = None, **options: Unpack[Options]) -> State:
    """The state before the first evaluation.

    Args:
        params: The start, or a `State` to resume with new budgets or on a changed objective.
        aux: An example of the auxiliary output. Needed only where the state's structure must not change at the
            first evaluation, as in the carry of `lax.scan`.
        **options: Those of `run` that do not concern `fun`.

    Example:
        >>> import numpy as np, jaxlbfgs
        >>> state = jaxlbfgs.init(np.zeros(2))
        >>> while not state.done:
        ...     x = np.asarray(jaxlbfgs.ask(state))
        ...     state = jaxlbfgs.tell(state, np.sum((x - 3) ** 2), 2 * (x - 3))
        >>> print(state.result().params.round())
        [3. 3.]
    """
    state = start(params, **options)
    check_objects(state.problem.layout)
    return state if aux is None else with_aux(state, _as_aux(aux))


def ask(state: State) -> PyTree:
    """The parameters at which the objective is needed next. They are always within the bounds."""
    require_single(state, "state")
    layout = state.problem.layout
    return layout.merge(*_unpack(layout, access.next_point(state), state.problem.carried))


_unpack = jax.jit(lambda layout, x, carried: (layout.unpack(x), carried), static_argnums=0)


def tell(state: State, value: Any, grad: PyTree, aux: PyTree = None, *, donate: bool = False) -> State:
    """The next state, given the objective's value and gradient at `ask(state)`.

    Args:
        value: Without the L1 penalty. Where the objective cannot be evaluated, give NaN: the solver steps back.
        grad: A pytree like params, as `jax.grad` would give it. It may be None if `value` is not finite.
        aux: Anything to keep with this point, for `result.aux`. Its structure and shapes must not change.
        donate: Reuse the memory of `state`, which saves a copy of the history and leaves `state` unusable.
    """
    require_single(state, "state")
    layout = state.problem.layout
    value = check_value(value, "value")
    if isinstance(value, jax.core.Tracer):
        check_axes(value, state.x, "value")
    failed = grad is None and not isinstance(value, jax.core.Tracer) and not np.isfinite(value)
    if not (is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)):
        value = value.astype(float) if is_array(value) else np.asarray(value, float)
    leaves = (
        [np.zeros(leaf.shape, leaf.dtype) for leaf in layout.leaves] if failed else like_params("grad", grad, layout)
    )
    check_gradient(grad, state.problem)
    kept = jax.tree.map(jnp.zeros_like, state.aux) if failed and aux is None else _as_aux(aux)
    given = refuse_derivatives((with_aux(state, kept), value, leaves, kept), NO_DERIVATIVE)
    return (_tell_donated if donate else _tell_copied)(*given)


def _tell(state: State, value: jax.Array, grad: list[Any], aux: Aux) -> State:
    state = onto_mesh(state, grad)
    problem = state.problem
    value = fixed.with_penalty(value.reshape(()), problem.layout, fixed.l1_weights(problem), problem.carried)
    return transition(state, value, problem.layout.pack_gradient(grad), aux)


_tell_copied, _tell_donated = jax.jit(_tell), jax.jit(_tell, donate_argnums=0)


def _as_aux(aux: PyTree) -> Aux:
    skeleton, data = split(aux, lambda leaf: is_array(leaf) or isinstance(leaf, int | float | complex))
    return Aux(skeleton, [snapshot(leaf) if is_array(leaf) else np.asarray(leaf) for leaf in data])


def step(
    fun: Callable[..., Any],
    state: State,
    args: Any = (),
    *,
    has_aux: bool = False,
    gradient: str = "reverse",
    donate: bool = False,
) -> State:
    """Take one iteration, with as many evaluations as its line search needs.

    The state remembers the value and gradient at its iterate, so after changing `fun` or `args` in mid-solve, call
    `state = init(state)`. A solve that has ended is evaluated once more, and goes on only if the objective is new.
    The keywords are those of `run` and `tell`.
    """
    require_single(state, "state")
    objective = trace_objective(fun, state, args, has_aux, gradient)
    state = beside(objective, with_aux(state, objective.output_shapes().aux))
    objective, state = refuse_derivatives((cacheable(objective, state.x), state), NO_DERIVATIVE)
    return call_compiled(_step, objective, state, donate=donate)


def _step(objective: Program, state: State) -> State:
    before, (state, had_ended) = access.summary(state), lifecycle.question(state)
    state = advance(objective, state, before.iterations + 1, jnp.int32(UNLIMITED)).state
    after = access.summary(state)
    return lifecycle.uncounted(state, had_ended & (after.evaluations == before.evaluations + 1) & state.done)
