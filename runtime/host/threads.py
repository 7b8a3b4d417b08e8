"""The number of threads, the pool that NumPy's kernels run on, and the guard that holds BLAS to one thread."""

from __future__ import annotations

import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from ...ir.support.errors import require
from ...ir.support.float_mode import set_ieee_mode
from ...ir.support.platform import at_fork
from ...ir.support.quotas import usable_cpus

PythonTask = Callable[[int, int], object]


@functools.cache
def thread_count() -> int:
    """Of this process. Compiled code takes its own from its target's machine."""
    if setting := os.environ.get("MINORMAJOR_THREADS"):
        valid = setting.isdecimal() and len(setting) < 5 and int(setting) > 0
        require(valid, "MINORMAJOR_THREADS must be a count from 1 to 9999, not {!r}", setting)
        return int(setting)
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # launchers set it to share a machine
    return min(usable_cpus(), int(outermost) or sys.maxsize) if outermost.isdecimal() else usable_cpus()


_UFUNC_BUFFER = 1024  # elements. NumPy copies broadcast rows that are shorter than this: by default, nearly all.


class _ParallelJob:
    def __init__(self, task: PythonTask, count: int) -> None:
        self.task: PythonTask | None = task  # None once nobody may start another index
        self.errors: list[BaseException] = []
        self.blas_limits = serial_blas.limits_of_this_thread()  # helpers follow the caller
        self._count = count
        self._indices = itertools.count()

    def work(self, worker: int) -> None:
        try:
            while (task := self.task) and (index := next(self._indices)) < self._count:
                task(worker, index)
        except BaseException as error:
            self.task = None
            self.errors.append(error)


class _Helper(threading.Thread):
    def __init__(self, worker: int) -> None:
        super().__init__(name=f"minormajor-{worker}", daemon=True)
        self.jobs: queue.SimpleQueue[_ParallelJob] = queue.SimpleQueue()
        self.working = threading.Lock()
        self._worker = worker

    def run(self) -> None:
        set_ieee_mode()
        np.seterr(all="ignore")
        np.setbufsize(_UFUNC_BUFFER)
        while True:
            job = self.jobs.get()
            with self.working:
                for limit in job.blas_limits:
                    limit.write(1)
                job.work(self._worker)


class _PythonPool:
    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._helpers: list[_Helper] = []

    def run(self, job: _ParallelJob, helpers: int) -> None:
        try:
            self._grow(helpers)
            for helper in self._helpers[:helpers]:
                helper.jobs.put(job)
            job.work(0)
        finally:
            job.task = None  # so a helper that wakes late finds nothing to do, and needs no waiting for
            while not self._wait(job):
                pass
        if job.errors:
            try:
                raise next((error for error in job.errors if not isinstance(error, Exception)), job.errors[0])
            finally:
                job.errors.clear()  # idle helpers keep the job, and a traceback would keep the caller's arrays

    def _grow(self, helpers: int) -> None:
        while len(self._helpers) < helpers:
            helper = _Helper(len(self._helpers) + 1)
            try:
                helper.start()
            except RuntimeError:  # the process may have no more threads: fewer will do
                return
            self._helpers.append(helper)

    def _wait(self, job: _ParallelJob) -> bool:
        """Helpers write the caller's buffers, so not even Ctrl-C may return before they stop."""
        try:
            for helper in self._helpers:
                with helper.working:
                    pass
        except BaseException as interruption:
            job.errors.append(interruption)
            return False
        return True


def parallel(task: PythonTask, count: int) -> None:
    """Run `task(worker, index)` for each index below `count`. The caller takes part, as worker 0.

    Within one call, no two threads have the same `worker`. A caller that finds the pool busy works alone.
    """
    if count == 1:
        task(0, 0)
        return
    pool = _pool
    with np.errstate(all="ignore"):  # which also puts the buffer size back
        np.setbufsize(_UFUNC_BUFFER)
        if count < 2 or thread_count() < 2 or not pool.in_use.acquire(blocking=False):
            for index in range(count):
                task(0, index)
            return
        try:
            pool.run(_ParallelJob(task, count), min(count, thread_count()) - 1)
        finally:
            pool.in_use.release()


class _BlasLimit(NamedTuple):
    """One library's count of threads."""

    read: Callable[[], int]
    write: Callable[[int], object]
    is_per_thread: bool  # or else it is the whole process's


def _limit_of(library: Any) -> _BlasLimit:
    """`library` is one of threadpoolctl's controllers."""
    if library.internal_api == "openblas" and library.threading_layer != "openmp":
        # Since 3.8, threadpoolctl lets the first thread that sets this limit own it, and ignores every other.
        names = (name.replace("_get_", "_set_") for name in library.check_symbols)
        write = next(getattr(library.dynlib, name) for name in names if hasattr(library.dynlib, name))
        return _BlasLimit(library.get_num_threads, write, is_per_thread=False)
    return _BlasLimit(library.get_num_threads, library.set_num_threads, _is_per_thread(library))


def _is_per_thread(library: Any) -> bool:
    """For MKL and OpenMP, that depends on their versions and on threadpoolctl's. So it is tried."""
    before = library.get_num_threads()
    other = threading.Thread(target=library.set_num_threads, args=[1 if before != 1 else 2])
    other.start()
    other.join()
    is_unchanged = library.get_num_threads() == before
    library.set_num_threads(before)
    return is_unchanged


@functools.cache
def _blas_limits(with_scipy: bool) -> list[_BlasLimit]:
    """Looking takes milliseconds, so `with_scipy` is the cache's key: SciPy brings a BLAS of its own."""
    return list(map(_limit_of, threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers))


class _Hold:
    """Keeps some limits at 1 from the first `enter` to the last `leave`."""

    def __init__(self) -> None:
        self.saved: list[tuple[_BlasLimit, int]] = []
        self._inside = 0

    def enter(self, limits: Iterable[_BlasLimit]) -> None:
        if not self._inside:
            self.saved += [(limit, limit.read()) for limit in limits]
            for limit, _ in self.saved:
                limit.write(1)
        self._inside += 1

    def leave(self) -> None:
        self._inside = max(self._inside - 1, 0)
        if not self._inside:
            self.restore()

    def restore(self) -> None:
        while self.saved:
            limit, threads = self.saved.pop()
            if limit.read() == 1:  # or else the user has set it meanwhile
                limit.write(threads)


class _ThreadsHold(_Hold, threading.local):
    """Each thread sees one of its own."""


class _SerialBlas:
    """While anyone is inside, BLAS runs each call on the thread that makes it.

    OpenBLAS's threads spin long after a call, on the cores that ours need next, and their number changes its sums.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._shared = _Hold()
        self._own = _ThreadsHold()

    def __enter__(self) -> None:
        with self._lock:
            limits = _blas_limits("scipy.linalg" in sys.modules)
            self._shared.enter(limit for limit in limits if not limit.is_per_thread)
            self._own.enter(limit for limit in limits if limit.is_per_thread)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._own.leave()
            self._shared.leave()

    def limits_of_this_thread(self) -> list[_BlasLimit]:
        return [limit for limit, _ in self._own.saved]

    def forget_other_threads(self) -> None:
        self._shared.restore()
        self._lock = threading.RLock()
        self._shared = _Hold()


_pool = _PythonPool()
serial_blas = _SerialBlas()


def _after_fork() -> None:
    global _pool
    _pool = _PythonPool()
    serial_blas.forget_other_threads()


at_fork(after_in_child=_after_fork)
