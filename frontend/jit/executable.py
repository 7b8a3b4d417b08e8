"""Executables: check a call's arguments, specialize the module to their sizes, and run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...ir.core.graph import leaves_in
from ...ir.module import Module, program_of
from ...ir.program.program import Program
from ...ir.support.errors import BadShape, BadType
from ...ir.types import dtypes
from ...ir.types.convert import convert
from ...ir.types.shape import Shape, shape_of
from ...ir.types.tuples import nest, with_leaves
from ...ir.values.arrays import weakly_fits
from ...ir.values.memory import copy_of, is_ready
from ...ir.values.tensor import Tensor, as_argument, may_reuse
from ...passes.cleanup.infer import specialized
from ...passes.pipeline import Pipeline
from ...runtime.host.feeds import Feeds, uses_feeds
from .backends import Backend, Compiled, backend_named
from .cache import Cache
from .tracing import argument_array, describe


def compile(module: Module, backend: str = "auto", passes: Sequence[Any] | None = None) -> Executable:
    """Optimize a module and make it callable. `passes=()` runs it as written, which is the interpreter's default."""
    return Executable(program_of(module).successor(passes), backend_named(backend), passes)


class Executable:
    """Takes one argument for each parameter. Gives one array, or a tuple for several results."""

    def __init__(self, program: Program, backend: Backend, passes: Sequence[Any] | None = None) -> None:
        self._backend = backend
        self._passes = passes
        self._parameters = program.parameter_shapes
        self._leaves = leaves_in(program.entry.parameters)
        self._general: Program | None = None
        self._specialized: Cache[Compiled] = Cache()
        self._latest: Compiled | None = None
        if all(leaf.is_static for leaf in self._leaves):
            self._latest = backend.compile(program, passes)
        else:
            self._general = program
            program = program.clone()
            Pipeline(program).run(backend.default_passes if passes is None else passes)
        self._program = program
        self._result_shape = program.result_shape
        self._feeds = Feeds(program) if uses_feeds(program) else None

    @property
    def module(self) -> Module:
        """The final graph; for a module with unknown sizes, as the latest call specialized it."""
        return Module(self._latest.build.program if self._latest else self._program)

    @property
    def source(self) -> str:
        """The generated Python or LLVM IR. It is empty until the sizes are known."""
        return self._latest.build.runner.source if self._latest else ""

    @property
    def backend(self) -> str:
        """What runs now."""
        return (self._latest.build.backend if self._latest else self._backend.first).name

    @property
    def infeed(self) -> Any:
        return (self._feeds or Feeds(self._program)).infeed

    @property
    def outfeed(self) -> Any:
        return (self._feeds or Feeds(self._program)).outfeed

    def __repr__(self) -> str:
        return f"<Executable on {self.backend}: {self.module!r}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._parameters):
            wanted = ", ".join(map(str, self._parameters))
            raise BadType(
                f"the executable takes {len(self._parameters)} positional arguments ({wanted}), not {len(args)}"
                + (f" and the keywords {list(kwargs)}" if kwargs else "")
            )
        leaves = [leaf for arg, shape in zip(args, self._parameters) for leaf in argument_leaves(arg, shape)]
        if self._feeds is None:
            return nest(self._result_shape, iter(self._run(leaves)))
        with self._feeds.running():
            return nest(self._result_shape, iter(self._run(leaves)))

    def _run(self, leaves: Sequence[Any], reusable: frozenset[int] = frozenset()) -> Sequence[np.ndarray]:
        """`reusable` numbers the donated leaves that the caller has the right to give away."""
        arrays = [self._checked(at, leaf) for at, leaf in enumerate(leaves)]
        build = self._compiled_for(arrays).build
        program = build.program
        if build.backend.takes_layouts:
            shapes = leaves_in(program.entry.parameters)
            protected = program.donated and program.donated - (reusable - overlapping(arrays))
            for at, (array, shape) in enumerate(zip(arrays, shapes)):
                if at in protected or not is_ready(array, shape):
                    arrays[at] = copy_of(array, shape)
        return build.run(*arrays)

    def _checked(self, number: int, leaf: Any) -> Any:
        wanted = self._leaves[number]
        if self._backend.takes_devices and hasattr(leaf, "sharding"):  # it stays on its devices
            array, given = leaf, describe(leaf)
        else:
            array = as_argument(leaf) if isinstance(leaf, Tensor) else argument_array(leaf)
            if type(leaf) in (bool, int, float, complex) and weakly_fits(array.dtype, wanted.dtype):
                narrowed = convert(array, wanted.dtype)
                array = narrowed if dtypes.KIND[wanted.dtype] in "fc" or int(narrowed) == leaf else array
            given = shape_of(array)
        if given != wanted.without_layout() and not wanted.is_compatible_with(given):
            past = any(b is not None and n > b for n, b in zip(given.dims, wanted.bounds))
            raise BadShape(f"argument {number} is {given}, {'past the bound of' if past else 'but must be'} {wanted}")
        return array

    def _compiled_for(self, arrays: Sequence[Any]) -> Compiled:
        if self._general is None:
            assert self._latest is not None
            return self._latest
        key = tuple(array.shape for array in arrays)
        compiled = self._specialized.get(key)
        if compiled is None:
            given = with_leaves(Shape.tuple_of(self._parameters), map(describe, arrays))
            program = specialized(self._general, given.elements)
            Pipeline(program).run(["infer-shapes"])
            compiled = self._specialized.put(key, self._backend.compile(program, self._passes))
        self._latest = compiled
        return compiled


def may_donate(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return may_reuse(leaf)
    return isinstance(leaf, np.ndarray) and leaf.flags.writeable


def overlapping(arrays: Sequence[np.ndarray]) -> set[int]:
    """The numbers of the arrays that may share memory with another."""
    found, reach, furthest = set(), 0, 0
    for low, high, at in sorted((*byte_bounds(array), at) for at, array in enumerate(arrays) if array.size):
        if low < reach:
            found |= {at, furthest}
        if high > reach:
            reach, furthest = high, at
    return found


def argument_leaves(argument: Any, shape: Shape) -> list[Any]:
    if not shape.is_tuple:
        return [list(argument) if isinstance(argument, tuple) else argument]
    if not isinstance(argument, tuple | list) or len(argument) != len(shape.elements):
        raise BadType(f"the parameter {shape} takes a tuple of {len(shape.elements)}")
    return [leaf for part, element in zip(argument, shape.elements) for leaf in argument_leaves(part, element)]
