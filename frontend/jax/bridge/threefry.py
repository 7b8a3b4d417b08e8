"""JAX's random bits as one op, both ways.

For the CPU, JAX writes Threefry out as a loop of some hundred ops, anew for each shape. That is most of a program that
draws random numbers. A function of that name becomes our `threefry` op, but only once it is shown to compute the same.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction
from ....ir.core.interpreter import evaluate
from ....ir.core.registry import apply
from ....ir.core.traits import Trait
from ....ir.ops.random import THREEFRY_GROUPS, THREEFRY_PARITY, THREEFRY_ROTATIONS, threefry_rounds
from ....ir.program import control_flow
from ....ir.program.trace import Trace, Value, type_of
from ....ir.support.errors import NOWHERE
from ....ir.types.dtypes import U32, U64
from ....ir.types.shape import Shape
from ...graphs.arrays.promotion import filled, stretch
from .internals import StableHlo

_SIZES = re.compile(r"(?<=tensor<)(\d+x)+")
_CALLEE = re.compile(r"@([\w.$]+)")
_PROBES = 64
_MOST_STEPS = 1000  # of the probe's run
# None of these can treat a rare value apart from the others, so agreement on random words is agreement on all.
_ARITHMETIC = {ops.add, ops.subtract, ops.xor, ops.or_, ops.shift_left, ops.shift_right_logical}
_verdicts: dict[str, bool] = {}  # by a function's text, without its names and sizes


def as_threefry(
    code: StableHlo, name: str, arguments: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> list[Value] | None:
    """The results of a call, if it is one of Threefry. `body` imports the function as it is written."""
    if not name.startswith("threefry2x32") or len(arguments) != 4:
        return None
    shapes = [type_of(x) for x in arguments]
    results = code.functions[name].function_results
    if len(results) != 2 or not all(_is_words(shape) for shape in (*shapes, *results)):
        return None
    dims = results[0].dims
    if results[1].dims != dims or any(shape.dims and not _stretches(shape.dims, dims) for shape in shapes):
        return None
    outline = _outline(code, name)
    if outline not in _verdicts:
        with Trace(location=NOWHERE).active() as trace:
            _verdicts[outline] = _agrees(trace.finish(tuple(body(*map(trace.parameter, shapes)))))
    if not _verdicts[outline]:
        return None
    return _split(ops.threefry(*(stretch(x, dims) for x in arguments)))


def _is_words(shape: Shape) -> bool:
    return not shape.is_tuple and shape.is_static and shape.dtype == U32


def _stretches(old: Sequence[int], new: Sequence[int]) -> bool:
    return len(old) == len(new) and all(size in (1, whole) for size, whole in zip(old, new))


def _split(bits: Value) -> list[Value]:
    high = ops.shift_right_logical(bits, filled(bits, 32))
    return [ops.convert(half, dtype=U32) for half in (bits, high)]


def _outline(code: StableHlo, name: str) -> str:
    """The text of a function and of those that it calls."""
    names = [name]
    texts = []
    for current in names:
        texts.append(code.functions[current].text() if current in code.functions else "")
        names += [callee for callee in dict.fromkeys(_CALLEE.findall(texts[-1])) if callee not in names]
    text = _CALLEE.sub(lambda match: f"@{names.index(match[1])}", "\n".join(texts))
    return _SIZES.sub("", text)


def _agrees(graph: Computation) -> bool:
    """Run it on a few random words in place of each whole array. Only arithmetic may touch those."""
    words = list(np.random.default_rng(0).integers(2**32, size=(4, _PROBES), dtype=U32))
    steps = iter(range(_MOST_STEPS))

    def step(x: Instruction, operands: list[Any]) -> Any:
        next(steps)
        if x.op is ops.while_:
            (state,) = operands
            while evaluate(x.attrs["condition"], [state], step):
                state = evaluate(x.attrs["body"], [state], step)
            return state
        if x.op is ops.broadcast and x.attrs["dimensions"] in ((), tuple(range(x.shape.rank))):
            return operands[0]
        if x.op is ops.constant and x.shape.size > len(THREEFRY_ROTATIONS[0]):
            raise ValueError("a large constant could differ from place to place")
        touches_words = any(np.shape(value) == (_PROBES,) for value in operands if not isinstance(value, tuple))
        if x.op is ops.iota or (touches_words and x.op not in _ARITHMETIC and not x.has(Trait.NAMES_MEMORY)):
            raise ValueError(f"{x.op.name} is no part of Threefry")
        return apply(x.op, operands, x.attrs)

    if any(x.has_effects for x in graph):
        return False
    try:
        results = evaluate(graph, words, step)
    except (ValueError, StopIteration):
        return False
    return all(map(np.array_equal, results, threefry_rounds(*words)))


def in_plain_ops(key_low: Value, key_high: Value, x: Value, y: Value) -> Value:
    """The op as a loop over its groups of rounds, for XLA, which takes very long to compile them written out."""
    parity = ops.xor(ops.xor(key_low, key_high), filled(x, THREEFRY_PARITY))

    def spread(scalar: Value) -> Value:
        return ops.broadcast(scalar, dims=x.shape, dimensions=())

    def goes_on(group: Value, *_: Value) -> Value:
        return ops.compare(group, U32.type(THREEFRY_GROUPS), direction="LE")

    def four_rounds(group: Value, x: Value, y: Value, first: Value, second: Value, third: Value) -> list[Value]:
        is_odd = ops.compare(ops.and_(group, U32.type(1)), U32.type(1), direction="EQ")
        for distances in zip(*THREEFRY_ROTATIONS):
            left = ops.select(is_odd, *map(U32.type, distances))
            right = ops.subtract(U32.type(32), left)
            x = ops.add(x, y)
            y = ops.xor(ops.or_(ops.shift_left(y, spread(left)), ops.shift_right_logical(y, spread(right))), x)
        keyed = ops.add(x, first), ops.add(ops.add(y, second), spread(group))
        return [ops.add(group, U32.type(1)), *keyed, second, third, first]

    start = [U32.type(1), ops.add(x, key_low), ops.add(y, key_high), key_high, parity, key_low]
    low, high = (ops.convert(half, dtype=U64) for half in control_flow.while_loop(goes_on, four_rounds, start)[1:3])
    return ops.or_(ops.shift_left(high, filled(high, 32)), low)
