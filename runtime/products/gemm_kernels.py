"""The inner loops of matrix products. They know no sizes, so each is compiled once a process, and linked by name."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

from ...ir.types.dtypes import BF16, KIND, DType
from ..codegen.accesses import prefetch_bytes
from ..codegen.transposes import transposed
from ..llvm.conversions import encode, register_type, storage_type
from ..llvm.writer import Function, Unit, Value
from .elements import FLIP, ElementPlace, IndexedMatrix, bitcast, entry, lesser, stride_in
from .matrices import Copying, ElementFormat

TABLE_ENTRIES = 2048  # the most indices in a table
TABLE_SLACK = 8  # entries that filling a table may write past its end
_BYTES_AHEAD = 512  # that a tile prefetches in each row of b
_COPIED_AHEAD = 4096  # bytes that a copy prefetches, in whole rows
_LINE = 64  # bytes of the cache
_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def _define(unit: Unit, name: str, matrices: str, **others: str) -> tuple[Function, list[IndexedMatrix], list[Value]]:
    pointers = {f"{matrix}.{part}": "ptr" for matrix in matrices.split() for part in IndexedMatrix._fields}
    f = Function(unit, name, pointers | others, flags="")
    values = f.parameters
    return f, [IndexedMatrix(*values[at : at + 3]) for at in range(0, len(pointers), 3)], values[len(pointers) :]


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


def copy(unit: Unit, name: str, elements: ElementFormat, target_type: DType, lanes: int, way: Copying) -> None:
    """Convert each element of a matrix into its place in another."""
    f, (source, target), (rows, columns, partner, parts) = _define(
        unit, name, "source target", rows="i64", columns="i64", partner="i64", parts="ptr"
    )
    origin = ElementPlace.corner_of(source, elements, partner, parts)

    rows_ahead = columns.like(_COPIED_AHEAD // elements.streamed_bytes) // (columns + 1) + 1

    def copy_row(i: Value, start: Value | int, stop: Value, lanes: int) -> None:
        source_row = origin.down(entry(source.rows, i))
        target_row = target.row(i)
        later_row = origin.down(entry(source.rows, lesser(i + rows_ahead, rows - 1)))
        runs_along_k = lanes > 1 and elements.mapped and not elements.mapped.contracts_rows
        stretch = elements.stretch(lanes) if runs_along_k else lanes
        with f.loop(start, stop, stretch, name="j") as j:
            along = entry(source.columns, j.index)
            if lanes > 1:
                later_row.across(along).prefetch(stretch)
            read = source_row.across(along).reader(target_type, lanes)
            for at in range(0, stretch, lanes):
                f.store(target_row.offset(entry(target.columns, j.index + at)), encode(read(at), target_type))

    def copy_square(i: Value, j: Value) -> None:
        later_columns = source.columns.offset(lesser(j + lanes, columns - lanes), "i64")
        row = origin.down(entry(source.rows, i))
        element = storage_type(target_type)

        def fetch(column: Value) -> Value:
            return encode(row.across(entry(source.columns, column)).reader(target_type, lanes)(0), target_type)

        for at in range(lanes):
            row.across(entry(later_columns, at)).prefetch(lanes)
        if elements.dtype == (target_type if elements.member is None else elements.member) and not elements.mapped:
            vectors = [fetch(j + at) for at in range(lanes)]
        else:
            square = f.alloca(lanes * lanes * target_type.itemsize)
            with f.loop(0, lanes, name="lane") as lane:  # a loop, so that the conversion is compiled once
                value = fetch(j + lane.index)
                f.store(square.offset(lane.index * lanes, element), value)
            vectors = [f.load(square.offset(at * lanes, element), element, lanes) for at in range(lanes)]
        corner = target.column(j)
        for at, vector in enumerate(transposed(vectors, lanes)):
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


def _multiply_add(x: Value, y: Value, total: Value, y_member: DType | None = None) -> Value:
    """Lanes that hold groups take several steps of their sums at once."""
    f = total.function
    x = x.spread(total.lanes)
    bits = 32 * total.lanes
    if y_member is None:  # fused only where the CPU has that: the C library's exact `fma` is a hundred times slower
        return f.intrinsic("fmuladd", x, y, total) if total.is_float else x * y + total
    if y_member == BF16:
        return _paired_fma(x, y, total)
    if y_member.itemsize == 1:
        unsigned, signed = (y, x) if KIND[y_member] == "u" else (x, y)
        return f.call(f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, unsigned, signed)
    halves = (bitcast(v, "i16", 2 * total.lanes) for v in (x, y))
    return total + f.call(f"llvm.x86.{_PMADDWD[bits]}", total.type, *halves)


def _paired_fma(x: Value, y: Value, total: Value) -> Value:
    """It flushes subnormals, so there must be none, whether read or made."""
    halves = (bitcast(v, "bfloat", 2 * total.lanes) for v in (x, y))
    return total.function.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}", total.type, total, *halves)


class Factors(NamedTuple):
    """What a tile multiplies."""

    wide: DType  # of the sums. An element of a, or of c, has its size.
    b: ElementFormat
    b_is_packed: bool

    @property
    def name(self) -> str:
        return f"{self.wide.name}.{self.b.name}{'.packed' * self.b_is_packed}"


class _Microkernel:
    """A kernel that sets a row of tiles of c to a b, or adds that to them if `adds` is not 0.

    If it is negative, floats are subtracted.
    Rows past `rows` repeat the last, and so do vectors past `columns`.
    The row of tiles starts at the column `left` of a block that has `block` columns.
    """

    def __init__(self, unit: Unit, name: str, factors: Factors, height: int) -> None:
        counts = dict.fromkeys(("rows", "columns", "depth", "adds", "run", "partner", "left", "block"), "i64")
        self.f, (self.a, self.b, self.c), others = _define(unit, name, "a b c", **counts, a_lanes="ptr", parts="ptr")
        rows, self.columns, self.depth, self._adds, self.run, partner, *self._place, self.a_lanes, parts = others
        elements = ElementFormat(factors.wide) if factors.b_is_packed else factors.b
        self._b_corner = ElementPlace.corner_of(self.b, elements, partner, parts)
        self._factors = factors
        self._rows = [lesser(rows - 1, i) for i in range(height)]
        self.a_rows = [self.a.row(i) for i in self._rows]
        self.c_rows = [self.c.row(i) for i in self._rows]
        self._excess = self._products_with_flip() if factors.b.is_flipped else []

    def b_column(self, j: Value) -> ElementPlace:
        return self._b_corner.across(entry(self.b.columns, j))

    def bytes_in_b(self, move: Callable[[ElementPlace, Value], ElementPlace], table: Value) -> Value:
        """From one row, or one column, to the next. A guess, which is good enough for a prefetch."""
        corner = self._b_corner
        return move(corner, stride_in(table)).stream.cast("ptrtoint", "i64") - corner.stream.cast("ptrtoint", "i64")

    def multiply_add(self, x: Value, y: Value, total: Value) -> Value:
        return _multiply_add(x, y, total, self._factors.b.member)

    def bytes_ahead_in_b(self, column: Value) -> Value:
        """What lies past the block's last column is another thread's."""
        left, block = self._place
        nbytes = self._factors.b.streamed_bytes
        wraps = (block - left - column) * nbytes <= _BYTES_AHEAD
        return (
            wraps.select(self.bytes_in_b(ElementPlace.down, self.b.rows) * self.depth - block * nbytes, 0)
            + _BYTES_AHEAD
        )

    def _products_with_flip(self) -> list[Value]:
        """What flipping b adds to every sum of each row. The columns of a are adjacent."""
        f = self.f
        lanes = f.unit.vector_bytes // 4
        starts = [row.offset(entry(self.a.columns, 0)) for row in self.a_rows]
        with f.loop(0, self.depth, lanes, [f.value("i32", 0, lanes)] * len(starts), name="k") as k:
            is_inside = f.vector("i32", range(lanes)) < (self.depth - k.index).resize("i32")
            parts = [f.load(start.offset(k.index, "i32"), "i32", lanes, is_inside) for start in starts]
            k.carried = [self.multiply_add(x, x.like(FLIP), total) for x, total in zip(parts, k.carried)]
        return [_lane_sums([total]) for total in k.carried]

    def finish(self, columns: list[Value], sums: list[Value]) -> None:
        """Every load comes before any store, since places may repeat."""
        f = self.f
        starts = [entry(self.c.columns, j) for j in columns]
        places = [row.offset(start) for row in self.c_rows for start in starts]
        if self._excess:
            sums = [total - self._excess[at // len(columns)] for at, total in enumerate(sums)]
        with f.when(self._adds.compare("ne", 0), sums) as totals:
            sign = (self._adds < 0).select(f.value(sums[0].element, -1), 1) if sums[0].is_float else None
            olds = [f.load(place, part.element, part.lanes) for place, part in zip(places, sums)]
            totals.carried = [x + old if sign is None else _multiply_add(sign, x, old) for x, old in zip(sums, olds)]
        for place, total in zip(places, totals.carried):
            f.store(place, total)


class Streamed(enum.Enum):
    """Which operand of an outer tile comes straight from memory, and so is prefetched."""

    NEITHER = "both are in the cache, or have just been packed"
    A = "the rows of the next tile"
    B = "further along its rows, and at the end of those the next block along k"


def outer_tiles(
    unit: Unit, name: str, factors: Factors, height: int, width: int, lanes: int, lanewise: bool, streamed: Streamed
) -> None:
    """Vectors run along the columns. If `lanewise`, each has an a of its own, at the offset that `a_lanes` gives."""
    tiles = _Microkernel(unit, name, factors, height)
    f = tiles.f
    a = tiles.a
    b = tiles.b
    c = tiles.c
    wide = factors.wide
    element = register_type(wide)
    zeros = [f.value(element, 0, lanes)] * (height * width // lanes)
    with f.loop(0, tiles.columns, width, name="j") as j:
        columns = [j.index, *(lesser(j.index + at, tiles.columns - lanes) for at in range(lanes, width, lanes))]
        c_start = entry(c.columns, j.index)
        for row in tiles.c_rows:
            prefetch_bytes(row.offset(c_start), width * wide.itemsize, level=1)
        b_columns = list(map(tiles.b_column, columns))
        a_lanes = [entry(tiles.a_lanes, column) for column in columns] if lanewise else []
        later_b = b_columns[0].ahead(tiles.bytes_ahead_in_b(j.index)) if streamed is Streamed.B else None

        def steps(start: Value | int, stop: Value, sums: list[Value]) -> list[Value]:
            with f.loop(start, stop, carried=sums, name="k") as k:
                along_a = entry(a.columns, k.index)
                down_b = entry(b.rows, k.index)
                if later_b is not None:
                    later_b.down(down_b).prefetch(width)
                right = [column.down(down_b).reader(wide, lanes)(0) for column in b_columns]
                before = iter(k.carried)
                k.carried = []
                for row in tiles.a_rows:
                    if lanewise:
                        left = [f.load(row.offset(along_a + lane), element, lanes) for lane in a_lanes]
                    else:
                        left = [f.load(row.offset(along_a), element)] * len(right)
                    k.carried += [tiles.multiply_add(x, y, next(before)) for x, y in zip(left, right)]
            return k.carried

        if streamed is not Streamed.A:
            tiles.finish(columns, steps(0, tiles.depth, zeros))
        else:  # with a prefetch in the innermost loop, LLVM would spill sums
            next_tile = stride_in(a.rows) * height
            in_a_line = _LINE // wide.itemsize
            with f.loop(0, tiles.depth, in_a_line, zeros, name="line") as line:
                for row in tiles.a_rows:
                    prefetch_bytes(row.offset(entry(a.columns, line.index) + next_tile), 1, level=2)
                line.carried = steps(line.index, lesser(line.index + in_a_line, tiles.depth), line.carried)
            tiles.finish(columns, line.carried)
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


def inner_tiles(unit: Unit, name: str, factors: Factors, height: int, width: int) -> None:
    """Vectors run along k, where `run` elements are adjacent in a and b. The last vector of a run steps back."""
    tiles = _Microkernel(unit, name, factors, height)
    wide = factors.wide
    f = tiles.f
    a = tiles.a
    b = tiles.b
    element = register_type(wide)
    lanes = unit.vector_bytes // wide.itemsize
    run = lesser(tiles.run, tiles.depth)
    next_tile = tiles.bytes_in_b(ElementPlace.across, b.columns) * width
    stretch = factors.b.stretch(lanes)
    ragged = run & (lanes - 1)
    is_fresh = f.vector("i32", range(lanes)) >= (lanes - ragged).resize("i32")
    with f.loop(0, tiles.columns, width, name="j") as j:
        b_columns = [tiles.b_column(j.index + at) for at in range(width)]

        def step(k: Value, sums: list[Value]) -> list[Value]:
            along_a = first_a + k * wide.itemsize
            left = [f.load(row.offset(along_a), element, lanes) for row in tiles.a_rows]
            right = [read(k) for read in readers]
            return [tiles.multiply_add(x, y, total) for (x, y), total in zip(itertools.product(left, right), sums)]

        with f.loop(0, tiles.depth, run, [f.value(element, 0, lanes)] * (height * width), name="run") as runs:
            first_a = entry(a.columns, runs.index)
            first_b = entry(b.rows, runs.index)
            b_starts = [column.down(first_b) for column in b_columns]
            readers = [start.reader(wide, lanes) for start in b_starts]
            with f.loop(0, run - ragged, stretch, runs.carried, name="k") as k:
                for start in b_starts:
                    start.ahead(k.index * factors.b.streamed_bytes + next_tile).prefetch(stretch)
                for at in range(0, stretch, lanes):
                    k.carried = step(k.index + at, k.carried)
            runs.carried = k.carried
            if stretch == lanes:  # a longer one divides the run
                with f.when(ragged > 0, k.carried) as last:
                    last.carried = list(map(is_fresh.select, step(run - lanes, last.carried), last.carried))
                runs.carried = last.carried
        tiles.finish([j.index], [_lane_sums(runs.carried[at : at + width]) for at in range(0, height * width, width)])
    f.do("ret void")
