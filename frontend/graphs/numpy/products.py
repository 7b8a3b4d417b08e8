"""Matrix and tensor products. Each pair of operands becomes one `dot`."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any

from ....ir import ops
from ....ir.ops import deferred
from ....ir.program.trace import Value, type_of
from ....ir.signatures.arguments import axes_of, refuse_out
from ....ir.support.errors import require
from ....ir.types.dtypes import DType, as_dtype
from .. import lax
from ..arrays.dispatch import numpy_level, polymorphic, public
from ..arrays.promotion import common_type, convert, operand, permuted, promote, reshaped
from ..lax.products import factors
from ..lax.reductions import reduce_with
from .creation import diagonal
from .elementwise import conj
from .shaping import moveaxis, ravel, stack

Labels = list[str | int]  # a letter for each axis, or for one under the ellipsis its place from the end
Indexed = tuple[Value, Labels]


@numpy_level(deferred.matmul)
def _matmul(a: Value, b: Value, *, result_type: DType) -> Value:
    deferred.matmul.shape(type_of(a), type_of(b), result_type=result_type)
    if b.ndim <= 2:
        return lax.dot_general(a, b, (((a.ndim - 1,), (0,)), ((), ())), None, result_type)
    left: Labels = [*range(2 - a.ndim, 0), *"ij"[-a.ndim :]]
    right: Labels = [*range(2 - b.ndim, 0), *"jk"]
    return _contract([(a, left), (b, right)], [*range(2 - max(a.ndim, b.ndim), 0), *left[-2:-1], "k"], result_type)


@polymorphic
def matmul(a: Any, b: Any, *, precision: Any = None, preferred_element_type: Any = None) -> Value:
    a, b, dtype = factors(a, b, preferred_element_type)
    return _matmul(a, b, result_type=dtype)


@polymorphic
def tensordot(a: Any, b: Any, axes: Any = 2, *, precision: Any = None, preferred_element_type: Any = None) -> Value:
    a, b = operand(a), operand(b)
    left, right = axes if isinstance(axes, tuple | list) else (range(-axes, 0), range(axes))
    numbers = (axes_of(left, a.ndim), axes_of(right, b.ndim)), ((), ())
    return lax.dot_general(a, b, numbers, None, preferred_element_type)


@polymorphic
def dot(a: Any, b: Any, *, precision: Any = None, preferred_element_type: Any = None) -> Value:
    a, b = operand(a), operand(b)
    axes = 0 if 0 in (a.ndim, b.ndim) else (-1, 0 if b.ndim == 1 else -2)
    return tensordot(a, b, axes, preferred_element_type=preferred_element_type)


@polymorphic
def inner(a: Any, b: Any, *, precision: Any = None, preferred_element_type: Any = None) -> Value:
    a, b = operand(a), operand(b)
    return tensordot(a, b, 0 if 0 in (a.ndim, b.ndim) else (-1, -1), preferred_element_type=preferred_element_type)


@polymorphic
def vdot(a: Any, b: Any, *, precision: Any = None, preferred_element_type: Any = None) -> Value:
    return dot(ravel(conj(a)), ravel(b), preferred_element_type=preferred_element_type)


@public
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, precision: Any = None, preferred_element_type: Any = None) -> Value:
    a, b = moveaxis(conj(x1), axis, -1), moveaxis(x2, axis, -1)
    require(a.shape[-1] == b.shape[-1], "the contracted sizes {} and {} differ", a.shape[-1], b.shape[-1])
    return einsum("...i,...i->...", a, b, preferred_element_type=preferred_element_type)


@polymorphic
def outer(a: Any, b: Any, out: None = None) -> Value:
    refuse_out(out)
    return ravel(a)[:, None] * ravel(b)


@public
def kron(a: Any, b: Any) -> Value:
    a, b = promote(a, b)
    rank = max(a.ndim, b.ndim)
    pairs = list(zip((1,) * (rank - a.ndim) + a.shape, (1,) * (rank - b.ndim) + b.shape))
    a, b = reshaped(a, [n for m, _ in pairs for n in (m, 1)]), reshaped(b, [n for _, m in pairs for n in (1, m)])
    return reshaped(a * b, [m * n for m, n in pairs])


@public
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Value:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    sizes = {a.shape[-1], b.shape[-1]}
    require(sizes <= {2, 3}, "cross takes vectors of 2 or 3 elements, not {} and {}", a, b)
    if sizes == {2}:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a, b = (lax.pad(x, convert(0, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, 3 - x.shape[-1], 0)]) for x in (a, b))
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


@public
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None) -> Value:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


@polymorphic
def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: Any = "auto",
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Value:
    refuse_out(out)
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists((subscripts, *operands))
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    specs = inputs.split(",")
    arrays = [operand(x) for x in operands]
    require(len(specs) == len(arrays), "{!r} names {} operands, but there are {}", subscripts, len(specs), len(arrays))
    labelled = [(x, _labels(spec, x.ndim)) for x, spec in zip(arrays, specs)]
    used = [label for _, labels in labelled for label in labels]
    if not arrow:
        output = "..." + "".join(sorted(label for label in used if isinstance(label, str) and used.count(label) == 1))
    spread = len({label for label in used if isinstance(label, int)}) if "..." in output else 0
    result = _labels(output, len(output.replace("...", "")) + spread)
    valid = len(set(result)) == len(result) and set(result) <= set(used)
    require(valid, "each letter of the result {!r} must appear in an operand, and only once in the result", output)
    dtype, weak = common_type(*arrays) if preferred_element_type is None else (as_dtype(preferred_element_type), False)
    return convert(_contract(labelled, result, dtype), dtype, weak)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """Operands that alternate with lists of axis numbers, and perhaps one more list for the result."""

    def spell(numbers: Sequence[Any]) -> str:
        letters = string.ascii_uppercase + string.ascii_lowercase
        return "".join("..." if number is ... else letters[number] for number in numbers)

    output = "->" + spell(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(spell, arguments[1::2])) + output, tuple(arguments[:-1:2])


def _labels(spec: str, rank: int | None) -> Labels:
    require(re.fullmatch(r"[^\W\d]*(\.\.\.)?[^\W\d]*", spec), "{!r} must be letters and at most one '...'", spec)
    require(rank is not None, "einsum has no rule for an array of unknown rank")
    before, ellipsis, after = spec.partition("...")
    spread = (rank or 0) - len(before + after)
    require(spread >= 0 if ellipsis else spread == 0, "the subscripts {!r} do not fit an array of rank {}", spec, rank)
    return [*before, *range(-spread, 0), *after]


def _contract(labelled: list[Indexed], result: Labels, dtype: DType) -> Value:
    """Multiply pair by pair, first the one that gives the smallest array."""
    sizes: dict[str | int, Any] = {}
    for x, labels in labelled:
        for label, size in zip(labels, x.shape):
            (sizes[label],) = deferred.broadcast_dims((sizes.get(label, 1),), (size,))
    labelled = [_distinct_axes(x, labels, sizes) for x, labels in labelled]

    def needed(*without: int) -> set[str | int]:
        return set(result).union(*(labels for at, (_, labels) in enumerate(labelled) if at not in without))

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(sizes[label] or 1 for label in needed(*pair) & {*labelled[pair[0]][1], *labelled[pair[1]][1]})

    labelled = [_reduced(*operand, needed(at), dtype) for at, operand in enumerate(labelled)]
    while len(labelled) > 1:
        i, j = min(itertools.combinations(range(len(labelled)), 2), key=cost)
        labelled[i] = _product(labelled[i], labelled[j], needed(i, j), result, dtype)
        del labelled[j]
    x, labels = labelled[0]
    return permuted(x, [labels.index(label) for label in result])


def _distinct_axes(x: Value, labels: Labels, sizes: dict[str | int, Any]) -> Indexed:
    """Without the axes of size 1 that broadcast, and with the diagonal of each repeated letter."""
    while repeated := [at for at, label in enumerate(labels) if label in labels[:at]]:
        second = repeated[0]
        first = labels.index(labels[second])
        require(x.shape[first] == x.shape[second], "the axes called {!r} differ in size", labels[first])
        x = diagonal(x, 0, first, second)
        labels = [*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], labels[first]]
    stretched = [at for at, label in enumerate(labels) if x.shape[at] == 1 != sizes[label]]
    return lax.squeeze(x, stretched) if stretched else x, [n for at, n in enumerate(labels) if at not in stretched]


def _reduced(x: Value, labels: Labels, needed: set[str | int], dtype: DType) -> Indexed:
    axes = [at for at, label in enumerate(labels) if label not in needed]
    return reduce_with(ops.add, convert(x, dtype), axes) if axes else x, [label for label in labels if label in needed]


def _product(left: Indexed, right: Indexed, needed: set[str | int], result: Labels, dtype: DType) -> Indexed:
    shared = [label for label in left[1] if label in right[1]]
    batch = sorted((n for n in shared if n in needed), key=lambda n: result.index(n) if n in result else len(result))
    contracted = [label for label in shared if label not in needed]
    free = [[label for label in labels if label not in shared] for _, labels in (left, right)]
    if batch + free[1] + free[0] == result != batch + free[0] + free[1]:  # the other way round needs no transpose
        left, right, free = right, left, free[::-1]
    numbers = [[list(map(labels.index, group)) for _, labels in (left, right)] for group in (contracted, batch)]
    return lax.dot_general(left[0], right[0], numbers, None, dtype), batch + free[0] + free[1]


__all__ = ["cross", "dot", "einsum", "inner", "kron", "matmul", "outer", "tensordot", "trace", "vdot", "vecdot"]
