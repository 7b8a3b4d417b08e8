"""How many cores and how much memory and cache this process has. In a container that is less than the machine has."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIPS = Path("/proc/self/cgroup")
_HIERARCHIES = Path("/sys/fs/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_UNKNOWN_MEMORY = 1 << 40  # bytes: where the system does not say, a failed allocation tells


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group around this process that sets a limit.

    A line "4:memory:/a/b" leads to the folders memory/a/b, memory/a and memory, and version 2's "0::/a" to a and ".".
    """
    for membership in _words(_MEMBERSHIPS):
        controllers, _, group = membership.partition(":")[2].partition(":/")
        if controllers and controller not in controllers.split(","):
            continue
        for folder in (group, *PurePosixPath(group).parents):
            words = [word for file in files for word in _words(_HIERARCHIES / controllers / folder / file)]
            if words and all(map(str.isdecimal, words)):  # or else it is "max" or "-1"
                yield list(map(int, words))


def usable_cpus() -> int:
    """A fraction of a core is left unused, since threads that spin would spend the quota and stall the others."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return max(1, min([cores, *(math.floor(time / period) for time, period in quotas)]))


def usable_memory() -> int:
    """In bytes."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _UNKNOWN_MEMORY
    return min([installed, *(limit for (limit,) in _limits("memory", "memory.max", "memory.limit_in_bytes"))])


@functools.cache
def cache_sizes() -> dict[int, int]:
    """The bytes of one core's caches for data, by level. It is empty where the system does not say."""
    found = {}
    for folder in sorted(_CACHES.glob("index*")):
        match _words(folder / "type"), _words(folder / "level"), _words(folder / "size"):
            case ["Data" | "Unified"], [level], [size] if size.endswith("K"):
                found[int(level)] = int(size[:-1]) << 10
    return found
