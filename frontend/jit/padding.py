"""A call of a program that was compiled at a capacity: its arguments are padded, and its results cut to size.

Native code says which arrays it can take without their padding, and those are not copied.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.core.graph import leaves_in
from ...ir.ops.deferred import require_within_bound
from ...ir.support.errors import Error
from ...ir.types.bounds import is_symbolic
from ...ir.types.dtypes import S32
from ...ir.types.layout import row_major
from ...ir.types.shape import Ints, Shape, order_of
from ...ir.types.sizes import SizeVariable, evaluated
from ...ir.values.memory import copy_of, empty, is_ready
from ...passes.sizes import Padded
from .builds import Build, Compiled, Run

_MOST_KEPT = 4  # times its own size, of the memory that a result may hold on to

Dims = Sequence[Ints]  # of the arguments' leaves
Corner = tuple[slice, ...]  # where an array lies among its padding


class PaddedCode:
    """A program at one capacity, compiled."""

    def __init__(self, padded: Padded, compiled: Compiled) -> None:
        self.symbolic = padded.symbolic
        self.capacities = padded.capacities
        self.sizes = padded.sizes
        self.compiled = compiled
        self.shapes = compiled.build.parameters[: len(leaves_in(padded.symbolic.program.entry.parameters))]
        self.idle: list[dict[int, np.ndarray]] = []  # padded arguments by leaf, for as many calls as have overlapped

    def buffer(self, at: int) -> np.ndarray:
        buffer = empty(self.shapes[at])
        buffer[...] = np.zeros((), buffer.dtype)  # subnormal bits would slow down the ops that run over padding
        return buffer


class _Route(NamedTuple):
    """Into one build. `auto` has two in turn."""

    build: Build
    run: Run
    sizes: Sequence[np.ndarray]  # its last arguments
    padded: Sequence[tuple[int, Corner]]
    dense: Sequence[tuple[int, Shape, bool]]  # with whether each is row-major
    cuts: Sequence[tuple[int, Corner]] | None  # None if they depend on values


class Fit:
    """How the calls of one set of sizes run."""

    __slots__ = ("_route", "_values", "code", "dims")

    def __init__(self, code: PaddedCode, values: Mapping[SizeVariable, int], dims: Dims) -> None:
        self.code = code
        self.dims = dims
        self._values = values
        self._route = self._route_into(code.compiled.build)

    def run(self, leaves: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The leaves whose sizes are fixed must be ready to run on. The others need only the right type and sizes."""
        code = self.code
        route = self._route
        if route.build is not code.compiled.build:
            route = self._route = self._route_into(code.compiled.build)
        _, run, sizes, padded, dense, cuts = route
        arrays = [*leaves, *sizes]
        for at, shape, is_row_major in dense:
            if not ((is_row_major and arrays[at].flags.carray) or is_ready(arrays[at], shape)):
                arrays[at] = copy_of(arrays[at], shape)
        if padded:
            try:
                buffers = code.idle.pop()
            except IndexError:
                buffers = {}
            for at, corner in padded:
                buffer = buffers[at] if at in buffers else buffers.setdefault(at, code.buffer(at))
                buffer[corner] = arrays[at]
                arrays[at] = buffer
            results = run(*arrays)
            code.idle.append(buffers)
        else:
            results = run(*arrays)
        if cuts == ():
            return results
        results = list(results)
        for at, corner in self._computed_cuts(results) if cuts is None else cuts:
            cut = results[at][corner]
            is_kept = cut.flags.forc and _MOST_KEPT * cut.size >= results[at].size
            results[at] = cut if is_kept else cut.copy("K")
        return results

    def _route_into(self, build: Build) -> _Route:
        code = self.code
        numbers = [evaluated(size, self._values) for size in code.sizes]
        runner: Any = build.runner
        is_native = hasattr(runner, "dense_slots")
        slots = runner.dense_slots(numbers) if is_native and not code.symbolic.computed else ()
        sizes = [np.array(number, S32) for number in (*numbers, bool(slots))]
        padded, dense = [], []
        for at, leaf in enumerate(leaves_in(code.symbolic.program.entry.parameters)):
            layout = code.shapes[at].layout
            if at in slots:
                shape = code.shapes[at].with_dims(self.dims[at]).with_layout(layout)
                dense.append((at, shape, order_of(shape) == row_major(shape.rank).minor_to_major))
            elif is_symbolic(leaf):
                padded.append((at, tuple(map(slice, self.dims[at]))))
        if code.symbolic.computed:
            return _Route(build, build.run, sizes, padded, dense, None)
        dims = self._result_dims(self._values)
        exact = {at for at in dims if len(build.parameters) + at in slots}
        run = runner.at_sizes(dims, exact).run if is_native else build.run
        return _Route(build, run, sizes, padded, dense, _corners({at: dims[at] for at in dims.keys() - exact}))

    def _computed_cuts(self, results: list[np.ndarray]) -> Sequence[tuple[int, Corner]]:
        """It takes the sizes off the results."""
        values = dict(self._values)
        for x, variable in reversed(list(self.code.symbolic.computed.items())):
            values[variable] = int(results.pop())
            try:
                require_within_bound(values[variable], variable.high)
            except Error as error:
                error.location = x.location if x.location.file else error.location
                raise
        return _corners(self._result_dims(values))

    def _result_dims(self, values: Mapping[SizeVariable, int]) -> dict[int, Ints]:
        """Of those that vary."""
        leaves = enumerate(self.code.symbolic.program.result_shape.leaves())
        return {at: tuple(evaluated(size, values) for size in x.dims) for at, x in leaves if is_symbolic(x)}


def _corners(dims: Mapping[int, Ints]) -> Sequence[tuple[int, Corner]]:
    return tuple((at, tuple(map(slice, sizes))) for at, sizes in dims.items())
