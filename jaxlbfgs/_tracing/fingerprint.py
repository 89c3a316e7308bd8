"""A hash of a program and of every bit of its data, which a compiled function can compare with an earlier one."""

import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import PyTree, is_key

WORDS = 2  # of 32 bits, so that a change goes unnoticed about once in 1e19


def fingerprint(program: Program, more: PyTree) -> jax.Array:
    """Unlike `hash`, it is the same in every process."""
    arrays, tree = jax.tree.flatten((program.data, more))
    text = repr((program.code.key.parts, tree)).encode()
    total = list(map(jnp.asarray, np.frombuffer(hashlib.sha256(text).digest(), np.uint32, WORDS)))
    for bits in (words for array in arrays for words in _as_words(jnp.asarray(array))):
        position = jnp.arange(math.prod(bits.shape), dtype=jnp.uint32).reshape(bits.shape)
        total = [_mix(word) + _mix(bits ^ _mix(position + word)).sum(dtype=jnp.uint32) for word in total]
    return jnp.stack(total)


def _as_words(array: jax.Array) -> list[jax.Array]:
    """Arrays of 32-bit words that hold all the bits of `array`, and are split over devices as it is."""
    if is_key(array):
        return [jax.random.key_data(array)]
    if array.dtype.kind == "c":
        return _as_words(array.real) + _as_words(array.imag)
    if array.dtype.itemsize < 4:
        array = array.astype(jnp.float32)
    return [lax.bitcast_convert_type(array, jnp.uint32)]


def _mix(word: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3: a one-to-one map in which each bit affects all the others."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
