"""The manual is true: its examples run, the output that it shows is real, and its links lead somewhere.

Each page's `python` blocks run in order, in one namespace, each as a file called model.py. A `text` block that follows
one with no prose between them is its output, in which `...` stands for anything.
"""

import contextlib
import doctest
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import minormajor as mm
from minormajor.passes.pipeline import PASSES

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


def read(page):
    return PAGES[page].read_text(encoding="utf-8")


def prose(path):
    return BLOCK.sub("", path.read_text(encoding="utf-8"))


def as_case(page):
    return pytest.param(page, marks=[pytest.mark.slow] if "import numpyro" in read(page) else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if "```python" in read(page)])
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, examples = {"__name__": "__main__"}, EXAMPLE.findall(read(page))
    assert len(examples) == read(page).count("```python")
    for code, shown in examples:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, "model.py", "exec"), namespace)
        printed = output.getvalue().rstrip() + "\n"
        if shown and not doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS):
            assert printed == shown


def shell_examples():
    """The lines that call the command. Those with brackets are its synopsis."""
    blocks = (block for page in PAGES for block in BLOCK.findall(read(page)) if not block.startswith("```python"))
    return [line for block in blocks for line in re.findall(r"^minormajor [a-z][^[\n]*$", block, re.MULTILINE)]


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("shell"), np.ones((3, 3), np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "w.npy", x)
    mm.trace(lambda x, w: x + w.T, x, x).save(folder / "model.hlo")
    lowered = jax.jit(lambda x, w: x + w.T).lower(x, x)
    (folder / "model.mlir").write_text(lowered.as_text())
    (folder / "dumps").mkdir()
    for place in (folder, folder / "dumps"):
        (place / "module_0001.jit_f.cpu_after_optimizations.txt").write_text(lowered.compile().as_text())
    return folder


@pytest.mark.parametrize("line", [line for line in shell_examples() if not line.startswith("minormajor demo")])
def test_the_shell_examples_run(line, example_files):
    script = f'minormajor() {{ "$PYTHON" -m minormajor "$@"; }}; {line}'
    environment = {**os.environ, "PYTHON": sys.executable}
    done = subprocess.run(["sh", "-c", script], cwd=example_files, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(PAGES[page]))):
        target = PAGES[page].parent / file if file else PAGES[page]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in read("README.md")] == ["README.md"]


def test_the_table_of_ops_is_up_to_date():
    written = runpy.run_path(str(ROOT / "docs/write_ops.py"))["page"]()
    assert read("docs/ops.md") == written, "run `python docs/write_ops.py`"


@pytest.mark.parametrize("page", ["docs/api.md", "docs/tutorial.md"])
def test_every_pass_is_described(page):
    assert not [name for name in PASSES if f"`{name}`" not in read(page)]
