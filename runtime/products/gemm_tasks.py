"""The tasks that run any matrix product, or any copy, from a plan: a table of sizes, strides and kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.types.dtypes import BF16, F32, F64
from ..llvm.abi import TASK
from ..llvm.writer import Function, Unit, Value
from .gemm_kernels import TABLE_SLACK, Matrix, entry, lesser

Axis = tuple[int, int]  # a size, and a stride in bytes
Axes = tuple[Axis, ...]  # minor first
Field = int | str | Axes  # a number, a kernel's symbol, or what fills a table of offsets

STRIP = 48  # rows of a that are packed at a time: a multiple of every tile's height and of every vector's lanes
TINY = 2.0**-56  # products of bf16 that are no smaller are multiples of the least normal f32, and so are their sums
BLOCKS_IN_A_RUN = 512  # of terms, added up in f32. With the terms of one block, that is about a `LONGEST_RUN`.
TABLE_ENTRIES = 2048
_TABLE_BYTES = 8 * (TABLE_ENTRIES + TABLE_SLACK)
TABLES_BYTES = 16 * _TABLE_BYTES  # at the start of a thread's scratch


class ProductPlan(NamedTuple):
    """c = a b, with m rows, n columns and k terms in each sum. A kernel that is not needed is 0."""

    offsets: Field
    tile: Field
    pack_a: Field
    pack_b: Field
    unpack_c: Field
    batch: Field
    m: Field
    n: Field
    k: Field
    batch_block: Field
    m_block: Field
    n_block: Field
    k_block: Field
    a_batch: Field
    a_rows: Field
    a_columns: Field
    b_batch: Field
    b_rows: Field
    b_columns: Field
    c_batch: Field
    c_rows: Field
    c_columns: Field
    height: Field
    width: Field
    a_column_step: Field  # 0 unless the tile is lanewise
    c_in_place: Field
    unpacks_across: Field
    # Three matrices in scratch memory, each as where it starts and its two directions.
    strip_start: Field
    strip_rows: Field
    strip_columns: Field
    panels_start: Field
    panels_rows: Field
    panels_columns: Field
    sums_start: Field
    sums_rows: Field
    sums_columns: Field
    panel_bytes: Field
    sums_pitch: Field  # bytes
    totals_start: Field  # where a long f32 sum keeps what it has so far, as f64; or 0
    # How many terms' offsets the kernels look up. They step evenly over the rest.
    a_entries: Field
    b_entries: Field
    a_partner: Field  # see `Pairing`
    b_partner: Field


class CopyPlan(NamedTuple):
    offsets: Field
    copy: Field
    m: Field
    n: Field
    m_block: Field
    n_block: Field
    a_rows: Field
    a_columns: Field
    b_rows: Field
    b_columns: Field


def in_memory(function: Function, plan: Sequence[Field]) -> Value:
    """A plan as a constant array of words. Axes follow the fields, and their own field says at which word."""
    words: list[int | str] = []
    tail: list[int] = []
    for field in plan:
        if isinstance(field, tuple):
            words.append(len(plan) + len(tail))
            tail += [len(field), *(number for axis in field for number in axis)]
        else:
            words.append(f"ptrtoint (ptr @{field} to i64)" if isinstance(field, str) else int(field))
    name, items = function.unit.unique("plan"), ", ".join(f"i64 {word}" for word in words + tail)
    function.unit.globals.append(f"@{name} = private constant [{len(words + tail)} x i64] [{items}]")
    return Value(function, "ptr", 1, f"@{name}")


class _Task:
    """A task while it is being written. Its arguments are a plan, and then arrays."""

    def __init__(self, unit: Unit, name: str, fields: Sequence[str], arrays: int) -> None:
        self.function = f = Function(unit, name, TASK, flags="")
        arguments, self._start, self._stop, self.scratch = f.parameters
        self._plan, *self.arrays = (f.load(arguments.offset(at, "ptr"), "ptr") for at in range(1 + arrays))
        self._fields, self._tables = fields, 0

    def __getitem__(self, field: str) -> Value:
        return entry(self._plan, self._fields.index(field))

    def has(self, field: str) -> Value:
        return self[field].compare("ne", 0)

    def call(self, kernel: str, *arguments: Value | Matrix) -> None:
        flat = (value for given in arguments for value in (given if isinstance(given, Matrix) else [given]))
        self.function.call(self[kernel].cast("inttoptr", "ptr"), "void", *flat)

    def table(self, axes: str, start: Value | int, count: Value | int, stale: Value | None = None) -> Value:
        """The offsets of a range of indices. Unless `stale`, they are the ones that this code left there last time."""
        table, self._tables = self.scratch.offset(self._tables * _TABLE_BYTES), self._tables + 1
        assert self._tables * _TABLE_BYTES <= TABLES_BYTES
        with contextlib.nullcontext() if stale is None else self.function.when(stale):
            self.call("offsets", table, self._plan.offset(self[axes], "i64"), *map(self._start.like, (start, count)))
        return table

    def own_matrix(self, name: str, rows: Value | int, columns: Value | int) -> Matrix:
        tables = self.table(f"{name}_rows", 0, rows), self.table(f"{name}_columns", 0, columns)
        return Matrix(self.scratch.offset(self[f"{name}_start"]), *tables)

    @contextlib.contextmanager
    def each_block(self, *dimensions: str) -> Iterator[list[tuple[Value, Value]]]:
        """The task's body. It gets where its block starts along each dimension, and how far it goes."""
        with self.function.loop(self._start, self._stop, name="block") as loop:
            spans, rest = [], loop.index
            for size, block in ((self[name], self[f"{name}_block"]) for name in dimensions):
                count = (size + block - 1) // block
                start, rest = rest % count * block, rest // count
                spans.append((start, lesser(size - start, block)))
            yield spans
        self.function.do("ret void")


def _either(condition: Value, first: Matrix, second: Matrix) -> Matrix:
    return Matrix(*map(condition.select, first, second))


def _zero(start: Value, nbytes: Value) -> None:
    f = start.function
    f.call("llvm.memset.p0.i64", "void", start, f.value("i8", 0), nbytes, f.value("i1", 0))


def product(unit: Unit, name: str) -> None:
    task = _Task(unit, name, ProductPlan._fields, arrays=3)
    f, width, packs_b = task.function, task["width"], task.has("pack_b")
    with task.each_block("n", "m", "batch") as ((n0, columns), (m0, rows), (batch0, batches)):
        # Tiles are always whole. The last one's spare columns are zeros in its panel, or else those before the block.
        padded = (columns + width - 1) // width * width
        back = packs_b.select(0, padded - columns)
        c_in_place = task.has("c_in_place") & padded.equals(columns)
        a_rows, b_columns = task.table("a_rows", m0, rows), task.table("b_columns", n0 - back, columns + back)
        c_tables = task.table("c_rows", m0, rows), task.table("c_columns", n0, columns)
        strip, sums = task.own_matrix("strip", STRIP, task["k_block"]), task.own_matrix("sums", rows, padded)
        panels = task.own_matrix("panels", task["k_block"], padded)
        with f.when(packs_b & (padded > columns)):
            _zero(panels.column(padded - width), task["panel_bytes"])
        origins = [task.table(f"{letter}_batch", batch0, batches) for letter in "abc"]
        with f.loop(0, batches, name="batch") as batch:
            a_base, b_base, c_base = (x.offset(entry(table, batch.index)) for x, table in zip(task.arrays, origins))
            c = Matrix(c_base, *c_tables)
            with f.loop(0, task["k"], task["k_block"], name="k") as k:
                depth = lesser(task["k"] - k.index, task["k_block"])
                with f.when(task.has("totals_start")):
                    _set_aside(task, sums.base, rows, k.index, is_last=(k.index + depth).equals(task["k"]))
                stale = batch.index.equals(0) | (depth < task["k"])
                a_columns = task.table("a_columns", k.index, task["a_entries"], stale)
                b_rows = task.table("b_rows", k.index, task["b_entries"], stale)
                a = Matrix(a_base.offset(n0 * task["a_column_step"]), a_rows, a_columns)
                b = Matrix(b_base, b_rows, b_columns)
                with f.when(packs_b):
                    task.call("pack_b", b, panels, depth, columns, task["b_partner"])
                b, result = _either(packs_b, panels, b), _either(c_in_place, c, sums)
                with f.loop(0, rows, STRIP, name="strip") as loop:
                    top, height = loop.index, lesser(rows - loop.index, STRIP)
                    left = _packed(task, a.starting_at(top, 0), strip, height, depth)
                    _tiles(task, left, b, result.starting_at(top, 0), height, padded, depth, k.index)
                    with f.when(~c_in_place & (k.index + depth).equals(task["k"])):
                        _unpack(task, sums.starting_at(top, back), c.starting_at(top, 0), height, columns)


def _set_aside(task: _Task, sums: Value, rows: Value, k: Value, is_last: Value) -> None:
    """After each run of blocks, move the sums to the totals. Before the last block, move the totals back."""
    f = task.function
    lanes = f.unit.vector_bytes // F32.itemsize
    totals = task.scratch.offset(task["totals_start"])
    count = rows * task["sums_pitch"] // F32.itemsize
    with f.when(k.equals(0)):
        _zero(totals, count * F64.itemsize)
    run_is_over = (k % (task["k_block"] * BLOCKS_IN_A_RUN)).equals(0) & (k > 0)
    with f.when(run_is_over | is_last), f.loop(0, count, lanes) as i:
        part = sums.offset(i.index, "float")
        whole = totals.offset(i.index, "double")
        total = f.load(whole, "double", lanes) + f.load(part, "float", lanes).cast("fpext", "double")
        f.store(whole, total)
        f.store(part, is_last.select(total.cast("fptrunc", "float"), 0.0))


def _packed(task: _Task, a: Matrix, strip: Matrix, rows: Value, depth: Value) -> Matrix:
    with task.function.when(packs := task.has("pack_a")):
        task.call("pack_a", a, strip, rows, depth, task["a_partner"])
    return _either(packs, strip, a)


def _tiles(task: _Task, a: Matrix, b: Matrix, c: Matrix, rows: Value, columns: Value, depth: Value, k: Value) -> None:
    f, sweep = task.function, task.has("pack_b").select(columns, task["width"])  # an unpacked b is fetched only once
    with (
        f.loop(0, columns, sweep, name="sweep") as first,
        f.loop(0, rows, task["height"]) as i,
        f.loop(first.index, first.index + sweep, task["width"], name="j") as j,
    ):
        left = a._replace(base=a.base.offset(j.index * task["a_column_step"])).starting_at(i.index, 0)
        task.call("tile", left, b.starting_at(0, j.index), c.starting_at(i.index, j.index), rows - i.index, depth, k)


def _unpack(task: _Task, sums: Matrix, c: Matrix, rows: Value, columns: Value) -> None:
    across = task.has("unpacks_across")
    matrices = (_either(across, matrix.transposed, matrix) for matrix in (sums, c))
    task.call("unpack_c", *matrices, across.select(columns, rows), across.select(rows, columns), rows.like(0))


def relayout(unit: Unit, name: str) -> None:
    task = _Task(unit, name, CopyPlan._fields, arrays=2)
    with task.each_block("n", "m") as ((n0, columns), (m0, rows)):
        a, b = (
            Matrix(array, task.table(f"{letter}_rows", m0, rows), task.table(f"{letter}_columns", n0, columns))
            for array, letter in zip(task.arrays, "ab")
        )
        task.call("copy", a, b, rows, columns, rows.like(0))


def clear(unit: Unit, name: str) -> None:
    """Zero a range of bytes of its one argument."""
    f = Function(unit, name, TASK, flags="")
    arguments, start, stop, _ = f.parameters
    _zero(f.load(arguments, "ptr").offset(start), stop - start)
    f.do("ret void")


def find_tiny(unit: Unit, name: str) -> None:
    """Set the byte at the second argument if a range of the first's bf16 has one nearer 0 than `TINY`, but not 0."""
    f, lanes = Function(unit, name, TASK, flags=""), unit.vector_bytes // 2
    arguments, start, stop, _ = f.parameters
    numbers, found, size = (f.load(arguments.offset(8 * at), kind) for at, kind in enumerate(("ptr", "ptr", "i64")))
    with f.loop(start, stop, lanes, carried=[f.value("i16", -1, lanes)]) as i:
        bits = f.load(numbers.offset(lesser(size - lanes, i.index), "i16"), "i16", lanes)
        i.carried = [f.intrinsic("umin", (bits & 0x7FFF) - 1, *i.carried)]  # zero wraps round to the top
    with f.when(i.carried[0].compare("ult", int(BF16.type(TINY).view("u2")) - 1).any()):
        f.store(found, f.value("i8", 1))
    f.do("ret void")
