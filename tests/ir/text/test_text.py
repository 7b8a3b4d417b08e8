"""Printing, parsing, saving and loading."""

import os
import stat

import ml_dtypes
import numpy as np
import pytest
from hlo_text import FORMAT_1, entry, format_1_arguments, format_1_registry, round_trip, run

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.program.program import Program
from minormajor.ir.program.trace import Trace
from minormajor.ir.support.errors import Location
from minormajor.ir.syntax.printer import instruction_names, print_program
from minormajor.ir.types import dtypes
from minormajor.ir.verifier import verify

ADD = "add {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  ROOT c = f32[] add(a, b)\n}\n"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def build(function, *shapes, location=None):
    with Trace(location=location).active() as trace:
        return mm.Module(Program(trace.finish(function(*(trace.parameter(mm.Shape.parse(shape)) for shape in shapes)))))


def constant_after_round_trip(array):
    module = round_trip(build(lambda: array))
    return module.instructions[-1].attrs["value"].to_numpy()


def test_text_is_hlo():
    module = build(lambda x: ops.transpose(ops.add(x, X), dimensions=(1, 0)), "f32[2,3]{0,1}", location=Location())
    assert str(module).splitlines() == [
        "HloModule main, entry_computation_layout={(f32[2,3]{0,1})->f32[3,2]}",
        "",
        "ENTRY %main {",
        "  %parameter.0 = f32[2,3]{0,1} parameter(0)",
        "  %constant.1 = f32[2,3] constant({{0, 1, 2}, {3, 4, 5}})",
        "  %add.2 = f32[2,3] add(%parameter.0, %constant.1)",
        "  ROOT %transpose.3 = f32[3,2] transpose(%add.2), dimensions={1,0}",
        "}",
    ]


@pytest.mark.parametrize("dtype", dtypes.NUMERIC, ids=dtypes.NAME.get)
def test_every_bit_of_a_constant_survives(dtype):
    if dtype.itemsize <= 2:
        array = np.arange(2 if dtype.kind == "b" else 1 << dtypes.BITS[dtype], dtype=f"u{dtype.itemsize}").view(dtype)
    else:
        array = np.frombuffer(np.random.default_rng(0).bytes(8192 * dtype.itemsize), dtype)
    for shaped in (array, array.reshape(2, -1, 1), array[-1:].reshape(())):
        found = constant_after_round_trip(shaped)
        assert (found.shape, found.dtype, found.tobytes()) == (shaped.shape, dtype, shaped.tobytes())


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_the_edges_of_wide_floats_survive(dtype):
    info = np.finfo(dtype)
    edges = np.array([0, np.inf, np.nan, info.max, info.smallest_subnormal, 7.038531e-26, np.inf], info.dtype)
    edges.view(f"u{edges.itemsize}")[-1] += 1  # a signalling NaN
    array = np.concatenate([edges, -edges]).view(dtype)
    assert constant_after_round_trip(array).tobytes() == array.tobytes()


@pytest.mark.parametrize("dims", [(0,), (2, 0), (0, 2), (2, 0, 3), (1 << 40, 0)])
@pytest.mark.parametrize("dtype", ["f4", "c8", object])
def test_empty_constants(dims, dtype):
    assert constant_after_round_trip(np.zeros(dims, dtype)).shape == dims


def test_string_constants():
    strings = np.array([[b"", b'"}}, {...} // /* \\'], [bytes(range(256)), "é nan(0x1)".encode()]], object)
    assert constant_after_round_trip(strings).tolist() == strings.tolist()
    assert constant_after_round_trip(strings[0, 1, ...]).item() == strings[0, 1]


def test_constants_as_xla_spells_them():
    nested = "c = (f32[], (s4[2], c64[]), pred[2]) constant((f32[] -0, ({-8, 7}, (1e1, -inf)), {1, false}))"
    zero, small, number, flags = (
        node.attrs["value"].to_numpy() for node in mm.parse(entry(nested)).instructions if node.op.name == "constant"
    )
    assert np.signbit(zero) and small.dtype == ml_dtypes.int4 and small.tolist() == [-8, 7]
    assert number == complex(10, -np.inf) and flags.tolist() == [True, False]
    commented = "c = s32[2,1,2]{0,1,2} constant({ /*i0=0*/ { { 1, 2 } },\n /*i0=1*/ { { 3, 4 } } })"
    assert run(entry(commented)).tolist() == [[[1, 2]], [[3, 4]]]


@pytest.mark.parametrize(
    "location",
    [Location(), Location(op_name="n"), Location('a "b"\n\x1b[0m\\é/*\udc80.py', 7, 3, "type }", "jit(f)/x=1 //")],
)
def test_locations_survive(location):
    node = round_trip(build(ops.negate, "f32[]", location=location)).instructions[-1]
    assert node.location == (location if location.file else ("<text>", 5, 3, "", location.op_name))


def test_source_lines_come_from_the_header_tables():
    tables = 'FileNames\n1 "a.py"\n2 "b.py"\nFunctionNames\n1 "f"\nFileLocations\n1 {file_name_id=2 line=9 column=4}\n'
    tables += "StackFrames\n5 {file_location_id=1 parent_frame_id=1}\n"
    module = mm.parse(entry('x = f32[] parameter(0), metadata={op_name="x" stack_frame_id=5}', before=tables))
    assert round_trip(module).instructions[0].location == Location("b.py", 9, 4, "", "x")


@pytest.mark.parametrize(
    "shape", ["f32[?,<=8]", "s8[*]", "(string[2], (), resource[], token[])", "bf16[8,128]{1,0:T(8,128)(2,1)S(1)}"]
)
def test_shapes_stay_as_written(shape):
    module = round_trip(mm.parse(entry(f"x = {shape} parameter(0)")))
    assert str(module.parameter_shapes[0]) == str(module.result_shape) == shape


def test_the_header_pins_layouts():
    text = entry("x = f32[2,3]{1,0} parameter(0)", "y = f32[2,3] negate(x)")
    module = mm.parse(text.replace("m\n", "m, entry_computation_layout={(f32[2,3]{0,1})->f32[2,3]{0,1}}\n", 1))
    again = round_trip(module)
    assert again.parameter_shapes[0].layout == again.result_shape.layout == mm.Layout((0, 1))
    assert again.instructions[-1].shape.layout is None
    result = run(again, X, backend="numpy")
    assert result.flags.f_contiguous and (result == -X).all()


def test_a_bitcast_reads_the_layouts_in_the_text():
    text = entry("x = f32[2,3]{0,1} parameter(0)", "y = f32[6]{0} bitcast(x)")
    assert run(text, X).tolist() == [0, 3, 1, 4, 2, 5]


def test_a_bitcast_keeps_orders_that_no_shape_shows():
    module = build(lambda x: ops.bitcast(x, dtype="f32", dims=(3, 2), operand_order=(0, 1), order=(0, 1)), "f32[2,3]")
    assert round_trip(module).instructions[-1].attrs == module.instructions[-1].attrs


def test_an_infeed_keeps_its_pins():
    shape = mm.Shape.parse("(f32[2,3]{0,1}, s32[2,2])")
    assert round_trip(build(lambda: ops.infeed(ops.after_all(), shape=shape))).instructions[-1].attrs["shape"] == shape


def test_names_are_kept_where_they_are_unique():
    module = mm.parse(entry("%négatif = f32[] parameter(0)", "add.2 = f32[] negate(négatif)", "z = f32[] abs(add.2)"))
    *_, last = program_of(module).entry
    last.op, last.name = ops.add, ""
    last.set_operands(last.operands * 2)
    assert list(instruction_names(program_of(module).entry).values()) == ["n_gatif", "add.2", "add.3"]
    last.name = "add.2"
    assert len(set(instruction_names(program_of(round_trip(module)).entry).values())) == 3


def test_passes_give_the_same_text_after_a_trip_through_it():
    module = mm.trace(lambda x: (x * 2 + 1).T.sum(0) + x.max(1), X)
    assert str(mm.optimize(round_trip(module))) == str(mm.optimize(module))


def test_hostile_names_stay_text():
    module = build(ops.negate, "f32[]")
    program_of(module).name = program_of(module).entry.name = program_of(module).entry.root.name = 'x"\n} \x1b[2J'
    text = print_program(program_of(module))
    assert "\x1b" not in text
    assert str(mm.parse(text)) == str(module)


def test_what_xla_writes_and_we_drop():
    text = """HloModule m, is_scheduled=true, input_output_alias={ {}: (0, {}, may-alias) }
    ENTRY %main (x: f32[2,3]) -> f32[2] {
      %x = f32[2,3]{1,0} parameter(0), sharding={devices=[2,1]<=[2]}, parameter_replication={false}
      zero = f32[] constant(0), frontend_attributes={a="}",b={"c":1}}
      start = (f32[2,3]{0,1}, f32[2,3]{1,0}, u32[]) copy-start(f32[2,3]{1,0} %x)
      done = f32[2,3]{0,1} copy-done(start), control-predecessors={%zero}
      same = f32[2,3]{0,1} custom-call(done), custom_call_target="Sharding", sharding={replicated}
      ROOT %sum = f32[2]{0} reduce(same, /*index=1*/f32[] zero), dimensions={1}, to_apply=%add,
          backend_config={"outer_dimension_partitions":["2"],"x":{"y":[]}}
      after = f32[] negate(zero)
    }, execution_thread="main"
    """
    assert run(round_trip(mm.parse(text + ADD)), X).tolist() == [3, 12]


def test_an_operand_may_name_an_element_of_a_tuple():
    text = entry(
        "t = (s32[], (f32[2,3]{0,1})) parameter(0)",
        "y = f32[6] bitcast(%t#1#0)",
        "z = (f32[6], s32[]) tuple(y, s32[] t#0)",
    )
    flat, number = run(round_trip(mm.parse(text)), (np.int32(7), (X,)))
    assert flat.tolist() == [0, 3, 1, 4, 2, 5] and number == 7


def test_each_caller_gets_its_own_computation():
    lines = "x = f32[] parameter(0)", "y = f32[] call(x, x), to_apply=add", "z = f32[] call(y, x), to_apply=add"
    module = round_trip(mm.parse(entry(*lines, before=ADD)))
    verify(program_of(module))
    assert len(program_of(module).entry.nested()) == 3 and run(module, np.float32(2)) == 6


def test_an_elided_constant_can_be_studied_and_cannot_run():
    module = mm.parse(entry("a = f32[99] constant({...})", "b = f32[99] constant({...})", "c = f32[99] add(a, b)"))
    assert str(round_trip(mm.optimize(module))).count("constant({...})") == 2
    for backend in ("interpreter", "numpy", "xla"):
        with pytest.raises(mm.Error, match=r"(?s)xla_dump_large_constants.*<text>:3"):
            run(module, backend=backend)


@pytest.mark.parametrize(
    ("line", "attrs"),
    [
        ('backend_config={"by": 2.0}', {"by": 2}),
        (r'backend_config="{\"by\": 2.0, \"axes\": [1]}"', {"by": 2, "axes": (1,)}),
        ("backend_config={axes = array<i64: 1, 2>, by = 2.5e+00 : f32}", {"by": 2.5, "axes": (1, 2)}),
        ("api_version=API_VERSION_TYPED_FFI", {"by": 1}),
    ],
)
def test_custom_calls_find_their_op(line, attrs):
    registry = format_1_registry()
    text = entry("x = f32[2,3] parameter(0)", f'y = f32[2,3] custom-call(x), custom_call_target="Scale", {line}')
    module = round_trip(mm.parse(text, registry), registry)
    assert attrs.items() <= module.instructions[-1].attrs.items()
    assert (run(module, X) == X * attrs["by"]).all()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "  \n\t\n").rstrip(),
        lambda text: '// "é\n' + text.replace("\n", " // it's {\n").replace(" = ", ' /* * " \n */ = '),
    ],
)
def test_untidy_text_reads_as_clean_text_does(spoil, tmp_path):
    registry, clean = format_1_registry(), FORMAT_1.read_text()
    (tmp_path / "m.hlo").write_bytes(spoil(clean).encode())
    expected = str(mm.parse(clean, registry))
    assert str(mm.parse(spoil(clean), registry)) == str(mm.load(tmp_path / "m.hlo", registry)) == expected


def test_a_long_chain_does_not_recurse():
    lines = [f"v{n + 1} = f32[] negate(v{n})" for n in range(5000)]
    assert len(round_trip(mm.parse(entry("v0 = f32[] parameter(0)", *lines))).instructions) == 5001


@pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])
def test_a_file_of_format_1_opens_and_runs(backend):
    """The file stays as it is for good: users have saved others like it."""
    module = mm.load(FORMAT_1, format_1_registry())
    assert module.instructions[0].location == Location("modèle.py", 3, 5, "Input", "model/x")
    executable = mm.compile(module, backend=backend)
    executable.infeed.put(np.array([[1, 2], [3, 4]], np.int32))
    *numbers, odd, words, sizes = executable(*format_1_arguments())
    expected = [
        X.T,
        [1.25, 12.5],
        [[5**0.5, 14 / 5**0.5], [0, 10.8**0.5]],
        [2, 2],
        -3 * X,
        np.fft.rfft(X),
        [1274537025, 3912518376],
        [[0, 0], [3, 3]],
        [0, 5, 14, 5, 0, 5, 5],
    ]
    for found, wanted in zip(numbers, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-5)
    assert numbers[0].flags.f_contiguous and odd.view(np.uint16).tolist() == [0x7F81, 0xFFC0, 0x8000, 0xFF80]
    assert words.tolist() == [b'a"\n\xff', b""] and sizes.tolist() == [[1, 1]]
    assert executable.outfeed.get(timeout=0).tolist() == [[1, 2], [3, 4]]


def test_a_file_keeps_the_op_version_that_it_was_saved_at():
    registry = mm.Registry(op_version=5)
    mm.register_op("Old", outputs=["y: float"], deprecated=(3, "use New"), registry=registry)
    text = entry('y = f32[] custom-call(), custom_call_target="Old", backend_config={}')
    with pytest.warns(DeprecationWarning, match="use New"):
        mm.parse(text.replace("m\n", 'm, frontend_attributes={mm_op_version="2"}\n', 1), registry)
    with pytest.raises(mm.Error, match="use New"):
        mm.parse(text, registry)


def test_ops_on_partial_shapes_survive():
    module = mm.trace(lambda x, y: (x + y).sum(-1), mm.Shape.parse("f32[*]"), mm.Shape.parse("f32[?]"))
    assert run(round_trip(module), X, X[0]).tolist() == [6, 15]


def test_save_and_load(tmp_path):
    module, path, link = build(ops.negate, "f32[2]"), tmp_path / "m.hlo", tmp_path / "link.hlo"
    path.touch(0o600)
    link.symlink_to(path)
    module.save(link)
    assert 'frontend_attributes={mm_format="1", mm_op_version="' in path.read_text().splitlines()[0]
    assert str(mm.load(str(path))) == str(module)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "m.hlo"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(mm.Error, match="No space left"):
        build(ops.negate, "f32[2]").save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_the_verifier_puts_complaints_under_their_instruction():
    module = mm.parse(entry("x = f32[2] parameter(0)", "y = f32[2] negate(x)", "z = f32[2] abs(y)"))
    x, y, z = program_of(module).entry
    z.shape = mm.Shape.parse("f32[3]")
    x.unlink()
    with pytest.raises(mm.Error) as caught:
        verify(program_of(module), blame="mine")
    lines = str(caught.value).splitlines()
    assert "'mine'" in lines[0] and "%y = f32[2] negate(%?)" in lines[1] and "^ operand 0 is not defined" in lines[2]
    assert "%z = f32[3] abs(%y)" in lines[3] and "  ^ its operands give f32[2]" in lines[4:]
    assert caught.value.location == y.location
