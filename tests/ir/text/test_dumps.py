"""Dumps of devices that we do not have, and text as people paste it."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hlo_text import entry, round_trip, run
from jaxlib import _hlo

import minormajor as mm

X = "x = f32[2,3]{1,0} parameter(0)"
ADD = "add {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  ROOT c = f32[] add(a, b)\n}\n"
WRAPPED = "wrapped {\n  a = f32[2,3] parameter(0)\n  ROOT b = f32[2,3] negate(a)\n}\n"
ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("f32[2,3] frobnicate(%x), level=11", "frobnicate is unknown"),
        ("f32[2,3] negate(%x), fast=true", "no attribute fast"),
        ("f32[2,3] all-reduce(%x), channel_id=1, replica_groups={{0,1}}, to_apply=%add", "collective"),
        ("f32[2,3] all-reduce(%x), replica_groups=[2,2]<=[2,2]T(1,0), to_apply=%add", "collective"),
        ("f32[4,3] all-gather(%x), replica_groups=mesh['a'=2,'b'=2] {'b'}, dimensions={0}", "collective"),
        ("f32[4,3] all-gather(%x), replica_groups=mesh['a'=2], device_ids=(1,0) {'a'}, dimensions={0}", "collective"),
        ("((f32[2,3]), f32[2,3], u32[]) async-start(%x, %x), calls=%wrapped", "async-start has no meaning"),
        ("((f32[2,3]), f32[1,3], s32[]) slice-start(%x), slice={[0:1], [0:3]}", "asynchronous"),
        ('f32[9] custom-call(%x), custom_call_target="os.system", literal=f32[] 0.5', "os.system"),
        ('f32[9] custom-call(%x), custom_call_target="k", backend_config="\\377\\001{"', "'k'"),
        ('f32[9] custom-call(%x), custom_call_target="k", backend_config={"a":{"b":[1,"}]//"],}}', "'k'"),
        ('f32[9] custom-call(%x), custom_call_target="k", called_computations={%add, %wrapped}', "'k'"),
        ('(f32[2,2]{0,1}, s8[64]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"', "cublas"),
        ("u32[2,3]{1,0:T(2,128)} rng-bit-generator(%x), algorithm=rng_default", "its device's rules"),
        ("bf16[2,3]{1,0:T(2,128)(2,1)} add(%x, %x)", "mixes float types"),
        ("bf16[2,3]{1,0:T(2,128)(2,1)} fusion(%x), kind=kLoop, calls=%wrapped", "mixes float types"),
    ],
)
def test_what_we_cannot_run_opens_prints_back_and_is_refused(line, cause):
    text = entry(X, f"y = {line}", before=ADD + WRAPPED)
    module = mm.parse(text)
    assert line in str(round_trip(module)) and str(pickle.loads(pickle.dumps(module))) == str(module)
    assert line.partition("(%")[0].split()[-1] in str(round_trip(mm.optimize(module)))
    for refused in (mm.compile, mm.to_stablehlo, mm.compare):
        with pytest.raises(mm.Error, match=cause) as caught:
            refused(module)
        assert caught.value.location.line == text[: text.index("y = ")].count("\n") + 1


def test_an_opaque_op_keeps_its_place_and_its_layouts():
    call = 'f32[2,3]{0,1} custom-call(x), custom_call_target="k", operand_layout_constraints={f32[2,3]{0,1}}'
    text = str(mm.optimize(mm.parse(entry(X, f"unused = {call}", f"y = {call}", "ROOT z = f32[2,3] negate(y)"))))
    assert text.count("f32[2,3]{0,1} custom-call(") == 2 and "f32[2,3]{0,1} copy(%x)" in text


def test_the_header_keeps_its_schedule_devices_and_donations():
    marks = "is_scheduled=true, num_partitions=2, input_output_alias={ {}: (0, {}, may-alias) }"
    module = round_trip(mm.parse(entry(X, "y = f32[2,3] negate(x)").replace("HloModule m", f"HloModule m, {marks}")))
    assert marks in str(module)
    assert "may-alias" in _hlo.hlo_module_from_text(str(module)).to_string()
    assert "is_scheduled" not in str(mm.optimize(module))
    assert run(module, ONES, backend="numpy")[0, 0] == -1 and ONES[0, 0] == 1


WHOLE = entry(X, "ROOT y = f32[2,3] add(x, x)")


@pytest.mark.parametrize(
    "text",
    [
        f"main {{\n  {X}\n  y = f32[2,3] add(x, x)\n}}",
        entry(X, "y = add(x, x)"),
        entry("y = f32[2,3] multiply(f32[2,3] parameter(0), f32[2,3] broadcast(f32[] constant(2)))"),
        entry(X, "y = call(x), to_apply={\n a = f32[2,3] parameter(0)\n ROOT b = add(a, a)\n}"),
        "%y = f32[2,3]{1,0} add(f32[2,3]{1,0} %x, f32[2,3]{1,0} %x)",
        "`%y = f32[2,3]{1,0} add(f32[2,3]{1,0} %x, f32[2,3]{1,0} %x)`",
        "...\n  %x = f32[2,3] parameter(7)\n  ...\n  ROOT %y = f32[2,3] add(%x, %x)\n}",
        f"I ran\n```python\nx = jnp.ones(3)\n```\nand got {{this}}:\n```hlo\n{WHOLE}\n```\nWhy?",
        f"```\n{WHOLE}",
        f"The dump:\n\n{WHOLE}".replace(" ", "\xa0"),
        "".join(f"> {line}\n" for line in WHOLE.splitlines()),
        "".join(f"2024-01-02 03:04:05.678: I xla/service/dump.cc:76] {line}\n" for line in WHOLE.splitlines()),
        repr(WHOLE),
    ],
)
def test_pasted_text_means_the_same(text):
    assert run(round_trip(mm.parse(text)), ONES).tolist() == (2 * ONES).tolist()


def test_lines_and_encodings_survive_the_wrapping(tmp_path):
    with pytest.raises(mm.Error, match="line 6, column 21"):
        mm.parse(f"See:\n```\n{WHOLE.replace('y = f32[2,3]', 'y = f32[3,2]')}\n```")
    (tmp_path / "m.hlo").write_text(WHOLE, encoding="utf-16")
    assert str(mm.load(tmp_path / "m.hlo")) == str(mm.parse(WHOLE))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%f = f32[8]{0:T(128)} fusion(f32[8]{0} %a), kind=kLoop, calls=%fused.3", "does not hold the computation"),
        ("%f = f32[8]{0:T(128)} add(%a, %b#1)", "does not give the shape of a"),
        ('%f = f32[8]{0:T(128)} custom-call(...), custom_call_target="tpu_custom_call"', "does not give the shape"),
    ],
)
def test_a_line_that_lacks_its_context_opens_but_does_not_run(line, cause):
    assert round_trip(mm.parse(line)).result_shape == mm.Shape.parse("f32[8]{0:T(128)}")
    with pytest.raises(mm.Error, match=cause):
        mm.compile(mm.parse(line))


TPU_REPORT = r"""
XlaRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 9.1G of 8.00G hbm.
  Largest program allocations in hbm:

  1. Size: 4.00G
     Operator: op_name="jit(f)/mul[\n a=1]" source_file="C:\models\net.py" source_line=12
     Shape: f32[1048576,8,4]{2,1,0:T(8,128)}
     Unpadded size: 128.00M
     Extra memory due to padding: 3.88G (32.0x expansion)
     XLA label: %copy.4 = f32[1048576,8,4]{2,1,0:T(8,128)} copy(f32[1048576,8,4]{0,2,1:T(4,128)} %p), metadata={op_n...
     Allocation type: HLO temp
     ==========================

  2. Size: 512.00M
     Shape: bf16[2097152,2]{1,0}
     Unpadded size: 8.00M
     XLA label: %fusion.1 = (bf16[2097152,2]{1,0}, bf16[2097152,2]{1,0}) fusion(f32[64]{0:T(2...
     ==========================

  3. Size: 64.0K
     Shape: f32[128,3]{1,0}
     Unpadded size: 1.5K
     XLA label: fusion.1 = fusion(a, b), kind=kLoop, calls=fused.1
     ==========================

  4. Size: 2.00M
     XLA label: register allocator spill slots
"""
GPU_REPORT = """Peak buffers:
	Buffer 1:
		Size: 6.00MiB
		Operator: op_name="jit(f)/concatenate" source_file="net.py" source_line=7
		XLA Label: concatenate
		Shape: f32[4096,128,3]
		==========================
	Buffer 2:
		Size: 384.0KiB
		Entry Parameter Subshape: f32[256,128,3]
"""
ONE_ALLOCATION = "would exceed memory :: #allocation4 [shape = 'u32[1024,1]{1,0:T(8,128)}', space=hbm, size = 0x80000]"


@pytest.mark.parametrize(
    ("text", "sizes", "line"),
    [
        (TPU_REPORT, [2**32, 2**29, 2**16, 2**21], 12),
        (TPU_REPORT.replace("\n", "\nE0504 09:05:40.719745 1578 xla_util.cc:76] "), [2**32, 2**29, 2**16, 2**21], 12),
        (GPU_REPORT, [6 * 2**20, 384 * 2**10], 7),
        (ONE_ALLOCATION, [0x80000], 1),
    ],
    ids=["tpu", "logged", "gpu", "one"],
)
def test_an_out_of_memory_report_gives_its_arrays(text, sizes, line):
    module = mm.parse(text)
    assert [leaf.padded_nbytes for leaf in round_trip(module).result_shape.leaves()] == sizes
    assert module.instructions[-1].operands[0].location.line == line


def test_a_report_cut_anywhere_is_read_or_refused_by_name():
    opened = 0
    for end in range(0, len(TPU_REPORT), 7):
        try:
            opened += bool(round_trip(mm.parse(TPU_REPORT[:end])))
        except mm.Error as error:
            assert "malformed" not in error.cause
    assert opened > 50


SHARDED = """
import jax, jax.numpy as jnp, minormajor as mm
from jax.sharding import NamedSharding, PartitionSpec as P
mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
def local(x):
    x = jax.lax.ppermute(jax.lax.psum(x, "a"), "b", [(0, 1), (1, 0)]) + jax.lax.axis_index("a")
    return jax.lax.all_to_all(jax.lax.all_gather(x, "b", tiled=True), "a", 0, 1, tiled=True)
def f(x):
    return (x @ x.T).sum(0), jax.shard_map(local, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))(x)
lowered = jax.jit(f, in_shardings=NamedSharding(mesh, P("a", "b"))).lower(jnp.ones((8, 8)))
dumps = lowered.as_text("hlo"), lowered.compile().as_text()
for module in (*map(mm.parse, dumps), mm.from_stablehlo(lowered.as_text())):
    assert str(mm.parse(str(module))) == str(module) and "all-to-all(" in str(module) and mm.explain(module).to_dict()
"""


@pytest.mark.slow
def test_sharded_dumps_open():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    done = subprocess.run([sys.executable, "-c", SHARDED], env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
