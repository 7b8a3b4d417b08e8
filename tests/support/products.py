"""Dots and convolutions in native code, on small whole numbers, whose sums are exact in any order."""

import math

import ml_dtypes
import numpy as np
from properties import fenced_for
from varying import run_poisoned

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.types.convert import convert
from minormajor.ir.types.dtypes import BF16, F16, F32, F64, S8, S32, S64, U8

F8 = np.dtype(ml_dtypes.float8_e4m3fn)
TYPES = [(F32, F32, F32)] * 4 + [(F64, F64, F64), (BF16, BF16, BF16), (F8, F8, F32), (F32, F16, F16), (S8, BF16, F32)]
TYPES += [(S8, S8, S32), (U8, S32, U8), (S32, S64, S64)]
_MOST_MULTIPLICATIONS = 1 << 24


def check_at_varying_sizes(op, operands, rng, **attrs):
    """Each axis of the first operand may vary, with those of the second that must match it."""
    lhs, rhs = ([(size, 0) for size in x.shape] for x in operands)
    if op is ops.dot:
        pairs = zip(*(attrs[f"{side}_batch_dims"] + attrs[f"{side}_contracting_dims"] for side in ("lhs", "rhs")))
        free = [(lhs, range(len(lhs))), (rhs, range(len(rhs)))]
    else:
        pairs, free = [], [(lhs, attrs["lhs_spec"][attrs["batch_group_count"] > 1 : 1] + attrs["lhs_spec"][2:])]
    for sizes, axes in free:
        for axis in axes:
            size = sizes[axis][0]
            sizes[axis] = size, size > 1 and rng.random() < 0.6 and size + int(rng.integers(min(size, 40) + 1))
    for left, right in pairs:
        rhs[right] = lhs[left]
    shapes = [
        mm.Shape(x.dtype, [None if bound else size for size, bound in sizes]).bounded([max(pair) for pair in sizes])
        for x, sizes in zip(operands, (lhs, rhs))
    ]
    expected = op(*operands, **attrs)
    *ins, out = (tuple(rng.permutation(x.ndim).tolist()) for x in (*operands, expected))
    module = mm.optimize(mm.trace(lambda *xs: op(*xs, **attrs), *shapes), (), ins, [out])
    executable = mm.compile(module, backend="native")
    executable(*operands)
    result = run_poisoned(executable, *operands) if executable._fit else executable(*operands)
    assert np.array_equal(result, expected, equal_nan=result.dtype == F32), str(module)


def check(op, operands, rng, any_layout=True, native=True, varies=False, **attrs):
    if varies:
        return check_at_varying_sizes(op, operands, rng, **attrs)
    expected = op(*operands, **attrs)
    *ins, out = (tuple(rng.permutation(x.ndim).tolist()) if any_layout else None for x in (*operands, expected))
    module = mm.trace(lambda *xs: op(*xs, **attrs), *operands)
    for x, layout in zip(program_of(module).entry, [*ins, out]):
        x.shape = x.shape.with_layout(layout or tuple(reversed(range(x.shape.rank))))
    executable = mm.compile(module, backend="native", passes=())
    assert not native or "left to the host" not in executable.source, str(module)
    for at_end in (False, True):
        result = executable(*fenced_for(executable, operands, at_end))
        assert np.array_equal(result, expected, equal_nan=result.dtype == F32), str(module)


def numbers(rng, dims, dtype):
    return convert(rng.integers(-3, 4, dims, dtype=np.int8), dtype)


def check_dot(rng, batch, rows, columns, contracted, types, **options):
    lhs, rhs = (
        numbers(rng, (*batch, *rows, *contracted), types[0]),
        numbers(rng, (*batch, *contracted, *columns), types[1]),
    )
    leading = tuple(range(len(batch)))
    check(
        ops.dot,
        [lhs, rhs],
        rng,
        dtype=types[2],
        lhs_batch_dims=leading,
        rhs_batch_dims=leading,
        lhs_contracting_dims=tuple(range(lhs.ndim - len(contracted), lhs.ndim)),
        rhs_contracting_dims=tuple(range(len(batch), len(batch + contracted))),
        **options,
    )


def check_any_dot(rng, varies=False):
    """Of sizes from 1 to thousands, whichever code it takes."""
    while True:
        batch = tuple(rng.integers(1, 5, rng.choice([0, 0, 1])).tolist())
        groups = [
            tuple(int(2 ** rng.uniform(0, 13 / rank)) for _ in range(rank))
            for rank in rng.choice([1, 2] if varies else [0, 1, 1, 1, 2], 3)
        ]
        if math.prod(sum(groups, batch)) <= _MOST_MULTIPLICATIONS >> 2 * varies:
            break
    check_dot(rng, batch, *groups, TYPES[rng.integers(len(TYPES))], native=None, varies=varies)


def check_any_convolution(rng, varies=False):
    def each(rank, *options):
        return tuple(rng.choice(options, rank).tolist())

    rank, types = rng.integers(4), TYPES[rng.integers(len(TYPES))]
    groups, inputs, outputs = [(1, 3, 32), (1, 16, 20), (2, 5, 3), (19, 1, 1), (32, 1, 2), (1, 70, 1)][rng.integers(6)]
    feature_groups, batch_groups = (groups, 1) if rng.random() < 0.75 else (1, groups)
    space = each(rank, *[(7, 16, 33), (7, 8)][int(rank == 3)])
    lhs = numbers(rng, (rng.integers(1, 4) * batch_groups, inputs * feature_groups, *space), types[0])
    rhs = numbers(rng, (outputs * groups, inputs, *each(rank, 1, 2, 3)), types[1])
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    check(
        ops.convolution,
        [x.transpose(np.argsort(spec)) for x, spec in zip((lhs, rhs), specs)],
        rng,
        varies=varies,
        dtype=types[2],
        **dict(zip(("lhs_spec", "rhs_spec", "out_spec"), specs)),
        window_stride=each(rank, 1, 1, 2),
        pad_low=each(rank, 0, 0, 1, 2, -1),
        pad_high=each(rank, 0, 0, 1, -1),
        lhs_dilate=each(rank, 1, 1, 1, 2),
        rhs_dilate=each(rank, 1, 1, 2),
        rhs_reversal=each(rank, 0, 0, 1),
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
