"""Calls of a module whose sizes vary. It is compiled at a few capacities, and each call is padded to one of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.core.graph import leaves_in, walk
from ...ir.ops.deferred import require_within_bound
from ...ir.program.program import Program
from ...ir.support.collector import collector_paused
from ...ir.support.errors import Error, Unsupported
from ...ir.types.bounds import is_symbolic
from ...ir.types.dtypes import S32
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Ints, Shape, order_of, strides_of
from ...ir.types.sizes import MAX_SIZE, Capacities, Size, SizeVariable, evaluated, limits_of
from ...ir.values.memory import copy_of, empty, is_ready
from ...passes.sizes import Padded, Symbolic, pad_to_capacity, with_symbolic_sizes
from .builds import Compiled

_SMALLEST_CAPACITY = 32
_GROWTH = 4  # from one capacity to the next
_MOST_PADDED_BYTES = 1 << 26  # of one array. Past that, a capacity is at most a quarter above the size.
_MOST_TIGHT = 4  # programs that are compiled although a roomier one would serve
_MOST_SYMBOLIC = 8  # expansions for different guards, and attempts that failed
_MOST_FITS = 1 << 14

Dims = Sequence[Ints]  # of the arguments' leaves
Corner = tuple[slice, ...]  # where an array lies among its padding


class PaddedCode:
    """A program at one capacity, compiled."""

    def __init__(self, padded: Padded, compiled: Compiled) -> None:
        self.symbolic = symbolic = padded.symbolic
        self.capacities = padded.capacities
        self.sizes = padded.sizes
        self.compiled = compiled
        leaves = leaves_in(symbolic.program.entry.parameters)
        self.shapes = compiled.build.parameters[: len(leaves)]
        self.copied = [at for at, leaf in enumerate(leaves) if is_symbolic(leaf)]
        self.idle: list[list[np.ndarray]] = []  # a buffer for each of those, for as many calls as have overlapped
        # What the fast path asks of each leaf besides its sizes: a type, and strides unless it is copied anyway.
        self.forms = [(x.dtype, None if at in self.copied else _strides(x)) for at, x in enumerate(self.shapes)]

    def ready(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Those that are not padded, in their parameters' layouts."""
        pairs = enumerate(zip(arrays, self.shapes))
        return [x if at in self.copied or is_ready(x, shape) else copy_of(x, shape) for at, (x, shape) in pairs]

    def buffers(self) -> list[np.ndarray]:
        buffers = [empty(self.shapes[at]) for at in self.copied]
        for buffer in buffers:
            buffer[...] = np.zeros((), buffer.dtype)  # subnormal bits would slow down the ops that run over padding
        return buffers


class Fit:
    """How the calls of one set of sizes run."""

    __slots__ = ("_cuts", "_places", "_sizes", "_values", "code", "dims")

    def __init__(self, code: PaddedCode, values: Mapping[SizeVariable, int], dims: Dims) -> None:
        self.code = code
        self.dims = dims
        self._values = values
        self._places = [(at, tuple(map(slice, dims[at]))) for at in code.copied]
        self._sizes = [np.array(evaluated(size, values), S32) for size in code.sizes]
        self._cuts = None if code.symbolic.computed else self._result_cuts(values)

    def run(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The leaves whose sizes are fixed must be ready to run on. The others need only the right type and sizes."""
        code = self.code
        try:
            buffers = code.idle.pop()
        except IndexError:
            buffers = code.buffers()
        arrays = [*leaves, *self._sizes]
        for (at, place), buffer in zip(self._places, buffers):
            buffer[place] = arrays[at]
            arrays[at] = buffer
        results = list(code.compiled.build.run(*arrays))
        code.idle.append(buffers)
        for at, cut, is_kept in self._computed_cuts(results) if self._cuts is None else self._cuts:
            results[at] = results[at][cut] if is_kept else results[at][cut].copy("K")
        return results

    def _computed_cuts(self, results: list[np.ndarray]) -> list[tuple[int, Corner, bool]]:
        """It takes the sizes off the results."""
        values = dict(self._values)
        for x, variable in reversed(list(self.code.symbolic.computed.items())):
            values[variable] = int(results.pop())
            try:
                require_within_bound(values[variable], variable.high)
            except Error as error:
                error.location = x.location if x.location.file else error.location
                raise
        return self._result_cuts(values)

    def _result_cuts(self, values: Mapping[SizeVariable, int]) -> list[tuple[int, Corner, bool]]:
        """With each, whether a view will do: it is dense, and holds on to no more padding than elements."""
        cuts = []
        for at, leaf in enumerate(self.code.symbolic.program.result_shape.leaves()):
            if is_symbolic(leaf):
                dims = [evaluated(size, values) for size in leaf.dims]
                *minor, major = order_of(leaf)
                is_dense = not any(isinstance(leaf.dims[axis], Size) for axis in minor)
                is_snug = 2 * dims[major] >= limits_of(leaf.dims[major], self.code.capacities)[1]
                cuts.append((at, tuple(map(slice, dims)), is_dense and is_snug))
        return cuts


class _Variant(NamedTuple):
    symbolic: Symbolic
    codes: list[PaddedCode]


class VaryingSizes:
    """Threads share it as they do a dispatcher: the worst that a race does is compile twice."""

    def __init__(self, program: Program, compile: Callable[[Program], Compiled]) -> None:
        self._program = program
        self._compile = compile
        self._variants: list[_Variant] = []
        self._attempts = 0
        self._takes_leaves = not any(x.is_tuple or x.dtype.hasobject for x in program.parameter_shapes)
        self._fits: dict[tuple[Any, ...], Fit | None] = {}

    def recognized(self, args: Sequence[Any]) -> tuple[Fit, Sequence[np.ndarray]] | None:
        """The fast path, for arrays of sizes that an earlier call had."""
        fit = self._fits.get(tuple([x.shape if type(x) is np.ndarray else None for x in args]))
        if fit is None or not self._takes_leaves:
            return None
        for x, (dtype, strides) in zip(args, fit.code.forms):
            if x.dtype != dtype or not (strides is None or (x.strides == strides and x.flags.aligned)):
                return None
        return fit, args

    def fit(self, dims: tuple[Ints, ...]) -> Fit | None:
        """None if the module must be specialized for these sizes, which also says what is wrong with bad ones."""
        if dims not in self._fits:
            found = self._new_fit(dims)
            if len(self._fits) >= _MOST_FITS:
                self._fits.clear()
            return self._fits.setdefault(dims, found)
        return self._fits.get(dims)

    @collector_paused()
    def _new_fit(self, dims: Dims) -> Fit | None:
        for symbolic, codes in self._candidates(dims):
            if (values := symbolic.solve(dims)) is None:
                continue
            try:
                return Fit(self._code_for(symbolic, codes, values), values, dims)
            except Unsupported:
                self._attempts = _MOST_SYMBOLIC
                self._variants = [x for x in self._variants if x.codes]
                return None
        return None

    def _candidates(self, dims: Dims) -> list[_Variant]:
        if any(symbolic.solve(dims) is not None for symbolic, _ in self._variants):
            return self._variants
        if self._attempts >= _MOST_SYMBOLIC or _has_empty_axis(self._program, dims):
            return []
        try:
            variant = _Variant(with_symbolic_sizes(self._program, dims), [])
        except Error as error:
            self._attempts += isinstance(error, Unsupported)  # any other is most likely this call's own fault
            return []
        self._attempts += 1
        self._variants.append(variant)
        return [variant]

    def _code_for(self, symbolic: Symbolic, codes: list[PaddedCode], values: Mapping[SizeVariable, int]) -> PaddedCode:
        wanted = capacities_for(symbolic, values)
        roomy = [code for code in codes if all(code.capacities[x] >= value for x, value in values.items())]
        best = min(roomy, key=lambda code: math.prod(code.capacities.values()), default=None)
        is_enough = len(codes) >= _MOST_TIGHT
        if best and (is_enough or all(best.capacities[x] <= wanted[x] for x in values)):
            return best
        if is_enough:  # several variables would otherwise go through every combination of capacities
            shared = {x: max(wanted[x], *(code.capacities[x] for code in codes)) for x in values}
            wanted = shared if _largest_array(symbolic, shared) <= _MOST_PADDED_BYTES else wanted
        padded = pad_to_capacity(symbolic, wanted)
        codes.append(code := PaddedCode(padded, self._compile(padded.program)))
        return code


def _strides(shape: Shape) -> Ints:
    return tuple(stride * shape.dtype.itemsize for stride in strides_of(shape))


def _has_empty_axis(program: Program, dims: Dims) -> bool:
    leaves = leaves_in(program.entry.parameters)
    return any(size == 0 and own is None for x, sizes in zip(leaves, dims) for own, size in zip(x.dims or (), sizes))


def capacities_for(symbolic: Symbolic, values: Mapping[SizeVariable, int]) -> Capacities:
    """A bound of 512 has the capacities 32, 128 and 512. With no bound they go on: 2048, 8192 and so on."""
    coarse = {x: _coarse_capacity(value, x.high) for x, value in values.items()}
    if _largest_array(symbolic, coarse) <= _MOST_PADDED_BYTES:
        return coarse
    steps = {x: 1 << max(value.bit_length() - 3, 0) for x, value in values.items()}
    return {x: min(ceil_div(value, steps[x]) * steps[x], x.high) for x, value in values.items()}


def _coarse_capacity(size: int, bound: int) -> int:
    capacity = bound if bound < MAX_SIZE // _GROWTH**2 else MAX_SIZE + 1
    while (smaller := ceil_div(capacity, _GROWTH)) >= max(size, _SMALLEST_CAPACITY):
        capacity = smaller
    return min(capacity, bound)


def _largest_array(symbolic: Symbolic, capacities: Capacities) -> int:
    shapes: set[Shape] = {leaf for leaf in leaves_in(walk(symbolic.program.entry)) if leaf.is_static}
    return max((limits_of(leaf.nbytes, capacities)[1] for leaf in shapes if is_symbolic(leaf)), default=0)
