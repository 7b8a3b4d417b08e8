"""Random numbers: the counter-based generators of Salmon et al. (SC 2011), and HLO's stateful `rng`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..core.registry import Layouts, define
from ..support.errors import require
from ..types.convert import bits_of, convert, total_order_key, widen
from ..types.dtypes import BITS, KIND, U32, U64, Array, DType, unsigned_type
from ..types.shape import Ints, Shape, array_shape
from .rules import require_kind, same_positions

_STATE_SIZES = {"rng_default": (2, 3), "rng_philox": (2, 3), "rng_three_fry": (2,)}
THREEFRY_GROUPS = 5  # of four rounds
THREEFRY_PARITY = 0x1BD11BDA
THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PHILOX_ROUNDS = 10
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
PHILOX_FACTORS = (0xD2511F53, 0xCD9E8D57)
_LOW = 2**32 - 1

Word = Any


def _halves(x: Array) -> tuple[Array, Array]:
    return x.astype(U32), (x >> 32).astype(U32)


def threefry_rounds(key_low: Word, key_high: Word, x: Word, y: Word) -> tuple[Word, Word]:
    """Threefry-2x32 with 20 rounds, on anything that has the operators of a 32-bit unsigned integer."""
    keys = key_low, key_high, key_low ^ key_high ^ THREEFRY_PARITY
    x = x + keys[0]
    y = y + keys[1]
    for group in range(1, THREEFRY_GROUPS + 1):
        for distance in THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << distance | y >> 32 - distance) ^ x
        x = x + keys[group % 3]
        y = y + (keys[(group + 1) % 3] + group)
    return x, y


def _threefry_shape(*words: Shape) -> Shape:
    return functools.reduce(Shape.merge, words).with_dtype(U64)


@define(
    "threefry",
    "key_low: uint32, key_high: uint32, x: uint32, y: uint32 -> bits: uint64",
    shape=_threefry_shape,
    target="minormajor.threefry",
    elementwise=True,
    layouts=Layouts.ALONG,
    index_maps=same_positions,
)
def threefry(key_low: Array, key_high: Array, x: Array, y: Array) -> Array:
    """The hash behind `jax.random`: Threefry-2x32 of a pair of words. Its first word is the result's low half."""
    low, high = threefry_rounds(key_low, key_high, x, y)
    return np.asarray(high).astype(U64) << np.uint64(32) | low


def _threefry(key: int, counters: Array) -> Array:
    """Two words for each 64-bit counter, on a new last axis."""
    return np.stack(threefry_rounds(*_halves(np.array(key, U64)), *_halves(counters)), -1)


def _philox(key: int, low: Array, high: Array) -> Array:
    """Philox-4x32 with 10 rounds: four words for each 128-bit counter, on a new last axis."""
    a, b, c, d = *_halves(low), *_halves(high)
    for number in range(PHILOX_ROUNDS):
        keys = (key + number * PHILOX_KEY_STEPS[0]) & _LOW, ((key >> 32) + number * PHILOX_KEY_STEPS[1]) & _LOW
        a_low, a_high = _halves(a.astype(U64) * PHILOX_FACTORS[0])
        c_low, c_high = _halves(c.astype(U64) * PHILOX_FACTORS[1])
        a, b, c, d = c_high ^ b ^ keys[0], c_low, a_high ^ d ^ keys[1], a_low
    return np.stack([a, b, c, d], -1)


def threefry_pairing(dims: Ints) -> tuple[int, int, int]:
    """Sizes before, of and after the axis that a counter's two words lie along: the first even one, or the longest."""
    sizes = dims or (1,)
    axis = next((axis for axis, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    return math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])


def _threefry_bits(state: list[int], word: DType, dims: Ints) -> tuple[list[int], Array]:
    key, counter = state
    if word == U64:
        count = math.prod(dims)
        return [key, counter + count], _threefry(key, np.arange(count, dtype=U64) + counter).view(U64).reshape(dims)
    before, size, after = threefry_pairing(dims)
    pairs = (size + 1) // 2
    count = before * pairs * after
    words = _threefry(key, np.arange(count, dtype=U64) + counter).reshape(before, pairs, after, 2).swapaxes(2, 3)
    return [key, counter + count], words.reshape(before, 2 * pairs, after)[:, :size].reshape(dims)


def _philox_bits(state: list[int], word: DType, dims: Ints) -> tuple[list[int], Array]:
    key, low, high = (*state, state[0])[:3]  # a state of two lends its key to the counter
    count = (math.prod(dims) * word.itemsize + 15) // 16
    lows = np.arange(count, dtype=U64) + low
    words = _philox(key, lows, (lows < low).astype(U64) + high).view(word).ravel()
    return [key, low + count, high + (low + count >> 64)][: len(state)], words[: math.prod(dims)].reshape(dims)


def _bit_generator_shape(state: Shape, *, algorithm: str, dtype: DType, dims: Ints) -> Shape:
    require(algorithm in _STATE_SIZES, "the algorithm {!r} is none of {}", algorithm, list(_STATE_SIZES))
    states = [array_shape(U64, [size]) for size in _STATE_SIZES[algorithm]]
    require(state in states, "the state of {} must be {}", algorithm, " or ".join(map(str, states)))
    require_kind(array_shape(dtype), "iuf")
    return Shape.tuple_of([state, array_shape(dtype, dims)])


@define(
    "rng-bit-generator",
    "state: S -> y",
    "algorithm: string = 'rng_default'",
    "dtype: type",
    "dims: list(int)",
    shape=_bit_generator_shape,
)
def rng_bit_generator(state: Array, *, algorithm: str, dtype: DType, dims: Ints) -> tuple[Array, Array]:
    """The next state and an array of random bits, as XLA makes them on the CPU, where the default is Philox."""
    generate = _threefry_bits if algorithm == "rng_three_fry" else _philox_bits
    following, words = generate(state.tolist(), U64 if BITS[dtype] == 64 else U32, dims)
    bits = bits_of(words.astype(unsigned_type(dtype)).view(dtype)).view(dtype)
    return np.array([part % 2**64 for part in following], U64), bits


def _rng_shape(a: Shape, b: Shape, *, distribution: str, dims: Ints) -> Shape:
    require(distribution in ("rng_uniform", "rng_normal"), "there is no distribution {!r}", distribution)
    require_kind(a.with_rank(0).merge(b), "f" if distribution == "rng_normal" else "biuf")
    return a.with_dims(dims)


@define(
    "rng",
    "a: T, b: T -> y: T",
    "distribution: string",
    "dims: list(int)",
    shape=_rng_shape,
    layouts=Layouts.FREE,
    stateful=True,
)
def rng(a: Array, b: Array, *, distribution: str, dims: Ints) -> Array:
    """Fresh numbers at each run: uniform on [a, b), or normal with mean a and deviation b."""
    generator = np.random.default_rng()
    low = widen(a)
    high = widen(b)
    if distribution == "rng_normal":
        return convert(low + high * generator.standard_normal(dims), a.dtype)
    if not low < high:
        return np.broadcast_to(a, dims)
    if KIND[a.dtype] != "f":
        return convert(generator.integers(int(low), int(high), dims, low.dtype), a.dtype)
    share = generator.random(dims)
    values = convert(low * (1 - share) + high * share, a.dtype)
    return np.where(total_order_key(values) < total_order_key(b), values, a)  # rounding may have reached b


@define("rng-get-and-update-state", "-> y", "delta: int", shape=lambda *, delta: array_shape(U64, [2]), stateful=True)
def rng_get_and_update_state(*, delta: int) -> Array:
    """The counter that XLA's expansion of `rng` starts from. A random one serves as well as one that is kept."""
    return np.random.default_rng().integers(2**64, size=2, dtype=U64)
