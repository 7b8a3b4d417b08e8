"""All that the passes may know of the machine that a program is for."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from .. import ops
from ..core.graph import Instruction
from .tiling import is_tileable

_MOST_JOINED_BY_TILES = 64  # operands of a fused concatenate


class Rewrite(enum.Enum):
    """What a back end may ask to have lowered to other ops. Each value names the pass that does so."""

    LINEAR_ALGEBRA = "lower-linear-algebra"
    RARE_OPS = "lower-rare-ops"
    FFT = "expand-fft"
    COMPLEX = "split-complex"
    REDUCTIONS = "split-reductions"


def _fuses_by_tiles(x: Instruction) -> bool:
    return is_tileable(x) or (x.op is ops.concatenate and len(x.operands) <= _MOST_JOINED_BY_TILES)


@dataclass(frozen=True)
class Abilities:
    """What a back end's code can do. The defaults describe one that works on whole tiles, as NumPy does."""

    fuses: Callable[[Instruction], bool] = _fuses_by_tiles  # whether this may be a member of a fusion
    cuts: Callable[[Instruction], bool] = is_tileable  # whether a part of this member can be computed alone
    writes_last: bool = False  # a fusion can hold back its outputs until it has read all that a tile needs
    rewrites: frozenset[Rewrite] = frozenset()


@dataclass(frozen=True)
class Target:
    name: str
    abilities: Abilities = Abilities()


CPU = Target("cpu")
