"""Reads TensorFlow's spec strings, such as "xs: N * T" and "T: {float, int32} = DT_FLOAT", into OpDef's fields."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..support.errors import BadValue
from ..types import dtypes


class ArgDef(NamedTuple):
    """An input or an output. Exactly one of `type`, `type_attr` and `type_list_attr` is set."""

    name: str
    type: str | None = None
    type_attr: str | None = None
    number_attr: str | None = None
    type_list_attr: str | None = None
    is_ref: bool | None = None


class AttrDef(NamedTuple):
    """An attribute. In a `default`, a shape is a list of sizes or "*", and a tensor is {dtype, shape, values}."""

    name: str
    type: str
    default: Any = None
    minimum: int | None = None
    allowed: list[str] | None = None


_ALIASES = {"float32": "float", "float64": "double", "float16": "half"}
_QUANTIZED = ["qint8", "quint8", "qint32", "qint16", "quint16"]
_NUMBERS = [
    *("float", "double", "int32", "uint8", "int16", "int8", "complex64", "int64", "qint8", "quint8", "qint32"),
    *("bfloat16", "qint16", "quint16", "uint16", "complex128", "half", "uint32", "uint64"),
]
_REALS = [name for name in _NUMBERS if name not in _QUANTIZED and not name.startswith("complex")]
_CLASSES = {
    **dict.fromkeys(("numbertype", "numerictype"), _NUMBERS),
    **dict.fromkeys(("realnumbertype", "realnumerictype"), _REALS),
    "quantizedtype": _QUANTIZED,
}
TYPE_NAME = {
    dtype: name if dtypes.KIND[dtype] == "o" else _ALIASES.get(dtype.name, dtype.name)
    for dtype, name in dtypes.NAME.items()
}
# Each type that a spec may name, and the element type that we run it as, if any.
TYPES: dict[str, dtypes.DType | None] = {
    **{name: dtype for dtype, name in TYPE_NAME.items() if dtype != dtypes.TOKEN},
    **dict.fromkeys([*_QUANTIZED, "variant"]),
}

_NAME = r"[A-Za-z][A-Za-z0-9_]*"
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_TOKEN = re.compile(rf"(?:\s|#[^\n]*)*+({_QUOTED}|>=|(?:[\w.]|(?<=[0-9.][eE])[+-])+|.|\Z)", re.ASCII | re.DOTALL)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|[xX][0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_CONTROLS = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\""))
_BOOLS = {**dict.fromkeys(("true", "True", "t", "1"), True), **dict.fromkeys(("false", "False", "f", "0"), False)}
_MAX_DEPTH = 8  # of messages in a default


def parse_arg(spec: str, attrs: Mapping[str, AttrDef]) -> ArgDef:
    name, rest = _split_name(spec, "[a-z][a-z0-9_]*", "lower-case letters, digits and underscores")
    ref = re.fullmatch(r"Ref\s*\((.*)\)", rest, re.DOTALL)
    form = re.fullmatch(rf"(?:({_NAME})\s*\*\s*)?({_NAME})", ref[1].strip() if ref else rest)
    if not form:
        raise BadValue("expected a type, `T`, `N * T`, or one of these in `Ref(...)`")
    number, kind = form.groups()
    arg = ArgDef(name, number_attr=number, is_ref=True if ref else None)
    if number and (number not in attrs or attrs[number].type != "int"):
        raise BadValue(f"the length {number} must be declared as an int attribute")
    if is_type_name(kind):
        return arg._replace(type=_ALIASES.get(kind, kind))
    if kind not in attrs:
        raise BadValue(f"{kind} is neither an element type nor an attribute")
    if attrs[kind].type == "type":
        return arg._replace(type_attr=kind)
    if attrs[kind].type != "list(type)" or number:
        raise BadValue(f"the attribute {kind} is a {attrs[kind].type}, which cannot give this argument's type")
    return arg._replace(type_list_attr=kind)


def parse_attr(spec: str) -> AttrDef:
    name, rest = _split_name(spec, _NAME, "letters, digits and underscores")
    tokens = _Tokens(rest)
    is_list = tokens.accept("list")
    if is_list:
        tokens.expect("(")
    kind, allowed = _read_kind(tokens)
    if is_list:
        tokens.expect(")")
    minimum = default = None
    if tokens.accept(">="):
        minimum = _integer(_read_value(tokens))
        if not (minimum >= 0 if is_list else kind == "int"):
            raise BadValue("a minimum applies to an int, or from 0 up to the length of a list")
    if tokens.accept("="):
        value = _read_value(tokens)
        if is_list != isinstance(value, list):
            raise BadValue("a default is in brackets if, and only if, the attribute is a list")
        default = [_DEFAULTS[kind](item) for item in value] if is_list else _DEFAULTS[kind](value)
    tokens.expect("")
    return AttrDef(name, f"list({kind})" if is_list else kind, default, minimum, allowed)


def is_type_name(name: str) -> bool:
    return name in TYPES or name in _ALIASES


def _split_name(spec: str, pattern: str, alphabet: str) -> tuple[str, str]:
    name, colon, rest = spec.partition(":")
    if not colon or not re.fullmatch(pattern, name.rstrip()):
        raise BadValue(f"expected a name and a colon; the name starts with a letter and has {alphabet}")
    return name.rstrip(), rest.strip()


class _Tokens:
    """Words, quoted strings and marks. The end is an empty token."""

    def __init__(self, text: str) -> None:
        self._rest = [token for token in reversed(_TOKEN.findall(text)) if token]

    def peek(self) -> str:
        return self._rest[-1] if self._rest else ""

    def take(self) -> str:
        if not self._rest:
            raise BadValue("it ends too soon")
        return self._rest.pop()

    def accept(self, token: str) -> bool:
        return self.peek() == token and bool(self.take())

    def expect(self, token: str) -> None:
        if self.peek() != token:
            wanted, found = (repr(text) if text else "the end" for text in (token, self.peek()))
            raise BadValue(f"expected {wanted}, found {found}")
        del self._rest[-1:]

    def at_string(self) -> bool:
        return len(self.peek()) > 1 and self.peek()[0] in "'\""


def _read_kind(tokens: _Tokens) -> tuple[str, list[str] | None]:
    word = tokens.take()
    if word in _DEFAULTS:
        return word, None
    if word in _CLASSES:
        return "type", [*_CLASSES[word]]
    if word != "{":
        raise BadValue(f"{word!r} is not a kind of attribute: use {', '.join(_DEFAULTS)}, a list or a set")
    kind = "string" if tokens.at_string() else "type"
    allowed = []
    while not allowed or (tokens.accept(",") and tokens.peek() != "}"):
        if kind == "string" and tokens.at_string():
            allowed.append(_text(_unquoted(tokens.take())))
        elif kind == "type" and (tokens.peek() in _CLASSES or is_type_name(tokens.peek())):
            word = tokens.take()
            allowed += _CLASSES.get(word, [_ALIASES.get(word, word)])
        else:
            raise BadValue(f"a set holds element types or quoted strings alone, not {tokens.peek()!r}")
    tokens.expect("}")
    return kind, allowed


def _read_value(tokens: _Tokens, depth: int = 0) -> Any:
    """Protobuf's text form: bytes for a string, a list, a dict of lists for a message, and text for any other word."""
    if depth > _MAX_DEPTH:
        raise BadValue("the default nests too deeply")
    if tokens.at_string():
        pieces = []
        while tokens.at_string():
            pieces.append(_unquoted(tokens.take()))
        return b"".join(pieces)
    if tokens.accept("["):
        items = [] if tokens.peek() == "]" else [_read_value(tokens, depth + 1)]
        while tokens.accept(","):
            items.append(_read_value(tokens, depth + 1))
        tokens.expect("]")
        return items
    word = tokens.take()
    if word not in ("{", "<"):
        return word + tokens.take() if word == "-" else word
    message: dict[str, list[Any]] = {}
    while not tokens.accept("}" if word == "{" else ">"):
        field = tokens.take()
        if not tokens.accept(":") and tokens.peek() not in ("{", "<", "["):
            tokens.expect(":")
        value = _read_value(tokens, depth + 1)
        message.setdefault(field, []).extend(value if isinstance(value, list) else [value])
        if tokens.peek() in (",", ";"):
            tokens.take()
    return message


def _unquoted(token: str) -> bytes:
    def unescape(match: re.Match[bytes]) -> bytes:
        letter = match[1][0]
        digits = match[1][1:]
        if letter in b"uU" and digits:
            return chr(int(digits, 16)).encode()
        if letter in b"xX" and digits:
            return bytes([int(digits, 16)])
        return bytes([_CONTROLS[letter] if letter in _CONTROLS else int(match[1], 8)])

    try:
        return _ESCAPE.sub(unescape, token[1:-1].encode())
    except (ValueError, OverflowError):
        raise BadValue(f"the string {token} has a bad escape") from None


def _word(value: Any, pattern: str, what: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise BadValue(f"{value!r} is not {what}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, bytes):
        raise BadValue(f"{value!r} is not a quoted string")
    return value.decode(errors="surrogateescape")


def _integer(value: Any, limit: int = 2**63) -> int:
    word = _word(value, r"-?(0[xX][0-9a-fA-F]{1,16}|0[0-7]{0,22}|[1-9][0-9]{0,19})", "an integer")
    number = int(word, 8 if re.match("-?0[0-7]", word) else 0)
    if not -(2**63) <= number < limit:
        raise BadValue(f"{word} does not fit in 64 bits")
    return number


def _float(value: Any) -> float:
    word = _word(value, r"(?i)-?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?f?|inf|infinity|nan)", "a number")
    return float(re.sub(r"(?<=[0-9.])[fF]", "", word))


def _bool(value: Any) -> bool:
    return _BOOLS[_word(value, "|".join(_BOOLS), "true or false")]


def _type(value: Any) -> str:
    name = _word(value, "DT_[A-Z0-9_]+", "an element type such as DT_FLOAT")[3:].lower()
    if name not in TYPES:
        raise BadValue(f"there is no element type {value}")
    return name


def _fields(value: Any, *names: str) -> dict[str, list[Any]]:
    if not isinstance(value, dict) or not value.keys() <= set(names):
        raise BadValue(f"expected a message in braces, with fields among {', '.join(names)}")
    return value


def _one(message: dict[str, list[Any]], name: str, absent: Any) -> Any:
    if len(message.get(name, [absent])) != 1:
        raise BadValue(f"the field {name} takes one value")
    return message.get(name, [absent])[0]


def _shape(value: Any) -> list[int | None] | str:
    message = _fields(value, "dim", "unknown_rank")
    sizes = [_integer(_one(_fields(dim, "size", "name"), "size", "0")) for dim in message.get("dim", [])]
    unknown = _bool(_one(message, "unknown_rank", "false"))
    if min(sizes, default=0) < -1 or (unknown and sizes):
        raise BadValue("a shape has sizes from -1 (unknown) up, or else an unknown rank")
    return "*" if unknown else [None if size == -1 else size for size in sizes]


_VALUE_FIELDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("float_val", "double_val", "scomplex_val", "dcomplex_val"), _float),
    **dict.fromkeys(("int_val", "int64_val", "uint32_val", "half_val"), _integer),
    "uint64_val": lambda value: _integer(value, 2**64),
    "bool_val": _bool,
    "string_val": _text,
}


def _tensor(value: Any) -> dict[str, Any]:
    message = _fields(value, "dtype", "tensor_shape", "tensor_content", *_VALUE_FIELDS)
    if len(message.keys() - {"dtype", "tensor_shape"}) > 1:
        raise BadValue("a tensor holds its values in one field")
    name = _type(_one(message, "dtype", "no dtype"))
    dims = _shape(_one(message, "tensor_shape", {}))
    values = [read(item) for field, read in _VALUE_FIELDS.items() for item in message.get(field, [])]
    if "scomplex_val" in message or "dcomplex_val" in message:
        values = list(map(complex, values[::2], values[1::2]))
    raw = _text(_one(message, "tensor_content", b"")).encode(errors="surrogateescape")
    if "half_val" in message:  # these hold bits
        raw = b"".join((_integer(item) & 0xFFFF).to_bytes(2, "little") for item in message["half_val"])
    if raw:
        dtype = TYPES[name]
        if dtype is None or dtype.hasobject or len(raw) % dtype.itemsize:
            raise BadValue(f"{len(raw)} bytes are not the content of a {name} tensor")
        values = np.frombuffer(raw, dtype).tolist()
    if isinstance(dims, str) or None in dims or len(values) > math.prod(size or 0 for size in dims):
        raise BadValue("a tensor has known sizes, and no more values than they hold")
    return {"dtype": name, "shape": dims, "values": values}


_DEFAULTS: dict[str, Callable[[Any], Any]] = {
    "string": _text,
    "int": _integer,
    "float": _float,
    "bool": _bool,
    "type": _type,
    "shape": _shape,
    "tensor": _tensor,
    "func": lambda value: _text(_one(_fields(value, "name"), "name", b"")),
}
