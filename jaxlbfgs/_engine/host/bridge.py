"""Call the host from a compiled program: once for all the lanes of any `vmap`, and with every array as it is."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback

from jaxlbfgs._engine.host.session import Reply, Report
from jaxlbfgs._vectors.layout import is_key


def on_host(function: Callable[..., Reply], ticket: Any, report: Report, *more: Any) -> Reply:
    """`function(ticket, report, *more)` on NumPy arrays. Only the status in its reply differs between the lanes."""
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    @custom_vmap
    def call(ticket: jax.Array, report: Report, more: Any) -> Reply:
        arrays, structure = jax.tree.flatten((ticket, report, *more))
        sent, decoders = zip(*map(_encoded, arrays), strict=True)

        def receive(*sent: Any) -> Reply:
            with jax.enable_x64(x64):  # This may be another thread, which a `with` around the solve does not reach.
                return function(*jax.tree.unflatten(structure, map(operator.call, decoders, sent)))

        status = jax.ShapeDtypeStruct(report.status.shape, np.int32)
        reply = Reply(jax.ShapeDtypeStruct((), np.int32), status, jax.ShapeDtypeStruct((), np.float32))
        return io_callback(receive, reply, *sent)

    @call.def_vmap
    def batched(size: int, mapped: list[Any], ticket: jax.Array, *trees: Any) -> tuple[Reply, Reply]:
        trees = jax.tree.map(lambda a, has: a if has else lax.broadcast(a, (size,)), trees, tuple(mapped[1:]))
        return call(ticket, *trees), Reply(False, True, False)

    return call(ticket, report, more)


def _encoded(array: jax.Array) -> tuple[jax.Array, Callable[[Any], Any]]:
    """What to send, and how to read it. On a thread without x64, JAX would narrow 64-bit numbers, so their bits go."""
    dtype = array.dtype
    if is_key(array):
        impl = jax.random.key_impl(array)
        return jax.random.key_data(array), lambda bits: jax.random.wrap_key_data(bits, impl=impl)
    if dtype.itemsize < 8:
        return array, np.asarray
    return array[..., None].view(np.uint32), lambda bits: np.ascontiguousarray(bits).view(dtype)[..., 0]
