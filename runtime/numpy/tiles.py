"""How a fusion is cut into tiles, and the scratch memory that holds its members' tiles."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.plan.tiling import FusionBody, space_of
from ...ir.types.dtypes import DType
from ...ir.types.layout import ceil_div, dense_strides
from ...ir.types.shape import physical_order
from ...ir.values.memory import aligned_size
from ..host.threads import parallel, thread_count
from .blocks import TILE
from .source import PySource, Val, subscript

CutAxes = dict[int, int]  # a value's axes that are cut, and the number of each in the tiling
_LEAST_ROW = 1024  # elements that a tile keeps along its minor axis
_LEAST_ACROSS = 32  # and along the minor axis of an operand that lies in another order


def _tile_extents(fusion: FusionBody) -> list[int]:
    """Cut the major axes first, until the largest member's tile is small enough."""
    extents = list(fusion.tiling.sizes)
    size = max(space_of(member).size for member in fusion.tiling.axes)
    limit = min(TILE, max(TILE // 4, size // 2))
    floors = [([len(extents) - 1], _LEAST_ROW)]
    for x, axes in fusion.tiling.axes.items():
        floors.append(([at for at, axis in enumerate(axes) if axis in _read_across(x)], _LEAST_ACROSS))
    for kept in (floors, ()):  # they give way if the tile stays too large
        for at, whole in enumerate(fusion.tiling.sizes):
            if size > limit * 3 // 2:
                shares = [least / math.prod(extents[a] for a in axes) for axes, least in kept if at in axes]
                wanted = max(1, int(extents[at] * max([limit / size, *shares])))
                extent = min(extents[at], ceil_div(whole, ceil_div(whole, wanted)))  # all tiles alike
                size = size // extents[at] * extent
                extents[at] = extent
    return extents


def _read_across(x: Instruction) -> Sequence[int]:
    """A tile that is thin along these leaves many partial sums, or uses little of each cache line that it reads."""
    if x.op is ops.copy:
        return physical_order(x.operands[0].shape)[:1]
    return x.attrs["dimensions"] if x.op is ops.reduce else ()


class Tiles:
    """In the generated code, `i0` is the tile's slice along the tiling's axis 0, and `n0` is that slice's length."""

    def __init__(self, source: PySource, fusion: FusionBody) -> None:
        self.source = source
        self.tiling = fusion.tiling
        self.extents = _tile_extents(fusion)
        self.cut = [at for at, size in enumerate(fusion.tiling.sizes) if self.extents[at] < size]
        self.before: list[str] = []  # lines that run once, ahead of the tiles
        self._slots: dict[str, tuple[int, int]] = {}  # the scratch that a name holds: (offset, bytes)
        self._holders: Counter[tuple[int, int]] = Counter()
        self._free: list[tuple[int, int]] = []
        self._top = 0
        self._temporaries: dict[str, str] = {}  # each one's expression

    def slices(self, at: int) -> list[slice]:
        size = self.tiling.sizes[at]
        extent = self.extents[at]
        return [slice(start, min(start + extent, size)) for start in range(0, size, extent)]

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        """What is written inside runs once for each tile. Each worker makes its temporaries once for each size."""
        source = self.source
        if not self.cut:
            yield
            source.scratch_bytes = max(source.scratch_bytes, self._top)
            return
        name = source.fresh("tile")
        tiles = list(itertools.product(*map(self.slices, self.cut)))
        with source.block(f"def {name}(worker, number):"):
            source.line(f"[{', '.join(f'i{at}' for at in self.cut)}] = {source.refer(tiles, 'tiles')}[number]")
            first = len(source.lines)
            yield
            if self._temporaries:
                lengths = ", ".join(f"i{at}.stop - i{at}.start" for at in self.cut)
                call = f"{self._maker()}(worker * {self._top}, {lengths})"
                source.line(f"[{', '.join(self._temporaries)}] = {call}", at=first)
        for line in self.before:
            source.line(line)
        source.line(f"{source.refer(parallel, 'parallel')}({name}, {len(tiles)})")
        source.scratch_bytes = max(source.scratch_bytes, self._top * min(thread_count(), len(tiles)))

    def _maker(self) -> str:
        source = self.source
        name = self.source.fresh("temporaries")
        source.setup += [
            f"@{source.refer(functools.cache, 'cache')}",
            f"def {name}(start, {', '.join(f'n{at}' for at in self.cut)}):",
            *(f"    {temporary} = {expression}" for temporary, expression in self._temporaries.items()),
            f"    return [{', '.join(self._temporaries)}]",
        ]
        return name

    def cuts(self, x: Instruction) -> CutAxes:
        """For a reduce, those of its operand."""
        axes = self.tiling.axes.get(x)
        return {} if axes is None else {axes[at]: at for at in self.cut}

    def result_cuts(self, x: Instruction) -> CutAxes:
        if x.op is not ops.reduce:
            return self.cuts(x)
        targets = x.axis_maps()[0]
        return {target: at for axis, at in self.cuts(x).items() if (target := targets[axis]) is not None}

    def tile_of(self, whole: Val, cuts: CutAxes) -> Val:
        if whole.dims is None or not cuts:
            return whole
        parts = [f"i{cuts[axis]}" if axis in cuts and size > 1 else ":" for axis, size in enumerate(whole.dims)]
        return self.source.derive(whole, subscript(parts), whole.dims, static=False)

    # Scratch. A slot is free again once all who hold it have let go.

    def temporary(self, dtype: DType, dims: Sequence[int], order: Sequence[int], cuts: CutAxes) -> Val:
        """`dims` are the whole value's, here as in every `Val`."""
        source = self.source
        cuts = {axis: at for axis, at in cuts.items() if dims[axis] > 1}
        count = math.prod(self.extents[cuts[axis]] if axis in cuts else size for axis, size in enumerate(dims))
        nbytes = aligned_size(count * dtype.itemsize)
        slot = next((slot for slot in reversed(self._free) if slot[1] == nbytes), None)
        if slot is None:
            slot = (self._top, nbytes)
            self._top = self._top + nbytes
        else:
            self._free.remove(slot)
        if self.cut:
            sizes = ", ".join(f"n{cuts[axis]}" if axis in cuts else str(size) for axis, size in enumerate(dims))
            arguments = f"scratch, start + {slot[0]}, {source.dtype(dtype)}, [{sizes}], {tuple(order)}"
            name = source.fresh("t")
            self._temporaries[name] = f"{source.refer(_dense, 'dense')}({arguments})"
        else:
            name = source.let("t", source.over("scratch", slot[0], dtype, dims, order), static=True)
        self._slots[name] = slot
        return Val(name, dtype, tuple(dims), not self.cut)

    def note_view(self, view: Val, base: Val) -> None:
        if view.dims is not None and base.name in self._slots:
            self._slots[view.name] = self._slots[base.name]

    def hold(self, value: Val, count: int) -> None:
        if (slot := self._slots.get(value.name)) is not None:
            self._holders[slot] += count
            if not self._holders[slot] and slot not in self._free:
                self._free.append(slot)

    def is_last_use(self, value: Val, released: Sequence[Val]) -> bool:
        """Whether it is scratch that is free once `released` are, and they see that memory in no other way."""
        slot = self._slots.get(value.name)
        sharing = [other for other in released if self._slots.get(other.name) == slot]
        return slot is not None and sharing == [value] * self._holders[slot]


def _dense(memory: np.ndarray, offset: int, dtype: DType, dims: list[int], order: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(dims, dtype, memory, offset, [step * dtype.itemsize for step in dense_strides(dims, order)])
