"""The unconstrained and bounded CUTEst problems of `sif2jax`, as flat objectives.

Importing `sif2jax` takes about a minute, so the first call exports each objective's value and gradient to
`benchmarks/results/`, and later calls read them from there.

`python -m benchmarks.cutest_problems` lists the problems.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.flatten_util import ravel_pytree

RESULTS = Path(__file__).parent / "results"
MAX_SIZE = 10_000

Half = Literal["tuning", "held-out"]


@dataclass(frozen=True)
class Problem:
    """Minimise `fun` from `x0`, which lies in the box; `lower` and `upper` are infinite where unbounded.

    `fun` has first derivatives only. Differentiating it costs one call of `value_and_grad`.
    """

    name: str
    fun: Callable[[jax.Array], jax.Array]
    x0: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    half: Half
    value_and_grad: Callable[[Any], tuple[jax.Array, jax.Array]]

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())


def load(half: Half | None = None, dtype: Literal["float64", "float32"] = "float64") -> list[Problem]:
    """The problems in order of name, which alternate between the tuning half and the held-out half.

    Turns on x64 and JAX's persistent compilation cache. The float32 objectives compute in float32 throughout.
    """
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_compilation_cache_dir", str(RESULTS / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    path = RESULTS / f"sif2jax-{version('sif2jax')}-{dtype}.pickle"
    if not path.exists():
        RESULTS.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps([_export(source, dtype) for source in _sources()]))
    records = pickle.loads(path.read_bytes())
    problems = [_restore(*record, "held-out" if i % 2 else "tuning") for i, record in enumerate(records)]
    return [problem for problem in problems if half in (None, problem.half)]


def _sources() -> list[Any]:
    import sif2jax

    listed = (
        *sif2jax.unconstrained_minimisation_problems,
        *sif2jax.bounded_minimisation_problems,
        *sif2jax.bounded_quadratic_problems,
    )
    distinct = {source.name: source for source in listed}
    return [distinct[name] for name in sorted(distinct) if _size(distinct[name]) <= MAX_SIZE]


def _size(source: Any) -> int:
    return sum(np.size(leaf) for leaf in jax.tree.leaves(source.y0))


def _export(source: Any, dtype: str) -> tuple[str, bytearray, np.ndarray, np.ndarray, np.ndarray]:
    def flat(tree: Any) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(dtype)

    # With x64 off, the objective's own constants are float32 too.
    with jax.enable_x64(dtype == "float64"):
        start, args = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), source.y0), source.args
        x0, unravel = flat(start), ravel_pytree(start)[1]
        bounds = getattr(source, "bounds", None) or (-np.inf, np.inf)
        lower, upper = (np.broadcast_to(flat(bound), x0.shape).copy() for bound in bounds)
        both = jax.value_and_grad(lambda x: jnp.asarray(source.objective(unravel(x), args), dtype).reshape(()))
        program = export.export(jax.jit(both))(x0).serialize()
    return source.name, program, np.clip(x0, lower, upper), lower, upper


def _restore(
    name: str, program: bytearray, x0: np.ndarray, lower: np.ndarray, upper: np.ndarray, half: Half
) -> Problem:
    value_and_grad = jax.jit(export.deserialize(program).call)

    @jax.custom_jvp
    def fun(x: jax.Array) -> jax.Array:
        return value_and_grad(x)[0]

    @fun.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, grad = value_and_grad(*primals)
        return value, jnp.vdot(grad, tangents[0])

    return Problem(name, fun, x0, lower, upper, half, value_and_grad)


if __name__ == "__main__":
    for problem in load():
        print(f"{problem.name:14}{problem.x0.size:7}  {problem.half:9}{'bounded' if problem.bounded else ''}")
