"""Why a solve ended."""

import enum

import jax


class Status(enum.IntEnum):
    """The code in `result.status`. The integers never change; `docs/statuses.md` says what to do about each.

    Success, for which `result.converged` is true:
        CONVERGED: The default rule holds: going on would not lower the value materially.
        GTOL_REACHED: The projected gradient is within `gtol`.
        FTOL_REACHED: The last relative decrease was within `ftol`, and little more is expected.
        TARGET_REACHED: The value is at or below `target`.

    Not finished, so that `run(fun, result.state)` goes on:
        RUNNING: The result was taken from a state that is not done.
        MAX_ITERATIONS: This call has spent `max_iterations`.
        MAX_EVALUATIONS: This call has spent `max_evaluations`.
        MAX_SECONDS: This call has spent `max_seconds`.
        STOPPED: The callback asked to stop.
        INTERRUPTED: Ctrl-C ended the solve.

    Failure:
        PRECISION_LIMIT: Rounding, noise or ill-conditioning stops progress. The point is often good.
        LINE_SEARCH_FAILED: No step lowers the value, although the gradient says that one should.
        NOT_FINITE: The value or the gradient at the start is NaN or infinite.
        DIVERGED: The unknowns grew, or the value fell, without limit.
        INVALID_INPUT: A traced option is invalid, such as a lower bound above the upper one.
    """

    RUNNING = 0
    CONVERGED = 1
    GTOL_REACHED = 2
    FTOL_REACHED = 3
    TARGET_REACHED = 4
    MAX_ITERATIONS = 5
    MAX_EVALUATIONS = 6
    PRECISION_LIMIT = 7
    LINE_SEARCH_FAILED = 8
    NOT_FINITE = 9
    DIVERGED = 10
    INVALID_INPUT = 11
    STOPPED = 12
    INTERRUPTED = 13
    MAX_SECONDS = 14


def is_converged(status: jax.Array) -> jax.Array:
    """Whether `status` is one of the four successes."""
    return (status >= Status.CONVERGED.value) & (status <= Status.TARGET_REACHED.value)
