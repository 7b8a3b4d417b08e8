"""`mm.profile`. What is counted is checked exactly; of the times, only what no busy machine can change."""

import inspect
import json
import xml.etree.ElementTree as ET

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_text import entry

import minormajor as mm
import minormajor.numpy as mnp
from minormajor import lax
from minormajor.frontend.cli import main
from minormajor.frontend.jit.backends import NATIVE
from minormajor.frontend.reports.profile import shares, timing
from minormajor.ir.module import program_of
from minormajor.runtime.native import clock, instrumented

X = np.ones((64, 128), np.float32)
W = np.ones((128, 32), np.float32)


@pytest.fixture(autouse=True)
def in_haste(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)


def line_of(function, text):
    source, first = inspect.getsourcelines(function)
    return next(number for number, line in enumerate(source, first) if text in line)


def at(rows, function, text):
    (row,) = (row for row in rows if row.location.line == line_of(function, text))
    return row


def layer(x, w):
    scaled = x * 2
    curved = mnp.exp(mnp.sin(scaled))
    shifted = curved - 1
    return shifted @ w


def triangle(x, n):
    def inner(j, x):
        return lax.cond(j % 3 == 0, mnp.cos, mnp.negative, x)

    def outer(i, x):
        return lax.fori_loop(0, i, inner, x)

    return lax.fori_loop(0, n, outer, x)


def test_lines_share_a_fusion_by_their_ops_and_add_up_to_the_call():
    report = mm.profile(layer, X, W)
    seconds = [line.seconds for line in report.lines]
    assert seconds == sorted(seconds, reverse=True) and sum(seconds) == pytest.approx(report.seconds)
    scaled, curved, shifted, product = (at(report.lines, layer, x) for x in ("x * 2", "exp", "- 1", "@"))
    assert curved.seconds > 5 * scaled.seconds > 0 and curved.seconds > 5 * shifted.seconds
    assert curved.ops == ("sine", "exponential") and curved.flops == 2 * X.size
    assert (product.flops, product.nbytes) == (2 * 64 * 128 * 32, X.nbytes + W.nbytes + 64 * 32 * 4)
    assert (report.forward_seconds, report.backward_seconds) == (report.seconds, 0)


def test_loops_and_branches_are_counted_as_they_ran():
    report = mm.profile(triangle, np.ones(4, np.float32), np.int32(10))
    assert sorted((loop.runs, loop.trips) for loop in report.loops) == [(1, 10), (10, 45)]
    assert [sorted(branch.taken) for branch in report.branches] == [[18, 27]]
    assert [(step.runs, step.flops) for step in report.steps if step.ops == ("cosine",)] == [(18, 4 * 18)]
    idle = mm.profile(triangle, np.ones(4, np.float32), np.int32(0))
    assert [(loop.runs, loop.trips) for loop in idle.loops] == [(1, 0)] and not idle.branches and str(idle)


def test_steps_that_share_a_task_are_told_apart():
    def chain(x, w):
        for _ in range(70):
            x = x @ w
        return x

    report = mm.profile(chain, X, np.eye(128, dtype=np.float32))
    assert len({step.number for step in report.steps if step.ops == ("dot",) and step.seconds > 0}) == 70


def test_an_update_in_place_and_a_slice_count_only_their_own_bytes():
    def shift(table, row):
        return lax.dynamic_update_slice(table, lax.dynamic_slice(W, (row, row), (1, 32)) * 2, (row, row))

    assert mm.profile(mm.jit(shift, donate_argnums=0), X.copy(), np.int32(0)).nbytes < 600


def test_a_convolution_counts_its_products():
    report = mm.profile(
        lambda x, k: jax.lax.conv(x, k, (1, 1), "VALID"), jnp.ones((2, 3, 8, 8)), jnp.ones((5, 3, 3, 3))
    )
    assert report.flops == 2 * (2 * 5 * 6 * 6) * 27


def test_a_factorization_has_its_customary_count():
    report = mm.profile(lambda x: jax.lax.linalg.cholesky(x, symmetrize_input=False), jnp.eye(60))
    assert [step.flops for step in report.steps if "potrf" in step.ops[0]] == [60**3 // 3]


def test_donated_arguments_are_kept_and_each_call_gets_the_same():
    count = mm.jit(lambda x: lax.while_loop(lambda x: x[0] < 7, lambda x: x + 1, x), donate_argnums=0)
    x = np.zeros(1000, np.float32)
    assert mm.profile(count, x).loops[0].trips == 7 and not x.any()


def test_scopes_nest_and_the_backward_pass_is_apart():
    def loss(w, x):
        with jax.named_scope("net"):
            with jax.named_scope("<b>hidden"):
                hidden = jnp.tanh(x @ w)
            return (hidden @ hidden.T).sum()

    report = mm.profile(jax.jit(jax.value_and_grad(loss)), W, X)
    outer, inner = report.scopes
    assert (outer.name, inner.name) == ("net", "net/<b>hidden") and inner.flops >= 4 * 64 * 128 * 32
    assert outer.seconds > inner.seconds > inner.backward_seconds > 0
    assert 0 < report.forward_seconds < report.seconds - report.backward_seconds
    page = ET.fromstring(report._repr_html_())
    assert "net/<b>hidden" in page.itertext() and page.find("table") is not None and page.find("svg") is not None
    assert json.loads(json.dumps(report.to_dict()))["scopes"][0]["name"] == "net"
    assert report.__rich__().plain == str(report)


def test_a_callback_runs_a_few_times_and_has_its_line(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 60)
    seen = []

    def noisy(x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(x)

    assert at(mm.profile(jax.jit(noisy), X).lines, noisy, "callback").seconds > 0 and len(seen) == 10


def test_a_long_call_is_not_repeated():
    assert timing._is_enough(calls=1, elapsed=2 + 2, has_effects=False)
    assert not timing._is_enough(calls=0, elapsed=100, has_effects=True)


def test_the_trace_nests_and_does_not_grow_with_the_trips(tmp_path):
    report = mm.profile(triangle, np.ones(4, np.float32), np.int32(1000))
    report.save_trace(tmp_path / "trace.json")
    events = [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    assert len(events) < 30 and events[0]["dur"] == pytest.approx(report.seconds * 1e6, abs=1e-3)
    outer, inner = (next(x for x in events if x["name"] == f"while, {trips} trips") for trips in ("1,000", "499,500"))
    assert outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 1e-6
    with pytest.raises(mm.Error, match="cannot write"):
        report.save_trace(tmp_path / "absent" / "trace.json")


def plan_of(function, *args):
    return NATIVE.plan(program_of(mm.trace(function, *args)).clone(), None)


def test_instruments_change_no_result_and_a_loop_of_tiny_steps_reads_no_clock():
    args = np.ones(4, np.float32), np.array(10, np.int32)
    code = instrumented.Instrumented(plan_of(triangle, *args))
    (result,) = code.run(*args)
    assert np.array_equal(result, mm.jit(triangle, backend="native")(*args))
    assert code.words[instrumented.WHOLE] > 0 and not code.words[code.record.timings].any()
    assert "volatile" not in mm.compile(mm.trace(triangle, *args), backend="native").source


def test_the_sampler_counts_a_mark_once():
    mark, counts = np.array([2]), np.zeros(3, np.int64)
    with clock.sampling(mark, counts):
        while mark[0] != clock.UNMARKED:
            pass
    assert counts.tolist() == [0, 0, 1]


def test_samples_split_the_time_that_no_clock_covers():
    plan = plan_of(lambda x, w: mnp.sort(mnp.cumsum(x @ w, 1)), X, W)
    readings = timing.Timing(9.0, 1.0, np.array([4.0, 0, 0, 0]), 4.0, np.array([0, 3000, 1000, 0]), np.arange(4), {})
    root, measured = shares.timed_tree(plan, readings)
    seconds = [sum(share.seconds for share in node.shares) for node in root.walk()]
    assert measured == pytest.approx(9) and seconds == pytest.approx([1, 4, 3, 1], rel=1e-2)


FEED = entry("t = token[] after-all()", "x = (f32[2], token[]) infeed(t)")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: mm.profile(mm.parse(FEED)), "nobody would serve this infeed"),
        (lambda: mm.profile(layer, mm.Shape(np.float32, (64, 128)), W), "needs arrays"),
        (lambda: mm.profile(mm.trace(layer, X, W)), "needs arrays"),
        (lambda: mm.profile(mm.trace(layer, X, W), W, X), "must be"),
        (lambda: mm.profile(lambda x: x, np.array([b"a"], object)), "no native code"),
        (lambda: mm.trace(lambda x: mm.profile(layer, x, W), X), "outside the traced function"),
    ],
)
def test_what_cannot_be_profiled_is_refused(call, cause):
    with pytest.raises(mm.Error, match=cause):
        call()


def test_the_command_prints_the_report_and_writes_the_trace(tmp_path, capsys):
    mm.trace(layer, X, W).save(tmp_path / "layer.hlo")
    assert main(["profile", str(tmp_path / "layer.hlo"), "--json", "--trace", str(tmp_path / "trace.json")]) == 0
    data = json.loads(capsys.readouterr().out)
    assert line_of(layer, "exp") in [line["location"]["line"] for line in data["lines"]]
    assert data["machine"]["flops_per_second"] > 0 and data["machine"]["bytes_per_second"] > 0
    assert "dot" in [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
