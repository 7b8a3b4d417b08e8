"""Products whose extents are known only at run time."""

import numpy as np
import pytest
from products import check_any_convolution, check_any_dot, numbers
from properties import fenced_for
from stresses import poisoned_memory

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.types.dtypes import BF16, F32, F64, S8, S32
from minormajor.runtime.native import lowerings
from minormajor.runtime.products import dots

AXES = {"lhs_batch_dims": (0,), "rhs_batch_dims": (0,), "lhs_contracting_dims": (3, 4), "rhs_contracting_dims": (1, 2)}
SIZES = [
    (3, 50, 1, 70, 1, 90),
    (1, 1, 1, 300, 1, 130),
    (2, 2, 2, 40, 6, 21),
    (1, 300, 1, 1100, 1, 5),
    (2, 9, 7, 1, 34, 600),
]


@pytest.mark.parametrize("types", [(F32, F32), (F64, F64), (BF16, F32), (S8, S32)], ids=str)
def test_nothing_past_a_limit_is_added(monkeypatch, types):
    rng = np.random.default_rng(0)
    narrow, wide = types
    monkeypatch.setenv("MINORMAJOR_CACHE", "off")
    for sizes in SIZES * 2:
        batch, rows, more_rows, depth, more_depth, columns = sizes
        needed = [int(rng.integers(1, size + 1)) for size in (batch, rows, more_rows, columns)]
        stop = int(rng.integers(1, depth + 1))
        lhs = numbers(rng, (batch, rows, more_rows, depth, more_depth), narrow)
        rhs = numbers(rng, (batch, depth, more_depth, columns), narrow)
        module = mm.trace(lambda *xs: ops.dot(*xs, dtype=wide, **AXES), lhs, rhs)
        *_, dot = instructions = list(program_of(module).entry)
        for x in instructions:
            x.shape = x.shape.with_layout(tuple(rng.permutation(x.shape.rank).tolist()))
        limits = {("result", axis): count for axis, count in enumerate(needed)}
        stops = dots.stops_at(dot, 0)
        assert stops or more_depth > 1
        if stops:
            limits["contracted", 0] = stop
            lhs[..., stop:, :] = 0
        expected = ops.dot(lhs, rhs, dtype=wide, **AXES)
        if stops:
            valid = -(-stop // 16) * 16
            lhs[..., valid:, :] = rhs[:, valid:] = 7 if narrow == S8 else np.nan

        def emit(launcher, *rest, limits=limits):
            dots.emit(launcher, *rest, limits={key: launcher.f.value("i64", n) for key, n in limits.items()})

        monkeypatch.setitem(lowerings.LOWERINGS, ops.dot, [lowerings.Lowering(dots.applies, emit)])
        executable = mm.compile(module, backend="native", passes=())
        result = np.asarray(executable(*fenced_for(executable, [lhs, rhs], True)))
        wanted = tuple(map(slice, needed))
        assert np.array_equal(result[wanted], expected[wanted]), (str(module), limits)


@pytest.mark.parametrize("check", [check_any_dot, check_any_convolution])
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 80), marks=pytest.mark.slow)])
def test_products_of_sizes_that_vary(check, seeds):
    with poisoned_memory(0xFF):
        for seed in seeds:
            check(np.random.default_rng(seed), varies=True)
