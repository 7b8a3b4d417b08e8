"""A program as one flat graph: ops are nodes, and values are edges that show their layouts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....ir import ops
from ....ir.core.graph import CONTROL_FLOW, Computation, Instruction
from ....ir.program.program import Program
from ....ir.syntax.printer import instruction_names
from ....passes.layouts.clashes import moved_bytes


class Edge(NamedTuple):
    source: Instruction
    user: Instruction
    slot: int | None  # None where control flow hands a value to a region, or takes one back


class Box(NamedTuple):
    """What encloses ops: a fusion, or a region of control flow, which has a `role`."""

    owner: Instruction
    name: str
    role: str = ""


class OpGraph:
    """The ops that work on whole arrays. Edges run straight into and out of fusions."""

    def __init__(self, program: Program) -> None:
        self.names: dict[Instruction, str] = {}
        self.boxes: dict[Instruction, tuple[Box, ...]] = {}  # outermost first
        self.edges: list[Edge] = []
        self._sources: dict[Instruction, Instruction] = {}  # for a fusion's parameters and results
        self._add(program.entry, ())
        self.result = self._source(program.entry.root)
        used = {self.result, *(edge.source for edge in self.edges)}  # not a tuple that is only taken apart
        self.names = {x: name for x, name in self.names.items() if x.op is not ops.tuple_ or x in used}
        self.edges = [edge for edge in self.edges if edge.user in self.names]

    def _source(self, value: Instruction) -> Instruction:
        return self._sources.get(value, value)

    def _add(self, computation: Computation, boxes: tuple[Box, ...]) -> None:
        prefix = "".join(f"{box.name}/{box.role}/" if box.role else f"{box.name}/" for box in boxes)
        for instruction, name in instruction_names(computation).items():
            operands = [self._source(operand) for operand in instruction.operands]
            if instruction.op is ops.fusion:
                (body,) = instruction.regions
                self._sources.update(zip(body.parameters, operands))
                self._add(body, (*boxes, Box(instruction, name)))
                self._sources[instruction] = self._source(body.root)
            elif instruction.op is ops.get_tuple_element and operands[0].op is ops.tuple_:
                self._sources[instruction] = self._source(operands[0].operands[instruction.attrs["index"]])
            elif instruction not in self._sources:
                self.names[instruction] = prefix + name
                self.boxes[instruction] = boxes
                self.edges += [Edge(operand, instruction, slot) for slot, operand in enumerate(operands)]
                for role, region in roles(instruction):
                    self._add(region, (*boxes, Box(instruction, name, role)))
                    self.edges += [Edge(instruction, parameter, None) for parameter in region.parameters]
                    self.edges.append(Edge(self._source(region.root), instruction, None))


def roles(instruction: Instruction) -> Iterator[tuple[str, Computation]]:
    if instruction.op is ops.while_:
        yield from ((role, instruction.attrs[role]) for role in ("condition", "body"))
    elif instruction.has(CONTROL_FLOW):
        yield from ((f"branch{number}", region) for number, region in enumerate(instruction.regions))


def to_networkx(program: Program) -> Any:
    import networkx

    graph = OpGraph(program)
    result = networkx.MultiDiGraph(name=program.name)
    for x, name in graph.names.items():
        facts = {"op": x.opcode, "shape": str(x.shape), "location": str(x.location), "bytes_copied": moved_bytes(x)}
        result.add_node(name, **facts)
    for source, user, slot in graph.edges:
        if slot is not None or user.op is not ops.parameter:  # with no edge into a region, there is no cycle
            layout = str(source.shape.layout or "")
            result.add_edge(graph.names[source], graph.names[user], shape=str(source.shape), layout=layout)
    return result
