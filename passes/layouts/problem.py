"""States a program as decisions and the families that they access."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, leaves_in
from ...ir.core.registry import Layouts
from ...ir.plan.target import Target
from ...ir.program.program import Program
from ...ir.types.layout import Layout, inverse, memory_order, row_major, suffix_of
from ...ir.types.shape import Shape
from ...ir.types.tuples import element_leaves
from ...ir.values.literal import values_of
from ..cleanup.loops import unchanging_slots
from ..cleanup.trip_counts import trip_count
from .constraint import ANY_ORDER, PINNED, Choice, Constraint
from .costs import BYTE, SMALL, UNKNOWN_TRIPS
from .demands import BORROWED_FROM, constraint_of, pins_of
from .model import Alias, Boundary, Decision, Family, FamilyUse
from .orders import Order, long_axes, order_reader, plain_order, ranked_dims

_REMADE = (ops.constant, ops.iota, ops.broadcast)
_REMADE_ELEMENT = 64  # above any one op's preference, so that a broadcast cannot dodge its own by being made twice

Decisions = Sequence[Decision | None]  # one for each leaf


def only_renames_axes(instruction: Instruction, target: Target) -> bool:
    """Whether it is its operand under other names for the axes, whatever the layout."""
    op = instruction.op
    if op.layouts is not Layouts.BITCAST and op is not ops.broadcast:
        return False
    shape = instruction.shape
    operand = instruction.operands[0].shape
    if not (shape.is_static and operand.is_static and shape.size == operand.size):
        return False
    if target.tiles:  # even an axis of size 1 changes them
        return op is ops.transpose or not shape.size
    return op is not ops.reshape or not shape.size or _long_sizes(shape) == _long_sizes(operand)


def _long_sizes(shape: Shape) -> list[int]:
    return [size for size in shape.dims if size != 1]


class LayoutProblem:
    """Lists hold one entry for each leaf, and None for a leaf whose layouts are all alike.

    `hoists` promises that copies of what a loop never changes will be moved out of it.
    """

    def __init__(self, program: Program, hoists: bool = False) -> None:
        self._hoists = hoists
        self.target = program.target
        self.order_in = order_reader(program.target)
        self.prices_orders = bool(self.target.tiles or self.target.cost)  # or else all are alike
        self.decisions: list[Decision] = []
        self.families: list[Family] = []
        self.aliases: dict[Instruction, Sequence[Alias | None]] = {}
        # What an instruction asks of its operands, and what a computation asks of its root.
        self.needs: dict[Instruction | Computation, list[FamilyUse | None]] = {}
        self.copies: dict[tuple[Family, Order], Instruction] = {}  # those that are there; in the end, those chosen
        self.written_cost = 0  # of those that are there
        self._runs: dict[Computation | None, int] = {}
        self.has_loops = False
        self._infeeds: dict[Shape, Decisions] = {}
        self._add_entry(program)
        if self.target.tiles and not self.target.cost:
            for family in filter(_stays_in_registers, self.families):
                family.priced_by = None

    def copied(self) -> list[Family]:
        return [family for family in self.families if family.is_split() and not family.remade]

    def copy_cost(self) -> int:
        """That of the copies alone, by their unpadded bytes."""
        return sum(family.price * (len(family.orders()) - 1) for family in self.copied())

    def op_cost(self) -> int:
        return sum(x.cost(x.choice) for x in self.decisions if x.constraint is not ANY_ORDER)

    def cost(self) -> int:
        """The sum of all prices."""
        if not self.prices_orders:
            return self.op_cost() + self.copy_cost()
        return self.op_cost() + sum(family.cost() for family in self.families if not family.remade)

    def choices(self) -> list[Choice]:
        return [decision.choice for decision in self.decisions]

    def restore(self, choices: Iterable[Choice]) -> None:
        for decision, choice in zip(self.decisions, choices):
            if choice != decision.choice:
                decision.choose(choice)

    def _add_entry(self, program: Program) -> None:
        entry = program.entry
        self._runs[entry] = 1
        numbers = itertools.count()
        for parameter in entry.parameters:
            decisions = []
            for leaf, number in zip(parameter.shape.leaves(), numbers):
                pin = None if number in program.auto_parameters else leaf.layout or row_major(leaf.rank or 0)
                decisions.append(self._single(parameter, leaf, pin, ("parameter", number)))
            self._give(parameter, decisions)
        self._add_computation(entry)
        decisions = []
        for number, (leaf, written) in enumerate(zip(entry.root.shape.leaves(), program.result_pins)):
            pin = None if isinstance(written, str) else written or row_major(leaf.rank or 0)
            decisions.append(self._single(entry.root, leaf, pin, ("result", number)))
        self._need(entry, [entry.root], decisions)

    def _add_computation(self, computation: Computation) -> None:
        ruled = self.target.layouts or ()
        for instruction in computation:
            op = instruction.op
            if op.name in ruled:
                self._add_op(instruction)
            elif op.elementwise:
                self._add_elementwise(instruction)
            elif op.layouts is Layouts.PASS:
                self.add_structure(instruction)
            elif op is ops.copy:
                self._add_copy(instruction)
            elif only_renames_axes(instruction, self.target):
                self._add_alias(instruction)
            else:
                self._add_op(instruction)

    def _add_elementwise(self, instruction: Instruction) -> None:
        if decision := self._single(instruction, instruction.shape):
            self._need(instruction, instruction.operands, [decision] * len(instruction.operands))
            self._give(instruction, [decision])

    def _add_copy(self, copy: Instruction) -> None:
        """Copies are decided afresh, so one stands for its operand."""
        if not self._only_retiles(copy):
            self.written_cost += BYTE * (copy.shape.nbytes or 1) * self._runs[copy.parent]
        self.aliases[copy] = self._aliases_of(copy.operands)
        for alias, leaf in zip(self.aliases[copy], copy.shape.leaves()):
            if alias:
                self.copies[alias.family, alias.to_family(self.order_in(leaf))] = copy

    def _only_retiles(self, copy: Instruction) -> bool:
        old = copy.operands[0].shape
        new = copy.shape
        if not self.target.tiles or new.is_tuple:
            return False
        return self.order_in(old) == self.order_in(new) and suffix_of(old.layout) != suffix_of(new.layout)

    def _add_alias(self, instruction: Instruction) -> None:
        (operand,) = instruction.operands
        (alias,) = self._aliases_of([operand])
        if alias and instruction.op is not ops.reshape:
            (along,) = instruction.axis_maps()
            ours = long_axes(ranked_dims(instruction.shape, self.target))
            renamed = [ours.index(along[axis]) for axis in long_axes(ranked_dims(operand.shape, self.target))]
            axes = alias.to_family(inverse(renamed))
            alias = Alias(alias.family, None if axes == tuple(sorted(axes)) else axes)
        self.aliases[instruction] = [alias]

    def _add_op(self, instruction: Instruction) -> None:
        inputs = leaves_in(instruction.operands)
        leaves = [*inputs, *instruction.shape.leaves()]
        if not any(map(self.order_in, leaves)):
            return
        pins = pins_of(instruction, self.target)
        if pins is None and all(leaf.is_static for leaf in leaves):
            constraint = constraint_of(instruction, leaves, self.target)
            decision = self._decision(constraint, constraint.start, instruction)
            decisions = [None if role is None else decision for role in constraint.roles]
            roles = [role or 0 for role in constraint.roles]
        else:
            wanted = [*pins.operands, *pins.results] if pins else [None] * len(leaves)
            decisions = [self._single(instruction, leaf, pin) for leaf, pin in zip(leaves, wanted)]
            roles = [0] * len(leaves)
        if instruction.op is ops.infeed:  # those of one shape read one queue, which the host fills in one layout
            decisions = self._infeeds.setdefault(instruction.attrs["shape"], decisions)
        count = len(inputs)
        self._need(instruction, instruction.operands, decisions[:count], roles[:count])
        self._give(instruction, decisions[count:], roles[count:])

    def add_structure(self, instruction: Instruction) -> None:
        op = instruction.op
        if op is ops.tuple_:
            self.aliases[instruction] = self._aliases_of(instruction.operands)
        elif op is ops.get_tuple_element:
            (whole,) = instruction.operands
            if aliases := self.aliases.get(whole):
                self.aliases[instruction] = aliases[element_leaves(whole.shape, instruction.attrs["index"])]
        elif op is not ops.parameter:
            self._add_control_flow(instruction)

    def _add_control_flow(self, instruction: Instruction) -> None:
        """Each leaf that goes into a region, round a loop or out of a region keeps one order on its way."""
        op = instruction.op
        inputs = [self._free_leaves(instruction, operand.shape) for operand in instruction.operands]
        self._need(instruction, instruction.operands, list(itertools.chain(*inputs)))
        carries = op is ops.while_ or op is ops.opt_barrier
        outputs = inputs[0] if carries else self._free_leaves(instruction, instruction.shape)
        runs = self._runs[instruction.parent] * _trips(instruction)
        for number, region in enumerate(instruction.regions):
            self._runs[region] = runs
            arguments = inputs[number + 1 :] if op is ops.conditional else inputs
            for parameter, decisions in zip(region.parameters, arguments):
                self._give(parameter, decisions)
            if self._hoists and region is instruction.attrs.get("body"):
                self._price_outside(instruction)
            self._add_computation(region)
            if region is not instruction.attrs.get("condition"):
                self._need(region, [region.root], outputs)
        self._give(instruction, outputs)

    def _price_outside(self, loop: Instruction) -> None:
        """A copy of what a loop never changes is made before the loop, so no more often than its original."""
        self.has_loops = True
        inside = self.aliases[loop.attrs["body"].parameters[0]]
        outside = self.needs[loop]
        for slot in unchanging_slots(loop) if any(inside) else ():
            leaves = element_leaves(loop.shape, slot)
            alias = None if loop.shape.elements[slot].is_tuple else inside[leaves.start]
            if alias and (original := outside[leaves.start]):
                alias.family.price = alias.family.price // alias.family.runs * original.family.runs
                alias.family.runs = original.family.runs

    def _decision(
        self, constraint: Constraint, choice: Choice, instruction: Instruction, edge: Boundary | None = None
    ) -> Decision:
        decision = Decision(constraint, choice, instruction, instruction.op, self._runs[instruction.parent], edge)
        self.decisions.append(decision)
        return decision

    def _single(
        self, instruction: Instruction, leaf: Shape, pin: Layout | None = None, edge: Boundary | None = None
    ) -> Decision | None:
        """A decision on one order, which is free unless `pin` gives it."""
        order = self.order_in(leaf)
        if not order:
            return None
        if pin is None:
            return self._decision(ANY_ORDER, (plain_order(len(order)),), instruction, edge)
        return self._decision(PINNED, (self.order_in(leaf.with_layout(pin)),), instruction, edge)

    def _free_leaves(self, instruction: Instruction, shape: Shape) -> Decisions:
        return [self._single(instruction, leaf) for leaf in shape.leaves()]

    def _aliases_of(self, values: Iterable[Instruction]) -> list[Alias | None]:
        return [alias for x in values for alias in self.aliases.get(x) or [None] * len(x.shape.leaves())]

    def _need(
        self,
        user: Instruction | Computation,
        values: Sequence[Instruction],
        decisions: Decisions,
        roles: Sequence[int] = (),
    ) -> None:
        entries = zip(decisions, roles or itertools.repeat(0), self._aliases_of(values), leaves_in(values))
        self.needs[user] = [
            _connect(decision, role, alias, leaf) if decision and alias else None
            for decision, role, alias, leaf in entries
        ]

    def _give(self, instruction: Instruction, decisions: Decisions, roles: Sequence[int] = ()) -> None:
        aliases = self.aliases[instruction] = []
        for decision, role, leaf in zip(decisions, roles or itertools.repeat(0), instruction.shape.leaves()):
            if decision is None or not self.order_in(leaf):
                aliases.append(None)
                continue
            if instruction.op in _REMADE and instruction.op.name not in (self.target.layouts or ()):
                family = self._remade_family(decision, leaf)
            else:
                runs = self._runs[instruction.parent]
                priced_by = self.target if self.prices_orders else None
                family = Family(BYTE * leaf.nbytes * runs, None, runs, priced_by)
            self.families.append(family)
            aliases.append(_connect(decision, role, Alias(family), leaf).alias)

    def _remade_family(self, decision: Decision, leaf: Shape) -> Family:
        instruction = decision.instruction
        price = 0
        if instruction.op is ops.constant and leaf.nbytes >= BORROWED_FROM:
            in_memory = tuple(memory_order(values_of(instruction.attrs["value"])))
            decision.constraint = PINNED
            decision.choice = (self.order_in(leaf.with_layout(in_memory)),)
            price = leaf.size  # paid once, at compile time: only an op that strides through much of it weighs more
        elif instruction.op is ops.broadcast and leaf.size > SMALL and instruction.operands[0].shape.size > 1:
            price = _REMADE_ELEMENT * leaf.size * decision.runs
        return Family(price, instruction, decision.runs)


def _stays_in_registers(family: Family) -> bool:
    """Whether any device fuses it into its one reader. Then it is never written, and its padding costs nothing."""
    made, *reads = family.accesses
    if made.decision.edge or not made.decision.op.elementwise or len({read.decision for read in reads}) != 1:
        return False
    reader = reads[0].decision
    fuses = not reader.edge and (reader.op.elementwise or reader.op is ops.reduce)
    return fuses and all(read.alias.axes is None for read in reads)


def _trips(instruction: Instruction) -> int:
    """How often one run of it runs each of its regions."""
    trips = trip_count(instruction) if instruction.op is ops.while_ else 1
    return UNKNOWN_TRIPS if trips is None else max(trips, 1)


def _connect(decision: Decision, role: int, alias: Alias, leaf: Shape) -> FamilyUse:
    access = FamilyUse(decision, role, alias, alias.family, leaf, alias.to_family(decision.choice[role]))
    decision.accesses.append(access)
    alias.family.accesses.append(access)
    return access
