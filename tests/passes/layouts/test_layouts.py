"""Layout assignment on programs whose best assignment is known."""

import numpy as np
import pytest
from workloads import WORKLOADS

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.types.shape import physical_order
from minormajor.ir.verifier import verify
from minormajor.passes.cleanup.trip_counts import trip_count
from minormajor.passes.layouts import assign_layouts, check_layouts, complete_layouts

COLUMNS, ROWS = mm.Layout((0, 1)), mm.Layout((1, 0))
PASSES = ["inline", "infer-shapes", "fold", "simplify", "cse", "dce", "assign-layouts"]


def traced(function, *shapes):
    return mm.trace(function, *map(mm.Shape.parse, shapes))


def assigned(function, *shapes, passes=PASSES, **layouts):
    """The module after the pass, which must be valid, settled, and compute what it did before."""
    module = traced(function, *shapes)
    result = mm.optimize(module, passes=passes, **layouts)
    check_layouts(program_of(result))
    assert not assign_layouts(program_of(result).clone())
    if all(shape.is_static and shape.size < 10_000 for shape in module.parameter_shapes) and shapes:
        rng = np.random.default_rng(0)
        arguments = [rng.integers(-4, 5, shape.dims).astype(shape.dtype) for shape in module.parameter_shapes]
        ours, theirs = (mm.compile(x, backend="interpreter")(*arguments) for x in (result, module))
        np.testing.assert_equal(ours, theirs)
    return result


def find(module, name):
    return [x for computation in program_of(module).entry.array_regions() for x in computation if x.op.name == name]


def copied(module):
    return [x.shape.nbytes for x in find(module, "copy")]


def test_a_transpose_of_a_column_major_argument_is_a_bitcast():
    module = assigned(lambda x: mnp.tanh(x.T), "f32[3,4]{0,1}")
    assert [x.op.name for x in module.instructions] == ["parameter", "bitcast", "tanh"]


def test_the_copy_goes_where_the_array_is_smallest():
    module = assigned(lambda x: x.astype(np.int8).astype(np.float64), "f32[8,6]{0,1}")
    assert copied(module) == [48]


def test_one_copy_serves_all_users_even_through_a_transpose():
    module = assigned(
        lambda x, y, z: (x + y, x * y, x.T + z.T),
        "f32[4,6]{0,1}",
        "f32[4,6]",
        "f32[4,6]",
        out_layouts=[None, None, COLUMNS],
    )
    assert copied(module) == [96]


def test_the_majority_wins():
    module = assigned(lambda a, b, c: a + b + c, "f32[4,6]{0,1}", "f32[4,6]", "f32[4,6]", out_layouts=["auto"])
    assert copied(module) == [96]
    assert module.result_shape.layout == ROWS


def test_auto_parameters_and_results_are_chosen_and_then_pinned():
    module = assigned(
        lambda x, w: x + w.T, "f32[4,6]{0,1}", "f32[6,4]{0,1}", in_layouts=[None, "auto"], out_layouts=["auto"]
    )
    assert not copied(module)
    assert [shape.layout for shape in module.parameter_shapes] == [COLUMNS, ROWS]
    assert program_of(module).result_pins == (COLUMNS,) and not program_of(module).auto_parameters


def test_axes_of_size_one_and_empty_arrays_match_any_layout():
    module = assigned(
        lambda a, b: (a.T + 1, b.T + 1), "f32[1,5]{0,1}", "f32[2,0,3]{0,2,1}", out_layouts=[COLUMNS, None]
    )
    assert not copied(module)


@pytest.mark.parametrize(
    ("shape", "dims", "copies"),
    [
        ("f32[2,3,4]{1,0,2}", (6, 4), 0),  # the merged axes lie together, and the result may be column-major
        ("f32[2,3,4]{0,1,2}", (6, 4), 1),
        ("f32[6,4]{0,1}", (2, 3, 4), 0),
        ("f32[6,4]{0,1}", (6, 1, 4), 0),
        ("f32[6,4]{0,1}", (4, 6), 1),
        ("f32[6,4]{0,1}", (24,), 1),
    ],
)
def test_a_reshape_copies_only_if_its_axes_lie_apart(shape, dims, copies):
    module = assigned(lambda x: x.reshape(dims), shape, out_layouts=["auto"])
    assert len(copied(module)) == copies and not find(module, "reshape")


@pytest.mark.parametrize(
    ("subscripts", "lhs", "rhs", "copies"),
    [
        ("ik,kj->ji", "f32[3,4]{0,1}", "f32[4,5]", 0),
        ("ibk,jbk->bij", "f32[3,2,4]", "f32[5,2,4]", 0),
        ("ibk,jbk->ibj", "f32[3,2,4]", "f32[5,2,4]", 0),
        ("ikb,bkj->bij", "f32[3,4,2]", "f32[2,4,5]", 1),  # no matrix axis has a unit stride
        ("ikl,lkj->ij", "f32[3,4,2]", "f32[2,4,5]", 1),  # the contracted axes come in two orders
        ("aki,kj->aij", "f32[2,4,32]", "f32[4,5]", 0),  # one product for each a
        ("aki,kj->aij", "f32[32,4,2]", "f32[4,5]", 1),  # those would be too thin
    ],
)
def test_dots_take_what_blas_takes(subscripts, lhs, rhs, copies):
    module = assigned(lambda x, y: mnp.einsum(subscripts, x, y), lhs, rhs)
    assert len(copied(module)) == copies


def test_constants_broadcasts_and_iotas_are_made_in_each_layout_that_is_wanted():
    table = np.arange(24, dtype=np.float32).reshape(4, 6)

    def f(x, y, v):
        made = table, lax.broadcasted_iota(np.float32, (4, 6), 1), mnp.broadcast_to(v, (4, 6))
        return tuple(made[0] * z + made[1] * z + made[2] * z for z in (x, y))

    module = assigned(f, "f32[4,6]", "f32[4,6]{0,1}", "f32[6]", out_layouts=[ROWS, COLUMNS])
    assert not copied(module)
    assert {x.shape.layout for x in find(module, "constant") if x.shape.rank == 2} == {ROWS, COLUMNS}


@pytest.mark.parametrize(("use", "layout"), [(lambda x, w: x @ w, COLUMNS), (lambda x, w: x * w, ROWS)])
def test_large_weights_keep_their_memory_order_unless_that_costs_a_copy(use, layout):
    weights = np.asfortranarray(np.ones((512, 512), np.float32))
    module = assigned(lambda x: use(x, weights), "f32[512,512]")
    assert [x.shape.layout for x in find(module, "constant")] == [layout] and not copied(module)


@pytest.mark.parametrize(("rows", "layout"), [(16, COLUMNS), (4096, ROWS)])
def test_a_large_table_is_laid_out_anew_only_if_much_of_it_is_gathered(rows, layout):
    table = np.asfortranarray(np.ones((512, 512), np.float32))
    module = assigned(lambda at: mnp.take(table, at, axis=0), f"s32[{rows}]")
    assert [x.shape.layout for x in find(module, "constant") if x.shape.rank == 2] == [layout]


def test_with_layout_stays_a_pin_through_text():
    module = assigned(lambda x: mnp.tanh(lax.with_layout(x + 1, (0, 1))), "f32[4,6]")
    assert len(copied(module)) == 2
    again = mm.optimize(mm.parse(str(module)), passes=PASSES)
    assert [x.shape.layout for x in find(again, "bitcast")] == [COLUMNS] and len(copied(again)) == 2


def test_copies_leave_a_loop_even_if_that_makes_more_of_them():
    def f(x, w):
        return lax.fori_loop(0, 10, lambda _, x: x + w.T, x)

    module = assigned(f, "f32[4,6]", "f32[6,4]")
    assert [x.parent for x in find(module, "copy")] == [program_of(module).entry]

    def g(x, trips):
        return lax.fori_loop(0, trips, lambda _, x: lax.with_layout(x.astype(np.int8), (0, 1)).astype(x.dtype), x)

    short, long = (assigned(lambda x, trips=trips: g(x, trips), "f32[4,6]") for trips in (2, 100))
    assert copied(short) == [24, 24] and copied(long) == [96, 96]


@pytest.mark.parametrize(
    ("test", "step", "trips"),
    [
        (lambda i: i < 10, lambda i: i + 1, 7),
        (lambda i: i <= 10, lambda i: 2 + i, 4),
        (lambda i: lax.lt(np.int32(-4), i), lambda i: i - 1, 7),
        (lambda i: i != 9, lambda i: i + 3, 2),
        (lambda i: i < 0, lambda i: i + 1, 0),
        (lambda i: i < 10, lambda i: i - 1, None),
        (lambda i: i < 10, lambda i: i * 2, None),
    ],
)
def test_trip_counts(test, step, trips):
    module = mm.trace(
        lambda x: lax.while_loop(lambda s: test(s[0]), lambda s: (step(s[0]), -s[1]), (np.int32(3), x)), 1.0
    )
    assert trip_count(*find(mm.optimize(module, passes=["fold"]), "while")) == trips


def test_branches_agree_on_their_result():
    def f(p, x, y):
        return lax.cond(p > 0, lambda: x.T + 1, lambda: y * 2)

    assert len(copied(assigned(f, "s32[]", "f32[6,4]", "f32[4,6]"))) == 1
    assert not copied(assigned(f, "s32[]", "f32[6,4]", "f32[4,6]{0,1}", out_layouts=["auto"]))


def test_a_tuple_parameter_is_taken_apart_to_copy_one_leaf():
    text = "HloModule m\nENTRY e {\n ROOT p = (f32[2,3]{0,1}, f32[2,3]{1,0}) parameter(0)\n}"
    module = mm.optimize(mm.parse(text), passes=["assign-layouts"], out_layouts=[ROWS, ROWS])
    check_layouts(program_of(module))
    assert copied(module) == [24]


@pytest.mark.parametrize(("vector", "chosen", "copies"), [(None, [0, 1], 0), ([1, 0], [1, 0], 1)])
def test_an_infeed_takes_the_layout_that_suits_unless_it_is_pinned(vector, chosen, copies):
    def f():
        return lax.infeed(lax.create_token(), mm.Shape.parse("f32[4,6]"), layout_vector=vector)[0].T + 1

    module = assigned(f)
    assert find(module, "infeed")[0].attrs["shape"].layout_vector() == chosen and len(copied(module)) == copies


@pytest.mark.parametrize(("layouts", "copies"), [({}, 2), ({"layouts": lambda x: ([(0, 1)], ["any"])}, 0)])
def test_a_users_op_gets_the_layouts_that_it_declares(layouts, copies):
    op = mm.register_op(
        "Twice",
        inputs=["x: float"],
        outputs=["y: float"],
        shape=lambda x: x,
        kernel=lambda x: 2 * x,
        registry=mm.Registry(),
        **layouts,
    )
    assert len(copied(assigned(op, "f32[4,6]{0,1}", out_layouts=[COLUMNS]))) == copies


def workload(name):
    function, arguments = WORKLOADS[name](mnp, lax)
    module = mm.optimize(mm.trace(function, *arguments), passes=PASSES)
    check_layouts(program_of(module))
    return module


def test_attention_needs_no_copy():
    assert not copied(workload("transformer_f32"))


def test_convolutions_keep_features_minor_where_that_is_free():
    module = workload("convnet")
    assert not copied(module) and [physical_order(x.shape)[0] for x in find(module, "convolution")] == [1, 1, 1]


def test_a_short_axis_is_not_minor_where_that_is_free():
    module = workload("nbody")
    differences = find(module, "subtract")[0].shape
    assert not copied(module) and differences.dims[physical_order(differences)[0]] == 1024


def test_a_sort_gets_contiguous_rows_where_that_is_free():
    module = assigned(lambda x: mnp.sort(x, axis=0), "f32[200,100]", in_layouts=["auto"], out_layouts=["auto"])
    assert module.parameter_shapes[0].layout == COLUMNS


def test_existing_copies_are_decided_afresh():
    lines = [
        "a = f32[2,3]{1,0} parameter(0)",
        "b = f32[2,3]{0,1} copy(a)",
        "c = f32[2,3]{0,1} negate(b)",
        "ROOT d = f32[2,3]{1,0} copy(c)",
    ]
    module = mm.parse("HloModule m\nENTRY e {\n" + "\n".join(lines) + "\n}")
    assert not complete_layouts(program_of(module)) and len(copied(module)) == 2
    assert assign_layouts(program_of(module)) and not copied(module)


def test_partial_shapes_keep_their_ops_and_pins():
    module = assigned(
        lambda x, y: (lax.with_layout(ops.transpose(x, dimensions=(1, 0)), (0, 1)), -y), "f32[?,3]{0,1}", "f32[*]"
    )
    assert module.parameter_shapes[0].layout == COLUMNS and find(module, "transpose") and not copied(module)


def test_completing_copies_only_for_pins_and_loops():
    def f(x, y):
        return lax.fori_loop(0, 2, lambda _, z: z + 1, x), lax.with_layout(y.T + 1, (0, 1)) * x

    module = traced(f, "f32[4,6]{0,1}", "f32[6,4]{0,1}")
    assert complete_layouts(program_of(module))
    verify(program_of(module))
    assert len(copied(module)) == 2 and find(module, "transpose") and not find(module, "layout-constraint")
    assert find(module, "multiply")[0].shape.layout == ROWS and not complete_layouts(program_of(module))


@pytest.mark.parametrize(
    ("name", "problem"),
    [("add", "changes the layout"), ("while", "on the way through"), ("bitcast", "it needs"), ("tanh", "is pinned")],
)
def test_the_check_catches_a_wrong_layout(name, problem):
    module = assigned(lambda x: mnp.tanh(lax.fori_loop(0, 2, lambda _, z: z * z, x.T + x.T)), "f32[4,6]{0,1}")
    victim = find(module, name)[0]
    victim.shape = victim.shape.map_leaves(lambda leaf: leaf.with_layout(COLUMNS) if leaf.rank == 2 else leaf)
    with pytest.raises(mm.Error, match=problem):
        check_layouts(program_of(module))


def test_a_long_chain_is_turned_round_as_a_whole():
    def f(x, y, z):
        narrow = ops.convert(x, dtype=np.dtype("int8"))
        wide = ops.convert(narrow, dtype=x.dtype)
        for _ in range(5000):
            wide = ops.transpose(ops.negate(wide), dimensions=(1, 0))
        return ops.add(ops.add(wide, y), z)

    module = mm.optimize(traced(f, "f32[4,6]{0,1}", "f32[4,6]", "f32[4,6]"), passes=["assign-layouts"])
    assert copied(module) == [24]


@pytest.mark.parametrize(
    ("function", "copies"),
    [
        (lambda x: x.T.ravel().astype(np.int8), [24]),
        (lambda x: x.T.ravel() * 2 > 1, [24]),
        (lambda x: x.T.ravel() + mnp.sin(x.T).ravel(), [96]),
        (lambda x: mnp.tanh(x.T.ravel()).reshape(6, 4).T, []),
        (lambda x: x.reshape(2, 2, 6).transpose(1, 0, 2).reshape(4, 6).sum(1), []),
    ],
)
def test_a_copy_for_a_reshape_comes_where_it_is_smallest(function, copies):
    assert copied(assigned(function, "f32[4,6]")) == copies


@pytest.mark.parametrize(("old", "new", "axis"), [((1, 4, 999), (4, 999), 1), ((20, 99, 1), (1980, 1), 0)])
def test_axes_of_size_one_do_not_change_the_order_of_a_sum(old, new, axis):
    x = np.random.default_rng(0).standard_normal(old, np.float32)
    module = mm.trace(lambda x: x.reshape(new).sum(axis), x)
    np.testing.assert_equal(*(mm.compile(m, backend="interpreter")(x) for m in (module, mm.optimize(module))))


@pytest.mark.parametrize(
    ("dims", "axis", "copies"), [((60, 7), 0, 0), ((420,), 0, 0), ((3, 140), 1, 0), ((60, 7), 1, 0), ((30, 14), 1, 1)]
)
def test_axes_that_merge_only_to_be_reduced_need_no_copy_and_sum_to_the_same_bits(dims, axis, copies):
    def f(x):
        return mnp.sin(x).transpose(0, 2, 3, 1).reshape(dims).sum(axis)

    assert len(copied(assigned(f, "f32[3,7,4,5]"))) == copies


def test_infeeds_of_one_shape_get_one_layout():
    def f():
        first, token = lax.infeed(lax.create_token(), mm.Shape.parse("f32[4,6]"))
        return first + 1, lax.infeed(token, mm.Shape.parse("f32[4,6]"))[0].T + 1

    module = assigned(f)
    assert len({x.attrs["shape"] for x in find(module, "infeed")}) == len(copied(module)) == 1


@pytest.mark.parametrize("run_pass", [assign_layouts, complete_layouts])
def test_settling_an_auto_result_counts_as_a_change(run_pass):
    module = mm.optimize(traced(lambda x: x, "f32[2,3]{0,1}"), passes=(), out_layouts=["auto"])
    assert (
        run_pass(program_of(module))
        and program_of(module).result_pins == (COLUMNS,)
        and not run_pass(program_of(module))
    )


@pytest.mark.parametrize(
    ("layouts", "copies"),
    [
        ({"y": "x", "z": "x"}, [0, 1, 0]),
        ({"x": "any", "y": "any", "z": "x"}, [0, 0, 0]),
        ([{}, {"x": (0, 1), "y": (0, 1), "z": (0, 1)}], [0, 1, 0]),
        ([([(0, 1), None], [(0, 1)]), ([None, None], [None])], [0, 0, 1]),
    ],
)
def test_a_users_op_follows_its_operand_or_offers_alternatives(layouts, copies):
    seen = []

    def kernel(x, y):
        seen.append((x.flags.f_contiguous, y.flags.f_contiguous))
        return x - y

    signature = {"inputs": ["x: float", "y: float"], "outputs": ["z: float"], "registry": mm.Registry()}
    op = mm.register_op("Minus", shape=lambda x, y: x, kernel=kernel, layouts=layouts, **signature)
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    for pins, count in zip([(ROWS, ROWS), (COLUMNS, ROWS), (COLUMNS, COLUMNS)], copies):
        module = assigned(op, "f32[4,6]", "f32[4,6]", in_layouts=pins, out_layouts=[pins[0]])
        assert len(copied(module)) == count
        np.testing.assert_array_equal(mm.compile(module, backend="numpy")(x, 2 * x), -x)
        assert seen[-1] == tuple(value.shape.layout == COLUMNS for value in find(module, "Minus")[0].operands)


def columns_in_a_loop(trips):
    return lambda x, v: lax.fori_loop(0, trips, lambda i, v: v + lax.dynamic_index_in_dim(x, i % 512, 1, False), v)


def products_in_a_loop(trips):
    return lambda x, v: lax.fori_loop(0, trips, lambda _, v: mnp.tanh(v @ x), v)


@pytest.mark.parametrize(
    ("function", "other", "copies"),
    [
        (lambda x, i: x.T[i].sum(0), "s32[4096]", 1),
        (lambda x, i: x.T[i].sum(0), "s32[16]", 0),
        (lambda x, i: x[i].sum(0), "s32[4096]", 0),
        (lambda x, i: x[:, i], "s32[4096]", 0),  # each row is picked from while it is in cache
        (lambda x, i: x[:, i].sum(1), "s32[4096]", 1),
        (lambda x, i: x.T.at[i].add(1.0).sum(0), "s32[4096]", 1),
        (lambda x, i: x.T.at[i].add(1.0).sum(0), "s32[16]", 0),
        (columns_in_a_loop(2000), "f32[512]", 1),
        (columns_in_a_loop(20), "f32[512]", 0),
        (lambda x, v: lax.fori_loop(0, 2000, lambda i, v: v + x[:, i % 512] * x[i % 512], v), "f32[512]", 1),
        (products_in_a_loop(100), "f32[512]", 1),
        (products_in_a_loop(4), "f32[512]", 0),
    ],
)
def test_strided_reads_buy_one_copy_if_they_cost_more(function, other, copies):
    module = assigned(function, "f32[512,512]", other)
    assert [x.parent for x in find(module, "copy")] == [program_of(module).entry] * copies


def test_what_nested_loops_need_in_two_layouts_is_copied_once_before_them():
    def f(x, w):
        return lax.fori_loop(0, 3, lambda _, x: lax.fori_loop(0, 2, lambda _, x: (x + w) * w.T, x), x)

    module = assigned(f, "f32[4,4]", "f32[4,4]")
    assert [x.parent for x in find(module, "copy")] == [program_of(module).entry]
    assert [(copy.nbytes, copy.runs) for copy in mm.explain(traced(f, "f32[4,4]", "f32[4,4]")).copies] == [(64, 1)]


def test_a_padded_array_that_a_loop_only_hands_on_settles():
    def f(x, w):
        return lax.fori_loop(0, 9, lambda _, x: x + lax.with_layout(w, (1, 0)).T * x, x)

    module = assigned(f, "f32[3,200]", "f32[200,3]", in_layouts="auto", target="tpu")
    assert len(find(module, "while")[0].shape.elements) <= 4


def test_no_fix_trades_a_copy_for_slower_reads():
    def f(x, i):
        return lax.with_layout(x.T, (1, 0))[i].sum(0)

    for function in (f, lambda x, i: x.T[i].sum(0)):
        (copy,) = mm.explain(traced(function, "f32[512,512]", "s32[4096]")).copies
        assert [fix.module.parameter_shapes[0].layout for fix in copy.fixes] == [COLUMNS]
