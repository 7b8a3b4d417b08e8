import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from precision_programs import BF16, F16, F32, FAULTY, SOUND, marked_line, normal
from rich.console import Console

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.reports.diagnose import trials

LARGE = normal(F16, 8, 64, scale=300)


def norm(x):
    squares = x * x  # <-
    scale = lax.rsqrt(squares.mean(-1, keepdims=True))
    return x * scale


def lines_of(fix):
    return [location.line - marked_line(norm)[1] for location in fix.locations]


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_and_mended(name):
    make, kind, wider_type = FAULTY[name]
    function, *args = make()
    report = mm.diagnose(function, *args)
    first = report.findings[0]
    assert not report.ok and (first.kind, first.location[:2]) == (kind, marked_line(make))
    if wider_type is None:
        assert report.fix is None and "No wider type" in str(report)
    else:
        assert report.fix.dtype == wider_type and report.fix.error <= 0.05
        assert mm.diagnose(report.fix.module, *args).ok


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_raises_no_alarm(name):
    report = mm.diagnose(*SOUND[name]())
    assert report and not report.findings and report.fix is None and report.error <= 0.05


FORMS = {
    "function": lambda f: f,
    "jit": mm.jit,
    "module": lambda f: mm.trace(f, mm.Shape.parse("f16[?,64]")),
    "optimized": lambda f: mm.optimize(mm.trace(f, LARGE)),
    "executable": lambda f: mm.compile(mm.trace(f, LARGE)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_fix_has_the_fewest_lines_and_the_same_types(form):
    fix = mm.diagnose(FORMS[form](norm), LARGE).fix
    result, wide = mm.compile(mm.parse(str(fix.module)))(LARGE), LARGE.astype(float)
    assert lines_of(fix) == [0, 1] and result.dtype == F16
    np.testing.assert_allclose(result, wide / np.sqrt((wide * wide).mean(-1, keepdims=True)), rtol=3e-3)


def test_a_finding_has_the_values_that_show_it():
    finding = mm.diagnose(norm, LARGE).findings[0]
    x = float(LARGE[finding.index])
    assert abs(x) == np.abs(LARGE).max()
    assert (finding.op, finding.operands, finding.value, finding.exact) == ("multiply", (x, x), math.inf, x * x)


def test_the_trip_on_which_a_nan_is_born_is_found_among_thousands():
    finding = mm.diagnose(*FAULTY["nan_late_in_a_loop"][0]()).findings[0]
    assert finding.within[0].startswith("iteration 3211 of") and finding.operands == (-1,)


def test_a_nan_that_a_select_drops_is_not_blamed():
    report = mm.diagnose(lambda x: mnp.where(x > 0, mnp.sqrt(x), mnp.arcsin(x)), np.array([-2, 4], F32))
    assert [finding.op for finding in report.findings] == ["asin"]


def test_a_nan_in_an_argument_is_named():
    report = mm.diagnose(lambda tree: tree["w"].sum(), {"b": F32(np.nan), "w": np.array([1, np.nan], F32)})
    assert [finding.detail for finding in report.findings] == ['the argument tree["w"] holds NaN already']


def test_a_loop_that_never_ends_in_its_own_type_is_mended():
    def count(x):
        return lax.while_loop(lambda y: y < 300, lambda y: y + 1, x)

    report = mm.diagnose(count, BF16(0))
    assert [finding.op for finding in report.findings] == ["add", "while"]
    assert mm.compile(report.fix.module)(BF16(0)) == 300


def test_the_twin_takes_its_own_branch():
    report = mm.diagnose(lambda x: lax.cond(x + 1 > x, lambda: x, lambda: -x), BF16(512))
    assert report.error == 2 and report.findings[0].kind == "absorption" and report.fix.error == 0


def test_a_python_scalar_is_exact_in_the_twin_and_nowhere_else():
    inner = jax.jit(lambda x: jnp.sqrt(x + 1e-8))
    before = str(jax.make_jaxpr(inner)(F16(0)))
    for function in (inner, lambda x: mnp.sqrt(x + 1e-8)):
        finding = mm.diagnose(function, F16(0)).findings[0]
        assert (finding.kind, finding.exact) == ("underflow", pytest.approx(1e-8))
    assert str(jax.make_jaxpr(lambda x: inner(x))(F16(0))).count("convert") == before.count("convert") == 0


def test_a_line_that_calls_a_whole_model_is_narrowed_to_a_layer():
    def model(x):
        for number in range(16):
            with mm.metadata(file="model.py", line=1, op_name=f"Layer_{number}"):
                x = mnp.sqrt(x * x) if number == 9 else x * 1.03125
        return x

    (line,) = mm.diagnose(model, LARGE).fix.lines
    assert [(part.location.layer, part.ops) for part in line.parts] == [("Layer_9", ("multiply", "sqrt"))]


def test_a_search_that_runs_out_of_trials_still_mends(monkeypatch):
    monkeypatch.setattr(trials, "_MOST_TRIALS", 2)
    report = mm.diagnose(norm, LARGE)
    assert report.fix.error < 0.01 and report.findings[0].kind == "overflow" and "fewer lines may do" in str(report)


def test_ranges_tell_the_scale_to_use():
    x = np.array([0, 2.0**-10, 1, 3], F16)
    (line,) = mm.diagnose(lambda x: x * x, x).ranges
    assert (line.dtype, line.smallest, line.largest, line.subnormal) == ("f16", 2.0**-20, 9, 1 / 3)
    assert (line.used, line.scale_exponent) == (9 / 65504, 11)


def test_the_tolerance_decides():
    x = normal(BF16, 64)
    assert mm.diagnose(mnp.exp, x).ok
    report = mm.diagnose(mnp.exp, x, tolerance=1e-5)
    assert not report.ok and report.fix is None and "bf16 cannot hold the result itself" in str(report)


def test_every_kind_of_result_and_argument():
    def function(x):
        return x > 0, x.astype(np.int8), lax.complex(x, -x), x[:0] * 2, x, mnp.array([np.inf, 1])

    assert mm.diagnose(function, normal(F32, 4)).ok and mm.diagnose(lambda: ()).ok
    module = mm.trace(lambda pair: mnp.sqrt(pair[0] * pair[1]), mm.Shape.parse("(f16[], f16[])"))
    assert mm.compile(mm.diagnose(module, (F16(300), F16(300))).fix.module)((F16(300), F16(300))) == 300
    assert "f64 already" in str(mm.diagnose(mnp.exp, np.ones(2)))


def test_a_debug_print_is_silent_here_and_stays_in_the_fix(capsys):
    def function(x):
        jax.debug.print("seen {}", x)
        return jnp.sqrt(x * x)

    fix = mm.diagnose(function, F16(300)).fix
    assert not capsys.readouterr().out
    assert mm.compile(fix.module)(F16(300)) == 300 and "seen" in capsys.readouterr().out


def test_the_report_as_data_and_as_text():
    def function(x):
        with mm.metadata(file="\x1b[2J[red].py", line=7):
            return {"<b>[bold]\x1b": mnp.sqrt(x * x), "x": x}

    report = mm.diagnose(function, LARGE)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data["ok"] is False and data["fix"]["locations"][0]["line"] == data["findings"][0]["location"]["line"] == 7
    console = Console(width=200, color_system=None)
    with console.capture() as shown:
        console.print(report)
    assert shown.get().strip() == str(report) and "\x1b" not in str(report) and "[red].py:7" in str(report)
    assert "&lt;b&gt;" in report._repr_html_() and "<svg" in report._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mm.diagnose(3), "expected a module"),
        (lambda: mm.diagnose(norm, LARGE, tolerance="5%"), "is a number"),
        (lambda: mm.diagnose(norm, LARGE, tolerance=math.nan), "above 0"),
        (lambda: mm.diagnose(norm, mm.Shape.parse("f16[2]")), "needs arrays"),
        (lambda: mm.diagnose(mm.trace(norm, LARGE)), "needs arrays"),
        (lambda: mm.diagnose(mm.trace(norm, LARGE), LARGE[0]), "must be f16"),
        (lambda: mm.diagnose(lambda x: lax.outfeed(lax.create_token(), x), LARGE), "outfeed has effects"),
        (lambda: mm.trace(lambda x: mm.diagnose(norm, x), LARGE), "outside the traced function"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(mm.Error, match=message):
        call()
