"""A whole program."""

from __future__ import annotations

import os
from typing import Any, Literal

from .core.graph import Computation
from .core.registry import DEFAULT, Registry
from .plan.buffers import Buffer
from .program.trace import Node
from .support.collector import collector_paused
from .syntax import printer
from .types.layout import Layout
from .types.shape import Shape
from .types.tuples import with_leaves

Pin = Layout | Literal["auto"] | None


class Module:
    """A program: immutable to its users. Passes edit `_entry`, in a clone that they own."""

    def __init__(self, entry: Computation, name: str = "main", registry: Registry | None = None) -> None:
        self._entry, self._name = entry, name
        self._registry = DEFAULT if registry is None else registry
        # The layout that each result leaf must have. It outlives whichever instruction is the root.
        self._result_pins: tuple[Pin, ...] = tuple(leaf.layout for leaf in entry.root.shape.leaves())
        self._auto_parameters: frozenset[int] = frozenset()  # leaves whose layout the compiler may choose
        self._donated: frozenset[int] = frozenset()  # parameter leaves whose memory results may take
        self._arena_bytes: int | None = None  # known once buffers are planned
        self._result_buffers: tuple[Buffer, ...] = ()
        self._notes: list[tuple[str, object]] = []  # (pass name, what it decided), for `explain`
        # For `compare`: the module before any pass ran, and each list of passes since (None stands for all of ours).
        self._origin: tuple[Module, tuple[Any, ...]] | None = None

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return tuple(parameter.shape for parameter in self._entry.parameters)

    @property
    def result_shape(self) -> Shape:
        def pinned(leaf: Shape, pin: Pin) -> Shape:
            return leaf.with_layout(pin) if isinstance(pin, Layout) and leaf.dims is not None else leaf

        shape = self._entry.root.shape
        return with_leaves(shape, map(pinned, shape.leaves(), self._result_pins))

    @property
    def numpy_signature(self) -> tuple[tuple[Any, ...], Any]:
        """The parameters' shapes and the result's, as the `(dtype, dims)` pairs of `Shape.to_numpy`."""
        return tuple(shape.to_numpy() for shape in self.parameter_shapes), self.result_shape.to_numpy()

    @property
    def instructions(self) -> tuple[Node, ...]:
        nodes = self.__dict__.setdefault("_nodes", {})
        return tuple(Node._of(instruction, nodes) for instruction in self._entry)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module's text, whole or not at all."""
        printer.save(self, path)

    def __str__(self) -> str:
        return printer.print_module(self)

    def __copy__(self, memo: Any = None) -> Module:
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<Module {self._name!r}: ({', '.join(map(str, self.parameter_shapes))}) -> {self.result_shape}>"

    @collector_paused()
    def _clone(self) -> Module:
        twin = object.__new__(Module)
        vars(twin).update(vars(self))
        twin._entry, twin._arena_bytes, twin._notes = self._entry.clone(), None, []
        twin.__dict__.pop("_nodes", None)
        return twin

    def _successor(self, passes: Any) -> Module:
        """A clone for `passes` to edit, which remembers where it came from."""
        twin, (first, earlier) = self._clone(), self._origin or (self, ())
        twin._origin = first, (*earlier, tuple(passes) if isinstance(passes, list) else passes)
        return twin
