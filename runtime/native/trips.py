"""The threads' side of a loop whose trips are independent.

Each thread builds a frame of its own at the start of its scratch, and takes trips until none is left. The arena of that
frame holds the loop's private buffers, and its slots are the outer buffers that the loop uses. So the body is ordinary
code, which runs all its steps on one thread.

Only the thread that called the program can see Ctrl-C. It tells the others through the job.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int64, c_void_p, sizeof

from ...ir.values.memory import aligned_size
from ..codegen.launcher import Launcher
from ..llvm import abi
from ..llvm.cpu import pause
from ..llvm.structs import Fields, struct
from ..llvm.writer import FOREVER, Function, Unit, Value

# A thread's frame has no pool, and uses those fields otherwise.
TRIP = abi.STRIDE
IS_CALLER = abi.PARALLEL
_JOB = abi.POOL

_GRAINS = 32  # for each thread: how finely the threads can even out their work
_SPINS_BETWEEN_POLLS = 1 << 18

# The addresses of the slots follow it.
_TripsJob = struct(
    "TripsJob",
    frame=c_void_p,  # the program's
    body=c_void_p,
    trips=c_int64,
    grain=c_int64,
    is_unbounded=c_int64,  # then the caller polls until every trip has ended
    slots=c_int64,
    arena=c_int64,  # these three are offsets in a thread's scratch
    scratch=c_int64,
    shared=c_int64,
    taken=c_int64,
    ended=c_int64,
    stopped=c_int64,
)


def launch_trips(
    launcher: Launcher,
    inner: Launcher,
    body: str,
    slots: Sequence[Value],
    trips: int,
    private_bytes: int,
    is_unbounded: bool,
) -> None:
    """`inner` has written the function `body`, which runs the trip that its frame names."""
    f = launcher.f
    threads = min(launcher.unit.machine.threads, trips)
    arena = aligned_size(abi.WORD * (abi.SLOTS + len(slots)))
    scratch = arena + aligned_size(private_bytes)
    shared = scratch + aligned_size(inner.total_scratch_bytes)
    memory = f.alloca(sizeof(_TripsJob) + abi.WORD * len(slots))
    job = Fields(_TripsJob, memory)
    job["frame"] = launcher.frame
    job["body"] = f.address_of(body)
    grain = 1 if is_unbounded else max(1, trips // (threads * _GRAINS))
    numbers = {"trips": trips, "grain": grain, "is_unbounded": int(is_unbounded), "slots": len(slots)}
    numbers |= {"arena": arena, "scratch": scratch, "shared": shared, "taken": 0, "ended": 0, "stopped": 0}
    for name, number in numbers.items():
        job[name] = number
    for at, pointer in enumerate(slots):
        f.store(memory.offset(sizeof(_TripsJob) + abi.WORD * at), pointer)
    launcher.launch(launcher.unit.link(take_trips), [memory], threads, True, shared + inner.shared_bytes)
    launcher.stop_if(job["stopped"] > 0)


def _word(frame: Value, number: int) -> Value:
    return frame.offset(abi.WORD * number)


def take_trips(unit: Unit, name: str) -> None:
    f = Function(unit, name, abi.TASK, flags="")
    arguments, _, _, frame = f.parameters
    job = Fields(_TripsJob, memory := f.load(arguments, "ptr"))
    is_caller = frame.equals(f.load(_word(job["frame"], abi.SCRATCH), "ptr"))
    poll = f.address_of(unit.link(poll_in_a_trip))
    fields = {abi.POLL: poll, _JOB: memory, IS_CALLER: is_caller.resize("i64"), abi.WORK: f.value("i64", 0)}
    for field, offset in {abi.ARENA: "arena", abi.SCRATCH: "scratch", abi.SHARED: "shared"}.items():
        fields[field] = frame.offset(job[offset])
    for field, value in fields.items():
        f.store(_word(frame, field), value)
    with f.loop(0, job["slots"], name="slot") as slot:
        pointer = f.load(memory.offset(sizeof(_TripsJob)).offset(slot.index, "ptr"), "ptr")
        f.store(_word(frame, abi.SLOTS).offset(slot.index, "ptr"), pointer)

    take, run, wait = map(f.label, ("take", "run", "wait"))
    f.jump(take)
    f.begin(take)
    first = f.atomic("add", job.address_of("taken"), job["grain"])
    f.branch(first < job["trips"], run, wait)
    f.begin(run)
    with f.scope():
        last = f.intrinsic("smin", first + job["grain"], job["trips"])
        with f.loop(first, last, name="trip") as trip:
            f.store(_word(frame, TRIP), trip.index)
            f.ret_if(f.call(job["body"], "i1", frame))
        f.atomic("add", job.address_of("ended"), last - first)
    f.jump(take)

    f.begin(wait)
    f.ret_if(~is_caller | job["is_unbounded"].equals(0) | (job["stopped"] > 0))
    with f.loop(0, FOREVER, name="round"):
        with f.loop(0, _SPINS_BETWEEN_POLLS, name="spin"):
            f.ret_if(f.atomic("add", job.address_of("ended"), 0).equals(job["trips"]))
            pause(f)
        f.ret_if(f.call(poll, "i32", frame).compare("ne", 0))
    f.ret()


def poll_in_a_trip(unit: Unit, name: str) -> None:
    f = Function(unit, name, {"frame": "ptr"}, "i32", flags="")
    (frame,) = f.parameters
    job = Fields(_TripsJob, f.load(_word(frame, _JOB), "ptr"))
    stopped = job.address_of("stopped")
    with f.when((f.load(_word(frame, IS_CALLER), "i64") > 0) & job["stopped"].equals(0)):
        status = f.call(f.load(_word(job["frame"], abi.POLL), "ptr"), "i32", job["frame"])
        with f.when(status.compare("ne", 0)):
            f.atomic("xchg", stopped, 1)
            f.atomic("xchg", job.address_of("taken"), job["trips"])
    f.ret(f.atomic("add", stopped, 0).resize("i32"))
