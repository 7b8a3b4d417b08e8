"""`mm.check` catches wrong rules, names them and shrinks the module, and lets right ones pass."""

import json

import numpy as np
import pytest
from programs import random_program

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir import ops
from minormajor.ir.types.tuples import leaves_of
from minormajor.passes.cleanup import simplify

S = mm.Shape.parse


def is_(node, name):
    return node.op.name == name


@mm.rewrite("maximum")
def forgets_nan(node):
    a, b = node.operands
    return mnp.where(a > b, a, b)


@mm.rewrite("add")
def forgets_negative_zero(node):
    a, b = node.operands
    return a if is_(b, "broadcast") else None


@mm.rewrite("subtract")
def forgets_infinity(node):
    a, b = node.operands
    return mnp.zeros_like(a) if a is b else None


@mm.rewrite("divide")
def by_reciprocal(node):
    return node.operands[0] * np.float32(1 / 3)


@mm.rewrite("multiply")
def flushes_subnormals(node):
    a, b = node.operands
    return mnp.where(abs(a) < 1e-38, a - a, a + a) if is_(b, "broadcast") else None


@mm.rewrite("transpose")
def composes_backwards(node):
    (inner,) = node.operands
    if is_(inner, "transpose"):
        return inner.operands[0].transpose([node.attrs["dimensions"][axis] for axis in inner.attrs["dimensions"]])


@mm.rewrite("compare")
def forgets_overflow(node):
    a, b = node.operands
    return mnp.ones_like(node) if is_(a, "add") and a.operands[0] is b else None


@mm.rewrite("dynamic-slice")
def forgets_clamping(node):
    update, start = node.operands
    if is_(update, "dynamic-update-slice"):
        return mnp.where(
            mnp.equal(start, update.operands[2]),
            update.operands[1],
            lax.dynamic_slice(update.operands[0], [start], [1]),
        )


@mm.rewrite("convert")
def skips_a_rounding(node):
    (inner,) = node.operands
    return inner.operands[0] if is_(inner, "convert") else None


@mm.rewrite("xor")
def wrong_for_one_pair(node):
    a, b = node.operands
    return mnp.where(mnp.equal(a, 77) & mnp.equal(b, -43), 0, (a | b) & ~(a & b))


@mm.rewrite("dot")
def multiplies_in_bf16(node):
    a, b = node.operands
    if not is_(a, "convert"):
        return a.astype(mnp.bfloat16).astype(np.float32) @ b


@mm.rewrite("reverse")
def reverses_the_wrong_axis(node):
    return lax.rev(node.operands[0], [0]) if tuple(node.attrs["dimensions"]) == (1,) else None


@mm.rewrite("sine")
def small_angle(node):
    return node.operands[0]


@mm.graph_pass
def merges_by_op_alone(graph):
    first = {}
    for node in graph.nodes:
        if is_(node, "subtract") and (twin := first.setdefault(frozenset(map(id, node.operands)), node)) is not node:
            graph.replace(node, twin)


def in_a_model(function):
    """So that there is something to shrink, before the fault and after it."""

    def model(x, y, w):
        return mnp.tanh(function(-x.T, y) @ w).sum(0), mnp.exp(y)

    return mm.trace(model, S("f32[8,8]"), S("f32[8,8]"), S("f32[8,5]"))


def bare(function, *shapes):
    return mm.trace(function, *map(S, shapes))


def overwritten(x, v, i, j):
    return lax.dynamic_slice(lax.dynamic_update_slice(mnp.exp(x), v, [i]), [j], [1]) * 2


# The rule, a module, and what the smallest module has: its ops besides constants, and its arguments' elements.
WRONG = [
    (forgets_nan, lambda: in_a_model(mnp.maximum), {"maximum"}, 2),
    (forgets_negative_zero, lambda: in_a_model(lambda x, y: 1 / (x + 0)), {"add"}, 1),
    (forgets_infinity, lambda: in_a_model(lambda x, y: x - x + y), {"subtract"}, 1),
    (by_reciprocal, lambda: in_a_model(lambda x, y: (x @ y) / 3), {"divide"}, 1),
    (flushes_subnormals, lambda: bare(lambda x: mnp.sqrt(abs(x).T * 2), "f32[30,20]"), {"multiply"}, 1),
    (
        composes_backwards,
        lambda: bare(lambda x: -(x + 1).transpose(1, 0, 2).transpose(0, 2, 1), "f32[6,6,6]"),
        {"transpose"},
        8,
    ),
    (forgets_overflow, lambda: bare(lambda x: (x + 1 > x).sum(), "s32[40]"), {"add", "compare"}, 1),
    (
        forgets_clamping,
        lambda: bare(overwritten, "f32[100]", "f32[1]", "u32[]", "u32[]"),
        {"dynamic-update-slice", "dynamic-slice"},
        5,
    ),
    (skips_a_rounding, lambda: in_a_model(lambda x, y: x.astype(mnp.bfloat16).astype(np.float32)), {"convert"}, 1),
    (wrong_for_one_pair, lambda: bare(lambda a, b: (a ^ b) + a, "s8[3]", "s8[3]"), {"xor"}, 2),
    (wrong_for_one_pair, lambda: bare(lambda a, b: (a ^ b).T, "s8[16,16]", "s8[16,16]"), {"xor"}, 2),
    (multiplies_in_bf16, lambda: in_a_model(mnp.add), {"dot"}, 2),
    (reverses_the_wrong_axis, lambda: in_a_model(lambda x, y: lax.rev(x, [1]) * y), {"reverse"}, 2),
    (small_angle, lambda: in_a_model(lambda x, y: lax.fori_loop(0, 3, lambda i, z: mnp.sin(z) * y, x)), {"sine"}, 1),
    (merges_by_op_alone, lambda: in_a_model(lambda x, y: (x - y) * (y - x)), {"subtract"}, 2),
]


def results(module, arguments):
    return [x.tobytes() for x in leaves_of(mm.compile(module, "interpreter")(*arguments))]


@pytest.mark.parametrize(("rule", "make", "kinds", "elements"), WRONG, ids=[case[0].name for case in WRONG])
def test_a_wrong_rule_is_caught_named_and_shrunk(rule, make, kinds, elements):
    passes = ["cse", rule, *mm.default_passes]
    report = mm.check(make(), passes=passes)
    assert not report.ok and report.to_dict()["pass"] == rule.name and rule.name in str(report).splitlines()[0]
    names = [node.op.name for node in report.module.instructions]
    working = [name for name in names if name not in ("parameter", "constant", "broadcast", "tuple")]
    assert set(working) == kinds and len(working) <= 2
    assert sum(x.size for x in report.arguments) <= elements
    assert results(report.module, report.arguments) != results(mm.optimize(report.module, passes), report.arguments)
    assert report.to_dict()["location"]["file"] == __file__
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "c64", "f8e5m2"])
def test_the_report_can_become_a_test(dtype):
    report = mm.check(lambda x: -(x - x), S(f"{dtype}[4,5]"), passes=[forgets_infinity])
    code = str(report).partition("that show it\n")[2].partition("\n\n")[0]
    names = {"mm": mm, "np": np}
    exec(code, names)
    assert names["arguments"][0].dtype == report.arguments[0].dtype
    wrong = mm.optimize(names["module"], [forgets_infinity])
    assert results(names["module"], names["arguments"]) != results(wrong, names["arguments"])


def test_a_rule_of_ours_is_named_with_its_pass(monkeypatch):
    def drop_abs(x):
        return x.operands[0].operands[0] if x.operands[0].op is ops.abs_ else None

    monkeypatch.setitem(simplify.RULES, "sqrt", [drop_abs])
    report = mm.check(lambda x: mnp.sqrt(abs(x * 1) * 1).T.T, S("f32[3,4]"))
    assert str(report).startswith("The rule drop_abs of the pass simplify changes a result")


def test_a_module_remembers_the_users_passes_that_made_it():
    module = bare(lambda x: mnp.sin(x) + 1, "f32[?]")
    for made in (mm.optimize(module, [small_angle]), mm.jit(lambda x: mnp.sin(x), passes=[small_angle])):
        assert mm.check(made, np.ones(4, np.float32)).to_dict()["rule"] == "small_angle"
    assert mm.check(mm.optimize(module)).ok


@mm.rewrite("dot")
def splits_the_sum(node):
    a, b = node.operands
    return a[:, :20] @ b[:20] + a[:, 20:] @ b[20:] if a.shape.dims[1] == 64 else None


@mm.rewrite("dot")
def sums_products(node):
    a, b = node.operands
    return (a[:, :, None] * b).sum(1)


@mm.rewrite("reduce")
def sums_backwards(node):
    x = node.operands[0]
    if not is_(x, "reverse"):
        return node.with_operands(lax.rev(x, list(node.attrs["dimensions"])), node.operands[1])


def layer(x, w):
    y = x @ w
    return mnp.tanh(y - y.mean(1, keepdims=True)).sum(0), (y > 0), mnp.floor(y).astype(np.int32), x.prod(1)


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", [splits_the_sum, sums_products, sums_backwards], ids=str)
def test_the_order_of_a_sum_is_free(rule, dtype):
    module = bare(layer, f"{dtype}[5,64]", f"{dtype}[64,30]")
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape.dims).astype(shape.dtype) for shape in module.parameter_shapes]
    assert results(module, arguments) != results(mm.optimize(module, [rule]), arguments)
    assert mm.check(module, passes=[rule]).ok


def test_a_sum_that_rounds_its_parts_to_bf16_is_caught():
    assert not mm.check(mnp.matmul, S("bf16[5,64]"), S("bf16[64,30]"), passes=[splits_the_sum]).ok


def test_ulps_loosens_the_check():
    module = bare(lambda x: x / 3, "f32[]")
    assert not mm.check(module, passes=[by_reciprocal]).ok and mm.check(module, passes=[by_reciprocal], ulps=1).ok


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 9))])
def test_our_passes_raise_no_alarm(seed):
    program = random_program(seed)
    report = mm.check(program.pinned, *program.arguments)
    assert report.ok and report.module is None and report.arguments is None and "No difference" in str(report)


def test_the_bits_of_a_nan_are_free():
    assert mm.check(lambda x: lax.bitcast_convert_type(x * 1, np.uint8), S("f8e5m2[4]")).ok


def test_two_modules_are_cut_down_to_where_they_part():
    first = bare(lambda x, y: (y + 1, mnp.exp(mnp.maximum(x, y)).sum()), "f32[6]", "f32[6]")
    second = bare(lambda x, y: (1 + y, mnp.exp(mnp.where(x > y, x, y)).sum()), "f32[6]", "f32[6]")
    report = mm.check(first, against=second)
    assert not report.ok and report.module.instructions[-1].op.name == "maximum" and "select" in str(report)
    assert results(first, report.arguments) != results(second, report.arguments)
    assert sum(np.count_nonzero(x) for x in report.arguments) == 1
    assert mm.check(first, against=mm.optimize(first, target="tpu")).ok
    assert mm.check(lambda x: x * 2, S("f32[3]"), against=lambda x: x + x).ok


@pytest.mark.slow
def test_a_loop_that_never_ends_is_skipped_or_reported():
    def doubling(x):
        return lax.while_loop(lambda x: x < 100, lambda x: x * 2, x)

    @mm.rewrite("multiply")
    def stands_still(node):
        return node.operands[0]

    assert "ran too long" in str(mm.check(doubling, np.float32(1)))
    assert not mm.check(doubling, np.float32(1), passes=[stands_still]).ok
    with pytest.raises(mm.Error, match="pass the arguments"):
        mm.check(lambda x: lax.while_loop(lambda x: x == x, lambda x: x + 1, x), S("s32[]"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ulps": -1}, "0 or more"),
        ({"seed": "a"}, "whole number"),
        ({"passes": "cse"}, "list of names"),
        ({"passes": ["nothing"]}, "no pass called"),
        ({"passes": [], "against": mnp.exp}, "only one"),
        ({"against": bare(mnp.exp, "f32[4]")}, "same arguments"),
        ({"against": bare(mnp.sum, "f32[3]")}, "same shapes"),
        ({"against": "text"}, "mm.parse"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mm.Error, match=message):
        mm.check(bare(mnp.exp, "f32[3]"), **options)


def test_a_small_type_gets_every_value_beside_a_wide_one():
    @mm.rewrite("not")
    def wrong_for_one_value(node):
        return mnp.where(mnp.equal(node.operands[0], 93), 0, -1 - node.operands[0])

    module = bare(lambda a, x: ((~a)[::-1], x.sum()), "s8[2]", "f32[]")
    for seed in range(3):
        assert mm.check(module, passes=[wrong_for_one_value], seed=seed).arguments[0].tolist() == [93]


def test_a_nan_that_another_path_would_hide_is_found():
    def residual(x, *weights):
        for up, down in zip(weights[::2], weights[1::2]):
            x = x + mnp.maximum(x @ up, 0) @ down
        return x.sum()

    report = mm.check(bare(residual, *["f32[8,8]"] * 13), passes=[forgets_nan])
    assert np.isnan(report.arguments[0]).all()
