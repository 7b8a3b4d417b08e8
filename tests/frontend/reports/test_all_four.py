"""What `explain`, `compare`, `diagnose` and `profile` have in common."""

import json
import sys
import threading
import types
import xml.etree.ElementTree as ET

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.frontend.cli import main
from minormajor.frontend.reports.rendering.progress import progress

ODD_NAME = "<img src=x>&amp;\x1b.py"
X = np.array([[1, -2], [3, 4]], np.float32)

each_report = pytest.mark.parametrize("name", ["explain", "compare", "diagnose", "profile"])


def written_on(numpy):
    scope = {"numpy": numpy}
    exec(compile("def f(x): return numpy.log(x) + x.T", ODD_NAME, "exec"), scope)
    return scope["f"]


SUBJECTS = {
    "mnp": lambda: written_on(mnp),
    "mm.jit": lambda: mm.jit(written_on(mnp)),
    "jax.numpy": lambda: written_on(jnp),
    "jax.jit": lambda: jax.jit(written_on(jnp)),
    "mm.jax.jit": lambda: mm.jax.jit(written_on(jnp)),
    "module": lambda: mm.trace(written_on(mnp), X),
    "executable": lambda: mm.compile(mm.trace(written_on(mnp), X)),
}


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@each_report
@pytest.mark.parametrize("kind", [x if x == "mnp" else pytest.param(x, marks=pytest.mark.slow) for x in SUBJECTS])
def test_it_takes_any_subject_and_shows_as_text_data_and_html(name, kind, capfd):
    report = getattr(mm, name)(SUBJECTS[kind](), X)
    assert capfd.readouterr() == ("", "")  # no progress where no terminal is
    data = report.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    page = ET.fromstring(report._repr_html_())
    assert page.find("table") is not None and page.find(".//img") is None
    for text in (str(report), "".join(page.itertext())):
        assert "\x1b" not in text
        assert name == "compare" or ODD_NAME.replace("\x1b", "\\x1b") + ":1" in text


@each_report
def test_it_has_a_command(name, tmp_path, capsys):
    mm.trace(written_on(mnp), X).save(tmp_path / "f.hlo")
    assert main([name, str(tmp_path / "f.hlo"), "--json"]) == (1 if name == "diagnose" else 0)
    assert json.loads(capsys.readouterr().out, parse_constant=refuse)


def test_a_notebook_gets_one_line_of_progress_that_vanishes(monkeypatch):
    shown = []
    is_shown = threading.Event()

    def display(data, **options):
        shown.append(data["text/plain"])
        is_shown.set()
        return types.SimpleNamespace(update=display)

    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    with progress("quick", delay=60):
        pass
    assert not shown
    with progress("slow", delay=0):
        is_shown.wait()
    assert shown[0].startswith("slow (") and shown[-1] == ""


def test_a_notebooks_cell_goes_by_its_number(monkeypatch):
    compiler = types.SimpleNamespace(format_code_name={ODD_NAME: ("Cell", "In[3]")}.get)
    shell = types.SimpleNamespace(compile=compiler)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace())
    report = mm.explain(written_on(mnp), X)
    assert "at In[3]:1" in str(report) and ">In[3]:1<" in report._repr_html_()
