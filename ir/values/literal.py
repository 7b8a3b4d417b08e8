"""Literals: immutable values that are equal when their bits are."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..support.errors import BadIndex, BadType, BadValue, require
from ..types import dtypes
from ..types.convert import bits_of, convert, extremes, total_order_key, widen
from ..types.dtypes import BITS, KIND, DType, as_dtype
from ..types.layout import Layout, laid_out, unflatten
from ..types.shape import MAX_NESTING, Shape, as_shape, order_of, shape_of
from ..types.tuples import leaves_of, nest
from .arrays import array_from
from .memory import read_only, require_fits
from .strings import as_bytes

_EDGE = 3  # elements printed at each end of a long axis, as in NumPy
_PRINTED_WHOLE = 1000  # elements, as in NumPy
_MOST_PRINTED = 10_000  # even in a summary, which grows with the rank

LayoutLike = Layout | Sequence[int] | None


class Literal:
    """An array with a layout, a token, or a tuple of literals. Layouts do not count towards equality."""

    __slots__ = ("_shape", "_values")
    _shape: Shape
    _values: Any  # a read-only array, or a nested tuple of them

    def __init__(self, values: Any, dtype: Any = None, layout: LayoutLike = None) -> None:
        """A deep copy of a scalar, an array or nested lists. A Python tuple makes a tuple."""
        self._shape, self._values = _copied(values, dtype, layout, 0)

    # Making literals. A `shape` is a Shape or its text, and gives the element type and the layout too.

    @staticmethod
    def token() -> Literal:
        return Literal(np.zeros((), dtypes.TOKEN))

    @staticmethod
    def from_bits(mask: int, size: int) -> Literal:
        """A pred vector whose element i is bit i of `mask`."""
        count = _static(Shape(dtypes.PRED, [size])).size
        if not isinstance(mask, int | np.integer) or int(mask) >> count:
            raise BadValue(f"{mask!r} is not a mask of {count} bits")
        packed = np.frombuffer(int(mask).to_bytes((count + 7) // 8, "little"), np.uint8)
        return Literal(np.unpackbits(packed, count=count, bitorder="little"), dtypes.PRED)

    @staticmethod
    def from_text(text: str | bytes) -> Literal:
        """A u8 vector of UTF-8."""
        return Literal(np.frombuffer(as_bytes(text), np.uint8))

    @staticmethod
    def zero(dtype: Any) -> Literal:
        return _exactly(0, dtype, "zero")

    @staticmethod
    def one(dtype: Any) -> Literal:
        return _exactly(1, dtype, "one")

    @staticmethod
    def nan(dtype: Any) -> Literal:
        return _exactly(complex(math.nan, math.nan), dtype, "NaN")

    @staticmethod
    def lowest(dtype: Any) -> Literal:
        return Literal(extremes(as_dtype(dtype))[0], dtype)

    @staticmethod
    def highest(dtype: Any) -> Literal:
        return Literal(extremes(as_dtype(dtype))[1], dtype)

    @staticmethod
    def full(shape: Shape | str, value: Any) -> Literal:
        shape = _static(shape)
        return Literal(np.broadcast_to(_scalar(value, shape.dtype), shape.dims), layout=shape.layout)

    @staticmethod
    def zeros(shape: Shape | str) -> Literal:
        """Every bit clear, through tuples."""
        shape = _static(shape)
        blanks = (Literal.full(x, b"" if x.dtype == dtypes.STRING else np.zeros((), x.dtype)) for x in shape.leaves())
        return Literal(nest(shape, blanks))

    @staticmethod
    def identity(size: int, dtype: Any = dtypes.F32) -> Literal:
        return Literal(np.eye(*_static(Shape(dtype, [size, size])).dims, dtype=bool), dtype)

    @staticmethod
    def linspace(start: float, stop: float, shape: Shape | str) -> Literal:
        """Even steps from `start` to `stop`, both included, through the elements in row-major order."""
        shape = _static(shape)
        wide = dtypes.C128 if KIND.get(shape.dtype) == "c" else dtypes.F64
        with np.errstate(all="ignore"):
            steps = np.linspace(_scalar(start, wide), _scalar(stop, wide), shape.size)
        return Literal(steps.reshape(shape.dims), shape.dtype, shape.layout)

    @staticmethod
    def generate(shape: Shape | str, function: Callable[[tuple[int, ...]], Any]) -> Literal:
        """Each element is `function(index)`."""
        shape = _static(shape)
        array = np.empty(shape.dims, shape.dtype)
        for index in np.ndindex(shape.dims):
            array[(*index, ...)] = _scalar(function(index), shape.dtype)
        return Literal(array, layout=shape.layout)

    @staticmethod
    def normal(shape: Shape | str, mean: float = 0.0, stddev: float = 1.0, seed: int = 0) -> Literal:
        """Normal samples: the same for one seed, whatever the layout."""
        shape = _static(shape)
        require(KIND.get(shape.dtype) in ("f", "c"), "normal samples are floating or complex, unlike {}", shape)
        try:
            real, imaginary = np.random.default_rng(operator.index(seed)).normal(mean, stddev, (2, *shape.dims))
        except (TypeError, ValueError) as error:
            raise BadValue(f"cannot sample with mean {mean!r}, stddev {stddev!r} and seed {seed!r}: {error}") from None
        return Literal(real + 1j * imaginary if KIND[shape.dtype] == "c" else real, shape.dtype, shape.layout)

    # Reading them.

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def elements(self) -> tuple[Literal, ...]:
        """The parts of a tuple."""
        return tuple(map(_over, self._shape.elements, self._values))

    def to_numpy(self) -> Any:
        """A deep copy with the strides of the layout: an array, or a nested tuple of them."""
        return nest(self._shape, (leaf.copy(order="K") for leaf in leaves_of(self._values)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array().view(), dtype, copy=copy)

    def __getitem__(self, index: int | Sequence[int]) -> Any:
        """One element of an array, as a NumPy scalar, or of a tuple, as a literal."""
        if self._shape.is_tuple:
            return self.elements[self._position(index, [len(self._values)])[0]]
        return self._values[self._position(index, self._shape.dims)]

    def __iter__(self) -> Iterator[Literal]:
        return iter(self.elements)

    def first(self) -> Any:
        return self[(0,) * self._array().ndim]

    def max(self) -> Any:
        """The largest element, by the rule of `maximum`: NaN wins, and +0 is above -0."""
        flat = self._array().ravel()
        kind = KIND[self._shape.dtype]
        require(flat.size and kind != "o", "{} has no largest element", self._shape)
        wide = widen(flat)
        return flat[np.argmax(total_order_key(flat) if kind == "f" and not np.isnan(wide).any() else wide)]

    def as_int(self) -> int | None:
        """The value of an integer or pred array of one element; None for any other literal."""
        is_integer = KIND.get(self._shape.dtype) in ("b", "i", "u") and self._shape.size == 1
        return int(self.first()) if is_integer else None

    def __int__(self) -> int:
        if (number := self.as_int()) is None:
            raise BadType(f"a {self._shape} literal is not an integer scalar")
        return number

    # Deriving others.

    def replace(self, index: int | Sequence[int], value: Any) -> Literal:
        """A copy with one element changed."""
        array = self._array().copy()
        array[(*self._position(index, array.shape), ...)] = _scalar(value, array.dtype)
        return Literal(array, layout=self._shape.layout)

    def project(self, *sizes: int) -> Literal:
        """Copies of this array along new leading axes."""
        shape = _static(Shape(self._array().dtype, (*sizes, *self._shape.dims)))
        return Literal(np.broadcast_to(self._values, shape.dims))

    def convert(self, source: Any, target: Any) -> Literal:
        """Each leaf of type `source` as `target`, through tuples. The other leaves stay as they are."""
        if self._shape.is_tuple:
            return Literal(tuple(element.convert(source, target) for element in self.elements))
        return Literal(self, target) if self._shape.dtype == as_dtype(source) else self

    def reshape(self, dims: Sequence[int], minor_to_major: LayoutLike = None) -> Literal:
        """The elements in row-major order, read as the memory of an array with these sizes and this layout."""
        shape = Shape(self._array().dtype, dims, minor_to_major)
        require(shape.size == self._shape.size, "the elements of {} cannot fill {}", self._shape, shape)
        return Literal(unflatten(self._values.ravel(), shape.dims, order_of(shape)), layout=shape.layout)

    def _array(self) -> np.ndarray:
        require(not self._shape.is_tuple, "the tuple {} is not an array", self._shape)
        return self._values

    def _position(self, index: Any, dims: Sequence[int]) -> tuple[int, ...]:
        try:
            position = tuple(map(operator.index, index if isinstance(index, tuple | list) else [index]))
        except TypeError:
            raise BadType(f"an index is one integer for each axis, not {index!r}") from None
        if len(position) != len(dims) or not all(-size <= at < size for at, size in zip(position, dims)):
            raise BadIndex(f"the index {{{', '.join(map(str, position))}}} is out of range for {self._shape}")
        return position

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Literal) or self._shape.without_layout() != other._shape.without_layout():
            return False
        pairs = zip(leaves_of(self._values), leaves_of(other._values))
        return self is other or all(_bits(ours) == _bits(theirs) for ours, theirs in pairs)

    def __hash__(self) -> int:
        return hash((self._shape.without_layout(), *(_bits(leaf.flat[:16]) for leaf in leaves_of(self._values))))

    def __reduce__(self) -> tuple[Any, ...]:
        return Literal, (self.elements,) if self._shape.is_tuple else (self._values, None, self._shape.layout)

    def __str__(self) -> str:
        if self._shape.is_tuple:
            return f"({', '.join(map(str, self.elements))})"
        if self._shape.dtype == dtypes.TOKEN:
            return str(self._shape)
        if math.prod(min(size, 2 * _EDGE) for size in self._shape.dims) > _MOST_PRINTED:
            return f"{self._shape} {{...}}"
        return f"{self._shape} {_braced(self._values, summarize=self._shape.size > _PRINTED_WHOLE)}"

    def __repr__(self) -> str:
        return f"<Literal {self}>"


def borrow(array: np.ndarray) -> Literal:
    """A literal over `array`'s own memory, whatever its strides. Nobody may write to it afterwards."""
    return _over(shape_of(array), read_only(array))


def values_of(literal: Literal) -> np.ndarray:
    """The literal's own read-only array."""
    return literal._values


def _over(shape: Shape, values: Any) -> Literal:
    literal = object.__new__(Literal)
    literal._shape = shape
    literal._values = values
    return literal


def _copied(values: Any, dtype: Any, layout: LayoutLike, depth: int) -> tuple[Shape, Any]:
    if isinstance(values, Literal):
        layout = values.shape.layout if layout is None else layout
        values = values.elements if values.shape.is_tuple else values._values
    if isinstance(values, tuple):
        require(layout is None, "a tuple has no layout: give each element its own, or write an array as a list")
        require(depth < MAX_NESTING, "tuples nest past the limit of {}", MAX_NESTING)
        parts = [_copied(value, dtype, None, depth + 1) for value in values]
        return Shape.tuple_of(shape for shape, _ in parts), tuple(value for _, value in parts)
    array = array_from(values, dtype)
    shape = _static(shape_of(array).with_layout(layout))
    copy = laid_out(array, order_of(shape)).copy(order="K")
    copy.flags.writeable = False  # so no view of it can be made writable
    return shape, copy.view()


def _static(like: Shape | str) -> Shape:
    shape = as_shape(like)
    require(shape.is_static, "a literal has known sizes, unlike {}", shape)
    require_fits(shape.nbytes, shape)
    return shape


def _scalar(value: Any, dtype: DType) -> np.ndarray:
    array = array_from(value, dtype)
    require(array.ndim == 0, "an element is a scalar, not {}", shape_of(array))
    return array


def _exactly(value: complex, dtype: Any, what: str) -> Literal:
    literal = Literal(np.array(value), dtype)
    found = convert(literal._values, dtypes.C128)
    if not np.array_equal(found, value, equal_nan=True):
        raise BadValue(f"{literal.shape} has no {what}")
    return literal


def _bits(array: np.ndarray) -> Any:
    if array.dtype.hasobject:
        return tuple(array.ravel().tolist())
    return (bits_of(array) if BITS[array.dtype] < 8 else array).tobytes()


def _braced(array: np.ndarray, summarize: bool) -> str:
    if array.ndim == 0:
        element = array[()]
        return str(element).lower() if array.dtype == bool else str(element)
    cut = len(array) > 2 * _EDGE and (summarize or not array.size)
    rows = [*range(_EDGE), None, *range(-_EDGE, 0)] if cut else range(len(array))
    return "{" + ", ".join("..." if row is None else _braced(array[row, ...], summarize) for row in rows) + "}"
