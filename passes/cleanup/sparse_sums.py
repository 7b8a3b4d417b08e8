"""In a loop, `total + zeros.at[i].add(u)` touches only the places that `i` names. The gradient of `x[i]` is such a sum.

No bit may change, and there are two traps. Adding the zeros turns a -0 in `total` into +0, so `total` must be known to
hold none, as a sum that starts at +0 does. And updates that meet are summed before they join `total`. So the total's
buffer stands in for the zeros: save what is at those places, clear them, apply the updates, and add the saved values.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, constant_behind
from ...ir.core.regions import single_op
from ...ir.core.traits import Trait
from ...ir.ops.indexing import IndexAxes
from ...ir.program.trace import Trace, Value, trace_before, trace_region
from ...ir.types.convert import convert, widen
from ...ir.types.dtypes import KIND
from ...ir.types.shape import Shape
from ...ir.values.literal import values_of
from .loop_state import has_plain_state

_SMALLER = 16  # how many times smaller than the total the updates must be, since each is passed over five times
_MOST_PARTS = 16  # updates and sums in one sparse term


def add_sparsely(entry: Computation) -> bool:
    bodies = [x.regions[1] for region in entry.array_regions() for x in region if x.op is ops.while_]
    sums = [x for body in bodies for x in body if x.op is ops.add and any(map(_is_worth_it, x.operands))]
    if not sums:
        return False
    clean = _without_negative_zeros(entry)
    changed = False
    for x in sums:
        total, term = x.operands if _is_worth_it(x.operands[1]) else x.operands[::-1]
        if (KIND[x.shape.dtype] in "iu" or total in clean) and _is_carried(total):
            with trace_before(x) as trace:
                result = trace.lift(_added(trace, trace.wrap(total), term))
            clean.add(result)
            x.replace_with(result)
            x.erase_if_dead()
            changed = True
    return changed


def _is_carried(total: Instruction) -> bool:
    """Whether it is a buffer anyway, and no other sparse term."""
    return _updates_in(total) is None and total.op is not ops.broadcast


def _is_worth_it(term: Instruction) -> bool:
    updates = _updates_in(term) if KIND[term.shape.dtype] in "fiu" and term.shape.is_static else None
    return bool(updates) and sum(x.update.shape.size for x in updates) * _SMALLER <= term.shape.size


def _updates_in(term: Instruction) -> list[Instruction] | None:
    """If it is made of zeros by updates and sums that nothing else reads: those updates."""
    updates = []
    pending = [term]
    for _ in range(_MOST_PARTS):
        x = pending.pop()
        if not _is_zeros(x):
            if len(x.uses) != 1 or not (x.op in (ops.add, ops.dynamic_update_slice) or _is_additive_scatter(x)):
                return None
            pending += x.operands if x.op is ops.add else x.operands[:1]
            updates += [] if x.op is ops.add else [x]
        if not pending:
            return updates
    return None


def _is_zeros(x: Instruction) -> bool:
    literal = constant_behind(x)
    return literal is not None and not widen(values_of(literal)).any()


def _is_additive_scatter(x: Instruction) -> bool:
    is_plain = x.op is ops.scatter and not x.shape.is_tuple and all(y.shape.is_static for y in x.operands)
    return is_plain and single_op(x.regions[0]) is ops.add


def _added(trace: Trace, total: Value, term: Instruction) -> Value:
    updates = _updates_in(term) or []
    places = [_Places(trace, update) for update in updates]
    saved = [each.read(total) for each in places]
    if updates == [term] and term.op is ops.dynamic_update_slice:
        return places[0].write(total, ops.add(saved[0], trace.wrap(term.update)))
    for each, values in zip(places, saved):
        total = each.write(total, ops.broadcast(convert(0, values.dtype), dims=values.shape, dimensions=()))
    total = _made_in(trace, total, term)
    sums = [ops.add(values, each.read(total)) for each, values in zip(places, saved)]
    for each, values in zip(places, sums):
        total = each.write(total, values)
    return total


def _made_in(trace: Trace, cleared: Value, term: Instruction) -> Value:
    """The term's values, in a buffer that has zeros at its places."""
    if _is_zeros(term):
        return cleared
    inner = _made_in(trace, cleared, term.operands[0])
    if term.op is ops.add:
        return _added(trace, inner, term.operands[1])
    return term.op(inner, *map(trace.wrap, term.operands[1:]), **term.clone(()).attrs)


class _Places:
    """Those that an update writes. A scatter's window that is out of bounds reads as anything, and is not written."""

    def __init__(self, trace: Trace, x: Instruction) -> None:
        self._update = x
        self._sizes = x.update.shape.dims
        indices = x.operands[1:2] if x.op is ops.scatter else x.operands[2:]
        self._indices = list(map(trace.wrap, indices))

    def read(self, whole: Value) -> Value:
        if self._update.op is ops.dynamic_update_slice:
            return ops.dynamic_slice(whole, *self._indices, dynamic_slice_sizes=self._sizes)
        axes = IndexAxes.of(self._update.attrs)
        window = dict(zip(axes.spanned(whole.ndim), axes.window))
        return ops.gather(
            whole,
            *self._indices,
            offset_dims=axes.window,
            collapsed_slice_dims=axes.collapsed,
            start_index_map=axes.indexed,
            operand_batching_dims=axes.batching,
            start_indices_batching_dims=axes.index_batching,
            index_vector_dim=axes.vector,
            slice_sizes=tuple(self._sizes[window[axis]] if axis in window else 1 for axis in range(whole.ndim)),
        )

    def write(self, whole: Value, values: Value) -> Value:
        if self._update.op is ops.dynamic_update_slice:
            return ops.dynamic_update_slice(whole, values, *self._indices)
        overwrite = trace_region(lambda old, new: new, [Shape(whole.dtype, ())] * 2)
        return ops.scatter(whole, *self._indices, values, **{**self._update.attrs, "to_apply": overwrite})


def _without_negative_zeros(entry: Computation) -> set[Instruction]:
    """The values that never hold -0, in loops too.

    All that might be clean start so, and one that fails its test has its readers tested again. Each value fails at
    most once, so the time is linear however deep the loops nest.
    """
    values = [x for region in entry.array_regions() for x in region]
    sources = {x: _sources(x) for x in values if not x.shape.is_tuple and KIND[x.shape.dtype] == "f"}
    for loop in values:
        if loop.op is ops.while_ and has_plain_state(loop):
            body = loop.regions[1]
            for element in (*loop.users, *body.parameters[0].users):
                if element in sources:
                    slot = element.attrs["index"]
                    sources[element] = [loop.operands[0].operands[slot], body.root.operands[slot]]
    readers = collections.defaultdict(list)
    for x, found in sources.items():
        for source in found or ():
            readers[source].append(x)
    clean = {x for x, found in sources.items() if found is not None}
    pending = list(clean)
    while pending:
        x = pending.pop()
        enough = any if x.op is ops.add else all  # a sum is -0 only if both of its terms are
        if x in clean and not enough(source in clean for source in sources[x] or ()):
            clean.remove(x)
            pending += readers[x]
    return clean


def _sources(x: Instruction) -> Sequence[Instruction] | None:
    """The operands that a -0 in this value must come from. None if it may hold one anyway."""
    if x.op is ops.constant:
        literal = constant_behind(x)
        return () if literal is not None and not np.signbit(widen(values_of(literal))).any() else None
    if x.op in (ops.add, ops.dynamic_update_slice):
        return x.operands[:2]
    moves_one = x.has(Trait.MOVES) and len(x.operands) == 1
    return x.operands[:1] if moves_one or _is_additive_scatter(x) else None
