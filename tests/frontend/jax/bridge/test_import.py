"""StableHLO and JAX functions come in."""

import inspect

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import export
from jax_programs import normal

import minormajor as mm
from minormajor.frontend.jax.bridge import importer, internals
from minormajor.ir.values.literal import values_of


def run(module, *arguments):
    return mm.compile(module, backend="interpreter")(*arguments)


def main(parameters, result, *lines, others=""):
    """A program that returns its `%y`."""
    body = "\n".join(lines)
    return f"func.func @main({parameters}) -> {result} {{\n{body}\nreturn %y : {result}\n}}\n{others}"


def constant(name, values, kind):
    return f"%{name} = stablehlo.constant dense<{values}> : tensor<{kind}>"


def names(module):
    return [node.op.name for node in module.instructions]


X = normal(2, 3)
SPEC = jax.ShapeDtypeStruct(X.shape, X.dtype)


def test_every_form_of_a_program_reads_alike():
    exported = export.export(jax.jit(lambda x: jax.lax.top_k(jax.lax.erf(x), 2)[0]))(SPEC)
    text = exported.mlir_module()
    for source in (
        exported,
        exported.mlir_module_serialized,
        text,
        text.encode(),
        "\ufeff" + text.replace("\n", "\r\n"),
        internals.parse(text.encode()).bytecode(),
    ):
        np.testing.assert_allclose(run(mm.from_stablehlo(source), X), exported.call(X), rtol=1e-6)


def test_an_export_keeps_unused_parameters_and_picks_the_cpu():
    function = jax.jit(lambda unused, x: jnp.linalg.eigvalsh(x @ x.T))
    module = mm.from_stablehlo(export.export(function, platforms=["tpu", "cpu"])(np.int32(0), SPEC))
    np.testing.assert_allclose(run(module, np.int32(0), X), np.linalg.eigvalsh(X @ X.T), rtol=1e-5)


def test_a_polymorphic_export_is_specialized_at_each_call():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("2 * b, 3"), np.float32)
    function = jax.jit(lambda x: (jnp.cumsum(x.ravel())[1:] / x.shape[0], jnp.arange(x.shape[0])))
    module = mm.from_stablehlo(export.export(function)(spec))
    assert module.parameter_shapes == (mm.Shape.parse("f32[?,3]"),)
    executable = mm.compile(mm.parse(str(module)), backend="numpy")
    for x in (X, normal(4, 3)):
        for got, want in zip(executable(x), function(x), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-6)
    with pytest.raises(mm.Error, match="sizes do not fold"):
        executable(normal(3, 3))


def test_a_call_of_a_polymorphic_export_folds():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), np.float32)
    exported = export.export(jax.jit(lambda x: jnp.pad(x, ((x.shape[0], 0), (0, 0)))))(spec)
    np.testing.assert_array_equal(run(mm.from_jax(exported.call, X), X), np.pad(X, ((2, 0), (0, 0))))


@pytest.mark.parametrize(
    ("result", "lines", "expected"),
    [
        (
            "tensor<?x?xf32>",
            [
                "%n = stablehlo.get_dimension_size %x, dim = 1 : (tensor<2x3xf32>) -> tensor<i32>",
                "%m = stablehlo.broadcast_in_dim %n, dims = [] : (tensor<i32>) -> tensor<2xi32>",
                constant("c", [0, 1], "2xi32"),
                "%s = stablehlo.subtract %m, %c : tensor<2xi32>",
                "%y = stablehlo.dynamic_reshape %x, %s : (tensor<2x3xf32>, tensor<2xi32>) -> tensor<?x?xf32>",
            ],
            X.reshape(3, 2),
        ),
        (
            "tensor<?xf32>",
            [constant("s", 4, "1xi32"), "%y = stablehlo.dynamic_iota %s, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>"],
            np.arange(4),
        ),
        (
            "tensor<3x4xf32>",
            [
                constant("v", 0.0, "f32"),
                constant("a", [1, 0], "2xi64"),
                constant("b", [0, 1], "2xi64"),
                constant("c", 0, "2xi64"),
                "%y = stablehlo.dynamic_pad %x, %v, %a, %b, %c"
                " : (tensor<2x3xf32>, tensor<f32>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<3x4xf32>",
            ],
            np.pad(X, ((1, 0), (0, 1))),
        ),
        (
            "tensor<1x3x1xf32>",
            [
                "%a = stablehlo.reshape %x : (tensor<2x3xf32>) -> tensor<1x6x1xf32>",
                constant("k", 1.0, "3x1x1xf32"),
                constant("p", [[2, 1]], "1x2xi64"),
                '%y = "stablehlo.dynamic_conv"(%a, %k, %p) {window_strides = array<i64: 3>, feature_group_count = 1,'
                " batch_group_count = 1, dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>}"
                " : (tensor<1x6x1xf32>, tensor<3x1x1xf32>, tensor<1x2xi64>) -> tensor<1x3x1xf32>",
            ],
            np.pad(X.ravel(), (2, 1)).reshape(1, 3, 3).sum(2, keepdims=True),
        ),
        (
            "tensor<2x2xf32>",
            [
                "%t = stablehlo.transpose %x, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>",
                "%y = stablehlo.dot %x, %t : (tensor<2x3xf32>, tensor<3x2xf32>) -> tensor<2x2xf32>",
            ],
            X @ X.T,
        ),
        (
            "tensor<2x3xf32>",
            [
                constant("c", [1.0, 2.0, 3.0], "3xf32"),
                "%y = chlo.broadcast_add %x, %c : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>",
            ],
            X + [1, 2, 3],
        ),
        (
            "tensor<2xf64>",
            [
                constant("z", 0.0, "f32"),
                "%y = stablehlo.reduce(%x init: %z) across dimensions = [1]"
                " : (tensor<2x3xf32>, tensor<f32>) -> tensor<2xf64> reducer(%a: tensor<f64>, %b: tensor<f64>) {",
                "%s = stablehlo.add %a, %b : tensor<f64>",
                "stablehlo.return %s : tensor<f64> }",
            ],
            X.sum(1, dtype=np.float64),
        ),
        (
            "tensor<2x3xf32>",
            [
                "%b = stablehlo.bitcast_convert %x : (tensor<2x3xf32>) -> tensor<2x3x32xi1>",
                "%y = stablehlo.bitcast_convert %b : (tensor<2x3x32xi1>) -> tensor<2x3xf32>",
            ],
            X,
        ),
        (
            "tensor<3xf32>",
            [
                '%a = stablehlo.einsum %x, %x, config = "ab,ac->bc"'
                " : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<3x3xf32>",
                '%y = stablehlo.unary_einsum %a, config = "ab->b" : (tensor<3x3xf32>) -> tensor<3xf32>',
            ],
            (X.T @ X).sum(0),
        ),
        (
            "tensor<2x2xf32>",
            [
                constant("i", [[2, 0], [1, 1]], "2x2xi32"),
                '%y = "stablehlo.torch_index_select"(%x, %i) {dim = 1, batch_dims = 1}'
                " : (tensor<2x3xf32>, tensor<2x2xi32>) -> tensor<2x2xf32>",
            ],
            np.take_along_axis(X, np.array([[2, 0], [1, 1]]), 1),
        ),
        (
            "tensor<2x3xf32>",
            [
                constant("p", "[true, false, true]", "3xi1"),
                constant("z", 0.0, "f32"),
                "%y = chlo.broadcast_select %p, %x, %z"
                " : (tensor<3xi1>, tensor<2x3xf32>, tensor<f32>) -> tensor<2x3xf32>",
            ],
            X * [1, 0, 1],
        ),
        (
            "tensor<2x3xf32>",
            [
                constant("z", 0.0, "2xf32"),
                "%y, %last = chlo.scan(%x) inits(%z) dimension=1 { ^bb0(%a: tensor<2xf32>, %b: tensor<2xf32>):",
                "%s = stablehlo.add %a, %b : tensor<2xf32>",
                "stablehlo.return %s, %s : tensor<2xf32>, tensor<2xf32>",
                "} : (tensor<2x3xf32>, tensor<2xf32>) -> (tensor<2x3xf32>, tensor<2xf32>)",
            ],
            X.cumsum(1),
        ),
    ],
    ids=[
        "reshape",
        "iota",
        "pad",
        "conv",
        "deprecated",
        "broadcast",
        "wider",
        "bits",
        "einsum",
        "index_select",
        "select",
        "scan",
    ],
)
def test_spellings_that_jax_does_not_emit(result, lines, expected):
    np.testing.assert_allclose(run(mm.from_stablehlo(main("%x: tensor<2x3xf32>", result, *lines)), X), expected, 1e-6)


def test_a_chlo_op_on_unknown_sizes_waits_for_the_call():
    rows = "tensor<?x3xf32>"
    module = mm.from_stablehlo(main(f"%x: {rows}", rows, f"%y = chlo.sinh %x : {rows} -> {rows}"))
    np.testing.assert_allclose(run(module, X), np.sinh(X), 1e-5)


def test_a_dot_algorithm_rounds_the_operands():
    line = """%y = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0], algorithm = <
        lhs_precision_type = bf16, rhs_precision_type = bf16, accumulation_type = f32, lhs_component_count = 1,
        rhs_component_count = 1, num_primitive_operations = 1, allow_imprecise_accumulation = false
        > : (tensor<1xf32>, tensor<1xf32>) -> tensor<f32>"""
    assert run(mm.from_stablehlo(main("%x: tensor<1xf32>", "tensor<f32>", line)), np.float32([1.001])) == 1


def test_batch_normalization_and_its_gradient():
    def normalize(x, scale, offset):
        return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 0.25) * scale + offset

    a, v, attrs = "tensor<4x3xf32>", "tensor<3xf32>", "{epsilon = 0.25 : f32, feature_index = 1}"
    module = mm.from_stablehlo(f"""
      func.func @main(%x: {a}, %s: {v}, %o: {v}, %g: {a}) -> ({a}, {a}, {v}, {v}) {{
        %t:3 = "stablehlo.batch_norm_training"(%x, %s, %o) {attrs} : ({a}, {v}, {v}) -> ({a}, {v}, {v})
        %d:3 = "stablehlo.batch_norm_grad"(%x, %s, %t#1, %t#2, %g) {attrs}
          : ({a}, {v}, {v}, {v}, {a}) -> ({a}, {v}, {v})
        return %t#0, %d#0, %d#1, %d#2 : {a}, {a}, {v}, {v}
      }}""")
    inputs, grad = (normal(4, 3), *X), normal(3, 4).T
    expected = jax.jit(lambda *xs: (normalize(*xs), *jax.vjp(normalize, *xs)[1](grad)))(*inputs)
    for got, want in zip(run(module, *inputs, grad), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("size", [1, 5, 300])
@pytest.mark.parametrize(
    "dtype", ["?", "f2", "c8", "c16", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e5m2, ml_dtypes.uint2]
)
def test_constants_keep_their_bits(dtype, size):
    values = np.resize([-0.0, 1.1, 0.3, 2 if dtype is ml_dtypes.uint2 else -2, 1], size).astype(dtype)
    if "int" not in values.dtype.name:
        values[2::5] = np.nan
    with jax.enable_x64():
        text = jax.jit(lambda: values).lower().as_text()
    module = mm.from_stablehlo(text)
    got = run(module, *[values] * len(module.parameter_shapes))  # JAX 0.12 makes a large one a parameter
    assert (got.dtype, got.tobytes()) == (values.dtype, values.tobytes())
    assert run(mm.from_stablehlo(mm.to_stablehlo(mm.trace(lambda: values)))).tobytes() == values.tobytes()


def test_a_splat_is_not_spread_and_a_resource_is_read():
    huge = "1000000x1000000xf32"
    assert names(mm.from_stablehlo(main("", f"tensor<{huge}>", constant("y", 1.0, huge)))) == ["constant", "broadcast"]
    blob = '{-# dialect_resources: { builtin: { w: "0x040000000100000002000000" } } #-}'
    text = main("", "tensor<2xi32>", "%y = stablehlo.constant dense_resource<w> : tensor<2xi32>", others=blob)
    assert run(mm.from_stablehlo(text)).tolist() == [1, 2]


F = "tensor<f32>"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"%y = stablehlo.add %x, %nothing : {F}", "undeclared"),
        (f"%y = stablehlo.nonsense %x : {F}", "nonsense"),
        (f"%y = stablehlo.custom_call @mystery(%x) : ({F}) -> {F}", "mystery"),
        (f"%y = call @main(%x) : ({F}) -> {F}", "recursion"),
        (
            f'%y = "stablehlo.collective_broadcast"(%x) {{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}} '
            f": ({F}) -> {F}",
            "collective stablehlo.collective_broadcast",
        ),
        (
            f"%q = stablehlo.uniform_quantize %x : ({F}) -> tensor<!quant.uniform<i8:f32, 0.5>> "
            f"%y = stablehlo.uniform_dequantize %q : (tensor<!quant.uniform<i8:f32, 0.5>>) -> {F}",
            "quantized types",
        ),
        (f"%y = stablehlo.constant dense_resource<__elided__> : {F}", "left out"),
    ],
)
def test_refusals_name_the_cause_and_the_line(line, cause):
    with pytest.raises(mm.Error, match=rf"(?s){cause}.*<stablehlo>:2:\d+"):
        mm.compile(mm.from_stablehlo(main(f"%x: {F}", F, line)))


def test_an_unknown_call_opens_with_its_layouts():
    array, order = "tensor<2x3xf32>", "[dense<[0, 1]> : tensor<2xindex>]"
    attrs = f'backend_config = "\\FF", operand_layouts = {order}, result_layouts = {order}'
    line = f"%y = stablehlo.custom_call @tpu_custom_call(%x) {{{attrs}}} : ({array}) -> {array}"
    text = str(mm.optimize(mm.from_stablehlo(main(f"%x: {array}", array, line))))
    assert (
        "f32[2,3]{0,1} custom-call(%copy" in text and 'backend_config="\\377"' in text and str(mm.parse(text)) == text
    )


@pytest.mark.parametrize(
    "source",
    ["", "HloModule m", "\ud800", "module {" * 9999, b"\xff\x00", b"ML\xefR\x0dStableHLO_v1", None, 3],
    ids=lambda x: ascii(x)[:20],
)
def test_what_is_no_program_is_refused(source):
    with pytest.raises(mm.Error):
        mm.from_stablehlo(source)


def test_a_size_that_depends_on_values_is_refused():
    line = "%y = stablehlo.dynamic_iota %s, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>"
    with pytest.raises(mm.Error, match="fold"):
        mm.from_stablehlo(main("%s: tensor<1xi32>", "tensor<?xf32>", line))


def test_calls_that_double_at_each_level_are_refused(monkeypatch):
    monkeypatch.setattr(importer, "MAX_INSTRUCTIONS", 10_000)

    def level(number):
        calls = (f"%{to} = call @f{number + 1}(%{of}) : ({F}) -> {F}" for to, of in ("ax", "ya"))
        return main(f"%x: {F}", F, *calls).replace("main", f"f{number}" if number else "main")

    last = main(f"%x: {F}", F, f"%y = stablehlo.negate %x : {F}").replace("main", "f40")
    with pytest.raises(mm.Error, match="inlining"):
        mm.from_stablehlo("".join(map(level, range(40))) + last)


def test_a_custom_call_finds_its_op_in_the_registry():
    registry = mm.Registry()
    scale = mm.register_op(
        "Scale",
        inputs=["x: float"],
        outputs=["y: float"],
        attrs=["by: int"],
        shape=lambda x: x,
        kernel=lambda x, *, by: x * by,
        target="my_scale",
        registry=registry,
    )
    module = mm.from_jax(lambda x: jax.ffi.ffi_call("my_scale", SPEC)(x, by=3), X, registry=registry)
    np.testing.assert_array_equal(run(module, X), 3 * X)
    text = mm.to_stablehlo(mm.trace(lambda x: scale(x, by=2), X))
    np.testing.assert_array_equal(run(mm.from_stablehlo(text, registry), X), 2 * X)


def test_from_jax_flattens_pytrees_and_keeps_unused_parameters():
    module = mm.from_jax(lambda tree, unused: {"b": tree["y"], "a": -tree["x"]}, {"y": 2, "x": X}, mm.Shape("u8", [4]))
    assert list(map(str, module.parameter_shapes)) == ["f32[2,3]", "s32[]", "u8[4]"]
    a, b = run(module, X, np.int32(2), np.zeros(4, np.uint8))
    assert (a == -X).all() and b == 2


def test_from_jax_follows_the_callers_settings():
    assert mm.from_jax(jnp.sin, np.zeros(2)).result_shape == mm.Shape.parse("f32[2]")
    with jax.enable_x64():
        assert mm.from_jax(jnp.sin, np.zeros(2)).result_shape == mm.Shape.parse("f64[2]")


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_typed_key_is_its_bits(impl):
    key = jax.random.key(7, impl=impl)
    module = mm.from_jax(lambda key: jax.random.uniform(key, (9,)), key)
    assert run(module, jax.random.key_data(key)).tobytes() == jax.random.uniform(key, (9,)).tobytes()


def test_from_jax_keeps_source_lines_through_jaxs_own_functions():
    def function(x):
        y = jnp.where(x > 0, x, 0)
        z = jnp.where(y > 1, y, 0)
        return jax.lax.erf(z)

    first = inspect.getsourcelines(function)[1]
    nodes = mm.from_jax(function, X).instructions
    assert [node.location[:2] for node in nodes if node.op.name == "select"][:2] == [
        (__file__, first + 1),
        (__file__, first + 2),
    ]
    assert {node.location.line for node in nodes if node.op.name == "multiply"} == {first + 3}


def test_a_large_constant_is_shared_unless_it_could_change():
    frozen, mutable = jnp.asarray(normal(64, 64)), normal(64, 65)
    module = mm.from_jax(lambda x: x @ frozen @ mutable, normal(64))
    before = run(module, normal(64))
    mutable[:] = 0
    np.testing.assert_array_equal(run(module, normal(64)), before)
    table = jnp.zeros(1 << 20).at[3].set(1)
    (node,) = (n for n in mm.from_jax(lambda x: x + table, 1.0).instructions if n.op.name == "constant")
    assert np.shares_memory(values_of(node.attrs["value"]), np.asarray(table))


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x: x @ x, X, "dot_general"),
        (lambda x: x if x.sum() else -x, X, "boolean"),
        (jnp.sin, "text", "str"),
        (jnp.sin, mm.Shape.parse("f32[*]"), "known rank"),
    ],
)
def test_from_jax_refuses_with_the_cause(function, argument, cause):
    with pytest.raises(mm.Error, match=cause):
        mm.from_jax(function, argument)


def test_a_sample_of_the_public_programs(shared_script):
    conformance = shared_script("conformance")
    assert [row["name"] for row in conformance.load()[::12] if conformance.failure("numpy", row)] == []
