"""L-BFGS for JAX: any pytree, bounds, `jit`, `vmap`, `grad` and sharding. Start with `run`."""

import importlib
from types import ModuleType

from jaxlbfgs._ask_tell import ask, init, step, tell
from jaxlbfgs._check_gradient import check_gradient
from jaxlbfgs._checkpoint import load, save
from jaxlbfgs._covariance import covariance
from jaxlbfgs._diagnose import diagnose
from jaxlbfgs._found import Found
from jaxlbfgs._interrupt import interrupted
from jaxlbfgs._multistart import multistart
from jaxlbfgs._result import Result
from jaxlbfgs._run import run
from jaxlbfgs._state import State, Trace
from jaxlbfgs._status import Status

__all__ = [
    "Found",
    "Result",
    "State",
    "Status",
    "Trace",
    "ask",
    "check_gradient",
    "covariance",
    "diagnose",
    "init",
    "interrupted",
    "load",
    "multistart",
    "run",
    "save",
    "step",
    "tell",
]


def __getattr__(name: str) -> ModuleType:
    """Import on first use the modules that need SciPy, Optax or Matplotlib."""
    if name in ("optax", "plot", "scipy"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
