"""Text as people paste it: inside Markdown, behind a log's prefixes, or as a few lines with no computation around."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings

from ..syntax.attributes import read_int
from ..types.shape import Shape
from .reader import ComputationText, InstrText, Token

_FENCE = re.compile(r"^[ \t]*+(?:`{3,}+|~{3,}+)[\w+-]*+[ \t\r]*+$", re.MULTILINE)
_INLINE_CODE = re.compile(r"\s*+(`++)[^`]++(`++)\s*+")
# A quotation mark of Markdown's, or a log's stamp, which ends with the logging file and line: `xla_util.cc:76] `.
_PREFIX = re.compile(r'^(?:[ \t]*+>[> ]*+|[^\n"={]{0,200}?\.(?:cc|cpp|h|py):[0-9]++\])', re.MULTILINE)
_HEADER = re.compile(r"^[ \t]*+HloModule\s", re.MULTILINE)
_PROGRAM = re.compile(r"HloModule|\w\[[0-9,]*+\]|func\.func")


def unwrapped(text: str) -> str:
    """The text with all that surrounds the program turned to spaces, so that lines and columns stay."""
    text = _unescaped(text.removeprefix("\ufeff"))
    first_line = text.lstrip()[:10]
    if first_line.startswith("HloModule ") and "```" not in text and "\xa0" not in text:
        return text
    text = _PREFIX.sub(lambda found: _blank(found[0]), text.replace("\xa0", " "))
    text = text.replace("`", " ") if _INLINE_CODE.fullmatch(text) and not _FENCE.search(text) else _fenced(text)
    if (header := _HEADER.search(text)) and not set("{/") & set(title := text[: header.start()]):
        return _blank(title) + text[header.start() :]
    return text


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


def _unescaped(text: str) -> str:
    """A notebook shows a string that was not printed as Python would spell it."""
    spelt = text.strip()
    if spelt.startswith(("'", '"')) and "\\n" in spelt and "\n" not in spelt:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return value if isinstance(value := ast.literal_eval(spelt), str) else text
    return text


def _fenced(text: str) -> str:
    """Of several fenced blocks, the first that holds a program; a module wins over a snippet."""
    fences = list(_FENCE.finditer(text))
    if not fences:
        return text
    ends = [*(fence.start() for fence in fences[1::2]), len(text)]
    spans = [(fence.end(), end) for fence, end in zip(fences[::2], ends)]
    spans.append((0, fences[0].start()))  # only the closing fence may have been pasted
    for pattern in (_HEADER, re.compile(r"Size: |= .*\w\(.*%|ENTRY "), _PROGRAM):
        for start, end in spans:
            if pattern.search(text, start, end) and _PROGRAM.search(text, start, end):
                return _blank(text[:start]) + text[start:end]
    return text


def completed(block: ComputationText) -> ComputationText:
    """Loose lines as a computation: each operand that they do not define becomes a parameter."""
    defined = {statement.name.text for statement in block.statements}
    missing: dict[str, tuple[Token, Shape | None]] = {}
    for statement in block.statements:
        for name, shape in statement.operands:
            if name.text.partition("#")[0] not in defined and missing.get(name.text, (name, None))[1] is None:
                missing[name.text] = name, shape
    added = [parameter(name, shape or Shape.tuple_of([])) for name, shape in missing.values()]
    written = [statement for statement in block.statements if statement.opcode.text == "parameter"]
    written.sort(key=lambda x: read_int(x.inside[0].text) if x.inside[0].text.isdecimal() else 0)
    others = [statement for statement in block.statements if statement.opcode.text != "parameter"]
    root = next((x for x in reversed(block.statements) if x.is_root), block.statements[-1]).name
    statements = [x._replace(is_root=x.name == root) for x in (*numbered([*written, *added]), *others)]
    unshaped = frozenset(name for name, (_, shape) in missing.items() if shape is None)
    return block._replace(statements=statements, unshaped=unshaped)


def parameter(name: Token, shape: Shape) -> InstrText:
    return InstrText(name, False, shape, Token("parameter", name.at), [], [], {})


def numbered(parameters: list[InstrText]) -> list[InstrText]:
    return [x._replace(inside=[Token(str(number), x.name.at)]) for number, x in enumerate(parameters)]
