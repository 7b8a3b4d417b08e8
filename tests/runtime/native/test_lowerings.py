"""The lowering table: nothing built in goes back to Python, and what the table lacks runs its reference kernel."""

import ml_dtypes
import numpy as np
import pytest
from in_native import left_to_the_host
from properties import assert_same, interpret
from stresses import poisoned_memory

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit import auto
from minormajor.frontend.jit.backends import NATIVE
from minormajor.ir import ops
from minormajor.ir.core import registry
from minormajor.ir.core.graph import walk
from minormajor.ir.core.traits import Trait
from minormajor.ir.module import program_of
from minormajor.ir.ops.rules import same_positions
from minormajor.ir.program.trace import trace_region, type_of, unpack
from minormajor.ir.types.convert import convert
from minormajor.ir.types.dtypes import KIND, TOKEN, working_type
from minormajor.ir.types.tuples import leaves_of
from minormajor.runtime.llvm import elementwise
from minormajor.runtime.native.lowerings import LOWERINGS, lowering_for

TYPES = [np.bool_, ml_dtypes.int4, np.uint8, np.int64, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float32]
TYPES += [np.float64, np.complex64, np.complex128]
BUILT_IN = [op for op in mm.ops.values() if op.builtin and op.kernel is not None]
ATTRS = {
    "compare": {"direction": "LT"},
    "convert": {"dtype": np.dtype("f2")},
    "reduce-precision": {"exponent_bits": 3, "mantissa_bits": 2},
}


def second(x, count=2):
    """A body that no back end recognizes."""
    return trace_region(
        lambda *xs: ops.select(ops.compare(xs[0], xs[-1], direction="EQ"), xs[0], xs[-1]), [type_of(x[0, 0])] * count
    )


def window(**more):
    return {"window_size": (2, 2), "window_stride": (1, 1), "pad_low": (0, 0), "pad_high": (1, 1), **more}


def pooled(x, body):
    return ops.reduce_window(x, x[0, 0], **window(lhs_dilate=(1, 1), rhs_dilate=(1, 1)), to_apply=body)


def chosen(x):
    keeps = trace_region(lambda a, b: ops.compare(a, b, direction="NE"), [type_of(x[0, 0])] * 2)
    return ops.select_and_scatter(x, x, x[0, 0], **window(), select=keeps, scatter=second(x))


def bits(x):
    state = mnp.zeros(2, np.uint64) + (x[0, 0] == x[0, 1])
    return unpack(ops.rng_bit_generator(state, dtype=x.dtype, dims=(9,)))


def first_and_best(x):
    """An argmax whose maximum is used too, which its rewrite declines."""
    reduce = mnp.argmax(x, 1)._instruction
    while reduce.op is not ops.reduce:
        reduce = reduce.operands[0]
    return unpack(x._trace.wrap(reduce))


def middle_rows(x, i):
    less = trace_region(lambda a, b: ops.compare(ops.real(a), ops.real(b), direction="LT"), [type_of(x[0, 0])] * 2)
    return ops.partial_sort(x, dimension=0, starts=(3, 20), limits=(5, 21), to_apply=less)


def drawn(x, i):
    """What holds of any random numbers."""
    low, high = (convert(np.array(number), x.dtype) for number in (1, 5))
    numbers = ops.rng(low, high, distribution="rng_uniform", dims=(40,))
    states = [ops.rng_get_and_update_state(delta=1) for _ in range(2)]
    return (numbers >= low) & (numbers <= high), (numbers != numbers[0]).any(), (states[0] != states[1]).any()


def transformed(x, i):
    return ops.fft(x, fft_type="FFT", fft_length=(40, 40))


def solved(x, i):
    dominant = mnp.where(np.eye(40, dtype=bool), convert(np.array(64), x.dtype), x)
    return ops.triangular_solve(ops.cholesky(dominant, lower=True), x, left_side=True, lower=True)


# Each takes a [40,40] array and an index. Together they must use every op that is not elementwise.
USES = [
    lambda x, i: (x.T.reshape(-1), x[::-1, 1::2], mnp.pad(x, 1), mnp.concatenate([x] * 20), x + x[0], ops.copy(x)),
    lambda x, i: (
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i, i), (2, 2)), (i, i)),
        lax.with_layout(x, (0, 1)),
    ),
    lambda x, i: (x[mnp.arange(5) * i], x.at[mnp.arange(5) * i].set(x[:5]), x.at[mnp.arange(5) * i, 0].add(x[0, :5])),
    lambda x, i: (x @ x, x[:3, :3] @ x[:3, :3], x[:, :0] @ x[:0]),
    lambda x, i: lax.conv_general_dilated(x[None], x[:, :, None], (1,), [(1, 1)], (900,)),
    lambda x, i: first_and_best(x),
    lambda x, i: (x.sum(0), x.max(1), mnp.cumsum(x, 0), mnp.cumprod(x, 1)),
    lambda x, i: (mnp.argmax(x, 1), ops.reduce(x, x[0, 0], dimensions=(0,), to_apply=second(x))),
    lambda x, i: (pooled(x, second(x)), pooled(x, trace_region(ops.maximum, [type_of(x[0, 0])] * 2)), chosen(x)),
    lambda x, i: (mnp.sort(x), mnp.argsort(x, 0), ops.map_(x, x.T, to_apply=second(x))),
    lambda x, i: lax.top_k(x, 3),
    middle_rows,
    lambda x, i: ops.mapped_dot(
        x, x, x[:1], dtype=np.float32, to_apply=second(x), lhs_contracting_dims=(1,), rhs_contracting_dims=(0,)
    ),
    lambda x, i: (
        lax.bitcast_convert_type(x, np.uint8),
        lax.bitcast_convert_type(x[:, :2], np.dtype(f"u{min(2 * x.dtype.itemsize, 8)}")),
    ),
    lambda x, i: bits(x),
    drawn,
    lambda x, i: ops.after_all(ops.after_all()),
    transformed,
    solved,
]


def stays_native(function, *shapes):
    """The ops that it uses; none if it is not defined on these types."""
    try:
        program = program_of(mm.trace(function, *shapes))
    except mm.Error:
        return set()
    used = {x.op for x in walk(program.entry)}
    steps = NATIVE.plan(program, None).entry.all_steps()
    in_python = [step.instruction for step in steps if not step.blocks and not lowering_for(step.instruction)]
    assert not in_python, f"on {shapes}, these have no native rule, rewrite or lowering"
    return used


def test_no_built_in_op_goes_back_to_python():
    used = set()
    for dtype in TYPES:
        x = mm.Shape(dtype, (40, 40))
        for function in USES:
            used |= stays_native(function, x, mm.Shape("s32"))
        for op in (op for op in BUILT_IN if op.elementwise):
            operands = [mm.Shape("u32", (3,)) if op is ops.threefry else x] * len(op.inputs)
            operands[0] = x.with_dtype(np.dtype(bool)) if op is ops.select else operands[0]
            used |= stays_native(lambda *xs, op=op: op(*xs, **ATTRS.get(op.name, {})), *operands)
    structure = {op for op in BUILT_IN if op.traits & {Trait.CALLS, Trait.NAMES_MEMORY} or op is ops.bitcast}
    library_calls = {op for op in LOWERINGS if op.target}  # each is tried beside its kernel
    by_nature = {op for op in BUILT_IN if op.stateful and op not in used}  # feeds, callbacks, and what cannot run
    structure |= {ops.dynamic_reshape, ops.set_dimension_size}  # padding removes them
    untried = {op.name for op in set(BUILT_IN) - used - structure - library_calls - by_nature}
    assert not untried, "add a use of each to USES"
    assert {op.name for op in by_nature} <= {"infeed", "outfeed", "elided-constant"}


def whole_numbers(dtype):
    """Sums and products of these are exact in any order and any type: few are not 0, and those are 1 or -1."""
    rng = np.random.default_rng(0)
    numbers = rng.choice([0, 1, -1], (40, 40), p=[0.8, 0.1, 0.1])
    if KIND[np.dtype(dtype)] == "c":
        numbers = numbers * rng.choice([1, 1j], (40, 40))
    return convert(numbers, np.dtype(dtype))


def assert_agrees(use, result, expected):
    """A complex product may give a zero of either sign. Transforms and factorizations round in their own ways."""
    if use in (transformed, solved):
        precision = max(float(ml_dtypes.finfo(result.dtype).eps), 40 * np.finfo(working_type(result.dtype)).eps)
        result, expected = (x.astype(np.complex128) for x in (result, expected))
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(result, expected, rtol=0, atol=precision * abs(expected).max())
    elif KIND[result.dtype] == "c":
        np.testing.assert_array_equal(result, expected, strict=True)
    elif result.dtype != TOKEN:  # whose byte means nothing
        assert_same(result, expected)


def each_use(dtype):
    """The narrowest integers take the most fallbacks, so those are in every run."""
    marks = () if dtype in (ml_dtypes.int4, np.float32) else pytest.mark.slow
    return [pytest.param(use, dtype, id=f"{at}-{dtype.__name__}", marks=marks) for at, use in enumerate(USES)]


# A rewrite may decline on what has not been cleaned up.
@pytest.mark.parametrize("passes", [None, ()], ids=["optimized", "as written"])
@pytest.mark.parametrize(("use", "dtype"), [case for dtype in TYPES for case in each_use(dtype)])
def test_every_use_gives_the_interpreters_values(use, dtype, passes):
    arguments = whole_numbers(dtype), np.int32(3)
    try:
        module = mm.trace(use, *arguments)
    except mm.Error:
        pytest.skip("it is not defined on this type")
    with poisoned_memory():
        results = leaves_of(mm.compile(module, "native", passes)(*arguments))
    for result, expected in zip(results, interpret(module, arguments), strict=True):
        assert_agrees(use, result, expected)


@pytest.fixture
def halve(monkeypatch):
    """A built-in elementwise op that no back end has heard of."""
    monkeypatch.setattr(registry, "_BUILTIN", dict(registry._BUILTIN))
    fields = {"elementwise": True, "layouts": registry.Layouts.ALONG, "index_maps": same_positions}
    return registry.define("halve", "x: T -> y: T", shape=lambda x: x, **fields)(lambda x: x / x.dtype.type(2))


def test_an_op_with_no_rule_runs_its_reference_kernel(halve, monkeypatch):
    x = np.arange(6, dtype=np.float32)
    module = mm.trace(lambda x: halve(x + 1) * 3, x)
    assert left_to_the_host(mm.compile(module, "native")) == ["halve"]
    monkeypatch.setattr(auto, "COMPILE_COST", -(10**12))
    executable = mm.compile(module)
    np.testing.assert_array_equal(executable(x), (x + 1) * 1.5)
    assert executable.backend == "native"


def test_one_rule_makes_it_native_and_fused(halve, monkeypatch):
    monkeypatch.setitem(elementwise._ON_FLOATS, halve, lambda x: x * 0.5)
    x = np.arange(6).astype(ml_dtypes.bfloat16)
    executable = mm.compile(mm.trace(lambda x: halve(x + 1) * 3, x), "native")
    assert [node.op.name for node in executable.module.instructions] == ["parameter", "fusion"]
    np.testing.assert_array_equal(executable(x).astype(np.float32), (np.arange(6) + 1) * 1.5)
