"""Calling a user's op: lists of operands are flattened, and weak scalars get their types from the signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.registry import Attrs, Op, Registry, check_deprecation, compute, handler
from ....ir.program.trace import Node, Tracer, Value, unpack
from ....ir.signatures import attributes
from ....ir.signatures.signature import Signature, length_attr
from ....ir.signatures.specs import TYPE_NAME, TYPES, ArgDef
from ....ir.support.errors import BadValue, Error, Unsupported, about, require
from ....ir.types.dtypes import KIND, DType
from ....ir.types.shape import Shape, shape_of
from ....ir.types.tuples import pack
from ....ir.values.arrays import array_from, as_array, weakly_fits
from ....ir.values.resources import Resource
from ....ir.values.strings import string_array
from ....ir.values.tensor import Tensor
from ..arrays.dispatch import for_jax, goes_to_jax, is_compared, is_jax_tracer, outside_jax


@dataclass(frozen=True, eq=False, repr=False)
class UserOp(Op):
    _registry: Registry = field(kw_only=True)

    def __call__(self, /, *operands: Any, **attrs: Any) -> Any:
        """A list input takes a list. Several outputs, or one that is a list, give a tuple."""
        check_deprecation(self, self._registry.op_version)
        signature = self.signature
        try:
            flat = _flat_operands(signature, operands, attrs)
        except Error as error:
            raise about(self.name, error) from None
        result = self._on_jax(flat, attrs) if goes_to_jax(flat) else self._apply(flat, attrs)
        results = unpack(result)
        if not any(map(length_attr, signature.outputs)):
            return pack(results)
        groups = signature.group_results(results, signature.bind([Shape(dtype_of(x)) for x in flat], attrs))
        values = tuple(tuple(group) if isinstance(group, list) else group for group in groups)
        return pack(values)

    def _on_jax(self, operands: list[Value], attrs: Attrs) -> Value:
        """JAX can differentiate and map an expansion. Concrete operands are the kernel's, wherever it is called."""
        if is_compared():
            return self._apply(operands, attrs)
        if self.expand is None and not any(isinstance(x, Tracer | Node) or is_jax_tracer(x) for x in operands):
            with outside_jax():
                return self._apply(operands, attrs)
        from ...jax.bridge.functions import op_on_jax

        return op_on_jax(self, operands, attrs)

    def _apply(self, operands: list[Value], attrs: Attrs) -> Value:
        if not any(map(_is_uninitialized, operands)):
            return handler.get()(self, operands, attrs)
        if not self.allows_uninitialized_input:
            raise BadValue(f"{self.name} does not allow an uninitialized input")
        if self.kernel is None or handler.get() is not compute:
            raise Unsupported(f"{self.name}: only a kernel that is called outside a trace takes an uninitialized input")
        attrs, _ = self.infer(tuple(map(operand_shape, operands)), attrs)
        with np.errstate(all="ignore"):
            return self.kernel(*operands, **attrs)


def _is_uninitialized(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_initialized


def members(args: Sequence[ArgDef], groups: Sequence[Any]) -> list[tuple[ArgDef, Any]]:
    return [(arg, x) for arg, group in zip(args, groups) for x in (group if length_attr(arg) else [group])]


def operand_shape(value: Any) -> Shape:
    return value.shape.without_layout() if isinstance(value, Tensor) else shape_of(value)


def dtype_of(value: Any) -> DType:
    dtype = value.shape.dtype if isinstance(value, Node) else value.dtype
    require(dtype is not None, "an operand is an array, not a tuple")
    return dtype


def _typed(signature: Signature, slots: Sequence[tuple[ArgDef, Any]], given: dict[str, Any]) -> list[Any]:
    """Each slot's operand. A weak one takes the type that the attributes or the other operands give its slot."""
    flat = [x if is_weak(x) else _strong(x) for _, x in slots]
    types = {arg.type_attr: dtype_of(x) for (arg, _), x in zip(slots, flat) if arg.type_attr and not is_weak(x)}
    types |= given
    weak = {at: x.dtype if hasattr(x, "dtype") else array_from(x).dtype for at, x in enumerate(flat) if is_weak(x)}
    for at in sorted(weak, key=lambda at: "ocfiub".index(KIND[weak[at]])):  # of 1 and 2.5, the float decides
        arg, x = slots[at]
        dtype = _type_for_weak(weak[at], signature, arg, types)
        if hasattr(x, "dtype"):
            flat[at] = for_jax(x).astype(dtype) if goes_to_jax(x) else ops.convert(x, dtype=dtype)
        else:
            flat[at] = array_from(x, dtype)
        if arg.type_attr:
            types.setdefault(arg.type_attr, dtype)
    return flat


def _flat_operands(signature: Signature, operands: Sequence[Any], attrs: dict[str, Any]) -> list[Value]:
    """The operands as typed values. Adds to `attrs` what tells the lengths of their lists."""
    given = {name: attributes.accept(signature.attr(name), value) for name, value in attrs.items()}
    is_grouped = len(operands) == len(signature.inputs) and all(
        isinstance(x, list | tuple) for arg, x in zip(signature.inputs, operands) if length_attr(arg)
    )
    groups = operands if is_grouped else signature.group_operands(operands, given)
    slots = members(signature.inputs, groups)
    flat = _typed(signature, slots, given)
    for arg in signature.inputs:
        if name := length_attr(arg):
            listed = tuple(dtype_of(x) for (owner, _), x in zip(slots, flat) if owner is arg)
            found = len(listed) if arg.number_attr else listed
            require(given.setdefault(name, found) == found, "the list {} does not fit the attribute {}", arg.name, name)
            attrs[name] = found
    return flat


def is_weak(value: Any) -> bool:
    return type(value) in (bool, int, float, complex, list, tuple) or getattr(value, "weak_type", False)


def _strong(value: Any) -> Value:
    if isinstance(value, str | bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "SUO"):
        return string_array(value)
    if isinstance(value, Tracer | Node) or _is_uninitialized(value) or hasattr(value, "weak_type"):  # or JAX's tracer
        return value
    return array_from(value) if isinstance(value, Resource) else as_array(value)


def _type_for_weak(natural: DType, signature: Signature, arg: ArgDef, types: Attrs) -> DType:
    """The type that the input must have; or else its default, the value's own, or the first allowed one that fits."""
    if arg.type_attr is None or arg.type_attr in types:
        names = [TYPE_NAME[types[arg.type_attr]] if arg.type_attr else arg.type]
    else:
        attr = signature.attr(arg.type_attr)
        own = TYPE_NAME[natural]
        names = [attr.default, *([own] if attr.allowed is None or own in attr.allowed else attr.allowed)]
    known = (TYPES.get(name) for name in names if name)
    fitting = [dtype for dtype in known if dtype is not None and weakly_fits(natural, dtype)]
    same_kind = (dtype for dtype in fitting if KIND[dtype] == KIND[natural])
    return next(same_kind, fitting[0] if fitting else natural)
