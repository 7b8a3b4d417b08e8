"""Where values live."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..types.shape import Shape

# argument, constant: memory that the program only reads. own: an op brings the memory itself (a fed array, strings).
# result: fresh for each call, or a donated argument. arena: a stretch of one block that calls reuse.
# part: a stretch of another buffer. none: no memory, for a value that nothing reads (see `Abilities.ignores`).
# private: a stretch of a block that each thread has for itself, in a loop whose trips threads share.
BufferKind = Literal["argument", "constant", "own", "result", "arena", "private", "part", "none"]


@dataclass(eq=False, slots=True)
class Buffer:
    """Dense memory. Values that share one are bitcasts of each other, or follow each other in place."""

    kind: BufferKind
    shape: Shape  # of the argument, the constant or the result; otherwise of the first value in it
    index: int = 0  # of the argument's or the result's leaf; in the arena or of a part, the offset in bytes
    donor: int | None = None  # the argument leaf whose memory this result takes
    whole: Buffer | None = None  # what a part is a part of
    live: tuple[int, int] = (0, 0)  # the first and the last moment at which it is needed

    @property
    def nbytes(self) -> int:
        return self.shape.nbytes

    @property
    def owner(self) -> Buffer:
        """The buffer whose memory this is: itself, unless it is a part."""
        return self.whole or self

    @property
    def offset(self) -> int:
        """Where it starts in its owner, in bytes."""
        return self.index if self.whole else 0


class Move(NamedTuple):
    """Bytes handed from one buffer to another: into a loop, round it, or out of a branch or the program."""

    source: Buffer
    target: Buffer
    shape: Shape


def homes_by_trip(swaps: Sequence[Move]) -> Iterator[dict[Buffer, Buffer]]:
    """For a loop whose buffers take turns: whose memory each one uses, on each trip until all are back in their own.

    A move's target takes over its source's memory, and the first source of a chain takes what its last target leaves.
    """
    before = {move.target: move.source for move in swaps}
    for last in before.keys() - before.values():
        first = last
        while first in before:
            first = before[first]
        before[first] = last
    yield {}
    homes = before
    while any(buffer is not home for buffer, home in homes.items()):
        yield homes
        homes = {buffer: homes[source] for buffer, source in before.items()}


def moves_home(swaps: Sequence[Move], homes: Mapping[Buffer, Buffer]) -> list[Move]:
    """Those that bring the state back to its own memory, each after the one that reads its target."""
    pending = [Move(homes[target], target, shape) for _, target, shape in swaps]
    ordered: list[Move] = []
    while pending:
        sources = {move.source for move in pending}
        ordered += [move for move in pending if move.target not in sources]
        pending = [move for move in pending if move.target in sources]
    return ordered
