"""Fusion: group instructions that can run together, a tile at a time, with what lies between them kept in cache.

One walk goes from the results up. A producer joins the earliest group that uses it, if tiles of that group would
still fit in cache; if later groups use it too, it becomes one more output. A group runs where its last member stood,
so no cycle can form. Views are copied into every group that reads them.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.module import Module
from ...ir.plan.tiling import VIEWS, Tiling, is_indexed, is_tileable, is_view, space_of
from ...ir.program.trace import add_parameter
from ...ir.types.dtypes import KIND
from ...ir.types.shape import Shape, physical_order
from ..buffers import contiguous_offset

ROW_LIMIT = 1 << 16  # elements of one member that the smallest tile may hold
MAX_MEMBERS = 100  # native code follows a fusion by recursion
MAX_VIEWS = 8  # in a row; after them comes a buffer, or each reader of a long chain would copy all of it
NEVER = math.inf

_UPDATES = frozenset({"dynamic-update-slice", "scatter"})  # they write in place, so they come last in a group
_IN_MEMORY = (ops.parameter, ops.get_tuple_element, ops.constant)
_SHIFTS = frozenset({"slice", "reverse", "dynamic-slice"})
_PICKED = frozenset({"copy", "gather", "pad", "concatenate"})
_CONFLICT = Instruction(ops.parameter, (), {}, Shape("pred"))  # for `through`: read at several indices

AxisMap = dict[int, int]  # a group's axis, and the axis of a value that runs along it


class _Demand(NamedTuple):
    """How a group reads a value."""

    axes: AxisMap
    through: Instruction | None = None  # the member that picks its indices, if it is read at no tile's own


class _Group:
    def __init__(self, anchor: Instruction, position: int, tileable: bool) -> None:
        space = space_of(anchor)
        self.position, self.anchor = position, anchor
        self.sizes = {axis: space.dims[axis] for axis in physical_order(space)[::-1]} if tileable else {}
        self.members: dict[Instruction, AxisMap | None] = {}
        self.outputs: list[Instruction] = []
        self.read: set[Instruction] = set()
        self.first_use = NEVER
        self.largest, self.minor = space.size, next(reversed(self.sizes), None)  # of the largest member
        self.updated: Instruction | None = None  # what it may write in place, and so must not read meanwhile
        if anchor.op.name in _UPDATES:
            self.largest, self.updated = 1, _source(anchor.operands[0])

    def writes_over(self, view: Instruction) -> bool:
        """Whether this is a second view of what the group updates in place."""
        return self.updated is not None and self.updated is _source(view) and view is not self.anchor.operands[0]

    def fits(self, axes: set[int], largest: int, minor: int | None) -> bool:
        """Whether tiles along `axes` alone stay in cache. Narrow columns do not count: they waste cache lines."""
        rows = math.prod(self.sizes[axis] for axis in axes - {minor})
        return largest <= ROW_LIMIT * rows and (rows >= 4 or largest <= ROW_LIMIT)


def fuse(module: Module, by_index: bool = False) -> bool:
    """With `by_index`, for a back end that can compute any element alone, pads, gathers and the like fuse too."""
    changed = False
    read_only = set() if module._donated else set(module._entry.parameters)
    for computation in module._entry.programs():
        if all(x.shape.is_static for x in computation):
            changed |= _Fuser(computation, by_index, read_only).run()
    return changed


class _Fuser:
    def __init__(self, computation: Computation, by_index: bool, read_only: set[Instruction]) -> None:
        self.computation, self.by_index, self.read_only = computation, by_index, read_only
        self.positions = {instruction: position for position, instruction in enumerate(computation)}
        self.demands: dict[Instruction, dict[_Group, _Demand]] = {x: {} for x in self.positions}
        self.stored_by: dict[Instruction, float] = {computation.root: len(self.positions)}  # the first to need a buffer
        self.groups: dict[_Group, None] = {}
        self.views_in_a_row: dict[Instruction, int] = {}
        for x in self.positions:
            if x.op.name in VIEWS and x.operands:
                self.views_in_a_row[x] = self.views_in_a_row.get(x.operands[0], 0) % MAX_VIEWS + 1

    def run(self) -> bool:
        for instruction in reversed(self.computation):
            self._place(instruction)
        fused = [group for group in self.groups if len(group.members) > 1]
        for group in sorted(fused, key=lambda group: -group.position):
            self._build(group)
        for instruction in reversed(self.computation) if fused else ():
            if self.demands.get(instruction) and not instruction.uses:
                instruction.erase_if_dead()
        return bool(fused)

    def _place(self, x: Instruction) -> None:
        demands, position = self.demands[x], self.positions[x]
        if not self._fusible(x):
            if len(demands) > 1 and not x.shape.is_tuple and x.shape.size > ROW_LIMIT:
                self._merge_readers(x)
            for operand in x.operands:
                self._store(operand, position)
        elif is_view(x):
            for group, demand in demands.items():
                too_long = len(group.members) >= 3 * MAX_MEMBERS // 2 or self.views_in_a_row.get(x) == MAX_VIEWS
                if too_long or group.writes_over(x):
                    self._store(x, group.position)
                else:
                    self._add(group, x, demand)
            if x in self.stored_by or not demands:
                if x.op is ops.bitcast or contiguous_offset(x) is not None:  # it needs no buffer of its own
                    self._store(x.operands[0], position)
                elif x.op is not ops.constant:
                    self._start(x)
        else:
            if len(demands) > 1:
                self._merge_readers(x)
            if not (demands and self._join(min(demands, key=lambda group: group.position), x)):
                self._start(x)

    def _fusible(self, x: Instruction) -> bool:
        for shape in (x.shape, *[operand.shape for operand in x.operands]):
            if shape.is_tuple or KIND[shape.dtype] == "o" or 0 in shape.dims:
                return False
            if self.by_index and KIND[shape.dtype] == "c":
                return False
        if x.op is ops.slice_ and x.operands[0].op in _IN_MEMORY and contiguous_offset(x) is not None:
            return False  # a mere offset, so fusions that differ in no more can share their code
        if is_tileable(x) or (x.op is ops.concatenate and len(x.operands) <= (16 if self.by_index else 64)):
            return True
        return self.by_index and is_indexed(x)

    def _store(self, x: Instruction, position: float) -> None:
        self.stored_by[x] = min(self.stored_by.get(x, NEVER), position)

    def _first_use(self, x: Instruction, beside: _Group | None) -> float:
        readers = (group.position for group in self.demands[x] if group is not beside)
        return min(self.stored_by.get(x, NEVER), min(readers, default=NEVER))

    def _start(self, x: Instruction) -> None:
        group = _Group(x, self.positions[x], is_tileable(x) or (self.by_index and x.op.name not in _UPDATES))
        self.groups[group] = None
        group.outputs.append(x)
        group.first_use = self._first_use(x, None)
        if group.updated in self.read_only:
            group.updated = None
        self._add(group, x, _Demand({axis: axis for axis in group.sizes}))

    def _join(self, group: _Group, x: Instruction) -> bool:
        demand, later = self.demands[x][group], self._first_use(x, group)
        if later <= group.position or len(group.members) >= MAX_MEMBERS or x.op.name in _UPDATES:
            return False
        if group.anchor.op.name in _UPDATES and (later < NEVER or group.updated in [*map(_source, x.operands)]):
            return False
        if demand.through is not None:
            if demand.through is _CONFLICT or later < NEVER or not (x.op.elementwise or x.op.name in _PICKED):
                return False
            self._add(group, x, demand)
            return True
        axes, space = demand.axes, space_of(x)
        if x.op is ops.reduce:
            kept = [axis for axis in range(space.rank) if axis not in x.attrs["dimensions"]]
            axes = {ours: kept[axis] for ours, axis in axes.items()}
        if not (self.by_index or is_tileable(x)):
            axes = {}
        shared, largest, minor = axes.keys() & group.sizes.keys(), group.largest, group.minor
        if space.size > largest:
            largest, minor = space.size, next((a for a in shared if axes[a] == physical_order(space)[0]), None)
        if len(shared) < len(group.sizes) or largest > group.largest or not shared:
            if not group.fits(shared, largest, minor):
                return False
            group.sizes = {axis: size for axis, size in group.sizes.items() if axis in shared}
            group.largest, group.minor = largest, minor
        if later < NEVER:
            group.outputs.append(x)
            group.first_use = min(group.first_use, later)
        self._add(group, x, _Demand(axes))
        return True

    def _add(self, group: _Group, x: Instruction, demand: _Demand) -> None:
        """Make `x` a member, and pass the demand on to its operands."""
        group.members[x] = demand.axes if demand.through is None else None
        for slot, operand in enumerate(x.operands):
            passed = self._operand_demand(x, slot, demand)
            earlier = self.demands[operand].get(group)
            self.demands[operand][group] = passed if earlier is None else _both(earlier, passed)
            group.read.add(operand)

    def _operand_demand(self, x: Instruction, slot: int, demand: _Demand) -> _Demand:
        op, operand = x.op, x.operands[slot]
        if not operand.shape.dims and x.shape.dims:
            return _Demand({}, demand.through and _CONFLICT)
        if op.elementwise or op in (ops.copy, ops.bitcast_convert):
            return demand
        if op is ops.reduce:
            return demand if slot == 0 else _Demand({})
        if op is ops.concatenate and not self.by_index:
            return _Demand({})
        if not is_view(x):
            return _Demand({}, x if _read_once(x, slot) and demand.through is not _CONFLICT else _CONFLICT)
        if demand.through is not None:  # behind a broadcast, an element would be computed many times
            if demand.through is _CONFLICT or x.shape.size > operand.shape.size:
                return _Demand({}, _CONFLICT)
            return _Demand({}, x if op.name in _SHIFTS else demand.through)
        moved = x.attrs["dimensions"] if op is ops.reverse else ()
        sources = {
            axis: source
            for source, axis in enumerate(x.axis_maps()[slot])
            if axis is not None and operand.shape.dims[source] == x.shape.dims[axis] and axis not in moved
        }
        return _Demand({ours: sources[axis] for ours, axis in demand.axes.items() if axis in sources})

    def _merge_readers(self, x: Instruction) -> None:
        """Join groups that loop over all of `x` alike, so that it is read once."""
        demands, rank = self.demands[x], len(physical_order(x.shape))
        alike = [
            group
            for group, demand in demands.items()
            if group.largest == x.shape.size
            and len(group.sizes.keys() & demand.axes.keys()) == len(group.sizes) == rank > 0
        ]
        alike.sort(key=lambda group: group.position)
        for early, late in itertools.pairwise(alike):
            if early.first_use > late.position and len(early.members) + len(late.members) <= MAX_MEMBERS:
                ours = {axis: name for name, axis in demands[late].axes.items() if name in late.sizes}
                self._absorb(late, early, {name: ours[demands[early].axes[name]] for name in early.sizes})

    def _absorb(self, late: _Group, early: _Group, names: dict[int, int]) -> None:
        def renamed(axes: AxisMap) -> AxisMap:
            return {names[name]: axis for name, axis in axes.items() if name in names}

        for member, axes in early.members.items():
            late.members.setdefault(member, None if axes is None else renamed(axes))
        for value in early.read:
            demands = self.demands[value]
            demand = demands.pop(early)
            demand = demand._replace(axes=renamed(demand.axes))
            demands[late] = _both(demands[late], demand) if late in demands else demand
        late.read |= early.read
        late.outputs += early.outputs
        late.first_use = min(late.first_use, early.first_use)
        del self.groups[early]

    def _build(self, group: _Group) -> None:
        """Put a fusion where the group's last member stands. Later groups have been built already."""
        body, anchor = Computation("fused"), group.anchor
        inside: dict[Instruction, Instruction] = {}
        inputs: list[Instruction] = []
        tiled: dict[Instruction, tuple[int, ...]] = {}
        for member in sorted(group.members, key=self.positions.__getitem__):
            for operand in member.operands:
                if operand not in inside:
                    inside[operand] = add_parameter(body, operand.shape, operand.location)
                    inputs.append(operand)
            twin = inside[member] = body.insert(member.clone([inside[operand] for operand in member.operands]))
            axes = group.members[member]
            reads_a_tile = any(x in tiled for x in twin.operands[:1])
            of_inputs = is_view(member) and member not in group.outputs and not reads_a_tile
            if axes is not None and not of_inputs:
                tiled[twin] = tuple(axes[name] for name in group.sizes)
        body.tiling = Tiling(tuple(group.sizes.values()), tiled)
        outputs = sorted(group.outputs, key=self.positions.__getitem__)
        body.root = inside[outputs[0]]
        if len(outputs) > 1:
            shape = Shape.tuple_of(output.shape for output in outputs)
            body.root = body.insert(Instruction(ops.tuple_, [inside[x] for x in outputs], {}, shape, anchor.location))
        fusion = Instruction(ops.fusion, inputs, {"calls": body, "kind": "kLoop"}, body.root.shape, anchor.location)
        self.computation.insert(fusion, anchor)
        for index, output in enumerate(outputs):
            value = fusion
            if len(outputs) > 1:
                value = Instruction(ops.get_tuple_element, [fusion], {"index": index}, output.shape, output.location)
                self.computation.insert(value, anchor)
            output.replace_with(value)
        for output in reversed(outputs):
            output.erase_if_dead()


def _read_once(x: Instruction, slot: int) -> bool:
    """Whether an op that picks its own indices reads each element of this operand once at most."""
    if x.op is ops.reduce_window:
        return all(size <= stride for size, stride in zip(x.attrs["window_size"], x.attrs["window_stride"]))
    if x.op is ops.concatenate:
        return x.operands.count(x.operands[slot]) == 1
    return slot == {"pad": 0, "dynamic-update-slice": 1, "scatter": 2, "gather": 1}.get(x.op.name)


def _source(x: Instruction) -> Instruction:
    """The value behind any views."""
    for _ in range(MAX_MEMBERS):
        if not (x.operands and x.op.name in VIEWS):
            break
        x = x.operands[0]
    return x


def _both(a: _Demand, b: _Demand) -> _Demand:
    if a.through is not b.through:
        return _Demand({}, _CONFLICT)
    return a if a.axes == b.axes else _Demand(dict(a.axes.items() & b.axes.items()), a.through)
