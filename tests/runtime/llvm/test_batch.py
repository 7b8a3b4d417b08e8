"""A program compiles in parts, on any number of threads, to the same code."""

import sys
import threading

import numpy as np
import pytest

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.runtime.llvm import batch, parts
from minormajor.runtime.llvm.engine import host_machine
from minormajor.runtime.native.emitter import emit

X = np.random.default_rng(0).random((40, 70), np.float32)


def many_kernels(x):
    """Tasks that share a function, and a loop that inlines its own."""
    total = mm.lax.fori_loop(0, 5, lambda i, total: total * 0.5 + x[i, i], x[0, 0])
    return total, [mm.numpy.tanh(x[:rows, rows:]).max(rows % 2) for rows in range(3, 12)]


@pytest.mark.parametrize("lines", [1, 500, 10**9])
def test_wherever_the_cuts_fall_the_result_is_the_same(monkeypatch, lines):
    total, maxima = mm.jit(many_kernels, "native")(X)
    monkeypatch.setattr(parts, "_PART_LINES", lines)
    executable = mm.compile(mm.trace(many_kernels, X), "native")
    np.testing.assert_equal(executable(X), (total, *maxima))
    np.testing.assert_allclose(maxima[0], np.tanh(X[:3, 3:]).max(1), rtol=1e-6)


def test_any_number_of_threads_makes_the_same_bytes(monkeypatch):
    monkeypatch.setattr(parts, "_PART_LINES", 50)
    plan = program_of(mm.compile(mm.trace(many_kernels, X), "native").module).plan
    artifacts = []
    for workers in (1, 2, 8):
        monkeypatch.setattr(batch, "thread_count", lambda workers=workers: workers)
        artifacts.append(emit(plan))
    assert len(artifacts[0].objects) > 4
    assert len({artifact.to_bytes() for artifact in artifacts}) == 1


def test_an_interrupted_batch_leaves_no_thread_and_no_lock(monkeypatch):
    monkeypatch.setattr(batch, "thread_count", lambda: 4)
    modules = batch.Batch(host_machine())
    interval = sys.getswitchinterval()
    with pytest.raises(KeyboardInterrupt), modules.compiling():
        for number in range(6):
            modules.add(f"define void @f{number}() {{\n  ret void\n}}")
        raise KeyboardInterrupt
    assert not [thread for thread in threading.enumerate() if thread.name == "minormajor-llvm"]
    assert sys.getswitchinterval() == interval
    results = []
    other = threading.Thread(target=lambda: results.append(mm.jit(lambda x: x + 1, "native")(X)), daemon=True)
    other.start()
    other.join(60)
    np.testing.assert_array_equal(results, [X + 1])
