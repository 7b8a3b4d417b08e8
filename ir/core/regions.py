"""What a reducer or a comparator is recognized as.

A body that only compares its parameters and picks among them depends on nothing but how they are ordered. So we
tabulate it over every ordering, and recognize it by what it does, however it is spelled.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..types.convert import convert, total_order_key, widen
from ..types.dtypes import BITS, KIND, PRED, integer_range
from ..values.literal import values_of
from .graph import Computation, Instruction, backward_slice
from .interpreter import evaluate_mapped
from .registry import Attrs, Op, apply

_LOGIC = frozenset({"and", "or", "xor", "not", "select", "compare", "constant"})
_MAX_KEYS = 8  # the table has 3 ** keys rows


def single_op(region: Computation) -> Op | None:
    """The elementwise op that is all that a body of two parameters does, as `op(first, second)`."""
    root = region.root
    parameters = region.parameters
    if len(parameters) != 2 or not root.op.elementwise or root.attrs:
        return None
    swaps = root.op.commutative or (root.op.name in ("maximum", "minimum") and KIND[root.shape.dtype] != "c")
    return root.op if root.operands == parameters or (swaps and root.operands == parameters[::-1]) else None


def overwrites(region: Computation) -> bool:
    """Whether a scatter's body just gives the updates."""
    root = region.root
    parameters = region.parameters
    return (root.operands if root.op.name == "tuple" else [root]) == parameters[len(parameters) // 2 :]


def scalar_constant(instruction: Instruction) -> np.ndarray | None:
    if instruction.op.name != "constant" or instruction.shape.dims != ():
        return None
    return values_of(instruction.attrs["value"])


def cumulative(dims: Sequence[int], window: Attrs) -> tuple[int, bool] | None:
    """The axis, and whether it runs backwards, if a reduce-window's windows are the prefixes of one axis."""
    axes = [axis for axis, size in enumerate(window["window_size"]) if size != 1]
    if len(axes) != 1 or {*window["window_stride"], *window["lhs_dilate"], *window["rhs_dilate"]} != {1}:
        return None
    (axis,) = axes
    none = (0,) * len(dims)
    full = tuple(size - 1 for size in window["window_size"])
    padding = window["pad_low"], window["pad_high"]
    if window["window_size"][axis] != dims[axis] or padding not in ((full, none), (none, full)):
        return None
    return axis, padding == (none, full)


def _tabulate(region: Computation, known: dict[Instruction, Any]) -> dict[Instruction, Any]:
    """Extend sample values through the body's comparisons, selections and logic, as far as they go."""
    for inner in region:
        name = inner.op.name
        if inner in known or name not in _LOGIC or not all(x in known for x in inner.operands):
            continue
        if inner.shape.dims == () and (name == "select" or inner.shape.dtype == PRED):
            known[inner] = apply(inner.op, [known[x] for x in inner.operands], inner.attrs)
    return known


# Every ordering of two values, NaNs included, against every ordering of two indices. Ties are told apart by their sign.
_PAIRS = [(1, 2), (2, 1), (0.0, -0.0), (np.nan, 1), (1, np.nan), (np.nan, -np.nan)]
_ORDERINGS = np.array([(a, i, b, j) for a, b in _PAIRS for i, j in ((3, 4), (4, 3), (3, 3))]).T


def arg_extremum(region: Computation) -> str | None:
    """Which of "argmax" and "argmin" a body on (value, index) pairs is, as JAX writes them.

    That keeps the first NaN. Among equal values it keeps the lowest index, but the last value.
    """
    root = region.root
    parameters = region.parameters
    if len(parameters) != 4 or root.op.name != "tuple":
        return None
    kind, index_kind = (KIND[parameter.shape.dtype] for parameter in parameters[:2])
    if kind not in "biuf" or index_kind not in "iu" or not _keeps_apart(region, parameters[::2], parameters[1::2]):
        return None
    a, i, b, j = table = _ORDERINGS if kind == "f" else _ORDERINGS[:, :9]
    known = _tabulate(region, dict(zip(parameters, table)))
    for name, beats in (("argmax", a > b), ("argmin", a < b)):
        first = beats | (a != a)
        wanted = np.where(first, a, b), np.where(first | ((a == b) & (i < j)), i, j)
        if all(x in known and known[x].tobytes() == y.tobytes() for x, y in zip(root.operands, wanted)):
            return name
    return None


def _keeps_apart(region: Computation, *groups: Sequence[Instruction]) -> bool:
    """Whether each comparison is a plain one within a group, each selection too, and logic touches no group."""
    for inner in region:
        data = inner.operands[1:] if inner.op.name == "select" else inner.operands
        if inner.op.name in ("compare", "select"):
            if inner.attrs.get("total_order") or not any(set(data) <= set(group) for group in groups):
                return False
        elif inner is not region.root and any(x in group for x in data for group in groups):
            return False
        if inner.op.name == "select" and inner.operands[0] in region.parameters:
            return False
    return True


def arg_reduction(reduce: Instruction) -> str | None:
    """Which of NumPy's "argmax" and "argmin" of its first operand a reduce's second result is.

    Its other operands are then an iota and constants, which need not be computed.
    """
    if reduce.op.name != "reduce" or len(reduce.operands) != 4 or len(reduce.attrs["dimensions"]) != 1:
        return None
    x, indices, worst, start = reduce.operands
    (axis,) = reduce.attrs["dimensions"]
    name = arg_extremum(reduce.attrs["to_apply"])
    size = x.shape.dims[axis]
    init = scalar_constant(worst)
    first = scalar_constant(start)
    if not name or not size or init is None or first is None or iota_axis(indices) != axis:
        return None
    if size - 1 > integer_range(indices.shape.dtype)[1] or widen(first) != 0:
        return None
    limit = convert(-np.inf if name == "argmax" else np.inf, init.dtype) if init.dtype != PRED else name == "argmin"
    return name if widen(init) == widen(limit) else None


def iota_axis(value: Instruction) -> int | None:
    """The axis that a value counts along, perhaps as a broadcast of an iota."""
    if value.op.name == "broadcast" and value.operands[0].op.name == "iota":
        return value.axis_maps()[0][value.operands[0].attrs["iota_dimension"]]
    return value.attrs["iota_dimension"] if value.op.name == "iota" else None


class SortKey(NamedTuple):
    """One thing that a comparator orders by."""

    function: Computation  # takes the comparator's parameters, and reads one side's alone
    descending: bool
    total_order: bool  # floats that are compared without it order nothing once one is NaN
    operand: int | None  # set if the order is np.sort's on that operand: -0 ties with +0, and NaNs tie, last


def sort_keys(region: Computation) -> list[SortKey] | None:
    """The keys, most significant first, if a comparator orders the two sides by them, strictly."""
    comparisons = _mirrored_comparisons(region)
    keys = list(dict.fromkeys(key for key, _, _ in comparisons.values()))
    if not 0 < len(keys) <= _MAX_KEYS:
        return None
    relations = dict(zip(keys, np.array(list(itertools.product((-1, 0, 1), repeat=len(keys)))).T))
    zero = np.zeros((), int)
    known = {
        inner: apply(inner.op, [relations[key] * sign, zero], {**inner.attrs, "total_order": False})
        for inner, (key, sign, _) in comparisons.items()
    }
    less = _tabulate(region, known).get(region.root)
    if less is None:
        return None
    found: list[SortKey] = []
    tied = np.ones(3 ** len(keys), bool)
    while (less & tied).any():
        for key, sign in itertools.product(keys, (1, -1)):
            before, after = (tied & (relations[key] == side) for side in (-sign, sign))
            if before.any() and (less | ~before).all() and not (less & after).any():
                value = next(value for other, _, value in comparisons.values() if other == key)
                found.append(_sort_key(region, value, sign < 0, total_order=key[1]))
                tied &= relations[key] == 0
                break
        else:
            return None
    return found or None


def _mirrored_comparisons(region: Computation) -> dict[Instruction, tuple[tuple[int, bool], int, Instruction]]:
    """Each comparison of f(left) with f(right): which f in which order, -1 if the right comes first, and f(left)."""
    numbers: dict[Any, int] = {}  # value numbering that is blind to the side
    number: dict[Instruction, int] = {}
    sides: dict[Instruction, set[int]] = {}
    found = {}
    for inner in region:
        if inner.op.name == "parameter":
            operand, side = divmod(inner.attrs["number"], 2)
            key = operand
            sides[inner] = {side}
        else:
            attrs = inner if inner.has_effects else tuple(inner.attrs.items())
            key = inner.op, attrs, *map(number.get, inner.operands)
            sides[inner] = set().union(*(sides[x] for x in inner.operands))
        number[inner] = numbers.setdefault(key, len(numbers))
        if inner.op.name == "compare" and inner.shape.dims == () and KIND[inner.operands[0].shape.dtype] != "c":
            for sign in (1, -1):
                left, right = inner.operands[::sign]
                if number[left] == number[right] and (sides[left], sides[right]) == ({0}, {1}):
                    found[inner] = (number[left], inner.attrs["total_order"]), sign, left
    return found


def _sort_key(region: Computation, value: Instruction, descending: bool, total_order: bool) -> SortKey:
    if (source := _float_behind(value)) is not None:
        value = source
        total_order = True
    function = Computation()
    needed = backward_slice([value])
    copies: dict[Instruction, Instruction] = {}
    function.copy_in([*region.parameters, *needed], copies)
    function.parameters = [copies[x] for x in region.parameters]
    function.root = copies[value]
    read = [number for number, parameter in enumerate(region.parameters) if parameter in needed]
    if KIND[value.shape.dtype] == "f":
        natural = total_order and len(read) == 1 and _canonicalizes(function, region.parameters[read[0]])
    else:
        natural = value.op.name == "parameter"
    return SortKey(function, descending, total_order, read[0] // 2 if natural else None)


def _float_behind(key: Instruction) -> Instruction | None:
    """x, if the key is XLA's integer for the total order of x: `bits < 0 ? bits ^ largest : bits`."""
    if key.op.name != "select" or KIND[key.shape.dtype] != "i":
        return None
    test, flipped, bits = key.operands
    if (test.op.name, flipped.op.name) != ("compare", "xor") or bits.op.name not in ("bitcast", "bitcast-convert"):
        return None
    x = bits.operands[0]
    masks = [scalar_constant(other) for other in flipped.operands if other is not bits]
    negative = test.attrs["direction"] == "LT" and test.operands[0] is bits and scalar_constant(test.operands[1]) == 0
    signed_float = KIND[x.shape.dtype] == "f" and BITS[x.shape.dtype] >= 16 and x.shape.dims == ()
    return x if negative and signed_float and masks == [integer_range(key.shape.dtype)[1]] else None


def _canonicalizes(function: Computation, parameter: Instruction) -> bool:
    """Whether a function of one float gives it back, but one zero for both and one positive NaN for all."""
    dtype = parameter.shape.dtype
    if KIND[dtype] != "f" or BITS[dtype] < 16:
        return False
    for inner in function:  # with these alone, all numbers of one sign fare alike, and so do all NaNs
        constant = scalar_constant(inner)
        if inner.op.name == "parameter" or (constant is not None and not abs(widen(constant)) > 0):
            continue
        if inner.op.name not in _LOGIC - {"constant"} or inner.attrs.get("total_order"):
            return False
    probes = np.array([-1, 1, 0.0, -0.0, np.nan, -np.nan]).astype(dtype)
    (keys,) = evaluate_mapped(function, [probes] * len(function.parameters))
    _, one, zero, other_zero, nan, other_nan = total_order_key(keys)
    return widen(keys[:3]).tolist() == [-1, 1, 0] and zero == other_zero and one < nan == other_nan
