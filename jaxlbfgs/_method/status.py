"""Why a solve ended."""

import enum

import jax


class Status(enum.IntEnum):
    """The code in `result.status`. The integers never change; `docs/statuses.md` says what to do about each."""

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
