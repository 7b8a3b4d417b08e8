"""How far along each axis a value is needed, where that is known only at run time.

In `where(iota < n, exp(x), 0).sum()`, the sum may stop at n, since only zeros follow. So the selection is needed only
that far, and so are the exponential and x. Sizes that vary are compiled as such masks over arrays of a fixed capacity,
and this lets their loops stop at the true size. What lies past an extent is never written, and may hold anything.

Needs start from the results and flow backwards. Round a loop they start from nothing, and grow until they settle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ...ir import ops
from ...ir.core.graph import CALLS, Computation, Instruction, leaves_in
from ...ir.program.program import Program
from ...ir.types.tuples import element_leaves
from .masks import Masks, Prefix, has_masks, longer
from .operand_needs import Need, Use, needs_for, whole

Needs = list[Need | None]  # for each leaf; None if it is not needed at all

_WORTH_STOPPING = 1 << 12  # elements, if the program's sizes do not vary
_MOST_ROUNDS = 6


def find_extents(program: Program) -> dict[Instruction, Need]:
    """For each op that may stop early, its `OperandNeeds.stops`."""
    if program.target.abilities.stops_at is None or not (program.size_parameters or has_masks(program)):
        return {}
    analysis = _analyzed(program, Masks(program), program.target.abilities.stops_at)
    return {x: need for x, need in analysis.found.items() if any(need)}


def real_parts(program: Program) -> dict[Instruction, Need]:
    """The part of each array on which the results depend. Unlike a need, it takes in the fillers that a sum skips."""
    return _analyzed(program, Masks(program, sees_fillers=False), lambda *_: False).of_results


def _analyzed(program: Program, masks: Masks, stops_at: Callable[[Instruction, int], bool]) -> _ExtentAnalysis:
    analysis = _ExtentAnalysis(program, masks, stops_at)
    parameters = program.entry.parameters
    needs: Needs = [whole(leaf) for leaf in program.entry.root.shape.leaves()]
    for leaf, sizes in enumerate(program.result_sizes if len(parameters) == len(leaves_in(parameters)) else ()):
        needs[leaf] = tuple([size and Prefix(parameters[size[0]], *size[1:]) for size in sizes])
    analysis.follow(program.entry, needs)
    return analysis


def _joined(first: Needs, second: Needs) -> Needs:
    return [b if a is None else a if b is None else tuple(map(longer, a, b)) for a, b in zip(first, second)]


class _ExtentAnalysis:
    def __init__(self, program: Program, masks: Masks, stops_at: Callable[[Instruction, int], bool]) -> None:
        self.found: dict[Instruction, Need] = {}
        self.of_results: dict[Instruction, Need] = {}
        self._masks = masks
        self._stops_at = stops_at
        self._least_size = 0 if program.size_parameters else _WORTH_STOPPING
        self._states: dict[Instruction, Needs] = {}  # by loop, as far as they have grown

    def follow(self, computation: Computation, of_root: Needs, fusion: Instruction | None = None) -> list[Needs]:
        """Gives those of its parameters."""
        needs = {computation.root: of_root}
        for x in reversed(computation):
            own = needs.setdefault(x, [None] * len(x.shape.leaves()))
            if not x.shape.is_tuple:
                self.of_results[x] = own[0] or ()
            for operand, need in zip(x.operands, self._of_operands(x, own, fusion or x)):
                needs[operand] = _joined(needs[operand], need) if operand in needs else need
        return [needs[x] for x in computation.parameters]

    def _of_operands(self, x: Instruction, own: Needs, step: Instruction) -> Sequence[Needs]:
        op = x.op
        if op is ops.get_tuple_element:
            needs: Needs = [None] * len(x.operands[0].shape.leaves())
            needs[element_leaves(x.operands[0].shape, x.attrs["index"])] = own
            return [needs]
        if op is ops.tuple_:
            return [own[element_leaves(x.shape, index)] for index in range(len(x.operands))]
        if op is ops.opt_barrier:
            return [own]
        if op is ops.fusion:
            return self.follow(x.regions[0], own, x)
        if op is ops.while_:
            return [self._round_a_loop(x, own)]
        if op is ops.conditional:
            return [[()], *(self.follow(branch, own)[0] for branch in x.regions)]
        if not x.has_effects and all(need is None for need in own):
            return [[None] * len(y.shape.leaves()) for y in x.operands]
        if any(y.shape.is_tuple for y in x.operands) or x.has(CALLS) or x.has_effects:
            return [[whole(leaf) for leaf in y.shape.leaves()] for y in x.operands]
        (need,) = functools.reduce(_joined, ([each] for each in own))
        assert need is not None
        use = Use(
            x,
            self._usable(need, x, step),
            self._masks,
            usable=lambda prefix: self._usable((prefix,), x, step)[0],
            stops_at=functools.partial(self._stops_at, x),
        )
        self.found[x], of_operands = needs_for(use)
        return [[need] for need in of_operands]

    def _round_a_loop(self, loop: Instruction, after: Needs) -> Needs:
        condition, body = loop.regions
        state: Needs = _joined(after, self._states.get(loop, after))
        for turn in range(_MOST_ROUNDS + 1):
            if turn == _MOST_ROUNDS:
                state = [whole(leaf) for leaf in loop.shape.leaves()]
            (tested,), (read,) = self.follow(condition, [()]), self.follow(body, state)
            grown: Needs = [need and self._usable(need, loop, loop) for need in _joined(_joined(state, tested), read)]
            if grown == state:
                break
            state = grown
        self._states[loop] = state
        return state

    def _usable(self, need: Need, x: Instruction, step: Instruction) -> Need:
        """Without the extents that are not yet known when this step runs, or that would not pay."""
        is_large = max(leaf.size for leaf in leaves_in([x, *x.operands])) >= self._least_size
        return tuple(
            [prefix if prefix and is_large and self._masks.is_known(prefix, step) else None for prefix in need]
        )
