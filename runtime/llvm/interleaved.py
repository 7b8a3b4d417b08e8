"""Complex numbers in registers, as they lie in memory: each is one integer, with its real part in the low half.

The passes leave nothing to do on these but to move them, and to take them apart or put them together.
"""

from __future__ import annotations

from .spelling import vector_type, width
from .writer import Value

NEAR = 4  # lanes at most this far apart are moved by one wide load or store


def _recast(value: Value, element: str, lanes: int) -> Value:
    return value.function.emit(element, lanes, f"bitcast {value} to {vector_type(element, lanes)}")


def as_floats(z: Value) -> Value:
    """Twice as many lanes."""
    return _recast(z, "float" if z.element == "i64" else "double", 2 * z.lanes)


def from_floats(floats: Value) -> Value:
    return _recast(floats, f"i{2 * width(floats.element)}", floats.lanes // 2)


def part(number: int, z: Value) -> Value:
    """0 is the real one."""
    return as_floats(z).shuffle(range(number, 2 * z.lanes, 2))


def joined(real: Value, imag: Value) -> Value:
    count = real.lanes
    if count == 1:
        bits = f"i{2 * width(real.element)}"
        return real.bits.resize(bits) | imag.bits.resize(bits) << width(real.element)
    return from_floats(real.shuffle([lane // 2 + lane % 2 * count for lane in range(2 * count)], imag))


def concatenated(vectors: list[Value]) -> Value:
    """A power of two of them."""
    while len(vectors) > 1:
        vectors = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def doubled(mask: Value | None) -> Value | None:
    """The mask of the floats, for that of the complex numbers."""
    if mask is None:
        return None
    owners = [lane // 2 for lane in range(2 * mask.lanes)]
    if (known := mask.set_lanes) is not None:
        return mask.function.vector("i1", [owner in known for owner in owners])
    return mask.shuffle(owners)
