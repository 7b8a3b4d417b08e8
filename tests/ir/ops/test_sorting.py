"""Sorts, top-k, and what regions are recognized as."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_checks import assert_same, region, run, sample, small_numbers, types

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.core import regions
from minormajor.ir.core.interpreter import evaluate
from minormajor.ir.module import program_of
from minormajor.ir.types.convert import total_order_key, widen
from minormajor.ir.types.dtypes import BF16, F32, F64, KIND, PRED, S32
from minormajor.ir.types.tuples import leaves_of
from minormajor.passes.cleanup.fold import fold
from minormajor.passes.cleanup.inline import inline
from minormajor.passes.cleanup.prune import cse, dce
from minormajor.passes.cleanup.simplify import simplify


def compare(direction, a, b):
    return ops.compare(a, b, direction=direction, total_order=KIND[a.dtype] == "f")


def canonical(x):
    if KIND[x.dtype] != "f":
        return x
    zero, nan = np.zeros((), x.dtype), np.array(np.nan).astype(x.dtype)
    return ops.select(ops.compare(x, x, direction="NE"), nan, ops.select(ops.compare(x, zero, direction="EQ"), zero, x))


def check_sort(function, *xs, keys):
    """Sort the first axis, and compare the bits with Python's stable sort."""
    comparator = region(function, *(x.dtype for x in xs for _ in range(2)))
    assert len(regions.sort_keys(comparator) or ()) == keys
    results = leaves_of(run(ops.sort, *xs, dimension=0, to_apply=comparator))
    for column in range(xs[0].shape[1]):
        i, j = np.indices((len(xs[0]),) * 2)
        less = run(ops.map_, *(x[at, column] for x in xs for at in (i, j)), to_apply=comparator)
        order = sorted(range(len(less)), key=functools.cmp_to_key(lambda a, b, less=less: -int(less[a, b])))
        assert [x[:, column].tobytes() for x in results] == [x[order, column].tobytes() for x in xs]


@pytest.mark.parametrize("dtype", types("biuf"), ids=str)
def test_sorts_by_keys_are_stable(dtype):
    x, tags = sample(dtype, (37, 2)), np.arange(74, dtype=S32).reshape(37, 2)
    for direction in ("LT", "GT"):
        check_sort(lambda a, b, d=direction: compare(d, canonical(a), canonical(b)), x, keys=1)
        check_sort(lambda a, b, _, __, d=direction: compare(d, b, a), x, tags, keys=1)


def test_several_keys_each_in_its_own_direction():
    def less(a, b, c, d, *_):
        return ops.or_(compare("GT", c, d), ops.and_(compare("EQ", d, c), compare("LT", ops.abs_(a), ops.abs_(b))))

    check_sort(less, sample(F64, (60, 2)), small_numbers(S32, (60, 2)), sample(F32, (60, 2), 1), keys=2)


def test_plain_float_comparisons_tie_zeros():
    x = np.nan_to_num(sample(F32, (40, 2)))
    check_sort(functools.partial(ops.compare, direction="LT"), x, keys=1)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 8, 13, 100])
def test_any_comparator_is_stable(size):
    def less(a, b, *_):
        return compare("LT", ops.subtract(a, b), np.int32(0))

    check_sort(less, small_numbers(S32, (size, 3)), sample(F32, (size, 3)), keys=0)


@pytest.mark.parametrize("direction", ["LT", "NE", "GE"])
def test_a_comparator_that_is_no_order_still_permutes(direction):
    x, tags = sample(F32, (3, 50)), np.tile(np.arange(50, dtype=S32), (3, 1))
    comparator = region(lambda a, b, *_: ops.compare(a, b, direction=direction), F32, F32, S32, S32)
    values, order = run(ops.sort, x, tags, dimension=1, to_apply=comparator)
    assert_same((values, np.sort(order)), (np.take_along_axis(x, order, 1), tags))


@pytest.mark.parametrize("dtype", types("biuf"), ids=str)
def test_topk_uses_the_total_order_and_prefers_low_indices(dtype):
    x = sample(dtype, (2, 40))
    keys = (total_order_key(x) if KIND[dtype] == "f" else widen(x)).tolist()
    for largest, k in ((True, 7), (False, 40), (True, 0)):
        order = np.array([sorted(range(40), key=row.__getitem__, reverse=largest)[:k] for row in keys], S32)
        assert_same(run(ops.topk, x, k=k, largest=largest), (np.take_along_axis(x, order, 1), order))


def test_refusals():
    with pytest.raises(mm.Error, match="between 0 and"):
        ops.topk(np.zeros(3), k=4)
    with pytest.raises(mm.Error, match="must give pred"):
        ops.sort(np.zeros(3, F32), dimension=0, to_apply=region(ops.add, F32, F32))


def find(module, name):
    return [
        inner for computation in program_of(module).entry.nested() for inner in computation if inner.op.name == name
    ]


def test_the_spellings_of_jax_and_of_xla_are_recognized():
    def program(x, n):
        pair = jax.lax.sort((n, x), num_keys=2)
        return jnp.sort(x), pair, jnp.argmax(x), jnp.argmin(n), jax.lax.cummax(x[:9], reverse=True)

    arguments = sample(F32, (30,)), small_numbers(S32, (30,))
    compiled = jax.jit(program).lower(*arguments).compile()
    imported, simplified = (mm.from_jax(program, *arguments) for _ in range(2))
    for step in (inline, fold, simplify, cse, dce):
        step(program_of(simplified))
    for module in (imported, simplified, mm.parse(compiled.as_text())):
        keys = [[key.operand for key in regions.sort_keys(x.attrs["to_apply"])] for x in find(module, "sort")]
        assert sorted(keys) == [[0], [0, 1]]
        assert sorted(regions.arg_extremum(x.attrs["to_apply"]) for x in find(module, "reduce")) == ["argmax", "argmin"]
        assert [regions.cumulative(x.shape.dims, x.attrs) for x in find(module, "reduce-window")] == [(0, True)]
        assert_same(evaluate(program_of(module).entry, arguments), jax.tree.leaves(compiled(*arguments)))
    for module in (imported, simplified):
        assert sorted(map(regions.arg_reduction, find(module, "reduce"))) == ["argmax", "argmin"]


def argmax_body(beats="GT", tie="LT", nan=True):
    def body(a, i, b, j):
        first = ops.compare(a, b, direction=beats)
        first = ops.or_(first, ops.compare(a, a, direction="NE")) if nan else first
        earlier = ops.and_(ops.compare(a, b, direction="EQ"), ops.compare(i, j, direction=tie))
        return ops.select(first, a, b), ops.select(ops.or_(first, earlier), i, j)

    return body


@pytest.mark.parametrize("dtype", [F32, BF16, S32, PRED], ids=str)
@pytest.mark.parametrize("beats", ["GT", "LT"])
def test_a_recognized_argmax_gives_what_its_body_would(dtype, beats):
    body, x, indices = argmax_body(beats), sample(dtype, (20, 30)), small_numbers(S32, (20, 30))
    x[:, :10] = np.where(widen(x[:, :10]) < 1, x[:, :10], x.dtype.type(0))
    inits, reducer = (sample(dtype, (), 5), np.int32(2)), region(body, dtype, S32, dtype, S32)
    assert regions.arg_extremum(reducer)
    start = [np.broadcast_to(init, 30) for init in inits]
    wanted = functools.reduce(lambda best, row: body(*best, *row), zip(x, indices), start)
    assert_same(run(ops.reduce, x, indices, *inits, dimensions=[0], to_apply=reducer), wanted)


def test_near_misses_are_not_recognized():
    for body in (argmax_body("GE"), argmax_body(tie="GT"), argmax_body(nan=False)):
        assert regions.arg_extremum(region(body, F32, S32, F32, S32)) is None
    assert regions.arg_extremum(region(argmax_body(nan=False), S32, S32, S32, S32)) == "argmax"
    assert regions.single_op(region(lambda a, b: ops.add(b, a), F32, F32)) is ops.add
    for body in (lambda a, b: ops.subtract(b, a), lambda a, _: ops.add(a, a), lambda a, _: a):
        assert regions.single_op(region(body, F32, F32)) is None
    for less in (lambda a, b: compare("LE", a, b), lambda a, b: compare("LT", a, ops.negate(b))):
        assert regions.sort_keys(region(less, F32, F32)) is None
    for key in (lambda x: x, lambda x: canonical(ops.abs_(x)), lambda x: ops.negate(canonical(x))):
        (found,) = regions.sort_keys(region(lambda a, b, key=key: compare("LT", key(a), key(b)), F32, F32))
        assert found.operand is None
