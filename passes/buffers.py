"""Buffer planning: give each value memory for as long as it is live, and let values follow each other in place.

Loops and branches are laid out on one timeline. Each value starts with a buffer of its own; buffers merge wherever that
saves a move or a write to fresh memory and their lives allow it; those that are left share one arena.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..ir import ops
from ..ir.buffers import Buffer, Kind, Move
from ..ir.graph import CONTROL_FLOW, Computation, Instruction, leaves_in, walk
from ..ir.memory import aligned_size, require_fits
from ..ir.module import Module
from ..ir.regions import arg_reduction
from ..ir.shape import Shape, physical_order, strides_of
from ..ir.tiling import Kernel, Tiling, is_view
from ..ir.tuples import element_leaves

Pair = tuple[Buffer, Buffer]


def plan_buffers(module: Module) -> bool:
    """Writes the plan beside the graph, which stays as it is."""
    if all(x.shape.is_static for x in walk(module._entry, CONTROL_FLOW)):
        _Planner(module).plan()
    return False


def contiguous_offset(x: Instruction) -> int | None:
    """Where in its operand's bytes a slice starts, if it is one stretch of them."""
    if x.op is not ops.slice_ or not x.shape.size or x.shape.dtype.hasobject:
        return None
    steps = strides_of(x.operands[0].shape)
    if any(strides_of(x.shape)[axis] != steps[axis] * x.attrs["strides"][axis] for axis in physical_order(x.shape)):
        return None
    return sum(start * step for start, step in zip(x.attrs["starts"], steps)) * x.shape.dtype.itemsize


def _only_counts_for_argmax(iota: Instruction) -> bool:
    return not iota.is_root and iota.shape.size > 0 and all(at == 1 and arg_reduction(user) for user, at in iota.uses)


def _whole(buffer: Buffer) -> Buffer:
    return buffer.whole or buffer


class _Planner:
    def __init__(self, module: Module) -> None:
        self.module, self.time = module, 0
        self.buffers: list[Buffer] = []
        self.in_place: dict[Pair, None] = {}  # (read, written): one step may do both in the same memory
        self.updates: list[Pair] = []  # to merge these saves the most
        self.moves: list[Pair] = []
        self.merged: dict[Buffer, Buffer] = {}
        self.spans: dict[Buffer, list[tuple[int, int, int]]] = {}  # (first step, last step, index in `buffers`)
        self.same: list[Pair] = []  # a loop's state before and after, a result in each branch: one buffer by force

    def plan(self) -> None:
        module, entry = self.module, self.module._entry
        arguments = [self._new(leaf, "argument", index) for index, leaf in enumerate(leaves_in(entry.parameters))]
        remaining = iter(arguments)
        self._walk(entry, [[next(remaining) for _ in parameter.shape.leaves()] for parameter in entry.parameters])
        self.time += 1
        results = [self._new(leaf, "result", index) for index, leaf in enumerate(module.result_shape.leaves())]
        entry.moves_out = self._move(entry.root.buffers, results, module.result_shape)
        self._merge_all([arguments[index] for index in sorted(module._donated)], results)
        module._result_buffers = tuple(map(self._find, results))
        module._arena_bytes = _pack([x for x in self.buffers if x.kind == "arena" and x not in self.merged])
        require_fits(module._arena_bytes + module.result_shape.nbytes, "the program")
        for buffer in self.buffers:
            buffer.whole = buffer.whole and self._find(buffer.whole)
        for computation in entry.programs():
            for instruction in computation:
                instruction.buffers = tuple(map(self._find, instruction.buffers))
            computation.moves_in = list(self._needed(computation.moves_in))
            computation.moves_out = list(self._needed(computation.moves_out))

    # Laying out the timeline.

    def _new(self, shape: Shape, kind: Kind = "arena", index: int = 0) -> Buffer:
        kind = "own" if kind == "arena" and shape.dtype.hasobject else kind
        self.buffers.append(Buffer(kind, shape, index, live=(self.time, self.time)))
        return self.buffers[-1]

    def _use(self, buffers: Sequence[Buffer]) -> None:
        for buffer in map(_whole, buffers):
            buffer.live = buffer.live[0], self.time

    def _move(self, sources: Sequence[Buffer], targets: Sequence[Buffer], shape: Shape) -> list[Move]:
        self._use(sources)
        moves = [move for move in map(Move, sources, targets, shape.leaves()) if move.source is not move.target]
        self.moves += [move[:2] for move in moves]
        self.in_place.update(dict.fromkeys(move[:2] for move in moves))
        return moves

    def _walk(self, computation: Computation, arguments: Sequence[Sequence[Buffer]]) -> None:
        computation.moves_in = computation.moves_out = ()
        for x in computation:
            op, operands = x.op, x.operands
            if op is ops.parameter:
                x.buffers = tuple(arguments[x.attrs["number"]])
            elif op is ops.get_tuple_element:
                x.buffers = operands[0].buffers[element_leaves(operands[0].shape, x.attrs["index"])]
            elif op in (ops.tuple_, ops.opt_barrier) or (
                op is ops.bitcast and x.shape.dtype == operands[0].shape.dtype
            ):
                x.buffers = tuple(buffer for operand in operands for buffer in operand.buffers)
            elif op is ops.constant:
                x.buffers = (self._new(x.shape, "constant"),)
            elif op is ops.iota and _only_counts_for_argmax(x):
                x.buffers = (self._new(x.shape, "none"),)
            elif (offset := contiguous_offset(x)) is not None:
                (source,) = operands[0].buffers
                part = self._new(x.shape, "part", offset + (source.index if source.whole else 0))
                part.whole, x.buffers = _whole(source), (part,)
            elif op is ops.while_:
                self._loop(x)
            elif op is ops.conditional:
                self._branches(x)
            else:
                self._step(x)

    def _step(self, x: Instruction) -> None:
        self.time += 1
        for operand in x.operands:
            self._use(operand.buffers)
        x.buffers = tuple(self._new(leaf, "own" if x.op.name == "infeed" else "arena") for leaf in x.shape.leaves())
        for operand, output, is_update in _overwritable(x):
            (source,) = operand.buffers
            if sum(_whole(buffer) is source for other in x.operands for buffer in other.buffers) == (
                1 if is_update else x.operands.count(operand)
            ):
                self.in_place[source, x.buffers[output]] = None
                self.updates += [(source, x.buffers[output])] * is_update

    def _loop(self, loop: Instruction) -> None:
        condition, body = loop.regions
        initial, leaves = loop.operands[0].buffers, loop.shape.leaves()
        fixed = _unchanged_leaves(body)
        self.time += 1
        state = [old if at in fixed else self._new(leaf) for at, (old, leaf) in enumerate(zip(initial, leaves))]
        entering = self._move(initial, state, loop.shape)
        self._walk(condition, [state])
        self.time += 1
        self._use(condition.root.buffers)
        self._use(state)  # the loop may end here
        self._walk(body, [state])
        self.time += 1
        # A value that comes straight from another part of the state waits aside while that part is overwritten.
        sources, aside, changing = list(body.root.buffers), [], set(state) - set(initial)
        for at, source in enumerate(sources):
            if source is not state[at] and _whole(source) in changing:
                self._use([source])
                sources[at] = self._new(leaves[at])
                aside.append(Move(source, sources[at], leaves[at]))
        self.time += 1
        final = [old if at in fixed else self._new(leaf) for at, (old, leaf) in enumerate(zip(state, leaves))]
        body.moves_in, body.moves_out = entering, aside + self._move(sources, final, loop.shape)
        self.same += [(old, new) for old, new in zip(state, final) if old is not new]
        self._use([state[at] for at in fixed])
        loop.buffers = tuple(final)

    def _branches(self, x: Instruction) -> None:
        self.time += 1
        self._use(x.operands[0].buffers)
        ends = []
        for branch, operand in zip(x.regions, x.operands[1:]):
            self._walk(branch, [operand.buffers])
            self.time += 1
            x.buffers = tuple(map(self._new, x.shape.leaves()))
            branch.moves_out = self._move(branch.root.buffers, x.buffers, x.shape)
            ends.append(x.buffers)
        self.same += [pair for end in ends[:-1] for pair in zip(end, x.buffers)]

    # Merging.

    def _find(self, buffer: Buffer) -> Buffer:
        while buffer in self.merged:
            buffer = self.merged[buffer]
        return buffer

    def _merge_all(self, donated: list[Buffer], results: list[Buffer]) -> None:
        self.numbers = {buffer: number for number, buffer in enumerate(self.buffers)}
        for a, b in self.same:
            self._unite(self._find(a), self._find(b))
        for a, b in [*self.updates, *self.moves]:
            self._merge(a, b)
        self._donate(donated, results)
        for a, b in self.in_place:
            if b.shape.size > 1:
                self._merge(a, b)

    def _donate(self, donated: list[Buffer], results: list[Buffer]) -> None:
        """Each argument, as it dies, goes to the next result of its shape to be born."""
        waiting: defaultdict[Shape, list[tuple[int, int]]] = defaultdict(list)
        for birth, at in sorted((self._spans(self._find(x))[0][0], at) for at, x in enumerate(results) if donated):
            waiting[results[at].shape].append((birth, at))
        for argument in sorted(donated, key=lambda x: x.live[1]):
            alike = [] if argument.shape.dtype.hasobject else waiting[argument.shape]
            for place in range(bisect.bisect_left(alike, (argument.live[1], 0)), len(alike)):
                if self._may_share(argument, owner := self._find(results[alike[place][1]])):
                    self._unite(owner, argument).donor = argument.index
                    del alike[place]
                    break

    def _merge(self, a: Buffer, b: Buffer) -> None:
        a, b = self._find(a), self._find(b)
        if (
            a is not b
            and sorted((a.kind, b.kind)) in (["arena", "arena"], ["arena", "result"])
            and self._may_share(a, b)
        ):
            self._unite(a, b)

    def _spans(self, buffer: Buffer) -> list[tuple[int, int, int]]:
        if buffer not in self.spans:
            self.spans[buffer] = [(*buffer.live, self.numbers[buffer])]
        return self.spans[buffer]

    def _may_share(self, a: Buffer, b: Buffer) -> bool:
        few, many = sorted((self._spans(a), self._spans(b)), key=len)
        for span in few:
            at = bisect.bisect(many, span)
            for early, late in (
                *((x, span) for x in many[max(at - 1, 0) : at]),
                *((span, x) for x in many[at : at + 1]),
            ):
                touching = early[1] == late[0] and (self.buffers[early[2]], self.buffers[late[2]]) in self.in_place
                if early[1] >= late[0] and not touching:
                    return False
        return True

    def _unite(self, a: Buffer, b: Buffer) -> Buffer:
        few, many = sorted((self._spans(a), self._spans(b)), key=len)
        for span in few:
            bisect.insort(many, span)
        keep, drop = (a, b) if a.kind == "result" or (b.kind != "result" and many is self.spans[a]) else (b, a)
        self.merged[drop], self.spans[keep] = keep, many
        keep.live = min(a.live[0], b.live[0]), max(a.live[1], b.live[1])
        return keep

    def _needed(self, moves: Sequence[Move]) -> Iterator[Move]:
        for source, target, shape in moves:
            if self._find(source) is not self._find(target):
                yield Move(self._find(source), self._find(target), shape)


def _unchanged_leaves(body: Computation) -> set[int]:
    """The leaves of a loop's state that its body only hands on."""
    origins: dict[Instruction, Sequence[int | None]] = {}
    for x in body:
        if x.op is ops.parameter:
            origins[x] = range(len(x.shape.leaves()))
        elif x.op is ops.get_tuple_element:
            origins[x] = origins[x.operands[0]][element_leaves(x.operands[0].shape, x.attrs["index"])]
        elif x.op in (ops.tuple_, ops.opt_barrier):
            origins[x] = [origin for operand in x.operands for origin in origins[operand]]
        elif x.op is ops.while_:
            inner = _unchanged_leaves(x.regions[1])
            origins[x] = [origin if at in inner else None for at, origin in enumerate(origins[x.operands[0]])]
        else:
            origins[x] = [None] * len(x.shape.leaves())
    return {at for at, origin in enumerate(origins[body.root]) if origin == at}


def _overwritable(x: Instruction) -> Iterator[tuple[Instruction, int, bool]]:
    """Each operand that an output may be written over, that output's number, and whether it is an update of it."""
    ours = x.op is ops.fusion and x.regions[0].tiling is not None  # one that came from text has none
    if not (ours or x.op.elementwise or x.op.name in ("dynamic-update-slice", "scatter")):
        return
    members, inputs, outputs, tiling = Kernel.of(x)
    last = outputs[-1]
    if last.op.name in ("dynamic-update-slice", "scatter"):
        base = last.operands[0]
        if base in inputs and base.shape == x.shape and (x is last or len(base.uses) == 1):
            yield inputs[base], 0, True
        return
    # Each element must be read before it is written, and never after.
    computed = {member: at for at, member in enumerate(members) if not is_view(member)}
    one_loop = all(
        _in_step(member, last) if member in computed else computed.keys().isdisjoint(member.operands)
        for member in members
    )
    for inner, operand in inputs.items():
        readers = [x] if x is last else inner.users
        if one_loop and all(reader in computed for reader in readers):
            done = max(map(computed.__getitem__, readers))
            for number, output in enumerate(outputs):
                if output.shape == inner.shape and computed.get(output, -1) >= done:
                    yield operand, number, False
        elif len(outputs) == 1 and x is not last and inner.shape == last.shape and _read_by_rows(inner, last, tiling):
            yield operand, 0, False


def _in_step(member: Instruction, output: Instruction) -> bool:
    return member.op.elementwise and member.shape.dims == output.shape.dims


def _read_by_rows(source: Instruction, output: Instruction, tiling: Tiling) -> bool:
    """Whether an element reaches other positions of the output only by reductions inside its tile, as in softmax."""
    reached, seen = [source], set()
    for value in reached:
        for user in set(value.users) - seen:
            along = user.op is ops.reduce or _in_step(user, output)
            if not along or user not in tiling.axes or tiling.axes[user] != tiling.axes.get(output):
                return False
            seen.add(user)
            reached += [user] * (user.op is not ops.reduce)
    return _in_step(output, output)


def _pack(buffers: list[Buffer]) -> int:
    """Give each buffer an offset: the smallest hole that holds it when its life starts. Gives the arena's size."""
    events = [(buffer.live[end], end, -buffer.nbytes, at) for at, buffer in enumerate(buffers) for end in (0, 1)]
    holes: list[tuple[int, int]] = []  # (size, start), sorted
    by_start: dict[int, int] = {}
    by_end: dict[int, int] = {}
    top = 0

    def take(start: int) -> int:
        size = by_start.pop(start)
        del by_end[start + size], holes[bisect.bisect_left(holes, (size, start))]
        return size

    def give(start: int, size: int) -> None:
        if size:
            by_start[start], by_end[start + size] = size, start
            bisect.insort(holes, (size, start))

    for _, ends, negative, at in sorted(events):
        buffer, size = buffers[at], aligned_size(-negative)
        if not size:
            buffer.index = 0
        elif ends:
            start, end = by_end.get(buffer.index, buffer.index), buffer.index + size
            if start != buffer.index:
                take(start)
            give(start, end + (take(end) if end in by_start else 0) - start)
        elif (best := bisect.bisect_left(holes, (size, 0))) < len(holes):
            buffer.index = holes[best][1]
            give(buffer.index + size, take(buffer.index) - size)
        else:
            buffer.index = by_end.get(top, top)
            if buffer.index != top:
                take(buffer.index)
            top = buffer.index + size
    return top
