"""HLO text to a verified module: ours, XLA's dumps, or what a person wrote."""

from __future__ import annotations

import copyreg
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..core.graph import Computation, Instruction
from ..core.registry import DEFAULT, Op, Registry, check_deprecation, op_serving
from ..module import Module
from ..program.custom_calls import custom_call
from ..program.program import Program
from ..program.trace import Trace, Value, emit
from ..support.collector import collector_paused
from ..support.errors import BadShape, BadType, BadValue, Error, Location, TooLarge, Unsupported
from ..support.files import accessing
from ..syntax.attributes import (
    BITCAST_ORDERS,
    FORMAT,
    fields_of,
    implied_attrs,
    kernel_window,
    read_int,
    read_ints,
    with_layouts_of,
)
from ..syntax.literals import read_literal, unquote
from ..syntax.printer import opcode_of
from ..types.dtypes import U32
from ..types.shape import MAX_NESTING, Shape, read_shape
from ..values.literal import Literal
from .annotations import Sources, config_text, is_json, read_config, read_record
from .reader import Block, Reader, Statement, Word

MAX_COPIES = 1_000_000  # instructions made by giving each caller of a shared computation its own copy

_COLLECTIVE = re.compile(r"(ragged-)?all-|collective-|reduce-scatter|(send|recv)(-done)?$|(partition|replica)-id")
# Hints, and facts about devices and schedules: none of them changes a value.
_DROPPED = frozenset(
    """algorithm backend_config control-predecessors cross_program_prefetch_index execution_thread frontend_attributes
    indices_are_sorted infeed_config inferred_dimension is_composite operand_precision origin original_value
    outfeed_config outfeed_shape output_to_operand_aliasing parameter_replication result_accuracy sharding statistics
    unique_indices""".split()  # noqa: SIM905
)
_DROPPED_BY_OP = {"convolution": "convolution_kind", "map": "dimensions", "topk": "is_stable"}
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
    return parse_named(text.removeprefix("\ufeff"), "<text>", registry)


copyreg.pickle(Module, lambda module: (parse, (str(module),)))  # a module is pickled as its text


def load(path: str | os.PathLike[str], registry: Registry | None = None) -> Module:
    """Read a module that `Module.save` wrote or that XLA dumped."""
    with accessing(path, "read") as file:
        text = file.read_text(encoding="utf-8-sig")
    return parse_named(text, os.fspath(path), registry)


def parse_named(text: str, file: str, registry: Registry | None = None) -> Module:
    if not isinstance(registry, Registry | None):
        raise BadType(f"registry must be an mm.Registry, not {type(registry).__name__}")
    with collector_paused():
        return _Parser(Reader(text, file), DEFAULT if registry is None else registry).module()


class _Built(NamedTuple):
    computation: Computation
    size: int  # in instructions, once every call below it has its own copy
    height: int  # of the calls below it


class _Parser:
    """Builds each computation once, when it is first called. Callers share them until the very end."""

    def __init__(self, reader: Reader, registry: Registry) -> None:
        self.reader, self.registry, self.sources = reader, registry, Sources(reader)
        self.op_version = _read_versions(reader, registry.op_version)
        self._blocks: dict[str, Block] = {}
        self._built: dict[str, _Built] = {}
        self._building: list[str] = []
        self._called: set[str] = set()
        self._shares = False

    def module(self) -> Module:
        reader, entry = self.reader, None
        for block in reader.blocks():
            if self._blocks.setdefault(block.name.text, block) is not block:
                raise reader.error(f"the computation {block.name.text} is defined twice", block.name.at)
            if block.is_entry and entry:
                raise reader.error("a module has only one ENTRY computation", block.name.at)
            entry = block if block.is_entry else entry
        if entry is None:
            raise reader.error("the text has no ENTRY computation: is it empty, or cut short?", reader.end)
        for block in self._blocks.values():
            self._build(block)
        built = self._built[entry.name.text]
        if built.size > MAX_COPIES + sum(len(block.statements) for block in self._blocks.values()):
            cause = f"a copy of each computation for each caller is past the limit of {MAX_COPIES:,} instructions"
            raise reader.error(cause, entry.name.at, TooLarge)
        program = Program(built.computation.clone() if self._shares else built.computation, reader.name, self.registry)
        if layouts := reader.header.get("entry_computation_layout"):
            with reader.blaming(layouts.at):
                _pin_entry(program, layouts.text)
        return Module(program)

    def callee(self, name: str) -> _Built:
        if name not in self._blocks:
            raise BadValue(f"there is no computation called {name}")
        if name in self._building:
            raise BadValue(f"the computation {name} calls itself: calls cannot form a cycle")
        built = self._build(self._blocks[name]) if len(self._building) <= MAX_NESTING else None
        if built is None or built.height >= MAX_NESTING:
            raise TooLarge(f"computations nest past the limit of {MAX_NESTING}")
        self._shares |= name in self._called
        self._called.add(name)
        return built

    def _build(self, block: Block) -> _Built:
        name = block.name.text
        if name not in self._built:
            self._building.append(name)
            self._built[name] = _Builder(self, block).build()
            self._building.pop()
        return self._built[name]


def _read_versions(reader: Reader, op_version: int) -> int:
    """Refuse a format that we do not know. Gives the op version that the file was saved at, or else this one."""
    word = reader.header.get("frontend_attributes")
    with reader.blaming(word.at if word else 0):
        saved = {key: read_int(unquote(text)) for key, text in read_record(word).items() if key.startswith("mm_")}
        if not 1 <= saved.get("mm_format", FORMAT) <= FORMAT:
            raise Unsupported(f"this file has format {saved['mm_format']}, and the newest that we read is {FORMAT}")
    return saved.get("mm_op_version", op_version)


def _pin_entry(program: Program, text: str) -> None:
    """Apply `{(parameters)->result}`. Its layouts override those on the parameters' own lines."""
    parameters, end = read_shape(text, 1)
    arrow = re.compile(r"\s*->").match(text, end)
    if not arrow:
        raise BadValue("expected {(parameters)->result}")
    result = read_shape(text, arrow.end())[0]
    _check_signature(program.entry, parameters, result)
    for parameter, declared in zip(program.entry.parameters, parameters.elements):
        parameter.shape = with_layouts_of(declared, parameter.shape)
    program.result_pins = tuple(leaf.layout for leaf in result.leaves())


def _check_signature(computation: Computation, parameters: Shape, result: Shape) -> None:
    own = Shape.tuple_of(parameter.shape for parameter in computation.parameters)
    _check_written(parameters, own, "the parameters")
    _check_written(result, computation.root.shape, "the result")


def _check_written(written: Shape, actual: Shape, what: str) -> None:
    if written.without_layout() != actual.without_layout() and not written.is_compatible_with(actual):
        raise BadShape(f"{what} must have the shape {actual.without_layout()}, not {written.without_layout()}")


class _Builder:
    """Turns one block's statements into a computation, checking each against its op."""

    def __init__(self, parser: _Parser, block: Block) -> None:
        self._parser, self._reader, self._block = parser, parser.reader, block
        self._computation = Computation(block.name.text)
        self._values: dict[str, tuple[Instruction, Shape]] = {}  # with the shape as it was written
        self._parameters: dict[int, Instruction] = {}
        self._size, self._height = len(block.statements), 0

    def build(self) -> _Built:
        block, computation = self._block, self._computation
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
            if block.signature:
                _check_signature(computation, *block.signature)
        self._forget_generated_names()
        return _Built(computation, self._size, self._height)

    def _forget_generated_names(self) -> None:
        """If the printer numbered these instructions, let it number them afresh once passes have moved them."""
        generated = [x for at, x in enumerate(self._computation) if x.name == f"{opcode_of(x)}.{at}"]
        if len({*generated, *self._parameters.values()}) == len(self._block.statements):
            for instruction in generated:
                instruction.name = ""

    def _add(self, statement: Statement) -> None:
        name, opcode, shape = statement.name.text, statement.opcode.text, statement.shape
        if name in self._values:
            raise self._reader.error(f"{name} is defined twice", statement.name.at)
        location = self._parser.sources.of(statement)
        found = [self._operand(*operand, location) for operand in statement.operands]
        operands = [instruction for instruction, _ in found]
        if opcode == "parameter":
            value = self._parameter(statement, location)
        elif opcode == "constant":
            value = self._constant(shape, iter(statement.inside), location)
        elif opcode == "custom-call":
            value = self._custom_call(statement, operands, location)
        elif opcode in _BOOKKEEPING:
            value = self._traced(_BOOKKEEPING[opcode], operands, location)
        else:
            op = _hlo_op(opcode)
            attrs = self._attrs(op, statement, [written for _, written in found])
            value = emit(self._computation, op, operands, attrs, location)
        if opcode != "custom-call" and opcode not in _BOOKKEEPING:
            for key in statement.attrs:
                if key not in _DROPPED and key != _DROPPED_BY_OP.get(opcode):
                    raise self._reader.error(f"{opcode} has no attribute {key}", statement.attrs[key].at - len(key) - 1)
        _check_written(shape, value.shape, f"the result of this {opcode}")
        if not value.name:  # or else it only hands an operand on
            value.name, value.shape = name, shape
        self._values[name] = value, shape

    def _operand(self, name: Word, written: Shape | None, location: Location) -> tuple[Instruction, Shape]:
        path, *indices = name.text.split("#")
        if path not in self._values:
            later = any(statement.name.text == path for statement in self._block.statements)
            why = "is used before its definition, or in a cycle" if later else "is not defined in this computation"
            raise self._reader.error(f"{path} {why}", name.at)
        for index in indices:  # since JAX 0.12, dumps leave get-tuple-element out
            (whole, shape), path = self._values[path], f"{path}#{index}"
            if path not in self._values:
                element = emit(self._computation, ops.get_tuple_element, [whole], {"index": read_int(index)}, location)
                element.name, element.shape = path, shape.elements[int(index)]
                self._values[path] = element, element.shape
        if written:
            with self._reader.blaming(name.at):
                _check_written(written, self._values[name.text][1], f"the operand {name.text}")
        return self._values[name.text]

    def _parameter(self, statement: Statement, location: Location) -> Instruction:
        number = read_int(statement.inside[0].text)
        if number in self._parameters:
            raise BadValue(f"parameter({number}) is defined twice")
        self._parameters[number] = Instruction(ops.parameter, (), {"number": number}, statement.shape, location)
        return self._computation.insert(self._parameters[number])

    def _constant(self, shape: Shape, texts: Iterator[Word], location: Location) -> Instruction:
        if shape.is_tuple:
            op, operands, attrs = ops.tuple_, [self._constant(part, texts, location) for part in shape.elements], {}
        elif (word := next(texts)).text.strip("{ }") == "...":
            op, operands, attrs = ops.elided_constant, [], implied_attrs(ops.elided_constant, shape, ())
        else:
            with self._reader.blaming(word.at):
                value = Literal(read_literal(word.text, shape), layout=shape.layout)
            op, operands, attrs = ops.constant, [], {"value": value}
        return self._computation.insert(Instruction(op, operands, attrs, shape, location))

    def _attrs(self, op: Op, statement: Statement, operands: list[Shape]) -> dict[str, Any]:
        """The op's attributes. Their words leave `statement.attrs`."""
        words = statement.attrs
        attrs = implied_attrs(op, statement.shape, operands)
        _respell(op, words)
        for field in fields_of(op):
            word = words.pop(field.key, None)
            if word is None and field.default is None:
                raise BadValue(f"{op.name} needs the attribute {field.key}")
            text, at = word or (field.default or "", statement.opcode.at)
            with self._reader.blaming(at):
                attrs.update(zip(field.names, field.read(text)))
                if field.key in op.region_attrs:
                    names = attrs[field.key]
                    attrs[field.key] = tuple(map(self._call, names)) if isinstance(names, tuple) else self._call(names)
        if op is ops.convolution:
            size = attrs.pop("window_size")
            if len(operands) == 2 and any(a and a != b for a, b in zip(kernel_window(attrs, operands), size)):
                raise BadShape(f"the window's size {list(size)} is not that of the kernel {operands[1]}")
        if op is ops.bitcast:
            hidden = read_record(words.get("frontend_attributes"))
            attrs |= {
                name: read_ints(unquote(hidden[f"mm_{name}"])) for name in BITCAST_ORDERS if f"mm_{name}" in hidden
            }
        return attrs

    def _call(self, name: str) -> Computation:
        built = self._parser.callee(name)
        self._size, self._height = self._size + built.size, max(self._height, built.height + 1)
        return built.computation

    def _custom_call(self, statement: Statement, operands: list[Instruction], location: Location) -> Instruction:
        if "custom_call_target" not in statement.attrs:
            raise BadValue("custom-call needs the attribute custom_call_target")
        target, registry = unquote(statement.attrs["custom_call_target"].text), self._parser.registry
        config, op = config_text(statement.attrs.get("backend_config")), op_serving(registry, target)
        attrs = read_config(config)
        if op is not None and is_json(config) and "api_version" not in statement.attrs:  # as we print it
            check_deprecation(op, self._parser.op_version)
            return emit(self._computation, op, operands, op.signature.decode_attrs(attrs), location)
        return self._traced(lambda *xs: custom_call(target, xs, statement.shape, attrs, registry), operands, location)

    def _traced(self, function: Callable[..., Value], operands: list[Instruction], location: Location) -> Instruction:
        with Trace(self._computation, location=location).active() as trace:
            return trace.lift(function(*map(trace.wrap, operands)))


def _respell(op: Op, words: dict[str, Word]) -> None:
    """Where HLO has two ways to say one thing, put it as `fields_of` reads it."""
    if op is ops.conditional and "true_computation" in words and "false_computation" in words:
        first, second = words.pop("true_computation"), words.pop("false_computation")
        words["branch_computations"] = Word(f"{{{first.text},{second.text}}}", first.at)
    if op is ops.compare and (order := words.pop("order", None)):  # since JAX 0.12
        words["type"] = Word({"TOTAL": "TOTALORDER", "PARTIAL": "FLOAT"}.get(order.text, order.text), order.at)


def _hlo_op(opcode: str) -> Op:
    op = DEFAULT.get(opcode)
    if op is not None and op.builtin and not op.target and op is not ops.elided_constant:
        return op
    if _COLLECTIVE.match(opcode):
        raise Unsupported(f"{opcode} is a collective, and a module is the program of one device")
    if "quantize" in opcode:
        raise Unsupported(f"{opcode} works on quantized types, which are not supported")
    raise Unsupported(f"the op {opcode} is unknown or not supported")
