"""What the speed rests on, read from the compiled program."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlbfgs import run

MEMORY = 10


def objective(x):
    return jnp.sum(jnp.cos(x) + x * x)


@functools.cache
def compiled(size, bounded=False):
    def solve(x, bounds):
        return run(objective, x, bounds=bounds, memory=MEMORY).params

    x = jax.ShapeDtypeStruct((size,), float)
    return jax.jit(solve).lower(x, (x, x) if bounded else None).compile()


def in_loops(program):
    """The instructions of every computation but the entry, which runs once."""
    return program.as_text().split("\nENTRY ")[0]


@pytest.mark.parametrize("bounded", [False, True], ids=["free", "bounded"])
@pytest.mark.parametrize("size", [100_000, 10_000_000])
def test_the_history_is_written_in_place(size, bounded):
    history = re.findall(rf"= f32\[{MEMORY},{size}\]\S* ([\w-]+)\(", in_loops(compiled(size, bounded)))
    assert history.count("dynamic-update-slice") == 2
    assert not {"copy", "select", "concatenate", "transpose"} & set(history)


def test_the_objective_is_there_once():
    def solve(x):
        return run(objective, x).params

    text = jax.jit(solve).lower(np.ones(50)).as_text()
    assert (text.count("stablehlo.cosine"), text.count("stablehlo.sine")) == (1, 1)


@pytest.mark.parametrize("bounded", [False, True], ids=["free", "bounded"])
def test_memory_is_linear_and_within_its_limit(bounded):
    def numbers_per_unknown(size):
        sizes = compiled(size, bounded).memory_analysis()
        return (sizes.temp_size_in_bytes + sizes.output_size_in_bytes) / 8 / size

    assert numbers_per_unknown(100_000) <= 2 * MEMORY + 12
    assert numbers_per_unknown(10_000_000) == pytest.approx(numbers_per_unknown(100_000), rel=0.15)


def test_the_solver_does_not_grow_with_the_number_of_leaves():
    def products(leaves):
        def solve(tree):
            return run(lambda tree: objective(jnp.concatenate(tree)), tree).params

        return jax.jit(solve).lower([np.ones(2000 // leaves)] * leaves).as_text().count("stablehlo.multiply")

    assert products(100) == products(2)
