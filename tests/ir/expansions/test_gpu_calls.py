"""A GPU's custom calls, each against the plain JAX or NumPy that it stands for."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import minormajor as mm
from minormajor.ir.types.shape import shape_of

RNG = np.random.default_rng(0)
F8 = ml_dtypes.float8_e4m3fn
MX_SCALE = ml_dtypes.float8_e8m0fnu


def normal(*dims, dtype=np.float32):
    return np.asarray(RNG.standard_normal(dims)).astype(dtype)


def text_of(target, operands, result, config=None, attrs=""):
    lines = [f"p{at} = {shape_of(np.asarray(x))} parameter({at})" for at, x in enumerate(operands)]
    names = ", ".join(f"p{at}" for at in range(len(operands)))
    written = f", backend_config={json.dumps(config)}" if config else ""
    lines.append(f'ROOT y = {result} custom-call({names}), custom_call_target="{target}"{written}{attrs}')
    return "HloModule m\nENTRY main {\n" + "\n".join(lines) + "\n}"


def call(target, operands, *args, **kwargs):
    module = mm.parse(text_of(target, operands, *args, **kwargs))
    assert f'custom_call_target="{target}"' in str(module)
    return mm.compile(module, backend="interpreter")(*operands)


def assert_close(ours, theirs, tolerance=1e-4):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(np.asarray(ours, np.float64), np.asarray(theirs, np.float64), tolerance, tolerance)


def numbers(lhs, rhs, lhs_batch=(), rhs_batch=()):
    fields = {"lhs_contracting": [lhs], "rhs_contracting": [rhs], "lhs_batch": lhs_batch, "rhs_batch": rhs_batch}
    return {f"{role}_dimensions": list(map(str, axes)) for role, axes in fields.items()}


def gemm(**settings):
    return {"gemm_backend_config": {"alpha_real": 1, "dot_dimension_numbers": numbers(1, 0), **settings}}


A, B, C, BIAS = normal(4, 6), normal(6, 4), normal(4, 4), normal(4)


@pytest.mark.parametrize(
    ("epilogue", "activation"),
    [("DEFAULT", jnp.asarray), ("BIAS_RELU", jax.nn.relu), ("GELU", jax.nn.gelu), ("BIAS_SILU", jax.nn.silu)],
)
def test_a_product_with_its_epilogue(epilogue, activation):
    bias = [BIAS] if "BIAS" in epilogue else []
    config = gemm(alpha_real=2, beta=0.5, epilogue=epilogue)
    y, _ = call("__cublas$lt$matmul", [A, B, C, *bias], "(f32[4,4], s8[8])", config)
    assert_close(y, activation(2 * A @ B + 0.5 * C + sum(bias)))


def test_the_auxiliary_result_is_what_the_activation_read():
    y, aux, _ = call("__cublas$lt$matmul", [A, B, BIAS], "(f32[4,4], f32[4,4], s8[8])", gemm(epilogue=7))
    assert_close(aux, A @ B + BIAS)
    assert_close(y, jax.nn.gelu(aux))


def test_the_bias_runs_along_the_minor_axis():
    assert_close(
        call("__cublas$lt$matmul", [A, B, BIAS], "f32[4,4]{0,1}", gemm(epilogue="BIAS")), A @ B + BIAS[:, None]
    )


def test_a_factor_without_batch_axes_serves_the_whole_batch():
    a = normal(3, 4, 6)
    assert_close(call("__cublas$gemm", [a, B], "f32[3,4,4]", gemm(dot_dimension_numbers=numbers(2, 0, [0]))), a @ B)


def test_complex_and_integer_products():
    a, b = (A + 1j * B.T).astype(np.complex64), B.astype(np.complex64)
    np.testing.assert_allclose(call("__cublas$gemm", [a, b], "c64[4,4]", gemm(alpha_imag=2)), (1 + 2j) * a @ b, 1e-4)
    a, b = (np.int8(40 * x) for x in (A, B))
    assert (call("__cublas$gemm", [a, b], "s32[4,4]", gemm()) == a.astype(int) @ b).all()


def test_an_f8_product_is_scaled_and_saturates():
    a, b = A.astype(F8), B.astype(F8)
    operands = [a, b, np.float32(2), np.float32(4), BIAS, np.float32(32)]
    config = gemm(epilogue="BIAS", damax_output=True)
    y, largest, _ = call("__cublas$lt$matmul$f8", operands, "(f8e4m3fn[4,4], f32[], s8[8])", config)
    exact = 8 * a.astype(np.float32) @ b.astype(np.float32) + BIAS
    assert np.abs(32 * exact).max() > 448
    assert_close(y, np.clip(32 * exact, -448, 448).astype(F8))
    assert_close(largest, np.abs(exact).max())


@pytest.mark.parametrize(
    ("config", "why"),
    [(None, "dot_dimension_numbers"), (gemm(beta=1), "add 1 operand"), (gemm(epilogue="DRELU"), "DRELU is unknown")],
)
def test_a_call_that_does_not_fit_opens_and_says_why_it_cannot_run(config, why):
    module = mm.optimize(mm.parse(text_of("__cublas$gemm", [A, B], "f32[4,4]", config)))
    with pytest.raises(mm.Error, match=why):
        mm.compile(module)


def test_every_back_end_and_report_takes_a_call_with_a_meaning():
    module = mm.parse(text_of("__cublas$gemm", [A, B], "(f32[4,4], s8[8])", gemm()))
    for backend in "numpy", "native", "xla":
        assert_close(mm.compile(module, backend=backend)(A, B)[0], A @ B)
    assert mm.compare(module, A, B).ok
    assert "dot_general" in mm.to_stablehlo(module)


WINDOWS = {
    "size=3x2": {"window_strides": (1, 1), "padding": "VALID"},
    "size=3x2 stride=2x3 pad=1_1x0_2": {"window_strides": (2, 3), "padding": [(1, 1), (0, 2)]},
    "size=3x2 pad=2_2x1_1 rhs_dilate=2x1 lhs_dilate=1x2 rhs_reversal=1x1": {
        "window_strides": (1, 1),
        "padding": [(2, 2), (1, 1)],
        "rhs_dilation": (2, 1),
        "lhs_dilation": (1, 2),
    },
}


@pytest.mark.parametrize(("window", "groups"), list(zip(WINDOWS, (1, 2, 2))))
def test_a_convolution_and_its_gradients(window, groups):
    def plain(x, kernel):
        kernel = kernel[:, ::-1, ::-1] if "reversal" in window else kernel
        axes = "NHWC", "OHWI", "NCHW"
        return jax.lax.conv_general_dilated(
            x, kernel, dimension_numbers=axes, feature_group_count=groups, **WINDOWS[window]
        )

    x, kernel = normal(2, 8, 7, 4), normal(6, 3, 2, 4 // groups)
    y, pull_back = jax.jit(lambda *arrays: jax.vjp(plain, *arrays))(x, kernel)
    gradient = normal(*y.shape)
    attrs = f", window={{{window}}}, dim_labels=b01f_o01i->bf01, feature_group_count={groups}"
    cases = {"Forward": [x, kernel], "BackwardInput": [gradient, kernel], "BackwardFilter": [x, gradient]}
    for (kind, operands), wanted in zip(cases.items(), (y, *jax.jit(pull_back)(gradient))):
        result = f"({shape_of(np.asarray(wanted))}, u8[0])"
        assert_close(call(f"__cudnn$conv{kind}", operands, result, attrs=attrs)[0], wanted)


X, KERNEL = normal(2, 4, 5, 5), normal(4, 4, 3, 3)
SAME = ", window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01"


def convolved(x, kernel):
    return np.asarray(jax.lax.conv(np.float32(x), np.float32(kernel), (1, 1), "SAME"))


@pytest.mark.parametrize(
    ("mode", "activation"),
    [
        ("kNone", jnp.asarray),
        ("2", jax.nn.relu),
        ("kRelu6", jax.nn.relu6),
        ("kElu", jax.nn.elu),
        ("kLeakyRelu", lambda x: jax.nn.leaky_relu(x, 0.25)),
        ("kGeluExact", lambda x: jax.nn.gelu(x, approximate=False)),
    ],
)
def test_a_fused_convolution(mode, activation):
    settings = {"activation_mode": mode, "conv_result_scale": 2, "side_input_scale": 3, "leakyrelu_alpha": 0.25}
    operands = [X, KERNEL, BIAS, X]
    config = {"cudnn_conv_backend_config": settings}
    y, _ = call("__cudnn$convBiasActivationForward", operands, "(f32[2,4,5,5], u8[0])", config, SAME)
    assert_close(y, activation(2 * convolved(X, KERNEL) + 3 * X + BIAS[:, None, None]))


def test_vectors_of_int8_features_are_rounded_and_saturate():
    def in_vectors(x):
        return np.moveaxis(x.reshape(len(x), 2, 4, *x.shape[2:]), 2, -1)

    x, kernel = (RNG.integers(-20, 20, dims, np.int8) for dims in ((2, 8, 5, 5), (8, 8, 3, 3)))
    bias = normal(8)
    attrs = SAME.replace("bf01_oi01->bf01", "bf01?_oi01?->bf01?")
    operands = [in_vectors(x), in_vectors(kernel), bias]
    y, _ = call(
        "__cudnn$convBiasActivationForward", operands, "(s8[2,2,5,5,4], u8[0])", {"convResultScale": 0.125}, attrs
    )
    assert (y == in_vectors(np.clip(np.round(convolved(x, kernel) / 8 + bias[:, None, None]), -128, 127))).all()


def test_a_reordered_int8_kernel_and_bias():
    x, kernel = (RNG.integers(-2, 3, dims, np.int8) for dims in ((1, 64, 3, 3), (32, 64, 3, 3)))
    bias = np.round(9 * normal(32))
    operands = [
        np.moveaxis(x.reshape(1, 2, 32, 3, 3), 2, -1),
        kernel.reshape(4, 4, 2, 2, 8, 4, 3, 3).transpose(3, 6, 7, 0, 2, 4, 1, 5).reshape(32, 2, 3, 3, 32),
        bias.reshape(1, 4, 2, 4).transpose(0, 2, 1, 3).ravel(),
    ]
    config = {"reordered_int8_nchw_vect": True}
    y, _ = call("__cudnn$convBiasActivationForward", operands, "(f32[1,1,3,3,32], u8[0])", config, SAME)
    assert_close(np.moveaxis(y[:, 0], -1, 1), convolved(x, kernel) + bias[:, None, None])


def test_a_convolution_with_a_graph():
    x, kernel = X.astype(F8), KERNEL.astype(F8)
    graph = "1:[f32]conv();2:[f32]scale(1);3:[f32]relu(2);4:[f8e4m3fn]invscale(3);5:[f32]amax(3);"
    config = {"cudnn_conv_backend_config": {"serialized_graph": graph}}
    operands = [x, kernel, np.float32(4), np.float32(0.125)]
    y, largest, _ = call("__cudnn$convForwardGraph", operands, "(f8e4m3fn[2,4,5,5], f32[], u8[0])", config, SAME)
    exact = np.maximum(4 * convolved(x, kernel), 0)
    assert_close(y, np.minimum(8 * exact, 448).astype(F8))
    assert_close(largest, exact.max())


@pytest.mark.parametrize(("mask", "window"), [("CAUSAL", 3), ("PADDING", 0)])
def test_attention_and_its_gradients(mask, window):
    query, key, value, gradient = normal(2, 5, 4, 3), normal(2, 5, 2, 3), normal(2, 5, 2, 3), normal(2, 5, 4, 3)
    bias = normal(1, 4, 5, 5)
    lengths = [np.int32([5, 3]), np.int32([4, 3])] if "PADDING" in mask else []

    def plain(*arrays):
        options = dict(zip(("query_seq_lengths", "key_value_seq_lengths"), lengths))
        local = (window - 1, 0) if window else None
        return jax.nn.dot_product_attention(
            *arrays, scale=0.5, is_causal="CAUSAL" in mask, local_window_size=local, **options
        )

    output, pull_back = jax.jit(lambda *arrays: jax.vjp(plain, *arrays))(query, key, value, bias)
    by_position, by_feature = numbers(3, 1, (0, 1), (0, 2)), numbers(3, 3, (0, 2), (0, 2))
    products = dict.fromkeys(["bmm2", "bmm1_grad_gemm1", "bmm1_grad_gemm2", "bmm2_grad_gemm1"], by_position)
    products |= dict.fromkeys(["bmm1", "bmm2_grad_gemm2"], by_feature)
    settings = {f"{name}_dot_dimension_numbers": dims for name, dims in products.items()}
    config = {
        "cudnn_fmha_backend_config": {"fmha_scale": 0.5, "mask_type": mask, "sliding_window_length": window, **settings}
    }
    target = "__cudnn$fmhaScaleBiasSoftmax"
    y, statistics, _ = call(target, [query, key, value, bias, *lengths], "(f32[2,4,5,3], f32[2,4,5], u8[0])", config)
    assert_close(y.swapaxes(1, 2), output)
    operands = [query, key, value, statistics, gradient, bias, np.asarray(output), *lengths]
    result = "(f32[2,4,5,3], f32[2,2,5,3], f32[2,2,5,3], f32[1,4,5,5], u8[0])"
    *found, of_bias, _ = call(f"{target}Backward", operands, result, config)
    for ours, theirs in zip([*(x.swapaxes(1, 2) for x in found), of_bias], jax.jit(pull_back)(gradient), strict=True):
        assert_close(ours, theirs)


def scales(*dims):
    return (2.0 ** RNG.integers(-3, 3, dims)).astype(MX_SCALE)


def dequantized(x, scale):
    return x.astype(np.float32) * np.repeat(scale.astype(np.float32), 32, -1)


def test_a_block_scaled_dot_with_padded_scales_and_an_overall_one():
    a, b, a_scale, b_scale = normal(2, 3, 64, dtype=F8), normal(2, 5, 64, dtype=F8), scales(2, 8, 4), scales(2, 8, 4)
    config = {"block_scaled_dot_backend_config": {"block_size": 32}}
    y = call("__op$block_scaled_dot", [a, b, a_scale, b_scale, np.float32(3)], "f32[2,3,5]", config)
    assert_close(y, 3 * dequantized(a, a_scale[:, :3, :2]) @ dequantized(b, b_scale[:, :5, :2]).mT)


def test_cudnn_reads_swizzled_scales():
    def swizzled(scale):
        return scale.reshape(1, 2, 4, 32, 2, 4).transpose(0, 1, 4, 3, 2, 5).reshape(256, 8)

    a, b, a_scale, b_scale = normal(256, 256, dtype=F8), normal(256, 256, dtype=F8), scales(256, 8), scales(256, 8)
    y, _ = call("__cudnn$blockScaledDot", [a, b, swizzled(a_scale), swizzled(b_scale)], "(f32[256,256], u8[0])")
    assert_close(y, dequantized(a, a_scale) @ dequantized(b, b_scale).T, 1e-3)


def test_quantizing_and_back():
    x = normal(3, 64)
    narrow, scale = call("__op$quantize", [x], "(f8e4m3fn[3,64], bf16[3,2])")
    assert_close(scale, (np.abs(x).reshape(3, 2, 32).max(-1) / 256).astype(ml_dtypes.bfloat16), 0)
    assert_close(call("__op$dequantize", [narrow, scale], "f32[3,64]"), x, 2**-4)


def test_a_call_in_stablehlo_has_its_meaning_too():
    config = json.dumps(json.dumps(gemm()))
    module = mm.from_stablehlo(f"""func.func @main(%a: tensor<4x6xf32>, %b: tensor<6x4xf32>) -> tensor<4x4xf32> {{
        %0 = stablehlo.custom_call @__cublas$gemm(%a, %b) {{backend_config = {config}}}
            : (tensor<4x6xf32>, tensor<6x4xf32>) -> tensor<4x4xf32>
        return %0 : tensor<4x4xf32> }}""")
    assert_close(mm.compile(module)(A, B), A @ B)


def test_a_users_op_wins_and_may_ignore_the_config():
    registry = mm.Registry()
    mm.register_op(
        "Mine",
        ["a: T", "b: T"],
        ["y: T"],
        ["T: type"],
        shape=lambda a, b: a,
        kernel=np.add,
        target="__cublas$gemm",
        registry=registry,
    )
    for config in json.dumps(gemm()), "{unquoted:1,}", '"\\377"':
        module = mm.parse(text_of("__cublas$gemm", [C, C], "f32[4,4]", attrs=f", backend_config={config}"), registry)
        assert f"backend_config={config}" in str(module)
        assert_close(mm.compile(module)(C, C), C + C)


def test_a_rewrite_matches_any_written_name():
    module = mm.parse("""
        x = f32[2] parameter(0)
        a = f32[2] all-gather(x), dimensions={0}
        b = f32[2] custom-call(a), custom_call_target="te_softmax"
        c = f32[2] custom-call(b), custom_call_target="Sharding"
        d = f32[2] custom-call(c), custom_call_target="__cublas$gemm" """)

    def left_by(name):
        dropped = mm.optimize(module, passes=[mm.rewrite(name)(lambda node: node.operands[0])])
        return "".join(node.name for node in dropped.instructions)

    names = "all-gather", "te_softmax", "Sharding", "__cublas$gemm", "custom-call", "reduce-scatter"
    assert list(map(left_by, names)) == ["xbcd", "xacd", "xabd", "xabc", "xa", "xabcd"]
