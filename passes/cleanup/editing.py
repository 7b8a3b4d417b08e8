"""Edits of one computation in any order, as a user's pass makes them. Mistakes are refused before they do harm."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.program.trace import add_parameter
from ...ir.support.errors import BadValue
from ...ir.types.shape import Shape
from .inline import inline_region


class Editor:
    """Nothing is erased before `finish`, so whatever the user holds stays readable.

    An instruction is loose if the graph does not need it: it was just built, or has been replaced. Each of the others
    has a rank that is no lower than its operands', so a search for a cycle can stop at the first lower one.
    """

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.has_changed = False
        self._ranks = {x: rank for rank, x in enumerate(computation)}
        self._ever_needed = set(self._ranks)
        self._is_sorted = True

    def is_needed(self, x: Instruction) -> bool:
        return x in self._ranks

    def in_order(self) -> list[Instruction]:
        if not self._is_sorted:
            self._sort()
        return list(self._ranks)

    def replace(self, old: Instruction, new: Instruction) -> None:
        """The loose instructions that make `new` join the graph, and go on reading `old`. New ones take its line."""
        if new is old:
            return
        self._require_needed(old)
        if not new.shape.is_compatible_with(old.shape):
            raise BadValue(f"it replaced {old.shape} by {new.shape}")
        built = _operands_first([new], lambda x: x not in self._ranks)
        read = [x for y in built for x in y.operands] if built else [new]
        if self._any_reads([x for x in read if x in self._ranks and x is not old], {old}):
            raise BadValue(f"it replaced the {old.op.name} by a value that needs one of its users, which makes a cycle")
        for x in built:
            if x not in self._ever_needed:
                x.location = old.location
        self._adopt(built, after=old)
        self._redirect(old, new, except_in=set(built))
        self._raise_readers([new])
        self._release(old)
        if old not in self._ranks:
            old.hand_name_to(new)

    def fuse(self, chosen: Collection[Instruction]) -> Instruction:
        """One fusion in place of these. Those that are read from outside are its results."""
        for x in chosen:
            self._require_needed(x)
            if x.op is ops.parameter or x.has_effects:
                raise BadValue(f"a fusion cannot hold this {x.op.name}, from {x.location}")
        taken = [*chosen, *(user for x in chosen if x.op is ops.fusion for user in self._elements_of(x))]
        inside = set(taken)
        members = _operands_first(sorted(taken, key=self._place), inside.__contains__)
        inputs = list(dict.fromkeys(x for member in members for x in member.operands if x not in inside))
        if self._any_reads(inputs, inside):
            raise BadValue("a value leaves the fused nodes and comes back to them, which makes a cycle")
        outputs = [x for x in members if x.is_root or not inside.issuperset(self._readers(x))] or members[-1:]
        last = members[-1]
        body = _body(members, inputs, outputs)
        fusion = Instruction(ops.fusion, inputs, {"calls": body, "kind": "kLoop"}, body.root.shape, last.location)
        values = [fusion] if len(outputs) == 1 else [_element(fusion, at, x) for at, x in enumerate(outputs)]
        self._adopt([self.computation.insert(x) for x in dict.fromkeys([fusion, *values])], after=last)
        for output, value in zip(outputs, values):
            self._redirect(output, value, except_in=inside)
            output.hand_name_to(value)
        for x in reversed(members):
            self._release(x)
        self._raise_readers([x for x in values if x in self._ranks])
        return fusion

    def finish(self) -> None:
        self.in_order()
        loose = [x for x in self.computation if x not in self._ranks]
        for x in loose:
            x.set_operands(())
        for x in loose:
            x.erase()

    def _require_needed(self, x: Instruction) -> None:
        if x.parent is not self.computation:
            raise BadValue(f"the {x.op.name} from {x.location} belongs to another graph")
        if x not in self._ranks:
            raise BadValue(f"the {x.op.name} from {x.location} is no longer in the graph: it was replaced, or fused")

    def _place(self, x: Instruction) -> int:
        return self._ranks[x]

    def _readers(self, x: Instruction) -> list[Instruction]:
        return [user for user, _ in x.uses if user in self._ranks]

    def _elements_of(self, x: Instruction) -> list[Instruction]:
        return [user for user in self._readers(x) if user.op is ops.get_tuple_element]

    def _any_reads(self, values: Iterable[Instruction], sought: set[Instruction]) -> bool:
        lowest = min(map(self._place, sought))
        return not sought.isdisjoint(_operands_first(values, lambda x: self._ranks[x] >= lowest))

    def _adopt(self, built: list[Instruction], after: Instruction) -> None:
        """They run where `after` does, which keeps effects in order."""
        previous = after
        for x in built:
            self._ranks[x] = max(map(self._place, (after, *x.operands)))
            x.unlink()
            previous = self.computation.insert(x, previous.next)
        self._ever_needed.update(built)

    def _redirect(self, old: Instruction, new: Instruction, except_in: set[Instruction]) -> None:
        for user, slot in list(old.uses):
            if user in self._ranks and user not in except_in:
                user.set_operand(slot, new)
        if old.is_root:
            self.computation.root = new
        self.has_changed = True
        self._is_sorted = False

    def _release(self, replaced: Instruction) -> None:
        """It is loose now unless something still reads it, and so is whatever only it needed."""
        pending = [replaced]
        while pending:
            x = pending.pop()
            is_kept = x.is_root or x.op is ops.parameter or (x is not replaced and x.has_effects)
            if x in self._ranks and not is_kept and not any(user in self._ranks for user, _ in x.uses):
                del self._ranks[x]
                pending += x.operands

    def _raise_readers(self, values: list[Instruction]) -> None:
        """These have new readers, whose ranks may be too low."""
        while values:
            x = values.pop()
            for user in self._readers(x):
                if self._ranks[user] < self._ranks[x]:
                    self._ranks[user] = self._ranks[x]
                    values.append(user)

    def _sort(self) -> None:
        """As little as possible moves: an instruction that stands after its first reader comes just before it."""
        order = _operands_first([x for x in self.computation if x in self._ranks], lambda x: True)
        for x in order:
            x.unlink()
            self.computation.insert(x)
        self._ranks = {x: rank for rank, x in enumerate(order)}
        self._is_sorted = True


def _operands_first(ends: Iterable[Instruction], includes: Callable[[Instruction], bool]) -> list[Instruction]:
    """These and what they read, as far back as `includes` holds, in an order in which they can run."""
    order: list[Instruction] = []
    seen: set[Instruction] = set()
    path: list[tuple[Instruction | None, Iterable[Instruction]]] = [(None, iter(ends))]
    while path:
        reader, operands = path[-1]
        x = next((x for x in operands if x not in seen and includes(x)), None)
        if x is not None:
            seen.add(x)
            path.append((x, iter(x.operands)))
            continue
        path.pop()
        if reader is not None:
            order.append(reader)
    return order


def _body(members: list[Instruction], inputs: list[Instruction], outputs: list[Instruction]) -> Computation:
    body = Computation("fused")
    twins = {x: add_parameter(body, x.shape, x.location) for x in inputs}
    body.copy_in(members, twins)
    results = [twins[x] for x in outputs]
    body.root = results[0]
    if len(results) > 1:
        shape = Shape.tuple_of(x.shape for x in results)
        body.root = body.insert(Instruction(ops.tuple_, results, {}, shape, results[-1].location))
    for x in [x for x in body if x.op is ops.fusion]:
        inline_region(x, x.regions[0], x.operands)
    return body


def _element(fusion: Instruction, index: int, like: Instruction) -> Instruction:
    return Instruction(ops.get_tuple_element, [fusion], {"index": index}, like.shape, like.location)
