"""Tensors: typed memory that the runtime allocates or borrows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..support.errors import BadShape, BadType, BadValue, require
from ..types import dtypes
from ..types.dtypes import RESOURCE, STRING, DType
from ..types.layout import Layout, flatten, has_layout, memory_order, unflatten
from ..types.shape import Shape, as_shape, order_of, shape_of
from . import strings
from .arrays import array_from
from .memory import ALIGNMENT, ALLOCATOR, copy_of, empty
from .resources import Resource, require_scalar, resource_array, resource_in


class Tensor:
    """A dense array in memory aligned to 64 bytes. `np.asarray(tensor)` is a view of it."""

    __slots__ = ("__weakref__", "_array", "_owns", "_shape")
    _array: np.ndarray | None  # never handed out itself, so that each view counts as a reference to its base
    _owns: bool
    _shape: Shape

    def __init__(self, values: Any, dtype: Any = None, layout: Layout | Sequence[int] | None = None) -> None:
        """A copy of an array, a scalar, a string, or nested lists of them."""
        array = array_from(values, dtype)
        self._shape = _dense(shape_of(array).with_layout(layout))
        self._array = copy_of(array, self._shape)
        self._owns = True

    @staticmethod
    def allocate(shape: Shape | str) -> Tensor:
        """New memory, with every bit clear; or empty strings."""
        shape = _dense(shape)
        require(shape.dtype != RESOURCE, "a resource handle needs a name: use Tensor.resource")
        blank = np.array(b"", STRING) if shape.dtype == STRING else np.zeros((), shape.dtype)
        return _over(copy_of(blank, shape), shape)

    @staticmethod
    def uninitialized(shape: Shape | str) -> Tensor:
        """A shape with no memory behind it. Only ops that allow uninitialized inputs take it."""
        shape = _dense(shape)
        return _over(None if shape.size else empty(shape), shape)

    @staticmethod
    def wrap(memory: Any, shape: Shape | str, release: Callable[[], object] | None = None) -> Tensor:
        """Borrow a buffer, and call `release()` when the last view of it dies.

        Misaligned memory is copied, and strings and resources are decoded from it: it is then released at once.
        A refused buffer is not released.
        """
        shape = _dense(shape)
        data = _bytes_of(memory)
        if release is not None and not callable(release):
            raise BadType(f"`release` must be callable, not {release!r}")
        if shape.dtype == STRING:
            array = strings.decode_strings(data.tobytes(), shape.dims)
        elif shape.dtype == RESOURCE:
            array = resource_array(Resource.parse(data.tobytes()))
        elif data.size < shape.nbytes:
            raise BadValue(f"a buffer of {data.size} bytes is too short for {shape}, which needs {shape.nbytes}")
        elif data.ctypes.data % ALIGNMENT == 0:
            return _over(_typed(np.asarray(_Loan(data, release)), shape), shape, owns=False)
        else:
            array = _typed(data, shape)
        tensor = _over(copy_of(array, shape), shape)
        del data, array  # `release` may close the buffer, which no view must then hold
        if release is not None:
            release()
        return tensor

    @staticmethod
    def from_dlpack(source: Any) -> Tensor:
        """Share another library's array if it is dense and aligned, or else copy it."""
        try:
            array = np.from_dlpack(source)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise BadType(f"cannot import this {type(source).__name__} through DLPack: {error}") from None
        order = memory_order(array)
        if not has_layout(array, order):
            return Tensor(array)
        return Tensor.wrap(array, shape_of(array).with_layout(None if array.flags.c_contiguous else order))

    @staticmethod
    def resource(name: str, container: str = "", device: str = "", hash_code: int = 0, type_name: str = "") -> Tensor:
        """A scalar handle. A kernel that takes it finds a dict at `handle.state`."""
        return Tensor(Resource(name, container, device, hash_code, type_name))

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._shape.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self._shape.dims

    @property
    def size(self) -> int:
        return self._shape.size

    @property
    def nbytes(self) -> int:
        """The length of `to_bytes()`."""
        return len(self.to_bytes()) if self.dtype.hasobject else self._shape.nbytes

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 64, that divides the memory's address."""
        address = as_argument(self).ctypes.data | ALIGNMENT if self.size else ALIGNMENT
        return address & -address

    @property
    def is_initialized(self) -> bool:
        return self._array is not None

    def bitcast(self, shape: Shape | str) -> Tensor:
        """The same memory under another type, sizes or layout."""
        shape = _dense(shape)
        if shape.dtype.hasobject or self.dtype.hasobject:
            raise BadType(f"cannot bitcast {self._shape} to {shape}: strings and resources have no fixed bits")
        if shape.nbytes != self.nbytes:
            raise BadShape(
                f"cannot bitcast {self._shape} to {shape}: the sizes are {self.nbytes} and {shape.nbytes} bytes"
            )
        return _over(_typed(_bytes_of(as_argument(self)), shape), shape, self._owns)

    def to_bytes(self) -> bytes:
        """What `wrap` reads: numbers in the order of the layout, strings in flat form, or a serialized handle."""
        array = as_argument(self)
        if self.dtype == RESOURCE:
            return resource_in(array).serialize()
        return strings.encode_strings(array) if self.dtype == STRING else _bytes_of(array).tobytes()

    @staticmethod
    def encode_string(string: bytes | str) -> bytes:
        """One string as a varint length and its bytes."""
        return strings.encode_string(strings.as_bytes(string))

    @staticmethod
    def decode_string(data: bytes) -> tuple[bytes, int]:
        """The string at the start of `data`, and the number of bytes that it took."""
        return strings.read_string(_bytes_of(data).tobytes(), 0)

    @staticmethod
    def encoded_size(string: bytes | str) -> int:
        length = len(strings.as_bytes(string))
        return len(strings.encode_varint(length)) + length

    @staticmethod
    def memory_usage(reset_peak: bool = False) -> tuple[int, int]:
        """The bytes that tensors and running programs hold now, and the most since the peak was last reset."""
        return ALLOCATOR.usage(reset_peak)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(as_argument(self), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        try:
            return as_argument(self).__dlpack__(**options)
        except BufferError as error:
            raise _NotExported(f"cannot export {self._shape} through DLPack: {error}") from None

    def __dlpack_device__(self) -> tuple[int, int]:
        return as_argument(self).__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._array is None:
            return Tensor.uninitialized, (self._shape,)
        return Tensor.wrap, (bytearray(self.to_bytes()), self._shape)

    def __repr__(self) -> str:
        return f"<Tensor {self._shape}{'' if self.is_initialized else ', uninitialized'}>"


class _NotExported(BadType, BufferError):
    pass


class _Loan:
    """The base of all views of borrowed memory."""

    def __init__(self, data: np.ndarray, release: Callable[[], object] | None) -> None:
        self._data = data
        self._release = release
        self.__array_interface__ = data.__array_interface__

    def __del__(self) -> None:
        del self._data
        if self._release is not None:
            self._release()


def as_argument(tensor: Tensor) -> np.ndarray:
    """A new view of the tensor's memory."""
    if tensor._array is None:
        raise BadValue(f"this {tensor._shape} tensor is uninitialized, so it has no values to give")
    return tensor._array.view()


def may_reuse(tensor: Tensor) -> bool:
    """Whether a donated tensor owns its memory, and no view, bitcast or export shares it."""
    array = tensor._array
    return tensor._owns and array is not None and not array.dtype.hasobject and _holders(array) == _SOLE_HOLDER


def _holders(array: np.ndarray) -> int:
    return sys.getrefcount(array.base)


_SOLE_HOLDER = _holders(np.empty(1).view())  # the count itself varies with Python's version


def _over(array: np.ndarray | None, shape: Shape, owns: bool = True) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._array = array
    tensor._shape = shape
    tensor._owns = owns
    return tensor


def _dense(like: Shape | str) -> Shape:
    shape = as_shape(like)
    is_array = not shape.is_tuple and shape.dtype != dtypes.TOKEN
    require(is_array and shape.is_static, "a tensor is an array of known sizes, not {}", shape)
    if shape.dtype == RESOURCE:
        require_scalar(shape.dims)
    return shape


def _typed(data: np.ndarray, shape: Shape) -> np.ndarray:
    return unflatten(data[: shape.nbytes].view(shape.dtype), shape.dims, order_of(shape))


def _bytes_of(memory: Any) -> np.ndarray:
    """A flat view of the bytes of a dense array, or of anything with the buffer protocol."""
    try:
        array = np.asarray(memory if isinstance(memory, np.ndarray) else memoryview(memory))
    except (TypeError, ValueError) as error:
        raise BadType(f"cannot read this {type(memory).__name__} as a buffer: {error}") from None
    order = memory_order(array)
    if not has_layout(array, order) or array.dtype.hasobject:
        raise BadValue("a buffer must be contiguous, and hold no Python objects")
    return flatten(array, order).view(np.uint8)
