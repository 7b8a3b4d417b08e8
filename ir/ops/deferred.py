"""Ops that wait in a graph until their operands' sizes are known, and then expand into others.

HLO's elementwise ops infer through unknown sizes by themselves, so a few ops at NumPy's level carry all of `mnp`. Each
function here is an op's shape rule. Its expansion is written with `lax`, so the frontend implements that.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.registry import Op, define
from ..signatures.arguments import axes_of, axis_of, one_of, replaced
from ..signatures.signature import Signature
from ..support.errors import BadIndex, BadShape, require
from ..support.hooks import Hook
from ..types.bounds import is_symbolic, limits, with_bounds
from ..types.dtypes import KIND, S32, S64
from ..types.shape import Dim, Ints, Shape, array_shape
from ..types.sizes import Size, larger, smaller
from ..values.literal import Literal
from .elementwise import add, and_, convert, maximum, minimum, multiply, or_
from .movement import constant
from .rules import require_axes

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
_SHRINKS = re.compile(r"-\d+:\d+:(?!-)|\d+:-\d+:-")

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


@_deferred("jax-call", "arrays: Ts -> y", "function: string", "call: string", "result: shape", target="minormajor.jax")
def jax_call(*arrays: Shape, result: Shape, **_: Any) -> Shape:
    """A function that JAX exports only for known sizes. `call` spells its arguments, with `...` for an array."""
    return result


# It is in no registry, since only a program that is being padded holds one.
symbolic_size = Op("symbolic-size", Signature([], [], ["size: int"]), lambda *, size: array_shape(S32), builtin=True)


def size_value(size: Any, dtype: Any = S32) -> Any:
    """A known or a symbolic size, as a scalar of the graph."""
    if not isinstance(size, Size):
        return constant(value=Literal(size, dtype))
    return symbolic_size(size=size) if dtype == S32 else convert(symbolic_size(size=size), dtype=dtype)


def _dimension_size_shape(x: Shape, *, dimension: int) -> Shape:
    x.dim(dimension)  # refuses an axis that `x` lacks
    return array_shape(S32)


@define("get-dimension-size", "x: T -> y", "dimension: int", shape=_dimension_size_shape, expands=True)
def get_dimension_size(x: Any, *, dimension: int) -> Any:
    """The size of an axis."""
    return size_value(x.shape[dimension])


def _resized_shape(x: Shape, size: Shape, *, dimension: int, bounds: Ints) -> Shape:
    require_axes([dimension], x, "the dimension")
    require(size.is_compatible_with(array_shape(S32)), "a size is an s32[], not {}", size)
    bound = bounds[dimension] if len(bounds) == x.rank else -1
    require(bound >= 0, "its result needs the operand's rank, and a bound on axis {}", dimension)
    return with_bounds(x.with_dims(replaced(x.dims, dimension, None)), replaced(x.bounds, dimension, bound))


@define("set-dimension-size", "x: T, size: I -> y: T", "dimension: int", "bounds: list(int)", shape=_resized_shape)
def set_dimension_size(x: np.ndarray, size: np.ndarray, *, dimension: int, bounds: Ints) -> np.ndarray:
    """The first `size` elements along an axis. Any that `x` lacks are zero."""
    require_within_bound(int(size), bounds[dimension])
    result = np.zeros(replaced(x.shape, dimension, int(size)), x.dtype)
    common = tuple(map(slice, map(min, x.shape, result.shape)))
    result[common] = x[common]
    return result


def _dynamic_reshape_shape(x: Shape, *sizes: Shape, bounds: Ints) -> Shape:
    are_sizes = all(size.is_compatible_with(array_shape(S32)) for size in sizes)
    require(are_sizes and len(sizes) == len(bounds), "it needs an s32[] size for each axis of its result")
    return with_bounds(x.with_dims([None] * len(sizes)), [None if bound < 0 else bound for bound in bounds])


@define("dynamic-reshape", "x: T, sizes: Ts -> y: T", "bounds: list(int)", shape=_dynamic_reshape_shape)
def dynamic_reshape(x: np.ndarray, *sizes: np.ndarray, bounds: Ints) -> np.ndarray:
    """A reshape to sizes that are values. A bound of -1 is none."""
    dims = list(map(int, sizes))
    for size, bound in zip(dims, bounds):
        require_within_bound(size, bound)
    require(math.prod(dims) == x.size, "{} elements cannot fill the sizes {}", x.size, dims)
    return x.reshape(dims)


def require_within_bound(size: Any, bound: int) -> None:
    require(size >= 0, "the size {} is negative", size)
    require(bound < 0 or size <= bound, "the size {} is past the bound of {}", size, bound)


@functools.lru_cache(maxsize=4096)
def broadcast_dims(*operands: tuple[Dim, ...] | None) -> Any:
    """NumPy's broadcasting of sizes that may be unknown. An unknown size is 1 or agrees with the others."""
    ranked = [dims for dims in operands if dims is not None]
    result = []
    for axis in range(-max(map(len, ranked), default=0), 0):
        sizes = [dims[axis] for dims in ranked if -axis <= len(dims) and dims[axis] != 1]
        known = [size for size in sizes if size is not None]
        if not all(size == known[0] for size in known):
            raise BadShape(f"the shapes {' and '.join(map(str, ranked))} do not broadcast together")
        if known:
            result.append(known[0])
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
    require(not (every and is_symbolic(x)), "the rank of a squeeze would vary with the sizes of {}", x)
    gone = [axis for axis, size in enumerate(x.dims) if size == 1] if every else axes_of(axes, x.rank)
    require(all(x.dims[axis] in (None, 1) for axis in gone), "cannot squeeze axes {} of {}: a size is not 1", axes, x)
    return x.with_dims(size for axis, size in enumerate(x.dims) if axis not in gone)


@_deferred("reshape", "x: T -> y: T", "sizes: list(int)")
@functools.lru_cache(maxsize=4096)
def reshape(x: Shape, *, sizes: Ints) -> Shape:
    """A reshape in which one size may be -1."""
    require(
        sizes.count(-1) <= 1 and all(size >= -1 for size in sizes), "{} may hold one -1, and no other negative", sizes
    )
    have = math.prod(size for size in x.dims or () if size is not None)
    want = math.prod(size for size in sizes if size != -1)
    exact = x.is_static or have == 0
    divides = want > 0 and (not exact or have % want == 0)
    fills = have == want if exact else want % have == 0
    require(divides if -1 in sizes else fills, "cannot reshape {} into the shape {}", x, sizes)
    inferred = have // want if exact and -1 in sizes else None
    result = x.with_dims(inferred if size == -1 else size for size in sizes)
    most: Any = (None,) if x.dims is None else limits(x)
    return result if result.is_static or None in most else with_bounds(result, [math.prod(most) // want] * len(sizes))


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


class SizedRange(NamedTuple):
    """A `range` whose start and length may be symbolic."""

    start: Any
    length: Any
    step: int = 1

    @staticmethod
    def of(part: slice, size: Any) -> SizedRange:
        """What a slice picks of an axis."""
        step = 1 if part.step is None else part.step
        require(step, "the step of a slice must not be zero")
        first, last = (0, size) if step > 0 else (-1, size - 1)

        def end(written: int | None, default: Any) -> Any:
            if written is None:
                return default
            return larger(written + size, first) if written < 0 else smaller(written, last)

        start, stop = (end(part.start, first), end(part.stop, last))
        if step < 0:
            start, stop = end(part.start, last), end(part.stop, first)
        distance = larger(stop - start if step > 0 else start - stop, 0)
        return SizedRange(start, (distance + abs(step) - 1) // abs(step), step)

    def ascending(self) -> SizedRange:
        return (
            self if self.step > 0 else SizedRange(self.start + (self.length - 1) * self.step, self.length, -self.step)
        )


class NumpyIndex:
    """What an index does to an array of these sizes, some of which may be unknown."""

    def __init__(self, dims: tuple[Any, ...], words: Sequence[str], arrays: Sequence[Any]) -> None:
        """`arrays` are tracers, or only their shapes."""
        used = sum(word not in _WORDS for word in words)
        if used > len(dims) or words.count("...") > 1:
            raise BadIndex(f"too many indices for an array of shape {dims}: [{', '.join(words)}]")
        self.picks: list[Any] = []  # for each axis: a span, an int or an array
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
                sliced = sum(isinstance(pick, SizedRange | slice) for pick in self.picks)
                places.append((place, len(self.dims), sliced))
                advanced.append((int(word == "True"),) if word in _WORDS else self._pick(word, remaining, dims))
        # The axes of the index arrays take their place if they stand together, and else come first.
        self.batch = broadcast_dims(*advanced)
        together = places and places[-1][0] - places[0][0] == len(places) - 1
        _, start, self.batch_start = places[0] if together else (0, 0, 0)
        self.dims = None if self.batch is None else (*self.dims[:start], *self.batch, *self.dims[start:])

    def _slice(self, part: slice, size: int | None) -> None:
        self.picks.append(part if size is None else SizedRange.of(part, size))
        self.dims.append(None if size is None else self.picks[-1].length)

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
    if x.dims is None:
        return x
    result = x.with_dims(NumpyIndex(x.dims, index, arrays).dims)
    if result.is_static or result.dims is None or not any(map(_SHRINKS.match, index)):
        return result
    # A slice such as -3:5 is longest on a short axis, so the general rule for bounds would be wrong.
    widest = [":" if _SHRINKS.match(word) else word for word in index]
    return with_bounds(result, NumpyIndex(limits(x), widest, arrays).dims)


@_deferred("update", "x: T, values: T, arrays: Ts -> y: T", *_INDEX, "by: string")
def update(x: Shape, values: Shape, *arrays: Shape, **attrs: Any) -> Shape:
    """`x.at[index]`, set to `values` or combined with them. In the mode "fill", what is out of bounds is dropped."""
    index.shape(x, values, *arrays, **attrs)
    return x
