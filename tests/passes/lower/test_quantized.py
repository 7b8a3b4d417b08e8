"""Quantized weights, which a product widens as it loads them. The numbers make sums exact in any order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from properties import fenced_for

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.program.trace import trace_region
from minormajor.ir.types.dtypes import BF16, F32, S8
from minormajor.ir.types.shape import array_shape

RNG = np.random.default_rng(0)


def _joined(parts, axis):
    """The new axis, merged into this one as its minor part."""
    shape = list(parts.shape)
    shape[axis : axis + 2] = [-1]
    return parts.reshape(shape)


def _shifted(w, axis):
    shifts = (4 * jnp.arange(8, dtype=w.dtype)).reshape(-1, *[1] * (w.ndim - 1 - axis))
    return _joined((jnp.expand_dims(w, axis + 1) >> shifts) & 15, axis)


# The stored type, how many numbers each element holds, and what unpacks them along an axis.
STORAGES = {
    "s8": (jnp.int8, 1, None),
    "u8": (jnp.uint8, 1, None),
    "s4": (jnp.int4, 1, None),
    "f4": (jnp.float4_e2m1fn, 1, None),
    "f8": (jnp.float8_e4m3fn, 1, None),
    "nibbles": (jnp.uint8, 2, lambda w, axis: _joined(jnp.stack([w & 15, w >> 4], axis + 1), axis)),
    "halves": (jnp.uint8, 2, lambda w, axis: jnp.concatenate([w >> 4, w & 15], axis)),
    "signed nibbles": (jnp.int8, 2, lambda w, axis: _joined(jnp.stack([w << 4 >> 4, w >> 4], axis + 1), axis)),
    "crumbs": (jnp.uint8, 4, lambda w, axis: _joined(jnp.stack([w >> n & 3 for n in (0, 2, 4, 6)], axis + 1), axis)),
    "words": (jnp.int32, 8, _shifted),
    "bitcast": (
        jnp.uint8,
        2,
        lambda w, axis: _joined(jnp.moveaxis(lax.bitcast_convert_type(w, jnp.int4), -1, axis + 1), axis),
    ),
}


def _stored(rng, dims, dtype):
    if dtype == jnp.float8_e4m3fn:
        return (rng.integers(-15, 16, dims) / 4).astype(dtype)
    if dtype in (jnp.int4, jnp.float4_e2m1fn):
        return rng.integers(0, 16, dims, np.uint8).view(dtype)
    return rng.integers(0, 256, (*dims, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


def quantized_product(rng, storage, rows, dtype, is_plain=False):
    """A function and its arguments. If it `is_plain`, a product must be able to widen the weights itself."""
    stored_type, packed, unpack = STORAGES[storage]
    group = 16 * packed * rng.choice([1, 2, 4, 5] if packed < 4 else [1, 2]).item()
    is_grouped = rng.random() < 0.7
    k = group * rng.choice([2, 4 if is_plain else 3, 1100 // group * 2 + 2]).item() + (
        0 if is_grouped or is_plain else packed * 3
    )
    n = 16 * packed * (2**15 // (16 * packed * k) + rng.integers(1, 4).item()) + (
        0 if is_plain else packed * rng.integers(9).item()
    )
    batch = (2,) * (rng.random() < 0.2)
    k_is_minor, packs_k, is_on_the_left, has_zero, scales_are_turned = rng.random(5) < [0.5, 0.7, 0.3, 0.4, 0.2]
    k_axis, n_axis = (len(batch) + at for at in ((1, 0) if k_is_minor else (0, 1)))
    dims = [*batch, *((n, k) if k_is_minor else (k, n))]
    groups = k // group if is_grouped else 1
    small = [groups if axis == k_axis else size for axis, size in enumerate(dims)]
    packed_axis = k_axis if packs_k or is_plain else n_axis
    dims[packed_axis] //= packed

    def function(x, w, scales, zeros):
        w = (unpack(w, packed_axis) if unpack else w).astype(dtype)
        scales, zeros = (y.repeat(k // groups, k_axis) for y in (scales.mT if scales_are_turned else scales, zeros))
        w = (w - zeros.astype(dtype) if has_zero else w) * scales
        w = w.mT if k_is_minor else w
        return jnp.matmul(*((w.mT, x.mT) if is_on_the_left else (x, w)), preferred_element_type=jnp.float32)

    scales = rng.choice([-1.125, 0.5, 1, 1.375], small).astype(dtype)  # so that bf16 has to round
    x = rng.integers(-2, 3, (*batch, rows, k)).astype(dtype)
    zeros = rng.integers(0, 9, small).astype(np.uint8)
    return function, [
        x,
        _stored(rng, dims, stored_type),
        scales.swapaxes(-1, -2).copy() if scales_are_turned else scales,
        zeros,
    ]


def compiled_and_checked(function, *args):
    module = mm.from_stablehlo(jax.jit(function, keep_unused=True).lower(*args).as_text())
    executable = mm.compile(module, "native")
    expected = mm.compile(module, "interpreter")(*args)
    for at_end in (False, True):
        np.testing.assert_array_equal(executable(*fenced_for(executable, args, at_end)), expected)
    return executable


def whole(*dims, dtype=F32):
    return RNG.integers(-3, 4, dims).astype(dtype)


def steps_of(executable):
    text = str(executable.module)
    return text.count(" mapped-dot("), text.count(" dot(")


@pytest.mark.parametrize("storage", STORAGES)
def test_weights_are_never_widened_whole(some_width, storage):
    number = list(STORAGES).index(storage)
    rows = [1, 3, 20, 70][number % 4]
    function, args = quantized_product(np.random.default_rng(number), storage, rows, [F32, BF16][number % 3 == 0], True)
    assert steps_of(compiled_and_checked(function, *args)) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_any_sizes(some_width, seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice([1, 2, 5, 9, 16, 33, 100]).item()
    function, args = quantized_product(rng, list(STORAGES)[seed % len(STORAGES)], rows, [F32, BF16][rng.integers(2)])
    compiled_and_checked(function, *args)


@pytest.mark.parametrize("scale", [2.0**-130, np.inf, np.nan])
def test_odd_scales_in_a_large_product_of_bf16(scale):
    x, w, scales = np.zeros((40, 256), BF16), whole(160, 256, dtype=S8), np.ones((160, 1), BF16)
    x[:, 77], scales[150] = 2.0**100, scale
    with np.errstate(invalid="ignore"):
        compiled_and_checked(lambda x, w, s: jnp.matmul(x, (w * s).T, preferred_element_type=F32), x, w, scales)


@pytest.mark.parametrize("is_widened_first", [False, True])
def test_a_scan_reads_each_layer_where_it_lies(is_widened_first):
    def widened(w, scales):
        return lax.bitcast_convert_type(w, jnp.int4).reshape(*w.shape[:-1], -1).astype(F32) * scales

    def function(x, *layers):
        def layer(x, w):
            return jnp.sign(x @ (w if is_widened_first else widened(*w)).T), None

        return lax.scan(layer, x, widened(*layers) if is_widened_first else layers)[0]

    args = whole(2, 256), RNG.integers(0, 256, (3, 256, 128), np.uint8), whole(3, 256, 1)
    executable = compiled_and_checked(function, *args)
    assert steps_of(executable) == (1, 0)
    assert mm.explain(executable).peak_bytes < args[1][0].nbytes


@pytest.mark.filterwarnings("ignore:.*is copied on every call")
def test_parts_in_any_layouts():
    def function(*xs):
        body = trace_region(lambda w, s: ops.convert(w, dtype=F32) * s, [array_shape(S8), array_shape(F32)])
        axes = {"lhs_batch_dims": (0,), "rhs_batch_dims": (1,), "rhs_contracting_dims": (3, 0)}
        return ops.mapped_dot(*xs, dtype=F32, lhs_contracting_dims=(2, 3), to_apply=body, **axes)

    for rows, scales in [(1, (1, 17, 19, 32)), (9, (18, 1, 19, 1)), (40, (18, 17, 1, 32))]:
        args = whole(17, rows, 32, 18), whole(18, 17, 19, 32, dtype=S8), whole(*scales)
        for _ in range(2):
            layouts = [tuple(RNG.permutation(4).tolist()) for _ in args]
            assert np.array_equal(mm.jit(function, "native", in_layouts=layouts)(*args), function(*args))
    assert np.array_equal(mm.jit(function, "xla")(*args), function(*args))
    with pytest.raises(mm.Error, match="or 1 in their place"):
        function(*args[:2], whole(18, 17, 2, 32))
