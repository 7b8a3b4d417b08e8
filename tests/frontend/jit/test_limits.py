"""At a limit, a program gives its value or an `mm.Error`, and Ctrl-C leaves a function as usable as it was."""

import gc
import itertools
import subprocess
import sys

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit import auto
from minormajor.ir.support.frames import OURS
from minormajor.passes.cleanup import sparse_sums

X = np.ones(8, np.float32)
LEVELS = {
    "fori_loop": lambda inner, x: lax.fori_loop(0, 1 + (x[0] < 0), lambda _, x: inner(x), x),
    "scan": lambda inner, x: lax.scan(lambda x, _: (inner(x), None), x, length=1)[0],
    "cond": lambda inner, x: lax.cond(x[0] > 0, inner, lambda x: x, x),
}


def nested(level, depth, innermost):
    return innermost if not depth else lambda x: level(nested(level, depth - 1, innermost), x)


def long_chain(x):
    for _ in range(200):
        x = mnp.abs(x + 1)
    return x


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.slow)])
@pytest.mark.parametrize("level", LEVELS)
def test_control_flow_nests_to_its_stated_limit(level, backend):
    limit = sys.getrecursionlimit()
    assert (mm.jit(nested(LEVELS[level], 64, long_chain), backend)(X) == 201).all()
    with pytest.raises(mm.Error, match="limit of 64"):
        mm.trace(nested(LEVELS[level], 65, long_chain), X)
    assert sys.getrecursionlimit() == limit


@pytest.mark.slow
def test_a_long_chain_of_complex_updates():
    def body(i, z):
        for k in range(400):
            z = lax.dynamic_update_slice(z, np.full(1, 1j, np.complex64), (i + k,))
        return z

    result = mm.jit(lambda z: lax.fori_loop(0, 3, body, z), "native")(np.zeros(20_000, np.complex64))
    assert result.sum() == 402j


def test_a_sparse_sum_in_deep_loops_looks_at_each_value_once(monkeypatch):
    def loops(depth, total, a, b, i):
        if not depth:
            return total + mnp.zeros(256).at[i].add(1 + a[0]), b, -b, i + 1
        start = total, mnp.zeros(4), mnp.zeros(4), i
        total, c, _, i = lax.fori_loop(0, mnp.minimum(i + 1, 1), lambda _, state: loops(depth - 1, *state), start)
        return total, b, c - a, i

    seen = []
    sources = sparse_sums._sources
    monkeypatch.setattr(sparse_sums, "_sources", lambda x: seen.append(x) or sources(x))
    total = mm.jit(lambda i: loops(20, mnp.zeros(256), mnp.zeros(4), mnp.zeros(4), i)[0], "numpy")(3)
    assert np.array_equal(total, np.arange(256) == 3) and 0 < len(seen) < 5000


OUT_OF_MEMORY = """
import resource, numpy as np, minormajor as mm
x = np.broadcast_to(np.float32(1), 1 << 28)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (900 << 20),) * 2)
def ramp(y):
    return mm.numpy.sort(mm.numpy.arange(x.size, dtype=np.float32) * y)[5]
calls = [mm.jit(ramp, backend) for backend in ("auto", "numpy", "interpreter", "native")]
def capture(y):  # it goes first, since the user's own array must fit, and LLVM and its threads take address space
    return mm.trace(lambda y: y * np.ones(150 << 20, "f"), y)
for call in (capture, *calls, lambda y: mm.numpy.exp(x)):
    try:
        call(np.float32(1))
    except mm.Error as error:
        assert isinstance(error, MemoryError), error
    else:
        raise AssertionError(call)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_running_out_of_memory_is_an_error_of_ours(tmp_path):
    done = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def interrupted(call, at_call):
    """Whether `call` made so many calls of our functions. Then Ctrl-C came at the start of that one."""
    calls = itertools.count()

    def watch(frame, *_):
        is_ours = frame.f_code.co_filename.startswith(OURS) and frame.f_code.co_name not in ("_release", "__del__")
        if is_ours and "<" not in frame.f_code.co_name and next(calls) == at_call:
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_first_call_that_moves(monkeypatch):
    monkeypatch.setattr(auto, "_compile_cost", lambda plan: 0)
    monkeypatch.setenv("MINORMAJOR_CACHE", "off")
    for at_call in itertools.count(1, 397):
        function = mm.jit(lambda x: lax.fori_loop(0, 3, lambda _, x: x * 2, x).sum())
        if not interrupted(lambda function=function: function(X), at_call):
            break
        assert function(X) == 64 and mnp.sum(X) == 8 and gc.isenabled()
    assert at_call > 1000
