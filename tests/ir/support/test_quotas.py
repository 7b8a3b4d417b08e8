"""A container's limits count, in either version of control groups."""

import os

import pytest

from minormajor.ir.support import quotas
from minormajor.runtime.host import threads


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def lay(memberships, **files):
        for name, text in {"self": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(quotas, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(quotas, "_HIERARCHIES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return lay


def test_version_2_takes_the_least_of_the_enclosing_groups(groups):
    files = {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "350000 100000\n", "cpu.max": "800000 100000\n"}
    groups("0::/a/b\n", **files, **{"a/b/memory.max": "1048576\n", "a/memory.max": "max\n"})
    assert (quotas.usable_cpus(), quotas.usable_memory()) == (3, 1 << 20)


def test_version_1_where_the_container_sees_only_its_own_group(groups):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    groups("4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n", **files, **{"memory/memory.limit_in_bytes": "4096"})
    assert (quotas.usable_cpus(), quotas.usable_memory()) == (1, 4096)


def test_with_no_limit_the_machine_counts(groups):
    groups("1:cpu:/\n", **{"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert quotas.usable_cpus() == 64 and quotas.usable_memory() > 1 << 28


@pytest.mark.parametrize(("setting", "count"), [("3", 3), ("4,2", 4), ("100", 64), ("", 64), ("many", 64), ("0", 64)])
def test_omp_num_threads_lowers_the_count_of_threads(groups, monkeypatch, setting, count):
    groups("")
    monkeypatch.delenv("MINORMAJOR_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.thread_count.__wrapped__() == count
    monkeypatch.setenv("MINORMAJOR_THREADS", "7")
    assert threads.thread_count.__wrapped__() == 7
