"""How far along each axis a value is needed, where that is known only at run time.

In `where(iota < n, exp(x), 0).sum()`, the sum may stop at n, since only zeros follow. So the selection is needed only
that far, and so are the exponential and x. Sizes that vary are compiled as such masks over arrays of a fixed capacity,
and this lets their loops stop at the true size. What lies past an extent is never written, and may hold anything.

Needs start from the results and flow backwards. Round a loop they start from nothing, and grow until they settle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import ops
from ...ir.core.graph import CALLS, Computation, Instruction
from ...ir.core.regions import single_op
from ...ir.core.traits import Trait
from ...ir.plan.tiling import is_plain_reduction
from ...ir.program.program import Program
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape, strides_of
from ...ir.types.tuples import element_leaves
from .masks import Masks, Prefix, has_masks

Need = tuple[Prefix | None, ...]  # for each axis; None if all of it is needed
Needs = list[Need | None]  # for each leaf; None if it is not needed at all

_PRODUCT_OVERSHOOT = 16  # a product reads whole vectors of the contracted axis
_WORTH_STOPPING = 1 << 12  # elements, if the program's sizes do not vary
_MOST_ROUNDS = 6
_BY_INDEX_MAP = (ops.pad, ops.concatenate, ops.reduce, ops.dot, ops.mapped_dot, ops.gather, ops.copy)


def find_extents(program: Program) -> dict[Instruction, Need]:
    """For each op that may stop early: along the array that it loops over, and for a dot then its contracted axes."""
    if program.target.abilities.stops_at is None or not (program.size_parameters or has_masks(program)):
        return {}
    analysis = _ExtentAnalysis(program, program.target.abilities.stops_at)
    parameters = program.entry.parameters
    needs: Needs = [_whole(leaf) for leaf in program.entry.root.shape.leaves()]
    for leaf, sizes in enumerate(program.result_sizes if len(parameters) == len(_leaves(parameters)) else ()):
        needs[leaf] = tuple([size and Prefix(parameters[size[0]], *size[1:]) for size in sizes])
    analysis.follow(program.entry, needs)
    return {x: need for x, need in analysis.found.items() if any(need)}


def _leaves(values: Sequence[Instruction]) -> list[Shape]:
    return [leaf for x in values for leaf in x.shape.leaves()]


def _whole(shape: Shape) -> Need:
    return (None,) * shape.rank


def _joined(first: Needs, second: Needs) -> Needs:
    def longer(a: Prefix | None, b: Prefix | None) -> Prefix | None:
        return max(a, b, key=lambda x: x.offset) if a and b and a[:2] == b[:2] else None

    return [b if a is None else a if b is None else tuple(map(longer, a, b)) for a, b in zip(first, second)]


class _ExtentAnalysis:
    def __init__(self, program: Program, stops_at: Callable[[Instruction, int], bool]) -> None:
        self.found: dict[Instruction, Need] = {}
        self._masks = Masks(program)
        self._stops_at = stops_at
        self._least_size = 0 if program.size_parameters else _WORTH_STOPPING
        self._states: dict[Instruction, Needs] = {}  # by loop, as far as they have grown

    def follow(self, computation: Computation, of_root: Needs, fusion: Instruction | None = None) -> list[Needs]:
        """Gives those of its parameters."""
        needs = {computation.root: of_root}
        for x in reversed(computation):
            own = needs.setdefault(x, [None] * len(x.shape.leaves()))
            for operand, need in zip(x.operands, self._of_operands(x, own, fusion or x)):
                needs[operand] = _joined(needs[operand], need) if operand in needs else need
        return [needs[x] for x in computation.parameters]

    def _of_operands(self, x: Instruction, own: Needs, step: Instruction) -> Sequence[Needs]:
        op = x.op
        if op is ops.get_tuple_element:
            needs: Needs = [None] * len(x.operands[0].shape.leaves())
            needs[element_leaves(x.operands[0].shape, x.attrs["index"])] = own
            return [needs]
        if op is ops.tuple_:
            return [own[element_leaves(x.shape, index)] for index in range(len(x.operands))]
        if op is ops.opt_barrier:
            return [own]
        if op is ops.fusion:
            return self.follow(x.regions[0], own, x)
        if op is ops.while_:
            return [self._round_a_loop(x, own)]
        if op is ops.conditional:
            return [[()], *(self.follow(branch, own)[0] for branch in x.regions)]
        if not x.has_effects and all(need is None for need in own):
            return [[None] * len(y.shape.leaves()) for y in x.operands]
        if x.shape.is_tuple or any(y.shape.is_tuple for y in x.operands) or x.has(CALLS) or own[0] is None:
            return [[_whole(leaf) for leaf in y.shape.leaves()] for y in x.operands]
        return [[need] for need in self._of_op(x, self._usable(own[0], x, step), step)]

    def _round_a_loop(self, loop: Instruction, after: Needs) -> Needs:
        condition, body = loop.regions
        state: Needs = _joined(after, self._states.get(loop, after))
        for turn in range(_MOST_ROUNDS + 1):
            if turn == _MOST_ROUNDS:
                state = [_whole(leaf) for leaf in loop.shape.leaves()]
            (tested,), (read,) = self.follow(condition, [()]), self.follow(body, state)
            grown: Needs = [need and self._usable(need, loop, loop) for need in _joined(_joined(state, tested), read)]
            if grown == state:
                break
            state = grown
        self._states[loop] = state
        return state

    def _usable(self, need: Need, x: Instruction, step: Instruction) -> Need:
        """Without the extents that are not yet known when this step runs, or that would not pay."""
        is_large = max(leaf.size for leaf in _leaves([x, *x.operands])) >= self._least_size
        return tuple(
            [prefix if prefix and is_large and self._masks.is_known(prefix, step) else None for prefix in need]
        )

    def _of_op(self, x: Instruction, need: Need, step: Instruction) -> list[Need]:
        op = x.op
        self.found[x] = need
        if op is ops.bitcast:
            return [_across_bitcast(x, need)]
        if op is ops.dynamic_update_slice:
            pairs = zip(need, x.update.shape.dims, x.shape.dims)
            self.found[x] = update = tuple([prefix if size == whole else None for prefix, size, whole in pairs])
            return [need, update, *[()] * x.shape.rank]
        if not (op.elementwise or x.has(Trait.VIEW) or op in _BY_INDEX_MAP):
            self.found[x] = ()
            return [_whole(y.shape) for y in x.operands]
        needs = [list(_by_index_map(x, slot, need)) for slot in range(len(x.operands))]
        if op is ops.select:
            for axis, prefix in self._masks.prefixes(x.operands[0]).items() if x.operands[0].shape.dims else ():
                needs[1][axis] = self._usable((prefix,), x, step)[0] or needs[1][axis]
        elif op is ops.reduce:
            for axis in x.attrs["dimensions"] if is_plain_reduction(x) else ():
                prefix = self._masks.neutral_from(x.operands[0], axis, single_op(x.regions[0]), x.operands[1])
                needs[0][axis] = self._usable((prefix,), x, step)[0]
            self.found[x] = tuple(needs[0])
        elif op is ops.dot:
            for position, axes in enumerate(zip(x.attrs["lhs_contracting_dims"], x.attrs["rhs_contracting_dims"])):
                left, right = (self._masks.neutral_from(y, axis, ops.add) for y, axis in zip(x.operands, axes))
                (prefix,) = self._usable((left if left == right and self._stops_at(x, position) else None,), x, step)
                self.found[x] += (prefix,)
                for own, axis in zip(needs, axes):
                    own[axis] = prefix and prefix._replace(offset=prefix.offset + _PRODUCT_OVERSHOOT)
        return list(map(tuple, needs))


def _by_index_map(x: Instruction, slot: int, need: Need) -> Need:
    index_map = x.index_maps()[slot]
    needs = []
    for at, (axis, step, start) in enumerate(zip(index_map.along, index_map.steps, index_map.starts)):
        prefix = None if axis is None else need[axis]
        if x.op is ops.dynamic_slice and x.operands[slot].shape.dims[at] == x.shape.dims[at]:
            start = 0
        if prefix is None or step is None or start is None or step < 1:
            needs.append(None)
        else:
            needs.append(Prefix(prefix.size, prefix.factor * step, (prefix.offset - 1) * step + start + 1))
    return tuple(needs)


def _across_bitcast(x: Instruction, need: Need) -> Need:
    """Two axes that span the same stretch of memory share their major part."""
    source = x.operands[0].shape
    if source.dtype != x.shape.dtype:
        return _whole(source)
    spans = {
        size * stride: (stride, prefix)
        for size, stride, prefix in zip(x.shape.dims, strides_of(x.shape), need)
        if size > 1
    }
    needs = []
    for size, stride in zip(source.dims, strides_of(source)):
        theirs, prefix = spans.get(size * stride, (0, None)) if size > 1 else (0, None)
        is_even = prefix and prefix.factor * theirs % stride == 0
        needs.append(
            Prefix(prefix.size, prefix.factor * theirs // stride, ceil_div(prefix.offset * theirs, stride))
            if prefix and is_even
            else None
        )
    return tuple(needs)
