"""The room that tiles waste, and the order of axes that wastes least."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from ....ir import ops
from ....ir.core.graph import walk
from ....ir.plan.target import Target
from ....ir.program.program import ArgumentName, Program
from ....ir.support.errors import printable
from ....ir.types.dtypes import U32
from ....ir.types.layout import Layout, storage_of
from ....ir.types.shape import Shape, order_of
from ....passes.layouts.costs import with_tiles
from ....passes.targets.tpu import LANES, TPU, WORD_BITS
from ..rendering.text import counted
from .changes import Change, jax_layout
from .findings import Fix, Padding, needed_bytes
from .memory import LiveArray

Tiler = Callable[[Shape, tuple[int, ...]], Shape]  # a tiled array, in another order and with the tiles for that
PaddingKey = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and an order: such arrays flow together with no copy


def wasted(shape: Shape) -> int:
    return max(shape.padded_nbytes - needed_bytes(shape), 0)


def padding_of(arrays: Sequence[LiveArray], fixes: Callable[[LiveArray], tuple[Fix, ...]]) -> tuple[Padding, ...]:
    """Most wasteful first. A scalar is left out: it takes a tile whatever one does."""
    padded = sorted((x for x in arrays if x.shape.size > 1 and wasted(x.shape)), key=lambda x: -wasted(x.shape))
    return tuple(
        Padding(needed_bytes(x.shape), x.shape.padded_nbytes, x.maker.opcode, x.shape, x.maker.location, fixes(x))
        for x in padded
    )


def kind_of(shape: Shape) -> PaddingKey:
    return shape.dims, order_of(shape)


def tiler_for(target: Target) -> Tiler:
    """Without tiles of the target's, those that look like a TPU's follow its rule, and any others stay as they are."""

    def reordered(shape: Shape, order: tuple[int, ...]) -> Shape:
        storage = storage_of(shape.layout)
        tiles = storage.tiles
        if tiles and (target.tiles or tiles[0][-1] == LANES):
            stored_type = U32 if storage.element_bits == WORD_BITS else shape.dtype
            model = with_tiles(target if target.tiles else TPU, Shape(stored_type, shape.dims, order))
            tiles = storage_of(model.layout).tiles
        layout = Layout(order, tiles, element_bits=storage.element_bits, memory_space=storage.memory_space)
        return shape.with_layout(layout)

    return reordered


def least_padded(shape: Shape, tiler: Tiler) -> Shape | None:
    """The array in the order that pads least, if that is less. Only the axes that a tile reaches matter."""
    order = order_of(shape)
    reach = min(max(map(len, storage_of(shape.layout).tiles[:1]), default=0), 3, shape.rank)
    minors = itertools.permutations(order, reach)
    candidates = (tiler(shape, (*minor, *(x for x in order if x not in minor))) for minor in minors)
    best = min((x for x in candidates if order_of(x) != order), key=lambda x: x.padded_nbytes, default=shape)
    return best if best.padded_nbytes < shape.padded_nbytes else None


class DumpFixes:
    """A dump's layouts are XLA's choice, so a fix is one that a user of JAX can make. Its module is the dump with
    every array of those sizes and that order in the new order."""

    def __init__(
        self, program: Program, names: Sequence[ArgumentName], arrays: Sequence[LiveArray], tiler: Tiler
    ) -> None:
        self._program = program
        self._tiler = tiler
        self._least = functools.cache(lambda shape: least_padded(shape, tiler))
        self._alike: dict[PaddingKey, list[Shape]] = {}
        for array in arrays:
            self._alike.setdefault(kind_of(array.shape), []).append(array.shape)
        parameters = program.entry.parameters
        self._names = dict(zip((x for x in parameters for _ in x.shape.leaves()), names))
        self._saves = functools.cache(self._saving)

    def __call__(self, array: LiveArray) -> tuple[Fix, ...]:
        best = self._least(array.shape)
        kind = kind_of(array.shape)
        if best is None or (saves := self._saves(kind, order_of(best))) <= 0:
            return ()
        count = len(self._alike[kind])
        others = f", with {counted(count - 1, 'more array')} of its sizes" if count > 1 else ""
        axes = order_of(best)[::-1]
        action = f"store it as {best}{others}; that is, with its axes in the order {axes}"
        in_jax = f"x = with_layout_constraint(x, {jax_layout(best)}), or compute with x.transpose{axes}"
        if array.maker in self._names and not array.maker.shape.is_tuple:
            name = printable(self._names[array.maker].text)
            in_jax = f"pass jax.device_put({name}, Format({jax_layout(best)}, {name}.sharding)), made once"
        change = Change(action, in_jax, functools.partial(self._edit, kind, order_of(best)))
        return (Fix(action, saves, 0, in_jax, change.module_maker(self._program)),)

    def _saving(self, kind: PaddingKey, order: tuple[int, ...]) -> int:
        return sum(x.padded_nbytes - self._tiler(x, order).padded_nbytes for x in self._alike[kind])

    def _edit(self, kind: PaddingKey, order: tuple[int, ...], program: Program) -> None:
        @functools.cache
        def changed(shape: Shape) -> Shape:
            if shape.is_tuple:
                return shape.map_leaves(changed)
            return self._tiler(shape, order) if shape.layout and kind_of(shape) == kind else shape

        program.result_pins = tuple(leaf.layout for leaf in changed(program.result_shape).leaves())
        for x in walk(program.entry):
            x.shape = changed(x.shape)
            if x.op is ops.opaque:
                x.attrs = {**x.attrs, "takes": changed(x.attrs["takes"]), "gives": x.shape}
