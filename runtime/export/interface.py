"""What a caller in C sees of a library. Its header and its entry are both written from this."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...ir.plan.steps import Plan
from ...ir.types.dtypes import TOKEN
from ...ir.types.shape import Shape
from ...ir.types.sizes import Size, SizeVariable, variables_in
from .names import parameter_names

WORKSPACE = "workspace"  # the last parameter
BAD_SIZE = "a size is out of range"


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
    dims: tuple[Any, ...] = ()  # its symbolic sizes, if any varies. `shape` is then that of its padded copy.


class CSize(NamedTuple):
    """A parameter that holds the size `factor * variable + offset`."""

    name: str
    variable: SizeVariable
    factor: int
    offset: int


class Sizes(NamedTuple):
    """Of a padded program. It takes the `passed` sizes and a flag last, and gives the computed variables last."""

    given: Sequence[CSize] = ()
    passed: Sequence[Size] = ()
    computed: Sequence[SizeVariable] = ()
    guards: Sequence[Size] = ()  # none may be negative
    dims: Sequence[tuple[Any, ...]] = ()  # of the caller's arguments and results

    def is_computed(self, dims: Sequence[Any]) -> bool:
        return any(x in self.computed for size in dims for x in variables_in(size))


class Interface(NamedTuple):
    name: str
    arguments: Sequence[CArray]
    results: Sequence[CArray]
    messages: Sequence[str]  # by status
    checks: Mapping[int, Sequence[int]]  # the statuses of each step that can fail, by its number
    sizes: Sizes
    result_sizes: Mapping[str, Size]  # the parameters through which a call tells the sizes that depend on values

    @property
    def bad_size(self) -> int:
        return self.messages.index(BAD_SIZE)

    @property
    def arrays(self) -> list[CArray]:
        return [*self.arguments, *self.results]


def interface_of(
    name: str,
    plan: Plan,
    arguments: Sequence[str],
    results: Sequence[str],
    checks: Mapping[int, Sequence[str]],
    sizes: Sizes,
) -> Interface:
    """From the arguments' names, the results' paths, and the messages of each check. Tokens are left out."""
    buffers = [*plan.arguments, *plan.results]
    slots = [*range(len(arguments)), *range(len(plan.arguments), len(plan.arguments) + len(results))]
    varying = {slot: dims for slot, dims in zip(slots, sizes.dims) if Size in map(type, dims)}
    texts = [*arguments, *(f"result{path}" if path[:1] in ("", "[", ".") else f"new {path}" for path in results)]
    identifiers = parameter_names(texts, [WORKSPACE])
    arrays = [
        CArray(identifier, text, buffers[slot].shape, slot, buffers[slot].donor, varying.get(slot, ()))
        for slot, identifier, text in zip(slots, identifiers, texts)
        if buffers[slot].shape.dtype != TOKEN
    ]
    told = {size: f"{x.name}_size" for x in reversed(arrays) for size in x.dims if sizes.is_computed([size])}
    in_order = list(dict.fromkeys(size for x in arrays for size in x.dims if size in told))
    wanted = [*(size.name for size in sizes.given), *(told[size] for size in in_order)]
    names = iter(parameter_names(wanted, [WORKSPACE, *identifiers]))
    sizes = sizes._replace(given=[size._replace(name=next(names)) for size in sizes.given])
    own = dict.fromkeys([BAD_SIZE] if sizes.given or sizes.computed else [])
    own |= dict.fromkeys(message for messages in checks.values() for message in messages)
    statuses = {message: status for status, message in enumerate(own, len(Status))}
    return Interface(
        name,
        [array for array in arrays if array.slot < len(arguments)],
        [array for array in arrays if array.slot >= len(arguments)],
        [*_MESSAGES.values(), *own],
        {number: [statuses[message] for message in messages] for number, messages in checks.items()},
        sizes,
        dict(zip(names, in_order)),
    )
