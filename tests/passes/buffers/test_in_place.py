"""A loop's large buffer is updated where it lies: no trip reads or writes the whole of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from properties import assert_results, interpret

import minormajor as mm
from minormajor.frontend.jit.backends import NATIVE, NUMPY
from minormajor.ir.core.traits import Trait
from minormajor.ir.module import program_of

X = np.random.default_rng(0).standard_normal((96, 8)).astype(np.float32)


def put(x, i):
    return x.at[i].set(x[i - 1] * 2)


def shift(x, i):
    return lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i + 1, 0), (2, 8)), (i, 0))


def swap(x, i):
    return x.at[i].set(x[-i]).at[-i].set(x[i])


def flat(x, i):
    return x.reshape(-1).at[i].add(1).reshape(x.shape)


def nested_branches(x, i):
    inner = [lambda: x, lambda: lax.cond(i % 2 == 0, lambda: x, lambda: shift(x, i)), lambda: put(x, i)]
    return lax.switch(i % 3, inner), x[i, 1]


def batched_branch(x, i):
    def row(x):
        return lax.cond(x[i] > 0, lambda: x.at[jnp.argmax(x[:3]) + i].add(1), lambda: x)

    return jax.vmap(row, 1, 1)(x), 0


TRIPS = {
    "where": lambda x, i: (jnp.where(x[i, 0] > 0, put(x, i), x), 0),
    "where not": lambda x, i: (jnp.where(x[i, 0] > 0, x, shift(x, i)), 0),
    "where of two": lambda x, i: (jnp.where(x[i, 0] > 0, swap(x, i), shift(x, i)), 0),
    "where by column": lambda x, i: (jnp.where(x[i] > 0, shift(x, i), x), 0),
    "branch": lambda x, i: (lax.cond(x[i, 0] > 0, lambda: put(x, i), lambda: x), 0),
    "both branches": lambda x, i: (lax.cond(x[i, 0] > 0, put, shift, x, i), 0),
    "nested branches": nested_branches,
    "batched branch": batched_branch,
    "later read": lambda x, i: (shift(x, i), x[i] + 1),
    "later static read": lambda x, i: (put(x, i), x[3]),
    "later maximum": lambda x, i: (put(x, i), x[:4].max()),
    "old and new": lambda x, i: (y := put(x, i), y[i] - x[i]),
    "swap": lambda x, i: (swap(x, i), 0),
    "through a reshape": lambda x, i: (flat(x, i), x[0, i]),
    "inner loop": lambda x, i: (lax.fori_loop(0, i, lambda j, x: put(x, j), x), x[i]),
}


def whole_passes(*blocks):
    """What touches as many bytes as the buffer has."""
    for block in (inner for outer in blocks for inner in outer.all_blocks()):
        moves = [*block.leaving, *(move for step in block.steps for move in step.entering)]
        yield from (move for move in moves if move.shape.nbytes >= X.nbytes)
        for step in block.steps:
            if not step.blocks and any(buffer.nbytes >= X.nbytes for buffer in step.writes):
                is_update = step.fusion.outputs[-1].has(Trait.UPDATES)
                if not (is_update and step.writes[0] in step.reads):
                    yield step.instruction


@pytest.mark.parametrize("name", TRIPS)
def test_no_trip_copies_the_buffer(name):
    module = mm.from_jax(lambda x: lax.scan(TRIPS[name], x, jnp.arange(1, 8)), X)
    for backend in ("numpy", "native"):
        executable = mm.compile(module, backend)
        assert_results(executable(X), interpret(module, [X]), what=backend)
        (loop,) = (step for step in program_of(executable.module).plan.entry.steps if step.blocks)
        assert not list(whole_passes(*loop.blocks)), backend


def maybe(update, i, x):
    return lax.cond(i % 2 == 0, lambda: update(x, i), lambda: x)


DONATING = {
    **{name: lambda i, x, y, trip=trip: trip(x, i) for name, trip in TRIPS.items()},
    "first branch": lambda i, x, y: lax.cond(i > 1, lambda: x, lambda: put(x, i)),
    "two in a row": lambda i, x, y: maybe(shift, i + 1, maybe(put, i, x)),
    "after an update": lambda i, x, y: maybe(shift, i, put(x, i)),
    "before an update": lambda i, x, y: put(maybe(shift, i, x), i),
    "loop in a branch": lambda i, x, y: maybe(lambda x, i: lax.fori_loop(0, i, lambda j, x: put(x, j), x), i, x),
    "branch in a loop": lambda i, x, y: lax.fori_loop(0, i, lambda j, x: maybe(put, j, x), x),
    "one of two": lambda i, x, y: lax.switch(i, [lambda: (put(x, i), y), lambda: (x, put(y, i)), lambda: (x, y)]),
    "two, crossed": lambda i, x, y: (maybe(put, i, y), maybe(shift, i, x)),
    "read in a branch": lambda i, x, y: lax.cond(i > 1, lambda: (x, x[i] + y[0]), lambda: (put(x, i), x[i])),
    "one that dies early": lambda i, x, y: maybe(put, i + (y[0, 0] > 0), x),
}


@pytest.mark.parametrize("name", DONATING)
def test_a_donated_argument_is_updated_where_it_lies(name):
    module = mm.from_jax(DONATING[name], np.int32(0), X, X)
    for backend in (NUMPY, NATIVE):
        program = program_of(module).clone()
        program.donated = frozenset({1, 2})
        plan = backend.plan(program, None)
        assert not list(whole_passes(plan.entry)), backend.name
        runner = backend.runner(plan)
        for i in range(3):
            arguments = [np.array(i, np.int32), X.copy(), -X]
            expected = interpret(module, arguments)
            assert_results(runner.run(*arguments), expected, what=backend.name)


@pytest.mark.parametrize("dims", [(96, 8), (8,), (96, 1)], ids=["by element", "by column", "by row"])
def test_a_where_round_a_scatter_of_rows_chooses_each_element(dims):
    """Only the last is the same all over a window, and so can move inside the scatter."""
    arguments = X, np.random.default_rng(0).random(dims) < 0.5, np.int32([5, 90, 17, 5])
    module = mm.from_jax(lambda x, wanted, rows: jnp.where(wanted, x.at[rows].add(1), x), *arguments)
    assert_results(interpret(mm.optimize(module), arguments), interpret(module, arguments))


def test_a_branch_does_not_write_over_what_is_read_after_it():
    def f(x, i):
        y = x * 2
        return lax.cond(i > 0, lambda: y, lambda: put(y, i)) - y

    module = mm.from_jax(f, X, np.int32(0))
    for i in np.int32([0, 1]):
        assert_results([mm.compile(module, "native")(X, i)], interpret(module, [X, i]))


TABLE = np.random.default_rng(1).standard_normal((400, 2)).astype(np.float32)
READS = {
    "one row": lambda table, i: table[i[0]],
    "rows that repeat, or are out of bounds": lambda table, i: table.at[i].get(mode="fill", fill_value=0),
    "a slice and rows": lambda table, i: (
        table[i].sum(0) * lax.dynamic_slice(table, (i[1], 0), (2, 2)) + table[i + 1][0]
    ),
}


@pytest.mark.parametrize("name", READS)
def test_the_gradient_of_a_read_in_a_loop_touches_only_its_rows(name):
    def loss(table, places):
        return lax.scan(lambda total, i: (total * 0.9 - jnp.sin(READS[name](table, i)).sum(), None), 0.0, places)[0]

    places = np.int32([[3, 3, 3], [7, 900, 3], [4, 3, 4], [399, 0, 399]])
    module = mm.from_jax(jax.grad(loss), TABLE, places)
    optimized = mm.optimize(module)
    expected = mm.compile(module, "interpreter")(TABLE, places)
    assert mm.compile(optimized, "interpreter")(TABLE, places).tobytes() == expected.tobytes()
    executable = mm.compile(module, "native")
    np.testing.assert_allclose(executable(TABLE, places), expected, rtol=1e-5)
    for loop in (step for step in program_of(executable.module).plan.entry.steps if step.blocks):
        assert not list(whole_passes(*loop.blocks))


def test_a_total_that_may_hold_a_negative_zero_still_has_the_zeros_added():
    def add_ones(total):
        return lax.fori_loop(0, 2, lambda i, total: total + jnp.zeros_like(total).at[i].add(1), total)

    start = np.full(400, -0.0, np.float32)
    assert not np.signbit(mm.compile(mm.from_jax(add_ones, start), "native")(start)).any()


@pytest.mark.parametrize("size", [3, 100])
def test_tiny_branches_and_inner_loops_keep_their_meaning(size):
    def join(parents, edge):
        a, b = (lax.while_loop(lambda i: parents[i] != i, lambda i: parents[i], end) for end in edge)
        return lax.cond(a != b, lambda: (parents.at[a].set(b), a + 1), lambda: (parents, -b))

    arguments = [np.arange(size, dtype=np.int32), np.random.default_rng(0).integers(0, size, (150, 2), np.int32)]
    module = mm.from_jax(lambda *given: lax.scan(join, *given), *arguments)
    executable = mm.compile(module, "native")
    assert_results(executable(*arguments), interpret(module, arguments))
    assert ("conditional" in str(executable.module)) == (size == 3)
