"""Native FFTs beside the interpreter's, which are in double precision."""

import numpy as np
import pytest

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.module import program_of

KINDS = ["FFT", "IFFT", "RFFT", "IRFFT"]


def operand(kind, batch, lengths, dtype):
    rng = np.random.default_rng(0)
    dims = (*batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    real, imag = rng.standard_normal((2, *dims)).astype(dtype)
    return real if kind == "RFFT" else real + 1j * imag


def check(kind, cases, dtype=np.float32, **options):
    """Each case is a batch's sizes and the transform's. They share one program, which compiles sooner."""

    def transforms(*xs):
        return [ops.fft(x, fft_type=kind, fft_length=lengths) for x, (_, lengths) in zip(xs, cases)]

    xs = [operand(kind, *case, dtype) for case in cases]
    executable = mm.compile(mm.trace(transforms, *xs), backend="native", **options)
    assert "left to the host" not in executable.source
    for case, got, wanted in zip(cases, executable(*xs), transforms(*xs), strict=True):
        assert got.dtype == wanted.dtype
        assert np.linalg.norm(got - wanted) <= 5 * np.finfo(dtype).eps * np.linalg.norm(wanted), case


@pytest.mark.parametrize("kind", KINDS)
def test_each_way_through_the_kernels(kind):
    rows = [((19,), (length,)) for length in (1, 2, 3, 6, 32, 35, 22 * 13)]
    check(kind, [*rows, ((), (120,)), ((2,), (5, 1, 18)), ((), (12, 35))])


@pytest.mark.parametrize("kind", KINDS)
def test_rewritten_lengths(kind):
    check(kind, [((2,), (1000,)), ((), (67, 3)), ((3,), (71,))])


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["host", "sse4"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_many_lengths(kind, dtype, cpu, monkeypatch):
    monkeypatch.setenv("MINORMAJOR_CPU", cpu)
    short = [((5,), (length,)) for length in (*range(1, 20), 59, 61 * 4, 2048)]
    check(
        kind, [*short, ((), (2**16,)), ((5,), (3**9,)), ((), (2 * 4099,)), ((), (9000, 2)), ((2,), (9, 20, 33))], dtype
    )


@pytest.mark.parametrize("kind", KINDS)
def test_any_layout_with_no_passes(kind):
    x = operand(kind, (3,), (6, 10), np.float32)
    module = mm.trace(lambda x: ops.fft(x, fft_type=kind, fft_length=(6, 10)), x)
    for instruction, order in zip(program_of(module).entry, [(0, 2, 1), (1, 0, 2)]):
        instruction.shape = instruction.shape.with_layout(order)
    got = mm.compile(module, backend="native", passes=())(x)
    np.testing.assert_allclose(got, ops.fft(x, fft_type=kind, fft_length=(6, 10)), atol=1e-5)


@pytest.mark.parametrize("length", [16, 15, 1024, 67])
def test_a_nan_stays_in_its_row_and_unread_parts_stay_unread(length):
    x = operand("IRFFT", (3,), (length,), np.float32)
    x[0, 1] = np.nan
    x.imag[1, 0] = np.nan
    got = mm.jit(lambda x: ops.fft(x, fft_type="IRFFT", fft_length=(length,)), backend="native")(x)
    assert np.isnan(got[0]).any()
    assert np.isfinite(got[1:]).all()
