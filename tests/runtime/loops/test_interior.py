"""A loop over pads and concatenates gives the same values at its edges and in its interior."""

import numpy as np
import pytest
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
