"""A module as a picture, or as a networkx graph: ops are nodes, and values are edges that show their layouts."""

from __future__ import annotations

import itertools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction
from ...ir.program.program import Program
from ...ir.support.errors import BadValue, TooLarge, Unsupported, printable
from ...ir.support.files import FilePath, accessing, write_whole
from ...ir.syntax.printer import instruction_names, opcode_of
from ...ir.types.shape import Shape
from ...passes.layouts.clashes import moved_bytes
from ..reports.text import size_text

_RENDERED = (".svg", ".png", ".pdf")
_MAX_RENDERED_OPS = 3000  # Graphviz takes minutes beyond this
_RED = "#c0392b"
_FILLS = {"parameter": "#dbe9f6", "constant": "#eeeeee", "bitcast": "white"}


class _Edge(NamedTuple):
    source: Instruction
    user: Instruction
    slot: int | None  # None where control flow hands a value to a region, or takes one back


class _Graph:
    """The ops that work on whole arrays. Edges run straight into and out of fusions."""

    def __init__(self, program: Program) -> None:
        self.entry = program.entry
        self.names: dict[Instruction, str] = {}
        self.edges: list[_Edge] = []
        self._sources: dict[Instruction, Instruction] = {}  # for a fusion's parameters and results
        self._add(self.entry, "")
        self.result = self._source(self.entry.root)
        used = {self.result, *(edge.source for edge in self.edges)}  # not a tuple that is only taken apart
        self.names = {x: name for x, name in self.names.items() if x.op is not ops.tuple_ or x in used}
        self.edges = [edge for edge in self.edges if edge.user in self.names]

    def _source(self, value: Instruction) -> Instruction:
        return self._sources.get(value, value)

    def _add(self, computation: Computation, prefix: str) -> None:
        for instruction, name in instruction_names(computation).items():
            operands = [self._source(operand) for operand in instruction.operands]
            if instruction.op is ops.fusion:
                (body,) = instruction.regions
                self._sources.update(zip(body.parameters, operands))
                self._add(body, f"{prefix}{name}/")
                self._sources[instruction] = self._source(body.root)
            elif instruction.op is ops.get_tuple_element and operands[0].op is ops.tuple_:
                self._sources[instruction] = self._source(operands[0].operands[instruction.attrs["index"]])
            elif instruction not in self._sources:
                self.names[instruction] = prefix + name
                self.edges += [_Edge(operand, instruction, slot) for slot, operand in enumerate(operands)]
                for role, region in _roles(instruction):
                    self._add(region, f"{prefix}{name}/{role}/")
                    self.edges += [_Edge(instruction, parameter, None) for parameter in region.parameters]
                    self.edges.append(_Edge(self._source(region.root), instruction, None))


def _roles(instruction: Instruction) -> Iterator[tuple[str, Computation]]:
    if instruction.op is ops.while_:
        yield from ((role, instruction.attrs[role]) for role in ("condition", "body"))
    elif instruction.has(CONTROL_FLOW):
        yield from ((f"branch{number}", region) for number, region in enumerate(instruction.regions))


def to_networkx(program: Program) -> Any:
    import networkx

    graph, result = _Graph(program), networkx.MultiDiGraph(name=program.name)
    for x, name in graph.names.items():
        facts = {"op": opcode_of(x), "shape": str(x.shape), "location": str(x.location), "bytes_copied": moved_bytes(x)}
        result.add_node(name, **facts)
    for source, user, slot in graph.edges:
        if slot is not None or user.op is not ops.parameter:  # with no edge into a region, there is no cycle
            layout = str(source.shape.layout or "")
            result.add_edge(graph.names[source], graph.names[user], shape=str(source.shape), layout=layout)
    return result


def _label(*lines: str) -> str:
    """Lines of a label, in which backslashes, angle brackets and ampersands mean only themselves."""
    import graphviz

    escaped = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines if line)
    return graphviz.nohtml("\\n".join(escaped))


def _is_clutter(value: Instruction) -> bool:
    """A scalar constant, spread or not: it has no layout to show."""
    value = value.operands[0] if value.op is ops.broadcast else value
    return value.op is ops.constant and value.shape.dims == ()


def _shape_text(shape: Shape) -> str:
    text = str(shape)
    return text if len(text) <= 60 else f"({len(shape.leaves())} arrays)"


def _node_style(x: Instruction) -> dict[str, str]:
    line = f"{os.path.basename(x.location.file)}:{x.location.line}" if x.location.file else ""
    if copied := moved_bytes(x):
        return {"label": _label(f"COPY {size_text(copied)}", line), "fillcolor": _RED, "fontcolor": "white"}
    if x.op is ops.parameter:
        return {"label": _label(x.name or f"parameter {x.attrs['number']}"), "fillcolor": _FILLS["parameter"]}
    title = f"element {x.attrs['index']}" if x.op is ops.get_tuple_element else opcode_of(x)
    free = {"style": "rounded,filled,dashed"} if x.op is ops.bitcast else {}
    return {"label": _label(title, line), "fillcolor": _FILLS.get(x.op.name, "#fdf6e3"), **free}


def _digraph(program: Program) -> tuple[Any, int]:
    import graphviz

    graph = _Graph(program)
    shown = {x: f"n{number}" for number, x in enumerate(graph.names) if x is graph.result or not _is_clutter(x)}
    font = {"fontname": "Helvetica", "fontsize": "10"}
    picture = graphviz.Digraph(
        "module",
        graph_attr={**font, "ranksep": "0.25", "labeljust": "l"},
        node_attr={**font, "shape": "box", "style": "rounded,filled", "height": "0.3", "color": "#666666"},
        edge_attr={**font, "fontsize": "9", "color": "#666666", "arrowsize": "0.6"},
    )

    def fill(canvas: Any, computation: Computation) -> None:
        for x, name in instruction_names(computation).items():
            if x in shown:
                canvas.node(shown[x], **_node_style(x))
            for role, region in [("", x.regions[0])] if x.op is ops.fusion else _roles(x):
                with canvas.subgraph(name=f"cluster_{next(clusters)}") as cluster:
                    look = {"style": "dashed"} if role else {"style": "filled,rounded", "fillcolor": "#f1f7ee"}
                    cluster.attr(label=_label(f"{name} {role}".strip()), color="#9db892", **look)
                    fill(cluster, region)

    clusters = itertools.count()
    fill(picture, graph.entry)
    for source, user, slot in dict.fromkeys(edge._replace(slot=edge.slot and 0) for edge in graph.edges):
        if source in shown and user in shown:
            look = {"style": "dashed"} if slot is None else {"label": _label(f" {_shape_text(source.shape)}")}
            if moved_bytes(source) or moved_bytes(user):
                look |= {"color": _RED, "fontcolor": _RED, "penwidth": "2"}
            picture.edge(shown[source], shown[user], **look)
    picture.node("result", fillcolor=_FILLS["parameter"])
    picture.edge(shown[graph.result], "result", label=_label(f" {_shape_text(program.result_shape)}"))
    return picture, len(shown)


def to_dot(program: Program) -> str:
    return _digraph(program)[0].source


def draw(program: Program, path: FilePath) -> None:
    import graphviz

    with accessing(path, "write") as given:
        suffix = given.suffix.lower()
    if suffix not in (".dot", ".gv", *_RENDERED):
        raise BadValue(f"cannot draw {Path(path).name!r}: the name must end in .dot, .svg, .png or .pdf")
    picture, count = _digraph(program)
    if suffix in _RENDERED and count > _MAX_RENDERED_OPS:
        raise TooLarge(f"{count:,} ops are too many to lay out (the limit is {_MAX_RENDERED_OPS:,}): draw a .dot file")
    try:
        data = picture.pipe(format=suffix[1:], quiet=True) if suffix in _RENDERED else picture.source.encode()
    except graphviz.ExecutableNotFound:
        raise Unsupported(f"a {suffix} file needs Graphviz's `dot` program: install it, or draw a .dot file") from None
    except subprocess.CalledProcessError as error:
        raise BadValue(f"Graphviz could not draw the graph: {error.stderr.decode(errors='replace')[:200]}") from None
    write_whole(path, data)
