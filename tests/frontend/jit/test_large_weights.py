"""A model's weights are not copied."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import minormajor as mm
from minormajor.frontend.jit import auto
from minormajor.ir.values.memory import ALLOCATOR


def most_memory(run):
    """The most bytes that `run` holds at once. It cannot hide them in the blocks that our allocator keeps spare."""
    ALLOCATOR.usage()
    ALLOCATOR._spare.clear()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("dtype", "closed_over", "order"),
    [(np.float32, True, "C"), (ml_dtypes.bfloat16, False, "C"), (ml_dtypes.float8_e4m3fn, True, "F")],
)
def test_weights_are_copied_only_to_capture_them_and_not_on_the_move_to_native(monkeypatch, dtype, closed_over, order):
    monkeypatch.setattr(auto, "COMPILE_COST", 1)
    monkeypatch.setattr(auto, "COMPILE_COST_PER_OP", 0)
    # Far larger than all that compiling needs. Pages that are only read take up no memory.
    table = np.zeros(((1 << 17) // np.dtype(dtype).itemsize, 256), dtype, order)
    cache = np.zeros((3, 256), np.float32)

    def next_token(passed, cache, token, position):
        words = mm.numpy.asarray(table if passed is None else passed)
        x = words[token].astype(np.float32) + 1
        return (words.astype(np.float32) @ x).argmax().astype(np.int32), cache.at[position].set(x)

    step = mm.jit(next_token, donate_argnums=1)

    def generate():
        token, state = np.int32(0), cache
        for position in range(3):
            token, state = step(None if closed_over else table, state, np.int32(token), np.int32(position))

    copies = 1 if closed_over else 0
    assert most_memory(generate) < table.nbytes * (copies + 0.5)
    assert [x.compiled.build.backend.name for x in step._dispatcher.specializations.values()] == ["native"]
    assert cache.all()  # it was written in place
