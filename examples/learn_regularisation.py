"""Learn one regularisation weight for each feature, by differentiating a validation loss through the fits.

The data are the 442 diabetes patients of Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships
them. The ten measurements and their 55 products predict the progress of the disease, and most of them say little.
An outer solve tunes the penalties on the cross-validated error of half of the patients. Each of its evaluations is
a batch of inner solves, one for each fold. The other half is the test.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import jaxlbfgs

FOLDS = 4


def load():
    data = load_diabetes()
    X, names = data.data / data.data.std(0), data.feature_names
    first, second = np.triu_indices(len(names))
    X = np.column_stack([X, X[:, first] * X[:, second]])
    names = [*names, *(f"{names[i]}*{names[j]}" for i, j in zip(first, second, strict=True))]
    return (X - X.mean(0)) / X.std(0), (data.target - data.target.mean()) / data.target.std(), np.array(names)


def fit(log_penalties, X, y, used):
    def objective(weights):
        return used @ (X @ weights - y) ** 2 + jnp.exp(log_penalties) @ weights**2

    return jaxlbfgs.run(objective, jnp.zeros(X.shape[1])).params


def validation_loss(hyper, X, y):
    def on_fold(fold):
        left_out = jnp.arange(len(y)) % FOLDS == fold
        return left_out @ (X @ fit(hyper["level"] + hyper["offsets"], X, y, ~left_out) - y) ** 2

    squares = jax.vmap(on_fold)(jnp.arange(FOLDS)).sum()
    prior = jnp.sum(hyper["offsets"] ** 2) / 2  # Without it, so many penalties overfit the folds.
    return squares + prior, squares / len(y)


def main(splits=6):
    jax.config.update("jax_enable_x64", True)
    X, y, names = load()
    start = {"level": np.array(4.0), "offsets": np.zeros(len(names))}
    print(f"{'split':>5} {'penalties':>16} {'validation':>11} {'test':>6}  least penalised")
    for split in range(splits):
        train, test = np.split(np.random.RandomState(split).permutation(len(y)), 2)
        for label, spread in [("one for all", 0.0), ("one per feature", np.inf)]:
            bounds = {"level": None, "offsets": -spread}, {"level": None, "offsets": spread}
            tuned = jaxlbfgs.run(validation_loss, start, (X[train], y[train]), bounds=bounds, has_aux=True, gtol=1e-2)
            assert tuned.converged, tuned.message
            log_penalties = tuned.params["level"] + tuned.params["offsets"]
            weights = fit(log_penalties, X[train], y[train], np.ones(len(train), bool))
            error = np.mean((X[test] @ weights - y[test]) ** 2)
            kept = ", ".join(names[np.argsort(log_penalties)[:3]]) if spread else ""
            print(f"{split:5} {label:>16} {tuned.aux:11.3f} {error:6.3f}  {kept}")


if __name__ == "__main__":
    main()
