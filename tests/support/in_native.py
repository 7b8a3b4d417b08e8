"""Checking that native code gives the interpreter's bits with no help from Python."""

from unittest import mock

import numpy as np
from properties import assert_results, fenced, fenced_for, interpret

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.ir.types.shape import order_of
from minormajor.ir.types.tuples import leaves_of
from minormajor.runtime.native import loader
from minormajor.runtime.native.lowerings import lowering_for


def left_to_the_host(executable):
    """The ops of the steps that go back to Python."""
    steps = program_of(executable.module).plan.entry.all_steps()
    return [step.instruction.op.name for step in steps if not step.blocks and not lowering_for(step.instruction)]


def _fenced_maker(result):
    """So that a store past a result's end crashes."""
    shape = result.shape
    if result.donor is not None:
        return lambda arguments: arguments[result.donor]
    return lambda _: fenced(np.zeros(shape.dims, shape.dtype), True, order_of(shape))


def check_native(function, *arguments, ulps=None, **layouts):
    """`function` may be a module too. Gives the executable."""
    module = function if isinstance(function, mm.Module) else mm.trace(function, *arguments)
    with mock.patch.object(loader, "_maker", _fenced_maker):
        executable = mm.compile(mm.optimize(module, (), **layouts), "native")
    assert not left_to_the_host(executable)
    expected = interpret(module, arguments)
    results = leaves_of(executable(*fenced_for(executable, arguments, at_end=True)))
    assert_results(results, expected, ulps and [ulps] * len(expected), "native")
    return executable
