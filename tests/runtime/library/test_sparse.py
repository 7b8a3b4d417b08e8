import numpy as np
import pytest

import minormajor as mm
from minormajor.ir.ops.linalg import csr_product
from minormajor.ir.types.dtypes import BF16, C64, F32, S32

STARTS = np.array([0, 2, 2, 5], np.int32)
COLUMNS = np.array([0, 3, 1, 2, 3, 99], np.int32)  # the last is padding


def product(dtype, *columns):
    values = (np.arange(1, 7) * (1 + 2j if dtype == C64 else 1)).astype(dtype)
    dense = (np.random.default_rng(0).integers(-9, 9, (4, *columns)) * (3 - 1j if dtype == C64 else 1)).astype(dtype)
    executable = mm.compile(mm.trace(lambda *xs: csr_product(*xs), values, STARTS, COLUMNS, dense), backend="native")
    assert "left to the host" not in executable.source
    return executable, values, dense


@pytest.mark.parametrize(
    ("dtype", "columns"), [(F32, ()), (F32, (75,)), (C64, (3,)), (C64, (33,)), (BF16, (5,)), (S32, (2,))], ids=str
)
def test_products(dtype, columns):
    executable, values, dense = product(dtype, *columns)
    found = executable(values, STARTS, COLUMNS, dense)
    np.testing.assert_array_equal(found.astype(C64), csr_product(values, STARTS, COLUMNS, dense).astype(C64))


def test_bad_indices_are_refused():
    executable, values, dense = product(F32)
    for starts in ([1, 2, 2, 5], [0, 3, 2, 5], [0, 2, 2, 6], [0, 2, 2, 7], [0, -1, 2, 5]):
        with pytest.raises(mm.Error, match="out of order or out of range"):
            executable(values, np.array(starts, np.int32), COLUMNS, dense)
    with pytest.raises(mm.Error, match="out of order or out of range"):
        executable(values, STARTS, -COLUMNS, dense)


@pytest.mark.parametrize("backend", ["interpreter", "native"])
@pytest.mark.parametrize("dtype", [F32, C64], ids=str)
def test_a_long_row_does_not_drift(backend, dtype):
    values = np.full(50_002, 2.0**-24 * 0.99, dtype)
    values[[0, -1]] = 1
    arguments = values, np.array([0, 50_001, 50_002], S32), np.zeros(len(values), S32), np.ones(1, dtype)
    found = mm.jit(lambda *xs: csr_product(*xs), backend)(*arguments)
    np.testing.assert_allclose(found, [values[:-1].astype(complex).sum(), 1], rtol=1e-4)
