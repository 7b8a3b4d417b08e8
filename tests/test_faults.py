"""Threads, exceptions, Ctrl-C, forks, memory and large graphs."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scaling
from properties import assert_same

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit import auto
from minormajor.ir.values.memory import ALLOCATOR

compiled = pytest.mark.parametrize("backend", ["numpy", "native"])
on_our_backends = pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])
TILED = np.arange(600 * 500, dtype=np.int32).reshape(600, 500)


def centred(x):
    """It needs threads, scratch, the arena, and a reduction across tiles."""
    y = x - x.max(1, keepdims=True)
    return (y * x.min() + y.T.reshape(x.shape))[::2]


@pytest.fixture
def eager_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("backend", ["numpy", "native", "auto"])
def test_threads_trace_compile_and_call_at_once(backend, eager_switches, monkeypatch):
    monkeypatch.setattr(auto, "COMPILE_COST_PER_OP", 0)
    monkeypatch.setattr(auto, "COMPILE_COST", 2_000_000)  # so that `auto` moves while others call
    shared, start = mm.jit(centred, backend), threading.Barrier(4)
    general = mm.compile(mm.trace(lambda x: x.sum(1) * 2, mm.Shape.parse("s32[?,500]")), backend)

    def work(number):
        start.wait()
        own = mm.jit(lambda x: lax.fori_loop(0, 3, lambda _, y: y + number, x), backend)
        arguments = [TILED + 10 * number + turn for turn in range(6)]
        results = [(shared(x), own(x), general(x[: number + 1])) for x in arguments]
        for x, (first, second, third) in zip(arguments, results):
            assert_same(first, centred(x))
            assert_same(second, x + 3 * number)
            assert np.array_equal(third, x[: number + 1].sum(1) * 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert gc.isenabled()


def test_a_trace_in_one_thread_is_not_seen_by_another():
    def function(x):
        with ThreadPoolExecutor(1) as pool:
            return x + pool.submit(mnp.negative, 2).result().item()

    assert mm.jit(function)(5) == 3


@on_our_backends
def test_an_executable_works_after_its_kernel_raised_and_when_its_kernel_calls_it(backend):
    def kernel(x):
        if x[0] < 0:
            raise KeyError("negative")
        return function(x - 3) if x[0] > 2 else x

    spec = {"inputs": ["x: double"], "outputs": ["y: double"], "shape": lambda x: x}
    op = mm.register_op("Picky", **spec, kernel=kernel, registry=mm.Registry())
    function = mm.jit(lambda x: op(x + 1) + mnp.sort(x), backend)
    for _ in range(2):
        with pytest.raises(KeyError, match="negative"):
            function(np.full(3, -5.0))
        assert function(np.full(3, 3.0)).tolist() == [6, 6, 6]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs POSIX signals")
@on_our_backends
@pytest.mark.parametrize("size", [1, 300_000])
def test_ctrl_c_ends_an_endless_loop(backend, size):
    def count(x, limit):
        return lax.while_loop(lambda s: s[0] != limit, lambda s: (s[0] + 1, s[1] * s[1]), (0, x))

    function, x = mm.jit(count, backend), np.ones(size, np.float32)
    assert function(x, 3)[0] == 3
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        function(x, -1)
    timer.join()
    assert function(x, 4)[0] == 4


def test_ctrl_c_while_tracing_leaves_the_function_usable():
    interruptions = [KeyboardInterrupt]

    def body(_, y):
        if interruptions:
            raise interruptions.pop()
        return y + 1

    function = mm.jit(lambda x: lax.fori_loop(0, 2, body, x))
    with pytest.raises(KeyboardInterrupt):
        function(1)
    assert function(1) == 3 and mnp.add(1, 1) == 2 and gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_child_calls_and_compiles_while_the_parent_does(tmp_path):
    script = """if True:
        import faulthandler, gc, os, threading, warnings
        import numpy as np, minormajor as mm
        warnings.simplefilter("ignore", DeprecationWarning)
        x, done = np.ones((600, 500), np.float32), threading.Event()
        def fresh():
            return [mm.jit(lambda x: (x * 2 - x.max(1, keepdims=True)).sum(), name) for name in ("numpy", "native")]
        def check(functions):
            assert all(function(x) == x.size for function in functions)
        def keep_busy():
            while not done.is_set():
                check(old + fresh())
        check(old := fresh())
        (busy := threading.Thread(target=keep_busy, daemon=True)).start()
        for _ in range(6):
            check(old)
            if not (child := os.fork()):
                faulthandler.dump_traceback_later(30, exit=True)
                check(old + fresh())
                os._exit(not gc.isenabled())
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        check(old)
        busy.join()  # or else Python may end it inside optree, which aborts
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@on_our_backends
@pytest.mark.parametrize(
    "function", [lambda x: x + mnp.zeros((2**22, 2**22)), lambda x: mnp.sort(x + mnp.zeros((2**22, 2**22)))[0, 0]]
)
def test_an_array_that_cannot_fit_is_refused_at_once(backend, function):
    with pytest.raises(mm.Error, match="too large") as caught:
        mm.jit(function, backend)(1.0)
    assert isinstance(caught.value, MemoryError)


def growth(work, times):
    """How many Python objects and bytes of our buffers are left by running `work`, once it is warm."""
    counts = []
    for count in (times // 5, times):
        for number in range(count):
            work(number)
        gc.collect()
        counts.append(np.array([sys.getallocatedblocks(), ALLOCATOR.usage()[0]]))
    return counts[1] - counts[0]


@compiled
def test_calls_leave_memory_flat(backend):
    function, x = mm.jit(centred, backend), TILED[:40, :80].copy()
    objects, buffers = growth(lambda _: function(x), 10_000)
    assert objects < 500 and buffers <= 0


@pytest.mark.parametrize(("backend", "times"), [("numpy", 200), ("native", 50)])
def test_compilations_leave_memory_flat(backend, times):
    objects, buffers = growth(lambda number: mm.jit(lambda x: (x * (number % 9)).sum(0), backend)(TILED[:9]), times)
    assert objects < 500 and buffers <= 0


@on_our_backends
def test_nothing_keeps_an_argument_or_a_dead_functions_weights(backend):
    x, weights = TILED.copy(), TILED.copy()
    function = mm.jit(lambda x, weights=weights: x + weights, backend)
    function(x), function(x)
    argument, constant = weakref.ref(x), weakref.ref(weights)
    del x, weights
    assert argument() is None
    del function
    gc.collect()
    assert constant() is None


def calls_made(work):
    """A cost that repeats from run to run."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        result = work()
    finally:
        sys.setprofile(None)
    return count, result


@pytest.mark.parametrize("graph", scaling.GRAPHS)
def test_work_grows_as_the_graph_does(graph, monkeypatch):
    monkeypatch.delenv("MINORMAJOR_VERIFY")
    stages = [stage for stage in scaling.STAGES if stage != "native"]
    _, small, large = (scaling.costs(scaling.GRAPHS[graph](ops), stages, calls_made) for ops in (50, 250, 1000))
    assert not {stage: large[stage] / small[stage] for stage in stages if large[stage] > 4.8 * small[stage]}


@on_our_backends
def test_nothing_recurses_on_a_graphs_depth(backend, monkeypatch):
    monkeypatch.delenv("MINORMAJOR_VERIFY")

    def deep(x):
        viewed = x
        for _ in range(sys.getrecursionlimit() + 100):
            x, viewed = -mnp.abs(x), viewed[::-1]
        return x + viewed

    module = mm.parse(str(mm.trace(deep, x := np.arange(5.0))))
    assert_same(mm.compile(module, backend)(x), deep(x))


@on_our_backends
def test_control_flow_nests_deeply_and_has_a_limit(backend):
    def nested(x, depth):
        if not depth:
            return x + 1
        if depth % 2:
            return lax.fori_loop(0, 1, lambda _, y: nested(y, depth - 1), x)
        return lax.cond(x > 0, lambda y: nested(y, depth - 1), lambda y: y, x)

    function = mm.jit(nested, backend, static_argnums=1)
    assert function(1.0, 30) == 2
    with pytest.raises(mm.Error, match="limit"):
        function(1.0, 70)
