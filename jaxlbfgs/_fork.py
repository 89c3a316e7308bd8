"""Notice a fork of a process in which JAX has run. XLA's threads are not copied, so the child would wait for ever."""

import os

import jax

_first_to_compile: list[int] = []  # the id of that process


def _listen(event: str, duration_secs: float, **_: str | int) -> None:
    if event == "/jax/core/compile/backend_compile_duration" and not _first_to_compile:
        _first_to_compile.append(os.getpid())


jax.monitoring.register_event_duration_secs_listener(_listen)


def refuse_if_forked() -> None:
    if _first_to_compile and _first_to_compile[0] != os.getpid():
        raise RuntimeError(
            "This process is a fork of one in which JAX has run, and JAX would hang here. Start it with "
            'multiprocessing.get_context("spawn") or "forkserver", or fork before the first solve.'
        )
