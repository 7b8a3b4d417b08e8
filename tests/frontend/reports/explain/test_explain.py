"""`mm.explain`: its copies, causes and fixes, its other sections, and its pictures."""

import io
import json
import shutil
import xml.etree.ElementTree as ET

import jax
import networkx as nx
import numpy as np
import pytest
from rich.console import Console
from workloads import WORKLOADS

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.reports.explain import advice

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def traced(function, *shapes):
    return mm.trace(function, *map(mm.Shape.parse, shapes))


def residual(x, w):
    scaled = mnp.tanh(x) * 2
    return scaled + w.T


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


@pytest.fixture(scope="module")
def module():
    return traced(residual, "f32[1000,1000]", "f32[1000,1000]")


@pytest.fixture(scope="module")
def report(module):
    return mm.explain(module)


def test_a_copy_has_its_bytes_its_line_and_both_demands(report):
    (copy,) = report.copies
    assert copy.nbytes == report.bytes_copied == 4_000_000
    assert (copy.location.file, copy.location.line) == (__file__, line_of(residual, 2))
    made, wanted = copy.demands
    assert (made.layout, wanted.layout) == (mm.Layout((0, 1)), mm.Layout((1, 0)))
    assert made.reason == "`w` is passed row-major" and wanted.reason == "the result is returned row-major"
    assert f"{__file__}:{line_of(residual, 2)}" in str(report)


def test_a_fix_saves_what_it_says(module, report):
    (fix,) = report.copies[0].fixes
    assert fix.action == "pass `w` column-major, with in_layouts[1] = (0, 1) and np.asfortranarray(w) made once"
    assert fix.saves == 4_000_000 and mm.explain(fix.module).bytes_copied == 0
    assert "saves 4 MB" in str(report)
    assert mm.explain(traced(residual, "f32[1000,1000]", "f32[1000,1000]{0,1}")).bytes_copied == 0


def feed():
    return lax.infeed(lax.create_token(), mm.Shape.parse("f32[4,6]"), layout_vector=[0, 1])[0].reshape(24)


@pytest.mark.parametrize(
    ("function", "shapes", "reason", "actions"),
    [
        (lambda x: x.T * 2, ["f32[4,6]"], "returned row-major", ["pass `x` column-major", "return the result column"]),
        (lambda x: lax.with_layout(x, (0, 1)).sum(), ["f32[4,6]"], "with_layout pins", ["pass `x`", "remove the with"]),
        (lambda x: x.T.reshape(24), ["f32[4,6]"], "a reshape from [6, 4] to [24]", ["pass `x` column-major"]),
        (lambda x, w: mnp.einsum("ikb,bkj->bij", x, w), ["f32[3,4,2]", "f32[2,4,5]"], "BLAS", ["pass `x` in the"]),
        (lambda c, x: c.at[:2].set(x.T), ["f32[8,6]", "f32[6,2]"], "`c` is passed", ["pass `x`", "and return the"]),
        (feed, [], "infeed gives f32[4,6] column-major", ["leave out the layout_vector"]),
        (lambda x: x + x.T, ["f32[4,4]"], "a transpose of itself", []),
    ],
)
def test_causes_and_fixes(function, shapes, reason, actions):
    report = mm.explain(traced(function, *shapes))
    (copy,) = report.copies
    for fix in copy.fixes:
        after = mm.explain(fix.module)
        assert after.bytes_copied == report.bytes_copied - fix.saves == 0
        assert after.bytes_per_call == report.bytes_per_call - fix.saves_per_call
    assert any(reason in demand.reason for demand in copy.demands)
    assert len(copy.fixes) == len(actions)
    assert all(action in fix.action for action, fix in zip(actions, copy.fixes))


@pytest.mark.parametrize(
    ("function", "vector", "matrix", "layouts"),
    [
        (lambda x, w: x @ w, "f32[1,600]", "f32[600,1500]", [(0, 1)]),
        (lambda x, w: x @ w, "f32[1,600]", "f32[600,500]", [(0, 1)]),
        (lambda x, w: w.T @ x, "f32[600]", "f32[600,500]", [(0, 1)]),
        (lambda x, w: w @ x, "f32[500]", "f32[600,500]{0,1}", [(1, 0)]),
        (lambda x, w: x @ w.T, "f32[500]", "f32[600,500]", []),  # it is so already
        (lambda x, w: x @ w, "f32[64,600]", "f32[600,500]", []),  # no vector
        (lambda x, w: x @ w, "f32[60]", "f32[60,50]", []),  # it stays in cache
        (lambda x, w: x @ w @ w.T, "f32[600]", "f32[600,500]", []),  # read both ways
        (lambda x, w: (x @ w, w * 2), "f32[600]", "f32[600,500]", []),  # it would cost a copy
    ],
)
def test_hints_name_the_matrices_that_a_vector_reads_across(function, vector, matrix, layouts):
    report = mm.explain(traced(function, vector, matrix))
    assert [(hint.argument, hint.layout.minor_to_major) for hint in report.hints] == [(1, x) for x in layouts]
    assert all(f"with in_layouts[1] = {layout}" in str(report) for layout in layouts)


def test_a_copy_in_a_loop_counts_once_and_says_how_often_it_runs():
    report = mm.explain(traced(lambda x: lax.fori_loop(0, 50, lambda _, x: mnp.tanh(x + x.T), x), "f32[4,4]"))
    assert [(copy.nbytes, copy.runs) for copy in report.copies] == [(64, 50)] and report.bytes_copied == 64
    assert "50 times a call" in str(report)


def test_checks_of_fixes_are_limited_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(advice, "_MOST_CHECKS", 2)
    report = mm.explain(traced(lambda a, b: (a.T + 1, b.T + 1), "f32[2,3]", "f32[20,30]"))
    assert [(copy.nbytes, len(copy.fixes)) for copy in report.copies] == [(2400, 2), (24, 0)]
    assert "only for the largest" in str(report)


def test_an_optimized_module_has_the_same_copies(module, report):
    again = mm.explain(mm.parse(str(mm.optimize(module))))
    assert again.bytes_copied == sum(copy.nbytes for copy in again.given_copies) == report.bytes_copied
    assert len(again.copies[0].demands) == 2 and not report.given_copies


def test_folding_fusions_scratch_and_peak_memory():
    def f(x, w):
        small, large = mnp.exp(mnp.asarray(np.ones(4, np.float32))), mnp.sin(mnp.arange(65536.0, dtype=np.float32))
        hidden = mnp.tanh(x @ w) * small[0]
        return (hidden @ hidden).astype(np.float32) + large.reshape(256, 256)

    report = mm.explain(traced(f, "bf16[256,256]", "bf16[256,256]"), backend="numpy")
    assert any(x.op == "exponential" and not x.declined for x in report.folding)
    assert any(x.op == "sine" and "262,144 bytes" in x.declined for x in report.folding)
    assert any({"tanh", "multiply"} <= set(fusion.ops) for fusion in report.fusions)
    assert report.scratch_bytes == 3 * 262_144  # the narrow dot's widened operands and sums
    assert 2 * 262_144 <= report.peak_bytes <= 3 * 262_144 and all(x.location.file for x in report.live_at_peak)
    assert all(title in str(report) for title in ("Copies: none", "Scratch", "Folding", "Fusions", "Peak memory"))


def test_the_peak_counts_only_what_is_live_together():
    def f(x):
        for _ in range(6):
            x = x @ x
        return x[0]

    assert [x.nbytes for x in mm.explain(traced(f, "f32[64,64]")).live_at_peak] == [16384, 16384]


def test_partial_shapes_get_a_remark():
    assert "sizes are unknown" in str(mm.explain(traced(lambda x: x.T + 1, "f32[?,3]")))


def test_it_takes_functions_and_executables(module, report):
    x = mm.Shape.parse("f32[1000,1000]")
    for subject in ([residual, x, x], [mm.jit(residual), x, x], [mm.compile(module, backend="numpy")]):
        assert mm.explain(*subject).copies == report.copies
    with pytest.raises(mm.Error, match="do not fit the function"):
        mm.explain(residual)


def test_json(report):
    data = json.loads(json.dumps(report.to_dict()))
    assert data["bytes_copied"] == 4_000_000 and data["copies"][0]["location"]["line"] == line_of(residual, 2)
    assert data["copies"][0]["demands"][0]["layout"] == [0, 1] and data["copies"][0]["fixes"][0]["saves"] == 4_000_000


@pytest.mark.parametrize("name", ["transformer_f32", "convnet", "mixed_layouts"])
def test_we_copy_no_more_than_xla(name):
    function, arguments = WORKLOADS[name](jax.numpy, jax.lax)
    of_dump = mm.explain(mm.parse(jax.jit(function).lower(*arguments).compile().as_text()))
    theirs = sum(copy.nbytes for copy in of_dump.given_copies)
    ours = mm.explain(mm.trace(WORKLOADS[name](mnp, lax)[0], *arguments)).bytes_copied
    assert ours == (31_457_280 if name == "mixed_layouts" else 0)
    assert theirs > 0 and ours <= of_dump.bytes_copied <= theirs and "XLA's" in str(of_dump)


def looping(x, p):
    x = lax.fori_loop(0, 3, lambda _, x: mnp.tanh(x + x.T), x)
    return lax.cond(p > 0, lambda: x * 2, lambda: x - 1), x.sum(0)


def test_the_networkx_graph_reaches_into_fusions_and_loops():
    graph = mm.explain(traced(looping, "f32[4,4]", "s32[]")).to_networkx()
    (copy,) = (node for node, op in graph.nodes(data="op") if op == "copy")
    assert graph.nodes[copy]["bytes_copied"] == 64 and "/body/" in copy and nx.is_directed_acyclic_graph(graph)
    layouts = [layout for edges in (graph.in_edges, graph.out_edges) for *_, layout in edges(copy, data="layout")]
    assert sorted(layouts) == ["{0,1}", "{1,0}"]


def test_dot_files(report, tmp_path):
    report.draw(tmp_path / "graph.dot")
    text = (tmp_path / "graph.dot").read_text()
    assert text == report.to_dot() and "COPY 4 MB" in text and "f32[1000,1000]{0,1}" in text
    for path in (tmp_path / "graph.txt", tmp_path / "missing" / "graph.dot", 3):
        with pytest.raises(mm.Error):
            report.draw(path)
    assert [path.name for path in tmp_path.iterdir()] == ["graph.dot"]


def test_svg_without_graphviz_says_what_to_do(report, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(mm.Error, match="needs Graphviz"):
        report.draw(tmp_path / "graph.svg")
    assert not list(tmp_path.iterdir())


ODD_NAME = '<b>"a" \\N &lt; [red]\x1b\\'


@pytest.fixture
def oddly_named():
    scope = {}
    exec(compile("def f(x): return x.T + 1", ODD_NAME, "exec"), scope)
    return mm.explain(traced(scope["f"], "f32[2,3]"))


def test_a_file_name_stays_text_in_a_terminal(oddly_named):
    console = Console(file=io.StringIO(), width=400)
    console.print(oddly_named)
    shown = console.file.getvalue()
    assert shown.strip() == str(oddly_named) and ODD_NAME.replace("\x1b", "\\x1b") in shown


@needs_graphviz
def test_a_file_name_stays_text_in_a_picture(oddly_named, tmp_path):
    oddly_named.draw(tmp_path / "graph.svg")
    assert ODD_NAME.replace("\x1b", "\\x1b") + ":1" in ET.parse(tmp_path / "graph.svg").getroot().itertext()


@needs_graphviz
def test_loops_and_branches_are_drawn_as_boxes(tmp_path):
    mm.explain(traced(looping, "f32[4,4]", "s32[]")).draw(tmp_path / "graph.svg")
    texts = " ".join(ET.parse(tmp_path / "graph.svg").getroot().itertext())
    assert all(word in texts for word in ("body", "condition", "branch1", "COPY 64 bytes"))
