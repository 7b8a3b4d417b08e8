"""The ways to compute a matrix product, and which is quickest: the tile, and what is copied first.

A tile is the few rows and columns of c that are accumulated in registers. The vectors of an *outer* tile run along its
columns, and those of an *inner* tile along the contraction axis k. So each needs some elements to be adjacent.
An operand in which they are not is *packed*, a block at a time, and a result in which they are not is *unpacked*.
The choice is by a rough count of cycles. It fixes the order of each sum, so it never looks at the number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...ir.plan.machine import Machine
from ...ir.types.dtypes import BF16, BY_NAME, KIND, S8, S32, U8, DType, integer_range
from ...ir.types.layout import ceil_div
from .gemm_kernels import TABLE_ENTRIES, Streamed
from .matrices import Copying, ElementFormat, Grouping, Matrices, Product, extent

# All of these were measured on f32 products on an AMD Zen 3 or Zen 5.
FEW_ROWS = 32  # of a, up to which b is read where it lies: packing would cost more than it saves
MOST_ROWS = 528  # of a, for each time that b is packed
_PANEL_DEPTH = 64  # rows of a packed b, for each lane: CPUs with wider vectors have larger caches
_NEAR_BYTES = 1 << 17  # of an unpacked b, which stay in the second-level cache in whatever order they are read
_STREAMS = 32  # rows of a larger one that are read side by side
_NARROW_BYTES = 512  # from one row of b to the next, with which it is as good as packed
_FAR_BYTES = 1 << 20  # of an a that is not in the second-level cache
_STREAMING_PANELS = 2  # of b, with which tiles would wait for such an a
_FEW_PANELS = 2  # of b, for which packing a does not pay
_NEAR_DEPTH = 32  # columns of a, which stay in the first-level cache however far apart they lie
_PER_CYCLE = 2  # multiply-adds, or loads
_LATENCY = 4  # cycles of a multiply-add
_TILE_CYCLES = 20  # to start and to finish a tile, beside those for each of its sums
_LANE_SUM_CYCLES = 3  # to add up a vector's lanes
_COPY_CYCLES = {Copying.ALONG: 2, Copying.ACROSS: 6}  # for a vector
_SCATTERED_CYCLES = 1.5  # for an element
_STRIDED_CYCLES = 0.5  # for an element of a large a, if a tile takes only a few from each line of the cache
_WAITING_CYCLES = 4  # for a vector from memory that is packed, where a tile could have done its sums meanwhile
_BYTES_PER_CYCLE = 16  # that one core gets from beyond its own caches
_WIDENING_CYCLES = 0.5  # for a vector
_DECODING_CYCLES = 3  # the same, for floats of a byte or less
_RARE_TILE = 1.05  # any tile but the usual one must win by so much, since it is one more kernel to compile

# The rows, and the vectors in each, of the tiles that fit in so many registers. The first is best for large products.
# LLVM spills the sums of (8, 3), since it broadcasts all eight rows at once.
_OUTER_TILES = {
    16: ((6, 2), (4, 2), (8, 1), (2, 4), (1, 8)),
    32: ((6, 4), (6, 3), (8, 2), (4, 4), (8, 1), (2, 4), (1, 8)),
}
_MOST_SUMS_IF_BUSY = 18  # in a tile that does more with b than to load it
_INNER_HEIGHT = {16: 2, 32: 4}  # one more fits, but is quicker only if it takes all the rows
_INNER_WIDTH = 4
_LEAST_GROUPED_LANES = 4  # no instruction multiplies fewer groups
_S16 = BY_NAME["s16"]


class Columns(NamedTuple):
    """How the columns of b and c are split into whole vectors. Some are computed twice, so that no lane is masked.

    Six columns in vectors of four are 0123 2345 if `run` is 6: the last vector of each run steps back.
    They are 0123 4501 if `run` is 0, which is for columns that have no runs as long as a vector.
    """

    lanes: int
    run: int
    total: int  # with those that come twice

    def are_adjacent_in(self, x: Matrices) -> bool:
        size, stride = x.columns[0]
        return self.lanes == 1 or (stride == x.element_bytes and (self.run > 0 or size % self.lanes == 0))

    def copying(self, x: Matrices) -> Copying:
        if self.are_adjacent_in(x):
            return Copying.ALONG
        return Copying.ACROSS if x.adjacent(x.rows, self.lanes) else Copying.SCATTERED


class Method(NamedTuple):
    product: Product
    is_transposed: bool  # `product` is the transpose of the one that was asked for
    columns: Columns
    height: int  # of a tile
    width: int
    depth: int  # how much of the contraction axis a tile takes at a time
    k_run: int  # adjacent elements along k, if the tile's vectors run along it; or else 0
    packs_a: Copying | None
    packs_b: Copying | None
    unpacks_c: Copying | None
    cycles: float

    @property
    def time(self) -> float:
        """In cycles. A product of a few rows waits for b to come from memory, and more threads fetch it faster."""
        batch, _, n, k = self.product.sizes
        return max(self.cycles, batch * n * k * self.product.b.format.streamed_bytes / _BYTES_PER_CYCLE)

    @property
    def streamed(self) -> Streamed:
        """For outer tiles."""
        _, a, b, *_ = self.product
        _, m, n, k = self.product.sizes
        if not self.packs_b and _is_far(b):
            return Streamed.B
        is_plain = not self.packs_a and len(a.rows) == len(a.columns) == 1 and a.adjacent(a.columns, 1)
        is_large = m * k * a.element_bytes > _FAR_BYTES
        return Streamed.A if is_plain and is_large and n <= _STREAMING_PANELS * self.width else Streamed.NEITHER


@functools.lru_cache(maxsize=1024)
def best_method(product: Product, machine: Machine, may_group: bool = True, transposes: bool | None = None) -> Method:
    methods = []
    transposes = False if product.lanewise else transposes
    for is_transposed in (False, True) if transposes is None else (transposes,):
        oriented = product.transposed if is_transposed else product
        for form in (oriented, *(_integer_groups(oriented, machine) if may_group else ())):
            methods += _methods(form, machine, is_transposed) if form else ()
    return min(methods, key=lambda method: method.cycles)


def method_in_place(product: Product, machine: Machine) -> Method:
    """One whose tiles write straight to c. Its columns must be adjacent, and a whole number of vectors."""
    _, _, n, _ = product.sizes
    columns = Columns(machine.vector_bytes // product.wide.itemsize, n, n)
    return _outer_method(product, False, columns, columns.copying(product.b), machine)


def _integer_groups(product: Product, machine: Machine) -> Iterator[Product | None]:
    """The same product for x86's instructions that multiply four bytes, or two s16, in each lane."""
    types = product.a.dtype, product.b.dtype
    if product.wide != S32 or any(KIND[dtype] not in "iu" for dtype in types):
        return
    if not machine.is_x86 or machine.splits_vectors:
        return
    vnni = "avx512vnni" if machine.vector_bytes == 64 else "avxvnni"
    if vnni in machine.features and all(dtype.itemsize == 1 for dtype in types):
        yield product.in_groups(*((S8, U8) if KIND[product.a.dtype] == "i" else (U8, S8)))
    if all(integer_range(dtype)[1] <= integer_range(_S16)[1] for dtype in types):
        yield product.in_groups(_S16, _S16)


def copy_cycles(way: Copying | None, lanes: int, widening: float = 0) -> float:
    """For each element."""
    if way is None:
        return 0
    return _SCATTERED_CYCLES + widening if way is Copying.SCATTERED else (_COPY_CYCLES[way] + widening) / lanes


def even_block(size: int, blocks: int, multiple: int) -> int:
    return ceil_div(size, blocks * multiple) * multiple


def _methods(product: Product, machine: Machine, is_transposed: bool) -> Iterator[Method]:
    lanes = machine.vector_bytes // product.wide.itemsize
    _, m, _, _ = product.sizes
    b = product.b
    for columns in _column_splits(product, lanes):
        if b.partner and columns.lanes < _LEAST_GROUPED_LANES:
            continue
        yield _outer_method(product, is_transposed, columns, columns.copying(b), machine)
        if (m <= FEW_ROWS or _is_like_a_panel(product)) and columns.are_adjacent_in(b):
            yield _outer_method(product, is_transposed, columns, None, machine)
    if run := _k_run(product, lanes):
        for columns in _column_splits(product, min(lanes, _INNER_WIDTH)):
            yield _inner_method(product, is_transposed, columns, run, machine)


def _column_splits(product: Product, most_lanes: int) -> Iterator[Columns]:
    """The ways to cover the columns with whole vectors: run by run, and across runs if those leave lanes empty."""
    _, _, n, _ = product.sizes
    run = min(product.b.columns[0][0], product.c.columns[0][0])
    lanes = min(most_lanes, 1 << (run.bit_length() - 1))
    yield Columns(lanes, run, n // run * even_block(run, 1, lanes))
    if run % most_lanes and not product.lanewise:
        lanes = min(most_lanes, 1 << (n - 1).bit_length())
        yield Columns(lanes, 0, even_block(n, 1, lanes))


def _is_readable(product: Product) -> bool:
    """Whether a tile can take a's elements as they are."""
    a = product.a
    if product.b.format.is_flipped and not (len(a.columns) == 1 and a.adjacent(a.columns, 1)):
        return False
    return a.format in (ElementFormat(product.wide), (a.member, Grouping.ADJACENT, a.member, None))


def _is_like_a_panel(product: Product) -> bool:
    """Whether b is so narrow that packing it would gain nothing."""
    b = product.b
    is_dense = len(b.rows) == len(b.columns) == 1 and abs(b.rows[0][1]) <= _NARROW_BYTES
    return is_dense and b.dtype == product.wide and not b.mapped


def _widening(x: Matrices, wide: DType) -> float:
    """The cycles that convert a vector of its elements."""
    if x.mapped:
        return x.mapped.cycles * x.format.numbers
    if x.dtype == wide:
        return 0
    each = _DECODING_CYCLES if KIND[x.dtype] == "f" and x.dtype.itemsize == 1 else _WIDENING_CYCLES
    return each * (x.format.numbers if x.format.grouping is Grouping.APART else 1)


def _unpacking(product: Product, columns: Columns, depth: int) -> Copying | None:
    """None if tiles can write to c itself. They may not add to a column that comes twice."""
    _, _, n, k = product.sizes
    adds_twice = columns.total > n and k > depth
    if product.c.dtype == product.wide and columns.are_adjacent_in(product.c) and not adds_twice:
        return None
    return columns.copying(product.c)


def _outer_method(
    product: Product, is_transposed: bool, columns: Columns, packs_b: Copying | None, machine: Machine
) -> Method:
    """A tile's vectors run along the columns, and it broadcasts each element of a."""
    batch, m, _, k = product.sizes
    _, a, b, _, lanewise = product
    lanes = machine.vector_bytes // product.wide.itemsize
    vectors = columns.total // columns.lanes

    widening = _widening(b, product.wide)
    most_depth = _STREAMS if not packs_b and _is_far(b) else _PANEL_DEPTH * lanes
    depth = even_block(k, ceil_div(k, most_depth), a.format.stretch(lanes))

    def tile_cycles(height: int, across: int) -> float:
        sums = height * across
        loads = (sums if lanewise else height) + across + 2  # the last two read the tables
        step = max(sums / _PER_CYCLE + (0 if packs_b else across * widening), loads / _PER_CYCLE, _LATENCY)
        ends = ceil_div(k, depth) * (_TILE_CYCLES + sums)
        return ceil_div(m, height) * ceil_div(vectors, across) * (k * step + ends)

    is_busy = not packs_b and (_is_far(b) or b.partner)  # with prefetching, or with gathering groups
    tiles = _OUTER_TILES[machine.vector_registers]
    usual, *others = (tile for tile in tiles if not is_busy or math.prod(tile) <= _MOST_SUMS_IF_BUSY)
    height, across = min(others, key=lambda tile: tile_cycles(*tile))
    if tile_cycles(*usual) <= _RARE_TILE * tile_cycles(height, across):
        height, across = usual

    k_is_strided = a.copying(lanes) is Copying.ACROSS and depth > _NEAR_DEPTH
    is_read_often = packs_b and vectors > _FEW_PANELS * across and not lanewise
    packs_a = None
    if not _is_readable(product) or (k_is_strided and is_read_often):
        packs_a = a.copying(lanes)
        if packs_a is Copying.ACROSS and not b.format.is_flipped:
            packs_a = Copying.ALONG  # adjacent rows stay adjacent in the strip, since an outer tile reads any order
    unpacks_c = _unpacking(product, columns, depth)

    cycles = tile_cycles(height, across)
    cycles += m * k * copy_cycles(packs_a, lanes, _widening(a, product.wide))
    cycles += m * k * _STRIDED_CYCLES if k_is_strided and _is_far(a.transposed) else 0
    if packs_b and m <= FEW_ROWS and _is_far(b):
        cycles += k * columns.total * _WAITING_CYCLES / lanes
    cycles += k * columns.total * copy_cycles(packs_b, columns.lanes, widening) * ceil_div(m, MOST_ROWS)
    cycles += m * columns.total * copy_cycles(unpacks_c, columns.lanes)
    width = across * columns.lanes
    return Method(product, is_transposed, columns, height, width, depth, 0, packs_a, packs_b, unpacks_c, batch * cycles)


def _is_far(b: Matrices) -> bool:
    """Whether it is large, and each row has memory of its own. Those of a convolution's patches overlap."""
    nbytes = extent(b.rows) * extent(b.columns) * b.dtype.itemsize * b.format.numbers
    pitch = abs(b.rows[0][1])
    return nbytes > _NEAR_BYTES and pitch >= b.columns[0][0] * b.dtype.itemsize and pitch > _NARROW_BYTES


def _k_run(product: Product, lanes: int) -> int:
    """How many elements of b are adjacent along k. It is 0 if vectors cannot, or should not, run along k."""
    _, m, _, _ = product.sizes
    b = product.b
    run, stride = b.rows[0]
    if product.lanewise or product.a.mapped or b.member == BF16:
        return 0
    if m > FEW_ROWS or stride != b.element_bytes or run < lanes:
        return 0
    return run if len(b.rows) == 1 or run <= TABLE_ENTRIES else 0


def _inner_method(product: Product, is_transposed: bool, columns: Columns, run: int, machine: Machine) -> Method:
    """A tile's vectors run along k, and it adds up their lanes at the end. B is read where it lies."""
    batch, m, _, k = product.sizes
    a = product.a
    lanes = machine.vector_bytes // product.wide.itemsize
    width = columns.lanes
    depth = even_block(k, ceil_div(k, TABLE_ENTRIES), product.b.format.stretch(lanes))
    if run < k:
        depth = min(k, TABLE_ENTRIES // run * run)
    usual = _INNER_HEIGHT[machine.vector_registers]
    height = m if m <= usual + 1 else usual

    sums = height * width
    loads = height + 2 * width  # each of b's is prefetched too
    step = max(sums / _PER_CYCLE + width * _widening(product.b, product.wide), loads / _PER_CYCLE, _LATENCY)
    runs = k // run * (ceil_div(run, lanes) * step + _LATENCY)
    ends = ceil_div(k, depth) * (_TILE_CYCLES + _LANE_SUM_CYCLES * sums)

    packs_a = None if _is_readable(product) and a.adjacent(a.columns, run) else a.copying(lanes)
    if packs_a is Copying.ALONG and len(a.columns) > 1 and depth % lanes and depth < k:
        packs_a = Copying.SCATTERED  # a block may start in the middle of a vector
    unpacks_c = _unpacking(product, columns, depth)

    cycles = ceil_div(m, height) * columns.total // width * (runs + ends)
    cycles += m * k * copy_cycles(packs_a, lanes)
    cycles += m * columns.total * copy_cycles(unpacks_c, width)
    return Method(product, is_transposed, columns, height, width, depth, run, packs_a, None, unpacks_c, batch * cycles)
