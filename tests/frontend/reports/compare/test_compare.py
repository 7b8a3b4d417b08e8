import functools
import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import CASES
from ml_dtypes import bfloat16, float8_e4m3fn
from rich.console import Console
from workloads import WORKLOADS

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.reports.accuracy.measure import Tolerance
from minormajor.frontend.reports.compare import programs, sides

f32 = np.float32
X = np.random.default_rng(0).standard_normal((4, 8)).astype(f32)
BIG = np.array([4097, 3], f32)  # the square of the first needs 25 bits
TINY = np.array([2.0**-140], f32)  # subnormal, which XLA takes for zero
CAUSES = {
    "bf16-product-widened": "excess precision",
    "fma-difference-of-products": "FMA contraction",
    "log-of-exp": "an algebraic rewrite",
    "negative-zero-plus-zero": "an algebraic rewrite",
    "bf16-cumsum": "a narrow accumulator",
    "f64-to-bf16-once": "double rounding",
    "subnormal-operand": "flushed subnormals",
}


def marked_line(function):
    """The line of a function that ends in `# here`."""
    lines, first = inspect.getsourcelines(function)
    return __file__, first + next(at for at, line in enumerate(lines) if line.rstrip().endswith("# here"))


def softplus_op(scale=1.0, **options):
    options = {"expand": lambda x: mnp.log1p(mnp.exp(x)), "attrs": ["T: {float, double}"], **options}
    kernel = options.pop("kernel", lambda x: np.log1p(np.exp(x)) * x.dtype.type(scale))
    return mm.register_op(
        "Softplus", ["x: T"], ["y: T"], shape=lambda x: x, kernel=kernel, registry=mm.Registry(), **options
    )


@pytest.mark.parametrize("case", [case for case in CASES if case["jax_jit"] == "wrong"], ids=lambda case: case["id"])
def test_a_hard_case_is_traced_to_its_line(case):
    with jax.enable_x64():
        theirs = jax.tree.leaves(jax.jit(functools.partial(case["fn"], jnp))(*case["args"]))
    differs = any(
        Tolerance(0).exceeded(np.asarray(x), y).any() for x, y in zip(theirs, jax.tree.leaves(case["expect"]))
    )
    report = mm.compare(functools.partial(case["fn"], mnp), *case["args"], ulps=0)
    if differs:
        code, first = case["fn"].__code__, report.first_divergence
        assert not report.ok and first.location[:2] == (code.co_filename, code.co_firstlineno)
        assert f"hard_cases.py:{code.co_firstlineno}" in str(first)
        assert first.cause == CAUSES.get(case["id"], first.cause) is not None
    else:
        assert report.results[0].rows[2].ok


@pytest.mark.parametrize("name", ["transformer_bf16", "rnn_scan"])
def test_a_workload_raises_no_false_alarm(name):
    function, arguments = WORKLOADS[name](mnp, lax)
    report = mm.compare(function, *arguments)
    assert report.ok and report.first_divergence is None


def squares(a, b):
    left = a * a
    right = b * b
    difference = left - right  # here
    return difference * 2 + 1


FORMS = [lambda f: f, mm.jit, lambda f: mm.optimize(mm.trace(f, BIG, BIG)), lambda f: mm.compile(mm.trace(f, BIG, BIG))]


@pytest.mark.parametrize("form", FORMS)
def test_the_divergence_is_found_although_showing_its_operands_would_hide_it(form):
    report = mm.compare(form(squares), BIG, BIG, ulps=0)
    first = report.first_divergence
    assert (first.op, first.location[:2], first.index) == ("subtract", marked_line(squares), (0,))
    assert (first.operands, first.ours, abs(first.theirs)) == ((16785408.0, 16785408.0), 0.0, 1.0)
    assert (first.against, first.cause) == ("jax.jit", "FMA contraction")
    assert [row.ok for row in report.results[0].rows] == [True, True, False]


def test_an_op_that_only_moves_elements_is_never_blamed():
    def function(u, inner):
        u = u + 0.1 * mnp.pad(inner, 1)  # here
        return u[1:-1, 1:-1].T

    first = mm.compare(function, X, X[:2, :6], ulps=0).first_divergence
    assert (first.op, first.location[:2], first.cause) == ("add", marked_line(function), "FMA contraction")
    assert first.ours == first.operands[0] + first.operands[1] != first.theirs and first.operands[0] == X[first.index]


def test_a_function_that_jax_spells_with_other_ops_is_named():
    def function(x):
        y = mnp.log10(x)  # here
        return -y

    first = mm.compare(function, np.array([1, 0.126], bfloat16), ulps=0).first_divergence
    assert (first.op, first.location[:2], first.index) == ("log10", marked_line(function), (1,))
    assert (first.ours, first.cause) == (-0.8984375, "JAX's own log10")


def test_the_table_shows_who_is_closer():
    a, b = np.array([17], bfloat16), np.array([19], bfloat16)
    report = mm.compare(lambda a, b: (a * b).astype(f32), a, b)
    assert report.ok  # 323 is 324 in bf16, and excess precision is allowed by default
    assert [(row.name, row.worst_ulps) for row in report.results[0].rows] == [
        ("minormajor", 2**15),
        ("eager JAX", 2**15),
        ("jax.jit", 0),
    ]


def test_a_bitcast_leaves_out_the_f64_columns_of_its_result_alone():
    report = mm.compare(lambda x: (lax.bitcast_convert_type(x, np.int32) + 1, -x), X)
    assert report.ok and [result.rows[0].worst_ulps for result in report.results] == [None, 0]
    assert str(report).count("ULPs from f64") == 1


def test_a_function_written_with_jax_numpy():
    def function(x):
        y = jnp.sqrt(x)  # here
        return jnp.negative(y)

    first = mm.compare(function, TINY).first_divergence
    assert (first.op, first.location[:2], first.ours, first.theirs) == ("sqrt", marked_line(function), 2.0**-70, 0)
    assert mm.compare(lambda key, x: jax.random.uniform(key, (8,)) + x, jax.random.key(0), jnp.ones(8)).ok


@pytest.mark.parametrize("function", [jnp.exp, jax.nn.relu, jax.lax.exp, lambda x: jnp.concatenate([x, x])])
def test_only_compare_takes_a_jax_function_as_it_is(function):
    with pytest.raises(mm.Error, match=r"mm\.from_jax"):
        mm.jit(function)(X)


def test_a_mistake_in_a_jax_function_gets_jaxs_own_message():
    with pytest.raises(TypeError, match="cannot reshape"):
        mm.compare(lambda x: jnp.exp(x).reshape(7, 11), X)


def test_pytrees_scalars_and_static_arguments():
    def function(tree, scale, power):
        return {"scaled": tree["x"] * scale, "rest": [tree["n"] ** power, None, 2.5]}

    report = mm.compare(mm.jit(function, static_argnums=2), {"x": X, "n": np.arange(3)}, 0.5, 2, ulps=0)
    shapes = {result.path: str(result.shape) for result in report.results}
    assert report.ok and shapes == {"['rest'][0]": "s64[3]", "['rest'][2]": "f64[]", "['scaled']": "f32[4,8]"}


def test_every_kind_of_result():
    def function(x):
        return x > 0, x.astype(np.int8), lax.complex(x, -x), x.astype(float8_e4m3fn), x[:0], x * np.nan, x

    for subject in (function, mm.trace(function, mm.Shape.parse("f32[4,8]"))):
        report = mm.compare(subject, X.astype(">f4"), ulps=0)
        assert report.ok and len(report.results) == 7
    assert mm.compare(lambda: ()).ok


def test_a_module_with_unknown_sizes_or_tuples():
    assert mm.compare(mm.trace(lambda x: x + x, mm.Shape.parse("f32[?,8]")), X, ulps=0).ok
    module = mm.trace(lambda pair: pair[0] - pair[1], mm.Shape.parse("(f32[2], f32[])"))
    assert mm.compare(module, (BIG, 2.0), ulps=0).ok


def test_it_descends_into_loops_and_branches():
    def function(xs):
        def risky(x):
            return mnp.sqrt(x)  # here

        return lax.scan(lambda carry, x: (carry, lax.cond(x > -1, risky, lambda x: x, x)), 0, xs)[1]

    first = mm.compare(function, np.array([-2, 4, *TINY, *TINY], f32), ulps=0).first_divergence
    assert (first.op, first.location[:2], first.cause) == ("sqrt", marked_line(function), "flushed subnormals")
    assert "iteration 2 of the loop" in first.within[0] and "branch" in first.within[1]


def test_a_long_program_takes_few_compilations(monkeypatch):
    def function(x, tiny):
        for _ in range(100):
            x = mnp.ceil(mnp.sqrt(x))
        return -(x * tiny)  # here

    compiled, jitted = [], sides.jitted
    monkeypatch.setattr(sides, "jitted", lambda module: compiled.append(module) or jitted(module))
    first = mm.compare(function, np.ones(1, f32), TINY).first_divergence
    assert (first.op, first.location[:2]) == ("multiply", marked_line(function))
    assert len(compiled) < 16


@pytest.mark.parametrize("as_module", [False, True])
def test_a_slightly_wrong_kernel_is_caught(as_module):
    def report_on(op):
        def function(x):
            y = op(mnp.tanh(x))  # here
            return y.sum(axis=0)

        return mm.compare(mm.trace(function, X) if as_module else function, X), marked_line(function)

    assert report_on(softplus_op())[0].ok
    report, line = report_on(softplus_op(1.0001))
    first = report.first_divergence
    assert (report.ok, first.op, first.location[:2], first.cause) == (False, "Softplus", line, "the kernel of Softplus")


def test_a_kernel_with_no_expansion_is_called_back():
    op = softplus_op(expand=None, attrs=["T: {float}"], kernel=lambda x: mnp.log1p(mnp.exp(x)))
    report = mm.compare(lambda x: lax.fori_loop(0, 2, lambda _, y: op(y), op(x)), X, ulps=0)
    assert report.ok and report.results[0].rows[0].worst_ulps is None  # it has no f64 form
    assert "Not checked: JAX ran the same kernel as we did for Softplus" in str(report)


def test_a_slightly_wrong_rule_is_caught():
    def function(x):
        y = mnp.exp(x.T.T)
        z = y / 3  # here
        return mnp.tanh(z / 8)

    def reciprocal(third):
        @mm.rewrite("divide")
        def by_reciprocal(node):
            x, y = node.operands
            return x * mnp.where(mnp.equal(y, 3), third, mnp.full_like(y, 1 / 8))

        return mm.optimize(mm.optimize(mm.trace(function, X), passes=["simplify", by_reciprocal]))

    assert mm.compare(reciprocal(1 / 3), X).ok
    first = mm.compare(reciprocal(0.3333), X).first_divergence
    assert (first.op, first.location[:2], first.cause) == ("divide", marked_line(function), "the rule by_reciprocal")


@pytest.mark.parametrize(
    ("op", "wrong", "evidence"),
    [
        ("transpose", lambda x: x.reshape(8, 4), "[1, 0] of the operand belongs here, and the rule puts [0, 1] of"),
        ("reverse", lambda x: x + 0, "[3, 0] of the operand belongs here, and the rule puts [0, 0] of"),
        ("concatenate", lambda x, y: mnp.broadcast_to(x, (2, 8, 4)).reshape(16, 4), "[0, 0] of operand 1 belongs here"),
    ],
)
def test_a_rule_that_moves_the_wrong_elements_is_blamed(op, wrong, evidence):
    def function(x):
        y = mnp.flip(mnp.exp(x), 0).T
        return mnp.concatenate([y, -y]) * 2

    @mm.rewrite(op)
    def misplace(node):
        return wrong(*node.operands)

    first = mm.compare(mm.optimize(mm.trace(function, X), passes=[misplace]), X).first_divergence
    assert (first.op, first.cause) == (op, "the rule misplace") and first.ours != first.theirs
    assert evidence in first.evidence


def test_a_gradient_that_is_zero_but_for_rounding_raises_no_alarm_behind_a_dropout():
    def loss(bias, x, key):
        y = x + bias
        y = (y - y.mean(0)) / y.std(0)
        return (jnp.where(jax.random.bernoulli(key, 0.8, y.shape), y, 0) ** 2 * x).mean()

    report = mm.compare(jax.value_and_grad(loss), X[0], X, jax.random.key(0))
    assert report.ok and report.results[0].rows[0].worst_ulps < 64


def test_a_mask_hides_no_difference():
    x, y = (np.array([1, second, -1e9, -1e9], f32) for second in (2, 3))
    y[3] *= 1 + 2**-20
    assert Tolerance(None, 3e-5).exceeded(x, y).tolist() == [False, True, False, False]


def test_the_default_allows_the_rounding_that_the_program_itself_amplifies():
    x = (np.random.default_rng(1).standard_normal((64, 1000)) + 3000).astype(f32)
    assert mm.compare(lambda x: x - mnp.mean(x, axis=1, keepdims=True), x).ok


@pytest.mark.parametrize(
    ("x", "y", "fewest_ulps"),
    [(1, 1 + 2**-22, 2), (1 + 2**-23, 1 - 2**-24, 2), (0.0, -0.0, 1), (2**-149, -(2**-149), 2), (1j, 1j + 2**-149, 1)],
)
def test_ulps_count_steps_between_floats(x, y, fewest_ulps):
    x, y = (np.array([z], np.complex64 if isinstance(z, complex) else f32) for z in (x, y))
    assert Tolerance(fewest_ulps - 1).exceeded(x, y) and not Tolerance(fewest_ulps).exceeded(x, y)


def test_no_tolerance_covers_an_infinity_or_a_nan():
    x, y = np.array([np.inf, np.nan, np.nan, np.inf], f32), np.array([np.finfo(f32).max, 1, -np.nan, np.inf], f32)
    with np.errstate(all="ignore"):
        for tolerance in (Tolerance(0), Tolerance(2**40), Tolerance(None, 1.0, 1e38)):
            assert tolerance.exceeded(x, y).tolist() == [True, True, False, False]


def test_the_report_as_data_and_as_text():
    def function(x):
        with mm.metadata(file="\x1b[2J[red].py", line=7):
            return {"[bold]\x1b": mnp.sqrt(x)}

    report = mm.compare(function, TINY)
    data = json.loads(json.dumps(report.to_dict()))
    assert data["ok"] is False and data["first_divergence"]["location"]["line"] == 7
    assert data["results"][0]["rows"][0]["worst_ulps"] == 0
    console = Console(width=200, color_system=None)
    with console.capture() as shown:
        console.print(report)
    assert shown.get().strip() == str(report) and "\x1b" not in str(report) and "[red].py:7" in str(report)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mm.compare(3), "expected a module, an executable or a function"),
        (lambda: mm.compare(mnp.sin, X, ulps=-1), "0 or more"),
        (lambda: mm.compare(mnp.sin, X, ulps="1"), "whole number"),
        (lambda: mm.compare(mnp.sin, mm.Shape.parse("f32[2]")), "not an array"),
        (lambda: mm.compare(mm.trace(mnp.sin, X), BIG), "must be f32"),
        (lambda: mm.compare(lambda x: x if x[0, 0] else -x, X), "needs a concrete value"),
        (lambda: mm.compare(lambda x: jnp.dot(x, x), X), "JAX cannot trace"),
        (lambda: mm.compare(lambda x: lax.outfeed(lax.create_token(), x), X), "outfeed has effects"),
        (lambda: mm.trace(lambda x: mm.compare(mnp.sin, x), X), "outside the traced function"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(mm.Error, match=message):
        call()


def test_a_narrow_sum_is_not_blamed_for_a_difference_that_jax_does_not_have():
    def f(x):
        return (x * x).sum(1)

    x = np.random.default_rng(0).standard_normal((64, 64)).astype(jnp.bfloat16)
    first = mm.compare(f, x, ulps=0).first_divergence
    assert first.cause == "excess precision"


def test_agreeing_with_jax_hides_no_nan_and_no_great_error():
    report = mm.compare(jax.jit(lambda x, n: {"roots": jnp.sqrt(x) * n}, static_argnums=1), X, 2)
    assert report.ok and report.results[0].nans == (X < 0).sum()
    assert f"['roots'] holds {(X < 0).sum()} NaNs. mm.diagnose" in str(report)
    report = mm.compare(lambda x: mnp.sin(x * 1e9), X)
    assert report.results[0].error > 0.5 and "% from f64. mm.diagnose" in str(report)
    assert "diagnose" not in str(mm.compare(mnp.sin, X))


def test_xla_compiles_only_the_open_ops_of_a_large_program(monkeypatch):
    def function(x, tiny):
        for _ in range(70):
            x = mnp.concatenate([x, x[:1] * 2])
        return mnp.exp(x), tiny * 1.5

    compiled, jitted = [], sides.jitted
    monkeypatch.setattr(sides, "jitted", lambda module: compiled.append(module) or jitted(module))
    runs = programs.executions_of(function, (X[0], TINY), {}, "numpy", wants_bits=False)
    assert len(compiled) == 2 and runs.theirs["eager JAX"][1] == 0
