"""A module as a problem of choice: ops choose orders, and an array pays for each further order asked of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, leaves_in
from ...ir.core.registry import Layouts, Op
from ...ir.program.program import Program
from ...ir.types.layout import Layout, inverse, memory_order, row_major
from ...ir.types.shape import Shape
from ...ir.types.tuples import element_leaves
from ...ir.values.literal import values_of
from ..cleanup.trip_counts import trip_count
from .rules import PINNED, SAME, SMALL, Choice, Order, Rule, long_axes, order_in, pins_of, plain_order, rule_of

Edge = tuple[str, int]  # "parameter" or "result", and the number of the leaf
COPIED_BYTE = 1 << 40  # in penalties: strided access only settles ties between equal numbers of copied bytes
UNKNOWN_TRIPS = 16
_REMADE_ELEMENT = 64  # above any one op's penalty, so that a broadcast cannot dodge its own by being made twice
_BORROWED_FROM = 1 << 20  # bytes: a constant this large is not worth re-laying for nothing


@dataclass(eq=False, slots=True)
class Array:
    """One value's memory, shared by its transposes. Its first port is the op that makes it."""

    price: int  # of having it in one more order
    remade: Instruction | None  # an op that can simply run again in another order
    ports: list[Port] = field(default_factory=list)

    def cost(self) -> int:
        return self.price * (len({port.order for port in self.ports}) - 1)


class View(NamedTuple):
    array: Array
    axes: Order | None = None  # the array's axis for each of ours; None if they are the same

    def to_array(self, order: Order) -> Order:
        return order if self.axes is None else tuple([self.axes[at] for at in order])

    def from_array(self, order: Order) -> Order:
        return order if self.axes is None else tuple(map(self.axes.index, order))


@dataclass(eq=False, slots=True)
class Node:
    """One decision: of an op, of one leaf of a loop's state, or of a pin."""

    rule: Rule
    choice: Choice
    instruction: Instruction
    op: Op  # the instruction's, before the pass made it a bitcast
    weight: int
    edge: Edge | None  # if it stands at the module's edge
    ports: list[Port] = field(default_factory=list)

    def choose(self, choice: Choice) -> None:
        self.choice = choice
        for port in self.ports:
            port.order = port.view.to_array(choice[port.role])


@dataclass(eq=False, slots=True)
class Port:
    """Where a node reads or writes an array."""

    node: Node
    role: int
    view: View
    shape: Shape  # as it was written before the pass
    order: Order  # in the array's own axes

    @property
    def chosen(self) -> Order:
        return self.node.choice[self.role]


def only_renames_axes(instruction: Instruction) -> bool:
    """Whether it is its operand under other names for the axes, whatever the layout."""
    op = instruction.op
    if op.layouts is not Layouts.BITCAST and op is not ops.broadcast:
        return False
    shape, operand = instruction.shape, instruction.operands[0].shape
    if not (shape.is_static and operand.is_static and shape.size == operand.size):
        return False
    return op is not ops.reshape or not shape.size or _long_sizes(shape) == _long_sizes(operand)


def _long_sizes(shape: Shape) -> list[int]:
    return [size for size in shape.dims if size != 1]


class Problem:
    """Lists hold one entry for each leaf, and None for a leaf whose layouts are all alike."""

    def __init__(self, program: Program) -> None:
        self.nodes: list[Node] = []
        self.arrays: list[Array] = []
        self.views: dict[Instruction, Sequence[View | None]] = {}
        # What an instruction asks of its operands, and what a computation asks of its root.
        self.needs: dict[Instruction | Computation, list[Port | None]] = {}
        self.weights: dict[Computation, int] = {}  # how often each runs
        self.copies: dict[tuple[Array, Order], Instruction] = {}  # those that are there; in the end, those chosen
        self.written_cost = 0  # of those that are there
        self._infeeds: dict[Shape, list[Node | None]] = {}
        self._add_entry(program)

    def copy_cost(self) -> int:
        return sum(array.cost() for array in self.arrays if not array.remade)

    def _add_entry(self, program: Program) -> None:
        entry, numbers = program.entry, itertools.count()
        self.weights[entry] = 1
        for parameter in entry.parameters:
            nodes = []
            for leaf, number in zip(parameter.shape.leaves(), numbers):
                pin = None if number in program.auto_parameters else leaf.layout or row_major(leaf.rank or 0)
                nodes.append(self._single(parameter, leaf, pin, ("parameter", number)))
            self._give(parameter, nodes)
        self._add_computation(entry)
        nodes = []
        for number, (leaf, pin) in enumerate(zip(entry.root.shape.leaves(), program.result_pins)):
            pin = None if isinstance(pin, str) else pin or row_major(leaf.rank or 0)
            nodes.append(self._single(entry.root, leaf, pin, ("result", number)))
        self._need(entry, [entry.root], nodes)

    def _add_computation(self, computation: Computation) -> None:
        for instruction in computation:
            op, operands = instruction.op, instruction.operands
            if op.elementwise:
                if order_in(instruction.shape):
                    node = self._single(instruction, instruction.shape)
                    self._need(instruction, operands, [node] * len(operands))
                    self._give(instruction, [node])
            elif op.layouts is Layouts.PASS:
                self.add_structure(instruction)
            elif op is ops.copy:
                self._add_copy(instruction)
            elif only_renames_axes(instruction):
                self._add_view(instruction)
            else:
                self._add_op(instruction)

    def _add_copy(self, copy: Instruction) -> None:
        self.written_cost += COPIED_BYTE * (copy.shape.nbytes or 1) * self._weight(copy)
        self.views[copy] = self._views_of(copy.operands)
        for view, leaf in zip(self.views[copy], copy.shape.leaves()):
            if view:
                self.copies[view.array, view.to_array(order_in(leaf))] = copy

    def _add_view(self, instruction: Instruction) -> None:
        (operand,), shape = instruction.operands, instruction.shape
        (view,) = self._views_of([operand])
        if view and instruction.op is not ops.reshape:
            (targets,), ours = instruction.axis_maps(), long_axes(shape.dims)
            axes = view.to_array(inverse([ours.index(targets[axis]) for axis in long_axes(operand.shape.dims)]))
            view = View(view.array, None if axes == tuple(sorted(axes)) else axes)
        self.views[instruction] = [view]

    def _add_op(self, instruction: Instruction) -> None:
        inputs, outputs = leaves_in(instruction.operands), instruction.shape.leaves()
        leaves = [*inputs, *outputs]
        if not any(map(order_in, leaves)):
            return
        pins, roles = pins_of(instruction), None
        if pins is None and all(leaf.is_static for leaf in leaves):
            rule = rule_of(instruction, leaves)
            node = self._node(rule, rule.start, instruction)
            nodes, roles = [None if role is None else node for role in rule.roles], [role or 0 for role in rule.roles]
        else:
            wanted = [*pins[0], *pins[1]] if pins else [None] * len(leaves)
            nodes = [self._single(instruction, leaf, pin) for leaf, pin in zip(leaves, wanted)]
        if instruction.op is ops.infeed:  # those of one shape read one queue, which the host fills in one layout
            nodes = self._infeeds.setdefault(instruction.attrs["shape"], nodes)
        count = len(inputs)
        self._need(instruction, instruction.operands, nodes[:count], roles and roles[:count])
        self._give(instruction, nodes[count:], roles and roles[count:])

    def add_structure(self, instruction: Instruction) -> None:
        op, operands = instruction.op, instruction.operands
        if op is ops.tuple_:
            self.views[instruction] = self._views_of(operands)
        elif op is ops.get_tuple_element:
            if whole := self.views.get(operands[0]):
                self.views[instruction] = whole[element_leaves(operands[0].shape, instruction.attrs["index"])]
        elif op is not ops.parameter:
            self._add_control_flow(instruction)

    def _add_control_flow(self, instruction: Instruction) -> None:
        """Each leaf that goes into a region, round a loop or out of a region keeps one order on its way."""
        op, operands = instruction.op, instruction.operands
        inputs = [[self._single(instruction, leaf) for leaf in x.shape.leaves()] for x in operands]
        self._need(instruction, operands, [node for nodes in inputs for node in nodes])
        carries = op is ops.while_ or op is ops.opt_barrier
        outputs = inputs[0] if carries else [self._single(instruction, leaf) for leaf in instruction.shape.leaves()]
        trips = trip_count(instruction) if op is ops.while_ else 1
        for number, region in enumerate(instruction.regions):
            self.weights[region] = self._weight(instruction) * (UNKNOWN_TRIPS if trips is None else max(trips, 1))
            for parameter, nodes in zip(region.parameters, inputs[number + 1 :] if op is ops.conditional else inputs):
                self._give(parameter, nodes)
            self._add_computation(region)
            if region is not instruction.attrs.get("condition"):
                self._need(region, [region.root], outputs)
        self._give(instruction, outputs)

    def _weight(self, instruction: Instruction) -> int:
        assert instruction.parent is not None
        return self.weights[instruction.parent]

    def _node(self, rule: Rule, choice: Choice, instruction: Instruction, edge: Edge | None = None) -> Node:
        self.nodes.append(node := Node(rule, choice, instruction, instruction.op, self._weight(instruction), edge))
        return node

    def _single(
        self, instruction: Instruction, leaf: Shape, pin: Layout | None = None, edge: Edge | None = None
    ) -> Node | None:
        """A node that has one order, which is free unless `pin` gives it."""
        if not (order := order_in(leaf)):
            return None
        if pin is None:
            return self._node(SAME, (plain_order(len(order)),), instruction, edge)
        return self._node(PINNED, (order_in(leaf.with_layout(pin)),), instruction, edge)

    def _views_of(self, values: Iterable[Instruction]) -> list[View | None]:
        return [view for x in values for view in self.views.get(x) or [None] * len(x.shape.leaves())]

    def _need(
        self,
        user: Instruction | Computation,
        values: Sequence[Instruction],
        nodes: Sequence[Node | None],
        roles: Sequence[int] | None = None,
    ) -> None:
        entries = zip(nodes, roles or itertools.repeat(0), self._views_of(values), leaves_in(values))
        self.needs[user] = [node and view and _connect(node, role, view, leaf) for node, role, view, leaf in entries]

    def _give(self, instruction: Instruction, nodes: Sequence[Node | None], roles: Sequence[int] | None = None) -> None:
        views = self.views[instruction] = []
        for node, role, leaf in zip(nodes, roles or itertools.repeat(0), instruction.shape.leaves()):
            if node is None or not order_in(leaf):
                views.append(None)
                continue
            if instruction.op in _REMADE:
                array = Array(_price_of_remaking(node, leaf), instruction)
            else:
                array = Array(COPIED_BYTE * leaf.nbytes * self._weight(instruction), None)
            self.arrays.append(array)
            views.append(_connect(node, role, View(array), leaf).view)


_REMADE = (ops.constant, ops.iota, ops.broadcast)


def _price_of_remaking(node: Node, leaf: Shape) -> int:
    instruction = node.instruction
    if instruction.op is ops.constant and leaf.nbytes >= _BORROWED_FROM:
        in_memory = memory_order(values_of(instruction.attrs["value"]))
        node.rule, node.choice = PINNED, (order_in(leaf.with_layout(tuple(in_memory))),)
        return leaf.size  # paid once, at compile time: only an op that strides through much of it weighs more
    if instruction.op is ops.broadcast and leaf.size > SMALL and instruction.operands[0].shape.size > 1:
        return _REMADE_ELEMENT * leaf.size * node.weight
    return 0


def _connect(node: Node, role: int, view: View, leaf: Shape) -> Port:
    port = Port(node, role, view, leaf, view.to_array(node.choice[role]))
    node.ports.append(port)
    view.array.ports.append(port)
    return port
