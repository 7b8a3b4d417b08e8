"""NumPy-level ops: on known sizes they expand at once, and on others they wait in the graph with a partial shape rule.

HLO's elementwise ops infer through unknown sizes by themselves, so a few of these ops carry all of `mnp`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...ir.errors import require
from ...ir.registry import define, handler
from ...ir.shape import Dim, Ints, Shape, array_shape
from ...ir.trace import Tracer, Value
from .arguments import axes_of, axis_of, replaced
from .dispatch import traced_or_at_once


def numpy_level(
    name: str, form: str, *attrs: str, shape: Callable[..., Shape]
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Register a function on tracers of known sizes as the expansion of the op `mnp-<name>`.

    What comes back takes tracers of any shape. The result is weak when the first operand is.
    """

    def register(expansion: Callable[..., Value]) -> Callable[..., Value]:
        def expand(*operands: Value, **attributes: Any) -> Value:
            return traced_or_at_once(lambda: expansion(*map(lifted, operands), **attributes))

        target, doc = f"mnp.{name}", expansion.__doc__ or ""
        op = define(f"mnp-{name}", form, *attrs, expands=True, shape=shape, target=target, doc=doc)(expand)

        def call(*operands: Value, **attributes: Any) -> Value:
            known = all(x._instruction.shape.is_static for x in operands)
            result = expansion(*operands, **attributes) if known else op(*operands, **attributes)
            weak = operands[0].weak_type and result.dtype == operands[0].dtype
            return result if result.weak_type == weak else Tracer(result._trace, result._instruction, weak)

        return call

    return register


def lifted(value: Value) -> Value:
    """A tracer of the active trace for an array, a literal or a node."""
    trace: Any = handler.get()
    return Tracer(trace, trace.lift(value))


def shape_of(x: Value) -> Shape:
    return x._instruction.shape.without_layout()


@functools.lru_cache(maxsize=4096)
def broadcast_dims(*operands: tuple[Dim, ...] | None) -> Any:
    """NumPy's broadcasting of sizes that may be unknown. An unknown size is 1 or agrees with the others."""
    ranked = [dims for dims in operands if dims is not None]
    result = []
    for axis in range(-max(map(len, ranked), default=0), 0):
        sizes = {dims[axis] for dims in ranked if -axis <= len(dims)} - {1}
        known = sizes - {None}
        require(len(known) <= 1, "the shapes {} do not broadcast together", " and ".join(map(str, ranked)))
        result.append(known.pop() if known else None if sizes else 1)
    return tuple(result) if len(ranked) == len(operands) else None


def broadcast_with(x: Shape, *others: Shape) -> Shape:
    return x.with_dims(broadcast_dims(x.dims, *(other.dims for other in others)))


def broadcast_to(x: Shape, *, sizes: Ints) -> Shape:
    tail = zip(reversed(x.dims or ()), reversed(sizes))
    fits = (x.rank or 0) <= len(sizes) and all(old in (None, 1, new) for old, new in tail)
    require(fits, "{} does not broadcast to the shape {}", x, sizes)
    return x.with_dims(sizes)


@functools.lru_cache(maxsize=4096)
def reshape(x: Shape, *, sizes: Ints) -> Shape:
    require(sizes.count(-1) <= 1 and min(sizes, default=0) >= -1, "{} may hold one -1, and no other negative", sizes)
    have = math.prod(size for size in x.dims or () if size is not None)
    want = math.prod(size for size in sizes if size != -1)
    exact = x.is_static or have == 0
    divides = want > 0 and (not exact or have % want == 0)
    fills = have == want if exact else want % have == 0
    require(divides if -1 in sizes else fills, "cannot reshape {} into the shape {}", x, sizes)
    return x.with_dims(size if size != -1 else have // want if exact else None for size in sizes)


def expand_dims(x: Shape, *, axes: Ints) -> Shape:
    if x.dims is None:
        return x
    rank, sizes = x.rank + len(axes), iter(x.dims)
    new = axes_of(axes, rank)
    return x.with_dims([1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Shape, *, axes: Ints, every: bool) -> Shape:
    if x.dims is None or (every and None in x.dims):
        return x.with_dims(None)
    gone = [axis for axis, size in enumerate(x.dims) if size == 1] if every else axes_of(axes, x.rank)
    require(all(x.dims[axis] in (None, 1) for axis in gone), "cannot squeeze axes {} of {}: a size is not 1", axes, x)
    return x.with_dims(size for axis, size in enumerate(x.dims) if axis not in gone)


def concatenate(*parts: Shape, axis: int) -> Shape:
    require(parts, "it needs an operand")
    ranked = [part for part in parts if part.dims is not None]
    if not ranked:
        return parts[0]
    axis = axis_of(axis, ranked[0].rank)
    rest = functools.reduce(Shape.merge, (part.with_dims(replaced(part.dims, axis, None)) for part in ranked))
    sizes: list[Any] = [part.dim(axis) for part in parts]
    return rest.with_dims(replaced(rest.dims, axis, None if None in sizes else sum(sizes)))


def stack(*parts: Shape, axis: int) -> Shape:
    require(parts, "it needs an operand")
    each = expand_dims(functools.reduce(Shape.merge, parts), axes=(axis,))
    return each if each.dims is None else each.with_dims(replaced(each.dims, axis % each.rank, len(parts)))


def for_each_axis(amounts: Sequence[int], x: Shape) -> Ints:
    """One amount stands for all axes."""
    require(len(amounts) in (1, x.rank), "there are {} pad widths for {}", len(amounts), x)
    return tuple(amounts) * (x.rank if len(amounts) == 1 else 1)


def pad(x: Shape, value: Shape, *, low: Ints, high: Ints) -> Shape:
    value.with_rank(0)
    if x.dims is None:
        return x if len(low) == 1 else x.with_rank(len(low))
    edges = zip(x.dims, for_each_axis(low, x), for_each_axis(high, x))
    return x.with_dims(None if size is None else before + size + after for size, before, after in edges)


def reduction(x: Shape, *, axes: Ints, every: bool, keepdims: bool) -> Shape:
    if x.dims is None:
        return x.with_dims(() if every and not keepdims else None)
    gone = axes_of(None if every else axes, x.rank)
    return x.with_dims(1 if axis in gone else size for axis, size in enumerate(x.dims) if keepdims or axis not in gone)


def along(x: Shape, *, axis: int, **_: Any) -> Shape:
    """For what works along one axis and keeps the shape."""
    x.dim(axis)
    return x


def matmul(a: Shape, b: Shape, *, result_type: Any) -> Shape:
    require(a.rank != 0 and b.rank != 0, "matmul takes no scalar, but got {} and {}", a, b)
    inner = a.dim(-1), b.dim(0 if b.rank == 1 else -2)
    require(None in inner or inner[0] == inner[1], "matmul of {} and {}: the contracted sizes differ", a, b)
    if a.dims is None or b.dims is None:
        return array_shape(result_type, None)
    columns = b.dims[-1:] if b.rank > 1 else ()
    return array_shape(result_type, broadcast_dims(a.dims[:-2], b.dims[:-2]) + a.dims[-2:-1] + columns)
