"""Run every example: in docstrings, in the README, in docs/ and in examples/. They get JAX's default settings."""

import doctest
import importlib.util
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlbfgs

pytestmark = [pytest.mark.slow, pytest.mark.x32, pytest.mark.rank_promotion, pytest.mark.standard_dtypes]

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if BLOCK.search(page.read_text("utf-8"))
]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(jaxlbfgs.__path__, "jaxlbfgs.")
    if ">>>" in Path(importlib.util.find_spec(module.name).origin).read_text("utf-8")
]
# Arguments of `main`, for the scripts that are slow without them.
QUICK = {
    "compare_with_scipy.py": "rosenbrock_size=100",
    "preconditioning.py": "sides=[8]",
    "learn_regularisation.py": "splits=1",
    "fine_tune_encoder.py": "tuned=1, sentences=8, evaluations=3, sweep=[(1e-3, 0.03)]",
    "physics_informed_network.py": "count=100, warm_up=20, evaluations=20, rates=[0.03], methods=['lbfgs']",
}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    """A page's blocks run in order, in one namespace. Errors give the line in the page."""
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), namespace)


def output_of(script):
    quick = QUICK.get(script.name)
    command = ["-c", f"import runpy; runpy.run_path({str(script)!r})['main']({quick})"] if quick else [script]
    environment = os.environ | {"PYTHONPATH": str(Path(jaxlbfgs.__file__).parent.parent), "JAX_PLATFORMS": "cpu"}
    finished = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


COMPARISON = ROOT / "examples" / "compare_with_scipy.py"


@pytest.mark.parametrize("script", sorted(set(ROOT.glob("examples/*.py")) - {COMPARISON}), ids=lambda path: path.name)
def test_script(script):
    assert output_of(script).strip()


def test_the_comparison_finds_each_reference_optimum():
    tables = [table.splitlines() for table in output_of(COMPARISON).strip().split("\n\n")]
    assert len(tables) == 4
    for _, _, ours, _, reference in tables:
        name, value, gradient, *_ = ours.split()
        assert name == "jaxlbfgs" and float(gradient) <= 1e-5
        assert float(value) == pytest.approx(float(reference.split()[-1]), rel=1e-7, abs=1e-8)


def test_help_gives_each_status_its_meaning():
    assert all(f"{status.name}: " in jaxlbfgs.Status.__doc__ for status in jaxlbfgs.Status)
