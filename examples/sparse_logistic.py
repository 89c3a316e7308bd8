"""Logistic regression on hashed categorical features, as in click-through models, on any number of devices.

    python examples/sparse_logistic.py                       # against scikit-learn, on its handwritten digits
    python examples/sparse_logistic.py --features 1e7 --rows 1e6 --penalty l1 --line-search armijo

A row has one category in each field, hashed into that field's own table of weights. The fields are dealt out to the
devices, with their weights and their columns of the data. So the devices exchange one number for each row, and
never a weight. For several processes, start each with the same flags but its own `--process`:

    python examples/sparse_logistic.py --features 1e7 --checkpoint run --coordinator HOST:PORT --processes 2 --process 0
"""

import argparse
import contextlib
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlbfgs

FIELDS = 16  # of the generated data
SAVE_EVERY = 10  # iterations


class Data(NamedTuple):
    buckets: jax.Array  # for each field and row, the index of its weight in the field's table
    labels: jax.Array  # 1 or -1


def add_up(weights, buckets):
    """Each row's weights, summed over the fields. One field at a time keeps its table in the cache."""

    def add(total, field):
        table, indices = field
        return total + table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False), None

    return jax.lax.scan(add, jnp.zeros_like(buckets[0], weights.dtype), (weights, buckets))[0]


def margins(params, buckets):
    def over_devices(weights, buckets):
        return jax.lax.psum(add_up(weights, buckets), "fields")

    mesh = jax.typeof(buckets).sharding.mesh
    total = add_up if mesh.empty else jax.shard_map(over_devices, mesh=mesh, in_specs=P("fields"), out_specs=P())
    return total(params["weights"], buckets) + params["bias"]


def loss(params, data, l2):
    misfit = jnp.logaddexp(0, -data.labels * margins(params, data.buckets))
    return misfit.sum() + l2 / 2 * jnp.sum(params["weights"] ** 2)


def zeros(fields, table, dtype=None, sharding=None):
    return {"weights": jnp.zeros((fields, table), dtype, device=sharding), "bias": np.zeros((), dtype or np.float32)}


@jax.jit
def units(start, buckets):
    """One over the square root of each weight's curvature at zero. Common and rare categories differ a thousandfold."""
    counts = jax.grad(lambda params: margins(params, buckets).sum())(start)
    return jax.tree.map(lambda count: jax.lax.rsqrt(count / 4 + 1), counts)


def fit(start, data, penalty="l2", strength=1.0, **options):
    """`start` is `zeros(...)` or a saved state. `strength` is scikit-learn's 1 / C, and spares the bias."""
    if not isinstance(start, jaxlbfgs.State):
        options = {"scale": units(start, data.buckets)} | options
    if penalty == "l2":
        return jaxlbfgs.run(loss, start, (data, strength), **options)
    return jaxlbfgs.run(loss, start, (data, 0.0), l1={"weights": strength, "bias": 0.0}, **options)


def generate(rows, table, fields=range(FIELDS)):
    """The labels, and the buckets of some fields, whose categories follow Zipf's law. A process makes its own."""
    labels = np.random.default_rng(0).choice(np.int8([-1, 1]), rows, p=[0.75, 0.25])

    def column(field):
        rng = np.random.default_rng(field + 1)
        categories = (float(table) ** rng.uniform(0, 1.5, rows)).astype(np.uint64)
        telling = rng.random(rows) < 0.2  # In these rows, the category's parity gives the label away.
        categories = 2 * categories + np.where(telling, labels > 0, rng.random(rows) < 0.5)
        return ((categories * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) % np.uint64(table)).astype(np.int32)

    return Data(np.stack([column(field) for field in fields]), labels)


def as_matrix(buckets, table):
    """The same features as scikit-learn takes them."""
    from scipy.sparse import csr_array

    fields, rows = buckets.shape
    columns = (buckets + table * np.arange(fields, dtype=np.int32)[:, None]).T.ravel()
    starts = np.arange(0, columns.size + 1, fields, dtype=np.int32)
    return csr_array((np.ones(columns.size), columns, starts), shape=(rows, fields * table))


def compare_on_digits(table=32):
    """Is a digit odd? Each field is a pair of neighbouring pixels, and its category their two coarse shades."""
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression

    images, digits = load_digits(return_X_y=True)
    shades = (images // 4).astype(np.uint8).reshape(len(images), -1, 2)
    buckets = np.int32([[zlib.crc32(pair.tobytes()) % table for pair in row] for row in shades]).T
    labels = np.where(digits % 2, 1, -1).astype(np.int8)
    train, test = Data(buckets[:, :1200], labels[:1200]), Data(buckets[:, 1200:], labels[1200:])

    def show(name, params, penalty):
        weights = params["weights"]
        value = loss(params, train, 1.0) if penalty == "l2" else loss(params, train, 0.0) + abs(weights).sum()
        accuracy = np.mean(np.sign(margins(params, test.buckets)) == test.labels)
        print(f"{penalty:>7}  {name:<24}{value:10.4f}{np.count_nonzero(weights):9}{accuracy:10.3f}")
        return value

    print(f"penalty  {'solver':<24}{'loss':>10}{'nonzero':>9}{'accuracy':>10}")
    for penalty, line_search in (("l2", "wolfe"), ("l1", "armijo")):
        result = fit(zeros(len(buckets), table), train, penalty, line_search=line_search)
        ours = show(f"jaxlbfgs, {line_search}", result.params, penalty)
        solver = {"solver": "saga", "l1_ratio": 1} if penalty == "l1" else {"solver": "lbfgs", "tol": 1e-6}
        model = LogisticRegression(max_iter=10_000, random_state=0, **solver)
        model.fit(as_matrix(train.buckets, table).toarray(), train.labels)  # On a sparse matrix, saga damps the bias.
        params = {"weights": jnp.asarray(model.coef_.reshape(-1, table)), "bias": model.intercept_[0]}
        theirs = show(f"scikit-learn, {model.solver}", params, penalty)
        assert result.converged and abs(ours / theirs - 1) < 1e-4


def on_devices(rows, table, dtype=None):
    """The start and the generated data, with the fields split over all the devices of all the processes."""
    if FIELDS % jax.device_count():
        raise ValueError(f"The {FIELDS} fields cannot be dealt out evenly to {jax.device_count()} devices.")
    by_field = NamedSharding(jax.make_mesh((jax.device_count(),), ("fields",), (AxisType.Auto,)), P("fields"))
    buckets = jax.make_array_from_callback(
        (FIELDS, rows), by_field, lambda index: generate(rows, table, range(FIELDS)[index[0]]).buckets
    )
    return zeros(FIELDS, table, dtype, by_field), Data(buckets, jnp.asarray(generate(rows, table, [0]).labels))


def train(start, data, checkpoint=None, **options):
    """As `fit`. With a `checkpoint` it goes on from the last one saved there, and saves more."""
    if checkpoint is None:
        return fit(start, data, **options)

    def save(result):
        if result.iterations % SAVE_EVERY == 0:
            jaxlbfgs.save(checkpoint, result.state)

    with contextlib.suppress(FileNotFoundError):
        start = jaxlbfgs.load(checkpoint, like=start)
    return fit(start, data, callback=save, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--features", type=float, help="fit generated data with this many weights")
    parser.add_argument("--rows", type=float, default=1e5)
    parser.add_argument("--penalty", choices=["l2", "l1"], default="l2")
    parser.add_argument("--strength", type=float, default=1.0)
    parser.add_argument("--line-search", choices=["wolfe", "armijo"], default="wolfe")
    parser.add_argument("--checkpoint", help="a path that all the processes can reach")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    flags = parser.parse_args()
    if flags.features is None:
        return compare_on_digits()
    if flags.coordinator:
        jax.distributed.initialize(flags.coordinator, flags.processes, flags.process)
    start, data = on_devices(int(flags.rows), int(flags.features) // FIELDS)
    options = {"penalty": flags.penalty, "strength": flags.strength, "line_search": flags.line_search}
    result = train(start, data, flags.checkpoint, progress=jax.process_index() == 0, **options)
    nonzero = int(jnp.count_nonzero(result.params["weights"]))  # Every process takes part in this sum.
    if jax.process_index() == 0:
        print(f"{result.message}\n{nonzero:,} nonzero weights, on {jax.device_count()} devices.")


if __name__ == "__main__":
    main()
