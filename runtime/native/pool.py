"""The threads of native code. They spin for a moment between tasks, since to wake one takes longer than most run.

Each thread starts on its own share of a task's range, so that it meets the data that it wrote last, and then helps
with the others'. They are CPython's bare threads and sleep on its locks, which every system has; they never touch
the interpreter.
"""

from __future__ import annotations

import ctypes
import threading

import numpy as np

from ...ir.support.platform import at_fork, yield_address
from ..host.threads import WORKERS
from ..llvm.writer import FOREVER, Function, Unit, Value
from .linking import load_for_good, python_symbols

_LINE = 128  # bytes: fields that different threads write lie this far apart
_BUSY, _EPOCH, _ACTIVE, _JOB, _WORKERS = (_LINE * n for n in range(5))
_OPEN = _EPOCH + 8
_JOB_FIELDS = {"task": "ptr", "arguments": "ptr", "start": "i64", "stop": "i64", "scratch": "ptr", "stride": "i64"}
# Each worker has a line: how much of its share is taken, whether it sleeps, the lock that it sleeps on, and who it is.
_TAKEN, _ASLEEP, _LOCK, _OWN_POOL, _NUMBER = (8 * n for n in range(5))
_GRAINS = 16  # pieces of a share, which is how finely the threads can even out their work
_SPINS = 300  # rounds of a microsecond or two, before a thread sleeps
_PAUSES = 32  # in one round


def _read(pointer: Value) -> Value:
    return pointer.function.emit("i64", 1, f"load atomic i64, {pointer} seq_cst, align 8", pure=False)


def _update(operation: str, pointer: Value, value: Value | int) -> Value:
    """Gives what the word held before."""
    f = pointer.function
    return f.emit("i64", 1, f"atomicrmw {operation} {pointer}, {f.value('i64', value)} seq_cst", pure=False)


def _line_of(pool: Value, worker: Value) -> Value:
    return pool.offset(worker * _LINE + _WORKERS)


def _spin_until(pointer: Value, relation: str, value: Value | int, rounds: int) -> None:
    """Wait until the word at `pointer` is "eq" or "ne" to `value`, or the rounds are over."""
    f = pointer.function
    done = f.label("done")
    with f.scope(), f.loop(0, rounds, name="round"):
        with f.loop(0, _PAUSES, name="spin"):
            again = f.label("again")
            f.branch(_read(pointer).compare(relation, value), done, again)
            f.begin(again)
            if f.unit.machine.is_x86:
                f.call("llvm.x86.sse2.pause", "void")
        if yield_address():
            f.call("minormajor.yield", "i32")
    f.jump(done)
    f.begin(done)


def _define_work(unit: Unit) -> Function:
    f = Function(unit, "work", {"pool": "ptr", "me": "i64"})
    pool, me = f.parameters
    job = (f.load(pool.offset(_JOB + 8 * number), kind) for number, kind in enumerate(_JOB_FIELDS.values()))
    task, arguments, start, stop, scratch, stride = job
    count = stop - start
    grain = count // (_GRAINS * WORKERS) + 1
    with f.loop(0, WORKERS, name="turn") as turn:
        owner = (me + turn.index) % WORKERS
        first = start + count * owner // WORKERS
        last = start + count * (owner + 1) // WORKERS
        take, run, empty = map(f.label, ("take", "run", "empty"))
        f.jump(take)
        f.begin(take)
        taken = first + _update("add", _line_of(pool, owner).offset(_TAKEN), grain)
        f.branch(taken < last, run, empty)
        f.begin(run)
        f.call(task, "void", arguments, taken, f.intrinsic("smin", taken + grain, last), scratch.offset(me * stride))
        f.jump(take)
        f.begin(empty)
    f.do("ret void")
    return f


def _wake_followers(pool: Value, me: Value) -> None:
    """Worker n wakes 2n + 1 and 2n + 2, so that no one thread pays for waking them all."""
    f = pool.function
    with f.loop(me * 2 + 1, f.intrinsic("smin", me * 2 + 3, WORKERS), name="follower") as follower:
        line = _line_of(pool, follower.index)
        with f.when(_read(line.offset(_ASLEEP)) > 0), f.when(_update("xchg", line.offset(_ASLEEP), 0) > 0):
            f.call("PyThread_release_lock", "void", f.load(line.offset(_LOCK), "ptr"))


def _sleep(line: Value, epoch: Value, seen: Value) -> None:
    """Until the epoch is no longer `seen`. Whoever clears the flag owes the lock a release, unless that is we."""
    f = line.function
    _update("xchg", line.offset(_ASLEEP), 1)
    with f.when(_read(epoch).compare("ne", seen), [f.value("i64", 0)]) as withdrawn:
        withdrawn.carried = [_update("xchg", line.offset(_ASLEEP), 0)]
    with f.when(withdrawn.carried[0].equals(0)):
        f.call("PyThread_acquire_lock", "i32", f.load(line.offset(_LOCK), "ptr"), f.value("i32", 1))


def _define_worker(unit: Unit, work: Function) -> None:
    f = Function(unit, "worker", {"line": "ptr"}, flags="")
    (line,) = f.parameters
    pool = f.load(line.offset(_OWN_POOL), "ptr")
    me = f.load(line.offset(_NUMBER), "i64")
    epoch = pool.offset(_EPOCH)
    with f.loop(0, FOREVER, carried=[f.value("i64", 0)], name="job") as job:
        (seen,) = job.carried
        _spin_until(epoch, "ne", seen, _SPINS)
        with f.when(_read(epoch).equals(seen)):
            _sleep(line, epoch, seen)
        job.carried = [_read(epoch)]
        _wake_followers(pool, me)
        _update("add", pool.offset(_ACTIVE), 1)
        with f.when(_read(pool.offset(_OPEN)) > 0):
            f.call(work.name, "void", pool, me)
        _update("sub", pool.offset(_ACTIVE), 1)
    f.do("ret void")


def _define_parallel(unit: Unit, work: Function) -> None:
    """A caller that finds the pool busy works alone, and none waits for a thread that has not started on its job."""
    f = Function(unit, "parallel", {"pool": "ptr", **_JOB_FIELDS}, flags="")
    pool, task, arguments, start, stop, scratch, _ = f.parameters
    alone, shared = map(f.label, ("alone", "shared"))
    f.branch(_update("xchg", pool.offset(_BUSY), 1) > 0, alone, shared)
    f.begin(alone)
    f.call(task, "void", arguments, start, stop, scratch)
    f.do("ret void")
    f.begin(shared)
    for number, field in enumerate(f.parameters[1:]):
        f.store(pool.offset(_JOB + 8 * number), field)
    with f.loop(0, WORKERS) as owner:
        f.store(_line_of(pool, owner.index).offset(_TAKEN), f.value("i64", 0))
    _update("xchg", pool.offset(_OPEN), 1)
    _update("add", pool.offset(_EPOCH), 1)
    _wake_followers(pool, f.value("i64", 0))
    f.call(work.name, "void", pool, f.value("i64", 0))
    _update("xchg", pool.offset(_OPEN), 0)
    _spin_until(pool.offset(_ACTIVE), "eq", 0, FOREVER)
    _update("xchg", pool.offset(_BUSY), 0)
    f.do("ret void")


def _define(unit: Unit) -> None:
    work = _define_work(unit)
    _define_worker(unit, work)
    _define_parallel(unit, work)


class Pool:
    """Its threads never end, so its code and its memory are never freed. `parallel` and `address` are services."""

    def __init__(self) -> None:
        imports = python_symbols("PyThread_acquire_lock", "PyThread_release_lock")
        code = load_for_good(_define, imports | {"minormajor.yield": yield_address() or 0})
        self.parallel = code.address("parallel")
        self._worker = code.address("worker")
        self._memory = np.zeros((_WORKERS + _LINE * WORKERS) // 8, np.int64)
        self.address: int = self._memory.ctypes.data
        self.is_started = False
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        at_fork(after_in_child=self._forget_threads)

    def start(self) -> None:
        """If a thread cannot start, the others take its share."""
        pointer = ctypes.c_void_p
        new_lock = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", ctypes.pythonapi))
        with _lock:
            for worker in range(1, 1 if self.is_started else WORKERS):
                line = _WORKERS + _LINE * worker
                lock = new_lock()
                ctypes.pythonapi.PyThread_acquire_lock(pointer(lock), 1)
                for field, value in {_LOCK: lock, _OWN_POOL: self.address, _NUMBER: worker}.items():
                    self._memory[(line + field) // 8] = value
                ctypes.pythonapi.PyThread_start_new_thread(pointer(self._worker), pointer(self.address + line))
            self.is_started = True

    def _forget_threads(self) -> None:
        self._memory[:] = 0
        self.is_started = False


_lock = threading.Lock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_pools: dict[None, Pool] = {}


def the_pool() -> Pool:
    """Threads that race to make it agree on one, before any has started."""
    return _pools.get(None) or _pools.setdefault(None, Pool())
