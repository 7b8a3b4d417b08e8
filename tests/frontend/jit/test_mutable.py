"""Objects that are compared by value may change between calls, and no trace of their earlier state is used."""

import collections
import dataclasses
import types

import jax
import numpy as np
import optree
import pytest

import minormajor as mm


@dataclasses.dataclass
class Scale:
    factor: object

    def __call__(self, x):
        return (x * self.factor).sum()

    apply = __call__


class ByValue:
    __hash__ = None

    def __init__(self, factor):
        self.factor = factor
        self.itself = self

    def __eq__(self, other):
        return type(other) is type(self) and self.factor == other.factor

    __call__ = Scale.__call__


class Hashed(ByValue):
    def __hash__(self):
        return hash(self.factor)


ONE = np.ones(())


@pytest.mark.parametrize("wrap", [mm.jit, mm.grad, lambda f: lambda x: mm.vmap(f)(x[None])[0]])
@pytest.mark.parametrize("kind", [Scale, ByValue])
def test_a_callable_object_is_read_again(kind, wrap):
    model = kind(1.0)
    function = wrap(model)
    for factor in (1.0, 2.0, 1.0):
        model.factor = factor
        assert [function(ONE) for _ in range(3)] == [factor] * 3


def test_a_method_follows_its_objects_arrays_and_is_traced_once_for_each():
    traces = []

    class Counted(Scale):
        def apply(self, x):
            traces.append(None)
            return self(x)

    model = Counted(None)
    function = mm.jit(model.apply)
    for size, factor in ((2, 1.0), (2, 2.0), (5000, 1.0), (5000, 2.0)):
        model.factor = np.full(size, factor)
        assert [function(ONE) for _ in range(3)] == [size * factor] * 3
    assert len(traces) == 4


def test_an_object_may_hold_jaxs_arrays_and_keys():
    model = ByValue(None)
    model.key = jax.random.key(0)
    function = mm.jit(model)
    for factor in (1.0, 2.0):
        model.factor = jax.numpy.float32(factor)
        assert function(ONE) == factor


def test_a_static_argument_whose_hash_changes():
    function = mm.jit(lambda model, x: model(x), static_argnums=0)
    model = Hashed(1.0)
    for factor in (1.0, 2.0, 3.0):
        model.factor = factor
        assert [function(model, ONE) for _ in range(3)] == [factor] * 3
    with pytest.raises(mm.Error, match="must be hashable"):
        function(Scale(1.0), ONE)


@dataclasses.dataclass
class Box:
    value: object
    settings: object


optree.register_pytree_node(
    Box,
    lambda box: ([box.value], box.settings),
    lambda settings, values: Box(*values, settings),
    namespace=optree.registry.__dict__["__GLOBAL_NAMESPACE"],
)


@pytest.mark.parametrize("settings", [ByValue(1.0), types.SimpleNamespace(), collections.OrderedDict()])
def test_a_pytrees_unhashable_metadata(settings):
    table = settings if isinstance(settings, dict) else vars(settings)
    function = mm.jit(lambda box: box.value * table["factor"])
    for factor in (1.0, 2.0, 3.0):
        table["factor"] = factor
        assert [function(Box(ONE, settings)) for _ in range(3)] == [factor] * 3


def test_a_callable_pytree_that_jax_is_given():
    @dataclasses.dataclass
    class Layer:
        settings: ByValue

        def __call__(self, x):
            return self.settings(x)

    jax.tree_util.register_dataclass(Layer, [], ["settings"])
    layer = Layer(ByValue(1.0))
    for factor in (1.0, 2.0):
        layer.settings.factor = factor
        assert mm.numpy.apply_along_axis(layer, 0, np.ones(3)) == 3 * factor
