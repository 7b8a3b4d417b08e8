"""The value of a fusion's member at a position: each op picks its operands' positions, down to the loads."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.products import accumulator_type
from ...ir.ops.windows import window_axes
from ...ir.plan.tiling import VIEWS
from ...ir.types.dtypes import KIND, S64, U64, working_type
from ..llvm.conversions import convert, decode, encode, register_type, rounded, storage_type
from ..llvm.writer import Function, Value, forgetting
from . import accesses as arrays
from . import elementwise
from .accesses import Array, Block
from .indices import ZERO, Index, Lanes, Position, first_lanes
from .reducers import constant, horizontal, reducer

UNROLLED = 9  # steps of a window that are written out
_PICKS = (VIEWS - {"iota"}) | {"copy", "bitcast-convert", "pad", "concatenate", "gather"}


class Elements:
    """`arrays` holds the values that are loaded rather than computed. With `short_axes`, indices fit in 32 bits."""

    def __init__(self, f: Function, stored: dict[Instruction, Array], inline: bool, short_axes: bool) -> None:
        self.f, self.arrays, self.inline, self.short_axes = f, stored, inline, short_axes
        self.blocks: dict[Value, Block] = {}
        self._known: dict[tuple[object, ...], Value] = {}

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return forgetting(self._known)

    @contextlib.contextmanager
    def _unblocked(self) -> Iterator[None]:
        """For code that does not run exactly once in each round of a block, and so cannot load for the whole block."""
        blocks, self.blocks = self.blocks, {}
        yield
        self.blocks = blocks

    def _is_moved(self, x: Instruction) -> bool:
        """Whether `x` is had as bits that are only moved, rather than computed in its register type."""
        dtype = x.shape.dtype
        if x in self.arrays:
            return self.arrays[x].dtype == dtype
        return x.op.name in _PICKS or (x.op is ops.select and working_type(dtype) != dtype)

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
                found = rounded(found, x.shape.dtype) if x.op is ops.reduce else found
            else:
                found = self._picked(x, position, lanes) if self._is_moved(x) else self._computed(x, position, lanes)
            self._known[key] = found
        return self._known[key]

    def _at(self, operand: Instruction, position: Position) -> Position:
        return position if operand.shape.dims else ()

    def _computed(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        if x.op is ops.iota:
            small = x.shape.dims[x.attrs["iota_dimension"]] < 2**31 - lanes.width
            counts = position[x.attrs["iota_dimension"]].value(self.f, lanes.width, "i32" if small else "i64")
            return convert(counts, np.dtype("i4") if small else S64, x.shape.dtype)
        if x.op is ops.dot:
            return self._dot(x, position, lanes)
        if x.op is ops.reduce_window:
            return self._window(x, position, lanes)
        operands = [self.value(operand, self._at(operand, position), lanes) for operand in x.operands]
        self.f.hint = x.op.name.replace("-", "_")
        value = elementwise.apply(x, operands, self.inline)
        self.f.hint = "t"
        return value

    def _picked(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        name, element = x.op.name, storage_type(x.shape.dtype)
        if name == "constant":
            return constant(self.f, x)
        if name == "select":
            picked = self.value(x.operands[0], self._at(x.operands[0], position), lanes)
            return picked.select(*(self.raw(operand, position, lanes) for operand in x.operands[1:]))
        if name in ("pad", "concatenate"):
            return self._joined(x, position, lanes)
        source = self.gather_position(x, position, lanes) if name == "gather" else self._moved(x, position)
        raw = self.raw(x.operands[0], source, lanes)
        if name == "bitcast-convert" and working_type(x.operands[0].shape.dtype).kind in "iu":
            raw = encode(decode(raw, x.operands[0].shape.dtype), x.operands[0].shape.dtype)
        return raw.cast("bitcast", element)

    def _moved(self, x: Instruction, position: Position) -> Position:
        name, dims = x.op.name, x.operands[0].shape.dims
        if name == "slice":
            return tuple(i.times(n).plus(start) for i, start, n in zip(position, x.attrs["starts"], x.attrs["strides"]))
        if name == "reverse":
            flipped = x.attrs["dimensions"]
            return tuple(i.times(-1).plus(dims[a] - 1) if a in flipped else i for a, i in enumerate(position))
        if name == "dynamic-slice":
            return tuple(map(Index.plus, position, self.corner(x.operands[1:], dims, x.shape.dims)))
        return tuple(ZERO if axis is None else position[axis] for axis in x.axis_maps()[0])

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
        axes, (operand, indices) = IndexAxes.of(x.attrs), x.operands[:2]
        listing, rest = axes.listing(indices.shape.rank), [ZERO] * operand.shape.rank
        for ours, theirs in zip(axes.spanned(operand.shape.rank), axes.window):
            rest[ours] = position[theirs]
        for ours, theirs in zip(axes.batching, axes.index_batching):
            rest[ours] = position[listing[theirs]]
        starts = {}
        for entry, axis in enumerate(axes.indexed):
            at = tuple(position[listing[a]] if a in listing else Index(entry) for a in range(indices.shape.rank))
            starts[axis] = self.integer(indices, at, lanes)
        return starts, rest

    def gather_position(self, x: Instruction, position: Position, lanes: Lanes) -> Position:
        starts, rest = self.window_starts(x, position, lanes)
        for axis, start in starts.items():
            most = x.operands[0].shape.dims[axis] - max(x.attrs["slice_sizes"][axis], 1)
            rest[axis] = rest[axis].plus(self._clamped(start, most))
        return tuple(rest)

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
        f, checks, masks = self.f, [], []
        for index, size in zip(position, dims):
            if size is None or (index.is_constant and 0 <= index.constant < size):
                continue
            if index.is_constant:
                return old
            if index.is_uniform:
                checks.append(index.first(f).compare("ult", size))
            else:
                short = (
                    self.short_axes
                    and not index.is_scattered
                    and max(abs(index.constant), abs(index.step) << 10) < 2**30
                )
                masks.append(index.value(f, lanes.width, "i32" if short else "i64").compare("ult", size))
                if skips and index.step == 1 and not index.is_scattered:
                    checks.append(index.plus(lanes.width - 1).first(f).compare("ult", size + lanes.width - 1))
        mask = functools.reduce(Value.__and__, masks) if masks else None

        def chosen() -> Value:
            return new(lanes) if mask is None else mask.select(new(lanes.only(mask)), old)

        if not checks:
            return chosen()
        count, entered = max(self._width(position, lanes), old.lanes), functools.reduce(Value.__and__, checks)
        with f.when(entered, [old.spread(count)]) as branch, self.scope(), self._unblocked():
            branch.carried = [chosen().spread(count)]
        return branch.carried[0]

    def _joined(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        if x.op is ops.pad:
            operand, source, dims = x.operands[0], [], []
            padding = zip(x.attrs["low"], x.attrs["high"], x.attrs["interior"])
            for index, size, (low, high, gap) in zip(position, operand.shape.dims, padding):
                source.append(self._undilated(index.plus(-low), gap + 1, lanes))
                dims.append(size if max(low, high, gap) > 0 else None)
            filler = self.raw(x.operands[1], (), Lanes())
            return self._inside(tuple(source), dims, lanes, filler, functools.partial(self.raw, operand, tuple(source)))
        axis, start, result = x.attrs["dimension"], 0, self.f.value(storage_type(x.shape.dtype), 0)
        for operand in x.operands:
            part = tuple(index.plus(-start) if at == axis else index for at, index in enumerate(position))
            sizes = [size if at == axis else None for at, size in enumerate(operand.shape.dims)]
            result = self._inside(part, sizes, lanes, result, functools.partial(self.raw, operand, part), skips=True)
            start += operand.shape.dims[axis]
        return result

    def _undilated(self, index: Index, spacing: int, lanes: Lanes) -> Index:
        """index / spacing, or -1 in a gap."""
        if spacing == 1:
            return index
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
            size, last = sizes[len(indices)], len(indices) == len(sizes) - 1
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
        (operand, initial), dtype, axes = x.operands, x.shape.dtype, window_axes(x.attrs)
        op = reducer(x)
        dims = [size if max(axis.low, axis.high) > 0 else None for size, axis in zip(operand.shape.dims, axes)]

        def step(offsets: list[Index], total: Value) -> Value:
            at = tuple(
                index.times(axis.stride).plus(offset.times(axis.rhs_dilate)).plus(-axis.low)
                for index, offset, axis in zip(position, offsets, axes)
            )

            def combined(lanes: Lanes) -> Value:
                return elementwise.combine(op, dtype, total, self.value(operand, at, lanes))

            return self._inside(at, dims, lanes, total, combined)

        start = self.value(initial, (), Lanes()).spread(self._width(position, lanes))
        return rounded(self._fold([axis.size for axis in axes], [start], step)[0], dtype)

    def _dot(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        f, lhs = self.f, x.operands[0]
        wide = accumulator_type(*(y.shape.dtype for y in (*x.operands, x)))
        add = functools.partial(elementwise.combine, ops.add, wide)
        sizes = [lhs.shape.dims[axis] for axis in x.attrs["lhs_contracting_dims"]]
        count, tail = self._width(position, lanes), 0
        along_sum = count == 1 and bool(sizes) and sizes[-1] >= 8  # for one result at a time, the lanes run that way
        if along_sum:
            count = min(f.unit.vector_bytes // max(wide.itemsize, 4), 1 << (sizes[-1].bit_length() - 1))
            lanes, (sizes[-1], tail) = Lanes(count), divmod(sizes[-1], count)

        def factor(slot: int, ks: list[Index], lanes: Lanes) -> Value:
            summed, operand = x.attrs[("lhs_contracting_dims", "rhs_contracting_dims")[slot]], x.operands[slot]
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

        totals = [f.value(register_type(wide), 0, count)] * (4 if sizes and sizes[-1] >= 8 else 1)
        total = functools.reduce(add, self._fold(sizes, totals, step))
        if tail:
            (total,) = self._fold(sizes[:-1], [total], last_step)
        return convert(horizontal(ops.add, wide, total) if along_sum else total, wide, x.shape.dtype)
