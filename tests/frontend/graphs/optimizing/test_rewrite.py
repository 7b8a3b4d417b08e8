"""Users' passes, lists of passes, and dumps."""

import numpy as np
import pytest
from properties import assert_same

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.module import program_of
from minormajor.passes import pipeline

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def names(module):
    return [x.op.name for computation in program_of(module).entry.nested() for x in computation]


@mm.rewrite("multiply")
def square_of_negation(node):
    """-x * -x -> x * x"""
    left, right = node.operands
    if left is right and left.op.name == "negate":
        return mnp.square(left.operands[0])


def squares(x):
    minus = -x
    return minus * minus + x


@pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])
def test_a_rule_is_a_pass(backend):
    executable = mm.compile(mm.trace(squares, X), backend, ["infer-shapes", square_of_negation, "assign-layouts"])
    assert "negate" not in names(executable.module)
    assert_same(executable(X), X * X + X)


def test_a_rule_reaches_into_loops_and_fusions_but_not_into_reducers():
    module = mm.trace(lambda x: lax.fori_loop(0, 2, lambda _, y: squares(y), x).sum(), X)
    for start in (module, mm.optimize(module)):
        assert "negate" not in names(mm.optimize(start, [square_of_negation]))
    subtract = mm.rewrite("add")(lambda node: node.operands[0] - -node.operands[1])
    assert names(mm.optimize(module, [subtract])).count("add") == 1


def test_what_a_rule_builds_keeps_the_line_of_what_it_replaces():
    module = mm.optimize(mm.trace(squares, X), [square_of_negation])
    (product,) = (node for node in module.instructions if node.op.name == "multiply")
    assert (product.location.file, product.location.line) == (__file__, squares.__code__.co_firstlineno + 2)


def test_a_rule_that_declines_leaves_nothing_behind():
    @mm.rewrite("add")
    def thinks_again(node):
        mnp.exp(node.operands[0] + 1).sum()

    module = mm.trace(squares, X)
    assert str(mm.optimize(module, [thinks_again])) == str(module)


def test_a_rule_may_build_control_flow_and_read_attributes():
    @mm.rewrite(mm.ops["transpose"])
    def by_rows(node):
        assert node.attrs["dimensions"] == (1, 0)
        (x,) = node.operands
        return lax.map(lambda column: lax.dynamic_index_in_dim(x, column, 1, False), mnp.arange(x.shape.dims[1]))

    module = mm.optimize(mm.trace(mnp.transpose, X), [by_rows])
    assert "while" in names(module) and "transpose" not in names(module)
    assert_same(mm.compile(module)(X), X.T)


def test_a_node_is_read_only():
    node = mm.trace(mnp.transpose, X).instructions[-1]
    assert (node.dtype, node.ndim) == (X.dtype, 2)
    with pytest.raises(AttributeError):
        node.operands = ()
    with pytest.raises(TypeError):
        node.attrs["dimensions"] = (0, 1)


def wrong_shape(node):
    return node.operands[0].T


def wrong_type(node):
    return node.operands[0].astype(np.float64)


def no_array(node):
    return "add"


def swaps(node):
    return node.operands[1] + node.operands[0]


def wraps(node):
    return mnp.abs(node)


def doubles(node):
    return sum(node.operands[1:], node.operands[0] + node.operands[0])


def foreign(node):
    return mm.trace(squares, X).instructions[0]


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        *((rule, "broke the graph") for rule in (wrong_shape, wrong_type, no_array, foreign)),
        *((rule, "never settles") for rule in (swaps, wraps, doubles)),
    ],
)
def test_a_bad_rule_is_blamed_by_name(rule, why):
    with pytest.raises(mm.Error, match=f"'{rule.__name__}' {why}"):
        mm.optimize(mm.trace(squares, X), [mm.rewrite("add")(rule)])


def test_the_verifier_blames_a_rule_that_drops_a_parameter(monkeypatch):
    monkeypatch.delenv("MINORMAJOR_VERIFY")

    @mm.rewrite("parameter")
    def drops(node):
        return mnp.zeros(node.shape.dims, node.shape.dtype)

    with pytest.raises(mm.Error, match="'drops' broke the graph"):
        mm.optimize(mm.trace(squares, X), [drops])


def test_a_rules_own_exception_comes_through():
    with pytest.raises(ZeroDivisionError):
        mm.optimize(mm.trace(squares, X), [mm.rewrite("add")(lambda node: 1 // 0)])


def test_a_known_branch_with_thousands_of_simplifications_settles():
    def branch(x):
        for _ in range(1100):
            x = mnp.abs(x)[::1, ::1] * 1
        return x

    module = mm.trace(lambda x: lax.cond(True, lambda *xs: xs, lambda *xs: (branch(xs[0]),) * 1100, *[x] * 1100), X)
    assert names(mm.optimize(module)) == ["parameter", "tuple"]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda module: mm.optimize(module, ["folding"]), "no pass called 'folding'.*fold"),
        (lambda module: mm.optimize(module, "fold"), "a list"),
        (lambda module: mm.optimize(module, [squares]), "mm.rewrite"),
        (lambda module: mm.optimize(module, dump_to=3), "dump_to"),
        (lambda module: mm.optimize(module, dump_to=__file__), "cannot"),
        (lambda module: mm.rewrite("tranpose"), "no op called"),
        (lambda module: mm.rewrite(squares), "name the op"),
    ],
)
def test_bad_passes_are_refused(mistake, cause):
    with pytest.raises(mm.Error, match=cause):
        mistake(mm.trace(squares, X))


@pytest.mark.parametrize("name", pipeline.PASSES)
def test_each_pass_runs_alone_on_parsed_fusions_and_on_unknown_sizes(name):
    fused = mm.parse(str(mm.optimize(mm.trace(squares, X))))
    for module in (fused, mm.trace(squares, mm.Shape.parse("f32[?,3]"))):
        assert_same(mm.compile(mm.optimize(module, [name]), "numpy", ())(X), X * X + X)


def test_dumps_are_one_parseable_file_for_each_pass_that_changed_something(tmp_path):
    module = mm.trace(lambda x: squares(x).T * (mnp.negative(np.float32(2))), X)
    passes = ["infer-shapes", square_of_negation, "fold", "fold", "assign-layouts"]
    result = mm.optimize(module, passes, dump_to=tmp_path / "new" / "dumps")
    files = sorted((tmp_path / "new" / "dumps").iterdir())
    assert [file.name for file in files] == ["01-square_of_negation.hlo", "02-fold.hlo", "03-assign-layouts.hlo"]
    assert all(np.array_equal(mm.compile(mm.load(file))(X), -2 * (X * X + X).T) for file in files)
    assert str(mm.load(files[-1])) == str(result)
    assert "// fired: square_of_negation (1)" in files[0].read_text()


def test_a_pass_that_misreports_is_caught_in_tests(monkeypatch):
    monkeypatch.setitem(
        pipeline.PASSES, "fold", pipeline.Pass("fold", lambda program: pipeline.fold(program) and False)
    )
    with pytest.raises(AssertionError, match="did not say so"):
        mm.optimize(mm.trace(lambda: mnp.negative(1.0)), ["fold"])


def test_cse_tells_the_signs_of_zero_apart_in_attributes():
    def kernel(x, *, by):
        return x * np.float32(by)

    spec = {"inputs": ["x: float"], "outputs": ["y: float"], "attrs": ["by: float"], "shape": lambda x: x}
    scale = mm.register_op("Scale", **spec, kernel=kernel, registry=mm.Registry())
    module = mm.optimize(mm.trace(lambda x: [scale(x, by=by) for by in (0.0, -0.0, 0.0)], X), ["cse"])
    assert names(module).count("Scale") == 2
