"""A fusion as NumPy calls: on whole arrays if it is small, and otherwise a tile at a time, in cache and on threads."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir.dtypes import BITS, F32, KIND, DType, is_narrow_float
from ...ir.graph import Instruction
from ...ir.layout import dense_strides
from ...ir.memory import ALIGNMENT
from ...ir.regions import single_op
from ...ir.registry import apply
from ...ir.shape import order_of
from ...ir.tiling import Kernel, is_view, space_of
from ..threads import WORKERS, parallel
from . import narrow
from .elementwise import EXACT, REDUCTIONS, function_for, reduce_into, ufunc_for
from .source import Source, Val, subscript
from .views import moved, view

TILE = 1 << 16  # elements: smaller tiles spend their time handing the GIL back and forth


def _held(dtype: DType) -> DType:
    return F32 if is_narrow_float(dtype) else dtype


def _is_computable(dtype: DType) -> bool:
    """Whether NumPy's ufuncs are right on this type, once narrow floats are held as f32."""
    return KIND[dtype] in "bf" or (KIND[dtype] in "iu" and BITS[dtype] >= 8)


def tile_extents(kernel: Kernel) -> list[int]:
    """Cut the major axes first, until the largest member's tile is small enough."""
    rest = max(space_of(member).size for member in kernel.tiling.axes)
    extents = []
    for size in kernel.tiling.sizes:
        pieces = min(size, -(-rest // TILE)) if rest > 3 * TILE // 2 else 1
        extents.append(-(-size // pieces))
        rest = rest // size * extents[-1]
    return extents


class FusionWriter:
    """`inputs` are the values of the kernel's inputs; `outputs` are arrays to fill, or variables for scalars."""

    def __init__(self, source: Source, kernel: Kernel, inputs: dict[Instruction, Val], outputs: Sequence[Val]) -> None:
        self.source, self.kernel, self.values = source, kernel, dict(inputs)
        self.outputs = dict(zip(kernel.outputs, outputs))
        self.extents = tile_extents(kernel)
        self.cut = [at for at, (size, extent) in enumerate(zip(kernel.tiling.sizes, self.extents)) if extent < size]
        self.readers = Counter(operand for member in kernel.members for operand in member.operands)
        self.tiles: set[Instruction] = set()  # members whose value is one tile, not the whole
        self.written: set[str] = set()  # values that were computed straight into their buffers
        self.borrowed: list[Val] = []  # converted operands of the current member
        self.slots: dict[str, tuple[int, int]] = {}  # the scratch that a name holds: (offset, bytes)
        self.holders: Counter[tuple[int, int]] = Counter()
        self.free: list[tuple[int, int]] = []
        self.temporaries: list[tuple[str, int, DType, list[str], tuple[int, ...]]] = []
        self.top = 0
        self.afterwards: list[Callable[[], None]] = []

    def write(self) -> None:
        source, members = self.source, self.kernel.members
        if not self.cut:
            for member in members:
                self._member(member)
            source.scratch_bytes = max(source.scratch_bytes, self.top)
            return
        for member in members:
            if member not in self.kernel.tiling.axes:
                self._member(member)
        name, ranges = source.fresh("tile"), [f"i{at}" for at in self.cut]
        with source.block(f"def {name}(worker, number):"):
            source.line(f"{', '.join(ranges)}, = {source.refer(self._tile_list(), 'tiles')}[number]")
            first = len(source.lines)
            for member in self.kernel.tiling.axes:
                self._member(member)
        self._bind_temporaries(first)
        source.line(f"{source.refer(parallel, 'parallel')}({name}, {math.prod(map(self._pieces, self.cut))})")
        for finish in self.afterwards:
            finish()

    # Tiles.

    def _pieces(self, at: int) -> int:
        return -(-self.kernel.tiling.sizes[at] // self.extents[at])

    def _tile_list(self) -> list[tuple[slice, ...]]:
        sizes = self.kernel.tiling.sizes
        cuts = [(sizes[at], self.extents[at]) for at in self.cut]
        return list(itertools.product(*([slice(i, min(i + n, size)) for i in range(0, size, n)] for size, n in cuts)))

    def _bind_temporaries(self, first: int) -> None:
        """Each worker's scratch arrays are made once for each size of tile."""
        source = self.source
        if self.temporaries:
            source.scratch_bytes = max(source.scratch_bytes, self.top * WORKERS)
            arrays = ", ".join(
                f"{source.refer(_dense, 'dense')}(scratch, worker * {self.top} + {offset}, {source.dtype(dtype)}, ({''.join(f'{n}, ' for n in dims)}), {order})"
                for _, offset, dtype, dims, order in self.temporaries
            )
            sizes = ", ".join(f"n{at}" for at in self.cut)
            made = source.let(
                "temporaries", f"{source.refer(functools.cache, 'cache')}(lambda worker, {sizes}: ({arrays},))", True
            )
            lengths = ", ".join(f"i{at}.stop - i{at}.start" for at in self.cut)
            names = ", ".join(name for name, *_ in self.temporaries)
            source.lines.insert(first, "    " * (source.depth + 1) + f"{names}, = {made}(worker, {lengths})")

    def _cut_axes(self, x: Instruction, result: bool = False) -> dict[int, int]:
        """The axes that are cut, and the number of each in the tiling; on a reduce's operand, or on its `result`."""
        axes = self.kernel.tiling.axes.get(x)
        found = {axes[at]: at for at in self.cut} if axes is not None else {}
        if result and x.op.name == "reduce":
            targets = x.axis_maps()[0]
            return {target: at for axis, at in found.items() if (target := targets[axis]) is not None}
        return found

    def _tile_of(self, whole: Val, axes: dict[int, int]) -> Val:
        if whole.dims is None or not axes:
            return whole
        parts = [f"i{axes[axis]}" if axis in axes and size > 1 else ":" for axis, size in enumerate(whole.dims)]
        return self.source.derive(whole, subscript(parts), whole.dims, static=False)

    def _operand(self, x: Instruction, operand: Instruction) -> Val:
        value = self.values[operand]
        if operand in self.tiles:
            return value
        axes = self._cut_axes(x)
        if axes and is_view(x):
            sources = x.axis_maps()[x.operands.index(operand)]
            axes = {sources.index(axis): at for axis, at in axes.items() if axis in sources}
        return self._tile_of(value, axes)

    # Scratch.

    def _temporary(self, dtype: DType, dims: Sequence[int], order: Sequence[int], axes: dict[int, int]) -> Val:
        """`dims` are the whole value's, here as in every `Val`."""
        cut = {axis: at for axis, at in axes.items() if dims[axis] > 1}
        count = math.prod(self.extents[cut[axis]] if axis in cut else size for axis, size in enumerate(dims))
        nbytes = -(-count * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        slot = next((slot for slot in reversed(self.free) if slot[1] == nbytes), None)
        if slot is None:
            slot, self.top = (self.top, nbytes), self.top + nbytes
        else:
            self.free.remove(slot)
        if self.cut:
            name = self.source.fresh("t")
            sizes = [f"n{cut[axis]}" if axis in cut else str(size) for axis, size in enumerate(dims)]
            self.temporaries.append((name, slot[0], dtype, sizes, tuple(order)))
        else:
            name = self.source.let("t", self.source.over("scratch", slot[0], dtype, dims, order), True)
        self.slots[name] = slot
        return Val(name, dtype, tuple(dims), not self.cut)

    def _hold(self, value: Val, count: int) -> None:
        if (slot := self.slots.get(value.name)) is not None:
            self.holders[slot] += count
            if not self.holders[slot] and slot not in self.free:
                self.free.append(slot)

    def _destination(self, x: Instruction, dtype: DType) -> Val:
        """Where to write `x`: its buffer, or scratch."""
        axes = self._cut_axes(x, result=True)
        if dtype != x.shape.dtype or x not in self.outputs or self.outputs[x].dims is None:
            return self._temporary(dtype, x.shape.dims, order_of(x.shape), axes)
        place = self._tile_of(self.outputs[x], axes)
        self.written.add(place.name)
        return place

    def _as(self, value: Val, dtype: DType, x: Instruction, like: Instruction) -> Val:
        """An operand of `x` held in another type, exactly."""
        if value.dtype == dtype:
            return value
        if value.dims is None:
            return Val(f"{value.name}.astype({self.source.dtype(dtype)})", dtype, None)
        result = self._temporary(dtype, value.dims, order_of(like.shape), self._cut_axes(x) if value.dims else {})
        self._call(narrow.converter(value.dtype, dtype), "convert", value, result)
        self.borrowed.append(result)
        self._hold(result, 1)
        return result

    def _call(self, function: Callable[..., Any], hint: str, *arguments: Val) -> None:
        self.source.line(f"{self.source.refer(function, hint)}({', '.join(x.name for x in arguments)})")

    def _array(self, value: Val) -> Val:
        return value if value.dims is not None else Val(f"np.asarray({value.name})", value.dtype, ())

    # Members.

    def _member(self, x: Instruction) -> None:
        self.borrowed = []
        if x.op.name == "concatenate":
            value = self._concatenate(x)
        else:
            operands = [self._operand(x, operand) for operand in x.operands]
            if is_view(x):
                value = self._view(x, operands)
            elif x.op.name == "reduce":
                value = self._reduce(x, *operands)
            elif x.shape.size == 1:
                value = self._scalar(x, operands)
            else:
                value = self._elementwise(x, operands)
        if value is None:
            return
        if self.cut and x in self.kernel.tiling.axes:
            self.tiles.add(x)
        self.values[x] = value
        self._hold(value, self.readers[x] + 1)
        if x in self.outputs:
            self._store(value, self.outputs[x], self._cut_axes(x, result=True))
        for used in (*self.borrowed, *(self.values[operand] for operand in x.operands), value):
            self._hold(used, -1)

    def _store(self, value: Val, target: Val, axes: dict[int, int]) -> None:
        source = self.source
        if target.dims is None:
            converted = f".astype({source.dtype(target.dtype)})" * (value.dtype != target.dtype)
            source.line(f"{target.name} = {source.scalar(value).name}{converted}")
        elif value.dtype != target.dtype and value.dims is not None:
            self._call(narrow.converter(value.dtype, target.dtype), "convert", value, self._tile_of(target, axes))
        elif value.name not in self.written:
            source.line(f"{self._tile_of(target, axes).name}[...] = {value.name}")

    def _view(self, x: Instruction, operands: list[Val]) -> Val:
        source, shape = self.source, x.shape
        if x.op.name == "constant":
            number = apply(x.op, (), x.attrs).reshape(())
            return Val(source.refer(number[()], "c"), shape.dtype, None)
        if x.op.name == "iota":
            axis = x.attrs["iota_dimension"]
            dims = tuple(size if at == axis else 1 for at, size in enumerate(shape.dims))
            counts = Val(source.refer(apply(x.op, (), {**x.attrs, "dims": dims}), "iota"), shape.dtype, dims, True)
            return self._tile_of(counts, self._cut_axes(x))
        if operands[0].dims is not None and x.operands[0].shape.size == 1:
            return Val(source.let("s", source.scalar(operands[0]).name), operands[0].dtype, None)
        value = view(source, x, operands, list(self._cut_axes(x)))
        if value.dims is not None and operands[0].name in self.slots:
            self.slots[value.name] = self.slots[operands[0].name]
        self.written.discard(value.name)
        return value

    def _reference(self, x: Instruction, operands: list[Val]) -> str:
        """A call of the reference kernel."""
        kernel = self.source.refer(functools.partial(_reference, x), x.op.name)
        exact = [self._as(value, operand.shape.dtype, x, operand) for value, operand in zip(operands, x.operands)]
        return f"{kernel}({', '.join(value.name for value in exact)})"

    def _scalar(self, x: Instruction, operands: list[Val]) -> Val:
        source, name, dtype = self.source, x.op.name, x.shape.dtype
        operands = [source.scalar(value) for value in operands]
        names, given = [value.name for value in operands], operands[-1].dtype
        plain = _is_computable(given) and not is_narrow_float(x.operands[-1].shape.dtype)
        if name == "copy":
            return Val(source.let("s", names[0]), given, None)
        if plain and (found := ufunc_for(x, given)):
            expression = found[1].format(*names) if found[1] else f"{source.ufunc(found[0])}({', '.join(names)})"
        elif plain and name == "select":
            expression = "{1} if {0} else {2}".format(*names)
        elif (
            plain
            and name == "convert"
            and dtype.kind in "iuf"
            and _held(dtype) == dtype
            and (given.kind != "f" or dtype.kind == "f")
        ):
            expression = f"{names[0]}.astype({source.dtype(dtype)})"
        else:
            expression = self._reference(x, operands) + "[()]"
        return Val(source.let(name, expression), dtype, None)

    def _elementwise(self, x: Instruction, operands: list[Val]) -> Val:
        source, name, dtype, given = self.source, x.op.name, x.shape.dtype, x.operands[-1].shape.dtype
        if name == "copy" or (name == "convert" and operands[0].dtype == F32 and dtype == F32):
            result = self._destination(x, operands[0].dtype)
            source.line(f"{result.name}[...] = {operands[0].name}")
            return result
        if name == "convert" and operands[0].dims == x.shape.dims:
            rounds = operands[0].dtype == F32 and is_narrow_float(dtype) and x not in self.outputs
            result = self._destination(x, F32 if rounds else dtype)
            self._call(
                narrow.rounder(dtype) if rounds else narrow.converter(operands[0].dtype, dtype),
                name,
                operands[0],
                result,
            )
            return result
        found = ufunc_for(x, _held(given)) if _is_computable(given) else None
        function = function_for(x, _held(given)) if _is_computable(given) and not found else None
        if not (found or function) or all(value.dims is None for value in operands):
            call, result = self._reference(x, operands), self._destination(x, dtype)
            source.line(f"{result.name}[...] = {call}")
            return result
        wide = [self._as(value, _held(value.dtype), x, operand) for value, operand in zip(operands, x.operands)]
        result = self._reusable(x, wide) or self._destination(x, _held(dtype))
        callee = source.ufunc(found[0]) if found else source.refer(function, name)
        source.line(f"{callee}({', '.join(value.name for value in (*wide, result))})")
        if is_narrow_float(dtype) and name not in EXACT and self.readers[x]:
            self._call(narrow.rounder(dtype), "round", result, result)
        return result

    def _reusable(self, x: Instruction, operands: list[Val]) -> Val | None:
        """An operand's scratch that nothing reads after `x`."""
        dtype = _held(x.shape.dtype)
        if x in self.outputs and dtype == x.shape.dtype:
            return None
        for value, operand in zip(operands, x.operands):
            own = value.name in self.slots and (not is_view(operand) or value in self.borrowed)
            if own and (value.dtype, value.dims) == (dtype, x.shape.dims):
                if self.holders[self.slots[value.name]] == operands.count(value):
                    return value
        return None

    def _reduce(self, x: Instruction, operand: Val, initial: Val) -> Val | None:
        source, space, reduced = self.source, x.operands[0].shape, x.attrs["dimensions"]
        op, dtype, axes = single_op(x.regions[0]), _held(x.shape.dtype), self._cut_axes(x)
        assert op is not None
        ufunc = source.refer(REDUCTIONS[op.name], op.name)
        start = self._as(source.scalar(initial), dtype, x, x.operands[1]).name
        operand = self._array(self._as(operand, dtype, x, x.operands[0]))
        if operand.dims != space.dims:
            sizes = "".join(
                f"i{axes[a]}.stop - i{axes[a]}.start, " if a in axes else f"{n}, " for a, n in enumerate(space.dims)
            )
            operand = Val(f"np.broadcast_to({operand.name}, ({sizes}))", dtype, space.dims)
        kept = [axis for axis in range(space.rank) if axis not in reduced]

        def call(array: str, first: str, out: Val) -> None:
            source.line(f"{source.refer(reduce_into, 'reduce')}({ufunc}, {array}, {reduced}, {first}, {out.name})")

        if not axes.keys() & set(reduced):
            result = self._destination(x, dtype)
            call(operand.name, start, moved(source, result, kept, space.rank))
            if is_narrow_float(x.shape.dtype) and op.name not in EXACT and self.readers[x]:
                self._call(narrow.rounder(x.shape.dtype), "round", result, result)
            return result
        # Each tile leaves a partial result, so that the total does not depend on which thread took it.
        dims = [n if a not in reduced else self._pieces(axes[a]) if a in axes else 1 for a, n in enumerate(space.dims)]
        parts = source.let("parts", f"np.empty({dims}, {source.dtype(dtype)})  # {source.fresh('of')}", True)
        index = [
            ":"
            if a not in axes
            else f"i{axes[a]}"
            if a not in reduced
            else f"None, i{axes[a]}.start // {self.extents[axes[a]]}"
            for a in range(space.rank)
        ]
        call(operand.name, "None", Val(parts + subscript(index), dtype, None))

        def finish() -> None:
            total = Val(source.let("total", f"np.empty({x.shape.dims}, {source.dtype(dtype)})"), dtype, x.shape.dims)
            call(parts, start, moved(source, total, kept, space.rank))
            self._store(total, self.outputs[x], {})

        self.afterwards.append(finish)
        return None

    def _concatenate(self, x: Instruction) -> Val:
        result, axis, start = self._destination(x, x.shape.dtype), x.attrs["dimension"], 0
        for operand in x.operands:
            value, size = self._as(self.values[operand], x.shape.dtype, x, operand), operand.shape.dims[axis]
            if operand.shape.size == 1:
                index = ", ".join(str(start * (at == axis)) for at in range(x.shape.rank))
                self.source.line(f"{result.name}[{index}] = {self.source.scalar(value).name}")
            else:
                part = self.source.derive(
                    result, subscript([":"] * axis + [f"{start}:{start + size}"]), operand.shape.dims
                )
                self.source.line(f"{part.name}[...] = {value.name}")
            start += size
        return result


def _reference(x: Instruction, *operands: Any) -> np.ndarray:
    return apply(x.op, [np.asarray(operand) for operand in operands], x.attrs)


def _dense(memory: np.ndarray, offset: int, dtype: DType, dims: tuple[int, ...], order: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(dims, dtype, memory, offset, [step * dtype.itemsize for step in dense_strides(dims, order)])
