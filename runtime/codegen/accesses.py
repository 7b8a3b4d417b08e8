"""Loads and stores: consecutive where lanes are, shuffled where they are near, transposed in blocks where far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir.types.dtypes import C128, DType, real_type
from ..llvm import interleaved
from ..llvm.conversions import storage_type
from ..llvm.interleaved import NEAR
from ..llvm.spelling import width
from ..llvm.writer import Function, Unit, Value
from ..loops.affine import Index
from .lanes import Lanes, first_lanes, is_scattered, is_uniform
from .transposes import transposed

_LINE = 64  # bytes of a cache line


class Typed(NamedTuple):
    """A pointer to elements."""

    pointer: Value
    dtype: DType

    def parts(self) -> list[Typed]:
        """The real and the imaginary ones of complex numbers. Their offsets are twice as large."""
        dtype = real_type(self.dtype)
        return [Typed(self.pointer.offset(at * dtype.itemsize), dtype) for at in range(2)]

    def address(self, offset: Index) -> Value:
        """The constant goes last, where the instruction can hold it."""
        element = storage_type(self.dtype)
        pointer = self.pointer
        for value, factor in offset.terms:
            pointer = pointer.offset(value * factor, element)
        return pointer.offset(offset.constant, element)

    def addresses(self, offset: Index, count: int) -> Value:
        first = self.address(offset)
        steps = first.function.vector("i64", [lane * offset.step for lane in range(count)])
        return first.offset(steps, storage_type(self.dtype)) if offset.step else first


class Square(NamedTuple):
    """A short run of a loop, inside the vector loop. A load that is consecutive along it is made once for the run."""

    start: Value
    length: Value


def load(array: Typed, offset: Index, lanes: Lanes, blocks: Mapping[Value, Square]) -> Value:
    """In the storage type. `blocks` are keyed by their loop variables."""
    f = array.pointer.function
    element = storage_type(array.dtype)
    count = lanes.width
    if is_uniform(offset):
        return f.load(array.address(offset), element)
    if array.dtype == C128:
        return _load_c128(array, offset, lanes)
    if abs(offset.step) <= NEAR and not is_scattered(offset):
        is_mostly_whole = lanes.mask is not None and lanes.mask.set_lanes is None and lanes.active is None
        if is_mostly_whole and not f.unit.machine.masks_loads_of(array.dtype.itemsize):
            return _load_whole_if_inside(array, offset, lanes)
        return _load_near(array, offset, lanes)
    along = next((value for value, factor in offset.terms if factor == 1 and value in blocks), None)
    whole_run = lanes.mask is None or lanes.active is not None
    if along is not None and whole_run and not is_scattered(offset):
        return _load_transposed(array, offset, lanes, along, blocks)
    return f.load(array.addresses(offset, count), element, count, lanes.mask)


def can_pick(array: Typed, count: int) -> bool:
    itemsize = array.dtype.itemsize
    return "avx512dq" in array.pointer.function.unit.features and itemsize in (4, 8) and count * itemsize % _LINE == 0


def pick(array: Typed, start: Index, size: int, indices: Value) -> Value:
    """Entries of a short table. One instruction picks from two registers, and the higher bits choose among those."""
    f = indices.function
    bits = 8 * array.dtype.itemsize
    lanes = _LINE // array.dtype.itemsize
    registers = [
        f.load(array.address(start.plus(at)), f"i{bits}", lanes, first_lanes(lanes, f.value("i64", size - at)).mask)
        for at in range(0, size, lanes)
    ]
    permute = f"llvm.x86.avx512.vpermi2var.{'d' if bits == 32 else 'q'}.512"

    def among(some: Sequence[Value], index: Value) -> Value:
        if len(some) <= 2:
            return f.call(permute, index.type, some[0], index, some[-1], pure=True)
        half = 1 << (len(some) - 1).bit_length() - 1
        return (index & half * lanes).equals(0).select(among(some[:half], index), among(some[half:], index))

    narrow = indices.resize(f"i{bits}")
    parts = [among(registers, narrow.shuffle(range(at, at + lanes))) for at in range(0, narrow.lanes, lanes)]
    return interleaved.concatenated(parts).cast("bitcast", storage_type(array.dtype))


def _load_c128(array: Typed, offset: Index, lanes: Lanes) -> Value:
    """As doubles, since LLVM has no vectors of i128."""
    f = array.pointer.function
    if offset.step == 1 and not is_scattered(offset):
        doubles = f.load(array.address(offset), "double", 2 * lanes.width, interleaved.doubled(lanes.mask))
        return interleaved.from_floats(doubles)
    if lanes.mask is None and not is_scattered(offset):
        places = (array.address(offset.plus(lane * offset.step)) for lane in range(lanes.width))
        return interleaved.from_floats(interleaved.concatenated([f.load(place, "double", 2) for place in places]))
    return interleaved.joined(*(load(part, offset.times(2), lanes, {}) for part in array.parts()))


def _load_near(array: Typed, offset: Index, lanes: Lanes) -> Value:
    f = array.pointer.function
    element = storage_type(array.dtype)
    if offset.step == 1:
        return f.load(array.address(offset), element, lanes.width, lanes.mask)
    low, picks, mask = _near(f, offset.step, lanes)
    return f.load(array.address(offset.plus(low)), element, len(_owners(picks, 0)), mask).shuffle(picks)


def _load_whole_if_inside(array: Typed, offset: Index, lanes: Lanes) -> Value:
    """A pad's or a concatenate's mask leaves lanes out only at the edges."""
    f = array.pointer.function
    assert lanes.mask is not None
    is_edge = (~lanes.mask).any()
    with f.when(~is_edge, [f.value(storage_type(array.dtype), 0, lanes.width)]) as whole:
        whole.carried = [_load_near(array, offset, Lanes(lanes.width))]
    with f.when(is_edge, whole.carried, rarely=True) as edge:
        edge.carried = [_load_near(array, offset, lanes)]
    return edge.carried[0]


def store(array: Typed, offset: Index, lanes: Lanes, raw: Value) -> None:
    f = raw.function
    if is_uniform(offset):  # lanes along an axis of one element have no step, and only the first is real
        f.store(array.address(offset), raw if raw.lanes == 1 else raw.shuffle([0]))
    elif array.dtype == C128 and offset.step == 1 and not is_scattered(offset):
        f.store(array.address(offset), interleaved.as_floats(raw.spread(lanes.width)), interleaved.doubled(lanes.mask))
    elif array.dtype == C128 and lanes.mask is None and not is_scattered(offset):
        floats = interleaved.as_floats(raw.spread(lanes.width))
        for lane in range(lanes.width):
            f.store(array.address(offset.plus(lane * offset.step)), floats.shuffle([2 * lane, 2 * lane + 1]))
    elif array.dtype == C128:
        for number, part in enumerate(array.parts()):
            store(part, offset.times(2), lanes, interleaved.part(number, raw))
    elif offset.step == 1 and not is_scattered(offset):
        f.store(array.address(offset), raw.spread(lanes.width), lanes.mask)
    elif abs(offset.step) <= NEAR and not is_scattered(offset):
        low, picks, mask = _near(f, offset.step, lanes)
        f.store(array.address(offset.plus(low)), raw.spread(lanes.width).shuffle(_owners(picks, 0)), mask)
    else:
        f.store(array.addresses(offset, lanes.width), raw.spread(lanes.width), lanes.mask)


def store_interleaved(array: Typed, offset: Index, vectors: Sequence[Value]) -> None:
    """Vectors whose lanes take turns in memory, from the first one's position on: `r r`, `g g`, `b b` as `rgbrgb`."""
    count = vectors[0].lanes
    filled = [*vectors, *[vectors[0]] * (NEAR - len(vectors))]
    picks = [turn * count + lane for lane in range(count) for turn in range(len(vectors))]
    vectors[0].function.store(array.address(offset), interleaved.concatenated(filled).shuffle(picks))


def prefetch(array: Typed, offset: Index, lanes: Lanes) -> None:
    """It never faults, so it may run past the end."""
    if offset.step == 1:
        prefetch_bytes(array.address(offset), lanes.width * array.dtype.itemsize, level=2)


def prefetch_bytes(start: Value, nbytes: int, level: int) -> None:
    """Into the cache of this level, and those further out."""
    f = start.function
    to_read = 0
    locality = 4 - level
    is_data = 1
    hints = [f.value("i32", number) for number in (to_read, locality, is_data)]
    for line in range(0, nbytes, _LINE):
        f.call("llvm.prefetch.p0", "void", start.offset(line), *hints)


def _near(f: Function, step: int, lanes: Lanes) -> tuple[int, list[int], Value | None]:
    """Lanes a few elements apart, within one wider vector: where that starts, each lane's place in it, and its mask."""
    low = min(step, 0) * (lanes.width - 1)
    picks = [lane * step - low for lane in range(lanes.width)]
    owners = _owners(picks, lanes.width)
    if lanes.mask is None:
        return low, picks, None if step == -1 else f.vector("i1", [owner < lanes.width for owner in owners])
    if (real := lanes.mask.set_lanes) is not None:
        return low, picks, f.vector("i1", [owner in real for owner in owners])
    return low, picks, lanes.mask.shuffle(owners, f.value("i1", 0, lanes.width))


def _owners(picks: Sequence[int], nobody: int) -> list[int]:
    return [picks.index(at) if at in picks else nobody for at in range(1 << max(picks).bit_length())]


def _load_transposed(array: Typed, offset: Index, lanes: Lanes, along: Value, blocks: Mapping[Value, Square]) -> Value:
    f = along.function
    element = storage_type(array.dtype)
    count = lanes.width
    square = f.alloca(count ** (len(blocks) + 1) * width(element) // 8)
    block = blocks[along]
    for other in blocks.keys() - {along}:
        square = square.offset((other - blocks[other].start) * count**2, element)
    with f.when(along.equals(block.start)):
        rows = f.value("i64", count) if lanes.active is None else lanes.active
        step = f.value("i64", offset.step)
        transposer = f.unit.link(transpose_square, element, count)
        f.call(transposer, "void", array.address(offset), step, rows, block.length, square)
    return f.load(square.offset((along - block.start) * count, element), element, count)


def transpose_square(unit: Unit, name: str, element: str, count: int) -> None:
    """Writes a square's columns as rows. It reads no more than `rows` by `columns`."""
    parameters = {"source": "ptr", "step": "i64", "rows": "i64", "columns": "i64", "target": "ptr"}
    f = Function(unit, name, parameters, flags="")
    source, step, rows, columns, target = f.parameters
    mask = first_lanes(count, columns).mask
    starts = [source.offset(f.intrinsic("smin", rows - 1, row) * step, element) for row in range(count)]
    for start in starts:  # no prefetcher guesses the square below, each of whose rows may straddle two lines
        for column in (0, count - 1):
            prefetch_bytes(start.offset(step * count + column, element), 1, level=2)
    with f.when(columns.equals(count), [f.value(element, 0, count)] * count) as full:
        full.carried = [f.load(start, element, count) for start in starts]
    with f.when(columns < count, full.carried) as ragged:
        ragged.carried = [f.load(start, element, count, mask) for start in starts]
    for row, vector in enumerate(transposed(ragged.carried, count)):
        f.store(target.offset(row * count, element), vector)
    f.ret()
