"""Folds a graph until a picture of it can be read, and laid out in a moment.

Each way of folding gives every op a key, and ops of one key become one node. The ways are tried from the finest on:
single ops, whole fusions, layers from the deepest to the shallowest (and source lines, for ops in no layer), the same
with loops closed, and at last runs of consecutive steps, which fit any graph.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ....ir import ops
from ....ir.core.graph import CONTROL_FLOW, Instruction
from ....ir.program.program import ArgumentName, Program
from ....ir.support.errors import Location
from ....ir.syntax.attributes import TextLocation
from .graph import Box, OpGraph
from .usage import DEEPEST

# Graphviz's time grows with the number of arrows times their length. Within these limits it is about a second.
_MOST_OPS = 70  # nodes, where each is an op or a fusion
_MOST_LAYERS = 48  # where they could be folded further
_MOST_NODES = 110
_MOST_LINKS = 160
_RUNS = 32
_MOST_ARROWS = 4  # from one argument, or into one source line; more would cross the whole picture

NodeKind = Literal["op", "step", "argument", "layer", "line", "run"]


class Key(NamedTuple):
    kind: NodeKind
    name: Hashable
    boxes: tuple[Box, ...] = ()
    is_backward: bool = False
    after: str = ""  # a layer's own ops lie between its sublayers, and this one comes before


Way = Callable[[Instruction], Key]


@dataclass(eq=False)
class DrawnNode:
    key: Key
    members: list[Instruction] = field(default_factory=list)
    steps: dict[Instruction, None] = field(default_factory=dict)  # its members, with each fusion as one
    reads: list[DrawnNode] = field(default_factory=list)  # the arguments that have no arrows
    keeps: dict[Instruction, None] = field(default_factory=dict)  # for the backward pass, with no arrows either
    gathers: dict[Instruction, None] = field(default_factory=dict)  # from many nodes, likewise


class Link(NamedTuple):
    source: DrawnNode
    user: DrawnNode
    is_control: bool  # control flow hands values to a region, or takes them back


@dataclass
class Folded:
    nodes: list[DrawnNode]  # in the order in which they run
    links: dict[Link, dict[Instruction, None]]  # with the values that pass
    result: DrawnNode
    left_out: int = 0  # links


def folded(program: Program, fold: bool) -> Folded:
    folder = _Folder(program)
    if not fold:
        return folder.by(folder.op)
    for way, most_nodes in folder.ways():
        if len(set(map(way, folder.ops))) <= most_nodes and len((graph := folder.by(way)).links) <= _MOST_LINKS:
            return graph
    return _thinned(folder.by(folder.run))


def bytes_of(values: Iterable[Instruction]) -> int:
    return sum(x.shape.nbytes or 0 for x in values)


def _thinned(whole: Folded) -> Folded:
    """Each node keeps its latest input, which gives it its place, and its heaviest."""
    inputs = defaultdict(list)
    for link in whole.links:
        inputs[link.user].append(link)
    kept = {}
    for links in inputs.values():
        latest = max(links, key=lambda link: whole.nodes.index(link.source))
        heaviest = max(links, key=lambda link: bytes_of(whole.links[link]))
        kept |= {link: whole.links[link] for link in (latest, heaviest)}
    return Folded(whole.nodes, kept, whole.result, len(whole.links) - len(kept))


def _spell_out_long_links(links: dict[Link, dict[Instruction, None]], order: Sequence[DrawnNode]) -> None:
    """Parameters go to every layer, each layer to its backward pass, and each of those to the optimizer. As arrows they
    would hide the model, so the nodes say it in words. A node keeps the arrows that give it its place."""
    arrows_from = Counter(link.source for link in links)
    arrows_into = Counter(link.user for link in links)
    for link in [x for x in links if x.source.key.kind == "argument" and arrows_from[x.source] > _MOST_ARROWS]:
        link.user.reads.append(link.source)
        arrows_into[link.user] -= 1
        del links[link]
    gatherers = {node for node, count in arrows_into.items() if node.key.kind == "line" and count > _MOST_ARROWS}
    in_order = sorted(links, key=lambda link: order.index(link.source))
    latest = {link.user: link for link in in_order if order.index(link.source) < order.index(link.user)}
    for link in in_order:
        source, user, is_control = link
        is_kept = source.key.kind in ("layer", "line") and user.key.is_backward and not source.key.is_backward
        is_gathered = user in gatherers and source.key.kind == "layer"
        if (is_kept or is_gathered) and not is_control and arrows_from[source] > 1 and link != latest.get(user, link):
            (source.keeps if is_kept else user.gathers).update(links.pop(link))
            arrows_from[source] -= 1


def _is_clutter(value: Instruction) -> bool:
    """A scalar constant, spread or not: it has no layout to show."""
    value = value.operands[0] if value.op is ops.broadcast else value
    return value.op is ops.constant and value.shape.dims == ()


class _Folder:
    def __init__(self, program: Program) -> None:
        self._graph = graph = OpGraph(program)
        self.ops = {x: number for number, x in enumerate(graph.names) if x is graph.result or not _is_clutter(x)}
        self._arguments = _arguments_of(program.entry.parameters, program.argument_names)
        self._viewed: dict[Instruction, Instruction] = {}  # for an op that only names memory, the op that filled it
        self._recast: dict[Instruction, Instruction] = {}  # for a bitcast, the array that it is
        for source, user, slot in graph.edges:
            is_view = user.op in (ops.bitcast, ops.get_tuple_element) and not self._is_fused(user)
            if is_view and slot is not None and source in self.ops:
                self._viewed[user] = self._viewed.get(source, source)
                if user.op is ops.bitcast:
                    self._recast[user] = self._recast.get(source, source)
        self._adopted = self._readers_locations()
        steps = dict.fromkeys(self._step(x, False)[0] for x in self.ops if x not in self._arguments)
        self._runs = {step: number * _RUNS // len(steps) for number, step in enumerate(steps)}

    def ways(self) -> Iterator[tuple[Way, int]]:
        """Each with the most nodes that it may give."""
        yield self.op, _MOST_OPS
        yield self._whole_step, _MOST_OPS
        deepest = min(max(x.location.layer.count("/") for x in self.ops) + 1, DEEPEST)
        shallowest = next((depth for depth in range(1, deepest) if self._has_several_layers(depth)), deepest)
        for opens_loops in (True, False):
            for depth in range(deepest, shallowest - 1, -1):
                yield self._layers(depth, opens_loops), _MOST_NODES if depth == shallowest else _MOST_LAYERS

    def by(self, way: Way) -> Folded:
        nodes: dict[Key, DrawnNode] = {}
        node_of = {}
        for x in self.ops:
            key = way(x)
            node_of[x] = node = nodes[key] = nodes.get(key) or DrawnNode(key)
            node.members.append(x)
            node.steps[x if key.kind == "op" else self._step(x, True)[0]] = None
        links: dict[Link, dict[Instruction, None]] = defaultdict(dict)
        for source, user, slot in self._graph.edges:
            if source in node_of and user in node_of and node_of[source] is not node_of[user]:
                value = source if node_of[source].key.kind == "op" else self._recast.get(source, source)
                links[Link(node_of[source], node_of[user], slot is None)][value] = None
        order = sorted(nodes.values(), key=self._moment)
        if any(node.key.kind not in ("op", "step") for node in order):
            _spell_out_long_links(links, order)
        return Folded(order, links, node_of[self._graph.result])

    def op(self, x: Instruction) -> Key:
        return Key("op", x, self._graph.boxes[x])

    def run(self, x: Instruction) -> Key:
        if x in self._arguments:
            return Key("argument", "arguments")
        return Key("run", self._runs[self._step(x, False)[0]])

    def _whole_step(self, x: Instruction) -> Key:
        return Key("step", *self._step(x, True)) if self._is_fused(x) else self.op(x)

    def _layers(self, depth: int, opens_loops: bool) -> Way:
        keys = {x: self._layer(depth, opens_loops, x) for x in self.ops if x not in self._viewed}
        latest: dict[tuple[Hashable, bool], str] = {}  # for each layer and direction, the sublayer that ran last
        for x, key in keys.items():
            if key.kind == "layer":
                keys[x] = key._replace(after=latest.get((key.name, key.is_backward), ""))
                path = str(key.name).split("/")
                for outer in range(1, len(path)):
                    latest["/".join(path[:outer]), key.is_backward] = str(key.name)
        return lambda x: keys[self._viewed.get(x, x)]

    def _layer(self, depth: int, opens_loops: bool, x: Instruction) -> Key:
        if x in self._arguments:
            return Key("argument", self._arguments[x])
        step, boxes = self._step(x, opens_loops)
        if step is self._graph.result and step.op is ops.tuple_:
            return Key("op", step)
        location = self._adopted.get(step, step.location)
        if location.layer:
            return Key("layer", _cut(location.layer, depth), boxes, location.is_backward)
        return Key("line", location[:2], boxes, location.is_backward)

    def _readers_locations(self) -> dict[Instruction, Location]:
        """XLA's own steps have no source line, and go with a step that reads them."""
        adopted: dict[Instruction, Location] = {}
        for source, user, slot in reversed(self._graph.edges):
            maker = self._step(source, True)[0]
            reader = self._step(user, True)[0]
            location = adopted.get(reader, reader.location)
            if slot is not None and _is_nameless(maker.location) and not _is_nameless(location):
                adopted[maker] = location
        return adopted

    def _step(self, x: Instruction, opens_loops: bool) -> tuple[Instruction, tuple[Box, ...]]:
        """The outermost op around `x` that is drawn closed, and the boxes around that."""
        boxes = self._graph.boxes[x]
        for depth, box in enumerate(boxes):
            if not (box.role and opens_loops):
                return box.owner, boxes[:depth]
        return x, boxes

    def _is_fused(self, x: Instruction) -> bool:
        return any(not box.role for box in self._graph.boxes.get(x, ()))

    def _has_several_layers(self, depth: int) -> bool:
        return len({_cut(x.location.layer, depth) for x in self.ops} - {""}) > 1

    def _moment(self, node: DrawnNode) -> int:
        if node.key.kind == "argument":
            return -1
        loops = [x for x in node.members if x.has(CONTROL_FLOW)]  # which lie above their bodies
        return self.ops[loops[0] if loops else node.members[len(node.members) // 2]]


def _is_nameless(location: Location) -> bool:
    return not location.layer and (not location.file or isinstance(location, TextLocation))


def _cut(layer: str, depth: int) -> str:
    return "/".join(layer.split("/")[:depth])


def _arguments_of(parameters: Sequence[Instruction], names: Sequence[ArgumentName]) -> dict[Instruction, str]:
    """For each parameter, the name of the user's argument that holds it."""
    texts = [name.text for name in names] if len(names) == len(parameters) else [x.location.op_name for x in parameters]
    return {x: text.partition("[")[0].partition(".")[0] or "arguments" for x, text in zip(parameters, texts)}
