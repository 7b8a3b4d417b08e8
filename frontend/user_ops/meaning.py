"""A user's functions take grouped operands and the attributes that they name; an `Op` gives flat ones and all."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.registry import Attrs, compute, handler
from ...ir.program.trace import Node, Tracer, Value, type_of
from ...ir.signatures import attributes
from ...ir.signatures.signature import Signature, length_attr
from ...ir.support.errors import BadShape, BadType, Error, about, require
from ...ir.types.dtypes import RESOURCE
from ...ir.types.layout import laid_out
from ...ir.types.shape import Shape, shape_of
from ...ir.types.tuples import one_or_tuple, pack
from ...ir.values.arrays import array_from, as_array_like, weakly_fits
from ...ir.values.memory import copy_of, read_only
from ...ir.values.resources import require_scalar, resource_in
from ...ir.values.tensor import Tensor
from ..arrays.dispatch import is_jax_tracer, outside_jax
from .calls import dtype_of, is_weak, members, operand_shape
from .layouts import Orders, read_layouts


class _Plan(NamedTuple):
    """What a kernel must get and give, for some shapes and attributes."""

    results: tuple[Shape, ...]
    needs: Orders
    gives: Orders


class Meaning:
    """The user's functions as an `Op` calls them, each held to the signature and the shape rule."""

    def __init__(
        self, name: str, signature: Signature, shape: Any, kernel: Any, expand: Any, layouts: Any, aggregate: bool
    ) -> None:
        self._name, self._signature, self._aggregate = name, signature, aggregate
        self._rule = None if shape is None else _adapted("shape rule", shape, signature)
        self._kernel = None if kernel is None else _adapted("kernel", kernel, signature)
        self._expand = None if expand is None else _adapted("expansion", expand, signature)
        self._layouts = _adapted("layouts", layouts, signature) if callable(layouts) else lambda *_: layouts
        self._plan = functools.lru_cache(maxsize=64)(self._new_plan)

    def shape(self, /, *operands: Shape, **attrs: Any) -> Shape:
        for operand in operands:
            require(not operand.is_tuple, "an operand is an array, not the tuple {}", operand)
        if self._aggregate and operands:
            try:
                common = functools.reduce(Shape.merge, operands)
            except Error as error:
                raise BadShape(f"an aggregate needs operands of one shape: {error.cause}") from None
            operands = tuple(common.with_dtype(operand.dtype) for operand in operands)
        types = self._signature.result_types(attrs)
        if self._rule is None:
            results = [Shape(dtype, () if dtype == RESOURCE else None) for dtype in types]
        else:
            given = _flat_shapes(self._rule(operands, attrs))
            problem = "too few" if len(given) < len(types) else "too many"
            require(len(given) == len(types), "its rule gives {} shapes: {}, not {}", problem, len(given), len(types))
            results = [shape.without_layout().with_dtype(dtype) for shape, dtype in zip(given, types)]
        for value in (*operands, *results):
            if value.dtype == RESOURCE:
                require_scalar(value.dims)
        self._orders(operands, results, attrs)
        return one_or_tuple(results)

    def layouts(self, /, *operands: Shape, **attrs: Any) -> tuple[Orders, Orders]:
        plan = self._plan(tuple(shape.without_layout() for shape in operands), tuple(attrs.items()))
        return plan.needs, plan.gives

    def kernel(self, /, *operands: Any, **attrs: Any) -> Any:
        assert self._kernel is not None
        plan = self._plan(tuple(map(operand_shape, operands)), tuple(attrs.items()))
        with outside_jax():
            given = self._flat_results("kernel", self._kernel(list(map(_shown, operands, plan.needs)), attrs), attrs)
        results = []
        for value, expected, order in zip(given, plan.results, plan.gives):
            array = self._checked("kernel", value, expected)
            results.append(copy_of(array, shape_of(array).with_layout(order)))  # the kernel may write its own again
        return pack(results)

    def expand(self, /, *operands: Value, **attrs: Any) -> Value:
        assert self._expand is not None
        expected = self._plan(tuple(map(_type_of, operands)), tuple(attrs.items())).results
        on_arrays = handler.get() is compute and all(isinstance(x, np.ndarray) for x in operands)
        with outside_jax() if on_arrays else contextlib.nullcontext():
            given = self._flat_results("expansion", self._expand(operands, attrs), attrs)
        results = [self._checked("expansion", *pair) for pair in zip(given, expected)]
        return pack(results)

    def _new_plan(self, operands: tuple[Shape, ...], items: tuple[tuple[str, Any], ...]) -> _Plan:
        attrs = dict(items)
        results = self.shape(*operands, **attrs).leaves()
        return _Plan(results, *self._orders(operands, results, attrs))

    def _orders(self, operands: Sequence[Shape], results: Sequence[Shape], attrs: Attrs) -> tuple[Orders, Orders]:
        signature = self._signature
        if not all(shape.is_static for shape in operands):
            return [None] * len(operands), [None] * len(results)
        inputs = members(signature.inputs, signature.group_operands(operands, attrs))
        outputs = members(signature.outputs, signature.group_results(results, attrs))
        return read_layouts(self._layouts(operands, attrs), inputs, outputs)

    def _flat_results(self, role: str, given: Any, attrs: Attrs) -> list[Any]:
        outputs, count = self._signature.outputs, len(self._signature.result_types(attrs))
        if len(outputs) == 1 and not length_attr(outputs[0]):
            flat = list(given) if isinstance(given, tuple) else [] if given is None else [given]
        else:
            flat = list(given) if isinstance(given, tuple | list) else [] if given is None else [given]
            if len(outputs) > 1 and len(flat) == len(outputs):
                is_group = [length_attr(arg) and isinstance(x, tuple | list) for arg, x in zip(outputs, flat)]
                flat = [x for part, grouped in zip(flat, is_group) for x in (part if grouped else [part])]
        require(len(flat) == count, "the {} of {} gave {} results, not {}", role, self._name, len(flat), count)
        return flat

    def _checked(self, role: str, value: Any, expected: Shape) -> Value:
        try:
            if isinstance(value, Tracer | Node):
                gives_way = is_weak(value) and weakly_fits(dtype_of(value), expected.dtype)
                value = ops.convert(value, dtype=expected.dtype) if gives_way else value
            elif is_jax_tracer(value):
                gives_way = is_weak(value) and weakly_fits(value.dtype, expected.dtype)
                value = value.astype(expected.dtype) if gives_way else value
            elif expected.dtype.hasobject:
                value = array_from(value, expected.dtype)
            else:
                value = as_array_like(value, expected.dtype)
        except Error as error:
            raise about(f"the {role} of {self._name} gave a bad result", error) from None
        found = _type_of(value)
        if not found.is_compatible_with(expected):
            raise BadShape(f"the {role} of {self._name} gave {found}, but its shape rule says {expected}")
        return value


def _type_of(value: Value) -> Shape:
    return Shape(value.dtype, value.shape) if is_jax_tracer(value) else type_of(value)


def _flat_shapes(given: Any) -> list[Shape]:
    if isinstance(given, Shape):
        return list(given.leaves())
    if given is None or isinstance(given, tuple | list):
        return [shape for part in given or () for shape in _flat_shapes(part)]
    raise BadType(f"a shape rule gives one Shape for each output, such as `x.with_dims(sizes)`, not {given!r}")


def _shown(operand: Any, order: tuple[int, ...] | None) -> Any:
    """What a kernel sees of an operand."""
    if isinstance(operand, Tensor):  # an uninitialized one
        return operand
    array = np.asarray(operand)
    if array.dtype == RESOURCE:
        return resource_in(array)
    return read_only(array if order is None else laid_out(array, order))


def _adapted(role: str, function: Any, signature: Signature) -> Callable[[Sequence[Any], Attrs], Any]:
    """Calls `function` with the attributes that it names. Lists come as lists, unless it takes `*operands`."""
    if not callable(function):
        raise BadType(f"its {role} must be a function, not {function!r}")
    try:
        form = inspect.signature(function)
    except ValueError:  # some of NumPy's functions have none
        return lambda operands, attrs: function(*signature.group_operands(operands, attrs))
    parameters = list(form.parameters.values())
    kinds = {parameter.kind for parameter in parameters}
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
    is_flat = inspect.Parameter.VAR_POSITIONAL in kinds
    # An object such as `np.vectorize(f)` takes any keyword only to hand it on.
    takes_all = inspect.Parameter.VAR_KEYWORD in kinds and inspect.isroutine(function)
    taken = positional[: len(signature.inputs)]
    names = [attr.name for attr in signature.attrs if attr.name not in taken and (takes_all or attr.name in keywords)]
    try:
        (form.bind_partial if is_flat else form.bind)(*signature.inputs, **dict.fromkeys(names))
    except TypeError as error:
        raise BadType(f"its {role} {form} cannot take its inputs and attributes: {error}") from None

    def call(operands: Sequence[Any], attrs: Attrs) -> Any:
        arguments = operands if is_flat else signature.group_operands(operands, attrs)
        return function(*arguments, **{name: attributes.plain(attrs[name]) for name in names})

    return call
