"""A watched solve under `jit` or `vmap`: a compiled loop over stretches, which calls the host between them.

The program knows its bar and callback only by a ticket, an integer that it receives as data. So a new callback
compiles nothing, and each execution of one jitted function has a bar of its own.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback

from jaxlbfgs._engine.host.interrupt import HeldInterrupt, hand_over
from jaxlbfgs._engine.host.monitor import Monitor, Pace, Report, Watching, stretch
from jaxlbfgs._method.lifecycle import halt
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.program import Program, call_compiled
from jaxlbfgs._vectors.layout import is_key
from jaxlbfgs._vectors.leaves import is_traced

Reply = tuple[Any, Any]  # the evaluations of the next stretch, or 0 to end; and a status for each solve

_sessions: dict[int, _Session] = {}
_tickets = itertools.count()


class _Session:
    """The host's side of one execution."""

    def __init__(self, watching: Watching):
        self.monitor, self.interrupt, self.pace = Monitor(watching), HeldInterrupt(), Pace()
        self.ticket = np.asarray(next(_tickets), np.int32)
        self.began = time.perf_counter()
        _sessions[int(self.ticket)] = self

    def pause(self, report: Report, result: Result | None) -> Reply:
        self.pace.learn(int(report.evaluations.max(initial=0)), time.perf_counter() - self.began)
        status = report.status.copy()
        for lane in map(tuple, np.argwhere(report.stepped).tolist() if result is not None else ()):
            if self.monitor.stops_at(_lane(result, lane)) and status[lane] == Status.RUNNING:
                status[lane] = Status.STOPPED
        if self.interrupt.error:
            status[status == Status.RUNNING] = Status.INTERRUPTED
        self.monitor.show(report, status)
        self.began = time.perf_counter()
        return np.int32(self.pace.evaluations if (status == Status.RUNNING).any() else 0), status

    def close(self) -> None:
        self.monitor.close()
        _sessions.pop(int(self.ticket), None)


def _lane(result: Any, lane: tuple[int, ...]) -> Result:
    return jax.tree.map(lambda array: array[lane], result)


def solve_watched(objective: Program, state: State, watching: Watching) -> Result:
    """Run to the end or to a stop by the callback, where `objective` or `state` holds tracers."""
    loop = _loop if watching.callback is None else _loop_with_callback
    if is_traced(lax.neg(np.int32(0))):  # Even constants are traced: the program will run later, maybe often.
        ticket = io_callback(lambda: _Session(watching).ticket, jax.ShapeDtypeStruct((), np.int32))
        return call_compiled(loop, objective, state, watching.iterations, ticket)[0]

    # Under `vmap` alone the program runs now, so Ctrl-C can be handled as in a plain call.
    with contextlib.closing(_Session(watching)) as session, session.interrupt as interrupt:
        result, ended = call_compiled(loop, objective, state, watching.iterations, session.ticket)
        jax.block_until_ready(ended)
        if error := interrupt.error:

            def keep(_: Any, report: Result, result: Result) -> Reply:
                hand_over(error, jax.device_put(result))
                return np.int32(0), report.status

            jax.block_until_ready(_on_host(keep, session.ticket, result, result)[0])
    return result


def _loop(
    objective: Program, state: State, iterations: jax.Array, ticket: jax.Array, send_result: bool = False
) -> tuple[Result, jax.Array]:
    def body(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        result, report = stretch(objective, carry[0], iterations, carry[1])
        evaluations, status = _on_host(_pause, ticket, report, result if send_result else None)
        return halt(result.state, status), evaluations

    state, ended = lax.while_loop(lambda carry: carry[1] > 0, body, (state, jnp.int32(Pace().evaluations)))
    return Result.of(state, objective.output_shapes().value.dtype), ended


_loop_with_callback = functools.partial(_loop, send_result=True)


def _pause(ticket: np.ndarray, report: Report, result: Result | None) -> Reply:
    session, evaluations = _sessions[int(ticket)], 0
    try:
        evaluations, status = session.pause(report, result)
    finally:
        if not evaluations:  # at the end, or if the callback has raised
            session.close()
    return evaluations, status


def _on_host(function: Callable[..., Reply], ticket: Any, report: Any, result: Result | None) -> Reply:
    """`function(ticket, report, result)` on NumPy arrays, called once for all the lanes of any `vmap`.

    The first output is the same for every lane, which keeps the loop's predicate out of the batch.
    """

    @custom_vmap
    def call(ticket: jax.Array, report: Any, result: Result | None) -> Reply:
        arrays, structure = jax.tree.flatten((ticket, report, result))
        kinds = [jax.random.key_impl(array) if is_key(array) else None for array in arrays]

        def receive(arrays: list[Any]) -> Reply:
            pairs = zip(arrays, kinds, strict=True)
            arrays = [np.asarray(a) if kind is None else jax.random.wrap_key_data(a, impl=kind) for a, kind in pairs]
            return function(*jax.tree.unflatten(structure, arrays))

        reply = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct(report.status.shape, np.int32)
        return io_callback(receive, reply, [jax.random.key_data(a) if is_key(a) else a for a in arrays])

    @call.def_vmap
    def batched(size: int, mapped: list[Any], ticket: jax.Array, *trees: Any) -> tuple[Reply, tuple[bool, bool]]:
        trees = jax.tree.map(lambda a, has: a if has else lax.broadcast(a, (size,)), trees, tuple(mapped[1:]))
        return call(ticket, *trees), (False, True)

    return call(ticket, report, result)
