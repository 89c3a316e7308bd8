"""Many solves in a pool of lanes. A lane that has finished takes the next solve, so slow ones hold up no others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._engine.batches.lanes import lanes_last
from jaxlbfgs._engine.batches.plan import Plan
from jaxlbfgs._engine.loop import Task, iterate, iterate_in_step
from jaxlbfgs._method import access
from jaxlbfgs._method.lifecycle import halt, with_problem
from jaxlbfgs._method.state import State
from jaxlbfgs._problem.options import UNLIMITED
from jaxlbfgs._vectors.vector import entry, select

PATIENCE = 16  # Idle trips for each lane before the pool is refilled, which itself costs as much as a few.


class Pool(NamedTuple):
    """The first three have an axis of lanes, unless there is only one."""

    solve: jax.Array  # the index of each lane's solve; at least `end` where there is none
    fresh: jax.Array  # whether that solve is still to be fetched
    states: State
    handed_out: jax.Array
    end: jax.Array
    kept: Any

    @property
    def is_open(self) -> jax.Array:
        return (self.solve < self.end).any()


class Work(NamedTuple):
    plan: Plan
    fetch: Callable[[jax.Array], Task]
    """The solve with this index."""
    keep: Callable[[Any, jax.Array, State], Any]
    """Take the lanes' states into what is kept. The index of those that have not finished is out of bounds."""

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.plan.width == 1 else jax.vmap(function)

    def open(self, first: Any, end: Any, kept: Any) -> Pool:
        """A pool for the solves from `first` up to `end`."""
        width = self.plan.width
        index = first + jnp.arange(width, dtype=jnp.int32).reshape(() if width == 1 else -1)
        states = empty_rows(index.shape, with_problem(self.fetch(jnp.int32(0)).state, None))
        return Pool(index, jnp.ones(index.shape, bool), states, jnp.int32(first + width), jnp.int32(end), kept)

    def run(self, pool: Pool, trips: Any = None) -> Pool:
        """Go on to the end, or for about this many trips."""

        def going(loop: tuple[Pool, Any]) -> jax.Array:
            return loop[0].is_open if trips is None else loop[0].is_open & (loop[1] > 0)

        return lax.while_loop(going, lambda loop: self._round(*loop), (pool, trips))[0]

    def stop(self, pool: Pool, status: jax.Array) -> Pool:
        """End the solves that are under way with `status`, and keep them."""

        def lane(index: jax.Array, state: State) -> State:
            return halt(with_problem(state, self.fetch(jnp.minimum(index, pool.end - 1)).state.problem), status)

        index = jnp.where(pool.fresh | (pool.solve >= pool.end), UNLIMITED, pool.solve)
        return pool._replace(kept=self.keep(pool.kept, index, self.each(lane)(pool.solve, pool.states)))

    def _round(self, pool: Pool, trips: jax.Array | None) -> tuple[Pool, jax.Array | None]:
        """Fetch the fresh lanes' solves, iterate until it pays to refill, and keep those that have finished."""
        width = self.plan.width
        patience = None if width == 1 else jnp.where(pool.handed_out < pool.end, PATIENCE * width, UNLIMITED)
        loop = loop_for(self.plan)

        def lane(index: jax.Array, fresh: jax.Array, state: State) -> tuple[State, jax.Array, jax.Array]:
            task, exists = self.fetch(jnp.minimum(index, pool.end - 1)), index < pool.end
            problem, state = task.state.problem, select(fresh, with_problem(task.state, None), state)
            used, limit = access.summary(state).evaluations, task.evaluations
            if trips is not None:
                limit = used + jnp.minimum(limit - used, trips)
            state = loop(
                task._replace(state=with_problem(state, problem), evaluations=jnp.where(exists, limit, 0)), patience
            )
            used = access.summary(state).evaluations - used
            return with_problem(state, problem), exists & ~task.is_open(state), used

        states, finished, used = self.each(lane)(pool.solve, pool.fresh, pool.states)
        kept = self.keep(pool.kept, jnp.where(finished, pool.solve, UNLIMITED), states)
        taken = jnp.cumsum(finished, dtype=jnp.int32).reshape(finished.shape)
        index = jnp.where(finished, pool.handed_out + taken - 1, pool.solve)
        pool = Pool(index, finished, with_problem(states, None), pool.handed_out + taken.max(), pool.end, kept)
        return pool, None if trips is None else trips - jnp.maximum(used.max(), 1)


def loop_for(plan: Plan) -> Callable[..., State]:
    """The loop for a `vmap` of this plan, from a task and a patience. Among many lanes, some always need the check."""
    if plan.width == 1:
        return lambda task, patience=None: iterate(task)
    return lanes_last(iterate_in_step) if plan.lanes_last else iterate_in_step


def write_rows(table: Any, index: jax.Array, rows: Any) -> Any:
    """Write the rows whose index is within the table."""

    def write(column: jax.Array, row: jax.Array) -> jax.Array:
        if index.ndim:
            return column.at[index].set(row, mode="drop", wrap_negative_indices=False)
        # A scatter would keep XLA from fusing the loop.
        row = lax.select(index < len(column), row, entry(column, index))
        return lax.dynamic_update_index_in_dim(column, row, index, 0, allow_negative_indices=False)

    return jax.tree.map(write, table, rows)


def empty_rows(shape: tuple[int, ...], like: Any) -> Any:
    return jax.tree.map(lambda leaf: lax.broadcast(jnp.zeros_like(leaf), shape), like)
