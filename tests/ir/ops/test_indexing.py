"""Gather and scatter, against their definitions written as loops."""

import numpy as np
import pytest
from op_checks import assert_same, edge_values, region, run, sample, types

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.ops.indexing import IndexAxes
from minormajor.ir.types.dtypes import BF16, F32, KIND, S32, U32
from minormajor.ir.types.shape import Shape


def random_case(seed):
    """The operand's sizes, a window's sizes, indices that are mostly in range, the axes, and the windows' sizes."""
    rng = np.random.default_rng(seed)
    dims = rng.integers(1, 5, rng.integers(0, 4)).tolist()
    roles = rng.choice(["spanned", "collapsed", "batching"], len(dims), p=[0.45, 0.35, 0.2])
    spanned, collapsed, batching = (
        [a for a, role in enumerate(roles) if role == r] for r in ("spanned", "collapsed", "batching")
    )
    sizes = [rng.integers(seed % 10 > 0, size + 1) if axis in spanned else 1 for axis, size in enumerate(dims)]
    indexed = [axis for axis in rng.permutation(spanned + collapsed).tolist() if rng.random() < 0.7]
    listed = [dims[axis] for axis in batching] + rng.integers(seed % 15 > 0, 4, rng.integers(0, 3)).tolist()
    places = rng.permutation(len(listed) + 1).tolist()  # the last is the index vector's
    dtype = types("iu")[seed % 12]
    indices = rng.integers(0, 3, [*listed, len(indexed)]).astype(dtype)
    indices = np.where(rng.random(indices.shape) < 0.15, rng.choice(edge_values(dtype), indices.shape), indices)
    indices = indices.transpose(np.argsort(places))
    if len(indexed) == 1 and places[-1] == len(listed) and seed % 2:
        indices = indices[..., 0]
    rank = len(listed) + len(spanned)
    window = sorted(rng.permutation(rank)[: len(spanned)].tolist())
    inside, across = iter(sizes[axis] for axis in spanned), iter(np.delete((*indices.shape, 1), places[-1]))
    window_dims = [next(inside if at in window else across) for at in range(rank)]
    return (
        dims,
        sizes,
        indices,
        IndexAxes(window, collapsed, indexed, batching, places[: len(batching)], places[-1]),
        window_dims,
    )


def locate(index, rank, indices, axes):
    """The start of the window that an index of the windows lies in, and its offset in there."""
    listed = [at for axis, at in enumerate(index) if axis not in axes.window]
    where = [*listed[: axes.vector], slice(None), *listed[axes.vector :]]
    vector = (indices[..., None] if axes.vector == indices.ndim else indices)[tuple(where)]
    start = dict(zip(axes.indexed, map(int, vector))) | {
        a: where[b] for a, b in zip(axes.batching, axes.index_batching)
    }
    offset = dict(zip(axes.spanned(rank), (index[at] for at in axes.window)))
    return [start.get(axis, 0) for axis in range(rank)], [offset.get(axis, 0) for axis in range(rank)]


def gather_attrs(axes):
    names = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
    return dict(zip([*names.split(), "index_vector_dim"], axes))


def scatter_attrs(axes):
    names = "update_window_dims inserted_window_dims scatter_dims_to_operand_dims input_batching_dims"
    return dict(zip([*names.split(), "scatter_indices_batching_dims", "index_vector_dim"], axes))


@pytest.mark.parametrize("seed", range(150))
def test_gather(seed):
    dims, sizes, indices, axes, window_dims = random_case(seed)
    x = sample(types("biufc")[seed % len(types("biufc"))], dims, seed)
    wanted = np.empty(window_dims, x.dtype)
    for index in np.ndindex(wanted.shape):
        start, offset = locate(index, x.ndim, indices, axes)
        wanted[index] = x[tuple(min(max(s, 0), d - n) + o for s, o, d, n in zip(start, offset, dims, sizes))]
    assert_same(run(ops.gather, x, indices, slice_sizes=sizes, **gather_attrs(axes)), wanted)


def scattered(function, xs, indices, updates, sizes, axes):
    results = [x.copy() for x in xs]
    for index in np.ndindex(updates[0].shape):
        start, offset = locate(index, len(sizes), indices, axes)
        if all(0 <= s <= d - n for s, d, n in zip(start, xs[0].shape, sizes)):
            at = tuple(s + o for s, o in zip(start, offset))
            values = function(*(x[at] for x in results), *(x[index] for x in updates))
            for result, value in zip(results, values if len(xs) > 1 else [values]):
                result[at] = value
    return results


@pytest.mark.parametrize("seed", range(150))
def test_scatter(seed):
    dims, sizes, indices, axes, window_dims = random_case(seed)
    dtype = types("biufc")[seed % len(types("biufc"))]
    x, update = sample(dtype, dims, seed), sample(dtype, window_dims, seed + 1)
    for function in (ops.add, ops.multiply, ops.maximum, ops.minimum, lambda _, new: new, lambda old, _: old):
        result = run(ops.scatter, x, indices, update, to_apply=region(function, dtype, dtype), **scatter_attrs(axes))
        assert_same([result], scattered(function, [x], indices, [update], sizes, axes), (function, KIND[dtype]))

    def mix(a, b, c, d):
        return ops.add(ops.multiply(a, np.uint32(31)), c), ops.subtract(d, b)

    xs, updates = ([sample(dtype, shape, seed) for dtype in (U32, S32)] for shape in (dims, window_dims))
    results = run(ops.scatter, *xs, indices, *updates, to_apply=region(mix, U32, S32, U32, S32), **scatter_attrs(axes))
    assert_same(results, scattered(mix, xs, indices, updates, sizes, axes))


ROWS = IndexAxes([1], [0], [0], [], [], 1)


def test_scatter_rounds_after_each_update():
    x, ones, add = np.full((1, 1), 256, BF16), np.ones((9, 1), BF16), region(ops.add, BF16, BF16)
    assert_same(run(ops.scatter, x, np.zeros(9, S32), ones, to_apply=add, **scatter_attrs(ROWS)), x)


def test_gather_moves_strings():
    x = np.array([[b"a"], [b"b"]], object)
    assert ops.gather(x, np.array([1, 0]), slice_sizes=[1, 1], **gather_attrs(ROWS)).tolist() == [[b"b"], [b"a"]]


def test_gather_keeps_unknown_sizes():
    shapes = Shape.parse("f32[?,4]"), Shape.parse("s32[?,1]")
    assert str(ops.gather.infer(shapes, {"slice_sizes": [1, 4], **gather_attrs(ROWS)})[1]) == "f32[?,4]"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vector": 3}, "out of range"),
        ({"indexed": [0, 1]}, "entries"),
        ({"indexed": [2]}, "distinct axes"),
        ({"collapsed": [0, 0]}, "distinct axes"),
        ({"collapsed": []}, "entries"),
        ({"window": [2]}, "distinct axes"),
        ({"window": [2, 1], "collapsed": []}, "sorted"),
        ({"window": [], "batching": [1], "index_batching": [0]}, "batch sizes"),
        ({"window": [], "batching": [1], "index_batching": [1]}, "index_vector_dim"),
    ],
)
def test_bad_axes_are_refused(change, cause):
    x, indices, axes = np.zeros((3, 4), F32), np.zeros((2, 1), S32), ROWS._replace(**change)
    with pytest.raises(mm.Error, match=cause):
        ops.gather(x, indices, slice_sizes=[1, 4], **gather_attrs(axes))
    with pytest.raises(mm.Error, match=cause):
        ops.scatter(x, indices, x[:2], to_apply=region(ops.add, F32, F32), **scatter_attrs(axes))


def test_windows_must_fit():
    x, indices = np.zeros((3, 4), F32), np.zeros((2, 1), S32)
    for sizes, cause in (([1, 5], "does not fit"), ([2, 4], "must be 1"), ([0, 4], "must be 1")):
        with pytest.raises(mm.Error, match=cause):
            ops.gather(x, indices, slice_sizes=sizes, **gather_attrs(ROWS))
    for dims, cause in (((2, 5), "does not fit"), ((3, 4), "need updates")):
        with pytest.raises(mm.Error, match=cause):
            ops.scatter(x, indices, np.zeros(dims, F32), to_apply=region(ops.add, F32, F32), **scatter_attrs(ROWS))
