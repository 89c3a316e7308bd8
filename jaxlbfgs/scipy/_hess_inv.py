"""`hess_inv`, in SciPy's form: the BFGS updates of the identity by a few pairs (s, y), oldest first."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.optimize import LbfgsInvHessProduct

from jaxlbfgs.scipy._differences import Differences
from jaxlbfgs.scipy._objective import Point

DEFAULT_PAIRS = 10  # as in SciPy
REMAINDER = 1e-3  # A pair that keeps less of its curvature only repeats the newer ones, with their errors magnified.


@np.errstate(all="ignore")
def hess_inv(path: Sequence[Point], memory: int | None, differences: Differences | None) -> LbfgsInvHessProduct:
    """From the latest steps along `path` that show a positive curvature."""
    steps, changes = np.empty((2, len(path) - 1, path[0].x.size))
    kept = 0
    for old, new in itertools.pairwise(path):
        s, y = np.subtract(new.x, old.x, out=steps[kept]), np.subtract(new.grad, old.grad, out=changes[kept])
        resolved = not differences or differences.resolves(new.x, old.x)
        kept += bool(resolved and np.finfo(float).tiny < s @ y < np.inf)
    S, Y = (rows[:kept][-(memory or DEFAULT_PAIRS) :] for rows in (steps, changes))
    return LbfgsInvHessProduct(*(_conjugate(S, Y) if len(S) >= S.shape[1] else (S, Y)))


def _conjugate(S: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make each pair conjugate to the newer ones, so that their updates do not undo its own.

    Pairs that span the space then give the exact inverse on a quadratic, whatever the line searches did.
    """
    least, kept = REMAINDER * np.vecdot(S, Y), np.zeros(len(S), bool)
    for i in reversed(range(len(S))):
        curvature = S[i] @ Y[i]
        if curvature > least[i]:
            kept[i] = True
            S[:i] -= np.outer(S[:i] @ Y[i] / curvature, S[i])
            Y[:i] -= np.outer(Y[:i] @ S[i] / curvature, Y[i])
    return S[kept], Y[kept]
