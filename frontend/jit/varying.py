"""Calls of a module whose sizes vary. It is compiled at a few capacities, and each call is padded to one of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...ir.core.graph import leaves_in, walk
from ...ir.program.program import Program
from ...ir.support.collector import collector_paused
from ...ir.support.errors import Error, Unsupported
from ...ir.types.bounds import is_symbolic
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Ints, Shape
from ...ir.types.sizes import MAX_SIZE, Capacities, SizeVariable, limits_of
from ...passes.sizes import Symbolic, pad_to_capacity, with_symbolic_sizes
from .builds import Compiled
from .padding import Dims, Fit, PaddedCode
from .specialization import Guard

_SMALLEST_CAPACITY = 32
_GROWTH = 4  # from one capacity to the next
_MOST_PADDED_BYTES = 1 << 26  # of one array. Past that, a capacity is at most a quarter above the size.
_MOST_TIGHT = 4  # programs that are compiled although a roomier one would serve
_MOST_SYMBOLIC = 8  # expansions for different guards, and attempts that failed
_MOST_FITS = 1 << 14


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
        self.guard: Guard = lambda args, kwargs: None  # it leaves the sizes that vary to `fits`
        self.fits: dict[tuple[Ints, ...], Fit | None] = {}  # by the sizes of `leaves`, which are those that vary
        self.leaves = [at for at, leaf in enumerate(leaves_in(program.entry.parameters)) if not leaf.is_static]

    def fit(self, dims: Dims) -> Fit | None:
        """None if the module must be specialized for these sizes, which also says what is wrong with bad ones."""
        key = tuple(dims[at] for at in self.leaves)
        if key not in self.fits:
            found = self._new_fit(dims)
            if len(self.fits) >= _MOST_FITS:
                self.fits.clear()
            return self.fits.setdefault(key, found)
        return self.fits.get(key)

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
