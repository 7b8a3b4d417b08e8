"""Ops that wait in a graph until their operands' sizes are known, and then expand into others.

HLO's elementwise ops infer through unknown sizes by themselves, so a few ops at NumPy's level carry all of `mnp`. Each
function here is an op's shape rule. Its expansion is written with `lax`, so the frontend implements that.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..core.registry import Op, define
from ..signatures.arguments import axes_of, axis_of, one_of, replaced
from ..support.errors import BadIndex, require
from ..support.hooks import Hook
from ..types.dtypes import KIND, S64
from ..types.shape import Dim, Ints, Shape, array_shape
from .elementwise import add, and_, maximum, minimum, multiply, or_

COMBINERS = {op.name: op for op in (add, multiply, maximum, minimum, and_, or_)}
SPECIAL_ARITIES = {
    **dict.fromkeys(("bessel_i0e", "bessel_i1e", "digamma", "erf_inv", "erfc", "lgamma"), 1),
    **dict.fromkeys(("igamma", "igammac", "nextafter", "polygamma", "zeta"), 2),
    "betainc": 3,
}
_AXES = "axes: list(int)", "every: bool", "keepdims: bool"
_INDEX = "index: list(string)", "mode: string", "wrap: bool"
_WORDS = "None", "...", "True", "False"  # those that use up no axis of their own
_PICK = re.compile(r"array|(mask |-)?\d{1,99}|((-?\d{1,99})?:){2}(-?[1-9]\d{0,99})?", re.ASCII)

import_stablehlo = Hook()  # (code, the arguments' shapes) -> the program's graph


def _deferred(name: str, form: str, *attrs: str, target: str = "") -> Callable[[Callable[..., Shape]], Op]:
    """Define an op by its shape rule. One with no `target` of its own is called `mnp-<name>`."""
    if not target:
        name, target = f"mnp-{name}", f"mnp.{name}"
    return lambda rule: define(name, form, *attrs, expands=True, shape=rule, target=target, doc=rule.__doc__)(Hook())


@_deferred("stablehlo-call", "arguments: Ts -> y", "code: string", "result: shape", target="minormajor.stablehlo")
def stablehlo_call(*arguments: Shape, code: str, result: Shape) -> Shape:
    """A StableHLO program that computes with its arguments' sizes. It is imported once they are known."""
    return import_stablehlo(code, arguments).root.shape if all(shape.is_static for shape in arguments) else result


@functools.lru_cache(maxsize=4096)
def broadcast_dims(*operands: tuple[Dim, ...] | None) -> Any:
    """NumPy's broadcasting of sizes that may be unknown. An unknown size is 1 or agrees with the others."""
    ranked = [dims for dims in operands if dims is not None]
    result = []
    for axis in range(-max(map(len, ranked), default=0), 0):
        sizes = {dims[axis] for dims in ranked if -axis <= len(dims)} - {1}
        known = sizes - {None}
        require(len(known) <= 1, "the shapes {} do not broadcast together", " and ".join(map(str, ranked)))
        if known:
            result.append(known.pop())
        else:
            result.append(None if sizes else 1)
    return tuple(result) if len(ranked) == len(operands) else None


@_deferred("broadcast", "x: T, others: Ts -> y: T")
def broadcast(x: Shape, *others: Shape) -> Shape:
    """`x` with the shape that it and the others broadcast to."""
    return x.with_dims(broadcast_dims(x.dims, *(other.dims for other in others)))


@_deferred("broadcast-to", "x: T -> y: T", "sizes: list(int)")
def broadcast_to(x: Shape, *, sizes: Ints) -> Shape:
    """A broadcast that aligns the last axes."""
    tail = zip(reversed(x.dims or ()), reversed(sizes))
    fits = (x.rank or 0) <= len(sizes) and all(old in (None, 1, new) for old, new in tail)
    require(fits, "{} does not broadcast to the shape {}", x, sizes)
    return x.with_dims(sizes)


@_deferred("expand-dims", "x: T -> y: T", "axes: list(int)")
def expand_dims(x: Shape, *, axes: Ints) -> Shape:
    """`x` with new axes of size 1."""
    if x.dims is None:
        return x
    rank = x.rank + len(axes)
    sizes = iter(x.dims)
    new = axes_of(axes, rank)
    return x.with_dims([1 if axis in new else next(sizes) for axis in range(rank)])


@_deferred("squeeze", "x: T -> y: T", "axes: list(int)", "every: bool")
def squeeze(x: Shape, *, axes: Ints, every: bool) -> Shape:
    """`x` without some or all of its axes of size 1."""
    if x.dims is None or (every and None in x.dims):
        return x.with_dims(None)
    gone = [axis for axis, size in enumerate(x.dims) if size == 1] if every else axes_of(axes, x.rank)
    require(all(x.dims[axis] in (None, 1) for axis in gone), "cannot squeeze axes {} of {}: a size is not 1", axes, x)
    return x.with_dims(size for axis, size in enumerate(x.dims) if axis not in gone)


@_deferred("reshape", "x: T -> y: T", "sizes: list(int)")
@functools.lru_cache(maxsize=4096)
def reshape(x: Shape, *, sizes: Ints) -> Shape:
    """A reshape in which one size may be -1."""
    require(sizes.count(-1) <= 1 and min(sizes, default=0) >= -1, "{} may hold one -1, and no other negative", sizes)
    have = math.prod(size for size in x.dims or () if size is not None)
    want = math.prod(size for size in sizes if size != -1)
    exact = x.is_static or have == 0
    divides = want > 0 and (not exact or have % want == 0)
    fills = have == want if exact else want % have == 0
    require(divides if -1 in sizes else fills, "cannot reshape {} into the shape {}", x, sizes)
    inferred = have // want if exact and -1 in sizes else None
    return x.with_dims(inferred if size == -1 else size for size in sizes)


@_deferred("transpose", "x: T -> y: T")
def transpose(x: Shape) -> Shape:
    """`x` with its axes in reverse order."""
    return x.subshape(step=-1)


@_deferred("concatenate", "parts: N * T -> y: T", "axis: int")
def concatenate(*parts: Shape, axis: int) -> Shape:
    """A concatenation whose axis may count from the end."""
    require(parts, "it needs an operand")
    ranked = [part for part in parts if part.dims is not None]
    if not ranked:
        return parts[0]
    axis = axis_of(axis, ranked[0].rank)
    rest = functools.reduce(Shape.merge, (part.with_dims(replaced(part.dims, axis, None)) for part in ranked))
    sizes: list[Any] = [part.dim(axis) for part in parts]
    return rest.with_dims(replaced(rest.dims, axis, None if None in sizes else sum(sizes)))


@_deferred("stack", "parts: N * T -> y: T", "axis: int")
def stack(*parts: Shape, axis: int) -> Shape:
    """Arrays of one shape, joined along a new axis."""
    require(parts, "it needs an operand")
    each = expand_dims.shape(functools.reduce(Shape.merge, parts), axes=(axis,))
    return each if each.dims is None else each.with_dims(replaced(each.dims, axis % each.rank, len(parts)))


def for_each_axis(amounts: Sequence[int], x: Shape) -> Ints:
    """One amount stands for all axes."""
    require(len(amounts) in (1, x.rank), "there are {} pad widths for {}", len(amounts), x)
    return tuple(amounts) * (x.rank if len(amounts) == 1 else 1)


@_deferred("pad", "x: T, value: T -> y: T", "low: list(int)", "high: list(int)")
def pad(x: Shape, value: Shape, *, low: Ints, high: Ints) -> Shape:
    """Padding with a constant, where one width may stand for every axis."""
    value.with_rank(0)
    if x.dims is None:
        return x if len(low) == 1 else x.with_rank(len(low))
    edges = zip(x.dims, for_each_axis(low, x), for_each_axis(high, x))
    return x.with_dims(None if size is None else before + size + after for size, before, after in edges)


@_deferred("matmul", "a: A, b: B -> y", "result_type: type")
def matmul(a: Shape, b: Shape, *, result_type: Any) -> Shape:
    """NumPy's matmul. Batch axes that only one operand has are free axes of the dot, so nothing is broadcast."""
    require(a.rank != 0 and b.rank != 0, "matmul takes no scalar, but got {} and {}", a, b)
    inner = a.dim(-1), b.dim(0 if b.rank == 1 else -2)
    require(None in inner or inner[0] == inner[1], "matmul of {} and {}: the contracted sizes differ", a, b)
    if a.dims is None or b.dims is None:
        return array_shape(result_type, None)
    columns = b.dims[-1:] if b.rank > 1 else ()
    return array_shape(result_type, broadcast_dims(a.dims[:-2], b.dims[:-2]) + a.dims[-2:-1] + columns)


def reduced(x: Shape, *, axes: Ints, every: bool, keepdims: bool) -> Shape:
    if x.dims is None:
        return x.with_dims(() if every and not keepdims else None)
    gone = axes_of(None if every else axes, x.rank)
    return x.with_dims(1 if axis in gone else size for axis, size in enumerate(x.dims) if keepdims or axis not in gone)


@_deferred("reduce", "x: T -> y: T", "by: string", "needs_element: bool", *_AXES)
def reduce(x: Shape, *, by: str, needs_element: bool, **over: Any) -> Shape:
    """A reduction by one op, over axes that may count from the end."""
    one_of(by, COMBINERS, "a reduction's op")
    return reduced(x, **over)


@_deferred("count", "x: T -> y", "axes: list(int)", "every: bool")
def count(x: Shape, **_: Any) -> Shape:
    """How many elements a reduction over these axes combines."""
    return array_shape(S64)


@_deferred("argmax", "x: T -> y", "largest: bool", *_AXES)
def argmax(x: Shape, *, largest: bool, **over: Any) -> Shape:
    """The first position of the largest or the smallest element, along an axis or in the flat array."""
    return reduced(x, **over).with_dtype(S64)


@_deferred("accumulate", "x: T -> y: T", "by: string", "axis: int")
def accumulate(x: Shape, *, by: str, axis: int) -> Shape:
    """Every prefix along an axis, combined by one op."""
    x.dim(axis)  # refuses an axis that `x` lacks
    return x


@_deferred("sort", "x: T -> y", "axis: int", "descending: bool", "positions: bool")
def sort(x: Shape, *, axis: int, positions: bool, **_: Any) -> Shape:
    """A stable sort along an axis, or the positions that its elements come from."""
    x.dim(axis)  # refuses an axis that `x` lacks
    return x.with_dtype(S64 if positions else x.dtype)


@_deferred("special", "operands: N * T -> y: T", "function: string")
def special(*operands: Shape, function: str) -> Shape:
    """The special function that `jax.lax` knows by this name."""
    count = len(operands)
    require(SPECIAL_ARITIES.get(function) == count, "there is no function {!r} of {} operands", function, count)
    require(KIND[operands[0].dtype] == "f", "{} is not defined on {}", function, operands[0])
    return functools.reduce(Shape.merge, operands)


class NumpyIndex:
    """What an index does to an array of these sizes, some of which may be unknown."""

    def __init__(self, dims: tuple[Any, ...], words: Sequence[str], arrays: Sequence[Any]) -> None:
        """`arrays` are tracers, or only their shapes."""
        used = sum(word not in _WORDS for word in words)
        if used > len(dims) or words.count("...") > 1:
            raise BadIndex(f"too many indices for an array of shape {dims}: [{', '.join(words)}]")
        self.picks: list[Any] = []  # for each axis: a range, an int or an array
        self.dims: Any = []  # of the result
        remaining = iter(arrays)
        advanced = []  # the shape of each index that is no slice
        places = []  # and where it stands: among the words, the result's axes, and the sliced axes
        for place, word in enumerate(words if "..." in words else (*words, "...")):
            if word == "None":
                self.dims.append(1)
            elif word == "...":
                for size in dims[len(self.picks) :][: len(dims) - used]:
                    self._slice(slice(None), size)
            elif ":" in word:
                self._slice(slice(*(int(n) if n else None for n in word.split(":"))), dims[len(self.picks)])
            else:
                sliced = sum(isinstance(pick, range | slice) for pick in self.picks)
                places.append((place, len(self.dims), sliced))
                advanced.append((int(word == "True"),) if word in _WORDS else self._pick(word, remaining, dims))
        # The axes of the index arrays take their place if they stand together, and else come first.
        self.batch = broadcast_dims(*advanced)
        together = places and places[-1][0] - places[0][0] == len(places) - 1
        _, start, self.batch_start = places[0] if together else (0, 0, 0)
        self.dims = None if self.batch is None else (*self.dims[:start], *self.batch, *self.dims[start:])

    def _slice(self, part: slice, size: int | None) -> None:
        self.picks.append(part if size is None else range(size)[part])
        self.dims.append(None if size is None else len(self.picks[-1]))

    def _pick(self, word: str, arrays: Any, dims: tuple[Any, ...]) -> Any:
        size = dims[len(self.picks)]
        if word.startswith("mask") and size not in (None, int(word[5:])):
            raise BadIndex(f"a mask of size {word[5:]} does not fit axis {len(self.picks)} of the shape {dims}")
        pick = next(arrays) if word.startswith(("array", "mask")) else int(word)
        self.picks.append(pick)
        if isinstance(pick, int):
            return ()
        return pick.dims if isinstance(pick, Shape) else pick.shape


@_deferred("index", "x: T, fill: T, arrays: Ts -> y: T", *_INDEX)
def index(x: Shape, _: Shape, *arrays: Shape, index: Sequence[str], **__: Any) -> Shape:
    """NumPy's indexing. In the mode "fill", what is out of bounds gives `fill`."""
    require(all(word in _WORDS or _PICK.fullmatch(word) for word in index), "{} is no index", index)
    require(sum(word.startswith(("array", "mask")) for word in index) == len(arrays), "the index needs other operands")
    return x if x.dims is None else x.with_dims(NumpyIndex(x.dims, index, arrays).dims)


@_deferred("update", "x: T, values: T, arrays: Ts -> y: T", *_INDEX, "by: string")
def update(x: Shape, values: Shape, *arrays: Shape, **attrs: Any) -> Shape:
    """`x.at[index]`, set to `values` or combined with them. In the mode "fill", what is out of bounds is dropped."""
    index.shape(x, values, *arrays, **attrs)
    return x
