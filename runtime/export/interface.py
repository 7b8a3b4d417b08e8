"""What a caller in C sees of a library. Its header and its entry are both written from this."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir.plan.steps import Plan
from ...ir.types.dtypes import TOKEN
from ...ir.types.shape import Shape
from .names import parameter_names

WORKSPACE = "workspace"  # the last parameter


class Status(enum.IntEnum):
    """Those of every library. The program's own checks follow them."""

    OK = 0
    WRONG_CPU = 1
    NO_MEMORY = 2
    NULL_ARRAY = 3
    OVERLAP = 4


_MESSAGES = {
    Status.OK: "no error",
    Status.WRONG_CPU: "this CPU lacks features that the library was compiled for",
    Status.NO_MEMORY: "there is not enough memory for a workspace",
    Status.NULL_ARRAY: "the pointer to an array is NULL",
    Status.OVERLAP: "a result overlaps an argument or another result",
}


class CArray(NamedTuple):
    """A parameter that points at an argument or a result."""

    name: str
    text: str  # as Python spells it
    shape: Shape  # with its layout
    slot: int  # in the frame
    donor: int | None = None  # the slot of the argument whose memory this result may take


class Interface(NamedTuple):
    name: str
    arguments: Sequence[CArray]
    results: Sequence[CArray]
    messages: Sequence[str]  # by status
    checks: Mapping[int, Sequence[int]]  # the statuses of each step that can fail, by its number

    @property
    def arrays(self) -> list[CArray]:
        return [*self.arguments, *self.results]


def interface_of(
    name: str, plan: Plan, arguments: Sequence[str], results: Sequence[str], checks: Mapping[int, Sequence[str]]
) -> Interface:
    """From the arguments' names, the results' paths, and the messages of each check. Tokens are left out."""
    buffers = [*plan.arguments, *plan.results]
    texts = [*arguments, *(f"result{path}" if path[:1] in ("", "[", ".") else f"new {path}" for path in results)]
    arrays = [
        CArray(identifier, text, buffer.shape, slot, buffer.donor)
        for slot, (identifier, text, buffer) in enumerate(zip(parameter_names(texts, [WORKSPACE]), texts, buffers))
        if buffer.shape.dtype != TOKEN
    ]
    own = dict.fromkeys(message for messages in checks.values() for message in messages)
    statuses = {message: status for status, message in enumerate(own, len(Status))}
    return Interface(
        name,
        [array for array in arrays if array.slot < len(arguments)],
        [array for array in arrays if array.slot >= len(arguments)],
        [*_MESSAGES.values(), *own],
        {number: [statuses[message] for message in messages] for number, messages in checks.items()},
    )
