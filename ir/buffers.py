"""Where values live. The buffer planner writes these on the graph, and back ends read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# argument, constant: memory that the program only reads. own: an op brings the memory itself (a fed array, strings).
# result: fresh for each call, or a donated argument. arena: part of one block that calls reuse.
Kind = Literal["argument", "constant", "own", "result", "arena"]


@dataclass(eq=False)
class Buffer:
    """Dense memory. Values that share one are bitcasts of each other, or follow each other in place.

    Where control flow hands a value from one buffer to another (into a loop, round it, out of a branch or out of
    the program), the back end moves the bytes. No such move overwrites the source of another.
    """

    kind: Kind
    nbytes: int
    index: int = 0  # of the argument's or result's leaf; in the arena, the offset in bytes
    donor: int | None = None  # the argument leaf whose memory a result may take
    live: tuple[int, int] = (0, 0)  # the first and last step that need it
