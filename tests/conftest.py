"""Tests run in float64, on four CPU devices, and without implicit promotion between ranks or dtypes.

Markers change that for one test or, through `pytestmark`, for a module. `JAX_PLATFORMS=cuda,cpu` runs them on a GPU.
"""

import os
import signal

import jax
import pytest

SETTINGS = {
    "jax_enable_x64": True,
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
}
MARKERS = {
    "x32": ("jax_enable_x64", False),
    "rank_promotion": ("jax_numpy_rank_promotion", "allow"),
    "standard_dtypes": ("jax_numpy_dtype_promotion", "standard"),
}

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)


def apply(settings):
    for name, value in settings.items():
        jax.config.update(name, value)


def pytest_configure(config):
    apply(SETTINGS)
    config.addinivalue_line("markers", "slow: scripts, downloads, SciPy's suite, several processes and benchmarks")
    for marker, (name, value) in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: run with {name}={value}")


@pytest.fixture(autouse=True)
def _settings(request):
    apply(dict(setting for marker, setting in MARKERS.items() if request.node.get_closest_marker(marker)))
    yield
    apply(SETTINGS)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA is asked for a program."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def ctrl_c():
    """Sends the signal, to Python's usual handler: a test runner in the background starts out ignoring it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
