"""Algorithms that are written in the loop IR print like any other task."""

import numpy as np
import pytest

from minormajor.ir.plan.machine import Machine
from minormajor.ir.types.dtypes import F32
from minormajor.runtime.loops.kernels import KernelBuilder, argument, constant_table
from minormajor.runtime.loops.printer import print_task
from minormajor.runtime.loops.verifier import verify

X = argument("x", 0, F32)


def printed(write, unrolls=False):
    b = KernelBuilder(Machine("x86_64", "", frozenset({"avx2"})))
    b.unrolls = unrolls
    write(b)
    verify(task := b.task("kernel"), after="writing")
    return [line.strip() for line in print_task(task).splitlines()[1:]]


def total(b):
    b.put(X, b.total(1, 3, b.load(X), lambda i: b.load(X.after(2 * i))))


def test_one_text_gives_a_loop_or_straight_code():
    assert printed(total) == [
        *("t1 = x[0]", "total: f32 = t1", "for i in 1..3:"),
        *("t2 = x[2*i]", "t3 = add(total, t2)", "total = t3", "x[0] = total"),
    ]
    assert printed(total, unrolls=True) == [
        *("t1 = x[0]", "t2 = x[2]", "t3 = add(t1, t2)", "t4 = x[4]", "t5 = add(t3, t4)", "x[0] = t5"),
    ]


def test_a_call_takes_addresses_and_integers():
    def write(b):
        for i in b.span(0, 4, backwards=True):
            b.call("scale", X.after(i * 8), constant_table("half", np.float32([0.5])), b.stack(F32), i + 1)

    assert printed(write)[1] == "call scale(&x[- 8*i + 24], &half[0], &stack1[0], - i + 4)"


def test_a_value_has_no_truth_while_it_is_written():
    with pytest.raises(TypeError, match="not known"):
        printed(lambda b: bool(b.load(X) > 0))
