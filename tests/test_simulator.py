"""`ask` and `tell` around a program that JAX cannot trace."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlbfgs
from jaxlbfgs._ask_tell import _tell_donated
from jaxlbfgs._problem.start import NO_AUX


@pytest.mark.standard_dtypes
@pytest.mark.slow
def test_the_example_steps_back_from_a_failing_subprocess(capsys):
    result = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "external_simulator.py"))["main"]()
    assert "unstable" in capsys.readouterr().out
    assert result.converged
    np.testing.assert_allclose([result.params["stiffness"], result.params["damping"]], [9.0, 0.6], rtol=1e-6)


@pytest.mark.slow
def test_a_donated_tell_does_not_copy_the_history():
    def history(state):
        return max(jax.tree.leaves(state), key=np.size)

    x = np.linspace(1, 2, 2000)
    state = jaxlbfgs.init(x, memory=100)
    address, size = history(state).unsafe_buffer_pointer(), history(state).nbytes
    for _ in range(4):
        x = np.asarray(jaxlbfgs.ask(state))
        state = jaxlbfgs.tell(state, np.sum(x**4), 4 * x**3, donate=True)
        assert history(state).unsafe_buffer_pointer() == address
    assert state.result().iterations > 0

    # Nor does the program have room for a copy on the way.
    program = _tell_donated.lower(state, np.asarray(1.0), [x], NO_AUX).compile()
    assert program.memory_analysis().temp_size_in_bytes < size
