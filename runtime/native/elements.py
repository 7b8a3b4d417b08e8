"""The value of a fusion's member at a position: each op picks its operands' positions, down to the loads."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...ir import ops
from ...ir.convert import bits_of
from ...ir.dtypes import KIND, S64, U64, DType, integer_range, working_type
from ...ir.graph import Computation, Instruction
from ...ir.literal import values_of
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.products import accumulator_type, dot_axes
from ...ir.ops.windows import window_axes
from ...ir.regions import single_op
from ...ir.registry import Op
from . import arrays, elementwise
from .arrays import Array, Block
from .conversions import convert, decode, encode, register_type, rounded, storage_type
from .indices import ZERO, Index, Lanes, Position, first_lanes
from .llvm import Function, Value

UNROLLED = 9  # steps of a window that are written out
_MOVES = frozenset(
    {"copy", "bitcast-convert", "broadcast", "bitcast", "transpose", "slice", "reverse", "dynamic-slice"}
)
_PICKS = _MOVES | {"constant", "pad", "concatenate", "gather", "select"}


class Elements:
    """`arrays` holds the values that are loaded rather than computed."""

    def __init__(self, f: Function, stored: dict[Instruction, Array], inline: bool) -> None:
        self.f, self.arrays, self.inline = f, stored, inline
        self.blocks: dict[Value, Block] = {}
        self._known: dict[tuple[object, ...], Value] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    def value(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        """In its register type. It is a scalar if every lane has the same."""
        key = (x, position, lanes.mask, lanes.count)
        if key not in self._known:
            array, dtype = self.arrays.get(x), x.shape.dtype
            if array is not None:
                value = decode(arrays.load(array, position, lanes, self.blocks), array.dtype)
                value = rounded(value, dtype) if x.op is ops.reduce and array.dtype != dtype else value
            elif x.op.name in _PICKS and (x.op is not ops.select or working_type(dtype) != dtype):
                value = decode(self.raw(x, position, lanes), dtype)
            else:
                value = self._computed(x, position, lanes)
            self._known[key] = value
        return self._known[key]

    def raw(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        """In its storage type. What is only moved keeps its bits, a NaN's payload too."""
        array, name, dtype = self.arrays.get(x), x.op.name, x.shape.dtype
        if array is not None or name not in _PICKS or (name == "select" and working_type(dtype) == dtype):
            if array is None or array.dtype != dtype or working_type(dtype) == dtype:
                return encode(self.value(x, position, lanes), dtype)
        key = ("raw", x, position, lanes.mask, lanes.count)
        if key not in self._known:
            if array is not None:
                self._known[key] = arrays.load(array, position, lanes, self.blocks)
            else:
                self._known[key] = self._picked(x, position, lanes)
        return self._known[key]

    def _at(self, operand: Instruction, position: Position) -> Position:
        return position if operand.shape.dims else ()

    def _computed(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        if x.op is ops.iota:
            small = x.shape.dims[x.attrs["iota_dimension"]] < 2**31 - lanes.count
            counts = position[x.attrs["iota_dimension"]].value(self.f, lanes.count, "i32" if small else "i64")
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
                narrow = (
                    not index.is_scattered and size < 2**30 and abs(index.constant) < 2**30 and abs(index.step) < 2**20
                )
                masks.append(
                    index.value(f, lanes.count, "i32" if narrow and self.fits_i32 else "i64").compare("ult", size)
                )
                if skips and index.step == 1 and not index.is_scattered:
                    checks.append(index.plus(lanes.count - 1).first(f).compare("ult", size + lanes.count - 1))
        mask = functools.reduce(Value.__and__, masks) if masks else None

        def chosen() -> Value:
            return new(lanes) if mask is None else mask.select(new(lanes.only(mask)), old)

        if not checks:
            return chosen()
        # A block's first round may be skipped here, so nothing inside can count on it.
        count, blocks, self.blocks = (
            lanes.count if any(not i.is_uniform for i in position) else old.lanes,
            self.blocks,
            {},
        )
        with (
            f.when(functools.reduce(Value.__and__, checks), [old.spread(max(count, old.lanes))]) as branch,
            self.scope(),
        ):
            branch.carried = [chosen().spread(max(count, old.lanes))]
        self.blocks = blocks
        return branch.carried[0]

    fits_i32 = True  # whether every axis is short enough for masks to be computed in 32 bits

    def _joined(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        if x.op is ops.pad:
            operand, source, dims = x.operands[0], [], []
            for index, size, *edges, gap in zip(
                position, operand.shape.dims, *(x.attrs[n] for n in ("low", "high", "interior"))
            ):
                source.append(self._undilated(index.plus(-edges[0]), gap + 1, lanes))
                dims.append(size if gap or max(edges) > 0 else None)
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
        value = index.value(self.f, lanes.count)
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

        blocks, self.blocks = self.blocks, {}
        totals = nest([], totals)
        self.blocks = blocks
        return totals

    def _width(self, position: Position, lanes: Lanes) -> int:
        return 1 if all(index.is_uniform for index in position) else lanes.count

    def _window(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        (operand, initial), dtype, axes = x.operands, x.shape.dtype, window_axes(x.attrs)
        op = reducer(x)
        dims = [size if max(axis.low, axis.high) > 0 else None for size, axis in zip(operand.shape.dims, axes)]

        def step(offsets: list[Index], total: Value) -> Value:
            at = tuple(
                index.times(axis.stride).plus(offset.times(axis.rhs_dilate)).plus(-axis.low)
                for index, offset, axis in zip(position, offsets, axes)
            )
            combined = lambda lanes: elementwise.combine(op, dtype, total, self.value(operand, at, lanes))  # noqa: E731
            return self._inside(at, dims, lanes, total, combined)

        start = self.value(initial, (), Lanes()).spread(self._width(position, lanes))
        return rounded(self._fold([axis.size for axis in axes], [start], step)[0], dtype)

    def _dot(self, x: Instruction, position: Position, lanes: Lanes) -> Value:
        f, (lhs, rhs) = self.f, x.operands
        wide = accumulator_type(lhs.shape.dtype, rhs.shape.dtype, x.shape.dtype)
        summed = [dot_axes(side, y.shape.rank, x.attrs).contracting for side, y in (("lhs", lhs), ("rhs", rhs))]
        sizes = [lhs.shape.dims[axis] for axis in summed[0]]
        maps, count, tail = x.axis_maps(), self._width(position, lanes), 0
        # One result at a time: then the lanes run along the sum.
        across = count == 1 and bool(sizes) and sizes[-1] >= 8
        if across:
            count = min(f.unit.vector_bytes // max(wide.itemsize, 4), 1 << (sizes[-1].bit_length() - 1))
            sizes[-1], tail = divmod(sizes[-1], count)

        def step(ks: list[Index], total: Value, lanes: Lanes = Lanes(count) if across else lanes) -> Value:
            if across:
                ks = [*ks[:-1], ks[-1].times(count)._replace(step=1)]
            a, b = (
                convert(
                    self.value(
                        y, tuple(ks[own.index(a)] if t is None else position[t] for a, t in enumerate(to)), lanes
                    ),
                    y.shape.dtype,
                    wide,
                )
                for y, to, own in zip(x.operands, maps, summed)
            )
            if KIND[wide] == "f":
                result = f.intrinsic("fmuladd", a, b, total)
            else:
                result = elementwise.combine(ops.add, wide, total, elementwise.combine(ops.multiply, wide, a, b))
            return lanes.mask.select(result, total) if across and lanes.mask is not None else result

        totals = [f.value(register_type(wide), 0, count)] * (4 if sizes and sizes[-1] >= 8 else 1)
        total = functools.reduce(functools.partial(elementwise.combine, ops.add, wide), self._fold(sizes, totals, step))
        if tail:
            rest = first_lanes(count, f.value("i64", tail))
            (total,) = self._fold(sizes[:-1], [total], lambda ks, total: step([*ks, Index(sizes[-1])], total, rest))
        return convert(horizontal(ops.add, wide, total) if across else total, wide, x.shape.dtype)


def constant(f: Function, x: Instruction) -> Value:
    """A constant of one element, in its storage type."""
    element, values = storage_type(x.shape.dtype), values_of(x.attrs["value"]).reshape(())
    if element in ("float", "double") and not np.isnan(values):
        return f.value(element, float(values))
    return f.value(f"i{8 * values.itemsize}", int(bits_of(values))).cast("bitcast", element)


def call_region(region: Computation, arguments: Sequence[Value]) -> Value:
    """A body of elementwise ops on values in registers."""
    values, f = dict(zip(region.parameters, arguments)), arguments[0].function
    for x in region:
        if x.op is ops.constant:
            values[x] = decode(constant(f, x), x.shape.dtype)
        elif x not in values:
            values[x] = elementwise.apply(x, [values[operand] for operand in x.operands])
    return values[region.root]


def reducer(x: Instruction) -> Op:
    op = single_op(x.regions[0])
    assert op is not None
    return op


def identity(f: Function, op: Op, dtype: DType) -> Value:
    """What changes nothing, to the last bit, when it is combined with any value."""
    kind, element = KIND[dtype], register_type(dtype)
    if op.name in ("maximum", "minimum"):
        limits = (-math.inf, math.inf) if kind == "f" else (0, 1) if kind == "b" else integer_range(dtype)
        return f.value(element, limits[op.name == "minimum"])
    return f.value(element, {"add": -0.0 if kind == "f" else 0, "multiply": 1, "and": -1}.get(op.name, 0))


def horizontal(op: Op, dtype: DType, vector: Value) -> Value:
    while (half := vector.lanes // 2) >= 1:
        vector = elementwise.combine(op, dtype, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector
