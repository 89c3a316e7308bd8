"""Ctrl-C: hold it back until the solve is at a point where its state can be handed over."""

import ctypes
import os
import signal
import threading
from types import FrameType
from typing import Any, Self

from jaxlbfgs._problem.result import Result

_latest: Result | None = None

_LIBC = ctypes.CDLL(None) if os.name == "posix" else None
_SIGACTION_BYTES = 512  # more than any system's `struct sigaction`, which is only saved and put back


def interrupted() -> Result | None:
    """The result of the latest solve that Ctrl-C ended, or None if there was none.

    Ctrl-C raises `KeyboardInterrupt` out of `run`, so the call returns nothing. This is the best point that it
    had reached, and `run(fun, interrupted().state)` goes on from there. The exception also has it, as `.result`.
    """
    return _latest


def hand_over(error: KeyboardInterrupt, result: Result) -> KeyboardInterrupt:
    """Attach `result` to `error`. A subclass would change the exit code, by which a shell ends its own loops."""
    global _latest
    _latest = error.result = result  # type: ignore[attr-defined]
    error.add_note("jaxlbfgs.interrupted() returns the best point so far, with a state to resume from.")
    return error


def _set_handler(handler: Any) -> None:
    """Change Python's handler alone. `signal.signal` also replaces the system's, which may be `faulthandler`'s."""
    if _LIBC is None:
        signal.signal(signal.SIGINT, handler)
        return
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _LIBC.sigaction(signal.SIGINT, None, action)
    signal.signal(signal.SIGINT, handler)
    _LIBC.sigaction(signal.SIGINT, action, None)


class HeldInterrupt:
    """Within this context the first Ctrl-C is kept in `error` and raised on leaving. A second one passes.

    Catching the exception would not do: Python raises it as a compiled call returns, when the state that went
    in has been donated and the one that came out has no name yet. The application's own handler still runs at
    once, and only its `KeyboardInterrupt` is held.
    """

    def __init__(self) -> None:
        self.error: KeyboardInterrupt | None = None
        self._previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread receives signals.
            self._previous = signal.getsignal(signal.SIGINT)
        if callable(self._previous):
            _set_handler(self._handle)
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous(number, frame)
        except KeyboardInterrupt as error:
            if self.error is not None:
                raise
            self.error = error.with_traceback(None)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if callable(self._previous):
            _set_handler(self._previous)
        if self.error is not None and kind is not KeyboardInterrupt:
            raise self.error
