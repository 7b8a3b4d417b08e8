"""The SSA graph: instructions with use lists, in computations that may be edited while they are walked."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..signatures.attributes import Region
from ..support.errors import NOWHERE, Location
from ..types.shape import Shape
from ..values.literal import Literal
from .registry import Attrs, Op
from .traits import AxisMap, IndexMap, Trait

CALLS = Trait.CALLS
CONTROL_FLOW = Trait.CONTROL_FLOW

# What a text said that changes no value here, by HLO's key and in HLO's spelling: {"sharding": "{replicated}"}.
Annotations = Mapping[str, str]
_NONE: Annotations = {}
_MAX_DIGITS = 9  # of a number that ends a name


class Instruction:
    """One op applied to earlier values; it is also the value that this gives.

    `attrs` and `annotations` may be shared between instructions: replace them, never edit them.
    """

    __slots__ = (
        "_annotations",
        "attrs",
        "home",
        "location",
        "name",
        "next",
        "op",
        "operands",
        "parent",
        "previous",
        "shape",
        "uses",
    )
    next: Instruction
    previous: Instruction

    def __init__(
        self, op: Op, operands: Sequence[Instruction], attrs: Attrs, shape: Shape, location: Location = NOWHERE
    ) -> None:
        self.op = op
        self.attrs = attrs
        self.shape = shape
        self.location = location
        self.operands = list(operands)
        self.uses: dict[tuple[Instruction, int], None] = {}  # a dict, so that the order repeats from run to run
        self.name = ""  # until a text gives it one, or `Computation.fix_names`
        self.home: object = None  # the lineage of the computation in which that name was last known to be unique
        self._annotations = _NONE, shape  # with the shape that they were written for
        self.parent: Computation | None = None
        for slot, operand in enumerate(operands):
            operand.uses[self, slot] = None

    def __repr__(self) -> str:
        return f"<{self.shape} {self.op.name}>"

    @property
    def annotations(self) -> Annotations:
        """Those of a tuple speak of its elements, so they lapse if a pass changes a loop's state."""
        written, shape = self._annotations
        return _NONE if written and shape.is_tuple and not shape.is_compatible_with(self.shape) else written

    @annotations.setter
    def annotations(self, written: Annotations) -> None:
        self._annotations = written, self.shape

    @property
    def opcode(self) -> str:
        """Its op, as text spells it."""
        name = self.op.name
        return self.attrs["opcode"] if name == "opaque" else name.removeprefix("elided-").removeprefix("tiled-")

    @property
    def users(self) -> list[Instruction]:
        return list(dict.fromkeys(user for user, _ in self.uses))

    @property
    def is_root(self) -> bool:
        return self.parent is not None and self.parent.root is self

    @property
    def regions(self) -> Sequence[Computation]:
        """The computations that it calls. Each belongs to this instruction alone."""
        if not self.op.region_attrs:
            return ()
        values = (self.attrs[name] for name in self.op.region_attrs)
        return [region for value in values for region in (value if isinstance(value, tuple) else (value,))]

    def calls(self) -> list[tuple[Computation, list[Instruction]]]:
        """Each region, and the operands that it is given: whole, if this op has the trait `CALLS`."""
        if self.op.name == "conditional":
            return [(branch, [operand]) for branch, operand in zip(self.regions, self.operands[1:])]
        return [(region, self.operands) for region in self.regions]

    @property
    def has_effects(self) -> bool:
        if self.op.stateful or not self.op.region_attrs:
            return self.op.stateful
        if self.op.name == "opaque" and self.attrs["refusal"]:  # it may have, so no pass drops it or takes two for one
            return True
        return any(inner.has_effects for region in self.regions for inner in region)

    def has(self, trait: Trait) -> bool:
        return trait in self.op.traits

    @property
    def update(self) -> Instruction:
        """What an op with the trait `UPDATES` writes into its first operand."""
        assert self.op.updates is not None
        return self.operands[self.op.updates.slot]

    @property
    def accumulates(self) -> bool:
        return self.has(Trait.CONTRACTS) or self.has(Trait.REDUCES)

    @property
    def reduction_size(self) -> int:
        """How many elements of an operand go into one of the result's."""
        return self.index_maps()[0].reduction_size if self.accumulates else 1

    def index_maps(self) -> Sequence[IndexMap]:
        """For each operand, which of its elements an element of the result reads."""
        shapes = tuple([operand.shape for operand in self.operands])
        compute = _index_maps if self.op.region_attrs else _cached_index_maps  # a cache would keep the regions alive
        return compute(self.op, shapes, *self.attrs.items())

    def axis_maps(self) -> Sequence[AxisMap]:
        return [index_map.along for index_map in self.index_maps()]

    def set_operand(self, slot: int, value: Instruction) -> None:
        del self.operands[slot].uses[self, slot]
        self.operands[slot] = value
        value.uses[self, slot] = None

    def set_operands(self, values: Sequence[Instruction]) -> None:
        for slot, operand in enumerate(self.operands):
            del operand.uses[self, slot]
        self.operands = list(values)
        for slot, operand in enumerate(values):
            operand.uses[self, slot] = None

    def replace_with(self, value: Instruction) -> None:
        """Give every use to `value`, except those by `value` itself."""
        for user, slot in list(self.uses):
            if user is not value:
                user.set_operand(slot, value)
        if self.parent is not None and self.parent.root is self:
            self.parent.root = value
        if not self.uses:
            self.hand_name_to(value)

    def hand_name_to(self, successor: Instruction) -> None:
        """A new instruction that takes this one's place takes its name, so that `multiply.5` may become `add.5`."""
        if self.name and not successor.name and "parameter" not in (self.op.name, successor.op.name):
            stem, dot, number = self.name.partition(".")
            successor.name = f"{successor.opcode}{dot}{number}" if stem == self.opcode else self.name
            successor.home = self.home
            self.home = None

    def inserted_since(self, previous: Instruction) -> list[Instruction]:
        """What has been put before this instruction since `previous` was its neighbour."""
        found = []
        while (previous := previous.next) is not self:
            found.append(previous)
        return found

    def erase(self) -> None:
        assert not self.uses and not self.is_root, f"{self} is still in use"
        self.set_operands(())
        self.unlink()

    def unlink(self) -> None:
        """Leave the computation, keeping operands and uses. `next` stays, so that a walk can go on from here."""
        self.previous.next = self.next
        self.next.previous = self.previous
        self.parent = None

    def erase_if_dead(self) -> None:
        """Erase this if nothing needs it, and then whatever only it needed."""
        stack: list[Instruction] = [self]
        while stack:
            top = stack.pop()
            if top.uses or top.parent is None or top.is_root or top.op.name == "parameter" or top.has_effects:
                continue
            stack += top.operands
            top.erase()

    def clone(self, operands: Sequence[Instruction]) -> Instruction:
        attrs = self.attrs
        if self.op.region_attrs:
            attrs = {**attrs, **{name: _clone_regions(attrs[name]) for name in self.op.region_attrs}}
        twin = Instruction(self.op, operands, attrs, self.shape, self.location)
        twin.name = self.name
        twin.home = self.home
        twin._annotations = self._annotations
        return twin


def _index_maps(op: Op, shapes: tuple[Shape, ...], *attrs: tuple[str, Any]) -> Sequence[IndexMap]:
    assert op.index_maps is not None, f"{op.name} has no index maps"
    maps = tuple(op.index_maps(*shapes, **dict(attrs)))
    assert Trait.VIEW not in op.traits or not any(None in m.steps for m in maps), f"{op.name} moves unevenly: no view"
    return maps


_cached_index_maps = functools.lru_cache(maxsize=4096)(_index_maps)


def _clone_regions(value: Any) -> Any:
    return tuple(region.clone() for region in value) if isinstance(value, tuple) else value.clone()


class Computation(Region):
    """Instructions in the order in which they run. A walk sees what is inserted after its position, and not before."""

    root: Instruction

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.annotations = _NONE  # an entry's are those of its module's first line
        self.lineage = object()  # which its clones share
        self.parameters: list[Instruction] = []
        self._end = object.__new__(Instruction)
        self._end.next = self._end.previous = self._end

    def __iter__(self) -> Iterator[Instruction]:
        end = self._end
        instruction = end.next
        while instruction is not end:
            if instruction.parent is self:
                yield instruction
            instruction = instruction.next

    def __reversed__(self) -> Iterator[Instruction]:
        end = self._end
        instruction = end.previous
        while instruction is not end:
            if instruction.parent is self:
                yield instruction
            instruction = instruction.previous

    def insert(self, instruction: Instruction, before: Instruction | None = None) -> Instruction:
        """Put a loose instruction before another, or else last."""
        following = before or self._end
        instruction.previous = following.previous
        instruction.next = following
        following.previous.next = instruction
        following.previous = instruction
        instruction.parent = self
        return instruction

    def copy_in(
        self,
        originals: Iterable[Instruction],
        copies: dict[Instruction, Instruction],
        before: Instruction | None = None,
    ) -> None:
        """Insert a copy of each of these that `copies` lacks, and add it there. It reads its operands' copies."""
        for original in originals:
            if original not in copies:
                copies[original] = self.insert(original.clone([copies[x] for x in original.operands]), before)

    def splice(
        self, source: Computation, arguments: Sequence[Instruction], before: Instruction | None = None
    ) -> Instruction:
        """Insert a copy of `source` that reads `arguments`. Gives the copy of its root."""
        copies = dict(zip(source.parameters, arguments))
        self.copy_in(source, copies, before)
        return copies[source.root]

    def clone(self) -> Computation:
        """Its instructions have the names that this one's show in text, and keep them whatever passes do."""
        twin = Computation(self.name)
        twin.lineage = self.lineage
        twin.annotations = self.annotations
        copies = {parameter: twin.insert(parameter.clone(())) for parameter in self.parameters}
        twin.parameters = list(copies.values())
        twin.copy_in(self, copies)
        twin.root = copies[self.root]
        if any(x.home is not self.lineage for x in copies):
            twin._give((copies[x], name) for x, name in self.names().items())
        return twin

    def names(self) -> dict[Instruction, str]:
        """A different name for each instruction, in order.

        If two want one name, the one that had it here keeps it, and the one that was copied in from elsewhere is
        numbered like a new one: past all other numbers, which in a graph that was just traced is by its position.
        """
        names = {x: x.name for x in self}
        owners = {x.name: x for x in reversed(names) if x.name}
        if len(owners) == len(names):
            return names
        owners |= {x.name: x for x in reversed(names) if x.name and x.home is self.lineage}
        suffixes = (name.rpartition(".")[2] for name in owners)
        number = max((int(text) for text in suffixes if text.isdecimal() and len(text) <= _MAX_DIGITS), default=-1)
        for position, x in enumerate(names):
            if owners.get(x.name) is x:
                continue
            if x.op.name == "parameter" and f"parameter.{position}" not in owners:
                names[x] = f"parameter.{position}"
            else:
                number = max(number + 1, position)
                names[x] = f"{x.opcode}.{number}"
        return names

    def fix_names(self) -> None:
        self._give(self.names().items())

    def _give(self, names: Iterable[tuple[Instruction, str]]) -> None:
        for x, name in names:
            x.home = self.lineage
            if x.name or x.op.name != "parameter":  # reports call a nameless one by its number
                x.name = name

    def nested(self) -> list[Computation]:
        """This computation and all below it, callers first."""
        found: list[Computation] = [self]
        for computation in found:
            for instruction in computation:
                if instruction.op.region_attrs:
                    found += instruction.regions
        return found

    def array_regions(self, callers: Trait = CONTROL_FLOW) -> list[Computation]:
        """This computation and the bodies and branches below it: those that work on whole arrays in buffers."""
        found: list[Computation] = [self]
        for computation in found:
            for instruction in computation:
                if callers in instruction.op.traits:
                    found += instruction.regions
        return found


def walk(instructions: Iterable[Instruction], callers: Trait | None = None) -> list[Instruction]:
    """These instructions and all that lie below them, outermost first; or only what lies below ops of one trait."""
    found = list(instructions)
    for instruction in found:
        if instruction.op.region_attrs and (callers is None or callers in instruction.op.traits):
            for region in instruction.regions:
                found += region
    return found


def backward_slice(outputs: Collection[Instruction]) -> list[Instruction]:
    """These values of one computation, and all that they are computed from, in its order."""
    needed = set(outputs)
    order = list(next(iter(outputs)).parent or ()) if outputs else []
    for instruction in reversed(order):
        if instruction in needed:
            needed.update(instruction.operands)
    return [instruction for instruction in order if instruction in needed]


def constant_behind(x: Instruction) -> Literal | None:
    """The one element that a value repeats, if that is known."""
    while x.op.name == "broadcast":
        x = x.operands[0]
    return x.attrs["value"] if x.op.name == "constant" and x.shape.size == 1 else None


def behind_bitcasts(x: Instruction) -> Instruction:
    while x.op.name == "bitcast":
        x = x.operands[0]
    return x


def leaves_in(values: Iterable[Instruction]) -> list[Shape]:
    """The shape of each array that these values hold."""
    return [leaf for value in values for leaf in value.shape.leaves()]
