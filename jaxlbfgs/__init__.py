"""L-BFGS for JAX: any pytree, bounds, `jit`, `vmap`, `grad` and sharding. Start with `run`."""

import importlib
from types import ModuleType

from jaxlbfgs import _fork  # noqa: F401  # It must listen from now on.
from jaxlbfgs._ask_tell import ask, init, step, tell
from jaxlbfgs._covariance.covariance import Covariance, covariance
from jaxlbfgs._diagnosis.check_gradient import GradientCheck, check_gradient
from jaxlbfgs._diagnosis.diagnose import Diagnosis, diagnose
from jaxlbfgs._engine.host.interrupt import interrupted
from jaxlbfgs._method.state import State, Trace
from jaxlbfgs._method.status import Status
from jaxlbfgs._multistart.found import Found
from jaxlbfgs._multistart.multistart import multistart
from jaxlbfgs._problem.result import Result
from jaxlbfgs._run import run
from jaxlbfgs._saving.checkpoint import load, save
from jaxlbfgs._version import __version__

__all__ = [
    "Covariance",
    "Diagnosis",
    "Found",
    "GradientCheck",
    "Result",
    "State",
    "Status",
    "Trace",
    "__version__",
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
