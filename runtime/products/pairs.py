"""Products that multiply two bf16 in each lane. The instruction flushes subnormals, so we first rule them out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat

import ml_dtypes

from ...ir.core.graph import Instruction
from ...ir.plan.machine import Machine
from ...ir.types.dtypes import BF16, F32, KIND, DType
from ...ir.types.shape import Ints, strides_of
from ..codegen.launcher import Launcher
from ..llvm.abi import TASK, WORD
from ..llvm.writer import Function, Unit, Value
from .elements import TINY, alarm_if_tiny, lesser, rank_of
from .limits import Stop
from .matrices import Product
from .methods import best_method

_PAIRING_FEATURES = frozenset({"avx512bf16", "sse4a"})  # pairs double the speed of AMD's CPUs, which alone have SSE4a
_THIN = 16  # of m, n or k, with which packing takes longer than pairs save
_LEAST_PAIRED = 1 << 18  # multiply-adds in one matrix product
_SEARCHED_ALONE = 1 << 16  # elements


def in_pairs(product: Product, machine: Machine) -> Product | None:
    """None unless that pays."""
    wide, a, b, *_ = product
    _, m, n, k = product.sizes
    large = min(m, n, k) > _THIN and m * n * k >= _LEAST_PAIRED
    narrow = wide == F32 and _fits_bf16(a.dtype) and _fits_bf16(b.dtype)
    paired = product.in_groups(BF16, BF16) if machine.features >= _PAIRING_FEATURES and large and narrow else None
    if paired and b.mapped and best_method(product, machine).cycles < best_method(paired, machine).cycles:
        return None  # its run may be too short for a vector of pairs
    return paired


def _fits_bf16(dtype: DType) -> bool:
    if dtype.itemsize > 1:
        return dtype == BF16
    return KIND[dtype] != "f" or float(ml_dtypes.finfo(dtype).smallest_subnormal) >= TINY


def unless_tiny(
    launcher: Launcher,
    x: Instruction,
    operands: Sequence[Value],
    write: Callable[[Value | None], None],
    strides: Sequence[Ints] = (),
    stops: Sequence[Sequence[Stop]] = (),
) -> None:
    """`write(alarm)` writes the step in pairs, and `write(None)` without, for when they might meet a subnormal.

    Stored operands are searched first. A mapped one sets the byte at `alarm` while it is read, and the step runs again.
    Past an operand's `stops` lie stale numbers, which must not decide the order of a sum.
    """
    f = launcher.f
    stored = x.operands[:1] if x.regions else x.operands
    searched = [slot for slot, y in enumerate(stored) if y.shape.dtype == BF16]
    alarm = f.alloca(1)
    if not searched and not x.regions:
        write(alarm)
        return
    f.store(alarm, f.value("i8", 0))
    for slot in searched:
        shape = x.operands[slot].shape
        axes = zip(strides[slot] if strides else strides_of(shape), shape.dims, stops[slot] if stops else repeat(None))
        _search(launcher, operands[slot], sorted(axes, key=lambda axis: axis[0]), alarm)
    with f.when(f.load(alarm, "i8").equals(0)):
        write(alarm)
    with f.when(f.load(alarm, "i8") > 0):
        write(None)


def _search(launcher: Launcher, pointer: Value, axes: Sequence[tuple[int, int, Stop]], found: Value) -> None:
    """Each axis has its stride, its size and its stop, minor first. A run goes as far as the first that has a stop."""
    *inner, (stride, size, stop) = axes
    if any(own is not None for *_, own in inner):
        with launcher.f.loop(0, size if stop is None else stop, name="run") as run:
            _search(launcher, pointer.offset(run.index * (stride * BF16.itemsize)), inner, found)
        return
    most = 1 + sum((n - 1) * step for step, n, _ in axes)
    span = None if stop is None else (stop - size) * stride + most
    arguments = [pointer, found, launcher.f.value("i64", most if span is None else span)]
    launcher.launch(launcher.unit.link(find_tiny), arguments, most, most > _SEARCHED_ALONE, stop=span)


def find_tiny(unit: Unit, name: str) -> None:
    """Set the byte at the second argument if a range of the first's bf16 has one nearer 0 than `TINY`, but not 0."""
    f = Function(unit, name, TASK, flags="")
    lanes = unit.vector_bytes // 2
    arguments, start, stop, _ = f.parameters
    numbers, found, size = (f.load(arguments.offset(WORD * at), kind) for at, kind in enumerate(("ptr", "ptr", "i64")))
    f.ret_if(size < lanes, lambda: f.store(found, f.value("i8", 1)))  # too few to search
    with f.loop(start, stop, lanes, carried=[f.value("i16", -1, lanes)]) as i:
        bits = f.load(numbers.offset(lesser(size - lanes, i.index), "i16"), "i16", lanes)
        i.carried = [f.intrinsic("umin", rank_of(bits), *i.carried)]
    alarm_if_tiny(i.carried[0], found)
    f.do("ret void")
