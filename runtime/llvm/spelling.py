"""How LLVM IR spells types and constants."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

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


def type_suffix(element: str, lanes: int) -> str:
    """As an intrinsic's name has it: "v8f32"."""
    short = f"f{FLOATS[element]}" if element in FLOATS else element.replace("ptr", "p0")
    return short if lanes == 1 else f"v{lanes}{short}"


def bytes_text(data: bytes) -> str:
    escaped = "\\" + data.hex("\\") if data else ""
    return f'[{len(data)} x i8] c"{escaped}"'


def constant_in(text: str) -> float | None:
    """The number in every lane, if the text is a constant. Integers read as signed."""
    text = text.split()[-1].rstrip(")") if text.startswith("splat") else text
    if text.startswith("0x"):
        return struct.unpack(">d", bytes.fromhex(text[2:]))[0]
    return int(text) if text.lstrip("-").isdigit() else None


def set_lanes_in(text: str) -> list[int] | None:
    """Those of a mask, if the text is a constant."""
    if not text.startswith("<i1 "):
        return None
    return [lane for lane, item in enumerate(text[1:-1].split(", ")) if item == "i1 1"]


def constant_text(element: str, number: float) -> str:
    if element == "ptr":
        assert not number, "generated code holds no address"
        return "null"
    if element in FLOATS:
        return _float_text(element, struct.pack(">d", number))
    return _integer_text(element, int(number))


def vector_text(element: str, numbers: Sequence[float]) -> str:
    """A program repeats a few shuffles and masks. Floats are not kept, since -0.0 == 0.0."""
    return (_vector_text if element in FLOATS else _kept_vector_text)(element, tuple(numbers))


def _vector_text(element: str, numbers: tuple[float, ...]) -> str:
    return f"<{', '.join(f'{element} {constant_text(element, number)}' for number in numbers)}>"


_kept_vector_text = functools.lru_cache(maxsize=1024)(_vector_text)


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
