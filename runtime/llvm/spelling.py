"""How LLVM IR spells types and constants."""

from __future__ import annotations

import functools
import struct

import numpy as np

FLOATS = {"half": 16, "float": 32, "double": 64}


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def width(element: str) -> int:
    return FLOATS.get(element) or (64 if element == "ptr" else int(element[1:]))


def split_type(kind: str) -> tuple[str, int]:
    if kind[0] != "<":
        return kind, 1
    lanes, _, element = kind[1:-1].split()
    return element, int(lanes)


def constant_text(element: str, number: float) -> str:
    if element == "ptr":
        assert not number, "generated code holds no address"
        return "null"
    if element in FLOATS:
        return _float_text(element, struct.pack(">d", number))
    return _integer_text(element, int(number))


@functools.lru_cache(maxsize=4096)
def _float_text(element: str, double: bytes) -> str:
    """Keyed by its bytes, since -0.0 == 0.0."""
    with np.errstate(all="ignore"):
        rounded = float(np.dtype(f"f{FLOATS[element] // 8}").type(*struct.unpack(">d", double)))
    return f"0x{struct.pack('>d', rounded).hex()}"


@functools.lru_cache(maxsize=4096)
def _integer_text(element: str, number: int) -> str:
    bits = width(element)
    return str(number & 1 if bits == 1 else (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
