"""Writing layouts on a graph, with a copy wherever two sides disagree."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, leaves_in
from ...ir.core.registry import Layouts, Op
from ...ir.program.program import Program
from ...ir.program.trace import emit
from ...ir.types.layout import Layout
from ...ir.types.shape import Shape, order_of
from ...ir.types.tuples import with_leaves
from .demands import Pins, pins_of
from .model import Alias, Family
from .orders import Order, order_in, with_order
from .problem import Problem, only_renames_axes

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


def _orders(shape: Shape) -> list[Order]:
    return [order_in(leaf) for leaf in shape.leaves()]


class _Writer(abc.ABC):
    """Writes layouts on a graph, and hands each op its operands in the orders that it asks for."""

    def __init__(self) -> None:
        self.changed = False
        self.bypassed: list[Instruction] = []  # perhaps dead, now that users have other operands
        self._relaid: dict[tuple[Instruction, Order], Instruction] = {}

    @abc.abstractmethod
    def needs(self, instruction: Instruction) -> Wanted | None: ...

    @abc.abstractmethod
    def result_needs(self, program: Program) -> Wanted: ...

    @abc.abstractmethod
    def shape_for(self, instruction: Instruction) -> Shape: ...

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
        if op.layouts is Layouts.DECLARED and (pins := pins_of(instruction)):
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
            self.write(region, None if region is instruction.attrs.get("condition") else _orders(shape))

    def set_shape(self, instruction: Instruction, shape: Shape) -> None:
        if shape is not instruction.shape:
            self.changed = self.changed or shape != instruction.shape
            instruction.shape = shape

    def make_bitcast(self, instruction: Instruction) -> None:
        self.changed |= instruction.op is not ops.bitcast
        instruction.op = ops.bitcast
        instruction.attrs = _bitcast_attrs(instruction.operands[0], instruction.shape)

    def provide(self, value: Instruction, orders: Iterator[Order | None], user: Instruction | None) -> Instruction:
        """`value` with each leaf in the next of `orders`, for `user` or else for the computation's result."""
        if not value.shape.is_tuple:
            order = next(orders)
            if not order or order_in(value.shape) in (order, ()):
                return value
            if (value, order) not in self._relaid:
                self._relaid[value, order] = self.relaid(value, order, user)
            self.bypassed.append(value)
            return self._relaid[value, order]
        wanted = list(itertools.islice(orders, len(value.shape.leaves())))
        if all(not order or has in (order, ()) for order, has in zip(wanted, _orders(value.shape))):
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
        copy.shape = with_order(value.shape, order)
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


class Assigner(_Writer):
    """Writes a solved problem."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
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
        orders = [alias.from_family(alias.family.made.order) if alias else () for alias in aliases]
        return with_leaves(shape, map(with_order, shape.leaves(), orders or itertools.repeat(())))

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
        elif op is ops.broadcast and only_renames_axes(instruction):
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
            twin.shape = with_order(twin.shape, physical)
            self._others[family, physical] = twin, Alias(family)
        elif (family, physical) not in self._others:
            copy = self.problem.copies[family, physical] = super().relaid(value, order, user)
            self._others[family, physical] = copy, alias
        other, its_alias = self._others[family, physical]
        shape = with_order(value.shape, order)
        if its_alias == alias and other.shape == shape:
            return other
        bitcast = self.add(value, user, ops.bitcast, [other], **_bitcast_attrs(other, shape))
        bitcast.shape = shape
        bitcast.location = value.location
        return bitcast


class Completer(_Writer):
    """Writes what is written already, and row-major order elsewhere."""

    def needs(self, instruction: Instruction) -> Wanted | None:
        op = instruction.op
        if op is ops.while_:
            return _orders(instruction.attrs["body"].parameters[0].shape)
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

    @staticmethod
    def _binding_pins(instruction: Instruction) -> Pins | None:
        """Built-in kernels read through strides, so only bitcasts, feeds and users' kernels must have their way."""
        op = instruction.op
        return pins_of(instruction) if op.layouts is Layouts.DECLARED or not op.builtin else None


def _pinned(leaf: Shape, pin: Layout | None) -> Order:
    return order_in(leaf.with_layout(pin)) if leaf.is_static else ()
