"""The threads of native code: a job gets as many workers as it is worth."""

import ctypes
import threading
import time

import cores

import minormajor as mm
from minormajor.runtime.codegen.launcher import workers_for
from minormajor.runtime.loops.cuts import PARALLEL_WORK
from minormajor.runtime.native.pool import the_pool

WORD = ctypes.c_int64


def test_a_job_runs_on_as_many_workers_as_it_asks_for():
    pool = the_pool(6)
    pool.start()
    parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)(pool.parallel)
    for wanted in (2, 6, 3, 1000, 2, 5):
        expected = min(wanted, 6)
        together = threading.Barrier(expected, timeout=30)
        workers, indices = set(), []

        def task(_, start, stop, worker, together=together, workers=workers, indices=indices):
            if worker not in workers:
                workers.add(worker)
                together.wait()
            indices.extend(range(start, stop))

        callback = ctypes.CFUNCTYPE(None, *[WORD] * 4)(task)
        parallel(pool.address, callback, 0, 0, 500, 0, 1, wanted)  # with a stride of 1, scratch is the worker's number
        assert workers == set(range(expected)) and sorted(indices) == list(range(500))


def test_the_caller_gets_the_first_index_however_late_it_starts():
    """In a loop that never ends, nothing else could see Ctrl-C. A worker that wakes often takes the caller's core."""
    pool = the_pool(6)
    pool.start()
    parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)(pool.parallel)
    taken = []
    callback = ctypes.CFUNCTYPE(None, *[WORD] * 4)(lambda _, *piece: taken.append(piece))
    for count in [2, 3, 6, 7, 100, 1000] * 40:
        taken.clear()
        time.sleep(0.002)  # the workers fall asleep
        parallel(pool.address, callback, 0, 5, 5 + count, 0, 1, 6)
        assert [at for start, stop, _ in sorted(taken) for at in range(start, stop)] == list(range(5, 5 + count))
        assert min(taken)[2] == 0


def test_workers_are_in_proportion_to_the_work():
    assert [workers_for(100, times * PARALLEL_WORK) for times in (1, 4, 1000)] == [2, 8, 100]


def test_the_model_of_many_cores_follows_the_cuts():
    def speed_up(function, size):
        (ratio,) = cores.speed_ups(mm.trace(function, mm.Shape("f32", [size])), [16])
        return ratio

    assert speed_up(mm.numpy.exp, 100) == 1
    assert all(8 < speed_up(function, 1 << 22) <= 16 for function in (mm.numpy.exp, mm.numpy.cumsum, mm.numpy.sort))
