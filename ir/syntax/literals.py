"""Constants and strings as text, in both directions and bit for bit. Whole arrays go through NumPy."""

from __future__ import annotations

import codecs
import functools
import math
import re
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ..support.errors import BadValue
from ..types.convert import bits_of, convert, widen
from ..types.dtypes import BITS, F64, KIND, NAME, STRING, TOKEN, DType, integer_range, real_type, unsigned_type
from ..types.shape import Shape

ELIDED = "{...}"
QUOTED = r'"(?:[^"\\\n]++|\\.)*+"'
_MAX_EMPTY_ROWS = 1 << 16  # an empty array with more rows than this is written as `{}`

_ESCAPES = {byte: f"\\{byte:03o}" for byte in (*range(32), *range(127, 256))}
_ESCAPES |= {ord(char): f"\\{letter}" for char, letter in zip('"\\\n\r\t', '"\\nrt')}
_ESCAPED = re.compile(r"""(?:[^\\]++|\\[abfnrtv'"\\]|\\[0-3][0-7]{2}|\\[0-7]{1,2}(?![0-7])|\\x[0-9a-fA-F]{2})*+""")


def quote(value: str | bytes) -> str:
    """A string with C's escapes, in ASCII."""
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return f'"{data.decode("latin-1").translate(_ESCAPES)}"'


def unquote_bytes(text: str) -> bytes:
    if not re.fullmatch(QUOTED, text) or not _ESCAPED.fullmatch(text[1:-1]):
        raise BadValue(f"expected a string in double quotes with C's escapes, found {text[:40]!r}")
    return codecs.decode(text[1:-1].encode(errors="surrogatepass"), "unicode_escape").encode("latin-1")


@functools.lru_cache(maxsize=1024)
def unquote(text: str) -> str:
    try:
        return unquote_bytes(text).decode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise BadValue(f"the string {text[:40]} is not UTF-8") from None


def write_literal(array: np.ndarray) -> str:
    if KIND[array.dtype] == "o" and array.dtype != STRING:
        return "token" if array.dtype == TOKEN else ELIDED
    if not array.size:
        dims = _written_dims(array.shape)
        return "{}" if math.prod(dims[:-1]) > _MAX_EMPTY_ROWS else _skeleton(dims, "").replace(",", ", ")
    words = _write_elements(array.ravel())
    for size in reversed(array.shape):
        words = ["{" + ", ".join(words[start : start + size]) + "}" for start in range(0, len(words), size)]
    return words[0]


def _write_elements(flat: np.ndarray) -> list[str]:
    kind = KIND[flat.dtype]
    if kind == "c":
        parts = _write_floats(flat.view(real_type(flat.dtype)))
        return list(map("({}, {})".format, parts[::2], parts[1::2]))
    if kind == "f":
        return _write_floats(flat)
    spell = {"b": ("false", "true").__getitem__, "o": quote}.get(kind, str)
    return list(map(spell, widen(flat).tolist()))


def _write_floats(flat: np.ndarray) -> list[str]:
    with np.errstate(all="ignore"):
        wide = widen(flat)
        words = wide.astype(str).tolist()
        # Readers go through f64, and rounding twice misreads the shortest spelling of a very few f32 values.
        suspect = wide != (wide if wide.dtype == F64 else np.array(words, F64).astype(wide.dtype))
        for at in np.flatnonzero(suspect):
            bits = int(bits_of(flat[at : at + 1])[0])
            words[at] = _write_nan(flat.dtype, bits) if np.isnan(wide[at]) else repr(float(wide[at]))
    return [word if word == "-0.0" else word.removesuffix(".0") for word in words]  # XLA reads `-0` as +0


@functools.cache
def _nan_fields(dtype: DType) -> tuple[int, int, int]:
    """The bits of a type's usual NaN, the mask of its sign, and that of its payload. Some types lack the last two."""
    samples = convert(np.array([np.nan, -np.nan, np.inf]), dtype)
    usual, negative, _ = bits_of(samples).tolist()
    has_payload = np.isinf(widen(samples)[2])
    return usual, usual ^ negative, (1 << ml_dtypes.finfo(dtype).nmant) - 1 if has_payload else 0


def _write_nan(dtype: DType, bits: int) -> str:
    usual, sign, payload = _nan_fields(dtype)
    return ("-nan" if bits & sign else "nan") + (f"({bits & payload:#x})" if (bits ^ usual) & payload else "")


def _read_nan(dtype: DType, word: str) -> int:
    usual, sign, payload = _nan_fields(dtype)
    bits = usual | sign if "-" in word else usual
    if "#" not in word:
        return bits
    given = int(word.partition("#")[2], 16)
    if not 0 < given <= payload:
        raise BadValue(f"a NaN of type {NAME[dtype]} cannot have the payload {given:#x}")
    return bits & ~payload | given


def _written_dims(dims: Sequence[int]) -> Sequence[int]:
    """The axes that show as braces: none after an empty one."""
    return dims[: dims.index(0) + 1] if 0 in dims else dims


def _skeleton(dims: Sequence[int], element: str) -> str:
    """A constant's punctuation."""
    for size in reversed(dims):
        element = "{" + ",".join([element] * size) + "}"
    return element


_SCALAR = re.compile(r"[\w.+-]++(?:\(0x\w++\))?|\((?:[^()]++|\(0x\w++\))*+\)|" + QUOTED)
_STRINGS = re.compile(rf"\{{(?:[\s,{{}}]*+{QUOTED})*+")
_PAYLOAD = re.compile(r"nan\(0x([0-9a-fA-F]{1,16})\)")
_ONLY_PUNCTUATION = dict.fromkeys(code for code in range(128) if chr(code) not in "{}(),")
_NO_BRACKETS = str.maketrans("{}()", "    ")


def literal_end(text: str, start: int, shape: Shape) -> int:
    """Where the constant of this shape that begins at `start` ends."""
    if empty := re.compile(r"\{\s*(\.\.\.\s*)?\}").match(text, start):
        return empty.end()
    if not shape.dims:
        end = _SCALAR.match(text, start)
    elif opening := _STRINGS.match(text, start):
        end = re.compile(r"\}" + r"\s*+\}" * (len(_written_dims(shape.dims)) - 1)).search(text, opening.end())
    else:
        end = None
    if not end:
        raise BadValue(f"expected the elements of {shape}, found {text[start : start + 20]!r}")
    return end.end()


def read_literal(text: str, shape: Shape) -> np.ndarray:
    dtype = shape.dtype
    dims = shape.dims
    kind = KIND[shape.dtype]
    if (dtype == TOKEN and text == "token") or (not shape.size and text == "{}"):
        return np.zeros(dims, dtype)
    strings = re.findall(QUOTED, text) if dtype == STRING else []
    text = re.sub(QUOTED, '"', text) if strings else _PAYLOAD.sub(r"nan#\1", text)
    written = _written_dims(dims)
    if (
        math.prod(size for size in written if size) > len(text)
        or text.translate(_ONLY_PUNCTUATION) != _skeleton(written, "(,)" if kind == "c" else "")
        or re.search(r"[})]\s*+[^,}]", text)
        or re.search(r"[{(]\s*+[^,{]", text[::-1])
    ):
        raise BadValue(f"the constant's braces and commas do not give it the shape {shape}")
    bare = text.translate(_NO_BRACKETS)
    if not shape.size and not bare.replace(",", "").strip():
        return np.zeros(dims, dtype)
    try:
        if kind == "o" and (dtype != STRING or {word.strip() for word in bare.split(",")} != {'"'}):
            raise ValueError("only strings in quotes can be written")
        flat = np.array(list(map(unquote_bytes, strings)), STRING) if strings else _read_numbers(bare, dtype)
        return flat.reshape(dims)
    except (ValueError, OverflowError) as error:
        raise BadValue(
            f"invalid element in a constant of {shape}: {str(getattr(error, 'cause', error))[:100]}"
        ) from None


def _read_numbers(text: str, dtype: DType) -> np.ndarray:
    if "_" in text:  # which Python's numbers allow
        raise ValueError("a number cannot hold '_'")
    if KIND[dtype] in "fc":
        return _read_floats(text, real_type(dtype)).view(dtype)
    if KIND[dtype] == "b":
        text = text.replace("true", " 1 ").replace("false", " 0 ")
    numbers = list(map(int, text.split(",")))
    low, high = (0, 1) if KIND[dtype] == "b" else integer_range(dtype)
    for extreme in (min(numbers), max(numbers)):
        if not low <= extreme <= high:
            raise ValueError(f"{extreme} is out of range")
    return convert(np.array(numbers, np.int64 if low else np.uint64), dtype)


def _read_floats(text: str, dtype: DType) -> np.ndarray:
    exact = np.array(re.sub(r"nan#[0-9a-fA-F]+", "nan", text).split(","), F64)
    values = convert(exact, dtype)
    rounded = widen(values)
    lost = (np.isnan(exact) != np.isnan(rounded)) | (np.isinf(exact) != np.isinf(rounded))
    if BITS[dtype] < 8:  # these have neither, and saturate
        lost |= np.abs(exact) > 1.25 * float(ml_dtypes.finfo(dtype).max)
    if lost.any():
        raise ValueError(f"{exact[lost][0]} is out of range")
    if (nans := np.flatnonzero(np.isnan(exact))).size:
        words = text.split(",")
        values.view(unsigned_type(dtype))[nans] = [_read_nan(dtype, words[at]) for at in nans]
    return values
