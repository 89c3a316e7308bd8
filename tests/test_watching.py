"""`progress`, `callback` and Ctrl-C."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlbfgs
from jaxlbfgs import Status
from jaxlbfgs._engine.host import eager, monitor, traced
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
    monkeypatch.setattr(monitor, "STRETCH_SECONDS", 0)
    eager._pace.cache_clear()


def test_pauses_change_nothing(request):
    whole = solve()
    request.getfixturevalue("short_stretches")
    jax.tree.map(np.testing.assert_array_equal, solve(), whole)


def test_a_repeated_solve_starts_at_the_pace_it_has_learnt(monkeypatch):
    monkeypatch.setattr(monitor, "STRETCH_SECONDS", 1e6)
    solve()
    calls, call = [], eager.call_compiled
    monkeypatch.setattr(eager, "call_compiled", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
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


def test_history_is_not_copied_for_a_callback_that_keeps_none_of_it():
    addresses, points = set(), []

    def callback(result):
        addresses.add(max(jax.tree.leaves(result.state.model), key=np.size).unsafe_buffer_pointer())
        points.append(result.params)

    solve(callback=callback)
    assert len(addresses) == 1
    assert len({float(point[0]) for point in points}) > 10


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


@pytest.mark.parametrize(("options", "name"), [({"progress": "yes"}, "progress"), ({"callback": 3}, "callback")])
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
    assert not traced._sessions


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
        if result.iterations == 3 and not any(s.interrupt.error for s in traced._sessions.values()):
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
