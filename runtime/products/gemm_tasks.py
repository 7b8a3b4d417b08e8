"""The tasks that run any matrix product, or any copy, from a job: a record of its sizes, strides and kernels."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...ir.types.dtypes import F32, F64
from ..llvm import primitives
from ..llvm.abi import TASK, WORD
from ..llvm.writer import Function, Unit, Value
from .elements import IndexedMatrix, alarm_if_tiny, entry, lesser, rank_of
from .gemm_kernels import TABLE_ENTRIES, TABLE_SLACK, offsets
from .matrices import StridedAxes

STRIP = 48  # rows of a that are packed at a time: a multiple of every tile's height and of every vector's lanes
DIAGONAL = 16  # a multiple of every vector's lanes
BLOCKS_IN_A_RUN = 512  # along k, added up in f32. With the additions in one block, that is about a `LONGEST_RUN`.
_FIRST_AXIS = 3  # among the words of an `OffsetTable`
_TABLE_BYTES = 8 * (TABLE_ENTRIES + TABLE_SLACK)
TABLES_BYTES = 16 * _TABLE_BYTES  # at the start of a thread's scratch


class OffsetTable(NamedTuple):
    """What fills a table of offsets. Past the last index it starts again. For `run` and `lanes`, see `Columns`."""

    axes: StridedAxes
    run: int = 0
    lanes: int = 1

    def words(self) -> list[int]:
        """The rank, the first index of a run's last vector, the bytes by which that steps back, and then the axes."""
        (size, stride), *rest = self.axes
        repeated = -self.run % self.lanes
        if repeated:
            rest = [(size // self.run, stride * self.run), *rest]
            size = self.run + repeated
        numbers = [number for axis in rest for number in axis]
        return [1 + len(rest), size - self.lanes, repeated * stride, size, stride, *numbers]


KernelSymbol = str | None  # a symbol; None if it is not needed


class ProductJob(NamedTuple):
    """c = a b, with m rows, n columns and a contraction axis of k. A task takes one block of the batch, m and n.

    The task reads the first four words through an argument of their own, so that a launch may give smaller sizes.
    """

    batch: int
    m: int
    n: int
    k: int
    batch_block: int
    m_block: int
    n_block: int
    k_block: int
    a_batch: OffsetTable
    a_rows: OffsetTable
    a_columns: OffsetTable
    a_lanes: OffsetTable | None  # only if it is lanewise
    b_batch: OffsetTable
    b_rows: OffsetTable
    b_columns: OffsetTable
    c_batch: OffsetTable
    c_rows: OffsetTable
    c_columns: OffsetTable
    k_span: int  # how much of k the tables hold at a time: a multiple of `k_block`
    k_entries: int  # how many of their offsets the kernels look up

    tiles: KernelSymbol
    height: int
    sweep: int  # the columns that all rows go through before the next ones
    k_run: int
    lower_half: bool  # of c is all that is needed, with whole squares of `DIAGONAL` on the diagonal

    # Three matrices in scratch memory. Each has the kernel that copies it, its start and its two directions.
    pack_a: KernelSymbol
    packs_transposed: bool
    a_partner: int  # see `Matrices`
    strip_start: int
    strip_rows: OffsetTable
    strip_columns: OffsetTable

    pack_b: KernelSymbol
    b_partner: int
    panels_start: int
    panels_rows: OffsetTable
    panels_columns: OffsetTable

    unpack_c: KernelSymbol
    unpacks_transposed: bool
    sums_start: int
    sums_rows: OffsetTable
    sums_columns: OffsetTable

    set_aside: KernelSymbol  # only for a long f32 sum
    sums_pitch: int  # bytes
    totals_start: int  # where that keeps what it has so far, as f64
    subtracts: bool = False  # c -= a b, for floats that the tiles write in place


class CopyJob(NamedTuple):
    m: int
    n: int
    m_block: int
    n_block: int
    copy: KernelSymbol
    a_rows: OffsetTable
    a_columns: OffsetTable
    b_rows: OffsetTable
    b_columns: OffsetTable


def define_job(unit: Unit, job: ProductJob | CopyJob) -> str:
    """The name of a constant array of its words. Tables follow the fields, and their own field says at which word."""
    words: list[int | str] = []
    tail: list[int] = []
    for field in job:
        if isinstance(field, OffsetTable):
            words.append(len(job) + len(tail))
            tail += field.words()
        else:
            words.append(f"ptrtoint (ptr @{field} to i64)" if isinstance(field, str) else int(field or 0))
    name = unit.unique("job")
    items = ", ".join(f"i64 {word}" for word in words + tail)
    unit.globals[name] = f"@{name} = private constant [{len(words + tail)} x i64] [{items}]"
    return name


def with_table_sizes(job: ProductJob, defined: Value, sizes: Mapping[str, Sequence[Value | None]]) -> Value:
    """A copy of the defined job, in which the axes of some tables have these sizes."""
    f = defined.function
    tables = {name: field for name, field in zip(job._fields, job) if isinstance(field, OffsetTable)}
    starts = list(itertools.accumulate((len(table.words()) for table in tables.values()), initial=len(job)))
    copied = f.alloca(WORD * starts[-1])
    primitives.copy(defined, copied, WORD * starts[-1])
    for name, start in zip(tables, starts):
        for axis, size in enumerate(sizes.get(name, ())):
            if size is not None:
                f.store(copied.offset(WORD * (start + _FIRST_AXIS + 2 * axis)), size)
    return copied


class _JobReader:
    """A task while it is being written. Its arguments are a job, the job's first `sizes` words, and then arrays."""

    def __init__(self, unit: Unit, name: str, fields: Sequence[str], sizes: int, arrays: int) -> None:
        self.function = f = Function(unit, name, TASK, flags="")
        arguments, self._start, self._stop, self.scratch = f.parameters
        self._job, given, *self.arrays = (f.load(arguments.offset(at, "ptr"), "ptr") for at in range(2 + arrays))
        self._sizes = {field: entry(given, at) for at, field in enumerate(fields[:sizes])}
        self._fields = fields
        self._tables: dict[str, int] = {}  # where each lies in the scratch

    def __getitem__(self, field: str) -> Value:
        return self._sizes[field] if field in self._sizes else entry(self._job, self._fields.index(field))

    def has(self, field: str) -> Value:
        return self[field].compare("ne", 0)

    def call(self, kernel: str, *arguments: Value | IndexedMatrix) -> None:
        flat = (value for given in arguments for value in (given if isinstance(given, IndexedMatrix) else [given]))
        self.function.call(self[kernel].cast("inttoptr", "ptr"), "void", *flat)

    def copy(self, kernel: str, *arguments: Value | IndexedMatrix) -> None:
        """Of a matrix of plain numbers, which has no partners and no parts."""
        self.call(kernel, *arguments, self.function.value("i64", 0), self.function.value("ptr", 0))

    def table(self, field: str) -> Value:
        place = self._tables.setdefault(field, len(self._tables) * _TABLE_BYTES)
        assert place < TABLES_BYTES
        return self.scratch.offset(place)

    def fill(self, field: str, start: Value | int, count: Value | int) -> None:
        """Put the offsets of a range of indices in a table."""
        f = self.function
        recipe = self._job.offset(self[field], "i64")
        f.call(f.unit.link(offsets), "void", self.table(field), recipe, f.value("i64", start), f.value("i64", count))

    def matrix(self, name: str, base: Value) -> IndexedMatrix:
        return IndexedMatrix(base, self.table(f"{name}_rows"), self.table(f"{name}_columns"))

    def in_scratch(self, name: str) -> IndexedMatrix:
        return self.matrix(name, self.scratch.offset(self[f"{name}_start"]))

    @contextlib.contextmanager
    def each_block(self, *dimensions: str) -> Iterator[list[tuple[Value, Value]]]:
        """The task's body. It gets where its block starts along each dimension, and how far it goes."""
        with self.function.loop(self._start, self._stop, name="block") as loop:
            spans = []
            rest = loop.index
            for name in dimensions:
                size = self[name]
                block = self[f"{name}_block"]
                count = (size + block - 1) // block
                start = rest % count * block
                rest //= count
                spans.append((start, lesser(size - start, block)))
            yield spans
        self.function.ret()


def _either(condition: Value, first: IndexedMatrix, second: IndexedMatrix) -> IndexedMatrix:
    return IndexedMatrix(*(x if x is y else condition.select(x, y) for x, y in zip(first, second)))


class _BlockOfResult(NamedTuple):
    top: Value
    left: Value
    rows: Value
    columns: Value


def product(unit: Unit, name: str) -> None:
    task = _JobReader(unit, name, ProductJob._fields, sizes=4, arrays=4)
    f = task.function
    for kernel, matrix, rows, columns in (
        ("pack_a", "strip", STRIP, task["k_block"]),
        ("pack_b", "panels", task["k_block"], task["n_block"]),
        ("unpack_c", "sums", task["m_block"], task["n_block"]),
    ):
        with f.when(task.has(kernel)):
            task.fill(f"{matrix}_rows", 0, rows)
            task.fill(f"{matrix}_columns", 0, columns)
    with task.each_block("n", "m", "batch") as ((left, columns), (top, rows), (first, batches)):
        hidden = task.has("lower_half").select(f.intrinsic("smax", (left & -DIAGONAL) - top, 0), 0)
        top += hidden
        rows -= hidden
        batches = (rows > 0).select(batches, 0)
        task.fill("a_rows", top, rows)
        task.fill("c_rows", top, rows)
        task.fill("b_columns", left, columns)
        task.fill("c_columns", left, columns)
        with f.when(task.has("a_lanes")):
            task.fill("a_lanes", left, columns)
        for letter in "abc":
            task.fill(f"{letter}_batch", first, batches)
        block = _BlockOfResult(top, left, rows, columns)
        with f.loop(0, batches, name="batch") as batch, f.loop(0, task["k"], task["k_block"], name="k") as k:
            in_span = k.index % task["k_span"]
            with f.when(in_span.equals(0) & (batch.index.equals(0) | (task["k"] > task["k_span"]))):
                entries = lesser(task["k"] - k.index, task["k_entries"])
                task.fill("a_columns", k.index, entries)
                task.fill("b_rows", k.index, entries)
            a, b, c = (
                task.matrix(letter, array.offset(entry(task.table(f"{letter}_batch"), batch.index)))
                for letter, array in zip("abc", task.arrays)
            )
            _accumulate(task, a.starting_at(0, in_span), b.starting_at(in_span, 0), c, block, k.index)


def _accumulate(
    task: _JobReader, a: IndexedMatrix, b: IndexedMatrix, c: IndexedMatrix, block: _BlockOfResult, k: Value
) -> None:
    """Add to a block of c the products of one block of the contraction axis, which starts at k."""
    f = task.function
    _, _, rows, columns = block
    parts = task.arrays[-1]

    def columns_for(stop: Value) -> Value:
        """How many of them the block's rows before `stop` need."""
        diagonal = (block.top + stop + (DIAGONAL - 1)) & -DIAGONAL
        return task.has("lower_half").select(lesser(diagonal - block.left, columns), columns)

    depth = lesser(task["k"] - k, task["k_block"])
    is_last = (k + depth).equals(task["k"])
    strip, panels, sums = map(task.in_scratch, ("strip", "panels", "sums"))
    with f.when(task.has("set_aside")):
        totals = task.scratch.offset(task["totals_start"])
        task.call(
            "set_aside", sums.base, totals, rows * task["sums_pitch"], k // task["k_block"], is_last.resize("i64")
        )
    with f.when(task.has("pack_b")):
        task.call("pack_b", b, panels, depth, columns, task["b_partner"], parts)
    right = _either(task.has("pack_b"), panels, b)
    result = _either(task.has("unpack_c"), sums, c)
    with f.loop(0, rows, STRIP, name="strip") as loop:
        top = loop.index
        height = lesser(rows - top, STRIP)
        with f.when(task.has("pack_a")):
            matrices = _oriented(task.has("packs_transposed"), a.starting_at(top, 0), strip, height, depth)
            task.call("pack_a", *matrices, task["a_partner"], parts)
        left = _either(task.has("pack_a"), strip, a.starting_at(top, 0))
        with f.loop(0, columns, task["sweep"], name="j") as j, f.loop(0, height, task["height"]) as i:
            # All that is unpacked must be right, since a column that comes twice may lie below the diagonal.
            bottom = top + task.has("unpack_c").select(height, i.index + task["height"])
            task.call(
                "tiles",
                left.starting_at(i.index, 0),
                right.starting_at(0, j.index),
                result.starting_at(top + i.index, j.index),
                height - i.index,
                lesser(columns_for(bottom) - j.index, task["sweep"]),
                depth,
                task.has("subtracts").select(-1, k),
                task["k_run"],
                task["b_partner"],
                j.index,
                columns,
                task.table("a_lanes").offset(j.index, "i64"),
                parts,
            )
        with f.when(task.has("unpack_c") & is_last):
            source, target = (matrix.starting_at(top, 0) for matrix in (sums, c))
            task.copy(
                "unpack_c",
                *_oriented(task.has("unpacks_transposed"), source, target, height, columns_for(top + height)),
            )


def _oriented(
    transposes: Value, source: IndexedMatrix, target: IndexedMatrix, rows: Value, columns: Value
) -> list[IndexedMatrix | Value]:
    """The arguments of a copy, with rows and columns swapped if `transposes`."""
    return [
        _either(transposes, source.transposed, source),
        _either(transposes, target.transposed, target),
        transposes.select(columns, rows),
        transposes.select(rows, columns),
    ]


def set_aside(unit: Unit, name: str) -> None:
    """After each run of blocks, move the sums to the totals. Before the last block, move the totals back."""
    parameters = {"sums": "ptr", "totals": "ptr", "nbytes": "i64", "block": "i64", "last": "i64"}
    f = Function(unit, name, parameters, flags="")
    sums, totals, nbytes, block, last = f.parameters
    lanes = unit.vector_bytes // F32.itemsize
    count = nbytes // F32.itemsize
    is_last = last > 0
    with f.when(block.equals(0)):
        primitives.fill(totals, count * F64.itemsize)
    run_is_over = (block % BLOCKS_IN_A_RUN).equals(0) & (block > 0)
    with f.when(run_is_over | is_last), f.loop(0, count, lanes) as i:
        part = sums.offset(i.index, "float")
        whole = totals.offset(i.index, "double")
        total = f.load(whole, "double", lanes) + f.load(part, "float", lanes).cast("fpext", "double")
        f.store(whole, total)
        f.store(part, is_last.select(total.cast("fptrunc", "float"), 0.0))
    f.ret()


def relayout(unit: Unit, name: str) -> None:
    task = _JobReader(unit, name, CopyJob._fields, sizes=2, arrays=2)
    with task.each_block("n", "m") as ((left, columns), (top, rows)):
        for letter in "ab":
            task.fill(f"{letter}_rows", top, rows)
            task.fill(f"{letter}_columns", left, columns)
        task.copy("copy", *map(task.matrix, "ab", task.arrays), rows, columns)


def mirror(unit: Unit, name: str) -> None:
    """Like `relayout` within one array, but only to the right of the squares on the diagonal."""
    task = _JobReader(unit, name, CopyJob._fields, sizes=2, arrays=1)
    f = task.function
    with task.each_block("n", "m") as ((left, columns), (top, rows)), f.when(left >= top):
        for letter in "ab":
            task.fill(f"{letter}_rows", top, rows)
            task.fill(f"{letter}_columns", left, columns)
        with f.loop(0, rows, DIAGONAL) as i:
            done = f.intrinsic("smax", top + i.index + DIAGONAL - left, 0)
            with f.when(done < columns):
                matrices = (task.matrix(letter, *task.arrays).starting_at(i.index, done) for letter in "ab")
                task.copy("copy", *matrices, lesser(rows - i.index, DIAGONAL), columns - done)


def fill(unit: Unit, name: str) -> None:
    """Set a range of the first argument's bytes to the second."""
    f = Function(unit, name, TASK, flags="")
    arguments, start, stop, _ = f.parameters
    primitives.fill(f.load(arguments, "ptr").offset(start), stop - start, entry(arguments, 1).resize("i8"))
    f.ret()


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
    f.ret()
