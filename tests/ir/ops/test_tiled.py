"""Bitcasts under tiles, against the index formula of XLA's document on tiled layouts."""

import itertools
import math
import random

import numpy as np
import pytest

import minormajor as mm
from minormajor.ir.ops.tiled import tiles_cancel


def positions(shape):
    """Where in memory each element is."""
    order = shape.layout.minor_to_major[::-1]
    index = [np.indices(shape.dims)[axis] for axis in order]
    sizes = [shape.dims[axis] for axis in order]
    for tile in shape.layout.tiles:
        while len(sizes) < len(tile):
            index, sizes = [0, *index], [1, *sizes]
        start = len(sizes) - len(tile)
        cut, at, size = [], 0, 1
        for i, n, step in zip(index[start:], sizes[start:], tile):
            at, size = at * n + i, size * n
            if step != -1:
                cut.append((at, size, step))
                at, size = 0, 1
        index = [*index[:start], *(i // t for i, _, t in cut), *(i % t for i, _, t in cut)]
        sizes = [*sizes[:start], *(-(-n // t) for _, n, t in cut), *(t for *_, t in cut)]
    return np.ravel_multi_index(np.broadcast_arrays(*index), sizes)


def bitcast(operand, result):
    return mm.parse(f"HloModule m\nENTRY e {{\n x = {operand} parameter(0)\n ROOT y = {result} bitcast(x)\n}}")


@pytest.mark.parametrize("backend", ["interpreter", "numpy", "native", "xla"])
@pytest.mark.parametrize(
    ("operand", "result"),
    [
        ("s32[3,5]{1,0:T(2,2)}", "s32[24]{0}"),
        ("s16[4,8]{1,0:T(2,4)(2,1)}", "s16[8,4]{0,1:T(4,2)}"),
        ("s32[2,3,5]{0,2,1:T(*,4,2)}", "s32[3,7]{1,0:T(4,4)}"),
        ("s16[4,6]{1,0:T(2,4)(2,1)}", "s32[2,6]{1,0:T(1,4)}"),
    ],
)
def test_a_bitcast_sees_the_tiles(operand, result, backend):
    old, new = mm.Shape.parse(operand), mm.Shape.parse(result)
    x = np.arange(1, old.size + 1, dtype=old.dtype).reshape(old.dims)
    memory = np.zeros(old.padded_nbytes // x.itemsize, x.dtype)
    memory[positions(old)] = x
    module = bitcast(operand, result)
    np.testing.assert_array_equal(mm.compile(module, backend=backend)(x), memory.view(new.dtype)[positions(new)])
    assert f"{result} bitcast(%x)" in str(module) and "mm_" not in str(module)


def test_the_documents_example():
    x = np.zeros((3, 5), np.float32)
    x[2, 3] = 1
    assert mm.compile(bitcast("f32[3,5]{1,0:T(2,2)}", "f32[24]{0}"))(x).argmax() == 17


def test_element_sizes_show():
    wide = mm.compile(bitcast("pred[3]{0:E(32)}", "u32[3]{0}"))(np.array([True, False, True]))
    packed = mm.compile(bitcast("u8[2]{0}", "u4[4]{0:E(4)}"))(np.array([0x21, 0x43], np.uint8))
    assert (wide.tolist(), packed.tolist()) == ([1, 0, 1], [1, 2, 3, 4])


@pytest.mark.parametrize("options", [{"passes": [], "in_layouts": [(0, 1)]}, {}, {"target": "tpu"}])
def test_the_meaning_survives_passes_and_text(options):
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    tiled = mm.Shape.parse("f32[4,4]{1,0:T(2,2)}")
    for module in (
        bitcast(tiled, "f32[16]{0}"),
        mm.trace(lambda x: x.T.T.ravel(), tiled),
        mm.trace(lambda x: x.T, tiled),
    ):
        again = mm.parse(str(mm.optimize(module, **options)))
        np.testing.assert_array_equal(mm.compile(again)(x), mm.compile(module, backend="interpreter")(x))


def test_tiles_are_said_to_cancel_only_where_they_do():
    rng = random.Random(0)
    tilings = [
        [],
        [(2,)],
        [(4,)],
        [(2, 2)],
        [(2, 4)],
        [(1, 4)],
        [(2, 4), (2, 1)],
        [(3, 4), (2, 1)],
        [(-1, 4)],
        [(8,), (4,), (2, 1)],
    ]
    missed = found = 0
    for _ in range(1500):
        factors = rng.choices([1, 2, 2, 3, 4], k=4)
        shapes = []
        for _ in range(2):
            ends = [0, *sorted(rng.sample(range(1, 4), rng.randrange(3))), 4]
            dims = [math.prod(factors[a:b]) for a, b in itertools.pairwise(ends)]
            shapes.append(mm.Shape("f32", dims, mm.Layout(range(len(dims))[::-1], rng.choice(tilings))))
        same = np.array_equal(*(positions(shape).ravel() for shape in shapes))
        assert same or not tiles_cancel(*shapes), shapes
        found += tiles_cancel(*shapes)
        missed += same and not tiles_cancel(*shapes)
    assert found > 4 * missed
