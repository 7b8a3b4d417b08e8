"""HLO's random ops as elementwise ops on counters, which fuse with whatever uses the numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.random import PHILOX_FACTORS, PHILOX_KEY_STEPS, PHILOX_ROUNDS, threefry_pairing
from ...ir.program.trace import Value, unpack
from ...ir.types.dtypes import BITS, BY_NAME, F64, KIND, S64, U32, U64
from .building import like, on_tracers, spread

_F64_BITS = 53


def _halves(x: Value) -> list[Value]:
    return [ops.convert(half, dtype=U32) for half in (x, ops.shift_right_logical(x, like(32, x)))]


def _joined(low: Value, high: Value) -> Value:
    low, high = (ops.convert(half, dtype=U64) for half in (low, high))
    return ops.or_(low, ops.shift_left(high, like(32, high)))


def _counters(first: Value, count: int) -> Value:
    return ops.add(ops.iota(dtype=U64, dims=(count,), iota_dimension=0), spread(first, (count,)))


def _interleaved(parts: Sequence[Value], before: int, after: int) -> Value:
    """Each part has `before * after` elements. The result is [before, part, after]."""
    return ops.concatenate(*(ops.reshape(part, dims=(before, 1, after)) for part in parts), dimension=1)


def _first(x: Value, size: int, axis: int) -> Value:
    limits = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return ops.slice_(x, starts=(0,) * x.ndim, limits=limits, strides=(1,) * x.ndim)


def _threefry_words(state: list[Value], is_wide: bool, dims: Sequence[int]) -> tuple[list[Value], Value]:
    key, counter = state
    before, size, after = threefry_pairing(tuple(dims))
    pairs = (size + 1) // 2
    count = math.prod(dims) if is_wide else before * pairs * after
    words = ops.threefry(*_halves(spread(key, (count,))), *_halves(_counters(counter, count)))
    if not is_wide:
        paired = _interleaved(_halves(words), before * pairs, after)
        words = _first(ops.reshape(paired, dims=(before, 2 * pairs, after)), size, axis=1)
    return [key, ops.add(counter, U64.type(count))], words


def _philox_words(state: list[Value], is_wide: bool, dims: Sequence[int]) -> tuple[list[Value], Value]:
    key, low, high = (*state, state[0])[:3]  # a state of two lends its key to the counter
    per_counter = 2 if is_wide else 4
    count = -(-math.prod(dims) // per_counter)

    def carried_into(high: Value, old: Value, new: Value) -> Value:
        return ops.add(high, ops.convert(ops.compare(new, old, direction="LT"), dtype=U64))

    lows = _counters(low, count)
    a, b, c, d = *_halves(lows), *_halves(carried_into(spread(high, (count,)), spread(low, (count,)), lows))
    keys = _halves(key)
    for _ in range(PHILOX_ROUNDS):
        a_factor, c_factor = (like(factor, a) for factor in PHILOX_FACTORS)
        first = ops.xor(ops.xor(ops.mulhi(c, c_factor), b), spread(keys[0], (count,)))
        third = ops.xor(ops.xor(ops.mulhi(a, a_factor), d), spread(keys[1], (count,)))
        a, b, c, d = first, ops.multiply(c, c_factor), third, ops.multiply(a, a_factor)
        keys = [ops.add(word, U32.type(step)) for word, step in zip(keys, PHILOX_KEY_STEPS)]
    parts = [_joined(a, b), _joined(c, d)] if is_wide else [a, b, c, d]
    words = ops.reshape(_interleaved(parts, count, 1), dims=(count * per_counter,))
    following = ops.add(low, U64.type(count))
    return [key, following, carried_into(high, low, following)][: len(state)], _first(words, math.prod(dims), axis=0)


@on_tracers
def bits_from_hashes(x: Instruction, state: Value) -> Value | None:
    """rng-bit-generator -> the same bits, from elementwise ops"""
    dtype = x.attrs["dtype"]
    dims = x.attrs["dims"]
    if f"u{BITS[dtype]}" not in BY_NAME:
        return None
    parts = (ops.slice_(state, starts=(at,), limits=(at + 1,), strides=(1,)) for at in range(state.size))
    generate = _threefry_words if x.attrs["algorithm"] == "rng_three_fry" else _philox_words
    following, words = generate([ops.reshape(part, dims=()) for part in parts], BITS[dtype] == 64, dims)
    bits = ops.convert(ops.reshape(words, dims=dims), dtype=BY_NAME[f"u{BITS[dtype]}"])
    next_state = ops.concatenate(*(ops.reshape(part, dims=(1,)) for part in following), dimension=0)
    return next_state, ops.bitcast_convert(bits, dtype=dtype)


def _fresh_bits(dims: Sequence[int]) -> Value:
    state = ops.rng_get_and_update_state(delta=0)
    return unpack(ops.rng_bit_generator(state, algorithm="rng_three_fry", dtype=U64, dims=tuple(dims)))[1]


def _fresh_shares(dims: Sequence[int]) -> Value:
    """f64 in [0, 1)."""
    bits = _fresh_bits(dims)
    whole = ops.convert(ops.shift_right_logical(bits, like(64 - _F64_BITS, bits)), dtype=F64)
    return ops.multiply(whole, like(2.0**-_F64_BITS, whole))


@on_tracers
def numbers_from_bits(x: Instruction, a: Value, b: Value) -> Value:
    """rng -> arithmetic on the bits of a fresh key"""
    dims = x.shape.dims
    dtype = x.shape.dtype
    wide = {"f": F64, "i": S64}.get(KIND[dtype], U64)
    low, high = (spread(ops.convert(y, dtype=wide), dims) for y in (a, b))
    if x.attrs["distribution"] == "rng_normal":  # by the method of Box and Muller
        radius = ops.sqrt(ops.multiply(like(-2, low), ops.log_plus_one(ops.negate(_fresh_shares(dims)))))
        normal = ops.multiply(radius, ops.cosine(ops.multiply(like(2 * np.pi, low), _fresh_shares(dims))))
        return ops.convert(ops.add(low, ops.multiply(high, normal)), dtype=dtype)
    if KIND[dtype] == "f":
        share = _fresh_shares(dims)
        drawn = ops.add(ops.multiply(low, ops.subtract(like(1, low), share)), ops.multiply(high, share))
    else:
        offset = ops.mulhi(_fresh_bits(dims), ops.convert(ops.subtract(high, low), dtype=U64))
        drawn = ops.add(low, ops.convert(offset, dtype=wide))
    drawn = ops.convert(drawn, dtype=dtype)
    in_range = ops.compare(drawn, spread(b, dims), direction="LT")  # rounding may have reached b
    return ops.select(ops.and_(in_range, ops.compare(low, high, direction="LT")), drawn, spread(a, dims))
