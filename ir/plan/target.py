"""All that the passes may know of the machine that a program is for."""

from __future__ import annotations

import copy
import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import ops
from ..core.graph import Instruction
from ..core.regions import arg_reduction
from ..core.registry import DEFAULT, Layouts, Op
from ..support.errors import BadType, BadValue
from ..types.shape import Shape
from .machine import ANY_MACHINE, Machine
from .tiling import is_tileable

_MOST_JOINED_BY_TILES = 64  # operands of a fused concatenate


class Rewrite(enum.Enum):
    """What a back end may ask to have lowered to other ops. Each value names the pass that does so."""

    LINEAR_ALGEBRA = "lower-linear-algebra"
    TINY_BRANCHES = "select-tiny-branches"
    RARE_OPS = "lower-rare-ops"
    PLACED_UPDATES = "lower-placed-updates"
    FFT = "expand-fft"
    COMPLEX = "split-complex"
    MASKED_GROUPS = "skip-masked-groups"
    THIN_PRODUCTS = "fuse-thin-products"
    REDUCTIONS = "split-reductions"
    SELECTION = "select-from-sorts"
    SHORT_AXES = "split-short-axes"
    TILES = "tile"


def _fuses_by_tiles(x: Instruction) -> bool:
    return is_tileable(x) or (x.op is ops.concatenate and len(x.operands) <= _MOST_JOINED_BY_TILES)


def _is_iota_of_argmax(x: Instruction, slot: int) -> bool:
    return slot == 1 and arg_reduction(x) is not None and x.operands[slot].shape.size > 0


@dataclass(frozen=True)
class Abilities:
    """What a back end's code can do. The defaults describe one that works on whole tiles, as NumPy does."""

    fuses: Callable[[Instruction], bool] = _fuses_by_tiles  # whether this may be a member of a fusion
    cuts: Callable[[Instruction], bool] = is_tileable  # whether a part of this member can be computed alone
    # Whether a step never reads the operand in this slot. An iota that no step reads is given no memory.
    ignores: Callable[[Instruction, int], bool] = _is_iota_of_argmax
    reads_windows: Callable[[Instruction], bool] = lambda x: False  # whether this dot can read slices where they lie
    # Whether a step may be in a loop whose state takes turns between two buffers. None if there are no such loops.
    alternates: Callable[[Instruction], bool] | None = None
    # Whether an op that combines elements can stop early: a dot along its nth contracted axis, or a reduce, a sort, a
    # top-k, a scatter or a cumulative sum. None if the back end always computes whole arrays.
    stops_at: Callable[[Instruction, int], bool] | None = None
    writes_last: bool = False  # a fusion can hold back its outputs until it has read all that a tile needs
    # Whether a step may run in a loop whose trips threads share. None if the back end shares no trips.
    runs_on_any_thread: Callable[[Instruction], bool] | None = None
    is_cheap: Callable[[Instruction], bool] = lambda x: False  # an op that a fusion would rather repeat than load
    # A guess at a step's time on one thread, in eighths of a cycle, given whether it updates in place.
    work_of: Callable[[Instruction, bool], float] = lambda x, in_place: 0
    rewrites: frozenset[Rewrite] = frozenset()
    machine: Machine = ANY_MACHINE


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    """A machine to choose layouts for. What is left out is as on the CPU.

    `tiles(shape)` gets an array's shape with its order, and gives its tiles, or a whole `Layout` in that order.
    `layouts` holds a rule for each op that has one, by the op's name. A rule is what `register_op` takes as `layouts`.
    `cost(shape)` is the price, in bytes, of writing an array in its layout. By default that is `shape.padded_nbytes`.
    """

    name: str
    tiles: Callable[[Shape], Any] | None = None
    layouts: Mapping[str, Any] | None = None
    cost: Callable[[Shape], float] | None = None
    abilities: Abilities = field(default=Abilities(), init=False)  # a back end's, see `with_abilities`

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise BadType(f"a target's name is a string, not {self.name!r}")
        for what, function in (("tiles", self.tiles), ("cost", self.cost)):
            if function is not None and not callable(function):
                raise BadType(f"a target's `{what}` is a function of a shape, not {function!r}")
        if not isinstance(self.layouts, Mapping | None):
            raise BadType(f"a target's `layouts` is a dict from ops' names to rules, not {self.layouts!r}")
        rules = {_ruled_name(op): rule for op, rule in (self.layouts or {}).items()}
        object.__setattr__(self, "layouts", rules)

    def __repr__(self) -> str:
        return f"<target {self.name}>"


def _ruled_name(op: str | Op) -> str:
    if not isinstance(op, str | Op):
        raise BadType(f'a target names the op of each rule, as in {{"dot": rule}}, not {op!r}')
    if isinstance(op, str) and op[:1].isupper():  # a user's op, which may be in any registry
        return op
    found = DEFAULT[op] if isinstance(op, str) else op
    if found is ops.copy or found.layouts in (Layouts.PASS, Layouts.DECLARED, Layouts.BITCAST):
        raise BadValue(f"a target cannot have a rule for {found.name}, whose layouts follow from those of other ops")
    return found.name


@functools.lru_cache(maxsize=64)
def with_abilities(target: Target, abilities: Abilities) -> Target:
    """The target's layouts, with the fusions and lowerings of a back end."""
    if abilities == target.abilities:
        return target
    twin = copy.copy(target)
    object.__setattr__(twin, "abilities", abilities)
    return twin


CPU = Target("cpu")
