"""The data that a module moves as it is written: in a dump, the copies that XLA chose.

Whether an op moves data is found by following a few elements through it, and comparing their offsets in memory before
and after. So two copies that undo each other inside a fusion count for nothing, nor does a change of memory space.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction
from ....ir.ops.opaque import written_attribute
from ....ir.program.program import Program
from ....ir.support.errors import Location
from ....ir.syntax.attributes import TextLocation
from ....ir.types.layout import inverse, storage_of
from ....ir.types.shape import Shape, order_of
from ....ir.types.tiles import COMBINE
from .findings import Copy, heaviest_first
from .trips import Runs, runs_in

_MOVERS = ("copy", "transpose", "reshape")
_PROBES = 48  # a change of layout leaves at most about half of the elements in place
_SAME_LAYOUT = "its layout stays: XLA copies what a loop, a branch or an update may not overwrite"


class GivenCopies(NamedTuple):
    relaid: tuple[Copy, ...]
    plain: tuple[Copy, ...]  # that keep the layout and the memory space
    transfers: int  # how many only change the memory space


def given_copies(program: Program) -> GivenCopies:
    runs = runs_in(program)
    relaid: list[Copy] = []
    plain: list[Copy] = []
    transfers = 0
    for computation in working_computations(program):
        for x in computation:
            if _is_fusion(x) and not _is_lone_mover(x.regions[0]):
                relaid += _fused_copies(x.regions[0], runs[computation], x)
                continue
            mover = x.regions[0].root if _is_fusion(x) else x
            for source, shape in _sides(mover):
                copy = _copy(mover, source, shape, runs[computation], x)
                if _moves(mover, source, shape):
                    relaid.append(copy)
                elif storage_of(source.layout).memory_space != storage_of(shape.layout).memory_space:
                    transfers += 1
                elif mover.opcode == "copy":
                    plain.append(runs[computation].copy(copy.location, source, shape, reason=_SAME_LAYOUT))
    return GivenCopies(heaviest_first(relaid), heaviest_first(plain), transfers)


def _is_fusion(x: Instruction) -> bool:
    return x.opcode in ("fusion", "fusion-start") and len(x.regions) == 1


def calls_on_arrays(x: Instruction) -> bool:
    """Whether the values of its regions have buffers of their own."""
    opcode = x.opcode
    return opcode in ("while", "conditional", "call", "async-start", "call-start", "manual-computation")


def working_computations(program: Program) -> list[Computation]:
    found = [program.entry]
    for computation in found:
        found += [region for x in computation if x.op.region_attrs and calls_on_arrays(x) for region in x.regions]
    return found


def _is_lone_mover(body: Computation) -> bool:
    return all(x.op is ops.parameter or x is body.root for x in body) and body.root.opcode in _MOVERS


def _sides(x: Instruction) -> list[tuple[Shape, Shape]]:
    """Each array that a copy, a transpose or a reshape reads, and what it makes of it."""
    opcode = x.opcode
    if opcode not in _MOVERS or len(x.operands) != 1:
        return []
    return [
        (source, shape)
        for source, shape in zip(x.operands[0].shape.leaves(), x.shape.leaves())
        if source.is_static and shape.is_static and source.size == shape.size > 1
        if opcode == "copy" or (source.layout and shape.layout)  # or else no layout has been chosen yet
    ]


def _copy(mover: Instruction, source: Shape, shape: Shape, runs: Runs, caller: Instruction) -> Copy:
    kind = mover.opcode
    if kind == "copy" and order_of(source) == order_of(shape):
        kind = "retiling"
    return runs.copy(_source_line(mover, caller), source, shape, kind)


def _source_line(x: Instruction, caller: Instruction) -> Location:
    """XLA gives most of its copies no line. Then the nearest op that has one is better than a place in the dump."""
    makers = [y.operands[0] if y.op in (ops.get_tuple_element, ops.bitcast) else y for y in caller.operands]
    near = [x, caller, *makers, *caller.users]
    lines = (value.location for value in near if value.location.file and not isinstance(value.location, TextLocation))
    return next(lines, x.location)


def _moves(mover: Instruction, source: Shape, shape: Shape) -> bool:
    before = _probes(source.size)
    after = _followed(mover, source, shape, before)
    return after is None or _differ(source, before, shape, after, with_tiles=True)


def _differ(source: Shape, before: np.ndarray, shape: Shape, after: np.ndarray, with_tiles: bool) -> bool:
    if with_tiles and source.dtype == shape.dtype and _element_bits(source) != _element_bits(shape):
        return True
    return not np.array_equal(_offsets(source, before, with_tiles), _offsets(shape, after, with_tiles))


def _element_bits(shape: Shape) -> int:
    return storage_of(shape.layout).element_bits or 8 * shape.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def _probes(size: int) -> np.ndarray:
    """Some elements, by their numbers in row-major order."""
    return np.arange(size) if size <= _PROBES else np.random.default_rng(0).integers(size, size=_PROBES)


def _followed(x: Instruction, source: Shape, shape: Shape, numbers: np.ndarray) -> np.ndarray | None:
    """The numbers that these elements of the operand have in the result; None if the text does not tell."""
    opcode = x.opcode
    if opcode == "bitcast":
        stored = _transposed(numbers, source.dims, order_of(source)[::-1])
        major_to_minor = order_of(shape)[::-1]
        return _transposed(stored, tuple(shape.dims[axis] for axis in major_to_minor), inverse(major_to_minor))
    if opcode != "transpose":
        return numbers
    written = written_attribute(x, "dimensions").strip("{}").split(",")
    axes = x.attrs["dimensions"] if x.op is ops.transpose else tuple(int(n) for n in written if n.isdecimal())
    return _transposed(numbers, source.dims, axes) if sorted(axes) == list(range(source.rank)) else None


def _transposed(numbers: np.ndarray, dims: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    index = np.unravel_index(numbers, dims)
    return np.asarray(np.ravel_multi_index([index[axis] for axis in axes], [dims[axis] for axis in axes]))


def _offsets(shape: Shape, numbers: np.ndarray, with_tiles: bool) -> np.ndarray:
    """Where these elements lie in memory. A tile splits each of its axes into a block's index and one in the block."""
    index = np.unravel_index(numbers, shape.dims)
    axes = [(index[axis], shape.dims[axis]) for axis in reversed(order_of(shape))]
    zero = np.zeros_like(numbers)
    for tile in storage_of(shape.layout).tiles if with_tiles else ():
        axes = [(zero, 1)] * (len(tile) - len(axes)) + axes
        blocks = []
        within = []
        merged = zero
        length = 1
        for (position, size), step in zip(axes[-len(tile) :], tile):
            merged = merged * size + position
            length = length * size
            if step != COMBINE:
                blocks.append((merged // step, -(-length // step)))
                within.append((merged % step, step))
                merged = zero
                length = 1
        axes = [*axes[: -len(tile)], *blocks, *within]
    return functools.reduce(lambda offset, axis: offset * axis[1] + axis[0], axes, zero)


class _Stream(NamedTuple):
    """Elements on their way through a fusion, from the array that they were read from."""

    source: Shape
    before: np.ndarray
    now: np.ndarray
    mover: Instruction  # the last that they passed


def _fused_copies(body: Computation, runs: Runs, caller: Instruction) -> Iterator[Copy]:
    streams: dict[Instruction, list[_Stream]] = {}
    unmoved: set[Instruction] = set()  # values of which some part has passed no mover
    counted: set[Instruction] = set()
    for x in body:
        if _is_fusion(x):
            yield from _fused_copies(x.regions[0], runs, x)
        if _hands_elements_on(x):
            streams[x] = _streams_into(x, streams, unmoved)
            if not _sides(x) and not unmoved.isdisjoint(x.operands):
                unmoved.add(x)
        elif not _is_made_in_any_layout(x):
            unmoved.add(x)
        if streams.get(x) and (x.is_root or not all(map(_hands_elements_on, x.users))):
            for source, before, now, mover in streams[x]:
                if mover not in counted and _differ(source, before, x.shape, now, source.dtype == x.shape.dtype):
                    counted.add(mover)
                    yield _copy(mover, mover.operands[0].shape, mover.shape, runs, caller)


def _is_made_in_any_layout(x: Instruction) -> bool:
    return x.opcode in ("broadcast", "iota") or (not x.shape.is_tuple and x.shape.size == 1)


def _hands_elements_on(x: Instruction) -> bool:
    shapes = [value.shape for value in (x, *x.operands)]
    if not x.operands or not all(shape.is_static and not shape.is_tuple for shape in shapes):
        return False
    if x.opcode in (*_MOVERS, "bitcast"):
        return len(shapes) == 2 and shapes[0].size == shapes[1].size > 1
    return x.op.elementwise


def _streams_into(
    x: Instruction, streams: dict[Instruction, list[_Stream]], unmoved: set[Instruction]
) -> list[_Stream]:
    is_mover = bool(_sides(x))
    found: dict[tuple[Instruction, bytes], _Stream] = {}
    for operand in x.operands:
        arriving = streams.get(operand, [])
        if is_mover and operand in unmoved:
            probes = _probes(operand.shape.size)
            arriving = [*arriving, _Stream(operand.shape, probes, probes, x)]
        for stream in arriving:
            if (now := _followed(x, operand.shape, x.shape, stream.now)) is not None:
                mover = x if is_mover else stream.mover
                found[mover, stream.before.tobytes() + now.tobytes()] = stream._replace(now=now, mover=mover)
    return list(found.values())
