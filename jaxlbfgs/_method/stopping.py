"""The ways to stop that the user chooses: tolerances, a target and budgets. The default rule is in `check`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method.status import Status


class Limits(NamedTuple):
    """A tolerance that was not given is None. The budgets are totals, counted from the first call."""

    gtol: jax.Array | None
    ftol: jax.Array | None
    target: jax.Array | None
    max_iterations: jax.Array
    max_evaluations: jax.Array
    max_line_search: jax.Array

    @property
    def default_rule(self) -> bool:
        return self.gtol is None and self.ftol is None

    def is_valid(self) -> jax.Array:
        valid = (self.max_iterations >= 0) & (self.max_evaluations >= 0) & (self.max_line_search >= 1)
        for tolerance in (self.gtol, self.ftol):
            valid &= True if tolerance is None else tolerance >= 0
        return valid if self.target is None else valid & ~jnp.isnan(self.target)

    def meets_ftol(self, decrease: jax.Array, value: jax.Array) -> jax.Array:
        if self.ftol is None:
            return jnp.bool_(False)
        return (decrease <= self.ftol * jnp.maximum(jnp.abs(value), 1)) & (self.ftol > 0)

    def status(
        self, own: jax.Array, value: jax.Array, gradient_norm: jax.Array, iterations: jax.Array, evaluations: jax.Array
    ) -> jax.Array:
        """The method's `own` status, unless one of these limits decides."""
        reasons = [(own == Status.NOT_FINITE.value, own)]
        if self.target is not None:
            reasons.append((value <= self.target, jnp.int32(Status.TARGET_REACHED.value)))
        if not self.default_rule:
            gtol = 0 if self.gtol is None else self.gtol
            reasons.append((gradient_norm <= gtol, jnp.int32(Status.GTOL_REACHED.value)))
        return first_of(
            *reasons,
            (own != Status.RUNNING.value, own),
            (iterations >= self.max_iterations, Status.MAX_ITERATIONS),
            (evaluations >= self.max_evaluations, Status.MAX_EVALUATIONS),
            otherwise=own,
        )


def first_of(*cases: tuple[jax.Array, jax.Array | int], otherwise: jax.Array | int) -> jax.Array:
    """The code of the first case that holds."""
    code = jnp.int32(otherwise)
    for holds, other in reversed(cases):
        code = jnp.where(holds, jnp.int32(other), code)
    return code
