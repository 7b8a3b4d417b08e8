"""The timeline: a buffer for each value, the steps that need it, and the moves round loops and out of branches."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, leaves_in, walk
from ...ir.core.regions import arg_reduction
from ...ir.module import Module
from ...ir.plan.buffers import Buffer, Kind, Move
from ...ir.plan.tiling import only_names_memory
from ...ir.types.shape import Shape, physical_order, strides_of
from ...ir.types.tuples import element_leaves
from ...ir.values.memory import require_fits
from .arena import place_in_arena
from .overwriting import overwritable
from .sharing import Pair, Sharing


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
        self.same: list[Pair] = []  # a loop's state before and after, a result in each branch: one buffer by force

    def plan(self) -> None:
        module, entry = self.module, self.module._entry
        arguments = [self._new(leaf, "argument", index) for index, leaf in enumerate(leaves_in(entry.parameters))]
        remaining = iter(arguments)
        self._walk(entry, [[next(remaining) for _ in parameter.shape.leaves()] for parameter in entry.parameters])
        self.time += 1
        results = [self._new(leaf, "result", index) for index, leaf in enumerate(module.result_shape.leaves())]
        entry.moves_out = self._move(entry.root.buffers, results, module.result_shape)
        sharing = self._shared([arguments[index] for index in sorted(module._donated)], results)
        module._result_buffers = tuple(map(sharing.find, results))
        module._arena_bytes = place_in_arena([x for x in self.buffers if x.kind == "arena" and sharing.find(x) is x])
        require_fits(module._arena_bytes + module.result_shape.nbytes, "the program")
        for buffer in self.buffers:
            buffer.whole = buffer.whole and sharing.find(buffer.whole)
        for computation in entry.programs():
            for instruction in computation:
                instruction.buffers = tuple(map(sharing.find, instruction.buffers))
            computation.moves_in = sharing.needed(computation.moves_in)
            computation.moves_out = sharing.needed(computation.moves_out)

    def _shared(self, donated: list[Buffer], results: list[Buffer]) -> Sharing:
        """Merge what must be one buffer, and then what may be, the largest savings first."""
        sharing = Sharing(self.buffers, self.in_place)
        for a, b in self.same:
            sharing.unite(a, b)
        for a, b in [*self.updates, *self.moves]:
            sharing.unite_if_possible(a, b)
        sharing.donate(donated, results)
        for a, b in self.in_place:
            if b.shape.size > 1:
                sharing.unite_if_possible(a, b)
        return sharing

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
            elif op is ops.tuple_ or op is ops.opt_barrier or (op is ops.bitcast and only_names_memory(x)):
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
        for operand, output, is_update in overwritable(x):
            (source,) = operand.buffers
            reads = sum(_whole(buffer) is source for other in x.operands for buffer in other.buffers)
            if reads == (1 if is_update else x.operands.count(operand)):  # or else it reads that memory otherwise too
                self.in_place[source, x.buffers[output]] = None
                if is_update:
                    self.updates.append((source, x.buffers[output]))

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
