"""The constraint of an op whose layouts a user or a target declares: it runs on any one of a list of alternatives."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ...ir.core.graph import Instruction, leaves_in
from ...ir.core.registry import Op
from ...ir.plan.target import Target
from ...ir.signatures.adapting import adapted
from ...ir.signatures.layouts import Alternative, Named, Offer, named, read_layouts
from ...ir.support.errors import Error, blame
from ...ir.types.shape import Ints, Shape
from .constraint import Choice, Labelled, following
from .costs import call_users
from .orders import long_axes


class Offered(Labelled):
    """Each array is a role of its own, and each axis is its own label."""

    def __init__(self, dims: Sequence[Ints], offer: Offer) -> None:
        self.ranked = [at for at, sizes in enumerate(dims) if len(long_axes(sizes)) > 1]  # the value of each role
        super().__init__([long_axes(dims[at]) for at in self.ranked])
        self.roles = tuple(self.ranked.index(at) if at in self.ranked else None for at in range(len(dims)))
        # Most alternatives fix every order, and so are one choice each.
        self.fixed: dict[Choice, None] = {}
        self.flexible: list[Alternative] = []
        for alternative in offer.alternatives:
            if any(alternative.orders[at] is None for at in self.ranked):
                self.flexible.append(alternative)
            else:
                self.fixed[self._conformed(self.start, 0, alternative)] = None
        if not self.allows(self.start):
            self.start = self._conformed(self.start, 0, offer.alternatives[0])

    def _conformed(self, choice: Choice, kept: int, alternative: Alternative) -> Choice:
        """The choice nearest to this one that the alternative allows. What is tied to the role `kept` follows it."""
        labelled = self.in_labels(choice)
        leaders = [alternative.leaders[at] for at in self.ranked]
        for role, at in enumerate(self.ranked):
            if (order := alternative.orders[at]) is not None:
                labelled[role] = tuple(axis for axis in order if axis in self.labels[role])
            else:
                leader = kept if leaders[kept] == leaders[role] else leaders.index(leaders[role])
                labelled[role] = following(labelled[role], labelled[leader])
        return self.from_labels(labelled)

    def allows(self, choice: Choice) -> bool:
        return choice in self.fixed or any(self._conformed(choice, 0, other) == choice for other in self.flexible)

    def repairs(self, choice: Choice, role: int) -> Iterator[Choice]:
        for other in (*self.fixed, *(self._conformed(choice, role, other) for other in self.flexible)):
            if other[role] == choice[role]:
                yield other


def offer_of(instruction: Instruction, target: Target) -> Offer | None:
    """What the target's rule says of an instruction of known sizes, or else what a user's op says of itself."""
    op = instruction.op
    is_ruled = op.name in (target.layouts or ())
    if not (is_ruled or (callable(op.layouts) and not op.builtin)):
        return None
    if not all(x.shape.is_static for x in instruction.operands):
        return None
    operands = tuple(leaf.without_layout() for leaf in leaves_in(instruction.operands))
    if not is_ruled:
        assert callable(op.layouts)
        return op.layouts(*operands, **instruction.attrs)
    arguments = (target, op, operands, instruction.shape.without_layout(), tuple(instruction.attrs.items()))
    try:
        return call_users(target, f"the rule for {op.name}", _read_rule, *arguments)
    except Error as error:
        blame(error, instruction.location)
        raise


@functools.lru_cache(maxsize=1024)
def _read_rule(target: Target, op: Op, operands: tuple[Shape, ...], result: Shape, items: Any) -> Offer:
    attrs = dict(items)
    signature = op.signature
    declared = (target.layouts or {})[op.name]
    if callable(declared):
        declared = adapted("function", declared, signature)(operands, attrs)
    inputs = named(signature.inputs, signature.group_operands(operands, attrs))
    if op.builtin:  # its results have no names of their own
        outputs = [Named("result", leaf) for leaf in result.leaves()]
    else:
        outputs = named(signature.outputs, signature.group_results(result.leaves(), attrs))
    return read_layouts(declared, inputs, outputs)
