"""Writing layouts on a graph, with a copy wherever two sides disagree."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, leaves_in, walk
from ...ir.core.registry import Layouts, Op
from ...ir.ops.tiled import physical_sizes, tiles_cancel
from ...ir.plan.target import CPU, Target
from ...ir.program.program import Program
from ...ir.program.trace import emit, emit_before
from ...ir.types.layout import Layout, inverse, suffix_of, written_layout
from ...ir.types.shape import Shape, order_of
from ...ir.types.tuples import with_leaves
from .costs import with_tiles
from .demands import Pins, pins_of
from .model import Alias, Family
from .orders import Order, order_in, order_reader, with_order
from .problem import LayoutProblem, only_renames_axes

Wanted = Sequence[Order | None]  # for each leaf; None, or (), means any


def _filled(shape: Shape) -> Shape:
    if shape.is_tuple:
        return shape.map_leaves(_filled)
    return shape if shape.layout else with_order(shape, ())


def _with_layouts(shape: Shape, layouts: Iterable[Layout | None]) -> Shape:
    """`shape` with these layouts on its leaves. Where one is missing, the leaf keeps its own, or is row-major."""

    def laid(leaf: Shape, layout: Layout | None) -> Shape:
        return leaf.with_layout(layout) if layout and len(layout.minor_to_major) == leaf.rank else _filled(leaf)

    return with_leaves(shape, map(laid, shape.leaves(), layouts))


def _like(shape: Shape, model: Shape) -> Shape:
    if shape.without_layout() == model.without_layout():
        return model
    return _with_layouts(shape, (leaf.layout for leaf in model.leaves()))


class _LayoutWriter(abc.ABC):
    """Writes layouts on a graph, and hands each op its operands in the orders that it asks for."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.order_in = order_reader(target)
        self.changed = False
        self.bypassed: list[Instruction] = []  # perhaps dead, now that users have other operands
        self._relaid: dict[tuple[Instruction, Order], Instruction] = {}

    @abc.abstractmethod
    def needs(self, instruction: Instruction) -> Wanted | None: ...

    @abc.abstractmethod
    def result_needs(self, program: Program) -> Wanted: ...

    @abc.abstractmethod
    def shape_for(self, instruction: Instruction) -> Shape: ...

    def orders(self, shape: Shape) -> list[Order]:
        return [self.order_in(leaf) for leaf in shape.leaves()]

    def write_program(self, program: Program) -> None:
        entry = program.entry
        numbers = itertools.count()
        wanted = self.result_needs(program)
        for parameter in entry.parameters:
            leaves = zip(parameter.shape.leaves(), numbers)
            pins = [None if number in program.auto_parameters else leaf.layout for leaf, number in leaves]
            self.set_shape(parameter, _with_layouts(self.shape_for(parameter), pins))
        self.write(entry, wanted)
        for instruction in self.bypassed:
            instruction.erase_if_dead()

    def write(self, computation: Computation, result: Wanted | None) -> None:
        for instruction in computation:
            if instruction.op is not ops.parameter:
                self.write_instruction(instruction)
        if result:
            computation.root = self.provide(computation.root, iter(result), None)

    def write_instruction(self, instruction: Instruction) -> None:
        op = instruction.op
        operands = instruction.operands
        if wanted := self.needs(instruction):
            orders = iter(wanted)
            for slot, operand in enumerate(operands):
                if (provided := self.provide(operand, orders, instruction)) is not operand:
                    instruction.set_operand(slot, provided)
        if op.layouts is Layouts.PASS:
            self.write_structure(instruction)
            return
        self.set_shape(instruction, self.shape_for(instruction))
        if op.layouts is Layouts.DECLARED and (pins := pins_of(instruction, self.target)):
            if not self.target.tiles or op is ops.infeed:  # under tiles, orders are whole and so hold the pin already
                self.set_shape(instruction, _with_layouts(instruction.shape, pins.results))
            if op is ops.infeed:
                instruction.attrs = {"shape": instruction.shape.elements[0]}
            elif operands[0].shape.is_static:
                self.make_bitcast(instruction)

    def write_structure(self, instruction: Instruction) -> None:
        op = instruction.op
        operands = instruction.operands
        if op is ops.tuple_:
            shape = _like(instruction.shape, Shape.tuple_of([x.shape for x in operands]))
        elif op is ops.get_tuple_element:
            shape = _like(instruction.shape, operands[0].shape.elements[instruction.attrs["index"]])
        elif op is ops.while_ or op is ops.opt_barrier:
            shape = _like(instruction.shape, operands[0].shape)
        else:
            shape = self.shape_for(instruction)
        self.set_shape(instruction, shape)
        for region, arguments in instruction.calls():
            for parameter, value in zip(region.parameters, arguments):
                self.set_shape(parameter, _like(parameter.shape, value.shape))
            self.write(region, None if region is instruction.attrs.get("condition") else self.orders(shape))

    def set_shape(self, instruction: Instruction, shape: Shape) -> None:
        if self.target.tiles:
            shape = with_tiles(self.target, shape)
        if shape is not instruction.shape:
            self.changed = self.changed or shape != instruction.shape
            instruction.shape = shape

    def make_bitcast(self, instruction: Instruction) -> None:
        """Under tiles, a reshape that has to move data stays what it is."""
        operand = instruction.operands[0].shape
        shape = instruction.shape
        if self.target.tiles and instruction.op is not ops.bitcast:
            if physical_sizes(operand) == physical_sizes(shape):
                self.set_shape(
                    instruction, shape.with_layout(written_layout(order_of(shape), suffix_of(operand.layout)))
                )
            elif not tiles_cancel(operand, shape):
                return
        self.changed |= instruction.op is not ops.bitcast
        instruction.op = ops.bitcast
        instruction.attrs = _bitcast_attrs(instruction.operands[0], instruction.shape)

    def provide(self, value: Instruction, orders: Iterator[Order | None], user: Instruction | None) -> Instruction:
        """`value` with each leaf in the next of `orders`, for `user` or else for the computation's result."""
        if not value.shape.is_tuple:
            order = next(orders)
            if not order or self.order_in(value.shape) in (order, ()):
                return value
            if (value, order) not in self._relaid:
                self._relaid[value, order] = self.relaid(value, order, user)
            self.bypassed.append(value)
            return self._relaid[value, order]
        wanted = list(itertools.islice(orders, len(value.shape.leaves())))
        if all(not order or has in (order, ()) for order, has in zip(wanted, self.orders(value.shape))):
            return value
        self.bypassed.append(value)
        remaining = iter(wanted)
        parts = [self.provide(part, remaining, user) for part in self.elements(value, user)]
        whole = self.add(value, user, ops.tuple_, parts)
        self.write_structure(whole)
        return whole

    def elements(self, whole: Instruction, user: Instruction | None) -> list[Instruction]:
        if whole.op is ops.tuple_:
            return whole.operands
        count = len(whole.shape.elements)
        parts = [self.add(whole, user, ops.get_tuple_element, [whole], index=index) for index in range(count)]
        for part in parts:
            self.write_structure(part)
        return parts

    def relaid(self, value: Instruction, order: Order, user: Instruction | None) -> Instruction:
        copy = self.add(value, user, ops.copy, [value])
        self.set_shape(copy, with_order(value.shape, order))
        return copy

    def add(
        self, value: Instruction, user: Instruction | None, op: Op, operands: Sequence[Instruction], **attrs: Any
    ) -> Instruction:
        """A new instruction that stands in for `value`, just before its user."""
        assert value.parent is not None
        self.changed = True
        location = user.location if user and user.location.file and not user.regions else value.location
        return emit(value.parent, op, operands, attrs, location, user)


def _bitcast_attrs(operand: Instruction, shape: Shape) -> dict[str, Any]:
    orders = {"operand_order": order_of(operand.shape), "order": order_of(shape)}
    return {"dtype": shape.dtype, "dims": shape.dims, **orders}


class Assigner(_LayoutWriter):
    """Writes a solved problem."""

    def __init__(self, problem: LayoutProblem) -> None:
        super().__init__(problem.target)
        self.problem = problem
        self._others: dict[tuple[Family, Order], tuple[Instruction, Alias]] = {}  # each family's further orders

    def needs(self, instruction: Instruction | Computation) -> Wanted | None:
        accesses = self.problem.needs.get(instruction)
        return [access and access.chosen for access in accesses] if accesses else None

    def result_needs(self, program: Program) -> Wanted:
        return self.needs(program.entry) or ()

    def shape_for(self, instruction: Instruction) -> Shape:
        shape = instruction.shape
        aliases = self.problem.aliases.get(instruction, ())
        if len(aliases) == 1 and not shape.is_tuple:  # nearly every op
            (alias,) = aliases
            return self._ordered(shape, alias.from_family(alias.family.made.order) if alias else ())
        orders = [alias.from_family(alias.family.made.order) if alias else () for alias in aliases]
        return with_leaves(shape, map(self._ordered, shape.leaves(), orders or itertools.repeat(())))

    def _ordered(self, leaf: Shape, order: Order) -> Shape:
        """Tiles that are written stay for as long as their order does."""
        keeps = self.target.tiles and leaf.layout and self.order_in(leaf) == order
        return leaf if keeps else with_order(leaf, order)

    def write_instruction(self, instruction: Instruction) -> None:
        op = instruction.op
        if op is ops.copy:
            instruction.replace_with(instruction.operands[0])
            instruction.erase()
            return
        super().write_instruction(instruction)
        if op.layouts is Layouts.BITCAST:
            if instruction.shape.is_static and instruction.operands[0].shape.is_static:
                self.make_bitcast(instruction)
        elif op is ops.broadcast and only_renames_axes(instruction, self.target):
            self.make_bitcast(instruction)

    def elements(self, whole: Instruction, user: Instruction | None) -> list[Instruction]:
        parts = super().elements(whole, user)
        for part in parts:
            if part.op is ops.get_tuple_element:
                self.problem.add_structure(part)
        return parts

    def relaid(self, value: Instruction, order: Order, user: Instruction | None) -> Instruction:
        alias = self.problem.aliases[value][0]
        assert alias is not None and value.parent is not None
        family = alias.family
        physical = alias.to_family(order)
        if (family, physical) not in self._others and family.remade:
            twin = value.parent.insert(family.remade.clone(family.remade.operands), user)
            self.set_shape(twin, with_order(twin.shape, physical))
            self._others[family, physical] = twin, Alias(family)
        elif (family, physical) not in self._others:
            copy = self.problem.copies[family, physical] = super().relaid(value, order, user)
            self._others[family, physical] = copy, alias
        other, its_alias = self._others[family, physical]
        shape = with_tiles(self.target, with_order(value.shape, order))
        if its_alias == alias and other.shape == shape:
            return other
        bitcast = self.add(value, user, ops.bitcast, [other], **_bitcast_attrs(other, shape))
        bitcast.shape = shape
        bitcast.location = value.location
        return bitcast


class Completer(_LayoutWriter):
    """Writes what is written already, and row-major order elsewhere. That is for a back end, so with no tiles."""

    def __init__(self) -> None:
        super().__init__(CPU)

    def needs(self, instruction: Instruction) -> Wanted | None:
        op = instruction.op
        if op is ops.while_:
            return self.orders(instruction.attrs["body"].parameters[0].shape)
        if op.layouts is Layouts.PASS:
            parameters = leaves_in(parameter for region in instruction.regions for parameter in region.parameters)
            written = [leaf.layout and order_in(leaf) for leaf in parameters]
            return [None, *written] if op is ops.conditional else written
        if pins := self._binding_pins(instruction):
            return [pin and _pinned(leaf, pin) for leaf, pin in zip(leaves_in(instruction.operands), pins.operands)]
        return None

    def result_needs(self, program: Program) -> Wanted:
        leaves = zip(program.entry.root.shape.leaves(), program.result_pins)
        return [None if isinstance(pin, str) else _pinned(leaf, pin) for leaf, pin in leaves]

    def shape_for(self, instruction: Instruction) -> Shape:
        pins = self._binding_pins(instruction)
        return _with_layouts(instruction.shape, pins.results) if pins else _filled(instruction.shape)

    def _binding_pins(self, instruction: Instruction) -> Pins | None:
        """Built-in kernels read through strides, so only bitcasts, feeds and custom calls must have their way."""
        op = instruction.op
        is_binding = op.layouts is Layouts.DECLARED or not op.builtin or op.target  # LAPACK's routines have a target
        return pins_of(instruction, self.target) if is_binding else None


def _pinned(leaf: Shape, pin: Layout | None) -> Order:
    return order_in(leaf.with_layout(pin)) if leaf.is_static else ()


def open_bitcasts(program: Program) -> bool:
    """A bitcast that was made for dense memory may move data under the target's tiles. Then spell out what it does."""
    target = program.target
    changed = False
    for x in walk(program.entry, CONTROL_FLOW) if target.tiles else ():
        if x.op is not ops.bitcast or x.shape.dtype != x.operands[0].shape.dtype:
            continue
        (value,) = x.operands
        old = _in_order(value.shape, x.attrs["operand_order"])
        new = _in_order(x.shape, x.attrs["order"])
        if physical_sizes(old) == physical_sizes(new) or tiles_cancel(with_tiles(target, old), with_tiles(target, new)):
            continue
        value = emit_before(x, ops.transpose, value, dimensions=order_of(old)[::-1])
        value = emit_before(x, ops.reshape, value, dims=physical_sizes(new))
        x.replace_with(emit_before(x, ops.transpose, value, dimensions=inverse(order_of(new)[::-1])))
        x.erase()
        changed = True
    return changed


def _in_order(shape: Shape, order: Order) -> Shape:
    return shape if order_of(shape) == order else shape.with_layout(order)


def tile_results(program: Program) -> bool:
    """Give the results' pins the target's tiles, and copy a result that was computed under other tiles."""
    target = program.target
    if not target.tiles:
        return False
    root = program.entry.root
    before = program.result_pins
    leaves = []
    for leaf, pin in zip(root.shape.leaves(), before):
        assert not isinstance(pin, str)
        leaves.append(with_tiles(target, leaf.with_layout(pin)) if leaf.is_static else leaf)
    program.result_pins = tuple(leaf.layout if leaf.is_static else pin for leaf, pin in zip(leaves, before))
    program.entry.root = _retiled(root, with_leaves(root.shape, leaves))
    if program.entry.root is root:
        return program.result_pins != before
    root.erase_if_dead()
    return True


def _retiled(value: Instruction, shape: Shape) -> Instruction:
    pairs = zip(value.shape.leaves(), shape.leaves())
    if all(not old.dims or suffix_of(old.layout) == suffix_of(new.layout) for old, new in pairs):
        return value
    assert value.parent is not None
    if shape.is_tuple:
        parts = list(value.operands)
        if value.op is not ops.tuple_:
            parts = []
            for index, element in enumerate(value.shape.elements):
                parts.append(emit(value.parent, ops.get_tuple_element, [value], {"index": index}, value.location))
                parts[-1].shape = element
        new = emit(value.parent, ops.tuple_, list(map(_retiled, parts, shape.elements)), {}, value.location)
    else:
        new = emit(value.parent, ops.copy, [value], {}, value.location)
    new.shape = shape
    return new
