"""A matrix in compressed sparse rows, times a dense one."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core.graph import Instruction
from ...ir.ops.reductions import LONGEST_RUN, running_type
from ...ir.plan.steps import Step
from ...ir.types.dtypes import F32, KIND, S64, DType, real_type
from ..codegen.launcher import Launcher
from ..llvm.abi import TASK, WORD
from ..llvm.conversions import convert, decode, encode, register_type, storage_type, wrapped
from ..llvm.writer import Function, Unit, Value
from ..loops.cuts import PARALLEL_WORK
from .matrices import Loops

_COST = 8  # of a multiply-add, whose factor is fetched by its index
_VECTORS = 4  # of a row that are summed at a time


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> Value:
    """Gives whether any index was out of order or out of range."""
    f = launcher.f
    x = step.instruction
    name = launcher.once((x.op, *(operand.shape for operand in x.operands)), lambda: _write_task(launcher.unit, x))
    f.store(refused := f.alloca(1), f.value("i8", 0))
    rows = x.shape.dims[0]
    work = _COST * (x.operands[0].shape.size * x.shape.size // rows + x.shape.size)
    launcher.launch(name, [*operands, *results, refused], rows, work >= PARALLEL_WORK, work=work)
    return f.load(refused, "i8").compare("ne", 0)


def _read(array: Value, at: Value, dtype: DType, lanes: int = 1) -> Value:
    return decode(array.function.load(array.offset(at * dtype.itemsize), storage_type(dtype), lanes), dtype)


def _write_task(unit: Unit, x: Instruction) -> str:
    """A complex row is seen as twice as many reals."""
    f = Function(unit, "sparse_product", TASK)
    loops = Loops(f)
    values, row_starts, columns, dense, result, refused = (
        f.load(f.parameters[0].offset(WORD * number), "ptr") for number in range(6)
    )
    index_type = x.operands[1].shape.dtype
    dtype = real_type(x.shape.dtype)
    parts = x.shape.dtype.itemsize // dtype.itemsize
    width = x.shape.size // x.shape.dims[0] * parts
    stored = x.operands[0].shape.size

    def index(array: Value, at: Value) -> Value:
        return convert(_read(array, at, index_type), index_type, S64)

    def unless(is_bad: Value) -> Value:
        with f.when(is_bad, rarely=True):
            f.store(refused, f.value("i8", 1))
        return ~is_bad

    def sum_part(row: Value, first: Value, last: Value, start: Value | int, lanes: int, wide: DType) -> None:
        def add_product(at: Value, total: Value) -> Sequence[Value]:
            column = index(columns, at)
            with f.when(unless(column.compare("uge", x.operands[3].shape.dims[0])), [total]) as block:
                factors = _read(dense, column * width + start, dtype, lanes)
                product = factors * _read(values, at * parts, dtype)
                if parts == 2:
                    turned = factors.shuffle([lane ^ 1 for lane in range(lanes)]) * f.vector(
                        factors.element, [-1, 1] * (lanes // 2)
                    )
                    product += turned * _read(values, at * parts + 1, dtype)
                block.carried = [total + product.cast("fpext", total.element)]
            return block.carried

        (total,) = loops.fold(first, last, [f.value(register_type(wide), 0, lanes)], add_product)
        total = convert(total, wide, dtype) if KIND[dtype] == "f" else wrapped(total, dtype)
        f.store(result.offset((row * width + start) * dtype.itemsize), encode(total, dtype))

    lanes = _VECTORS * unit.vector_bytes // max(dtype.itemsize, F32.itemsize)

    def sum_row(row: Value, first: Value, last: Value, most_entries: int) -> None:
        wide = running_type(dtype, most_entries) if KIND[dtype] == "f" else dtype
        for block in loops.span(0, width // lanes) if width >= lanes else ():
            sum_part(row, first, last, block * lanes, lanes, wide)
        if width % lanes:
            sum_part(row, first, last, width - width % lanes, width % lanes, wide)

    for row in loops.span(f.parameters[1], f.parameters[2]):
        first, last = index(row_starts, row), index(row_starts, row + 1)
        is_late = row.equals(0) & first.compare("ne", 0)
        with f.when(unless(first.compare("ugt", last) | last.compare("ugt", stored) | is_late)):
            with f.when(last - first <= LONGEST_RUN):
                sum_row(row, first, last, LONGEST_RUN)
            if stored > LONGEST_RUN:
                with f.when(last - first > LONGEST_RUN, rarely=True):
                    sum_row(row, first, last, stored)
    f.do("ret void")
    return f.name
