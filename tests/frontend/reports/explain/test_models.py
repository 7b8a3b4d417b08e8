"""`mm.explain` on models: the user's lines and layers, memory by layer, and pictures that fold."""

import re
import shutil
import xml.etree.ElementTree as ET

import flax.linen as nn
import jax
import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
ODD_NAME = '<b>"a" \\N &lt'


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.max_pool(nn.relu(nn.GroupNorm(2)(nn.Conv(8, (3, 3))(x))), (2, 2), (2, 2))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Block()(x)
        x = Block()(x)
        return nn.Dense(3)(Block(name=ODD_NAME)(x))


def step(params, x):
    gradients = jax.grad(lambda params: Net().apply(params, x).sum())(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


@pytest.fixture(scope="module")
def report():
    x = np.ones((4, 32, 32, 3), np.float32)
    return mm.explain(step, jax.eval_shape(Net().init, jax.random.key(0), x), x)


def node_count(dot):
    return len(re.findall(r"^\s*n\d+ \[", dot, re.MULTILINE))


def test_every_row_is_at_a_line_of_the_users(report):
    assert {x.location.file for x in (*report.live_at_peak, *report.scratch)} == {__file__}
    assert "in Net/Block_0/Conv_0" in str(report) and "site-packages" not in str(report)


def test_memory_is_summed_by_layer(report):
    sums = report.memory_by_layer
    assert sum(sums.values()) == report.peak_bytes and next(iter(sums)).startswith("Net/Block_0")
    assert sums["Net/Block_0/Conv_0"] >= 4 * 32 * 32 * 8 * 4 and report.to_dict()["memory_by_layer"] == sums
    text = str(report)
    assert "kept from the forward pass" in text and text.index("by layer") < text.index("Fusions")


def test_the_page_has_tables_and_a_plot(report):
    page = ET.fromstring(report._repr_html_())
    assert page.findall("table") and page.find("svg/path") is not None and page.find(".//b") is None
    assert any(ODD_NAME in text for text in page.itertext())


def test_donating_the_state_is_offered_where_it_lowers_the_peak():
    def update(weights, batch, moments):
        return weights - batch.sum() * moments, moments * 0.9

    large, small = mm.Shape.parse("f32[1000,1000]"), mm.Shape.parse("f32[8]")
    report = mm.explain(update, large, small, large)
    (fix,) = report.memory_fixes
    assert "donate `weights` and `moments`" in str(report) and fix.in_jax.endswith("donate_argnums=(0, 2))")
    assert fix.saves == report.peak_bytes - mm.explain(fix.module).peak_bytes == 8_000_000
    assert not mm.explain(fix.module).memory_fixes and not mm.explain(update, small, small, small).memory_fixes


def test_the_worst_waste_comes_first():
    report = mm.explain(lambda x: x + 1, mm.Shape.parse("f32[3,5,3]"), target="tpu")
    assert report.padding and not report.copies and str(report).startswith("Padding")


def test_a_picture_folds_layers(report):
    dot = report.to_dot()
    assert node_count(dot) < 50 < 200 < node_count(report.to_dot(fold=False))
    assert all(words in dot for words in ("Net/Block_1/Conv_0, backward", "reads params", "for the backward pass"))


@needs_graphviz
def test_a_layers_name_stays_text_in_a_picture(report, tmp_path):
    report.draw(tmp_path / "net.svg")
    assert f"Net/{ODD_NAME}/Conv_0" in ET.parse(tmp_path / "net.svg").getroot().itertext()


def tangle(x):
    values = [x]
    for line in range(1, 150):
        with mm.metadata(line=line):
            values.append(mnp.sort(values[-1] + values[line * 7919 % 101 % line]))
    return values[-1] + values[-1].T


def many_loops(x):
    for _ in range(60):
        x = lax.while_loop(lambda x: x.sum() < 9, mnp.exp, x)
    return x + x.T


@pytest.mark.parametrize("function", [tangle, many_loops])
def test_a_graph_with_no_layers_folds_too_and_keeps_its_copies(function):
    report = mm.explain(function, mm.Shape.parse("f32[40,40]"))
    dot = report.to_dot()
    assert node_count(dot) <= 35 and dot.count("->") <= 70 and report.copies and "COPY" in dot
