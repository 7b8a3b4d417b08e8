"""What the first line of a module's text says: its format, its entry's layouts, its donations and its devices."""

from __future__ import annotations

import re

from ..core.graph import Computation
from ..program.program import Program
from ..support.errors import BadShape, BadValue, Unsupported
from ..syntax.attributes import FORMAT, read_donors, read_int, with_layouts_of
from ..syntax.literals import unquote
from ..types.shape import Shape, read_shape
from .annotations import annotations_in, read_record
from .reader import Reader

_KEPT = ("is_scheduled", "replica_count", "num_partitions", "mm_memory_report")
_RESPELLED = (*_KEPT, "entry_computation_layout", "buffer_donor")


def read_versions(reader: Reader, op_version: int) -> int:
    """Refuse a format that we do not know. Gives the op version that the file was saved at, or else this one."""
    word = reader.header.get("frontend_attributes")
    with reader.blaming(word.at if word else 0):
        saved = {key: read_int(unquote(text)) for key, text in read_record(word).items() if key.startswith("mm_")}
        if not 1 <= saved.get("mm_format", FORMAT) <= FORMAT:
            raise Unsupported(f"this file has format {saved['mm_format']}, and the newest that we read is {FORMAT}")
    return saved.get("mm_op_version", op_version)


def apply_header(reader: Reader, program: Program) -> None:
    header = reader.header
    program.marks = {key: header[key].text for key in _KEPT if key in header and header[key].text.isalnum()}
    program.entry.annotations = annotations_in(header, header.keys() - _RESPELLED)
    if layouts := header.get("entry_computation_layout"):
        with reader.blaming(layouts.at):
            _pin_entry(program, layouts.text)
    for word in filter(None, map(header.get, ("input_output_alias", "buffer_donor"))):
        with reader.blaming(word.at):
            program.donated |= read_donors(word.text, program.parameter_shapes)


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
    check_written(parameters, own, "the parameters")
    check_written(result, computation.root.shape, "the result")


def check_written(written: Shape, actual: Shape, what: str) -> None:
    if written.without_layout() != actual.without_layout() and not written.is_compatible_with(actual):
        raise BadShape(f"{what} must have the shape {actual.without_layout()}, not {written.without_layout()}")
