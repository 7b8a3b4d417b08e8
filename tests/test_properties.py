"""Random programs, held to the interpreter. A failing seed comes back with `random_program(seed, large)`."""

import numpy as np
import pytest
from programs import STEPS, random_program
from properties import assert_same, check_backend, check_donation, check_passes, check_text

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.ir.types.dtypes import NUMERIC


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


@programs(42, 21, first=220)
def test_native_matches_the_interpreter(seed, large, some_width):
    check_backend(program := random_program(seed, large), "native")
    check_donation(program, "native")


def test_the_generator_repeats_itself_and_reaches_far():
    assert str(random_program(5).module) == str(random_program(5).module)
    modules = [random_program(seed).module for seed in range(400)]
    made = [x for module in modules for computation in program_of(module).entry.nested() for x in computation]
    assert len({x.op for x in made}) > 2 * len(STEPS)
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
