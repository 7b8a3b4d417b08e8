"""Runs the `.hlo` files below this folder. Each holds cases that start with `// CASE: name`, and then have:

    // RUN: pass, pass      what to run, unless the file's first RUN line says so
    // BACKEND: native      whose target to run it for, by the same rule; or else numpy's
    // CHECK: ...           FileCheck lines for the output, or else `// UNCHANGED`

Every case must also keep the interpreter's bits and round-trip, and a second run must change nothing.
"""

import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from exact_values import random_array
from filecheck.matcher import Matcher
from filecheck.options import Options
from properties import assert_results, interpret

import minormajor as mm
from minormajor.frontend.jit.backends import backend_named
from minormajor.ir.module import program_of
from minormajor.passes.cleanup.simplify import RULES
from minormajor.passes.pipeline import Lower, Pipeline


class Case(NamedTuple):
    name: str
    passes: list[str]
    backend: str
    text: str


def load_cases():
    for path in sorted(Path(__file__).parent.rglob("*.hlo")):
        preamble, *cases = path.read_text().split("// CASE: ")
        for name, text in (case.split("\n", 1) for case in cases):
            passes = re.findall(r"// RUN: (.*)", text + preamble)[0].split(", ")
            backend = [*re.findall(r"// BACKEND: (.*)", text + preamble), "numpy"][0]
            yield Case(f"{path.stem}: {name}", passes, backend, f"HloModule test\n{text}")


def run(case, module):
    """Beside the passes that users may name, "lower" runs the back end's lowerings."""
    program = program_of(module).clone()
    program.target = backend_named(case.backend).target
    Pipeline(program).run([Lower() if name == "lower" else name for name in case.passes])
    return mm.Module(program)


CASES = list(load_cases())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    module = mm.parse(case.text)
    result = run(case, module)
    text = str(result)
    assert str(mm.parse(text)) == text
    if "// UNCHANGED" in case.text:
        assert text == str(module)
        return
    (tmp_path / "checks").write_text(case.text)
    (tmp_path / "output").write_text(text)
    assert Matcher.from_opts(Options(str(tmp_path / "checks"), str(tmp_path / "output"))).run() == 0, text
    if "fuse" not in case.passes:  # it makes its fusions afresh
        assert str(run(case, result)) == text
    if all(shape.is_static for shape in module.parameter_shapes):
        arguments = [random_array(random.Random(at), x.dtype, x.dims) for at, x in enumerate(module.parameter_shapes)]
        assert_results(interpret(result, arguments), interpret(module, arguments))


def test_each_rule_fires_in_some_case():
    modules = [mm.optimize(mm.parse(case.text), ["simplify"]) for case in CASES if case.passes == ["simplify"]]
    fired = {rule for module in modules for _, counts in program_of(module).notes for rule in counts}
    assert fired == {rule.__name__ for rules in RULES.values() for rule in rules}
