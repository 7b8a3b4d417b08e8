"""The grammar of HLO text: from characters to plain records, with no meaning given to any op."""

from __future__ import annotations

import bisect
import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..support.errors import BadValue, Error, TooLarge, Unsupported, printable
from ..syntax.attributes import TextLocation
from ..syntax.literals import QUOTED, literal_end
from ..types.shape import MAX_NESTING, Shape, read_shape


class Token(NamedTuple):
    """A piece of the text, and its offset."""

    text: str
    at: int


class OperandText(NamedTuple):
    name: Token
    shape: Shape | None


class InstrText(NamedTuple):
    """One instruction. `inside` holds a parameter's number, or the text of each leaf of a constant."""

    name: Token
    is_root: bool
    shape: Shape | None  # None where it is left to the op's rule
    opcode: Token
    operands: list[OperandText]
    inside: list[Token]
    attrs: dict[str, Token]


class ComputationText(NamedTuple):
    """One computation. `result` is from its signature, whose parameters we ignore as XLA does: they go stale."""

    name: Token
    is_entry: bool
    result: Shape | None
    statements: list[InstrText]
    unshaped: frozenset[str] = frozenset()  # parameters that stand for operands of which only the name was pasted


LOOSE = "pasted lines"  # the name of the block that holds the statements outside any computation
CALLEE_KEYS = frozenset(
    """to_apply calls called_computations condition body select scatter branch_computations true_computation
    false_computation""".split()  # noqa: SIM905
)

_NAME = r"%?([\w.-]++)"
_FLAT = rf'\{{(?:[^{{}}"]++|{QUOTED})*+\}}'
_SPACE = re.compile(r"\s*+")
_WORD = re.compile(_NAME)
_MODULE = re.compile(r"HloModule\s++%?([^\s,:]++):?")
_BLOCK = re.compile(r"(ENTRY\s++)?" + _NAME)
_HEAD = re.compile(rf"(ROOT\s++(?!=))?{_NAME}\s*+=")
_OPCODE = re.compile(r"([\w-]++)\s*+\(")
_OPERAND = re.compile(r"%?([\w.-]++(?:#[0-9]++)*+)(?!\[)")  # `%t#1` is an element of a tuple
_SHAPE_START = re.compile(r"\(|[a-z]\w*+\[")
_KEY = re.compile(r",\s*+([\w-]++)\s*+=")
_SIMPLE_VALUE = re.compile(rf"(?:[\w.%>-]++|{_FLAT}|{QUOTED})(?=[\s,}}])")
# After a space, as in `replica_groups=mesh['x'=2] {'x'}` and `literal=f32[] 1`.
_VALUE_GOES_ON = re.compile(r"(?<=[\])}])(?:\s++(?=\{)|[ \t]++(?=[-(\w])(?!ROOT\s|[\w.-]++\s*+=))")
_INLINE_BLOCK = re.compile(rf"\{{\s*+(?={_HEAD.pattern})")
_LEFT_OUT = re.compile(r"(?:\.{3,}+|…|\}(?!\s*+,))(?=\s|\Z)")  # between loose lines
_VALUE_PART = re.compile(r'"(?:[^"\\]++|\\.)*+"|["{}\[\](),\s]|\Z')  # this string may span lines
_TABLE = re.compile(r"(FileNames|FunctionNames|FileLocations|StackFrames)(?=\s++[^\s{(])")
_ROW = re.compile(rf"([0-9]++)\s++({QUOTED}|{_FLAT})")
_COMMENT = re.compile(rf'(?:[^"/]++|{QUOTED}?|/(?![/*]))++|(//[^\r\n]*+|/\*.*?\*/)|/\*.*', re.DOTALL)
_CLOSER = {"{": "}", "[": "]", "(": ")"}


def _blank(found: re.Match[str]) -> str:
    """A comment becomes as many spaces, so that offsets stay."""
    return " " * len(found[0]) if found[1] else found[0]


class Reader:
    """Reads a text's `name`, `header` and `tables`, then its `blocks()`, and places errors in it."""

    def __init__(self, text: str, file: str) -> None:
        self._written = text
        self._file = file
        self._line_starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", text))]
        self._text = _COMMENT.sub(_blank, text) if "/*" in text or "//" in text else text
        self._at = 0
        self.end = len(self._text.rstrip())
        self._move(0)
        self._nested: list[InstrText] = []  # instructions that were written as operands of the one being read
        self.inline_blocks: list[ComputationText] = []  # computations that were written as attributes
        self._depth = 0  # of either
        module = self._take(_MODULE)
        self.has_header = module is not None
        self.name = module[1] if module else "main"
        self.header = self._attributes() if module else {}
        self.tables: dict[str, dict[str, Token]] = {}

    def blocks(self) -> Iterator[ComputationText]:
        loose: list[InstrText] = []
        while self._at < len(self._text):
            if table := self._take(_TABLE):
                rows = self.tables[table[1]] = {}
                while row := self._take(_ROW):
                    rows[row[1]] = Token(row[2], row.start(2))
            elif not self.has_header and _HEAD.match(self._text, self._at):
                loose += self._statements()
            elif self.has_header or not self._take(_LEFT_OUT):
                yield self._block()
        if loose:
            yield ComputationText(Token(LOOSE, loose[0].name.at), False, None, loose)

    def location(self, at: int) -> TextLocation:
        line = bisect.bisect_right(self._line_starts, at)
        return TextLocation(self._file, line, at - self._line_starts[line - 1] + 1)

    def error(self, cause: str, at: int, kind: type[Error] = BadValue) -> Error:
        """An error that shows the line at fault."""
        where = self.location(at)
        before = printable(self._written[max(at - where.column + 1, at - 60) : at])
        after = printable(re.split(r"[\r\n]", self._written[at : at + 60])[0])
        excerpt = f"\n    {before}{after}\n    {' ' * len(before)}^" if (before + after).strip() else ""
        return kind(f"line {where.line}, column {where.column}: {cause}{excerpt}", where)

    def placed(self, error: Exception, at: int) -> Error:
        """`error` as a fault of the text at this offset, unless it has its place already."""
        if not isinstance(error, Error):
            return self.error(f"this is malformed ({type(error).__name__}: {str(error)[:200]})", at)
        is_placed = isinstance(error.location, TextLocation) and error.cause.startswith("line ")
        return error if is_placed else self.error(error.cause, at, type(error))

    @contextlib.contextmanager
    def blaming(self, at: int) -> Iterator[None]:
        try:
            yield
        except (Error, ValueError) as error:
            raise self.placed(error, at) from None

    def _move(self, to: int) -> None:
        space = _SPACE.match(self._text, to)
        self._at = space.end() if space else to

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._move(found.end())
        return found

    def _skip(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._move(self._at + len(mark))
        return found

    def _expected(self, what: str) -> Error:
        found = self._text[self._at : self._at + 24].split()
        if found:
            return self.error(f"expected {what}, found {found[0]!r}", self._at)
        return self.error(f"expected {what}, but the text ends here", self.end)

    def _need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        raise self._expected(what)

    def _expect(self, mark: str) -> None:
        if not self._skip(mark):
            raise self._expected(repr(mark))

    def _items(self) -> Iterator[None]:
        """One step for each item of a list, up to and past its `)`."""
        if self._skip(")"):
            return
        yield
        while self._skip(","):
            yield
        if not self._skip(")"):
            raise self._expected("',' or ')'")

    def _shape(self) -> Shape:
        if self._text.startswith(("!quant", "qint", "quint"), self._at):
            raise self.error("quantized types are not supported", self._at, Unsupported)
        if not _SHAPE_START.match(self._text, self._at):
            raise self._expected("a shape such as f32[2,3]")
        try:
            shape, end = read_shape(self._text, self._at)
        except Error as error:
            raise self.placed(error, self._at) from None
        self._move(end)
        return shape

    def _block(self) -> ComputationText:
        head = self._need(_BLOCK, "a computation")
        result = None
        if self._skip("("):
            for _ in self._items():
                self._need(_WORD, "a parameter's name")
                self._skip(":")
                self._shape()
            self._expect("->")
            result = self._shape()
        self._expect("{")
        statements = self._body()
        self._attributes()
        return ComputationText(Token(head[2], head.start()), bool(head[1]), result, statements)

    def _body(self) -> list[InstrText]:
        statements = self._statements()
        while not self._skip("}"):
            if self.has_header or self._text.startswith("}", self._at) or not self._take(_LEFT_OUT):
                statements += self._statements()
        return statements

    def _statements(self) -> list[InstrText]:
        """One instruction, after any that are nested in its operands."""
        head = self._need(_HEAD, "an instruction such as `%x = f32[] parameter(0)`")
        outer = self._nested
        self._nested = []
        shape = None if _OPCODE.match(self._text, self._at) else self._shape()
        statement = self._call(Token(head[2], head.start()), shape)
        statement = statement._replace(is_root=bool(head[1]), attrs=self._attributes(of_instruction=True))
        found = [*self._nested, statement]
        self._nested = outer
        return found

    @contextlib.contextmanager
    def _deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.error(f"instructions nest past the limit of {MAX_NESTING}", self._at, TooLarge)
        yield
        self._depth -= 1

    def _call(self, name: Token, shape: Shape | None) -> InstrText:
        opcode = self._need(_OPCODE, "an op and its operands")
        if shape is None and opcode[1] in ("constant", "parameter"):
            raise self.error(f"a {opcode[1]} needs its shape, as in `f32[2] {opcode[1]}(...)`", opcode.start())
        operands = []
        inside = []
        if shape and opcode[1] == "constant":
            inside = list(self._literal(shape))
            self._expect(")")
        elif opcode[1] == "parameter":
            number = self._need(_WORD, "the parameter's number")
            inside = [Token(number[0], number.start())]
            self._expect(")")
        else:
            operands = [self._operand() for _ in self._items()]
        return InstrText(name, False, shape, Token(opcode[1], opcode.start()), operands, inside, {})

    def _operand(self) -> OperandText:
        shape = self._shape() if _SHAPE_START.match(self._text, self._at) else None
        if opcode := _OPCODE.match(self._text, self._at):
            with self._deeper():
                nested = self._call(Token(f"{opcode[1]}.at{self._at}", self._at), shape)
            self._nested.append(nested)
            return OperandText(nested.name, None)
        name = self._need(_OPERAND, "an operand")
        return OperandText(Token(name[1], name.start()), shape)

    def _literal(self, shape: Shape) -> Iterator[Token]:
        start = self._at
        if shape.is_tuple and self._skip("{...}"):
            yield from [Token("{...}", start)] * len(shape.leaves())
        elif shape.is_tuple:
            self._expect("(")
            for number, element in enumerate(shape.elements):
                if number:
                    self._expect(",")
                opens = element.is_tuple or self._text.startswith("(", self._at)
                if not opens and _SHAPE_START.match(self._text, self._at):  # an element may repeat its shape
                    self._shape()
                yield from self._literal(element)
            self._expect(")")
        elif not shape.is_static:
            raise self.error(f"a constant needs known sizes, not {shape}", start)
        else:
            try:
                end = literal_end(self._text, start, shape)
            except Error as error:
                raise self.placed(error, start) from None
            self._move(end)
            yield Token(self._text[start:end], start)

    def _attributes(self, of_instruction: bool = False) -> dict[str, Token]:
        attrs: dict[str, Token] = {}
        while key := self._take(_KEY):
            if key[1] in attrs:
                raise self.error(f"the attribute {key[1]} is given twice", key.start(1))
            is_inline = key[1] in CALLEE_KEYS and _INLINE_BLOCK.match(self._text, self._at)
            attrs[key[1]] = self._inline_block(key[1]) if is_inline else self._value(key[1], of_instruction)
        return attrs

    def _inline_block(self, key: str) -> Token:
        name = Token(f"{key}.at{self._at}", self._at)
        self._expect("{")
        with self._deeper():
            self.inline_blocks.append(ComputationText(name, False, None, self._body()))
        return name

    def _value(self, key: str, may_hold_spaces: bool) -> Token:
        start = self._at
        while True:
            simple = _SIMPLE_VALUE.match(self._text, self._at)
            end = simple.end() if simple else self._value_end()
            if end == self._at:
                raise self._expected(f"a value for {key}")
            self._move(end)
            if not (may_hold_spaces and _VALUE_GOES_ON.match(self._text, end)):
                return Token(self._text[start:end], start)

    def _value_end(self) -> int:
        """A value runs to the first comma or space outside brackets and quotes."""
        closers: list[str] = []
        for part in _VALUE_PART.finditer(self._text, self._at):
            mark = part[0]
            if mark in _CLOSER:
                closers.append(_CLOSER[mark])
            elif not closers and not mark.startswith('"'):
                return part.start()
            elif mark in ("", '"') or (mark in _CLOSER.values() and closers.pop() != mark):
                break
        raise self.error("this value's brackets or quotes do not close", self._at)
