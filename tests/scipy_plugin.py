"""A pytest plugin that runs SciPy's own L-BFGS-B tests against `jaxlbfgs.scipy`. `test_scipy_suite.py` starts it."""

import inspect
import re

import pytest
import scipy.optimize

import jaxlbfgs.scipy

MENTION = re.compile("l[-_]bfgs[-_]b", re.IGNORECASE)

# Each of these pins what SciPy's own iterates are.
PINNED = {
    "test_l_bfgs_b": "the number of calls, and two iterates",
    "test_minimize_l_bfgs_b_ftol": "that each of four values of ftol ends at an iterate of its own",
    "test_minimize_l_bfgs_maxls": "a failure with one trial for each search, where the adapter finds the minimum",
    "test_initial_step_scaling": "the number of iterations, on a gradient that is half the true one",
}

original_minimize = scipy.optimize.minimize
calls = []


def minimize(fun, x0, args=(), method=None, *rest, **keywords):
    ours = str(method).lower() == "l-bfgs-b"
    calls.extend([fun] * ours)
    return (jaxlbfgs.scipy.minimize if ours else original_minimize)(fun, x0, args, method, *rest, **keywords)


def fmin_l_bfgs_b(func, *rest, **keywords):
    calls.append(func)
    return jaxlbfgs.scipy.fmin_l_bfgs_b(func, *rest, **keywords)


def pytest_configure():
    scipy.optimize.minimize, scipy.optimize.fmin_l_bfgs_b = minimize, fmin_l_bfgs_b


def concerns_l_bfgs_b(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "method" in parameters:
        return bool(MENTION.search(str(parameters["method"])))
    source = re.sub("#.*", "", inspect.getsource(item.function))
    return ("minimize(" in source and "MINIMIZE_METHODS" in source) or bool(MENTION.search(source))


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if concerns_l_bfgs_b(item) and item.originalname != "test_setulb_floatround"]
    for item in items:
        if item.originalname in PINNED:
            item.add_marker(pytest.mark.xfail(reason=f"pins {PINNED[item.originalname]}", raises=AssertionError))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    calls.clear()
    outcome = yield
    assert calls, "This test never reached jaxlbfgs."
    return outcome
