"""Random programs, held to the interpreter. A failing seed comes back with `random_program(seed, large)`."""

import subprocess
import sys
from pathlib import Path

import fuzz
import numpy as np
import pytest
import stresses
from fuzz_seeds import Conditions
from programs import random_program
from properties import assert_same, check_backend, check_donation, check_passes, check_text

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.ir.plan.target import Rewrite
from minormajor.ir.types.dtypes import NUMERIC
from minormajor.ir.values.memory import empty


def programs(tiny, large, first=0):
    cases = [(first + seed, is_large) for is_large, count in ((False, tiny), (True, large)) for seed in range(count)]
    return pytest.mark.parametrize(("seed", "large"), cases)


@programs(40, 3)
def test_passes_keep_the_interpreters_bits(seed, large):
    check_passes(random_program(seed, large))


@programs(40, 0, first=100)
def test_text_round_trips_and_optimize_is_idempotent(seed, large):
    check_text(random_program(seed, large))


@programs(50, 20, first=200)
def test_numpy_matches_the_interpreter(seed, large):
    check_backend(program := random_program(seed, large), "numpy")
    check_donation(program, "numpy")


@programs(24, 15, first=220)
def test_native_matches_the_interpreter(seed, large, some_width):
    check_backend(program := random_program(seed, large), "native")
    check_donation(program, "native")


@pytest.mark.parametrize("seeds", [range(7), pytest.param(range(7, 20), marks=pytest.mark.slow)], ids=str)
def test_a_sample_of_the_fuzzers_seeds_on_three_threads(seeds):
    assert fuzz.run_child(seeds.start, len(seeds)) == (len(seeds), None)


def test_the_fuzzer_turns_each_rewrite_off_and_shrinks_thresholds_that_exist():
    assert {Conditions.of(seed).without for seed in range(200)} == {*Rewrite, None}
    named = [(folder, name) for folder, thresholds in stresses.THRESHOLDS.items() for name in thresholds]
    assert not [entry for entry in named if not stresses.holders_of(*entry)], "rename or remove these in THRESHOLDS"


PLANTED = """
import os, sys, fuzz_seeds
from minormajor.ir import ops
from minormajor.ir.core.graph import walk
from minormajor.passes import pipeline

def planted(program):
    for x in walk(program.entry):
        if x.op is ops.negate:
            {fault}
    return True

pipeline.PASSES["expand"] = pipeline.Pass("expand", planted, is_required=True)
print(fuzz_seeds.smallest_failure(int(sys.argv[1])))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="each trial runs in a fork")
@pytest.mark.parametrize("fault", ["os.abort()", "x.op = ops.copy"])
def test_the_fuzzer_shrinks_a_crash_and_a_wrong_value(fault):
    def has_negation(seed):
        root = random_program(seed).module.instructions[-1]
        return len(root.operands) > 3 and any(x.op.name == "negate" and x.shape.size > 4 for x in root.operands)

    seed = next(seed for seed in range(9999) if Conditions.of(seed).kind == "small" and has_negation(seed))
    command = [sys.executable, "-c", PLANTED.format(fault=fault), str(seed)]
    text = subprocess.run(command, cwd=Path(fuzz.__file__).parent, capture_output=True, text=True, check=True).stdout
    smallest = mm.parse(text.partition("arguments = ")[0])
    assert [x.op.name for x in smallest.instructions] == ["parameter", "negate"] and smallest.result_shape.size == 1


def test_the_fuzzer_names_a_seed_that_aborts(monkeypatch, capsys):
    monkeypatch.setattr(fuzz, "CHILD", [sys.executable, "-uc", "import os; print(7); print(8); os.abort()"])
    assert fuzz.run_child(7) == (2, 8)
    assert "make fuzz SEED=8" in capsys.readouterr().out


@pytest.mark.parametrize("size", [3, 100_000])
def test_poison_fills_what_nothing_writes(size):
    with stresses.poisoned_memory(0xA5):
        arrays = np.empty(size, np.uint8), empty(mm.Shape("u8", (size,)))
    assert all((array == 0xA5).all() for array in arrays)


def test_the_generator_repeats_itself_and_reaches_far():
    assert str(random_program(5).module) == str(random_program(5).module)
    modules = [random_program(seed).module for seed in range(400)]
    made = [x for module in modules for computation in program_of(module).entry.nested() for x in computation]
    assert len({x.op for x in made}) >= 66
    assert {leaf.dtype for x in made for leaf in x.shape.leaves()} == set(NUMERIC)
    assert any(leaf.size == 0 for x in made for leaf in x.shape.leaves())


@pytest.mark.parametrize("wrong", [[0.0, np.nan, 1], [-0.0, 0, 1], [-0.0, np.nan, 1 + 2**-23]])
def test_the_comparison_sees_one_bit(wrong):
    right = np.array([-0.0, np.nan, 1], np.float32)
    assert_same(np.array([-0.0, -np.nan, 1], np.float32), right)
    with pytest.raises(AssertionError, match="differs"):
        assert_same(np.array(wrong, np.float32), right)


def test_a_finished_module_is_optimized_again_for_new_pins():
    module = mm.optimize(mm.trace(lambda x: x * x + x, np.ones((2, 3))))
    assert mm.optimize(module, out_layouts=[(0, 1)]).result_shape.layout == mm.Layout((0, 1))
