"""Two `jax.distributed` processes with two devices each, over loopback, on the model of the sparse example."""

import functools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlbfgs
from examples import sparse_logistic as example

# Orbax 0.12 uses a name that JAX 0.12 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")

ROWS, TABLE, KILLED_AT = 300, 32, 13


def worker(port, process, folder):
    """The first time, finish one solve and be killed in a second. The next time, finish the second."""
    from jaxlib import _jax

    # Gloo would listen on the address of the host's name, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    for name, value in {"platforms": "cpu", "num_cpu_devices": 2, "enable_x64": True}.items():
        jax.config.update(f"jax_{name}", value)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    start, data = example.on_devices(ROWS, TABLE, np.float64)
    checkpoint = folder / "checkpoint"
    if checkpoint.exists():
        assert jaxlbfgs.load(checkpoint, like=start).result().iterations == 10
        jaxlbfgs.save(folder / "resumed", example.train(start, data, checkpoint))
        return

    whole = example.train(start, data)
    assert not whole.params["weights"].is_fully_addressable and "Converged" in repr(whole)
    jaxlbfgs.save(folder / "whole", whole)

    def save_and_wait(result):
        if result.iterations == 10:
            jaxlbfgs.save(checkpoint, result.state)
        if result.iterations == KILLED_AT:
            print("kill me", flush=True)
            sys.stdin.read()

    example.fit(start, data, callback=save_and_wait)


def run_both(folder, kill):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(port), str(process), folder],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for process in range(2)
    ]
    try:
        for child in workers:
            if kill:
                assert any("kill me" in line for line in child.stdout)
            else:
                child.communicate(timeout=600)
    finally:
        for child in workers:
            child.kill()
        for child in workers:
            child.communicate()
    return [child.returncode for child in workers]


@pytest.mark.slow
@pytest.mark.standard_dtypes
def test_two_processes_match_one_and_resume_after_both_are_killed(tmp_path):
    assert run_both(tmp_path, kill=True) == [-signal.SIGKILL] * 2
    assert run_both(tmp_path, kill=False) == [0, 0]
    whole, resumed = (jaxlbfgs.load(tmp_path / name) for name in ("whole", "resumed"))
    alone = example.fit(example.zeros(example.FIELDS, TABLE, np.float64), example.generate(ROWS, TABLE))

    assert whole.converged and alone.converged and whole.iterations > KILLED_AT
    np.testing.assert_allclose(whole.value, alone.value, rtol=1e-10)
    np.testing.assert_allclose(whole.params["weights"], alone.params["weights"], atol=1e-4)
    assert (resumed.iterations, resumed.value) == (whole.iterations, whole.value)
    np.testing.assert_array_equal(resumed.params["weights"], whole.params["weights"])


if __name__ == "__main__":
    worker(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
