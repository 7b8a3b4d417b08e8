"""A `where` round an update moves inside it, so that only the updated part is chosen, and not the whole buffer."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.ops.indexing import IndexAxes
from ...ir.program.trace import Value, trace_before
from ...ir.types.convert import convert
from ...ir.types.dtypes import KIND, S64

_SMALLER = 4  # how many times smaller than the buffer an update must be
_MOST_UPDATES = 16  # in a chain that the rule looks through


def select_inside_update(x: Instruction) -> Instruction | None:
    """select(p, update(a, u), a) -> update(a, select(p, u, a's part)), also through chains of updates on both sides"""
    pred, on_true, on_false = x.operands
    if not x.shape.is_static or not (on_true.has(Trait.UPDATES) or on_false.has(Trait.UPDATES)):
        return None
    chains = [_updates_behind(side, pred) for side in (on_true, on_false)]
    bases = [chain[0].operands[0] if chain else side for chain, side in zip(chains, (on_true, on_false))]
    if bases[0] is not bases[1] or on_true is on_false:
        return None
    with trace_before(x) as trace:
        result = trace.wrap(bases[0])
        for chain, wanted in zip(chains, (True, False)):
            for update in chain:
                operands = [trace.wrap(operand) for operand in update.operands[1:]]
                guard = _guarded_scatter if update.op is ops.scatter else _guarded_slice
                result = guard(update, trace.wrap(pred), wanted, result, *operands)
        return trace.lift(result)


def _updates_behind(x: Instruction, pred: Instruction) -> list[Instruction]:
    """The small updates that lead to `x` and that nothing else sees, first to last."""
    chain: list[Instruction] = []
    while x.has(Trait.UPDATES) and len(x.uses) == 1 and not x.is_root and len(chain) < _MOST_UPDATES:
        if not all(y.shape.is_static for y in x.operands) or not 0 < x.update.shape.size * _SMALLER <= x.shape.size:
            break
        if x.op is ops.scatter and not _has_one_answer_for_a_window(x, pred):
            break
        chain.append(x)
        x = x.operands[0]
    return chain[::-1]


def _has_one_answer_for_a_window(scatter: Instruction, pred: Instruction) -> bool:
    axes = IndexAxes.of(scatter.attrs)
    sizes = scatter.update.shape.dims
    spanned = {axis for axis, at in zip(axes.spanned(scatter.shape.rank), axes.window) if sizes[at] > 1}
    varies_along = pred.index_maps()[0].along if pred.op is ops.broadcast else range(pred.shape.rank)
    return bool(axes.indexed) and spanned.isdisjoint(varies_along)


def _guarded_slice(x: Instruction, pred: Value, wanted: bool, base: Value, update: Value, *starts: Value) -> Value:
    def part(whole: Value) -> Value:
        return ops.dynamic_slice(whole, *starts, dynamic_slice_sizes=update.shape)

    sides = (update, part(base)) if wanted else (part(base), update)
    return ops.dynamic_update_slice(base, ops.select(part(pred) if pred.ndim else pred, *sides), *starts)


def _guarded_scatter(x: Instruction, pred: Value, wanted: bool, base: Value, indices: Value, updates: Value) -> Value:
    """A window that is not wanted is sent out of bounds, where it is dropped."""
    axes = IndexAxes.of(x.attrs)
    if pred.ndim:
        at_corners = ops.gather(
            pred,
            indices,
            offset_dims=(),
            collapsed_slice_dims=tuple(axis for axis in range(base.ndim) if axis not in axes.batching),
            start_index_map=axes.indexed,
            operand_batching_dims=axes.batching,
            start_indices_batching_dims=axes.index_batching,
            index_vector_dim=axes.vector,
            slice_sizes=(1,) * base.ndim,
        )
        pred = ops.broadcast(at_corners, dims=indices.shape, dimensions=tuple(axes.listing(indices.ndim)))
    if KIND[indices.dtype] == "u":
        indices = ops.convert(indices, dtype=S64)
    nowhere = ops.broadcast(convert(-1, indices.dtype), dims=indices.shape, dimensions=())
    indices = ops.select(pred, *((indices, nowhere) if wanted else (nowhere, indices)))
    return ops.scatter(base, indices, updates, **{**x.attrs, "to_apply": x.attrs["to_apply"].clone()})
