"""Iterations on a nonlinear elliptic PDE as its grid is refined, with and without a preconditioner.

The energy is that of -div(k grad u) + u^3 = 50 on the unit square, with u = 0 on the boundary and a
conductivity k between 1 and 3. The preconditioner inverts the plain Laplacian by a sine transform.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlbfgs


def energy(u):
    h = 1 / (len(u) + 1)
    padded = jnp.pad(u, 1)
    x = jnp.linspace(0, 1, len(padded))
    k = 2 + jnp.outer(jnp.sin(7 * x), jnp.cos(5 * x))
    flow = jnp.sum(k[1:] * jnp.diff(padded, axis=0) ** 2) + jnp.sum(k[:, 1:] * jnp.diff(padded, axis=1) ** 2)
    return flow / 2 + h**2 * jnp.sum(u**4 / 4 - 50 * u)


def inverse_laplacian(side):
    angles = np.pi * np.arange(1, side + 1) / (side + 1)
    sines = np.sqrt(2 / (side + 1)) * np.sin(np.outer(angles, np.arange(1, side + 1)))
    eigenvalues = np.add.outer(2 - 2 * np.cos(angles), 2 - 2 * np.cos(angles))
    return lambda v: sines @ (sines @ v @ sines / eigenvalues) @ sines


def solve(side, precondition):
    return jaxlbfgs.run(energy, np.zeros((side, side)), precondition=inverse_laplacian(side) if precondition else None)


def main(sides=(16, 32, 64, 128)):
    jax.config.update("jax_enable_x64", True)
    print(f"{'grid':>9} {'plain':>7} {'preconditioned':>15} {'energy':>12} {'difference':>11}")
    for side in sides:
        plain, fast = solve(side, False), solve(side, True)
        assert plain.converged and fast.converged
        grid, difference = f"{side} x {side}", plain.value - fast.value
        print(f"{grid:>9} {plain.iterations:7} {fast.iterations:15} {fast.value:12.6f} {difference:11.1e}")


if __name__ == "__main__":
    main()
