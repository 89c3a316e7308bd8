"""The cache of compiled programs answers as a fresh trace does, compiles only when it must, and keeps no data."""

import contextlib
import dataclasses
import functools
import gc
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from jax import lax
from jax.experimental.hijax import HiPrim
from numpy.testing import assert_allclose

from jaxlbfgs import init, run
from jaxlbfgs._problem.objective import cacheable, evaluate, trace_objective
from jaxlbfgs._tracing import program
from jaxlbfgs._tracing.program import call_compiled

X = np.array([0.5, -1.5])
LARGE = 2000


def cached(fun):
    """The value and gradient by way of the cache, as `run` takes them, without compiling a solver each time."""
    state = init(X)
    objective = cacheable(trace_objective(fun, state, (), False, "reverse"), state.x)
    value, g, _ = call_compiled(evaluate, objective, state.x)
    return [float(value), *map(float, g.blocks[0])]


def plain(fun):
    value, g = jax.jit(jax.value_and_grad(lambda x: fun(x)))(X)
    return [float(value), *map(float, g)]


def new_world():
    """All that an objective may read, and that may change between two calls."""
    return SimpleNamespace(
        small=np.ones(2), large=np.ones(LARGE), scalar=np.array(1.0), device=jnp.ones(LARGE), number=1.0, bits=True
    )


def change(world, rng):
    name, value = rng.choice([name for name in vars(world) if name != "kind"]), float(rng.integers(1, 4))
    if name in ("small", "large", "scalar"):
        getattr(world, name)[...] = value
    else:
        setattr(world, name, {"device": jnp.full(LARGE, value), "number": value, "bits": not world.bits}[name])


def reads_everything(world):
    def fun(x):
        with jax.threefry_partitionable(world.bits):
            noise = jax.random.uniform(jax.random.key(0), (2,), jnp.float32).astype(x.dtype)
        spread = jnp.mean(x[0] * world.large) + jnp.mean(x[1] * world.device)
        return jnp.sum(jnp.sin(x * world.small) + x * noise) * world.scalar + spread * world.number

    return fun


def with_jvp(fun, world):
    wrapped = jax.custom_jvp(fun)
    wrapped.defjvp(lambda x, t: (fun(*x), world.number * jnp.sum(t[0] * world.small)))
    return wrapped


def with_vjp(fun, world):
    wrapped = jax.custom_vjp(fun)
    wrapped.defvjp(lambda x: (fun(x), x), lambda x, c: (c * x * jnp.mean(x[0] * world.large) * world.number,))
    return wrapped


def with_primitive(fun, world):
    class Scaled(HiPrim):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return x * world.number

        def vjp_fwd(self, nonzero, x):
            return self(x), None

        def vjp_bwd_retval(self, _, cotangent):
            return (cotangent * world.small,)

    kind = vars(world).setdefault("kind", Scaled)  # JAX finds two primitives of one class equal.
    return lambda x: fun(kind(jax.typeof(x))(x))


def with_root(fun, world):
    def root(x):
        solve, tangent_solve = (lambda f, guess: x * world.small), (lambda g, y: y / g(jnp.ones_like(y)))
        return lax.custom_root(lambda y: y - x * world.number, x, solve, tangent_solve)

    return lambda x: fun(root(x))


def with_policy(fun, world):
    return jax.checkpoint(fun, policy=jax.checkpoint_policies.save_only_these_names("none"))


WRAPPERS = {
    "closure": lambda fun, world: fun,
    "jit": lambda fun, world: jax.jit(fun),
    "scan": lambda fun, world: lambda x: lax.scan(lambda _, row: (None, fun(row)), None, x[None])[1][0],
    "cond": lambda fun, world: lambda x: lax.cond(x[0] > -9, lambda: fun(x), lambda: x[0]),
    "checkpoint": lambda fun, world: jax.checkpoint(fun),
    "policy": with_policy,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_root": with_root,
    "hijax": with_primitive,
}


def build(names, world):
    return functools.reduce(lambda fun, name: WRAPPERS[name](fun, world), names, reads_everything(world))


@contextlib.contextmanager
def no_collection():
    """A reference cycle must not keep JAX's float32 copy of a buffer alive either."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(len(WRAPPERS)))
@pytest.mark.standard_dtypes
def test_random_changes_against_plain_jax(seed):
    rng = np.random.default_rng(seed)
    names = [*rng.choice(list(WRAPPERS), seed % 2), "jit", list(WRAPPERS)[seed]]
    with jax.enable_x64(seed % 3 == 0):
        world = new_world()
        for _ in range(4):
            change(world, rng)
            found = cached(build(names, world))
            mirror = SimpleNamespace(**{name: _copy(part) for name, part in vars(world).items() if name != "kind"})
            assert_allclose(found, plain(build(names, mirror)), rtol=1e-5, err_msg=str(names))
            gc.collect()


def _copy(leaf):
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


@pytest.mark.x32
@pytest.mark.parametrize("size", [3, LARGE])
def test_a_refilled_buffer_under_a_fresh_jit(size):
    buffer = np.zeros(size)
    with no_collection():
        for centre in (1, 2):
            buffer[:] = centre
            assert_allclose(run(jax.jit(lambda x: jnp.mean((x - buffer) ** 2)), 0.0).params, centre, rtol=1e-5)


def test_a_constant_is_not_read_through_the_array_of_an_earlier_call():
    def at(array, x):
        state = init(x)
        return call_compiled(
            evaluate,
            trace_objective(WRAPPERS["scan"](jax.jit(lambda x: x @ array), None), state, (), False, "reverse"),
            state.x,
        )

    first = np.ones(2)
    at(first, X)
    first[:] = 5
    with jax.numpy_rank_promotion("allow"):  # This makes JAX compile the cached program again.
        assert_allclose(at(np.ones(2), X).value, X.sum())


@pytest.mark.parametrize("name", WRAPPERS)
def test_new_data_compile_nothing(name, compilations):
    world = new_world()
    cached(build([name], world))
    world.large[:] = 2
    compilations.clear()
    cached(build([name], world))
    assert compilations == []


@pytest.mark.rank_promotion
@pytest.mark.filterwarnings("ignore::DeprecationWarning:(equinox|lineax|optimistix)")
def test_an_inner_optimistix_solve_compiles_once(compilations):
    def cube_roots(a):
        def fun(x):
            solver = optimistix.Newton(1e-9, 1e-9)
            return optimistix.root_find(lambda y, x: y**3 - x * a, solver, jnp.ones(2), x * x).value.sum()

        return cached(fun)[0]

    cube_roots(np.ones(2))
    compilations.clear()
    assert_allclose(cube_roots(np.full(2, 8.0)), 2 * np.cbrt(X * X).sum())
    assert compilations == []


def test_a_rule_that_is_not_understood_compiles_again():
    def at(factor):
        scale = jax.custom_batching.custom_vmap(lambda x: x)
        scale.def_vmap(lambda size, mapped, x: (factor * x, True))
        state = init(X)
        objective = trace_objective(lambda x: (scale(x).sum(), x), state, (), False, "given")
        return call_compiled(_mapped, objective, state.x)

    assert_allclose([at(1.0), at(2.0)], [X.sum(), 2 * X.sum()])


def _mapped(objective, x):
    return jax.vmap(objective)(jax.tree.map(lambda block: block[None], x)).value[0]


@pytest.mark.parametrize(
    "names", [["jit"], ["jit", "scan"], ["jit", "custom_vjp"], ["custom_root"], ["hijax"]], ids=str
)
def test_no_data_outlive_the_objective(names):
    world = new_world()
    cached(build(names, world))
    arrays = [weakref.ref(world.large), weakref.ref(world.device)]
    del world
    for _ in range(3):  # Each collection can free an entry of a cache, and so more to collect.
        gc.collect()
    assert [array() for array in arrays] == [None, None]


@dataclasses.dataclass
class Simulator:
    data: np.ndarray

    def simulate(self, x):
        return np.asarray(x) * self.data.mean()


def calling(callback):
    @jax.custom_jvp
    def simulated(x):
        return jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")

    simulated.defjvp(lambda x, t: (simulated(*x), t[0]))
    return lambda x: simulated(x).sum()


@pytest.mark.parametrize("name", ["closure", "scan"])
def test_a_host_callback_compiles_once_and_is_freed(name, compilations):
    def value(simulator):
        return cached(WRAPPERS[name](calling(simulator.simulate), None))[0]

    for factor in (2.0, 3.0):
        simulator = Simulator(np.full(LARGE, factor))
        assert value(simulator) == factor * X.sum()
        compilations.clear()
        assert value(simulator) == factor * X.sum() and compilations == []
        data = weakref.ref(simulator.data)
        del simulator
        for _ in range(3):
            gc.collect()
        assert data() is None


def test_a_jitted_solve_keeps_its_host_callback():
    def value(x):
        state = init(x)
        objective = trace_objective(calling(Simulator(np.full(2, 2.0)).simulate), state, (), False, "reverse")
        return call_compiled(evaluate, cacheable(objective, state.x), state.x).value

    compiled = jax.jit(value).lower(X).compile()
    gc.collect()
    assert compiled(X) == 2 * X.sum()


def test_jax_clears_this_cache_too():
    cached(jnp.sum)
    init({"x": X, "world": (world := new_world())}, fixed={"world": True})
    data = weakref.ref(world.large)
    del world
    jax.clear_caches()
    gc.collect()
    assert data() is None
    assert program._compiled.cache_info().currsize == 0


@pytest.mark.x32
@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit], ids=["closure", "jit"])
@pytest.mark.standard_dtypes
def test_timestamps_that_jax_would_wrap(wrap):
    milliseconds = 1_700_000_000_000 + 1000 * np.arange(5)
    with pytest.raises(ValueError, match="closes over holds the integer 1700000000000"):
        run(wrap(lambda slope: jnp.sum((slope * milliseconds - 1) ** 2)), 0.0)
    seconds = milliseconds // 1000
    assert_allclose(cached(wrap(lambda x: jnp.mean(x[0] * seconds)))[1], 1.7e9, rtol=1e-6)
