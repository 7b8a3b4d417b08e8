"""TensorFlow's flat form of strings: a uint64 offset for each element, then each as a varint length and its bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..support.errors import BadType, BadValue

_OFFSET = np.dtype("<u8")


def as_bytes(string: Any) -> bytes:
    """One element of a string array. Text is stored as UTF-8."""
    if isinstance(string, bytes | bytearray | memoryview):
        return bytes(string)
    if not isinstance(string, str):
        raise BadType(f"a string is bytes or text, not {type(string).__name__}")
    try:
        return string.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise BadValue(f"this text has no UTF-8 form: {error}") from None


def string_array(values: Any) -> np.ndarray:
    """A new array of `bytes`, from nested strings."""
    nested = np.array(values, object)
    return np.array([as_bytes(string) for string in nested.flat], object).reshape(nested.shape)


def encode_varint(number: int) -> bytes:
    groups = bytearray()
    while number >= 0x80:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])


def read_varint(data: bytes, start: int) -> tuple[int, int]:
    """The number that begins at `start`, and where it ends."""
    number = 0
    for count, group in enumerate(data[start : start + 10]):
        number |= (group & 0x7F) << 7 * count
        if group < 0x80 and number < 1 << 64:
            return number, start + count + 1
    raise BadValue(f"the varint at byte {start} {'is cut short' if start + 10 > len(data) else 'is past 64 bits'}")


def encode_string(string: bytes) -> bytes:
    return encode_varint(len(string)) + string


def read_string(data: bytes, start: int) -> tuple[bytes, int]:
    """The string that begins at `start`, and where it ends."""
    length, start = read_varint(data, start)
    if length > len(data) - start:
        raise BadValue(f"a string's length of {length} runs past the end: {len(data) - start} bytes are left")
    return data[start : start + length], start + length


def encode_strings(array: np.ndarray) -> bytes:
    encoded = [encode_string(as_bytes(string)) for string in array.flat]
    offsets = list(itertools.accumulate(map(len, encoded), initial=0))[:-1]
    return np.array(offsets, _OFFSET).tobytes() + b"".join(encoded)


def decode_strings(data: bytes, dims: Sequence[int]) -> np.ndarray:
    count = math.prod(dims)
    table = count * _OFFSET.itemsize
    if len(data) < table:
        raise BadValue(f"the offset table is too short: {count} strings need {table} bytes, and there are {len(data)}")
    offsets = np.frombuffer(data, _OFFSET, count).tolist()
    strings: dict[int, bytes] = {}  # elements may share an offset, and then share the memory too
    for index, offset in enumerate(offsets):
        if table + offset >= len(data):
            raise BadValue(f"the offset {offset} of string {index} is out of range for {len(data) - table} bytes")
        if offset not in strings:
            strings[offset], _ = read_string(data, table + offset)
    return np.array([strings[offset] for offset in offsets], object).reshape(dims)
