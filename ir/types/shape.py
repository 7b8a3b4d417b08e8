"""Shapes: arrays whose sizes may be unknown or bounded, tokens, and tuples of these."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..support.errors import BadIndex, BadShape, BadType, BadValue, Error, TooLarge, require
from . import dtypes
from .dtypes import DType
from .layout import Layout, ceil_div, dense_strides, layout_of, padded_size, row_major, suffix_of, written_layout
from .sizes import as_size

Dim = int | None
Ints = tuple[int, ...]  # sizes, axes or strides
MAX_RANK = 32
MAX_BYTES = 2**62
MAX_NESTING = 64  # of tuples in a shape, and of computations in a module
_STRING_IN_PAIRS = np.dtype(bytes)  # there, `object` stands for a tuple


class Shape:
    """An element type, sizes and perhaps a layout. Immutable.

    `dims` holds `None` for an unknown size, and is `None` itself for an unknown rank.
    """

    __slots__ = ("_bounds", "_hash", "_key", "_plain", "_static", "dims", "dtype", "layout")
    dtype: DType
    dims: Any  # tuple[Dim, ...] | None; most of the compiler sees static shapes alone
    layout: Layout | None
    _bounds: tuple[Dim, ...] | None
    _key: tuple[Any, ...]
    _hash: int
    _static: bool
    _plain: Shape | None
    is_tuple = False

    def __init__(
        self,
        dtype: Any,
        dims: Iterable[Dim] | None = (),
        layout: Layout | Sequence[int] | None = None,
        _bounds: tuple[Dim, ...] | None = None,
    ) -> None:
        dtype = dtypes.as_dtype(dtype)
        sizes = None if dims is None else _checked_sizes(dims)
        if layout is not None and not isinstance(layout, Layout):
            layout = Layout(layout)
        if layout is not None and (sizes is None or len(layout.minor_to_major) != len(sizes)):
            raise BadValue(f"invalid layout {layout} for {Shape(dtype, sizes)}: it must name each axis once")
        if sizes == () and layout is not None and not suffix_of(layout):
            layout = None
        if _bounds is not None and all(bound is None for bound in _bounds):
            _bounds = None
        self._fill(dtype=dtype, dims=sizes, layout=layout, _bounds=_bounds, _key=(dtype, sizes, layout, _bounds))
        self._fill(_static=sizes is not None and None not in sizes, _hash=hash(self._key))
        self._fill(_plain=None if layout is None else _interned(dtype, sizes, None, _bounds))

    def _fill(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("a Shape is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return Shape, self._key

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Shape) and self._hash == other._hash and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        if self.dims is None:
            return f"{dtypes.NAME[self.dtype]}[*]"
        sizes = map(_size_text, self.dims, self.bounds)
        return f"{dtypes.NAME[self.dtype]}[{','.join(sizes)}]{self.layout or ''}"

    def __repr__(self) -> str:
        return f"Shape.parse({str(self)!r})"

    @staticmethod
    def parse(text: str) -> Shape:
        """Read HLO's spelling: `f32[2,3]{0,1}`, `bf16[?,<=8]`, `s32[*]`, `(f32[], token[])`."""
        if not isinstance(text, str):
            raise BadType(f"Shape.parse takes text, not {type(text).__name__}")
        shape, end = read_shape(text, 0)
        if text[end:].strip():
            raise BadValue(f"unexpected {text[end : end + 20]!r} after the shape {shape}")
        return shape

    @staticmethod
    def scalar(dtype: Any) -> Shape:
        return Shape(dtype, ())

    @staticmethod
    def vector(dtype: Any, size: Dim = None) -> Shape:
        return Shape(dtype, (size,))

    @staticmethod
    def tuple_of(elements: Iterable[Shape]) -> Shape:
        return TupleShape(elements)

    @staticmethod
    def from_numpy(pair: Any) -> Shape:
        """The inverse of `to_numpy`."""
        return _from_pair(pair, 0)

    def to_numpy(self) -> tuple[DType, Any]:
        """A `(dtype, dims)` pair. For a tuple, the dtype is `object` and `dims` holds its elements' pairs."""
        if self.is_tuple:
            return np.dtype(object), tuple(element.to_numpy() for element in self.elements)
        return _STRING_IN_PAIRS if self.dtype == dtypes.STRING else self.dtype, self.dims

    # Queries. Each answers None where the shape does not tell.

    @property
    def rank(self) -> Any:
        return None if self.dims is None else len(self.dims)

    @property
    def is_static(self) -> bool:
        return self._static

    @property
    def size(self) -> Any:
        return math.prod(self.dims) if self._static else None

    @property
    def nbytes(self) -> Any:
        return math.prod(self.dims) * self.dtype.itemsize if self._static else None

    @property
    def padded_nbytes(self) -> Any:
        """The size on a device that follows the layout's tiles and element size. Our back ends use `nbytes`."""
        if self.layout is None or not self._static:
            return self.nbytes
        bits = self.layout.element_bits or 8 * self.dtype.itemsize
        return ceil_div(padded_size(self.dims, self.layout) * bits, 8)

    @property
    def bounds(self) -> tuple[Dim, ...]:
        return self._bounds or (None,) * len(self.dims or ())

    @property
    def elements(self) -> tuple[Shape, ...]:
        raise BadShape(f"{self} is not a tuple")

    def dim(self, axis: int) -> Dim:
        """The size of an axis, which counts from the end if negative."""
        if self.dims is None:
            return None
        if not -len(self.dims) <= _integer(axis, "an axis") < len(self.dims):
            raise BadIndex(f"axis {axis} is out of range for {self}")
        return self.dims[axis]

    def leaves(self) -> tuple[Shape, ...]:
        return (self,)

    # Derived shapes.

    def map_leaves(self, function: Callable[[Shape], Shape]) -> Shape:
        return function(self)

    def with_dtype(self, dtype: Any) -> Shape:
        return _interned(dtypes.as_dtype(dtype), self.dims, self.layout, self._bounds)

    def with_dims(self, dims: Iterable[Dim] | None) -> Shape:
        return _interned(self.dtype, None if dims is None else tuple(dims), None, None)

    def with_layout(self, layout: Layout | Sequence[int] | None) -> Shape:
        if layout is not None and not isinstance(layout, Layout):
            layout = layout_of(layout) if type(layout) is tuple else Layout(layout)
        return _interned(self.dtype, self.dims, layout, self._bounds)

    def without_layout(self) -> Shape:
        return self._plain or self

    def with_rank(self, rank: int) -> Shape:
        require(_integer(rank, "a rank") >= 0 and self.rank in (None, rank), "{} must have rank {}", self, rank)
        return self.with_dims((None,) * rank) if self.dims is None else self

    def with_rank_at_least(self, rank: int) -> Shape:
        rank = _integer(rank, "a rank")
        require(self.dims is None or self.rank >= rank, "{} must have rank at least {}", self, rank)
        return self

    def with_rank_at_most(self, rank: int) -> Shape:
        rank = _integer(rank, "a rank")
        require(self.dims is None or self.rank <= rank, "{} must have rank at most {}", self, rank)
        return self

    def subshape(self, start: int | None = None, stop: int | None = None, step: int | None = None) -> Shape:
        """The axes that a Python slice picks."""
        if self.dims is None:
            return self
        try:
            dims = self.dims[start:stop:step]
            bounds = self.bounds[start:stop:step]
        except (TypeError, ValueError) as error:
            raise BadIndex(f"cannot take a sub-shape of {self}: {error}") from None
        return _interned(self.dtype, dims, None, bounds)

    def concatenate(self, other: Shape | Iterable[Dim]) -> Shape:
        """This shape's axes, then those of `other`."""
        other = other if isinstance(other, Shape) else Shape(self.dtype, other)
        if self.dims is None or other.dims is None:
            return self.with_dims(None)
        return _interned(self.dtype, self.dims + other.dims, None, self.bounds + other.bounds)

    def merge(self, other: Shape | Iterable[Dim]) -> Shape:
        """All that two descriptions of the same sizes tell together, with this one's element type."""
        other = other if isinstance(other, Shape) else Shape(self.dtype, other)
        if self.dims == other.dims and self._bounds == other._bounds:
            return self.without_layout()
        if self.dims is None or other.dims is None:
            return (other if self.dims is None else self).without_layout().with_dtype(self.dtype)
        require(self.rank == other.rank, "the ranks of {} and {} differ", self, other)
        dims = []
        bounds = []
        for a, b, *known in zip(self.dims, other.dims, self.bounds, other.bounds):
            require(a is None or b is None or a == b, "the sizes of {} and {} differ", self, other)
            size = b if a is None else a
            bound = min((n for n in known if n is not None), default=None)
            require(size is None or bound is None or size <= bound, "{} and {} clash on a bound", self, other)
            dims.append(size)
            bounds.append(bound if size is None else None)
        return _interned(self.dtype, tuple(dims), None, tuple(bounds))

    def is_compatible_with(self, other: Shape) -> bool:
        """Whether one value could have both shapes, layouts aside."""
        if self.is_tuple or other.is_tuple:
            pairs = self.is_tuple and other.is_tuple and len(self.elements) == len(other.elements)
            return pairs and all(map(Shape.is_compatible_with, self.elements, other.elements))
        try:
            return self.dtype == other.dtype and bool(self.merge(other))
        except Error:
            return False

    def bounded(self, dims: Shape | Iterable[int]) -> Shape:
        """This shape in row-major order, with `dims` as the upper bounds of its unknown sizes."""
        require(self.dims is not None, "{} has an unknown rank, so it cannot be bounded", self)
        sizes = dims.dims if isinstance(dims, Shape) else dims
        require(sizes is not None, "the bounds for {} have an unknown rank", self)
        bounds = _checked_sizes(sizes)
        require(len(bounds) == self.rank, "{} has rank {}, but the bounds {} do not", self, self.rank, list(bounds))
        require(None not in bounds, "the bounds {} for {} hold an unknown bound", list(bounds), self)
        for size, limit in zip(self.dims, bounds):
            require(size in (None, limit), "the bound {} contradicts the known size {} in {}", limit, size, self)
        kept = tuple(bound if size is None else None for size, bound in zip(self.dims, bounds))
        return Shape(self.dtype, self.dims, row_major(self.rank), kept)

    # Layouts.

    def layout_vector(self) -> list[int]:
        """The minor-to-major orders of all leaves, joined, with -1 for each axis of a leaf that has no layout."""
        return [
            axis
            for leaf in self.leaves()
            for axis in (leaf.layout.minor_to_major if leaf.layout else [-1] * _known_rank(leaf))
        ]

    def with_layout_vector(
        self, vector: Iterable[int], default: Callable[[Shape], Layout | Sequence[int] | None] | None = None
    ) -> Shape:
        """The inverse of `layout_vector`. A leaf whose entries are all -1 takes `default(leaf)`, or no layout."""
        try:
            entries = [operator.index(entry) for entry in vector]
        except TypeError:
            raise BadType(f"a layout vector is a sequence of integers, not {vector!r}") from None
        if default is not None and not callable(default):
            raise BadType(f"`default` is a function from a leaf's shape to its layout, not {default!r}")
        needed = sum(map(_known_rank, self.leaves()))
        if len(entries) != needed:
            problem = "too few" if len(entries) < needed else "too many"
            raise BadValue(f"the layout vector has {problem} entries: {len(entries)}, where {self} needs {needed}")
        remaining = iter(entries)

        def assign(leaf: Shape) -> Shape:
            order = [next(remaining) for _ in leaf.dims]
            if any(axis != -1 for axis in order):
                return leaf.with_layout(order)
            return leaf.with_layout(default(leaf) if default and order else None)

        return self.map_leaves(assign)


class TupleShape(Shape):
    __slots__ = ("_elements", "_key_number", "_leaves")
    _key_numbers = itertools.count()
    _elements: tuple[Shape, ...]
    _key_number: int
    _leaves: tuple[Shape, ...]
    is_tuple = True

    def __init__(self, elements: Iterable[Shape]) -> None:
        parts = tuple(elements)
        if not all(isinstance(part, Shape) for part in parts):
            raise BadType(f"a tuple shape is made of shapes, not of {parts!r}")
        self._fill(_elements=parts, _key=parts, _hash=hash(parts), dtype=None, layout=None, _bounds=None)
        self._fill(_leaves=tuple(leaf for part in parts for leaf in part.leaves()), _key_number=next(self._key_numbers))
        self._fill(_static=all(part._static for part in parts), _plain=None)
        if any(part._plain for part in parts):
            self._fill(_plain=TupleShape(part.without_layout() for part in parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return TupleShape, (self._elements,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TupleShape) or self._hash != other._hash:
            return False
        if self._key is not other._key and self._key == other._key:
            # A wide loop state is compared once for each of its elements, so equal shapes come to share the oldest key.
            older, newer = (self, other) if self._key_number < other._key_number else (other, self)
            newer._fill(_key=older._key, _key_number=older._key_number)
        return self._key is other._key or self._key == other._key

    __hash__ = Shape.__hash__

    def __str__(self) -> str:
        return f"({', '.join(map(str, self._elements))})"

    @property
    def dims(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        raise BadShape(f"the tuple {self} is not an array, and has no plain list of sizes")

    @property
    def elements(self) -> tuple[Shape, ...]:
        return self._elements

    @property
    def nbytes(self) -> Any:
        return sum(leaf.nbytes for leaf in self._leaves) if self._static else None

    @property
    def padded_nbytes(self) -> Any:
        return sum(leaf.padded_nbytes for leaf in self._leaves) if self._static else None

    def leaves(self) -> tuple[Shape, ...]:
        return self._leaves

    def map_leaves(self, function: Callable[[Shape], Shape]) -> Shape:
        return TupleShape(element.map_leaves(function) for element in self._elements)


def _integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise BadType(f"{what} is an integer, not {value!r}") from None


def _size_text(size: Dim, bound: Dim) -> str:
    if size is not None:
        return str(size)
    return "?" if bound is None else f"<={bound}"


def _checked_sizes(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    try:
        sizes = tuple(None if size is None else as_size(size) for size in dims)
    except Error:
        raise
    except TypeError:
        raise BadType(f"sizes are integers or None, not {dims!r}") from None
    if len(sizes) > MAX_RANK:
        raise TooLarge(f"rank {len(sizes)} is past the limit of {MAX_RANK}")
    require(all(size is None or size >= 0 for size in sizes), "the sizes {} hold a negative one", list(sizes))
    if 16 * math.prod(size for size in sizes if size and type(size) is int) > MAX_BYTES:
        raise TooLarge(f"an array of sizes {list(sizes)} is too large to address")
    return sizes


def _from_pair(pair: Any, depth: int) -> Shape:
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] is None:
        raise BadType(f"expected a pair (dtype, dims), not {pair!r:.80}")
    like, dims = pair
    if isinstance(like, np.dtype) and like == _STRING_IN_PAIRS:
        return Shape(dtypes.STRING, dims)
    if dtypes.as_dtype(like) != np.dtype(object):
        return Shape(like, dims)
    require(isinstance(dims, tuple | list), "a tuple's dims are its elements' pairs, not {!r}", dims)
    if depth >= MAX_NESTING:
        raise TooLarge(f"tuples nest past the limit of {MAX_NESTING}")
    return TupleShape(_from_pair(element, depth + 1) for element in dims)


def _known_rank(leaf: Shape) -> int:
    require(leaf.dims is not None, "{} has an unknown rank, so it has no layout vector", leaf)
    return leaf.rank


_interned = functools.lru_cache(maxsize=8192)(Shape)
TOKEN = Shape(dtypes.TOKEN)


def array_shape(dtype: DType, dims: Iterable[Dim] | None = ()) -> Shape:
    """The quick way to a shape with no layout."""
    return _interned(dtype, None if dims is None else tuple(dims), None, None)


def as_shape(like: Shape | str) -> Shape:
    if not isinstance(like, Shape | str):
        raise BadType(f"expected a Shape or its text, such as 'f32[2,3]', not {like!r}")
    return like if isinstance(like, Shape) else Shape.parse(like)


def order_of(shape: Shape) -> tuple[int, ...]:
    """An array's axes, minor to major; row-major where no layout is written."""
    return (shape.layout or row_major(len(shape.dims))).minor_to_major


@functools.lru_cache(maxsize=8192)
def strides_of(shape: Shape) -> tuple[int, ...]:
    """The step of each axis of a static array, in elements."""
    return dense_strides(shape.dims, order_of(shape))


@functools.lru_cache(maxsize=8192)
def physical_order(shape: Shape) -> tuple[int, ...]:
    """The part of a layout that shows in memory: axes of size 1 and empty arrays match any order."""
    return () if 0 in shape.dims else tuple(axis for axis in order_of(shape) if shape.dims[axis] != 1)


def shape_of(value: Any) -> Shape:
    """The shape of an array, or of a nested tuple of them, with no layout."""
    if isinstance(value, tuple):
        return TupleShape(map(shape_of, value))
    return _interned(value.dtype, value.shape, None, None)


_SPACE = r"(?:\s|/\*[^*]*\*/)*"
_IN_SUFFIX = r"[\w\s(),:*#+~\[\]-]"
_SUFFIX = rf"(?:{_IN_SUFFIX}|\{{{_IN_SUFFIX}*\}})*"  # the inner braces are those of a physical shape, P(...)
_ARRAY = re.compile(_SPACE + r"([a-z]\w*)\[([^\]\[\n]*)\](?:\{([0-9,\s]*)(?::(" + _SUFFIX + r"))?\})?", re.ASCII)
_SIZE = re.compile(r"\s*(?:\?|(<=)?\s*([0-9]{1,19}))\s*")
_MARK = re.compile(_SPACE + r"([(),])")


def read_shape(text: str, start: int, depth: int = 0) -> tuple[Shape, int]:
    """The shape that begins at `start`, and where it ends."""
    if array := _ARRAY.match(text, start):
        return _read_array(*array.groups()), array.end()
    mark = _MARK.match(text, start)
    if not mark or mark[1] != "(":
        raise BadValue(f"expected a shape such as f32[2,3], found {text[start : start + 20]!r}")
    if depth >= MAX_NESTING:
        raise TooLarge(f"tuples nest past the limit of {MAX_NESTING}")
    if (close := _MARK.match(text, mark.end())) and close[1] == ")":
        return TupleShape(()), close.end()
    elements = []
    while mark[1] != ")":
        element, end = read_shape(text, mark.end(), depth + 1)
        elements.append(element)
        mark = _MARK.match(text, end)
        if not mark or mark[1] == "(":
            raise BadValue(f"expected ',' or ')' in a tuple shape, found {text[end : end + 20]!r}")
    return TupleShape(elements), mark.end()


@functools.lru_cache(maxsize=4096)
def _read_array(name: str, sizes: str, order: str | None, suffix: str | None) -> Shape:
    if name not in dtypes.BY_NAME:
        raise BadValue(f"unknown element type {name!r}")
    if order is not None and not re.fullmatch(r"\s*([0-9]{1,3}\s*(,\s*[0-9]{1,3}\s*)*)?", order):
        raise BadValue(f"invalid layout {{{order[:40]}}}")
    layout = None if order is None else written_layout(map(int, re.findall(r"[0-9]+", order)), suffix or "")
    if sizes.strip() == "*":
        return Shape(name, None, layout)
    dims = []
    bounds = []
    for size in sizes.split(",") if sizes.strip() else ():
        match = _SIZE.fullmatch(size)
        if not match:
            raise BadValue(f"{size[:40]!r} is not a size: write a number, '?' or '<=8'")
        dims.append(int(match[2]) if match[2] and not match[1] else None)
        bounds.append(int(match[2]) if match[1] else None)
    require(name != "token" or not dims, "a token has no sizes")
    return Shape(name, dims, layout, tuple(bounds))
