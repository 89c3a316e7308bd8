"""`progress`, `callback`, `max_seconds` and Ctrl-C."""

import faulthandler
import signal
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlbfgs
from jaxlbfgs import Status
from jaxlbfgs._engine.host import loop, session
from jaxlbfgs._engine.host.solve import _pace
from tests.problems import ROSENBROCK_START as START
from tests.problems import rosenbrock

STARTS = np.stack([START, START / 2, np.ones(6)])  # The last one is the minimiser.


def solve(start=START, **options):
    return jaxlbfgs.run(rosenbrock, start, **options)


def solve_batch(**options):
    return jax.vmap(lambda start: solve(start, **options))(STARTS)


def last_line(text):
    return text.replace("\r", "\n").strip().splitlines()[-1]


@pytest.fixture
def short_stretches(monkeypatch):
    """Pause after every evaluation, as a slow objective would make a solve do."""
    monkeypatch.setattr(session, "STRETCH_SECONDS", 0)
    _pace.cache_clear()


def test_pauses_change_nothing(request):
    whole = solve()
    request.getfixturevalue("short_stretches")
    jax.tree.map(np.testing.assert_array_equal, solve(), whole)


def test_a_repeated_solve_starts_at_the_pace_it_has_learnt(monkeypatch):
    monkeypatch.setattr(session, "STRETCH_SECONDS", 1e6)
    solve()
    calls, call = [], loop.call_compiled
    monkeypatch.setattr(loop, "call_compiled", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
    assert solve().converged
    assert len(calls) == 1


@pytest.mark.usefixtures("short_stretches")
def test_callback_sees_each_iterate_once_and_may_keep_it():
    seen = []
    result = solve(callback=seen.append)
    assert [int(r.iterations) for r in seen] == list(range(1, int(result.iterations) + 1))
    assert [int(r.status) for r in seen] == [Status.RUNNING] * (len(seen) - 1) + [result.status]
    np.testing.assert_allclose([r.value for r in seen[:9]], [rosenbrock(np.array(r.params)) for r in seen[:9]])
    np.testing.assert_array_equal(result.params, solve().params)
    np.testing.assert_array_equal(solve(seen[7].state).params, result.params)


def test_callback_may_keep_another_handle_on_the_state():
    kept = []
    result = solve(callback=lambda r: kept.append(jax.device_put(r.state, jax.devices()[0])))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(kept))
    assert kept[-1].result().value == result.value


def raise_stop_iteration():
    raise StopIteration


@pytest.mark.parametrize("stop", [lambda: True, lambda: np.True_, lambda: jnp.array(True), raise_stop_iteration])
def test_callback_stops_a_solve_that_can_be_resumed(stop):
    result = solve(callback=lambda r: stop() if r.iterations == 5 else None)
    assert (result.status, result.iterations, result.converged) == (Status.STOPPED, 5, False)
    assert result.state.done
    assert "callback" in result.message
    np.testing.assert_array_equal(solve(result.state).params, solve().params)


def test_only_a_boolean_stops_and_never_undoes_convergence():
    assert solve(callback=lambda r: 12).converged
    assert solve(callback=lambda r: r.converged).converged


def test_callbacks_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        solve(callback=lambda r: 1 / 0)


@pytest.mark.parametrize(
    ("options", "name"),
    [({"progress": "yes"}, "progress"), ({"callback": 3}, "callback"), ({"max_seconds": "1"}, "max_seconds")],
)
def test_misuse(options, name):
    with pytest.raises(TypeError, match=name):
        solve(**options)


@pytest.mark.parametrize("run", [solve, solve_batch])
def test_a_new_callback_or_bar_compiles_nothing(run, compilations):
    run(callback=lambda r: True)
    compilations.clear()
    run(callback=lambda r: r.iterations.item() == 3, progress=True)
    assert not compilations


def test_bar(capsys):
    result = solve(progress=True, max_iterations=7)
    out, err = capsys.readouterr()
    assert not out
    assert all(part in last_line(err) for part in ("7/7", f"value={result.value:.9g}", "gradient=", "MAX_ITERATIONS"))


def test_an_unwatched_program_has_no_callback():
    assert "callback" not in str(jax.make_jaxpr(solve)(START))


def test_under_jit_each_execution_has_its_own_bar_and_calls(capsys):
    seen = []

    def callback(result):
        seen.append(result)
        return result.iterations == 9

    def fun(x):
        return rosenbrock(x), jax.random.key(1)

    jitted = jax.jit(lambda x: jaxlbfgs.run(fun, x, has_aux=True, progress=True, callback=callback))
    for start in STARTS[:2]:
        seen.clear()
        result = jax.block_until_ready(jitted(start))
        assert result.status == Status.STOPPED
        assert [r.iterations for r in seen] == list(range(1, 10))
        np.testing.assert_array_equal(seen[-1].params, result.params)
        np.testing.assert_allclose(seen[2].value, rosenbrock(seen[2].params))
        assert seen[2].aux == jax.random.key(1)
        line = last_line(capsys.readouterr().err)
        assert "9it" in line
        assert "STOPPED" in line
    assert not loop._sessions


def test_under_vmap_the_callback_sees_and_stops_single_solves():
    seen = []
    whole = solve_batch(callback=seen.append)
    assert whole.converged.all()
    assert len(seen) == whole.iterations.sum()
    assert all(r.params.shape == (6,) for r in seen)

    marked = next(r.value for r in seen if r.iterations == 4)
    result = solve_batch(callback=lambda r: r.value == marked)
    np.testing.assert_array_equal(result.status, [Status.STOPPED, *whole.status[1:]])
    np.testing.assert_array_equal(result.iterations, [4, *whole.iterations[1:]])


@pytest.mark.usefixtures("short_stretches")
def test_nested_batches_share_one_bar(capsys):
    result = jax.jit(jax.vmap(jax.vmap(lambda x: solve(x, progress=True))))(np.stack([STARTS, STARTS]))
    assert result.converged.all()
    err = capsys.readouterr().err
    assert err.count("\n") == 1
    assert all(part in last_line(err) for part in ("6/6", f"lowest={result.value.min():.9g}", "gradient"))


@pytest.mark.usefixtures("short_stretches")
def test_ctrl_c_in_the_middle_of_a_compiled_stretch(ctrl_c):
    calls = []

    def count(_):
        calls.append(1)
        if len(calls) == 12:
            ctrl_c()

    @jax.jit
    def fun(x):
        jax.debug.callback(count, x)
        return rosenbrock(x)

    with pytest.raises(KeyboardInterrupt) as caught:
        jaxlbfgs.run(fun, START)
    result = jaxlbfgs.interrupted()
    assert caught.type is KeyboardInterrupt
    assert caught.value.result is result
    assert (result.status, result.converged) == (Status.INTERRUPTED, False)
    assert result.evaluations in (12, 13)  # The main thread may learn of the signal one stretch late.
    assert result.value < rosenbrock(START)
    np.testing.assert_array_equal(jaxlbfgs.run(fun, result.state).params, jaxlbfgs.run(fun, START).params)


@pytest.mark.parametrize(("presses", "finished"), [(1, [True]), (2, [])])
def test_first_ctrl_c_lets_the_callback_finish(ctrl_c, presses, finished):
    done = []

    def callback(result):
        for _ in range(presses):
            ctrl_c()
        done.append(True)

    with pytest.raises(KeyboardInterrupt) as caught:
        solve(callback=callback)
    assert done == finished
    assert (caught.value.result.status, caught.value.result.iterations) == (Status.INTERRUPTED, 1)


def test_ctrl_c_at_the_last_iterate_is_not_swallowed(ctrl_c):
    with pytest.raises(KeyboardInterrupt) as caught:
        solve(callback=lambda r: ctrl_c() if r.converged else None)
    assert caught.value.result.converged


def test_ctrl_c_under_vmap(ctrl_c):
    # The callback may run on another thread, from which a signal would arrive after an unknown delay.
    def callback(result):
        if result.iterations == 3 and not any(s.interrupt.error for s in loop._sessions.values()):
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt) as caught:
        solve_batch(callback=callback)
    np.testing.assert_array_equal(caught.value.result.status[:2], Status.INTERRUPTED)
    np.testing.assert_array_equal(caught.value.result.iterations, [3, 3, 0])


def test_the_applications_own_handler_decides(ctrl_c):
    presses = []
    previous = signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    result = solve(callback=ctrl_c)
    signal.signal(signal.SIGINT, previous)
    assert result.converged
    assert len(presses) == result.iterations


def test_solve_in_another_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(solve()))
    thread.start()
    thread.join()
    assert results[0].converged


def test_the_handler_of_faulthandler_stays(ctrl_c, tmp_path):
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGINT, file)
        try:
            solve(callback=lambda r: ctrl_c() if r.iterations == 1 else None)
            ctrl_c()
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert (tmp_path / "stack").read_text().count("Current thread") == 2


@pytest.mark.x32
def test_a_checkpoint_from_under_jit_keeps_a_precision_that_only_this_thread_has(tmp_path):
    def save(result):
        jaxlbfgs.save(tmp_path / "state.npz", result)

    with jax.enable_x64(True):
        large = np.resize(START, 2000)  # JAX runs a small program on the calling thread.
        result = jax.jit(lambda x: solve(x, callback=save, max_iterations=3))(large).params.block_until_ready()
        np.testing.assert_array_equal(jaxlbfgs.load(tmp_path / "state.npz").params, result, strict=True)


@pytest.fixture
def clock(monkeypatch):
    """A clock on which each stretch takes a second, so that all have one evaluation."""
    now, learn = SimpleNamespace(seconds=1.0), session.Pace.learn

    def tick(pace, evaluations, _):
        now.seconds += 1
        learn(pace, evaluations, 1e9)

    monkeypatch.setattr(session, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    monkeypatch.setattr(session.Pace, "learn", tick)


@pytest.mark.usefixtures("clock")
def test_max_seconds_ends_a_solve_that_can_be_resumed():
    jitted = jax.jit(lambda seconds: solve(max_seconds=seconds))
    for result in (solve(max_seconds=9.5), jitted(9.5), jitted(9.5)):
        assert (result.status, result.evaluations, result.converged) == (Status.MAX_SECONDS, 10, False)
        assert result.value < rosenbrock(START) and "max_seconds" in result.message
        np.testing.assert_allclose(solve(result.state).params, solve().params, atol=1e-6)
    assert solve(max_seconds=0).evaluations == 1
    assert solve(max_seconds=1e4).converged and jitted(1e4).converged


@pytest.mark.usefixtures("clock")
def test_each_lane_has_its_own_seconds():
    result = jax.vmap(lambda seconds: solve(max_seconds=seconds))(np.array([2.5, 5.5, np.inf]))
    np.testing.assert_array_equal(result.evaluations[:2], [3, 6])
    np.testing.assert_array_equal(result.converged, [False, False, True])


def test_the_last_stretch_fits_the_time_that_is_left():
    def reply(budget):
        report = session.Report(np.int32(Status.RUNNING), 0.0, 0.0, 0, 0, False)
        return session.Session(session.UNWATCHED, session.Pace(1000)).pause(report, None, budget, lambda _: 1.0)

    assert [reply(budget).evaluations for budget in (9, 1.125, 1)] == [250, 125, 0]


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(("wrap", "refine"), [(lambda f: f, None), (jax.jit, 2)], ids=["eager", "jit, screened"])
def test_max_seconds_ends_a_multistart(wrap, refine):
    starts = np.random.default_rng(0).uniform(-2, 2, (2000, 2))
    options = {"max_seconds": 4.5, "devices": jax.devices()[:1]} | ({"refine": refine, "screen": 50} if refine else {})
    found = wrap(lambda starts: jaxlbfgs.multistart(rosenbrock, starts, **options))(starts)
    begun = found.all.evaluations > 0
    assert 0 < begun.sum() < len(starts) and (found.all.status == Status.MAX_SECONDS).all()
    np.testing.assert_array_equal(found.all.params[~begun], starts[~begun])
    np.testing.assert_allclose(found.all.value[begun], jax.vmap(rosenbrock)(found.all.params[begun]))
    assert np.isnan(found.all.value[~begun]).all()
    assert (found.best.status, found.best.value) == (Status.MAX_SECONDS, np.nanmin(found.all.value))
    assert found.best.evaluations == 5
