"""A whole program, as the passes edit it."""

from __future__ import annotations

import copy
from typing import Any, Literal, NamedTuple

from ..core.graph import Computation, Instruction
from ..core.registry import DEFAULT, Registry
from ..plan.steps import Plan
from ..plan.target import CPU, Target
from ..plan.tiling import Tiling
from ..support.collector import collector_paused
from ..types.layout import Layout
from ..types.shape import Shape
from ..types.tuples import with_leaves

Pin = Layout | Literal["auto"] | None


LeafSizes = tuple[tuple[int, int, int] | None, ...]


class ArgumentName(NamedTuple):
    """One array among a function's arguments."""

    text: str  # as the user would write it: `params["w"]`
    argument: int | str  # the position or the keyword of the argument that holds it


class Program:
    """A graph and what is asked of it. One that a `Module` holds is never edited: passes get a clone."""

    def __init__(self, entry: Computation, name: str = "main", registry: Registry | None = None) -> None:
        self.entry = entry
        self.name = name
        self.registry = DEFAULT if registry is None else registry
        # The layout that each result leaf must have. It outlives whichever instruction is the root.
        self.result_pins: tuple[Pin, ...] = tuple(leaf.layout for leaf in entry.root.shape.leaves())
        self.auto_parameters: frozenset[int] = frozenset()  # leaves whose layout the compiler may choose
        self.donated: frozenset[int] = frozenset()  # parameter leaves whose memory results may take
        self.argument_names: tuple[ArgumentName, ...] = ()  # one for each parameter leaf, if a function was traced
        self.result_names: tuple[str, ...] = ()  # each result leaf's path in its pytree, if that is known
        self.narrowed: frozenset[int] = frozenset()  # parameter leaves that JAX was given in 64 bits, and traced in 32
        self.marks: dict[str, str] = {}  # from a dump's first line, such as `is_scheduled`. Replace it, never edit it.
        self.aliased_outputs: dict[int, int] = {}  # the result leaf that may take a donated leaf, if only one may
        # Of a program that was padded to a capacity: the s32[] parameter leaves that hold sizes, none negative, and for
        # each result leaf and axis, the prefix that is needed as (parameter leaf, factor, offset), or None for all.
        self.size_parameters: frozenset[int] = frozenset()
        self.result_sizes: tuple[LeafSizes, ...] = ()
        # The same for each parameter leaf and then each result leaf, but empty unless it varies and has them all. If
        # the last parameter is 1, then those of them that the back end chose lie densely at those sizes.
        self.dense_sizes: tuple[LeafSizes, ...] = ()
        self.target: Target = CPU
        self.tilings: dict[Instruction, Tiling] = {}  # of the fusions that were made for that target
        self.plan: Plan | None = None  # until a pass changes the graph again
        self.notes: list[tuple[str, object]] = []  # (pass name, what it decided), for `explain`
        # For `compare`: the program before any pass ran, and each list of passes since (None stands for all of ours).
        self.origin: tuple[Program, tuple[Any, ...]] | None = None

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return tuple(parameter.shape for parameter in self.entry.parameters)

    @property
    def result_shape(self) -> Shape:
        def pinned(leaf: Shape, pin: Pin) -> Shape:
            return leaf.with_layout(pin) if isinstance(pin, Layout) and leaf.dims is not None else leaf

        shape = self.entry.root.shape
        return with_leaves(shape, map(pinned, shape.leaves(), self.result_pins))

    @collector_paused()
    def clone(self) -> Program:
        """The same graph and demands, without what the passes decided beside the graph."""
        twin = copy.copy(self)
        twin.entry = self.entry.clone()
        twin.tilings = {}
        twin.plan = None
        twin.notes = []
        return twin

    def successor(self, passes: Any) -> Program:
        """A clone for `passes` to edit, which remembers where it came from."""
        first, earlier = self.origin or (self, ())
        twin = self.clone()
        twin.marks = {key: text for key, text in self.marks.items() if key != "is_scheduled"}
        twin.origin = first, (*earlier, tuple(passes) if isinstance(passes, list) else passes)
        return twin
