"""Each rewrite of a rare use keeps the interpreter's bits, and leaves nothing for Python."""

import ml_dtypes
import numpy as np
import pytest
from in_native import check_native, left_to_the_host

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir import ops
from minormajor.ir.program.trace import trace_region, type_of, unpack

RNG = np.random.default_rng(0)


def test_empty_operands():
    def f(empty, x):
        updated = lax.dynamic_update_slice(x, empty, (0, 0))
        return empty.sum(0) + x, empty.T @ empty, mnp.pad(empty, 1), mnp.concatenate([empty, x]), updated, empty * 2

    check_native(f, np.ones((0, 3), np.float32), RNG.random((2, 3), np.float32))


def test_products_of_preds():
    check_native(
        lambda a: ops.dot(a, a, dtype=a.dtype, lhs_contracting_dims=(1,), rhs_contracting_dims=(0,)),
        RNG.random((70, 70)) < 0.1,
    )


@pytest.mark.parametrize("body", [lambda a, b: a * b + 2, lambda a, b: lax.cond(a > b, lambda: a, lambda: -b)])
def test_map(body):
    def f(x, y):
        return ops.map_(x, y, to_apply=trace_region(body, [type_of(x).with_dims(())] * 2))

    check_native(f, *RNG.random((2, 3, 5), np.float32))


@pytest.mark.parametrize("narrow", [np.int8, np.uint16, ml_dtypes.int4])
def test_bitcasts_between_widths(narrow):
    def f(x):
        parts = lax.bitcast_convert_type(x, narrow)
        return parts, lax.bitcast_convert_type(parts[..., ::-1], np.uint64)

    check_native(f, RNG.standard_normal((3, 5)))


@pytest.mark.parametrize(("algorithm", "words"), [("rng_three_fry", 2), ("rng_philox", 2), ("rng_philox", 3)])
def test_the_bit_generator(algorithm, words):
    def f(state):
        kinds = [(np.uint32, (3, 5)), (np.uint64, (7,)), (np.uint8, (3, 4, 2)), (np.uint32, ())]
        return [
            unpack(ops.rng_bit_generator(state, algorithm=algorithm, dtype=np.dtype(t), dims=dims)) for t, dims in kinds
        ]

    check_native(f, np.array([2**63 + 12345, 2**64 - 2, 7][:words], np.uint64))


def test_rng_draws_afresh_from_its_distribution():
    def f():
        def draw(kind, a, b):
            return ops.rng(a, b, distribution=f"rng_{kind}", dims=(20_000,))

        return (
            draw("normal", np.float32(3), np.float32(2)),
            draw("uniform", np.int8(-2), np.int8(3)),
            draw("uniform", 1.0, 2.0),
        )

    executable = mm.compile(mm.trace(f), "native")
    assert not left_to_the_host(executable)
    normal, integers, floats = executable()
    assert abs(normal.mean() - 3) < 0.1 and abs(normal.std() - 2) < 0.1
    assert np.unique(integers).tolist() == [-2, -1, 0, 1, 2] and np.bincount(integers + 2).min() > 3500
    assert floats.min() >= 1 and floats.max() < 2 and abs(floats.mean() - 1.5) < 0.02
    assert not np.array_equal(executable()[2], floats)
