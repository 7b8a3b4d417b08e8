"""The ops that expand, each against JAX or NumPy."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jaxlib import _hlo

import minormajor as mm

RNG = np.random.default_rng(0)
Ragged = jax.lax.RaggedDotDimensionNumbers


def normal(*dims):
    return RNG.standard_normal(dims, np.float32)


def assert_close(ours, theirs):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert x.shape == y.shape and x.dtype == y.dtype
        np.testing.assert_allclose(np.float32(x), np.float32(y), 1e-4, 1e-4)


def through_text(module):
    _hlo.hlo_module_from_text(str(module))
    return mm.parse(str(module))


@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "numbers"),
    [
        ((90, 4), (5, 4, 3), [37, 0, 1, 40, 2], Ragged((([1], [1]), ([], [])), [0], [0])),
        ((20, 4), (4, 2, 3), [15, 15], Ragged((([1], [0]), ([], [])), [0], [1])),
        ((2, 3, 20, 2, 4), (3, 2, 4, 5), RNG.integers(0, 8, (2, 3, 3)), Ragged((([4], [2]), ([0], [1])), [2], [0])),
        ((4, 50), (50, 3), [0, 33, 10], Ragged((([1], [0]), ([], [])), [1], [])),
        ((2, 4, 3, 20), (3, 20, 2, 5), RNG.integers(0, 9, (2, 3, 2)), Ragged((([2, 3], [0, 1]), ([0], [2])), [3], [])),
        ((6, 4, 3), (6, 3, 2), [2, 4], Ragged((([2], [1]), ([0], [0])), [0], [])),
    ],
)
def test_a_ragged_dot(lhs, rhs, sizes, numbers):
    def function(*args):
        return jax.lax.ragged_dot_general(*args, numbers)

    args = normal(*lhs), normal(*rhs), np.int32(sizes)
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    attrs = {"lhs_ragged_dims": numbers.lhs_ragged_dimensions, "rhs_group_dims": numbers.rhs_group_dimensions}
    attrs |= {"lhs_contracting_dims": lhs_contracting, "rhs_contracting_dims": rhs_contracting}
    attrs |= {"lhs_batch_dims": lhs_batch, "rhs_batch_dims": rhs_batch}
    module = through_text(mm.trace(lambda *xs: mm.ops["ragged-dot"](*xs, dtype=np.float32, **attrs), *args))
    wanted = jax.jit(function)(*args)
    assert_close(mm.compile(module, backend="interpreter")(*args), wanted)
    if len(lhs) == 2:
        assert_close(mm.compile(module, backend="native")(*args), wanted)


def test_a_ragged_dot_that_jax_lowered_for_a_tpu():
    args = normal(6, 4), normal(2, 4, 3), np.int32([1, 4])
    module = mm.from_stablehlo(jax.jit(jax.lax.ragged_dot).trace(*args).lower(lowering_platforms=("tpu",)).as_text())
    assert module.instructions[-1].op.name == "ragged-dot"
    assert_close(mm.compile(module)(*args), jax.jit(jax.lax.ragged_dot)(*args))


def test_a_nan_stays_in_its_group_and_the_op_runs_at_once():
    lhs, rhs = normal(4, 2), normal(2, 2, 2)
    rhs[0] = np.nan
    attrs = {"lhs_contracting_dims": [1], "rhs_contracting_dims": [1], "lhs_ragged_dims": [0], "rhs_group_dims": [0]}
    y = mm.ops["ragged-dot"](lhs, rhs, np.uint8([1, 2]), dtype=np.float32, **attrs)
    assert_close(y, np.concatenate([lhs[:1] @ rhs[0], lhs[1:3] @ rhs[1], np.zeros((1, 2), np.float32)]))
    with pytest.raises(mm.Error, match="an axis of 3 groups"):
        mm.ops["ragged-dot"](lhs, rhs, np.int32([1, 1, 1]), dtype=np.float32, **attrs)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, np.float32])
def test_a_scaled_dot_from_jax(dtype):
    def function(a, b, a_scale, b_scale):
        numbers = ((2,), (1,)), ((0,), (0,))
        return jax.lax.scaled_dot(
            a, b, lhs_scale=a_scale, rhs_scale=b_scale, dimension_numbers=numbers, preferred_element_type=np.float32
        )

    a, b = normal(2, 3, 64).astype(dtype), normal(2, 64, 5).astype(dtype)
    a_scale, b_scale = (2.0 ** RNG.integers(-3, 3, dims) for dims in ((2, 3, 2), (2, 2, 5)))
    args = a, b, a_scale.astype(ml_dtypes.float8_e8m0fnu), b_scale.astype(ml_dtypes.float8_e8m0fnu)
    module = through_text(mm.from_jax(function, *args))
    assert "scaled-dot" in [node.op.name for node in module.instructions]
    a, b = (np.float64(x.astype(ml_dtypes.bfloat16)) for x in (a, b))
    assert_close(mm.compile(module)(*args), np.float32((a * a_scale.repeat(32, 2)) @ (b * b_scale.repeat(32, 1))))


def test_the_batch_norms():
    def normalized(x, scale, offset):
        return (
            scale[:, None] * (x - x.mean((0, 2), keepdims=True)) / (x.var((0, 2), keepdims=True) + 0.25) ** 0.5
            + offset[:, None]
        )

    module = through_text(
        mm.parse("""
        x = f32[4,3,2] parameter(0)  scale = f32[3] parameter(1)  offset = f32[3] parameter(2)
        dy = f32[4,3,2] parameter(3)
        trained = batch-norm-training(x, scale, offset), epsilon=0.25, feature_index=1
        y = batch-norm-inference(x, scale, offset, trained#1, trained#2), epsilon=0.25, feature_index=1
        gradients = batch-norm-grad(x, scale, trained#1, trained#2, dy), epsilon=0.25, feature_index=1
        all = tuple(trained, y, gradients)""")
    )
    x, scale, offset, gradient = normal(4, 3, 2), normal(3), normal(3), normal(4, 3, 2)
    y, pull_back = jax.jit(lambda *xs: jax.vjp(normalized, *xs))(x, scale, offset)
    wanted = (y, x.mean((0, 2)), x.var((0, 2))), y, jax.jit(pull_back)(gradient)
    assert_close(mm.compile(module)(x, scale, offset, gradient), wanted)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan(reverse):
    module = mm.parse(f"""
        step {{ x = f32[2] parameter(0)  carry = f32[2] parameter(1)  ROOT r = tuple(carry, subtract(x, carry)) }}
        ENTRY main {{
          x = f32[2,5] parameter(0)
          initial = f32[2] parameter(1)
          ROOT y = (f32[2,5], f32[2]) scan(x, initial), dimensions={{1}}, num_carries=1,
              is_reverse={str(reverse).lower()}, to_apply=step
        }}""")
    x, initial = normal(2, 5), normal(2)
    last, outputs = jax.lax.scan(lambda carry, x: (x - carry, carry), initial, x.T, reverse=reverse)
    for backend in "interpreter", "numpy":
        assert_close(mm.compile(through_text(module), backend=backend)(x, initial), (outputs.T, last))


def test_tritons_call_and_an_asynchronous_one_run_their_computations():
    module = mm.parse("""
        f { x = f32[2] parameter(0)  ROOT y = f32[2] add(x, x) }
        ENTRY main {
          x = f32[2] parameter(0)
          twice = f32[2] custom-call(x), custom_call_target="__triton", called_computations={f}
          start = ((f32[2]), f32[2], u32[]) fusion-start(twice), kind=kLoop, calls=f
          ROOT done = f32[2] fusion-done(start)
        }""")
    assert mm.compile(module)(np.float32([1, 2])).tolist() == [4, 8]


def test_padding_an_array_to_its_bounds():
    module = mm.parse("""
        x = s32[<=3,2] parameter(0)
        same = s32[<=3,2]{0,1} reshape(x)
        y = (s32[3,2], s32[], s32[]) custom-call(same), custom_call_target="PadToStatic" """)
    assert [x.tolist() for x in mm.compile(module)(np.int32([[1, 2]]))] == [[[1, 2], [0, 0], [0, 0]], 1, 2]
