"""XLA's out-of-memory reports, as a computation that makes each of the listed arrays and keeps them all.

A TPU's compiler lists them so, and a GPU's runtime in much the same way under `Buffer 1:`:

    1. Size: 6.00G
       Operator: op_name="jit(f)/mul" source_file="model.py" source_line=12
       Shape: u32[12582912,1]{1,0:T(8,128)}
       Unpadded size: 48.00M
       XLA label: %fusion.4 = u32[12582912,1]{1,0:T(8,128)} fusion(u32[]{:T(256)} %add.6, ...
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from ..support.errors import Error
from ..syntax.literals import QUOTED, quote, unquote
from ..types.dtypes import U8
from ..types.layout import Layout
from ..types.shape import Shape, order_of, read_shape
from .pasted import numbered, parameter
from .reader import ComputationText, InstrText, OperandText, Reader, Token
from .unknown import UNCHECKED

_SIZE = re.compile(r"\bSize: ([0-9]{1,19}(?:\.([0-9]{1,9}))?) ?([KMGT]?)i?B?\b")
_ONE_ALLOCATION = re.compile(r"(?:\[shape = '|while allocating on stack for (?:%?[\w.-]++ = )?)(?=[a-z(])")
_SHAPE = re.compile(r"(?:Shape|Subshape): ++")
_LABEL = re.compile(r"XLA [Ll]abel: ++(?:ROOT )?%?([\w.-]++)( = )?")
_CALL = re.compile(r"\s*+([a-z][\w-]*+)\(")
_ONLY_OPERAND = re.compile(r"\s*+%?([\w.-]++)\)")
_METADATA = re.compile(rf"\b(op_type|op_name|source_file)=({QUOTED})|\b(source_line)=([0-9]{{1,9}})")
_DIMENSIONS = re.compile(r", dimensions=(\{[0-9,]*\})")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_MOVERS = ("copy", "reshape", "transpose")
# What a TPU uses, likeliest first: older reports leave the tiles out of their shapes.
_MATRIX_TILES = [(rows, 128) for rows in (8, 4, 2, 1, 16, 32)]
_VECTOR_TILES = [(length,) for length in (1024, 512, 256, 128)]


def is_memory_report(text: str) -> bool:
    if re.match(r"\s*+(HloModule|ENTRY)\s", text):
        return False
    return bool((_SIZE.search(text) and (_SHAPE.search(text) or _LABEL.search(text))) or _ONE_ALLOCATION.search(text))


def report_block(reader: Reader, text: str) -> ComputationText:
    entries = list(_SIZE.finditer(text)) or list(_ONE_ALLOCATION.finditer(text))
    ends = [*(entry.start() for entry in entries[1:]), len(text)]
    names: set[str] = set()
    arrays = []
    parameters = []
    for entry, end in zip(entries, ends):
        with reader.blaming(entry.start()):
            array = _ReportedArray(text, entry, end).statement()
        array = array._replace(name=_fresh(array.name, names))
        for name, shape in array.operands:
            parameters.append(parameter(_fresh(name, names), shape or Shape.tuple_of([])))
            array = array._replace(operands=[OperandText(parameters[-1].name, None)])
        arrays.append(array)
    at = arrays[0].name.at
    operands = [OperandText(array.name, None) for array in arrays]
    root = InstrText(_fresh(Token("allocations", at), names), True, None, Token("tuple", at), operands, [], {})
    return ComputationText(Token("main", at), True, None, [*numbered(parameters), *arrays, root])


def _fresh(name: Token, taken: set[str]) -> Token:
    """An op with several results is listed once for each."""
    candidates = itertools.chain([name.text], (f"{name.text}.{number}" for number in itertools.count(len(taken))))
    text = next(text for text in candidates if text not in taken)
    taken.add(text)
    return Token(text, name.at)


class _ReportedArray:
    """One array of a report. Its label may be cut anywhere, so nothing in that is relied on."""

    def __init__(self, text: str, head: re.Match[str], end: int) -> None:
        self._text = text[head.start() : end]
        self._head = head

    def statement(self) -> InstrText:
        at = self._head.start()
        shape = self._shape()
        name, opcode, operands_at = self._label()
        attrs = {"metadata": Token(self._metadata(), at)}
        operands = self._moved(operands_at) if opcode in _MOVERS else []
        if opcode == "transpose" and (dimensions := _DIMENSIONS.search(self._text, operands_at)):
            attrs["dimensions"] = Token(dimensions[1], at)
        attrs["frontend_attributes"] = UNCHECKED
        return InstrText(Token(name, at), False, shape, Token(opcode, at), operands, [], attrs)

    def _shape(self) -> Shape:
        if self._head.re is _ONE_ALLOCATION:
            return read_shape(self._text, len(self._head[0]))[0]
        number, decimals, unit = self._head.groups()
        nbytes = float(number) * _UNITS[unit]
        field = _SHAPE.search(self._text)
        if not field:  # such as the room for spilt registers
            return Shape(U8, [round(nbytes)])
        shape = read_shape(self._text, field.end())[0]
        if "Unpadded size" not in self._text or shape.is_tuple or (shape.layout and shape.layout.tiles):
            return shape
        last_digit = _UNITS[unit] / 10 ** len(decimals or "")
        fitting = (x for x in _tilings(shape) if x.is_static and abs(x.padded_nbytes - nbytes) <= last_digit)
        return next(fitting, shape)

    def _label(self) -> tuple[str, str, int]:
        """The instruction's name and opcode, and where its operands start."""
        label = _LABEL.search(self._text)
        if not label:
            return "argument" if "Parameter" in self._text else "allocation", "allocation", 0
        name = opcode = label[1]  # a GPU names only the opcode
        at = label.end()
        if label[2]:
            call = _CALL.match(self._text, self._shape_at(at)[1])
            opcode, at = (call[1], call.end()) if call else (name.partition(".")[0], at)
        is_plain = re.fullmatch(r"[a-z][a-z-]*", opcode) and opcode not in ("parameter", "constant")
        return name, opcode if is_plain else "allocation", at

    def _shape_at(self, at: int) -> tuple[Shape | None, int]:
        try:
            return read_shape(self._text, at)
        except Error:
            return None, at

    def _moved(self, at: int) -> list[OperandText]:
        shape, end = self._shape_at(at)
        name = _ONLY_OPERAND.match(self._text, end)
        return [OperandText(Token(name[1], self._head.start()), shape)] if shape and name else []

    def _metadata(self) -> str:
        fields: dict[str, str] = {}
        for key, text, line_key, line in _METADATA.findall(self._text):
            fields.setdefault(key or line_key, line or _requoted(text))
        return "{" + " ".join(f"{key}={value}" for key, value in fields.items()) + "}"


def _requoted(text: str) -> str:
    try:
        return quote(unquote(text))
    except Error:  # such as a Windows path, whose backslashes are no escapes
        return quote(text[1:-1])


def _tilings(shape: Shape) -> Iterator[Shape]:
    """The shape as it is, and as a TPU may have stored it."""
    yield shape
    packed = 4 // shape.dtype.itemsize
    for tile in _MATRIX_TILES if shape.rank > 1 else _VECTOR_TILES:
        packing = [(packed, 1)] if packed > 1 and shape.rank > 1 else []
        yield shape.with_layout(Layout(order_of(shape), [tile, *packing]))
        yield shape.with_layout(Layout(order_of(shape), [tile], element_bits=32))
