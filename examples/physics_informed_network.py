"""Train a physics-informed network on Burgers' equation: Adam to get started, then L-BFGS for the digits.

The equation is u_t + u u_x = nu u_xx for -1 <= x <= 1 and 0 <= t <= 1, with u(x, 0) = -sin(pi x) and u = 0 at both
ends. A steep front forms at x = 0. The network meets the initial and boundary values by construction, so the loss
is the equation's mean squared residual, on points that stay fixed because a line search needs one objective.
Needs: pip install optax. Run: python examples/physics_informed_network.py
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlbfgs

VISCOSITY = 0.1 / np.pi


def network(layers, x, t):
    h = jnp.stack([x, 2 * t - 1], axis=-1)
    for weight, bias in layers[:-1]:
        h = jnp.tanh(h @ weight + bias)
    weight, bias = layers[-1]
    return -jnp.sin(jnp.pi * x) + t * (1 - x**2) * (h @ weight + bias)[..., 0]


def loss(layers, x, t):
    def derivative(f):  # Each output depends on its own point alone, so one tangent serves them all.
        return lambda z: jax.jvp(f, (z,), (jnp.ones_like(z),))

    (u, u_x), (_, u_xx) = derivative(derivative(lambda x: network(layers, x, t)))(x)
    _, u_t = derivative(lambda t: network(layers, x, t))(t)
    return jnp.mean((u_t + u * u_x - VISCOSITY * u_xx) ** 2)


def exact(x, t):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    angle = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    weights = weights * np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY))
    return -np.sum(np.sin(angle) * weights, -1) / np.sum(weights, -1)


@jax.jit
def adam(layers, points, rate, steps):
    optimiser = optax.adam(lambda count: rate * (1 + jnp.cos(jnp.pi * count / steps)) / 2)

    def step(_, carry):
        layers, state = carry
        updates, state = optimiser.update(jax.grad(loss)(layers, *points), state)
        return optax.apply_updates(layers, updates), state

    return jax.lax.fori_loop(0, steps, step, (layers, optimiser.init(layers)))[0]


def main(count=1500, warm_up=500, evaluations=2500, rates=(0.01, 0.03, 0.1), methods=("lbfgs", "bfgs")):
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    sizes = itertools.pairwise([2, 16, 16, 16, 1])
    start = [(rng.normal(size=(m, n)) / np.sqrt(m), np.zeros(n)) for m, n in sizes]
    x, t = rng.uniform(-1, 1, count), rng.uniform(0, 1, count)
    points = x * (1 + 3 * abs(x)) / 4, t  # denser at the front
    grid = np.meshgrid(np.linspace(-1, 1, 201), np.linspace(0, 1, 51))
    truth = exact(*grid)

    def report(name, layers):
        error = np.linalg.norm(jax.jit(network)(layers, *grid) - truth) / np.linalg.norm(truth)
        print(f"{name:32} {jax.jit(loss)(layers, *points):8.1e} {error:15.1e}", flush=True)

    print(f"{'Evaluations':32} {'loss':>8} {'relative error':>15}")
    for rate in rates:
        report(f"{warm_up + evaluations} of Adam at {rate}", adam(start, points, rate, warm_up + evaluations))
    warm = adam(start, points, 0.03, warm_up)
    report(f"{warm_up} of Adam at 0.03", warm)
    for method in methods:
        result = jaxlbfgs.run(loss, warm, points, method=method, max_evaluations=evaluations)
        report(f"  then {result.evaluations} of {method}", result.params)


if __name__ == "__main__":
    main()
