"""What is read is written back, in a form that XLA takes."""

import bz2
import gzip
import json
import lzma
import re

import jax
import numpy as np
import pytest
from jaxlib import _hlo, _jax

import minormajor as mm
from minormajor.ir.module import program_of

KEPT = [
    "input_output_alias={ {}: (0, {}, may-alias) }",
    'frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["x"=2]>}',
    "sharding={devices=[2,1]<=[2]}",
    "operand_precision={highest,high}",
    'frontend_attributes={k="v, mm_x=\\"1\\""}',
    'backend_config={"fusion_backend_config":{"kind":"__triton_gemm"}}',
    'custom_call_target="Sharding", sharding={replicated}',
]
TEXT = f"""HloModule m, {KEPT[0]}, {KEPT[1]}}}
body {{
  p = f32[4,4] parameter(0)
  ROOT d = f32[4,4] dot(p, p), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, {KEPT[3]}, {KEPT[4]}
}}
ENTRY main {{
  x = f32[4,4] parameter(0), {KEPT[2]}
  f = f32[4,4] fusion(x), kind=kCustom, calls=body, {KEPT[5]}
  ROOT y = f32[4,4] custom-call(f), {KEPT[6]}
}}"""


def test_annotations_outlast_printing_saving_and_passes_that_leave_them_alone(tmp_path):
    module = mm.optimize(mm.parse(TEXT), passes=["dce"])
    module.save(tmp_path / "m.hlo")
    assert str(mm.load(tmp_path / "m.hlo")) == str(module)
    for text in str(module), (tmp_path / "m.hlo").read_text():
        assert [kept for kept in KEPT if kept not in text] == []
        assert "__triton_gemm" in _hlo.hlo_module_from_text(text).to_string()


def test_a_value_keeps_its_sharding_when_the_constraint_is_dropped():
    (dot,) = (line for line in str(mm.optimize(mm.parse(TEXT))).splitlines() if " dot(" in line)
    assert KEPT[3] in dot and "sharding={replicated}" in dot


def test_ops_that_differ_in_precision_are_not_merged():
    dot = "f32[] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}"
    text = f"x = f32[2] parameter(0)\na = {dot}\nb = {dot}, operand_precision={{highest,highest}}\nc = add(a, b)"
    assert str(mm.optimize(mm.parse(text), passes=["cse"])).count(" dot(") == 2


def test_a_loop_whose_state_a_pass_changes_loses_what_was_said_of_it():
    module = mm.parse("""
        test { s = (s32[], f32[2]) parameter(0)  ROOT r = compare(s#0, s32[] constant(9)), direction=LT }
        body { s = (s32[], f32[2]) parameter(0), sharding={{replicated}, {replicated}}
               ROOT r = tuple(add(s#0, s#0), s#1), sharding={{replicated}, {replicated}} }
        ENTRY main { i = s32[] parameter(0)  x = f32[2] parameter(1)
          w = while(tuple(i, x)), condition=test, body=body, sharding={{replicated}, {replicated}}
          ROOT y = s32[] get-tuple-element(w), index=0 }""")
    text = str(mm.optimize(module, passes=["simplify-loops"]))
    assert "(s32[]) while" in text and "{{replicated}, {replicated}}" not in text


SHARDY = """module attributes {{mhlo.num_partitions = 8 : i32}} {{
  sdy.mesh @mesh = <["x"=2, "y"=4]{ids}>
  func.func @main(%x: tensor<8x8xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{axes}]>, tf.aliasing_output = 0 : i32}})
      -> tensor<8x8xf32> {{
    %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0], precision = [HIGHEST, DEFAULT]
        {{mhlo.frontend_attributes = {{k = "v"}}}} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %1 = sdy.sharding_constraint %0 <@mesh, [{{}}, {{}}]> : tensor<8x8xf32>
    return %1 : tensor<8x8xf32>
  }}
}}"""


@pytest.mark.parametrize(
    ("axes", "ids", "sharding"),
    [
        ('{"x"}, {"y"}', "", "{devices=[2,4]<=[8]}"),
        ('{"y", ?}, {}', "", "{devices=[4,1,2]<=[2,4]T(1,0) last_tile_dim_replicate}"),
        ('{}, {"y", "x"}', "", "{devices=[1,8]<=[2,4]T(1,0)}"),
        ('{"y":(2)2}, {"x"}', "", "{devices=[2,2,2]<=[2,2,2]T(2,0,1) last_tile_dim_replicate}"),
        ('{"y"}, {"x"}', ", device_ids=[7, 6, 5, 4, 3, 2, 1, 0]", "{devices=[4,2]7,3,6,2,5,1,4,0}"),
        ("{}, {}", "", "{replicated}"),
    ],
)
def test_stablehlo_keeps_its_shardings_precisions_and_donations(axes, ids, sharding):
    module = mm.from_stablehlo(SHARDY.format(axes=axes, ids=ids))
    assert program_of(module).entry.parameters[0].annotations == {"sharding": sharding}
    text = _hlo.hlo_module_from_text(str(module)).to_string()
    for kept in "buffer_donor={ (0, {}) }", "xla.sdy.meshes", "{highest,default}", '{k="v"}', KEPT[6]:
        assert kept in text
    assert "num_partitions=8" in str(module)
    again = str(mm.from_stablehlo(mm.to_stablehlo(module)))
    for kept in "num_partitions=8", "buffer_donor", sharding, "{highest,default}", '{k="v"}', "sharding={replicated}":
        assert kept in again


@pytest.fixture(scope="module")
def proto():
    lowered = jax.jit(lambda x: x * np.arange(20, dtype=np.float32)).lower(np.float32(1))
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


def inside_another_message(message):
    length = len(message)
    assert 128 <= length < 1 << 21
    return b"\n" + bytes([length & 127 | 128, length >> 7 & 127 | 128, length >> 14]) + message


@pytest.mark.parametrize("pack", [bytes, inside_another_message, gzip.compress])
def test_a_proto_opens_with_its_constants(pack, proto, tmp_path):
    (tmp_path / "m.pb").write_bytes(pack(proto))
    assert mm.compile(mm.load(tmp_path / "m.pb"))(np.float32(2)).tolist() == list(range(0, 40, 2))


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_compressed_file_opens(library, tmp_path):
    (tmp_path / "m").write_bytes(library.compress(f"\n{TEXT}".encode()))
    assert str(mm.load(tmp_path / "m")) == str(mm.parse(TEXT))


def test_a_file_that_is_cut_short_is_refused(proto, tmp_path):
    for data in proto, gzip.compress(proto), lzma.compress(proto):
        (tmp_path / "m").write_bytes(data[: len(data) // 2])
        with pytest.raises(mm.Error, match="cannot read"):
            mm.load(tmp_path / "m")


def test_the_forms_that_xla_allows_in_its_tests():
    text = """HloModule m
        ENTRY f (x f32[2]) -> f32[2] { x = f32[2] parameter(0)
        y = f32[2] custom-call(x), custom_call_target="k", backend_config="one
            two" }"""
    assert 'backend_config="one two"' in str(mm.parse(text))
    unmarked = (
        "HloModule m\nf { x = f32[] parameter(0) }\ne () -> f32[] { x = f32[] parameter(0) y = call(x), to_apply=f }"
    )
    assert "ENTRY %e" in str(mm.parse(unmarked))
    with pytest.raises(mm.Error, match="no ENTRY"):
        mm.parse(unmarked.replace("m\n", "m, entry_computation_layout={(f32[])->f32[]}\n"))


@pytest.mark.slow
def test_xla_takes_back_its_own_files_with_all_their_annotations(shared):
    def counts(text):
        printed = _hlo.hlo_module_from_text(text).to_string()
        return set(re.findall(r"(?:sharding|operand_precision|frontend_attributes|backend_config)=\S+?,?\s", printed))

    with lzma.open(shared / "corpus" / "xla_texts.jsonl.xz", "rt") as file:
        texts = {row["name"]: row["text"] for row in map(json.loads, file)}
    taken = 0
    for name, text in texts.items():
        try:
            wanted = counts(text)
            module = mm.parse(text)
        except (mm.Error, _jax.JaxRuntimeError):
            continue
        found = counts(str(mm.optimize(module, passes=[])))
        assert {x.rstrip(", \n") for x in wanted} <= {x.rstrip(", \n") for x in found}, name
        taken += 1
    assert taken >= 0.97 * len(texts)
