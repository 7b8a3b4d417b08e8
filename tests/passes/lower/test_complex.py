"""Complex numbers in native code, beside the interpreter."""

import itertools

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir import ops
from minormajor.ir.core.graph import walk
from minormajor.ir.module import program_of
from minormajor.ir.program.trace import trace_region, unpack
from minormajor.ir.types.dtypes import C64, C128, real_type
from minormajor.passes.lower.complex_functions import FORMULAS

BINARY = [ops.add, ops.subtract, ops.multiply, ops.divide, ops.maximum, ops.minimum, ops.power, ops.atan2]
UNARY = [op for op in FORMULAS if op not in (*BINARY, ops.compare, ops.select, ops.clamp)]
COMMON = [ops.multiply, ops.divide, ops.abs_, ops.exponential, ops.log, ops.sqrt]


def native(function, *arguments, **options):
    executable = mm.compile(mm.trace(function, *arguments), backend="native", **options)
    assert "left to the host" not in executable.source
    return executable(*arguments)


def numbers(*dims, dtype=C64, seed=0):
    """Small whole ones, whose sums and products are exact in any order."""
    return ops.complex_(*np.random.default_rng(seed).integers(-3, 4, (2, *dims)).astype(real_type(dtype)))


def hard_operands(dtype, arity):
    """Every combination of special parts; then random bits, everyday numbers, and those near 1 and near overflow."""
    real = real_type(dtype)
    info = np.finfo(real)
    rng = np.random.default_rng(1)
    sizes = [0, 1, np.inf, info.max, info.smallest_subnormal, 2]
    if arity == 1:
        sizes += [0.5, info.tiny, info.eps, 1 + info.eps, 1 - info.eps, 30, 89, 180, 710, 1400, info.max**0.5]
    special = np.array([np.nan, *sizes, *np.negative(sizes)], real)
    count = 2 * arity, 4000
    bits = rng.integers(0, 256, (*count, real.itemsize), np.uint8).view(real)[..., 0]
    groups = [
        np.array(list(itertools.product(special, repeat=2 * arity))).T,
        np.where(np.isnan(bits), 1, bits),
        rng.standard_normal(count) * 10.0 ** rng.integers(-2, 3, count),
        rng.standard_normal(count) * 10.0 ** rng.integers(-9, 0, count) + rng.integers(-1, 2, count),
        rng.standard_normal(count) * float(info.max) ** 0.5,
    ]
    parts = np.concatenate(groups, axis=1).astype(real)
    return [ops.complex_(*pair) for pair in parts.reshape(arity, 2, -1)]


def faults(got, wanted, ulps, signed):
    """Where a part is too far off, or differs in being infinite or NaN, or is the wrong zero."""
    info = np.finfo(wanted.dtype)
    ours, theirs = (np.stack([z.real, z.imag]).astype(np.float64) for z in (got, wanted))
    size = np.minimum(np.hypot(*np.nan_to_num(theirs, nan=0)), info.max / 2).astype(info.dtype)
    near = np.abs(ours - theirs) <= ulps * np.spacing(size).astype(np.float64)
    wrong_zero = (ours == 0) & (theirs == 0) & (np.signbit(ours) != np.signbit(theirs)) & signed
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return (~(near | same) | wrong_zero).any(axis=0)


def magnification(op, operands, exact):
    """How many times the rounding of an f64 grows in these formulas, both here and in the interpreter."""
    z, *others = (x.astype(C128) for x in operands)
    if op is ops.atan2:
        (x,) = others
        on_the_cut = np.where(np.abs(exact.real) > np.pi - 1e-15, np.inf, 0)
        growth = (abs(x) ** 2 + abs(z) ** 2) / abs(x * x + z * z) * (1 + 1 / abs(exact)) + on_the_cut
    elif op in (ops.power, ops.cbrt):
        growth = abs(np.log(z)) * (abs(others[0]) if others else 1 / 3)
    else:
        return np.zeros(z.shape)
    return np.where(np.isfinite([z, *others]).all(axis=0) & (z != 0) & (growth == growth), growth, 0)


def check_function(op, dtype):
    operands = hard_operands(dtype, 2 if op in BINARY else 1)
    with np.errstate(all="ignore"):
        got, wanted = native(op, *operands), op(*operands)
        exact = op(*(z.astype(C128) for z in operands))
        # The sign of a zero is free only where a product has underflowed to it.
        signed = np.stack([exact.real, exact.imag]) == 0 if op is ops.multiply else True
        growth = magnification(op, operands, exact)
        wrong = faults(got, wanted, 4 + 4 * growth * np.finfo(C128).eps / np.finfo(dtype).eps, signed) & (growth < 1e12)
    assert got.dtype == wanted.dtype
    assert not wrong.any(), (wrong.sum(), [z[wrong][:5] for z in (*operands, got, wanted)])


@pytest.mark.parametrize("op", COMMON, ids=lambda op: op.name)
def test_common_functions(op):
    check_function(op, C64)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@pytest.mark.parametrize("op", UNARY + BINARY, ids=lambda op: op.name)
def test_every_function(op, dtype):
    check_function(op, dtype)


def test_every_elementwise_op_on_complex_numbers_has_a_formula():
    z = mm.Shape(C64, (2,))
    for op in mm.ops.values():
        for arity in (1, 2) if op.builtin and op.elementwise else ():
            try:
                op.infer((z,) * arity, {})
            except mm.Error:
                continue
            assert op in FORMULAS or op in (ops.real, ops.imag), op


def test_comparisons():
    def compare(x, y):
        return [ops.compare(x, y, direction=direction) for direction in ("EQ", "NE", "LT", "LE", "GT", "GE")]

    x, y = hard_operands(C64, 2)
    np.testing.assert_array_equal(native(compare, x, y), compare(x, y))


def loop_with_a_branch(x, y):
    def step(i, state):
        z, (count, w) = state
        return lax.cond(i % 2 == 0, lambda: z * 1j + w, lambda: mnp.conj(z)), (count + 1, w.T.T - 1)

    return lax.fori_loop(0, 5, step, (x, (0, y)))


def scan_of_large_stacks(x, y):
    stack = mnp.broadcast_to(x, (200, *x.shape)) + y
    return lax.scan(lambda total, row: (total + row, total * row), y, stack)


def sort_by_real_part(keys, values):
    scalars = [mm.Shape(x.dtype, ()) for x in (keys, keys, values, values)]
    return tuple(
        unpack(ops.sort(keys, values, dimension=1, to_apply=trace_region(lambda a, b, *_: a.real < b.real, scalars)))
    )


ROWS = np.array([3, 0, 3, 4])
PROGRAMS = {
    "moves": lambda x, y: (x.T, x[::-1, 1::2], mnp.concatenate([x, y * y]), mnp.pad(x, 1), x.reshape(-1), y[ROWS]),
    "products": lambda x, y: (x @ y.T, x.real @ y.T, lax.conv(x[None], y[None, :, :3], (1,), "SAME")),
    "vectors": lambda x, y: (x @ y[0], y[:, 0] @ x, mnp.vdot(x, y), mnp.einsum("ik,jk->kji", x, y), x[:3].T @ y[:3]),
    "constants": lambda x, y: (x * numbers(19) + np.arange(19, dtype=C64), mnp.asarray(numbers(5, 19))[ROWS] - y[0]),
    "sums": lambda x, y: (x.sum(0), (x * y).sum(), mnp.cumsum(x, 1)),
    "scatters": lambda x, y: (x.at[ROWS].add(y[:4]), (x + 1).at[ROWS].add(y[:4]), (x * y).at[ROWS].multiply(y[:4])),
    "conversions": lambda x, y: (
        x.real.astype(x.dtype),
        ops.convert(x, dtype=np.int8),
        ops.iota(dtype=x.dtype, dims=(5,), iota_dimension=0),
        ops.bitcast_convert(x.astype(C128), dtype=C64),
    ),
    "choices": lambda x, y: (mnp.where(x.real > 0, x, y), ops.clamp(x[0, 0], x, y), ops.opt_barrier((x * y, y))),
    "regions": lambda x, y: (mnp.prod(x[:3], 0), mnp.cumprod(y[:3], 0), mnp.max(x, 1), sort_by_real_part(x, y.real)),
    "loop": loop_with_a_branch,
    "scan": scan_of_large_stacks,
}


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple | list) else [value]


@pytest.mark.parametrize("dtype", [C64, pytest.param(C128, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, dtype):
    x, y = numbers(5, 19, dtype=dtype), numbers(5, 19, dtype=dtype, seed=1)
    module = mm.trace(PROGRAMS[name], x, y)
    wanted = mm.compile(module, backend="interpreter")(x, y)
    for ours, theirs in zip(leaves(native(PROGRAMS[name], x, y)), leaves(wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_nested_loops_keep_a_large_buffer_in_one_form():
    def fill(rows):
        def outer(i, rows):
            return lax.fori_loop(0, 4, lambda j, rows: rows.at[4 * i + j].set(rows[j] * 1j), rows)

        return lax.fori_loop(0, 50, outer, rows)

    rows = numbers(200, 100)
    executable = mm.compile(mm.trace(fill, rows), backend="native")
    _, *bodies = program_of(executable.module).entry.array_regions()
    assert not any(x.op is ops.complex_ and x.shape.size == rows.size for body in bodies for x in walk(body))
    np.testing.assert_array_equal(executable(rows), mm.jit(fill, backend="interpreter")(rows))


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
def test_pinned_layouts(dtype):
    x = numbers(37, 3, 21, dtype=dtype)
    module = mm.trace(lambda x: (x, x * x), x)
    (parameter,) = program_of(module).entry.parameters
    parameter.shape = parameter.shape.with_layout((0, 2, 1))
    executable = mm.compile(module, backend="native")
    assert "left to the host" not in executable.source
    np.testing.assert_array_equal(executable(x), (x, x * x))
