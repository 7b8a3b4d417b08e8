"""The value of a fusion's member at a position: each op picks its operands' positions, down to the loads."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from ...ir.core.traits import Trait
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.products import accumulator_type
from ...ir.ops.reductions import running_type
from ...ir.ops.windows import window_axes
from ...ir.types.dtypes import KIND, S64, U64, working_type
from ..codegen import accesses as arrays
from ..codegen.accesses import Array, Block
from ..llvm import elementwise
from ..llvm.conversions import convert, decode, encode, register_type, storage_type
from ..llvm.regions import constant, horizontal, reducer, total_type, widened
from ..llvm.writer import Function, Value, forgetting
from .access_analysis import JoinedTest
from .affine import ZERO, Index, Lanes, Position, first_lanes
from .interior import Interior

UNROLLED = 9  # steps of a window that are written out
LANES_ALONG_SUM_FROM = 8  # terms of a dot that is computed one result at a time


class Elements:
    """`arrays` holds the values that are loaded rather than computed. With `short_axes`, indices fit in 32 bits."""

    def __init__(self, f: Function, stored: dict[Instruction, Array], inline: bool, short_axes: bool) -> None:
        self.f = f
        self.arrays = stored
        self.inline = inline
        self.short_axes = short_axes
        # How to find an op's element. Ops that have no entry are elementwise, or follow their index map.
        self._rules: dict[Op, Callable[[Instruction, Position, Lanes], Value]] = {
            ops.constant: lambda x, *_: constant(f, x),
            ops.iota: self._iota,
            ops.select: self._select,
            ops.pad: self._pad,
            ops.concatenate: self._concatenate,
            ops.gather: self._gather,
            ops.dot: self._dot,
            ops.reduce_window: self._window,
        }
        self.blocks: dict[Value, Block] = {}
        self.joined_tests: Mapping[Instruction, JoinedTest] = {}  # those of the nest that is being written
        self.interior: Interior | None = None  # of the vector loop that is being written
        self._known: dict[tuple[object, ...], Value] = {}

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return forgetting(self._known)

    @contextlib.contextmanager
    def _unblocked(self) -> Iterator[None]:
        """For code that does not run exactly once in each round of a block, and so cannot load for the whole block."""
        blocks = self.blocks
        self.blocks = {}
        yield
        self.blocks = blocks

    def _is_moved(self, x: Instruction) -> bool:
        """Whether `x` is had as bits that are only moved, rather than computed in its register type."""
        dtype = x.shape.dtype
        if x in self.arrays:
            return self.arrays[x].dtype == dtype
        return x.has(Trait.MOVES) or (x.op is ops.select and working_type(dtype) != dtype)

    def value(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        """In its register type. It is a scalar if every lane has the same."""
        found = self._found(x, position, lanes)
        return decode(found, x.shape.dtype) if self._is_moved(x) else found

    def raw(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        """In its storage type. What is only moved keeps its bits, a NaN's payload too."""
        found = self._found(x, position, lanes)
        return found if self._is_moved(x) else encode(found, x.shape.dtype)

    def _found(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        key = x, position, lanes.mask, lanes.width
        if key not in self._known:
            if x in self.arrays:
                found = arrays.load(self.arrays[x], position, lanes, self.blocks)
                found = convert(found, self.arrays[x].dtype, x.shape.dtype) if x.op is ops.reduce else found
            else:
                rule = self._rules.get(x.op, self._elementwise if x.op.elementwise else self._moved)
                found = rule(x, position, lanes)
            self._known[key] = found
        return self._known[key]

    def _at(self, operand: Instruction, position: Position) -> Position:
        return position if operand.shape.dims else ()

    def _iota(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        axis = x.attrs["iota_dimension"]
        small = x.shape.dims[axis] < 2**31 - lanes.width
        counts = position[axis].value(self.f, lanes.width, "i32" if small else "i64")
        return convert(counts, np.dtype("i4") if small else S64, x.shape.dtype)

    def _elementwise(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        operands = [self.value(operand, self._at(operand, position), lanes) for operand in x.operands]
        self.f.hint = x.op.name.replace("-", "_")
        value = elementwise.apply(x, operands, self.inline)
        self.f.hint = "t"
        return value

    def _select(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        if not self._is_moved(x):
            return self._elementwise(x, position, lanes)
        picked = self.value(x.operands[0], self._at(x.operands[0], position), lanes)
        return picked.select(*(self.raw(operand, position, lanes) for operand in x.operands[1:]))

    def _moved(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        """The element of the first operand that the op's index map names."""
        operand = x.operands[0]
        source_type = operand.shape.dtype
        raw = self.raw(operand, self._source(x, 0, position, lanes), lanes)
        if x.op is ops.bitcast_convert and working_type(source_type).kind in "iu":
            raw = encode(decode(raw, source_type), source_type)  # clears the spare bits of a type narrower than a byte
        return raw.cast("bitcast", storage_type(x.shape.dtype))

    def _source(self, x: Instruction, slot: int, position: Position, lanes: Lanes) -> Position:
        """Where an operand is read for this position. A pad's or a concatenate's may be out of bounds."""
        index_map = x.index_maps()[slot]
        starts: Sequence[Index | int | None] = index_map.starts
        if x.op is ops.dynamic_slice:
            starts = self.corner(x.operands[1:], x.operands[0].shape.dims, x.shape.dims)
        source = []
        for axis, step, start in zip(index_map.along, index_map.steps, starts):
            if axis is None:
                source.append(ZERO)
            elif step is None or start is None:  # interior padding
                source.append(
                    self._undilated(position[axis].plus(-x.attrs["low"][axis]), x.attrs["interior"][axis] + 1, lanes)
                )
            else:
                source.append(position[axis].times(step).plus(start))
        return tuple(source)

    def corner(self, starts: Sequence[Instruction], dims: Sequence[int], sizes: Sequence[int]) -> Position:
        """Where a window starts, moved back to where it fits."""
        return tuple(
            self._clamped(self.integer(start, (), Lanes()), whole - size) if size < whole else ZERO
            for start, whole, size in zip(starts, dims, sizes)
        )

    def integer(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        """As an i64. A u64 too large for that stays too large."""
        value = self.value(x, position, lanes).resize("i64", KIND[x.shape.dtype] == "i")
        return self.f.intrinsic("umin", value, 2**63 - 1) if x.shape.dtype == U64 else value

    def _clamped(self, start: Value, most: int) -> Index:
        if start.constant is not None:
            return Index(min(max(int(start.constant), 0), most))
        return Index.of(self.f.intrinsic("smin", self.f.intrinsic("smax", start, 0), most))

    def window_starts(self, x: Instruction, position: Position, lanes: Lanes) -> tuple[dict[int, Value], list[Index]]:
        """For a gather or a scatter: its indices by operand axis, and the rest of the operand's position."""
        axes = IndexAxes.of(x.attrs)
        operand = x.operands[0]
        indices = x.operands[len(x.operands) // 2]
        listing = axes.listing(indices.shape.rank)
        rest = [ZERO] * operand.shape.rank
        for ours, theirs in zip(axes.spanned(operand.shape.rank), axes.window):
            rest[ours] = position[theirs]
        for ours, theirs in zip(axes.batching, axes.index_batching):
            rest[ours] = position[listing[theirs]]
        starts = {}
        for entry, axis in enumerate(axes.indexed):
            at = tuple(position[listing[a]] if a in listing else Index(entry) for a in range(indices.shape.rank))
            starts[axis] = self.integer(indices, at, lanes)
        return starts, rest

    def _gather(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        starts, rest = self.window_starts(x, position, lanes)
        for axis, start in starts.items():
            most = x.operands[0].shape.dims[axis] - max(x.attrs["slice_sizes"][axis], 1)
            rest[axis] = rest[axis].plus(self._clamped(start, most))
        return self.raw(x.operands[0], tuple(rest), lanes)

    def _inside(
        self,
        position: Position,
        dims: Sequence[int | None],
        lanes: Lanes,
        old: Value,
        new: Callable[[Lanes], Value],
        skips: bool = False,
    ) -> Value:
        """`new` in the lanes whose position is within `dims` (None needs no check), and `old` in the others.

        If it `skips`, a vector with no such lane does not compute `new`.
        """
        f = self.f
        checks = []
        masks = []
        inside = real = lanes.maybe_real  # those that the tests which are known now leave
        for index, size in zip(position, dims):
            if size is None or (index.is_constant and 0 <= index.constant < size):
                continue
            holds = self.interior.holds(index, size) if self.interior else None
            if index.is_constant or holds is False:
                return old
            if holds:
                continue
            if index.is_uniform:
                checks.append(index.first(f).compare("ult", size))
            elif not index.terms:
                inside = [lane for lane in inside if 0 <= index.constant + lane * index.step < size]
            else:
                short = (
                    self.short_axes
                    and not index.is_scattered
                    and max(abs(index.constant), abs(index.step) << 10) < 2**30
                )
                masks.append(index.value(f, lanes.width, "i32" if short else "i64").compare("ult", size))
                if skips and index.step == 1 and not index.is_scattered:
                    checks.append(index.plus(lanes.width - 1).first(f).compare("ult", size + lanes.width - 1))
        if not inside:
            return old
        if inside != real:
            masks.append(f.vector("i1", [lane in inside for lane in range(lanes.width)]))
        mask = functools.reduce(Value.__and__, masks) if masks else None

        def chosen() -> Value:
            return new(lanes) if mask is None else mask.select(new(lanes.only(mask)), old)

        if not checks:
            return chosen()
        count = max(self._width(position, lanes), old.lanes)
        entered = functools.reduce(Value.__and__, checks)
        with f.when(entered, [old.spread(count)]) as branch, self.scope(), self._unblocked():
            branch.carried = [chosen().spread(count)]
        return branch.carried[0]

    def _tested(
        self, x: Instruction, source: Position, bounds: Sequence[int | None]
    ) -> tuple[Position, Sequence[int | None]]:
        """An operand's position and bounds, counted in elements of the minor axis where the nest has joined two."""
        if x not in self.joined_tests:
            return source, bounds
        major, minor = self.joined_tests[x]
        size = x.shape.dims[minor]
        position = list(source)
        position[major] = source[major].times(size).plus(source[minor])
        return tuple(position), [
            bound and bound * size if axis == major else bound for axis, bound in enumerate(bounds)
        ]

    def _pad(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        operand, filler = x.operands
        source = self._source(x, 0, position, lanes)
        padding = zip(x.attrs["low"], x.attrs["high"], x.attrs["interior"])
        bounds = [size if max(amounts) > 0 else None for size, amounts in zip(operand.shape.dims, padding)]
        outside = self.raw(filler, (), Lanes())
        read = functools.partial(self.raw, operand, source)
        return self._inside(*self._tested(x, source, bounds), lanes, outside, read)

    def _concatenate(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        result = self.f.value(storage_type(x.shape.dtype), 0)
        for slot, part in enumerate(x.operands):
            source = self._source(x, slot, position, lanes)
            bounds = [size if axis == x.attrs["dimension"] else None for axis, size in enumerate(part.shape.dims)]
            read = functools.partial(self.raw, part, source)
            result = self._inside(*self._tested(x, source, bounds), lanes, result, read, skips=True)
        return result

    def _undilated(self, index: Index, spacing: int, lanes: Lanes) -> Index:
        """index / spacing, or -1 in a gap."""
        if index.is_constant:
            return Index(-1 if index.constant % spacing else index.constant // spacing)
        value = index.value(self.f, lanes.width)
        return Index.of(((value % spacing).equals(0) & (value >= 0)).select(value // spacing, -1))

    def _fold(
        self, sizes: Sequence[int], totals: list[Value], step: Callable[[list[Index], Value], Value]
    ) -> list[Value]:
        """`step(indices, total)` over a box. Neighbours along its last axis go to different totals, to overlap."""

        def nest(indices: list[Index], totals: list[Value]) -> list[Value]:
            if len(indices) == len(sizes):
                return [*totals[1:], step(indices, totals[0]).spread(totals[0].lanes)]
            size = sizes[len(indices)]
            last = len(indices) == len(sizes) - 1
            ways = len(totals) if last else 1
            looped = 0 if math.prod(sizes[len(indices) :]) <= UNROLLED else size // ways * ways
            if looped:
                with self.f.loop(0, looped, ways, totals, "k") as loop, self.scope():
                    for way in range(ways):
                        loop.carried = nest([*indices, Index.of(loop.index).plus(way)], loop.carried)
                totals = loop.carried
            for k in range(looped, size):
                totals = nest([*indices, Index(k)], totals)
            return totals

        with self._unblocked():
            return nest([], totals)

    def _width(self, position: Position, lanes: Lanes) -> int:
        return 1 if all(index.is_uniform for index in position) else lanes.width

    def _window(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        operand, initial = x.operands
        dtype = x.shape.dtype
        axes = window_axes(x.attrs)
        op = reducer(x)
        wide = total_type(x, math.prod(axis.size for axis in axes))
        dims = [size if max(axis.low, axis.high) > 0 else None for size, axis in zip(operand.shape.dims, axes)]

        def step(offsets: list[Index], total: Value) -> Value:
            at = tuple(
                index.times(axis.stride).plus(offset.times(axis.rhs_dilate)).plus(-axis.low)
                for index, offset, axis in zip(position, offsets, axes)
            )

            def combined(lanes: Lanes) -> Value:
                return elementwise.combine(op, wide, total, widened(self.value(operand, at, lanes), wide))

            return self._inside(at, dims, lanes, total, combined)

        start = widened(self.value(initial, (), Lanes()), wide).spread(self._width(position, lanes))
        return convert(self._fold([axis.size for axis in axes], [start], step)[0], wide, dtype)

    def _dot(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        f = self.f
        lhs = x.operands[0]
        wide = accumulator_type(*(y.shape.dtype for y in (*x.operands, x)))
        sizes = [lhs.shape.dims[axis] for axis in x.attrs["lhs_contracting_dims"]]
        count = self._width(position, lanes)
        tail = 0
        along_sum = count == 1 and bool(sizes) and sizes[-1] >= LANES_ALONG_SUM_FROM
        if along_sum:
            count = min(f.unit.vector_bytes // max(wide.itemsize, 4), 1 << (sizes[-1].bit_length() - 1))
            lanes = Lanes(count)
            sizes[-1], tail = divmod(sizes[-1], count)
        ways = 4 if sizes and sizes[-1] >= 8 else 1  # totals, which take turns
        wide = running_type(wide, math.prod(sizes) // ways) if KIND[wide] == "f" else wide
        add = functools.partial(elementwise.combine, ops.add, wide)

        def factor(slot: int, ks: list[Index], lanes: Lanes) -> Value:
            summed = x.attrs[("lhs_contracting_dims", "rhs_contracting_dims")[slot]]
            operand = x.operands[slot]
            targets = enumerate(x.axis_maps()[slot])
            at = tuple(ks[summed.index(axis)] if target is None else position[target] for axis, target in targets)
            return convert(self.value(operand, at, lanes), operand.shape.dtype, wide)

        def step(ks: list[Index], total: Value, lanes: Lanes = lanes) -> Value:
            ks = [*ks[:-1], ks[-1].times(count)._replace(step=1)] if along_sum else ks
            a, b = factor(0, ks, lanes), factor(1, ks, lanes)
            if KIND[wide] == "f":
                return f.intrinsic("fmuladd", a, b, total)
            return add(total, elementwise.combine(ops.multiply, wide, a, b))

        def last_step(ks: list[Index], total: Value) -> Value:
            rest = first_lanes(count, f.value("i64", tail))
            assert rest.mask is not None
            return rest.mask.select(step([*ks, Index(sizes[-1])], total, rest), total)

        totals = [f.value(register_type(wide), 0, count)] * ways
        total = functools.reduce(add, self._fold(sizes, totals, step))
        if tail:
            (total,) = self._fold(sizes[:-1], [total], last_step)
        return convert(horizontal(ops.add, wide, total) if along_sum else total, wide, x.shape.dtype)
