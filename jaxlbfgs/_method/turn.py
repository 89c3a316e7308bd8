"""What one evaluation leads to, as the descent and the check hand it on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._method.secant import Measurement
from jaxlbfgs._method.state import Phase, Scalars, State
from jaxlbfgs._vectors.vector import Vector, scalar


class Turn(NamedTuple):
    now: Scalars
    live: jax.Array  # There was an evaluation.
    needs_check: jax.Array
    moves: jax.Array  # The trial becomes the iterate.
    turns: jax.Array  # The next trial lies in a new direction, which `now.phase` decides.
    restarts: jax.Array  # The model is to forget its pairs.
    step: jax.Array  # of the first trial in the new direction
    phase: jax.Array  # that asked for this evaluation
    value: jax.Array  # at the iterate before it
    seen: Measurement  # The model learns its pair, and aims from its gradient. The check may replace both.
    direction: Vector

    @staticmethod
    def idle(state: State, seen: Measurement) -> Turn:
        now, no = state.scalars, jnp.bool_(False)
        return Turn(now, no, no, no, no, no, scalar(1), now.phase, now.value, seen, state.direction)

    def to(self, phase: Phase | jax.Array) -> Turn:
        now = self.now._replace(phase=jnp.int32(phase))
        return self._replace(now=now, turns=jnp.bool_(True), step=jnp.ones_like(self.step))

    def was_in(self, *phases: Phase) -> jax.Array:
        return self.now._replace(phase=self.phase).is_in(*phases)

    def moved(self) -> Turn:
        seen = self.seen
        now = self.now._replace(value=seen.value, unit=seen.gradient.unit, gradient_norm=seen.gradient_norm)
        return self._replace(now=now, moves=jnp.bool_(True))

    def stepped(self) -> Turn:
        return self.moved().noting(iterations=self.now.iterations + 1)

    def teaching(self, **of_pair: Any) -> Turn:
        return self._replace(seen=self.seen._replace(pair=self.seen.pair._replace(**of_pair)))

    def restarted(self, condition: jax.Array) -> Turn:
        return self._replace(restarts=self.restarts | condition)

    def noting(self, **scalars: Any) -> Turn:
        return self._replace(now=self.now._replace(**scalars))
