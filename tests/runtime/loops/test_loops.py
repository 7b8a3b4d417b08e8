"""The loop emitter against the interpreter, on shapes that reach each of its paths."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from in_native import check_native
from properties import assert_results, fenced

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.types.tuples import leaves_of

bf16, f8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def whole_numbers(dims, dtype=np.float32, high=4):
    """Sums of these are exact in any order."""
    return np.random.default_rng(len(dims)).integers(-high, high + 1, dims).astype(dtype)


def centred(x, axis):
    return (x - x.max(axis, keepdims=True)) * x.sum(axis, keepdims=True)


def pooled(x):
    return lax.reduce_window(abs(x), -np.inf, lax.max, (1, 3, 3), (1, 2, 2), "SAME")


def stepped(x):
    def step(state, row):
        state = lax.cond(row[0] > 0, lambda s: s[::-1], lambda s: s + row, state)
        return mnp.stack([state[1], state[2], -state[0]]), state

    return lax.scan(step, x[0], x)


INDICES = whole_numbers((3001,), np.int32, 600)
CASES = {
    "rows in cache": (lambda x: centred(x, 1), (301, 517)),
    "short rows": (lambda x: centred(x, 1), (20_011, 5)),
    "columns": (lambda x: centred(x, 0), (517, 301)),
    "middle axis": (lambda x: centred(x, 1), (9, 130, 101)),
    "outer and inner axes": (lambda x: centred(x, (0, 2)), (21, 33, 203)),
    "everything": (lambda x: (x.sum(), x.min()), (300_007,)),
    "rows and columns at once": (lambda x: (x.sum(0), x.max(1)), (517, 301)),
    "sum of rows' chains": (lambda x: (x - x.max(1, keepdims=True)).sum(0), (517, 301)),
    "transposed": (lambda x: x.T * 2 + x.reshape(x.shape[::-1]), (517, 301)),
    "two transposes": (lambda x: x.transpose(2, 0, 1) + x.transpose(1, 2, 0) * x, (51, 51, 51)),
    "interleaved": (lambda x: mnp.stack([x[:, 2], -x[:, 0], x[:, 1]], -1), (50_001, 3)),
    "strided and reversed": (lambda x: (x[::2] + x[::-2], x[::3], x[1::7]), (200_001,)),
    "stencil": (lambda x: x + mnp.pad(x[:-2, 1:-1] - x[2:, 2:], 1), (403, 333)),
    "interior padding": (lambda x: lax.pad(x * 2, x.dtype.type(1), [(-1, 2, 1), (3, -2, 2)]), (40, 37)),
    "rolled": (lambda x: mnp.roll(x, 5, 1) - mnp.roll(x, -1, 0), (403, 333)),
    "many parts": (lambda x: mnp.concatenate([x[:, i : i + 2] for i in range(20)], 1), (33, 40)),
    "pooled": (pooled, (7, 45, 67)),
    "running down": (lambda x: (mnp.cumsum(x, 0), lax.cummax(x, 0, reverse=True)), (41, 301)),
    "running along": (lambda x: (mnp.cumsum(x, 1), lax.cummin(x, 1, reverse=True)), (301, 49)),
    "argmax": (lambda x: (mnp.argmax(mnp.where(x == 3, np.nan, x), 1), mnp.argmin(x, 0)), (301, 517)),
    "rows gathered": (lambda x: x[INDICES] * 2, (500, 49)),
    "elements gathered": (lambda x: x[INDICES], (500,)),
    "rows scattered": (lambda x: x.at[INDICES].add(x[INDICES[::-1]]), (500, 49)),
    "grid scattered": (lambda x: x.at[INDICES[:12].reshape(3, 4) // 100].max(x[:3, :4, None]), (5, 49)),
    "window updated": (lambda x: lax.dynamic_update_slice(x, x[:70, :33] * 2, (x[0, 0].astype(int), 900)), (90, 50)),
    "dots of rows": (lambda x: mnp.einsum("nd,nd->n", x, x), (3001, 45)),
    "small matrices": (lambda x: x @ x, (3001, 3, 3)),
    "long dot": (lambda x: x.T @ x, (16_400, 6)),
    "loop in registers": (stepped, (50, 3)),
    "pixels padded": (lambda x: mnp.pad(x[:, :, 2:], ((0, 0), (1, 1), (2, 3), (0, 0)))[:, :, 1:] * 2, (5, 21, 37, 3)),
    "pixels rolled": (lambda x: mnp.roll(x, 1, 1) - mnp.roll(x, -3, 0) + mnp.roll(x, 2, 1)[:, ::-1], (21, 37, 2)),
    "pixels joined": (lambda x: mnp.concatenate([x[:, 3:], -x[:, :1], x[:, :9]], 1) * 2, (21, 37, 3)),
    "pixels mirrored": (lambda x: (x[:, ::-1] * 2, x[:, ::-1] > 0), (21, 37, 3)),
    "pixels gathered": (lambda x: x[INDICES[:50]] * 2, (500, 7, 3)),
    "no sum": (lambda x: mnp.einsum("ijk,kj->kij", x, x[0].T) + 1, (9, 21, 13)),
}


def check(name, dtype):
    function, dims = CASES[name]
    x = whole_numbers(dims, dtype)
    module = mm.trace(function, x)
    expected, executable = leaves_of(mm.compile(module, "interpreter")(x)), mm.compile(module, "native")
    assert "left to the host" not in executable.source, "it went back to NumPy"
    for at_end in (False, True):
        assert_results(leaves_of(executable(fenced(x, at_end))), expected)


@pytest.mark.parametrize("name", CASES)
def test_f32(name):
    check(name, np.float32)


@pytest.mark.parametrize(("name", "dtype"), list(zip(CASES, [bf16, np.float64, np.float16] * len(CASES))))
def test_other_types(name, dtype, some_width):
    check(name, dtype)


@pytest.mark.parametrize("name", ["stencil", "rolled", "pixels padded", "pixels mirrored"])
def test_bytes(name):
    check(name, np.int8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_small_arrays_are_read_no_further_than_their_ends(dtype, each_width):
    def several(*xs):
        return [y for x in xs for y in (x.sum(1), x.T + 1, x[:, ::2] * 2, x[::-1].max(0))]

    xs = [whole_numbers(dims, dtype) for dims in itertools.product((3, 5), (2, 3, 4))]
    function = mm.jit(several, "native")
    for at_end in (False, True):
        assert_results(function(*(fenced(x, at_end) for x in xs)), several(*xs))


@pytest.mark.parametrize(("dtype", "wide"), [(f8, np.float32), (np.int8, np.int32), (bf16, np.float32)])
@pytest.mark.parametrize("length", [17, 33, 65])
def test_a_last_vector_of_one_lane_writes_one_element(dtype, wide, length):
    def update(x, y):
        return lax.dynamic_update_slice(x, (y * 2).astype(dtype), (0, 0))

    x, y = whole_numbers((6, 80), dtype), whole_numbers((5, length), wide)
    assert_results([mm.jit(update, "native")(x, y)], [update(x, y)])


def test_a_slice_is_written_into_a_computed_array():
    def update(x, y):
        return lax.dynamic_update_slice(x[::-1], y[2:5, 1:4] * 2, (1, 1))

    x, y = whole_numbers((8, 7)), whole_numbers((6, 6))
    assert_results([mm.jit(update, "native")(x, y)], [update(x, y)])


def test_moved_nans_keep_their_payloads():
    x = np.arange(0x7F81, 0x7FFF, dtype=np.uint16).view(bf16)
    moved = mm.jit(lambda x: mnp.concatenate([x[::-1], mnp.where(x != x, x, 0)]), "native")(x)
    assert moved.tobytes() == np.concatenate([x[::-1], x]).tobytes()


def test_a_row_wise_chain_is_one_kernel_and_equal_layers_share_it():
    def layers(x, count):
        for _ in range(count):
            x = lax.optimization_barrier(centred(x, 1))
        return x

    def kernels(count):
        module = mm.trace(lambda x: layers(x, count), mm.Shape("f32", (64, 512)))
        return mm.compile(module, "native").source.count("define internal void")

    assert kernels(1) == 1
    assert kernels(20) == kernels(2)


def test_a_long_chain_does_not_exhaust_the_stack():
    def chain(x):
        for step in range(600):
            x = mnp.where(x > step, x, -x)[::-1]
        return x

    x = whole_numbers((40,), bf16)
    assert_results([mm.jit(chain, "native")(x)], [chain(x)])


def test_threads_share_all_the_rows_of_a_scatter():
    """No number of threads divides a prime number of rows, and each row is updated."""
    rows = np.random.default_rng(0).permutation(np.arange(3 * 509, dtype=np.int32) % 509)
    updates = np.arange(rows.size * 256, dtype=np.int32).reshape(-1, 256)
    check_native(lambda x, rows, updates: x.at[rows].add(updates), np.ones((509, 256), np.int32), rows, updates)


@pytest.mark.parametrize("dims", [(1000,), (9, 100)])
def test_several_vectors_of_random_bits_at_once(dims, each_width):
    check_native(lambda key: mm.random.bits(key, dims), np.array([1, 2], np.uint32))
