"""HLO text to a verified module: ours, XLA's dumps, or what a person wrote."""

from __future__ import annotations

import contextlib
import copyreg
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .. import ops
from ..core.graph import Computation, Instruction
from ..core.registry import DEFAULT, Registry, check_deprecation, ignores_config, op_serving
from ..expansions import with_meaning
from ..module import Module
from ..program.custom_calls import custom_call
from ..program.program import Program
from ..program.trace import Trace, Value, emit
from ..support.collector import collector_paused
from ..support.errors import BadType, BadValue, Error, Location, TooLarge
from ..support.files import accessing
from ..syntax.attributes import implied_attrs, operand_type, read_int
from ..syntax.literals import read_literal, unquote
from ..types.dtypes import KIND, U32
from ..types.shape import MAX_NESTING, Shape
from ..values.literal import Literal
from .annotations import Sources, annotations_in, config_text, is_json, read_config, why_unread
from .files import decoded
from .header import apply_header, check_written, read_versions
from .memory_reports import is_memory_report, report_block
from .opcodes import annotation_keys, hlo_op, keys_of, read_attrs, tiled_bitcast_attrs
from .pasted import completed, unwrapped
from .reader import CALLEE_KEYS, LOOSE, ComputationText, InstrText, Reader, Token
from .unknown import callee_names, excuse, in_f32, is_marked, marked, may_mix_precisions, opaque_attrs, why_unknown

MAX_COPIES = 1_000_000  # instructions made by giving each caller of a shared computation its own copy
_NOT_KEPT = frozenset({"custom_call_target", "control-predecessors"})  # among a custom call's annotations

# XLA's bookkeeping, as ops of ours. Each function takes the operands.
_BOOKKEEPING = {
    "add-dependency": lambda x, token: x,
    "copy-start": lambda x: (ops.copy(x), x, np.zeros((), U32)),
    "copy-done": lambda started: ops.get_tuple_element(started, index=0),
    "domain": lambda x: x,
}


def parse(text: str, registry: Registry | None = None) -> Module:
    """Read and verify HLO text. Custom calls are looked up in `registry`."""
    if not isinstance(text, str):
        raise BadType(f"parse takes HLO text, not {type(text).__name__}: for a file, use `load`")
    return parse_named(text, "<text>", registry)


copyreg.pickle(Module, lambda module: (parse, (str(module),)))  # a module is pickled as its text


def load(path: str | os.PathLike[str], registry: Registry | None = None) -> Module:
    """Read a module that `Module.save` wrote or that XLA dumped."""
    with accessing(path, "read") as file:
        text = decoded(file.read_bytes())
    return parse_named(text, os.fspath(path), registry)


def parse_named(text: str, file: str, registry: Registry | None = None) -> Module:
    if not isinstance(registry, Registry | None):
        raise BadType(f"registry must be an mm.Registry, not {type(registry).__name__}")
    text = unwrapped(text)
    with collector_paused():
        reader = Reader(text, file)
        if is_memory_report(text):
            reader.header["mm_memory_report"] = Token("true", 0)
            blocks = [report_block(reader, text)]
        else:
            blocks = reader.blocks()
        return _Parser(reader, DEFAULT if registry is None else registry).module(blocks)


class _Parsed(NamedTuple):
    computation: Computation
    size: int  # in instructions, once every call below it has its own copy
    height: int  # of the calls below it


class _Parser:
    """Builds each computation once, when it is first called. Callers share them until the very end."""

    def __init__(self, reader: Reader, registry: Registry) -> None:
        self.reader = reader
        self.registry = registry
        self.sources = Sources(reader)
        self.op_version = read_versions(reader, registry.op_version)
        self.is_scheduled = reader.header.get("is_scheduled", Token("", 0)).text == "true"
        self._blocks: dict[str, ComputationText] = {}
        self._built: dict[str, _Parsed] = {}
        self._building: list[str] = []
        self._called: set[str] = set()
        self._shares = False

    def module(self, blocks: Iterable[ComputationText]) -> Module:
        reader = self.reader
        entry = self._gather(blocks)
        for block in self._blocks.values():
            self._build(block)
        built = self._built[entry.name.text]
        if built.size > MAX_COPIES + sum(len(block.statements) for block in self._blocks.values()):
            cause = f"a copy of each computation for each caller is past the limit of {MAX_COPIES:,} instructions"
            raise reader.error(cause, entry.name.at, TooLarge)
        program = Program(built.computation.clone() if self._shares else built.computation, reader.name, self.registry)
        apply_header(reader, program)
        return Module(program)

    def _gather(self, blocks: Iterable[ComputationText]) -> ComputationText:
        """Gives the entry. It need not be marked, and is then the last computation, as in XLA.

        But a text with a header may have been cut short. So its last computation must call the others, and the header
        must not be a dump's, which states the entry's layouts.
        """
        reader = self.reader
        entry = None
        last = None
        for block in blocks:
            is_loose = block.name.text == LOOSE
            if is_loose and entry:
                raise reader.error("this instruction lies outside any computation", block.name.at)
            last = completed(block) if is_loose else block
            if self._blocks.setdefault(block.name.text, last) is not last:
                raise reader.error(f"the computation {block.name.text} is defined twice", block.name.at)
            if block.is_entry and entry:
                raise reader.error("a module has only one ENTRY computation", block.name.at)
            entry = block if block.is_entry else entry
        self._blocks |= {block.name.text: block for block in reader.inline_blocks}
        if entry is None and last is not None:
            is_whole = "entry_computation_layout" not in reader.header and self._calls_the_others(last)
            entry = last if is_whole or not reader.has_header else None
        if entry is None:
            raise reader.error("the text has no ENTRY computation: is it empty, or cut short?", reader.end)
        return entry

    def _calls_the_others(self, block: ComputationText) -> bool:
        attrs = (item for other in self._blocks.values() for x in other.statements for item in x.attrs.items())
        called = {name for key, word in attrs for name in callee_names(key, word)}
        return bool(called) and self._blocks.keys() - called == {block.name.text}

    def lacks(self, name: str) -> bool:
        return name not in self._blocks

    def callee(self, name: str) -> _Parsed:
        if name not in self._blocks:
            raise BadValue(f"there is no computation called {name}")
        if name in self._building:
            raise BadValue(f"the computation {name} calls itself: calls cannot form a cycle")
        built = self._build(self._blocks[name]) if len(self._building) <= MAX_NESTING else None
        if built is None or built.height >= MAX_NESTING:
            raise TooLarge(f"computations nest past the limit of {MAX_NESTING}")
        return built

    def count_call(self, name: str) -> None:
        self._shares |= name in self._called
        self._called.add(name)

    def _build(self, block: ComputationText) -> _Parsed:
        name = block.name.text
        if name not in self._built:
            self._building.append(name)
            self._built[name] = _ComputationBuilder(self, block).build()
            self._building.pop()
        return self._built[name]


class _ComputationBuilder:
    """Turns one block's statements into a computation, checking each against its op."""

    def __init__(self, parser: _Parser, block: ComputationText) -> None:
        self._parser = parser
        self._reader = parser.reader
        self._block = block
        self._computation = Computation("" if block.name.text == LOOSE else block.name.text)
        self._values: dict[str, tuple[Instruction, Shape]] = {}  # with the shape as it was written
        self._parameters: dict[int, Instruction] = {}
        self._size = len(block.statements)
        self._height = 0

    def build(self) -> _Parsed:
        block = self._block
        computation = self._computation
        for statement in block.statements:
            try:
                self._add(statement)
            except (Error, ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise self._reader.placed(error, statement.opcode.at) from error.__cause__
        root, *others = [statement for statement in block.statements if statement.is_root] or block.statements[-1:]
        if others:
            raise self._reader.error("a computation has only one ROOT", others[0].name.at)
        computation.root = self._values[root.name.text][0]
        with self._reader.blaming(block.name.at):
            if missing := set(range(len(self._parameters))) - self._parameters.keys():
                raise BadValue(f"{block.name.text} has no parameter({min(missing)}): they are numbered from 0")
            computation.parameters = [self._parameters[number] for number in range(len(self._parameters))]
            if block.result:
                check_written(block.result, computation.root.shape, "the result")
        return _Parsed(computation, self._size, self._height)

    def _add(self, statement: InstrText) -> None:
        name = statement.name.text
        if name in self._values:
            raise self._reader.error(f"{name} is defined twice", statement.name.at)
        location = self._parser.sources.of(statement)
        found = [self._operand(*operand, location) for operand in statement.operands]
        operands = [instruction for instruction, _ in found]
        shapes = [written for _, written in found]
        if statement.opcode.text in ("parameter", "constant"):
            value = self._source(statement, location)
        elif refusal := self._why_opaque(statement):
            value = self._opaque(statement, operands, shapes, refusal, location)
        else:
            value = self._known_or_excused(statement, operands, shapes, location)
        shape = statement.shape or _handed_on(value, shapes)
        if not value.name:  # or else it only hands an operand on
            value.name = name
            value.shape = shape
            if statement.attrs:
                value.annotations = _annotations(statement, value)
        self._values[name] = value, shape

    def _source(self, statement: InstrText, location: Location) -> Instruction:
        assert statement.shape is not None
        if statement.opcode.text == "constant":
            return self._constant(statement.shape, iter(statement.inside), location)
        number = read_int(statement.inside[0].text)
        if number in self._parameters:
            raise BadValue(f"parameter({number}) is defined twice")
        self._parameters[number] = Instruction(ops.parameter, (), {"number": number}, statement.shape, location)
        return self._computation.insert(self._parameters[number])

    def _why_opaque(self, statement: InstrText) -> str | None:
        """Why this cannot be one of our ops, as far as that shows before it is checked."""
        opcode = statement.opcode.text
        op = hlo_op(opcode)
        if op is None and opcode != "custom-call" and opcode not in _BOOKKEEPING:
            return why_unknown(opcode)
        if is_marked(statement):
            return f"this {opcode} comes from a report or from part of a dump, or has a form that only XLA runs"
        for name, _ in statement.operands if self._block.unshaped else ():
            if name.text in self._block.unshaped:
                return f"the text does not give the shape of {name.text}"
        for key, word in statement.attrs.items():
            if op and key not in keys_of(op):
                return f"{opcode} has no attribute {key} that we know of"
            if op in (ops.dot, ops.convolution) and (refusal := why_unread(key, word.text)):
                return refusal
            if not self._reader.has_header and any(map(self._parser.lacks, callee_names(key, word))):
                return f"the text does not hold the computation {word.text}"
        return None

    def _known_or_excused(
        self, statement: InstrText, operands: list[Instruction], shapes: list[Shape], location: Location
    ) -> Instruction:
        callees = self._callees(statement)  # first, since no fault of theirs is excused here
        last = next(reversed(self._computation), None)
        try:
            return self._known(statement, operands, shapes, location)
        except Error as error:
            for made in itertools.takewhile(lambda x: x is not last, reversed(self._computation)):
                made.set_operands(())
                made.unlink()
            refusal = excuse(statement, shapes, error, self._parser.is_scheduled)
            if not refusal and self._only_mixes_precisions(statement, shapes, callees):
                refusal = f"this {statement.opcode.text} mixes float types, as only a device's compiler may"
            if not refusal or statement.shape is None or isinstance(error, TooLarge):
                raise
            return self._opaque(statement, operands, shapes, refusal, location)

    def _known(
        self, statement: InstrText, operands: list[Instruction], shapes: list[Shape], location: Location
    ) -> Instruction:
        opcode = statement.opcode.text
        shape = statement.shape
        if opcode == "reshape" and shape and not shape.is_static and _keeps_its_one_unknown_size(shape, shapes):
            value = emit(self._computation, ops.copy, operands, {}, location)
        elif opcode == "bitcast" and (tiled := tiled_bitcast_attrs(statement, shapes)):
            value = emit(self._computation, ops.tiled_bitcast, operands, tiled, location)
        elif op := hlo_op(opcode):
            if op in (ops.dot, ops.convolution) and "algorithm" in statement.attrs:
                operands = [self._rounded_for(statement.attrs["algorithm"], x, location) for x in operands]
            attrs = read_attrs(self._reader, op, statement, shapes, self._call)
            value = emit(self._computation, op, operands, attrs, location)
        elif opcode == "custom-call":
            value = self._custom_call(statement, operands, location)
        else:
            value = self._traced(_BOOKKEEPING[opcode], operands, location)
        if shape:
            check_written(shape, value.shape, f"the result of this {opcode}")
        if opcode == "copy-start":  # the copy itself has no line to give it a layout
            value.operands[0].shape = shape.elements[0] if shape else shapes[0]
        return value

    def _rounded_for(self, algorithm: Token, x: Instruction, location: Location) -> Instruction:
        dtype = operand_type(algorithm.text)
        if dtype is None or dtype == x.shape.dtype or KIND[x.shape.dtype] == "c":
            return x
        return emit(self._computation, ops.convert, [x], {"dtype": dtype}, location)

    def _callees(self, statement: InstrText) -> list[Computation]:
        found = []
        for key in filter(CALLEE_KEYS.__contains__, statement.attrs):
            word = statement.attrs[key]
            with self._reader.blaming(word.at):
                found += [self._parser.callee(name).computation for name in callee_names(key, word)]
        return found

    def _only_mixes_precisions(self, statement: InstrText, shapes: list[Shape], callees: list[Computation]) -> bool:
        op = hlo_op(statement.opcode.text)
        if op is None or statement.shape is None:
            return False
        inner = [x.shape for callee in callees for x in (*callee.parameters, callee.root)]
        if not may_mix_precisions([statement.shape, *shapes, *inner], self._parser.is_scheduled):
            return False
        if callees:
            return op not in (ops.fusion, ops.call) or _fits_in_f32(callees[0], shapes, statement.shape)
        result = in_f32(statement.shape)
        operands = list(map(in_f32, shapes))
        with contextlib.suppress(Error):
            attrs = read_attrs(self._reader, op, statement._replace(shape=result), operands, self._call)
            return op.infer(tuple(operands), attrs)[1].is_compatible_with(result)
        return False

    def _opaque(
        self, statement: InstrText, operands: list[Instruction], shapes: list[Shape], refusal: str, location: Location
    ) -> Instruction:
        opcode = statement.opcode.text
        if statement.shape is None:
            raise BadValue(f"this {opcode} needs its result's shape written, since {refusal}")
        may_lack = is_marked(statement) or not self._reader.has_header
        is_incomplete = any(name.text in self._block.unshaped for name, _ in statement.operands)

        def callee(name: Token) -> Computation | None:
            nonlocal is_incomplete
            if may_lack and self._parser.lacks(name.text):
                is_incomplete = True
                return None
            with self._reader.blaming(name.at):
                return self._call(name.text)

        attrs = opaque_attrs(statement, shapes, refusal, callee)
        if is_incomplete or hlo_op(opcode) or opcode in _BOOKKEEPING:
            attrs = marked(attrs)
        elif not is_marked(statement) and not self._is_served(statement):
            attrs = with_meaning(attrs)
        return emit(self._computation, ops.opaque, operands, attrs, location)

    def _is_served(self, statement: InstrText) -> bool:
        target = statement.attrs.get("custom_call_target")
        return target is not None and op_serving(self._parser.registry, unquote(target.text)) is not None

    def _operand(self, name: Token, written: Shape | None, location: Location) -> tuple[Instruction, Shape]:
        path, *indices = [name.text] if name.text in self._values else name.text.split("#")
        if path not in self._values:
            later = any(statement.name.text == path for statement in self._block.statements)
            why = "is used before its definition, or in a cycle" if later else "is not defined in this computation"
            raise self._reader.error(f"{path} {why}", name.at)
        for index in indices:  # since JAX 0.12, dumps leave get-tuple-element out
            whole, shape = self._values[path]
            path = f"{path}#{index}"
            if path not in self._values:
                element = emit(self._computation, ops.get_tuple_element, [whole], {"index": read_int(index)}, location)
                element.name = path
                element.shape = shape.elements[int(index)]
                self._values[path] = element, element.shape
        if written:
            with self._reader.blaming(name.at):
                check_written(written, self._values[name.text][1], f"the operand {name.text}")
        return self._values[name.text]

    def _constant(self, shape: Shape, texts: Iterator[Token], location: Location) -> Instruction:
        if shape.is_tuple:
            op = ops.tuple_
            operands = [self._constant(part, texts, location) for part in shape.elements]
            attrs = {}
        elif "..." in (word := next(texts)).text and '"' not in word.text:
            op = ops.elided_constant
            operands = []
            attrs = implied_attrs(ops.elided_constant, shape, ())
        else:
            with self._reader.blaming(word.at):
                value = Literal(read_literal(word.text, shape), layout=shape.layout)
            op = ops.constant
            operands = []
            attrs = {"value": value}
        return self._computation.insert(Instruction(op, operands, attrs, shape, location))

    def _call(self, name: str) -> Computation:
        built = self._parser.callee(name)
        self._parser.count_call(name)
        self._size += built.size
        self._height = max(self._height, built.height + 1)
        return built.computation

    def _custom_call(self, statement: InstrText, operands: list[Instruction], location: Location) -> Instruction:
        shape = statement.shape
        if "custom_call_target" not in statement.attrs or shape is None:
            raise BadValue("custom-call needs its result's shape, and the attribute custom_call_target")
        target = unquote(statement.attrs["custom_call_target"].text)
        registry = self._parser.registry
        op = op_serving(registry, target)
        try:
            config = "{}" if op and ignores_config(op) else config_text(statement.attrs.get("backend_config"))
            attrs = read_config(config)
        except Error:
            if op is not None:
                raise
            config = ""  # another library's, in a form of its own
            attrs = {}
        if op is not None and is_json(config) and "api_version" not in statement.attrs:  # as we print it
            check_deprecation(op, self._parser.op_version)
            return emit(self._computation, op, operands, op.signature.decode_attrs(attrs), location)
        value = self._traced(lambda *xs: custom_call(target, xs, shape, attrs, registry), operands, location)
        if value in operands:
            return emit(self._computation, ops.annotate, [value], {"call": target}, location)
        return value

    def _traced(self, function: Callable[..., Value], operands: list[Instruction], location: Location) -> Instruction:
        with Trace(self._computation, location=location).active() as trace:
            return trace.lift(function(*map(trace.wrap, operands)))


def _annotations(statement: InstrText, value: Instruction) -> dict[str, str]:
    """If it was read as another op, only its sharding is still true."""
    op = value.op
    is_as_written = statement.opcode.text == ("custom-call" if op.target else value.opcode)
    if not (is_as_written and op.target):
        return annotations_in(statement.attrs, annotation_keys(op) if is_as_written else ("sharding",))
    found = annotations_in(statement.attrs, statement.attrs.keys() - CALLEE_KEYS - _NOT_KEPT)
    if "api_version" not in found and is_json(config := found.get("backend_config", "")):
        with contextlib.suppress(Error):
            if read_config(config).keys() <= {attr.name for attr in op.attrs}:  # the printer writes those itself
                del found["backend_config"]
    return found


def _handed_on(value: Instruction, operands: list[Shape]) -> Shape:
    """The shape of a value that has none written. Packing and unpacking keep their operands' layouts."""
    if value.name:
        return value.shape
    if value.op is ops.tuple_ and len(value.operands) == len(operands):
        return Shape.tuple_of(operands)
    return value.operands[0].shape.elements[value.attrs["index"]] if value.op is ops.get_tuple_element else value.shape


def _keeps_its_one_unknown_size(result: Shape, operands: list[Shape]) -> bool:
    """Such a reshape changes at most the layout."""
    is_same = [x.without_layout() for x in operands] == [result.without_layout()]
    return is_same and result.dims is not None and result.dims.count(None) == 1


def _fits_in_f32(callee: Computation, operands: list[Shape], result: Shape) -> bool:
    own = Shape.tuple_of(x.shape for x in (*callee.parameters, callee.root))
    return in_f32(own).is_compatible_with(in_f32(Shape.tuple_of([*operands, result])))
