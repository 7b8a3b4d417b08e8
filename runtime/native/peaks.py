"""What this machine can do, on all of native code's threads: measured once in a process, in about 0.2 s."""

from __future__ import annotations

import ctypes
import functools
import time

import numpy as np

from ..llvm import abi
from ..llvm.engine import LoadedCode, host_machine
from ..llvm.writer import Function, Unit
from .linking import object_code
from .pool import the_pool

_CHAINS = 12  # of sums that do not wait for each other: enough for two units with a latency of five cycles
_ROUNDS = 1 << 12  # in one piece of arithmetic, which then takes some ten microseconds
_PIECES = 128  # for each thread
_PIECE_BYTES = 1 << 18
_STREAMS = 4  # places that are read at once, as a kernel reads its operands
_MEMORY_BYTES = 1 << 27  # beyond the last cache of most machines
_SECONDS = 0.05  # of tries for each figure. The best counts, since a thread may be slow to get a core of its own.


def _define_arithmetic(unit: Unit) -> None:
    f = Function(unit, "arithmetic", abi.TASK, flags="")
    memory, start, stop, _ = f.parameters
    lanes = unit.vector_bytes // 4
    factor, *sums = (f.load(memory.offset(at * unit.vector_bytes), "float", lanes) for at in range(_CHAINS + 1))
    with f.loop(start * _ROUNDS, stop * _ROUNDS, carried=sums) as loop:
        loop.carried = [f.intrinsic("fmuladd", x, factor, factor) for x in loop.carried]
    for x in loop.carried:
        f.do(f"store volatile {x}, {f.alloca(unit.vector_bytes)}")
    f.do("ret void")


def _define_reading(unit: Unit) -> None:
    f = Function(unit, "reading", abi.TASK, flags="")
    memory, start, stop, _ = f.parameters
    lanes = unit.vector_bytes // 4
    share = _PIECE_BYTES // _STREAMS
    with f.loop(start * share, stop * share, unit.vector_bytes) as loop:
        for stream in range(_STREAMS):
            place = memory.offset(loop.index + stream * (_MEMORY_BYTES // _STREAMS))
            f.emit("float", lanes, f"load volatile <{lanes} x float>, {place}, align 1", pure=False)
    f.do("ret void")


@functools.cache
def machine_peaks() -> tuple[float, float]:
    """FLOPs a second in f32, and bytes a second read from main memory."""
    unit = Unit(host_machine())
    _define_arithmetic(unit)
    _define_reading(unit)
    code = LoadedCode([object_code(str(unit), unit.machine)], unit.machine, {})
    memory = np.ones(_MEMORY_BYTES // 4, np.float32)
    pool = the_pool(unit.machine.threads)
    pool.start()
    parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)(pool.parallel)

    def seconds(task: str, pieces: int) -> float:
        address = code.address(task)
        start = time.perf_counter()
        parallel(pool.address, address, memory.ctypes.data, 0, pieces, 0, 0, unit.machine.threads)
        return time.perf_counter() - start

    def best(task: str, pieces: int) -> float:
        tries = [seconds(task, pieces)]
        while sum(tries) < _SECONDS:
            tries.append(seconds(task, pieces))
        return min(tries)

    pieces = _PIECES * unit.machine.threads
    flops = 2 * pieces * _ROUNDS * _CHAINS * unit.vector_bytes // 4
    reading = best("reading", _MEMORY_BYTES // _PIECE_BYTES)
    return flops / best("arithmetic", pieces), _MEMORY_BYTES / reading
