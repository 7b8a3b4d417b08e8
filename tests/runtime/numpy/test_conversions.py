import numpy as np
import pytest

from minormajor.ir.types.convert import convert
from minormajor.ir.types.dtypes import F32, NAME, NUMERIC, is_narrow_float
from minormajor.runtime.numpy.conversions import converter, rounder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # generated code silences these
NARROW = pytest.mark.parametrize("dtype", list(filter(is_narrow_float, NUMERIC)), ids=NAME.get)


def assert_same(got, want):
    assert got.dtype == want.dtype
    got, want = convert(got, np.dtype("c16")).real, convert(want, np.dtype("c16")).real
    assert np.all(((got == want) & (np.signbit(got) == np.signbit(want))) | (np.isnan(got) & np.isnan(want)))


def floats_around_every_tie(dtype):
    """Each setting of the bits that `dtype` can keep and of the next, over zeros, a last one, and ones."""
    dropped = 12 if dtype == np.float16 else 15
    upper = np.arange(1 << (32 - dropped), dtype=np.uint32) << dropped
    return (upper[:, None] | np.array([0, 1, (1 << dropped) - 1], np.uint32)).view(F32).ravel()


def applied(conversion, x, dtype):
    out = np.empty(x.shape, dtype)
    conversion(x, out)
    return out


@NARROW
def test_widening_every_bit_pattern(dtype):
    x = np.arange(1 << 16).astype(f"u{dtype.itemsize}").view(dtype)
    assert_same(applied(converter(dtype, F32), x, F32), convert(x, F32))


@NARROW
def test_narrowing_and_rounding_around_every_tie(dtype):
    x = floats_around_every_tie(dtype)
    want = convert(x, dtype)
    assert_same(applied(converter(F32, dtype), x, dtype), want)
    assert_same(applied(rounder(dtype), x, F32), convert(want, F32))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("dims", [(), (0, 3), (5, 7), (70, 90), (3, 400, 300)])
def test_any_strides_and_in_place(name, dims):
    dtype = np.dtype(name)
    x = np.array(np.random.default_rng(0).standard_normal(dims), F32)
    want = convert(x, dtype)
    strided = np.empty((*dims[::-1], 2), dtype)[..., 0].T
    converter(F32, dtype)(x, strided)
    assert_same(strided, want)
    wide = np.empty((2, *dims), F32, order="F")
    converter(dtype, F32)(strided, wide)
    assert_same(wide, np.broadcast_to(convert(want, F32), wide.shape))
    rounder(dtype)(x.T, x.T)
    assert_same(x, convert(want, F32))


def test_conversion_between_any_two_types():
    values = np.array([0, -0.0, 1, -1, 2.5, 1 + 2**-11 + 2**-40, 300, -1e10, 1e30, np.inf, np.nan, 2j])
    for source in NUMERIC:
        x = convert(values, source)
        for target in NUMERIC:
            assert_same(applied(converter(source, target), x, target), convert(x, target))
