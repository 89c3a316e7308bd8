"""What every later release must keep: it reads the files in `tests/saved`, and goes on from them.

Never write one of those again. When the entries change, raise `VERSION`, make `load` convert the older ones, and add
the new version's files with `python -m tests.test_saved_files`.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxlbfgs
from jaxlbfgs._saving.checkpoint import VERSION
from tests.problems import rosenbrock

FOLDER = Path(__file__).parent / "saved"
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


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.npz")), ids=lambda file: file.stem)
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


@pytest.mark.parametrize("name", OPTIONS)
def test_the_entries_do_not_change_within_a_version(name, tmp_path):
    def contents(file):
        with np.load(file) as archive:
            header = json.loads(archive["header"].tobytes())
            return header, {key: (array.shape, array.dtype) for key, array in archive.items() if key != "header"}

    old = FOLDER / f"v{VERSION}-{name}.npz"
    jaxlbfgs.save(tmp_path / "again", jaxlbfgs.load(old))
    assert contents(tmp_path / "again") == contents(old)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name, options in OPTIONS.items():
        if not (file := FOLDER / f"v{VERSION}-{name}.npz").exists():
            jaxlbfgs.save(file, result := solve(name, START, max_iterations=6, **options))
            recorded = seen(result) | {"minimum": float(solve(name, START, **options).value)}
            file.with_suffix(".json").write_text(json.dumps(recorded) + "\n")
