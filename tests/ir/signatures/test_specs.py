"""TensorFlow's spec strings, as `mm.register_op` reads them."""

import json
import lzma
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minormajor as mm
from minormajor.ir.signatures.signature import Signature


def rows(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        return [json.loads(line) for line in lines]


def fields(definition):
    """The fields that are set, with float defaults as f32."""
    found = {name: value for name, value in dict(definition).items() if value is not None}
    if "default" in found and found["type"] in ("float", "list(float)"):
        found["default"] = np.array(found["default"], np.float32).tolist()
    return found


def declare(*attrs, inputs=(), outputs=()):
    return mm.register_op("Op", inputs, outputs, attrs, registry=mm.Registry())


@pytest.mark.parametrize(("file", "count"), [("op_specs.jsonl.xz", 1735), ("op_specs_spelling.jsonl", 40)])
def test_corpus_reads_as_in_tensorflow(shared, file, count):
    registry = mm.Registry()
    for row in rows(shared / "corpus" / file):
        flags = row.get("flags", {})
        deprecated = row.get("deprecated") and (row["deprecated"]["version"], row["deprecated"]["explanation"])
        specs = row["inputs"], row["outputs"], row["attrs"]
        op = mm.register_op(row["name"], *specs, **flags, deprecated=deprecated, registry=registry)
        for part, expected in row["expect"].items():
            assert [fields(x._asdict()) for x in getattr(op, part)] == list(map(fields, expected)), row["name"]
        assert {flag: getattr(op, flag) for flag in flags} == flags
        assert op.deprecated == deprecated
        assert op.stateful or not row.get("implies_stateful")
    assert len(registry) - len(mm.Registry()) == count


def test_corpus_of_bad_specs_is_refused(shared):
    registry, bad = mm.Registry(), rows(shared / "corpus/op_specs_invalid.jsonl")
    for row in bad:
        specs = row["inputs"], row["outputs"], row["attrs"]
        with pytest.raises(mm.Error) as refusal:
            mm.register_op(row["name"], *specs, registry=registry)
        named = [f'"{spec}"' for part in specs for spec in part] + [repr(row["name"])]
        assert any(text in str(refusal.value) for text in named), row["why"]
    assert (len(bad), len(registry)) == (60, len(mm.Registry()))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("n:int>=-1=0x10", {"type": "int", "minimum": -1, "default": 16}),
        ("n: int = 010", {"type": "int", "default": 8}),
        ("n: float = -1.5e+2f", {"type": "float", "default": -150.0}),
        ("n: float = -inf", {"type": "float", "default": -math.inf}),
        ("n: list(bool) >= 2 = [t, 0]", {"type": "list(bool)", "minimum": 2, "default": [True, False]}),
        (r"n: string = 'a\x41' '\102\u00e9'", {"type": "string", "default": "aABé"}),
        ("n: {'a', \"}\",} = '}'", {"type": "string", "allowed": ["a", "}"], "default": "}"}),
        ("n: {float32, bool} = DT_BOOL", {"type": "type", "allowed": ["float", "bool"], "default": "bool"}),
        ("n: quantizedtype", {"type": "type", "allowed": ["qint8", "quint8", "qint32", "qint16", "quint16"]}),
        (
            "n: list(shape) = [{dim {size: -1}}, {unknown_rank: true}]",
            {"type": "list(shape)", "default": [[None], "*"]},
        ),
        ("n: func = {name: 'f'}", {"type": "func", "default": "f"}),
        (
            "n: tensor = {dtype: DT_HALF tensor_shape {dim {size: 2}} half_val: [15360, 16384]}",
            {"type": "tensor", "default": {"dtype": "half", "shape": [2], "values": [1.0, 2.0]}},
        ),
    ],
)
def test_attribute_fields(spec, expected):
    assert fields(declare(spec).attrs[0]._asdict()) == {"name": "n", **expected}


def test_argument_fields():
    op = declare("N: int", "T: type", "L: list(type)", inputs=["a: Ref(N * T)", "b: L"], outputs=["c: float64"])
    assert [fields(x._asdict()) for x in (*op.inputs, *op.outputs)] == [
        {"name": "a", "type_attr": "T", "number_attr": "N", "is_ref": True},
        {"name": "b", "type_list_attr": "L"},
        {"name": "c", "type": "double"},
    ]
    assert [attr.minimum for attr in op.attrs] == [1, None, 1]


@pytest.mark.parametrize(
    "spec",
    [
        "n int",
        "float: int",
        "n: float >= 0",
        "n: int >= 2 = 1",
        "n: int = 9223372036854775808",
        "n: list(int) = [1,]",
        "n: list(list(int))",
        "n: {}",
        "n: {'a', float}",
        "n: {float} = DT_INT32",
        r"n: string = '\q'",
        r"n: string = '\777'",
        "n: shape = {dim {size: -2}}",
        "n: shape = {size: 2}",
        "n: tensor = {dtype: DT_INT32 int_val: [1, 2]}",
        "n: tensor = {dtype: DT_COMPLEX64 scomplex_val: 1 string_val: 'a'}",
        "n: list(int) = " + "[" * 5000,
    ],
)
def test_bad_attribute_is_refused_by_its_spec(spec):
    with pytest.raises(ValueError, match="bad spec") as refusal:
        declare(spec)
    assert spec in str(refusal.value)


SEEDS = [
    "T: list({float, numbertype}) >= 1 = [DT_FLOAT]",
    r"T: {'a', 'b\n'} = 'a'",
    "T: tensor = {dtype: DT_HALF tensor_shape {dim {size: 2}} half_val: 1}",
    "T: list(shape) = [{dim: [{size: 1}]}, {unknown_rank: true}]",
    "T: int >= -1 = 3",
    "T: float = 1e-3",
    "T: type",
    "x: Ref(N * T)",
]


@st.composite
def mutated_specs(draw):
    spec = draw(st.sampled_from(SEEDS))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(spec)))
        insert = draw(st.text("{}[]()<>,:=*-'\"\\#.09exé\ud800\n ", max_size=2) | st.sampled_from(spec.split() or [""]))
        spec = spec[:start] + insert + spec[start + draw(st.integers(0, 6)) :]
    return spec


@settings(max_examples=300)
@given(mutated_specs(), mutated_specs())
def test_fuzzed_specs_register_or_raise_our_error(attr, argument):
    for inputs in ([], [argument]):
        registry = mm.Registry()
        try:
            mm.register_op("Op", inputs, [], [attr, "N: int"], registry=registry)
        except mm.Error:
            assert "Op" not in registry
        else:
            assert registry["Op"].attrs[0].name == attr.partition(":")[0].strip()


NEGATIVE_NAN = np.array(0xFFF8000000000123, np.uint64).view(np.float64).item()
VALUES = {
    "float": [0.1, -0.0, math.inf, NEGATIVE_NAN],
    "int": [-(2**63), 2**63 - 1],
    "string": ["é\n\"'", b"\xff\0"],
    "bool": [True, False],
    "type": ["float", "bf16", np.uint8, "string"],
    "shape": [(2, None), None, (), mm.Shape.parse("(f32[<=2,3]{0,1}, token[])")],
    "tensor": [np.array([[math.nan], [-0.0]], np.float16), [b"", b"a\0"], mm.Literal([-8, 7], "s4"), np.zeros((0, 2))],
    "func": ["name"],
}


@pytest.mark.parametrize("kind", VALUES)
def test_attributes_pass_through_json_exactly(kind):
    signature = Signature([], [], [f"one: {kind}", f"many: list({kind})"])
    seen = set()
    for value in VALUES[kind]:
        bound = signature.bind([], {"one": value, "many": VALUES[kind]})
        read = signature.decode_attrs(json.loads(json.dumps(signature.encode_attrs(bound), allow_nan=False)))
        assert read == bound
        seen |= {read["one"], bound["one"]}
    assert len(seen) == len(VALUES[kind])


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "f32[2]", "AAAA", "string[1]", "zz"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["bits", "bytes", "shape", "python"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(json_values)
def test_fuzzed_json_decodes_or_raises_our_error(data):
    for kind in [*VALUES, *(f"list({kind})" for kind in VALUES)]:
        signature = Signature([], [], [f"a: {kind}"])
        try:
            read = signature.decode_attrs({"a": data})
        except mm.Error:
            continue
        assert signature.decode_attrs(signature.encode_attrs(read)) == read
