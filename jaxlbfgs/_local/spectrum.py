"""The whole Hessian of the free variables, diagonalised, with its flat directions."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.hessian import STRETCH, Local, Product
from jaxlbfgs._local.point import Point, zero_where
from jaxlbfgs._local.solve import MOST_DRIFT, Solution
from jaxlbfgs._vectors.record import record
from jaxlbfgs._vectors.vector import Vector, contract

BATCH = 32  # Hessian products taken at once, which bounds their memory.
ROUNDING = 16  # An eigenvalue is uncertain by this many eps of the largest.
MOST_SCATTER = 0.1  # of a curvature, when only the rounding changes; more means that it is really zero
MOST_DOUBT = 0.1  # The share of a variance that may hang on eigenvalues that count as zero.


@record
class Spectrum:
    """H^-1 = W diag(variance) W', in the order of `Vector.ravel`."""

    W: jax.Array
    variance: jax.Array  # zero for a flat direction
    doubt: jax.Array  # for a flat direction, the least variance that it may have

    def solve(self, b: Vector) -> Solution:
        c = contract(b.ravel(), self.W)
        u = b.full(0) + b.unravel(contract(self.W, c * self.variance))
        return Solution(u, self.determines(c))

    def determines(self, c: jax.Array) -> jax.Array:
        """Whether the combination with the coordinates `c`, along its last axis, keeps clear of the flat directions."""
        doubt, variance = (contract(c * c, part) for part in (self.doubt, self.variance))
        return doubt <= MOST_DOUBT * variance


def decompose(local: Local, point: Point) -> tuple[Spectrum, jax.Array]:
    """The spectrum, and whether it is that of a minimum."""
    x, eps, size = point.x, local.eps, local.state.problem.layout.size
    batch = None if local.exact is None else min(size, BATCH)  # A callback may have no vmap.
    free = jnp.ones(size, bool) if point.held is None else ~point.held.ravel()

    def vector(flat: jax.Array) -> Vector:
        return x.full(0) + x.unravel(flat)

    def times(product: Product, rows: jax.Array) -> jax.Array:
        """A held variable gets a curvature of 1, which keeps it apart."""
        return jnp.where(free[None], lax.map(lambda row: product(vector(row)).ravel(), rows, batch_size=batch), rows)

    # Scaling to a unit diagonal makes the eigenvalues free of units.
    product = local.hessian(point)
    H = times(product, jnp.eye(size, dtype=x.dtype))
    diagonal = abs(jnp.diagonal(H))
    unit = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    rough, V = jnp.linalg.eigh(unit[:, None] * H * unit[None, :])
    largest = jnp.maximum(abs(rough).max(), 1)

    # The rounding of H's entries swamps its small eigenvalues, but products along their own eigenvectors keep them.
    # So H is taken again in that basis, scaled to halve the range of exponents: a full scaling would mix the vectors.
    stretch = jnp.maximum(abs(rough) / largest, eps) ** -0.25
    W = unit[:, None] * V * stretch[None, :]
    curvature, V = jnp.linalg.eigh(contract(times(product, W.T), W).T, symmetrize_input=False)
    W, squared_length = contract(W, V), contract(stretch**2, V * V)
    resolution = ROUNDING * eps * largest
    rounding = resolution * squared_length  # of the first eigenvalues, in the units of the second

    # A curvature that is really zero changes with the rounding, or along a curved valley with the distance from it.
    firm = curvature > eps**0.5 * largest * squared_length
    newton = vector(contract(W, jnp.where(firm, contract(point.reduced.ravel(), W) / curvature, 0)))

    def measure(shares: jax.Array) -> jax.Array:
        moved = zero_where(point.held, local.jitter(x) * shares[0] - newton * shares[1])
        return (times(local.hessian(point, local.box.project(x, x + moved), STRETCH), W.T) * W.T).sum(1)

    again = lax.map(measure, jnp.array([[1, 0], [-1, 0], [2, 1]], x.dtype))
    changes = abs(again / curvature[None] - 1)
    scatter, drift = changes[:2].max(0), changes[2]
    flat = (scatter > MOST_SCATTER) | (drift > jnp.where(curvature > rounding, MOST_DRIFT, MOST_SCATTER))
    flat = jnp.where(curvature < -rounding, drift > MOST_DRIFT, flat | (curvature <= resolution))
    most = jnp.maximum(jnp.maximum(abs(curvature), abs(again).max(0)), resolution)
    spectrum = Spectrum(jnp.where(free[:, None], W, 0), jnp.where(flat, 0, 1 / curvature), jnp.where(flat, 1 / most, 0))
    return spectrum, ((flat | (curvature > 0)) & jnp.isfinite(again).all(0)).all()
