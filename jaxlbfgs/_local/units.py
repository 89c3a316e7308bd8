"""Units in which the rows of the Hessian have about the same norm (Ruiz, 2001), from products with random vectors.

A linear solve measures its residual in these units, so it would be blind to an unknown whose unit is far too small.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxlbfgs._local.hessian import Local, Product
from jaxlbfgs._local.loops import map_rows
from jaxlbfgs._local.point import Point, random_like, zero_where
from jaxlbfgs._vectors.vector import Vector, each, select

ROUNDS = 6  # Each at least halves the logarithm of the spread that is left.
LEAST_ROW = 1e-2  # of the largest, over sqrt(n). Two random products seldom give a smaller norm by chance.


def row_norms(product: Product, units: Vector, round: jax.Array | int, samples: int = 2) -> Vector:
    """Estimates for the Hessian in these units. Each `round` has its own random vectors."""

    def sample(seed: jax.Array) -> Vector:
        return abs(product(units * random_like(units, seed)) * units)

    return each(lambda rows: rows.mean(0), map_rows(sample, jnp.arange(samples, dtype=jnp.int32) + samples * round))


def balanced(units: Vector, rows: Vector) -> Vector:
    """One round. An unknown without curvature keeps its unit."""
    return each(lambda unit, row: jnp.where((row > 0) & (row < jnp.inf), unit / jnp.sqrt(row), unit), units, rows)


def with_sound_units(local: Local, point: Point, wanted: jax.Array | bool = True) -> Local:
    """Test the solver's units, and measure new ones if they are far off, as when it took few steps or learnt noise."""
    product, least = local.hessian(point), LEAST_ROW / local.state.problem.layout.size**0.5

    def trip(loop: tuple[Vector, jax.Array, jax.Array]) -> tuple[Vector, jax.Array, jax.Array]:
        units, round, _ = loop
        rows = row_norms(product, units, round)
        small = zero_where(
            point.held, each(lambda excess: (~(excess > 0)).astype(units.dtype), rows - least * rows.max_abs())
        )
        sound = (round == 0) & (small.max_abs() == 0)
        return select(round == 0, select(sound, units, units.full(1)), balanced(units, rows)), round + 1, ~sound

    start = local.units, jnp.int32(0), jnp.asarray(wanted)
    units, rounds, _ = lax.while_loop(lambda loop: loop[2] & (loop[1] <= ROUNDS), trip, start)
    return replace(local, units=units, trusts_model=rounds <= 1)
