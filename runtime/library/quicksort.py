"""A quicksort of bare signed integers, a vector at a time. It knows no sizes, so all programs share it.

Each round partitions a part from one buffer into the other, and a short part is finished by a sorting network in
registers. Given some positions, it drops every part that holds none of them, and so selects in linear time.
"""

from __future__ import annotations

import functools

from ...ir.plan.machine import Machine
from ...ir.types.dtypes import DType, integer_range
from ..llvm.conversions import register_type
from ..llvm.primitives import copy, count_of, partitioned
from ..llvm.writer import FOREVER, Function, Unit, Value

_NETWORKS = (2, 8)  # the vectors that each sorts
_SAMPLES = 9  # for a pivot, which is the median of three medians of three
_GOLDEN = 0x9E3779B97F4A7C15  # a multiplier that mixes bits upwards


def lanes_of(machine: Machine, key: DType) -> int:
    """As many as one instruction can shuffle by a mask."""
    bits = 512 if "avx512dq" in machine.features else 256 if "avx2" in machine.features else 128
    return bits // (8 * key.itemsize)


def sort_part(unit: Unit, name: str, dtype: DType) -> None:
    """Sorts `source[start:stop]`, whose keys lie from `low` to `high`, into `target`, which is `source` or `spare`."""
    key = register_type(dtype)
    part = {"source": "ptr", "spare": "ptr", "start": "i64", "stop": "i64", "low": key, "high": key}
    f = Function(unit, name, part | {"target": "ptr", "wanted": "ptr", "positions": "i64"}, flags="")
    target, wanted, positions = fixed = f.parameters[len(part) :]
    lanes = lanes_of(unit.machine, dtype)
    with f.loop(0, FOREVER, carried=f.parameters[: len(part)], name="part") as loop:
        source, spare, start, stop, low, high = loop.carried
        count = stop - start
        with f.loop(0, positions, carried=[positions.equals(0)], name="position") as search:
            position = f.load(wanted.offset(search.index, "i64"), "i64")
            search.carried = [search.carried[0] | (position - start).compare("ult", count)]
        f.ret_if(~search.carried[0])
        keys, parted, finished = (buffer.offset(start, key) for buffer in (source, spare, target))
        for vectors in _NETWORKS:
            f.ret_if(count <= vectors * lanes, functools.partial(_sort_few, keys, finished, count, dtype, vectors))
        f.ret_if(low.equals(high), lambda: copy(keys, finished, count * dtype.itemsize))
        pivot = f.intrinsic("smin", _pivot(keys, count, key, seed=start + stop + high.resize("i64")), high - 1)
        middle = start + _partition(keys, parted, count, pivot.spread(lanes))
        sides = list(zip((start, middle, low, pivot), (middle, stop, pivot + 1, high)))
        left_is_shorter = middle - start < stop - middle  # only the shorter side recurses, which bounds the stack
        f.call(f.name, "void", spare, source, *(left_is_shorter.select(left, right) for left, right in sides), *fixed)
        loop.carried = [spare, source, *(left_is_shorter.select(right, left) for left, right in sides)]
    f.ret()


def _pivot(keys: Value, count: Value, key: str, seed: Value) -> Value:
    """From evenly spaced keys, whose first is chosen by a hash so that no pattern in the data is bad every time."""
    f = keys.function
    step = count // _SAMPLES
    first = ((seed * _GOLDEN) >> 32) * step >> 32
    values = [f.load(keys.offset(first + step * number, key), key) for number in range(_SAMPLES)]
    while len(values) > 1:
        triples = zip(values[::3], values[1::3], values[2::3])
        least, most = (functools.partial(f.intrinsic, name) for name in ("smin", "smax"))
        values = [most(least(a, b), least(most(a, b), c)) for a, b, c in triples]
    return values[0]


def _partition(source: Value, target: Value, count: Value, pivot: Value) -> Value:
    """Gives how many keys are at most the pivot. Those fill the target from its start, and the others from its end.

    Each partitioned vector is stored whole at both ends, and later ones overwrite its wrong half. The odd keys go
    first, so that the gap is then a whole number of vectors, and the last vector's two stores coincide.
    """
    f = source.function
    key, lanes = pivot.element, pivot.lanes

    def place(at: Value, left: Value, right: Value, taken: Value | int) -> list[Value]:
        keys = f.load(source.offset(at, key), key, lanes)
        goes_right = keys > pivot
        if isinstance(taken, Value):
            goes_right &= f.vector(key, range(lanes)) < taken.resize(key)
        both = partitioned(keys, ~goes_right, keeps_rest=True)
        f.store(target.offset(left, key), both)
        f.store(target.offset(right - lanes, key), both)
        return [left + taken - count_of(goes_right), right - count_of(goes_right)]

    odd = count % lanes
    with f.loop(odd, count, lanes, place(count.like(0), count.like(0), count, odd)) as loop:
        left, right = loop.carried
        loop.carried = place(loop.index, left, right, lanes)
    return loop.carried[0]


def _sort_few(source: Value, target: Value, count: Value, dtype: DType, vectors: int) -> None:
    """Lanes past the end hold the largest key while they are sorted, and what lay there in the target stays."""
    f = source.function
    key = register_type(dtype)
    lanes = lanes_of(f.unit.machine, dtype)
    starts = [f.intrinsic("smin", count, number * lanes) for number in range(vectors)]
    masks = [f.vector(key, range(at, at + lanes)) < count.resize(key) for at in range(0, vectors * lanes, lanes)]
    keys, old = ([f.load(buffer.offset(at, key), key, lanes) for at in starts] for buffer in (source, target))
    ordered = _bitonic([is_real.select(vector, integer_range(dtype)[1]) for is_real, vector in zip(masks, keys)])
    for at, is_real, new, kept in zip(starts, masks, ordered, old):
        f.store(target.offset(at, key), is_real.select(new, kept))


def _bitonic(vectors: list[Value]) -> list[Value]:
    """Each stage orders the keys at positions i and i ^ flip.

    Position i is lane i // len(vectors) of vector i % len(vectors), so the low bits, which are flipped most often,
    need no shuffle. The vectors are interleaved at the end.
    """
    f = vectors[0].function
    count, lanes = len(vectors), vectors[0].lanes
    for level in range(1, (count * lanes).bit_length()):
        for flip in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            across, among = divmod(flip, count)
            top = 1 << flip.bit_length() - 1  # the position that has this bit takes the larger key
            others = [vectors[number ^ among] for number in range(count)]
            if not across:
                pairs = enumerate(zip(vectors, others))
                vectors = [f.intrinsic("smax" if number & top else "smin", *pair) for number, pair in pairs]
                continue
            is_upper = f.vector("i1", [bool(lane * count & top) for lane in range(lanes)])
            pairs = [(x, y.shuffle([lane ^ across for lane in range(lanes)])) for x, y in zip(vectors, others)]
            vectors = [is_upper.select(f.intrinsic("smax", *pair), f.intrinsic("smin", *pair)) for pair in pairs]
    in_turns = [side * lanes + lane for lane in range(lanes) for side in range(2)]
    for _ in range(count.bit_length() - 1):
        halves = zip(vectors[: count // 2], vectors[count // 2 :])
        vectors = [x.shuffle(picks, y) for x, y in halves for picks in (in_turns[:lanes], in_turns[lanes:])]
    return vectors
