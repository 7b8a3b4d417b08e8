"""A loop over pads and concatenates gives the same values at its edges and in its interior."""

import numpy as np
import pytest
from in_native import check_native
from properties import assert_results, interpret

import minormajor as mm
from minormajor import numpy as mnp


@pytest.mark.parametrize("dims", [(67,), (100_003,), (5, 131), (90, 3)])
def test_shifts_along_the_longest_axis(dims):
    axis = int(np.argmax(dims))

    def shifts(x):
        padded = mnp.pad(x, [(9, 2) if at == axis else (0, 0) for at in range(x.ndim)], constant_values=7)
        late = padded[(slice(None),) * axis + (slice(11, None),)]
        rolled = mnp.roll(x, 1, axis) - mnp.roll(x, -17, axis) * mnp.roll(x, dims[axis] // 2, axis)
        return rolled + late

    x = np.random.default_rng(0).integers(-99, 99, dims, np.int32)
    module = mm.trace(shifts, x)
    executable = mm.compile(module, "native")
    assert_results([executable(x)], interpret(module, [x]))
    assert "interior" in executable.source


@pytest.mark.parametrize("nudge", [-1, 0, 1])
def test_edges_just_beside_the_start_of_a_vector(nudge, each_width):
    """Only then does an interior that is one element too long take in one more vector."""
    sizes = (64 + nudge, 512, 100)
    parts = [np.arange(size, dtype=np.int32) + 1000 * number for number, size in enumerate(sizes)]
    executable = check_native(lambda *parts: mnp.concatenate(parts) + 1, *parts)
    assert "interior" in executable.source
