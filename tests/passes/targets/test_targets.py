import numpy as np
import pytest
from workloads import WORKLOADS

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.module import program_of


def optimized(function, *shapes, **options):
    return mm.optimize(mm.trace(function, *map(mm.Shape.parse, shapes)), **options)


def find(module, name):
    return [x for part in program_of(module).entry.nested() for x in part if x.op.name == name]


def orders(x):
    return [value.shape.layout.minor_to_major for value in (*x.operands, x)]


@pytest.mark.parametrize(
    "text",  # each is from a public dump
    [
        "f32[128,6144]{1,0:T(8,128)}",
        "f32[4,2048]{1,0:T(4,128)}",
        "f32[7,8,4,9,5]{3,2,4,1,0:T(4,128)}",
        "s32[8388608,8,4]{0,2,1:T(4,128)}",
        "bf16[4096,8192]{1,0:T(8,128)(2,1)}",
        "bf16[1,6144]{1,0:T(2,128)(2,1)}",
        "u8[424960,256]{1,0:T(8,128)(4,1)}",
        "pred[1,1]{1,0:T(4,128)(4,1)}",
        "s4[256,256]{1,0:T(8,128)(8,1)E(4)}",
        "s32[16]{0:T(128)}",
        "s32[301]{0:T(512)}",
        "s32[2048]{0:T(1024)}",
        "bf16[128]{0:T(256)(128)(2,1)}",
        "bf16[4096]{0:T(1024)(128)(2,1)}",
        "pred[1]{0:T(512)(128)(4,1)}",
    ],
)
def test_the_tpu_tiles_as_real_ones_do(text):
    shape = mm.Shape.parse(text)
    order = shape.layout.minor_to_major
    module = mm.optimize(mm.trace(lambda x: x, shape.with_layout(order)), out_layouts=[order], target="tpu")
    assert module.parameter_shapes == (shape,) and module.result_shape == shape


@pytest.mark.parametrize("shape", ["f32[131072,4]", "u32[131072,1]", "s32[256,1,16,128,4]"])
def test_free_layouts_do_not_pad(shape):
    module = optimized(lambda x: x * x + 1, shape, in_layouts="auto", out_layouts="auto", target="tpu")
    assert not find(module, "copy")
    assert all(x.padded_nbytes == x.nbytes for x in (*module.parameter_shapes, module.result_shape))


def test_a_copy_is_made_to_escape_padding():
    module = optimized(lambda x: lax.fori_loop(0, 9, lambda _, x: mnp.sin(x), x).sum(), "f32[131072,4]", target="tpu")
    assert [x.shape.padded_nbytes for name in ("copy", "sine") for x in find(module, name)] == [2**21] * 2


def test_what_is_never_written_is_not_copied_for_its_padding():
    assert not find(optimized(lambda x: mnp.exp(mnp.sin(x)) * 2, "f32[131072,4]", target="tpu"), "copy")


@pytest.mark.parametrize(("dims", "moves"), [((2, 8, 256), False), ((32, 128), True), ((4, 4, 256), True)])
def test_a_reshape_is_a_bitcast_only_if_the_tiles_agree(dims, moves):
    module = optimized(lambda x: x.reshape(dims), "f32[16,256]", target="tpu")
    assert (len(find(module, "reshape")), len(find(module, "bitcast"))) == (moves, not moves)
    again = mm.optimize(optimized(lambda x: x.reshape(dims), "f32[16,256]"), target="tpu")
    assert len(find(again, "reshape")) == moves and "mm_" not in str(again)


def test_written_tiles_stay():
    wanted = mm.Layout((0, 1), tiles=[(2, 2)], memory_space=1)
    module = optimized(lambda x: (-x.T, x), "f32[8,6]{1,0:T(4,4)}", out_layouts=[wanted, None], target="tpu")
    assert str(module.parameter_shapes[0].layout) == "{1,0:T(4,4)}"
    assert str(module.result_shape) == "(f32[6,8]{0,1:T(2,2)S(1)}, f32[8,6]{1,0:T(8,128)})"
    assert program_of(module).entry.root.shape == module.result_shape
    assert str(mm.optimize(module, target="tpu")) == str(module)


@pytest.mark.parametrize(("dtype", "order"), [("bf16", (1, 3, 2, 0)), ("f32", (1, 3, 2, 0)), ("f64", (3, 2, 1, 0))])
def test_cudnn_takes_features_minor_but_in_f64(dtype, order):
    module = optimized(
        lambda x, k: lax.conv_general_dilated(x, k, (1, 1), "SAME"),
        f"{dtype}[2,3,8,8]",
        f"{dtype}[4,3,3,3]",
        target="gpu",
    )
    assert orders(*find(module, "convolution")) == [order] * 3


@pytest.mark.parametrize(
    ("subscripts", "lhs", "rhs", "copies"),
    [
        ("ik,kj->ji", "f32[3,4]{0,1}", "f32[4,5]", 0),
        ("ibk,jbk->bij", "f32[3,2,4]", "f32[5,2,4]", 0),
        ("ikb,bkj->bij", "f32[3,4,2]", "f32[2,4,5]", 1),  # the batch is minor
        ("aki,kj->aij", "f32[2,4,32]", "f32[4,5]", 1),  # the rows lie apart, which the CPU would loop over
        ("ik,kj->ij", "f8e4m3fn[16,32]", "f8e4m3fn[32,16]", 1),  # k must be minor
    ],
)
def test_dots_take_what_cublas_takes(subscripts, lhs, rhs, copies):
    assert len(find(optimized(lambda x, y: mnp.einsum(subscripts, x, y), lhs, rhs, target="gpu"), "copy")) == copies


def test_a_rule_gets_shapes_and_the_attributes_that_it_names():
    def sorted_axis_minor(x, *, dimension):
        return (dimension, 1 - dimension)

    target = mm.Target("mine", layouts={"sort": sorted_axis_minor, "tanh": {"x": (0, 1), "result": "any"}})
    module = optimized(lambda x: (mnp.sort(x, axis=0), mnp.tanh(x)), "f32[4,6]", target=target)
    assert orders(*find(module, "sort")) == [(0, 1)] * 2 and orders(*find(module, "tanh")) == [(0, 1), (1, 0)]
    x = np.random.default_rng(0).random((4, 6), np.float32)
    np.testing.assert_array_equal(mm.compile(module)(x)[0], np.sort(x, axis=0))


def test_a_cost_steers_the_choice():
    target = mm.Target("mine", cost=lambda shape: shape.nbytes * (1 if shape.layout.minor_to_major[0] == 0 else 3))
    module = optimized(lambda x: -x, "f32[4,6]", in_layouts="auto", out_layouts="auto", target=target)
    assert module.result_shape.layout == module.parameter_shapes[0].layout == mm.Layout((0, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "npu", "no target called 'npu'"),
        (lambda: 3, "a name or an mm.Target"),
        (lambda: mm.Target(None), "name is a string"),
        (lambda: mm.Target("t", tiles=[(8, 8)]), "function of a shape"),
        (lambda: mm.Target("t", tiles=lambda shape: (8, 8)), "target 't'.*list of tuples"),
        (lambda: mm.Target("t", tiles=lambda shape: 1 / 0), "target 't' raised ZeroDivisionError"),
        (lambda: mm.Target("t", tiles=lambda shape: mm.Layout((0, 1))), "keep the order"),
        (lambda: mm.Target("t", cost=lambda shape: float("nan")), "finite number"),
        (lambda: mm.Target("t", layouts={"convolutoin": None}), "convolutoin"),
        (lambda: mm.Target("t", layouts={"while": None}), "cannot have a rule"),
        (lambda: mm.Target("t", layouts={"negate": lambda x: [(0, 0), None]}), "(?s)rule for negate.*test_targets.py"),
    ],
)
def test_a_bad_target_is_named(make, message):
    with pytest.raises(mm.Error, match=message):
        optimized(lambda x: -x, "f32[4,6]", target=make())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gpu", "tpu"])
@pytest.mark.parametrize("name", ["transformer_f32", "convnet", "embedding_update", "rnn_scan", "nucleus"])
def test_workloads_keep_their_values_through_text(name, target):
    function, arguments = WORKLOADS[name](mnp, lax)
    module = mm.trace(function, *arguments)
    laid = mm.optimize(module, target=target)
    assert str(mm.optimize(laid, target=target)) == str(laid)
    ours, theirs = (mm.compile(x, backend="numpy")(*arguments) for x in (mm.parse(str(laid)), module))
    for got, want in zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, theirs))):
        np.testing.assert_allclose(got, want, atol=2e-3 * np.abs(want).max())
