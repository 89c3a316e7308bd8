"""Advance one solve, or under `vmap` a batch of them, laid out as suits the machine."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxlbfgs._engine.batches.plan import plan
from jaxlbfgs._engine.batches.pool import Work, empty_rows, loop_for, write_rows
from jaxlbfgs._engine.loop import Task, iterate
from jaxlbfgs._method.lifecycle import map_model, with_problem
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.sharding import manual_axes, may_be_split, mesh_of
from jaxlbfgs._vectors.vector import by_platform, entry

Axes = Sequence[tuple[bool, ...]]  # for each array of a task, which of the batch's axes it has


def advance(objective: Program, state: State, iterations: jax.Array, evaluations: jax.Array) -> Result:
    """Go on until the solve ends, or pause once either of its counts reaches the given total."""
    task = Task(objective, state, iterations, evaluations)
    arrays, structure = jax.tree.flatten(task)
    programs = filter(None, (objective, state.problem.precondition))
    if mesh := next(filter(None, map(mesh_of, arrays)), None):
        end = _along_explicit_axes(task, mesh)
    # An effect may be a collective over the axis of a `vmap`, which needs all its lanes at once.
    elif _on_mesh(arrays) or any(program.code.jaxpr.effects for program in programs):
        end = iterate(task)
    else:
        end = _Batch(structure).over((), [()] * len(arrays))(*arrays)
    return Result.of(with_problem(end, state.problem), objective.output_shapes().value.dtype)


def _on_mesh(arrays: Sequence[jax.Array]) -> bool:
    return bool(manual_axes()) or any(map(may_be_split, arrays))


def _along_explicit_axes(task: Task, mesh: Any) -> State:
    """Inside `vmap`, no type shows that the lanes are split. If they are, JAX maps a loop only under their mesh, and
    will not read an array that they share at an index that they do not."""
    with jax.sharding.use_abstract_mesh(mesh) if jax.sharding.get_abstract_mesh().empty else contextlib.nullcontext():
        state = map_model(lambda model: _in_every_lane(model, jax.tree.leaves(task)), task.state)
        return iterate(task._replace(state=state))


@custom_vmap
def _in_every_lane(tree: Any, arrays: list[jax.Array]) -> Any:
    """`tree`; under `vmap`, with a copy for each lane of `arrays`."""
    return tree


@_in_every_lane.def_vmap
def _in_every_lane_batched(size: int, mapped: Any, tree: Any, arrays: list[jax.Array]) -> tuple[Any, Any]:
    axes = jax.tree.map(lambda has: 0 if has else None, tuple(mapped))
    tree = jax.vmap(lambda tree, _: tree, axes)(tree, arrays)
    return _in_every_lane(tree, arrays), jax.tree.map(lambda _: True, tree)


class _Batch:
    """The loop under any number of `vmap`s, whose axes count as one long row of solves."""

    def __init__(self, structure: Any):
        self.structure = structure
        self.single = jax.jit(lambda *arrays: iterate(structure.unflatten(arrays)), inline=True)

    def over(self, shape: tuple[int, ...], axes: Axes) -> Callable[..., State]:
        @custom_vmap
        def solve(*arrays: jax.Array) -> State:
            in_step = self._mapped(self.single, len(shape), axes)
            if not shape or not math.prod(shape) or _on_mesh(arrays):
                return in_step(*arrays)
            return by_platform(functools.partial(self._on_cpu, shape, axes), in_step, *arrays)

        @solve.def_vmap
        def batched(size: int, mapped: list[bool], *arrays: jax.Array) -> tuple[State, Any]:
            end = self.over((size, *shape), [(new, *old) for new, old in zip(mapped, axes, strict=True)])(*arrays)
            return end, jax.tree.map(lambda _: True, end)

        return solve

    @staticmethod
    def _mapped(function: Callable[..., State], depth: int, axes: Axes) -> Callable[..., State]:
        for level in reversed(range(depth)):
            function = jax.vmap(function, [0 if has[level] else None for has in axes])
        return function

    def _on_cpu(self, shape: tuple[int, ...], axes: Axes, *arrays: jax.Array) -> State:
        count = math.prod(shape)

        def fetch(index: jax.Array) -> Task:
            """An array is read only along the axes that it has, so none is ever broadcast to the whole batch."""
            places = jnp.unravel_index(index, shape) if len(shape) > 1 else [index]
            picked = (functools.reduce(entry, compress(places, has), a) for a, has in zip(arrays, axes, strict=True))
            return self.structure.unflatten(picked)

        task = fetch(jnp.int32(0))
        chosen = plan(task, count, [any(has) for has in axes[: len(task.objective.data)]])
        if chosen.width == 1:
            table = lax.map(lambda i: self.single(*jax.tree.leaves(fetch(i))), jnp.arange(count, dtype=jnp.int32))
        elif shape == (chosen.width,):
            return self._mapped(lambda *arrays: loop_for(chosen)(self.structure.unflatten(arrays)), 1, axes)(*arrays)
        else:
            work = Work(chosen, fetch, lambda table, index, ends: write_rows(table, index, with_problem(ends, None)))
            table = work.run(work.open(0, count, empty_rows((count,), with_problem(task.state, None)))).kept
        return jax.tree.map(lambda column: column.reshape(*shape, *column.shape[1:]), table)
