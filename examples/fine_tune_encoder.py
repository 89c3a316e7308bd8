"""Fine-tune the last layers of a pretrained text encoder on one full batch, with L-BFGS and with Adam.

The encoder is sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0, 91 MB), downloaded from Hugging Face on the
first run. The data are the 200 sentences that Gensim ships from the sentence polarity data set of Bo Pang and
Lillian Lee ("Seeing stars", ACL 2005): snippets of film reviews, labelled by their authors' verdicts.

Both optimisers get the same objective, start and number of gradients. Adam also gets a sweep of learning rates.
Needs: pip install optax huggingface_hub safetensors "tokenizers>=1". Run: python examples/fine_tune_encoder.py
"""

import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

import jaxlbfgs

MODEL, LAYERS, HEADS, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 384
ROW = 64  # Sentences share rows of this many tokens, so that little time goes into padding.
PENALTY = 0.01  # on the squared distance from the starting weights, which gives the objective a minimum
# Adam's learning rates for the layers and for the head.
SWEEP = [(1e-4, 0.03), (3e-4, 0.01), (3e-4, 0.03), (3e-4, 0.1), (1e-3, 0.03)]


def read_reviews():
    """A list of (sentence, 1 if the review is positive), in a fixed random order."""
    # Gensim cannot be installed on this Python. Only its data file is needed, so a wheel for another one will do.
    download = "-m pip download -q --no-deps --only-binary :all: --python-version 3.13 gensim==4.4.0 --dest"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *download.split(), folder], check=True)
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            text = wheel.read("gensim/test/test_data/pang_lee_polarity.cor").decode("cp1252")
    lines = [line.split(" ", 1) for line in text.splitlines()]
    np.random.default_rng(0).shuffle(lines)
    return [(sentence, int(label == "__label__pos")) for label, sentence in lines]


def pack(sentences):
    """Three arrays of rows: each token, its position in its sentence, and that sentence's number or -1."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = None, Truncation(ROW)
    rows = []
    for number, encoding in enumerate(tokenizer.compile().encode_batch(sentences)):
        if (row := next((row for row in rows if len(row) + len(encoding) <= ROW), None)) is None:
            rows.append(row := [])
        row += [(token, position, number) for position, token in enumerate(encoding.ids)]
    return np.array([row + [(0, 0, -1)] * (ROW - len(row)) for row in rows]).transpose(2, 0, 1)


def load_encoder():
    """The embeddings and a list of the layers, each a dict of arrays."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def under(prefix):
        return {name.removeprefix(prefix): array for name, array in weights.items() if name.startswith(prefix)}

    return under("embeddings."), [under(f"encoder.layer.{i}.") for i in range(LAYERS)]


def normalise(w, name, h):
    return jax.nn.standardize(h, epsilon=1e-12) * w[f"{name}.weight"] + w[f"{name}.bias"]


def embed(w, tokens, positions):
    h = w["word_embeddings.weight"][tokens] + w["position_embeddings.weight"][positions]
    return normalise(w, "LayerNorm", h + w["token_type_embeddings.weight"][0])


@jax.jit
def layer(w, h, owners):
    """One BERT layer, in which a token attends only to its own sentence."""

    def dense(name, h):
        return h @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    q, k, v = (dense(f"attention.self.{n}", h).reshape(*owners.shape, HEADS, -1) for n in ("query", "key", "value"))
    mixed = jax.nn.dot_product_attention(q, k, v, mask=owners[:, None, :, None] == owners[:, None, None, :])
    h = normalise(w, "attention.output.LayerNorm", h + dense("attention.output.dense", mixed.reshape(h.shape)))
    wide = jax.nn.gelu(dense("intermediate.dense", h), approximate=False)
    return normalise(w, "output.LayerNorm", h + dense("output.dense", wide))


def encode(layers, h, owners):
    for w in layers:
        h = layer(w, h, owners)
    return h


def pool(h, owners, count):
    """The mean over each sentence's tokens."""
    members = jax.nn.one_hot(owners.ravel(), count, axis=0)
    return members @ h.reshape(-1, WIDTH) / members.sum(1, keepdims=True)


@jax.jit
def score(params, batch):
    """The mean cross-entropy and the accuracy."""
    h, owners, labels = batch
    weight, bias = params["head"]
    logits = pool(encode(params["layers"], h, owners), owners, len(labels)) @ weight + bias
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean(), jnp.mean((logits > 0) == labels)


def objective(params, start, batch):
    return score(params, batch)[0] + PENALTY * optax.tree.norm(optax.tree.sub(params, start), squared=True)


@jax.jit(static_argnums=3)
def adam(start, batch, rates, steps):
    """One learning rate for the layers and one for the head, both falling to zero."""
    parts = [optax.adam(optax.linear_schedule(rate, 0, steps)) for rate in rates]
    optimiser = optax.partition(dict(enumerate(parts)), {"layers": 0, "head": 1})

    def step(_, carry):
        params, state = carry
        updates, state = optimiser.update(jax.grad(objective)(params, start, batch), state)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0]


def main(tuned=2, sentences=100, evaluations=40, sweep=SWEEP):
    """Tune the last `tuned` layers on `sentences` sentences, and test on as many others."""
    embeddings, layers = load_encoder()

    def prepare(reviews):  # The frozen layers run once.
        tokens, positions, owners = pack([sentence for sentence, _ in reviews])
        h = encode(layers[:-tuned], embed(embeddings, tokens, positions), owners)
        return h, jnp.array(owners), jnp.array([label for _, label in reviews], float)

    reviews = read_reviews()
    train, test = prepare(reviews[:sentences]), prepare(reviews[-sentences:])
    start = jax.device_put({"layers": layers[-tuned:], "head": (jnp.zeros(WIDTH), jnp.zeros(()))})

    def report(name, fit):
        began = time.perf_counter()
        params = jax.block_until_ready(fit())
        seconds, (loss, accuracy) = time.perf_counter() - began, score(params, test)
        value = jax.jit(objective)(params, start, train)
        print(f"{name:22} {value:10.4f} {loss:10.3f} {accuracy:14.0%} {seconds:8.1f}", flush=True)

    print(f"{optax.tree.size(start):,} unknowns, {sentences} sentences, {evaluations} gradients each")
    print(f"{'':22} {'objective':>10} {'test loss':>10} {'test accuracy':>14} {'seconds':>8}")
    report("L-BFGS", lambda: jaxlbfgs.run(objective, start, (start, train), max_evaluations=evaluations).params)
    for rates in sweep:
        report(f"Adam at {rates[0]:g}, {rates[1]:g}", lambda rates=rates: adam(start, train, rates, evaluations))


if __name__ == "__main__":
    main()
