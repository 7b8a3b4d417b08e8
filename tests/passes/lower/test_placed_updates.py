"""Scatters of one large window at a known place, which native code fuses."""

import numpy as np
import pytest

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.program.trace import trace_region

BODIES = {"add": ops.add, "multiply": ops.multiply, "overwrite": lambda old, new: new}


def check(body, corner, window, is_fused):
    x = np.arange(-6, 29, dtype=np.float32).reshape(5, 7) * -1  # it has a -0, which adding 0 would lose
    update = np.arange(np.prod(window), dtype=np.float32).reshape(window)

    def scatter(x, update):
        return ops.scatter(
            x,
            np.array(corner, np.int32),
            update,
            update_window_dims=(0, 1),
            inserted_window_dims=(),
            scatter_dims_to_operand_dims=(1, 0)[: len(corner)],
            index_vector_dim=0,
            to_apply=trace_region(BODIES[body], [mm.Shape(x.dtype, ())] * 2),
        )

    module = mm.trace(scatter, x, update)
    executable = mm.compile(module, backend="native")
    assert (" scatter(" not in str(executable.module)) == is_fused
    assert executable(x, update).tobytes() == mm.compile(module, backend="interpreter")(x, update).tobytes()


@pytest.mark.parametrize("body", BODIES)
def test_a_window_inside(body):
    check(body, (2, 1), (4, 5), is_fused=True)


@pytest.mark.parametrize(("corner", "window"), [((), (5, 7)), ((3,), (5, 5)), ((0, -1), (4, 7))])
def test_the_whole_array_and_windows_out_of_bounds(corner, window):
    check("add", corner, window, is_fused=True)


def test_a_small_window_stays_an_update_in_place():
    check("add", (2, 1), (2, 2), is_fused=False)
