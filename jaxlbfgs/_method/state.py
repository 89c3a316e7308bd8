"""The solver's state: an immutable pytree."""

import enum
import functools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxlbfgs._method.box import Box
from jaxlbfgs._method.curvature import Model, Preconditioner
from jaxlbfgs._method.findings import Findings, Workspace
from jaxlbfgs._method.line_search import Search
from jaxlbfgs._method.progress import Progress
from jaxlbfgs._method.status import Status
from jaxlbfgs._method.stopping import Limits
from jaxlbfgs._tracing.program import Parts, Program
from jaxlbfgs._vectors.control import Bundle
from jaxlbfgs._vectors.layout import Layout
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.vector import Vector

if TYPE_CHECKING:
    from jaxlbfgs._problem.result import Result


Aux = Parts  # the objective's auxiliary output


class Trace(NamedTuple):
    """One entry for each of the first `trace` iterations of a call. Unused entries hold NaN, or 0 evaluations."""

    value: jax.Array
    gradient_norm: jax.Array
    """The max-norm of the projected gradient."""
    step: jax.Array
    """The accepted step, as a multiple of the one that the curvature model proposed."""
    evaluations: jax.Array
    """The total so far."""


@record
class Problem:
    """What no iteration changes."""

    layout: Layout = static()
    method: str = static()
    memory: int | None = static()
    line_search: str = static()
    carried: list[Any]  # the arrays in params that are not optimised
    box: Box
    max_step: Vector | None
    typical: Vector  # the size of each unknown: `scale`, or else that of the start
    scaled: bool = static()  # whether `typical` is the user's `scale`
    precondition: Program | None
    limits: Limits
    extent: jax.Array  # the largest typical size, and at least 1
    first_iteration: jax.Array  # of this call, where its trace begins
    given: dict[str, list[Any]] | None = None  # what `fixed` keeps of the options; the method never reads it

    def preconditioner(self, units: Vector) -> Preconditioner:
        """The user's, in the scaled unknowns."""
        if (program := self.precondition) is None:
            return None
        return lambda v: (program(v.astype(units.dtype) / units) / units).astype(v.dtype)


class Phase(enum.IntEnum):
    """What the pending evaluation is for."""

    START = 0  # the first, at x
    DESCEND = 1  # a trial of a line search along the model's step
    REVIEW = 2  # a probe for the units, on the way down
    FLOOR = 3  # The check: a probe for rounding and noise,
    UNITS = 4  # probes for the units,
    NEWTON = 5  # probes for the Newton step,
    VERDICT = 6  # and a line search along that step.


class Scalars(NamedTuple):
    value: jax.Array  # at x, with the L1 penalty
    unit: jax.Array  # the max-norm of `units` times the reduced gradient at x
    gradient_norm: jax.Array  # of the projected gradient at x
    length: jax.Array  # the next trial is `x + search.step * length * direction * units`
    descent: jax.Array  # minus `direction` times the gradient from which it was aimed
    search: Search
    progress: Progress
    phase: jax.Array
    iterations: jax.Array
    evaluations: jax.Array
    non_finite: jax.Array  # evaluations that gave NaN or infinity
    status: jax.Array
    resuming: jax.Array  # the pending evaluation is at x instead, on an objective that may be new
    standing: jax.Array  # the status if it is not

    def is_in(self, *phases: Phase) -> jax.Array:
        return functools.reduce(operator.or_, (self.phase == phase.value for phase in phases))


@record
class State:
    """Everything that a solve needs to go on. Its fields are private; read it through `result()`."""

    problem: Problem
    x: Vector
    g: Vector  # of `fun` alone, at x
    aux: Aux
    direction: Vector
    trial: Vector  # where the objective is to be evaluated next
    model: Model  # in the scaled unknowns, x / units
    units: Vector
    findings: Bundle[Findings]  # apart from the scalars, since the descent only reads them
    workspace: Workspace
    scalars: Scalars
    trace: Trace | None

    @property
    def done(self) -> jax.Array:
        """Whether the solve has ended. From then on `tell` and `step` change nothing."""
        return self.scalars.status != Status.RUNNING.value

    def result(self) -> Result:
        """The best iterate so far, with status `RUNNING` unless the solve has ended."""
        from jaxlbfgs._problem.result import Result  # A result holds a state, so the import cannot be at the top.

        return Result.of(self)

    def __repr__(self) -> str:
        problem = self.problem
        return f"State(method={problem.method!r}, unknowns={problem.layout.size}, done={self.done})"
