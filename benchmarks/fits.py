"""Ten realistic fits, half for tuning the method and half held out.

A fit is solved by any point inside its bounds whose value is at most `Fit.target`: that closes all but
`GAP` of the distance from the starting value to a reference value. Data are float64 NumPy arrays, so an
objective computes in float64 when `jax_enable_x64` is on and in float32 when it is off.

`python -m benchmarks.fits` recomputes the reference values with SciPy.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array
from sklearn import datasets

GAP = 1e-6

Objective = Callable[[Array], Array]
Bounds = tuple[np.ndarray, np.ndarray] | None
Model = tuple[Objective, np.ndarray, Bounds]


@dataclass(frozen=True)
class Fit:
    name: str
    fun: Objective
    x0: np.ndarray
    bounds: Bounds
    held_out: bool
    target: float


def _box(lower: float | list[float], upper: float | list[float], n: int) -> Bounds:
    return np.full(n, lower, float), np.full(n, upper, float)


def _total_variation(image: Array, smoothing: float) -> Array:
    down, across = jnp.diff(image, axis=0)[:, :-1], jnp.diff(image, axis=1)[:-1]
    return jnp.sum(jnp.sqrt(down**2 + across**2 + smoothing**2))


def groundwater() -> Model:
    """Log-conductivity of a 2-D aquifer, from the heads that four pumping tests give at 25 wells."""
    rng, side = np.random.RandomState(0), 15
    cell = np.arange(side**2).reshape(side, side)
    first = np.concatenate([cell[:-1].ravel(), cell[:, :-1].ravel()])
    second = np.concatenate([cell[1:].ravel(), cell[:, 1:].ravel()])
    rim = np.concatenate([cell[0], cell[-1], cell[:, 0], cell[:, -1]])
    pumps, wells = np.eye(side**2)[:, cell[3::8, 3::8].ravel()], cell[1::3, 1::3].ravel()

    def heads(log_k: Array) -> Array:
        k = jnp.exp(log_k)
        face = 2 * k[first] * k[second] / (k[first] + k[second])
        coupling = jnp.zeros((side**2, side**2)).at[first, second].set(face).at[second, first].set(face)
        diagonal = coupling.sum(1).at[rim].add(2 * k[rim])
        return jnp.linalg.solve(jnp.diag(diagonal) - coupling, pumps)[wells]

    u, v = (c.ravel() for c in np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j])
    truth = 1.5 * np.exp(-((u - 0.3) ** 2 + (v - 0.6) ** 2) / 0.04) - np.exp(-((u - 0.75) ** 2) / 0.02)
    noise = 1e-3
    data = np.asarray(heads(jnp.asarray(truth))) + noise * rng.randn(25, 4)

    def fun(log_k: Array) -> Array:
        roughness = jnp.sum((log_k[first] - log_k[second]) ** 2)
        return 0.5 * jnp.sum(((heads(log_k) - data) / noise) ** 2) + 5 * roughness

    return fun, np.zeros(side**2), None


def deblurring() -> Model:
    """A blurred, noisy 64 x 64 photograph, with a total-variation penalty and pixels in [0, 1]."""
    rng = np.random.RandomState(1)
    gray = datasets.load_sample_image("china.jpg")[100:228, 100:228].mean(2)
    truth = np.clip((gray.reshape(64, 2, 64, 2).mean((1, 3)) - 40) / 180, 0, 1)
    blur = np.exp(-0.5 * (np.subtract.outer(np.arange(64), np.arange(64)) / 1.5) ** 2)
    blur /= blur.sum(1, keepdims=True)
    data = blur @ truth @ blur.T + 0.01 * rng.randn(64, 64)

    def fun(x: Array) -> Array:
        image = x.reshape(64, 64)
        return 0.5 * jnp.sum((blur @ image @ blur.T - data) ** 2) + 5e-4 * _total_variation(image, 1e-2)

    return fun, np.clip(data, 0, 1).ravel(), _box(0, 1, 64**2)


def pharmacokinetics() -> Model:
    """A two-compartment model with saturable elimination, in hours, litres and milligrams."""
    rng, dt = np.random.RandomState(2), 0.125
    doses = np.array([100.0, 400.0, 1200.0])
    samples = (np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24]) / dt).astype(int) - 1

    def concentrations(p: Array) -> Array:
        absorption, volume, tissue_volume, exchange, top_rate, half_saturation = p

        def rate(amounts: Array) -> Array:
            gut, plasma, tissue = amounts[0], amounts[1] / volume, amounts[2] / tissue_volume
            flow, cleared = exchange * (plasma - tissue), top_rate * plasma / (half_saturation + plasma)
            return jnp.stack([-absorption * gut, absorption * gut - flow - cleared, flow])

        def runge_kutta(y: Array, _: None) -> tuple[Array, Array]:
            k1 = rate(y)
            k2 = rate(y + dt / 2 * k1)
            k3 = rate(y + dt / 2 * k2)
            y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + rate(y + dt * k3))
            return y, y[1] / volume

        return jax.lax.scan(runge_kutta, jnp.zeros((3, 3)).at[0].set(doses), length=192)[1][samples]

    truth = jnp.array([1.2, 35.0, 140.0, 12.0, 45.0, 4.0])
    data = np.asarray(concentrations(truth)) * (1 + 0.05 * rng.randn(12, 3))

    def fun(p: Array) -> Array:
        return 0.5 * jnp.sum(((concentrations(p) - data) / (0.05 * data)) ** 2)

    bounds = _box([0.05, 10, 10, 0.5, 1, 1], [5, 200, 1000, 50, 150, 50], 6)
    return fun, np.array([0.7, 50.0, 100.0, 5.0, 20.0, 2.0]), bounds


def logistic() -> Model:
    """Ridge logistic regression on the breast-cancer data, whose raw columns span six decades."""
    features, labels = datasets.load_breast_cancer(return_X_y=True)

    def fun(w: Array) -> Array:
        margins = (2.0 * labels - 1) * (features @ w[1:] + w[0])
        return jnp.sum(jax.nn.softplus(-margins)) + 0.5 * jnp.sum(w[1:] ** 2)

    return fun, np.zeros(31), None


def network() -> Model:
    """A physics-informed tanh network of 337 weights, for Poisson's equation on the unit square."""
    rng, shapes = np.random.RandomState(3), [(2, 16), (16, 16), (16, 1)]
    inside, t = rng.rand(128, 2), np.linspace(0, 1, 12)
    edge = np.concatenate([np.stack(p, 1) for c in (0 * t, 0 * t + 1) for p in ((t, c), (c, t))])
    source = 2 * np.pi**2 * np.sin(np.pi * inside).prod(1)
    layers = [np.vstack([rng.randn(a, b) * np.sqrt(2 / (a + b)), np.zeros(b)]) for a, b in shapes]
    splits = np.cumsum([layer.size for layer in layers])[:-1]

    def u(weights: Array, point: Array) -> Array:
        *hidden, last = (w.reshape(-1, b) for w, (_, b) in zip(jnp.split(weights, splits), shapes, strict=True))
        h = 2 * point - 1
        for layer in hidden:
            h = jnp.tanh(h @ layer[:-1] + layer[-1])
        return (h @ last[:-1] + last[-1])[0]

    def fun(weights: Array) -> Array:
        laplacian = jax.vmap(lambda p: jnp.trace(jax.hessian(u, 1)(weights, p)))(inside)
        boundary = jax.vmap(u, (None, 0))(weights, edge)
        return jnp.mean((laplacian + source) ** 2) + 10 * jnp.mean(boundary**2)

    return fun, np.concatenate([layer.ravel() for layer in layers]), None


def tomography() -> Model:
    """A non-negative 32 x 32 attenuation map, from photon counts along 18 x 32 rays."""
    rng, side, photons = np.random.RandomState(4), 32, 1e4
    u, v = (c.ravel() for c in np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j])
    angles = np.linspace(0, np.pi, 18, endpoint=False)[:, None, None]
    offsets = u * np.cos(angles) + v * np.sin(angles) - np.linspace(-1, 1, side)[:, None]
    rays = np.maximum(0, 1 - np.abs(offsets) * (side - 1) / 2).reshape(-1, side**2) * 2 / side
    ellipses = [
        (0, 0, 0.9, 0.7, 2.0),
        (0, 0, 0.8, 0.6, -1.2),
        (0.3, 0.2, 0.2, 0.3, 0.5),
        (-0.4, -0.1, 0.15, 0.15, -0.6),
    ]
    truth = sum(mu * (((u - a) / c) ** 2 + ((v - b) / d) ** 2 < 1) for a, b, c, d, mu in ellipses)
    counts = rng.poisson(photons * np.exp(-rays @ truth)).astype(float)

    def fun(mu: Array) -> Array:
        log_ratio = np.log(photons / counts) - rays @ mu
        deviance = jnp.sum(counts * (jnp.expm1(log_ratio) - log_ratio))
        return deviance + 2 * _total_variation(mu.reshape(side, side), 1e-2)

    return fun, np.full(side**2, 0.5), _box(0, np.inf, side**2)


def gaussian_process() -> Model:
    """Log length scales, amplitude and noise of a Gaussian process on 150 diabetes patients."""
    features, y = (a[:150] for a in datasets.load_diabetes(return_X_y=True))
    features, y = (features - features.mean(0)) / features.std(0), (y - y.mean()) / y.std()
    squares = (features[:, None] - features) ** 2

    def fun(theta: Array) -> Array:
        kernel = jnp.exp(2 * theta[10] - 0.5 * squares @ jnp.exp(-2 * theta[:10]))
        factor = jnp.linalg.cholesky(kernel + (jnp.exp(2 * theta[11]) + 1e-6) * jnp.eye(len(y)))
        white = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        prior = 0.5 * jnp.sum((theta / 3) ** 2)
        return 0.5 * white @ white + jnp.sum(jnp.log(jnp.diag(factor))) + prior

    return fun, np.zeros(12), None


def unmixing() -> Model:
    """Non-negative factorisation of 60 mixed spectra into five components and their amounts."""
    rng, rank = np.random.RandomState(5), 5
    centres, widths = rng.uniform(0, 100, (2, rank, 3, 1)) * np.array([1, 0.05]).reshape(2, 1, 1, 1)
    spectra = np.exp(-0.5 * ((np.arange(100) - centres) / (2 + widths)) ** 2).sum(1)
    data = np.maximum(0, rng.gamma(1.0, 1.0, (60, rank)) @ spectra + 0.05 * rng.randn(60, 100))

    def fun(x: Array) -> Array:
        amounts, components = x[: 60 * rank].reshape(60, rank), x[60 * rank :].reshape(rank, 100)
        return 0.5 * jnp.sum((amounts @ components - data) ** 2) + 0.05 * jnp.sum(x**2)

    return fun, np.sqrt(data.mean() / rank) * np.abs(rng.randn(160 * rank)), _box(0, np.inf, 160 * rank)


def diffraction() -> Model:
    """Five overlapping pseudo-Voigt peaks on a sloping background, in thousands of counts and degrees."""
    rng, angle = np.random.RandomState(6), np.linspace(30, 40, 600)

    def expected(p: Array) -> Array:
        height, centre, width = p[:15].reshape(3, 5, 1)
        z, (lorentzian, left, right) = ((angle - centre) / width) ** 2, p[15:]
        peaks = height * (lorentzian / (1 + z) + (1 - lorentzian) * jnp.exp(-np.log(2) * z))
        return 1000 * (peaks.sum(0) + left + (right - left) * (angle - 30) / 10)

    lines = [[5.2, 3.6, 9.1, 0.7, 1.5], [31.77, 34.42, 36.25, 36.9, 38.4], [0.16, 0.14, 0.19, 0.25, 0.3]]
    truth = [*np.ravel(lines), 0.4, 0.21, 0.15]
    counts = rng.poisson(np.asarray(expected(jnp.array(truth)))).astype(float)

    def fun(p: Array) -> Array:
        mean = expected(p)
        return jnp.sum(mean - counts - counts * jnp.log(mean / counts))

    centres = np.array([31.8, 34.4, 36.2, 37.0, 38.5])
    x0 = np.array([5, 3, 8, 1, 1, *centres, *[0.2] * 5, 0.5, 0.2, 0.2])
    lower = [*[0] * 5, *centres - 0.3, *[0.02] * 5, 0, 1e-3, 1e-3]
    upper = [*[np.inf] * 5, *centres + 0.3, *[1] * 5, 1, np.inf, np.inf]
    return fun, x0, _box(lower, upper, 18)


def cluster() -> Model:
    """Relaxation of a thermally disordered Lennard-Jones crystallite of 108 atoms."""
    rng = np.random.RandomState(7)
    sites = np.array([p for p in itertools.product(range(6), repeat=3) if sum(p) % 2 == 0]) * 0.8
    others = 1 - np.eye(len(sites))

    def fun(x: Array) -> Array:
        atoms = x.reshape(-1, 3)
        inverse_sixth = (jnp.sum((atoms[:, None] - atoms) ** 2, -1) + 1 - others) ** -3
        return 2 * jnp.sum(others * (inverse_sixth**2 - inverse_sixth))

    return fun, (sites + 0.06 * rng.randn(*sites.shape)).ravel(), None


# Each model's label (True: held out) and reference value. The reference is the minimum, except for the
# network, whose loss has zero as a lower bound.
_MODELS: dict[Callable[[], Model], tuple[bool, float]] = {
    groundwater: (False, 94.7113473122),
    deblurring: (False, 0.315911258556),
    pharmacokinetics: (False, 17.8950073332),
    logistic: (False, 53.7946112307),
    network: (False, 0.0),
    tomography: (True, 781.341165531),
    gaussian_process: (True, 33.6563206026),
    unmixing: (True, 34.6675504899),
    diffraction: (True, 323.050203785),
    cluster: (True, -579.463858854),
}
NAMES = [model.__name__ for model in _MODELS]
TUNING = [model.__name__ for model, (held_out, _) in _MODELS.items() if not held_out]


def load(names: list[str] = NAMES) -> list[Fit]:
    """Build the named fits."""
    models, fits = dict(zip(NAMES, _MODELS, strict=True)), []
    for name in names:
        fun, x0, bounds = models[name]()
        held_out, reference = _MODELS[models[name]]
        target = reference + GAP * (float(jax.jit(fun)(x0)) - reference)
        fits.append(Fit(name, fun, x0, bounds, held_out, target))
    return fits


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    for fit in load():
        result = scipy.optimize.minimize(
            jax.jit(jax.value_and_grad(fit.fun)),
            fit.x0,
            jac=True,
            method="L-BFGS-B",
            bounds=fit.bounds and scipy.optimize.Bounds(*fit.bounds),
            options={"maxcor": 50, "ftol": 0, "gtol": 0, "maxfun": 5000},
        )
        print(f"{fit.name:18} n {fit.x0.size:5}  lowest {result.fun:.12g}  target {fit.target:.12g}")


if __name__ == "__main__":
    main()
