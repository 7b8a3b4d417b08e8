"""The threads of native code. They spin for a moment between kernels, since to wake one takes longer than most run.

A task is `void task(ptr arguments, i64 start, i64 stop, ptr scratch)`. Each thread starts on its own share of the
range, so that it meets the data that it wrote last, and then helps with the others'.
"""

from __future__ import annotations

import ctypes
import os
import threading

import numpy as np

from ..host.threads import WORKERS
from .engine import MachineCode, host_features
from .writer import Function, Unit, Value

TASK = {"arguments": "ptr", "start": "i64", "stop": "i64", "scratch": "ptr"}
_LINE = 128  # bytes: fields that different threads write lie this far apart
_BUSY, _EPOCH, _ACTIVE, _SLEEPERS, _JOB, _MUTEX, _WAKE, _CURSORS = (_LINE * n for n in range(8))
_OPEN = _EPOCH + 8
_FIELDS = {"task": "ptr", "arguments": "ptr", "count": "i64", "scratch": "ptr", "stride": "i64"}
_SPINS = 300  # rounds of a microsecond or two, before a thread sleeps


def _read(pointer: Value) -> Value:
    return pointer.function.emit("i64", 1, f"load atomic i64, {pointer} seq_cst, align 8", pure=False)


def _update(operation: str, pointer: Value, value: Value | int) -> Value:
    f = pointer.function
    return f.emit("i64", 1, f"atomicrmw {operation} {pointer}, {f.value('i64', value)} seq_cst", pure=False)


def _spin(f: Function, pointer: Value, stale: Value | int, until_equal: bool, rounds: int, done: str) -> None:
    """Jump to `done` once the word at `pointer` has changed from, or come to, `stale`."""
    with f.loop(0, rounds, name="round"):
        with f.loop(0, 32, name="spin"):
            again = f.label("again")
            f.branch(_read(pointer).compare("eq" if until_equal else "ne", stale), done, again)
            f.begin(again)
            if "sse2" in f.unit.features:
                f.call("llvm.x86.sse2.pause", "void")
        f.call("sched_yield", "i32")


def _define_work(unit: Unit) -> Function:
    f = Function(unit, "work", {"pool": "ptr", "me": "i64"})
    pool, me = f.parameters
    task, arguments, count, scratch, stride = (
        f.load(pool.offset(_JOB + 8 * n), t) for n, t in enumerate(_FIELDS.values())
    )
    grain, mine = count // (16 * WORKERS) + 1, scratch.offset(me * stride)
    with f.loop(0, WORKERS, name="turn") as turn:
        owner = (me + turn.index) % WORKERS
        first, last = count * owner // WORKERS, count * (owner + 1) // WORKERS
        take, run, empty = f.label("take"), f.label("run"), f.label("empty")
        f.jump(take)
        f.begin(take)
        start = first + _update("add", pool.offset(owner * _LINE + _CURSORS), grain)
        f.branch(start < last, run, empty)
        f.begin(run)
        f.call(task, "void", arguments, start, f.intrinsic("smin", start + grain, last), mine)
        f.jump(take)
        f.begin(empty)
    f.do("ret void")
    return f


def _define_worker(unit: Unit, work: Function) -> None:
    f = Function(unit, "worker", {"ticket": "ptr"}, "ptr", flags="")
    pool, me = f.load(f.parameters[0], "ptr"), f.load(f.parameters[0].offset(8), "i64")
    epoch, mutex = pool.offset(_EPOCH), pool.offset(_MUTEX)
    with f.loop(0, 2**63 - 1, carried=[f.value("i64", 0)], name="job") as job:
        awake = f.label("awake")
        with f.scope():
            _spin(f, epoch, job.carried[0], False, _SPINS, awake)
            f.call("pthread_mutex_lock", "i32", mutex)
            _update("add", pool.offset(_SLEEPERS), 1)
            with f.when(_read(epoch).equals(job.carried[0])):
                f.call("pthread_cond_wait", "i32", pool.offset(_WAKE), mutex)
            _update("sub", pool.offset(_SLEEPERS), 1)
            f.call("pthread_mutex_unlock", "i32", mutex)
        f.jump(awake)
        f.begin(awake)
        job.carried = [_read(epoch)]
        _update("add", pool.offset(_ACTIVE), 1)
        with f.when(_read(pool.offset(_OPEN)) > 0):
            f.call(work.name, "void", pool, me)
        _update("sub", pool.offset(_ACTIVE), 1)
    f.do("ret ptr null")


def _define_parallel(unit: Unit, work: Function) -> None:
    """A caller that finds the pool busy works alone, and none waits for a thread that has not started on its job."""
    f = Function(unit, "parallel", {"pool": "ptr", **_FIELDS}, flags="")
    pool, task, arguments, count, scratch, _ = f.parameters
    alone, shared, done = f.label("alone"), f.label("shared"), f.label("done")
    f.branch(_update("xchg", pool.offset(_BUSY), 1) > 0, alone, shared)
    f.begin(alone)
    f.call(task, "void", arguments, f.value("i64", 0), count, scratch)
    f.do("ret void")
    f.begin(shared)
    for number, field in enumerate(f.parameters[1:]):
        f.store(pool.offset(_JOB + 8 * number), field)
    with f.loop(0, WORKERS) as owner:
        f.store(pool.offset(owner.index * _LINE + _CURSORS), f.value("i64", 0))
    _update("xchg", pool.offset(_OPEN), 1)
    _update("add", pool.offset(_EPOCH), 1)
    with f.when(_read(pool.offset(_SLEEPERS)) > 0):
        f.call("pthread_mutex_lock", "i32", pool.offset(_MUTEX))
        f.call("pthread_mutex_unlock", "i32", pool.offset(_MUTEX))
        f.call("pthread_cond_broadcast", "i32", pool.offset(_WAKE))
    f.call(work.name, "void", pool, f.value("i64", 0))
    _update("xchg", pool.offset(_OPEN), 0)
    with f.scope():
        _spin(f, pool.offset(_ACTIVE), 0, True, 2**63 - 1, done)
    f.jump(done)
    f.begin(done)
    _update("xchg", pool.offset(_BUSY), 0)
    f.do("ret void")


class _Pool:
    """Its threads never touch Python and never end, so its code and its memory are never freed."""

    def __init__(self) -> None:
        unit = Unit(host_features())
        work = _define_work(unit)
        _define_worker(unit, work)
        _define_parallel(unit, work)
        self.code = MachineCode(str(unit), unit.features, effort=0)
        self.memory = np.zeros((_CURSORS + _LINE * WORKERS) // 8, np.int64)
        self.tickets = np.array([(self.memory.ctypes.data, me) for me in range(WORKERS)], np.int64)
        self.started = False
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def start(self) -> None:
        libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
        libc.pthread_mutex_init(pointer(self.memory.ctypes.data + _MUTEX), None)
        libc.pthread_cond_init(pointer(self.memory.ctypes.data + _WAKE), None)
        for ticket in self.tickets[1:]:  # if one cannot start, the others take its share
            libc.pthread_create(
                ctypes.byref(pointer()), None, pointer(self.code.address("worker")), pointer(ticket.ctypes.data)
            )
        self.started = True


_pool: _Pool | None = None
_lock = threading.Lock()


def addresses() -> tuple[int, int]:
    """Of `void parallel(ptr pool, ptr task, ptr arguments, i64 count, ptr scratch, i64 stride)`, and of the pool."""
    global _pool
    with _lock:
        _pool = _pool or _Pool()
    return _pool.code.address("parallel"), _pool.memory.ctypes.data


def ensure_started() -> None:
    if _pool is not None and not _pool.started:
        with _lock:
            if not _pool.started:
                _pool.start()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _pool is not None:
        _pool.memory[:], _pool.started = 0, False


os.register_at_fork(after_in_child=_after_fork)
