"""Products that multiply two bf16 in each lane. The instruction flushes subnormals, so we first rule them out."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ml_dtypes

from ...ir.core.graph import Instruction
from ...ir.plan.machine import Machine
from ...ir.types.dtypes import BF16, F32, KIND, DType
from ...ir.types.shape import Ints, strides_of
from ..codegen.launcher import Launcher
from ..llvm.abi import TASK, WORD
from ..llvm.writer import Function, Unit, Value
from .gemm_kernels import lesser
from .matrices import Product

_PAIRING_FEATURES = frozenset({"avx512bf16", "sse4a"})  # pairs double the speed of AMD's CPUs, which alone have SSE4a
_THIN = 16  # of m, n or k, with which packing takes longer than pairs save
_LEAST_PAIRED = 1 << 18  # multiply-adds in one matrix product
_SEARCHED_ALONE = 1 << 16  # elements
_TINY = 2.0**-56  # products of bf16 that are no smaller are multiples of the least normal f32, and so are their sums


def in_pairs(product: Product, machine: Machine) -> Product | None:
    """None unless that pays."""
    wide, a, b, *_ = product
    _, m, n, k = product.sizes
    large = min(m, n, k) > _THIN and m * n * k >= _LEAST_PAIRED
    narrow = wide == F32 and _fits_bf16(a.dtype) and _fits_bf16(b.dtype)
    return product.in_groups(BF16, BF16) if machine.features >= _PAIRING_FEATURES and large and narrow else None


def _fits_bf16(dtype: DType) -> bool:
    if dtype.itemsize > 1:
        return dtype == BF16
    return KIND[dtype] != "f" or float(ml_dtypes.finfo(dtype).smallest_subnormal) >= _TINY


def unless_tiny(
    launcher: Launcher,
    x: Instruction,
    operands: Sequence[Value],
    write: Callable[[bool], None],
    strides: Sequence[Ints] = (),
) -> None:
    """`write(paired)` writes the step. It runs in pairs unless that might meet a subnormal."""
    f = launcher.f
    steps = strides or [strides_of(y.shape) for y in x.operands]
    spans = (1 + sum((n - 1) * step for n, step in zip(y.shape.dims, own)) for y, own in zip(x.operands, steps))
    searched = [(pointer, span) for pointer, span, y in zip(operands, spans, x.operands) if y.shape.dtype == BF16]
    if not searched:
        write(True)
        return
    search = launcher.unit.link(find_tiny)
    found = f.alloca(1)
    f.store(found, f.value("i8", 0))
    for pointer, size in searched:
        launcher.launch(search, [pointer, found, f.value("i64", size)], size, size > _SEARCHED_ALONE)
    tiny = f.load(found, "i8").compare("ne", 0)
    with f.when(~tiny):
        write(True)
    with f.when(tiny):
        write(False)


def find_tiny(unit: Unit, name: str) -> None:
    """Set the byte at the second argument if a range of the first's bf16 has one nearer 0 than `_TINY`, but not 0."""
    f = Function(unit, name, TASK, flags="")
    lanes = unit.vector_bytes // 2
    arguments, start, stop, _ = f.parameters
    numbers, found, size = (f.load(arguments.offset(WORD * at), kind) for at, kind in enumerate(("ptr", "ptr", "i64")))
    f.ret_if(size < lanes, lambda: f.store(found, f.value("i8", 1)))  # too few to search
    with f.loop(start, stop, lanes, carried=[f.value("i16", -1, lanes)]) as i:
        bits = f.load(numbers.offset(lesser(size - lanes, i.index), "i16"), "i16", lanes)
        i.carried = [f.intrinsic("umin", (bits & 0x7FFF) - 1, *i.carried)]  # zero wraps round to the top
    with f.when(i.carried[0].compare("ult", int(BF16.type(_TINY).view("u2")) - 1).any()):
        f.store(found, f.value("i8", 1))
    f.do("ret void")
