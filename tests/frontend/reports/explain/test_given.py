"""Of a dump, `explain` reports the dump: its own copies, padding and peak."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_text import entry

import minormajor as mm

T = "T(8,128)"


def dump(*lines, before=""):
    return mm.explain(mm.parse(entry(*lines, before=before).replace("HloModule m", "HloModule m, is_scheduled=true")))


@pytest.mark.parametrize(
    ("source", "line", "kinds"),
    [
        (f"f32[16,256]{{1,0:{T}}}", f"f32[16,256]{{0,1:{T}}} copy(x)", ["copy"]),
        (f"f32[16,256]{{1,0:{T}}}", "f32[16,256]{1,0:T(4,128)} copy(x)", ["retiling"]),
        (f"f32[16,256]{{1,0:{T}}}", f"f32[16,256]{{1,0:{T}S(1)}} copy(x)", []),
        (f"f32[256,1]{{1,0:{T}}}", "f32[256,1]{0,1:T(1,128)} copy(x)", ["copy"]),
        (f"f32[16,256]{{1,0:{T}}}", f"(f32[16,256]{{1,0:{T}S(1)}}, f32[16,256]{{1,0:{T}}}, u32[]) copy-start(x)", []),
        ("f32[16,256]{0,1}", "(f32[16,256]{0,1:S(1)}, f32[16,256]{0,1}, u32[]) copy-start(x)", []),
        (f"f32[16,256]{{1,0:{T}}}", f"f32[256,16]{{1,0:{T}}} transpose(x), dimensions={{1,0}}", ["transpose"]),
        (f"f32[16,256]{{1,0:{T}}}", f"f32[256,16]{{0,1:{T}}} transpose(x), dimensions={{1,0}}", []),
        (f"f32[16,256]{{1,0:{T}}}", f"f32[2,8,256]{{2,1,0:{T}}} reshape(x)", []),
        (f"f32[16,256]{{1,0:{T}}}", f"f32[32,128]{{1,0:{T}}} reshape(x)", ["reshape"]),
        (f"f32[16,128]{{1,0:{T}}}", "f32[2048]{0:T(1024)} reshape(x)", []),
        ("f32[16,256]{0,1}", "f32[4096]{0} reshape(x)", ["reshape"]),
        (f"f32[16,256]{{1,0:{T}}}", f"bf16[16,256]{{0,1:{T}(2,1)}} copy(x)", ["copy"]),
    ],
)
def test_what_moves_data(source, line, kinds):
    report = dump(f"x = {source} parameter(0)", f"y = {line}")
    assert [copy.kind for copy in report.given_copies] == kinds
    assert report.bytes_per_call == sum(copy.nbytes for copy in report.given_copies)
    assert str(report).startswith("Copies in the dump") and "own plan" not in str(report)
    json.dumps(report.to_dict())


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ("b = {0,1} copy(a); c = {0,1} negate(b); d = {1,0} copy(c)", 0),
        ("b = {1,0} transpose(a), dimensions={1,0}; c = {0,1} bitcast(b); d = {1,0} copy(c)", 0),
        ("b = {0,1} transpose(a), dimensions={1,0}; c = {1,0} copy(b); d = {1,0} add(a, c)", 1),
        ("b = {1,0} transpose(a), dimensions={1,0}; c = {1,0} add(a, b); d = {0,1} copy(c)", 1),
        ("b = {0,1} iota(), iota_dimension=0; c = {1,0} copy(b); d = {1,0} add(a, c)", 0),
    ],
)
def test_fused_copies_count_unless_they_cancel(lines, count):
    fused = "f {\n" + f"a = {{1,0}} parameter(0); {lines}".replace("= ", "= f32[6,6]").replace("; ", "\n") + "\n}\n"
    report = dump("x = f32[6,6]{1,0} parameter(0)", "y = f32[6,6] fusion(x), kind=kLoop, calls=f", before=fused)
    assert len(report.given_copies) == count and report.bytes_per_call == 144 * count


def test_a_real_dump_has_its_trips_lines_and_about_xlas_peak():
    def f(x):
        return jax.lax.fori_loop(0, 40, lambda _, x: jnp.tanh(x @ x).T + x, x * 2).sum(0)

    compiled = jax.jit(f).lower(np.ones((64, 64), np.float32)).compile()
    report = mm.explain(mm.parse(compiled.as_text()))
    assert [(copy.nbytes, copy.runs, copy.location.file) for copy in report.given_copies] == [(16384, 40, __file__)]
    assert report.peak_bytes == pytest.approx(compiled.memory_analysis().temp_size_in_bytes, rel=0.1)


def test_the_peak_is_padded_and_leaves_out_what_needs_no_new_memory():
    narrow = f"f32[64,2]{{1,0:{T}}}"
    report = dump(
        f"x = {narrow} parameter(0)",
        f"start = (({narrow}), {narrow}, u32[]) all-to-all-start(x)",
        f"a = {narrow} all-to-all-done(start)",
        f"b = {narrow} negate(a)",
        f"fast = f32[64,2]{{1,0:{T}S(1)}} copy(b)",
        f'c = {narrow} custom-call(b, fast), custom_call_target="k", output_to_operand_aliasing={{{{}}: (0, {{}})}}',
    )
    assert report.peak_bytes == 64 * 128 * 4 + 4


def test_padding_has_the_order_that_pads_least():
    shape = f"s32[2048,1,128,128,4]{{4,3,2,0,1:{T}}}"
    report = dump(f"x = {shape} parameter(0), metadata={{op_name=\"batch[\\'x\\']\"}}", f"y = {shape} negate(x)")
    assert [(x.nbytes, x.padded_nbytes) for x in report.padding] == [(2**29, 2**34)] * 2
    (fix,) = report.padding[0].fixes
    assert fix.saves == 2 * (2**34 - 2**29) and not mm.explain(fix.module).padding
    assert 'jax.device_put(batch["x"], ' in fix.in_jax and "with_layout_constraint" in report.padding[1].fixes[0].in_jax
    assert str(mm.parse(str(fix.module))) == str(fix.module)


def test_our_plan_for_a_dump_is_shown_only_for_a_target_that_is_named():
    module = mm.parse(f"y = f32[16,256]{{0,1:{T}}} copy(f32[16,256]{{1,0:{T}}} x)")
    assert mm.explain(module).bytes_copied == 16384
    assert "Copies in our own plan for tpu: 1" in str(mm.explain(module, target="tpu"))


def test_a_target_pads_and_a_fix_unpads():
    report = mm.explain(lambda points: points * 2, mm.Shape.parse("f32[4194304,4]"), target="tpu")
    assert [x.padded_nbytes for x in report.padding] == [2**31] * 2 and report.peak_bytes == 2**31
    (fix,) = report.padding[0].fixes
    fixed = mm.explain(fix.module, target="tpu")
    assert "pass `points` column-major" in fix.action and not fixed.padding and not fixed.bytes_per_call
