"""A static library, as `ar` and `ranlib` would write it: object files, after an index of their symbols."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence

_MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60
_ALIGNMENT = 8  # of each member's content, which Apple's linker asks for
_ELF = b"\x7fELF"
_ELF_SYMBOL_TABLE = 2  # a section's type
_MACH_O_SYMBOL_TABLE = 2  # a load command
_MACH_O_DEFINED_GLOBAL = 0x0F  # the low bits of a symbol's type


def archive(objects: Sequence[bytes]) -> bytes:
    """In GNU's dialect for ELF, and in BSD's for Mach-O."""
    is_elf = objects[0].startswith(_ELF)
    member, index, symbols_of = (
        (_gnu_member, _gnu_index, _elf_symbols) if is_elf else (_bsd_member, _bsd_index, _mach_o_symbols)
    )
    members = [member(f"{number}.o", code) for number, code in enumerate(objects)]
    owners = {symbol: number for number, code in enumerate(objects) for symbol in symbols_of(code)}
    first = len(_MAGIC) + len(index(dict.fromkeys(owners, 0)))
    starts = list(itertools.accumulate(map(len, members), initial=first))
    return b"".join([_MAGIC, index({symbol: starts[number] for symbol, number in owners.items()}), *members])


def _with_header(name: str, content: bytes) -> bytes:
    """It has no date and no owner, so that equal code gives equal bytes."""
    content += bytes(-(_HEADER_BYTES + len(content)) % _ALIGNMENT)
    return f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n".encode() + content


def _gnu_member(name: str, content: bytes) -> bytes:
    return _with_header(f"{name}/", content)


def _bsd_member(name: str, content: bytes) -> bytes:
    """The name comes before the content, and pads the header to a multiple of the alignment."""
    padded = name.encode().ljust(12, b"\0")
    return _with_header(f"#1/{len(padded)}", padded + content)


def _gnu_index(starts: dict[bytes, int]) -> bytes:
    numbers = struct.pack(f">{len(starts) + 1}I", len(starts), *starts.values())
    return _gnu_member("", numbers + b"".join(symbol + b"\0" for symbol in starts))


def _bsd_index(starts: dict[bytes, int]) -> bytes:
    names = b"".join(symbol + b"\0" for symbol in starts)
    offsets = itertools.accumulate((len(symbol) + 1 for symbol in starts), initial=0)
    pairs = b"".join(struct.pack("<II", *pair) for pair in zip(offsets, starts.values()))
    return _bsd_member("__.SYMDEF", struct.pack("<I", len(pairs)) + pairs + struct.pack("<I", len(names)) + names)


def _text_at(code: bytes, start: int) -> bytes:
    return code[start : code.index(b"\0", start)]


def _elf_symbols(code: bytes) -> Iterator[bytes]:
    """The global symbols that a 64-bit little-endian object defines."""
    table, entry_bytes, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, table + number * entry_bytes) for number in range(count)]
    for kind, start, nbytes, linked in sections:
        if kind == _ELF_SYMBOL_TABLE:
            _, names, _, _ = sections[linked]
            for name, info, section in struct.iter_unpack("<IBxH16x", code[start : start + nbytes]):
                is_global = info >> 4 != 0
                if is_global and section:
                    yield _text_at(code, names + name)


def _mach_o_symbols(code: bytes) -> Iterator[bytes]:
    header = struct.Struct("<16xI12x")
    symbol = struct.Struct("<IB11x")
    at = header.size
    for _ in range(header.unpack_from(code)[0]):
        command, nbytes = struct.unpack_from("<II", code, at)
        if command == _MACH_O_SYMBOL_TABLE:
            start, count, names = struct.unpack_from("<8xIII", code, at)
            for name, kind in symbol.iter_unpack(code[start : start + count * symbol.size]):
                if kind & _MACH_O_DEFINED_GLOBAL == _MACH_O_DEFINED_GLOBAL:
                    yield _text_at(code, names + name)
        at += nbytes
