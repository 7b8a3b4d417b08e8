"""Launching tasks from the code of a program."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from ..host.threads import WORKERS
from ..llvm import pool as threads
from ..llvm.abi import SCRATCH, SHARED, STRIDE
from ..llvm.writer import Function, Unit, Value

T = TypeVar("T")


class Launcher:
    """What the code of a step may ask of its program. `f` is the function that is being written."""

    f: Function

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.scratch_bytes = self.shared_bytes = 0
        self.threaded = self.inlining = False
        self._written: dict[Hashable, Any] = {}

    def word(self, number: int, element: str = "ptr") -> Value:
        """One word of the call's frame, which is the first parameter of each function of a program."""
        return self.f.load(self.f.parameters[0].offset(8 * number), element)

    def launch(
        self, task: str | int, arguments: Sequence[Value], count: int, parallel: bool, scratch_bytes: int = 0
    ) -> None:
        """Run a task (see `threads`), by name or by address, over range(count). Each argument takes 8 bytes."""
        f = self.f
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        block = f.alloca(8 * len(arguments))
        callee = Value(f, "ptr", 1, f"@{task}") if isinstance(task, str) else f.value("ptr", task)
        for number, argument in enumerate(arguments):
            f.store(block.offset(8 * number), argument)
        if parallel and WORKERS > 1 and count > 1:
            self.threaded = True
            entry, pool = (f.value("ptr", address) for address in threads.addresses())
            f.call(
                entry, "void", pool, callee, block, f.value("i64", count), self.word(SCRATCH), self.word(STRIDE, "i64")
            )
        elif self.inlining and scratch_bytes <= 1024:
            f.do(f"call void {callee.ref}({block}, i64 0, i64 {count}, {f.alloca(scratch_bytes)}) alwaysinline")
        else:
            f.call(callee, "void", block, f.value("i64", 0), f.value("i64", count), self.word(SCRATCH))

    def shared_scratch(self, nbytes: int) -> Value:
        """Memory that all the tasks of one step see."""
        self.shared_bytes = max(self.shared_bytes, nbytes)
        return self.word(SHARED) if nbytes else self.f.value("ptr", 0)

    def once(self, key: Hashable, write: Callable[[], T]) -> T:
        """A model's layers, or an unrolled loop's rounds, share their code."""
        if key not in self._written:
            self._written[key] = write()
        return self._written[key]
