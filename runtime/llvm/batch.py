"""Compiles modules on the other cores, while the caller writes more."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from collections.abc import Iterator

from ...ir.plan.machine import Machine
from ...ir.support.platform import at_fork
from ..host.threads import thread_count
from .engine import FULL_EFFORT, LEAST_EFFORT, Job

_WORTH_A_THREAD = 5000  # characters
_HASTE = 4  # how many times quicker the least effort is
_MOST_HELPERS = 7  # one thread of Python writes too slowly to feed more
_SWITCH_INTERVAL = 2e-4  # seconds. A helper needs the GIL between jobs, and would wait half as long as one takes.

# Held while there are helpers. A fork waits for it, since the child would inherit the locks that they hold in LLVM.
_open = threading.RLock()
at_fork(before=_open.acquire, after_in_parent=_open.release, after_in_child=_open.release)


class Batch:
    """While it is `compiling`, `add` modules. Afterwards `objects` has their code, in the same order.

    A helper ends when it finds no job waiting, so none is left behind wherever Ctrl-C stops the caller.
    """

    def __init__(self, machine: Machine) -> None:
        self.objects: list[bytes] = []
        self._machine = machine
        self._jobs: list[Job] = []
        self._waiting: queue.PriorityQueue[tuple[int, int]] = queue.PriorityQueue()  # the longest comes first
        self._helpers: list[threading.Thread] = []
        self._is_over = False  # then no job is begun

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with _open:
            usual_interval = sys.getswitchinterval()
            try:
                sys.setswitchinterval(min(usual_interval, _SWITCH_INTERVAL))
                yield
                self._work()
            finally:
                self._is_over = True
                sys.setswitchinterval(usual_interval)
                for helper in self._helpers:
                    helper.join()
        self.objects = [job.take_code() for job in self._jobs]
        self._jobs = []

    def add(self, source: str, effort: int = FULL_EFFORT) -> None:
        self._jobs.append(Job(source, self._machine, effort))
        length = len(source) // (_HASTE if effort == LEAST_EFFORT else 1)
        self._waiting.put((-length, len(self._jobs) - 1))
        if len(self._jobs) == 1 and length < _WORTH_A_THREAD:  # it is probably the only one
            return
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < min(thread_count() - 1, _MOST_HELPERS):
            self._start_helper()

    def _start_helper(self) -> None:
        """It is no daemon, since a process that exits while a thread is inside LLVM may crash."""
        helper = threading.Thread(target=self._work, name="minormajor-llvm", daemon=False)
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            helper.start()
            self._helpers.append(helper)

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while not self._is_over:
                self._jobs[self._waiting.get_nowait()[1]].run()
