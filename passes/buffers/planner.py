"""The timeline: a buffer for each value, the moments that need it, and the moves round loops and out of branches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, leaves_in, walk
from ...ir.plan.buffers import Buffer, BufferKind, Move
from ...ir.plan.steps import Block, Plan, RunTimeExtent, Step, Strands
from ...ir.plan.tiling import FusionBody, contiguous_offset
from ...ir.program.program import Program
from ...ir.types.dtypes import S32
from ...ir.types.shape import Shape
from ...ir.types.tuples import element_leaves
from ..cleanup.trip_counts import trip_count
from .arena import place_in_arena
from .extents import find_extents
from .fixed_state import unchanged_leaves
from .independent_trips import LoopTrips, analyze_trips, may_share
from .lives import Timeline
from .overwriting import overwritable
from .rotation import WORTH_ROTATING, rotating_moves
from .sharing import BufferPair, Sharing
from .strands import buffers_of, find_strands

_WORTH_REUSING = 1 << 16  # bytes. To look for room in smaller donated buffers would only slow the planning.


def plan_buffers(program: Program) -> bool:
    """Gives the program its plan, if every size is known. The graph stays as it is."""
    if all(x.shape.is_static for x in walk(program.entry, CONTROL_FLOW)):
        program.plan = _Planner(program).plan()
    return False


def _large_aliased_outputs(results: Sequence[Buffer]) -> list[Buffer]:
    return [result for result in results if result.donor is not None and result.nbytes >= _WORTH_REUSING]


class _Planner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.timeline = Timeline()
        self.needs = find_extents(program)
        self.all_buffers: list[Buffer] = []
        self.buffers: dict[Instruction, tuple[Buffer, ...]] = {}
        self.working: dict[Instruction, tuple[int, int]] = {}  # those that take a step: its first and last moment
        self.entering: dict[Instruction, list[Move]] = {}  # by loop
        self.leaving: dict[Computation, list[Move]] = {}
        # Pairs of buffers that could be one, or must be.
        self.in_place: dict[BufferPair, None] = {}  # (read, written): one step may do both in the same memory
        self.updates: list[BufferPair] = []  # to merge these saves the most
        self.moves: list[BufferPair] = []
        self.same: list[BufferPair] = []  # one by force: a loop's state before and after, or each branch's result
        self.shared_loops: dict[Instruction, LoopTrips] = {}
        self.covered: dict[
            Instruction, set[int]
        ] = {}  # the leaves of each loop's state whose first value is never seen
        self.sharing_trips: LoopTrips | None = None  # of the loop that is being walked
        self.spans: dict[Instruction, tuple[int, int]] = {}  # of the loops that hold no other, on the timeline
        self.swaps: dict[Instruction, list[Move]] = {}  # by loop
        self.step_numbers = itertools.count()
        self._nesting = {ops.while_: self._loop, ops.conditional: self._branches}

    def plan(self) -> Plan:
        program = self.program
        entry = program.entry
        arguments = [self._new(leaf, "argument", index) for index, leaf in enumerate(leaves_in(entry.parameters))]
        remaining = iter(arguments)
        self._walk(entry, [[next(remaining) for _ in parameter.shape.leaves()] for parameter in entry.parameters])
        self.timeline.tick()
        results = [self._new(leaf, "result", index) for index, leaf in enumerate(program.result_shape.leaves())]
        self.leaving[entry] = self._move(self.buffers[entry.root], results, program.result_shape)

        sharing, arena_bytes = self._placed(arguments, results)
        for buffer in self.all_buffers:
            buffer.whole = buffer.whole and sharing.find(buffer.whole)
        self.buffers = {x: tuple(map(sharing.find, buffers)) for x, buffers in self.buffers.items()}
        block = self._block(entry, sharing)
        together = self._together(block)
        return Plan(
            program.target,
            block,
            arguments=tuple(map(sharing.find, arguments)),
            results=tuple(map(sharing.find, results)),
            constants={buffers[0]: x for x, buffers in self.buffers.items() if x.op is ops.constant},
            buffers=self.buffers,
            arena_bytes=self._place("arena", sharing) if together else arena_bytes,
            private_bytes=self._place("private", sharing),
            sizes={
                sharing.find(buffer): [form and RunTimeExtent(arguments[form[0]], S32, *form[1:]) for form in sizes]
                for buffer, sizes in zip([*arguments, *results], program.dense_sizes)
                if sizes
            },
            together=together,
        )

    def _together(self, entry: Block) -> dict[Step, Strands]:
        """All that steps which run together touch then lives for as long as any of them runs."""
        abilities = self.program.target.abilities
        together = {}
        for strands in find_strands(entry, abilities) if abilities.machine.threads > 1 else ():
            steps = [step for strand in strands for step in strand]
            moments = [moment for step in steps for moment in self.working[step.instruction]]
            first, last = min(moments), max(moments)
            for step in steps:
                together[step] = strands
                for buffer in set.union(*buffers_of(step)):
                    buffer.live = min(buffer.live[0], first), max(buffer.live[1], last)
        return together

    def _placed(self, arguments: list[Buffer], results: list[Buffer]) -> tuple[Sharing, int]:
        """Also gives the arena's size.

        A chain of steps takes turns between a donated argument and one spare buffer. If it has an odd length, it ends
        in the spare one. Then a last move saves a second spare.
        """
        lives = [buffer.live for buffer in self.all_buffers]

        def attempt(moved: Buffer | None) -> tuple[Sharing, int]:
            for buffer, live in zip(self.all_buffers, lives):
                buffer.live = live
                buffer.donor = None
            sharing = self._shared(arguments, results, moved)
            self.swaps = {loop: self._swaps(loop, sharing) for loop in self.spans}
            return sharing, self._place("arena", sharing)

        sharing, arena_bytes = attempt(None)
        largest = max(_large_aliased_outputs(results), key=lambda result: result.nbytes, default=None)
        if largest is None or not 2 * largest.nbytes <= arena_bytes < 3 * largest.nbytes:
            return sharing, arena_bytes
        sharing, with_move = attempt(largest)
        return (sharing, with_move) if with_move <= arena_bytes - largest.nbytes else attempt(None)

    def _swaps(self, loop: Instruction, sharing: Sharing) -> list[Move]:
        """A temporary that takes turns with the state lives throughout the loop."""
        state = set(map(sharing.find, self.buffers[loop]))
        moves = rotating_moves(sharing.needed(self.leaving[loop.regions[1]]), state, *self.spans[loop])
        for move in moves:
            if move.source not in state:
                move.source.live = self.spans[loop]
        return moves

    def _place(self, kind: BufferKind, sharing: Sharing) -> int:
        return place_in_arena([x for x in self.all_buffers if x.kind == kind and sharing.find(x) is x])

    def _shared(self, arguments: list[Buffer], results: list[Buffer], moved: Buffer | None) -> Sharing:
        """Merge what must be one buffer, and then what may be, the largest savings first."""
        sharing = Sharing(self.all_buffers, self.timeline, self.in_place)
        for a, b in self.same:
            sharing.unite(a, b)
        for a, b in [*self.updates, *self.moves]:
            if b is not moved:
                sharing.unite_if_possible(a, b)
        self._donate(sharing, arguments, results)
        for a, b in self.in_place:
            if b.shape.size > 1 and b is not moved:
                sharing.unite_if_possible(a, b)
        sharing.reuse_for_temporaries(_large_aliased_outputs(results))
        return sharing

    def _donate(self, sharing: Sharing, arguments: list[Buffer], results: list[Buffer]) -> None:
        """An argument goes to the result that its caller names; or else to one that it becomes; or else to any."""
        aliased_outputs = self.program.aliased_outputs
        for argument, result in aliased_outputs.items():
            sharing.donate_if_possible(arguments[argument], results[result])
        unnamed = dict.fromkeys(arguments[index] for index in sorted(self.program.donated - aliased_outputs.keys()))
        for source, target in [*self.updates, *self.moves]:
            if source in unnamed:
                sharing.donate_if_possible(source, target)
        sharing.donate(list(unnamed), results)

    def _block(self, computation: Computation, sharing: Sharing, swaps: Sequence[Move] = ()) -> Block:
        steps = [
            Step(
                next(self.step_numbers),
                x,
                reads=self._read_by(x),
                writes=self.buffers[x],
                tiling=self.program.tilings.get(x),
                blocks=tuple(
                    self._block(y, sharing, self.swaps.get(x, ())) for y in x.regions if x.op in self._nesting
                ),
                entering=sharing.needed(self.entering.get(x, ())),
                trips=trip_count(x) if x.op is ops.while_ else None,
                counters=self._counters(x) if x in self.shared_loops else None,
                extents=self._extents(x),
                filled=[self.buffers[x][at] for at in self.covered.get(x, ())],
                swaps=self.swaps.get(x, ()),
            )
            for x in computation
            if x in self.working
        ]
        leaving = [move for move in sharing.needed(self.leaving.get(computation, ())) if move not in swaps]
        return Block(steps, computation.root, leaving)

    def _extents(self, x: Instruction) -> dict[Instruction, tuple[RunTimeExtent | None, ...]]:
        members = [] if not self.needs else x.regions[0] if x.op is ops.fusion else [x]
        return {
            member: tuple(
                y and RunTimeExtent(self.buffers[y.size][0], y.size.shape.dtype, *y[1:]) for y in self.needs[member]
            )
            for member in members
            if member in self.needs
        }

    def _counters(self, loop: Instruction) -> dict[Buffer, range]:
        counters = self.shared_loops[loop].counters.items()
        return {self.buffers[loop][element_leaves(loop.shape, slot).start]: values for slot, values in counters}

    def _new(self, shape: Shape, kind: BufferKind = "arena", index: int = 0) -> Buffer:
        kind = "own" if kind == "arena" and shape.dtype.hasobject else kind
        kind = "private" if kind == "arena" and self.sharing_trips else kind
        self.all_buffers.append(Buffer(kind, shape, index, live=(self.timeline.now, self.timeline.now)))
        return self.all_buffers[-1]

    def _read_by(self, x: Instruction) -> tuple[Buffer, ...]:
        return tuple([buffer for operand in x.operands for buffer in self.buffers[operand]])

    def _use(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self.timeline.use(buffer.owner)

    def _move(self, sources: Sequence[Buffer], targets: Sequence[Buffer], shape: Shape) -> list[Move]:
        self._use(sources)
        moves = [move for move in map(Move, sources, targets, shape.leaves()) if move.source is not move.target]
        pairs = [(move.source, move.target) for move in moves]
        self.moves += pairs
        self.in_place.update(dict.fromkeys(pairs))
        return moves

    def _walk(self, computation: Computation, arguments: Sequence[Sequence[Buffer]]) -> None:
        unread = self._analyze_loops(computation)
        for x in computation:
            buffers = [self._new(x.shape, "none")] if x in unread else self._named_by(x, arguments)
            if buffers is None:
                first = self.timeline.now + 1
                buffers = self._nesting.get(x.op, self._step)(x)
                self.working[x] = first, self.timeline.now
            self.buffers[x] = tuple(buffers)

    def _analyze_loops(self, computation: Computation) -> set[Instruction]:
        """Gives the values that are only the first state of arrays which loops write all over."""
        abilities = self.program.target.abilities
        unread: set[tuple[Instruction, int]] = set()
        for x in computation:
            if x.op is ops.while_ and abilities.runs_on_any_thread and (trips := analyze_trips(x)):
                self.covered[x] = {element_leaves(x.shape, slot).start for slot in trips.covered}
                if not self.sharing_trips and may_share(x, trips, abilities):
                    self.shared_loops[x] = trips
                if len(x.operands[0].uses) == 1 and not x.operands[0].is_root:
                    unread |= {(x.operands[0], slot) for slot in trips.covered}
        firsts = (state.operands[slot] for state, slot in unread)
        return {x for x in firsts if x.op in (ops.broadcast, ops.fusion) and unread >= x.uses.keys() and not x.is_root}

    def _named_by(self, x: Instruction, arguments: Sequence[Sequence[Buffer]]) -> Sequence[Buffer] | None:
        """The buffers of a value that takes no step to make."""
        op = x.op
        if op is ops.parameter:
            return arguments[x.attrs["number"]]
        if op is ops.get_tuple_element:
            return self.buffers[x.operands[0]][element_leaves(x.operands[0].shape, x.attrs["index"])]
        if op in (ops.tuple_, ops.opt_barrier) or (op is ops.bitcast and x.shape.dtype == x.operands[0].shape.dtype):
            return self._read_by(x)
        if op is ops.constant:
            return [self._new(x.shape, "constant")]
        if op is ops.iota and not x.is_root and all(self.program.target.abilities.ignores(*use) for use in x.uses):
            return [self._new(x.shape, "none")]
        if (offset := contiguous_offset(x)) is None:
            return None
        (source,) = self._read_by(x)
        part = self._new(x.shape, "part", source.offset + offset)
        part.whole = source.owner
        return [part]

    def _step(self, x: Instruction) -> list[Buffer]:
        self.timeline.tick()
        reads = self._read_by(x)
        self._use(reads)
        self._use([extent.size for axes in self._extents(x).values() for extent in axes if extent])
        if self.sharing_trips and x in self.sharing_trips.updates.values():
            fusion = FusionBody.of(x, self.program.tilings.get(x))
            return list(self.buffers[fusion.inputs[fusion.outputs[0].operands[0]]])
        results = [self._new(leaf, "own" if x.op is ops.infeed else "arena") for leaf in x.shape.leaves()]
        for operand, output, is_update in overwritable(x, self.program.tilings.get(x), self.program.target.abilities):
            (source,) = self.buffers[operand]
            count = sum(buffer.owner is source for buffer in reads)
            if count == (1 if is_update else x.operands.count(operand)):  # or else it reads that memory otherwise too
                self.in_place[source, results[output]] = None
                if is_update:
                    self.updates.append((source, results[output]))
        return results

    def _loop(self, loop: Instruction) -> list[Buffer]:
        if loop in self.shared_loops:
            return self._shared_loop(loop, self.shared_loops[loop])
        condition, body = loop.regions
        initial = self._read_by(loop)
        leaves = loop.shape.leaves()
        fixed = unchanged_leaves(body)
        start = self.timeline.tick()
        state = [old if at in fixed else self._new(leaf) for at, (old, leaf) in enumerate(zip(initial, leaves))]
        firsts = [state[at] if at in self.covered.get(loop, ()) else old for at, old in enumerate(initial)]
        self.entering[loop] = self._move(firsts, state, loop.shape)
        self._walk(condition, [state])
        self.timeline.tick()
        self._use(self._copied_beside(loop))
        self._use(self.buffers[condition.root])
        self._use(state)  # the loop may end here
        self._walk(body, [state])
        self.timeline.tick()
        # A value that comes straight from another part of the state waits aside while that part is overwritten.
        sources = list(self.buffers[body.root])
        changing = set(state) - set(initial)
        aside = []
        for at, source in enumerate(sources):
            if source is not state[at] and source.owner in changing:
                self._use([source])
                sources[at] = self._new(leaves[at])
                aside.append(Move(source, sources[at], leaves[at]))
        self.timeline.tick()
        final = [old if at in fixed else self._new(leaf) for at, (old, leaf) in enumerate(zip(state, leaves))]
        self.leaving[body] = aside + self._move(sources, final, loop.shape)
        self.same += [(old, new) for old, new in zip(state, final) if old is not new]
        self._use([state[at] for at in fixed])
        if any(leaf.nbytes >= WORTH_ROTATING for leaf in leaves) and self._may_alternate(loop):
            self.spans[loop] = start, self.timeline.now
        return final

    def _copied_beside(self, loop: Instruction) -> list[Buffer]:
        """The first state that the loop just before it starts from too. If both copy that, they can run together."""
        others = {move.source for move in self.entering.get(loop.previous, ())}
        return [move.source for move in self.entering[loop] if move.source in others]

    def _may_alternate(self, loop: Instruction) -> bool:
        """Its steps are launched from two places, which loops within loops would multiply."""
        alternates = self.program.target.abilities.alternates
        steps = [x for x in walk([loop], CONTROL_FLOW)[1:] if x in self.working]
        if alternates is None or any(x.op is ops.while_ for x in steps):
            return False
        return all(alternates(x) for x in steps if not x.has(CONTROL_FLOW))

    def _shared_loop(self, loop: Instruction, trips: LoopTrips) -> list[Buffer]:
        """Its arrays are updated where they are, and all else that it writes is private."""
        condition, body = loop.regions
        self.timeline.tick()
        state = list(self._read_by(loop))
        self.entering[loop] = []
        for slot in [*trips.updates, *trips.counters]:
            at = element_leaves(loop.shape, slot).start
            leaf = loop.shape.elements[slot]
            first, state[at] = state[at], self._new(leaf, "private" if slot in trips.counters else "arena")
            if slot in trips.updates.keys() - trips.covered:
                self.entering[loop] += self._move([first], [state[at]], leaf)
        self.sharing_trips = trips
        self._walk(condition, [state])
        self._walk(body, [state])
        self.sharing_trips = None
        self.timeline.tick()
        self._use(state)
        return state

    def _branches(self, x: Instruction) -> list[Buffer]:
        fork = self.timeline.tick()
        self._use(self.buffers[x.operands[0]])
        ends = []
        for branch, operand in zip(x.regions, x.operands[1:]):
            with self.timeline.branch(fork):
                self._walk(branch, [self.buffers[operand]])
                self.timeline.tick()
                ends.append(list(map(self._new, x.shape.leaves())))
                self.leaving[branch] = self._move(self.buffers[branch.root], ends[-1], x.shape)
        self.same += [pair for end in ends[:-1] for pair in zip(end, ends[-1])]
        return ends[-1]
