"""From what is needed of one op's result, to where the op may stop, and to what it needs of its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core import regions
from ...ir.core.graph import Instruction, walk
from ...ir.core.registry import Op
from ...ir.core.traits import IndexMap, Trait
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.windows import WindowAxis, window_axes
from ...ir.plan.tiling import is_plain_reduction
from ...ir.signatures.arguments import replaced
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape, strides_of
from .masks import Masks, Prefix, longer

Need = tuple[Prefix | None, ...]  # for each axis; None if all of it is needed

_PRODUCT_OVERSHOOT = 16  # a product reads whole vectors of the contracted axis


class Use(NamedTuple):
    """One op, and what is known of it."""

    x: Instruction
    need: Need  # of its result, or of all that it has
    masks: Masks
    usable: Callable[[Prefix | None], Prefix | None]  # None for an extent that this step cannot or should not use
    stops_at: Callable[[int], bool]  # see `Abilities`


class OperandNeeds(NamedTuple):
    # Along the array that it loops over. A dot's contracted axes follow, the result's axes of an update,
    # or those of what a selection shows.
    stops: Need
    operands: Sequence[Need]


def whole(shape: Shape) -> Need:
    return (None,) * shape.rank


def needs_for(use: Use) -> OperandNeeds:
    x = use.x
    rule = _RULES.get(x.op, _mapped if x.op.elementwise or x.has(Trait.VIEW) else _needs_all)
    if x.regions and any(y.op is ops.while_ for y in walk([x])):  # on stale numbers it might never end
        rule = _needs_all
    return rule(use)


def _needs_all(use: Use) -> OperandNeeds:
    return OperandNeeds((), [whole(y.shape) for y in use.x.operands])


def _mapped(use: Use) -> OperandNeeds:
    return OperandNeeds(use.need, [_through(index_map, use.need) for index_map in use.x.index_maps()])


def _through(index_map: IndexMap, need: Need) -> Need:
    moves = zip(index_map.along, index_map.steps, index_map.starts)
    return tuple([None if axis is None else _moved(need[axis], step, start) for axis, step, start in moves])


def _moved(prefix: Prefix | None, step: int | None, start: int | None) -> Prefix | None:
    """Position i reads as far as `i * step + start`."""
    if prefix is None or step is None or start is None or step < 1:
        return None
    return Prefix(prefix.size, prefix.factor * step, (prefix.offset - 1) * step + start + 1)


def _agreed(prefixes: Iterable[Prefix | None]) -> Prefix | None:
    first, *others = prefixes
    return first if all(other == first for other in others) else None


def _select(use: Use) -> OperandNeeds:
    stops, (of_mask, shown, hidden) = _mapped(use)
    for axis, prefix in use.masks.prefixes(use.x.operands[0]).items():
        is_computed = (needed := shown[axis]) and not use.masks.is_parameter(needed)  # and so most likely shorter
        if not (is_computed and use.masks.is_parameter(prefix)):
            shown = replaced(shown, axis, use.usable(prefix) or needed)
    unread = tuple([x if x and use.masks.is_parameter(x) else None for x in shown])  # as an argument may end there
    return OperandNeeds(stops + unread, [of_mask, shown, hidden])


def _reduce(use: Use) -> OperandNeeds:
    x = use.x
    count = len(x.operands) // 2
    need = _through(x.index_maps()[0], use.need)
    for axis in x.attrs["dimensions"]:
        if is_plain_reduction(x):
            prefix = use.masks.neutral_from(x.operands[0], axis, regions.single_op(x.regions[0]), x.operands[1])
            need = replaced(need, axis, use.usable(prefix))
        elif (name := regions.arg_reduction(x)) and use.stops_at(0):
            prefix = use.masks.neutral_from(x.operands[0], axis, ops.maximum if name == "argmax" else ops.minimum)
            need = replaced(need, axis, use.usable(prefix))
    return OperandNeeds(need, [need] * count + [()] * count)


def _dot(use: Use) -> OperandNeeds:
    x = use.x
    stops, needs = _mapped(use)
    for position, axes in enumerate(zip(x.attrs["lhs_contracting_dims"], x.attrs["rhs_contracting_dims"])):
        zero_from = _agreed(use.masks.neutral_from(y, axis, ops.add) for y, axis in zip(x.operands, axes))
        prefix = use.usable(zero_from) if zero_from and use.stops_at(position) else None
        stops += (prefix,)
        needs = [replaced(own, axis, _moved(prefix, 1, _PRODUCT_OVERSHOOT)) for own, axis in zip(needs, axes)]
    return OperandNeeds(stops, needs)


def _under_windows(prefix: Prefix | None, window: WindowAxis) -> Prefix | None:
    """Holes between the operand's elements would only shorten it."""
    return _moved(
        prefix, window.stride, window.span - 1 - (window.low if window.lhs_dilate == 1 else min(window.low, 0))
    )


def _convolution(use: Use) -> OperandNeeds:
    x = use.x
    lhs, rhs = (y.shape for y in x.operands)
    images, _, *space = (use.need[axis] for axis in x.attrs["out_spec"])
    windows = window_axes({"window_size": [rhs.dims[axis] for axis in x.attrs["rhs_spec"][2:]], **x.attrs})
    needs = [images if x.attrs["batch_group_count"] == 1 else None, None, *map(_under_windows, space, windows)]
    by_axis = dict(zip(x.attrs["lhs_spec"], needs))
    return OperandNeeds(use.need, [tuple(map(by_axis.get, range(lhs.rank))), whole(rhs)])


def _reduce_window(use: Use) -> OperandNeeds:
    x = use.x
    count = len(x.operands) // 2
    stops = use.need
    need = tuple(map(_under_windows, stops, window_axes(x.attrs)))
    axis, is_backward = regions.cumulative(x.operands[0].shape.dims, x.attrs) or (0, False)
    if is_backward:
        prefix = None
        if is_plain_reduction(x) and use.stops_at(0):
            neutral = use.masks.neutral_from(x.operands[0], axis, regions.single_op(x.regions[0]), x.operands[1])
            prefix = longer(use.usable(neutral), stops[axis])
        stops = need = replaced(stops, axis, prefix)
    return OperandNeeds(stops, [need] * count + [()] * count)


def _sort(use: Use) -> OperandNeeds:
    """It is stable, so elements that are last by every key, and last by place, stay where they are."""
    x = use.x
    axis = x.attrs["dimension"] % len(use.need)
    keys = regions.sort_keys(x.regions[0]) if x.op is ops.sort and use.stops_at(0) else None
    last_from = _agreed(use.masks.last_from(x, axis, key) for key in keys) if keys else None
    need = replaced(use.need, axis, longer(use.usable(last_from), use.need[axis]))
    return OperandNeeds(need, [need] * len(x.operands))


def _topk(use: Use) -> OperandNeeds:
    x = use.x
    worst_from = use.usable(use.masks.worst_from(x)) if use.stops_at(0) else None
    need = (*use.need[:-1], worst_from and worst_from._replace(offset=max(worst_from.offset, 0) + x.attrs["k"]))
    return OperandNeeds(need, [need])


def _window_end(use: Use, start: Instruction, axis: int, size: int, inside: Prefix | None) -> Prefix | None:
    """Of a window of this size on an axis of the first operand. `inside` is how much of the window is needed."""
    room = use.x.operands[0].shape.dims[axis] - size
    last_start = use.usable(use.masks.at_most(start)) if room else None
    if last_start is None:
        return _moved(inside, 1, room)
    if inside and inside.size is last_start.size:
        return Prefix(inside.size, inside.factor + last_start.factor, inside.offset + last_start.offset)
    return _moved(last_start, 1, size)


def _dynamic_slice(use: Use) -> OperandNeeds:
    x = use.x
    windows = enumerate(zip(x.operands[1:], x.shape.dims, use.need))
    need = tuple([_window_end(use, start, axis, size, inside) for axis, (start, size, inside) in windows])
    return OperandNeeds(use.need, [need, *[()] * x.shape.rank])


def _gather(use: Use) -> OperandNeeds:
    x = use.x
    stops, (need, of_indices) = _mapped(use)
    along = x.index_maps()[0].along
    for axis in x.attrs["start_index_map"]:
        inside = None if (own := along[axis]) is None else use.need[own]
        need = replaced(need, axis, _window_end(use, x.operands[1], axis, x.attrs["slice_sizes"][axis], inside))
    return OperandNeeds(stops, [need, of_indices])


def _dynamic_update_slice(use: Use) -> OperandNeeds:
    """No start is negative, so what lies past the need in the update lands past it."""
    return OperandNeeds(use.need + use.need, [use.need, use.need, *[()] * len(use.need)])


def _scatter(use: Use) -> OperandNeeds:
    """A window whose index is negative is dropped."""
    x = use.x
    if len(x.operands) != 3 or not use.stops_at(0):
        return _needs_all(use)
    indices, updates = x.operands[1:]
    axes = IndexAxes.of(x.attrs)
    listing = axes.listing(indices.shape.rank)
    stops = {at: use.need[axis] for at, axis in zip(axes.window, axes.spanned(x.shape.rank))}
    stops |= {at: use.usable(use.masks.negative_from(indices, axis)) for axis, at in listing.items() if axes.indexed}
    stops |= {listing[at]: use.need[axis] for at, axis in zip(axes.index_batching, axes.batching)}
    of_updates = tuple(map(stops.get, range(updates.shape.rank)))
    of_indices = tuple([stops.get(listing.get(axis, -1)) for axis in range(indices.shape.rank)])
    return OperandNeeds(of_updates + use.need, [use.need, of_indices, of_updates])


def _bitcast(use: Use) -> OperandNeeds:
    """Two axes that span the same stretch of memory share their major part."""
    x = use.x
    source = x.operands[0].shape
    if source.dtype != x.shape.dtype:
        return OperandNeeds(use.need, [whole(source)])
    result, source = (y.without_layout() if x.op is ops.reshape else y for y in (x.shape, source))
    axes = zip(result.dims, strides_of(result), use.need)
    spans = {size * stride: (stride, prefix) for size, stride, prefix in axes if size > 1}
    needs = []
    for size, stride in zip(source.dims, strides_of(source)):
        theirs, prefix = spans.get(size * stride, (0, None)) if size > 1 else (0, None)
        is_even = prefix and prefix.factor * theirs % stride == 0
        needs.append(
            Prefix(prefix.size, prefix.factor * theirs // stride, ceil_div(prefix.offset * theirs, stride))
            if prefix and is_even
            else None
        )
    return OperandNeeds(use.need, [tuple(needs)])


_RULES: dict[Op, Callable[[Use], OperandNeeds]] = {
    ops.bitcast: _bitcast,
    ops.concatenate: _mapped,
    ops.convolution: _convolution,
    ops.copy: _mapped,
    ops.dot: _dot,
    ops.dynamic_slice: _dynamic_slice,
    ops.dynamic_update_slice: _dynamic_update_slice,
    ops.gather: _gather,
    ops.mapped_dot: _mapped,
    ops.pad: _mapped,
    ops.partial_sort: _sort,
    ops.reduce: _reduce,
    ops.reduce_window: _reduce_window,
    ops.reshape: _bitcast,
    ops.scatter: _scatter,
    ops.select: _select,
    ops.sort: _sort,
    ops.topk: _topk,
}
