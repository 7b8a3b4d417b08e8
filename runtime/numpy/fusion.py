"""A fusion as NumPy calls: on whole arrays if it is small, and otherwise a tile at a time, in cache and on threads.

Between members, a narrow float is held as the f32 of the same value.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.registry import apply
from ...ir.ops.reductions import ufunc_of
from ...ir.plan.tiling import FusionBody, is_view
from ...ir.types.convert import convert
from ...ir.types.dtypes import F32, DType, is_narrow_float
from ...ir.types.layout import laid_out
from ...ir.types.shape import order_of
from ...ir.values.literal import values_of
from .blocks import scratch
from .conversions import converter, rounder
from .elementwise import function_for, held_type, needs_rounding, scalar_expression
from .reductions import reduce_into
from .source import PySource, Val, subscript
from .tiles import Tiles
from .views import crosses_layout, view


class FusionWriter:
    """`inputs` are the values of the kernel's inputs; `outputs` are arrays to fill, or variables for scalars."""

    def __init__(
        self, source: PySource, fusion: FusionBody, inputs: dict[Instruction, Val], outputs: Sequence[Val]
    ) -> None:
        self.source = source
        self.tiles = Tiles(source, fusion)
        self.values = dict(inputs)
        self.outputs = dict(zip(fusion.outputs, outputs))
        self.needed: list[Instruction] = []  # members, last first
        self.unread: Counter[Instruction] = Counter()  # how many reads of each value are still to come
        for x in reversed(fusion.members):
            if x in self.outputs or x in self.unread:
                self.needed.append(x)
                self.unread.update(x.operands)
        self.tiled: set[Instruction] = set()  # members whose value is one tile, not the whole
        self.stored: set[Instruction] = set()  # outputs that were computed straight into their buffers
        self.conversions: dict[Instruction, dict[Any, Val]] = {}  # kept until the value's last reader
        self.afterwards: list[Callable[[], None]] = []

    def write(self) -> None:
        members = self.needed[::-1]
        inside = self.tiles.tiling.axes if self.tiles.cut else set(members)
        for x in members:
            if x not in inside:
                self._member(x)
        with self.tiles.loop():
            for x in members:
                if x in inside:
                    self._member(x)
                    self.tiled.add(x)
        for finish in self.afterwards:
            finish()

    def _member(self, x: Instruction) -> None:
        self.unread.subtract(x.operands)
        if is_view(x):
            value = self._view(x)
        elif x.op is ops.reduce:
            value = self._reduce(x)
        elif x.op is ops.concatenate:
            value = self._concatenate(x)
        else:
            value = self._scalar(x) if x.shape.size == 1 else self._elementwise(x)
        if value is not None:
            self.values[x] = value
            self.tiles.hold(value, self.unread[x] + 1)
            if x in self.outputs and x not in self.stored:
                self._store(value, self.tiles.tile_of(self.outputs[x], self.tiles.result_cuts(x)))
            self.tiles.hold(value, -1)
        for used in self._released_by(x):
            self.tiles.hold(used, -1)

    def _released_by(self, x: Instruction) -> list[Val]:
        done = [y for y in dict.fromkeys(x.operands) if not self.unread[y] and y in self.conversions]
        return [self.values[y] for y in x.operands] + [z for y in done for z in self.conversions[y].values()]

    # Operands and results.

    def _operand(self, x: Instruction, operand: Instruction, dtype: DType | None = None) -> Val:
        """The tile of an operand that `x` needs; if a type is given, held in that, exactly."""
        value = self.values[operand]
        cuts = self.tiles.cuts(x)
        dtype = dtype or value.dtype
        if not value.dims:
            converted = Val(f"{value.name}.astype({self.source.dtype(dtype)})", dtype, value.dims)
            return value if dtype == value.dtype else converted
        key = dtype, *cuts.items()
        if key in self.conversions.get(operand, ()):
            return self.conversions[operand][key]
        tile = value if operand in self.tiled else self.tiles.tile_of(value, cuts)
        if dtype == value.dtype:
            return tile
        result = self.tiles.temporary(dtype, value.dims, order_of(operand.shape), cuts)
        self._call(converter(value.dtype, dtype), "widen" if dtype == F32 else "narrow", tile, result)
        self.conversions.setdefault(operand, {})[key] = result
        self.tiles.hold(result, 1)
        return result

    def _array(self, x: Instruction, operand: Instruction, dtype: DType | None = None) -> Val:
        """Likewise, but never a NumPy scalar, which a ufunc would first have to turn into an array."""
        if (literal := constant_behind(operand)) is not None:
            number = convert(values_of(literal).reshape(()), dtype or operand.shape.dtype)
            return Val(self.source.refer(number, "c"), number.dtype, ())
        value = self._operand(x, operand, dtype)
        return value if value.dims is not None else Val(f"asarray({value.name})", value.dtype, ())

    def _destination(self, x: Instruction, dtype: DType, operands: Sequence[Val] = ()) -> Val:
        """Where to write `x`: its buffer, over one of these operands that nothing reads later, or in new scratch."""
        cuts = self.tiles.result_cuts(x)
        if x in self.outputs and dtype == x.shape.dtype and self.outputs[x].dims is not None:
            self.stored.add(x)
            return self.tiles.tile_of(self.outputs[x], cuts)
        for value, operand in zip(operands, x.operands):
            dense = not is_view(operand) or value.name != self.values[operand].name
            fits = (value.dtype, value.dims) == (dtype, x.shape.dims) and order_of(operand.shape) == order_of(x.shape)
            if dense and fits and self.tiles.is_last_use(value, self._released_by(x)):
                return value
        return self.tiles.temporary(dtype, x.shape.dims, order_of(x.shape), cuts)

    def _store(self, value: Val, target: Val) -> None:
        if value.dtype == target.dtype:
            self.source.copy(value, target)
        elif value.dims is None or target.dims is None:
            narrowed = f"{self.source.scalar(value).name}.astype({self.source.dtype(target.dtype)})"
            self.source.copy(Val(narrowed, target.dtype, None), target)
        else:
            self._call(converter(value.dtype, target.dtype), "narrow", value, target)

    def _rounded(self, x: Instruction, value: Val, op: str) -> Val:
        """A store narrows the value, and so rounds it anyway."""
        if self.unread[x] and needs_rounding(op, x.shape.dtype):
            self._call(rounder(x.shape.dtype), "round", value, value)
        return value

    def _call(self, function: Callable[..., Any], hint: str, *arguments: Val) -> None:
        self.source.line(f"{self.source.refer(function, hint)}({', '.join(x.name for x in arguments)})")

    def _reference(self, x: Instruction) -> str:
        operands = [self._operand(x, operand, operand.shape.dtype).name for operand in x.operands]
        return f"{self.source.refer(functools.partial(_reference, x), x.op.name)}({', '.join(operands)})"

    # Members.

    def _view(self, x: Instruction) -> Val:
        source = self.source
        shape = x.shape
        cuts = self.tiles.cuts(x)
        if x.op is ops.constant:
            return Val(source.refer(apply(x.op, (), x.attrs).reshape(())[()], "c"), shape.dtype, None)
        if x.op is ops.iota:
            dims = tuple(size if axis == x.attrs["iota_dimension"] else 1 for axis, size in enumerate(shape.dims))
            counts = apply(x.op, (), {**x.attrs, "dims": dims})
            return self.tiles.tile_of(Val(source.refer(counts, "iota"), shape.dtype, dims, True), cuts)
        base, *starts = (self.values[operand] for operand in x.operands)
        if base.dims is not None and x.operands[0].shape.size == 1:
            return Val(source.let("s", source.scalar(base).name), base.dtype, None)
        is_tile = x.operands[0] in self.tiled
        value = view(source, x, base, starts, list(cuts) if is_tile else ())
        self.tiles.note_view(value, base)
        value = value if is_tile else self.tiles.tile_of(value, cuts)
        if value.dims is not None and crosses_layout(x):  # NumPy's loops would follow neither side's order
            copy = source.let("ordered", f"{source.refer(laid_out, 'laid_out')}({value.name}, {order_of(shape)})")
            viewed = value
            value = Val(copy, viewed.dtype, viewed.dims)
            self.tiles.note_view(value, viewed)
        return value

    def _scalar(self, x: Instruction) -> Val:
        source = self.source
        operands = [source.scalar(self.values[operand]) for operand in x.operands]
        if x.op is ops.copy:
            return Val(source.let("s", operands[0].name), operands[0].dtype, None)
        template = scalar_expression(x)
        reference = f"{self._reference(x)}.flat[0]" if "{reference}" in template else ""
        dtype = source.dtype(x.shape.dtype)
        expression = template.format(*(value.name for value in operands), dtype=dtype, reference=reference)
        return Val(source.let(x.op.name, expression), x.shape.dtype, None)

    def _elementwise(self, x: Instruction) -> Val:
        name = x.op.name
        dtype = x.shape.dtype
        held = held_type(x.shape.dtype)
        if name in ("copy", "convert"):
            return self._converted(x, self._array(x, x.operands[0]))
        if (function := function_for(x)) is None:
            call = self._reference(x)
            result = self._destination(x, dtype)
            self.source.line(f"{result.name}[...] = {call}")
            return result
        if name == "select" and all(self.values[operand].dtype == dtype for operand in x.operands[1:]):
            held = dtype
            operands = [self._array(x, operand) for operand in x.operands]
        else:
            operands = [self._array(x, operand, held_type(operand.shape.dtype)) for operand in x.operands]
        result = self._destination(x, held, operands)
        self._call(function, name, *operands, result)
        return self._rounded(x, result, name)

    def _converted(self, x: Instruction, operand: Val) -> Val:
        dtype = x.shape.dtype
        if operand.dtype == F32 and is_narrow_float(dtype) and x.op is ops.convert and self.unread[x]:
            result = self._destination(x, F32, [operand])
            self._call(rounder(dtype), "round", operand, result)
        elif operand.dtype == dtype or x.op is ops.copy:
            result = self._destination(x, operand.dtype, [operand])
            if result != operand:
                self.source.copy(operand, result)
        else:
            result = self._destination(x, dtype)
            self._call(converter(operand.dtype, dtype), "convert", operand, result)
        return result

    def _reduce(self, x: Instruction) -> Val | None:
        source = self.source
        tiles = self.tiles
        cuts = self.tiles.cuts(x)
        space = x.operands[0].shape
        reduced = x.attrs["dimensions"]
        dtype = held_type(x.shape.dtype)
        ufunc = ufunc_of(x.regions[0])
        assert ufunc is not None
        operand, initial = (self._array(x, operand, dtype) for operand in x.operands)
        if operand.dims != space.dims:
            sizes = (f"i{cuts[a]}.stop - i{cuts[a]}.start" if a in cuts else str(n) for a, n in enumerate(space.dims))
            operand = Val(f"np.broadcast_to({operand.name}, [{', '.join(sizes)}])", dtype, space.dims)

        def call(array: str, axes: tuple[int, ...], start: str, out: str) -> None:
            arguments = ", ".join([source.refer(ufunc, ufunc.__name__), array, str(axes), start, out])
            source.line(f"{source.refer(reduce_into, 'reduce')}({arguments})")

        if not (split := [at for axis, at in cuts.items() if axis in reduced]):
            result = self._destination(x, dtype)
            call(operand.name, reduced, initial.name, result.name)
            return self._rounded(x, result, ufunc.__name__)
        # Each tile leaves a partial result, so that the total does not depend on which thread took it.
        dims = [len(tiles.slices(at)) for at in split] + list(x.shape.dims)
        kept = tiles.result_cuts(x)
        parts = source.fresh("parts")
        tiles.before.append(f"{parts} = {source.refer(scratch, 'allocate')}({dims}, {source.dtype(dtype)})")
        index = [f"i{at}.start // {tiles.extents[at]}" for at in split]
        index += [f"i{kept[axis]}" if axis in kept else ":" for axis in range(x.shape.rank)]
        call(operand.name, reduced, "None", parts + subscript([*index, "..."]))

        def finish() -> None:
            total = Val(source.let("total", f"np.empty({x.shape.dims}, {source.dtype(dtype)})"), dtype, x.shape.dims)
            call(parts, tuple(range(len(split))), initial.name, total.name)
            self._store(total, self.outputs[x])
            source.line(f"{parts} = {total.name} = None")

        self.afterwards.append(finish)
        return None

    def _concatenate(self, x: Instruction) -> Val:
        result = self._destination(x, x.shape.dtype)
        axis = x.attrs["dimension"]
        start = 0
        for operand in x.operands:
            value = self._operand(x, operand, x.shape.dtype)
            size = operand.shape.dims[axis]
            if operand.shape.size == 1:
                index = ", ".join(str(start * (at == axis)) for at in range(x.shape.rank))
                part = Val(f"{result.name}[{index}]", result.dtype, None)
            else:
                part = self.source.derive(
                    result, subscript([":"] * axis + [f"{start}:{start + size}"]), operand.shape.dims
                )
            self.source.copy(value, part)
            start += size
        return result


def _reference(x: Instruction, *operands: Any) -> np.ndarray:
    return apply(x.op, [np.asarray(operand) for operand in operands], x.attrs)
