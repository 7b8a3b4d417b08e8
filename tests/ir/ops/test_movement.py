"""Ops that move elements, and the general product."""

import itertools

import numpy as np
import pytest
from op_checks import assert_same, run, sample, small_numbers, types

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.types.convert import bits_of, convert
from minormajor.ir.types.dtypes import BF16, BITS, C64, C128, F32, F64, PRED, S8, S32, U8


@pytest.mark.parametrize("dtype", types("biufc"), ids=str)
def test_elements_move_unchanged(dtype):
    x, scalar = sample(dtype, (2, 3, 4)), sample(dtype, ())
    assert_same(run(ops.transpose, x, dimensions=[2, 0, 1]), x.transpose(2, 0, 1))
    assert_same(run(ops.reshape, x.T, dims=[24]), x.T.ravel())
    assert_same(run(ops.reverse, x, dimensions=[0, 2]), x[::-1, :, ::-1])
    assert_same(run(ops.slice_, x, starts=[1, 0, 1], limits=[2, 3, 4], strides=[1, 2, 2]), x[1:, ::2, 1::2])
    assert_same(run(ops.concatenate, x, x[:, :0], x[:, :1], dimension=1), x[:, [0, 1, 2, 0]])
    spread = run(ops.broadcast, x[:, :1], dims=[4, 5, 2, 3], dimensions=[2, 3, 0])
    assert_same(spread, np.tile(x[:, 0].T[:, None, :, None], (1, 5, 1, 3)))
    assert_same(run(ops.iota, dtype=dtype, dims=[2, 3], iota_dimension=0), convert(np.indices((2, 3))[0], dtype))
    assert run(ops.iota, dtype=dtype, dims=[2, 0], iota_dimension=0).shape == (2, 0)
    for op, attrs in (
        (ops.slice_, {"starts": [], "limits": [], "strides": []}),
        (ops.reverse, {"dimensions": []}),
        (ops.broadcast, {"dims": [], "dimensions": []}),
        (ops.dynamic_slice, {"dynamic_slice_sizes": []}),
    ):
        assert_same(run(op, scalar, **attrs), scalar)
    assert_same(run(ops.dynamic_update_slice, x[0, 0, 0], scalar), scalar)
    assert_same(run(ops.pad, scalar, x[0, 0, 0], low=[], high=[], interior=[]), scalar)


def test_padding_of_either_sign():
    for size, low, high, gap in itertools.product(range(4), range(-5, 3), range(-5, 3), range(3)):
        spaced = [n for at in range(1, size + 1) for n in [0] * gap + [at]][gap:]
        if (length := len(spaced) + low + high) >= 0:
            result = ops.pad(np.arange(1, size + 1), np.array(0), low=[low], high=[high], interior=[gap])
            assert result.tolist() == [dict(enumerate(spaced, low)).get(at, 0) for at in range(length)]


@pytest.mark.parametrize("dtype", types("iu"), ids=str)
def test_dynamic_windows_are_clamped(dtype):
    x = np.arange(5)
    for start in sample(dtype, (12,)):
        at = min(max(int(start), 0), 3)
        assert run(ops.dynamic_slice, x, start, dynamic_slice_sizes=[2]).tolist() == [at, at + 1]
        assert run(ops.dynamic_update_slice, x, np.array([8, 9]), start).tolist() == [*x[:at], 8, 9, *x[at + 2 :]]


@pytest.mark.parametrize("dtype", types("iuf"), ids=str)
def test_bitcast_convert_puts_the_lowest_bits_first(dtype):
    x = sample(dtype, (3, 2)).T
    for narrow in types("iuf"):
        if BITS[dtype] % BITS[narrow] == 0:
            parts = run(ops.bitcast_convert, x, dtype=narrow)
            numbers = bits_of(parts).reshape(6, -1).tolist()
            assert [sum(n << at * BITS[narrow] for at, n in enumerate(row)) for row in numbers] == bits_of(
                x
            ).ravel().tolist()
            assert (bits_of(run(ops.bitcast_convert, parts, dtype=dtype)) == bits_of(x)).all()
            assert run(ops.bitcast_convert, x[0, 0], dtype=narrow).tobytes() == parts[0, 0].tobytes()
            assert not run(ops.bitcast_convert, run(ops.bitcast_convert, x[:0], dtype=narrow), dtype=dtype).size


def test_a_bitcast_keeps_the_bytes():
    x = np.arange(6, dtype=S32).reshape(2, 3)
    assert_same(run(ops.bitcast, x, dtype=S32, dims=[3, 2], operand_order=[1, 0], order=[0, 1]), x.T)
    assert_same(run(ops.bitcast, x, dtype=F32, dims=[6], operand_order=[0, 1], order=[0]), x.T.ravel().view(F32))


@pytest.mark.parametrize(
    ("lhs", "rhs", "result"), [(S8, U8, S32), (BF16, BF16, F32), (F32, F64, F64), (C64, F32, C128), (PRED, PRED, PRED)]
)
@pytest.mark.parametrize("depth", [0, 5])
def test_dot(lhs, rhs, result, depth):
    a, b = small_numbers(lhs, (depth, 2, 3, 4)), np.abs(small_numbers(S8, (4, 6, depth, 3), 1)).astype(rhs)
    axes = {
        "lhs_batch_dims": [2],
        "rhs_batch_dims": [3],
        "lhs_contracting_dims": [3, 0],
        "rhs_contracting_dims": [0, 2],
    }
    wanted = np.einsum("kibl,ljkb->bij", a.astype(result), b.astype(result))
    np.testing.assert_array_equal(run(ops.dot, a, b, dtype=result, **axes), wanted, strict=True)


def test_a_narrow_dot_rounds_once():
    a, axes = np.array([256, 1, 1, 1], BF16), {"lhs_contracting_dims": [0], "rhs_contracting_dims": [0]}
    assert_same(run(ops.dot, a, np.ones(4, BF16), dtype=BF16, **axes), np.array(260, BF16))


@pytest.mark.parametrize(
    ("op", "attrs", "cause"),
    [
        (ops.reshape, {"dims": [7]}, "cannot fill"),
        (ops.transpose, {"dimensions": [0, 0]}, "distinct axes"),
        (ops.broadcast, {"dims": [2, 4], "dimensions": [0, 1]}, "cannot broadcast"),
        (ops.slice_, {"starts": [0, 0], "limits": [2, 4], "strides": [1, 1]}, "no slice"),
        (ops.dynamic_slice, {"dynamic_slice_sizes": [1, 1]}, "one start"),
        (ops.bitcast_convert, {"dtype": F64}, "last axis"),
        (ops.concatenate, {"dimension": 2}, "distinct axes"),
    ],
)
def test_refusals(op, attrs, cause):
    with pytest.raises(mm.Error, match=cause):
        op(np.zeros((2, 3), F32), **attrs)
