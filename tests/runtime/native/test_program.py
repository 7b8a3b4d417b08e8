"""Native programs as a whole: callbacks, threads, and how `auto` gets there."""

import os
import subprocess
import sys

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit import auto
from minormajor.runtime.native.lowerings import LOWERINGS

X = np.random.default_rng(0).standard_normal((300, 700), np.float32)


def test_what_the_emitter_lacks_runs_on_numpy_in_the_same_loop(monkeypatch):
    monkeypatch.setitem(LOWERINGS, mm.ops["sort"], [])

    def f(x):
        return lax.fori_loop(0, 3, lambda _, x: -mnp.sort((x * 2).ravel()).reshape(x.shape) + abs(x), x)

    executable = mm.compile(mm.trace(f, X), "native")
    assert executable.backend == "native"
    assert executable.source.count("left to the host") == 1
    np.testing.assert_array_equal(executable(X), mm.jit(f, "interpreter")(X))


def test_a_file_name_stays_a_comment():
    with mm.metadata(file='a"\n  ret i1 1\x1b.py', line=1):
        module = mm.trace(lambda x: x + 1, X)
    executable = mm.compile(module, "native")
    assert "\x1b" not in executable.source
    np.testing.assert_array_equal(executable(X), X + 1)


DIGEST = """
import hashlib, numpy as np, minormajor as mm
x = np.random.default_rng(0).standard_normal((700, 900), np.float32)
f = mm.jit(lambda x: (mm.numpy.tanh(x) * mm.numpy.exp(x).sum(1, keepdims=True), x.sum(0), x.sum()), "native")
print(hashlib.sha256(b"".join(y.tobytes() for y in f(x))).hexdigest())
"""


def test_results_do_not_depend_on_the_number_of_threads():
    environments = [{**os.environ, "MINORMAJOR_THREADS": count} for count in ("1", "5")]
    one, five = (subprocess.check_output([sys.executable, "-c", DIGEST], env=env) for env in environments)
    assert one == five


def calls_until_native(executable, x):
    for count in range(1, 2000):
        np.testing.assert_array_equal(executable(x), x * 2 + 1)
        if executable.backend == "native":
            return count
    return None


def test_auto_moves_to_native_after_the_same_work_each_time():
    module = mm.trace(lambda x: x * 2 + 1, X)
    first, second = (calls_until_native(mm.compile(module), X) for _ in range(2))
    assert first == second > 1


def test_auto_stays_on_numpy_for_little_work():
    assert calls_until_native(mm.compile(mm.trace(lambda x: x * 2 + 1, X[0])), X[0]) is None


def test_without_llvm_auto_stays_on_numpy_and_native_says_why(monkeypatch):
    for name in [
        name
        for name in sys.modules
        if name.startswith(("minormajor.runtime.native.", "minormajor.runtime.llvm.engine"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.setattr(auto, "COMPILE_COST", 0)
    module = mm.trace(lambda x: x * 2 + 1, X[:30])
    assert calls_until_native(mm.compile(module), X[:30]) is None
    with pytest.raises(mm.Error, match=r"did not load.*llvmlite"):
        mm.compile(module, "native")


def fail_in(monkeypatch, name, error):
    def fail(*_):
        raise error

    monkeypatch.setenv("MINORMAJOR_CACHE", "off")
    monkeypatch.setattr(f"minormajor.runtime.native.{name}", fail)


def test_a_fault_of_the_emitter_shows_on_native_and_is_one_warning_on_auto(monkeypatch):
    fail_in(monkeypatch, "emitter.emit", KeyError("no such buffer"))
    monkeypatch.setattr(auto, "_compile_cost", lambda _: 0)
    module = mm.trace(lambda x: x * 2 + 1, X[:30])
    with pytest.raises(KeyError, match="no such buffer"):
        mm.compile(module, "native")
    executable = mm.compile(module)
    with pytest.warns(UserWarning, match="stays on numpy: KeyError: 'no such buffer'") as caught:
        results = [executable(X[:30]) for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert executable.backend == "numpy"
    np.testing.assert_array_equal(results, [X[:30] * 2 + 1] * 3)


def test_code_that_the_machine_will_not_load_is_blamed_on_the_machine(monkeypatch):
    fail_in(monkeypatch, "loader.load", OSError("no executable memory"))
    with pytest.raises(mm.Error, match=r"did not load.*no executable memory"):
        mm.compile(mm.trace(lambda x: x * 2 + 1, X[0]), "native")
