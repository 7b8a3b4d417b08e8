"""Removing what is computed twice (CSE) and what is never used (DCE). Ops with effects are left as they are."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.program.cse_keys import cse_key
from ...ir.program.program import Program


def cse(program: Program) -> bool:
    return _merge_twins(program, lambda x: x.op is not ops.parameter and not x.has_effects)


def merge_views(program: Program) -> bool:
    """Make one of each view that was copied into several fusions."""
    return _merge_twins(program, lambda x: x.has(Trait.VIEW))


def _merge_twins(program: Program, may_merge: Callable[[Instruction], bool]) -> bool:
    changed = False
    for computation in program.entry.array_regions():
        first: dict[Hashable, Instruction] = {}
        keyed: set[Instruction] = set()
        for instruction in filter(may_merge, computation):
            operands = instruction.operands
            if instruction.op.commutative and all(x.shape.dtype == operands[0].shape.dtype for x in operands):
                operands = sorted(operands, key=id)
            inputs = *operands, *instruction.annotations.items()
            if instruction.op.region_attrs:  # to read its regions takes long, and it seldom has a rival
                rival = first.setdefault((instruction.op, *inputs), instruction)
                if rival is instruction:
                    continue
                if rival not in keyed:
                    keyed.add(rival)
                    first[cse_key(rival), *inputs] = rival
            twin = first.setdefault((cse_key(instruction), *inputs), instruction)
            if twin is not instruction:
                instruction.replace_with(twin)
                instruction.erase()
                changed = True
    return changed


def dce(program: Program) -> bool:
    changed = False
    for computation in program.entry.array_regions():
        for x in reversed(computation):
            if not (x.uses or x is computation.root or x.op is ops.parameter or x.has_effects):
                x.erase()
                changed = True
    return changed
