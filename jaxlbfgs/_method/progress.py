"""How far f has fallen, and whether the descent still gains anything."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method.precision import Precision

PATIENCE = 10  # Idle iterations before the descent hands over. The first time, it also waits a quarter of the solve.
LEAST = 1e-8  # Under the default rule, an iteration is idle until f has fallen by this share of its size...
LEAST_ON_KINKS = 1e-3  # ...or by this one where f has kinks, along which a solve would creep for ever.
CREEP = 1e-3  # It is also idle below this share of what the model expects: a kink or NaN is cutting the steps short.
NEAR_ZERO = 1e-2  # A minimum near zero is judged against this share of the decrease so far.


class Progress(NamedTuple):
    first_value: jax.Array  # at the start, on the present objective
    first_gradient_norm: jax.Array
    value: jax.Array  # at the last iteration that was not idle...
    gradient_norm: jax.Array  # ...and the gradient there
    idle: jax.Array  # iterations since then

    @staticmethod
    def start(value: jax.Array, gradient_norm: jax.Array) -> Progress:
        return Progress(value, gradient_norm, value, gradient_norm, jnp.int32(0))

    def size(self, value: jax.Array, precision: Precision, stiffness: jax.Array) -> jax.Array:
        """What the solver aims by: |f|, but less where a constant dominates f.

        The part of f that varies is at least the decrease so far, and the `stiffness` that the check has measured.
        """
        f, drop = jnp.abs(value), self.first_value - value
        varying = jnp.clip(jnp.maximum(drop, stiffness), precision.eps * f, f)
        return jnp.maximum(varying, precision.zero * self._capped_drop(value))

    def magnitude(self, value: jax.Array) -> jax.Array:
        """What a verdict is judged by: |f|, unless that is near zero."""
        return jnp.maximum(jnp.abs(value), NEAR_ZERO * self._capped_drop(value))

    def _capped_drop(self, value: jax.Array) -> jax.Array:
        """A far start inflates the decrease. The cap depends on the unit of f, but only ever adds caution."""
        return jnp.minimum(self.first_value - value, 1)

    def after(self, value: jax.Array, gradient_norm: jax.Array, gained: jax.Array) -> Progress:
        """After one more iteration."""
        return self._replace(
            value=jnp.where(gained, jnp.minimum(self.value, value), self.value),
            gradient_norm=jnp.where(gained, gradient_norm, self.gradient_norm),
            idle=jnp.where(gained, 0, self.idle + 1),
        )
