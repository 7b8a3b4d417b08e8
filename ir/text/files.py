"""A module's file as text: XLA also dumps compressed files, and protocol buffers."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from typing import Any

from ..values.memory import require_fits

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}
_CHUNK = 1 << 24  # bytes
_COPIES = 4  # that reading a text makes of it
# The start of a message's first field. The tag of a later one is a control character, which no text holds.
_PROTO = re.compile(rb"\n(?!\x00)(?P<length>[\x80-\xff]{0,9}+[\x00-\x7f])(?=.{0,4096}?[\x10\x12\x1a])", re.DOTALL)


def unpacked(data: bytes) -> bytes:
    """The content of a gzip, bzip2 or xz file. Any other is its own content."""
    opener = next((opener for magic, opener in _OPENERS.items() if data.startswith(magic)), None)
    if opener is None:
        return data
    content = bytearray()
    try:
        with opener(io.BytesIO(data)) as file:
            while chunk := file.read(_CHUNK):
                content += chunk
                require_fits(_COPIES * len(content), "the unpacked file")
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"it cannot be unpacked ({error})") from None
    return bytes(content)


def decoded(data: bytes) -> str:
    """Text is in UTF-8, or in the UTF-16 that a redirection in PowerShell writes."""
    data = unpacked(data)
    return _printed(data) if _PROTO.match(data) else data.decode(json.detect_encoding(data))


def _printed(message: bytes) -> str:
    """An `HloSnapshot` starts with an `HloProto`, that with an `HloModuleProto`, and that with its name."""
    from jaxlib import _hlo  # pyright: ignore[reportAttributeAccessIssue]

    while _PROTO.match(inner := _first_field(message)):
        message = inner
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    try:
        return _hlo.HloModule.from_serialized_hlo_module_proto(message).to_string(options)
    except RuntimeError as error:
        raise ValueError(f"it is neither text nor an HLO proto that this jaxlib reads ({str(error)[:200]})") from None


def _first_field(message: bytes) -> bytes:
    start = _PROTO.match(message)
    assert start is not None
    length = sum((byte & 0x7F) << (7 * at) for at, byte in enumerate(start["length"]))
    return message[start.end() : start.end() + length]
