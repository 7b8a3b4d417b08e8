"""A library's threads: the pool of `native`, on POSIX threads.

The threads' scratch belongs to the team and not to a workspace, so no change of their number makes a workspace too
small. One call at a time holds the team; a call that finds it held runs on its own thread.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char, c_int64, c_void_p

from ...ir.values.memory import ALIGNMENT, aligned_size
from ..llvm.structs import Fields, struct
from ..llvm.writer import FOREVER, Function, Unit, Value
from ..native import pool
from ..native.artifact import Manifest

_MOST_THREADS = 1024
_OPAQUE = c_char * 128  # room for a mutex or a condition variable on any system
_RETRY_MICROSECONDS = 100
_TEAM = "team"

# A semaphore, which macOS lacks, and the thread that sleeps on it.
_Worker = struct("Worker", mutex=_OPAQUE, condition=_OPAQUE, is_released=c_int64, thread=c_void_p)
_WORKER_BYTES = aligned_size(ctypes.sizeof(_Worker))
_Team = struct(
    "Team",
    is_held=c_int64,
    size=c_int64,  # 0 while it has no memory
    has_hooks=c_int64,
    memory=c_void_p,  # one allocation, in which the others lie
    pool=c_void_p,
    workers=c_void_p,
    scratch=c_void_p,
)


def team_of(f: Function) -> Fields:
    return Fields(_Team, f.address_of(_TEAM))


def try_to_hold(team: Fields) -> Value:
    return team.pointer.function.atomic("xchg", team.address_of("is_held"), 1).equals(0)


def let_go(team: Fields) -> None:
    team.pointer.function.atomic("xchg", team.address_of("is_held"), 0)


def write_set_threads(f: Function, manifest: Manifest) -> None:
    """It waits for a call that holds the team. If memory or threads are short, the team is smaller than was asked."""
    unit = f.unit
    unit.define_zeros(_TEAM, ctypes.sizeof(_Team))
    _define_locks(unit)
    pool.define_pool(unit)
    disband = _define_disband(unit)
    team = team_of(f)
    size = f.intrinsic("smin", f.parameters[0].resize("i64", signed=True), _MOST_THREADS)
    held = f.label("held")
    with f.loop(0, FOREVER, name="attempt"):
        wait = f.label("wait")
        f.branch(try_to_hold(team), held, wait)
        f.begin(wait)
        f.call_c("usleep", "i32", f.value("i32", _RETRY_MICROSECONDS))
    f.jump(held)
    f.begin(held)
    with f.when(size.compare("ne", team["size"])):
        f.call(disband, "void")
        with f.when(size > 1):
            _install_hooks(team, disband)
            _gather(team, size, manifest)
    let_go(team)


def _gather(team: Fields, size: Value, manifest: Manifest) -> None:
    f = size.function
    workers_at = pool.pool_bytes(size)
    scratch_at = workers_at + size * _WORKER_BYTES
    scratch_bytes = f.intrinsic("smax", size * aligned_size(manifest.scratch_bytes), manifest.total_scratch_bytes)
    memory = f.call_c("calloc", "ptr", scratch_at + scratch_bytes + ALIGNMENT, size.like(1))
    with f.when(memory.compare("ne", 0)):
        start = memory.aligned(ALIGNMENT)
        team["memory"] = memory
        team["pool"] = start
        team["workers"] = start.offset(workers_at)
        team["scratch"] = start.offset(scratch_at)
        null = f.value("ptr", 0)
        with f.loop(1, size, carried=[size.like(1)], name="attempt") as attempt:
            (started,) = attempt.carried
            worker = _worker(team, started)
            f.call_c("pthread_mutex_init", "i32", worker.address_of("mutex"), null)
            f.call_c("pthread_cond_init", "i32", worker.address_of("condition"), null)
            line = pool.enlist(start, started, worker.pointer)
            error = f.call_c("pthread_create", "i32", worker.address_of("thread"), null, f.address_of("worker"), line)
            attempt.carried = [started + error.equals(0).resize("i64")]
        team["size"] = attempt.carried[0]
        pool.set_size(start, attempt.carried[0])


def _worker(team: Fields, number: Value) -> Fields:
    return Fields(_Worker, team["workers"].offset(number * _WORKER_BYTES))


def _define_disband(unit: Unit) -> str:
    f = Function(unit, "disband", {})
    team = team_of(f)
    f.ret_if(team["size"].equals(0))
    pool.dismiss(team["pool"])
    with f.loop(1, team["size"], name="worker") as number:
        worker = _worker(team, number.index)
        f.call_c("pthread_join", "i32", worker["thread"], f.value("ptr", 0))
        f.call_c("pthread_cond_destroy", "i32", worker.address_of("condition"))
        f.call_c("pthread_mutex_destroy", "i32", worker.address_of("mutex"))
    f.call_c("free", "void", team["memory"])
    team["size"] = 0
    f.ret()
    return f.name


def _install_hooks(team: Fields, disband: str) -> None:
    """The threads must end before `dlclose` unmaps their code, and the child of a fork has none of them."""
    f = team.pointer.function
    at_exit = Function(f.unit, "at_exit", {})
    with at_exit.when(try_to_hold(team_of(at_exit))):
        at_exit.call(disband, "void")
        let_go(team_of(at_exit))
    at_exit.ret()
    in_child = Function(f.unit, "in_child", {})
    team_of(in_child)["size"] = 0
    let_go(team_of(in_child))
    in_child.ret()
    with f.when(team["has_hooks"].equals(0)):
        team["has_hooks"] = 1
        null = f.value("ptr", 0)
        f.call_c("atexit", "i32", f.address_of(at_exit.name))
        f.call_c("pthread_atfork", "i32", null, null, f.address_of(in_child.name))


def _define_locks(unit: Unit) -> None:
    f = Function(unit, pool.ACQUIRE, {"lock": "ptr", "waits": "i32"}, "i32")
    lock = Fields(_Worker, f.parameters[0])
    mutex = lock.address_of("mutex")
    f.call_c("pthread_mutex_lock", "i32", mutex)
    test, wait, done = map(f.label, ("test", "wait", "done"))
    f.jump(test)
    f.begin(test)
    f.branch(lock["is_released"] > 0, done, wait)
    f.begin(wait)
    with f.scope():
        f.call_c("pthread_cond_wait", "i32", lock.address_of("condition"), mutex)
    f.jump(test)
    f.begin(done)
    lock["is_released"] = 0
    f.ret(f.call_c("pthread_mutex_unlock", "i32", mutex))

    f = Function(unit, pool.RELEASE, {"lock": "ptr"})
    lock = Fields(_Worker, f.parameters[0])
    f.call_c("pthread_mutex_lock", "i32", lock.address_of("mutex"))
    lock["is_released"] = 1
    f.call_c("pthread_cond_signal", "i32", lock.address_of("condition"))
    f.call_c("pthread_mutex_unlock", "i32", lock.address_of("mutex"))
    f.ret()

    f = Function(unit, pool.YIELD, {}, "i32")
    f.ret(f.call_c("sched_yield", "i32"))
