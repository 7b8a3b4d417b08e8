"""Users' ops, from a call's checks to every back end."""

import gc
import weakref

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

parse = mm.Shape.parse
X = np.arange(6, dtype=np.float32).reshape(2, 3)
on_every_backend = pytest.mark.parametrize("backend", ["interpreter", "numpy", "native", "xla"])
on_our_backends = pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])


@pytest.fixture
def registry():
    return mm.Registry()


@pytest.fixture
def define(registry):
    """Registers an op; by default one from `x: T` to `y: T` of the same shape."""

    def register(name="Op", inputs=("x: T",), outputs=("y: T",), attrs=("T: type",), **options):
        return mm.register_op(name, inputs, outputs, attrs, registry=registry, **{"shape": lambda x: x, **options})

    return register


def count(module, name):
    return sum(node.op.name == name for node in module.instructions)


def test_a_refused_op_leaves_the_registry_as_it_was(define, registry):
    op = define(target="served")
    before = dict(registry)
    for options, message in [
        ({}, "already registered"),
        ({"name": "Other", "target": "served"}, "already serves"),
        ({"name": "lower"}, "not an op name"),
        ({"name": "Other", "inputs": "x: T"}, "list of spec strings"),
        ({"name": "Other", "kernel": 3}, "must be a function"),
        ({"name": "Other", "kernel": lambda x, *, typo: x}, "typo"),
        ({"name": "Other", "deprecated": "soon"}, "op version, why"),
    ]:
        with pytest.raises(mm.Error, match=message):
            define(**options)
    assert dict(registry) == before and registry["Op"] is op and "Op" not in mm.ops


def test_built_in_ops_are_checked_by_the_same_signatures():
    assert mm.ops["transpose"](X, dimensions=[1, 0]).shape == (3, 2)
    with pytest.raises(mm.Error, match="T is f32, but y has s32"):
        mm.ops["add"](X, X.astype("i4"))
    with pytest.raises(mm.Error, match="is a graph"):
        mm.ops["call"](X, to_apply=np.sin)
    with pytest.raises(KeyError, match="no op called"):
        mm.ops["Missing"]


def test_a_private_registry_is_freed():
    registry = mm.Registry()
    op = mm.register_op("Op", ["x: float"], ["y: float"], shape=lambda x: x, kernel=np.negative, registry=registry)
    assert op(2) == -2
    watcher = weakref.ref(op)
    del op, registry
    gc.collect()
    assert watcher() is None


def test_types_and_lengths_are_inferred(define):
    seen = {}
    attrs = ["T: type", "N: int", "M: int >= 0", "L: list(type)", "k: float = 0.5"]

    def kernel(a, b, c, **named):
        seen.update(named, lengths=[len(a), len(b), len(c)], writable=a[0].flags.writeable)
        return a[0]

    op = define(inputs=["a: N * T", "b: M * int32", "c: L"], attrs=attrs, shape=lambda a, b, c: a[0], kernel=kernel)
    np.testing.assert_array_equal(op([X, 1], [], [True, mm.Tensor(X)]), X)
    assert seen == {"T": "f4", "N": 2, "M": 0, "L": ("?", "f4"), "k": 0.5, "lengths": [2, 0, 2], "writable": False}
    assert type(seen["k"]) is float


def test_python_scalars_take_the_type_that_fits(define):
    op = define(
        inputs=["x: T", "z: T"], attrs=["T: {float, half, int32}"], shape=lambda x, z: x.merge(z), kernel=np.add
    )
    found = [op(1, 2), op(1, 2.5), op(np.float16(1), 2), op(1, 2, T="half"), mm.jit(op)(1.0, 2)]
    assert [value.dtype for value in found] == ["i4", "f4", "f2", "f2", "f4"]


@pytest.mark.parametrize(
    ("operands", "attrs", "message"),
    [
        (([X, X.astype("i4")], 1), {}, "element types differ"),
        (([X.astype("f8")] * 2, 1), {}, "must be one of"),
        (([X], 1), {}, "at least 2"),
        (([X, X], np.int64(1)), {}, "must be of type int32"),
        (([X, X], 1.5), {}, "must be of type int32"),
        (([X, X], 2**40), {}, "does not fit"),
        (([X, X], 1), {"N": 3}, "does not fit the attribute N"),
        (([X, X], 1), {"T": "int32"}, "element types differ"),
        (([X, X], 1), {"k": 0}, "at least 1"),
        (([X, X], 1), {"k": 1.5}, "must be of type int"),
        (([X, X], 1), {"mode": "c"}, "must be one of"),
        (([X, X], 1), {"typo": 1}, "no attribute 'typo'"),
        ((), {}, "operands"),
    ],
)
def test_bad_calls_are_refused_by_name(define, operands, attrs, message):
    declared = ["T: {float, int32}", "N: int >= 2", "k: int >= 1 = 1", "mode: {'a', 'b'} = 'a'"]
    op = define(inputs=["xs: N * T", "i: int32"], attrs=declared, shape=lambda xs, i: xs[0])
    with pytest.raises(mm.Error, match=f"Op.*{message}") as refusal:
        op(*operands, **attrs)
    assert __file__ in str(refusal.value)


def test_types_that_cannot_run_are_declared_but_not_called(define):
    for op, attrs in [
        (define("In", inputs=["x: variant"], outputs=[], attrs=[]), {}),
        (define("Out", outputs=["y: qint8"]), {}),
        (define("Default", outputs=["y: U"], attrs=["T: type", "U: type = DT_QINT8"]), {}),
        (define("Given", outputs=["y: U"], attrs=["T: type", "U: type"]), {"U": "variant"}),
    ]:
        with pytest.raises(mm.Error, match="cannot run"):
            op(X, **attrs)


@on_every_backend
def test_several_outputs_and_lists(define, backend):
    op = define(
        outputs=["rows: N * T", "size: int32"],
        attrs=["T: type", "N: int"],
        shape=lambda x, *, N: ([x.subshape(1)] * N, mm.Shape.scalar("s32")),
        kernel=lambda x: (list(x), x.size),
    )
    for function in (lambda x: op(x, N=2), mm.jit(lambda x: op(x + 0, N=2), backend=backend)):
        rows, size = function(X)
        np.testing.assert_array_equal(rows, X)
        assert (size, size.dtype) == (6, "i4")


@pytest.mark.parametrize(
    ("rule", "message"), [(lambda x: [], "too few"), (lambda x: (x, x), "too many"), (lambda x: 3, "one Shape")]
)
def test_a_rule_must_give_one_shape_for_each_output(define, rule, message):
    with pytest.raises(TypeError, match=message):
        mm.trace(define(shape=rule), X)


@on_our_backends
def test_an_op_with_no_rule_has_unknown_shapes_and_runs(define, backend):
    op = define(shape=None, kernel=lambda x: x[x > 2])
    module = mm.trace(lambda x: op(x) * 2, X)
    assert module.result_shape == parse("f32[*]")
    assert mm.compile(module, backend=backend)(X).tolist() == [6, 8, 10]


@on_our_backends
@pytest.mark.parametrize("kernel", [lambda x: x.T, lambda x: x.astype("f8"), lambda x: (x, x), lambda x: None])
def test_a_kernel_that_contradicts_its_rule_is_caught(define, backend, kernel):
    with pytest.raises(mm.Error, match="kernel of Liar"):
        mm.jit(define("Liar", kernel=kernel), backend=backend)(X)


@on_our_backends
def test_a_kernels_exception_comes_through_a_loop(define, backend):
    op = define(kernel=lambda x: {}["mine"])
    with pytest.raises(KeyError, match="mine"):
        mm.jit(lambda x: lax.fori_loop(0, 3, lambda i, y: op(y), x), backend=backend)(X)


@on_every_backend
def test_an_expansion_runs_and_is_checked(define, backend):
    op = define(attrs=["T: type", "k: float = 2"], expand=lambda x, k: x * k)
    for result in (op(X), mm.jit(op, backend=backend)(X)):
        np.testing.assert_array_equal(result, 2 * X, strict=True)
    with pytest.raises(mm.Error, match="expansion of Liar"):
        mm.jit(define("Liar", expand=mnp.transpose), backend=backend)(X)


@on_every_backend
@pytest.mark.parametrize(
    ("layouts", "strides"),
    [
        (None, (8, 4)),
        ((0, 1), (4, 12)),
        (([(0, 1)], [(1, 0)]), (4, 12)),
        ([mm.Layout((0, 1)), None], (4, 12)),
        ({"x": (0, 1)}, (4, 12)),
        ({"outputs": [(0, 1)]}, (8, 4)),
        (lambda x: ([range(x.rank)], ["any"]), (4, 12)),
    ],
)
def test_a_kernel_sees_the_layouts_that_it_declares(define, backend, layouts, strides):
    seen = set()
    op = define(kernel=lambda x: seen.add(x.strides) or x + 1, layouts=layouts)
    result = mm.jit(lambda x: op(x.T) + op(x.reshape(3, 2)), backend=backend)(X)
    np.testing.assert_array_equal(result, X.T + X.reshape(3, 2) + 2)
    assert seen == {strides}


@pytest.mark.parametrize("layouts", [([(0,)], [None]), ([(0, 0)], [None]), {"typo": (0, 1)}, [None] * 3, 7])
def test_bad_layouts_are_refused(define, layouts):
    with pytest.raises(mm.Error, match="layout"):
        mm.trace(define(layouts=layouts), X)


def test_a_pure_op_folds_and_merges(define):
    attrs = ["T: type", "k: float = 0"]
    op = define(inputs=["x: T", "z: T"], attrs=attrs, shape=lambda x, z: x, kernel=np.add, commutative=True)
    assert count(mm.optimize(mm.trace(lambda: op(X, X))), "Op") == 0
    module = mm.trace(lambda a, b: (op(a, b), op(b, a), op(a, b, k=-0.0), op(a, b, k=np.nan), op(a, b, k=np.nan)), X, X)
    assert count(mm.optimize(module), "Op") == 3


@on_every_backend
def test_a_stateful_op_is_never_folded_merged_dropped_or_reordered(define, backend):
    log = []
    op = define(kernel=lambda x: log.append(int(x)) or x, stateful=True)

    def program(x):
        first, _, _, last = op(x), op(1), op(1), op(x + 1)
        lax.fori_loop(0, 2, lambda i, _: op(np.int64(9)), np.int64(0))
        return last + first

    function = mm.jit(program, backend=backend)
    assert [function(np.int64(5)) for _ in range(2)] == [11, 11]
    assert log == [5, 1, 1, 6, 9, 9] * 2


def test_an_aggregate_needs_one_shape(define):
    op = define(inputs=["xs: N * T"], attrs=["T: type", "N: int"], shape=lambda xs: xs[0], aggregate=True)
    assert mm.trace(lambda *xs: op(xs), parse("f32[?,3]"), parse("f32[2,?]")).result_shape == parse("f32[2,3]")
    with pytest.raises(mm.Error, match="one shape"):
        mm.trace(lambda *xs: op(xs), X, X.T)


def test_only_an_op_that_allows_it_gets_an_uninitialized_tensor(define):
    options = {
        "outputs": ["y: bool"],
        "shape": lambda x: x.with_dims(()),
        "kernel": lambda x: isinstance(x, np.ndarray),
    }
    blank, asks = mm.Tensor.uninitialized("f32[2]"), define("Asks", allows_uninitialized_input=True, **options)
    assert (asks(blank), asks(mm.Tensor(X))) == (False, True)
    for refuses in (define(**options), mnp.sin, mm.jit(mnp.sin)):
        with pytest.raises(mm.Error, match="uninitialized"):
            refuses(blank)


def test_deprecation_warns_and_then_refuses(define, registry):
    op = define(deprecated=(3, "use New"))
    with pytest.warns(DeprecationWarning, match="use New") as caught:
        text = str(mm.trace(op, X))
    assert caught[0].filename == __file__
    with pytest.warns(DeprecationWarning, match="use New"):
        mm.parse(text, registry)
    registry.op_version = 3
    for use in (lambda: op(X), lambda: mm.parse(text, registry)):
        with pytest.raises(mm.Error, match="use New"):
            use()


def test_text_round_trip(define, registry):
    attrs = [
        "T: type",
        "N: int",
        "M: int",
        "f: float",
        "s: string",
        "t: tensor",
        "d: shape",
        "l: list(type) = [DT_HALF]",
    ]
    op = define(
        inputs=["a: N * T", "b: M * T"],
        attrs=attrs,
        shape=lambda a, b: b[0],
        kernel=lambda a, b, t: sum(b) + np.asarray(t),
        target="my.call",
    )
    module = mm.trace(lambda x: op([x], [x, x], f=-np.inf, s=b'"\xff}', t=X, d=[None, 2]), X)
    parsed = mm.parse(str(module), registry)
    assert 'custom_call_target="my.call"' in str(module) and str(parsed) == str(module)
    assert parsed.instructions[-1].attrs == module.instructions[-1].attrs
    np.testing.assert_array_equal(mm.compile(parsed)(X), 3 * X)
    with pytest.raises(mm.Error, match=r"my\.call"):
        mm.compile(mm.parse(str(module)))


@on_our_backends
def test_strings_pass_through(define, registry, backend):
    upper = define("Upper", kernel=np.vectorize(bytes.upper, [object]))
    length = define("Length", ["x: string"], ["n: int64"], [], kernel=np.vectorize(len, [int]))
    module = mm.trace(lambda s: (upper(s), length(upper(s)) + length(["x", "yz"])), parse("string[2]"))
    text, lengths = mm.compile(mm.parse(str(module), registry), backend=backend)(mm.Tensor([b"a\0", "bcd"]))
    assert (text.tolist(), lengths.tolist()) == ([b"A\0", b"BCD"], [3, 5])
    assert mm.jit(upper, backend=backend)(mm.Tensor.allocate("string[0,2]")).shape == (0, 2)


@on_our_backends
def test_a_resource_gives_an_op_its_state(define, backend):
    def accumulate(handle, x):
        handle.state.setdefault("total", np.zeros_like(x))[...] += x
        return handle.state["total"]

    add = define(inputs=["handle: resource", "x: T"], shape=lambda handle, x: x, kernel=accumulate)
    make = define("Make", [], ["handle: resource"], [], shape=None, kernel=lambda: handle)
    handle = mm.Tensor.resource(f"total on {backend}")
    function = mm.jit(lambda h, x: (add(h, x), add(make(), x), add(handle, x)), backend=backend)
    assert add.stateful and [function(handle, 1.0) for _ in range(2)] == [(1, 2, 3), (4, 5, 6)]
    with pytest.raises(mm.Error, match="must be a scalar"):
        mm.trace(add, parse("resource[2]"), X)
    with pytest.raises(mm.Error, match="kernel of Bad"):
        define("Bad", [], ["handle: resource"], [], shape=None, kernel=lambda: b"junk")()


def test_metadata_survives_printing_and_parsing():
    def function(x):
        with mm.metadata(op_type="Dense", file="model.py", line=7), mm.metadata(op_name='layer "1"\n'):
            y = mnp.sin(x)
        return mnp.cos(y)

    _, sine, cosine = (node.location for node in mm.parse(str(mm.trace(function, X))).instructions)
    assert (sine.op_type, sine.op_name, sine.file, sine.line) == ("Dense", 'layer "1"\n', "model.py", 7)
    assert (cosine.op_type, cosine.file) == ("", __file__)
    with pytest.raises(mm.Error, match="line"), mm.metadata(line="7"):
        pass


def test_a_modules_signature_as_numpy_pairs():
    pair = np.dtype("f4"), (2, 3)
    module = mm.trace(lambda x: (x, x), mm.Shape.from_numpy(pair))
    assert module.numpy_signature == ((pair,), (np.dtype(object), (pair, pair)))
