"""Buffers that change roles at the end of a loop's trip, where they would otherwise be copied.

A stencil writes its new grid to a temporary, which then becomes the state. With two time levels, the moves are
`current -> previous` and `temporary -> current`, so three buffers take turns.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

from ...ir.plan.buffers import Buffer, Move

WORTH_ROTATING = 1 << 12  # bytes
_LONGEST_CHAIN = 2  # moves. Each makes the loop's code one trip longer.


def rotating_moves(leaving: Sequence[Move], state: Set[Buffer], start: int, end: int) -> list[Move]:
    """Those of a trip's last moves that need no copy, in their order. The loop lasts from `start` to `end`."""
    by_source: dict[Buffer, Move] = {}
    read_later: set[Buffer] = set()
    for move in reversed(leaving):
        source, target, shape = move
        is_whole = source.nbytes == target.nbytes == shape.nbytes >= WORTH_ROTATING
        if is_whole and target in state and target not in read_later:
            by_source[source] = move
        read_later.add(source)
    chains = []
    for source, move in by_source.items():
        is_temporary = source.kind in ("arena", "private") and start < source.live[0] and source.live[1] <= end
        if is_temporary and source not in state:
            chains.append([move])
            while len(chains[-1]) < _LONGEST_CHAIN and (move := by_source.get(move.target)):
                chains[-1].append(move)
    # All must come round after the same number of trips.
    lengths = range(1, _LONGEST_CHAIN + 1)
    options = ([move for chain in chains if len(chain) >= count for move in chain[:count]] for count in lengths)
    best = max(options, key=lambda moves: sum(move.shape.nbytes for move in moves))
    return [move for move in leaving if move in best]
