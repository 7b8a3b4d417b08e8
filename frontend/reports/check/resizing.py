"""The same program on shorter axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, Computation, Instruction, walk
from ....ir.program.trace import add_parameter, emit
from ....ir.types.shape import Shape
from ....ir.types.tuples import leaves_of, nest
from ....ir.values.literal import borrow, values_of
from ....passes.partitioning.factors import factors_of, sized_attributes
from .running import CallArguments

Axis = tuple[Instruction, int]


class Crop(NamedTuple):
    """Some axes of one size, and the part of them that is kept."""

    size: int
    axes: frozenset[Axis] | None  # None for all of that size, in tuples and loops too
    kept: slice = slice(None)

    def slices(self, x: Instruction, shape: Shape) -> tuple[slice, ...]:
        chosen = [n == self.size and (self.axes is None or (x, axis) in self.axes) for axis, n in enumerate(shape.dims)]
        return tuple(self.kept if is_cut else slice(None) for is_cut in chosen)

    def dims(self, x: Instruction, shape: Shape) -> tuple[int, ...]:
        return tuple(len(range(size)[part]) for size, part in zip(shape.dims, self.slices(x, shape)))

    def array(self, x: Instruction, shape: Shape, values: np.ndarray) -> np.ndarray:
        return np.array(values[(*self.slices(x, shape), ...)])


def cuts_in(computation: Computation) -> Iterator[Crop]:
    """The longest axes first, and the deepest cuts of each first."""
    groups = [Crop(x.shape.dims[axis], frozenset(axes)) for axes in _linked_axes(computation) for x, axis in axes[:1]]
    sizes = {size for x in walk(computation) for leaf in x.shape.leaves() for size in leaf.dims or () if size}
    for cut in sorted([*groups, *(Crop(size, None) for size in sizes)], key=lambda cut: -cut.size):
        size = cut.size
        half = (size + 1) // 2
        parts = [(0, 1), (0, 2), (0, half), (size - half, size), (0, size - 1), (1, size)]
        yield from (cut._replace(kept=slice(*part)) for part in dict.fromkeys(parts) if 0 < part[1] - part[0] < size)


def _linked_axes(computation: Computation) -> list[list[Axis]]:
    """The groups of axes that must change their size together."""
    arrays = [x for x in computation if not x.shape.is_tuple and x.shape.is_static]
    groups = {(x, axis): [(x, axis)] for x in arrays for axis in range(x.shape.rank)}
    for a, b in (link for x in arrays for link in _links(x)):
        if a[0].shape.dims[a[1]] == b[0].shape.dims[b[1]] and groups[a] is not groups[b]:
            smaller, larger = sorted((groups[a], groups[b]), key=len)
            larger += smaller
            groups.update(dict.fromkeys(smaller, larger))
    return list({id(group): group for group in groups.values()}.values())


def _links(x: Instruction) -> Iterator[tuple[Axis, Axis]]:
    arrays = [*x.operands, x]
    for factor in factors_of(x):
        yield from itertools.pairwise((arrays[array], axis) for array, axis in factor.places)


def cut_arguments(computation: Computation, arguments: CallArguments, cut: Crop) -> CallArguments:
    return tuple(
        nest(x.shape, (cut.array(x, shape, leaf) for shape, leaf in zip(x.shape.leaves(), leaves_of(argument))))
        for x, argument in zip(computation.parameters, arguments)
    )


def resized(computation: Computation, cut: Crop) -> Computation:
    """It raises an `Error` if the shorter axes do not fit together."""
    twin = Computation(computation.name)
    twins = {}
    for x in computation.parameters:
        shape = x.shape.map_leaves(lambda leaf, x=x: Shape(leaf.dtype, cut.dims(x, leaf), leaf.layout))
        twins[x] = add_parameter(twin, shape, x.location)
    for x in computation:
        if x not in twins:
            operands = [twins[operand] for operand in x.operands]
            twins[x] = emit(twin, x.op, operands, _attributes(x, operands, cut), x.location)
        twins[x].name = x.name
    twin.root = twins[computation.root]
    return twin


def _attributes(x: Instruction, operands: Sequence[Instruction], cut: Crop) -> dict[str, Any]:
    attrs = sized_attributes(x, [y.shape for y in operands], () if x.shape.is_tuple else cut.dims(x, x.shape))
    for name in x.op.region_attrs if x.has(CALLS) else ():
        regions = attrs[name]
        attrs[name] = tuple(resized(y, cut) for y in regions) if isinstance(regions, tuple) else resized(regions, cut)
    if x.op is ops.constant:
        attrs["value"] = borrow(cut.array(x, x.shape, values_of(attrs["value"])))
    if x.op is ops.reshape:
        attrs["dims"] = _holding(operands[0].shape.size, attrs["dims"])
    return attrs


def _holding(count: int, dims: tuple[int, ...]) -> tuple[int, ...]:
    """These sizes, divided from the first on until they hold so many elements, where they can."""
    fitted = []
    excess = math.prod(dims) // max(count, 1)
    for size in dims:
        divisor = math.gcd(size, excess) or 1
        fitted.append(size // divisor)
        excess //= divisor
    return tuple(fitted)
