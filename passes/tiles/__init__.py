"""Tiling across steps: several ops, or a whole loop, run on one part of their arrays before the next part begins.

A fusion does that for ops that a loop nest can compute. Here it is done in the graph, for any op, by writing a loop
over the tiles. Later passes treat its body like any other, and threads share its trips, since they are independent.
"""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation
from ...ir.program.program import Program
from .batched_loops import tile_batched_loop
from .products import tile_products


def tile(program: Program) -> bool:
    return _tile_within(program, program.entry)


def _tile_within(program: Program, computation: Computation) -> bool:
    if not all(x.shape.is_static for x in computation):
        return False
    callers = [x for x in computation if x.has(CONTROL_FLOW)]
    changed = tile_products(program, computation)
    for x in callers:
        if x.parent is None:  # it has gone into an earlier loop's tiles
            continue
        if x.op is ops.while_ and tile_batched_loop(program, x):
            changed = True
        else:
            changed |= any([_tile_within(program, region) for region in x.regions])
    return changed
