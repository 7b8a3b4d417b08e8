"""A user's functions take grouped operands and the attributes that they name; an `Op` gives flat ones and all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir import ops
from ....ir.core.registry import Attrs, compute, handler
from ....ir.program.trace import Node, Tracer, Value, type_of
from ....ir.signatures.adapting import adapted
from ....ir.signatures.layouts import Offer, named, read_layouts
from ....ir.signatures.signature import Signature, length_attr
from ....ir.support.errors import BadShape, BadType, Error, about, require
from ....ir.types.dtypes import RESOURCE
from ....ir.types.layout import has_layout, laid_out, memory_order
from ....ir.types.shape import Ints, Shape, shape_of
from ....ir.types.tuples import one_or_tuple, pack
from ....ir.values.arrays import array_from, as_array_like, weakly_fits
from ....ir.values.memory import copy_of, read_only
from ....ir.values.resources import require_scalar, resource_in
from ....ir.values.tensor import Tensor
from ..arrays.dispatch import is_jax_tracer, outside_jax
from .calls import dtype_of, is_weak, operand_shape


class _Contract(NamedTuple):
    """What a kernel must get and give, for some shapes and attributes."""

    results: tuple[Shape, ...]
    offer: Offer


class UserMeaning:
    """The user's functions as an `Op` calls them, each held to the signature and the shape rule."""

    def __init__(
        self, name: str, signature: Signature, shape: Any, kernel: Any, expand: Any, layouts: Any, aggregate: bool
    ) -> None:
        self._name = name
        self._signature = signature
        self._aggregate = aggregate
        self._rule = None if shape is None else adapted("shape rule", shape, signature)
        self._kernel = None if kernel is None else adapted("kernel", kernel, signature)
        self._expand = None if expand is None else adapted("expansion", expand, signature)
        self._layouts = adapted("layouts", layouts, signature) if callable(layouts) else lambda *_: layouts
        self._contract = functools.lru_cache(maxsize=64)(self._new_contract)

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
        self._offer(operands, results, attrs)
        return one_or_tuple(results)

    def layouts(self, /, *operands: Shape, **attrs: Any) -> Offer:
        return self._contract(tuple(shape.without_layout() for shape in operands), tuple(attrs.items())).offer

    def kernel(self, /, *operands: Any, **attrs: Any) -> Any:
        assert self._kernel is not None
        contract = self._contract(tuple(map(operand_shape, operands)), tuple(attrs.items()))
        orders = _orders_for(contract.offer, operands)
        with outside_jax():
            given = self._flat_results("kernel", self._kernel(list(map(_shown, operands, orders)), attrs), attrs)
        results = []
        for value, expected, order in zip(given, contract.results, orders[len(operands) :]):
            array = self._checked("kernel", value, expected)
            results.append(copy_of(array, shape_of(array).with_layout(order)))  # the kernel may write its own again
        return pack(results)

    def expand(self, /, *operands: Value, **attrs: Any) -> Value:
        assert self._expand is not None
        expected = self._contract(tuple(map(_type_of, operands)), tuple(attrs.items())).results
        on_arrays = handler.get() is compute and all(isinstance(x, np.ndarray) for x in operands)
        with outside_jax() if on_arrays else contextlib.nullcontext():
            given = self._flat_results("expansion", self._expand(operands, attrs), attrs)
        results = [self._checked("expansion", *pair) for pair in zip(given, expected)]
        return pack(results)

    def _new_contract(self, operands: tuple[Shape, ...], items: tuple[tuple[str, Any], ...]) -> _Contract:
        attrs = dict(items)
        results = self.shape(*operands, **attrs).leaves()
        return _Contract(results, self._offer(operands, results, attrs))

    def _offer(self, operands: Sequence[Shape], results: Sequence[Shape], attrs: Attrs) -> Offer:
        signature = self._signature
        inputs = named(signature.inputs, signature.group_operands(operands, attrs))
        outputs = named(signature.outputs, signature.group_results(results, attrs))
        is_static = all(shape.is_static for shape in operands)
        return read_layouts(self._layouts(operands, attrs) if is_static else "any", inputs, outputs)

    def _flat_results(self, role: str, given: Any, attrs: Attrs) -> list[Any]:
        outputs = self._signature.outputs
        count = len(self._signature.result_types(attrs))
        is_single = len(outputs) == 1 and not length_attr(outputs[0])  # then a list is one array's elements
        if isinstance(given, tuple if is_single else tuple | list):
            flat = list(given)
        else:
            flat = [] if given is None else [given]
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


def _orders_for(offer: Offer, operands: Sequence[Any]) -> Sequence[Ints | None]:
    """The order of each operand and result, by the alternative that copies the fewest bytes of these operands."""
    first, *others = offer.alternatives
    if not others and not first.has_ties:
        return first.orders
    arrays = [None if isinstance(operand, Tensor) else np.asarray(operand) for operand in operands]
    candidates = []
    for alternative in offer.alternatives:
        orders = list(alternative.orders)
        for at, leader in enumerate(alternative.leaders):
            if orders[at] is None and alternative.leaders.count(leader) > 1 and (array := arrays[leader]) is not None:
                orders[at] = tuple(memory_order(array))
        candidates.append(orders)

    def copied_bytes(orders: Sequence[Ints | None]) -> int:
        return sum(x.nbytes for x, order in zip(arrays, orders) if x is not None and order and not has_layout(x, order))

    return min(candidates, key=copied_bytes)


def _shown(operand: Any, order: tuple[int, ...] | None) -> Any:
    """What a kernel sees of an operand."""
    if isinstance(operand, Tensor):  # an uninitialized one
        return operand
    array = np.asarray(operand)
    if array.dtype == RESOURCE:
        return resource_in(array)
    return read_only(array if order is None else laid_out(array, order))
