"""Newton's method in float64 with exact Hessians: the truth for the generated problems. It uses nothing of jaxlbfgs.

Bounds are handled by an active set. Negative curvature is followed, so a saddle does not pass for a minimum.
"""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse.linalg import spsolve

from benchmarks.numpy_objectives import Objective, linear

Bounds = tuple[Array, Array] | None

ITERATIONS = 500
SETTLED = 1e-13  # A relative decrease that is too small to go on for.
COMPLEX_STEP = 1e-40  # Far below any unknown's unit, so that the derivative has no truncation error.
# These two are curvatures of the Hessian with a unit diagonal.
NEGATIVE = -1e-9  # Clear of rounding.
DAMPINGS = (1e-22, 1e-14, 1e-10, 1e-7, 1e-4, 1e-2, 1.0)  # Levenberg's, for singular Hessians and curved valleys.
LENGTHS = 0.25 ** np.arange(20)


def minimise(objective: Objective, x: Array, bounds: Bounds) -> Array:
    """The local minimum below `x`."""
    lower, upper = bounds or (np.full(x.size, -np.inf), np.full(x.size, np.inf))
    x = np.clip(np.asarray(x, np.float64), lower, upper)
    with np.errstate(all="ignore"):
        for _ in range(ITERATIONS):
            value, grad = objective(x)
            if not (np.isfinite(value) and np.isfinite(grad).all()):
                break
            found = [_search(objective, x, value, step, lower, upper) for step in _steps(objective, x, lower, upper)]
            held = (x == lower) | (x == upper)
            lowest, x = min(found, key=lambda pair: pair[0], default=(value, x))
            met_bound = (((x == lower) | (x == upper)) & ~held).any()
            if value - lowest <= SETTLED * abs(value) and not met_bound:
                break
    return x


def _search(objective: Objective, x: Array, value: float, step: Array, lower: Array, upper: Array) -> tuple:
    """The lower of two points: the first decrease along the projected step, and the first bound that it meets."""
    bound = np.where(step < 0, lower, upper)
    room = np.where((step == 0) | (x == bound), np.inf, (bound - x) / step)
    best = value, x
    if room.min() < 1:
        point = np.where(room == room.min(), bound, np.clip(x + room.min() * step, lower, upper))
        if (there := objective(point)[0]) <= value:
            best = there, point
    for length in LENGTHS:
        point = np.clip(x + length * step, lower, upper)
        if (there := objective(point)[0]) < value:
            return (there, point) if there < best[0] else best
    return best


def _steps(objective: Objective, x: Array, lower: Array, upper: Array) -> Iterator[Array]:
    """The steps of the free unknowns, and again without those that Newton's step would push through their bound."""
    value, grad = objective(x)
    free = ~((x == lower) & (grad > 0) | (x == upper) & (grad < 0))
    while free.any():
        reduced = _free_steps(objective, x, value, grad[free], free)
        steps = np.zeros((len(reduced), x.size))
        steps[:, free] = reduced
        yield from steps
        blocked = (x == lower) & (steps[0] < 0) | (x == upper) & (steps[0] > 0)
        if not blocked.any():
            return
        free &= ~blocked


def _free_steps(objective: Objective, x: Array, value: float, grad: Array, free: Array) -> list[Array]:
    """Newton's step, then damped ones, then both ways along the most negative curvature."""
    if objective.function is linear:
        root = _hessian_root(objective, x)[:, free]
        unit = _unit((root**2).sum(0))
        root = root * unit
        if sparse.issparse(root):
            hessian, identity = (root.T @ root).tocsc(), sparse.eye_array(unit.size, format="csc")
            return [-unit * spsolve(hessian + damping * identity, unit * grad) for damping in (1e-15, 1e-4)]
        # The Hessian itself would square the condition number, and lose collinear columns to rounding.
        _, singular, rows = np.linalg.svd(np.linalg.qr(root, mode="r"), full_matrices=False)
        curvatures, basis = singular[::-1] ** 2, unit[:, None] * rows[::-1].T
    else:
        probes = x + 1j * COMPLEX_STEP * np.eye(x.size)[free]
        hessian = np.nan_to_num([objective(probe)[1].imag[free] / COMPLEX_STEP for probe in probes], posinf=0, neginf=0)
        unit = _unit(np.abs(np.diag(hessian)))
        curvatures, vectors = np.linalg.eigh(unit[:, None] * hessian * unit)
        basis = unit[:, None] * vectors
    steps = [-basis @ (grad @ basis / (np.abs(curvatures) + damping)) for damping in DAMPINGS]
    if curvatures[0] < NEGATIVE:
        escape = basis[:, 0] * np.sqrt(0.1 * abs(value) / -curvatures[0])  # It promises a twentieth of f.
        steps += [escape, -escape]
    return steps


def _hessian_root(objective: Objective, x: Array) -> Array | sparse.sparray:
    """A matrix R such that R'R is the Hessian of a sum of terms. It is sparse if their first matrix is."""
    blocks = []
    for loss, matrix, target, weight in objective.data:
        blocks.append(sparse.csr_array(matrix * np.sqrt(weight * loss(matrix @ x, target)[2])[:, None]))
    root = sparse.vstack(blocks, format="csc")
    return root if sparse.issparse(objective.data[0].matrix) else root.toarray()


def _unit(diagonal: Array) -> Array:
    return np.where(diagonal > 1e-200, diagonal, 1) ** -0.5
