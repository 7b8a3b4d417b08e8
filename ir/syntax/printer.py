"""Modules as HLO text."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from .. import ops
from ..core.graph import Computation, Instruction
from ..core.registry import Attrs
from ..ops.tiled import observes_tiles
from ..program.program import Program
from ..support.errors import Location, printable
from ..support.files import FilePath, write_whole
from ..types import dtypes
from ..types.layout import Layout
from ..types.shape import TOKEN, Shape
from ..types.tuples import leaf_paths
from ..values.literal import values_of
from .attributes import (
    BITCAST_ORDERS,
    FORMAT,
    TextLocation,
    fields_of,
    implied_attrs,
    kernel_window,
    read_donors,
    with_entries,
    with_layouts_of,
    write_path,
)
from .literals import ELIDED, quote, write_literal

# XLA takes none of these for a name.
_KEYWORDS = {*dtypes.BY_NAME, "s1", "u1", "opaque", "ENTRY", "HloModule", "ROOT", "false", "true", "inf", "nan"}
_KEYWORDS |= {"manual", "maximal", "replicated", "unknown", "unreduced"}


def print_program(program: Program, versions: str = "") -> str:
    """`versions` joins the module's frontend attributes."""
    printer = Printer(program.entry)
    name = _identifier(program.name)
    lines = [", ".join([f"HloModule {name}", *_spelled(_header(program, versions))])]
    for computation, label in printer.computations.items():
        lines += ["", f"{'ENTRY ' * (computation is program.entry)}%{label} {{"]
        lines += [f"  {printer.line(x)}{_metadata(x.location)}" for x in computation]
        lines.append("}")
    return "\n".join(lines) + "\n"


def save(program: Program, path: FilePath, remarks: Sequence[str] = ()) -> None:
    versions = f'mm_format="{FORMAT}", mm_op_version="{program.registry.op_version}"'
    comment = "".join(f"// {printable(remark)}\n" for remark in remarks)
    write_whole(path, (print_program(program, versions=versions) + comment).encode())


def instruction_names(computation: Computation) -> dict[Instruction, str]:
    """What text calls each instruction, less the `%`: unique, and made of ASCII letters, digits, `_`, `.` and `-`."""
    names = computation.names()
    return dict(zip(names, _spellable(list(names.values()))))


class Printer:
    """The names in a module, and its instructions one by one."""

    def __init__(self, entry: Computation) -> None:
        self.names: dict[Instruction, str] = {}
        name = entry.name or "main"
        wishes = dict(self._callees(entry, taken={name}))
        name, *others = _spellable([name, *wishes.values()])
        self.computations = dict(zip([*wishes, entry], [*others, name]))

    def _callees(self, computation: Computation, taken: set[str]) -> Iterator[tuple[Computation, str]]:
        """Each computation below this one after those that it calls. Without a name of its own, it has its caller's
        number, which passes leave alone."""
        self.names |= instruction_names(computation)
        for x in computation:
            for at, region in enumerate(x.regions):
                part = x.op.region_attrs[at] if len(x.op.region_attrs) > 1 and x.op is not ops.opaque else "region"
                numbered = f"{region.name or f'{x.op.name}_{part}'}.{self.names[x].rpartition('.')[2]}"
                name = region.name if region.name and region.name not in taken else numbered
                taken.add(name)
                yield from self._callees(region, taken)
                yield region, name

    def line(self, instruction: Instruction) -> str:
        """An instruction without its metadata."""
        op = instruction.op
        shape = instruction.shape
        if op is ops.infeed:  # its pins
            shape = with_layouts_of(Shape.tuple_of([instruction.attrs["shape"], TOKEN]), shape)
        if op is ops.parameter:
            inside = str(instruction.attrs["number"])
        elif op is ops.constant:
            inside = write_literal(values_of(instruction.attrs["value"]))
        elif op is ops.elided_constant:
            inside = ELIDED
        else:
            inside = ", ".join([f"%{self.names.get(operand, '?')}" for operand in instruction.operands])
        head = f"{'ROOT ' * instruction.is_root}%{self.names.get(instruction, '?')} = {_shape(shape)}"
        attributes = dict(_custom_call(instruction) if op.target else self._attributes(instruction))
        attributes |= _annotations(instruction, attributes)
        opcode = "custom-call" if op.target else instruction.opcode
        return ", ".join([f"{head} {opcode}({inside})", *_spelled(attributes)])

    def _attributes(self, instruction: Instruction) -> Iterator[tuple[str, str]]:
        op = instruction.op
        attrs = dict(instruction.attrs)
        if op is ops.opaque:
            yield from self._as_written(attrs)
            return
        if op is ops.tiled_bitcast:
            if (attrs["operand"], attrs["result"]) != (instruction.operands[0].shape, instruction.shape):
                yield "frontend_attributes", f'{{mm_operand="{attrs["operand"]}",mm_result="{attrs["result"]}"}}'
            return
        for name in op.region_attrs:
            if isinstance(attrs[name], tuple):
                attrs[name] = [f"%{self.computations[region]}" for region in attrs[name]]
            else:
                attrs[name] = f"%{self.computations[attrs[name]]}"
        operands = [operand.shape for operand in instruction.operands]
        if op is ops.conditional and operands[0].dtype == dtypes.PRED:
            yield from zip(("true_computation", "false_computation"), attrs["branch_computations"])
            return
        if op is ops.convolution:
            attrs["window_size"] = kernel_window(attrs, operands)
        for field in fields_of(op):
            if (text := field.write(*[attrs[name] for name in field.names])) != field.default:
                yield field.key, text
        if op is ops.outfeed:
            yield "outfeed_shape", str(operands[0])
        if op is ops.bitcast:
            yield from _hidden_orders(instruction)

    def _as_written(self, attrs: Attrs) -> Iterator[tuple[str, str]]:
        for key, text in zip(attrs["keys"], attrs["texts"]):
            callees = (callee for callee, owner in zip(attrs["callees"], attrs["callee_keys"]) if owner == key)
            names = ", ".join(f"%{self.computations[callee]}" for callee in callees)
            yield key, text or (f"{{{names}}}" if key.endswith("computations") else names)


def _spelled(attributes: Mapping[str, str]) -> Iterator[str]:
    return (f"{key}={text}" for key, text in attributes.items())


def _header(program: Program, versions: str) -> dict[str, str]:
    header = dict(program.marks)
    written = dict(program.entry.annotations)
    aliases = written.pop("input_output_alias", "")
    aliased = read_donors(aliases, program.parameter_shapes)
    donors = program.donated
    if aliased and aliased <= donors:
        header["input_output_alias"] = aliases
        donors -= aliased
    if donors:
        paths = leaf_paths(Shape.tuple_of(program.parameter_shapes))
        listed = (f"({paths[at][0]}, {write_path(paths[at][1:])})" for at in sorted(donors))
        header["buffer_donor"] = f"{{ {', '.join(listed)} }}"
    header |= {"entry_computation_layout": _entry_layout(program), **written}
    if versions:
        header["frontend_attributes"] = with_entries(header.get("frontend_attributes"), versions)
    return header


def _annotations(instruction: Instruction, own: Mapping[str, str]) -> Mapping[str, str]:
    """They print beside the op's own attributes, and in place of those of the same key."""
    written = instruction.annotations
    key = "frontend_attributes"
    return {**written, key: with_entries(written[key], own[key][1:-1])} if key in written and key in own else written


def _custom_call(instruction: Instruction) -> Iterator[tuple[str, str]]:
    op = instruction.op
    if op is ops.annotate:
        yield "custom_call_target", quote(instruction.attrs["call"])
        return
    yield "custom_call_target", quote(op.target or "")
    if op.stateful:
        yield "custom_call_has_side_effect", "true"
    yield "backend_config", json.dumps(op.signature.encode_attrs(instruction.attrs), separators=(",", ":"))


def _hidden_orders(bitcast: Instruction) -> Iterator[tuple[str, str]]:
    """Before layouts are assigned, a bitcast's shapes may not show its orders."""
    operand = bitcast.operands[0].shape
    shown = implied_attrs(bitcast.op, bitcast.shape, [operand])
    hidden = [name for name in BITCAST_ORDERS if shown[name] != bitcast.attrs[name]]
    if observes_tiles(operand, bitcast.shape):  # written orders also say that it does not
        hidden = BITCAST_ORDERS
    if hidden:
        orders = (f'mm_{name}="{Layout(bitcast.attrs[name])}"' for name in hidden)
        yield "frontend_attributes", f"{{{','.join(orders)}}}"


@functools.lru_cache(maxsize=1024)
def _identifier(name: str) -> str:
    """The nearest name that XLA allows."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    if name in _KEYWORDS:
        return f"{name}_"
    return name if re.match(r"[A-Za-z]|_(?!_)", name) else f"x{name}"


def _spellable(wishes: Sequence[str]) -> list[str]:
    """Different names that XLA allows. The first to want a name keeps it, and the others get a count after it."""
    names = list(map(_identifier, wishes))
    owners = {name: at for at, name in reversed(list(enumerate(names)))}
    counts: Counter[str] = Counter()
    for at, name in enumerate(names) if len(owners) < len(names) else ():
        while owners.setdefault(names[at], at) != at:
            counts[name] += 1
            names[at] = f"{name}.{counts[name]}"
    return names


_shape = functools.lru_cache(maxsize=1024)(str)


def _entry_layout(program: Program) -> str:
    pins = iter(program.result_pins)

    def pinned(leaf: Shape) -> Shape:
        pin = next(pins, None)
        return leaf if pin == "auto" or leaf.dims is None else leaf.with_layout(pin)

    return f"{{{Shape.tuple_of(program.parameter_shapes)}->{program.entry.root.shape.map_leaves(pinned)}}}"


@functools.lru_cache(maxsize=1024, typed=True)
def _metadata(location: Location) -> str:
    fields = {"op_type": location.op_type, "op_name": location.op_name}
    if not isinstance(location, TextLocation):
        fields |= {"source_file": location.file, "source_line": location.line, "source_column": location.column}
    shown = [f"{key}={quote(value) if isinstance(value, str) else value}" for key, value in fields.items() if value]
    return f", metadata={{{' '.join(shown)}}}" if shown else ""
