"""From a plan to an artifact: the whole program as one native function, loops and branches included."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Instruction, leaves_in, walk
from ...ir.core.traits import Trait
from ...ir.plan.buffers import Buffer, Move, homes_by_trip, moves_home
from ...ir.plan.steps import Block, Plan, Step, Strands
from ...ir.plan.tiling import space_of
from ...ir.types.dtypes import PRED
from ...ir.types.layout import ceil_div
from ...ir.types.shape import order_of
from ...ir.values.literal import values_of
from ...ir.values.sharing import constant_in_layout
from ..codegen.fusions import copy_bytes
from ..codegen.launcher import Launcher
from ..codegen.tables import Address
from ..host.walk import PlanWalker
from ..llvm import abi
from ..llvm.batch import Batch
from ..llvm.engine import FULL_EFFORT, LEAST_EFFORT
from ..llvm.writer import Function, Unit, Value
from ..loops.printer import print_task
from .artifact import Artifact, Manifest, Result
from .compilation import Compilation, needs_of
from .dense_arrays import dense_arrays
from .efforts import allowances
from .host_steps import bytes_of
from .lowerings import lowering_for
from .slots import fed_buffers, slots_of
from .trips import TRIP, launch_trips

_TINY = 64  # elements of a buffer that a loop may keep in registers
_TABLE_FROM = 8  # steps in a row. With fewer, a loop gains more from direct calls than compiling loses.
_STEPS_PER_FUNCTION = 64  # LLVM's time on one function grows faster than its length
_MOST_INLINED_VECTORS = 96  # of a run of copies. LLVM's time on them grows as their square, so more go in a table.
# Work is counted here in the elements that a step touches, and a few more for the step itself.
_STEP_WORK = 16
_WORK_PER_ELEMENT = 8  # a task counts machine instructions too
_POLL_EVERY = 1 << 25  # some tens of milliseconds


def emit(plan: Plan, make_writer: Callable[[Plan, Launcher], Writer] | None = None, hasty_below: int = 0) -> Artifact:
    """So much of the tasks' work as `hasty_below` may get LLVM's least effort, however little else there is."""
    unit = Unit(plan.target.abilities.machine)
    batch = Batch(unit.machine)
    with batch.compiling():
        compilation = Compilation(unit, batch, _effort(plan.entry.steps, hasty_below // _WORK_PER_ELEMENT))
        launcher = Launcher(unit, compilation.finished)
        launcher.hasty_below = hasty_below
        writer = (make_writer or Writer)(plan, launcher)
        compilation.finished(abi.ENTRY)
        compilation.flush()
        source = str(unit)
        constants = list(map(_constant_bytes, plan.constants.values()))
    objects, shared = compilation.collect()
    manifest = Manifest(
        unit.machine,
        needs_of(unit),
        arguments=len(plan.arguments),
        results=tuple(Result(buffer.shape, buffer.donor) for buffer in plan.results),
        fed_slots=len(fed_buffers(plan)),
        arena_bytes=plan.arena_bytes,
        scratch_bytes=launcher.scratch_bytes,
        total_scratch_bytes=launcher.total_scratch_bytes,
        shared_bytes=launcher.shared_bytes,
        host_steps=tuple(writer.host_steps),
        is_threaded=launcher.threaded,
        work=writer.work + writer.repeated_work if writer.is_bounded else None,
        dense_slots=tuple(writer.slots[buffer] for buffer in launcher.dense.axes),
        least_dense_size=launcher.dense.least_size,
    )
    return Artifact(manifest, source, objects, shared, constants)


def listing(plan: Plan, form: str) -> str:
    """For people to read: the program's "llvm", or its tasks' "loops". Products and the like have no loops to show."""
    launcher = Launcher(Unit(plan.target.abilities.machine), lambda _: None)
    Writer(plan, launcher)
    return "\n\n".join(map(print_task, launcher.tasks) if form == "loops" else [str(launcher.unit)]) + "\n"


def _effort(steps: Sequence[Step], hasty_below: int) -> int:
    if len(steps) * _STEP_WORK >= hasty_below or any(step.blocks for step in steps):
        return FULL_EFFORT
    return LEAST_EFFORT if sum(map(_elements_touched, steps)) < hasty_below else FULL_EFFORT


def _constant_bytes(x: Instruction) -> np.ndarray:
    return bytes_of(constant_in_layout(values_of(x.attrs["value"]), order_of(x.shape)), x.shape)


class Writer(PlanWalker):
    def __init__(self, plan: Plan, launcher: Launcher) -> None:
        self.unit = unit = launcher.unit
        self.launcher = launcher
        launcher.pointer_to = self._pointer
        launcher.dense = dense_arrays(plan)
        self.buffers = plan.buffers
        self.slots = slots_of(plan)
        self.allowances = allowances(plan.entry, launcher.hasty_below)
        self.private_bytes = plan.private_bytes
        self.together = plan.together
        self.outer_slots: dict[Buffer, int] | None = None  # in a loop whose trips threads share: what its frame holds
        self._swapped: dict[Buffer, Buffer] = {}  # where buffers that take turns lie on the current trip
        self.host_steps: list[int] = []
        self.work = 0  # of each step once
        self.repeated_work = 0  # of the loops' trips
        self.is_bounded = True
        self.locals: dict[Buffer, Value] = {}  # buffers that the current loop keeps on the stack
        self._count: Value | None = None  # of that loop's work since the last poll
        self._exits: list[str] = []  # the label after each loop that is being written
        self.launcher.f = main = Function(unit, abi.ENTRY, {"frame": "ptr"}, "i32", flags="")
        main.is_hasty = self.allowances[plan.entry] > 0
        program = self._function("program", lambda: self.block(plan.entry), main.is_hasty)
        main.do(f"ret {main.call(program, 'i1', self.launcher.frame).resize('i32')}")

    @property
    def f(self) -> Function:
        return self.launcher.f

    def _function(self, name: str, write: Callable[[], None], is_hasty: bool = False) -> str:
        outer = self.f
        inner = self.launcher.f = Function(self.unit, name, {"frame": "ptr"}, "i1")
        inner.is_hasty = is_hasty
        write()
        inner.do("ret i1 0")
        self.launcher.f = outer
        self.launcher.finished(inner.name)
        return inner.name

    def _call(self, name: str, write: Callable[[], None], is_hasty: bool) -> None:
        callee = self._function(name, write, is_hasty)
        self.launcher.stop_if(self.f.call(callee, "i1", self.launcher.frame))

    def _pointer(self, buffer: Buffer) -> Value:
        owner = self._swapped.get(buffer.owner, buffer.owner)
        if owner in self.locals:
            return self.locals[owner].offset(buffer.offset)
        if self.outer_slots is not None and owner.kind != "private":
            slot = self.outer_slots.setdefault(owner, len(self.outer_slots))
            return Address(self.f, abi.SLOTS + slot, buffer.offset)
        if owner.kind in ("arena", "private"):
            return Address(self.f, abi.ARENA, owner.index + buffer.offset)
        slot = abi.SLOTS + self.slots[owner]
        if owner.kind == "own":  # a host step changes the slot in mid-call
            return self.launcher.word(slot).offset(buffer.offset)
        return Address(self.f, slot, buffer.offset)

    def block(self, block: Block) -> None:
        outer = self.launcher.hasty_below
        self.launcher.hasty_below = self.allowances[block]
        super().block(block)
        self.launcher.hasty_below = outer

    def moves(self, moves: Sequence[Move]) -> None:
        are_few = sum(map(_inlined_vectors, moves)) <= _MOST_INLINED_VECTORS

        def copy(move: Move) -> None:
            pointers = self._pointer(move.source), self._pointer(move.target)
            is_local = move.source.owner in self.locals or move.target.owner in self.locals
            copy_bytes(self.launcher, *pointers, move.shape.nbytes, is_inlined=are_few or is_local)
            self.work += move.shape.size

        outer = self.launcher.tabulating
        self.launcher.tabulating |= not are_few
        self._each(moves, copy)
        self.launcher.tabulating = outer

    def steps(self, steps: Sequence[Step]) -> None:
        outer = self.launcher.tabulating
        self.launcher.tabulating = len(steps) >= _TABLE_FROM or not self._exits
        self._each(steps, self._step)
        self.launcher.tabulating = outer

    def _step(self, step: Step) -> None:
        """Steps that run together are all written in the place of one."""
        if step not in self.together or self.outer_slots is not None:
            PlanWalker.steps(self, [step])
        elif step is self.together[step][0][0]:
            self._run_together(self.together[step])

    def comment(self, text: str) -> None:
        self.f.comment(text)

    def _each(self, steps: Sequence[Any], write: Callable[[Any], None]) -> None:
        """Many steps are spread over functions, since LLVM's time on one grows faster than its length."""
        if len(steps) <= _STEPS_PER_FUNCTION or self.locals:
            for step in steps:
                write(step)
            return
        size = max(ceil_div(len(steps), _STEPS_PER_FUNCTION), _STEPS_PER_FUNCTION)
        for start in range(0, len(steps), size):
            write_some = functools.partial(self._each, steps[start : start + size], write)
            self._call("steps", write_some, self.launcher.hasty_below > 0)

    def nest(self, step: Step, write: Callable[[Step], None]) -> None:
        if self.locals:
            write(step)
        else:
            is_hasty = self.launcher.hasty_below > 0 if step.counters else self._allows_haste(step.blocks)
            self._call(step.instruction.op.name, functools.partial(write, step), is_hasty)

    def _allows_haste(self, blocks: Sequence[Block]) -> bool:
        """In the code that launches their tasks, which may inline the blocks within them."""
        return all(self.allowances[inner] > 0 for block in blocks for inner in block.all_blocks())

    def _loop(self, step: Step) -> None:
        if step.counters:
            self._share_trips(step)
        elif step.swaps:
            self._alternate(step)
        else:
            super()._loop(step)

    def _alternate(self, step: Step) -> None:
        """Several trips at a time, which share their tasks. If the loop ends between two, its state is copied home."""
        condition, body = step.blocks
        self.moves(step.entering)
        with self.repeating(step):
            for homes in homes_by_trip(step.swaps):
                self._swapped = homes
                self.block(condition)
                if homes:
                    with self.f.when(self._is_false(condition)):
                        self._swapped = {}
                        self.moves(moves_home(step.swaps, homes))
                        self._swapped = homes
                self.leave_unless(condition)
                self.block(body)
            self._swapped = {}

    def _share_trips(self, step: Step) -> None:
        assert step.trips is not None
        self.moves(step.entering)
        before = self.work + self.repeated_work
        is_hasty = self._allows_haste(step.blocks[1:])
        self._on_threads(step.trips, functools.partial(self._trip, step), step.blocks[1].steps, is_hasty)
        self.repeated_work += (self.work + self.repeated_work - before) * step.trips

    def _run_together(self, strands: Strands) -> None:
        def run_one() -> None:
            number = self.launcher.word(TRIP, "i64")
            for at, strand in enumerate(strands):
                with self.f.when(number.equals(at)):
                    self.steps(strand)

        self._on_threads(len(strands), run_one, [step for strand in strands for step in strand], self.f.is_hasty)

    def _on_threads(self, trips: int, write: Callable[[], None], steps: Sequence[Step], is_hasty: bool) -> None:
        """`write` makes the code of one trip, out of these steps."""
        outer = self.launcher
        inner = self.launcher = outer.on_one_thread()
        slots = self.outer_slots = {}
        body = self._function("trip", write, is_hasty)
        self.launcher = outer
        self.outer_slots = None
        swapped, self._swapped = self._swapped, {}  # the slots name the memory itself
        pointers = list(map(self._pointer, slots))
        self._swapped = swapped
        is_unbounded = any(x.op is ops.while_ for x in walk([step.instruction for step in steps], CONTROL_FLOW))
        launch_trips(outer, inner, body, pointers, trips, self.private_bytes, is_unbounded)

    def _trip(self, step: Step) -> None:
        before = self.work
        body = step.blocks[1]
        trip = self.launcher.word(TRIP, "i64")
        self._exits.append("")
        self.locals = {
            buffer: self.f.alloca(buffer.nbytes) for buffer in _small_buffers(step, {}) if buffer.kind == "private"
        }
        for buffer, values in (step.counters or {}).items():
            self.f.store(self._pointer(buffer), (trip * values.step + values.start).resize(f"i{8 * buffer.nbytes}"))
        self.block(body)
        self._poll(self._shared_count(), self.work - before + _STEP_WORK)
        self.locals = {}
        self._exits.pop()

    def compute(self, step: Step) -> None:
        x = step.instruction
        self.work += _STEP_WORK + _elements_touched(step)
        if (lowering := lowering_for(x)) is None:
            return self._leave_to_host(step)
        operands = list(map(self._pointer, step.reads))
        results = list(map(self._pointer, step.writes))
        self.launcher.inlining = bool(self.locals) and _is_tiny(step)
        refused = lowering.emit(self.launcher, step, operands, results)
        self.launcher.inlining = False
        if refused is not None:
            with self.f.when(refused, rarely=True):
                self._leave_to_host(step, "the host raises the error")

    def _leave_to_host(self, step: Step, why: str = "left to the host") -> None:
        launcher = self.launcher
        self.host_steps.append(step.number)
        self.comment(why)
        status = self.f.call(launcher.word(abi.HOST_STEP), "i32", launcher.frame, self.f.value("i64", step.number))
        launcher.stop_if(status.compare("ne", 0))

    @contextlib.contextmanager
    def repeating(self, step: Step) -> Iterator[None]:
        f = self.f
        before = self.work
        repeated = self.repeated_work
        self.is_bounded &= step.trips is not None
        with contextlib.nullcontext() if self.locals else self._on_the_stack(step):
            test = f.label("test")
            self._exits.append(f.label("done"))
            f.jump(test)
            f.begin(test)
            with f.scope():
                yield
                count = self._shared_count() if self._count is None else self._count
                self._poll(count, self.work - before + _STEP_WORK)
            f.jump(test)
            f.begin(self._exits.pop())
        one_trip = self.work - before + self.repeated_work - repeated + _STEP_WORK
        self.repeated_work += one_trip * (step.trips or 0)

    @contextlib.contextmanager
    def _on_the_stack(self, loop: Step) -> Iterator[None]:
        """A loop's small buffers, and its count of work, which LLVM can then keep in registers."""
        f = self.f
        unpadded = self.launcher.dense.axes  # these may be shorter than their shapes, so they cannot be copied whole
        local = {x: f.alloca(x.nbytes) for x in _small_buffers(loop, self.together) if x.owner not in unpadded}
        if not local:
            yield
            return
        state = [(self._pointer(buffer), local[buffer], buffer.nbytes) for buffer in loop.writes if buffer in local]
        self._count = f.alloca(abi.WORD)
        state.append((self._shared_count(), self._count, abi.WORD))
        for home, pointer, nbytes in state:
            copy_bytes(self.launcher, home, pointer, nbytes)
        self.locals = local
        yield
        self.locals = {}
        self._count = None
        for home, pointer, nbytes in state:
            copy_bytes(self.launcher, pointer, home, nbytes)

    def _shared_count(self) -> Value:
        return self.launcher.frame.offset(abi.WORD * abi.WORK)

    def leave_unless(self, condition: Block) -> None:
        f = self.f
        repeat = f.label("repeat")
        f.branch(self._is_false(condition), self._exits[-1], repeat)
        f.begin(repeat)

    def _is_false(self, condition: Block) -> Value:
        return self.f.load(self._pointer(self.buffers[condition.root][0]), "i8").equals(0)

    def _poll(self, counter: Value, work: int) -> None:
        """Count one trip's work, and now and then let the host handle its signals."""
        f = self.f
        f.store(counter, total := f.load(counter, "i64") + work)
        with f.when(total > _POLL_EVERY, rarely=True):
            f.store(counter, f.value("i64", 0))
            self.launcher.poll()

    def choices(self, step: Step) -> Iterator[contextlib.AbstractContextManager[object]]:
        f = self.f
        by_pred = step.instruction.operands[0].shape.dtype == PRED
        index = f.load(self._pointer(step.reads[0]), "i8" if by_pred else "i32")
        number = index.equals(0).resize("i32") if by_pred else f.intrinsic("umin", index, len(step.blocks) - 1)
        return (f.when(number.equals(at)) for at in range(len(step.blocks)))


def _looped_sizes(step: Step) -> list[int]:
    """An update is as large as what it writes."""
    spaces = (x.update.shape if x.has(Trait.UPDATES) else space_of(x) for x in step.fusion.members)
    return [leaf.size for space in spaces for leaf in space.leaves()]


def _inlined_vectors(move: Move) -> int:
    """LLVM writes out a copy of up to eight vectors, and otherwise calls the C library."""
    vectors = ceil_div(move.shape.nbytes, 64)
    return vectors if vectors <= 8 else 1


def _is_tiny(step: Step) -> bool:
    return max(_looped_sizes(step), default=0) <= _TINY


def _elements_touched(step: Step) -> int:
    """A step that picks from a large array, or updates a part of it, does not pass over all of it."""
    x = step.instruction
    whole = sum(leaf.size for leaf in leaves_in([x, *x.operands]))
    members = step.fusion.members
    picks = all(member.op.elementwise or member.has(Trait.INDEXES) or member.has(Trait.VIEW) for member in members)
    return min(whole, sum(_looped_sizes(step))) if picks else whole


def _inlines(step: Step) -> bool:
    if step.blocks:
        return step.counters is None
    lowering = lowering_for(step.instruction)
    return lowering is not None and lowering.inlines


def _small_buffers(loop: Step, together: Mapping[Step, Strands]) -> list[Buffer]:
    """What a loop writes and could keep in registers, if it is nothing but a few kernels."""
    blocks = [inner for block in loop.blocks for inner in block.all_blocks()]
    steps = [step for block in blocks for step in block.steps]
    if len(steps) > _STEPS_PER_FUNCTION or not all(_inlines(step) and step not in together for step in steps):
        return []
    written = [
        # An inner loop's state may be memory that it only reads.
        *(buffer for step in steps if step.instruction.op is not ops.while_ for buffer in step.writes),
        *(loop.counters or ()),
        *(move.target for step in steps for move in step.entering),
        *(move.target for block in blocks for move in block.leaving),
    ]
    return [buffer for buffer in dict.fromkeys(written) if 0 < buffer.shape.size <= _TINY]
