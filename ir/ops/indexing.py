"""Gather and scatter: windows of an array, read or updated at computed places."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..core import regions
from ..core.graph import Computation
from ..core.interpreter import evaluate_mapped
from ..core.registry import Attrs, Layouts, define
from ..core.traits import IndexMap, Trait, Updates
from ..support.errors import require
from ..types.convert import convert, widen
from ..types.dtypes import KIND, Array, unsigned_type
from ..types.layout import dense_strides, inverse
from ..types.shape import Ints, Shape
from ..types.tuples import one_or_tuple
from .reductions import halves, one_or_several, ufunc_of, with_zero_signs
from .rules import common_sizes, ranked, require_axes, require_body, require_inside, require_kind

_GATHER = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "operand_batching_dims",
    "start_indices_batching_dims",
)
_SCATTER = (
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


class IndexAxes(NamedTuple):
    """The axes of a gather or a scatter by role. "The windows" are a gather's result, or a scatter's updates."""

    window: Ints  # the windows' axes that run inside one window
    collapsed: Ints  # the operand's axes on which a window has size 1 and no axis
    indexed: Ints  # the operand's axis for each entry of an index vector
    batching: Ints  # the operand's axes that run along...
    index_batching: Ints  # ...these axes of the indices
    vector: int  # the indices' axis that holds the index vectors; their rank if each is a bare number

    @staticmethod
    def of(attrs: Attrs) -> IndexAxes:
        names = _GATHER if _GATHER[0] in attrs else _SCATTER
        return IndexAxes._make([*(attrs[name] for name in names), attrs["index_vector_dim"]])

    def spanned(self, rank: int) -> list[int]:
        """The operand's axis for each of `window`."""
        return [axis for axis in range(rank) if axis not in self.collapsed and axis not in self.batching]

    def listing(self, index_rank: int) -> dict[int, int]:
        """For each axis of the indices that lists windows, the windows' axis that does."""
        listed = [axis for axis in range(index_rank) if axis != self.vector]
        return dict(zip(listed, (axis for axis in range(len(listed) + len(self.window)) if axis not in self.window)))

    def index_maps(self, rank: int, index_rank: int) -> list[IndexMap]:
        """Which elements of the operand, and of the indices, an element of the windows stands for."""
        listing = self.listing(index_rank)
        along: dict[int, int | None] = dict(zip(self.spanned(rank), self.window))
        along.update(zip(self.batching, map(listing.get, self.index_batching)))
        operand = IndexMap.following(map(along.get, range(rank)), once=False)
        starts = tuple(None if axis in self.indexed else 0 for axis in range(rank))
        indices = IndexMap.following(map(listing.get, range(index_rank)))
        return [operand._replace(starts=starts, jumps=tuple(listing.values())), indices]


def _attr_specs(names: Sequence[str]) -> list[str]:
    return [*(f"{name}: list(int){' = []' * ('batching' in name)}" for name in names), "index_vector_dim: int"]


def _windows_shape(
    x: Shape, indices: Shape, axes: IndexAxes, sizes: Sequence[int | None], names: Sequence[str]
) -> Shape:
    """Check the axes, and give the shape of all the windows, each of which has `sizes` on the operand's axes."""
    require_kind(ranked(x), "biufco")
    require_kind(ranked(indices), "iu")
    require(0 <= axes.vector <= indices.rank, "index_vector_dim {} is out of range for {}", axes.vector, indices)
    length = (*indices.dims, 1)[axes.vector]
    require(length in (None, len(axes.indexed)), "{} must have {} entries, as each index has", names[2], length)
    require_axes(axes.collapsed + axes.batching, x, f"{names[1]} and {names[3]}")
    require_axes(axes.indexed + axes.batching, x, f"{names[2]} and {names[3]}")
    require_axes(axes.index_batching, indices, names[4])
    require(axes.vector not in axes.index_batching, "{} cannot hold index_vector_dim", names[4])
    ours, theirs = [x.dims[a] for a in axes.batching], [indices.dims[a] for a in axes.index_batching]
    require(x.with_dims(ours).is_compatible_with(x.with_dims(theirs)), "the batch sizes {} and {} differ", ours, theirs)
    spanned = axes.spanned(x.rank)
    listing = axes.listing(indices.rank)
    require(len(spanned) == len(axes.window), "{} must have {} entries", names[0], len(spanned))
    require_axes(axes.window, x.with_dims([None] * (len(listing) + len(spanned))), names[0])
    require(list(axes.window) == sorted(axes.window), "{} {} must be sorted", names[0], list(axes.window))
    dims = {at: indices.dims[axis] for axis, at in listing.items()}
    dims |= {at: sizes[axis] for at, axis in zip(axes.window, spanned)}
    return x.with_dims(dims[at] for at in range(len(dims)))


def strided(x: Array, dims: Sequence[int], strides: Sequence[int]) -> Array:
    """A read-only view. NumPy cannot describe every narrow type to itself, so those go as their bits."""
    raw = x.view(unsigned_type(x.dtype)) if x.itemsize <= 2 else x
    return as_strided(raw, dims, strides, writeable=False).view(x.dtype)


def _starts(indices: Array, axes: IndexAxes) -> tuple[Ints, dict[int, Array]]:
    """The sizes that list the windows, and the windows' starts, as s64, on each axis of the operand that has any."""
    indices = widen(indices)
    indices = (np.minimum(indices, 2**63 - 1) if indices.dtype == np.uint64 else indices).astype(np.int64, copy=False)
    vectors = indices[None] if axes.vector == indices.ndim else np.moveaxis(indices, axes.vector, 0)
    listed = vectors.shape[1:]
    starts = {axis: vectors[entry, ...] for entry, axis in enumerate(axes.indexed)}
    for axis, theirs in zip(axes.batching, axes.index_batching):
        starts[axis] = np.indices(listed, sparse=True)[theirs - (theirs > axes.vector)]
    return listed, dict(sorted(starts.items()))


def _gather_shape(x: Shape, indices: Shape, *, slice_sizes: Ints, **attrs: Any) -> Shape:
    x = x.with_rank(len(slice_sizes))
    axes = IndexAxes.of(attrs)
    require_inside(x, slice_sizes)
    result = _windows_shape(x, indices, axes, slice_sizes, _GATHER)
    for axis in axes.collapsed + axes.batching:
        size = slice_sizes[axis]
        require(size == 1 or (size == 0 and not result.size), "the slice size of axis {} must be 1, not {}", axis, size)
    return result


def _gather_index_maps(x: Shape, indices: Shape, **attrs: Any) -> list[IndexMap]:
    return IndexAxes.of(attrs).index_maps(x.rank, indices.rank)


def _gather_minor_axes(x: Shape, indices: Shape, *, slice_sizes: Ints, **attrs: Any) -> list[Sequence[int]]:
    """Slices move fastest when each is contiguous."""
    return [[axis for axis in reversed(range(x.rank)) if slice_sizes[axis] > 1], (), IndexAxes.of(attrs).window[::-1]]


@define(
    "gather",
    "x: T, indices: I -> y: T",
    *_attr_specs(_GATHER),
    "slice_sizes: list(int)",
    shape=_gather_shape,
    layouts=Layouts.NEAR,
    index_maps=_gather_index_maps,
    minor_axes=_gather_minor_axes,
    traits=[Trait.MOVES, Trait.INDEXES],
)
def gather(x: Array, indices: Array, *, slice_sizes: Ints, **attrs: Any) -> Array:
    """One window for each index vector, moved back to where it fits."""
    axes = IndexAxes.of(attrs)
    listed, starts = _starts(indices, axes)
    spanned = axes.spanned(x.ndim)
    sizes = [slice_sizes[axis] for axis in spanned]
    if 0 in listed or 0 in sizes:
        windows = np.empty((*listed, *sizes), x.dtype)
    else:
        room = [x.shape[axis] - slice_sizes[axis] + 1 for axis in starts]
        every = strided(x, room + sizes, [x.strides[axis] for axis in [*starts, *spanned]])
        if len(starts) == 1 and every.flags.c_contiguous:
            windows = every.take(*starts.values(), axis=0, mode="clip")
        else:
            windows = every[(*(np.clip(start, 0, count - 1) for start, count in zip(starts.values(), room)), ...)]
        if (windows := np.asarray(windows, x.dtype)).shape != (*listed, *sizes):  # no start varies along some axis
            windows = np.broadcast_to(windows, (*listed, *sizes))
    return windows.transpose(inverse([*axes.listing(indices.ndim).values(), *axes.window]))


def scatter_operands(operands: Sequence[Any]) -> tuple[Sequence[Any], Any, Sequence[Any]]:
    xs, (indices, *updates) = halves(operands)
    return xs, indices, updates


def window_sizes(rank: int, update_dims: Sequence[Any], axes: IndexAxes) -> list[Any]:
    sizes = dict(zip(axes.spanned(rank), (update_dims[at] for at in axes.window)))
    return [sizes.get(axis, 1) for axis in range(rank)]


def _scatter_shape(*operands: Shape, to_apply: Computation, **attrs: Any) -> Shape:
    xs, indices, updates = scatter_operands(operands)
    x = ranked(common_sizes(xs))
    update = common_sizes(updates)
    axes = IndexAxes.of(attrs)
    types = [x.dtype for x in xs]
    require(types == [update.dtype for update in updates], "each update must have its operand's element type")
    require_body(to_apply, types * 2, types, "the body")
    wanted = _windows_shape(x, indices, axes, [None] * x.rank, _SCATTER)
    require(update.is_compatible_with(wanted), "these indices need updates of {}, not {}", wanted, update)
    require_inside(x.with_dims(x.dims[a] for a in axes.spanned(x.rank)), [update.dim(at) for at in axes.window])
    return one_or_tuple([x.with_dtype(dtype) for dtype in types])


def _scatter_index_maps(*operands: Shape, **attrs: Any) -> list[IndexMap]:
    xs, indices, updates = scatter_operands(operands)
    axes = IndexAxes.of(attrs)
    batch = dict(zip(axes.index_batching, axes.batching))
    along = dict(zip(axes.window, axes.spanned(xs[0].rank)))
    along |= {at: batch.get(axis) for axis, at in axes.listing(indices.rank).items()}
    of_update = IndexMap.following(map(along.get, range(updates[0].rank)))._replace(starts=(None,) * updates[0].rank)
    of_indices = IndexMap.following(map(batch.get, range(indices.rank)), once=False)
    return [*(IndexMap.following(range(x.rank)) for x in xs), of_indices, *[of_update] * len(xs)]


def _scatter_minor_axes(*operands: Shape, **attrs: Any) -> list[Sequence[int]]:
    xs, _, _ = scatter_operands(operands)
    axes = IndexAxes.of(attrs)
    return [*[axes.spanned(xs[0].rank)[::-1]] * len(xs), (), *[axes.window[::-1]] * len(xs)]


@define(
    "scatter",
    "xs: Ts, indices: I, updates: Us -> y",
    *_attr_specs(_SCATTER),
    "to_apply: func",
    shape=_scatter_shape,
    layouts=Layouts.NEAR,
    index_maps=_scatter_index_maps,
    minor_axes=_scatter_minor_axes,
    traits=[Trait.INDEXES],
    updates=Updates(slot=-1, reads_old=True),
)
def scatter(*operands: Array, to_apply: Computation, **attrs: Any) -> Any:
    """Apply the updates in their row-major order. As in JAX, a window that is partly out of bounds is dropped whole."""
    xs, indices, updates = scatter_operands(operands)
    axes = IndexAxes.of(attrs)
    dims = xs[0].shape
    update_dims = updates[0].shape
    if 0 in dims or 0 in update_dims:
        return one_or_several(xs)
    listed, starts = _starts(indices, axes)
    sizes = window_sizes(len(dims), update_dims, axes)
    strides = dense_strides(dims, range(len(dims))[::-1])
    corners = np.zeros(listed, np.int64)
    fits = np.ones(listed, bool)
    for axis, start in starts.items():
        corners += start * strides[axis]  # may wrap, but only for a window that is dropped
        fits &= (start >= 0) & (start <= dims[axis] - sizes[axis])
    steps = np.indices([size if at in axes.window else 1 for at, size in enumerate(update_dims)], sparse=True)
    offsets = sum(steps[at] * strides[axis] for at, axis in zip(axes.window, axes.spanned(len(dims))))
    places = np.asarray(np.expand_dims(corners, axes.window) + offsets)
    flat = np.ravel if fits.all() else lambda x: x[np.broadcast_to(np.expand_dims(fits, axes.window), update_dims)]
    return one_or_several(apply_updates(to_apply, xs, flat(places), [flat(update) for update in updates]))


def apply_updates(body: Computation, xs: Sequence[Array], places: Array, updates: Sequence[Array]) -> list[Array]:
    """Copies of `xs` in which the element at each row-major place has been combined with its update, in order."""
    ufunc = ufunc_of(body)
    dtype = xs[0].dtype
    if ufunc and (ufunc is np.add or KIND[dtype] != "c"):  # NumPy may fuse the roundings of a complex product
        rounds = KIND[dtype] == "f" and ufunc in (np.add, np.multiply)
        x, update = (xs[0], updates[0]) if rounds else (widen(xs[0]), widen(updates[0]))
        return [convert(with_zero_signs(functools.partial(_update_at, places), ufunc, x, update), dtype)]
    results = [x.flatten() for x in xs]
    if regions.overwrites(body):
        for result, update in zip(results, updates):
            np.put(result, places, update)
    else:
        for turn in _turns(places):
            values = evaluate_mapped(body, [*(x[places[turn]] for x in results), *(x[turn] for x in updates)])
            for result, value in zip(results, values):
                result[places[turn]] = value
    return [result.reshape(xs[0].shape) for result in results]


def _update_at(places: Array, ufunc: np.ufunc, x: Array, update: Array) -> Array:
    result = x.flatten()
    ufunc.at(result, places, update)
    return result.reshape(x.shape)


def _turns(places: Array) -> list[Array]:
    """Which updates come first at their place, which second, and so on. Within a turn, no two meet."""
    order = np.argsort(places, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])
