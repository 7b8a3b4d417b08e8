"""Changes that a user can make to a program: how each is spelt, for us and for JAX, and how it edits a graph."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir import ops
from ....ir.core.graph import Instruction, leaves_in, walk
from ....ir.module import Module
from ....ir.program.program import ArgumentName, Program
from ....ir.support.errors import printable
from ....ir.types.layout import Layout
from ....ir.types.shape import Shape, order_of
from ...graphs.optimizing.optimize import pin_layouts
from ...jit.entry_copies import conversion, layout_name


class Change(NamedTuple):
    action: str
    in_jax: str
    edit: Callable[[Program], None]

    def applied(self, program: Program) -> Program:
        changed = program.clone()
        changed.origin = None
        self.edit(changed)
        return changed

    def module_maker(self, program: Program) -> Callable[[], Module]:
        return lambda: Module(self.applied(program))


def together(changes: Sequence[Change]) -> Change:
    def edit(program: Program) -> None:
        for change in changes:
            change.edit(program)

    return Change(", and ".join(x.action for x in changes), ", and ".join(x.in_jax for x in changes), edit)


def jax_layout(shape: Shape) -> str:
    return f"Layout(major_to_minor={order_of(shape)[::-1]})"


def argument_pinned(number: int, name: ArgumentName, shape: Shape) -> Change:
    """The pin alone would have every call copy the argument, so the array must be converted too."""
    text = printable(name.text)
    layout = Layout(order_of(shape))

    def edit(program: Program) -> None:
        count = len(leaves_in(program.entry.parameters))
        pin_layouts(program, [layout if at == number else None for at in range(count)], None)

    pin = f"pass `{text}` {layout_name(shape)}, with in_layouts[{number}] = {order_of(shape)}"
    in_jax = f"pass jax.device_put({text}, Format({jax_layout(shape)}, {text}.sharding)), made once"
    return Change(f"{pin} and {conversion(text, shape)} made once", in_jax, edit)


def result_name(number: int, program: Program) -> str:
    return "the result" if len(program.result_pins) == 1 else f"result {number}"


def result_pinned(number: int, name: str, shape: Shape) -> Change:
    layout = Layout(order_of(shape))

    def edit(program: Program) -> None:
        pin_layouts(program, None, [layout if at == number else None for at in range(len(program.result_pins))])

    action = f"return {name} {layout_name(shape)}, with out_layouts[{number}] = {order_of(shape)}"
    return Change(action, f"give {name} Format({jax_layout(shape)}, sharding) in out_shardings", edit)


def unpinned(pinning: Instruction) -> Change:
    """Without a `with_layout`, or an infeed's layouts. It is known by its line, since passes rebuild the graph."""
    location = pinning.location
    is_infeed = pinning.op is ops.infeed
    sizes = pinning.shape.without_layout()

    def edit(program: Program) -> None:
        for x in walk(program.entry):
            if x.location != location or x.shape.without_layout() != sizes:
                continue
            if is_infeed and x.op is ops.infeed:
                x.attrs = {"shape": x.attrs["shape"].without_layout()}
            elif x.op is ops.layout_constraint and x.attrs["order"] == pinning.attrs["order"]:
                x.replace_with(x.operands[0])
                x.erase()

    if is_infeed:
        return Change(f"leave out the layout_vector of the infeed at {location}", "", edit)
    return Change(f"remove the with_layout at {location}", "remove that with_layout_constraint", edit)


def donated(arguments: Sequence[int | str], names: Sequence[ArgumentName]) -> Change:
    """Several positions, or one keyword."""
    leaves = frozenset(at for at, name in enumerate(names) if name.argument in arguments)
    texts = " and ".join(f"`{argument_text(argument, names)}`" for argument in arguments)

    def edit(program: Program) -> None:
        program.donated |= leaves

    which = arguments[0] if len(arguments) == 1 else tuple(arguments)
    if isinstance(which, str):
        option = "passing it by position, in mm.jit's donate_argnums"
        in_jax = f"donate_argnames={which!r}"
    else:
        option = f"mm.jit(..., donate_argnums={which})"
        in_jax = f"donate_argnums={which}"
    return Change(f"donate {texts}, with {option}, and use only the result afterwards", f"jax.jit(..., {in_jax})", edit)


def argument_text(argument: int | str, names: Sequence[ArgumentName]) -> str:
    """What the names of all its arrays begin with."""
    paths = [re.findall(r"\[[^\]]*\]|\.?[^.\[]+", name.text) for name in names if name.argument == argument]
    shared = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*paths))
    return printable("".join(steps[0] for steps in shared))
