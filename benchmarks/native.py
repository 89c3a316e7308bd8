"""A native solver as a yardstick: liblbfgs on the chained Rosenbrock function, free, in float64.

Needs a C compiler and Debian's `liblbfgs-dev`.
"""

import ctypes
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers, timing

NAME = "liblbfgs"


def build(memory: int) -> Callable[..., peers.Outcome]:
    """Compile `native.c`, and return a solver that is called like those of `peers.build`."""
    timing.RESULTS.mkdir(exist_ok=True)
    source, target = Path(__file__).with_suffix(".c"), timing.RESULTS / "native.so"
    # Not -ffast-math, whose start-up code would change the floating-point mode of the whole process.
    speed = ["-O3", "-march=native", "-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"]
    subprocess.run(["cc", *speed, "-shared", "-fPIC", source, "-o", target, "-llbfgs"], check=True)
    library = ctypes.CDLL(str(target))

    def solve(x0: Any, bounds: None, stop: peers.Stop, args: tuple = ()) -> peers.Outcome:
        x, counts = np.array(x0, np.float64), (ctypes.c_int * 2)()
        library.solve(x.size, x.ctypes, memory, stop.max_iterations, ctypes.c_double(stop.gtol or 0), counts)
        return peers.Outcome(x, *counts)

    return solve
