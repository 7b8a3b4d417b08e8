"""A short axis of a large array becomes several arrays: three coordinates, say, in place of vectors of three.

    d = x[None] - x[:, None]                 dx, dy, dz = ...
    (d / (d * d).sum(2)[..., None]).sum(1)   r = dx * dx + dy * dy + dz * dz;  stack((dx / r).sum(1), ...)

Sums, slices and stacks along that axis then turn into elementwise ops, or into nothing. What is left fits one loop
nest, which keeps it all in registers and runs its vectors along a long axis.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.regions import single_op
from ...ir.plan.tiling import is_plain_reduction
from ...ir.program.program import Program
from ...ir.program.trace import emit_before
from ...ir.types.dtypes import KIND, working_type
from ...ir.types.shape import Shape
from ..cleanup.loop_state import has_plain_state

_SHORT = 4
_SHORT_IN_PAIRS = 16  # where each vector meets many others, and so is worth transposing
_LARGE = 1 << 14  # elements
_MOST_OPS = 96  # after splitting, which one fusion can still take
_REREAD = 16  # how often an element is read, for a dense copy to pay

Coordinates = Sequence[Instruction]
ShortAxes = dict[Instruction, int]


def split_short_axes(program: Program) -> bool:
    changed = _split_within(program.entry, None)
    for x in [x for region in program.entry.array_regions() for x in region]:
        for region in x.regions if x.op in (ops.while_, ops.conditional) else ():
            is_body = x.op is ops.while_ and region is x.regions[1] and has_plain_state(x)
            changed |= _split_within(region, x if is_body else None)
    return changed


def _split_within(computation: Computation, loop: Instruction | None) -> bool:
    seen: set[tuple[Instruction, int]] = set()
    changed = False
    for seed, axis in list(_seeds(computation)):
        if (seed, axis) not in seen and seed.parent:
            members = _connected(seed, axis)
            seen.update(members.items())
            if _pays(members, loop):
                _split({x: members[x] for x in computation if x in members}, loop)
                changed = True
    return changed


def _seeds(computation: Computation) -> Iterator[tuple[Instruction, int]]:
    """What is stacked, or reduced, along a short axis."""
    for x in computation:
        if x.op is ops.concatenate or (x.op is ops.reduce and len(x.attrs["dimensions"]) == 1):
            value = x if x.op is ops.concatenate else x.operands[0]
            axis = x.attrs["dimension"] if x.op is ops.concatenate else x.attrs["dimensions"][0]
            shape = value.shape
            longest = _SHORT if x.op is ops.concatenate else _SHORT_IN_PAIRS
            if (
                shape.is_static
                and shape.size >= _LARGE
                and 1 < shape.dims[axis] <= longest
                and KIND[shape.dtype] != "o"
            ):
                yield value, axis


def _connected(seed: Instruction, short: int) -> ShortAxes:
    """The elementwise ops and transposes that share values of this size, and those values."""
    found = {seed: short}
    pending = [seed]
    while pending and len(found) <= _MOST_OPS:
        x = pending.pop()
        axis = found[x]
        readers = [] if _is_splat(x) else filter(_follows_operands, x.users)
        near = [(y, y.attrs["dimensions"].index(axis) if y.op is ops.transpose else axis) for y in readers]
        if _follows_operands(x):
            near += [
                (y, x.attrs["dimensions"][axis] if x.op is ops.transpose else axis) for y in x.operands if y.shape.dims
            ]
        for y, own in near:
            pending += [] if y in found else [y]
            if found.setdefault(y, own) != own:
                return {}
    return {} if pending else found


def _follows_operands(x: Instruction) -> bool:
    return x.op.elementwise or x.op is ops.transpose


def _computed(members: ShortAxes) -> ShortAxes:
    """Those that are gone afterwards."""
    return {x: axis for x, axis in members.items() if _follows_operands(x) or _is_stack(x, axis)}


def _is_splat(x: Instruction) -> bool:
    return x.op is ops.broadcast and x.operands[0].shape.size == 1


def _is_stack(x: Instruction, axis: int) -> bool:
    return x.op is ops.concatenate and x.attrs["dimension"] == axis


def _takes_parts(x: Instruction, axis: int) -> bool:
    if x.op is ops.slice_:
        return x.shape.dims[axis] == 1
    if x.op is not ops.reduce or not is_plain_reduction(x):
        return False
    adds_in_its_type = working_type(x.shape.dtype) == x.shape.dtype
    return axis not in x.attrs["dimensions"] or (x.attrs["dimensions"] == (axis,) and adds_in_its_type)


def _pays(members: ShortAxes, loop: Instruction | None) -> bool:
    """If nothing has to be stacked again, and it saves a stack or a second pass over the members."""
    computed = _computed(members)
    if not computed or sum(x.shape.dims[axis] for x, axis in computed.items()) > _MOST_OPS:
        return False
    readers = [
        (y, axis) for x, axis in computed.items() for y in x.users if y not in computed and not (loop and y.is_root)
    ]
    saves = any(_saves_when_split(x, axis) for x, axis in members.items())
    return saves and all(_takes_parts(y, axis) for y, axis in readers) and not any(x.is_root for x in computed)


def _saves_when_split(x: Instruction, axis: int) -> bool:
    if x.shape.dims[axis] > _SHORT:
        return _rereads(x, axis) and x.attrs["dimensions"][-1] == axis
    return _is_stack(x, axis) or (x.op is ops.broadcast and not _is_splat(x))


def _rereads(x: Instruction, axis: int) -> bool:
    """Whether it repeats many vectors, and each of them many times."""
    if x.op is not ops.broadcast or axis not in x.attrs["dimensions"]:
        return False
    return x.shape.dims[axis] < x.operands[0].shape.size <= x.shape.size // _REREAD


def _without(values: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*values[:axis], *values[axis + 1 :])


def _renumbered(axes: Sequence[int], dropped: int) -> tuple[int, ...]:
    return tuple(axis - (axis > dropped) for axis in axes if axis != dropped)


def _sliced(x: Instruction, axis: int, before: Instruction) -> list[Instruction]:
    dims = x.shape.dims
    parts = []
    for at in range(dims[axis]):
        starts = tuple(at * (other == axis) for other in range(len(dims)))
        limits = (*dims[:axis], at + 1, *dims[axis + 1 :])
        part = emit_before(before, ops.slice_, x, starts=starts, limits=limits, strides=(1,) * len(dims))
        parts.append(emit_before(before, ops.reshape, part, dims=_without(dims, axis)))
    return parts


def _dense_parts(x: Instruction, axis: int, before: Instruction) -> list[Instruction]:
    """From one transposed copy. It is flat, so that no choice of layouts can undo it."""
    others = _without(range(x.shape.rank), axis)
    turned = emit_before(before, ops.transpose, x, dimensions=(axis, *others))
    flat = emit_before(before, ops.opt_barrier, emit_before(before, ops.reshape, turned, dims=(x.shape.size,)))
    size = x.shape.size // x.shape.dims[axis]
    starts = range(0, x.shape.size, size)
    parts = (emit_before(before, ops.slice_, flat, starts=(at,), limits=(at + size,), strides=(1,)) for at in starts)
    return [emit_before(before, ops.reshape, part, dims=_without(x.shape.dims, axis)) for part in parts]


def _stacked(parts: Coordinates, axis: int, before: Instruction) -> Instruction:
    dims = parts[0].shape.dims
    parts = [emit_before(before, ops.reshape, x, dims=(*dims[:axis], 1, *dims[axis:])) for x in parts]
    return emit_before(before, ops.concatenate, *parts, dimension=axis)


def _split(members: ShortAxes, loop: Instruction | None) -> None:
    carried = loop.regions[1].root.operands if loop else []
    slots = {slot: members[x] for slot, x in enumerate(carried) if x in _computed(members)}
    if loop and slots:
        _split_state(loop, slots)
    parts: dict[Instruction, Coordinates] = {}
    for x, axis in members.items():
        parts[x] = _parts_of(x, axis, parts)
    if loop and slots:
        root = loop.regions[1].root
        for slot in slots:
            first, *rest = parts[root.operands[slot]]
            root.set_operands([*root.operands[:slot], first, *root.operands[slot + 1 :], *rest])
        root.shape = loop.shape
    for x, axis in _computed(members).items():
        for reader in [y for y in x.users if _takes_parts(y, axis)]:
            reader.replace_with(_from_parts(reader, axis, parts[x]))
            reader.erase()
    for x in reversed(members):
        for y in (x, *parts[x]):
            y.erase_if_dead()


def _parts_of(x: Instruction, axis: int, known: Mapping[Instruction, Coordinates]) -> Coordinates:
    count = x.shape.dims[axis]
    if x.op is ops.transpose:
        order = _renumbered(x.attrs["dimensions"], x.attrs["dimensions"][axis])
        return [emit_before(x, ops.transpose, y, dimensions=order) for y in known[x.operands[0]]]
    if x.op.elementwise:
        operands = [known.get(y, [y] * count) for y in x.operands]
        return [emit_before(x, x.op, *each, **x.attrs) for each in zip(*operands)]
    if _is_stack(x, axis):
        return [part for y in x.operands for part in _sliced(y, axis, x)]
    if x.op is not ops.broadcast or 1 in x.operands[0].shape.dims:
        return _sliced(x, axis, next(y for y in _after(x) if y.op is not ops.parameter))
    source = x.operands[0]
    targets = x.attrs["dimensions"]
    parts_of = _dense_parts if _rereads(x, axis) else _sliced
    sources = parts_of(source, targets.index(axis), x) if axis in targets else [source] * count
    attrs = {"dims": _without(x.shape.dims, axis), "dimensions": _renumbered(targets, axis)}
    return [emit_before(x, ops.broadcast, y, **attrs) for y in sources]


def _after(x: Instruction) -> Iterator[Instruction]:
    while True:
        yield (x := x.next)


def _from_parts(x: Instruction, axis: int, parts: Coordinates) -> Instruction:
    """A slice or a reduction, from the parts of its operand."""
    if x.op is ops.slice_:
        bounds = {name: _without(values, axis) for name, values in x.attrs.items()}
        part = emit_before(x, ops.slice_, parts[x.attrs["starts"][axis]], **bounds)
        return emit_before(x, ops.reshape, part, dims=x.shape.dims)
    first = x.operands[1]
    reduced = x.attrs["dimensions"]
    if axis in reduced:
        op = single_op(x.regions[0])
        assert op is not None
        start = emit_before(x, ops.broadcast, first, dims=x.shape.dims, dimensions=())
        return functools.reduce(functools.partial(emit_before, x, op), parts, start)
    axes = _renumbered(reduced, axis)
    sums = [emit_before(x, ops.reduce, y, first, dimensions=axes, to_apply=x.regions[0].clone()) for y in parts]
    return _stacked(sums, axis - sum(other < axis for other in reduced), x)


def _split_state(loop: Instruction, axes: Mapping[int, int]) -> None:
    """Each of these slots keeps its first part, and the others go to the end. Whoever reads it gets them stacked."""
    old = loop.operands[0]
    initial = list(old.operands)
    places = {}
    for slot, axis in axes.items():
        initial[slot], *rest = _sliced(initial[slot], axis, loop)
        places[slot] = [slot, *range(len(initial), len(initial) + len(rest))]
        initial += rest
    loop.set_operand(0, emit_before(loop, ops.tuple_, *initial))
    old.erase_if_dead()
    for whole in (loop, *(region.parameters[0] for region in loop.regions)):
        whole.shape = Shape.tuple_of(x.shape.without_layout() for x in initial)
        for element in [x for x in whole.users if x.attrs["index"] in places]:
            slot = element.attrs["index"]
            parts = [emit_before(element, ops.get_tuple_element, whole, index=at) for at in places[slot]]
            stack = _stacked(parts, axes[slot], element)
            element.op, element.attrs = stack.op, stack.attrs  # so that it stays the member that it was
            element.set_operands(stack.operands)
            stack.erase()
