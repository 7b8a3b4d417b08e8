"""Which steps run together, and that they then share no memory."""

import itertools

import jax
import numpy as np
import pytest
from properties import assert_results, interpret

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.module import program_of
from minormajor.passes.buffers.strands import buffers_of
from minormajor.passes.pipeline import Pipeline
from minormajor.runtime.llvm.engine import host_machine
from minormajor.runtime.native.lowerings import target_for

RNG = np.random.default_rng(0)
XS = RNG.integers(-9, 9, (300, 512), np.int32)
SMALL = [RNG.integers(-9, 9, (64, 90 + at), np.int32) for at in range(24)]


def recurrence(xs, first, reverse=False):
    return lax.scan(lambda h, x: ((mnp.roll(h, 1) * 3 + x) % 1001,) * 2, first, xs, reverse=reverse)[1]


def both_directions(xs):
    first = xs[0] * 0
    return recurrence(xs + 1, first)[::2] - recurrence(xs * 2, first, reverse=True)[::2]


def two_layers(xs):
    return recurrence(recurrence(xs, xs[0]), xs[1])


def many_arrays(*arrays):
    return [(x * x + 3) * x - 7 for x in arrays]


def many_arrays_in_a_loop(*arrays):
    return lax.fori_loop(0, 5, lambda _, state: many_arrays(*state), list(arrays))


def planned(function, *arguments, threads):
    program = program_of(mm.trace(function, *arguments)).clone()
    program.target = target_for(host_machine()._replace(threads=threads))
    Pipeline(program).run(None)
    return program.plan


def groups(function, *arguments, threads=4):
    together = planned(function, *arguments, threads=threads).together
    return list({id(strands): strands for strands in together.values()}.values())


def test_loops_that_do_not_need_each_other_get_a_thread_each():
    (strands,) = [x for x in groups(both_directions, XS) if x[0][0].blocks]
    assert [[step.instruction.op.name for step in strand] for strand in strands] == [["while"], ["while"]]


@pytest.mark.parametrize(("size", "is_shared"), [(64, True), (2048, False)])
def test_fewer_trips_than_threads_are_shared_unless_each_step_can_use_them_all(size, is_shared):
    plan = planned(lambda xs: lax.map(lambda x: x @ x, xs), np.zeros((20, size, size), np.float32), threads=64)
    assert [step.counters is not None for step in plan.entry.steps if step.blocks] == [is_shared]


def test_a_loop_waits_for_the_one_that_it_needs():
    assert not groups(two_layers, XS)


def test_small_steps_are_dealt_out_evenly():
    (strands,) = groups(many_arrays, *SMALL)
    assert list(map(len, strands)) == [6] * 4


def test_nothing_runs_together_on_one_thread_or_for_little_work():
    assert not groups(many_arrays, *SMALL, threads=1)
    assert not groups(many_arrays, *(x[:2] for x in SMALL))


def test_strands_write_different_parts_of_the_arena():
    def written(strand):
        buffers = {x for step in strand for x in buffers_of(step)[1] if x.kind == "arena"}
        return {at for x in buffers for at in range(x.index, x.index + x.nbytes, 4)}

    for strands in groups(both_directions, XS):
        assert all(a.isdisjoint(b) for a, b in itertools.combinations(map(written, strands), 2))


@pytest.mark.parametrize(
    ("function", "arguments"), [(both_directions, [XS]), (many_arrays, SMALL), (many_arrays_in_a_loop, SMALL)]
)
def test_the_results_are_the_interpreters(function, arguments):
    module = mm.trace(function, *arguments)
    results = mm.compile(module, "native")(*arguments)
    assert_results(jax.tree.leaves(results), interpret(module, arguments))
