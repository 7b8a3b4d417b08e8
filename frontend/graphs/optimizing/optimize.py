"""Running passes, ours and the user's own."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

from ....ir.core.graph import Instruction, leaves_in, walk
from ....ir.core.registry import Op
from ....ir.module import Module, program_of
from ....ir.plan.target import Target
from ....ir.program.program import Pin, Program
from ....ir.program.trace import Node, Nodes, trace_before
from ....ir.support.errors import BadType, BadValue, Error
from ....ir.syntax.printer import instruction_names
from ....ir.types.layout import Layout, row_major
from ....ir.types.shape import Shape
from ....passes.cleanup.rewriting import apply_rules
from ....passes.pipeline import Pass, Pipeline
from ....passes.targets import resolve_target
from .matching import names_of, refuse_misspelt


def optimize(
    module: Module,
    passes: Sequence[Any] | None = None,
    in_layouts: Any = None,
    out_layouts: Any = None,
    dump_to: str | os.PathLike[str] | None = None,
    target: str | Target | None = "cpu",
) -> Module:
    """A new module: this one after `passes` (our names, and the user's own), or by default after all of ours."""
    result = program_of(module).successor(passes)
    result.target = resolve_target(target)
    pin_layouts(result, in_layouts, out_layouts)
    Pipeline(result, dump_to).optimize(passes)
    return Module(result)


def pin_layouts(program: Program, in_layouts: Any, out_layouts: Any) -> None:
    if in_layouts is not None:
        parameters = program.entry.parameters
        pins = _pins(in_layouts, leaves_in(parameters), "in_layouts")
        kept = {at for at in program.auto_parameters if pins[at] is None}
        program.auto_parameters = frozenset(kept | {at for at, pin in enumerate(pins) if pin == "auto"})
        remaining = iter(pins)

        def pinned(leaf: Shape) -> Shape:
            pin = next(remaining)
            return leaf if pin is None else leaf.with_layout(pin if isinstance(pin, Layout) else None)

        for parameter in parameters:
            parameter.shape = parameter.shape.map_leaves(pinned)
    if out_layouts is not None:
        pins = _pins(out_layouts, program.result_shape.leaves(), "out_layouts")
        program.result_pins = tuple(new or old for new, old in zip(pins, program.result_pins))


def _pins(layouts: Any, leaves: Sequence[Shape], what: str) -> list[Pin]:
    """One entry a leaf. One layout, or "auto", stands for all."""
    if not isinstance(layouts, str | Layout | Sequence):
        raise BadType(f'{what} is a list with a layout, None or "auto" for each array, not {layouts!r}')
    single = isinstance(layouts, str | Layout) or (layouts and all(isinstance(x, numbers.Integral) for x in layouts))
    entries: Any = [layouts] * len(leaves) if single else layouts
    if len(entries) != len(leaves):
        raise BadValue(f"{what} has {len(entries)} entries for {len(leaves)} arrays")
    pins: list[Pin] = []
    for entry, leaf in zip(entries, leaves):
        if isinstance(entry, str) and entry != "auto":
            raise BadValue(f'{what} holds {entry!r}, but the only word that it takes is "auto"')
        if entry is None or isinstance(entry, str):
            pins.append("auto" if entry else None)
        else:
            pins.append(leaf.with_layout(entry).layout or row_major(0))
    return pins


def rewrite(op: str | Op) -> Callable[[Callable[[Node], Any]], Pass]:
    """Make a pass of a function that gets each node of this op, and returns a value to replace it, or None.

    A name may also be an opcode or a custom call's target as the text writes it, whether or not we know that op.
    """
    if not isinstance(op, str | Op):
        raise BadType(f'name the op to match, as in @mm.rewrite("transpose"), not {op!r}')
    matched = op.name if isinstance(op, Op) else op
    if isinstance(op, str):
        refuse_misspelt(op)

    def decorate(function: Callable[[Node], Any]) -> Pass:
        def rule(instruction: Instruction) -> Instruction | None:
            if matched not in names_of(instruction):
                return None
            previous = instruction.previous
            nodes = Nodes(instruction_names, is_shown=lambda x: x not in instruction.inserted_since(previous))
            with trace_before(instruction) as trace:
                value = function(nodes[instruction])
                try:
                    return None if value is None else trace.lift(value)
                except Error as error:
                    raise BadValue(f"the rule {name!r} broke the graph: {error.cause}", instruction.location) from None

        def run(program: Program) -> bool:
            kinds = {x.op.name for x in walk(program.entry) if matched in names_of(x)}
            return apply_rules(program, dict.fromkeys(kinds, (rule,)), name)

        name = rule.__name__ = getattr(function, "__name__", "rule")
        return Pass(name, run, is_users=True)

    return decorate
