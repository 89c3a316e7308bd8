"""L-BFGS for JAX: any pytree, bounds, `jit`, `vmap`, `grad` and sharding. Start with `run`."""

import importlib
from types import ModuleType

from jaxlbfgs._batches.found import Found
from jaxlbfgs._batches.multistart import multistart
from jaxlbfgs._derivatives.covariance import covariance
from jaxlbfgs._diagnosis.check_gradient import check_gradient
from jaxlbfgs._diagnosis.diagnose import diagnose
from jaxlbfgs._drivers.ask_tell import ask, init, step, tell
from jaxlbfgs._drivers.result import Result
from jaxlbfgs._drivers.run import run
from jaxlbfgs._method.state import State, Trace
from jaxlbfgs._method.status import Status
from jaxlbfgs._saving.checkpoint import load, save
from jaxlbfgs._watching.interrupt import interrupted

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
