"""The inner loops of matrix products. They know no sizes, so each is compiled once a process, and linked by name.

An array is a pointer and, for each of its two directions, a table of byte offsets. So one kernel reads any layout,
and a convolution's patches where they lie.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from typing import NamedTuple

from ...ir.types.dtypes import BF16, F32, DType
from ..llvm.conversions import convert, decode, encode, register_type, storage_type
from ..llvm.spelling import vector_type
from ..llvm.writer import Function, Unit, Value
from ..loops.accesses import prefetch_bytes, transposed

TABLE_SLACK = 8  # entries that filling a table may write past its end


def entry(table: Value, index: Value | int) -> Value:
    return table.function.load(table.offset(index, "i64"), "i64")


def lesser(a: Value, b: Value | int) -> Value:
    return a.function.intrinsic("smin", a, b)


class Matrix(NamedTuple):
    """Element (i, j) is at `base + rows[i] + columns[j]`."""

    base: Value
    rows: Value
    columns: Value

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.base, self.columns, self.rows)

    def starting_at(self, row: Value | int, column: Value | int) -> Matrix:
        return Matrix(self.base, self.rows.offset(row, "i64"), self.columns.offset(column, "i64"))

    def row(self, i: Value | int) -> Value:
        return self.base.offset(entry(self.rows, i))

    def column(self, j: Value | int) -> Value:
        return self.base.offset(entry(self.columns, j))


def _define(unit: Unit, name: str, matrices: str, *counts: str) -> tuple[Function, list[Matrix], list[Value]]:
    pointers = {f"{matrix}.{part}": "ptr" for matrix in matrices.split() for part in Matrix._fields}
    function = Function(unit, name, pointers | dict.fromkeys(counts, "i64"), flags="")
    values = function.parameters
    return function, [Matrix(*values[at : at + 3]) for at in range(0, len(pointers), 3)], values[len(pointers) :]


def _read(pointer: Value, source: DType, target: DType, lanes: int) -> Value:
    return convert(decode(pointer.function.load(pointer, storage_type(source), lanes), source), source, target)


def offsets(unit: Unit, name: str) -> None:
    """Fill a table for `count` indices from `start` on. `axes` is their number, then sizes and strides, minor first."""
    function = Function(unit, name, {"table": "ptr", "axes": "ptr", "start": "i64", "count": "i64"}, flags="")
    table, axes, start, count = function.parameters
    rank, run_length, step = (entry(axes, at) for at in range(3))
    steps = function.vector("i64", range(TABLE_SLACK)) * step
    with function.loop(start // run_length, (start + count + run_length - 1) // run_length, name="run") as run:
        with function.loop(1, rank, carried=[run.index, start.like(0)], name="axis") as axis:
            rest, origin = axis.carried
            size, stride = entry(axes, 2 * axis.index + 1), entry(axes, 2 * axis.index + 2)
            axis.carried = [rest // size, origin + rest % size * stride]
        begin = run.index * run_length
        with function.loop(
            function.intrinsic("smax", begin, start), lesser(begin + run_length, start + count), TABLE_SLACK
        ) as i:
            function.store(table.offset(i.index - start, "i64"), steps + (axis.carried[1] + (i.index - begin) * step))
    function.do("ret void")


class Copying(enum.Enum):
    ALONG = "the columns of both matrices are adjacent, a vector at a time"
    ACROSS = "the source's rows are adjacent, and the target's columns"
    SCATTERED = "nothing is"


class Pairing(enum.Enum):
    SINGLE = "each element is a number"
    ADJACENT = "each element is two numbers side by side, which become two bf16 in the place of one f32"
    APART = "the same, with the second number `partner` bytes after the first"


def copy(
    unit: Unit, name: str, source_type: DType, target_type: DType, lanes: int, way: Copying, pairing: Pairing
) -> None:
    function, (source, target), (rows, columns, partner) = _define(
        unit, name, "source target", "rows", "columns", "partner"
    )

    def fetch(place: Value, lanes: int) -> Value:
        if pairing is Pairing.SINGLE:
            return encode(_read(place, source_type, target_type, lanes), target_type)
        if pairing is Pairing.ADJACENT:
            halves = function.load(place, storage_type(source_type), 2 * lanes)
            halves = halves if source_type == BF16 else encode(decode(halves, source_type), BF16)
            return function.emit("float", lanes, f"bitcast {halves} to {vector_type('float', lanes)}")
        first, second = (_read(at, source_type, F32, lanes).bits for at in (place, place.offset(partner)))
        return (first >> 16 | second).as_float()

    def copy_row(i: Value, start: Value | int, stop: Value, lanes: int) -> None:
        source_row, target_row = source.row(i), target.row(i)
        with function.loop(start, stop, lanes, name="j") as j:
            value = fetch(source_row.offset(entry(source.columns, j.index)), lanes)
            function.store(target_row.offset(entry(target.columns, j.index)), value)

    whole_rows, whole_columns = rows & -lanes, columns & -lanes
    if way is Copying.ACROSS:
        with function.loop(0, whole_columns, lanes, name="j") as j, function.loop(0, whole_rows, lanes) as i:
            corner, square = source.row(i.index), function.alloca(lanes * lanes * target_type.itemsize)
            element = storage_type(target_type)
            with function.loop(0, lanes, name="lane") as lane:  # a loop, so that the conversion is compiled once
                value = fetch(corner.offset(entry(source.columns, j.index + lane.index)), lanes)
                function.store(square.offset(lane.index * lanes, element), value)
            vectors = [function.load(square.offset(at * lanes, element), element, lanes) for at in range(lanes)]
            corner, places = target.column(j.index), target.rows.offset(i.index, "i64")
            for at, vector in enumerate(transposed(vectors)):
                function.store(corner.offset(entry(places, at)), vector)
    with function.loop(0, rows) as i:
        if way is Copying.ALONG:
            copy_row(i.index, 0, whole_columns, lanes)
        done = {Copying.ALONG: whole_columns, Copying.ACROSS: (i.index < whole_rows).select(whole_columns, 0)}
        copy_row(i.index, done.get(way, 0), columns, 1)
    function.do("ret void")


# The two kinds of tile. Each sets a few rows and columns of c to a b, or adds that to them if `adds` is not 0.
# Rows past `rows` repeat the last. Elements of a and c are of the `wide` type, and c's columns are adjacent.


def _tile(unit: Unit, name: str, height: int) -> tuple[Function, list[Matrix], list[Value], Value, Value]:
    function, matrices, (rows, depth, adds) = _define(unit, name, "a b c", "rows", "depth", "adds")
    return function, matrices, [lesser(rows - 1, i) for i in range(height)], depth, adds


def _finish(function: Function, places: list[Value], sums: list[Value], adds: Value) -> None:
    with function.when(adds.compare("ne", 0), sums) as totals:  # every load before any store, since rows may repeat
        totals.carried = [part + function.load(place, part.element, part.lanes) for place, part in zip(places, sums)]
    for place, total in zip(places, totals.carried):
        function.store(place, total)
    function.do("ret void")


class Reading(enum.Enum):
    PACKED = "b is in cache"
    STREAMED = "b is far away, so each tile prefetches the one below it"
    PAIRED = "b is in cache, and each element of a and b is two bf16 terms"
    LANEWISE = "each column has an a of its own, one element on from the last's: a depthwise convolution"


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    """Fused only where the CPU has that: the C library's exact `fma` is a hundred times slower."""
    return total.function.intrinsic("fmuladd", x, y, total) if total.is_float else x * y + total


def _paired_fma(x: Value, y: Value, total: Value) -> Value:
    """Two steps of a sum at once. It flushes subnormals, so there must be none, whether read or made."""
    function, halves = total.function, vector_type("bfloat", 2 * total.lanes)
    x, y = (function.emit("bfloat", 2 * total.lanes, f"bitcast {v.spread(total.lanes)} to {halves}") for v in (x, y))
    return function.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}", total.type, total, x, y)


def outer_tile(unit: Unit, name: str, wide: DType, b_type: DType, height: int, width: int, way: Reading) -> None:
    """Vectors run along the columns of b, which are adjacent. Its rows are evenly spaced."""
    function, (a, b, c), rows, depth, adds = _tile(unit, name, height)
    element, lanes = register_type(wide), min(unit.vector_bytes // wide.itemsize, width)
    vectors, b_bytes = width // lanes, width * b_type.itemsize
    c_rows = [c.column(0).offset(entry(c.rows, i)) for i in rows]
    for row in c_rows if way is not Reading.STREAMED else ():
        prefetch_bytes(row, width * wide.itemsize, level=1)
    a_rows, pitch = [a.row(i) for i in rows], entry(b.rows, 1) - entry(b.rows, 0)
    accumulate = _paired_fma if way is Reading.PAIRED else _multiply_add
    zeros = [function.value(element, 0, lanes)] * (height * vectors)
    with function.loop(0, depth, carried=[b.row(0).offset(entry(b.columns, 0)), *zeros], name="k") as k:
        b_row, *sums = k.carried
        along, partial = entry(a.columns, k.index), iter(sums)
        right = [_read(b_row.offset(v * lanes * b_type.itemsize), b_type, wide, lanes) for v in range(vectors)]
        if way is Reading.STREAMED:
            prefetch_bytes(b_row.offset(depth * pitch), b_bytes, level=1)
        k.carried = [b_row.offset(pitch)]
        for place in (row.offset(along) for row in a_rows):
            if way is Reading.LANEWISE:
                left = [function.load(place.offset(v * lanes, element), element, lanes) for v in range(vectors)]
            else:
                left = [function.load(place, element)] * vectors
            k.carried += [accumulate(x, y, next(partial)) for x, y in zip(left, right)]
    c_rows = [c.column(0).offset(entry(c.rows, i)) for i in rows]  # anew, since the loop has no registers to spare
    _finish(function, [row.offset(v * lanes, element) for row in c_rows for v in range(vectors)], k.carried[1:], adds)


def _lane_sums(vectors: list[Value]) -> Value:
    """One vector that holds the sum of each, by adding neighbours."""
    count = len(vectors)

    def fold(x: Value, y: Value | None = None) -> Value:
        lanes = x.lanes * (1 if y is None else 2)
        return functools.reduce(operator.add, (x.shuffle(range(odd, lanes, 2), y) for odd in (0, 1)))

    while len(vectors) > 1:
        vectors = [fold(x, y) for x, y in zip(vectors[::2], vectors[1::2])]
    (total,) = vectors
    while total.lanes > count:
        total = fold(total)
    return total


def inner_tile(unit: Unit, name: str, wide: DType, b_type: DType, height: int, width: int) -> None:
    """Vectors run along the contracted axis, whose elements are adjacent in a and b. The last vector steps back."""
    function, (a, b, c), rows, depth, adds = _tile(unit, name, height)
    element, lanes = register_type(wide), unit.vector_bytes // wide.itemsize
    a_rows = [a.column(0).offset(entry(a.rows, i)) for i in rows]
    b_columns = [b.row(0).offset(entry(b.columns, j)) for j in range(width)]
    next_tile = (entry(b.columns, 1) - entry(b.columns, 0)) * width

    def step(k: Value, sums: list[Value]) -> list[Value]:
        left = [function.load(row.offset(k, element), element, lanes) for row in a_rows]
        right = [_read(column.offset(k * b_type.itemsize), b_type, wide, lanes) for column in b_columns]
        for column in b_columns:
            prefetch_bytes(column.offset(k * b_type.itemsize + next_tile), 1, level=1)
        return [_multiply_add(x, y, total) for (x, y), total in zip(itertools.product(left, right), sums)]

    zero, ragged = function.value(element, 0, lanes), depth & (lanes - 1)
    with function.when(ragged > 0, [zero] * (height * width)) as last:
        fresh = function.vector("i32", range(lanes)) >= (lanes - ragged).resize("i32")
        last.carried = [fresh.select(product, zero) for product in step(depth - lanes, last.carried)]
    with function.loop(0, depth - ragged, lanes, carried=last.carried, name="k") as k:
        k.carried = step(k.index, k.carried)
    sums = [_lane_sums(k.carried[at : at + width]) for at in range(0, height * width, width)]
    _finish(function, [c.column(0).offset(entry(c.rows, i)) for i in rows], sums, adds)
