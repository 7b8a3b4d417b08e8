import pickle

import pytest

import minormajor as mm

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        # Sizes that TPUs have reported.
        ("u32[12582912,1]{1,0:T(8,128)}", 6 * GIB),
        ("pred[64,512,2048]{2,1,0:T(8,128)E(32)}", 256 * MIB),
        ("s32[2048,1,128,128,4]{4,3,2,0,1:T(8,128)}", 16 * GIB),
        ("bf16[2048,1,2048,128]{0,1,3,2:T(4,128)(2,1)}", 4 * GIB),
        # By the definition.
        ("f32[3,5]{1,0:T(2,2)}", 4 * 6 * 4),
        ("f32[2,7,8,11,10]{4,3,2,1,0:T(*,*,2,*,3)}", 112 * 111 * 4),
        ("s8[3,4]{1,0:T(3,4)(2,1)}", 16),
        ("f32[]{:T(256)}", 1024),
        ("s4[7]{0:E(4)}", 4),
        ("f32[5]{0:L(16)S(1)}", 64),
        ("f32[0,5]{1,0:T(8,128)}", 0),
        ("f32[9]{0:D(C)P(f32[4]{0:T(128)})}", 36),
        ("(f32[3], (f32[3]{0:T(128)}))", 12 + 512),
        ("f32[?]{0:T(128)}", None),
    ],
)
def test_padded_size(text, nbytes):
    assert mm.Shape.parse(text).padded_nbytes == nbytes


@pytest.mark.parametrize(
    "suffix", ["T(8,128)(2,1)L(1024)#(u32)*(u64)E(16)S(5)SC(0:4,8)(1:2)M(8)", "D(D,C+~)P((s32[3]{0:T(2)}, f32[3]{0}))"]
)
def test_all_that_xla_writes_prints_back(suffix):
    text = f"bf16[16,4]{{1,0:{suffix}}}"
    shape = mm.Shape.parse(text)
    assert str(shape) == str(pickle.loads(pickle.dumps(shape))) == text


def test_a_built_layout_equals_the_written_one():
    layout = mm.Layout((1, 0), tiles=[(-1, 128), (2, 1)], element_bits=4, memory_space=1)
    assert layout == mm.Shape.parse("s4[2,3]{1,0:T(*,128)(2,1)E(4)S(1)}").layout != mm.Layout((1, 0))
    assert (layout.tiles, layout.element_bits, layout.memory_space) == (((-1, 128), (2, 1)), 4, 1)
    assert eval(repr(layout), {"Layout": mm.Layout}) == layout


@pytest.mark.parametrize("tiles", [(8, 128), [()], [(0, 8)], [(8, -1)], [(2.5,)], "T(8)", None, [(1,)] * 99])
def test_bad_tiles_are_refused(tiles):
    with pytest.raises(mm.Error, match="tile"):
        mm.Layout((1, 0), tiles=tiles)


@pytest.mark.parametrize("suffix", ["T(0,8)", "T(a)", "T()", "E(-4)", "S(x)"])
def test_bad_written_tiles_are_refused(suffix):
    with pytest.raises(mm.Error, match="invalid"):
        mm.Shape.parse(f"f32[2,3]{{1,0:{suffix}}}")
