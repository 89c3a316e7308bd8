"""The host loop: do a stretch of compiled work, let the host reply, and repeat.

A pause changes nothing, so the iterates do not depend on where the pauses fall. With concrete arrays the loop is
Python's, and each stretch reuses the memory of the last. Under `jit` or `vmap` it is compiled, and knows its session
only by a ticket, an integer that it receives as data. So a new callback compiles nothing, and each execution of one
jitted function has a bar and a clock of its own.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback, multihost_utils

from jaxlbfgs._engine.host.bridge import on_host
from jaxlbfgs._engine.host.interrupt import hand_over
from jaxlbfgs._engine.host.session import Pace, Reply, Report, Session, Watching
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.program import Program, call_compiled
from jaxlbfgs._vectors.leaves import is_staging, spans_processes

LOCKSTEP_EVALUATIONS = 16  # Processes that share the work must pause together, so none may go by its own pace.

_sessions: dict[int, Session] = {}
_tickets = itertools.count()


class Job(NamedTuple):
    """Work that can pause: a solve, or a search from many starts.

    Its `carry` is what changes, and `shared` what does not. A `status` other than `RUNNING` says that the work must
    stop for that reason, and None that it need not.
    """

    stretch: Callable[..., tuple[Any, Report]]
    """`(objective, carry, shared, evaluations, status)` -> an output, and the report."""
    carry: Callable[[Any], Any]
    """The carry within an output."""
    output: Callable[..., Any]
    """`(objective, carry)` -> the output for a carry."""
    finish: Callable[..., Any]
    """`(objective, output, shared, status)` -> the outcome."""
    best: Callable[..., Result]
    """`(objective, outcome, shared)` -> what Ctrl-C leaves for the user."""


def run_eagerly(
    job: Job, objective: Program, carry: Any, shared: Any, watching: Watching, pace: Pace
) -> tuple[Any, Any]:
    """The outcome, and the seconds that counted against `max_seconds`. `carry` is consumed."""
    lockstep = spans_processes((objective, carry))
    agree = _time_of_first_process if lockstep else float
    has_callback = watching.callback is not None  # It may keep any array that it sees, so then none is reused.
    output, session = None, Session(watching, pace)
    evaluations = session.first_evaluations()
    try:
        with session.interrupt, contextlib.closing(session):
            while evaluations:
                evaluations = np.int32(LOCKSTEP_EVALUATIONS) if lockstep else evaluations
                output = None  # It is about to lose its arrays.
                output, report = call_compiled(
                    job.stretch, objective, carry, shared, evaluations, None, donate=not has_callback
                )
                evaluations, status, seconds = session.pause(
                    report, output if has_callback else None, watching.seconds, agree
                )
                carry = job.carry(output)
    except KeyboardInterrupt as error:
        if output is not None:
            outcome = job.finish(objective, output, shared, np.int32(Status.INTERRUPTED))
            hand_over(error, job.best(objective, outcome, shared))
        raise
    return job.finish(objective, output, shared, None if status == np.asarray(report.status) else status), seconds


def _time_of_first_process(seconds: float) -> float:
    return float(multihost_utils.broadcast_one_to_all(np.float32(seconds)))


def run_traced(job: Job, objective: Program, carry: Any, shared: Any, watching: Watching) -> tuple[Any, Any]:
    """The same, where there are tracers among the inputs."""
    loop, inputs = _Loop(job, watching.callback is not None), (objective, carry, shared, watching.seconds)
    hosted = watching._replace(seconds=None)  # The budget travels with each report.
    if is_staging():
        return call_compiled(loop, *inputs, io_callback(lambda: _open(hosted), jax.ShapeDtypeStruct((), np.int32)))

    # Under `vmap` alone the program runs now, so Ctrl-C can be handled as in a plain call.
    ticket = _open(hosted)
    try:
        with _sessions[int(ticket)].interrupt as interrupt:
            outcome, seconds = jax.block_until_ready(call_compiled(loop, *inputs, ticket))
            if interrupt.error:
                _hand_over_batch(interrupt.error, job.best(objective, outcome, shared), ticket)
    finally:
        _close(ticket)
    return outcome, seconds


def _hand_over_batch(error: KeyboardInterrupt, result: Result, ticket: np.ndarray) -> None:
    """`result` holds the tracers of `vmap`. The host sees their arrays."""

    def keep(_: Any, report: Report, result: Result) -> Reply:
        hand_over(error, jax.device_put(result))
        return Reply(np.int32(0), report.status, np.float32(0))

    jax.block_until_ready(on_host(keep, ticket, Report(result.status, *[None] * 5), result).evaluations)


@dataclasses.dataclass(frozen=True)
class _Loop:
    job: Job
    has_callback: bool

    def __call__(self, objective: Program, carry: Any, shared: Any, budget: Any, ticket: jax.Array) -> tuple[Any, Any]:
        job = self.job

        def body(loop: tuple[Any, Reply]) -> tuple[Any, Reply]:
            carry, reply = loop
            output, report = job.stretch(objective, carry, shared, reply.evaluations, reply.status)
            return job.carry(output), on_host(_pause, ticket, report, output if self.has_callback else None, budget)

        first = Reply(jnp.int32(1), jnp.int32(Status.RUNNING.value), jnp.float32(0))
        carry, reply = lax.while_loop(lambda loop: loop[1].evaluations > 0, body, (carry, first))
        return job.finish(objective, job.output(objective, carry), shared, reply.status), reply.seconds


def _open(watching: Watching) -> np.ndarray:
    ticket = next(_tickets)
    _sessions[ticket] = Session(watching, Pace())
    return np.asarray(ticket, np.int32)


def _close(ticket: np.ndarray) -> None:
    if session := _sessions.pop(int(ticket), None):
        session.close()


def _pause(ticket: np.ndarray, report: Report, result: Result | None, budget: Any) -> Reply:
    reply = None
    try:
        reply = _sessions[int(ticket)].pause(report, result, budget)
    finally:
        if reply is None or not reply.evaluations:  # if the callback has raised, or at the end
            _close(ticket)
    return reply
