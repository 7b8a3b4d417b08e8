import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minormajor as mm
from minormajor import Literal
from minormajor.ir.types import dtypes
from minormajor.ir.types.layout import has_layout

REALS = [dtypes.NAME[dtype] for dtype in dtypes.NUMERIC if dtypes.KIND[dtype] != "c"]


@st.composite
def literals(draw):
    dtype = draw(st.sampled_from(dtypes.NUMERIC))
    dims = draw(st.lists(st.integers(0, 3), max_size=4))
    raw = np.frombuffer(draw(st.randoms()).randbytes(math.prod(dims) * dtype.itemsize), np.uint8)
    raw = raw & (1 if dtype == dtypes.PRED else (1 << min(8, dtypes.BITS[dtype])) - 1)
    return Literal(raw.view(dtype).reshape(dims), layout=draw(st.permutations(range(len(dims)))))


@given(st.recursive(literals(), lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=4).map(Literal))
def test_round_trips_keep_every_bit(literal):
    for twin in (Literal(literal.to_numpy()), pickle.loads(pickle.dumps(literal)), Literal(literal)):
        assert twin == literal and hash(twin) == hash(literal)
    assert pickle.loads(pickle.dumps(literal)).shape == Literal(literal).shape == literal.shape


@given(literals())
def test_arrays_come_back_in_the_layout(literal):
    array = literal.to_numpy()
    assert has_layout(array, literal.shape.layout_vector()) and array.flags.writeable
    assert str(literal).startswith(str(literal.shape))


def test_copies_are_deep_and_literals_immutable():
    source = np.arange(4.0)
    literal = Literal((source, [source]))
    source[0] = literal.to_numpy()[0][1] = 9
    assert literal == Literal(([0.0, 1, 2, 3], [[0.0, 1, 2, 3]]))
    with pytest.raises(ValueError):
        np.asarray(literal[0]).flags.writeable = True
    with pytest.raises(AttributeError):
        literal.shape = None


def test_equality_is_by_bits():
    assert Literal(math.nan) == Literal(math.nan)
    assert Literal(0.0) != Literal(-0.0)
    assert Literal(1, "s32") != Literal(1, "u32")
    assert Literal([1]) != Literal([[1]])
    assert Literal([b"a" * 50]) == Literal(["a" * 50]) != Literal([b"b"])
    assert Literal([[1, 2], [3, 4]], layout=(0, 1)) == Literal([[1, 2], [3, 4]])


@pytest.mark.parametrize("name", REALS)
def test_special_values_against_every_value_of_the_type(name):
    dtype = dtypes.BY_NAME[name]
    assert float(Literal.one(name).first()) == 1
    if name != "f8e8m0fnu":
        assert Literal.zero(name) == Literal.zeros(f"{name}[]")
    if dtype.itemsize <= 2 and dtype != dtypes.PRED:
        every = np.arange(1 << dtypes.BITS[dtype]).astype(dtypes.unsigned_type(dtype)).view(dtype)
        with np.errstate(invalid="ignore"):
            values = every.astype(np.float64)
        assert float(Literal.lowest(name).first()) == np.nanmin(values)
        assert float(Literal.highest(name).first()) == np.nanmax(values)
        assert float(Literal(every[~np.isnan(values)]).max()) == np.nanmax(values)
        if np.isnan(values).any():
            assert math.isnan(Literal.nan(name).first()) and math.isnan(Literal(every).max())
        else:
            with pytest.raises(mm.Error, match="has no NaN"):
                Literal.nan(name)


GRID = Literal([[1, 2, 3], [4, 5, 6]], "s32", layout=(0, 1))


@pytest.mark.parametrize(
    ("literal", "text"),
    [
        (GRID, "s32[2,3]{0,1} {{1, 2, 3}, {4, 5, 6}}"),
        (Literal([2**64 - 1, 1], "u64"), "u64[2] {18446744073709551615, 1}"),
        (Literal(1 + 2**-8 + 2**-40, "bf16").convert("bf16", "f64"), "f64[] 1.0078125"),
        (Literal.from_bits(0b0110, 5), "pred[5] {false, true, true, false, false}"),
        (Literal([2**70, 0.5], "f32").convert("f32", "f64"), "f64[2] {1.1805916207174113e+21, 0.5}"),
        (Literal(np.zeros((6,) * 6, bool)), "pred[6,6,6,6,6,6] {...}"),
        (Literal.from_text("é\0"), "u8[3] {195, 169, 0}"),
        (Literal.lowest("f32"), "f32[] -inf"),
        (Literal.highest("u64"), "u64[] 18446744073709551615"),
        (Literal.highest("pred"), "pred[] true"),
        (Literal.nan("c64"), "c64[] (nan+nanj)"),
        (Literal.full("s8[2,1]{0,1}", 7), "s8[2,1]{0,1} {{7}, {7}}"),
        (Literal.zeros("(f32[1], (token[], string[1]))"), "(f32[1] {0.0}, (token[], string[1] {b''}))"),
        (Literal.identity(2, "s8"), "s8[2,2] {{1, 0}, {0, 1}}"),
        (Literal.linspace(0, 3, "f32[2,2]"), "f32[2,2] {{0.0, 1.0}, {2.0, 3.0}}"),
        (Literal([1, 2]).project(2, 1), "s64[2,1,2] {{{1, 2}}, {{1, 2}}}"),
        (Literal.generate("s32[2,2]", lambda at: 10 * at[0] + at[1]), "s32[2,2] {{0, 1}, {10, 11}}"),
        (GRID.replace((1, 0), 9), "s32[2,3]{0,1} {{1, 2, 3}, {9, 5, 6}}"),
        (GRID.reshape((3, 2), (0, 1)), "s32[3,2]{0,1} {{1, 4}, {2, 5}, {3, 6}}"),
        (GRID.reshape((3, 2)), "s32[3,2] {{1, 2}, {3, 4}, {5, 6}}"),
        (Literal((1.5, (2, Literal.token()))).convert("f64", "f16"), "(f16[] 1.5, (s64[] 2, token[]))"),
        (Literal(np.arange(2000)), "s64[2000] {0, 1, 2, ..., 1997, 1998, 1999}"),
        (Literal(np.ones(1, ">f4")), "f32[1] {1.0}"),
    ],
)
def test_construction_and_printing(literal, text):
    assert str(literal) == text


def test_reading():
    assert (GRID.first(), GRID[1, 2], GRID[-1, 0], GRID.max()) == (1, 6, 4, 6)
    assert not np.signbit(Literal([-0.0, 0.0, -0.0]).max())
    assert Literal([1 + 5j, 2 - 1j, 2]).max() == 2
    assert [Literal(x).as_int() for x in (True, [[3]], 3.0, [3, 4], (3,))] == [1, 3, None, None, None]
    assert Literal(-3, "s4").as_int() == -3
    assert int(Literal(2**64 - 1)) == 2**64 - 1


def test_normal_is_seeded():
    samples = Literal.normal("f32[100,100]", mean=5, stddev=2, seed=1)
    assert samples == Literal.normal("f32[100,100]{0,1}", 5, 2, seed=1) != Literal.normal("f32[100,100]", 5, 2, seed=2)
    assert [np.mean(samples.to_numpy()), np.std(samples.to_numpy())] == pytest.approx([5, 2], abs=0.1)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: GRID[7, 8], r"\{7, 8\}"),
        (lambda: GRID.replace([0], 1), r"\{0\}"),
        (lambda: GRID.reshape([5]), "cannot fill"),
        (lambda: int(GRID), "not an integer scalar"),
        (lambda: Literal([]).max(), "no largest"),
        (lambda: Literal([]).first(), "out of range"),
        (lambda: Literal((1,)).first(), "tuple"),
        (lambda: Literal([[1], [2, 3]]), "cannot read"),
        (lambda: Literal(2**70), "past 64 bits"),
        (lambda: Literal(300, "u8"), "does not fit"),
        (lambda: Literal(np.zeros(1, "m8[s]")), "timedelta64"),
        (lambda: Literal([None]), "object"),
        (lambda: Literal([1], layout=(0, 1)), "layout"),
        (lambda: Literal.nan("s32"), "has no NaN"),
        (lambda: Literal.zero("f8e8m0fnu"), "has no zero"),
        (lambda: Literal.lowest("c64"), "no lowest"),
        (lambda: Literal.from_bits(8, 3), "mask"),
        (lambda: Literal.full("f32[?]", 0), "known sizes"),
        (lambda: Literal.full("f32[1000000,1000000,1000]", 0), "too large"),
        (lambda: Literal.normal("s32[2]"), "floating"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(mm.Error, match=message):
        action()
