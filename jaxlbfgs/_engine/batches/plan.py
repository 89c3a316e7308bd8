"""How many solves of a batch run side by side, and in which layout. `python -m benchmarks.batches` is the evidence."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxlbfgs._engine.batches.lanes import CALLS, ELEMENTWISE, MOST_TERMS
from jaxlbfgs._engine.loop import Task
from jaxlbfgs._method.lifecycle import with_problem

CACHE = 2**20  # Bytes for all the lanes on a CPU: the second-level cache of one core.
CACHE_LAST = CACHE // 6  # With the lanes last, the kernels are so quick that they wait for that cache.
DEVICE_MEMORY = 2**28  # For all the lanes on an accelerator, which needs many to be busy.
MOST_LANES = 256
FEWEST_LANES = 4  # With fewer, masks and idle trips cost more than the shared kernels save.
FEWEST_LANES_LAST = 32  # With the lanes last there are more kernels to share.
MOST_UNKNOWNS_LAST = 16  # Beyond this, the unknowns fill a vector instruction as well as the lanes do.
MOST_ELEMENTS_LAST = 512  # The same for the objective's intermediates.

# A loop becomes one kernel if it calls no library. Long reductions do, and so may other primitives.
LIBRARY_SIZE = 4096
_INLINE = {
    "broadcast_in_dim",
    "concatenate",
    "iota",
    "pad",
    "reduce_sum",
    "reshape",
    "rev",
    "slice",
    "split",
    "squeeze",
}
_INLINE |= {"dynamic_slice", "reduce_max", "reduce_min", "stack", "transpose", "unstack", *ELEMENTWISE, *CALLS}


class Plan(NamedTuple):
    width: int
    lanes_last: bool = False


def plan(task: Task, count: int, own: Sequence[bool], on_cpu: bool = True) -> Plan:
    """For `count` solves like `task`, of which each has its `own` copy of some of the objective's data."""
    objective, problem = task.objective, task.state.problem
    equations = list(_per_lane(objective.code.jaxpr, [*own, *(True for _ in task.state.x.blocks)]))
    made = [variable.aval for equation in equations for variable in equation.outvars]
    state = jax.tree.leaves(with_problem(task.state, None))
    private, shared = ([a for a, has in zip(objective.data, own, strict=True) if has == o] for o in (True, False))
    lane = sum(map(_bytes, [*state, *private])) + 3 * max(map(_bytes, made), default=0)
    if not on_cpu:
        return Plan(min(count, max(DEVICE_MEMORY // lane, 1)))

    def largest(arrays: Sequence[Any]) -> int:
        return max((getattr(array, "size", 0) for array in arrays), default=0)

    inline = all(equation.primitive.name in _INLINE for equation in equations)
    one_kernel = inline and largest([*state, *made]) < LIBRARY_SIZE
    small = problem.memory is None and problem.layout.size <= MOST_UNKNOWNS_LAST and count >= FEWEST_LANES_LAST
    if small and largest(made) <= (MOST_TERMS if one_kernel else MOST_ELEMENTS_LAST):
        return Plan(_even(count, max(CACHE_LAST // lane, FEWEST_LANES_LAST)), lanes_last=True)
    if one_kernel:
        return Plan(1)
    # Data that all lanes share are read once a trip, so the more there are, the more lanes it pays to have.
    return Plan(_even(count, (CACHE + 4 * sum(map(_bytes, shared))) // lane))


def _even(count: int, room: int) -> int:
    """The power of two nearest to `room`, or the whole batch if that is not much more."""
    if room < FEWEST_LANES:
        return 1
    width = min(2 ** round(math.log2(room)), MOST_LANES)
    return count if count < 2 * width else width


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize if hasattr(array, "dtype") else 0


def _per_lane(jaxpr: Jaxpr, differs: Sequence[bool]) -> Iterator[JaxprEqn]:
    """The equations, at any depth, whose results differ between the lanes, given the inputs that do."""
    differing = {id(variable) for variable, flag in zip(jaxpr.invars, differs, strict=True) if flag}
    for equation in jaxpr.eqns:
        if any(flags := [id(atom) in differing for atom in equation.invars]):
            differing.update(map(id, equation.outvars))
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from _per_lane(inner, flags if equation.primitive.name in CALLS else [True] * len(inner.invars))
