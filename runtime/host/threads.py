"""The number of threads, and the pool that NumPy's kernels run on."""

from __future__ import annotations

import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable

import numpy as np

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


_pool = _PythonPool()


def _after_fork() -> None:
    global _pool
    _pool = _PythonPool()


at_fork(after_in_child=_after_fork)
