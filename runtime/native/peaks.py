"""What this machine can do, on all of native code's threads: measured once in a process, in about 0.2 s."""

from __future__ import annotations

import ctypes
import functools
import operator
import time
from collections.abc import Callable, Sequence

import numpy as np

from ...ir.types.dtypes import F32
from ..codegen.emitter import emit_task
from ..llvm.engine import LoadedCode, host_machine
from ..llvm.unit import Unit
from ..loops.kernels import KernelBuilder, Local, Subscript, argument
from .linking import object_code
from .pool import the_pool

_CHAINS = 12  # of sums that do not wait for each other: enough for two units with a latency of five cycles
_ROUNDS = 1 << 12  # in one piece of arithmetic, which then takes some ten microseconds
_PIECES = 128  # for each thread
_PIECE_BYTES = 1 << 18
_STREAMS = 4  # places that are read at once, as a kernel reads its operands
_MEMORY_BYTES = 1 << 27  # beyond the last cache of most machines
_SECONDS = 0.05  # of tries for each figure. The best counts, since a thread may be slow to get a core of its own.
_SCRATCH_BYTES = 128  # of each thread
_MEMORY = argument("memory", 0, F32)


def _arithmetic(b: KernelBuilder, _: Subscript) -> Sequence[Local]:
    factor, *sums = (b.load(_MEMORY.after(b.lane + at * b.lanes)) for at in range(_CHAINS + 1))
    return b.fold(0, _ROUNDS, sums, lambda _, *sums: [x.multiply_add(factor, factor) for x in sums])


def _reading(b: KernelBuilder, piece: Subscript) -> Sequence[Local]:
    share = _PIECE_BYTES // _STREAMS // F32.itemsize
    apart = _MEMORY_BYTES // _STREAMS // F32.itemsize

    def add(number: Subscript, *sums: Local) -> list[Local]:
        first = _MEMORY.after(piece * share + number * b.lanes + b.lane)
        return [total + b.load(first.after(stream * apart)) for stream, total in enumerate(sums)]

    return b.fold(0, share // b.lanes, [b.number(F32, 0)] * _STREAMS, add)


def _define(unit: Unit, name: str, sums_of: Callable[[KernelBuilder, Subscript], Sequence[Local]], pieces: int) -> None:
    """Each piece stores its sums, so that LLVM keeps the work."""
    b = KernelBuilder(unit.machine)
    with b.tiles({0: pieces}) as numbers, b.side_by_side(unit.vector_bytes // F32.itemsize):
        b.put(b.scratch(F32, b.lanes).after(b.lane), functools.reduce(operator.add, sums_of(b, numbers[0])))
    emit_task(unit, b.task(name), linkage="")


@functools.cache
def machine_peaks() -> tuple[float, float]:
    """FLOPs a second in f32, and bytes a second read from main memory."""
    unit = Unit(host_machine())
    threads = unit.machine.threads
    pieces = {"arithmetic": _PIECES * threads, "reading": _MEMORY_BYTES // _PIECE_BYTES}
    _define(unit, "arithmetic", _arithmetic, pieces["arithmetic"])
    _define(unit, "reading", _reading, pieces["reading"])
    code = LoadedCode([object_code(str(unit), unit.machine)], unit.machine, {})
    memory = np.ones(_MEMORY_BYTES // 4, np.float32)
    arguments = np.array([memory.ctypes.data])
    scratch = np.empty((threads, _SCRATCH_BYTES), np.uint8)
    pool = the_pool(threads)
    pool.start()
    parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)(pool.parallel)

    def seconds(task: str) -> float:
        address = code.address(task)
        start = time.perf_counter()
        parallel(
            pool.address, address, arguments.ctypes.data, 0, pieces[task], scratch.ctypes.data, _SCRATCH_BYTES, threads
        )
        return time.perf_counter() - start

    def best(task: str) -> float:
        tries = [seconds(task)]
        while sum(tries) < _SECONDS:
            tries.append(seconds(task))
        return min(tries)

    flops = 2 * pieces["arithmetic"] * _ROUNDS * _CHAINS * unit.vector_bytes // F32.itemsize
    return flops / best("arithmetic"), _MEMORY_BYTES / best("reading")
