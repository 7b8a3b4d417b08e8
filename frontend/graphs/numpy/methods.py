"""The operators and methods of arrays, for tracers and for the nodes that a rewrite gets."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

from ....ir.program.trace import Node, Tracer, Value, new_node, new_tracer
from ....ir.support.errors import BadType, Unsupported
from ....ir.types.dtypes import BITS, PRED, U8, as_dtype
from .. import lax
from ..arrays.delegated import delegated_method
from ..arrays.dispatch import for_jax, jax_array_method
from ..arrays.promotion import operand
from . import creation, elementwise, indexing, products, reductions, searching, shaping


def _both_ways(function: Callable[..., Value]) -> tuple[Callable[..., Value], Callable[..., Value]]:
    return function, lambda self, other: function(other, self)


def _equality(function: Callable[..., Value]) -> Callable[..., Value]:
    """Python's own answer stands for what is no array, so that `x == None` is False."""
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else function(self, other)


def _held(self: Value) -> Value | None:
    """JAX's tracer for ours, inside a function that `mm.grad` or the like has handed to JAX."""
    return self.__jax_array__() if hasattr(self, "__jax_array__") else None


def _each(family: ModuleType, names: str) -> list[Callable[..., Value]]:
    return [getattr(family, name) for name in names.split()]


class _ArrayMethods:
    __slots__ = ()
    __array_priority__ = 1000

    __add__, __radd__ = _both_ways(elementwise.add)
    __sub__, __rsub__ = _both_ways(elementwise.subtract)
    __mul__, __rmul__ = _both_ways(elementwise.multiply)
    __truediv__, __rtruediv__ = _both_ways(elementwise.true_divide)
    __floordiv__, __rfloordiv__ = _both_ways(elementwise.floor_divide)
    __mod__, __rmod__ = _both_ways(elementwise.remainder)
    __divmod__, __rdivmod__ = _both_ways(elementwise.divmod)
    __pow__, __rpow__ = _both_ways(elementwise.power)
    __matmul__, __rmatmul__ = _both_ways(products.matmul)
    __and__, __rand__ = _both_ways(elementwise.bitwise_and)
    __or__, __ror__ = _both_ways(elementwise.bitwise_or)
    __xor__, __rxor__ = _both_ways(elementwise.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways(elementwise.left_shift)
    __rshift__, __rrshift__ = _both_ways(elementwise.right_shift)
    __lt__, __le__, __gt__, __ge__ = _each(elementwise, "less less_equal greater greater_equal")
    __neg__, __pos__, __abs__, __invert__, __round__ = _each(elementwise, "negative positive abs invert round")

    astype, copy, diagonal = _each(creation, "astype copy diagonal")
    clip, conj, conjugate, round = _each(elementwise, "clip conj conjugate round")
    take = indexing.take
    dot, trace = _each(products, "dot trace")
    all, any, argmax, argmin, cumprod, cumsum = _each(reductions, "all any argmax argmin cumprod cumsum")
    max, mean, min, prod, ptp, std, sum, var = _each(reductions, "max mean min prod ptp std sum var")
    argsort, nonzero, searchsorted, sort = _each(searching, "argsort nonzero searchsorted sort")
    flatten, ravel, repeat, squeeze, swapaxes = _each(shaping, "ravel ravel repeat squeeze swapaxes")
    argpartition, byteswap, choose, compress = map(delegated_method, ("argpartition", "byteswap", "choose", "compress"))

    T = property(shaping.transpose)
    mT = property(shaping.matrix_transpose)
    real = property(elementwise.real)
    imag = property(elementwise.imag)
    itemsize = property(lambda self: self._instruction.shape.dtype.itemsize)
    nbytes = property(lambda self: self._instruction.shape.nbytes)
    __jax_array__ = property(jax_array_method)

    def block_until_ready(self) -> Value:
        return self

    def to_device(self, device: Any, *, stream: Any = None) -> Value:
        return self

    def reshape(self: Value, *shape: Any, order: str = "C") -> Value:
        return shaping.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self: Value, *axes: Any) -> Value:
        return shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __len__(self: Value) -> int:
        dims = shaping.shape(self)
        if dims == ():
            raise BadType(f"{self!r} is a scalar, which has no length and no rows")
        if dims is None or dims[0] is None:
            raise Unsupported(f"the length of {self!r} is unknown: lax.dimension_size gives it as a value")
        return dims[0]

    def __iter__(self: Value) -> Iterator[Value]:
        return (self[row] for row in range(len(self)))

    def view(self: Value, dtype: Any) -> Value:
        """The same bytes as another type. Between widths, the last axis grows or shrinks."""
        if (theirs := _held(self)) is not None:
            return theirs.view(dtype)
        x = operand(self)
        dtype = as_dtype(dtype)
        if BITS[dtype] != BITS[x.dtype] and x.size is None:
            return delegated_method("view")(x, dtype)
        x = x.astype(U8) if x.dtype == PRED else x
        parts = BITS[dtype] // BITS[x.dtype]
        if parts == 1:
            return lax.bitcast_convert_type(x, dtype)
        if parts:
            return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, parts), dtype)
        return lax.bitcast_convert_type(x, dtype).reshape(*x.shape[:-1], -1)

    def __getitem__(self: Value, index: Any) -> Value:
        return indexing.get_item(self, index) if (theirs := _held(self)) is None else theirs[for_jax(index)]

    @property
    def at(self: Value) -> Any:
        return indexing.At(self) if (theirs := _held(self)) is None else theirs.at

    def __setitem__(self: Value, index: Any, value: Any) -> NoReturn:
        raise BadType("a traced array is immutable: write `x = x.at[index].set(value)`")


@new_node.implement
class ArrayNode(_ArrayMethods, Node):
    __slots__ = ()


@new_tracer.implement
class ArrayTracer(_ArrayMethods, Tracer):
    __slots__ = ()
    __hash__ = Tracer.__hash__
    __eq__ = _equality(elementwise.equal)
    __ne__ = _equality(elementwise.not_equal)
    tobytes = item = tolist = Tracer.__index__

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return sys.modules[__name__.rpartition(".")[0]]
