"""Cache a compiled program that calls the host, without keeping the user's function and its closure alive."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

type Callback = Callable[..., Any]

_serials: dict[int, int] = {}  # by `id`, which alone would not do: a later object may get the same one
_counter = itertools.count()


def weak_key(function: Callback) -> Hashable | None:
    """A key for this very function that does not refer to it. None if another object could be equal to it."""
    owner, method = (function.__self__, function.__func__) if inspect.ismethod(function) else (function, None)
    if method is None and type(owner).__eq__ is not object.__eq__:
        return None
    if id(owner) not in _serials:
        try:
            weakref.finalize(owner, _serials.pop, id(owner), None)
        except TypeError:  # It takes no weak reference.
            return None
    return _serials.setdefault(id(owner), next(_counter)), method


class Loan:
    """The callbacks of a compiled program, which it has only during a call."""

    def __init__(self) -> None:
        self._lent: list[list[Callback]] = []  # Threads may lend at once, but under one key they lend the same.

    def stand_ins(self, callbacks: list[Callback]) -> dict[int, Callback]:
        """What the program calls in place of each, by its `id`."""
        return {id(callback): functools.partial(self._call, i) for i, callback in enumerate(callbacks)}

    def _call(self, i: int, *args: Any) -> Any:
        return self._lent[0][i](*args)

    @contextlib.contextmanager
    def of(self, callbacks: list[Callback]) -> Iterator[None]:
        self._lent.append(callbacks)
        try:
            yield
        finally:
            self._lent.pop()

    def __repr__(self) -> str:
        return "Loan()"  # A fingerprint reads this, and must not change with the address.
