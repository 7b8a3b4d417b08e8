"""Transposes in registers, by shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...ir import ops
from ..loops.affine import Element, Index
from ..loops.kernels import KernelBuilder, Local
from ..loops.nodes import arithmetic


def transposed(vectors: Sequence[Any], lanes: int) -> Sequence[Any]:
    """Each square of them. For 2 vectors of 4 lanes, [a b | e f] and [c d | g h] give [a c | e g] and [b d | f h].

    Each round swaps the two off-diagonal quarters of every block, for blocks of half the last round's size.
    """
    side = len(vectors)
    for half in (1 << power for power in reversed(range(side.bit_length() - 1))):
        upper = [lanes + j - half if j & half else j for j in range(lanes)]
        lower = [lanes + j if j & half else j + half for j in range(lanes)]
        vectors = [vectors[i & ~half].shuffle(lower if i & half else upper, vectors[i | half]) for i in range(side)]
    return vectors


def transpose_rows(
    b: KernelBuilder,
    direction: str,
    first: Element,
    count: Local,
    length: Local,
    block: tuple[int, int],
    place: Callable[[Index], Element],
    scale: Local | None = None,
) -> None:
    """From `count` rows that follow each other "in" to a lane each, or back "out", multiplied by `scale`.

    `place` says where the vector of each column is kept. A `block` is all the lanes by a few columns. The last block
    overlaps the one before, and spare lanes take the last row.
    """
    lanes, side = block
    last = (count - 1) * length
    starts = [0, *((length * lane).apply(ops.minimum, last).as_index() for lane in range(1, lanes))]
    for number in b.span(0, arithmetic("div", length.as_index() + (side - 1), side)):
        column = b.least(number * side, length.as_index() - side)
        runs = [first.after(column + start) for start in starts]
        if direction == "in":
            rows = [b.load(run, side) for run in runs]
            for at, vector in enumerate(transposed([_joined(rows[row::side], side) for row in range(side)], lanes)):
                b.put(place(column + at), vector, lanes)
            continue
        columns = [b.load(place(column + at), lanes) for at in range(side)]
        rows = transposed(columns if scale is None else [vector * scale for vector in columns], lanes)
        for lane in reversed(range(lanes)):  # so what spare lanes write is overwritten
            row, start = rows[lane % side], lane - lane % side
            b.put(runs[lane], row if side == lanes else row.shuffle(range(start, start + side)), side)


def _joined(vectors: Sequence[Local], lanes: int) -> Local:
    """A power of two of them, each with so many lanes."""
    while len(vectors) > 1:
        lanes *= 2
        vectors = [low.shuffle(range(lanes), high) for low, high in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
