"""Partial and bounded shapes, layout vectors, and shapes as NumPy pairs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minormajor as mm

parse = mm.Shape.parse


@st.composite
def arrays(draw):
    dims = draw(st.lists(st.none() | st.integers(0, 4), max_size=4))
    layout = draw(st.none() | st.permutations(range(len(dims))))
    return mm.Shape(draw(st.sampled_from(["f32", "bf16", "s4", "pred", "c64", "string"])), dims, layout)


shapes = st.recursive(
    arrays() | st.just(parse("token[]")), lambda inner: st.lists(inner, max_size=3).map(mm.Shape.tuple_of), max_leaves=6
)


def test_queries_may_answer_unknown():
    partial, unranked = parse("f32[?,3]"), parse("f32[*]")
    assert (partial.rank, partial.dim(0), partial.dim(-1), partial.size) == (2, None, 3, None)
    assert (unranked.rank, unranked.dims, unranked.dim(5)) == (None, None, None)
    with pytest.raises(IndexError):
        partial.dim(-3)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (parse("f32[*]").with_rank(2), "f32[?,?]"),
        (parse("f32[*]").with_rank_at_least(2).with_rank_at_most(3), "f32[*]"),
        (parse("f32[?,3]").merge(parse("s32[2,?]")), "f32[2,3]"),
        (parse("f32[*]").merge(parse("f32[<=4]")), "f32[<=4]"),
        (parse("f32[<=8]").merge(parse("f32[<=4]")), "f32[<=4]"),
        (parse("f32[?]").concatenate(parse("f32[2,3]")), "f32[?,2,3]"),
        (parse("f32[?]").concatenate(parse("f32[*]")), "f32[*]"),
        (parse("f32[2,?,4]").subshape(-2), "f32[?,4]"),
        (parse("f32[2,?,4]").subshape(0, -1), "f32[2,?]"),
        (parse("f32[*]").subshape(1), "f32[*]"),
        (parse("f32[<=2,3]").concatenate([None]).merge([None, 3, 5]).subshape(0, None, 2), "f32[<=2,5]"),
        (mm.Shape.scalar("s32"), "s32[]"),
        (mm.Shape.vector("s32"), "s32[?]"),
        (parse("f32[?,3]{0,1}").bounded([8, 3]), "f32[<=8,3]{1,0}"),
    ],
)
def test_derived_shapes(found, expected):
    assert str(found) == expected


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: parse("f32[2]").with_rank(2), "must have rank 2"),
        (lambda: parse("f32[2]").with_rank(None), "an integer"),
        (lambda: parse("f32[2]").subshape(0.5), "sub-shape"),
        (lambda: parse("f32[2]").with_rank_at_least(2), "at least 2"),
        (lambda: parse("f32[2]").with_rank_at_most(0), "at most 0"),
        (lambda: parse("f32[2]").merge(parse("f32[3]")), "sizes"),
        (lambda: parse("f32[2]").merge(parse("f32[2,1]")), "ranks"),
        (lambda: parse("f32[9]").merge(parse("f32[<=8]")), "bound"),
        (lambda: parse("f32[?,3]").bounded([8]), "has rank 2"),
        (lambda: parse("f32[*]").bounded([8]), "unknown rank"),
        (lambda: parse("f32[?]").bounded(None), "unknown rank"),
        (lambda: parse("f32[?,3]").bounded([None, 3]), "unknown bound"),
        (lambda: parse("f32[?,3]").bounded([8, 4]), "contradicts"),
        (lambda: parse("f32[?]").bounded([2**70]), "too large"),
        (lambda: parse("(f32[2])").dims, "tuple"),
        (lambda: parse("(f32[2])").bounded([2]), "tuple"),
        (lambda: parse("f32[2,3]").with_layout_vector([0]), "too few"),
        (lambda: parse("(f32[2,3], f32[])").with_layout_vector([0, 1, 0]), "too many"),
        (lambda: parse("f32[2,3]").with_layout_vector([1, 1]), "repeated"),
        (lambda: parse("f32[2,3]").with_layout_vector([0, 2]), "out of range"),
        (lambda: parse("f32[2,3]").with_layout_vector([-1, 0]), "out of range"),
        (lambda: parse("f32[*]").layout_vector(), "unknown rank"),
        (lambda: mm.Shape.from_numpy((np.dtype("M8[s]"), ())), "datetime64"),
        (lambda: mm.Shape.from_numpy((object, (2, 3))), "pair"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(mm.Error, match=message):
        action()


def test_layout_vector_joins_nested_leaves():
    shape = parse("(f32[2,3]{0,1}, (token[], s32[], u8[4,5,6]), f32[7]{0})")
    assert shape.layout_vector() == [0, 1, -1, -1, -1, 0]
    filled = shape.with_layout_vector([-1, -1, 1, 2, 0, -1], default=lambda leaf: range(leaf.rank))
    assert str(filled) == "(f32[2,3]{0,1}, (token[], s32[], u8[4,5,6]{1,2,0}), f32[7]{0})"


def test_numpy_pairs():
    expected = np.dtype(object), ((np.dtype("f4"), (2, None)), (np.dtype(object), ()))
    assert parse("(f32[2,?], ())").to_numpy() == expected


@given(shapes)
def test_round_trips(shape):
    assert shape.without_layout().with_layout_vector(shape.layout_vector()) == shape
    assert mm.Shape.from_numpy(shape.to_numpy()) == shape.without_layout()
    assert parse(str(shape)) == shape
