"""Broken and hostile text: only mm.Error comes out, with the line and the column."""

import random
import re

import numpy as np
import pytest
from hlo_text import FORMAT_1, entry, format_1_arguments, format_1_registry, round_trip, run

import minormajor as mm
from minormajor.ir.core.interpreter import OverBudget, work_limit
from minormajor.ir.module import program_of
from minormajor.ir.verifier import verify

X = "x = f32[2,3] parameter(0)"


def refusal(text):
    with pytest.raises(mm.Error) as caught:
        mm.parse(text)
    error = caught.value
    assert isinstance(error, ValueError | TypeError)
    assert str(error).startswith(f"line {error.location.line}, column {error.location.column}: ")
    return error


@pytest.mark.parametrize(
    ("line", "cause"),
    [  # `^` marks the column
        ("y = f32[3,2] ^negate(x)", r"must have the shape f32\[2,3\], not f32\[3,2\]"),
        ("y = s32[2,3] ^negate(x)", "must have the shape"),
        ("y = f32[2,3] negate(f32[6] ^x)", "the operand x"),
        ("y = f32[2,3] negate(^z)", "z is not defined"),
        ("y = f32[2,3] ^negate(x#0)", "not a tuple"),
        ("y = f32[2,3] negate(^y)", "cycle"),
        ("^x = f32[] constant(1)", "defined twice"),
        ("y = f32[] ^parameter(0)", "defined twice"),
        ("y = f32[2,3] ^add(x)", "operand|input"),
        ("y = f32[2,3] add(x ^x)", "expected"),
        ("y = f32[2,3] all-reduce(x), to_apply=^add", "no computation called add"),
        ("y = ^all-reduce(x)", "needs its result's shape"),
        ("y = ^convert(x)", "needs its result's shape"),
        ("y = bf16[2,3] ^negate(x)", "must have the shape"),
        ("y = bf16[3,2]{1,0:T(8,128)} ^negate(x)", "must have the shape"),
        ("y = ^qint8[2,3] convert(x)", "quantized"),
        ("y = ^f32[2,3]{0,0} copy(x)", "repeated"),
        ("y = ^f33[2,3] copy(x)", "f33"),
        ("y = ^f32[" + "1," * 40 + "1] reshape(x)", "rank 41"),
        ("y = ^f32[9999999999,9999999999] broadcast(x)", "too large"),
        ("y = ^" + "(" * 1000, "nest"),
        ("y = f32[3,2] ^transpose(x)", "needs the attribute dimensions"),
        ("y = f32[3,2] transpose(x), dimensions=^{1,a}", "expected something like"),
        ("y = f32[3,2] transpose(x), dimensions=^{1,{0)", "do not close"),
        ("y = f32[2,3] call(x), to_apply=^nowhere", "no computation called nowhere"),
        ("y = f32[2,3] call(x), to_apply=^main", "cycle"),
        ("y = f32[2] constant(^{1, 2, 3})", "do not give it the shape"),
        ("y = f32[2,2] constant(^{{1}, {2, 3, 4}})", "do not give it the shape"),
        ("y = f32[1,2] constant(^{1 {, 2}})", "do not give it the shape"),
        ("y = f32[99999999999] constant(^{1})", "do not give it the shape"),
        ("y = f32[2] constant(^{1 2, 3})", "invalid element"),
        ("y = f32[0] constant(^{1})", "invalid element"),
        ("y = s4[] constant(^8)", "out of range"),
        ("y = u8[] constant(^-1)", "out of range"),
        ("y = s32[] constant(^1.5)", "invalid element"),
        ("y = f16[] constant(^1e9)", "out of range"),
        ("y = f4e2m1fn[] constant(^nan)", "out of range"),
        ("y = f16[] constant(^nan(0x400))", "payload"),
        ("y = resource[] constant(^1)", "invalid element"),
        ("y = f32[?] constant(^{1})", "known sizes"),
        ('y = f32[2,3] copy(x), metadata=^{op_name="\\q"}', "escapes"),
    ],
)
def test_a_broken_instruction(line, cause):
    error = refusal(entry(X, line.replace("^", "")))
    assert re.search(cause, error.cause)
    assert (error.location.line, error.location.column) == (4, line.index("^") + 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no ENTRY"),
        ("// nothing\n", "no ENTRY"),
        ("HloModule m\nf {\n  x = f32[] parameter(0)\n}", "no ENTRY"),
        (entry(), "expected an instruction"),
        (entry(X) + "/* open", "expected a computation"),
        (entry(X) + "ENTRY other { y = f32[] parameter(0) }", "only one ENTRY"),
        (entry(X, before="main { y = f32[] parameter(0) }\n"), "defined twice"),
        (entry(f"ROOT {X}", "ROOT y = f32[2,3] copy(x)"), "only one ROOT"),
        (entry("x = f32[] parameter(1)"), r"no parameter\(0\)"),
        (entry(X).replace("main", "main (x: f32[2,3]) -> f32[]"), "the result must have"),
        (entry(X).replace("m\n", "m, entry_computation_layout={()->f32[2,3]}\n"), "the parameters must have"),
        (entry(X).replace("m\n", 'm, frontend_attributes={mm_format="2"}\n'), "format 2"),
    ],
)
def test_a_broken_module(text, cause):
    assert re.search(cause, refusal(text).cause)


def test_every_cut_is_refused():
    text = entry(X, "y = f32[2,3] call(x), to_apply=f", before="f {\n  a = f32[2,3] parameter(0)\n}\n").rstrip()
    for end in range(len(text)):
        assert refusal(text[:end]).location.line <= text[:end].count("\n") + 1


def calls(levels, width):
    """Each level calls the one below `width` times."""
    blocks = ["f0 { x0 = f32[] parameter(0) }"]
    for level in range(1, levels + 1):
        body = " ".join(f"x{n + 1} = f32[] call(x{n}), to_apply=f{level - 1}" for n in range(width))
        blocks.append(f"{'ENTRY ' * (level == levels)}f{level} {{ x0 = f32[] parameter(0) {body} }}")
    return blocks


@pytest.mark.parametrize("order", [1, -1])
def test_limits_on_calls(order):
    assert len(program_of(round_trip(mm.parse("\n".join(calls(64, 1)[::order])))).entry.nested()) == 65
    for levels in (65, 1000):
        assert "nest past the limit of 64" in refusal("\n".join(calls(levels, 1)[::order])).cause
    assert "limit of 1,000,000" in refusal("\n".join(calls(60, 2)[::order])).cause


def test_messages_cannot_steer_a_terminal():
    assert "\x1b" not in str(refusal(entry(X, "y = \x1b[2J")))


def test_bad_files_and_arguments(tmp_path):
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    for path in (tmp_path / "missing", tmp_path, tmp_path / "binary", "a\0b"):
        with pytest.raises(mm.Error, match="cannot read"):
            mm.load(path)
    with pytest.raises(mm.Error, match="cannot write"):
        mm.parse(entry(X)).save(tmp_path / "missing" / "m.hlo")
    for call in (lambda: mm.parse(b""), lambda: mm.load(0), lambda: mm.parse(entry(X), registry={})):
        with pytest.raises(TypeError) as caught:
            call()
        assert isinstance(caught.value, mm.Error)


_TOKEN = re.compile(r"\d+|[a-z_-]+\d*|\s+|.", re.IGNORECASE)
_NUMBERS = ["0", "1", "2", "3", "4", "7", "-1", "?", "<=4", "*", "2147483648", "999999999999999999"]


def mutate(text, rng):
    tokens = _TOKEN.findall(text)
    numbers = [at for at, token in enumerate(tokens) if token.isdigit()]
    at, kind = rng.randrange(len(tokens)), rng.randrange(6)
    if kind < 3:
        tokens[rng.choice(numbers)] = rng.choice(_NUMBERS)
    elif kind == 3:
        tokens[at] = rng.choice([token for token in tokens if token.isalnum() == tokens[at].isalnum()])
    else:
        tokens[at : at + rng.randrange(3)] = rng.choices(tokens, k=kind - 4)
    return "".join(tokens)


def fuzz(seeds, backends):
    """How many mutants were accepted."""
    registry, accepted = format_1_registry(), 0
    original = re.sub(r".*%feed_.*\n", "", FORMAT_1.read_text())  # nobody would serve the feeds
    for seed in seeds:
        try:
            module = mm.parse(mutate(original, random.Random(seed)), registry)
        except mm.Error as error:
            assert error.location.file == "<text>" and "malformed" not in error.cause, seed
            continue
        accepted += 1
        verify(program_of(module))
        round_trip(module, registry)
        try:
            with work_limit(10**7):  # a mutant's loop may not end
                expected = run(module, *format_1_arguments())
        except (mm.Error, OverBudget):
            continue
        for backend in backends:
            for found, wanted in zip(run(module, *format_1_arguments(), backend=backend)[:9], expected):
                np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, err_msg=f"{backend}, seed {seed}")
    return accepted


def test_seeded_mutations():
    assert fuzz(range(200), ["numpy", "native"]) > 10
