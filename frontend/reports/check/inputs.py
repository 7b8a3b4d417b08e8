"""The inputs that `check` makes: ordinary ones first, and then the values on which rewrites tend to go wrong."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.graph import leaves_in, walk
from ....ir.program.program import Program
from ....ir.support.errors import BadValue
from ....ir.types.convert import bits_of, convert, widen
from ....ir.types.dtypes import BITS, F64, KIND, TOKEN, DType, integer_range, real_type, unsigned_type
from ....ir.values.literal import values_of
from ....ir.values.memory import require_fits

Leaves = list[np.ndarray]  # one for each leaf of the parameters
Sampler = Callable[[DType, Any], np.ndarray]  # from a real type and sizes

SMALL_BITS = 8  # every value of such a type is tried
_MOST_ROWS = 1 << 17  # of a table of combinations
_RANDOM_ROWS = 1 << 12
_MOST_LANDMARKS = 24
_MODEST = 0.05
_SMALL_CONSTANT = 8  # elements
_EVERYDAY = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 2.0, 3.0, 100.0, -100.0)
_INTEGER_LIMITS = (2.0**31, -(2.0**31), 2.0**32, 2.0**63)  # where conversions saturate


class Inputs:
    def __init__(self, program: Program, seed: int) -> None:
        self._shapes = leaves_in(program.entry.parameters)
        self._rng = np.random.default_rng(seed)
        self._landmarks = _landmarks(program)
        self._special = functools.cache(self._special_values)
        for shape in self._shapes:
            if KIND[shape.dtype] == "o" and shape.dtype != TOKEN:
                raise BadValue(f"check cannot make up an argument for {shape}: pass the arguments")
            require_fits(F64.itemsize * shape.size, shape)

    def one_round(self) -> Iterator[Leaves]:
        """A NaN in every place would hide all else, so each kind of special value also comes alone, and sparsely."""
        for sampler in (self._ordinary, self._modest, self._positive, self._tied, self._of_any_magnitude):
            yield self._filled(sampler)
        for kind in (_zeros, _not_finite, _tiny, _huge):
            yield self._filled(functools.partial(self._picked, kind))
            yield self._filled(functools.partial(self._sprinkled, kind))
        yield self._filled(functools.partial(self._picked, self._special))
        yield self._filled(functools.partial(self._sprinkled, self._special))
        yield self._filled(lambda dtype, dims: np.full(dims, self._rng.choice(self._special(dtype))))
        yield self._filled(self._any_bits)

    def one_leaf_at_a_time(self) -> Iterator[Leaves]:
        """In a model, a NaN in any other array would reach the results by another path, and hide a mistake."""
        for kind in (_not_finite, _huge, _zeros, _tiny) if len(self._shapes) > 1 else ():
            for at in self._rng.permutation(len(self._shapes)):
                leaves = self._filled(self._modest)
                shape = self._shapes[at]
                leaves[at] = _made(functools.partial(self._picked, kind), shape.dtype, shape.dims)
                yield leaves

    def table(self) -> Leaves:
        """Rows of one value for each leaf, as columns. The first rows have each special value, or each value of a
        small type. The others have all their combinations, or a sample if there are too many."""
        pools = [self._rng.permutation(self._values(shape.dtype)) for shape in self._shapes]
        if math.prod(map(len, pools)) <= _MOST_ROWS:
            order = self._rng.permutation(math.prod(map(len, pools)))
            strides = itertools.accumulate(map(len, pools), operator.mul, initial=1)
            combined = [pool[order // stride % len(pool)] for pool, stride in zip(pools, strides)]
        else:
            combined = [self._rng.choice(pool, _MOST_ROWS // len(pools)) for pool in pools]
        longest = max(map(len, pools))
        return [np.concatenate([np.resize(pool, longest), rows]) for pool, rows in zip(pools, combined)]

    def random_table(self) -> Leaves:
        samplers = (self._ordinary, self._of_any_magnitude, self._any_bits)
        return [np.concatenate([_made(each, x.dtype, _RANDOM_ROWS) for each in samplers]) for x in self._shapes]

    def packed(self, table: Leaves) -> Iterator[Leaves]:
        """A table's rows as arguments: a row in each place, so that arrays of one shape hold the rows' combinations."""
        step = min((shape.size for shape in self._shapes if shape.size), default=0)
        for start in range(0, max(map(len, table)), step) if step else ():
            yield [
                np.take(column, start + np.arange(shape.size), mode="wrap").reshape(shape.dims)
                for column, shape in zip(table, self._shapes)
            ]

    def _filled(self, sampler: Sampler) -> Leaves:
        return [_made(sampler, shape.dtype, shape.dims) for shape in self._shapes]

    def _values(self, dtype: DType) -> np.ndarray:
        if KIND[dtype] == "c":
            parts = np.concatenate([kind(real_type(dtype)) for kind in (_zeros, _not_finite, _huge)])
            return _complex(*np.meshgrid(parts, parts), dtype).ravel()
        if dtype == TOKEN:
            return np.zeros(1, dtype)
        return _every_value(dtype) if BITS[dtype] <= SMALL_BITS else self._special(dtype)

    def _special_values(self, dtype: DType) -> np.ndarray:
        if KIND[dtype] == "f":
            marks = convert(np.array([*self._landmarks, *_EVERYDAY, *_INTEGER_LIMITS], F64), dtype)
            near = [_from_bits(bits_of(marks).astype(np.int64) + step, dtype) for step in (-1, 0, 1)]
        else:
            marks = convert(np.array([*self._landmarks, 1, 2, BITS[dtype]], F64), np.dtype(np.int64))
            near = [convert(sign * marks + step, dtype) for sign in (1, -1) for step in (-1, 0, 1)]
        values = np.concatenate([*(kind(dtype) for kind in (_zeros, _not_finite, _tiny, _huge)), *near])
        return values[np.sort(np.unique(bits_of(values), return_index=True)[1])]

    def _ordinary(self, dtype: DType, dims: Any) -> np.ndarray:
        return (
            convert(self._rng.standard_normal(dims), dtype) if KIND[dtype] == "f" else self._counts(0, 9, dtype, dims)
        )

    def _modest(self, dtype: DType, dims: Any) -> np.ndarray:
        """As a network's weights are, so that its activations do not saturate."""
        if KIND[dtype] != "f":
            return self._ordinary(dtype, dims)
        return convert(_MODEST * self._rng.standard_normal(dims), dtype)

    def _positive(self, dtype: DType, dims: Any) -> np.ndarray:
        return convert(self._rng.random(dims) + 0.25, dtype) if KIND[dtype] == "f" else self._counts(0, 2, dtype, dims)

    def _tied(self, dtype: DType, dims: Any) -> np.ndarray:
        return self._counts(-2, 2, dtype, dims)

    def _counts(self, low: int, high: int, dtype: DType, dims: Any) -> np.ndarray:
        low, high = (0, 1) if KIND[dtype] == "b" else (low, high)
        return convert(self._rng.integers(low, high, dims, endpoint=True), dtype)

    def _of_any_magnitude(self, dtype: DType, dims: Any) -> np.ndarray:
        if KIND[dtype] == "b":
            return np.asarray(self._rng.random(dims) < self._rng.random())
        exponents = self._rng.uniform(-12, 12, dims) if KIND[dtype] == "f" else self._rng.uniform(0, BITS[dtype], dims)
        return convert(self._rng.standard_normal(dims) * np.exp2(exponents), dtype)

    def _any_bits(self, dtype: DType, dims: Any) -> np.ndarray:
        return _from_bits(self._rng.integers(0, 2**64, dims, np.uint64), dtype)

    def _picked(self, kind: Callable[[DType], np.ndarray], dtype: DType, dims: Any) -> np.ndarray:
        values = kind(dtype)
        return values[self._rng.integers(len(values), size=dims), ...]

    def _sprinkled(self, kind: Callable[[DType], np.ndarray], dtype: DType, dims: Any) -> np.ndarray:
        """Ordinary values, and in half of the arrays a few special ones."""
        values = np.array(self._ordinary(dtype, dims))
        if values.size and (len(self._shapes) == 1 or self._rng.random() < 0.5):
            places = self._rng.integers(values.size, size=self._rng.integers(1, 4))
            values.reshape(-1)[places] = self._picked(kind, dtype, len(places))
        return values


def _landmarks(program: Program) -> list[float]:
    """The numbers near which this program may change its behaviour: its constants, and the sizes that indices pass."""
    everything = walk(program.entry)
    constants = [x for x in everything if x.op is ops.constant and x.shape.size <= _SMALL_CONSTANT]
    numbers = (widen(values_of(x.attrs["value"])).ravel().tolist() for x in constants if KIND[x.shape.dtype] in "iuf")
    sizes = [size for leaf in leaves_in(everything) for size in leaf.dims or () if size]
    groups = (filter(math.isfinite, itertools.chain.from_iterable(numbers)), sizes)
    return [number for group in groups for number in list(dict.fromkeys(group))[:_MOST_LANDMARKS]]


def _made(sampler: Sampler, dtype: DType, dims: Any) -> np.ndarray:
    if dtype == TOKEN:
        return np.zeros(dims, dtype)
    if KIND[dtype] == "c":
        return _complex(sampler(real_type(dtype), dims), sampler(real_type(dtype), dims), dtype)
    return np.asarray(sampler(dtype, dims))


def _complex(real: np.ndarray, imaginary: np.ndarray, dtype: DType) -> np.ndarray:
    """With no arithmetic, in which an infinite part would make the other one NaN."""
    return np.stack([real, imaginary], axis=-1).view(dtype)[..., 0]


def _from_bits(bits: Any, dtype: DType) -> np.ndarray:
    used = 1 if KIND[dtype] == "b" else BITS[dtype]
    masked = np.asarray(bits).astype(np.uint64) & np.uint64((1 << used) - 1)
    return np.asarray(masked).astype(unsigned_type(dtype)).view(dtype)


def _every_value(dtype: DType) -> np.ndarray:
    return _from_bits(np.arange(2 if KIND[dtype] == "b" else 1 << BITS[dtype]), dtype)


def _both_signs(numbers: Sequence[float], dtype: DType) -> np.ndarray:
    return convert(np.array([sign * float(number) for number in numbers for sign in (1, -1)]), dtype)


def _zeros(dtype: DType) -> np.ndarray:
    return _both_signs([0], dtype)


def _not_finite(dtype: DType) -> np.ndarray:
    """An integer has no such values, so these are indices that are out of any bounds."""
    return convert(np.array([np.nan, np.inf, -np.inf] if KIND[dtype] == "f" else [-1, 10**6, -(10**6)]), dtype)


def _tiny(dtype: DType) -> np.ndarray:
    if KIND[dtype] != "f":
        return convert(np.array([-1, 0, 1]), dtype)
    info = ml_dtypes.finfo(dtype)
    least, normal = float(info.smallest_subnormal), float(info.smallest_normal)
    return _both_signs([least, 3 * least, normal - least, normal, math.sqrt(least)], dtype)


def _huge(dtype: DType) -> np.ndarray:
    if KIND[dtype] == "f":
        most = float(ml_dtypes.finfo(dtype).max)
        return _both_signs([most, most / 2, 2 * math.sqrt(most), 1], dtype)
    if KIND[dtype] == "b":
        return _every_value(dtype)
    low, high = integer_range(dtype)
    return _from_bits(
        np.array([n % 2**64 for n in (low, low + 1, high // 2 + 1, high - 1, high, -1)], np.uint64), dtype
    )
