"""How LLVM IR spells types and constants."""

from __future__ import annotations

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
        with np.errstate(all="ignore"):
            rounded = float(np.dtype(f"f{FLOATS[element] // 8}").type(number))
        return f"0x{struct.pack('>d', rounded).hex()}"
    bits = width(element)
    return str(int(number) & 1 if bits == 1 else (int(number) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
