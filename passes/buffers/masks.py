"""Finding the masks `iota < n` in a fused graph, and what they leave past n."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import CALLS, Computation, Instruction, walk
from ...ir.core.regions import SortKey
from ...ir.core.registry import Op
from ...ir.ops.sorting import last_in_order, worst_for_topk
from ...ir.program.program import Program
from ...ir.types.convert import convert, widen
from ...ir.types.dtypes import KIND, S32, S64, DType, integer_range
from ...ir.values.literal import values_of
from .fixed_state import unchanged_leaves

_DEEPEST = 12  # ops that are looked through
_KEEPS_AXES = (ops.broadcast, ops.bitcast, ops.copy, ops.slice_)
_FLIPPED = {"GT": "LT", "GE": "LE"}


class Prefix(NamedTuple):
    """The first `factor * size + offset` positions along an axis."""

    size: Instruction  # a scalar integer that has a buffer
    factor: int = 1
    offset: int = 0


def longer(a: Prefix | None, b: Prefix | None) -> Prefix | None:
    """One that covers both. None stands for all of an axis."""
    return Prefix(a.size, max(a.factor, b.factor), max(a.offset, b.offset)) if a and b and a.size is b.size else None


def has_masks(program: Program) -> bool:
    everything = walk(program.entry, CALLS)
    if not any(x.op is ops.iota for x in everything):
        return False
    masks = Masks(program)
    return any(x.op is ops.select and masks.prefixes(x.operands[0]) for x in everything)


class Masks:
    def __init__(self, program: Program, sees_fillers: bool = True) -> None:
        self._sees_fillers = sees_fillers
        self._callers = {region: x for x in walk(program.entry, CALLS) if x.has(CALLS) for region in x.regions}
        self._positions = {x: at for region in program.entry.array_regions() for at, x in enumerate(region)}
        self._fixed: dict[Computation, set[int]] = {}
        self._sizes = {x for at, x in enumerate(program.entry.parameters) if at in program.size_parameters}

    def is_known(self, prefix: Prefix, step: Instruction) -> bool:
        """Whether its size has been computed when this step runs, and stays in its buffer all the while."""
        size = prefix.size
        if size in self._sizes:
            return True
        return size.parent is step.parent and self._positions[size] < self._positions[step]

    def is_parameter(self, prefix: Prefix) -> bool:
        return prefix.size in self._sizes

    def sizes_in(self, computation: Computation) -> dict[Instruction, Instruction]:
        """For each size parameter that it has: the parameter itself, or the element of its state that holds it."""
        scalars = (x for x in reversed(computation) if not x.shape.is_tuple and not x.shape.dims)
        return {size: x for x in scalars if (size := self._source(x)) in self._sizes}

    def _source(self, x: Instruction, enters_fusions: bool = True) -> Instruction:
        """What really gives a value: beyond the edges of fusions, and outside a loop or a branch that is handed it."""
        while True:
            whole = x.operands[0] if x.op is ops.get_tuple_element else x
            caller = self._callers.get(whole.parent) if whole.op is ops.parameter and whole.parent else None
            if caller and caller.op is ops.fusion:
                x = caller.operands[whole.attrs["number"]]
            elif whole.op is ops.fusion and enters_fusions:
                root = whole.regions[0].root
                x = root if whole is x else root.operands[x.attrs["index"]]
            elif caller and whole is not x and (given := self._handed(caller, whole, x.attrs["index"])):
                outer = self._source(given)
                if not (outer.shape.dims or outer.op is ops.constant or self._affine(outer)):
                    return x  # which has a buffer here
                x = outer
            else:
                return x

    def _handed(self, caller: Instruction, parameter: Instruction, index: int) -> Instruction | None:
        given = next(operands[0] for region, operands in caller.calls() if region is parameter.parent)
        if given.op is not ops.tuple_ or any(y.shape.is_tuple for y in given.operands):
            return None
        if caller.op is ops.while_:
            body = caller.regions[1]
            if body not in self._fixed:
                self._fixed[body] = unchanged_leaves(body)
            return given.operands[index] if index in self._fixed[body] else None
        return given.operands[index]

    def _behind_views(self, x: Instruction, axis: int | None) -> tuple[Instruction, int | None]:
        """The value that it shows, and that value's axis for this one. None if it does not change along it."""
        for _ in range(_DEEPEST):
            x = self._source(x)
            if x.op is ops.dynamic_slice and axis is not None and x.shape.dims[axis] == x.operands[0].shape.dims[axis]:
                x = x.operands[0]
                continue
            if x.op not in _KEEPS_AXES or x.shape.dtype != x.operands[0].shape.dtype:
                break
            index_map = x.index_maps()[0]
            is_lost = axis is not None and axis not in index_map.along and x.op is not ops.broadcast
            if is_lost or index_map.is_shifted:
                break
            axis = index_map.along.index(axis) if axis is not None and axis in index_map.along else None
            x = x.operands[0]
        return self._source(x), axis

    def _element(self, x: Instruction) -> np.ndarray | None:
        """The one that fills it."""
        x, _ = self._behind_views(x, None)
        is_number = x.op is ops.constant and x.shape.size == 1 and KIND[x.shape.dtype] in "biuf"
        return values_of(x.attrs["value"]) if is_number else None

    def _number(self, x: Instruction) -> Any:
        return None if (element := self._element(x)) is None else widen(element).item()

    def _affine(self, x: Instruction, depth: int = _DEEPEST) -> Prefix | None:
        """A scalar in terms of a size that varies. Those are far too small to overflow."""
        x = self._source(x)
        if x in self._sizes:
            return Prefix(x)
        if not depth or x.op not in (ops.add, ops.subtract, ops.multiply):
            return None
        for first, second in (x.operands, x.operands[::-1])[: 1 + x.op.commutative]:
            if (number := self._number(second)) is not None and (inner := self._affine(first, depth - 1)):
                if x.op is ops.multiply:
                    return Prefix(inner.size, inner.factor * number, inner.offset * number) if number > 0 else None
                return inner._replace(offset=inner.offset + (number if x.op is ops.add else -number))
        left, right = (self._affine(y, depth // 2) for y in x.operands)
        is_sum = left and right and left.size is right.size and x.op is ops.add
        return (
            Prefix(left.size, left.factor + right.factor, left.offset + right.offset)
            if left and right and is_sum
            else None
        )

    def _bound(self, x: Instruction) -> Prefix | None:
        for _ in range(_DEEPEST):
            if (inside := self._source(x)).op is not ops.broadcast:
                break
            x = inside.operands[0]
        if x.shape.dims or x.shape.dtype not in (S32, S64):
            return None
        stored = self._source(x, enters_fusions=False)
        is_stored = stored in self._positions and stored.op is not ops.constant
        return self._affine(x) or (Prefix(stored) if is_stored else None)

    def at_most(self, x: Instruction, depth: int = 3) -> Prefix | None:
        """A number that is not negative, and that none of these integers passes."""
        for _ in range(_DEEPEST):
            x = self._source(x)
            widens = x.op is ops.convert and (x.operands[0].shape.dtype, x.shape.dtype) == (S32, S64)
            if not (widens or (x.op in _KEEPS_AXES and x.shape.dtype == x.operands[0].shape.dtype)):
                break
            x = x.operands[0]
        if x.op is ops.minimum and depth:
            return self.at_most(x.operands[1], depth - 1) or self.at_most(x.operands[0], depth - 1)
        found = self._affine(x) if x.shape.dims == () else None
        return found and found._replace(offset=max(found.offset, 0))

    def prefixes(self, mask: Instruction) -> dict[int, Prefix]:
        """By axis: it is false from there on."""
        found = {axis: self._false_from(mask, axis) for axis in range(mask.shape.rank)}
        return {axis: prefix for axis, prefix in found.items() if prefix}

    def _false_from(self, mask: Instruction, along: int, depth: int = 3) -> Prefix | None:
        x, axis = self._behind_views(mask, along)
        if axis is not None and x.op is ops.and_ and depth:
            return self._false_from(x.operands[0], axis, depth - 1) or self._false_from(x.operands[1], axis, depth - 1)
        if axis is None or x.op is not ops.compare or x.attrs["direction"] in ("EQ", "NE"):
            return None
        direction = x.attrs["direction"]
        counts, bound = x.operands[::-1] if direction in _FLIPPED else x.operands
        iota, axis = self._behind_views(counts, axis)
        if iota.op is not ops.iota or axis != iota.attrs["iota_dimension"] or not (prefix := self._bound(bound)):
            return None
        return prefix._replace(offset=prefix.offset + (_FLIPPED.get(direction, direction) == "LE"))

    def neutral_from(
        self, x: Instruction, along: int, op: Op | None, first: Instruction | None = None
    ) -> Prefix | None:
        """Where it begins to hold only what changes nothing in a reduction by `op` that starts from `first`."""
        start = first and self._number(first)
        return self._filled_from(x, along, lambda filler: _is_neutral(widen(filler).item(), op, filler.dtype, start))

    def negative_from(self, x: Instruction, along: int) -> Prefix | None:
        return self._filled_from(x, along, lambda filler: widen(filler).item() < 0)

    def last_from(self, sort: Instruction, along: int, key: SortKey) -> Prefix | None:
        """Where a sort's key begins to hold only what comes last."""
        if key.operand is None:
            return None
        x = sort.operands[key.operand]
        last = widen(convert(last_in_order(key, x.shape.dtype), x.shape.dtype))
        return self._filled_from(x, along, lambda filler: np.array_equal(widen(filler).item(), last, last != last))

    def worst_from(self, topk: Instruction) -> Prefix | None:
        (x,) = topk.operands
        if (worst := worst_for_topk(x.shape.dtype, topk.attrs["largest"])) is None:
            return None
        return self._filled_from(x, x.shape.rank - 1, lambda filler: filler.tobytes() == worst.tobytes())

    def _filled_from(
        self, x: Instruction, along: int, accepts: Callable[[np.ndarray], bool], depth: int = _DEEPEST
    ) -> Prefix | None:
        axis: int | None = along
        for _ in range(depth * self._sees_fillers):
            x, axis = self._behind_views(x, axis)
            if axis is not None and x.op in (ops.multiply, ops.convert) and KIND[x.shape.dtype] in "iuf":
                first, *others = (self._filled_from(y, axis, _is_plain_zero, depth // 2) for y in x.operands)
                zero = np.zeros((), x.shape.dtype)
                return first if all(y == first for y in others) and _is_plain_zero(zero) and accepts(zero) else None
            if axis is None or x.op is not ops.select or not x.operands[0].shape.dims:
                return None
            if (filler := self._element(x.operands[2])) is None or not accepts(filler):
                return None
            if prefix := self._false_from(x.operands[0], axis):
                return prefix
            x = x.operands[1]
        return None


def _is_plain_zero(filler: np.ndarray) -> bool:
    return widen(filler).item() == 0 and not any(filler.tobytes())


def _is_neutral(filler: Any, op: Op | None, dtype: DType, first: Any) -> bool:
    """A sum that starts from -0 and takes only -0 would show a filler of +0."""
    if op is ops.add:
        keeps_sign = math.copysign(1, filler) < 0 or first is None or first != 0 or math.copysign(1, first) > 0
        return filler == 0 and keeps_sign
    if op in (ops.multiply, ops.xor):
        return filler == (op is ops.multiply)
    lowest, highest = {"f": (-math.inf, math.inf), "b": (0, 1)}.get(KIND[dtype]) or integer_range(dtype)
    extreme = {ops.maximum: lowest, ops.minimum: highest, ops.or_: 0, ops.and_: -1 if KIND[dtype] == "i" else highest}
    return filler == extreme.get(op)  # pyright: ignore[reportArgumentType]
