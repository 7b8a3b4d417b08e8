"""Argument numbers, donation of memory that is also a constant, narrowing, `passes`, and copies of compiled things."""

import copy
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from properties import assert_same

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

compiled = pytest.mark.parametrize("backend", ["numpy", "native"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)
LARGE = 2**18


def add(a, b=np.float32(1)):  # noqa: B008
    return a + b


def test_a_negative_number_counts_from_the_last_parameter():
    for fn in (add, functools.wraps(add)(lambda *args, **kwargs: add(*args, **kwargs))):
        function = mm.jit(fn, "numpy", donate_argnums=-1)
        for _ in range(3):
            a = X.copy()
            assert_same(function(a, b=X.copy()), X + X)
            assert_same(function(a), X + 1)
            assert_same(a, X)
            assert np.shares_memory(function(a, b := X.copy()), b)
    first_rows = mm.jit(lambda x, rows=1: x[:rows], "numpy", static_argnums=-1)
    assert [len(y) for y in (first_rows(X), first_rows(X, rows=2), first_rows(X, 0), first_rows(x=X))] == [1, 2, 0, 1]
    assert len(mm.jit(lambda *args: args[0][: args[-1]], "numpy", static_argnums=-1)(X, X, 1)) == 1


def aliases():
    """Pairs of what a function closes over, and the same memory as an argument."""
    whole = np.ones(2 * LARGE, np.float32)
    yield whole, whole
    yield whole[:LARGE], whole[LARGE // 2 :][:LARGE]
    yield whole[:8], whole[:8]
    yield whole[::-1], np.frombuffer(whole.data, np.float32)
    yield np.from_dlpack(whole), whole
    tensor = mm.Tensor(whole)
    yield tensor, tensor
    yield tensor, np.asarray(tensor)


@compiled
def test_memory_that_a_function_closes_over_is_not_donated(backend):
    for start, w in aliases():
        pull = mm.jit(lambda w, start=start: 0.5 * (mnp.asarray(start) - w))
        step = mm.jit(lambda w, pull=pull: w + 1 + pull(w), backend, donate_argnums=0)
        for _ in range(5):
            w = step(w)
        assert (w == 2.9375).all() and (np.asarray(start) == 1).all()
        assert np.shares_memory(step(w), w)


def test_nor_is_memory_that_another_function_closes_over():
    weights = np.ones(LARGE, np.float32)
    reader = mm.jit(lambda x: lax.fori_loop(0, 1, lambda _, y: y + weights, x), "numpy")
    writer = mm.jit(lambda w: w + 1, "numpy", donate_argnums=0)
    for _ in range(3):
        writer(weights.copy())
    reader(np.zeros_like(weights))
    writer(weights)
    assert (reader(np.zeros_like(weights)) == 1).all()


def test_an_executable_narrows_what_jax_did():
    jax = pytest.importorskip("jax")
    wide = np.arange(3.0), np.arange(3), np.uint64(4), np.array([1j]), np.ones(1, np.float32)
    with jax.enable_x64(False):
        executable = mm.compile(mm.from_jax(lambda *xs: [x + x for x in xs], *wide), "numpy")
    for call in (executable, executable, executable, pickle.loads(pickle.dumps(executable))):
        for result, x, dtype in zip(call(*wide), wide, ["f4", "i4", "u4", "c8", "f4"]):
            assert_same(result, (x + x).astype(dtype))
    with pytest.raises(mm.Error, match="holds -2147483649, which does not fit"):
        executable(wide[0], np.array([0, -(2**31) - 1, 0]), *wide[2:])
    with pytest.raises(mm.Error, match="argument 4 is f64"):
        executable(*wide[:4], np.ones(1))
    with jax.enable_x64(False):
        assert mm.compare(mm.from_jax(jax.numpy.negative, wide[0]), wide[0]).ok


@compiled
def test_jit_runs_the_passes_that_it_is_given(backend):
    to_product = mm.rewrite("add")(lambda node: lax.mul(*node.operands))
    assert_same(mm.jit(add, backend, passes=[to_product])(X, X), X * X)
    with pytest.raises(mm.Error, match="no-such-pass"):
        mm.jit(add, backend, passes=["no-such-pass"])(X, X)


class Model:
    def __init__(self):
        self.bias = X.copy()
        self.step = mm.jit(self.plain, "native")

    def plain(self, x):
        return x + self.bias


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_functions_and_executables_can_be_copied_after_they_have_run(duplicate):
    function = mm.jit(functools.partial(mnp.add, X), "native", out_layouts=[(0, 1)])
    executable = mm.compile(mm.trace(add, mm.Shape.parse("f32[?,3]"), X), "native")
    for original, args in ((function, [X]), (executable, [X, X])):
        expected = [original(*args) for _ in range(3)][-1]
        result = duplicate(original)(*args)
        assert_same(result, X + X)
        assert result.strides == expected.strides


def test_a_deep_copy_of_a_model_uses_its_own_weights():
    model = Model()
    model.step(X)
    twin = copy.deepcopy(model)
    twin.bias += 1
    assert_same(twin.step(X), X + X + 1)


SCRIPT = """
import multiprocessing, pickle
import numpy as np, minormajor as mm

@mm.jit(backend="native", static_argnums=1)
def scaled(x, times=2):
    return x * times

class Model:
    @mm.jit
    def apply(x):
        return x

if __name__ == "__main__":
    np.kept = scaled, scaled(np.ones((1000, 1000), "f4")), mm.Tensor(np.ones(5000))  # they outlive our modules
    assert all(pickle.loads(pickle.dumps(f, protocol)) is f for f in (scaled, Model.apply) for protocol in (2, 5))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(scaled, [1, 2, 3]))
"""


@pytest.mark.slow
def test_a_pool_maps_a_decorated_function_and_the_exit_is_silent(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    ran = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (ran.stdout, ran.stderr) == ("2 4 6\n", "")
