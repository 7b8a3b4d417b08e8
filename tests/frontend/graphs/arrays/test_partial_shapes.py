"""`mnp` on unknown sizes and ranks."""

import inspect
import json

import numpy as np
import optree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.graphs.numpy import elementwise, reductions


def infer(function, *shapes):
    try:
        return mm.trace(function, *shapes).result_shape
    except mm.Error:
        return None


def test_the_corpus(shared):
    rows = [json.loads(line) for line in (shared / "corpus" / "partial_shapes.jsonl").read_text().splitlines()]
    assert len(rows) == 400
    for row in rows:
        name = row["fn"]
        types = {"where": ["pred", "f32", "f32"], "take": ["f32", "s32"]}.get(name, ["f32"] * len(row["shapes"]))
        shapes = [mm.Shape(dtype, None if dims == "*" else dims) for dtype, dims in zip(types, row["shapes"])]

        def call(*xs, name=name, kwargs=row["kwargs"]):
            return getattr(mnp, name)(*([xs] if name in ("concatenate", "stack") else xs), **kwargs)

        shape = infer(call, *shapes)
        assert ("error" if shape is None else "*" if shape.dims is None else list(shape.dims)) == row["expect"], row


PROGRAMS = [
    lambda x, y, a: x + y,
    lambda x, y, a: mnp.where(x > 0, y, 1),
    lambda x, y, a: x // 2 + mnp.zeros_like(y),
    lambda x, y, a: x @ y,
    lambda x, y, a: x.T,
    lambda x, y, a: x.transpose(1, 0),
    lambda x, y, a: x.reshape(2, -1),
    lambda x, y, a: x.reshape(6),
    lambda x, y, a: mnp.concatenate([x, y], a),
    lambda x, y, a: mnp.stack([x, y], a),
    lambda x, y, a: x.sum(a, keepdims=True),
    lambda x, y, a: x.max(a),
    lambda x, y, a: x.mean(),
    lambda x, y, a: x.var(a, ddof=1),
    lambda x, y, a: x.argmax(a),
    lambda x, y, a: x.cumsum(a),
    lambda x, y, a: x.argsort(a),
    lambda x, y, a: mnp.expand_dims(x, a),
    lambda x, y, a: x.squeeze(),
    lambda x, y, a: x.squeeze(a),
    lambda x, y, a: mnp.pad(x, 1),
    lambda x, y, a: mnp.pad(x, [(0, 1), (2, 0)]),
    lambda x, y, a: mnp.take(x, y.astype(int), a),
    lambda x, y, a: mnp.broadcast_to(x, (2, 3)),
    lambda x, y, a: x[a:, None, ..., 0],
    lambda x, y, a: x.at[y.astype(int)].add(1),
]


@st.composite
def arrays_with_descriptions(draw, rank):
    dims = draw(st.lists(st.sampled_from([2, 2, 2, 1, 3, 0]), min_size=rank, max_size=rank))
    hidden = None if draw(st.integers(0, 4)) == 4 else [draw(st.sampled_from([None, size])) for size in dims]
    return np.arange(np.prod(dims), dtype=np.float32).reshape(dims) % 5 - 1, mm.Shape("f32", hidden)


@pytest.mark.parametrize("program", PROGRAMS)
@settings(max_examples=20)
@given(data=st.data(), rank=st.sampled_from([2, 1, 3, 0]), lower=st.booleans(), axis=st.integers(-2, 2))
def test_a_partial_answer_never_contradicts_a_concrete_one(program, data, rank, lower, axis):
    (x, x_shape), (y, y_shape) = (data.draw(arrays_with_descriptions(n)) for n in (rank, max(0, rank - lower)))

    def function(x, y):
        return program(x, y, axis)

    concrete, partial = infer(function, x, y), infer(function, x_shape, y_shape)
    if concrete is not None:
        assert partial is not None and partial.is_compatible_with(concrete)
        runs = (mm.compile(mm.trace(function, *args), backend="interpreter") for args in ((x, y), (x_shape, y_shape)))
        np.testing.assert_array_equal(*(run(x, y) for run in runs), strict=True)
    elif partial is not None:
        with pytest.raises(mm.Error):
            mm.compile(mm.trace(function, x_shape, y_shape), backend="interpreter")(x, y)


def parameters(name):
    function = getattr(mnp, name)
    return list(inspect.signature(function).parameters) if inspect.isfunction(function) else []


@pytest.mark.parametrize("text", ["[?,3]", "[<=4,3]", "[*]"])
def test_every_elementwise_function_and_reduction_infers(text):
    floats, integers = (mm.Shape.parse(dtype + text) for dtype in ("f32", "s32"))
    for name in {*elementwise.__all__, "where"} - {"select"}:
        arity = 3 if name == "where" else 2 if {"x2", "b"} & set(parameters(name)) else 1

        def call(*xs, name=name):
            return optree.tree_leaves(getattr(mnp, name)(*xs))[0]

        shape = infer(call, *[floats] * arity) or infer(call, *[integers] * arity)
        assert shape is not None and shape.dims == floats.dims, name
    for name in (name for name in reductions.__all__ if "keepdims" in parameters(name)):
        assert mm.trace(getattr(mnp, name), floats).result_shape.dims == (), name
        along_rows = mm.trace(lambda x, name=name: getattr(mnp, name)(x, axis=-1, keepdims=True), floats)
        assert along_rows.result_shape.dims == (floats.dims and (None, 1)), name


def model(x, w):
    h = mnp.tanh(x @ w + 1)
    h = lax.fori_loop(0, 2, lambda _, h: h * h - h.mean(0), h)
    h = lax.cond(w[0, 0] > 0, lambda h: h[:, ::-1], lambda h: 2 * h, h)
    return mnp.einsum("bi,ji->bj", h / mnp.exp(h).sum(-1, keepdims=True), w).reshape(-1)


@pytest.mark.parametrize("backend", ["interpreter", "numpy"])
def test_one_module_runs_on_any_batch_size_even_from_its_text(backend):
    w = np.linspace(1, -1, 12, dtype=np.float32).reshape(3, 4)
    module = mm.trace(model, mm.Shape.parse("f32[?,3]"), w)
    exe = mm.compile(mm.parse(str(module)), backend=backend)
    for batch in (1, 5, 0):
        x = np.linspace(0, 1, batch * 3, dtype=np.float32).reshape(batch, 3)
        np.testing.assert_allclose(exe(x, w), mm.jit(model, backend="interpreter")(x, w), 1e-5, 1e-6)


@pytest.mark.parametrize(
    "function", [mnp.tril, lambda x: mnp.roll(x, 1), lambda x: mnp.pad(x, 1, "edge"), lambda x: lax.map(mnp.sum, x)]
)
def test_a_function_that_needs_the_rank_says_so(function):
    with pytest.raises(mm.Error, match=r"has no rule for the partial shape f32\[\*\]"):
        mm.trace(function, mm.Shape.parse("f32[*]"))


def test_an_unknown_size_is_no_number():
    with pytest.raises(mm.Error, match="unknown size"):
        mm.trace(lambda x: x.reshape(x.shape[0], -1), mm.Shape.parse("f32[?,3]"))


@pytest.mark.parametrize("word", ["::0", "one", "mask x", "array"])
def test_a_broken_index_in_text_is_refused(word):
    text = str(mm.trace(lambda x: x[7], mm.Shape.parse("f32[?,3]")))
    with pytest.raises(mm.Error, match="index"):
        mm.parse(text.replace('"7"', f'"{word}"'))
