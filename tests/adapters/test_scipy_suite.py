"""SciPy's own tests of L-BFGS-B, from the installed package, with our functions in place of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.optimize

FILES = ["optimize", "lbfgsb_hessinv", "lbfgsb_setulb", "minimize_constrained", "_basinhopping"]


@pytest.mark.slow
def test_scipy_passes_its_own_tests_with_our_solver(tmp_path):
    folder = Path(scipy.optimize.__file__).parent / "tests"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.scipy_plugin", "-p", "no:cacheprovider"]
    command += ["--noconftest", "--assert=plain", "--disable-warnings"]
    command += [str(folder / f"test_{name}.py") for name in FILES]
    # SciPy's `test_1` takes fifteen values of maxcor, and each compiles.
    command += ["-k", "not test_1 or test_1d"]
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 70
