"""Reductions, windows and convolutions, against their definitions written as loops."""

import functools
import itertools

import numpy as np
import pytest
from op_checks import assert_same, region, run, sample, small_numbers, types

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.program import control_flow
from minormajor.ir.types.dtypes import BF16, C64, F32, KIND, S8, S32, U32
from minormajor.ir.types.shape import Shape

U32_PAIR = [U32] * 4


def compose(a, b, c, d):
    """x -> ax + b, then x -> cx + d: associative, and far from commutative."""
    return ops.multiply(a, c), ops.add(ops.multiply(b, c), d)


def compose_all(start, pairs):
    return functools.reduce(lambda f, g: (f[0] * g[0] % 2**32, (f[1] * g[0] + g[1]) % 2**32), pairs, start)


def odd_numbers(dims, seed):
    return np.asarray(np.random.default_rng(seed).integers(0, 2**32, dims, U32) | 1)


def exact_bodies(dtype):
    return [ops.maximum, ops.minimum, *([ops.add, ops.multiply, ops.and_, ops.or_, ops.xor] * (KIND[dtype] in "biu"))]


@pytest.mark.parametrize("dtype", types("biufc"), ids=str)
def test_one_op_bodies_agree_with_the_op(dtype):
    x, init = sample(dtype, (3, 40)), sample(dtype, (), seed=3)
    for op in exact_bodies(dtype):
        body = region(op, dtype, dtype)
        prefixes = np.array(list(itertools.accumulate(x, op, initial=np.broadcast_to(init, 40)))[1:])
        assert_same(run(ops.reduce, x, init, dimensions=[0], to_apply=body), prefixes[-1], op)
        window = plain_window((3, 1)) | {"pad_low": (2, 0)}
        assert_same(run(ops.reduce_window, x, init, to_apply=body, **window), prefixes, op)
        window = plain_window((4, 1)) | {"pad_low": (3, 0)}
        assert_same(run(ops.reduce_window, x, init, to_apply=body, **window), prefixes, op)


@pytest.mark.parametrize("size", [2, 5000])
def test_extrema_order_zeros_and_keep_nans(size):
    x = np.zeros((4, size), F32)
    x[0], x[1, 1:], x[3, 1] = -0.0, -0.0, np.nan
    for op, init, wanted in ((ops.maximum, -np.inf, [-0.0, 0, 0]), (ops.minimum, np.inf, [-0.0, -0.0, 0])):
        result = run(ops.reduce, x, np.float32(init), dimensions=[1], to_apply=region(op, F32, F32))
        assert_same(result, np.array([*wanted, np.nan], F32))


def test_narrow_sums_round_once():
    x, zero, add = np.array([256] + [1] * 7, BF16), np.zeros((), BF16), region(ops.add, BF16, BF16)
    exact = np.arange(256, 264, dtype=F32).astype(BF16)
    assert_same(run(ops.reduce, x, zero, dimensions=[0], to_apply=add), exact[-1])
    assert_same(run(ops.reduce_window, x, zero, to_apply=add, **plain_window([8]) | {"pad_low": [7]}), exact)
    assert_same(run(ops.reduce_window, x, zero, to_apply=add, **plain_window([5]))[0], exact[4])


def test_a_long_sum_is_accurate_along_any_axis():
    x = np.full((200_000, 2), 0.1, F32)
    total = run(ops.reduce, x, np.float32(0), dimensions=[0], to_apply=region(ops.add, F32, F32))
    np.testing.assert_allclose(total, 20_000, rtol=1e-6)


def test_a_sum_does_not_depend_on_strides_and_keeps_a_negative_zero():
    x, add = np.random.default_rng(0).standard_normal((300, 200), F32), region(ops.add, F32, F32)
    row_major, column_major = (ops.reduce(y, np.float32(0), dimensions=[1], to_apply=add) for y in (x, x.copy("F")))
    assert_same(row_major, column_major)
    assert_same(run(ops.reduce, -np.zeros(40, F32), np.float32(-0.0), dimensions=[0], to_apply=add), np.float32(-0.0))


@pytest.mark.parametrize(
    ("dims", "axes"), [((), ()), ((3,), ()), ((0, 2), (0,)), ((0, 20), (1,)), ((7, 2, 15), (2, 0))]
)
def test_any_body_sees_operands_in_index_order(dims, axes):
    a, b = odd_numbers(dims, 0), odd_numbers(dims, 1)
    result = run(ops.reduce, a, b, np.uint32(3), np.uint32(5), dimensions=axes, to_apply=region(compose, *U32_PAIR))
    for index in np.ndindex(result[0].shape):
        rest = iter(index)
        at = tuple(slice(None) if axis in axes else next(rest) for axis in range(len(dims)))
        assert (result[0][index], result[1][index]) == compose_all(
            (3, 5), zip(a[at].ravel().tolist(), b[at].ravel().tolist())
        )


def test_loops_and_branches_in_a_region_run_only_where_they_apply():
    def gcd(a, b):
        def positive(_, y):
            return ops.compare(y, np.int32(0), direction="GT")

        return control_flow.while_loop(positive, lambda x, y: (y, ops.remainder(x, y)), [a, b])[0]

    def halve_while_even(x):  # would never finish on 0
        def even(y):
            return ops.compare(ops.and_(y, np.int32(1)), np.int32(0), direction="EQ")

        return control_flow.while_loop(even, lambda y: [ops.divide(y, np.int32(2))], [x])

    x = np.random.default_rng(0).integers(1, 50, (40, 3), S32) * np.array([6, 35, 1], S32)
    assert_same(run(ops.reduce, x, np.int32(0), dimensions=[0], to_apply=region(gcd, S32, S32)), np.gcd.reduce(x))
    odd_part = region(lambda x: control_flow.switch(x, [lambda x: [x], halve_while_even], [x])[0], S32)
    assert_same(run(ops.map_, np.array([0, 12, -40, 7], S32), to_apply=odd_part), np.array([0, 3, -5, 7], S32))


def test_map_takes_mixed_types_and_bodies_that_build_arrays():
    def second(x, y):
        both = ops.concatenate(*(ops.reshape(v, dims=[1]) for v in (x, ops.convert(y, dtype=F32))), dimension=0)
        return ops.reshape(ops.slice_(both, starts=[1], limits=[2], strides=[1]), dims=[])

    y = small_numbers(S8, (2, 3))
    assert_same(run(ops.map_, np.zeros((2, 3), F32), y, to_apply=region(second, F32, S8)), y.astype(F32))


def plain_window(sizes):
    ones, zeros = (1,) * len(sizes), (0,) * len(sizes)
    rest = {"window_stride": ones, "pad_low": zeros, "pad_high": zeros, "lhs_dilate": ones, "rhs_dilate": ones}
    return {"window_size": sizes, **rest}


def random_window(rng, rank, longest):
    ranges = {"window_size": (1, longest), "window_stride": (1, 3), "pad_low": (-1, 3), "pad_high": (-1, 3)}
    ranges |= {"lhs_dilate": (1, 2), "rhs_dilate": (1, 2)}
    return {name: tuple(rng.integers(low, high + 1, rank).tolist()) for name, (low, high) in ranges.items()}


def window_elements(dims, window, position):
    """(offset in the window, index in the operand) of each real element of one window, in row-major order."""
    for offset in np.ndindex(window["window_size"]):
        names = "window_stride", "rhs_dilate", "pad_low", "lhs_dilate"
        places = [
            divmod(p * s + o * d - low, gap) for p, o, s, d, low, gap in zip(position, offset, *map(window.get, names))
        ]
        if all(not hole and 0 <= at < size for (at, hole), size in zip(places, dims)):
            yield offset, tuple(at for at, _ in places)


@pytest.mark.parametrize("seed", range(60))
def test_reduce_window(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 4
    dims, window = tuple(rng.integers(0, [1, 90, 12, 6][rank], rank)), random_window(rng, rank, [1, 45, 6, 3][rank])
    a, b, z = odd_numbers(dims, 0), odd_numbers(dims, 1), small_numbers(C64, dims)
    pair = run(ops.reduce_window, a, b, np.uint32(3), np.uint32(5), to_apply=region(compose, *U32_PAIR), **window)
    total = run(ops.reduce_window, z, np.complex64(7), to_apply=region(ops.add, C64, C64), **window)
    signs = run(ops.reduce_window, np.sign(z) * 1j, np.complex64(1), to_apply=region(ops.multiply, C64, C64), **window)
    for position in np.ndindex(total.shape):
        inside = [index for _, index in window_elements(dims, window, position)]
        assert (pair[0][position], pair[1][position]) == compose_all((3, 5), [(int(a[i]), int(b[i])) for i in inside])
        assert total[position] == 7 + sum(z[i] for i in inside)
        assert signs[position] == np.prod([np.sign(z[i]) * 1j for i in inside])


def test_long_cumulative_windows_in_both_directions():
    x, window = small_numbers(S32, (50_000,)), plain_window([50_000])
    add, spelled_out = region(ops.add, S32, S32), region(lambda a, b: ops.subtract(a, ops.negate(b)), S32, S32)
    for body in (add, spelled_out):
        forwards, backwards = (
            run(ops.reduce_window, x, np.int32(0), to_apply=body, **window | {side: [49_999]})
            for side in ("pad_low", "pad_high")
        )
        assert_same((forwards, backwards), (np.cumsum(x, dtype=S32), np.cumsum(x[::-1], dtype=S32)[::-1]))


@pytest.mark.parametrize("seed", range(20))
def test_select_and_scatter(seed):
    rng = np.random.default_rng(seed)
    dims, window = tuple(rng.integers(0, 7, seed % 3)), random_window(rng, seed % 3, 3)
    window |= {"lhs_dilate": (1,) * len(dims), "rhs_dilate": (1,) * len(dims)}
    x, init, add = sample(BF16, dims, seed), np.array(200, BF16), region(ops.add, BF16, BF16)
    source = rng.random(run(ops.reduce_window, x, init, to_apply=add, **window).shape).astype(BF16)
    wanted = np.full(dims, init)
    for position in np.ndindex(source.shape):
        if inside := [index for _, index in window_elements(dims, window, position)]:
            wanted[functools.reduce(lambda i, j: i if float(x[i]) >= float(x[j]) else j, inside)] += source[position]
    select = region(functools.partial(ops.compare, direction="GE"), BF16, BF16)
    del window["lhs_dilate"], window["rhs_dilate"]
    assert_same(run(ops.select_and_scatter, x, source, init, select=select, scatter=add, **window), wanted)


@pytest.mark.parametrize("seed", range(60))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = seed % 3, [F32, S32, C64, BF16][seed % 4]
    feature_groups, batch_groups = [(1, 1), (3, 1), (1, 2), (2, 1), (1, 1)][seed % 5]
    groups, (batch, inputs, outputs) = feature_groups * batch_groups, rng.integers(seed > 5, 3, 3)
    space, window = tuple(rng.integers(0, 6, rank)), random_window(rng, rank, 3)
    x = small_numbers(dtype, (batch * batch_groups, inputs * feature_groups, *space), seed)
    kernel = small_numbers(dtype, (outputs * groups, inputs, *window["window_size"]), seed + 1)
    specs = {name: rng.permutation(rank + 2) for name in ("lhs_spec", "rhs_spec", "out_spec")}
    flips = rng.integers(0, 2, rank)
    result = run(
        ops.convolution,
        x.transpose(np.argsort(specs["lhs_spec"])),
        np.flip(kernel, np.flatnonzero(flips) + 2).transpose(np.argsort(specs["rhs_spec"])),
        dtype=dtype,
        rhs_reversal=flips,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
        **specs,
        **{name: value for name, value in window.items() if name != "window_size"},
    ).transpose(specs["out_spec"])
    wanted = np.zeros(result.shape, complex)
    for n, out, *position in np.ndindex(wanted.shape):
        row, first = n + out // outputs % batch_groups * batch, out // outputs % feature_groups * inputs
        for offset, index in window_elements(space, window, position):
            pairs = zip(x[row, first : first + inputs, *index], kernel[out, :, *offset])
            wanted[n, out, *position] += sum(complex(a) * complex(b) for a, b in pairs)
    np.testing.assert_array_equal(result, (wanted if dtype == C64 else wanted.real).astype(dtype))


def test_a_large_image_is_unfolded_piece_by_piece():
    x, kernel = small_numbers(F32, (2, 1, 20_000)), small_numbers(F32, (1, 1, 64), 1)
    assert_same(
        run(ops.convolution, x, kernel, **CONVOLUTION)[:, 0] + 0,
        np.array([np.correlate(row, kernel[0, 0]) + 0 for row in x[:, 0]]),
    )


def infer(op, *shapes, **attrs):
    return str(op.infer(tuple(map(Shape.parse, shapes)), attrs)[1])


ADD = region(ops.add, F32, F32)
CONVOLUTION = {"dtype": F32, "lhs_spec": (0, 1, 2), "rhs_spec": (0, 1, 2), "out_spec": (0, 1, 2), "rhs_reversal": [0]}
CONVOLUTION |= {name: value for name, value in plain_window([1]).items() if name != "window_size"}


def test_unknown_sizes_pass_through():
    assert infer(ops.reduce, "f32[<=8,?,3]", "f32[]", dimensions=[1], to_apply=ADD) == "f32[<=8,3]"
    assert infer(ops.reduce_window, "f32[?,5]", "f32[]", to_apply=ADD, **plain_window([2, 2])) == "f32[?,4]"
    assert infer(ops.convolution, "f32[?,3,8]", "f32[4,3,2]", **CONVOLUTION) == "f32[?,4,7]"


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "cause"),
    [
        (ops.reduce, "f32[2] f32[]", {"dimensions": [1]}, "distinct axes"),
        (ops.reduce, "f32[2] f32[1]", {"dimensions": [0]}, "initial value"),
        (ops.reduce, "s32[2] s32[]", {"dimensions": [0]}, "the body takes"),
        (ops.reduce, "f32[2] f32[3] f32[] f32[]", {"dimensions": [0]}, "differ"),
        (ops.reduce, "f32[*] f32[]", {"dimensions": [0]}, "known rank"),
        (ops.reduce_window, "f32[4] f32[]", plain_window([0]), "positive"),
        (ops.reduce_window, "f32[4] f32[]", plain_window([2]) | {"pad_low": []}, "entries"),
        (ops.reduce_window, "f32[4] f32[]", plain_window([2**40]) | {"rhs_dilate": [2**40]}, "too large"),
        (ops.map_, "f32[2] f32[3]", {}, "differ"),
        (ops.convolution, "f32[1,3,8] f32[4,2,2]", {}, "input features"),
        (ops.convolution, "f32[1,4,8] f32[3,2,2]", {"feature_group_count": 2}, "divide"),
        (ops.convolution, "f32[2,4,8] f32[4,2,2]", {"feature_group_count": 2, "batch_group_count": 2}, "one of them"),
        (ops.convolution, "f32[1,2,8] f32[4,2,2]", {"out_spec": (0, 1, 1)}, "distinct axes"),
    ],
)
def test_refusals(op, shapes, attrs, cause):
    with pytest.raises(mm.Error, match=cause):
        infer(op, *shapes.split(), **(CONVOLUTION if op is ops.convolution else {"to_apply": ADD}) | attrs)


def test_a_body_must_give_its_operands_type():
    less = region(functools.partial(ops.compare, direction="LT"), F32, F32)
    with pytest.raises(mm.Error, match=r"must give f32\[\], not pred"):
        infer(ops.reduce, "f32[2]", "f32[]", dimensions=[0], to_apply=less)
