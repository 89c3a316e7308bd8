"""What a solve returns."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxlbfgs._method import access
from jaxlbfgs._method.state import State, Trace
from jaxlbfgs._method.status import is_converged
from jaxlbfgs._problem import messages
from jaxlbfgs._tracing.program import join
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.leaves import is_traced, like_params
from jaxlbfgs._vectors.record import record


@record
class Result:
    """The outcome of a solve. `params`, `value`, `grad` and `aux` belong to one and the same point.

    A result is a pytree, so it passes through `jit`, and under `vmap` every array gains a leading axis.
    """

    _params: list[jax.Array]
    _grad: list[jax.Array]
    value: jax.Array
    """The objective at `params`, with the L1 penalty if there is one."""
    converged: jax.Array
    """Whether the stopping rule, a tolerance or the target was met."""
    status: jax.Array
    """A `Status` code."""
    iterations: jax.Array
    """Accepted steps, including those of the calls that this one resumed."""
    evaluations: jax.Array
    """Evaluations of the value and gradient, counted likewise."""
    state: State
    """Pass it to `run` in place of `params` to resume."""

    @classmethod
    def of(cls, state: State, value_dtype: Any = None) -> Self:
        read = _read
        for _ in range(jnp.ndim(access.summary(state).status)):
            read = jax.vmap(read, in_axes=(0, None))
        params, grad, value, converged, status, iterations, evaluations = read(state, value_dtype)
        return cls(params, grad, value, converged, status, iterations, evaluations, state)

    @property
    def params(self) -> PyTree:
        """The last iterate, with the structure and dtypes of the start."""
        problem = self.state.problem
        return problem.layout.merge(self._params, problem.carried)

    @property
    def grad(self) -> PyTree:
        """What `jax.grad(fun)` gives at `params`, with None for the leaves that are not optimised."""
        return self.state.problem.layout.merge(self._grad)

    @property
    def aux(self) -> PyTree:
        """The auxiliary output of `fun` at `params`, or None."""
        return join(self.state.aux.skeleton, self.state.aux.data)

    @property
    def trace(self) -> Trace | None:
        """The iterations that `trace=` asked for, or None."""
        return self.state.trace

    @property
    def message(self) -> str:
        """Why the solve ended, with the numbers and what to try. Only available outside `jit`."""
        if is_traced(self.status):
            raise TypeError("result.message is a Python string. Return the result from jit or vmap, and read it there.")
        return messages.describe(self.state)

    def inverse_hessian(self, v: PyTree) -> PyTree:
        """The solver's approximation of the inverse Hessian, times `v`, a pytree like `params`.

        It is right only along the latest steps: a good preconditioner, but no source of error bars.
        Variables that rest at a bound, or at zero under `l1`, have zero rows and columns. Where no curvature is
        known, as before the first step, it is the identity or the preconditioner.
        """
        if self.status.ndim:
            raise ValueError("This result holds a batch of solves. Call inverse_hessian under jax.vmap.")
        layout = self.state.problem.layout
        return layout.merge(_inverse_hessian(self.state, like_params("v", v, layout)))

    def __repr__(self) -> str:
        if not all(isinstance(leaf, jax.Array) and not is_traced(leaf) for leaf in (self.status, self.value)):
            return f"Result(value={self.value!r}, status={self.status!r})"
        return messages.summarise(self.state, self.params)


@functools.partial(jax.jit, static_argnums=1)
def _read(state: State, value_dtype: Any) -> tuple[Any, ...]:
    layout, now = state.problem.layout, access.summary(state)
    value = now.value if value_dtype is None else now.value.astype(value_dtype)
    params, grad = layout.unpack(state.x), layout.unpack_gradient(state.g)
    return params, grad, value, is_converged(now.status), now.status, now.iterations, now.evaluations


@jax.jit
def _inverse_hessian(state: State, v: list[Any]) -> list[jax.Array]:
    layout = state.problem.layout
    return layout.unpack(access.inverse_hessian(state, layout.pack(v)))
