"""XLA reads our text, and we read its dumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_text import FORMAT_1, entry, format_1_registry, round_trip, run
from jaxlib import _hlo
from workloads import WORKLOADS

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.module import program_of


def in_full(xla_module):
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return xla_module.to_string(options)


def through_xla(module):
    """The module as XLA prints it after reading our text."""
    return in_full(_hlo.hlo_module_from_text(str(module)))


def meaning(module):
    """Every op, shape and attribute, without the layouts that XLA fills in."""
    instructions = {
        x.name.partition(".")[0]: x for x in program_of(module).entry
    }  # XLA numbers names that other computations use
    names = {x: name for name, x in instructions.items()}
    return {
        name: (x.op, x.shape.without_layout(), [names[y] for y in x.operands], plain_attrs(x))
        for name, x in instructions.items()
    }


def plain_attrs(instruction):
    return {name: value for name, value in instruction.attrs.items() if name not in instruction.op.region_attrs}


def test_xla_reads_every_attribute_as_we_mean_it():
    registry = format_1_registry()
    text = FORMAT_1.read_text().replace("string[2]", "u8[2]").replace(r'{"a\"\n\377", ""}', "{1, 2}")
    module = mm.parse(text, registry)
    assert meaning(mm.parse(through_xla(module), registry)) == meaning(module)


def test_xla_reads_our_constants():
    edges = np.array([-0.0, np.nan, -np.inf, 1e-45, 7.0385313e-26, 3.4028235e38], np.float32)
    module = mm.trace(lambda: lax.optimization_barrier(edges))
    assert run(through_xla(module)).tobytes() == edges.tobytes()


@pytest.mark.parametrize("name", ["ROOT", "f32", "nan", "1x", "λ", "__x", "tuple"])
def test_xla_reads_our_names(name):
    module = mm.parse(entry(f"%{name} = f32[] constant(1)").replace("HloModule m", f"HloModule {name}"))
    assert run(through_xla(module)) == 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_xla_reads_each_workload(name):
    function, arguments = WORKLOADS[name](mnp, lax)
    traced = mm.trace(function, *arguments)
    for module in (traced, mm.optimize(traced)):
        assert len(mm.parse(through_xla(round_trip(module))).instructions) == len(module.instructions)


def convolve(x, kernel):
    padding = ((1, 1), (0, 2))
    y = jax.lax.conv_general_dilated(x, kernel, (2, 1), padding, rhs_dilation=(1, 2), feature_group_count=2)
    return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 1), "SAME").sum()


def recur(w):
    return jax.lax.scan(lambda h, x: (jnp.tanh(w @ h + x), h), w[0], w)[1].sum()


def normal(*dims):
    return np.random.default_rng(0).standard_normal(dims, np.float32)


A, INDICES = normal(6, 6), np.array([1, 4, 2], np.int32)
PROGRAMS = {
    "linalg": (lambda a: (jnp.linalg.cholesky(a @ a.T + jnp.eye(6)), jnp.linalg.qr(a), jnp.linalg.slogdet(a)), A),
    "random": (lambda i: jax.random.normal(jax.random.key(i[0]), (5, 3)), INDICES),
    "scan": (jax.grad(recur), A),
    "sort": (lambda a: (jnp.argsort(a, axis=0), jax.lax.top_k(a, 2), jnp.argmax(a, 1), jnp.cumsum(a, 1)), A),
    "fft": (lambda a: (jnp.fft.rfft2(a), jax.scipy.special.gammaln(a * a), a * np.arange(36).reshape(6, 6)), A),
    "convolution": (jax.grad(convolve, (0, 1)), normal(2, 4, 8, 8), normal(6, 2, 3, 3)),
    "indexing": (lambda a, i: (a[i], a.T.at[i].add(1), jax.lax.switch(i[0], [jnp.sin, jnp.cos], a[::2])), A, INDICES),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_dumps_run_and_agree(name):
    function, *arguments = PROGRAMS[name]
    lowered = jax.jit(function).lower(*arguments)
    compiled = lowered.compile()
    expected = jax.tree.leaves(compiled(*arguments))
    for dump in (lowered.compiler_ir("hlo").as_hlo_module(), compiled.runtime_executable().hlo_modules()[0]):
        module = mm.parse(in_full(dump))
        assert any(node.location.file == __file__ for node in module.instructions)
        for backend in ("interpreter", "numpy"):
            found = jax.tree.leaves(run(round_trip(module), *arguments, backend=backend))
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    for text in (lowered.as_text("hlo"), compiled.as_text()):
        assert len(round_trip(mm.parse(text)).parameter_shapes) == len(arguments)


@pytest.mark.parametrize(
    "preset", ["BF16_BF16_F32", "BF16_BF16_BF16", "BF16_BF16_F32_X3", "TF32_TF32_F32", "F32_F32_F32"]
)
def test_a_dots_algorithm_means_the_same_in_a_dump_as_in_stablehlo(preset):
    x = np.float32([[1.001, 3.003]])
    traced = jax.jit(lambda x: jax.lax.dot(x, x.T, precision=jax.lax.DotAlgorithmPreset[preset])).trace(x)
    lowered = traced.lower(lowering_platforms=("tpu",))
    product = mm.compile(mm.parse(lowered.as_text("hlo")))(x)
    assert product == mm.compile(mm.from_stablehlo(lowered.as_text()))(x)
    assert (product == 10) == (preset in ("BF16_BF16_F32", "BF16_BF16_BF16"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("f32[1,1,1,1] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}, algorithm=dot_s4", "dot_s4"),
        ("f32[1,1,1] convolution(x, x), window={size=1}, dim_labels=bf0_oi0->bf0, convolution_kind=dgrad", "dgrad"),
    ],
)
def test_an_attribute_that_would_change_values_is_not_dropped(line, cause):
    module = mm.parse(f"HloModule m\nENTRY e {{\n x = f32[1,1,1] parameter(0)\n ROOT y = {line}\n}}")
    with pytest.raises(mm.Error, match=cause):
        mm.compile(module)(np.ones((1, 1, 1), np.float32))
