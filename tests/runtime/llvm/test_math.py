"""Conversions, exact ops and elementary functions in registers, each compiled into a plain loop."""

import ctypes
import itertools

import numpy as np
import pytest
import ulps

from minormajor.ir import ops
from minormajor.ir.core.graph import Instruction
from minormajor.ir.core.registry import DEFAULT
from minormajor.ir.support.errors import Error
from minormajor.ir.types import convert as reference
from minormajor.ir.types.dtypes import (
    BF16,
    BITS,
    F16,
    F32,
    F64,
    KIND,
    NAME,
    NUMERIC,
    PRED,
    is_narrow_float,
    unsigned_type,
)
from minormajor.ir.types.shape import shape_of
from minormajor.runtime.llvm import conversions, elementwise
from minormajor.runtime.llvm.engine import LoadedCode, compile_to_object, host_machine
from minormajor.runtime.llvm.writer import Function, Unit
from minormajor.runtime.native.linking import resolve

REAL = [dtype for dtype in NUMERIC if KIND[dtype] != "c"]
NARROW = [dtype for dtype in REAL if is_narrow_float(dtype)]
HOST = host_machine()
OLDEST = HOST.held_to("sse4")  # no FMA, and no f16
EXACT = [op for op in DEFAULT.values() if op.elementwise and op.builtin and op.name not in ulps.REFERENCES]


def run(bodies, operands, lanes=16, machine=HOST):
    """Each (function of register values, result type) over the operands."""
    size = operands[0].size
    padded = [np.resize(x, -(-size // lanes) * lanes) for x in operands]
    results = [np.zeros(padded[0].size, dtype) for _, dtype in bodies]
    unit = Unit(machine)
    function = Function(unit, "main", {f"p{i}": "ptr" for i in range(len(padded + results))}, flags="")
    with function.loop(0, size, lanes) as loop:
        places = [p.offset(loop.index * x.itemsize) for p, x in zip(function.parameters, padded + results)]
        values = [
            conversions.decode(function.load(place, conversions.storage_type(x.dtype), lanes), x.dtype)
            for place, x in zip(places, padded)
        ]
        for place, (body, dtype) in zip(places[len(padded) :], bodies):
            result = body(*values).spread(lanes)
            assert result.element == conversions.register_type(dtype)
            function.store(place, conversions.encode(result, dtype))
    function.do("ret void")
    code = LoadedCode([compile_to_object(str(unit), machine)], machine, resolve(tuple(unit.imports), {}, machine))
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in padded + results]
    ctypes.CFUNCTYPE(None)(code.address("main"))(*pointers)
    return [result[:size] for result in results]


def instruction(op, operands, **attrs):
    shapes = tuple(map(shape_of, operands))
    return Instruction(op, [Instruction(ops.parameter, (), {}, shape) for shape in shapes], *op.infer(shapes, attrs))


def body(op, operands, inline=True, **attrs):
    node = instruction(op, operands, **attrs)
    assert elementwise.has_rule(node) and elementwise.cost(node) > 0
    return lambda *values: elementwise.apply(node, values[: len(operands)], inline), node.shape.dtype


def assert_same(actual, expected, what, operands):
    assert actual.dtype == expected.dtype
    with np.errstate(all="ignore"):
        both_nan = np.isnan(reference.widen(actual)) & np.isnan(reference.widen(expected))
    wrong = np.flatnonzero((reference.bits_of(actual) != reference.bits_of(expected)) & ~both_nan)[:4]
    assert not wrong.size, f"{what} of {[x[wrong] for x in operands]} is {actual[wrong]}, not {expected[wrong]}"


def values(dtype):
    """Every value of a type of up to 16 bits. Of a wider one, random bits and what lies near narrower types' ties."""
    if dtype.itemsize <= 2:
        return np.arange(2 if dtype == PRED else 1 << BITS[dtype]).astype(unsigned_type(dtype)).view(dtype)
    rng = np.random.default_rng(0)
    if KIND[dtype] == "f":
        with np.errstate(all="ignore"):
            short = np.concatenate([values(BF16).astype(F32), values(F16).astype(F32)]).astype(dtype)
        bits = short.view(unsigned_type(dtype))
        ties = [bits[::7] | 1 << (np.finfo(dtype).nmant - kept - 1) for kept in (7, 10)]
        centres = np.concatenate([bits, *ties])
    else:
        centres = (rng.integers(-4096, 4096, 8192) << rng.integers(0, BITS[dtype], 8192)).astype(unsigned_type(dtype))
    noise = np.frombuffer(rng.bytes(1 << 16), centres.dtype)
    return np.concatenate([centres, centres + 1, centres - 1, noise]).view(dtype)


def pairs(dtype):
    """Every pair of a type's edge cases and of a sample of its values, and a third operand."""
    rng = np.random.default_rng(1)
    edges = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 7, 0.49999997, BITS[dtype] - 1, BITS[dtype], 1e30, np.inf, np.nan])
    chosen = np.concatenate([reference.convert(np.append(edges, -edges), dtype), rng.choice(values(dtype), 100)])
    x, y = (grid.ravel() for grid in np.meshgrid(chosen, chosen))
    return [x, y, rng.permutation(x)]


@pytest.mark.parametrize("source", REAL, ids=NAME.get)
def test_every_conversion(source):
    x = values(source)
    for target, actual in zip(REAL, run([body(ops.convert, [x], dtype=target) for target in REAL], [x])):
        assert_same(actual, reference.convert(x, target), f"{NAME[target]}", [x])


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("source", [F16, F32, F64, np.dtype("u8"), np.dtype("i4")], ids=NAME.get)
def test_conversions_without_special_instructions(source, lanes):
    x = values(source)
    results = run([body(ops.convert, [x], dtype=target) for target in REAL], [x], lanes, OLDEST)
    for target, actual in zip(REAL, results):
        assert_same(actual, reference.convert(x, target), f"{NAME[target]}", [x])


def exact_cases(operands):
    variants = {
        ops.compare: [
            {"direction": direction, "total_order": total}
            for direction, total in itertools.product(["EQ", "NE", "LT", "LE", "GT", "GE"], [False, True])
        ],
        ops.reduce_precision: [
            {"exponent_bits": exponent, "mantissa_bits": mantissa} for exponent, mantissa in [(2, 0), (5, 2), (8, 7)]
        ],
    }
    for op in EXACT + [ops.power] * (KIND[operands[0].dtype] != "f"):
        for attrs in variants.get(op, [{}]):
            try:
                node = instruction(op, operands[: len(op.inputs)], **attrs)
            except Error:  # not defined on this type
                continue
            if KIND[node.shape.dtype] != "c":
                yield op, operands[: len(op.inputs)], attrs


def check_exact_ops(dtype, lanes, machine):
    operands = pairs(dtype)
    cases = list(exact_cases(operands))
    results = run([body(op, xs, **attrs) for op, xs, attrs in cases], operands, lanes, machine)
    for (op, xs, attrs), actual in zip(cases, results):
        keep = np.ones(actual.size, bool)
        if attrs.get("total_order") and is_narrow_float(dtype):  # a register does not keep a narrow NaN's payload
            keep = ~(np.isnan(reference.widen(xs[0])) & np.isnan(reference.widen(xs[1])))
        assert_same(actual[keep], op(*xs, **attrs)[keep], f"{op.name} {attrs}", [x[keep] for x in xs])


@pytest.mark.parametrize("dtype", REAL, ids=NAME.get)
def test_exact_ops(dtype):
    check_exact_ops(dtype, 8 if dtype.itemsize == 8 else 16, HOST)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", [PRED, F16, F32, F64, np.dtype("i4"), np.dtype("u1")], ids=NAME.get)
def test_exact_ops_without_special_instructions(dtype, lanes):
    check_exact_ops(dtype, lanes, OLDEST)


@pytest.mark.parametrize(
    ("dtype", "binary", "constants"),
    [
        (F32, [ops.maximum, ops.minimum], [0.0, -0.0, 1.5, np.inf, np.nan]),
        (F32, [ops.power], [0.5, 1, 2, -1]),
        (F32, [ops.divide], [8, -0.25, 2.0**-100, 2.0**127, 2.0**-140]),
        (np.dtype("i4"), [ops.divide, ops.remainder, ops.power], [0, -1, 1, 7, -3]),
        (np.dtype("u1"), [ops.divide, ops.remainder, ops.power], [0, 255, 7]),
    ],
)
def test_a_constant_operand(dtype, binary, constants):
    x, cases = pairs(dtype)[0], list(itertools.product(binary, constants))

    def with_constant(op, constant):
        apply, _ = body(op, [x, x])
        return lambda value: apply(value, value.function.value(value.element, constant)), dtype

    for (op, constant), actual in zip(cases, run([with_constant(*case) for case in cases], [x])):
        assert_same(actual, op(x, np.full_like(x, constant)), f"{op.name} with {constant}", [x])


def test_combine_leaves_narrow_sums_unrounded():
    x, y = np.array([256], BF16), np.array([1], BF16)
    assert run([(lambda a, b: elementwise.combine(ops.add, BF16, a, b), F32)], [x, y])[0] == 257


def test_complex_numbers_are_only_made_and_taken_apart():
    x = np.zeros(2, F32)
    assert elementwise.has_rule(instruction(ops.complex_, [x, x]))
    assert not elementwise.has_rule(instruction(ops.abs_, [x.astype("c8")]))


@pytest.mark.parametrize("dtype", [F32, F64], ids=NAME.get)
@pytest.mark.parametrize("name", ulps.REFERENCES)
def test_elementary_functions_are_accurate_and_the_same_in_every_lane(name, dtype):
    operands = ulps.arguments(name, dtype, 1 << (18 if dtype == F32 else 15))
    (result,) = run([body(DEFAULT[name], operands)], operands, 64 // dtype.itemsize)
    errors = ulps.errors(name, operands, result)
    assert errors.max() <= (4 if name == "tan" else 3), [x[errors.argmax()] for x in operands]
    for lanes, inline in [(1, False), (4, True)]:
        (other,) = run([body(DEFAULT[name], operands, inline)], operands, lanes, HOST.held_to("avx2"))
        assert_same(other, result, name, operands)


@pytest.mark.parametrize("dtype", [F32, F64], ids=NAME.get)
@pytest.mark.parametrize("name", ulps.REFERENCES)
def test_elementary_functions_are_accurate_without_fma(name, dtype):
    operands = ulps.arguments(name, dtype, 1 << 14)
    (result,) = run([body(DEFAULT[name], operands)], operands, 16 // dtype.itemsize, OLDEST)
    assert ulps.errors(name, operands, result).max() <= (4 if name == "tan" else 3)


@pytest.mark.skipif(OLDEST.has_fma, reason="every such CPU has FMA")
@pytest.mark.parametrize("dtype", [F32, F64], ids=NAME.get)
def test_without_fma_the_c_librarys_slow_one_is_not_called(dtype):
    x = np.ones(1, dtype)
    unit = Unit(OLDEST)
    element = conversions.register_type(dtype)
    value = Function(unit, "f", {"x": element}).parameters[0]
    for op in [*map(DEFAULT.get, ulps.REFERENCES), ops.remainder]:
        body(op, [x] * len(op.inputs))[0](value, value)
    assert "fmul" in str(unit) and "llvm.fma" not in str(unit)


@pytest.mark.parametrize("dtype", NARROW, ids=NAME.get)
def test_elementary_functions_on_every_narrow_float(dtype):
    x = values(dtype)
    operands = [x, np.random.default_rng(0).permutation(x)]
    cases = [(DEFAULT[name], operands[: len(DEFAULT[name].inputs)]) for name in ulps.REFERENCES]
    for (op, xs), actual in zip(cases, run([body(op, xs) for op, xs in cases], operands)):
        expected = op(*xs)
        steps = reference.total_order_key(actual).astype(int) - reference.total_order_key(expected)
        with np.errstate(all="ignore"):
            undefined = np.isnan(reference.widen(expected))
            assert np.array_equal(np.isnan(reference.widen(actual)), undefined), op.name
        assert np.abs(steps[~undefined]).max(initial=0) <= 1, op.name


def test_powers_that_fit_are_exact():
    x, y = (grid.ravel().astype(F32) for grid in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    assert_same(
        run([body(ops.power, [x, y])], [x, y])[0], (x.astype(int) ** y.astype(int)).astype(F32), "power", [x, y]
    )


@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 16), (F32, 4), (F64, 8)])
def test_constant_powers_are_accurate(dtype, lanes):
    x, _ = ulps.arguments("power", dtype, 1 << 15)
    exponents = [-5.5, -3, -2, -1.5, -0.5, 0.25, 1.5, 2.5, 3, 4, 5]
    apply, _ = body(ops.power, [x, x])
    bodies = [(lambda value, y=y: apply(value, value.function.value(value.element, y)), dtype) for y in exponents]
    for y, result in zip(exponents, run(bodies, [x], lanes)):
        errors = ulps.errors("power", [x, np.full_like(x, y)], result)
        assert errors.max() <= 3.5, (y, x[errors.argmax()])
