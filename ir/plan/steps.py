"""The plan: all that a back end gets. Numbered steps, in the order in which they run, on planned buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import ops
from ..core.graph import Instruction
from ..support.errors import Location
from ..types.dtypes import DType
from .buffers import Buffer, Move
from .target import Target
from .tiling import FusionBody, Tiling


class RunTimeExtent(NamedTuple):
    """How much of an axis is needed: `factor * size + offset` elements, but at least one, and at most all."""

    size: Buffer
    dtype: DType  # of the size
    factor: int
    offset: int


@dataclass(frozen=True, eq=False)
class Step:
    """One instruction that does work. Those that only name memory, such as tuples and bitcasts, take no step."""

    number: int
    instruction: Instruction
    reads: tuple[Buffer, ...]  # one for each leaf of the operands
    writes: tuple[Buffer, ...]  # and of the result
    tiling: Tiling | None = None  # of a fusion
    blocks: tuple[Block, ...] = ()  # a loop's condition and body, or the branches
    entering: Sequence[Move] = ()  # what brings a loop its first state
    trips: int | None = None  # of a loop, if they can be counted
    # Of a loop whose trips threads share: each counter's values. Its condition is not run.
    counters: Mapping[Buffer, range] | None = None
    filled: Sequence[Buffer] = ()  # state that starts with no value, since the loop's trips write all of it
    swaps: Sequence[Move] = ()  # the last moves of a loop's trip, made by a change of the buffers' roles
    # Where members may stop, along the arrays that they loop over. A dot's contracted axes follow those of its
    # result, and the axes of an update's result follow those of the update.
    extents: Mapping[Instruction, Sequence[RunTimeExtent | None]] = field(default_factory=dict)

    @property
    def fusion(self) -> FusionBody:
        return FusionBody.of(self.instruction, self.tiling)

    @property
    def locations(self) -> list[Location]:
        """The source lines whose work it does."""
        members = self.fusion.members if self.tiling else [self.instruction]
        return list(dict.fromkeys(x.location for x in members if x.op is not ops.constant))


@dataclass(frozen=True, eq=False)
class Block:
    """Steps that run one after another: the entry, a loop's condition or body, or a branch."""

    steps: Sequence[Step]
    root: Instruction
    leaving: Sequence[Move]  # what hands its values on, each time that it ends

    def all_steps(self) -> Iterator[Step]:
        """Its steps and those nested in them, by number."""
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.all_steps()

    def all_blocks(self) -> list[Block]:
        return [self, *(block for step in self.all_steps() for block in step.blocks)]


Strands = Sequence[Sequence[Step]]  # neighbouring steps of a block that run together, a thread to each strand


@dataclass(frozen=True, eq=False)
class Plan:
    target: Target
    entry: Block
    arguments: tuple[Buffer, ...]  # one for each leaf of the parameters
    results: tuple[Buffer, ...]
    constants: Mapping[Buffer, Instruction]
    buffers: Mapping[Instruction, tuple[Buffer, ...]]  # where each leaf of each value lives
    arena_bytes: int
    private_bytes: int = 0  # for each thread
    # The true sizes of the arguments and results that could lie without their padding. See `Program.dense_sizes`.
    sizes: Mapping[Buffer, Sequence[RunTimeExtent | None]] = field(default_factory=dict)
    together: Mapping[Step, Strands] = field(default_factory=dict)  # by each of their steps
