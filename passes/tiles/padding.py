"""Tiles in a program whose sizes vary. Most of an array may be padding, so a tile that holds nothing else is skipped.

The loop hides from `buffers/extents.py` how much of each of its inputs is needed, so they are masked to say it.
"""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value, trace_before
from ...ir.types.dtypes import S32
from ..buffers.extents import real_parts
from ..buffers.masks import Masks, Prefix
from ..fusion.groups import behind_views
from .grids import only_before, times
from .regions import GraphFacts, TiledRegion


class PaddedParts:
    """Where the padding begins in the values of one computation. A value that is made later counts as having none."""

    def __init__(self, program: Program, computation: Computation) -> None:
        self._needs = real_parts(program) if program.size_parameters else {}
        self._masks = Masks(program) if self._needs else None
        self._state = computation.parameters[0] if computation.parameters else None
        holders = self._masks.sizes_in(computation) if self._masks else {}
        self._sizes = {size: x.attrs.get("index") for size, x in holders.items()}  # where each is in a region's state

    def _size(self, size: Instruction, trace: Trace) -> Value:
        if (index := self._sizes[size]) is None or self._state is None:
            return trace.wrap(size)
        return ops.get_tuple_element(trace.wrap(self._state), index=index)

    def _prefixes(self, x: Instruction) -> dict[int, Prefix]:
        return {axis: y for axis, y in enumerate(self._needs.get(x, ())) if y and y.size in self._sizes}

    def is_masked_by(self, select: Instruction) -> bool:
        """Whether its mask is `iota < n` alone."""
        masks, mask = self._masks, select.operands[0]
        is_plain = behind_views(mask).op is ops.compare
        return masks is not None and is_plain and any(map(masks.is_parameter, masks.prefixes(mask).values()))

    def ends(self, x: Instruction, trace: Trace) -> dict[int, Value]:
        """By axis."""
        return {
            axis: ops.add(times(self._size(size, trace), factor), np.array(offset, S32))
            for axis, (size, factor, offset) in self._prefixes(x).items()
        }

    def allows(self, region: TiledRegion) -> bool:
        """Whether it is known which tiles can be skipped."""
        needs = ((dict(enumerate(self._needs.get(x, ()))), cut) for x, cut in region.members if self._needs)
        padded = {at for need, cut in needs for at, axis in enumerate(cut) if axis is not None and need.get(axis)}
        return all(cut[at] in self._prefixes(x) for x, cut in region.outputs for at in padded)

    def lies_across(self, region: TiledRegion) -> bool:
        """Whether a tile has padding along an axis that is not cut, and so is smaller than its shape says."""
        return any(self._prefixes(x).keys() - cut for x, cut in region.outputs)

    def mask_inputs(self, region: TiledRegion, facts: GraphFacts) -> None:
        """But not the masks themselves, which must stay as they are to be recognized."""
        members = dict.fromkeys(x for x, _ in region.members)
        masked: dict[Instruction, Instruction] = {}
        for x in members:
            for y in x.operands:
                if y not in members and y not in masked and self._prefixes(y) and facts.source_sizes[y] > 1:
                    with trace_before(x) as trace:
                        masked[y] = trace.lift(only_before(trace.wrap(y), self.ends(y, trace)))
            x.set_operands([masked.get(y, y) for y in x.operands])
        if masked:
            facts.refresh()
