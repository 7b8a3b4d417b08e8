"""Runs the cases of `passes.hlo`, which check the printed loop IR for a CPU with 8 lanes of f32 and 4 threads.

// CASE: name
// AFTER: pass        the last loop pass to run; by default they all do
// CHECK: ...         FileCheck lines
"""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from filecheck.matcher import Matcher
from filecheck.options import Options

import minormajor as mm
from minormajor.frontend.cli import main
from minormajor.ir.module import program_of
from minormajor.ir.plan.machine import Machine
from minormajor.ir.types.dtypes import F32, S32
from minormajor.passes.pipeline import Pipeline
from minormajor.runtime.codegen import launcher
from minormajor.runtime.loops import nodes, passes
from minormajor.runtime.loops.affine import ZERO, Element, Index, Memory, Variable
from minormajor.runtime.loops.verifier import verify
from minormajor.runtime.native import emitter
from minormajor.runtime.native.lowerings import target_for

MACHINE = Machine("x86_64-unknown-linux-gnu", "haswell", frozenset({"avx", "avx2", "fma"}), threads=4)
REGIONS, *CASES = (Path(__file__).parent / "passes.hlo").read_text().split("// CASE: ")


def plan_of(case, machine=MACHINE):
    return plan_for(mm.parse(f"HloModule test\n{REGIONS}// {case}"), machine)


def plan_for(module, machine=MACHINE):
    program = program_of(module).clone()
    program.target = target_for(machine)
    Pipeline(program).run(None)
    return program.plan


def case_named(start):
    return next(case for case in CASES if case.startswith(start))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.partition("\n")[0])
def test_case(case, tmp_path, monkeypatch):
    if last := re.search(r"// AFTER: (\w+)", case):
        names = [each.__name__ for each in passes.LOOP_PASSES]
        monkeypatch.setattr(passes, "LOOP_PASSES", passes.LOOP_PASSES[: names.index(last[1]) + 1])
        monkeypatch.setattr(launcher, "emit_task", lambda unit, task: launcher.Function(unit, task.name, {}).name)
    text = emitter.listing(plan_of(case), "loops")
    (tmp_path / "checks").write_text(case)
    (tmp_path / "output").write_text(text)
    assert Matcher.from_opts(Options(str(tmp_path / "checks"), str(tmp_path / "output"))).run() == 0, text


@pytest.mark.parametrize(
    ("case", "threads", "is_threaded"), [("a softmax", 4, True), ("a softmax", 1, False), ("a tiny nest", 4, False)]
)
def test_only_enough_work_goes_to_the_targets_threads(case, threads, is_threaded):
    plan = plan_of(case_named(case), MACHINE._replace(threads=threads))
    emitter.Writer(plan, writing := launcher.Launcher(emitter.Unit(plan.target.abilities.machine), lambda _: None))
    assert writing.threaded == is_threaded


def test_tiles_follow_the_targets_cache():
    larger = MACHINE._replace(first_level_bytes=4 * MACHINE.first_level_bytes)
    assert "parallel tile in 0..11:" in emitter.listing(plan_of(case_named("a softmax"), larger), "loops")


@pytest.mark.parametrize(("form", "shown"), [("loops", "vector i"), ("llvm", "define "), ("graph", "ENTRY")])
def test_the_command_line_shows_each_form(form, shown, tmp_path, capsys):
    (tmp_path / "m.hlo").write_text(f"HloModule test\n{REGIONS}// {case_named('a softmax')}")
    assert main(["opt", str(tmp_path / "m.hlo"), "--emit", form]) == 0
    assert shown in capsys.readouterr().out


I = Variable("i")  # noqa: E741
STORE = nodes.Store([Element(Memory("out", 0), F32, Index.of(I))], [nodes.Number(F32, 1)])
LOOP = nodes.Loop(I, ZERO, Index(4), [STORE])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ([LOOP, STORE], "i is used outside"),
        ([dataclasses.replace(LOOP, body=[dataclasses.replace(STORE, values=[nodes.Number(S32, 1)])])], "go to"),
        ([dataclasses.replace(LOOP, kind="parallel") for _ in range(2)], "only one parallel loop"),
        ([nodes.Vector(I, ZERO, 6, [STORE])], "no power of two"),
        ([nodes.Vector(I, ZERO, 4, [STORE], Index(5))], "cannot be real"),
        (
            [nodes.Loop(j := Variable("j"), ZERO, Index(2), [nodes.Loop(I, ZERO, Index.of(j), kind="unrolled")])],
            "length",
        ),
    ],
)
def test_the_verifier_names_the_pass_and_the_problem(body, problem):
    verify(nodes.Task("good", [LOOP], 1), after="mine")
    with pytest.raises(AssertionError, match=rf"(?s)pass mine .*{problem}.*task bad"):
        verify(nodes.Task("bad", body, 1), after="mine")


def test_the_manual_shows_the_real_loops_and_llvm(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/from-graph-to-llvm.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], {})
    plan = plan_for(mm.load("model.hlo"))
    assert emitter.listing(plan, "loops") == blocks["text"]
    assert set(blocks["llvm"].splitlines()) <= set(map(str.strip, emitter.listing(plan, "llvm").splitlines()))
    assert not [each.__name__ for each in passes.LOOP_PASSES if f"| `{each.__name__}` |" not in page]


@pytest.mark.parametrize(("listed", "is_transposed"), [((2100,), False), ((700, 3), False), ((2100,), True)])
def test_each_thread_lists_the_rows_of_a_scatter_that_it_owns(listed, is_transposed):
    def f(table, indices, rows):
        return table.at[indices].add(rows.T if is_transposed else rows, mode="drop")

    rng = np.random.default_rng(0)
    rows = rng.standard_normal((*listed, 70), np.float32)
    arguments = np.ones((301, 70), np.float32), rng.integers(0, 330, listed), rows.T.copy() if is_transposed else rows
    module = mm.trace(f, *arguments)
    assert is_transposed or "owned[" in emitter.listing(plan_for(module), "loops")
    found, wanted = (mm.compile(module, backend)(*arguments) for backend in ("native", "interpreter"))
    np.testing.assert_array_equal(found, wanted)
