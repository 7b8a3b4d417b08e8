"""Arrays that a traced function uses: the values that they have at each use, and the memory that they keep."""

import gc
import tracemalloc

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
def test_a_refilled_array_gives_the_eager_values_or_an_error(write, view):
    function = refilling(write, view)
    assert np.array_equal(mm.compile(mm.trace(function, ZERO), "interpreter")(ZERO), function(ZERO))
    with pytest.raises(mm.Error, match=r"was written to later in the trace(.|\n)*test_constants.py"):
        mm.jit(function)(ZERO)


def test_a_write_through_an_earlier_view_of_a_frozen_array_is_refused():
    buffer = np.ones(LARGE, np.float32)
    view = buffer[:]
    buffer.flags.writeable = False

    def function(x):
        total = x + buffer
        view[5] += 1
        return total

    for run in (mm.jit(function), lambda x: mm.trace(function, x)):
        with pytest.raises(mm.Error, match="was written to"):
            run(ZERO)


def test_an_array_that_jit_must_copy_anyway_may_be_refilled():
    for function in (refilling(fill, lambda x: x[:100]), refilling(fill, lambda x: x, ">f4")):
        assert np.array_equal(mm.jit(function, "interpreter")(ZERO), function(ZERO))


def test_a_write_after_the_last_use_is_refused_in_an_eager_loop_too():
    buffer = np.ones(LARGE, np.float32)

    def body(_, x):
        total = x + buffer
        buffer[0] += 1
        return total

    with pytest.raises(mm.Error, match="was written to"):
        lax.fori_loop(0, 1, body, np.zeros_like(buffer))


def test_many_uses_read_an_array_few_times_and_a_write_among_them_is_refused(monkeypatch):
    reads = []
    checksum = constants.checksum
    monkeypatch.setattr(constants, "_RECHECKED_BYTES", 0)
    monkeypatch.setattr(constants, "checksum", lambda array: reads.append(None) or checksum(array))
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
    "borrowed": (lambda x: x @ WEIGHTS, 0),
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
