import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import minormajor as mm
from minormajor.runtime.host import threads
from minormajor.runtime.host.threads import parallel, thread_count


@pytest.fixture(autouse=True)
def three_workers(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 3)


def on_every_worker(action):
    """Runs `action(worker)` once on each of the three threads."""
    together = threading.Barrier(3, timeout=30)
    parallel(lambda worker, _: (together.wait(), action(worker)), 3)


@pytest.mark.parametrize("count", [0, 1, 2, 1000])
def test_each_index_runs_once(count):
    seen = []
    parallel(lambda _, index: seen.append(index), count)
    assert sorted(seen) == list(range(count))


def test_workers_are_distinct_threads_and_the_caller_is_the_first():
    seen = {}
    on_every_worker(lambda worker: seen.update({worker: threading.get_ident()}))
    assert sorted(seen) == [0, 1, 2] and len(set(seen.values())) == 3
    assert seen[0] == threading.get_ident()


def test_a_caller_that_finds_the_pool_busy_works_alone():
    seen = []

    def nested(_):
        caller = threading.get_ident()
        parallel(lambda worker, _: seen.append((worker, threading.get_ident() == caller)), 4)

    on_every_worker(nested)
    assert seen == [(0, True)] * 12


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_arrives_only_after_the_others_have_stopped(error, failing):
    finished = []

    def action(worker):
        if worker == failing:
            raise error
        time.sleep(0.02)
        finished.append(worker)

    with pytest.raises(error):
        on_every_worker(action)
    assert len(finished) == 2
    on_every_worker(finished.append)
    assert len(finished) == 5


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_while_waiting_for_helpers_arrives_after_them():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    finished, caller = [], threading.get_ident()

    def action(worker):
        if worker == 1:
            time.sleep(0.05)
            signal.pthread_kill(caller, signal.SIGINT)
            time.sleep(0.05)
            finished.append(worker)

    with pytest.raises(KeyboardInterrupt):
        on_every_worker(action)
    assert finished == [1]


def test_helpers_raise_no_numpy_warning():
    results = []
    with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
        on_every_worker(lambda _: results.append(np.ones(1) / 0))
    assert np.isinf(results).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_a_pool_of_its_own():
    on_every_worker(lambda _: None)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        seen = []
        try:
            on_every_worker(seen.append)
        finally:
            os._exit(len(seen))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("MINORMAJOR_THREADS", setting)
    with pytest.raises(mm.Error, match="MINORMAJOR_THREADS"):
        thread_count.__wrapped__()


@pytest.mark.slow
def test_threads_that_start_in_a_callback_keep_subnormals():
    script = """if True:
        import jax, numpy as np, minormajor as mm
        x = np.full(4_000_000, 1e-40, np.float32)
        functions = [mm.jit(lambda x: x + x, backend) for backend in ("numpy", "native")]
        first_calls = lambda v: ([f(x) for f in functions], v)[1]
        jax.jit(lambda v: jax.pure_callback(first_calls, v, v))(1.0).block_until_ready()
        assert all(f(x).all() for f in functions * 5)
    """
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"MINORMAJOR_THREADS": "3"})
