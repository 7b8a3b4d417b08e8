"""Programs for other machines, for which JAX has no reference on a CPU."""

import gzip

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.extend.mlir import passmanager

import minormajor as mm
from minormajor.frontend.cli import main
from minormajor.frontend.jax.bridge.internals import ir, mlir

RNG = np.random.default_rng(0)
eagerly_and_jitted = pytest.mark.parametrize("wrap", [lambda function: function, mm.jit], ids=["eager", "jit"])


@eagerly_and_jitted
def test_scaled_matmul(wrap):
    a, b = (RNG.standard_normal((2, rows, 64)).astype(ml_dtypes.float8_e4m3fn) for rows in (3, 5))
    scales = [2.0 ** RNG.integers(-3, 3, (2, rows, 2)) for rows in (3, 5)]
    found = wrap(mm.nn.scaled_matmul)(a, b, *(x.astype(ml_dtypes.float8_e8m0fnu) for x in scales))
    a, b = (np.float64(x) * scale.repeat(32, 2) for x, scale in zip((a, b), scales))
    np.testing.assert_allclose(found, a @ b.mT, 1e-4, 1e-4)


def test_attention_in_f16():
    x = RNG.standard_normal((1, 4, 2, 8)).astype(np.float16)
    found = mm.jit(mm.nn.dot_product_attention)(x, x, x)
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, jax.jit(jax.nn.dot_product_attention)(*[np.float32(x)] * 3), atol=4e-3)


@eagerly_and_jitted
def test_a_dot_of_s8_and_s4(wrap):
    x, w = RNG.integers(-128, 128, (3, 9), np.int8), RNG.integers(-8, 8, (9, 2), np.int8)
    packed = w.astype(ml_dtypes.int4)
    found = wrap(lambda x, w: mm.lax.dot(x, w, preferred_element_type=np.int32))(x, packed)
    assert found.dtype == np.int32 and (found == np.int32(x) @ w).all()
    assert wrap(mm.lax.dot)(packed.T, x.T).dtype == np.int8


def test_a_ragged_dot_and_its_gradients_stay_ops():
    def loss(x, w, sizes):
        return (jax.lax.ragged_dot(x, w, sizes) ** 2).sum()

    args = RNG.standard_normal((40, 3), np.float32), RNG.standard_normal((3, 3, 2), np.float32), np.int32([20, 0, 17])
    module = mm.from_jax(jax.grad(loss, (0, 1)), *args)
    assert [node.op.name for node in module.instructions].count("ragged-dot") == 3
    for ours, theirs in zip(mm.compile(module)(*args), jax.jit(jax.grad(loss, (0, 1)))(*args)):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)


def test_vhlo_text_also_from_a_compressed_file(tmp_path, capsys):
    with mlir.make_ir_context():
        module = ir.Module.parse(jax.jit(lambda x: x + 1).lower(np.float32(1)).as_text())
        passmanager.PassManager.parse("builtin.module(stablehlo-legalize-to-vhlo)").run(module.operation)
    assert "vhlo.add_v1" in str(module)
    assert mm.compile(mm.from_stablehlo(str(module)))(np.float32(2)) == 3
    (tmp_path / "m.mlir.gz").write_bytes(gzip.compress(str(module).encode()))
    assert main(["opt", str(tmp_path / "m.mlir.gz")]) == 0 and " add(" in capsys.readouterr().out


def test_a_vendors_attributes_are_ignored_and_its_ops_are_opaque():
    array = "tensor<2xf32, #acme.layout<dram, 32x32>>"
    text = f"""module attributes {{acme.device = #acme.chip<"x", [1, 2]>}} {{
      func.func @main(%x: {array} {{acme.role = #acme.role<input>}}) -> {array} {{
        %0 = stablehlo.negate %x {{acme.place = #acme<core 3>}} : {array}
        return %0 : {array}
      }}
    }}"""
    assert mm.compile(mm.from_stablehlo(text))(np.float32([1, 2])).tolist() == [-1, -2]
    text = text.replace("stablehlo.negate %x", '"acme.spin"(%x)').replace("3>} : ", f"3>}} : ({array}) -> ")
    with pytest.raises(mm.Error, match=r"studied, but not run: the op acme\.spin"):
        mm.compile(mm.from_stablehlo(text))
