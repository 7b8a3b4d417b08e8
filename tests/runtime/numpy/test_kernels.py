"""Each kernel of the numpy back end against the op's reference kernel, in random layouts."""

import numpy as np
import pytest

from minormajor.ir import ops
from minormajor.ir.core.graph import Instruction
from minormajor.ir.program.trace import trace_region
from minormajor.ir.types.convert import convert
from minormajor.ir.types.dtypes import BY_NAME, C128
from minormajor.ir.types.layout import laid_out
from minormajor.ir.types.shape import Shape, order_of, shape_of
from minormajor.ir.types.tuples import leaves_of
from minormajor.ir.values.memory import empty
from minormajor.runtime.numpy.kernels import kernel_for, scratch_bytes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # generated code silences these


def small_integers(rng, dims, dtype="f32"):
    """Their sums are exact in any order."""
    return convert(rng.integers(-3, 4, dims), BY_NAME[dtype])


def instruction_of(op, shapes, lay_out, **attrs):
    attrs, shape = op.infer(tuple(shapes), attrs)
    operands = [Instruction(ops.parameter, (), {}, shape) for shape in shapes]
    return Instruction(op, operands, attrs, shape.map_leaves(lay_out))


def check(rng, op, *operands, **attrs):
    """Whether the back end has a kernel for this; which must then agree with the reference."""

    def lay_out(shape):
        return shape.with_layout(rng.permutation(shape.rank).tolist() if rng.random() < 0.7 else None)

    shapes = [lay_out(shape_of(x)) for x in operands]
    instruction = instruction_of(op, shapes, lay_out, **attrs)
    if (kernel := kernel_for(instruction)) is None:
        return False
    inputs = [laid_out(x, order_of(shape)).view() for x, shape in zip(operands, shapes)]
    for x in inputs:
        x.flags.writeable = False
    outputs = [empty(leaf) for leaf in instruction.shape.leaves()]
    for out in outputs:
        out[...] = 77
    kernel(*inputs, *outputs)
    for out, reference in zip(outputs, leaves_of(op(*operands, **attrs)), strict=True):
        np.testing.assert_array_equal(convert(out, C128), convert(reference, C128))
    return True


def check_dot(rng, sizes, types):
    """`sizes` has the batch, row, column and contracted ones."""
    batch, rows, columns, inner = ([(role, i) for i in range(len(group))] for role, group in enumerate(sizes))
    operands, attrs = [], {}
    for side, free, dtype in (("lhs", rows, types[0]), ("rhs", columns, types[1])):
        axes = [(batch + free + inner)[i] for i in rng.permutation(len(batch + free + inner))]
        operands.append(small_integers(rng, [sizes[role][i] for role, i in axes], dtype))
        attrs[f"{side}_batch_dims"] = tuple(map(axes.index, batch))
        attrs[f"{side}_contracting_dims"] = tuple(map(axes.index, inner))
    return check(rng, ops.dot, *operands, dtype=BY_NAME[types[2]], **attrs)


PRODUCT_TYPES = [
    ("f32", "f32", "f32"),
    ("f64", "f64", "f64"),
    ("c64", "c64", "c64"),
    ("bf16", "bf16", "bf16"),
    ("f16", "f32", "f32"),
    ("f8e4m3fn", "f8e5m2", "f32"),
    ("s8", "s8", "f32"),
    ("s8", "u8", "s32"),
]


@pytest.mark.parametrize("types", PRODUCT_TYPES, ids="-".join)
def test_dots_of_any_axes(types):
    rng = np.random.default_rng(0)
    for _ in range(100):
        assert check_dot(rng, [rng.integers(1, 5, rng.integers(3)).tolist() for _ in range(4)], types)


@pytest.mark.parametrize("types", [PRODUCT_TYPES[0], PRODUCT_TYPES[3]], ids="-".join)
@pytest.mark.parametrize(
    "sizes",
    [
        [[], [301], [203], [150]],
        [[3, 3], [70], [90], [130]],
        [[], [3, 40], [2, 33], [7, 90]],
        [[], [], [1100], [600]],
        [[], [1100], [2], [600]],
        [[], [], [], [600_000]],
        [[], [300], [500], []],
    ],
    ids=str,
)
def test_dots_large_enough_for_threads(sizes, types):
    rng = np.random.default_rng(0)
    for _ in range(3):
        assert check_dot(rng, sizes, types)


@pytest.mark.parametrize("sizes", [[[], [0], [3], [2]], [[], [2], [3], [0]], [[0], [2], [3], [2]]], ids=str)
def test_empty_dots_are_left_to_the_reference(sizes):
    assert not check_dot(np.random.default_rng(0), sizes, PRODUCT_TYPES[0])


@pytest.mark.parametrize("rows, depth, columns", [(1, 1, 5), (5, 1, 1), (1, 3, 5), (5, 3, 1), (4, 1, 4), (4, 4, 4)])
def test_zero_times_infinity_is_nan_in_every_dot(rows, depth, columns):
    rng = np.random.default_rng(0)
    for a, b in ((0, np.inf), (np.inf, 0)):
        x, y = np.full((rows, depth), a, "f4"), np.full((depth, columns), b, "f4")
        assert check(rng, ops.dot, x, y, dtype=x.dtype, lhs_contracting_dims=(1,), rhs_contracting_dims=(0,))


@pytest.mark.parametrize(
    "lhs, rhs, out, copied",
    [
        ("f32[4,64,32]{2,1,0}", "f32[4,32,48]{2,1,0}", (2, 1, 0), 0),
        ("f32[4,64,32]{1,2,0}", "f32[4,32,48]{1,0,2}", (1, 0, 2), 0),
        ("f32[4,64,32]{0,2,1}", "f32[4,32,48]{2,1,0}", (2, 1, 0), 4 * 64 * 32),
        ("f32[4,64,32]{2,1,0}", "bf16[4,32,48]{2,1,0}", (2, 1, 0), 4 * 32 * 48),
    ],
)
def test_a_dot_copies_only_what_blas_cannot_read(lhs, rhs, out, copied):
    axes = {"lhs_batch_dims": (0,), "rhs_batch_dims": (0,), "lhs_contracting_dims": (2,), "rhs_contracting_dims": (1,)}
    shapes = [Shape.parse(lhs), Shape.parse(rhs)]
    dot = instruction_of(ops.dot, shapes, lambda shape: shape.with_layout(out), dtype=BY_NAME["f32"], **axes)
    assert scratch_bytes(dot) == 4 * copied


def body(function, dtype):
    return trace_region(function, [Shape(dtype)] * 2)


@pytest.mark.parametrize("dims, listed", [((7,), (20,)), ((7, 2, 3), (4, 5)), ((9, 3), ()), ((3000, 128), (9000,))])
@pytest.mark.parametrize("index_type", ["s32", "u8", "s64"])
def test_scattering_rows(dims, listed, index_type):
    rng, checked = np.random.default_rng(0), 0
    window, vector = tuple(range(len(listed), len(listed) + len(dims) - 1)), len(listed)
    scatter = {"update_window_dims": window, "inserted_window_dims": (0,), "scatter_dims_to_operand_dims": (0,)}
    for _ in range(4):
        x, updates = (rng.standard_normal(sizes, "f4") for sizes in (dims, listed + dims[1:]))  # so that order shows
        indices = convert(rng.integers(-2, dims[0] + 2, (*listed, 1)), BY_NAME[index_type])
        for to_apply in (body(ops.add, "f32"), body(lambda _, new: new, "f32")):
            checked += check(
                rng, ops.scatter, x, indices, updates, index_vector_dim=vector, to_apply=to_apply, **scatter
            )
    assert checked
