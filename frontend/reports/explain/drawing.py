"""A module as a picture, through Graphviz."""

from __future__ import annotations

import os
import subprocess
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ....ir import ops
from ....ir.core.graph import Instruction
from ....ir.program.program import Program
from ....ir.support.errors import BadValue, TooLarge, Unsupported, printable
from ....ir.support.files import FilePath, accessing, write_whole
from ....ir.types.shape import Shape
from ....passes.layouts.clashes import moved_bytes
from ..rendering.text import counted, size_text
from .graph import Box
from .grouping import DrawnNode, Folded, Link, bytes_of, folded
from .text import summary_of

_RENDERED = (".svg", ".png", ".pdf")
_MAX_RENDERED_OPS = 3000  # unfolded; Graphviz takes minutes beyond this
_LABEL_WIDTH = 60  # characters
_RED = "#c0392b"
_PALE_RED = "#f9dcd8"  # of a node in which a copy is one op of many
_FILLS = {"parameter": "#dbe9f6", "constant": "#eeeeee", "bitcast": "white", "fusion": "#f1f7ee"}
_FORWARD = "#fdf6e3"
_BACKWARD = "#ece6f7"
_NO_WORK = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


def _label(*lines: str) -> str:
    """Lines of a label, in which backslashes, angle brackets and ampersands mean only themselves."""
    import graphviz

    cut = (line if len(line) <= _LABEL_WIDTH else f"...{line[3 - _LABEL_WIDTH :]}" for line in lines if line)
    return graphviz.nohtml("\\n".join(graphviz.escape(printable(line).replace("&", "&amp;")) for line in cut))


def _shape_text(shape: Shape) -> str:
    text = str(shape)
    return text if len(text) < _LABEL_WIDTH else f"({len(shape.leaves())} arrays)"


def _values_text(values: Collection[Instruction]) -> str:
    if len(values) == 1:
        return _shape_text(next(iter(values)).shape)
    return f"{counted(sum(len(x.shape.leaves()) for x in values), 'array')}, {size_text(bytes_of(values))}"


def _lines_text(instructions: Collection[Instruction]) -> str:
    """The file that most of them come from, and their lines in it: `model.py:5-9`."""
    files = Counter(x.location.file for x in instructions if x.location.file)
    if not files:
        return ""
    file = max(files, key=files.__getitem__)
    lines = sorted({x.location.line for x in instructions if x.location.file == file})
    return f"{os.path.basename(file)}:{lines[0]}" + (f"-{lines[-1]}" if len(lines) > 1 else "")


def _op_style(x: Instruction) -> dict[str, str]:
    if copied := moved_bytes(x):
        return {"label": _label(f"COPY {size_text(copied)}", _lines_text([x])), "fillcolor": _RED, "fontcolor": "white"}
    if x.op is ops.parameter:
        return {"label": _label(x.name or f"parameter {x.attrs['number']}"), "fillcolor": _FILLS["parameter"]}
    title = f"element {x.attrs['index']}" if x.op is ops.get_tuple_element else x.opcode
    free = {"style": "rounded,filled,dashed"} if x.op is ops.bitcast else {}
    fill = _FILLS.get(x.op.name, _BACKWARD if x.location.is_backward else _FORWARD)
    return {"label": _label(title, x.location.layer, _lines_text([x])), "fillcolor": fill, **free}


def _node_style(node: DrawnNode) -> dict[str, str]:
    kind, name, _, is_backward, _ = node.key
    if kind == "op":
        return _op_style(node.members[0])
    work = [x for x in node.steps if x.opcode not in _NO_WORK]
    what = summary_of(sorted((x.opcode for x in work), key="fusion".__eq__))
    where = _lines_text(work or node.steps)
    direction = ", backward" if is_backward else ""
    fill = _BACKWARD if is_backward else _FORWARD
    if kind == "argument":
        lines = [str(name), _values_text([x for x in node.members if x.op is ops.parameter])]
        fill = _FILLS["parameter"]
    elif kind == "step":
        lines = [f"fusion: {summary_of(x.opcode for x in node.members)}", work[0].location.layer, where]
        fill = _FILLS["fusion"]
    elif kind == "layer":
        lines = [f"{name}{direction}", what, where]
    elif kind == "line":
        lines = [f"{where}{direction}", what or summary_of(x.opcode for x in node.steps)]
    else:
        lines = [counted(len(work), "step"), what, *_first_and_last_layer(work), where]
    if node.reads:
        lines.append(f"reads {', '.join(str(argument.key.name) for argument in node.reads)}")
    if node.gathers:
        lines.append(f"gathers {size_text(bytes_of(node.gathers))} from the layers above")
    if node.keeps:
        lines.append(f"keeps {size_text(bytes_of(node.keeps))} for the backward pass")
    if copied := sum(map(moved_bytes, node.members)):
        return {
            "label": _label(*lines, f"COPY {size_text(copied)}"),
            "fillcolor": _PALE_RED,
            "color": _RED,
            "penwidth": "2",
        }
    return {"label": _label(*lines), "fillcolor": fill}


def _first_and_last_layer(instructions: Sequence[Instruction]) -> list[str]:
    layers = [x.location.layer for x in instructions if x.location.layer]
    return [f"from {layers[0]}", f"to {layers[-1]}"] if len(set(layers)) > 1 else layers[:1]


def _link_style(link: Link, values: Collection[Instruction]) -> dict[str, str]:
    look = {"style": "dashed"} if link.is_control else {"label": _label(f" {_values_text(values)}")}
    if any(end.key.kind == "op" and moved_bytes(end.members[0]) for end in (link.source, link.user)):
        look |= {"color": _RED, "fontcolor": _RED, "penwidth": "2"}
    return look


def _place_nodes(canvas: Any, nodes: Sequence[DrawnNode], names: dict[DrawnNode, str], depth: int = 0) -> None:
    inner: dict[Box, list[DrawnNode]] = defaultdict(list)
    for node in nodes:
        if len(node.key.boxes) > depth:
            inner[node.key.boxes[depth]].append(node)
        else:
            canvas.node(names[node], **_node_style(node))
    for box, members in inner.items():
        with canvas.subgraph(name=f"cluster_{names[members[0]]}_{depth}") as cluster:
            look = {"style": "dashed"} if box.role else {"style": "filled,rounded", "fillcolor": _FILLS["fusion"]}
            cluster.attr(label=_label(f"{box.name} {box.role}".strip()), color="#9db892", **look)
            _place_nodes(cluster, members, names, depth + 1)


def _digraph(program: Program, graph: Folded) -> Any:
    import graphviz

    font = {"fontname": "Helvetica", "fontsize": "10"}
    caption = f"{counted(graph.left_out, 'lighter arrow')} left out" if graph.left_out else ""
    picture = graphviz.Digraph(
        "module",
        # The older way to rank nodes fails on some graphs with boxes: "trouble in init_rank".
        graph_attr={**font, "ranksep": "0.25", "labeljust": "l", "newrank": "true", "label": caption},
        node_attr={**font, "shape": "box", "style": "rounded,filled", "height": "0.3", "color": "#666666"},
        edge_attr={**font, "fontsize": "9", "color": "#666666", "arrowsize": "0.6"},
    )
    order = {node: number for number, node in enumerate(graph.nodes)}
    names = {node: f"n{number}" for node, number in order.items()}
    last = graph.result.members[0]
    is_packed = graph.result.key.kind == "op" and last.op is ops.tuple_  # then the results go straight to their node
    if is_packed:
        names[graph.result] = "result"
    _place_nodes(picture, [node for node in graph.nodes if names[node] != "result"], names)
    for link, values in graph.links.items():
        if order[link.source] < order[link.user]:
            picture.edge(names[link.source], names[link.user], **_link_style(link, values))
        else:  # so that time runs down the page, whatever cycles the folding has made
            picture.edge(names[link.user], names[link.source], dir="back", **_link_style(link, values))
    picture.node("result", fillcolor=_FILLS["parameter"])
    if not is_packed:
        picture.edge(names[graph.result], "result", label=_label(f" {_shape_text(program.result_shape)}"))
    return picture


def to_dot(program: Program, fold: bool) -> str:
    return _digraph(program, folded(program, fold)).source


def draw(program: Program, path: FilePath, fold: bool) -> None:
    import graphviz

    with accessing(path, "write") as given:
        suffix = given.suffix.lower()
    if suffix not in (".dot", ".gv", *_RENDERED):
        raise BadValue(f"cannot draw {Path(path).name!r}: the name must end in .dot, .svg, .png or .pdf")
    graph = folded(program, fold)
    if suffix in _RENDERED and len(graph.nodes) > _MAX_RENDERED_OPS:
        cure = "fold them, or draw a .dot file"
        raise TooLarge(f"{len(graph.nodes):,} ops are too many to lay out (the limit is {_MAX_RENDERED_OPS:,}): {cure}")
    picture = _digraph(program, graph)
    try:
        data = picture.pipe(format=suffix[1:], quiet=True) if suffix in _RENDERED else picture.source.encode()
    except graphviz.ExecutableNotFound:
        raise Unsupported(f"a {suffix} file needs Graphviz's `dot` program: install it, or draw a .dot file") from None
    except subprocess.CalledProcessError as error:
        raise BadValue(f"Graphviz could not draw the graph: {error.stderr.decode(errors='replace')[:200]}") from None
    write_whole(path, data)
