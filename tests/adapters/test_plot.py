"""`jaxlbfgs.plot`: what is drawn, read back from the axes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxlbfgs
from tests.problems import ROSENBROCK_START as START
from tests.problems import rosenbrock


@pytest.fixture(autouse=True)
def _render():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def solve(start=START, **options):
    return jaxlbfgs.run(rosenbrock, start, trace=100, **options)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.slow
def test_importing_the_package_imports_nothing_optional():
    code = "import sys, jaxlbfgs; print(*sorted({'matplotlib', 'optax', 'tqdm'} & set(sys.modules)), end='')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == ""


def test_convergence():
    short, whole = solve(max_iterations=10), solve()
    left, right = jaxlbfgs.plot.convergence({"short": short, "whole": whole})
    np.testing.assert_array_equal(left.lines[0].get_xdata(), short.trace.evaluations)
    np.testing.assert_allclose(left.lines[0].get_ydata(), short.trace.value - whole.value)
    np.testing.assert_array_equal(right.lines[0].get_ydata(), short.trace.gradient_norm)
    assert legend(right) == ["short", "whole"]


def test_convergence_of_a_resumed_solve_on_given_axes():
    resumed, axes = solve(solve(max_iterations=10).state), plt.subplots(1, 2)[1]
    left, _ = jaxlbfgs.plot.convergence(resumed, against="iterations", optimum=-1, axes=axes)
    assert left is axes[0]
    np.testing.assert_allclose(left.lines[0].get_xydata()[0], [11, resumed.trace.value[0] + 1])


def test_convergence_of_a_batch():
    batch = jax.tree.map(lambda *lanes: np.stack(lanes), solve(), solve(START / 2))
    left, right = jaxlbfgs.plot.convergence([batch, solve()])
    assert [line.get_color() for line in left.lines] == ["C0", "C0", "C1"]
    assert legend(right) == ["solve 0", "solve 1"]


def test_convergence_with_no_iteration():
    left, _ = jaxlbfgs.plot.convergence(solve(np.ones(6)))
    assert np.isnan(left.lines[0].get_ydata()).all()


def test_path_keeps_to_the_bounds():
    def fun(p, centre):
        return (p["a"] - centre) ** 2 + (p["b"] - p["a"]) ** 2, jnp.zeros(3)

    ax = jaxlbfgs.plot.path(fun, {"a": 5.0, "b": -3.0}, (2.0,), bounds=(None, {"a": 1.0, "b": None}), has_aux=True)
    wall, points = ax.lines[0], ax.lines[1].get_xydata()
    assert wall.get_xdata()[0] == 1
    np.testing.assert_allclose(points[[0, -1]], [[1, -3], [1, 1]], atol=1e-6)
    assert ax.collections[0].zmin == pytest.approx(1, abs=1e-2)  # Beyond the bound there are lower values.
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("params['a']", "params['b']")


def test_multistart():
    starts = np.array([[-2.0], [-0.5], [0.7], [1.5], [3.0], [np.nan]])
    found = jaxlbfgs.multistart(lambda x: jnp.sum((x**2 - 1) ** 2 + 0.1 * x), starts)
    left, right = jaxlbfgs.plot.multistart(found)
    np.testing.assert_array_equal(left.lines[0].get_ydata(), np.sort(found.all.value[:5]))
    assert legend(left) == ["converged (5)", "not finite (1)"]
    assert [bar.get_width() for bar in right.patches] == list(found.minima().count)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda plot: plot.convergence(jaxlbfgs.run(rosenbrock, START)), ValueError, "trace="),
        (lambda plot: plot.convergence([START]), TypeError, "ndarray"),
        (lambda plot: plot.convergence(solve(), against="time"), ValueError, "against"),
        (lambda plot: plot.convergence(solve(), axes=plt.gca()), ValueError, "pair"),
        (lambda plot: plot.path(rosenbrock, START), ValueError, "two unknowns"),
        (lambda plot: plot.multistart(solve()), TypeError, "Result"),
    ],
)
def test_misuse(draw, error, message):
    with pytest.raises(error, match=message):
        draw(jaxlbfgs.plot)
