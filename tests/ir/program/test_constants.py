"""Arrays that a traced function uses: the values that they have at each use, and the memory that they keep."""

import gc
import tracemalloc

import jax
import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.program import constants
from minormajor.ir.values import memory

LARGE = 2**18
ZERO = np.float32(0)


def fill(buffer, _):
    buffer[...] += 1


def fill_alias(_, alias):
    alias[LARGE // 3] += 1


def swap(buffer, _):
    buffer[[1, 2]] = buffer[[2, 1]]


def negate(buffer, _):
    np.negative(buffer, out=buffer)


def refilling(write, view, dtype=np.float32):
    def function(x):
        buffer = np.arange(2 * LARGE).astype(dtype)
        alias = np.frombuffer(buffer.data, dtype)
        for step in range(3):
            x = x * 2 + mnp.asarray(view(buffer))
            if step < 2:
                write(buffer, alias)
        return x

    return function


def read_only(buffer):
    return memory.read_only(np.frombuffer(buffer.data, buffer.dtype))


@pytest.mark.parametrize("write", [fill, fill_alias, swap, negate])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1], lambda x: x[1::2], read_only])
def test_a_refilled_array_gives_the_eager_values(write, view):
    function = refilling(write, view)
    assert np.array_equal(mm.compile(mm.trace(function, ZERO), "interpreter")(ZERO), function(ZERO))
    assert np.array_equal(mm.jit(function)(ZERO), function(ZERO))


def mapped(path, size):
    np.save(path, np.ones((size, size), np.float32))
    return np.load(path, mmap_mode="r"), np.load(path, mmap_mode="r+")


def writable(_, size):
    return (np.ones((size, size), np.float32),) * 2


def frozen_after_a_view(_, size):
    weights = np.ones((size, size), np.float32)
    alias = weights[:]
    weights.flags.writeable = False
    return weights, alias


def read_only_buffer(_, size):
    alias = np.ones((size, size), np.float32)
    return np.asarray(alias.data.toreadonly()), alias


CAPTURES = {
    "jit": lambda f, x: mm.jit(f),
    "native": lambda f, x: mm.jit(f, "native"),
    "trace": lambda f, x: mm.compile(mm.trace(f, x)),
    "from_jax": lambda f, x: mm.compile(mm.from_jax(f, x)),
    "vmap": lambda f, x: mm.jit(lambda x: mm.vmap(f)(x[None])[0]),
}


@pytest.mark.parametrize("source", [mapped, writable, frozen_after_a_view, read_only_buffer])
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_later_write_changes_nothing(capture, source, tmp_path):
    weights, alias = source(tmp_path / "weights.npy", 512)
    x = np.ones(512, np.float32)
    function = CAPTURES[capture](lambda x: (x @ weights + x @ weights.T) / mnp.sum(weights, 0), x)
    assert (function(x) == 2).all()
    alias *= 3
    assert (function(x) == 2).all()


def test_tracing_again_reads_everything_again():
    weights = np.ones(4, np.float32)

    def step(_, x):
        return x * weights.sum() + weights

    def loop(x):
        return lax.fori_loop(0, 1, step, x).sum()

    def scaled(x):
        return x * weights.sum()

    x = np.ones(4, np.float32)
    for total in (4, 8):
        assert (mm.from_jax(scaled, x)(x) == total).all()
        assert (mm.grad(loop)(x) == total).all()
        assert (mnp.piecewise(x, [x > 0], [scaled]) == total).all()
        assert (mnp.apply_along_axis(jax.tree_util.Partial(scaled), 0, x) == total).all()
        weights *= 2


@pytest.mark.parametrize("dtype", [np.float32, mnp.bfloat16])
@pytest.mark.parametrize("trace", [mm.trace, mm.from_jax])
def test_a_jax_array_is_shared_and_outlives_its_donation(trace, dtype):
    weights = jax.numpy.ones(LARGE, dtype)
    x = np.zeros(LARGE, dtype)
    module = trace(lambda x: x + weights, x)
    (constant,) = (node.attrs["value"] for node in module.instructions if node.op.name == "constant")
    assert np.shares_memory(np.asarray(constant), np.asarray(weights))
    jax.jit(lambda w: w + 1, donate_argnums=0)(weights).block_until_ready()
    weights.delete()
    assert (module(x) == 1).all()


def test_a_small_or_byte_swapped_array_may_be_refilled():
    for function in (refilling(fill, lambda x: x[:100]), refilling(fill, lambda x: x, ">f4")):
        assert np.array_equal(mm.jit(function, "interpreter")(ZERO), function(ZERO))


def test_a_write_after_the_last_use_changes_nothing_in_an_eager_loop():
    buffer = np.ones(LARGE, np.float32)

    def body(_, x):
        total = x + buffer
        buffer[0] += 1
        return total

    assert (lax.fori_loop(0, 1, body, np.zeros_like(buffer)) == 1).all()


def test_many_uses_read_an_array_few_times_and_a_write_among_them_is_refused(monkeypatch):
    reads = []
    compare = constants.have_same_bits
    monkeypatch.setattr(constants, "_MOST_COMPARED", 0)
    monkeypatch.setattr(constants, "have_same_bits", lambda *arrays: reads.append(None) or compare(*arrays))
    table = np.ones(LARGE, np.float32)

    def function(x, written_at=None):
        for step in range(100):
            table[0] += step == written_at
            x = x + mnp.asarray(table.T)[0]
        return x

    assert mm.jit(function, "interpreter")(ZERO) == 100 and len(reads) < 10
    with pytest.raises(mm.Error, match="was written to"):
        mm.trace(lambda x: function(x, 90), ZERO)


WEIGHTS = np.linspace(0, 1, 512 * 1024, dtype=np.float32).reshape(512, 1024)
USES = {
    "as they are": (lambda x: x @ WEIGHTS, 1),
    "tied": (lambda x: x @ WEIGHTS @ WEIGHTS.T, 1),
    "broadcast": (lambda x: x @ WEIGHTS + mnp.asarray(np.broadcast_to(WEIGHTS, (9, 512, 1024)))[3, 0], 1),
    "folded": (lambda x: x @ (mnp.asarray(WEIGHTS) * 3), 1),
    "computed by NumPy": (lambda x: x @ (WEIGHTS * 3), 1),
    "copied": (lambda x: sum(x @ WEIGHTS[:, at : at + 256] for at in range(0, 1024, 256)), 1),
    "laid out": (lambda x: x @ WEIGHTS[::-1], 1),
}


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.slow)])
@pytest.mark.parametrize("use", USES)
def test_specializations_share_their_weights(use, backend):
    fn, copies = USES[use]
    mm.jit(fn, backend)(np.ones((9, 512), np.float32))  # whatever is set up once
    function = mm.jit(fn, backend)
    gc.collect()
    tracemalloc.start()
    try:
        for rows in range(2, 6):
            function(np.ones((rows, 512), np.float32))
        gc.collect()
        but_workspaces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, memory.__file__)])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in but_workspaces.traces) < (copies + 0.9) * WEIGHTS.nbytes


def test_spare_blocks_follow_the_largest_request(monkeypatch):
    monkeypatch.setattr(memory, "_FREELY_SPARE", 0)
    allocator = memory.Allocator()
    for size in range(50_000, 50_020):
        address = allocator.allocate(size).ctypes.data
    assert allocator._spare_bytes == size and allocator.allocate(size).ctypes.data == address
