"""Reading and updating through an index.

Slices and scalars pick a window: a slice, or a dynamic one. Index arrays then gather from it, or scatter into it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.ops import deferred
from ....ir.ops.deferred import SizedRange
from ....ir.program.trace import Node, Tracer, Value, VaryingSize, is_size, type_of
from ....ir.signatures.arguments import axis_of, one_of, other_axes, refuse_out, replaced
from ....ir.support.errors import BadIndex, BadType, require
from ....ir.types.dtypes import KIND, PRED, S64
from ....ir.types.sizes import Size, larger, smaller
from .. import lax
from ..arrays.dispatch import delegate, for_jax, numpy_level, polymorphic, public
from ..arrays.promotion import choose, convert, like, operand, promote, reshaped
from ..lax.movement import corner, position
from ..lax.scattering import default_fill, mode_of, scatter_with
from .creation import asarray
from .shaping import broadcast_to, ravel, stack

_COMBINE: dict[str, Callable[..., Value]] = {
    "set": lambda old, new: new,
    "add": ops.add,
    "subtract": ops.subtract,
    "multiply": ops.multiply,
    "min": ops.minimum,
    "max": ops.maximum,
}


def _spelled(index: Any) -> tuple[tuple[str, ...], list[Value]]:
    """An index as words, which an attribute can hold, and the arrays that its "array" words stand for.

    `x[2, ::-1, None, rows]` gives ("2", "::-1", "None", "array") and [rows]. A mask gives a word such as "mask 5" for
    each of its axes, and the indices of its true elements as arrays.
    """
    words = []
    arrays = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, list | tuple | range):
            item = _from_sequence(item)
        if item is None or item is ...:
            words.append("None" if item is None else "...")
        elif isinstance(item, slice):
            words.append(":".join(map(_bound, (item.start, item.stop, item.step))))
        elif type(item) is int:
            words.append(str(item))
        elif isinstance(item, Tracer | Node):
            arrays.append(operand(item))
            words.append("array")
        elif (known := np.asarray(item)).dtype == PRED and known.ndim:
            arrays += map(operand, known.nonzero())
            words += [f"mask {size}" for size in known.shape]
        elif known.dtype.kind in "biu" and not known.ndim:
            words.append(str(known.item()))
        else:
            arrays.append(operand(item))
            words.append("array")
    for array in arrays:
        if array.dtype == PRED:
            raise BadIndex("a traced mask would give a result of unknown size: use mnp.where, or a NumPy mask")
        if KIND[array.dtype] not in "iu":
            raise BadType(f"an index must be an integer, a slice or a mask, not {array.dtype}")
    return tuple(words), arrays


def _from_sequence(items: Sequence[Any]) -> Any:
    if any(isinstance(item, Tracer | Node) for item in items):
        return asarray(items)
    return np.asarray(items) if len(items) else np.zeros(0, S64)


def _bound(bound: Any) -> str:
    if isinstance(bound, Tracer) and not is_size(bound):
        raise BadIndex("the bounds of a slice must be known while tracing: use lax.dynamic_slice")
    return "" if bound is None else str(operator.index(bound))


class _Indexing(deferred.NumpyIndex):
    """An index applied to a tracer of known sizes."""

    def __init__(self, x: Value, words: Sequence[str], arrays: Sequence[Value], mode: str, wrap: bool) -> None:
        super().__init__(x.shape, words, arrays)
        self.x = x
        self.mode = mode
        picks = enumerate(zip(self.picks, x.shape))
        self.points = {
            axis: position(pick, size, wrap) for axis, (pick, size) in picks if not isinstance(pick, SizedRange)
        }
        self.gathers = any(array.ndim for array in arrays)
        # The window's elements on each axis in ascending order, and the axes that the index walks backward.
        spans = (
            SizedRange(0, size if self.gathers else 1) if at in self.points else self.picks[at]
            for at, size in enumerate(x.shape)
        )
        self.spans = [span.ascending() for span in spans]
        self.backward = [at for at, pick in enumerate(self.picks) if isinstance(pick, SizedRange) and pick.step < 0]
        self.starts = [
            span.start if self.gathers else self.points.get(at, span.start) for at, span in enumerate(self.spans)
        ]
        self.extents = [(span.length - 1) * span.step + 1 for span in self.spans]
        self.steps = [1 if span.length in (0, 1) else span.step for span in self.spans]
        self.hits_empty_axis = any(x.shape[axis] < 1 for axis in self.points)

    def window(self) -> Value:
        x = self.x
        starts = self.starts
        if not all(isinstance(start, int | Size) for start in starts):
            x = like(ops.dynamic_slice(x, *corner(starts, x.shape), dynamic_slice_sizes=tuple(self.extents)), x)
            starts = [0] * x.ndim
        starts = [larger(0, smaller(at, size - extent)) for at, size, extent in zip(starts, x.shape, self.extents)]
        return lax.rev(lax.slice(x, starts, list(map(operator.add, starts, self.extents)), self.steps), self.backward)

    def with_window(self, window: Value) -> Value:
        x = self.x
        window = lax.rev(window, self.backward)
        if any(step > 1 for step in self.steps):  # what lies between the elements stays
            gaps = [(0, 0, step - 1) for step in self.steps]
            old = lax.dynamic_slice(x, self.starts, self.extents, allow_negative_indices=False)
            hit = lax.pad(lax.full(window.shape, True), False, gaps)
            window = lax.select(hit, lax.pad(window, convert(0, x.dtype), gaps), old)
        if window.shape == x.shape:
            return window
        return lax.dynamic_update_slice(x, window, self.starts, allow_negative_indices=False)

    def inside(self) -> Any:
        """Whether the scalars of the index are in bounds, where that matters: a bool if it is known."""
        tests = [(at >= 0) & (at < self.x.shape[axis]) for axis, at in self.points.items() if self.mode == "fill"]
        if any(test is False for test in tests):
            return False
        return functools.reduce(operator.and_, [test for test in tests if test is not True] or [True])

    def index_vectors(self) -> tuple[Value, tuple[int, ...], tuple[int, ...]]:
        """The operand of a gather or a scatter, the axes that it points into, and where the window's other axes go."""
        parts = [broadcast_to(at, self.batch) for at in corner(list(self.points.values()), self.x.shape)]
        rank = self.x.ndim - len(self.points) + len(self.batch)
        return (
            stack(parts, -1),
            tuple(self.points),
            other_axes(range(self.batch_start, self.batch_start + len(self.batch)), rank),
        )


@numpy_level(deferred.index)
def _read(x: Value, fill: Value, *arrays: Value, index: Sequence[str], mode: str, wrap: bool) -> Value:
    access = _Indexing(x, index, arrays, mode, wrap)
    if 0 in access.dims or (access.hits_empty_axis and mode == "fill"):
        return lax.full(access.dims, 0, x.dtype) if 0 in access.dims else lax.full(access.dims, fill)
    if access.hits_empty_axis:
        raise BadIndex(f"an index is out of bounds for an empty axis of the shape {x.shape}")
    result = access.window()
    if access.gathers:
        vectors, axes, others = access.index_vectors()
        sizes = [1 if axis in axes else size for axis, size in enumerate(result.shape)]
        result = lax.gather(result, vectors, (others, axes, axes), sizes, mode=mode, fill_value=fill)
    elif (inside := access.inside()) is not True:
        result = choose(inside, result, fill)
    return reshaped(result, access.dims)


@numpy_level(deferred.update)
def _update(x: Value, values: Value, *arrays: Value, index: Sequence[str], mode: str, wrap: bool, by: str) -> Value:
    access = _Indexing(x, index, arrays, mode, wrap)
    combine = _COMBINE[one_of(by, _COMBINE, "an update")]
    values = broadcast_to(values, access.dims)
    if 0 in access.dims or access.hits_empty_axis:
        return x
    lengths = [span.length for span in access.spans]
    if access.gathers:
        vectors, axes, others = access.index_vectors()
        kept = [length for axis, length in enumerate(lengths) if axis not in axes]
        values = reshaped(values, (*kept[: access.batch_start], *access.batch, *kept[access.batch_start :]))
        return access.with_window(scatter_with(combine, access.window(), vectors, values, (others, axes, axes), mode))
    inside = access.inside()
    if inside is False:
        return x
    old = None if by == "set" and inside is True else access.window()
    new = combine(old, reshaped(values, lengths))
    return access.with_window(new if inside is True else choose(inside, new, old))


def _on_jax(x: Value, index: Any, method: str, *values: Any, **options: Any) -> Value:
    """For a slice that ends at an unknown size."""
    return delegate(
        lambda x, *values: getattr(x.at[for_jax(index)], method)(*values, **options), (x, *values), {}, False
    )


@functools.partial(polymorphic, name="indexing")
def _get(array: Any, index: Any, mode: Any = None, fill_value: Any = None, wrap: bool = True) -> Value:
    x = operand(array)
    mode = mode_of(mode, "clip")
    try:
        words, arrays = _spelled(index)
    except VaryingSize:
        return _on_jax(x, index, "get", mode=mode, fill_value=fill_value, wrap_negative_indices=wrap)
    # Other modes ignore the fill, and `x` in its place leaves no dead constant in the graph.
    fill = convert(default_fill(x.dtype) if fill_value is None else fill_value, x.dtype) if mode == "fill" else x
    return _read(x, fill, *arrays, index=words, mode=mode, wrap=wrap)


@functools.partial(polymorphic, name="at")
def _put(array: Any, index: Any, values: Any, by: str, mode: Any = None, wrap: bool = True) -> Value:
    x = operand(array)
    mode = "clip" if mode_of(mode, "fill") == "clip" else "fill"
    try:
        words, arrays = _spelled(index)
    except VaryingSize:
        return _on_jax(x, index, by, values, mode=mode, wrap_negative_indices=wrap)
    values = asarray(values) if isinstance(values, list | tuple) else values
    operands = (x, convert(values, x.dtype)) if by == "set" else promote(x, values)
    return convert(_update(*operands, *arrays, index=words, mode=mode, wrap=wrap, by=by), x.dtype, x.weak_type)


def get_item(array: Value, index: Any) -> Value:
    return _get(array, index)


def _updater(by: str) -> Callable[..., Value]:
    def method(
        self: At,
        values: Any,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Value:
        return _put(self._array, self._index, values, by, mode, wrap_negative_indices)

    return method


class At:
    """`x.at`, and `x.at[index]`. Each update gives a new array."""

    def __init__(self, array: Value, index: Any = ()) -> None:
        self._array = array
        self._index = index

    def __getitem__(self, index: Any) -> At:
        return At(self._array, index)

    def get(
        self,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        fill_value: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Value:
        return _get(self._array, self._index, mode, fill_value, wrap_negative_indices)

    set, add, subtract, multiply, min, max = map(_updater, _COMBINE)
    mul = multiply

    def apply(self, func: Callable[[Value], Value], **options: Any) -> Value:
        """`func`, once for each time that the index names an element."""
        counts = At(lax.full_like(self._array, 0, S64), self._index).add(1, **options)
        return lax.fori_loop(0, counts.max(initial=0), lambda i, x: choose(i < counts, func(x), x), self._array)

    def divide(self, values: Any, **options: Any) -> Value:
        return self._array / At(lax.full_like(self._array, 1), self._index).multiply(values, **options)

    def power(self, values: Any, **options: Any) -> Value:
        return self._array ** At(lax.full_like(self._array, 1), self._index).multiply(values, **options)


def _along(axis: int, item: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis + (item,) if axis >= 0 else (..., item) + (slice(None),) * (-1 - axis)


@polymorphic
def take(
    a: Any,
    indices: Any,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Any = None,
) -> Value:
    refuse_out(out)
    x = ravel(a) if axis is None else operand(a)
    axis = axis or 0
    indices = indices if type(indices) is int else asarray(indices)
    size = type_of(x).dim(axis)
    if one_of(mode or "fill", ("fill", "clip", "wrap"), "the mode") == "wrap":
        require(size != 0, "take cannot wrap around an empty axis")
        indices = convert(indices, S64) % (size or lax.dimension_size(x, axis))
    return _get(x, _along(axis, indices), "clip" if mode == "wrap" else mode or "fill", fill_value, mode != "clip")


def _aligned_index(x: Value, indices: Value, axis: int) -> tuple[Value, ...]:
    """`indices` on one axis, and each other axis at its own position."""
    require(x.ndim == indices.ndim, "the indices {} must have the rank of the array {}", indices, x)
    ones = [1] * x.ndim
    axis = axis_of(axis, x.ndim)
    return tuple(
        indices if at == axis else lax.broadcasted_iota(S64, replaced(ones, at, size), at)
        for at, size in enumerate(x.shape)
    )


@public
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1, mode: Any = None, fill_value: Any = None) -> Value:
    x = ravel(arr) if axis is None else operand(arr)
    return _get(x, _aligned_index(x, operand(indices), axis or 0), mode or "fill", fill_value)


@public
def put_along_axis(
    arr: Any, indices: Any, values: Any, axis: int | None, inplace: bool = True, *, mode: Any = None
) -> Value:
    require(not inplace, "arrays are immutable: pass inplace=False, and use the result")
    whole = operand(arr)
    x = ravel(whole) if axis is None else whole
    return reshaped(_put(x, _aligned_index(x, operand(indices), axis or 0), values, "set", mode), whole.shape)


__all__ = ["put_along_axis", "take", "take_along_axis"]
