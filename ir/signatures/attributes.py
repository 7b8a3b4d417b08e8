"""Attribute values: what each kind accepts, the hashable form that graphs hold, and an exact form in JSON."""

from __future__ import annotations

import base64
import math
import numbers
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..support.errors import BadType, BadValue, Error, Unsupported, about
from ..types import dtypes
from ..types.shape import Shape, as_shape
from ..types.sizes import as_size
from ..values.arrays import array_from
from ..values.literal import Literal, values_of
from ..values.memory import require_fits
from ..values.tensor import Tensor
from .specs import TYPE_NAME, TYPES, AttrDef


class ExactFloat(float):
    """Two of these are equal when their bits are, so that ops with 0.0 and -0.0 never merge."""

    def __eq__(self, other: object) -> bool:
        return _hex(self) == _hex(other) if isinstance(other, ExactFloat) else float(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0 if math.isnan(self) else hash(float(self))


class Region:
    """What a built-in op's `func` attribute holds. The graph, a layer above, has the one kind: `Computation`."""


def _hex(number: float) -> str:
    return struct.pack(">d", number).hex()


def _of_type(value: Any, accepted: Any) -> Any:
    if not isinstance(value, accepted):
        raise TypeError
    return value


def _int(value: Any) -> int:
    number = as_size(value)
    if type(number) is int and not -(2**63) <= number < 2**63:
        raise BadValue(f"an integer of {number.bit_length()} bits does not fit in an int64")
    return number


def _float(value: Any) -> ExactFloat:
    return ExactFloat(value if isinstance(value, numbers.Real) else float(_real_scalar(value)))


def _real_scalar(value: Any) -> Any:
    if _of_type(value, np.generic | np.ndarray).ndim or dtypes.KIND.get(value.dtype) not in ("i", "u", "f"):
        raise TypeError
    return value


def _bool(value: Any) -> bool:
    if _of_type(value, int | np.bool_) not in (0, 1):
        raise TypeError
    return bool(value)


def as_type(value: Any) -> dtypes.DType:
    """TensorFlow's names come first, so "float" is f32."""
    if value is None:
        raise TypeError
    if not (isinstance(value, str) and value in TYPES):
        return dtypes.as_dtype(value)
    if (dtype := TYPES[value]) is None:
        raise Unsupported(f"the type {value} may be declared, but minormajor cannot run it")
    return dtype


def _shape(value: Any) -> Shape | tuple[int | None, ...] | None:
    """A Shape, or bare sizes with None for an unknown one, or None for an unknown rank."""
    if isinstance(value, Shape | str) or value is None:
        return None if value is None or value == "*" else as_shape(value)
    return Shape(dtypes.PRED, [None if size == -1 else size for size in value]).dims


def _tensor(value: Any) -> Literal:
    if isinstance(value, dict):  # a spec's default, whose last value repeats to fill it
        shape = Shape(as_type(value["dtype"]), value["shape"])
        if not value["values"]:
            return Literal.zeros(shape)
        require_fits(shape.nbytes, shape)
        given = array_from(value["values"], shape.dtype)
        return Literal(given[np.minimum(np.arange(shape.size), given.size - 1)].reshape(shape.dims))
    literal = value if isinstance(value, Literal) else Literal(array_from(value))
    if literal.shape.is_tuple:
        raise TypeError
    return literal


def _func(value: Any) -> Any:
    hash(value)
    is_module = hasattr(value, "parameter_shapes")  # its class is defined in a layer above
    return value if callable(value) or is_module else _of_type(value, Region | str)


def _encode_float(value: float) -> Any:
    return float(value) if math.isfinite(value) else {"bits": _hex(value)}


def _decode_float(data: Any) -> Any:
    return struct.unpack(">d", bytes.fromhex(data["bits"]))[0] if isinstance(data, dict) else data


def _encode_string(value: str | bytes) -> Any:
    return value if isinstance(value, str) else {"bytes": base64.b64encode(value).decode()}


def _decode_string(data: Any) -> Any:
    return base64.b64decode(data["bytes"], validate=True) if isinstance(data, dict) else data


def _encode_tensor(value: Literal) -> Any:
    if value.shape.dtype == dtypes.TOKEN:
        return {"shape": str(value.shape)}
    return {"shape": str(value.shape), **_encode_string(Tensor(values_of(value)).to_bytes())}


def _decode_tensor(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    shape = Shape.parse(data["shape"])
    if shape.dtype == dtypes.TOKEN:
        return Literal.token()
    content = _decode_string(data)
    if not shape.is_tuple and not shape.dtype.hasobject and len(content) != shape.nbytes:
        raise BadValue(f"{len(content)} bytes are not the content of {shape}")
    return Literal(Tensor.wrap(content, shape.without_layout()), layout=shape.layout)


def _encode_func(value: Any) -> Any:
    return value if isinstance(value, str) else {"python": getattr(value, "__qualname__", type(value).__name__)}


def _decode_func(data: Any) -> Any:
    if isinstance(data, dict):
        raise Unsupported(f"the Python function {data['python']} cannot be read from text: pass a name instead")
    return data


class _AttrKind(NamedTuple):
    accept: Callable[[Any], Any]
    encode: Callable[[Any], Any] = lambda value: value
    decode: Callable[[Any], Any] = lambda data: data  # to anything that `accept` takes


_KINDS = {
    "string": _AttrKind(lambda value: _of_type(value, str | bytes), _encode_string, _decode_string),
    "int": _AttrKind(_int),
    "float": _AttrKind(_float, _encode_float, _decode_float),
    "bool": _AttrKind(_bool),
    "type": _AttrKind(as_type, TYPE_NAME.__getitem__, lambda data: _of_type(data, str)),
    "shape": _AttrKind(_shape, lambda value: str(value) if isinstance(value, Shape) else value),
    "tensor": _AttrKind(_tensor, _encode_tensor, _decode_tensor),
    "func": _AttrKind(_func, _encode_func, _decode_func),
}
_LIST_KINDS = {f"list({name})": kind for name, kind in _KINDS.items()}


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | set)


def _applied(step: str, attr: AttrDef, value: Any) -> Any:
    """One step of the attribute's kind, on its value or on each item of its list."""
    try:
        if attr.type in _KINDS:
            return getattr(_KINDS[attr.type], step)(value)
        if type(value) is not tuple and not _is_list(value):
            raise TypeError
        return tuple(map(getattr(_LIST_KINDS[attr.type], step), value))
    except Error as error:
        raise about(f"the attribute {attr.name}", error) from None
    except (TypeError, ValueError, KeyError, OverflowError, struct.error):
        raise BadType(f"the attribute {attr.name} must be of type {attr.type}, not {value!r:.80}") from None


def accept(attr: AttrDef, value: Any) -> Any:
    """`value` in the form that graphs hold, if the attribute allows it."""
    value = _applied("accept", attr, value)
    if attr.minimum is not None or attr.allowed is not None:
        check_limits(attr, value)
    return value


def check_limits(attr: AttrDef, value: Any) -> None:
    is_list = attr.type in _LIST_KINDS
    if attr.minimum is not None and (amount := len(value) if is_list else value) < attr.minimum:
        what = "have a length of" if is_list else "be"
        raise BadValue(f"the attribute {attr.name} must {what} at least {attr.minimum}, not {amount}")
    if attr.allowed is None:
        return
    for item in value if is_list else [value]:
        name = item.decode(errors="surrogateescape") if isinstance(item, bytes) else TYPE_NAME.get(item, item)
        if name not in attr.allowed:
            problem = BadType if "type" in attr.type else BadValue
            raise problem(f"the attribute {attr.name} must be one of {attr.allowed}, not {name!r}")


def encode(attr: AttrDef, value: Any) -> Any:
    data = _applied("encode", attr, value)
    return list(data) if isinstance(data, tuple) else data


def decode(attr: AttrDef, data: Any) -> Any:
    return accept(attr, _applied("decode", attr, data))


def plain(value: Any) -> Any:
    """What a user's function gets. NumPy takes only a true `float` for a weak scalar."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return float(value) if isinstance(value, ExactFloat) else value
