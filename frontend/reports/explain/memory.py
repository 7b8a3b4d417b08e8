"""The arrays that a program holds if it runs as it is written, in that order, and which of them are live at its peak.

It follows XLA's habits: tuples and bitcasts take no memory, and loops, updates and elementwise ops work in place.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ....ir import ops
from ....ir.core.graph import Computation, Instruction
from ....ir.core.traits import Trait
from ....ir.ops.opaque import written_attribute
from ....ir.program.program import Program
from ....ir.types.layout import storage_of
from ....ir.types.shape import Shape
from ....ir.types.tuples import element_leaves, leaf_paths
from .findings import Allocation
from .given import calls_on_arrays
from .usage import Life, Usage, usage_of

_ALIAS = re.compile(r"\{([0-9, ]*)\}: \(([0-9]+), \{\}\)")  # a result's path, and the operand whose memory it takes


@dataclass(eq=False)
class LiveArray:
    maker: Instruction
    shape: Shape
    first: int
    last: int
    is_new: bool = True  # memory that the call itself must find: no argument, no constant, and not another's
    is_read_backward: bool = False


class MemoryUse:
    def __init__(self, program: Program) -> None:
        self._arrays: list[LiveArray] = []
        self._time = 0
        self._overwrites: list[tuple[int, Shape, list[LiveArray]]] = []  # when, with what, and which may be overwritten
        self._hidden: set[LiveArray] = set()  # a loop's next state, or a later branch's result, in another's memory
        arguments = [self._new(x, is_new=False) for x in program.entry.parameters]
        results = self._walk(program.entry, arguments)
        self._step(results)
        leaves = list(itertools.chain.from_iterable(arguments))
        self._donate([leaves[at] for at in sorted(program.donated)], results)
        self._overwrite()
        if "mm_memory_report" in program.marks:  # its parameters are operands that the report did not list
            self._hidden.update(leaves)
        self.arrays = [x for x in self._arrays if x not in self._hidden and x.shape.is_static]

    def usage(self) -> Usage:
        """In the device's main memory."""
        arrays = [x for x in self.arrays if x.is_new and not storage_of(x.shape.layout).memory_space]
        return usage_of([Life(x.first, x.last, allocation(x.maker, x.shape), x.is_read_backward) for x in arrays])

    def _new(self, x: Instruction, is_new: bool = True, taken: Sequence[LiveArray | None] = ()) -> list[LiveArray]:
        """An array for each leaf of its result, but for those that are `taken` over from operands."""
        arrays = []
        for leaf, old in itertools.zip_longest(x.shape.leaves(), taken):
            if old is None:
                self._arrays.append(LiveArray(x, leaf, self._time, self._time, is_new))
            arrays.append(old or self._arrays[-1])
        return arrays

    def _step(self, used: Iterable[LiveArray]) -> None:
        self._time += 1
        for array in used:
            array.last = self._time

    def _walk(self, computation: Computation, arguments: Sequence[list[LiveArray]]) -> list[LiveArray]:
        values = dict(zip(computation.parameters, arguments))
        for x in computation:
            if x not in values:
                values[x] = self._value(x, [values[operand] for operand in x.operands])
        return values[computation.root]

    def _value(self, x: Instruction, operands: list[list[LiveArray]]) -> list[LiveArray]:
        opcode = x.opcode
        if x.op is ops.get_tuple_element:
            return operands[0][element_leaves(x.operands[0].shape, x.attrs["index"])]
        read = list(itertools.chain.from_iterable(operands))
        if opcode in ("tuple", "bitcast", "opt-barrier") and len(read) == len(x.shape.leaves()):
            return read
        if opcode in ("constant", "parameter"):
            return self._new(x, is_new=False)
        self._step(read)
        for array in read if x.location.is_backward else ():
            array.is_read_backward = True
        if x.has(Trait.CONTROL_FLOW):
            return self._control_flow(x, operands)
        made = self._new(x, taken=_taken_over(x, operands))
        if overwritable := [array for slot in _read_in_step(x) for array in operands[slot]]:
            self._overwrites.append((self._time, x.shape, overwritable))
        for region in x.regions if calls_on_arrays(x) else ():
            if [len(p.shape.leaves()) for p in region.parameters] == list(map(len, operands)):
                self._hidden.update(set(self._walk(region, operands)) - set(read))
                self._step(made)
        return made

    def _control_flow(self, x: Instruction, operands: list[list[LiveArray]]) -> list[LiveArray]:
        start = self._time
        if x.op is ops.call:
            return self._walk(x.regions[0], operands)
        if x.op is ops.while_:
            results = operands[0]
            ends = [self._walk(region, operands) for region in x.regions][1:]
        else:
            results, *ends = (self._walk(branch, [operand]) for branch, operand in zip(x.regions, operands[1:]))
        self._hidden.update(array for end in ends for array in end if array.first > start)
        self._step(results)
        return results

    def _donate(self, donated: list[LiveArray], results: list[LiveArray]) -> None:
        spare = Counter(x.shape.padded_nbytes for x in donated if x not in results)
        for result in dict.fromkeys(results):
            if result.is_new and spare[result.shape.padded_nbytes]:
                spare[result.shape.padded_nbytes] -= 1
                result.is_new = False

    def _overwrite(self) -> None:
        for time, shape, read in self._overwrites:
            dying = (x for x in read if x.last == time and x.is_new and x.shape.padded_nbytes == shape.padded_nbytes)
            if array := next(dying, None):
                array.last -= 1


def allocation(maker: Instruction, shape: Shape) -> Allocation:
    return Allocation(shape.padded_nbytes, maker.opcode, shape, maker.location)


def _read_in_step(x: Instruction) -> list[int]:
    """The operands of which each element goes only to its own place in the result."""
    if x.op is not ops.fusion:
        return list(range(len(x.operands))) if x.op.elementwise and x.op is not ops.copy else []
    scattered: set[Instruction] = set()
    for y in reversed(x.regions[0]):
        keeps_places = (y.op.elementwise and y.op is not ops.copy) or y.op is ops.bitcast
        if y in scattered or not keeps_places:
            scattered.update(y.operands)
    return [slot for slot, parameter in enumerate(x.regions[0].parameters) if parameter not in scattered]


def _taken_over(x: Instruction, operands: list[list[LiveArray]]) -> list[LiveArray | None]:
    """For each leaf of the result, the operand's array that it is, if any."""
    leaves = x.shape.leaves()
    if x.op is ops.opaque:
        return _aliased(x, operands)
    inside = x.regions[0].root if x.op is ops.fusion else x
    outputs = inside.operands if inside.op is ops.tuple_ else [inside]
    if len(outputs) != len(leaves):
        return []
    if x.op is not ops.fusion:
        return [operands[0][0]] if x.has(Trait.UPDATES) else []
    bases = map(_updated_parameter, outputs)
    return [None if base is None else operands[base.attrs["number"]][0] for base in bases]


def _updated_parameter(output: Instruction) -> Instruction | None:
    updates = False
    while output.has(Trait.UPDATES) or output.op is ops.bitcast:
        updates |= output.has(Trait.UPDATES)
        output = output.operands[0]
    return output if updates and output.op is ops.parameter else None


def _aliased(x: Instruction, operands: list[list[LiveArray]]) -> list[LiveArray | None]:
    """The start of an asynchronous op holds its operands first, and its end hands on the last arrays of the start."""
    opcode = x.opcode
    leaves = x.shape.leaves()
    read = list(itertools.chain.from_iterable(operands))

    def is_alike(leaf: Shape, array: LiveArray) -> bool:
        return leaf.without_layout() == array.shape.without_layout()

    if opcode.endswith(("-start", "-update")) or opcode == "send":
        return [array if is_alike(leaf, array) else None for leaf, array in zip(leaves, read)]
    if opcode.endswith("-done"):
        taken: list[LiveArray | None] = []
        for leaf in reversed(leaves):
            taken.append(
                next((array for array in reversed(read) if is_alike(leaf, array) and array not in taken), None)
            )
        return taken[::-1]
    declared = _ALIAS.findall(written_attribute(x, "output_to_operand_aliasing"))
    slots = {tuple(map(int, re.findall("[0-9]+", path))): int(slot) for path, slot in declared}
    givers = {path: operands[slot][0] for path, slot in slots.items() if slot < len(operands) and operands[slot]}
    return list(map(givers.get, leaf_paths(x.shape)))
