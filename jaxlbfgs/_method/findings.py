"""What the check measures and remembers."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlbfgs._vectors.vector import Vector, scalar


class Finding(enum.IntEnum):
    """What the latest check found at the iterate. A later one can be the cause of an earlier one."""

    NONE = 0
    MINIMUM = 1  # The Newton step gains next to nothing.
    NEAR_MINIMUM = 2  # It promises little.
    DECREASE = 3  # It promises more.
    CONDITION = 4  # Some direction is so flat that rounding could hide a decrease along it.
    KINK = 5
    DISAGREEMENT = 6  # The gradient does not match the values.
    EDGE = 7  # The objective is not finite right beside x.
    ROUNDING = 8  # Rounding x changes f materially.
    NOISE = 9  # So does something inside the objective.
    SINGULARITY = 10  # f falls into an ever narrower funnel.
    RUNAWAY = 11  # x grows without limit.


class Findings(NamedTuple):
    finding: jax.Array
    cause: jax.Array  # the gravest finding since a check last led to progress, which explains a failure
    noise: jax.Array  # in the values, with their own rounding
    rounding: jax.Array  # the rise of f from a minimum, were every unknown off by one in its last place
    kinked: jax.Array
    probe_size: jax.Array  # the s . y that probes aim for
    probes: jax.Array  # how many have been aimed, which seeds their signs
    rounds: jax.Array  # completed in this phase
    inverse_curvature: jax.Array  # of the stiffest directions, in the unknowns' units
    condition: jax.Array  # the largest ratio of two curvatures that has been seen
    spread: jax.Array  # the same by y . y / s . y, which is less sensitive but ignores the symmetries of f
    strayed: jax.Array  # whether z has gone far along a direction whose slope may be only rounding
    flats: jax.Array  # directions of this check on which f did not seem to depend
    offset: jax.Array  # the max-norm of the point from which conjugate gradients started
    recovered: jax.Array  # whether they have all but come back from there
    decrease: jax.Array  # that the Newton step promises so far
    earlier_decrease: jax.Array  # the same, some probes ago
    residual: jax.Array  # the least that has been left beside it, were all curvature the stiffest
    last_value: jax.Array  # after the previous check
    last_decrease: jax.Array  # that it promised
    fruitless: jax.Array  # checks in a row that led to nothing

    @staticmethod
    def start() -> Findings:
        zeros = ("noise", "rounding", "probe_size", "offset", "decrease", "earlier_decrease")
        return Findings(
            **dict.fromkeys(("finding", "cause", "probes", "rounds", "flats", "fruitless"), jnp.int32(0)),
            **dict.fromkeys(("kinked", "recovered", "strayed"), jnp.bool_(False)),
            **dict.fromkeys(zeros, scalar(0)),
            **dict.fromkeys(("inverse_curvature", "condition", "spread"), scalar(1)),
            **dict.fromkeys(("residual", "last_value", "last_decrease"), scalar(jnp.inf)),
        )

    @property
    def floor(self) -> jax.Array:
        """By how much rounding and noise change f near x."""
        return self.noise + self.rounding

    def stiffness(self, eps: float) -> jax.Array:
        """How much f would rise if x were doubled."""
        return self.rounding / eps / eps


class Workspace(NamedTuple):
    """The check's vectors."""

    step: Vector  # The Newton step so far. While units are sought, the logarithms of the last probe's responses.
    gradient: Vector  # of the measured quadratic, after that step
    inert: Vector  # whether f was found not to depend on the unknown
