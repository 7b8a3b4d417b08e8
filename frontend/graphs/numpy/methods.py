"""The operators and methods of arrays, for tracers and for the nodes that a rewrite gets."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ....ir.program.trace import Node, Tracer, Value
from ....ir.support.errors import BadType, Unsupported
from ....ir.types.dtypes import BITS, PRED, U8, as_dtype
from .. import lax
from ..arrays.dispatch import for_jax
from ..arrays.promotion import operand
from . import creation, elementwise, indexing, products, reductions, searching, shaping

_ARITHMETIC = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.true_divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "divmod": elementwise.divmod,
    "pow": elementwise.power,
    "matmul": products.matmul,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.left_shift,
    "rshift": elementwise.right_shift,
}
_METHODS = {
    creation: "astype copy diagonal",
    elementwise: "clip conj conjugate round",
    indexing: "take",
    products: "dot trace",
    reductions: "all any argmax argmin cumprod cumsum max mean min prod ptp std sum var",
    searching: "argsort nonzero searchsorted sort",
    shaping: "ravel repeat squeeze swapaxes",
}


def _reflected(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda self, other: function(other, self)


def _equality(function: Callable[..., Value]) -> Callable[..., Value]:
    """Python's own answer stands for what is no array, so that `x == None` is False."""
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else function(self, other)


def _reshape(self: Value, *shape: Any, order: str = "C") -> Value:
    return shaping.reshape(self, shape[0] if len(shape) == 1 else shape, order)


def _transpose(self: Value, *axes: Any) -> Value:
    return shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _length(self: Value) -> int:
    dims = shaping.shape(self)
    if dims == ():
        raise BadType(f"{self!r} is a scalar, which has no length and no rows")
    if dims is None or dims[0] is None:
        raise Unsupported(f"the length of {self!r} is unknown")
    return dims[0]


def _rows(self: Value) -> Iterator[Value]:
    return (self[row] for row in range(_length(self)))


def _view(self: Value, dtype: Any) -> Value:
    """The same bytes as another type. Between widths, the last axis grows or shrinks."""
    if (theirs := _held(self)) is not None:
        return theirs.view(dtype)
    x = operand(self)
    dtype = as_dtype(dtype)
    x = x.astype(U8) if x.dtype == PRED else x
    parts = BITS[dtype] // BITS[x.dtype]
    if parts == 1:
        return lax.bitcast_convert_type(x, dtype)
    if parts:
        return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, parts), dtype)
    return lax.bitcast_convert_type(x, dtype).reshape(*x.shape[:-1], -1)


def _held(self: Value) -> Value | None:
    """JAX's tracer for ours, inside a function that `mm.grad` or the like has handed to JAX."""
    return self.__jax_array__() if hasattr(self, "__jax_array__") else None


def _get_item(self: Value, index: Any) -> Value:
    return indexing.get_item(self, index) if (theirs := _held(self)) is None else theirs[for_jax(index)]


def _at(self: Value) -> Any:
    return indexing.At(self) if (theirs := _held(self)) is None else theirs.at


def _set_item(self: Value, index: Any, value: Any) -> NoReturn:
    raise BadType("a traced array is immutable: write `x = x.at[index].set(value)`")


def attach() -> None:
    members: dict[str, Any] = {
        **{f"__{name}__": function for name, function in _ARITHMETIC.items()},
        **{f"__r{name}__": _reflected(function) for name, function in _ARITHMETIC.items()},
        **{name: getattr(family, name) for family, names in _METHODS.items() for name in names.split()},
        "__lt__": elementwise.less,
        "__le__": elementwise.less_equal,
        "__gt__": elementwise.greater,
        "__ge__": elementwise.greater_equal,
        "__neg__": elementwise.negative,
        "__pos__": elementwise.positive,
        "__abs__": elementwise.abs,
        "__invert__": elementwise.invert,
        "__round__": elementwise.round,
        "__getitem__": _get_item,
        "__setitem__": _set_item,
        "__len__": _length,
        "__iter__": _rows,
        "__array_priority__": Tracer.__array_priority__,
        "at": property(_at),
        "T": property(shaping.transpose),
        "mT": property(shaping.matrix_transpose),
        "real": property(elementwise.real),
        "imag": property(elementwise.imag),
        "itemsize": property(lambda self: self._instruction.shape.dtype.itemsize),
        "nbytes": property(lambda self: self._instruction.shape.nbytes),
        "block_until_ready": lambda self: self,
        "to_device": lambda self, device, *, stream=None: self,
        "flatten": shaping.ravel,
        "reshape": _reshape,
        "transpose": _transpose,
        "view": _view,
    }
    only_tracers = {
        "__eq__": _equality(elementwise.equal),
        "__ne__": _equality(elementwise.not_equal),
        "__array_namespace__": lambda self, *, api_version=None: sys.modules[__name__.rpartition(".")[0]],
        "tobytes": Tracer.__index__,
        "item": Tracer.__index__,
        "tolist": Tracer.__index__,
    }
    for kind, table in ((Node, members), (Tracer, members | only_tracers)):
        for name, member in table.items():
            setattr(kind, name, member)
