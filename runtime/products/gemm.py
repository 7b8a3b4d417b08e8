"""Matrix products over any strides: how one is cut into blocks, and launched. `methods` chooses its kernels.

Take c[256, 1024] = a[256, 784] b[784, 1024] in f32, with vectors of 8 lanes:

    for each block of 256 rows and 128 columns of c:       8 tasks, which the threads share
        for each block of 392 along the contraction axis k:
            pack b[392, 128] as 8 panels of 16 columns     200 kB, which stay in the second-level cache
            for each strip of 48 rows:                     a would be packed here; this one is read where it lies
                for each 6 rows:                           9 kB of a, which stay in the first-level cache
                    for each panel:
                        sum a tile of 6 by 16 in 12 registers, and add it to c

With few rows, b is read where it lies, and the last two loops change places so that it is fetched only once.
Of a symmetric c, only the tiles on and below the diagonal are computed, and a second launch mirrors them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any, NamedTuple

from ...ir.core.graph import Instruction
from ...ir.ops.products import accumulator_type, mapped_operand
from ...ir.types.dtypes import BF16, F32, KIND, S32, S64, DType
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Ints, strides_of
from ..codegen.launcher import Launcher
from ..llvm.writer import Function, Unit, Value
from . import gemm_kernels as kernels
from . import gemm_tasks as tasks
from .gemm_kernels import TABLE_ENTRIES, Factors
from .gemm_tasks import STRIP, TABLES_BYTES, CopyJob, OffsetTable, ProductJob
from .limits import WHOLE_VECTORS, Limit, Stop
from .matrices import Copying, ElementFormat, Matrices, Product, StridedAxes, StridedAxis, extent, in_order, merged
from .methods import MOST_ROWS, Columns, Method, best_method, even_block, method_in_place

# All of these were measured on an AMD Zen 3.
_PACKED_VECTORS = 8192  # of b at a time: half of the second-level cache, which is larger where vectors are wider
_MOST_COLUMNS = 512  # of a block that is packed or copied
_CYCLES_PER_TASK = 6000  # what is worth another thread
_COPIED_PER_TASK = 1 << 15  # elements
_SEARCHED_ALONE = 1 << 16  # elements
_FILLED_ALONE = 1 << 18  # bytes
_TASKS_PER_THREAD = 4  # so that the others can help one that falls behind
_LARGE_BLOCK = 16  # times the least one
_WORK_PER_CYCLE = 8  # in the launcher's unit
_LEAST_MIRRORED = 96  # rows, and steps of each sum, from which copying half of a result beats computing it
_MIRRORED_SIDE = 128  # of a block
_ENDLESS = 1 << 40
_TABLES_OVER = ("a_batch", "b_batch", "c_batch"), ("a_rows", "c_rows"), ("a_columns", "b_rows")  # the batch, m and k


def accumulation_type(x: Instruction) -> DType | None:
    """What a dot or a convolution accumulates in; None if it is empty, or not on real numbers."""
    lhs, *parts = (y.shape for y in x.operands)
    shapes = [lhs, mapped_operand(parts, *x.regions) if x.regions else parts[0], x.shape]
    wide = accumulator_type(*(shape.dtype for shape in shapes))
    if KIND[wide] in "bc" or not all(shape.size for shape in shapes):
        return None
    if KIND[wide] == "f":
        return wide
    return S64 if wide.itemsize == 8 else S32  # sums wrap, so neither more bits nor a sign changes those that are kept


def multiply(
    launcher: Launcher,
    product: Product,
    pointers: Sequence[Value],
    limits: Sequence[Limit | None] = (None,) * 4,
    is_symmetric: bool = False,
) -> None:
    """The pointers are to the first elements of a, b and c. A mapped b has one for each of its parts.

    A limit says at run time how much of one of `product.sizes` is needed. More of the result may be computed.
    Along k, the operands must be valid up to the next multiple of `WHOLE_VECTORS`, with products of zero.
    If b is the transpose of a, the product `is_symmetric`.
    """
    unit = launcher.unit
    f = launcher.f
    a, *of_b, c = pointers
    null = f.value("ptr", 0)
    b, parts = (null, f.on_stack(*of_b)) if product.b.mapped else (*of_b, null)
    batch, m, n, k = limits
    # Columns are cut into vectors beforehand, so only rows can stop along an inner axis.
    transposes = False if m and m.is_inner else True if n and n.is_inner else None
    method = best_method(product, unit.machine, k is None, transposes)
    if method.is_transposed:
        a, b = b, a
        m, n = n, m
    is_limited = any(limit is not None for limit in limits)
    threads = unit.machine.threads
    if threads > 1 and any(limit is not None for limit in (batch, m, n)):
        threads *= _TASKS_PER_THREAD  # so that a small part still has a block for each
    halves = is_symmetric and not is_limited and _pays_to_mirror(product)
    if threads > 1 and halves:
        threads *= 2  # half of the blocks are empty
    job, scratch_bytes = launcher.once((method, threads, halves), lambda: _job_for(unit, method, threads, halves))
    in_memory = _in_memory(launcher, job)
    count = _count_blocks(job, job[:3])
    is_large = method.time >= 2 * _CYCLES_PER_TASK and threads > 1

    def launch(sizes: Value, parallel: bool, stop: Value | None = None) -> None:
        work = int(method.time) * _WORK_PER_CYCLE
        launcher.launch(
            unit.link(tasks.product), [in_memory, sizes, a, b, c, parts], count, parallel, scratch_bytes, work, stop
        )

    if not is_limited:
        launch(in_memory, is_large)
        if halves:
            _mirror(launcher, method.product.c, c)
        return
    m = m.rounded(0) if m and m.is_inner and m.has_vectors else m
    n = n and n.only_major()
    k = k.rounded(-1, WHOLE_VECTORS // math.gcd(WHOLE_VECTORS, math.prod(k.sizes[:-1]))) if k and not k.is_inner else k
    sizes = [f.value("i64", limit.count() if limit else whole) for limit, whole in zip((batch, m, n, k), job[:4])]
    if n:
        sizes[2] = _columns_covering(sizes[2], method.columns)
    if k and job.k < math.prod(k.sizes):  # pairs count once
        sizes[3] = sizes[3] // (math.prod(k.sizes) // job.k)
    if inner := {tables: limit for tables, limit in zip(_TABLES_OVER, (batch, m, k)) if limit and limit.is_inner}:
        stops = {field: limit.stops for tables, limit in inner.items() for field in tables}
        in_memory = tasks.with_table_sizes(job, in_memory, stops)
    given = f.on_stack(*sizes)
    stop = _count_blocks(job, sizes)
    if not is_large:
        launch(given, False, stop)
        return
    least_shared = int(math.prod(job[:4]) * 2 * _CYCLES_PER_TASK / method.time)
    is_shared = (functools.reduce(operator.mul, sizes) >= least_shared) & (stop > 1)
    with f.when(is_shared):
        launch(given, True, stop)
    with f.when(~is_shared):
        launch(given, False, stop)


def unless_past(launcher: Launcher, stops: Sequence[Stop], firsts: Sequence[int]) -> AbstractContextManager[Any]:
    """A block that runs only if each of these indices lies before its stop."""
    tests = [stop > first for stop, first in zip(stops, firsts) if stop is not None and first]
    return launcher.f.when(functools.reduce(operator.and_, tests)) if tests else nullcontext()


def _count_blocks(job: ProductJob, sizes: Sequence[Any]) -> Any:
    """Of sizes that are numbers, or values in code."""
    blocks = job.batch_block, job.m_block, job.n_block
    return functools.reduce(operator.mul, ((size + (block - 1)) // block for size, block in zip(sizes, blocks)))


def define_subtraction(launcher: Launcher, product: Product) -> tuple[str, int]:
    """A function `(a, b, c, m, n, k, scratch)` for c -= a b on its caller's thread, and the bytes of that scratch.

    `product` only bounds the sizes. See `method_in_place` for what n must be.
    """
    unit = launcher.unit
    job, scratch_bytes = _job_for(unit, method_in_place(product, unit.machine), threads=1, lower_half=False)
    job = job._replace(subtracts=True)
    f = Function(unit, "subtract", dict.fromkeys("abc", "ptr") | dict.fromkeys("mnk", "i64") | {"scratch": "ptr"})
    a, b, c, m, n, k, scratch = f.parameters
    sizes = [f.value("i64", 1), m, n, k]
    arguments = f.on_stack(_in_memory(launcher, job), f.on_stack(*sizes), a, b, c, f.value("ptr", 0))
    f.call(unit.link(tasks.product), "void", arguments, f.value("i64", 0), _count_blocks(job, sizes), scratch)
    f.ret()
    return f.name, scratch_bytes


def _pays_to_mirror(product: Product) -> bool:
    batch, m, _, k = product.sizes
    _, a, _, c, _ = product
    return batch == 1 and min(m, k) >= _LEAST_MIRRORED and len(a.rows) == len(c.rows) == len(c.columns) == 1


def _mirror(launcher: Launcher, c: Matrices, pointer: Value) -> None:
    """Fill in what lies above the diagonal."""
    unit = launcher.unit
    n = extent(c.rows)
    lanes = min(unit.vector_bytes // c.dtype.itemsize, tasks.DIAGONAL)
    kernel = _copy_kernel(
        unit, c.format, c.dtype, lanes, Copying.ACROSS if c.adjacent(c.columns, 1) else Copying.SCATTERED
    )
    tables = map(OffsetTable, (c.columns, c.rows, c.rows, c.columns))
    job = _in_memory(launcher, CopyJob(n, n, _MIRRORED_SIDE, _MIRRORED_SIDE, kernel, *tables))
    count = ceil_div(n, _MIRRORED_SIDE) ** 2
    launcher.launch(unit.link(tasks.mirror), [job, job, pointer], count, n * n > 2 * _COPIED_PER_TASK, TABLES_BYTES)


def _columns_covering(count: Value, columns: Columns) -> Value:
    """How many, with those that come twice, hold the first `count` of c."""
    lanes, run, _ = columns
    if run:
        count = count // run * even_block(run, 1, lanes) + count % run
    return (count + (lanes - 1)) & -lanes


def _in_memory(launcher: Launcher, job: ProductJob | CopyJob) -> Value:
    name = launcher.once(job, lambda: tasks.define_job(launcher.unit, job))
    return launcher.f.address_of(name)


class _TaskExtent(NamedTuple):
    """How much of a product one task takes."""

    batch: int
    rows: int
    columns: int


def _block_of(method: Method, lanes: int, threads: int) -> _TaskExtent:
    """One that fits the caches and the tables, and lets the threads finish together."""
    batch, m, _, _ = method.product.sizes
    sizes = _TaskExtent(batch, m, method.columns.total)
    copies_rows = method.packs_a or method.columns.copying(method.product.c) is Copying.ACROSS
    steps = _TaskExtent(1, math.lcm(lanes, method.height) if copies_rows else method.height, method.width)
    most_columns = min(_PACKED_VECTORS * lanes // method.depth, _MOST_COLUMNS) if method.packs_b else TABLE_ENTRIES
    limits = _TaskExtent(TABLE_ENTRIES, MOST_ROWS, max(most_columns // method.width, 1) * method.width)
    counts = list(map(ceil_div, sizes, limits))

    per_thread = _TASKS_PER_THREAD if method.packs_b or method.k_run else 1  # memory likes long runs
    wanted = min(int(method.time) // _CYCLES_PER_TASK, per_thread * threads) if threads > 1 else 1
    counts[0] = min(batch, counts[0] * ceil_div(max(wanted, 1), math.prod(counts)))
    least = _TaskExtent(1, STRIP // 2, method.width)
    while wanted > 1:
        blocks = math.prod(counts)
        is_even = blocks % threads == 0
        if blocks >= wanted and (is_even or blocks < threads or max(counts) >= _TASKS_PER_THREAD * threads):
            break
        # Each cut reads something once more. Past one task a thread, only blocks that stay large are worth it.
        room = {axis: sizes[axis] / counts[axis] / least[axis] for axis in (1, 2)}
        axis = max(room, key=room.__getitem__)
        if room[axis] < (_LARGE_BLOCK if is_even else 1):
            break
        counts[axis] += 1
    return _TaskExtent(*map(even_block, sizes, counts, steps))


def _tiles_kernel(unit: Unit, method: Method) -> str:
    wide, _, b, _, lanewise = method.product
    factors = Factors(wide, b.format, False)
    if method.packs_b:  # then only its groups make a difference to a tile
        factors = (
            Factors(wide, b.format._replace(mapped=None), True)
            if b.partner
            else factors._replace(b=ElementFormat(wide))
        )
    if method.k_run:
        return unit.link(kernels.inner_tiles, factors, method.height, method.width)
    tile = method.height, method.width, method.columns.lanes
    return unit.link(kernels.outer_tiles, factors, *tile, lanewise, method.streamed)


def _copy_kernel(unit: Unit, source: ElementFormat, target: DType, lanes: int, way: Copying | None) -> str | None:
    if way is None:
        return None
    if way is Copying.SCATTERED or lanes == 1:
        return unit.link(kernels.copy, source, target, 1, Copying.SCATTERED)
    return unit.link(kernels.copy, source, target, lanes, way)


def _evenly(stride: int) -> OffsetTable:
    return OffsetTable(((_ENDLESS, stride),))


def _in_groups(size: int, stride: int, group_stride: int) -> OffsetTable:
    return OffsetTable(((size, stride), (_ENDLESS, group_stride)))


def _job_for(unit: Unit, method: Method, threads: int, lower_half: bool) -> tuple[ProductJob, int]:
    """Also the bytes of scratch that a thread needs: its tables, a strip of a, panels of b, sums and totals."""
    wide, a, b, c, lanewise = method.product
    batch, m, _, k = method.product.sizes
    columns = method.columns
    depth = method.depth
    item = wide.itemsize
    lanes = unit.vector_bytes // item
    block = _block_of(method, lanes, threads)

    def by_vectors(axes: StridedAxes) -> OffsetTable:
        return OffsetTable(axes, columns.run, columns.lanes)

    is_long = wide == F32 and k > depth * tasks.BLOCKS_IN_A_RUN
    unpacks_c = columns.copying(c) if is_long else method.unpacks_c

    # A spare vector in each row keeps rows from sharing the sets of the cache. An inner tile may step back into it.
    strip_pitch = (depth + lanes) * item
    sums_pitch = even_block(block.columns + lanes, 1, lanes) * item
    panel_bytes = depth * method.width * item
    unfinished_rows = even_block(block.rows, 1, STRIP) if k > depth else STRIP
    strip_start = TABLES_BYTES
    panels_start = strip_start + (STRIP * strip_pitch if method.packs_a else 0)
    sums_start = panels_start + (block.columns // method.width * panel_bytes if method.packs_b else 0)
    totals_start = sums_start + (unfinished_rows * sums_pitch if unpacks_c else 0)
    end = totals_start + (2 * block.rows * sums_pitch if is_long else 0)

    packs_transposed = method.packs_a is Copying.ALONG and a.copying(lanes) is Copying.ACROSS
    reads_one_offset = method.k_run == k and not method.packs_a
    k_span = depth if reads_one_offset else TABLE_ENTRIES // depth * depth
    job = ProductJob(
        batch=batch,
        m=m,
        n=columns.total,
        k=k,
        batch_block=block.batch,
        m_block=block.rows,
        n_block=block.columns,
        k_block=depth,
        a_batch=OffsetTable(a.batch),
        a_rows=OffsetTable(a.rows),
        a_columns=OffsetTable(a.columns),
        a_lanes=by_vectors(((extent(c.columns), item),)) if lanewise else None,
        b_batch=OffsetTable(b.batch),
        b_rows=OffsetTable(b.rows),
        b_columns=by_vectors(b.columns),
        c_batch=OffsetTable(c.batch),
        c_rows=OffsetTable(c.rows),
        c_columns=by_vectors(c.columns),
        k_span=k_span,
        k_entries=1 if reads_one_offset else min(k, k_span),
        tiles=_tiles_kernel(unit, method),
        height=method.height,
        sweep=block.columns if method.packs_b or m <= method.height else method.width,
        k_run=method.k_run,
        lower_half=lower_half,
        pack_a=_copy_kernel(unit, (a.transposed if packs_transposed else a).format, wide, lanes, method.packs_a),
        packs_transposed=packs_transposed,
        a_partner=a.partner,
        strip_start=strip_start,
        strip_rows=_in_groups(lanes, item, lanes * strip_pitch) if packs_transposed else _evenly(strip_pitch),
        strip_columns=_evenly(lanes * item if packs_transposed else item),
        pack_b=_copy_kernel(unit, b.format, wide, columns.lanes, method.packs_b),
        b_partner=b.partner,
        panels_start=panels_start,
        panels_rows=_evenly(method.width * item),
        panels_columns=_in_groups(method.width, item, panel_bytes),
        unpack_c=_copy_kernel(unit, ElementFormat(wide), c.dtype, columns.lanes, unpacks_c),
        unpacks_transposed=unpacks_c is Copying.ACROSS,
        sums_start=sums_start,
        sums_rows=_in_groups(unfinished_rows, sums_pitch, 0),
        sums_columns=_evenly(item),
        set_aside=unit.link(tasks.set_aside) if is_long else None,
        sums_pitch=sums_pitch,
        totals_start=totals_start,
    )
    return job, end


class Strided(NamedTuple):
    """An array in memory."""

    pointer: Value
    dtype: DType
    axes: Sequence[StridedAxis]


def copy(launcher: Launcher, source: Strided, target: Strided) -> None:
    """Convert each element into its place. The columns are the target's minor axes, as far as they merge in both."""
    unit = launcher.unit
    b_axes, a_axes = in_order(target.axes, source.axes)
    run = max(n for n in range(len(a_axes) + 1) if len(merged(a_axes[:n])) == len(merged(b_axes[:n])) == 1)
    a_rows, b_rows = in_order(a_axes[run:], b_axes[run:])
    a = Matrices.of(source.dtype, (), a_rows, a_axes[:run])
    b = Matrices.of(target.dtype, (), b_rows, b_axes[:run])
    lanes = unit.vector_bytes // max(b.dtype.itemsize, F32.itemsize)
    way = a.copying(lanes) if b.adjacent(b.columns, lanes) else Copying.SCATTERED
    m = extent(a.rows)
    n = extent(a.columns)
    n_block = min(n, _MOST_COLUMNS)
    m_block = min(even_block(_COPIED_PER_TASK, n_block, lanes), TABLE_ENTRIES)
    tables = map(OffsetTable, (a.rows, a.columns, b.rows, b.columns))
    job = CopyJob(m, n, m_block, n_block, _copy_kernel(unit, a.format, b.dtype, lanes, way), *tables)
    in_memory = _in_memory(launcher, job)
    arguments = [in_memory, in_memory, source.pointer, target.pointer]
    count = ceil_div(m, m_block) * ceil_div(n, n_block)
    launcher.launch(unit.link(tasks.relayout), arguments, count, m * n > _COPIED_PER_TASK, TABLES_BYTES)


def fill(launcher: Launcher, pointer: Value, nbytes: int, byte: int = 0) -> None:
    arguments = [pointer, launcher.f.value("i64", byte)]
    launcher.launch(launcher.unit.link(tasks.fill), arguments, nbytes, nbytes > _FILLED_ALONE)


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
    launcher.launch(launcher.unit.link(tasks.find_tiny), arguments, most, most > _SEARCHED_ALONE, stop=span)
