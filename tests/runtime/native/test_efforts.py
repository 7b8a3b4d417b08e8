"""What saves LLVM time: cheap tasks are compiled in haste, equal ones once, and many copies not at all."""

import re

import numpy as np
import pytest

import minormajor as mm
from minormajor.runtime.llvm.engine import FULL_EFFORT, LEAST_EFFORT
from minormajor.runtime.native.compilation import Compilation

mnp = mm.numpy
LARGE = np.random.default_rng(0).random((2000, 1000), np.float32)
SMALL = np.arange(1, 101, dtype=np.float32)


@pytest.fixture
def efforts(monkeypatch):
    """Checks a function's results, and gives the efforts of the functions that each op has in its code."""
    found = {}
    begin = Compilation._begin_part

    def note(self, source, effort):
        for name in re.findall(r"define +(?:void|i1) @([a-z_]+)", source):
            found.setdefault(name, []).append(effort)
        begin(self, source, effort)

    def run(function, *arguments):
        module = mm.trace(function, *arguments)
        np.testing.assert_equal(mm.compile(module, "native")(*arguments), mm.compile(module, "interpreter")(*arguments))
        return found

    monkeypatch.setenv("MINORMAJOR_CACHE", "off")
    monkeypatch.setattr(Compilation, "_begin_part", note)
    return run


def test_a_small_step_beside_a_large_one_gets_the_least_effort(efforts):
    found = efforts(lambda x, y: (x * x, mnp.sqrt(y)), LARGE, SMALL)
    assert (found["multiply"], found["sqrt"]) == ([FULL_EFFORT], [LEAST_EFFORT])


def test_a_stream_suffers_less_from_haste_than_a_sum(efforts):
    found = efforts(lambda x, y: (x * x, -y, y.max(1)), LARGE, LARGE[:40, :960].copy())
    assert (found["negate"], found["reduce"]) == ([LEAST_EFFORT], [FULL_EFFORT])


def test_small_steps_alone_get_the_full_effort(efforts):
    found = efforts(lambda x, y: (x * x, mnp.sqrt(y)), SMALL[:7], SMALL)
    assert found["multiply"] == found["sqrt"] == [FULL_EFFORT]


@pytest.mark.parametrize("trips", [1000, np.array(3)], ids=["many", "unknown"])
def test_a_hasty_task_is_compiled_again_for_a_loop(efforts, trips):
    def program(x, y, count):
        count = trips if isinstance(trips, int) else count
        return x * x, mm.lax.fori_loop(0, count, lambda _, y: mnp.sqrt(y), mnp.sqrt(y))

    assert sorted(efforts(program, LARGE, SMALL, np.int32(trips))["sqrt"]) == [LEAST_EFFORT, FULL_EFFORT]


@pytest.mark.parametrize(("x", "effort"), [(LARGE, LEAST_EFFORT), (SMALL, FULL_EFFORT)], ids=["large", "small"])
def test_a_loop_of_large_steps_launches_them_in_haste(efforts, x, effort):
    found = efforts(lambda x, count: mm.lax.fori_loop(0, count, lambda _, x: x[::-1] * x.max(), x), x, np.int32(3))
    assert (found["while"], found["multiply"]) == ([effort], [FULL_EFFORT])


def test_a_branch_that_may_not_run_allows_no_haste(efforts):
    def program(x, y):
        return mm.lax.cond(y[0] > 5, lambda: (x * x).max(), lambda: y[1]), mnp.sqrt(y)

    assert efforts(program, LARGE, SMALL)["sqrt"] == [FULL_EFFORT]


def test_tasks_of_one_text_share_a_function(efforts):
    found = efforts(lambda x, y: (mnp.sqrt(x), mnp.sqrt(y)), LARGE[:4, :16].copy(), LARGE[:8, :8].copy())
    assert found["sqrt"] == [FULL_EFFORT]


def test_many_copies_in_a_loop_take_no_code_each():
    def program(*xs):
        return mm.lax.fori_loop(0, 3, lambda _, xs: [*xs[1:], xs[0]], list(xs))

    arguments = list(LARGE[:70, :100])
    executable = mm.compile(mm.trace(program, *arguments), "native")
    np.testing.assert_array_equal(executable(*arguments), np.roll(arguments, -3, axis=0))
    assert executable.source.count("memmove") < 10
