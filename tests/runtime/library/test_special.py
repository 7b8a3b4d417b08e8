import numpy as np
import pytest

import minormajor as mm
from minormajor.ir.ops.elementwise import digamma, lgamma
from minormajor.ir.types.dtypes import BF16, F32, F64


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_they_give_the_bits_of_the_reference(dtype):
    def both(x):
        return lgamma(x), digamma(x.T)

    x = np.array([0, -0.0, -1, np.inf, -np.inf, np.nan, *np.linspace(-30, 200, 994)]).astype(dtype).reshape(20, 50)
    executable = mm.compile(mm.trace(both, x), backend="native")
    assert "left to the host" not in executable.source
    assert "fusion" in str(mm.compile(mm.trace(lambda x: lgamma(x + 1), x), "native").module)
    for found, wanted in zip(executable(x), both(x)):
        np.testing.assert_array_equal(found.astype(F64), wanted.astype(F64))
