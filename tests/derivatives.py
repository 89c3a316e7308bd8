"""What the tests of derivatives share."""

import jax
import jax.numpy as jnp
import numpy as np

T = np.array([0.5, 2.0, 1.5, 3.0])
START = np.zeros(4)


def softened(x, t, exp=jnp.exp):
    """Least at x = log(t), with a Hessian that depends on x and on t."""
    return t @ (exp(x) - t * x)


def jit(function):
    """These programs run once, so they are not worth optimising."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def jacobians(function, t):
    """An array-valued function's value, and its Jacobian by forward and by reverse mode, from a single solve."""
    value, push = jax.linearize(function, t)
    pull = jax.linear_transpose(push, t)
    forward = jax.vmap(push, out_axes=1)(jnp.eye(t.size))
    return value, forward, jax.vmap(pull)(jnp.eye(value.size))[0]


def both_modes(function, t):
    return jit(lambda t: jacobians(function, t))(np.atleast_1d(t))[1:]
