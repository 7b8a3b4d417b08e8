"""Constant folding through the interpreter, on whole arrays, wherever that does not grow the program."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, walk
from ...ir.core.interpreter import OverBudget, run, work_limit
from ...ir.program.custom_calls import PYTHON_CALLBACK
from ...ir.program.program import Program
from ...ir.support.errors import Location
from ...ir.types.dtypes import KIND
from ...ir.types.shape import Shape
from ...ir.values.literal import borrow, values_of
from ...ir.values.sharing import constant_copy

SMALL = 1024  # elements that a constant may always have
MAX_WIDENED = 1 << 22  # bytes that a constant may have if it has more than its sources
MAX_WORK = 1 << 22  # elements computed on the way to one constant, beyond a few passes over its sources
MAX_REMEMBERED = 1 << 26  # bytes of values that were computed on the way to constants
MAX_LOOP_WORK = 1 << 22  # as the interpreter counts it: some 2,000 instructions
_FREE_PASSES = 4  # the few that `MAX_WORK` leaves out
_MOST_WORK = 1 << 62  # work is summed along every path, which can grow exponentially
_SHARED_FROM = 1 << 20  # bytes of a view that becomes a constant without a copy
_STAY = frozenset({"broadcast", "iota", "tuple"})  # these are cheaper as they are
_TOO_LONG = "its loop runs too long"
_OPAQUE = frozenset({"parameter", "opt-barrier", PYTHON_CALLBACK})


class Folding(NamedTuple):
    """What became of one instruction whose operands are all known."""

    op: str
    shape: Shape
    location: Location
    declined: str  # why, or "" if it was folded


class _Known(NamedTuple):
    """A value that depends on constants alone."""

    elements: int  # in the largest of those constants, or in all that one instruction reads
    nbytes: int
    work: int  # elements to compute to get it


def fold(program: Program) -> bool:
    decisions: list[Folding] = []
    noted = {note for name, note in program.notes if name == "fold" and isinstance(note, Folding)}
    with np.errstate(all="ignore"):
        for computation in reversed(program.entry.array_regions()):
            _fold(computation, decisions, noted)
    program.notes += [("fold", decision) for decision in decisions if not (decision.declined and decision in noted)]
    return any(not decision.declined for decision in decisions)


def _fold(computation: Computation, decisions: list[Folding], noted: set[Folding]) -> None:
    known: dict[Instruction, _Known] = {}
    evaluator = _ConstantEvaluator()
    for instruction in computation:
        op = instruction.op
        shape = instruction.shape
        if op is ops.constant:
            known[instruction] = _Known(shape.size, shape.nbytes, 0)
            continue
        if not all(map(known.__contains__, instruction.operands)) or op.name in _OPAQUE or not shape.is_static:
            continue
        if any(KIND[leaf.dtype] == "o" and leaf.dtype != object for leaf in shape.leaves()):
            continue
        sources = [known[operand] for operand in dict.fromkeys(instruction.operands)]
        size = sum(leaf.size for leaf in shape.leaves())
        join = sum if op in (ops.concatenate, ops.tuple_) else lambda counts: max(counts, default=0)
        work = min(size + sum(source.work for source in sources), _MOST_WORK)
        fact = _Known(join(x.elements for x in sources), join(x.nbytes for x in sources), work)
        if instruction.has_effects:
            declined = "it has effects"
        elif fact.work > MAX_WORK + _FREE_PASSES * fact.elements:
            declined = "it is too much work"
        elif op.name in _STAY:
            known[instruction] = fact
            continue
        elif size > max(SMALL, fact.elements) or shape.nbytes > max(MAX_WIDENED, fact.nbytes):
            known[instruction] = fact
            declined = f"it would add a constant of {shape.nbytes:,} bytes"
        elif op is ops.while_ and Folding(op.name, shape, instruction.location, _TOO_LONG) in noted:
            declined = _TOO_LONG
        else:
            declined = _try_to_fold(instruction, known, evaluator)
        decisions.append(Folding(op.name, shape, instruction.location, declined))


def _try_to_fold(instruction: Instruction, known: dict[Instruction, _Known], evaluator: _ConstantEvaluator) -> str:
    """Replace `instruction` by its value, or say why not."""
    try:
        value = evaluator.value_of(instruction)
    except OverBudget:
        return _TOO_LONG
    except Exception as error:  # it may sit in a branch that never runs; if it does run, the user hears then
        return f"it raised {type(error).__name__}"
    instruction.replace_with(_constant(value, instruction.shape, instruction, known))
    instruction.erase_if_dead()
    return ""


class _ConstantEvaluator:
    """Remembers the latest values, or a long chain that stays unfolded would run anew for each reader that folds."""

    def __init__(self) -> None:
        self.values: OrderedDict[Instruction, Any] = OrderedDict()
        self.nbytes = 0

    def value_of(self, target: Instruction) -> Any:
        values = self.values
        stack = [target]
        while self.nbytes > MAX_REMEMBERED:
            self.nbytes -= values.popitem(last=False)[0].shape.nbytes
        while stack:
            top = stack[-1]
            if missing := [x for x in top.operands if x not in values]:
                stack += missing
            elif stack.pop() not in values:
                values[top] = _run(top, [values[x] for x in top.operands])
                self.nbytes += top.shape.nbytes
        return values[target]


def _run(instruction: Instruction, operands: list[Any]) -> Any:
    if instruction.op is ops.constant:
        return values_of(instruction.attrs["value"])
    if not any(x.op is ops.while_ for x in walk([instruction])):
        return run(instruction, operands)
    with work_limit(MAX_LOOP_WORK):
        return run(instruction, operands)


def _constant(value: Any, shape: Shape, anchor: Instruction, known: dict[Instruction, _Known]) -> Instruction:
    assert anchor.parent is not None
    if shape.is_tuple:
        parts = [_constant(part, element, anchor, known) for part, element in zip(value, shape.elements)]
        constant = Instruction(ops.tuple_, parts, {}, shape, anchor.location)
    else:
        array = np.asarray(value)
        # A large view shares its constant's memory. A small one must not keep a large intermediate alive.
        shares = array.nbytes >= _SHARED_FROM and not array.flags.writeable
        literal = borrow(array if shares else constant_copy(array))
        constant = Instruction(ops.constant, (), {"value": literal}, shape, anchor.location)
    known[constant] = _Known(sum(leaf.size for leaf in shape.leaves()), shape.nbytes, 0)
    return anchor.parent.insert(constant, anchor)
