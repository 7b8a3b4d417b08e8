"""Matrix products over any strides: which kernels one takes, and how it is cut into tasks and blocks.

A task packs a block of b into panels that stay in the second-level cache, and sweeps a few rows of a at a time across
them. A is read where it lies if it can be. So is b when a has so few rows that packing would cost more than it saves.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir.core.graph import Instruction
from ...ir.ops.products import accumulator_type
from ...ir.types.dtypes import BF16, F32, KIND, S32, S64, DType
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape, strides_of
from ..host.threads import WORKERS
from ..llvm.writer import Unit, Value
from ..loops.launcher import Launcher
from . import gemm_kernels as kernels
from . import gemm_tasks as tasks
from .gemm_kernels import Copying, Pairing, Reading
from .gemm_tasks import STRIP, TABLE_ENTRIES, TABLES_BYTES, Axes, Axis

FEW_ROWS = 16  # of a, for which packing b does not pay
_PANEL_DEPTH, _BLOCK = 64, 8192  # of packed b, in vectors: CPUs with wider ones have larger caches
_STREAMS = 16  # rows of an unpacked b that are read side by side: about what a prefetcher follows
_MOST_ROWS, _MOST_COLUMNS = 528, 512  # of one task
_WORK_PER_TASK, _COPIED_PER_TASK = 1 << 18, 1 << 15  # the multiply-adds, or elements, that are worth another thread
_MULTIPLY_ADDS_PER_WORK = 2  # a core starts two vectors of them in a cycle
_ENDLESS = 1 << 40


class Matrices(NamedTuple):
    """A stack of matrices, each of whose three indices may run over several axes."""

    pointer: Value
    dtype: DType
    batch: Axes
    rows: Axes
    columns: Axes
    partner: int = 0  # if each element is a pair of terms, the bytes from the first to the second

    @property
    def transposed(self) -> Matrices:
        return self._replace(rows=self.columns, columns=self.rows)

    @property
    def pairing(self) -> Pairing:
        return {0: Pairing.SINGLE, self.dtype.itemsize: Pairing.ADJACENT}.get(self.partner, Pairing.APART)

    def with_paired_rows(self) -> Matrices:
        (size, stride), *rest = self.rows
        return self._replace(rows=_merged([(size // 2, 2 * stride), *rest]), partner=stride)

    def packer(self, unit: Unit, wide: DType, lanes: int) -> str:
        return unit.link(kernels.copy, self.dtype, wide, lanes, self.copying(lanes), self.pairing)

    def adjacent(self, axes: Axes, count: int) -> bool:
        """Whether each group of `count` indices along `axes` lies side by side."""
        nbytes = self.dtype.itemsize * (2 if self.pairing is Pairing.ADJACENT else 1)
        return axes[0][1] == nbytes and (len(axes) == 1 or axes[0][0] % count == 0)

    def copying(self, lanes: int) -> Copying:
        """The best way to copy it into a matrix whose columns are adjacent."""
        if self.adjacent(self.columns, lanes):
            return Copying.ALONG
        return Copying.ACROSS if self.adjacent(self.rows, lanes) else Copying.SCATTERED


class View(NamedTuple):
    """An array in memory."""

    pointer: Value
    dtype: DType
    axes: Sequence[Axis]

    @staticmethod
    def dense(pointer: Value, shape: Shape) -> View:
        steps = (stride * shape.dtype.itemsize for stride in strides_of(shape))
        return View(pointer, shape.dtype, list(zip(shape.dims, steps)))

    def at(self, numbers: Iterable[int]) -> list[Axis]:
        return [self.axes[number] for number in numbers]

    def shifted(self, nbytes: int) -> View:
        return self._replace(pointer=self.pointer.offset(nbytes))

    def matrices(self, batch: Iterable[Axis], rows: Iterable[Axis], columns: Iterable[Axis]) -> Matrices:
        return Matrices(self.pointer, self.dtype, _merged(batch), _merged(rows), _merged(columns))


def summed_type(x: Instruction) -> DType | None:
    """What a dot or a convolution is summed in; None if it is empty, or not on real numbers."""
    shapes = [y.shape for y in (*x.operands, x)]
    wide = accumulator_type(*(shape.dtype for shape in shapes))
    if KIND[wide] in "bc" or not all(shape.size for shape in shapes):
        return None
    if KIND[wide] == "f":
        return wide
    return S64 if wide.itemsize == 8 else S32  # sums wrap, so neither more bits nor a sign changes those that are kept


def in_order(leader: Sequence[Axis], *others: Sequence[Axis]) -> list[list[Axis]]:
    """The same axes as they are in several arrays, all sorted from minor to major in the first."""
    order = sorted((at for at, (size, _) in enumerate(leader) if size > 1), key=lambda at: abs(leader[at][1]))
    return [[axes[at] for at in order] for axes in (leader, *others)]


def _merged(axes: Iterable[Axis]) -> Axes:
    """The same offsets, from as few axes as can give them."""
    found: list[Axis] = []
    for size, stride in axes:
        if found and stride == math.prod(found[-1]):
            found[-1] = (found[-1][0] * size, found[-1][1])
        elif size > 1:
            found.append((size, stride))
    return tuple(found) or ((1, 0),)


def extent(axes: Iterable[Axis]) -> int:
    return math.prod(size for size, _ in axes)


def _even_block(size: int, blocks: int, multiple: int) -> int:
    return ceil_div(size, blocks * multiple) * multiple


class _Tile(NamedTuple):
    kernel: str
    height: int
    width: int
    depth: int  # the most that one call contracts
    b_in_place: bool = False
    is_inner: bool = False


def _least_wasteful(size: int, options: Sequence[int], overhead: int) -> int:
    """The side of a tile that covers `size` soonest, if each tile costs as much as `overhead` more rows or columns."""
    return min(options, key=lambda side: ceil_div(size, side) * (side + overhead))


def _streams_along_rows(b: Matrices, m: int, lanes: int) -> bool:
    return b.adjacent(b.columns, 4 * lanes) and extent(b.columns) >= 4 * max(lanes, m)


def _streams(b: Matrices, m: int, lanes: int) -> bool:
    """Whether b is better read once, in place, for m rows of a."""
    down_columns = b.adjacent(b.rows, lanes) and extent(b.rows) >= 4 * max(lanes, m) and extent(b.columns) >= m
    return m <= FEW_ROWS and len(b.rows) == 1 and (down_columns or _streams_along_rows(b, m, lanes))


def _choose_tile(unit: Unit, wide: DType, b: Matrices, m: int, lanewise: bool) -> _Tile:
    lanes, n = unit.vector_bytes // wide.itemsize, extent(b.columns)
    roomy = unit.machine.vector_registers > 16
    in_place = _streams(b, m, lanes) and not lanewise
    if in_place and not _streams_along_rows(b, m, lanes):
        height = _least_wasteful(m, (4, 2, 1) if roomy else (2, 1), 1)
        widest = min(4, lanes)  # the sums of a row leave in one vector
        width = widest if n % widest == 0 or n > max(lanes, 4) else 1  # a lone block has no room to step back
        kernel = unit.link(kernels.inner_tile, wide, b.dtype, height, width)
        return _Tile(kernel, height, width, TABLE_ENTRIES, b_in_place=True, is_inner=True)
    widths = [4 * lanes, 3 * lanes] if roomy else []
    widths += [width for width in (2 * lanes, lanes, lanes // 2, lanes // 4) if width > 1]
    width = widths[0] if in_place else _least_wasteful(n, widths, lanes)
    height = _least_wasteful(m, (8 if width <= widths[0] // 2 else 6, 4, 1), 1)
    if in_place:
        kernel = unit.link(kernels.outer_tile, wide, b.dtype, height, width, Reading.STREAMED)
        return _Tile(kernel, height, width, _STREAMS // 2 if height == 1 else _STREAMS, b_in_place=True)
    way = Reading.LANEWISE if lanewise else Reading.PAIRED if b.partner else Reading.PACKED
    kernel = unit.link(kernels.outer_tile, wide, wide, height, width, way)
    return _Tile(kernel, height, width, _PANEL_DEPTH * lanes)


def _prefers_transposing(a: Matrices, b: Matrices, c: Matrices, lanes: int) -> bool:
    """Whether c is better computed as the transpose of (b transposed) (a transposed)."""
    m, n = extent(c.rows), extent(c.columns)
    if _streams(b, m, lanes) or _streams(a.transposed, n, lanes):
        return not _streams(b, m, lanes) or (n < m and _streams(a.transposed, n, lanes))
    if min(m, n) <= lanes // 4:  # most lanes would be idle
        return n < m and a.adjacent(a.rows, lanes)
    return c.copying(lanes) is Copying.ACROSS and a.copying(lanes) is not Copying.SCATTERED


def _work(sizes: Sequence[int], lanes: int) -> int:
    """In multiply-adds. With few rows, the time goes to reading b."""
    batch, m, n, k = sizes
    return batch * max(m, FEW_ROWS // 2) * max(n, lanes) * k


def _block_counts(sizes: Sequence[int], limits: Sequence[int], lanes: int, per_thread: int) -> list[int]:
    """How many ways to cut the batch, the rows and the columns, so that blocks fit and threads finish together."""
    counts, least = list(map(ceil_div, sizes, limits)), (1, STRIP // 2, 2 * lanes)
    wanted = min(_work(sizes, lanes) // _WORK_PER_TASK or 1, per_thread * WORKERS) if WORKERS > 1 else 1
    counts[0] = min(sizes[0], counts[0] * ceil_div(wanted, math.prod(counts)))
    while math.prod(counts) < wanted or (wanted > 1 and math.prod(counts) % WORKERS and max(counts) < 4 * WORKERS):
        # Each cut packs something once more. Past one task a thread, only blocks that stay large are worth it.
        axis = max((1, 2), key=lambda axis: sizes[axis] / counts[axis] / least[axis])
        if sizes[axis] / counts[axis] < least[axis] * (16 if math.prod(counts) % WORKERS == 0 else 1):
            break
        counts[axis] += 1
    return counts


def _blocks(unit: Unit, tile: _Tile, wide: DType, sizes: Sequence[int], row_step: int) -> tuple[int, ...]:
    """How much of the batch, the rows and the columns one task takes, and how many terms it sums at a time."""
    (_, _, n, k), lanes = sizes, unit.vector_bytes // wide.itemsize
    k_block, column_step = _even_block(k, ceil_div(k, tile.depth), min(lanes, tile.depth)), max(tile.width, lanes)
    most_columns = min(_BLOCK * lanes // k_block, _MOST_COLUMNS)
    if streams_rows := tile.b_in_place and not tile.is_inner:
        most_columns = TABLE_ENTRIES
    if tile.b_in_place and n % tile.width:
        most_columns = min(n, most_columns)  # the last block steps back to fill its last tile, so it needs one before
    limits = TABLE_ENTRIES, _MOST_ROWS, max(most_columns // column_step, 1) * column_step
    counts = _block_counts(sizes, limits, lanes, per_thread=1 if streams_rows else 4)  # memory likes long runs
    return *map(_even_block, sizes, counts, (1, row_step, column_step)), k_block


def multiply(launcher: Launcher, wide: DType, a: Matrices, b: Matrices, c: Matrices, lanewise: bool = False) -> None:
    """c = a b, summed in the type `wide`. No size is 0. For `lanewise`, see `Reading`."""
    unit, item = launcher.unit, wide.itemsize
    lanes = unit.vector_bytes // item
    if not lanewise and _prefers_transposing(a, b, c, lanes):
        a, b, c = b.transposed, a.transposed, c.transposed
    _, m, n, k = sizes = tuple(map(extent, (c.batch, c.rows, c.columns, b.rows)))
    tile = _choose_tile(unit, wide, b, m, lanewise)
    far_apart = a.copying(lanes) is Copying.ACROSS and k > _STREAMS and not tile.b_in_place and not lanewise
    readable = (a.dtype, a.pairing) in ((wide, Pairing.SINGLE), (BF16, Pairing.ADJACENT))
    packs_a = not readable or far_apart or (tile.is_inner and not a.adjacent(a.columns, k))
    b_lanes = lanes if tile.is_inner else min(lanes, tile.width)
    across = c.copying(b_lanes) is Copying.ACROSS
    blocks = _blocks(unit, tile, wide, sizes, STRIP if packs_a or across else tile.height)
    _, m_block, n_block, k_block = blocks

    # A spare vector in each row keeps rows from sharing the sets of the cache.
    strip_pitch, sums_pitch = (k_block + lanes) * item, (n_block + lanes) * item
    panel_bytes, adjacent = k_block * tile.width * item, ((_ENDLESS, item),)
    panels_start = TABLES_BYTES + STRIP * strip_pitch * packs_a
    sums_start = panels_start + (0 if tile.b_in_place else n_block // tile.width * panel_bytes)
    unfinished_strips = ceil_div(m_block, STRIP) if k > k_block else 1
    is_long = wide == F32 and k > k_block * tasks.BLOCKS_IN_A_RUN
    c_in_place = c.dtype == wide and c.adjacent(c.columns, tile.width) and not is_long
    has_sums = not c_in_place or n % tile.width != 0
    sums_end = sums_start + has_sums * unfinished_strips * STRIP * sums_pitch
    plan = tasks.ProductPlan(
        unit.link(kernels.offsets),
        tile.kernel,
        packs_a and a.packer(unit, wide, lanes),
        not tile.b_in_place and b.packer(unit, wide, b_lanes),
        has_sums and unit.link(kernels.copy, wide, c.dtype, b_lanes, c.copying(b_lanes), Pairing.SINGLE),
        *sizes,
        *blocks,
        *(axes for x in (a, b, c) for axes in (x.batch, x.rows, x.columns)),
        height=tile.height,
        width=tile.width,
        a_column_step=item * lanewise,
        c_in_place=c_in_place,
        unpacks_across=across,
        strip_start=TABLES_BYTES,
        strip_rows=((_ENDLESS, strip_pitch),),
        strip_columns=adjacent,
        panels_start=panels_start,
        panels_rows=((_ENDLESS, tile.width * item),),
        panels_columns=((tile.width, item), (_ENDLESS, panel_bytes)),
        sums_start=sums_start,
        sums_rows=((STRIP * unfinished_strips, sums_pitch), (_ENDLESS, 0)),
        sums_columns=adjacent,
        panel_bytes=panel_bytes,
        sums_pitch=sums_pitch,
        totals_start=sums_end * is_long,
        a_entries=1 if tile.is_inner and not packs_a else k_block,
        b_entries=2 if tile.b_in_place else k_block,
        a_partner=a.partner,
        b_partner=b.partner,
    )
    launcher.launch(
        unit.link(tasks.product),
        [tasks.in_memory(launcher.f, plan), a.pointer, b.pointer, c.pointer],
        count=math.prod(map(ceil_div, sizes[:3], blocks)),
        parallel=_work(sizes, lanes) >= 2 * _WORK_PER_TASK,
        work=_work(sizes, lanes) // _MULTIPLY_ADDS_PER_WORK,
        scratch_bytes=sums_end + is_long * 2 * m_block * sums_pitch,
    )


def copy(launcher: Launcher, source: View, target: View) -> None:
    """Convert each element into its place. The columns are the target's minor axes, as far as they merge in both."""
    unit, (b_axes, a_axes) = launcher.unit, in_order(target.axes, source.axes)
    run = max(n for n in range(len(a_axes) + 1) if len(_merged(a_axes[:n])) == len(_merged(b_axes[:n])) == 1)
    a_rows, b_rows = in_order(a_axes[run:], b_axes[run:])
    a, b = source.matrices((), a_rows, a_axes[:run]), target.matrices((), b_rows, b_axes[:run])
    lanes, m, n = unit.vector_bytes // b.dtype.itemsize, extent(a.rows), extent(a.columns)
    way = a.copying(lanes) if b.adjacent(b.columns, lanes) else Copying.SCATTERED
    n_block = min(n, _MOST_COLUMNS)
    m_block = min(_even_block(_COPIED_PER_TASK, n_block, lanes), TABLE_ENTRIES)
    functions = unit.link(kernels.offsets), unit.link(kernels.copy, a.dtype, b.dtype, lanes, way, Pairing.SINGLE)
    plan = tasks.CopyPlan(*functions, m, n, m_block, n_block, a.rows, a.columns, b.rows, b.columns)
    arguments = [tasks.in_memory(launcher.f, plan), a.pointer, b.pointer]
    count = ceil_div(m, m_block) * ceil_div(n, n_block)
    launcher.launch(unit.link(tasks.relayout), arguments, count, m * n > _COPIED_PER_TASK, TABLES_BYTES)
