"""What one run of a step does, by its ops' shapes: arithmetic, bytes, and a guess at each op's share of the time."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.core.traits import Trait
from ...ir.plan.steps import Step
from ...ir.plan.tiling import FusionBody, Tiling, is_view
from ...ir.types.dtypes import KIND
from ...ir.types.shape import Shape
from ..library import cumulative
from ..linalg.problems import NAMES as LAPACK_OPS
from ..linalg.problems import LapackProblem
from ..llvm import elementwise

_NO_ARITHMETIC = (ops.convert, ops.select, ops.reduce_precision, ops.real, ops.imag)
_CUBES = {"potrf": 1 / 3, "getrf": 2 / 3, "geqrf": 4 / 3, "orgqr": 4 / 3}  # of the size, in FLOPs of a square matrix
_SCALAR_COST = 8  # an op that takes one element at a time, against one that takes a vector of them
_COMPARISON_COST = 16  # of a sort, which also moves what it compares
_BYTES_PER_ACCESS = 4  # a load or a store of an f32 costs about as much as adding to it


class Work(NamedTuple):
    instruction: Instruction
    flops: int  # an elementary function counts as one
    nbytes: int  # of the step's operands that it reads, and of the results that it writes
    cost: int  # elements, times the machine instructions for a vector of them

    @property
    def weight(self) -> float:
        return self.cost + self.nbytes / _BYTES_PER_ACCESS


def work_of(step: Step) -> list[Work]:
    """For each op of a step. A loop's or a branch's own work is the bytes that it hands on, which are not here."""
    if step.blocks:
        return []
    return work_in(step.instruction, in_place=bool(step.writes) and step.writes[0] in step.reads)


def work_in(x: Instruction, in_place: bool) -> list[Work]:
    """For an op, or for each op of a fusion. An update that is `in_place` touches only the part that it changes."""
    members, inputs, outputs = FusionBody.of(x, Tiling((), {}))[:3] if x.op is ops.fusion else ([x], x.operands, [x])
    needed = {output: _written(output, in_place) for output in outputs}  # elements
    found = []
    for member in reversed(members):
        count = needed.get(member, 0)
        nbytes = _bytes_in(member.shape, _written(member, in_place)) if member in outputs else 0
        for slot, operand in enumerate(member.operands):
            before = needed.get(operand, 0)
            needed[operand] = min(before + _read(member, slot, count, in_place), _size(operand.shape))
            if operand in inputs:
                nbytes += _bytes_in(operand.shape, needed[operand] - before)
        flops, cost = _arithmetic(member, count)
        is_float = any(KIND[leaf.dtype] in "fc" for leaf in leaves_in(member.operands[:1]))
        if member.op is not ops.constant:
            found.append(Work(member, flops * is_float, nbytes, 1 + cost))
    return found[::-1] or [Work(x, 0, x.shape.nbytes, 1)]


def guessed_work(x: Instruction, in_place: bool) -> float:
    """In the unit of a task's work, before any task is made."""
    return sum(op.weight / (4 if op.instruction.has(Trait.CONTRACTS) else 2) for op in work_in(x, in_place))


def _size(shape: Shape) -> int:
    return sum(leaf.size for leaf in shape.leaves())


def _bytes_in(shape: Shape, elements: int) -> int:
    return shape.padded_nbytes * elements // max(_size(shape), 1)


def _written(x: Instruction, in_place: bool) -> int:
    return _size(x.update.shape if in_place and x.has(Trait.UPDATES) else x.shape)


def _read(x: Instruction, slot: int, count: int, in_place: bool) -> int:
    """How many elements of an operand are read for `count` elements of `x`."""
    if slot == 0 and in_place and x.op.updates:
        return count if x.op.updates.reads_old else 0
    picks = slot == 0 and x.has(Trait.INDEXES) and not x.op.updates
    if x.op.elementwise or x.op is ops.bitcast or x.has(Trait.REARRANGES) or picks:
        return count
    return _size(x.operands[slot].shape)


def _arithmetic(x: Instruction, count: int) -> tuple[int, int]:
    """The operations for `count` elements, and their cost."""
    op = x.op
    if op.elementwise:
        each = 0 if op in _NO_ARITHMETIC else {ops.fma: 2, ops.add_products: 3}.get(op, 1)
        return each * count, count * elementwise.cost(x)
    if x.has(Trait.CONTRACTS):
        products = count * x.reduction_size * (4 if KIND[x.shape.dtype] == "c" else 1)
        return 2 * products, products
    if op in LAPACK_OPS:
        problem = LapackProblem.of(x)
        work = problem.batch * problem.work
        return round(work * _CUBES.get(problem.name, 1)), work * _SCALAR_COST
    if op is ops.fft:
        size = max(x.shape.size, x.operands[0].shape.size)
        flops = round(5 * size * math.log2(max(math.prod(x.attrs["fft_length"]), 1)))  # the customary count
        return flops, flops
    if op in (ops.sort, ops.topk):
        size = x.operands[0].shape.size
        return 0, size * size.bit_length() * _COMPARISON_COST
    if op is ops.partial_sort:
        return 0, x.operands[0].shape.size * _COMPARISON_COST
    if op is ops.reduce:
        return x.operands[0].shape.size, x.operands[0].shape.size
    if op in (ops.reduce_window, ops.select_and_scatter):
        is_running = op is ops.reduce_window and cumulative.applies(x)
        windows = count if op is ops.reduce_window else x.operands[1].shape.size
        operations = windows * (1 if is_running else math.prod(x.attrs["window_size"]))
        return operations, operations
    if op is ops.scatter:
        return x.update.shape.size, x.update.shape.size * _SCALAR_COST
    return 0, 0 if is_view(x) or op is ops.copy else count
