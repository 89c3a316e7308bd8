"""L-BFGS for JAX: any pytree, bounds, `jit`, `vmap`, `grad` and sharding. Start with `run`."""

from jaxlbfgs._ask_tell import ask, init, step, tell
from jaxlbfgs._result import Result
from jaxlbfgs._run import run
from jaxlbfgs._state import State, Trace
from jaxlbfgs._status import Status

__all__ = ["Result", "State", "Status", "Trace", "ask", "init", "run", "step", "tell"]
