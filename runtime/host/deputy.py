"""A thread that does other threads' jobs, in the order that they come."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ...ir.support.platform import at_fork

T = TypeVar("T")


class Deputy:
    """It starts with its first job, and a process that exits waits for it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._renew()
        at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._executor = ThreadPoolExecutor(1, self._name)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """The caller does the job itself if the process may have no more threads, or is exiting."""
        try:
            return self._executor.submit(job)
        except RuntimeError:
            self._executor.shutdown(wait=False, cancel_futures=True)
        outcome: Future[T] = Future()
        outcome.set_result(job())
        return outcome
