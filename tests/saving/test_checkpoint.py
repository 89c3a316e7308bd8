"""`save` and `load`."""

import json
import os
import signal
import stat
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlbfgs
from jaxlbfgs._vectors import layout
from tests.problems import ROSENBROCK_START as START
from tests.problems import lane, rosenbrock

KILLED = """
import os, signal, sys
import jax, jaxlbfgs
from tests.problems import ROSENBROCK_START, rosenbrock

def checkpoint(result):
    if result.iterations % 5 == 0:
        jaxlbfgs.save(sys.argv[1], result.state)
    if result.iterations == 27:
        os.kill(os.getpid(), signal.SIGKILL)

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
jaxlbfgs.run(rosenbrock, ROSENBROCK_START, callback=checkpoint)
"""


class Pair(NamedTuple):
    first: jax.Array
    second: jax.Array


@pytest.fixture
def path(tmp_path):
    return tmp_path / "solve.npz"


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = (jax.random.key_data(leaf) if layout.is_key(leaf) else leaf for leaf in (a, b))
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def rewrite(path, header=(), **entries):
    with np.load(path) as file:
        arrays = dict(file) | entries
    text = json.dumps(json.loads(arrays["header"].tobytes()) | dict(header))
    arrays["header"] = np.frombuffer(text.encode(), np.uint8)
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


@pytest.mark.slow
def test_a_killed_solve_resumes_bit_for_bit_in_another_process(path):
    child = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL
    state = jaxlbfgs.load(path)
    assert state.result().iterations == 25
    resumed, whole = jaxlbfgs.run(rosenbrock, state), jaxlbfgs.run(rosenbrock, START)
    assert whole.converged
    assert_identical(*([r.params, r.value, r.grad, r.status, r.iterations] for r in (resumed, whole)))


def test_a_result_comes_back_as_a_result(path):
    result = jaxlbfgs.run(rosenbrock, START, max_iterations=9)
    jaxlbfgs.save(str(path), result)
    assert_identical(jaxlbfgs.load(str(path)), result)
    assert os.listdir(path.parent) == [path.name]


def test_containers_dtypes_and_options(path):
    params = {
        "floats": [np.float32([1, 2]), (jnp.ones((2, 1), jnp.bfloat16), None), np.float32(3), np.float16([4])],
        "by number": {2: np.complex128([1 + 2j]), 1: np.zeros((0, 2))},
        "ordered": OrderedDict(z=np.int8([1, 2]), a=np.array([True])),
        "others": ["text", 7, True, jax.random.key(3), (), {}],
    }
    lower = {"floats": 0.5, "by number": None, "ordered": None, "others": None}
    aux = {"key": jax.random.key(4, impl="rbg"), "narrow": jnp.ones(3, jnp.bfloat16), "name": "spring"}
    state = jaxlbfgs.init(params, bounds=(lower, np.inf), scale=2.0, gtol=1e-3, target=-1, trace=3, memory=4)
    state = jaxlbfgs.tell(state, 1.0, jaxlbfgs.ask(state) | {"others": None, "ordered": None}, aux)
    jaxlbfgs.save(path, state)
    assert_identical(jaxlbfgs.load(path), state)


def test_a_file_does_not_depend_on_how_leaves_are_packed(path, monkeypatch):
    params = [np.arange(2.0), np.arange(2.0, 9.0), np.arange(9.0, 12.0)]
    jaxlbfgs.save(path, jaxlbfgs.init(params, l1=0.5))
    with np.load(path) as file:
        np.testing.assert_array_equal(file["x/1"], params[1])

    monkeypatch.setattr(layout, "LARGE_LEAF", 5)
    params = tuple(params)  # a layout that no cache holds yet
    state = jaxlbfgs.load(path, like=params)
    assert len(state.x.blocks) == 2
    assert_identical(state, jaxlbfgs.init(params, l1=0.5))


@pytest.mark.parametrize("method", ["bfgs", "sr1"])
@pytest.mark.standard_dtypes
def test_dense_models_are_stored_in_the_order_of_the_leaves(path, method):
    params = [np.float32([1, 2]), np.float64([3]), np.float32([4])]  # The state packs the first with the last.
    state = jaxlbfgs.init(params, method=method)
    for _ in range(4):
        x = jaxlbfgs.ask(state)
        state = jaxlbfgs.tell(state, float(sum(np.sum(a**2) for a in x[:2])), [2 * x[0], 2 * x[1], 0 * x[2]])
    jaxlbfgs.save(path, state)
    assert_identical(jaxlbfgs.load(path), state)
    with np.load(path) as file:
        np.testing.assert_array_equal(file["model/C"].any(axis=0), [True, True, True, False])


def test_batches(path):
    starts = np.arange(24.0).reshape(2, 2, 6)
    states = jax.vmap(jax.vmap(lambda x: jaxlbfgs.init(Pair(x, jnp.int32(3)), bounds=(x[0], None))))(starts)
    jaxlbfgs.save(path, states)
    loaded = jaxlbfgs.load(path, like=Pair(np.zeros(6), 0))
    assert_identical(loaded, states)
    np.testing.assert_array_equal(jaxlbfgs.ask(lane(loaded, (1, 0))).first, starts[1, 0])


def flax_state(seed):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind the newest JAX.
    return nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: Pair(np.full(2, seed + 0.5), np.zeros(3)),
        lambda seed: eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(seed)),
        flax_state,
    ],
    ids=["named tuple", "equinox", "nnx"],
)
def test_custom_nodes_need_a_template(path, build):
    state = jaxlbfgs.init({"model": build(0)})
    jaxlbfgs.save(path, state)
    assert_identical(jaxlbfgs.load(path, like={"model": build(1)}), state)
    with pytest.raises(ValueError, match=r"params\['model'\] is a .* Pass like="):
        jaxlbfgs.load(path)


def test_objects_that_have_a_shape_come_from_the_template(path):
    params = {"x": START, "names": np.array(["a", "b"]), "dtype": np.dtype("f4")}
    jaxlbfgs.save(path, state := jaxlbfgs.init(params))
    assert_identical(jaxlbfgs.load(path, like=params), state)


def test_custom_nodes_in_aux(path):
    aux = Pair(np.ones(2), np.ones(1))
    state = jaxlbfgs.init(START, aux=aux)
    jaxlbfgs.save(path, state)
    assert_identical(jaxlbfgs.load(path, aux=aux), state)
    assert list(jaxlbfgs.load(path).result().aux) == ["first", "second"]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"model": Pair(np.ones(2), np.ones(4))}, r"like\['model'\].second has shape \(4,\), but the file has \(3,\)"),
        ({"other": 1.0}, r"like has the children \['other'\], but the file has \['model'\]"),
        ({"model": np.ones(5)}, r"like\['model'\] is of type ndarray, but the file has Pair"),
        ({"model": Pair("text", np.ones(3))}, r"first is of type str, but the file has array"),
    ],
)
def test_a_template_that_does_not_match(path, like, message):
    jaxlbfgs.save(path, jaxlbfgs.init({"model": Pair(np.ones(2), np.ones(3))}))
    with pytest.raises(ValueError, match=message):
        jaxlbfgs.load(path, like=like)


def test_a_preconditioner_must_be_given_again(path):
    def precondition(v):
        return v / np.arange(100.0, 700.0, 100.0)

    jaxlbfgs.save(path, jaxlbfgs.run(rosenbrock, START, precondition=precondition, max_iterations=8).state)
    jaxlbfgs.save(path, jaxlbfgs.load(path))
    state = jaxlbfgs.load(path)
    with pytest.raises(ValueError, match="precondition="):
        jaxlbfgs.run(rosenbrock, state)
    with pytest.raises(ValueError, match="precondition="):
        jaxlbfgs.tell(state, 1.0, START)
    resumed, whole = (jaxlbfgs.run(rosenbrock, begin, precondition=precondition) for begin in (state, START))
    assert_identical(resumed.params, whole.params)


def test_float64_is_never_narrowed(path):
    jaxlbfgs.save(path, jaxlbfgs.init(START))
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            jaxlbfgs.load(path)
        state = jaxlbfgs.init(START)
        jaxlbfgs.save(path, state)
        assert_identical(jaxlbfgs.load(path), state)
    assert_identical(jaxlbfgs.ask(jaxlbfgs.load(path)), START.astype(np.float32))


def test_truncated_and_damaged_files(path):
    jaxlbfgs.save(path, jaxlbfgs.init(START))
    whole = path.read_bytes()
    at = whole.index(START.tobytes())
    for content in [b"", whole[:3], whole[: len(whole) // 2], whole[:-1], whole[:at] + b"?" + whole[at + 1 :]]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"solve\.npz.*truncated or damaged"):
            jaxlbfgs.load(path)


@pytest.mark.parametrize(
    "write",
    [lambda p: p.write_text("x,y\n1,2"), lambda p: np.savez(p, x=START), lambda p: np.savez(p, header=START)],
)
def test_foreign_files(path, write):
    write(path)
    with pytest.raises(ValueError, match=r"not written by jaxlbfgs\.save"):
        jaxlbfgs.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"header": {"version": 99}}, "version 99"),
        ({"gradient/0": None}, "lacks the entry 'gradient/0'"),
        ({"x/0": np.zeros(5)}, r"'x/0' has shape \(5,\)"),
        ({"x/0": np.array([None])}, "Object arrays cannot be loaded"),
    ],
)
def test_files_that_this_release_did_not_write(path, change, message):
    jaxlbfgs.save(path, jaxlbfgs.init(START))
    rewrite(path, **change)
    with pytest.raises(ValueError, match=message):
        jaxlbfgs.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fail(file, **arrays):
        file.write(b"half")
        raise OSError("disk full")

    state = jaxlbfgs.init(START)
    jaxlbfgs.save(path, state)
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="disk full"):
        jaxlbfgs.save(path, jaxlbfgs.init(2 * START))
    assert os.listdir(path.parent) == [path.name]
    assert_identical(jaxlbfgs.load(path), state)


def test_a_file_keeps_its_mode(path):
    state = jaxlbfgs.init(START)
    jaxlbfgs.save(path, state)
    for mode in (0o600, 0o664):
        path.chmod(mode)
        jaxlbfgs.save(path, state)
        assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize("is_directory", [False, True])
def test_the_new_checkpoint_is_on_the_disk_before_the_old_one_goes(path, monkeypatch, is_directory):
    def files():
        return {part.stat().st_ino for part in (path, *path.rglob("*")) if part.is_file()}

    def fsync(descriptor):
        synced[os.fstat(descriptor).st_ino] = old <= files()

    if is_directory:
        path.mkdir()
    jaxlbfgs.save(path, jaxlbfgs.init(START))
    old, synced = files(), {}
    monkeypatch.setattr(os, "fsync", fsync)
    jaxlbfgs.save(path, jaxlbfgs.init(2 * START))
    assert not old & files()
    assert all(synced[file] for file in files())
    assert synced[path.stat().st_ino] if is_directory else path.parent.stat().st_ino in synced


@pytest.mark.parametrize("name", ["layers=[64,64]", "a*b?", "two words, 100% & #1"])
def test_a_directory_may_have_any_name(tmp_path, name):
    (path := tmp_path / name / "state").mkdir(parents=True)
    jaxlbfgs.save(path, state := jaxlbfgs.init(START))
    assert_identical(jaxlbfgs.load(path), state)


def test_a_save_deletes_only_older_steps(tmp_path):
    for name in ("jaxlbfgs_1", "jaxlbfgs_1.backup", "jaxlbfgs_7.partial"):
        (tmp_path / name).mkdir()
    jaxlbfgs.save(tmp_path, jaxlbfgs.init(START))
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["jaxlbfgs_1.backup", "jaxlbfgs_2"]


def test_a_directory_that_cannot_be_read_back_leaves_the_old_one(tmp_path, monkeypatch):
    from jaxlbfgs._saving.directory import ocp

    jaxlbfgs.save(tmp_path, state := jaxlbfgs.init(START))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot read back"):
        patch.setattr(ocp.Checkpointer, "restore", None)
        jaxlbfgs.save(tmp_path, jaxlbfgs.init(2 * START))
    assert_identical(jaxlbfgs.load(tmp_path), state)


@pytest.mark.parametrize("is_directory", [False, True])
def test_saving_with_x64_off_narrows_nothing(path, is_directory):
    if is_directory:
        path.mkdir()
    result = jaxlbfgs.run(rosenbrock, START, max_iterations=9)
    with jax.enable_x64(False):
        jaxlbfgs.save(path, result)
    assert_identical(jaxlbfgs.load(path), result)


def written_by_another_release(path, saved, **like):
    jaxlbfgs.save(path, saved)
    with np.load(path) as file:
        private = {name: None for name in file if name.startswith("private/")}
    rewrite(path, {"private": {"release": "9.0", "names": ["private/other"]}}, **private)
    return jaxlbfgs.load(path, **like)


def test_another_release_keeps_all_that_a_user_can_read(path):
    def read(r):
        return r.params, r.value, r.grad, r.status, r.iterations, r.evaluations, r.trace, r.inverse_hessian(r.grad)

    saved = jaxlbfgs.run(rosenbrock, START, max_iterations=25, trace=30)
    loaded = written_by_another_release(path, saved)
    assert_identical(read(loaded), read(saved))
    resumed, cold = (jaxlbfgs.run(rosenbrock, start, trace=30) for start in (loaded.state, saved.params))
    assert resumed.converged and resumed.iterations > 25
    np.testing.assert_allclose(resumed.params, cold.params, atol=1e-6)


def test_another_release_finds_a_finished_solve_finished(path):
    saved = jaxlbfgs.run(rosenbrock, np.ones_like(START))
    resumed = jaxlbfgs.run(rosenbrock, written_by_another_release(path, saved).state)
    assert resumed.converged and resumed.value == 0


def test_another_release_with_leaves_of_every_kind(path):
    params = {"z": np.complex64([1j, 2]), "half": jnp.ones(2, jnp.bfloat16), "n": np.array([True]), "s": 1.0}
    for scale in (2.0, {"z": np.array([1.0, 2.0]), "half": 4.0, "n": None, "s": 8.0}):
        state = jaxlbfgs.init(params, scale=scale)
        assert_identical(written_by_another_release(path, state), state)


def test_misuse(path):
    state = jaxlbfgs.init(START)
    with pytest.raises(TypeError, match=r"\(path, state\)"):
        jaxlbfgs.save(state, path)
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda state: jaxlbfgs.save(path, state))(state)
    with pytest.raises(FileNotFoundError, match="directory"):
        jaxlbfgs.save(path / "below", state)
    with pytest.raises(FileNotFoundError):
        jaxlbfgs.load(path)
