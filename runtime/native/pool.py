"""The threads of native code. They spin for a moment between tasks, since to wake one takes longer than most run.

A job says how many workers it is worth. The others take no notice of it, and so they sleep through a run of small jobs.
Each worker starts on its own share of a task's range, so that it meets the data that it wrote last, and then helps
with the others'. The first piece of the caller's own share is kept for it, since only it can look for Ctrl-C.

Whoever links this code starts the threads, and supplies the locks that they sleep on. In this process they are
CPython's bare threads and locks, which every system has; they never touch the interpreter. An exported library uses
POSIX's.

When several devices of JAX's run at once, each finds a pool of its own, with its part of the cores.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.support.platform import at_fork, yield_address
from ..llvm.abi import TASK
from ..llvm.cpu import pause, swap_float_mode
from ..llvm.engine import LoadedCode
from ..llvm.writer import FOREVER, Function, Unit, Value
from .linking import load_for_good, python_symbols

# The functions that it calls. Any thread may release a lock, and `ACQUIRE` takes a second argument that is always 1.
ACQUIRE, RELEASE, YIELD = "pool.acquire", "pool.release", "pool.yield"

_LINE = 128  # bytes: fields that different threads write lie this far apart
_BUSY, _EPOCH, _ACTIVE, _JOB, _FIRST_WORKER = (_LINE * n for n in range(5))
_JOB_NUMBER = 1 << 16  # the epoch counts jobs in units of this, and its low bits are the last job's count of workers
_OPEN = _EPOCH + 8  # how many workers may join the job: 0 once all of it has been taken
_SIZE = _EPOCH + 16
_NEXT = _EPOCH + 24  # the pool to try when this one is busy
_DISMISSED = _EPOCH + 32
_JOB_FIELDS = {"task": "ptr", **TASK, "stride": "i64", "workers": "i64"}
# Each worker has a line: how much of its share is taken, whether it sleeps, the lock that it sleeps on, and who it is.
_TAKEN, _ASLEEP, _LOCK, _OWN_POOL, _NUMBER = (8 * n for n in range(5))
_GRAINS = 16  # pieces of a share, which is how finely the threads can even out their work
_SPINS = 300  # rounds of a microsecond or two, before a thread sleeps
_PAUSES = 32  # in one round


def _read(pointer: Value) -> Value:
    return pointer.function.emit("i64", 1, f"load atomic i64, {pointer} seq_cst, align 8", pure=False)


def _size(pool: Value) -> Value:
    return pool.function.load(pool.offset(_SIZE), "i64")


def _line_of(pool: Value, worker: Value) -> Value:
    return pool.offset(worker * _LINE + _FIRST_WORKER)


def _spin_until(f: Function, test: Callable[[], Value], rounds: int) -> None:
    """Wait until the test holds, or the rounds are over."""
    done = f.label("done")
    with f.scope(), f.loop(0, rounds, name="round"):
        with f.loop(0, _PAUSES, name="spin"):
            again = f.label("again")
            f.branch(test(), done, again)
            f.begin(again)
            pause(f)
        if f.unit.machine.library or yield_address():
            f.call(YIELD, "i32")
    f.jump(done)
    f.begin(done)


def _grain(count: Value, workers: Value) -> Value:
    return count // (workers * _GRAINS) + 1


def _define_work(unit: Unit) -> Function:
    f = Function(unit, "work", {"pool": "ptr", "me": "i64"})
    pool, me = f.parameters
    job = (f.load(pool.offset(_JOB + 8 * number), kind) for number, kind in enumerate(_JOB_FIELDS.values()))
    task, arguments, start, stop, scratch, stride, size = job
    count = stop - start
    grain = _grain(count, size)
    with f.loop(0, size, name="turn") as turn:
        owner = (me + turn.index) % size
        first = start + count * owner // size
        last = start + count * (owner + 1) // size
        take, run, empty = map(f.label, ("take", "run", "empty"))
        f.jump(take)
        f.begin(take)
        taken = first + f.atomic("add", _line_of(pool, owner).offset(_TAKEN), grain)
        f.branch(taken < last, run, empty)
        f.begin(run)
        f.call(task, "void", arguments, taken, f.intrinsic("smin", taken + grain, last), scratch.offset(me * stride))
        f.jump(take)
        f.begin(empty)
    f.ret()
    return f


def _wake(line: Value) -> None:
    f = line.function
    with f.when(_read(line.offset(_ASLEEP)) > 0), f.when(f.atomic("xchg", line.offset(_ASLEEP), 0) > 0):
        f.call(RELEASE, "void", f.load(line.offset(_LOCK), "ptr"))


def _announce(pool: Value, workers: Value) -> None:
    epoch = pool.offset(_EPOCH)
    pool.function.atomic("xchg", epoch, (_read(epoch) & -_JOB_NUMBER) + _JOB_NUMBER + workers)


def _wake_followers(pool: Value, me: Value, workers: Value) -> None:
    """Worker n wakes 2n + 1 and 2n + 2, so that no one thread pays for waking them all."""
    f = pool.function
    with f.loop(me * 2 + 1, f.intrinsic("smin", me * 2 + 3, workers), name="follower") as follower:
        _wake(_line_of(pool, follower.index))


def _sleep(line: Value, is_called: Callable[[], Value]) -> None:
    """Until a job calls for this worker. Whoever clears the flag owes the lock a release, unless that is we."""
    f = line.function
    f.atomic("xchg", line.offset(_ASLEEP), 1)
    with f.when(is_called(), [f.value("i64", 0)]) as withdrawn:
        withdrawn.carried = [f.atomic("xchg", line.offset(_ASLEEP), 0)]
    with f.when(withdrawn.carried[0].equals(0)):
        f.call(ACQUIRE, "i32", f.load(line.offset(_LOCK), "ptr"), f.value("i32", 1))


def _define_worker(unit: Unit, work: Function) -> None:
    f = Function(unit, "worker", {"line": "ptr"}, flags="")
    (line,) = f.parameters
    pool = f.load(line.offset(_OWN_POOL), "ptr")
    me = f.load(line.offset(_NUMBER), "i64")
    epoch = pool.offset(_EPOCH)
    swap_float_mode(f)
    with f.loop(0, FOREVER, carried=[f.value("i64", 0)], name="job") as job:
        (seen,) = job.carried

        def is_called() -> Value:
            now = _read(epoch)
            return now.compare("ne", seen) & (now % _JOB_NUMBER > me)

        _spin_until(f, is_called, _SPINS)
        with f.when(~is_called()):
            _sleep(line, is_called)
        job.carried = [_read(epoch)]
        f.ret_if(_read(pool.offset(_DISMISSED)) > 0)
        _wake_followers(pool, me, job.carried[0] % _JOB_NUMBER)
        f.atomic("add", pool.offset(_ACTIVE), 1)
        with f.when(_read(pool.offset(_OPEN)) > me):
            f.call(work.name, "void", pool, me)
        f.atomic("sub", pool.offset(_ACTIVE), 1)
    f.ret()


def _define_parallel(unit: Unit, work: Function) -> None:
    """A caller that finds every pool busy works alone, and none waits for a thread that has not started on its job."""
    f = Function(unit, "parallel", {"pool": "ptr", **_JOB_FIELDS}, flags="")
    pool, task, arguments, start, stop, scratch, _, wanted = f.parameters
    f.ret_if(stop - start < 2, lambda: f.call(task, "void", arguments, start, stop, scratch))
    alone, shared = map(f.label, ("alone", "shared"))
    f.branch(f.atomic("xchg", pool.offset(_BUSY), 1) > 0, alone, shared)
    f.begin(alone)
    other = f.load(pool.offset(_NEXT), "ptr")
    f.ret_if(other.compare("ne", 0), lambda: f.call(f.name, "void", other, *f.parameters[1:]))
    f.call(task, "void", arguments, start, stop, scratch)
    f.ret()
    f.begin(shared)
    workers = f.intrinsic("smin", f.intrinsic("smin", wanted, _size(pool)), stop - start)  # so no share is empty
    for number, field in enumerate([*f.parameters[1:-1], workers]):
        f.store(pool.offset(_JOB + 8 * number), field)
    with f.loop(0, workers) as owner:
        f.store(_line_of(pool, owner.index).offset(_TAKEN), f.value("i64", 0))
    kept = _grain(stop - start, workers)
    f.store(_line_of(pool, f.value("i64", 0)).offset(_TAKEN), kept)
    f.atomic("xchg", pool.offset(_OPEN), workers)
    _announce(pool, workers)
    _wake_followers(pool, f.value("i64", 0), workers)
    f.call(task, "void", arguments, start, start + kept, scratch)
    f.call(work.name, "void", pool, f.value("i64", 0))
    f.atomic("xchg", pool.offset(_OPEN), 0)
    _spin_until(f, lambda: _read(pool.offset(_ACTIVE)).equals(0), FOREVER)
    f.atomic("xchg", pool.offset(_BUSY), 0)
    f.ret()


def define_pool(unit: Unit) -> None:
    """The service `parallel`, and `worker`, which a thread runs on its line."""
    work = _define_work(unit)
    _define_worker(unit, work)
    _define_parallel(unit, work)


def pool_bytes(size: Any) -> Any:
    """Of a number, or of a value in code. A pool starts as zeros."""
    return _FIRST_WORKER + _LINE * size


def enlist(pool: Value, worker: Value, lock: Value) -> Value:
    """Code that fills in a worker's line, and gives that. The lock must be held."""
    line = _line_of(pool, worker)
    for field, value in {_LOCK: lock, _OWN_POOL: pool, _NUMBER: worker}.items():
        pool.function.store(line.offset(field), value)
    return line


def set_size(pool: Value, size: Value) -> None:
    """Code to run before the first job. The caller's thread counts as worker 0."""
    pool.function.store(pool.offset(_SIZE), size)


def dismiss(pool: Value) -> None:
    """Code that has the workers of an idle pool return."""
    f = pool.function
    f.atomic("xchg", pool.offset(_DISMISSED), 1)
    _announce(pool, _size(pool))
    with f.loop(1, _size(pool), name="worker") as worker:
        _wake(_line_of(pool, worker.index))


@functools.cache
def _code() -> LoadedCode:
    acquire, release = python_symbols("PyThread_acquire_lock", "PyThread_release_lock").values()
    return load_for_good(define_pool, {ACQUIRE: acquire, RELEASE: release, YIELD: yield_address() or 0})


class Pool:
    """Its threads never end, so its memory is never freed. `parallel` and `address` are services."""

    def __init__(self, size: int, other: Pool | None) -> None:
        self.parallel = _code().address("parallel")
        self._worker = _code().address("worker")
        self._size = size
        self._other = other
        self._memory = np.zeros(pool_bytes(size) // 8, np.int64)
        self.address: int = self._memory.ctypes.data
        self._forget_threads()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        at_fork(after_in_child=self._forget_threads)

    def start(self) -> None:
        """If a thread cannot start, the others take its share."""
        pointer = ctypes.c_void_p
        new_lock = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", ctypes.pythonapi))
        with _lock:
            for worker in self._unstarted:  # an iterator, so that no worker starts twice after Ctrl-C
                line = _FIRST_WORKER + _LINE * worker
                lock = new_lock()
                ctypes.pythonapi.PyThread_acquire_lock(pointer(lock), 1)
                for field, value in {_LOCK: lock, _OWN_POOL: self.address, _NUMBER: worker}.items():
                    self._memory[(line + field) // 8] = value
                ctypes.pythonapi.PyThread_start_new_thread(pointer(self._worker), pointer(self.address + line))
        if self._other:
            self._other.start()
        self.is_started = True

    def _forget_threads(self) -> None:
        self._memory[:] = 0
        self._memory[_SIZE // 8] = self._size
        self._memory[_NEXT // 8] = self._other.address if self._other else 0
        self._unstarted = iter(range(1, self._size))
        self.is_started = False


_lock = threading.Lock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_pools: dict[tuple[int, int], Pool] = {}


def the_pool(threads: int, callers: int = 1) -> Pool:
    """The first of a chain, with a pool for each of the callers. Threads that race to make it agree on one."""
    if (threads, callers) not in _pools:
        size = max(1, threads // callers)
        pool = Pool(size, None)
        for _ in range(1, callers if size > 1 else 1):
            pool = Pool(size, pool)
        _pools.setdefault((threads, callers), pool)
    return _pools[threads, callers]
