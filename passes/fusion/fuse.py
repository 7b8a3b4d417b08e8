"""Fusion: group instructions that can run together, a tile at a time, with what lies between them kept in cache.

One walk goes from the results up. A producer joins the earliest group that uses it, if tiles of that group would
still fit in cache; if later groups use it too, it becomes one more output. A group runs where its last member stood,
so no cycle can form. Views are copied into every group that reads them.

Take `e = exp(x); y = e / broadcast(e.sum(1))` on f32[500,64]. The quotient starts a group that can be cut along both
axes. The broadcast is a view, and passes on a demand for axis 0 alone. So the sum joins only if the group gives up
axis 1, which it does, since a row fits in cache. Both readers of `e` are now in the group, and it joins too.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from types import MappingProxyType

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, constant_behind, walk
from ...ir.core.traits import Trait
from ...ir.plan.target import Abilities
from ...ir.plan.tiling import Tiling, contiguous_offset, is_view
from ...ir.program.program import Program
from ...ir.types.dtypes import KIND
from ...ir.types.shape import physical_order
from .building import build_fusion
from .early_reads import read_before_updates
from .groups import (
    MAX_MEMBERS,
    NEVER,
    TILE_LIMIT,
    WHOLE,
    Group,
    Repeatedly,
    TiledAxes,
    TileDemand,
    behind_views,
    size_of,
)
from .product_windows import fuse_windows
from .recomputing import WORTH_RECOMPUTING, can_recompute

_MAX_WITH_VIEWS = 3 * MAX_MEMBERS // 2  # a full group still takes the views that its members read
_MAX_VIEWS_IN_A_ROW = 8  # after them comes a buffer, or each reader of a long chain would copy all of it
_ON_INDICES = (ops.compare, ops.select, ops.add, ops.subtract, ops.minimum, ops.maximum, ops.clamp)
_READ_MASKS = (ops.broadcast, ops.reduce)
_MOST_ON_INDICES = 12  # ops, with their constants


FusionBounds = Mapping[Instruction, Instruction]  # two of its keys may be fused only if they map to one value


def written_bounds(program: Program) -> FusionBounds:
    """Those that keep to the fusions that a program has. They are empty if it has none."""
    outer = list(walk(program.entry, CONTROL_FLOW))
    fused = {x: fusion for fusion in outer if fusion.op is ops.fusion for x in walk(fusion.regions[0])}
    return fused and {x: x for x in outer} | fused


def fuse(program: Program, bounds: FusionBounds = MappingProxyType({})) -> bool:
    read_only = set() if program.donated else set(program.entry.parameters)
    abilities = program.target.abilities
    unpadded = {x for x, sizes in zip(program.entry.parameters, program.dense_sizes) if sizes}
    program.tilings = {}
    reordered = False
    for computation in program.entry.array_regions():
        if all(x.shape.is_static for x in computation):
            reordered |= bool(program.size_parameters) and _copy_masks(computation)
            early_reads, moved = read_before_updates(computation)
            reordered |= moved
            program.tilings |= fuse_windows(computation, abilities, early_reads)
            program.tilings |= _Fuser(computation, abilities, read_only, early_reads, bounds, unpadded).run()
    return reordered or bool(program.tilings)


def _copy_masks(computation: Computation) -> bool:
    """Each reader gets its own `where(iota < n, x, c)`, which costs less to compute than to store."""

    def is_mask(x: Instruction) -> bool:
        x = behind_views(x)
        return x.op is ops.compare and x.operands[0].op is ops.iota and behind_views(x.operands[1]).shape.size == 1

    changed = False
    for x in reversed(computation):
        if is_mask(x) or (x.op is ops.select and is_mask(x.operands[0]) and constant_behind(x.operands[2])):
            for user in [user for user in x.users if user.op.elementwise or user.op in _READ_MASKS][1:]:
                copy = computation.insert(x.clone(x.operands), user)
                user.set_operands([copy if y is x else y for y in user.operands])
                changed = True
    return changed


def _may_be_picked(x: Instruction, picker: Instruction | Repeatedly) -> bool:
    if isinstance(picker, Repeatedly):
        return _only_picks_rows(x) or (picker is Repeatedly.PICKED and _adjusts_indices(x))
    if x.op is ops.copy and picker.op is ops.scatter:  # it is there to spare the scatter its strides
        return False
    return x.op.elementwise or x.has(Trait.MOVES)


def _adjusts_indices(x: Instruction) -> bool:
    """Whether it takes a few quick ops from one array of integers, as `where(i < 0, i + n, i)` does."""
    cone = [x]
    sources = set()
    for y in cone:
        is_quick = y.op in _ON_INDICES or (y.op is ops.convert and not y.operands[0].op.elementwise)
        if is_quick and KIND[y.operands[-1].shape.dtype] in "iu" and len(cone) < _MOST_ON_INDICES:
            cone += [operand for operand in dict.fromkeys(y.operands) if operand not in cone]
        elif behind_views(y).shape.size > 1:
            sources.add(y)
    return len(sources) <= 1 and x not in sources


def _only_picks_rows(x: Instruction) -> bool:
    """A roll along a major axis, which costs one test for each row wherever it is read."""
    if x.op is not ops.concatenate or len(x.operands) > 2 or not all(y.op is ops.slice_ for y in x.operands):
        return False
    return x.attrs["dimension"] not in physical_order(x.shape)[:1]


class _Fuser:
    def __init__(
        self,
        computation: Computation,
        abilities: Abilities,
        read_only: set[Instruction],
        early_reads: dict[Instruction, Instruction],
        bounds: FusionBounds,
        unpadded: set[Instruction],
    ) -> None:
        self.unpadded = unpadded  # arguments that need no padding, unless a part of one is read as an array
        self.bounds = bounds
        self.computation = computation
        self.abilities = abilities
        self.read_only = read_only
        self.positions = {instruction: position for position, instruction in enumerate(computation)}
        # The position that a read must come before, since what it reads is overwritten there.
        self.deadlines = {read: self.positions[update] for read, update in early_reads.items()}
        self.demands: dict[Instruction, dict[Group, TileDemand]] = {x: {} for x in self.positions}
        # For each value, the first position at which something needs it in a buffer.
        self.stored_by: dict[Instruction, float] = {computation.root: len(self.positions)}
        self.groups: dict[Group, None] = {}
        self.views_in_a_row: dict[Instruction, int] = {}
        for x in self.positions:
            if x.has(Trait.VIEW) and x.operands:
                count = self.views_in_a_row.get(x.operands[0], 0) % _MAX_VIEWS_IN_A_ROW + 1
                grows = x.op is ops.broadcast and x.shape.size > x.operands[0].shape.size  # it would be a large buffer
                self.views_in_a_row[x] = min(count, _MAX_VIEWS_IN_A_ROW - grows)

    def run(self) -> dict[Instruction, Tiling]:
        for x in reversed(self.computation):
            if not self._is_fusible(x):
                self._place_alone(x)
            elif is_view(x):
                self._place_view(x)
            else:
                self._place_producer(x)
        fused = sorted((group for group in self.groups if self._is_fusion(group)), key=lambda group: -group.position)
        tilings = dict(build_fusion(group, self.positions) for group in fused)
        for x in reversed(self.computation) if fused else ():
            if self.demands.get(x) and not x.uses:  # a view that every reader has copied
                x.erase_if_dead()
        return tilings

    def _is_fusion(self, group: Group) -> bool:
        """A slice that must be a copy is a fusion even by itself, or the planner would make it an offset."""
        return len(group.members) > 1 or self._is_copied_slice(group.anchor)

    def _is_copied_slice(self, x: Instruction) -> bool:
        return x.op is ops.slice_ and x in self.deadlines

    def _is_fusible(self, x: Instruction) -> bool:
        for shape in (x.shape, *[operand.shape for operand in x.operands]):
            if shape.is_tuple or KIND[shape.dtype] == "o" or 0 in shape.dims:
                return False
        is_offset = contiguous_offset(x) is not None and not self._is_copied_slice(x)
        if is_offset and x.operands[0].has(Trait.NAMES_MEMORY) and x.operands[0] not in self.unpadded:
            return False  # so that fusions that differ in no more than that can share their code
        return self.abilities.fuses(x)

    def _place_alone(self, x: Instruction) -> None:
        if len(self.demands[x]) > 1 and not x.shape.is_tuple and x.shape.size > TILE_LIMIT:
            self._merge_readers(x)
        for operand in x.operands:
            self._store(operand, self.positions[x])

    def _place_view(self, x: Instruction) -> None:
        ends_a_chain = self.views_in_a_row.get(x) == _MAX_VIEWS_IN_A_ROW
        for group, demand in self.demands[x].items():
            is_full = group.size >= _MAX_WITH_VIEWS
            if ends_a_chain or is_full or group.writes_over(x) or self._comes_too_late(group, x):
                self._store(x, group.position)
            else:
                self._add(group, x, demand)
        if x in self.stored_by or not self.demands[x]:
            names_memory = x.op is ops.bitcast or contiguous_offset(x) is not None
            if names_memory and not self._is_copied_slice(x):
                self._store(x.operands[0], self.positions[x])
            elif x.op is not ops.constant:
                self._start_group(x)

    def _place_producer(self, x: Instruction) -> None:
        if len(self.demands[x]) > 1:
            self._merge_readers(x)
        earliest = min(self.demands[x], key=lambda group: group.position, default=None)
        if self._is_recomputed(x, earliest):
            for group, demand in self.demands[x].items():
                self._add(group, x, demand)
        elif earliest is None or not self._join(earliest, x):
            self._start_group(x)

    def _is_recomputed(self, x: Instruction, earliest: Group | None) -> bool:
        """By each of its readers, if they all loop over it element by element."""
        demands = self.demands[x]
        if len(demands) < 2 or x in self.stored_by or x.shape.nbytes < WORTH_RECOMPUTING or self.bounds:
            return False

        def is_stored(y: Instruction) -> bool:
            return y in self.stored_by or not self._is_fusible(y)

        def may_take(group: Group, demand: TileDemand) -> bool:
            in_step = demand.picker is None and demand.axes.keys() >= group.sizes.keys()
            has_room = group.size < MAX_MEMBERS and group.largest == x.shape.size
            return in_step and has_room and not (group.anchor.has(Trait.UPDATES) or self._comes_too_late(group, x))

        later = (group for group in demands if group is not earliest)
        may_all_take = all(itertools.starmap(may_take, demands.items()))
        return may_all_take and all(can_recompute(group, x, self.abilities, is_stored) for group in later)

    def _may_meet(self, group: Group, x: Instruction) -> bool:
        if x not in self.bounds:
            return True
        bound = self.bounds[x]
        return all(self.bounds.get(member, bound) is bound for member in group.members if not is_view(member))

    def _comes_too_late(self, group: Group, x: Instruction) -> bool:
        return group.position > self.deadlines.get(x, NEVER)

    def _store(self, x: Instruction, position: float) -> None:
        self.stored_by[x] = min(self.stored_by.get(x, NEVER), position)

    def _first_use(self, x: Instruction, outside: Group | None) -> float:
        readers = (group.position for group in self.demands[x] if group is not outside)
        return min(self.stored_by.get(x, NEVER), min(readers, default=NEVER))

    def _start_group(self, x: Instruction) -> None:
        group = Group(x, self.positions[x], is_cut=self.abilities.cuts(x) and not x.has(Trait.UPDATES))
        self.groups[group] = None
        group.outputs.append(x)
        group.first_use = self._first_use(x, outside=None)
        if group.updated in self.read_only:  # it will be copied first
            group.updated = None
        self._add(group, x, TileDemand({axis: axis for axis in group.sizes}))

    def _join(self, group: Group, x: Instruction) -> bool:
        """Make a producer a member, if it may be one."""
        demand = self.demands[x][group]
        other_use = self._first_use(x, outside=group)
        is_output = other_use < NEVER
        if other_use <= group.position or group.size >= MAX_MEMBERS or x.has(Trait.UPDATES):
            return False
        if self._comes_too_late(group, x) or not self._may_meet(group, x):
            return False
        # An update writes in place: it has one output, and nothing in it reads what it writes.
        if group.anchor.has(Trait.UPDATES) and (is_output or group.updated in [*map(behind_views, x.operands)]):
            return False
        if demand.picker is not None:  # only some elements of it are computed, one at a time
            if is_output or not _may_be_picked(x, demand.picker):
                return False
            self._add(group, x, demand)
            return True
        axes = self._axes_of_space(x, demand.axes)
        if not group.narrow_for(x, axes):
            return False
        if is_output:
            group.outputs.append(x)
            group.first_use = min(group.first_use, other_use)
        self._add(group, x, TileDemand(axes))
        return True

    def _axes_of_space(self, x: Instruction, axes: TiledAxes) -> TiledAxes:
        """Axes of the value of `x`, as those of the array that it loops over."""
        if not self.abilities.cuts(x):
            return {}
        if x.op is ops.reduce:
            return {ours: x.index_maps()[0].along.index(axis) for ours, axis in axes.items()}
        return axes

    def _add(self, group: Group, x: Instruction, demand: TileDemand) -> None:
        """Make `x` a member, and pass the demand on to its operands."""
        group.size += size_of(x)
        group.members[x] = demand.axes if demand.picker is None else None
        group.deadline = min(group.deadline, self.deadlines.get(x, NEVER))
        is_cut = self.abilities.cuts(x)
        for slot, operand in enumerate(x.operands):
            self._demand(group, operand, demand.on_operand(x, slot) if is_cut else WHOLE)
            group.read.add(operand)

    def _demand(self, group: Group, x: Instruction, demand: TileDemand) -> None:
        earlier = self.demands[x].get(group)
        self.demands[x][group] = demand if earlier is None else earlier.combined(demand)

    def _merge_readers(self, x: Instruction) -> None:
        """Join groups that loop over all of `x` alike, so that it is read once."""
        demands = self.demands[x]
        rank = len(physical_order(x.shape))
        alike = [
            group
            for group, demand in demands.items()
            if group.largest == x.shape.size
            and len(group.sizes.keys() & demand.axes.keys()) == len(group.sizes) == rank > 0
        ]
        alike.sort(key=lambda group: group.position)
        for early, late in itertools.pairwise(alike):
            may_wait = min(early.first_use, early.deadline) > late.position
            are_apart = all(map(is_view, early.members.keys() & late.members.keys()))  # or both recompute a value
            has_room = early.size + late.size <= MAX_MEMBERS
            if may_wait and are_apart and has_room and self._may_meet(late, early.anchor):
                late_names = {axis: name for name, axis in demands[late].axes.items() if name in late.sizes}
                self._absorb(late, early, {name: late_names[demands[early].axes[name]] for name in early.sizes})

    def _absorb(self, late: Group, early: Group, names: dict[int, int]) -> None:
        """`names` gives the late group's name for each axis of the early one."""

        def renamed(axes: TiledAxes) -> TiledAxes:
            return {names[name]: axis for name, axis in axes.items() if name in names}

        late.size += sum(size_of(x) for x in early.members if x not in late.members)
        for member, axes in early.members.items():
            late.members.setdefault(member, None if axes is None else renamed(axes))
        for value in early.read:
            demand = self.demands[value].pop(early)
            self._demand(late, value, demand._replace(axes=renamed(demand.axes)))
        late.read |= early.read
        late.outputs += early.outputs
        late.first_use = min(late.first_use, early.first_use)
        late.deadline = min(late.deadline, early.deadline)
        del self.groups[early]
