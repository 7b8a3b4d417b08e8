"""Runs a module whose sizes vary with poison in all of its padding, for comparing with the interpreter."""

import numpy as np

import minormajor as mm
from minormajor.ir.types.dtypes import KIND

RESIZING = """
HloModule m
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  x = f32[8,3] parameter(0)
  n = s32[] parameter(1)
  y = f32[<=8,3] set-dimension-size(x, n), dimensions={0}
  m = s32[] get-dimension-size(y), dimensions={0}
  three = s32[] constant(3)
  all = s32[] multiply(m, three)
  turned = f32[3,<=8] transpose(y), dimensions={1,0}
  flat = f32[<=24] dynamic-reshape(turned, all)
  zero = f32[] constant(0)
  total = f32[3] reduce(y, zero), dimensions={0}, to_apply=sum
  ROOT r = (f32[<=24], f32[3], s32[]) tuple(flat, total, m)
}
"""


def codes_of(exe):
    """Each program that the executable has compiled at a capacity."""
    return [code for variant in exe._varying._variants for code in variant.codes]


def poison(buffer, rng):
    """NaNs, infinities and huge numbers among floats, and any bits among the rest."""
    if KIND[buffer.dtype] in "fc":
        buffer[...] = rng.choice([np.nan, np.inf, -np.inf, 3e4, -3e4], buffer.shape).astype(buffer.dtype)
    else:
        buffer[...] = rng.integers(-(2**31), 2**31, buffer.shape).astype(buffer.dtype)


def run_poisoned(exe, *args):
    """It runs twice, since the first call makes the buffers. The call must have been padded."""
    exe(*args)
    assert exe._fit is not None, "the module was specialized"
    rng = np.random.default_rng(0)
    for buffers in exe._fit.code.idle:
        for buffer in buffers.values():
            poison(buffer, rng)
    return exe(*args)


def assert_same(found, wanted, rtol=1e-4):
    found, wanted = (x if isinstance(x, tuple) else (x,) for x in (found, wanted))
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and ours.flags.c_contiguous
        if KIND[ours.dtype] in "fc":
            np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), rtol, rtol)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check_lengths(module, arguments_for, lengths, backend="numpy", reference=None):
    """Gives the executable."""
    exe = mm.compile(module, backend=backend)
    reference = reference or mm.compile(module, backend="interpreter")
    for length in lengths:
        args = arguments_for(length)
        assert_same(run_poisoned(exe, *args), reference(*args))
    return exe
