"""The pipeline as a whole: what it needs, and what it adds to a user's own list of passes."""

import numpy as np
import pytest

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.passes.cleanup.trip_counts import trip_count

LARGER_THAN_ANY_MEMORY = """
ENTRY main {
  x = f32[] parameter(0)
  half = f32[] constant(0.5)
  xs = f32[4000000,4000000] broadcast(x), dimensions={}
  halves = f32[4000000,4000000] broadcast(half), dimensions={}
  counts = f32[4000000,4000000] iota(), iota_dimension=0
  scaled = f32[4000000,4000000] multiply(counts, halves)
  ROOT y = f32[4000000,4000000] dot(xs, scaled), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


@pytest.mark.parametrize("target", ["cpu", "gpu", "tpu"])
def test_passes_need_no_memory_for_the_arrays(target):
    module = mm.parse(LARGER_THAN_ANY_MEMORY)
    assert "dot" in [node.op.name for node in mm.optimize(module, target=target).instructions]
    assert mm.explain(module, target=target).peak_bytes >= 4 * 4_000_000**2


@pytest.mark.parametrize("passes", [None, ()])
@pytest.mark.parametrize("backend", ["auto", "interpreter", "numpy", "native"])
def test_running_what_cannot_fit_is_refused(backend, passes):
    with pytest.raises(mm.Error, match="too large for a memory of"):
        mm.compile(mm.parse(LARGER_THAN_ANY_MEMORY), backend, passes)(np.float32(1))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_back_end_adds_no_optimization_to_the_passes_that_it_is_given(backend):
    x = np.arange(6, dtype=np.float32)
    executable = mm.compile(mm.trace(lambda x: -x + -x * 1, x), backend, passes=())
    names = [node.op.name for node in executable.module.instructions]
    assert names.count("negate") == 2 and "multiply" in names and "fusion" not in names
    np.testing.assert_array_equal(executable(x), -2 * x)


@pytest.mark.parametrize(
    "direction, stop, step, trips",
    [
        ("LT", 9, 3, 3),
        ("NE", 9, 3, 3),
        ("NE", 4, 3, None),
        ("NE", -3, 3, None),
        ("LE", 127, 1, None),
        ("LT", 127, 5, None),
    ],
)
def test_a_counter_that_wraps_round_gives_no_trip_count(direction, stop, step, trips):
    module = mm.parse(f"""
        test {{
          i = s8[] parameter(0)
          stop = s8[] constant({stop})
          ROOT r = pred[] compare(i, stop), direction={direction}
        }}
        step {{
          i = s8[] parameter(0)
          step = s8[] constant({step})
          ROOT r = s8[] add(i, step)
        }}
        ENTRY main {{
          zero = s8[] constant(0)
          ROOT r = s8[] while(zero), condition=test, body=step
        }}""")
    assert trip_count(program_of(module).entry.root) == trips
