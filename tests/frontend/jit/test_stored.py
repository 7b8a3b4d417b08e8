"""The cache on disk: what hits, what must not, and that no state of its folder does harm."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import minormajor as mm
from minormajor.frontend.cli import main
from minormajor.passes.pipeline import Pipeline
from minormajor.runtime.host import disk_cache
from minormajor.runtime.llvm import engine

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINORMAJOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "_code_version", lambda: b"this")
    return tmp_path / "cache"


@pytest.fixture
def work(monkeypatch):
    """What has been done since it was last cleared: "passes" and "llvm"."""
    done = set()
    for owner, name, label in ((Pipeline, "run", "passes"), (engine.Job, "run", "llvm")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, label=label: done.add(label) or real(*args))
    return done


def run(function, *arguments, **options):
    return mm.jit(function, "native", **options)(*arguments)


def test_a_hit_runs_no_pass_and_still_shows_its_module_and_source(folder, work):
    module = mm.optimize(mm.trace(lambda x: (x.T * 2, x.sum()), X), (), in_layouts="auto", out_layouts="auto")
    cold = mm.compile(module, "native")
    work.clear()
    warm = mm.compile(module, "native")
    np.testing.assert_equal(warm(X), cold(X))
    assert warm(X)[0].strides == cold(X)[0].strides and not work
    assert (str(warm.module), warm.source) == (str(cold.module), cold.source)


def test_whatever_shapes_the_code_is_in_the_key(folder, work, monkeypatch):
    weights = np.ones((1 << 19, 4), np.float32)
    variants = [(0.0, 1), (-0.0, 1), (0.0, 2)]
    for zero, last in variants * 2:
        weights[-1, -1] = last
        product, total, kept = run(
            lambda x, zero=zero: (x * zero, mm.numpy.asarray(weights)[-1].sum(), x[0] + weights), X
        )
        assert (np.signbit(product).all(), total, kept[-1, -1]) == (np.signbit(zero), 3 + last, 3 + last)
    assert sum(disk_cache.stored_sizes(folder).values()) < weights.nbytes

    run(abs, X)
    for change in (
        lambda: run(abs, X.copy(), donate_argnums=0),
        lambda: run(abs, X, out_layouts=(0, 1)),
        lambda: monkeypatch.setenv(
            "MINORMAJOR_CPU", "avx512" if os.environ.get("MINORMAJOR_CPU") == "sse4" else "sse4"
        ),
        lambda: monkeypatch.setattr(disk_cache, "_code_version", lambda: b"next"),
    ):
        work.clear()
        before = engine.host_machine()
        change()
        run(abs, X)
        assert "passes" in work or not before.is_x86


def test_a_users_kernel_is_never_taken_for_another(folder, work):
    for factor in (2, 3):
        spec = {"inputs": ["x: float"], "outputs": ["y: float"], "shape": lambda x: x, "registry": mm.Registry()}
        scale = mm.register_op("Scale", **spec, kernel=lambda x, factor=factor: x * factor)
        work.clear()
        np.testing.assert_array_equal(run(lambda x, scale=scale: scale(x + 1) + scale(X), X), (2 * X + 1) * factor)
    assert work == {"passes"}


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:], lambda data: b""]
)
def test_a_damaged_entry_is_compiled_again(folder, work, damage):
    run(abs, -X)
    for path in disk_cache.stored_sizes(folder):
        path.write_bytes(damage(path.read_bytes()))
    for expected in ({"passes", "llvm"}, set()):
        work.clear()
        np.testing.assert_array_equal(run(abs, -X), X)
        assert work == expected


def test_an_entry_under_another_name_is_not_used(folder):
    first, second = (disk_cache.Entry.of([key]) for key in (b"a", b"b"))
    first.write(b"code")
    second.path.parent.mkdir(0o700, exist_ok=True)
    second.path.write_bytes(first.path.read_bytes())
    assert (first.read(), second.read()) == (b"code", None)


@pytest.mark.skipif(os.name == "nt", reason="it needs POSIX's modes")
def test_the_folder_is_private_and_one_that_is_not_stays_unused(folder, work):
    run(abs, X)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))
    folder.chmod(0o777)
    work.clear()
    run(abs, X)
    assert "llvm" in work


def test_a_folder_that_cannot_be_made_does_no_harm(folder):
    folder.write_text("a file")
    np.testing.assert_array_equal(run(abs, -X), X)


def test_its_size_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SHELF_BYTES", 3000)
    for number in range(200):
        disk_cache.Entry.of([bytes([number])]).write(bytes(900))
    assert 16 * 900 < sum(disk_cache.stored_sizes(folder).values()) <= 16 * 3000


def test_the_command_shows_and_clears_only_our_own_files(folder, capsys):
    run(abs, X)
    (folder / "notes.txt").write_text("mine")
    assert main(["cache"]) == 0 and str(folder) in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["notes.txt"]


RESTART = """
import sys, numpy as np, minormajor as mm
from minormajor.runtime.llvm import engine
if sys.argv[1] == "warm":
    engine.Job.run = None
x = np.linspace(0, 1, 90_000, dtype="f4").reshape(300, 300)
print(mm.jit(lambda x: mm.numpy.tanh(x @ x / 99).sum(), "native")(x))
"""


@pytest.mark.slow
def test_after_a_restart_nothing_is_compiled(folder):
    racing = [subprocess.Popen([sys.executable, "-c", RESTART, "cold"], stdout=subprocess.PIPE) for _ in range(2)]
    printed = {process.communicate()[0] for process in racing}
    assert printed == {subprocess.check_output([sys.executable, "-c", RESTART, "warm"])}


def test_small_entries_keep_to_both_bounds_and_seldom_look_at_the_others(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SHELF_ENTRIES", 16)
    monkeypatch.setattr(disk_cache, "_SHELF_BYTES", 16_000)
    trim = mock.Mock(wraps=disk_cache._trim)
    monkeypatch.setattr(disk_cache, "_trim", trim)
    for number in range(600):
        disk_cache.Entry.of([str(number).encode()]).write(bytes(6_000 if number % 20 == 0 else 90))
    for shelf in folder.iterdir():
        sizes = [path.stat().st_size for path in shelf.iterdir()]
        assert 0 < len(sizes) <= 16 and sum(sizes) <= 16_000
    assert trim.call_count < 200
