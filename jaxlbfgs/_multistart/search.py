"""Solve from many starts in bounded memory: a pool on each device, which keeps summaries and the best state."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxlbfgs._engine.batches.plan import Plan, plan
from jaxlbfgs._engine.batches.pool import Pool, Work, empty_rows, write_rows
from jaxlbfgs._engine.host.loop import Job, run_eagerly, run_traced
from jaxlbfgs._engine.host.session import Pace, Report, Watching
from jaxlbfgs._engine.loop import Task
from jaxlbfgs._method import access
from jaxlbfgs._method.lifecycle import with_problem
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status, is_converged
from jaxlbfgs._multistart.devices import choose_mesh, retraced
from jaxlbfgs._multistart.found import Solves
from jaxlbfgs._multistart.starts import Starts
from jaxlbfgs._problem.objective import with_carried
from jaxlbfgs._problem.options import UNLIMITED, Request
from jaxlbfgs._problem.result import Result
from jaxlbfgs._problem.start import begin, beside, with_aux
from jaxlbfgs._tracing.program import Program, call_compiled
from jaxlbfgs._vectors.leaves import is_traced, spans_processes
from jaxlbfgs._vectors.record import record, static
from jaxlbfgs._vectors.sharding import gathered, onto_mesh, vary, varying
from jaxlbfgs._vectors.vector import by_platform, entry


class Best(NamedTuple):
    start: jax.Array  # the index of its start; out of bounds if it has not finished
    state: State  # without its problem


class Outcome(NamedTuple):
    best: Best
    solves: Solves


@record
class Search:
    request: Request
    starts: Starts
    mesh: Any = static()  # whose devices share the starts, or None for one device
    on_cpu: bool = static()
    one_by_one: bool = static()

    @staticmethod
    def of(objective: Program, request: Request, starts: Starts, devices: Sequence[Any] | None) -> Search:
        mesh = choose_mesh(objective, request, starts, devices)
        platform = devices[0].platform if devices else jax.default_backend()
        return Search(request, starts, mesh, on_cpu=platform == "cpu", one_by_one=False)

    def state(self, objective: Program, index: jax.Array) -> State:
        """The solve from one start, before its first evaluation."""
        start = jax.tree.map(lambda rows: entry(rows, index), gathered(self.starts))
        return beside(objective, with_aux(begin(self.request, *start), objective.output_shapes().aux))

    @property
    def share(self) -> int:
        """Starts for each device. The last may have fewer."""
        return math.ceil(self.starts.count / (self.mesh.size if self.mesh else 1))


def for_each_device(objective: Program, search: Search, trace: Any, *inputs: Any) -> tuple[Program, Search]:
    """Both, as the devices of the user's mesh can run them. `trace(*inputs)` gives the objective and preconditioner."""
    if not isinstance(search.mesh, AbstractMesh):
        return objective, search
    if (local := retraced(search.mesh, (objective, search.request.precondition), trace, *inputs)) is None:
        return objective, replace(search, mesh=None)
    return local[0], replace(search, request=replace(search.request, precondition=local[1]))


def run_search(objective: Program, search: Search, watching: Watching) -> tuple[Outcome, Any]:
    """The outcome, and the seconds that counted against `max_seconds`."""
    watching = watching._replace(total=search.starts.count)
    with contextlib.suppress(NotImplementedError):  # from `vmap`, as for a `pure_callback` without a `vmap_method`
        return _run(objective, search, watching)
    return _run(objective, replace(search, one_by_one=True), watching)


def _run(objective: Program, search: Search, watching: Watching) -> tuple[Outcome, Any]:
    if not (is_traced((objective, search, watching.seconds)) or spans_processes((objective, search))):
        if isinstance(search.mesh, Mesh):
            objective, search = jax.device_put((objective, search), NamedSharding(search.mesh, PartitionSpec()))
        search = onto_mesh(search, objective.data)
        pools = call_compiled(_open, objective, search)
        outcome, seconds = run_eagerly(SEARCH, objective, pools, search, watching, Pace())
        return _off_mesh(search, outcome), seconds
    if watching.wanted:
        return run_traced(SEARCH, objective, call_compiled(_open, objective, search), search, watching)
    return call_compiled(_in_one_program, objective, search), None


def _off_mesh(search: Search, tree: Any) -> Any:
    """A concrete mesh is one that the user never saw, so the results come off it, and are bound to no device."""
    return jax.device_put(jax.device_get(tree)) if isinstance(search.mesh, Mesh) and not is_traced(tree) else tree


def result_of(objective: Program, search: Search, best: Best) -> Result:
    problem = search.state(objective, best.start).problem
    return Result.of(with_problem(best.state, problem), objective.output_shapes().value.dtype)


def rank(status: jax.Array, value: jax.Array) -> jax.Array:
    """The value by which solves are compared. One that could not begin comes last."""
    return jnp.where((status == Status.NOT_FINITE.value) | jnp.isnan(value), jnp.inf, value)


def _lowest(candidates: Best) -> Best:
    """Among equal values, the first start that converged, wherever and whenever each of them ran."""
    now, index = access.summary(candidates.state), candidates.start
    value = rank(now.status, now.value)
    eligible = index < UNLIMITED
    eligible &= value == jnp.where(eligible, value, jnp.inf).min()
    eligible &= is_converged(now.status) | ~(eligible & is_converged(now.status)).any()
    winner = jnp.argmin(jnp.where(eligible, index, UNLIMITED))
    return jax.tree.map(lambda rows: entry(rows, winner), candidates)


def better(best: Best, lanes: Best) -> Best:
    lowest = _lowest(lanes) if lanes.start.ndim else lanes
    return _lowest(jax.tree.map(lambda *pair: jnp.stack(pair), best, lowest))


def _work(objective: Program, search: Search) -> tuple[Work, jax.Array]:
    """This device's work, and the index of its first start."""
    first = jnp.int32(0) if search.mesh is None else lax.axis_index(search.mesh.axis_names) * search.share

    def fetch(index: jax.Array) -> Task:
        state = search.state(objective, index)
        return Task(with_carried(objective, state.problem.carried), state, jnp.int32(UNLIMITED), jnp.int32(UNLIMITED))

    def keep(kept: Outcome, index: jax.Array, states: State) -> Outcome:
        solves = work.each(lambda state: Solves.of(state, objective.output_shapes().value.dtype))(states)
        best = better(kept.best, Best(index, with_problem(states, None)))
        return Outcome(best, write_rows(kept.solves, index - first, solves))

    own = [False] * (len(objective.data) - len(search.starts.carried)) + [True] * len(search.starts.carried)
    chosen = plan(jax.eval_shape(fetch, first), search.share, own, search.on_cpu)
    # `lanes_last` does not keep track of what varies inside the user's own `shard_map`.
    chosen = chosen._replace(lanes_last=False) if varying((objective, search)) else chosen
    work = Work(Plan(1) if search.one_by_one else chosen, fetch, keep)
    return work, first


def _on_each_device(search: Search, function: Any, pools: Pool | None, *shared: Any) -> Pool:
    """`function(pool, *shared)` gives each device's next pool. The pools have a leading axis of devices."""

    def on_device(pools: Pool | None, shared: Any) -> Pool:
        return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], pools), *shared))

    if search.mesh is None:
        return on_device(pools, shared)
    own = PartitionSpec(search.mesh.axis_names)
    # No device needs another's numbers, so there is nothing for the types to check.
    mapped = jax.shard_map(on_device, mesh=search.mesh, in_specs=(own, PartitionSpec()), out_specs=own, check_vma=False)
    return mapped(pools, gathered(shared))


def _open(objective: Program, search: Search) -> Pool:
    def open_one(_: None, objective: Program, search: Search) -> Pool:
        work, first = _work(objective, search)
        state = work.fetch(first).state
        solves = empty_rows((search.share,), Solves.of(state, objective.output_shapes().value.dtype))
        kept = Outcome(Best(jnp.int32(UNLIMITED), with_problem(state, None)), solves)
        pool = work.open(first, jnp.clip(search.starts.count, first, first + search.share), kept)
        return vary(onto_mesh(pool, objective.data), varying((objective, search)))

    return _on_each_device(search, open_one, None, objective, search)


def _stretch(objective: Program, pools: Pool, search: Search, trips: Any, status: Any) -> tuple[Pool, Report]:
    def run_one(pool: Pool, objective: Program, search: Search, trips: jax.Array | None) -> Pool:
        return _work(objective, search)[0].run(pool, trips)

    allowed = trips if status is None else jnp.where(status == Status.RUNNING.value, trips, 0)
    pools = _on_each_device(search, run_one, pools, objective, search, allowed)
    finished, best = (pools.kept.solves.status != Status.RUNNING.value).sum(), access.summary(pools.kept.best.state)
    going = Status.RUNNING.value if status is None else status
    status = jnp.where(finished < search.starts.count, going, Status.CONVERGED.value).astype(jnp.int32)
    return pools, Report(status, rank(best.status, best.value).min(), None, finished, trips, None)


def _close(objective: Program, pools: Pool, search: Search, status: Any) -> Outcome:
    """With a `status`, the solves that are under way end with it, and so do those that have not begun."""

    def stop_one(pool: Pool, objective: Program, search: Search, status: jax.Array) -> Pool:
        return _work(objective, search)[0].stop(pool, status)

    if status is not None:
        pools = _on_each_device(search, stop_one, pools, objective, search, status)
    best, solves = gathered(pools.kept)
    solves = jax.tree.map(lambda a: lax.collapse(a, 0, 2)[: search.starts.count], solves)
    return Outcome(_lowest(best), solves if status is None else solves.with_unbegun(gathered(search.starts), status))


SEARCH = Job(
    stretch=_stretch,
    carry=lambda pools: pools,
    output=lambda objective, pools: pools,
    finish=functools.partial(call_compiled, _close),
    best=lambda objective, outcome, search: _off_mesh(
        search, call_compiled(result_of, objective, search, outcome.best)
    ),
)


def _whole(objective: Program, search: Search) -> Outcome:
    return _close(objective, _stretch(objective, _open(objective, search), search, None, None)[0], search, None)


def _in_one_program(objective: Program, search: Search) -> Outcome:
    """Only on lowering is it known where a traced search will run."""
    on_cpu, elsewhere = (functools.partial(_whole, objective, replace(search, on_cpu=cpu)) for cpu in (True, False))
    return by_platform(on_cpu, elsewhere)
