"""Why an op differs. An experiment must show each cause: to undo it gives our value, or to do it gives theirs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction, backward_slice
from ....ir.core.interpreter import run
from ....ir.core.traits import Trait
from ....ir.types.convert import convert, widen
from ....ir.types.dtypes import F32, KIND, is_narrow_float
from ....passes.pipeline import Pass
from ..accuracy.widening import wider
from . import graphs
from .search import Discrepancy, first_index, only_moves, source_of
from .sides import jitted

Explanation = tuple[str, str]  # its name, and the evidence
_SWITCHES = {
    "excess precision": ("xla_allow_excess_precision", False),
    "an algebraic rewrite": ("xla_disable_hlo_passes", "algsimp"),
}


def rules_in(history: Sequence[Any]) -> list[Pass]:
    return list(
        dict.fromkeys(step for passes in history for step in passes or () if isinstance(step, Pass) and step.is_users)
    )


def in_users_code(found: Discrepancy, history: Sequence[Any], our_side: Callable[..., Any]) -> Iterator[Explanation]:
    for rule in rules_in(history):
        others = [passes and [step for step in passes if step is not rule] for passes in history]
        if found.is_theirs(found.run(functools.partial(our_side, history=others))):
            yield f"the rule {rule.name}", f"without that rule, the difference is gone{_misplacement(found)}"
    if graphs.has_two_meanings(found.instruction):
        yield f"the kernel of {found.instruction.op.name}", "its `expand` gives another value on the same operands"


def _misplacement(found: Discrepancy) -> str:
    """For an op that moves data: the element that belongs here, and the one that came instead, if its value tells."""
    if not only_moves(found.instruction):
        return ""
    operands = found.operands_of(found.instruction)
    slot, index = source_of(found.instruction, operands, found.index)

    def element(slot: int, index: tuple[int, ...]) -> str:
        return f"{list(index)} of {f'operand {slot}' if operands[1:] else 'the operand'}"

    matches = [widen(x) == widen(found.ours[found.index]) for x in operands]
    text = f". Element {element(slot, index)} belongs here"
    if sum(int(match.sum()) for match in matches) != 1:
        return text
    taken = next(at for at, match in enumerate(matches) if match.any())
    return f"{text}, and the rule puts {element(taken, first_index(matches[taken]))}"


def in_xla(found: Discrepancy) -> Iterator[Explanation]:
    """The narrowest explanations come first."""
    x = found.instruction
    dtype = found.ours.dtype
    operands = found.operands_of(found.instruction)
    if x.op.elementwise or x.accumulates:
        flushed = _flushed(run(x, _flushed(operands)))
        if found.is_theirs(flushed) and not found.is_theirs(run(x, operands)):
            yield "flushed subnormals", "with subnormal operands and results set to zero, we get JAX's value"
    if x.op is ops.convert and found.is_theirs(convert(convert(operands[0], F32), dtype)):
        yield "double rounding", "rounding to f32 first gives JAX's value"
    for cause, (option, value) in _SWITCHES.items():
        if found.is_ours(found.run(functools.partial(jitted, **{option: value}))):
            yield cause, f"with {option}={value}, XLA gives our value"
    for product, fused in _contractions(found, operands):
        if found.is_theirs(fused):
            where = f"line {product.location.line}" if product.location.file == x.location.file else product.location
            yield "FMA contraction", f"with the product at {where} left unrounded, we get JAX's value"
    yield from _in_isolation(found, operands)


def _in_isolation(found: Discrepancy, operands: tuple[Any, ...]) -> Iterator[Explanation]:
    """What XLA makes of the op when it sees nothing of its operands, or only those that are constant."""
    x = found.instruction
    dtype = found.ours.dtype
    alone = graphs.alone(x)
    (result,) = jitted(alone)(*operands)
    if found.is_theirs(result):
        if x.accumulates and is_narrow_float(dtype) and not x.shape.is_tuple:
            (wide,) = jitted(graphs.widened(alone, F32))(*wider(operands, F32))
            if found.is_ours(convert(wide, dtype)):
                yield "a narrow accumulator", "XLA gives our value when it accumulates in f32 and rounds once"
        yield f"XLA's own {x.op.name}", "it gives this value for the op alone, on the same operands"
    elif found.is_ours(result):
        constants = [y for y in x.operands if all(z.op is not ops.parameter for z in backward_slice([y]))]
        if constants and found.is_theirs(jitted(graphs.alone(x, constants))(*operands)[0]):
            yield "an algebraic rewrite", "XLA gives our value unless it knows that an operand is constant"
        yield "XLA's optimizations across ops", "it gives our value for the op alone, on the same operands"


def _flushed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_flushed, value))
    if KIND[value.dtype] != "f":
        return value
    wide = widen(value)
    tiny = np.abs(wide) < ml_dtypes.finfo(wide.dtype).smallest_normal
    return convert(np.where(tiny, np.copysign(np.zeros_like(wide), wide), wide), value.dtype)


def _contractions(found: Discrepancy, operands: Sequence[Any]) -> Iterator[tuple[Instruction, np.ndarray]]:
    """For each product that a sum or a difference reads: the result if that product is not rounded."""
    total = found.instruction
    if total.op not in (ops.add, ops.subtract) or KIND[total.shape.dtype] != "f":
        return
    for at, product in enumerate(total.operands):
        views = []
        while product.has(Trait.REARRANGES) or product.op is ops.negate:
            views.append(product)
            product = product.operands[0]
        if product.op is not ops.multiply:
            continue
        x, y = found.operands_of(product)
        for view in reversed(views):
            x = run(view, [x])
            y = y if view.op is ops.negate else run(view, [y])
        terms = [x, operands[1]] if at == 0 else [operands[0], x]
        if total.op is ops.subtract:
            terms[1] = ops.negate(terms[1])
        yield product, ops.fma(terms[at], y, terms[1 - at])
