"""A repeated call takes the fast path, and no call that differs from it in any way gets its trace."""

import dataclasses
import itertools
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import optree
import pytest
from properties import assert_same

import minormajor as mm
from minormajor.frontend.jit.dispatcher import Dispatcher

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = namedtuple("Pair", "a b")
Other = namedtuple("Pair", "a b")


@dataclasses.dataclass
class Tagged:
    value: object
    tag: object


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: object


optree.register_pytree_node(
    Tagged,
    lambda node: ([node.value], node.tag),
    lambda tag, children: Tagged(*children, tag),
    namespace=vars(optree.registry)["__GLOBAL_NAMESPACE"],
)

LOOKALIKES = [
    *({"a": 1, "b": 2}, {"a": 1, "c": 2}, {"a": 1}, {"a": 1, "b": None}, {"a": 1, "b": [2]}, {"a": 1, "b": 2.0}),
    *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), defaultdict(int, a=1, b=2), defaultdict(list, a=1, b=2)),
    *({1: 1}, {1.0: 1}, {True: 1}, {(1,): 1}, {(1.0,): 1}),
    *([1, 2], (1, 2), Pair(1, 2), Other(1, 2), deque([1, 2]), deque([1, 2], 2), deque([1, 2], 3), [None, 1], [1, None]),
    *(np.array([1, 2]), np.array([1.0, 2]), np.array([[1, 2]]), np.array(1), 1, 1.0, True, None, (), [], {}),
    *(Tagged(1, tag) for tag in (1, 1.0, True, 0.0, -0.0, [1], [1.0], {"n": 1}, Settings(1), Settings(1.0))),
    *(Tagged(1, np.array([number, 2])) for number in (1, 2)),
]


def test_no_argument_gets_the_trace_of_a_lookalike():
    def which_trace(_):
        return next(numbers)

    for start in range(0, len(LOOKALIKES), 3):  # each in turn is among the recent ones
        numbers = itertools.count()
        function = mm.jit(which_trace, "interpreter", passes=())
        order = LOOKALIKES[start:] + LOOKALIKES[:start]
        for number, argument in enumerate(order):
            assert [function(argument) for _ in range(3 if number < 3 else 1)] == [number] * (3 if number < 3 else 1)
    assert [function(argument) for argument in order for _ in range(3)] == sorted([*range(len(order))] * 3)


def test_metadata_that_changes_in_place_is_seen():
    function = mm.jit(lambda node: node.value * node.tag[0], "numpy")
    node = Tagged(X, [2])
    for scale in (2, 2, 2, 3, 3, 3, 2):
        node.tag[0] = scale
        assert_same(function(node), X * scale)


def test_static_values_are_told_apart_by_their_parts():
    function = mm.jit(lambda x, settings: x * settings.scale, "numpy", static_argnums=1)
    for scale in (1, 1, 1, 1.0, 1.0, True, 1):
        assert_same(function(np.arange(3), Settings(scale)), np.arange(3) * scale)
    with pytest.raises(mm.Error, match="hashable"):
        function(np.arange(3), Settings([1]))


def test_a_defaultdicts_keys_are_sorted_as_in_jax():
    function = mm.jit(lambda table: (next(iter(table.values())), table["missing"]), "numpy")
    assert [function(defaultdict(lambda: 7, b=2, a=1)) for _ in range(3)] == [(1, 7)] * 3


def test_keywords_are_matched_by_name():
    function = mm.jit(lambda a=0, b=0, c=0: a + 10 * b + 100 * c, "numpy")
    calls = [((), {"a": 1, "b": 2}), ((), {"b": 1, "a": 2}), ((), {"a": 1, "c": 2}), ((1,), {"b": 2}), ((1, 2), {})]
    for args, kwargs in calls * 2:
        for _ in range(3):
            assert function(*args, **kwargs) == function.__wrapped__(*args, **kwargs)


def forms_of(array):
    frozen = array.copy()
    frozen.flags.writeable = False
    return [array, frozen, np.asfortranarray(array), array.astype(">f4"), mm.Tensor(array), mm.Literal(array)]


@pytest.mark.parametrize("layout", [(1, 0), (0, 1)])
def test_repeated_calls_make_no_key_whatever_form_their_leaves_have(layout, monkeypatch):
    def scaled(x, scale, count):
        return x * scale + count.astype(x.dtype)

    function = mm.jit(scaled, "native", in_layouts=[layout, None, None])
    module = mm.trace(scaled, X, np.float32(0), np.int8(0))
    executable = mm.compile(mm.optimize(module, in_layouts=[layout, None, None]), "native")
    for call in (function, executable) * 2:
        call(X, np.float32(1), np.int8(1))
    monkeypatch.delattr(Dispatcher, "_look_up")
    for call, x in itertools.product((function, executable), forms_of(X)):
        assert_same(call(x, np.float32(2), np.array(3, np.int8)), X * 2 + 3)
    assert_same(executable(X.copy(), 2.0, 3), X * 2 + 3)


def test_a_repeated_executable_still_refuses_bad_arguments():
    executable = mm.compile(mm.trace(lambda x, n, s: (x, n, s), X, np.int8(0), np.float32(0)), "numpy")
    for _ in range(3):
        assert executable(X, 100, 0.1)[1:] == (100, np.float32(0.1))
    assert executable(X, 1, 1e300)[2] == np.inf
    masked = np.ma.masked_less(X, 1)
    for x, n in [(X, 300), (X, 1.5), (X.T, 1), (X.astype("i4"), 1), (masked, 1), (None, 1), (X, np.int16(1))]:
        with pytest.raises(mm.Error):
            executable(x, n, 0.1)


def test_an_executables_module_is_one_object_for_each_build():
    executable = mm.compile(mm.trace(lambda x: x + 1, mm.Shape.parse("f32[?]")), "numpy")
    assert executable.module is executable.module
    for size in (1, 1, 2, 2, 1, 2):
        executable(np.ones(size, np.float32))
        assert executable.module is executable.module and executable.module.result_shape.dims == (size,)
