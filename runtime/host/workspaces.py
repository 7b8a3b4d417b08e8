"""The memory that a call works in. All programs share the large blocks, so idle memory follows the largest call."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from ...ir.values.memory import ALLOCATOR

Setup = TypeVar("Setup")

PRIVATE_UP_TO = 1 << 18  # bytes. A call on so little is short enough to feel the microsecond that sharing takes.
KEPT_UP_TO = 1 << 28  # a larger block is given back after each call


class _Workspace:
    """Memory that one call uses at a time, and what each program has set up in it."""

    def __init__(self, nbytes: int) -> None:
        self.memory = ALLOCATOR.allocate(nbytes)
        self.setups: weakref.WeakKeyDictionary[Workspaces[Any], Any] = weakref.WeakKeyDictionary()


_idle_blocks: list[_Workspace] = []


class Workspaces(Generic[Setup]):
    """One program's. Threads that call it at once each get their own.

    `set_up` makes what a call needs from a block of memory: views of it, say. That must not refer to the program.
    """

    def __init__(self, nbytes: int, set_up: Callable[[np.ndarray], Setup]) -> None:
        self.idle: list[Setup] = []  # private ones. The hot path takes and returns these by itself.
        self.nbytes = nbytes
        self._set_up = set_up
        if nbytes > PRIVATE_UP_TO:
            weakref.finalize(self, _drop_unused_blocks).atexit = False

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """`call(setup, *arguments)`, when no private workspace is idle."""
        if self.nbytes <= PRIVATE_UP_TO:
            setup = self._set_up(ALLOCATOR.allocate(self.nbytes))
            results = call(setup, *arguments)
            self.idle.append(setup)
            return results
        block = _take_block(self.nbytes)
        if self not in block.setups:
            block.setups[self] = self._set_up(block.memory)
        results = call(block.setups[self], *arguments)
        if block.memory.size <= KEPT_UP_TO:
            _idle_blocks.append(block)
        return results


def _take_block(nbytes: int) -> _Workspace:
    """An idle block that is too small makes way for a larger one."""
    try:
        block = _idle_blocks.pop()
    except IndexError:
        return _Workspace(nbytes)
    if block.memory.size >= nbytes:
        return block
    del block
    return _Workspace(nbytes)


def _drop_unused_blocks() -> None:
    """When a program dies, so do the blocks that no other program needs half of."""
    for _ in range(len(_idle_blocks)):
        _keep_if_needed()
    ALLOCATOR.trim(0)


def _keep_if_needed() -> None:
    try:
        block = _idle_blocks.pop(0)
    except IndexError:  # another thread took it
        return
    if any(2 * user.nbytes >= block.memory.size for user in list(block.setups)):
        _idle_blocks.append(block)
