"""`trace`, `jit` and `compile`: what they take, what they cache, and what they refuse."""

import collections
import copy
import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from properties import assert_same

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit import auto
from minormajor.frontend.jit.cache import CAPACITY
from minormajor.ir.module import program_of

on_our_backends = pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])
compiled = pytest.mark.parametrize("backend", ["numpy", "native"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "first second")


def counted(function, **options):
    """A jit function, and a list that grows each time that it is traced."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return mm.jit(traced, **options), traces


def names(module):
    return [node.op.name for node in module.instructions]


def test_a_trace_records_ops_on_constants_and_writes_no_layouts():
    module = mm.trace(lambda x, unused: x + mnp.negative(np.float32(2)), X, mm.Shape.parse("s32[?]"))
    assert "negate" in names(module) and "negate" not in names(mm.optimize(module, ["fold"]))
    assert tuple(map(str, module.parameter_shapes)) == ("f32[2,3]", "s32[?]")
    assert all(node.shape.layout is None for node in module.instructions)


def test_a_module_keeps_its_own_copy_of_a_constant():
    for table in (np.ones(3), np.ones(300_000)):
        module = mm.trace(lambda table=table: mnp.asarray(table) + 1)
        table[:] = 5
        assert mm.compile(module)().max() == 2


def test_optimize_and_compile_leave_their_module_alone():
    module = mm.trace(lambda x: (x.T + 1).T * (mnp.ones(3, np.float32) + 1), X)
    text = str(module)
    mm.optimize(module, in_layouts=[(0, 1)]), mm.compile(module)(X)
    assert str(module) == text


def test_each_instruction_keeps_its_users_line_through_the_passes():
    def function(x):
        y = lax.fori_loop(0, 3, lambda i, y: y * x.sum() + i, x.T.reshape(2, 3))
        return (y - y.max(1, keepdims=True)) @ x.T

    first = function.__code__.co_firstlineno
    module = mm.optimize(mm.trace(function, X), out_layouts=[(0, 1)])
    working = [x for part in program_of(module).entry.nested() for x in part if x.op.name != "parameter"]
    assert {(x.location.file, x.location.line) for x in working} == {(__file__, first + 1), (__file__, first + 2)}


@on_our_backends
def test_pytrees_keywords_and_scalars(backend):
    @mm.jit(backend=backend)
    def function(tree, scale, *, flag):
        """Its own words."""
        return {"pair": Pair(tree["x"] * scale, [tree["more"][0] + 1, None]), "flag": ~flag, "number": 3}

    result = function({"x": X, "more": (np.int8(2), None)}, 0.5, flag=True)
    assert_same(result["pair"].first, X * np.float32(0.5))
    assert_same(result["pair"].second[0], np.int8(3))
    assert (result["pair"].second[1], result["flag"], result["number"]) == (None, False, 3)
    assert all(type(result[key]) is np.ndarray for key in ("flag", "number"))
    assert function.__doc__ == "Its own words." and "scale" in inspect.signature(function).parameters
    assert mm.jit(lambda: None, backend)() is None and mm.jit(lambda x: (x,), backend)(1)[0] == 1


def test_jax_arrays_are_arguments():
    jnp = pytest.importorskip("jax.numpy")
    assert_same(mm.jit(lambda x: x + 1, donate_argnums=0)(theirs := jnp.asarray(X)), X + 1)
    assert_same(theirs, X)


def test_jit_as_a_method_and_inside_another():
    class Model:
        @mm.jit(static_argnums=0)
        def apply(self, x):
            return mm.jit(lambda y: y + x)(x)

    assert_same(Model().apply(X), X + X)


def test_an_inner_jit_gets_traced_values_for_arrays_and_scalars():
    inner = mm.jit(lambda x, i, rows: x.at[i].set(0)[:rows] * i.astype(x.dtype), static_argnums=2)
    assert mm.jit(lambda: inner(X, 1, rows=1))().tolist() == [[0, 1, 2]]
    assert lax.fori_loop(0, 2, lambda i, total: total + inner(X, i, 2).sum(), 0.0) == 3


def test_a_static_argument_may_come_by_keyword():
    function = mm.jit(lambda x, scale=1, rows=2: x[:rows] * scale, static_argnums=np.int64(2), donate_argnums=None)
    for rows in (1, 0, 1, 1):
        assert_same(function(X, rows=rows), X[:rows])
        assert_same(function(rows=rows, scale=3, x=X), X[:rows] * 3)


def test_earlier_calls_never_decide_the_order_of_a_dicts_keys():
    first = mm.jit(lambda table: next(iter(table.values())))
    assert [first(table) for table in [{"b": 2, "a": 1}, {"a": 1, "b": 2}] * 2] == [1] * 4
    assert mm.compile(mm.trace(first.__wrapped__, {"b": 2, "a": 1}))(1, 2) == 1
    ordered = [collections.OrderedDict(b=2, a=1)] * 3 + [collections.OrderedDict(a=1, b=2)]
    assert list(map(mm.jit(first.__wrapped__), ordered)) == [2, 2, 2, 1]


def test_a_traced_value_is_an_array_that_can_be_copied():
    def function(tree):
        assert isinstance(tree["x"], mnp.ndarray) and isinstance(X, mnp.ndarray) and not isinstance(1, mnp.ndarray)
        return copy.deepcopy(tree)["x"] + 1

    assert_same(mm.jit(function)({"x": X}), X + 1)


def test_a_module_can_be_copied_and_pickled():
    module = mm.optimize(mm.trace(lambda x: x.T * 2 + 1, X), out_layouts=[(0, 1)])
    for twin in (copy.copy(module), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert str(twin) == str(module)
        assert_same(mm.compile(twin)(X), X.T * 2 + 1)


def test_jit_traces_once_for_each_shape_type_and_structure():
    function, traces = counted(lambda x: x)
    for argument in (X, X + 1, np.asfortranarray(X), X.astype(">f4"), X[::-1]):
        assert_same(function(argument), argument.astype(np.float32))
    assert len(traces) == 1
    for argument in (X.T, X.astype(np.float64), [X], (X,), 1, 2, 1.0, np.float64(1), True):
        function(argument)
    assert len(traces) == 9


def test_static_values_that_python_calls_equal_are_told_apart():
    function, traces = counted(lambda x, n: x * n[0], static_argnums=-1)
    ones = np.ones(1, np.int32)
    for number in (1, 1.0, True, 0.0, -0.0, 1, -0.0):
        assert_same(function(ones, (number,)), ones * number)
    assert len(traces) == 5


def test_the_caches_are_bounded():
    function = mm.jit(lambda x: x, "interpreter")
    executable = mm.compile(mm.trace(lambda x: x, mm.Shape.parse("f64[?]")), "interpreter")
    for size in range(CAPACITY + 5):
        assert function(np.ones(size)).size == executable(np.ones(size)).size == size
    assert len(function._dispatcher.specializations) == len(executable._dispatcher.specializations) == CAPACITY


def awkward_arrays():
    misaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    misaligned[...] = X
    frozen = X.copy()
    frozen.flags.writeable = False
    strided = np.repeat(X, 2, 1)[:, ::2], X[::-1, ::-1], np.broadcast_to(X[0], X.shape), np.asfortranarray(X)
    return [X.copy(), *strided, X.astype(">f4"), misaligned, frozen]


@on_our_backends
def test_arguments_of_any_strides_and_byte_order_work_and_never_change(backend):
    function = mm.jit(lambda x: (x.at[0].add(1).reshape(-1), x), backend)
    for argument in awkward_arrays() * 2:
        before = argument.astype(np.float32)
        flat, same = function(argument)
        assert_same(flat, (before + np.float32([[1], [0]])).reshape(-1))
        assert_same(same, before)
        assert np.array_equal(argument, before) and not np.shares_memory(same, argument)


@compiled
def test_a_donated_argument_is_reused_where_that_is_safe(backend):
    function = mm.jit(lambda x, y: x + y[::-1], backend, donate_argnums=0)
    x = X.copy()
    result = function(x, X)
    assert np.shares_memory(result, x)
    assert_same(result, X + X[::-1])
    for argument in awkward_arrays():
        before = argument.astype(np.float32)
        assert_same(function(argument, argument), before + before[::-1])
        assert np.array_equal(argument, before)


@compiled
def test_donated_arguments_that_overlap_are_left_alone(backend):
    memory = np.arange(8.0)
    first, second = mm.jit(lambda x, y: (x + 1, y * 2), backend, donate_argnums=(0, 1))(memory[:6], memory[2:])
    assert (first.tolist(), second.tolist()) == ([1, 2, 3, 4, 5, 6], [4, 6, 8, 10, 12, 14])


@compiled
def test_a_repeated_call_still_spares_what_cannot_be_donated(backend):
    function = mm.jit(lambda x, y: x + y[::-1], backend, donate_argnums=0)
    for _ in range(2):
        assert np.shares_memory(function(fresh := X.copy(), X), fresh)
    shared, frozen = X.copy(), X.copy()
    frozen.flags.writeable = False
    for x, y in ((shared, shared), (frozen, X)):
        assert_same(function(x, y), X + X[::-1])
        assert_same(x, X)


@on_our_backends
def test_a_repeated_call_reads_its_scalars_anew(backend):
    function = mm.jit(lambda x, n: x * n, backend)
    for n in (2, 3, 0.5, 1.5, True, False, np.int8(4), np.int8(5), np.float32(6), np.float32(7)):
        assert_same(function(X, n), X * np.float32(n))
    with pytest.raises(mm.Error, match="does not fit in 64 bits"):
        function(X, 2**63)


@on_our_backends
def test_layouts_of_arguments_and_results(backend):
    function = mm.jit(lambda x: (x + 1, x), backend, in_layouts=[(0, 1)], out_layouts=[mm.Layout((0, 1)), None])
    first, second = function(X)
    assert (first.strides, second.strides) == ((4, 8), (12, 4))
    assert_same(first, X + 1)


@on_our_backends
def test_an_executable_takes_tuples_scalars_and_unknown_sizes(backend):
    module = mm.trace(
        lambda pair, n: (pair[0].sum(0) * n, pair[1]), *map(mm.Shape.parse, ["(f32[?,3], s8[])", "f32[]"])
    )
    executable = mm.compile(module, backend)
    for x in (X, X[:1], X[:0]):
        total, small = executable((x, 7), 2)
        assert_same(total, x.sum(0) * 2)
        assert_same(small, np.int8(7))
    assert executable.backend == backend and executable.source


@compiled
def test_a_module_runs_as_written_with_no_passes(backend):
    module = mm.trace(lambda x: x * (mnp.negative(np.float32(2))) + x, X)
    assert "negate" in names(mm.compile(module, backend, ()).module)
    executable = mm.compile(mm.optimize(module), backend, ())
    assert names(executable.module) == ["parameter", "fusion"]
    assert_same(executable(X), X * -2 + X)


def test_auto_moves_to_native_by_counted_work_and_keeps_its_layouts(monkeypatch):
    monkeypatch.setattr(auto, "COMPILE_COST", 100_000)
    monkeypatch.setattr(auto, "COMPILE_COST_PER_OP", 0)
    module = mm.trace(lambda x: (x.T * 2, x.T.argmax(1)), X)
    histories = []
    for _ in range(2):
        executable = mm.compile(mm.optimize(module, (), "auto", "auto"))
        shapes, history = (executable.module.parameter_shapes, executable.module.result_shape), []
        while executable.backend == "numpy":
            history.append(executable(X))
        assert all(np.array_equal(doubled, X.T * 2) and list(best) == [1, 1, 1] for doubled, best in history)
        assert (executable.module.parameter_shapes, executable.module.result_shape) == shapes
        histories.append(len(history))
    assert histories[0] == histories[1] > 1


def leak():
    kept = []
    mm.trace(lambda x: kept.append(x) or x, X)
    return kept[0]


def leak_from_a_loop(x):
    kept = []
    return lax.fori_loop(0, 2, lambda _, y: kept.append(y) or y, x), kept[0]


def endless():
    itself = []
    itself.append(itself)
    return itself


def doubler():
    return mm.compile(mm.trace(lambda x: x * 2, X))


BAD_INPUT = [
    (lambda: mm.jit(lambda x: x + x.T)(X), ValueError, r"\[2,3\].*\[3,2\]|\(2, 3\).*\(3, 2\)"),
    (lambda: mm.jit(lambda x: x @ x)(X), TypeError, "3.*2"),
    (lambda: mm.jit(lambda x: lax.add(x, x.astype(int)))(X), TypeError, "f32.*s64|float32.*int64"),
    (lambda: mm.jit(lambda x: x if x.sum() > 0 else -x)(X), TypeError, "lax.cond"),
    (lambda: mm.jit(lambda n: mnp.zeros(n))(3), TypeError, "static_argnums"),
    (lambda: mm.jit(lambda x: np.asarray(x))(X), TypeError, "minormajor.numpy"),
    (lambda: mm.jit(lambda x: x + leak())(X), ValueError, "escaped its trace"),
    (lambda: mnp.exp(leak()), ValueError, "escaped its trace"),
    (lambda: bool(leak()), ValueError, "escaped its trace"),
    (lambda: mm.jit(lambda x: x)(leak()), ValueError, "escaped its trace"),
    (lambda: mm.trace(leak_from_a_loop, X), ValueError, "escaped its trace"),
    (lambda: mm.jit(lambda x: x, in_layouts=[(0, 0)])(X), ValueError, "axis 0 is repeated"),
    (lambda: mm.jit(lambda x: x, out_layouts=[(0,)])(X), ValueError, "invalid layout"),
    (lambda: mm.jit(lambda x: x, out_layouts=[None, None])(X), ValueError, "2 entries for 1"),
    (lambda: mm.jit(lambda x: x, in_layouts=["fast"])(X), ValueError, "auto"),
    (lambda: mm.jit(lambda x: x, in_layouts=3)(X), TypeError, "in_layouts"),
    (lambda: mm.jit(lambda x: lax.with_layout(x, (0, 1, 2)))(X), ValueError, "invalid layout"),
    (lambda: mm.jit(lambda x: x, "fast"), ValueError, "no back end called 'fast'"),
    (lambda: mm.jit(X), TypeError, "expected a function"),
    (lambda: mm.jit(lambda x: x)("text"), TypeError, "static_argnums"),
    (lambda: mm.trace(lambda x: x, "f32[2]"), TypeError, "takes an mm.Shape"),
    (lambda: mm.jit(lambda x: x)(object()), TypeError, "object"),
    (lambda: mm.jit(lambda x: x)(dataclasses.make_dataclass("Model", "x")(X)), TypeError, "Model is neither an array"),
    (lambda: mm.jit(lambda x, y: x)(X), TypeError, "missing 1 required positional argument: 'y'"),
    (lambda: mm.jit(lambda n: mnp.arange(n))(3), TypeError, "static_argnums"),
    (lambda: mm.jit(lambda x: doubler()(x))(X), TypeError, "an executable needs a concrete value"),
    (lambda: mm.jit(lambda x: x)(endless()), ValueError, "holds itself"),
    (lambda: mm.trace(endless), ValueError, "holds itself"),
    (lambda: mnp.array(endless()), ValueError, "recursion depth"),
    (lambda: mm.jit(lambda x: x)(2**70), ValueError, "64 bits"),
    (lambda: mm.jit(lambda x: x)(np.ma.masked_less(X, 1)), TypeError, "mask"),
    (lambda: mm.jit(lambda x: x)(mm.Shape.parse("f32[2]")), TypeError, "mm.trace takes shapes"),
    (lambda: mm.jit(lambda x: "text")(X), TypeError, "must return a pytree of arrays"),
    (lambda: mm.jit(lambda x: x, static_argnums=0)(X), TypeError, "hashable"),
    (lambda: mm.jit(lambda x: x, static_argnums="x"), TypeError, "integers"),
    (lambda: mm.jit(lambda x: x, static_argnums=1)(X), ValueError, "takes only 1"),
    (lambda: mm.jit(lambda x: x, donate_argnums=-2)(X), ValueError, "takes only 1"),
    (lambda: mm.jit(lambda x: x, static_argnums=0, donate_argnums=0)(1), ValueError, "both"),
    (lambda: mm.compile(lambda x: x), TypeError, "expected a Module"),
    (lambda: doubler()(), TypeError, r"takes 1 positional arguments? \(f32\[2,3\]\), not 0"),
    (lambda: doubler()(x=X), TypeError, "keywords"),
    (lambda: doubler()(X.T), ValueError, r"argument 0 is f32\[3,2\], but must be f32\[2,3\]"),
    (lambda: doubler()(X.astype(np.float64)), TypeError, "argument 0 is f64"),
    (lambda: doubler()(None), TypeError, "NoneType"),
    (lambda: mm.compile(mm.trace(lambda n: n, np.int8(0)))(300), TypeError, "must be s8"),
    (lambda: mm.compile(mm.trace(lambda x: x, mm.Shape.parse("f32[<=1,3]")))(X), ValueError, "past the bound"),
    (lambda: mm.compile(mm.trace(lambda x: x @ x, mm.Shape.parse("f32[?,?]")))(X), ValueError, "3.*2"),
    (lambda: mm.compile(mm.trace(lambda x: x, mm.Shape.parse("(f32[], f32[])")))(1.0), TypeError, "tuple of 2"),
]


@pytest.mark.parametrize(("mistake", "kind", "cause"), BAD_INPUT)
def test_bad_input_is_refused_with_its_cause_and_the_users_line(mistake, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        mistake()
    assert isinstance(caught.value, mm.Error)
    assert f"{__file__}:{mistake.__code__.co_firstlineno}" in str(caught.value)
    assert_same(mnp.negative(X), -X)  # no trace is left active
