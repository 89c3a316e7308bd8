"""What every later release must keep: it reads the files in `tests/saved`, and goes on from them.

Never write one of those again. When a promised entry changes, raise `VERSION`, add a step to `_saving/migration.py`,
and add the new version's files with `python -m tests.saving.test_saved_files`. The private entries may change freely.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxlbfgs
from jaxlbfgs._saving.migration import VERSION
from tests.problems import rosenbrock

FOLDER = Path(__file__).parents[1] / "saved"
START = {"count": np.int32([7]), "head": np.array([-1.2, 1.0]), "tail": [np.full((1, 2), 0.5)]}
OPTIONS = {
    "lbfgs": {"memory": 3, "bounds": (-2, 0.9), "l1": 1e-3, "scale": 2.0, "gtol": 1e-7, "trace": 8, "has_aux": True},
    "bfgs": {"method": "bfgs"},
    "sr1": {"method": "sr1", "line_search": "armijo"},
}


def plain(params):
    return rosenbrock(ravel_pytree([params["head"], params["tail"]])[0])


def solve(name, start, **options):
    has_aux = "has_aux" in OPTIONS[name]
    fun = (lambda params: (plain(params), {"size": params["head"].sum()})) if has_aux else plain
    return jaxlbfgs.run(fun, start, **options | {"has_aux": has_aux})


def seen(result):
    """All that a user can read from a result."""
    parts = {name: getattr(result, name) for name in ("params", "value", "grad", "aux", "status", "evaluations")}
    parts["inverse_hessian"] = result.inverse_hessian(result.grad)
    parts["trace"] = None if result.trace is None else result.trace.value[:6]
    return {name: ravel_pytree(part)[0].tolist() for name, part in parts.items()}


@pytest.mark.parametrize(
    "file", sorted(file for name in OPTIONS for file in FOLDER.glob(f"*-{name}.npz")), ids=lambda file: file.stem
)
@pytest.mark.standard_dtypes
def test_an_old_file_loads_and_its_solve_goes_on(file):
    name, recorded = file.stem.split("-")[1], json.loads(file.with_suffix(".json").read_text())
    result = jaxlbfgs.load(file)
    assert jax.tree.structure(result.params) == jax.tree.structure(START) and result.iterations == 6
    for part, values in seen(result).items():
        np.testing.assert_allclose(values, recorded[part], rtol=1e-10, err_msg=part)

    resumed = solve(name, result.state)  # with the bounds, the penalty and the tolerance that the file holds
    assert resumed.converged and resumed.iterations > 6
    assert (resumed.status == jaxlbfgs.Status.GTOL_REACHED) == ("gtol" in OPTIONS[name])
    np.testing.assert_allclose(resumed.value, recorded["minimum"], atol=1e-9)


def load_and_compare(name):
    """The files of Rosenbrock's function in four unknowns, each with a record of its result."""
    loaded, recorded = jaxlbfgs.load(FOLDER / name), json.loads((FOLDER / name).with_suffix(".json").read_text())
    result = loaded if isinstance(loaded, jaxlbfgs.Result) else loaded.result()
    for part in ("params", "value", "grad", "status", "iterations", "evaluations"):
        np.testing.assert_array_equal(getattr(result, part), recorded[part], err_msg=part)
    assert result.message
    return result, recorded


def assert_at_a_minimum(result):
    assert result.converged.all()
    np.testing.assert_allclose(result.grad, 0, atol=1e-4)


def test_an_old_batch():
    result = load_and_compare("v1-batch.npz")[0]
    assert_at_a_minimum(jax.vmap(lambda state: jaxlbfgs.run(rosenbrock, state))(result.state))


def test_an_old_directory():
    result = load_and_compare("v1-sharded")[0]
    assert len(result.params.devices()) == 2
    assert_at_a_minimum(jaxlbfgs.run(rosenbrock, result.state))


def test_an_old_state_takes_the_evaluation_that_it_had_asked_for():
    result, recorded = load_and_compare("v1-asked.npz")
    state = result.state
    np.testing.assert_array_equal(jaxlbfgs.ask(state), recorded["asked"])
    evaluate = jax.jit(jax.value_and_grad(rosenbrock))
    while not state.done:
        state = jaxlbfgs.tell(state, *evaluate(jaxlbfgs.ask(state)))
        assert state.result().value == evaluate(state.result().params)[0]
    assert_at_a_minimum(state.result())


@pytest.mark.parametrize("name", OPTIONS)
def test_the_promised_entries_do_not_change_within_a_version(name, tmp_path):
    def promised(file):
        with np.load(file) as archive:
            header = json.loads(archive["header"].tobytes()) | {"private": None}
            header["uniform"] = [key for key in header["uniform"] if not key.startswith("private/")]
            return header, {key: archive[key].shape for key in archive if not key.startswith(("header", "private/"))}

    for old in FOLDER.glob(f"*-{name}.npz"):
        jaxlbfgs.save(tmp_path / "again", jaxlbfgs.load(old))
        assert promised(tmp_path / "again") == promised(FOLDER / f"v{VERSION}-{name}.npz")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jaxlbfgs._saving.format.__version__ += ".dev0"  # No release takes these private entries for its own.
    for name, options in OPTIONS.items():
        if not (file := FOLDER / f"v{VERSION}-{name}.npz").exists():
            jaxlbfgs.save(file, result := solve(name, START, max_iterations=6, **options))
            recorded = seen(result) | {"minimum": float(solve(name, START, **options).value)}
            file.with_suffix(".json").write_text(json.dumps(recorded) + "\n")
