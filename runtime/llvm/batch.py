"""Compiles modules on the other cores, while the caller writes more."""

from __future__ import annotations

import contextlib
import queue
import threading

from ...ir.support.platform import at_fork
from ..host.threads import WORKERS
from .engine import Job
from .machine import Machine

_MOST_HELPERS = 7  # one thread of Python writes too slowly to feed more
_END = (0, -1)  # in the queue, after every job

# Held while there are helpers. A fork waits for it, since the child would inherit the locks that they hold in LLVM.
_open = threading.RLock()
at_fork(before=_open.acquire, after_in_parent=_open.release, after_in_child=_open.release)


class Batch:
    """Inside `with`, `add` modules. Afterwards `objects` has their code, in the same order."""

    def __init__(self, machine: Machine) -> None:
        self.objects: list[bytes] = []
        self._machine = machine
        self._jobs: list[Job] = []
        self._waiting: queue.PriorityQueue[tuple[int, int]] = queue.PriorityQueue()  # the longest comes first
        self._helpers: list[threading.Thread] = []
        self._is_over = False  # then no job is begun

    def __enter__(self) -> Batch:
        _open.acquire()
        return self

    def add(self, source: str) -> None:
        self._jobs.append(Job(source, self._machine))
        self._waiting.put((-len(source), len(self._jobs) - 1))
        if len(self._helpers) < min(WORKERS - 1, _MOST_HELPERS):
            helper = threading.Thread(target=self._work, name="minormajor-llvm", daemon=True)
            with contextlib.suppress(RuntimeError):  # the process may have no more threads: fewer will do
                helper.start()
                self._helpers.append(helper)

    def _work(self) -> None:
        while not self._is_over and (item := self._waiting.get()) != _END:
            self._jobs[item[1]].run()
        self._waiting.put(_END)  # for the next thread

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self._is_over = failure is not None
            self._waiting.put(_END)
            self._work()
        finally:
            self._is_over = True
            self._close()

    def _close(self) -> None:
        try:
            for helper in self._helpers:
                helper.join()
            self.objects = [job.close() for job in self._jobs]
        finally:
            _open.release()
