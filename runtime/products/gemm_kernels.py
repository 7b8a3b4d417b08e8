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
from ..codegen.accesses import prefetch_bytes, transposed
from ..llvm.conversions import convert, decode, encode, register_type, storage_type
from ..llvm.spelling import vector_type
from ..llvm.writer import Function, Unit, Value
from .matrices import Copying, Pairing

TABLE_ENTRIES = 2048  # the most indices in a table
TABLE_SLACK = 8  # entries that filling a table may write past its end


def entry(table: Value, index: Value | int) -> Value:
    return table.function.load(table.offset(index, "i64"), "i64")


def lesser(a: Value, b: Value | int) -> Value:
    return a.function.intrinsic("smin", a, b)


class IndexedMatrix(NamedTuple):
    """Element (i, j) is at `base + rows[i] + columns[j]`."""

    base: Value
    rows: Value
    columns: Value

    @property
    def transposed(self) -> IndexedMatrix:
        return IndexedMatrix(self.base, self.columns, self.rows)

    def starting_at(self, row: Value | int, column: Value | int) -> IndexedMatrix:
        return IndexedMatrix(self.base, self.rows.offset(row, "i64"), self.columns.offset(column, "i64"))

    def row(self, i: Value | int) -> Value:
        return self.base.offset(entry(self.rows, i))

    def column(self, j: Value | int) -> Value:
        return self.base.offset(entry(self.columns, j))


def _define(unit: Unit, name: str, matrices: str, **others: str) -> tuple[Function, list[IndexedMatrix], list[Value]]:
    pointers = {f"{matrix}.{part}": "ptr" for matrix in matrices.split() for part in IndexedMatrix._fields}
    f = Function(unit, name, pointers | others, flags="")
    values = f.parameters
    return f, [IndexedMatrix(*values[at : at + 3]) for at in range(0, len(pointers), 3)], values[len(pointers) :]


def read(pointer: Value, source: DType, target: DType, lanes: int) -> Value:
    return convert(decode(pointer.function.load(pointer, storage_type(source), lanes), source), source, target)


def offsets(unit: Unit, name: str) -> None:
    """Fill a table for `count` indices from `start` on. `recipe` is the words of a `OffsetTable`."""
    f = Function(unit, name, {"table": "ptr", "recipe": "ptr", "start": "i64", "count": "i64"}, flags="")
    table, recipe, start, count = f.parameters
    rank, last_vector, back, run_length, step = (entry(recipe, at) for at in range(5))
    stop = start + count
    lanes = f.vector("i64", range(TABLE_SLACK))
    lane_offsets = lanes * step
    with f.loop(start // run_length, (stop + run_length - 1) // run_length, name="run") as run:
        with f.loop(1, rank, carried=[run.index, start.like(0)], name="axis") as axis:
            rest, origin = axis.carried
            size = entry(recipe, 2 * axis.index + 3)
            stride = entry(recipe, 2 * axis.index + 4)
            axis.carried = [rest // size, origin + rest % size * stride]
        _, origin = axis.carried
        begin = run.index * run_length
        with f.loop(f.intrinsic("smax", begin, start), lesser(begin + run_length, stop), TABLE_SLACK) as i:
            within = i.index - begin
            stepped_back = (lanes >= last_vector - within).select(back, 0)
            f.store(table.offset(i.index - start, "i64"), lane_offsets + (origin + within * step) - stepped_back)
    f.do("ret void")


def copy(
    unit: Unit, name: str, source_type: DType, target_type: DType, lanes: int, way: Copying, pairing: Pairing
) -> None:
    """Convert each element of a matrix into its place in another."""
    f, (source, target), (rows, columns, partner) = _define(
        unit, name, "source target", rows="i64", columns="i64", partner="i64"
    )

    def fetch(place: Value, lanes: int) -> Value:
        if pairing is Pairing.SINGLE:
            return encode(read(place, source_type, target_type, lanes), target_type)
        if pairing is Pairing.ADJACENT:
            halves = f.load(place, storage_type(source_type), 2 * lanes)
            halves = halves if source_type == BF16 else encode(decode(halves, source_type), BF16)
            return f.emit("float", lanes, f"bitcast {halves} to {vector_type('float', lanes)}")
        first, second = (read(at, source_type, F32, lanes).bits for at in (place, place.offset(partner)))
        return (first >> 16 | second).as_float()

    def copy_row(i: Value, start: Value | int, stop: Value, lanes: int) -> None:
        source_row = source.row(i)
        target_row = target.row(i)
        with f.loop(start, stop, lanes, name="j") as j:
            value = fetch(source_row.offset(entry(source.columns, j.index)), lanes)
            f.store(target_row.offset(entry(target.columns, j.index)), value)

    def copy_square(i: Value, j: Value) -> None:
        corner = source.row(i)
        element = storage_type(target_type)
        if source_type == target_type and pairing is Pairing.SINGLE:
            vectors = [fetch(corner.offset(entry(source.columns.offset(j, "i64"), at)), lanes) for at in range(lanes)]
        else:
            square = f.alloca(lanes * lanes * target_type.itemsize)
            with f.loop(0, lanes, name="lane") as lane:  # a loop, so that the conversion is compiled once
                value = fetch(corner.offset(entry(source.columns, j + lane.index)), lanes)
                f.store(square.offset(lane.index * lanes, element), value)
            vectors = [f.load(square.offset(at * lanes, element), element, lanes) for at in range(lanes)]
        corner = target.column(j)
        for at, vector in enumerate(transposed(vectors)):
            f.store(corner.offset(entry(target.rows.offset(i, "i64"), at)), vector)

    whole_rows = rows & -lanes
    whole_columns = columns & -lanes
    if way is Copying.ACROSS:
        with f.loop(0, whole_columns, lanes, name="j") as j, f.loop(0, whole_rows, lanes) as i:
            copy_square(i.index, j.index)
    with f.loop(0, rows) as i:
        done: Value | int = 0
        if way is Copying.ALONG:
            copy_row(i.index, 0, whole_columns, lanes)
            done = whole_columns
        elif way is Copying.ACROSS:
            done = (i.index < whole_rows).select(whole_columns, 0)
        copy_row(i.index, done, columns, 1)
    f.do("ret void")


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    """Fused only where the CPU has that: the C library's exact `fma` is a hundred times slower."""
    return total.function.intrinsic("fmuladd", x, y, total) if total.is_float else x * y + total


def _paired_fma(x: Value, y: Value, total: Value) -> Value:
    """Two steps of a sum at once. It flushes subnormals, so there must be none, whether read or made."""
    function = total.function
    halves = vector_type("bfloat", 2 * total.lanes)
    x, y = (function.emit("bfloat", 2 * total.lanes, f"bitcast {v.spread(total.lanes)} to {halves}") for v in (x, y))
    return function.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}", total.type, total, x, y)


class _Microkernel:
    """A kernel that sets a row of tiles of c to a b, or adds that to them if `adds` is not 0.

    Rows past `rows` repeat the last, and so do vectors past `columns`. Elements of a and c are of the type of the sums.
    """

    def __init__(self, unit: Unit, name: str, height: int) -> None:
        counts = dict.fromkeys(("rows", "columns", "depth", "adds", "run"), "i64")
        self.f, (self.a, self.b, self.c), others = _define(unit, name, "a b c", **counts, a_lanes="ptr")
        rows, self.columns, self.depth, self._adds, self.run, self.a_lanes = others
        self._rows = [lesser(rows - 1, i) for i in range(height)]
        self.a_rows = [self.a.row(i) for i in self._rows]
        self.c_rows = [self.c.row(i) for i in self._rows]

    def finish(self, columns: list[Value], sums: list[Value]) -> None:
        """Every load comes before any store, since places may repeat."""
        f = self.f
        starts = [entry(self.c.columns, j) for j in columns]
        places = [row.offset(start) for row in self.c_rows for start in starts]
        with f.when(self._adds.compare("ne", 0), sums) as totals:
            totals.carried = [part + f.load(place, part.element, part.lanes) for place, part in zip(places, sums)]
        for place, total in zip(places, totals.carried):
            f.store(place, total)


class Multiply(enum.Enum):
    """How an outer tile multiplies."""

    PLAIN = "each element of a serves a whole row"
    PAIRED = "each element of a and b is two bf16 numbers"
    LANEWISE = "each column has an a of its own, at the offset that the table `a_lanes` gives"


def outer_tiles(
    unit: Unit, name: str, wide: DType, b_type: DType, height: int, width: int, lanes: int, way: Multiply
) -> None:
    """Vectors run along the columns."""
    tiles = _Microkernel(unit, name, height)
    f = tiles.f
    a = tiles.a
    b = tiles.b
    c = tiles.c
    element = register_type(wide)
    accumulate = _paired_fma if way is Multiply.PAIRED else _multiply_add
    zeros = [f.value(element, 0, lanes)] * (height * width // lanes)
    with f.loop(0, tiles.columns, width, name="j") as j:
        columns = [j.index, *(lesser(j.index + at, tiles.columns - lanes) for at in range(lanes, width, lanes))]
        c_start = entry(c.columns, j.index)
        for row in tiles.c_rows:
            prefetch_bytes(row.offset(c_start), width * wide.itemsize, level=1)
        b_columns = [b.column(column) for column in columns]
        a_lanes = [entry(tiles.a_lanes, column) for column in columns] if way is Multiply.LANEWISE else []
        with f.loop(0, tiles.depth, carried=zeros, name="k") as k:
            along_a = entry(a.columns, k.index)
            down_b = entry(b.rows, k.index)
            right = [read(column.offset(down_b), b_type, wide, lanes) for column in b_columns]
            sums = iter(k.carried)
            k.carried = []
            for row in tiles.a_rows:
                if way is Multiply.LANEWISE:
                    left = [f.load(row.offset(along_a + start), element, lanes) for start in a_lanes]
                else:
                    left = [f.load(row.offset(along_a), element)] * len(right)
                k.carried += [accumulate(x, y, next(sums)) for x, y in zip(left, right)]
        tiles.finish(columns, k.carried)
    f.do("ret void")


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


def inner_tiles(unit: Unit, name: str, wide: DType, b_type: DType, height: int, width: int) -> None:
    """Vectors run along k, where `run` elements are adjacent in a and b. The last vector of a run steps back."""
    tiles = _Microkernel(unit, name, height)
    f = tiles.f
    a = tiles.a
    b = tiles.b
    element = register_type(wide)
    lanes = unit.vector_bytes // wide.itemsize
    run = lesser(tiles.run, tiles.depth)
    next_tile = (entry(b.columns, 1) - entry(b.columns, 0)) * width
    ragged = run & (lanes - 1)
    is_fresh = f.vector("i32", range(lanes)) >= (lanes - ragged).resize("i32")
    with f.loop(0, tiles.columns, width, name="j") as j:
        b_columns = [b.column(j.index + at) for at in range(width)]

        def step(k: Value, sums: list[Value]) -> list[Value]:
            along_a = first_a + k * wide.itemsize
            down_b = first_b + k * b_type.itemsize
            left = [f.load(row.offset(along_a), element, lanes) for row in tiles.a_rows]
            right = [read(column.offset(down_b), b_type, wide, lanes) for column in b_columns]
            for column in b_columns:
                prefetch_bytes(column.offset(down_b + next_tile), 1, level=1)
            return [_multiply_add(x, y, total) for (x, y), total in zip(itertools.product(left, right), sums)]

        with f.loop(0, tiles.depth, run, [f.value(element, 0, lanes)] * (height * width), name="run") as runs:
            first_a = entry(a.columns, runs.index)
            first_b = entry(b.rows, runs.index)
            with f.loop(0, run - ragged, lanes, runs.carried, name="k") as k:
                k.carried = step(k.index, k.carried)
            with f.when(ragged > 0, k.carried) as last:
                last.carried = list(map(is_fresh.select, step(run - lanes, last.carried), last.carried))
            runs.carried = last.carried
        tiles.finish([j.index], [_lane_sums(runs.carried[at : at + width]) for at in range(0, height * width, width)])
    f.do("ret void")
