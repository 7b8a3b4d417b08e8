"""Tokens, feeds and random bits."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.program.trace import Value, unpack, unpack_all
from ....ir.signatures.arguments import integers
from ....ir.support.errors import BadType
from ....ir.types.dtypes import U32, U64, as_dtype
from ....ir.types.shape import Shape, as_shape
from ..arrays.dispatch import exported, polymorphic, public
from ..arrays.promotion import match, operand


@exported
class RandomAlgorithm(enum.IntEnum):
    RNG_DEFAULT = 0
    RNG_THREE_FRY = 1
    RNG_PHILOX = 2


@public
def create_token() -> Value:
    return ops.after_all()


@public
def after_all(*operands: Any) -> Value:
    return ops.after_all(*operands)


def _shape_from(like: Any) -> Shape:
    if isinstance(like, tuple | list):
        return Shape.tuple_of(map(_shape_from, like))
    if isinstance(like, Shape | str):
        return as_shape(like)
    if not hasattr(like, "dtype"):
        raise BadType(f"infeed takes a Shape, or a tuple of them, not {like!r}")
    return Shape(like.dtype, like.shape)


def _packed(value: Any) -> Any:
    return tuple(map(_packed, value)) if isinstance(value, tuple | list) else operand(value)


@public
def infeed(token: Any, shape: Any, layout_vector: Sequence[int] | None = None) -> tuple[Any, Value]:
    """The host's next value, and a token. The layout vector pins its layouts, except where it holds -1."""
    wanted = _shape_from(shape)
    wanted = wanted if layout_vector is None else wanted.with_layout_vector(layout_vector)
    return unpack_all(ops.infeed(token, shape=wanted))


@polymorphic
def outfeed(token: Any, x: Any) -> Value:
    """Hand the host an array, or a tuple of them, and give a token."""
    return ops.outfeed(_packed(x), token)


@public
def rng_bit_generator(
    key: Any, shape: Sequence[int], dtype: Any = np.uint32, algorithm: Any = RandomAlgorithm.RNG_DEFAULT
) -> tuple[Value, Value]:
    key = operand(key)
    name = RandomAlgorithm(int(algorithm)).name.lower()
    state = key.view(U64) if key.dtype == U32 else key
    state, bits = unpack(ops.rng_bit_generator(state, algorithm=name, dtype=as_dtype(dtype), dims=integers(shape)))
    return state.view(key.dtype), bits


@public
def rng_uniform(a: Any, b: Any, shape: Sequence[int]) -> Value:
    return ops.rng(*match(a, b), distribution="rng_uniform", dims=integers(shape))


__all__ = ["RandomAlgorithm", "after_all", "create_token", "infeed", "outfeed", "rng_bit_generator", "rng_uniform"]
