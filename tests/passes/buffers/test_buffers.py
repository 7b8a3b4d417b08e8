"""What the buffer plan saves. That it is safe is the random programs' to show."""

import numpy as np
import pytest
from workloads import WORKLOADS

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.module import program_of
from minormajor.passes.pipeline import Pipeline

X = np.ones((256, 256), np.float32)


def planned(function, *arguments, donated=(), passes=None):
    program = program_of(mm.trace(function, *arguments))
    program.donated = frozenset(donated)
    Pipeline(program).run(passes)
    return program


def test_a_chain_of_products_takes_turns_between_two_buffers():
    program = planned(lambda x: x @ x @ x @ x @ x @ x @ x, X)
    assert program.plan.arena_bytes == 2 * X.nbytes


def test_elementwise_ops_follow_each_other_in_the_result():
    assert planned(lambda x: mnp.floor(mnp.abs(-x) * x), X, passes=["plan-buffers"]).plan.arena_bytes == 0


def test_a_row_wise_chain_writes_over_its_input_unless_it_turns_it():
    assert planned(lambda x: x / x.sum(1, keepdims=True), X, donated=[0]).plan.results[0].donor == 0
    assert planned(lambda x: (-x)[:, ::-1] / x.sum(1, keepdims=True), X, donated=[0]).plan.results[0].donor is None


def test_an_argmax_needs_no_iota_in_memory():
    assert planned(lambda x: x.argmax(1), X).plan.arena_bytes <= X[0].nbytes


def test_a_loop_updates_its_state_in_place():
    program = planned(lambda x: lax.fori_loop(0, 9, lambda i, y: y.at[i].set(y[i + 1] * 2), x), X, donated=[0])
    assert program.plan.arena_bytes < X.nbytes // 10
    assert not program.plan.entry.leaving
    assert program.plan.results[0].donor == 0


def test_each_donated_argument_finds_a_result():
    program = planned(lambda *xs: [x + 1 for x in reversed(xs)], *[X] * 5, donated=range(5))
    assert [buffer.donor for buffer in program.plan.results] == [4, 3, 2, 1, 0]


def test_an_argument_that_is_read_later_is_not_written_over():
    program = planned(lambda x: x[::-1] + x, X, donated=[0])
    assert program.plan.results[0].donor is None


def test_a_transformer_block_needs_under_half_of_all_its_intermediates():
    function, arguments = WORKLOADS["transformer_f32"](mnp, lax)
    program = planned(function, *arguments)
    computed = [x for x in program.entry if x.op.name not in ("parameter", "constant", "bitcast", "get-tuple-element")]
    assert program.plan.arena_bytes + program.result_shape.nbytes <= sum(x.shape.nbytes for x in computed) / 2


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("layers", [3, 4])
def test_a_chain_on_a_donated_argument_needs_one_spare_copy(backend, layers):
    def chain(x, w):
        for _ in range(layers):
            x = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return x

    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, dims).astype(np.float32) for dims in [(2, 256, 256, 4), (3, 3, 4, 4)])
    plan = planned(chain, x, w, donated=[0]).plan
    assert plan.results[0].donor == 0 and plan.arena_bytes == x.nbytes
    assert mm.explain(chain, x, w, backend="native").scratch_bytes <= layers * x.nbytes / 3
    assert np.array_equal(mm.jit(chain, backend, donate_argnums=0)(x.copy(), w), chain(x, w))
