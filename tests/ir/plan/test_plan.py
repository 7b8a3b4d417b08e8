"""A plan is printed, and the verifier finds what is wrong with one."""

import dataclasses

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor.ir.module import program_of
from minormajor.ir.plan.target import with_abilities
from minormajor.ir.verifier import verify

X = np.ones((64, 64), np.float32)


def model(x):
    first = x @ x
    second = lax.fori_loop(0, 3, lambda _, y: abs(y @ x) + 1, first @ x)
    return (first + second) @ x


def test_a_dump_shows_the_steps_with_their_lines_tilings_and_buffers(tmp_path):
    mm.optimize(mm.trace(model, X), dump_to=tmp_path)
    last = max(tmp_path.iterdir())
    plan = last.read_text().partition("// plan for cpu")[2]
    line = model.__code__.co_firstlineno + 1
    for part in ("step 0: %dot", f"{__file__}:{line}", "reads argument 0, argument 0", "writes arena[", "3 trips"):
        assert part in plan
    assert "tiled along [64, 64]" in plan and "writes result 0" in plan
    assert mm.load(last).parameter_shapes[0].dims == X.shape


def test_buffers_that_overlap_while_both_are_needed_are_found():
    program = program_of(mm.optimize(mm.trace(model, X)))
    verify(program)
    first, second = program.plan.entry.steps[:2]
    second.writes[0].index = first.writes[0].index + 64
    with pytest.raises(mm.Error, match="unwritten or overwritten"):
        verify(program)


def test_a_read_of_a_buffer_without_memory_is_found():
    program = program_of(mm.optimize(mm.trace(lambda x: x.argmax(1), X)))
    verify(program)
    reads_all = dataclasses.replace(program.target.abilities, ignores=lambda x, slot: False)
    program.plan = dataclasses.replace(program.plan, target=with_abilities(program.target, reads_all))
    with pytest.raises(mm.Error, match="has no memory"):
        verify(program)


def test_a_write_to_an_argument_is_found():
    program = program_of(mm.optimize(mm.trace(model, X)))
    steps = program.plan.entry.steps
    steps[-1] = dataclasses.replace(steps[-1], writes=program.plan.arguments)
    with pytest.raises(mm.Error, match="may only read"):
        verify(program)
