"""The expression for a fusion's member at a position: each op picks its operands' positions, down to the loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.products import accumulator_type
from ...ir.ops.reductions import running_type
from ...ir.ops.windows import window_axes
from ...ir.types.dtypes import KIND, S32, S64, working_type
from . import nodes
from .access_analysis import JoinedTest
from .affine import ZERO, Index, MemRef, Position, Variable
from .builder import Builder
from .nodes import After, Combine, Expression, Guarded, Number, arithmetic, cast
from .reductions import reducer, total_type

LANES_ALONG_SUM_FROM = 8  # products in a dot that is computed one result at a time
_MOST_LOOKED_UP = 1024  # bytes of a table that is read whole
_OVERLAPPED_SUMS = 4  # accumulators of a long dot, which take turns
_MOST_LANES = 256
_NARROWEST = 4  # bytes that a lane is counted as


class Elements:
    """`arrays` holds the values that are loaded rather than computed. `vector_axis` is the nest's, if it has one.

    `shown` has the selections that must not read their second operand past some run-time extents.
    """

    def __init__(
        self,
        arrays: Mapping[Instruction, MemRef],
        vector_bytes: int,
        vector_axis: int | None = None,
        joined_tests: Mapping[Instruction, JoinedTest] | None = None,
        shown: Mapping[Instruction, Mapping[int, Index]] | None = None,
    ) -> None:
        self._arrays = arrays
        self._vector_bytes = vector_bytes
        self._vector_axis = vector_axis
        self._joined_tests = joined_tests or {}
        self._shown = shown or {}
        self._known: dict[tuple[Instruction, Position], Expression] = {}

    def at(self, x: Instruction, position: Position) -> Expression:
        key = x, position
        if (found := self._known.get(key)) is None:
            rule = self._RULES.get(x.op, Elements._elementwise if x.op.elementwise else Elements._moved)
            found = self._known[key] = self._loaded(x, position) if x in self._arrays else rule(self, x, position)
        return found

    def _loaded(self, x: Instruction, position: Position) -> Expression:
        """Scratch may hold a narrow float in f32, or a sum that is still to be rounded."""
        held = nodes.load(self._arrays[x].at(position))
        return cast("convert" if x.op is ops.reduce else "exact", held, x.shape.dtype)

    def _constant(self, x: Instruction, position: Position) -> Expression:
        return nodes.Constant(x.shape.dtype, x)

    def _iota(self, x: Instruction, position: Position) -> Expression:
        axis = x.attrs["iota_dimension"]
        count = nodes.Count(S32 if x.shape.dims[axis] < 2**31 - _MOST_LANES else S64, position[axis])
        return cast("convert", count, x.shape.dtype)

    def _operands(self, x: Instruction, position: Position) -> list[Expression]:
        return [self.at(operand, position if operand.shape.dims else ()) for operand in x.operands]

    def _elementwise(self, x: Instruction, position: Position) -> Expression:
        return nodes.Compute(x.shape.dtype, x, self._operands(x, position))

    def _select(self, x: Instruction, position: Position) -> Expression:
        dtype = x.shape.dtype
        condition, chosen, otherwise = operands = self._operands(x, position)
        for axis, stop in self._shown.get(x, {}).items():
            chosen = operands[1] = only_before(stop, position, axis, x.shape.dims[axis], chosen, otherwise)
        if working_type(dtype) == dtype:
            return nodes.Compute(dtype, x, operands)
        return nodes.Select(dtype, condition, chosen, otherwise, is_raw=True)

    def _moved(self, x: Instruction, position: Position) -> Expression:
        """The element of the first operand that the op's index map names."""
        element = self.at(x.operands[0], self._source(x, 0, position))
        if x.op is ops.bitcast_convert:
            return nodes.Cast(x.shape.dtype, "bits", element)
        return cast("bits", element, x.shape.dtype)

    def _source(self, x: Instruction, slot: int, position: Position) -> Position:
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
                shifted = position[axis].plus(-x.attrs["low"][axis])
                source.append(arithmetic("undilate", shifted, x.attrs["interior"][axis] + 1))
            else:
                source.append(position[axis].times(step).plus(start))
        return tuple(source)

    def corner(self, starts: Sequence[Instruction], dims: Sequence[int], sizes: Sequence[int]) -> Position:
        """Where a window starts, moved back to where it fits."""
        return tuple(
            arithmetic("clamp", self._index(start, ()), whole - size) if size < whole else ZERO
            for start, whole, size in zip(starts, dims, sizes)
        )

    def _index(self, x: Instruction, position: Position) -> Index:
        return Index.of(cast("index", self.at(x, position), S64))

    def window_starts(self, x: Instruction, position: Position) -> tuple[dict[int, Index], list[Index]]:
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
            starts[axis] = self._index(indices, at)
        return starts, rest

    def _gather(self, x: Instruction, position: Position) -> Expression:
        starts, rest = self.window_starts(x, position)
        for axis, start in starts.items():
            most = x.operands[0].shape.dims[axis] - max(x.attrs["slice_sizes"][axis], 1)
            rest[axis] = rest[axis].plus(arithmetic("clamp", start, most))
        found = self.at(x.operands[0], tuple(rest))
        if isinstance(found, nodes.Load) and found.element.memory.argument is not None and len(starts) == 1:
            (axis,) = starts
            index, size = rest[axis], x.operands[0].shape.dims[axis]
            table = found.element.after(index.times(-1))
            is_along_table = len(index.terms) == 1 and not table.offset.factor_of(index.terms[0][0])
            if is_along_table and size * x.shape.dtype.itemsize <= _MOST_LOOKED_UP:
                return nodes.Lookup(found.dtype, table, index, size)
        return found

    def _part(
        self, x: Instruction, slot: int, position: Position, sizes: list[int | None], outside: Expression
    ) -> Expression:
        """An operand of a pad or a concatenate where it reaches, and `outside` elsewhere."""
        source = self._source(x, slot, position)
        tested = list(source)
        if x in self._joined_tests:  # the nest has joined two axes, so the test counts in elements of the minor one
            major, minor = self._joined_tests[x]
            tested[major] = source[major].times(x.shape.dims[minor]).plus(source[minor])
            sizes[major] = (bound := sizes[major]) and bound * x.shape.dims[minor]
        if _is_never_inside(tested, sizes):
            return outside
        inside = self.at(x.operands[slot], source)
        return Guarded(x.shape.dtype, tuple(tested), sizes, inside, outside, x.op is ops.concatenate, is_raw=True)

    def _pad(self, x: Instruction, position: Position) -> Expression:
        operand, filler = x.operands
        padding = zip(x.attrs["low"], x.attrs["high"], x.attrs["interior"])
        sizes = [size if max(amounts) > 0 else None for size, amounts in zip(operand.shape.dims, padding)]
        return self._part(x, 0, position, sizes, self.at(filler, ()))

    def _concatenate(self, x: Instruction, position: Position) -> Expression:
        result: Expression = Number(x.shape.dtype, 0, is_raw=True)
        for slot, part in enumerate(x.operands):
            sizes = [size if axis == x.attrs["dimension"] else None for axis, size in enumerate(part.shape.dims)]
            result = self._part(x, slot, position, sizes, result)
        return result

    def _window(self, x: Instruction, position: Position) -> Expression:
        operand, initial = x.operands
        axes = window_axes(x.attrs)
        wide = total_type(x, math.prod(axis.size for axis in axes))
        sizes = [size if max(axis.low, axis.high) > 0 else None for size, axis in zip(operand.shape.dims, axes)]
        b = Builder()
        with b.accumulating([cast("exact", self.at(initial, ()), wide)], like=position) as (total,):
            for offsets, _ in b.box([axis.size for axis in axes]):
                at = tuple(
                    index.times(axis.stride).plus(offset.times(axis.rhs_dilate)).plus(-axis.low)
                    for index, offset, axis in zip(position, offsets, axes)
                )
                if not _is_never_inside(at, sizes):
                    combined = Combine(wide, reducer(x), total.read(), cast("exact", self.at(operand, at), wide))
                    b.assign([total], [Guarded(wide, at, sizes, combined, total.read())])
        return cast("convert", After(wide, b.statements, total.read()), x.shape.dtype)

    def _dot(self, x: Instruction, position: Position) -> Expression:
        """Where all lanes would have the same result, they run along the last contracted axis instead."""
        wide = accumulator_type(*(y.shape.dtype for y in (*x.operands, x)))
        sizes = [x.operands[0].shape.dims[axis] for axis in x.attrs["lhs_contracting_dims"]]
        lanes = 1
        left_over = 0
        if sizes and sizes[-1] >= LANES_ALONG_SUM_FROM and not self._may_vary(position):
            lanes = min(self._vector_bytes // max(wide.itemsize, _NARROWEST), 1 << (sizes[-1].bit_length() - 1))
            sizes[-1], left_over = divmod(sizes[-1], lanes)
        ways = _OVERLAPPED_SUMS if sizes and sizes[-1] >= _OVERLAPPED_SUMS * (1 if x.shape.size == 1 else 2) else 1
        wide = running_type(wide, math.prod(sizes) // ways) if KIND[wide] == "f" else wide
        b = Builder()

        def factor(slot: int, ks: Sequence[Index]) -> Expression:
            contracted = x.attrs[("lhs_contracting_dims", "rhs_contracting_dims")[slot]]
            targets = enumerate(x.axis_maps()[slot])
            at = tuple(ks[contracted.index(axis)] if target is None else position[target] for axis, target in targets)
            return cast("convert", self.at(x.operands[slot], at), wide)

        def product(total: nodes.Accumulator, ks: Sequence[Index]) -> Expression:
            return nodes.MultiplyAdd(wide, factor(0, ks), factor(1, ks), total.read())

        def step(total: nodes.Accumulator, ks: list[Index], count: Index | None = None) -> None:
            if lanes == 1:
                return b.assign([total], [product(total, ks)])
            with b.vector("k", ks[-1].times(lanes), lanes, count) as last:
                b.assign([total], [product(total, [*ks[:-1], last])], is_masked=True)

        def sum_of(totals: Sequence[nodes.Accumulator]) -> Expression:
            half = len(totals) // 2
            return Combine(wide, ops.add, sum_of(totals[:half]), sum_of(totals[half:])) if half else totals[0].read()

        zero = Number(wide, 0)
        total = nodes.Accumulator(Variable("total"), wide)
        across = [(total, ops.add)] if lanes > 1 else []
        with b.inside(nodes.Accumulate([total], [zero], lanes=lanes, like=position, across=across)):
            with b.accumulating([zero] * (ways - 1), lanes=lanes, like=position) as others:
                for ks, way in b.box(sizes, ways):
                    step([total, *others][way], ks)
            if others:
                b.assign([total], [sum_of([total, *others])])
            for ks, _ in b.box(sizes[:-1]) if left_over else ():
                step(total, [*ks, Index(sizes[-1])], Index(left_over))
        return cast("convert", After(wide, b.statements, total.read()), x.shape.dtype)

    def _may_vary(self, position: Position) -> bool:
        """Whether lanes may differ in it: by the nest's vector, or by one along another dot's sum."""
        variables = (x for x in nodes.walk(position) if isinstance(x, Variable))
        return any(x.is_along_lanes or (x.axis is not None and x.axis == self._vector_axis) for x in variables)

    # Ops that have no entry are elementwise, or follow their index map.
    _RULES: ClassVar[dict[Op, Callable[[Elements, Instruction, Position], Expression]]] = {
        ops.constant: _constant,
        ops.iota: _iota,
        ops.select: _select,
        ops.pad: _pad,
        ops.concatenate: _concatenate,
        ops.gather: _gather,
        ops.dot: _dot,
        ops.reduce_window: _window,
    }


def only_before(
    stop: Index, position: Position, axis: int, size: int, inside: Expression, outside: Expression
) -> Guarded:
    tested = stop.minus(position[axis]).plus(-1), *position
    return Guarded(inside.dtype, tested, [size, *[None] * len(position)], inside, outside, is_raw=True)


def _is_never_inside(position: Sequence[Index], sizes: Sequence[int | None]) -> bool:
    return any(x.is_constant and size is not None and not 0 <= x.constant < size for x, size in zip(position, sizes))
