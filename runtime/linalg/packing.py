"""Between matrices that lie one after another, and a group of them that lies lane by lane.

These functions know no sizes, so all programs share them. The lanes that a last group has to spare repeat its last
matrix, and so they write the same values to the same place.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.types.dtypes import F32, S32
from ..llvm.conversions import register_type
from ..llvm.interleaved import concatenated
from ..llvm.spelling import width
from ..llvm.writer import Function, Unit, Value
from ..loops.affine import Element
from ..loops.kernels import KernelBuilder, Subscript

BLOCK_BYTES = 16  # CPUs shuffle quickest within this much of a vector
_PARAMETERS = {"matrices": "ptr", "packed": "ptr", "numbers": "i64", "count": "i64"}


def move(
    unit: Unit, b: KernelBuilder, direction: str, matrices: Element, packed: Element, size: int, count: Subscript
) -> None:
    """ "in" to the builder's lanes or "out" of them, for `count` matrices of `size` elements."""
    if b.lanes == 1:
        return b.copy(matrices, packed, size) if direction == "in" else b.copy(packed, matrices, size)
    reals = matrices.parts()
    element = register_type(F32 if matrices.dtype == S32 else reals[0].dtype)
    b.call(
        unit.link(pack if direction == "in" else unpack, element, b.lanes), matrices, packed, size * len(reals), count
    )


def pack(unit: Unit, name: str, element: str, lanes: int) -> None:
    """Each of the `count` matrices has so many `numbers`."""
    f = Function(unit, name, _PARAMETERS, flags="")
    _, packed, numbers, _ = f.parameters
    starts = _starts(f, element, lanes)
    side = 8 * BLOCK_BYTES // width(element)
    whole = numbers & -side
    with f.loop(0, whole, side) as loop:
        runs = [f.load(start.offset(loop.index, element), element, side) for start in starts]
        for number, vector in enumerate(_transposed([concatenated(runs[row::side]) for row in range(side)])):
            f.store(packed.offset((loop.index + number) * lanes, element), vector)
    with f.loop(whole, numbers) as loop:
        vector = f.value(element, 0, lanes)
        for lane, start in enumerate(starts):
            one = f.load(start.offset(loop.index, element), element)
            vector = f.emit(element, lanes, f"insertelement {vector}, {one}, i32 {lane}")
        f.store(packed.offset(loop.index * lanes, element), vector)
    f.do("ret void")


def unpack(unit: Unit, name: str, element: str, lanes: int) -> None:
    f = Function(unit, name, _PARAMETERS, flags="")
    _, packed, numbers, _ = f.parameters
    starts = _starts(f, element, lanes)
    side = 8 * BLOCK_BYTES // width(element)
    whole = numbers & -side
    with f.loop(0, whole, side) as loop:
        places = [packed.offset((loop.index + number) * lanes, element) for number in range(side)]
        rows = _transposed([f.load(place, element, lanes) for place in places])
        for lane, start in enumerate(starts):
            first = lane - lane % side
            f.store(start.offset(loop.index, element), rows[lane % side].shuffle(range(first, first + side)))
    with f.loop(whole, numbers) as loop:
        vector = f.load(packed.offset(loop.index * lanes, element), element, lanes)
        for lane, start in enumerate(starts):
            f.store(start.offset(loop.index, element), vector.shuffle([lane]))
    f.do("ret void")


def _starts(f: Function, element: str, lanes: int) -> list[Value]:
    matrices, _, numbers, count = f.parameters
    return [matrices.offset(f.intrinsic("smin", count - 1, lane) * numbers, element) for lane in range(lanes)]


def _transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """Transposes each square of them: for 2 vectors, [a b | e f] and [c d | g h] give [a c | e g] and [b d | f h]."""
    side = len(vectors)
    half = side // 2
    lanes = vectors[0].lanes

    def zipped(x: Value, y: Value, start: int) -> Value:
        taken = [block + start + at for block in range(0, lanes, side) for at in range(half)]
        return x.shuffle([pick for lane in taken for pick in (lane, lanes + lane)], y)

    for _ in range(side.bit_length() - 1):
        vectors = [zipped(x, y, start) for x, y in zip(vectors[:half], vectors[half:]) for start in (0, half)]
    return vectors
