"""A function of one narrow float has 65,536 cases at most, so a chain of ops on one is a single lookup."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.registry import Op, apply
from ...ir.plan.tiling import Fusion
from ...ir.types.convert import convert
from ...ir.types.dtypes import DType, is_narrow_float
from ...ir.values.literal import values_of
from .blocks import Kernel as Function
from .narrow import every_value, look_up

_WORTH_A_TABLE = 1 << 18  # elements
_MAX_STEPS = 64
# For each step: its op, its attributes, and each operand as a Literal, an earlier step's number, or -1 for the input.
Recipe = tuple[tuple[Op, tuple[Any, ...], tuple[Any, ...]], ...]


class Chain(NamedTuple):
    """Elementwise ops that read only `start`, constants and each other. The last gives the result."""

    start: Instruction
    steps: dict[Instruction, None]

    def function(self, held: DType) -> Function:
        """`f(start, out)`, where `out` has the type `held`."""
        numbers = {step: number for number, step in enumerate((self.start, *self.steps), -1)}

        def operand(x: Instruction) -> Any:
            return numbers[x] if x in numbers else constant_behind(x)

        recipe = tuple((x.op, tuple(x.attrs.items()), tuple(map(operand, x.operands))) for x in self.steps)
        return functools.partial(look_up, _table(self.start.shape.dtype, recipe, held))


def chains_in(fusion: Fusion) -> dict[Instruction, Chain]:
    """The members that are quicker to look up than to compute."""
    chains: dict[Instruction, Chain] = {}
    for x in fusion.members:
        if not x.op.elementwise or x.shape.size < _WORTH_A_TABLE or x.shape.dtype.itemsize > 8:
            continue
        feeding = [chains.get(y) or Chain(y, {}) for y in x.operands if constant_behind(y) is None]
        starts = {chain.start for chain in feeding}
        steps = {step: None for chain in feeding for step in chain.steps}
        if len(starts) == 1 and is_narrow_float((start := starts.pop()).shape.dtype) and len(steps) < _MAX_STEPS:
            # A lookup reads an input later than the buffer plan expects: by then, another output may lie there.
            safe = start not in fusion.inputs or len(fusion.outputs) == 1
            chains |= {x: Chain(start, {**steps, x: None})} if safe and start.shape.dims == x.shape.dims else {}
    return {x: chain for x, chain in chains.items() if sum(_cost(step) for step in chain.steps) > 1}


def _cost(x: Instruction) -> int:
    """A lookup costs about as much as one cheap op and its rounding."""
    if x.op is ops.convert:
        return int(is_narrow_float(x.shape.dtype))
    return 1 if x.op in (ops.add, ops.subtract, ops.multiply, ops.divide, ops.negate, ops.abs_, ops.compare) else 2


@functools.lru_cache(maxsize=32)
def _table(dtype: DType, recipe: Recipe, held: DType) -> np.ndarray:
    values: dict[Any, np.ndarray] = {-1: every_value(dtype)}
    with np.errstate(all="ignore"):
        for number, (op, attrs, operands) in enumerate(recipe):
            arrays = [values[y] if isinstance(y, int) else values_of(y).reshape(()) for y in operands]
            values[number] = apply(op, arrays, dict(attrs))
    return convert(values[len(recipe) - 1], held)
