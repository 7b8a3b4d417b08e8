"""Loops over tiles: what they compute, at small sizes, and what is planned for arrays of real sizes."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiled_programs
from jax import lax
from stresses import poisoned_memory
from tiled_programs import check_any, check_tiled, small_tiles

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.ir.plan.machine import Machine
from minormajor.passes.pipeline import Pipeline
from minormajor.runtime.native.lowerings import target_for

MACHINE = Machine("x86_64-linux", "", frozenset({"avx2"}), threads=2)


def f32(*dims):
    return jax.ShapeDtypeStruct(dims, np.float32)


def plan_of(function, *arguments, machine=MACHINE):
    program = program_of(mm.from_jax(function, *arguments)).clone()
    program.target = target_for(machine)
    Pipeline(program).run(None)
    return program.plan


def steps_of(plan, name):
    steps = plan.entry.all_steps()
    return [step for step in steps if any(x.op.name == name for x in step.fusion.members)]


def shared_loops(plan):
    return [step for step in plan.entry.all_steps() if step.counters]


def attention(q, k, v, filler=-jnp.inf):
    scores = jnp.einsum("hqd,hkd->hqk", q, k) / 8
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[1:], bool)), scores, filler)
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores), v)


@pytest.mark.parametrize("kind", tiled_programs.KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))])
def test_random_programs_agree_with_the_interpreter_in_native_code(kind, seed, some_width):
    with poisoned_memory(0xFF):
        check_any(np.random.default_rng(seed), kind)


def two_layers(qkv):
    first = attention(*qkv)
    return jnp.square(attention(first, first, first)).sum()


@pytest.mark.parametrize("length", [4096, 4093])
@pytest.mark.parametrize(
    "function",
    [
        lambda qkv: attention(*qkv),
        lambda qkv: jax.nn.dot_product_attention(*(x.transpose(1, 0, 2) for x in qkv), is_causal=True),
        lambda qkv: jax.nn.dot_product_attention(*(x.transpose(1, 0, 2) for x in qkv), local_window_size=(99, 0)),
        jax.grad(two_layers),
        lambda qkv: lax.top_k(qkv[0][0] @ qkv[1][0].T - qkv[1][0, :, 0], 5),
        lambda qkv: jnp.argmin(qkv[0][0] @ qkv[1][0].T - qkv[1][0, :, 0], 1),
        lambda qkv: jnp.argsort(qkv[0][0] @ qkv[1][0].T - qkv[1][0, :, 0])[:, :5],
        lambda qkv: jnp.exp(-jnp.square(qkv[0][0, :, :1] - qkv[1][0, :, 0])) @ qkv[2][0],
    ],
    ids=["attention", "JAX's attention", "band", "gradient", "top-k", "argmin", "argsort", "kernel matrix"],
)
def test_no_square_array_is_held(function, length):
    plan = plan_of(function, [f32(1, length, 16)] * 3)
    assert max(buffer.shape.size for step in plan.entry.all_steps() for buffer in step.writes) < length * length / 8


@pytest.mark.parametrize("filler", [-jnp.inf, -1e9])
def test_products_stop_where_a_causal_mask_hides_the_rest(filler):
    plan = plan_of(lambda *qkv: attention(*qkv, filler), *[f32(2, 2048, 64)] * 3)
    assert [bool(step.extents) for step in steps_of(plan, "dot")] == [True, True]


@pytest.mark.parametrize("place", [None, 0, 20, 39])
def test_a_band_gives_the_same_in_native_code_though_each_tile_starts_at_its_own_column(place):
    def local(*qkv):
        return jax.nn.dot_product_attention(*qkv, local_window_size=(5, 2))

    q, k, v = np.random.default_rng(0).standard_normal((3, 40, 2, 4), np.float32)
    v[place or 0, 0, 0] = 1 if place is None else np.inf
    with small_tiles():
        steps = check_tiled(local, q, k, v, tolerance=1e-5)
    assert any(80 in buffer.shape.dims for step in steps for buffer in step.writes)


@pytest.mark.parametrize("filler, last", [(-jnp.inf, np.inf), (-jnp.inf, np.nan), (-2.0, 1.0)])
def test_hidden_columns_count_in_native_code_where_they_change_the_result(filler, last):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 40, 16), np.float32)
    v[:, -1, 0] = last
    with small_tiles():
        assert any(step.extents for step in check_tiled(lambda *xs: attention(*xs, filler), q, k, v, tolerance=1e-5))


def test_a_product_whose_weights_would_be_packed_again_and_again_stays_whole():
    assert not shared_loops(
        plan_of(lambda x, a, b: jnp.tanh(x @ a) @ b, f32(512, 2048), f32(2048, 2048), f32(2048, 512))
    )


def test_a_bias_and_an_activation_follow_the_product_tile_by_tile():
    plan = plan_of(lambda x, w, b: jax.nn.relu(x @ w + b), f32(8192, 64), f32(64, 1024), f32(1024))
    assert len(shared_loops(plan)) == len(plan.entry.steps) == 1
    assert plan.arena_bytes == 0


def test_the_best_of_long_rows_are_found_by_tiles_that_overflow_the_cache():
    plan = plan_of(lambda a, b: jax.lax.top_k(a @ b.T - (b * b).sum(1), 10), f32(1000, 64), f32(20_000, 64))
    assert plan.arena_bytes + plan.private_bytes < 1000 * 20_000


def test_a_product_that_is_stored_in_any_case_is_computed_once():
    plan = plan_of(lambda a, b: jnp.exp((s := a @ b.T) - s.max()), f32(8000, 128), f32(2000, 128))
    assert len(steps_of(plan, "dot")) == 1


def test_the_nearest_neighbour_is_found_by_rows_though_square_tiles_would_pack_less():
    plan = plan_of(lambda a, b: jnp.argmin((b * b).sum(1) - 2 * a @ b.T, 1), f32(4096, 64), f32(8192, 64))
    assert plan.arena_bytes < 1 << 21


@pytest.mark.parametrize("function", [jax.nn.softmax, lambda x: jax.nn.logsumexp(x / 3, 1)], ids=["softmax", "lse"])
def test_scores_that_wait_for_their_maximum_are_computed_once(function):
    plan = plan_of(lambda a, b: function(a @ b.T), f32(4096, 64), f32(8192, 64))
    assert len(steps_of(plan, "dot")) == 1 and plan.arena_bytes < 1 << 21


def test_rows_that_are_too_long_for_a_tile_take_no_more_memory_than_their_scores():
    plan = plan_of(lambda a, b: jnp.argmin(a @ b.T + 1, 1), f32(64, 64), f32(1_000_000, 64))
    assert plan.arena_bytes < 1.01 * 64 * 1_000_000 * 4


def test_tiles_within_tiles_leave_the_outer_result_in_place():
    def with_sums(a, b):
        y = jnp.tanh(a @ b.T)
        return y, y.sum(1)

    plan = plan_of(with_sums, f32(4096, 64), f32(8192, 64))
    (outer,) = shared_loops(plan)
    assert any(step.blocks for step in outer.blocks[1].steps)
    assert not outer.blocks[1].leaving and plan.arena_bytes < 1 << 21


def test_a_selection_from_each_tile_gives_the_same_in_native_code():
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 300, 4)).astype(np.float32)
    with small_tiles():
        steps = check_tiled(lambda a, b: (jnp.argsort(a @ b.T)[:, 2:5], jnp.median(a @ a.T, 1)), a, b)
    selections = [step.instruction for step in steps if step.instruction.op.name == "partial-sort"]
    assert [x.operands[0].shape.dims[0] < len(a) for x in selections] == [True, True]


def halvings(x):
    return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]


def test_a_tile_of_lanes_runs_the_whole_loop():
    (outer,) = shared_loops(plan_of(jax.vmap(halvings), f32(100_000)))
    (inner,) = (step for step in outer.blocks[1].steps if step.blocks)
    assert max(leaf.size for leaf in inner.instruction.shape.leaves()) <= 128


def test_lanes_that_go_on_until_all_are_done_are_not_tiled():
    assert not shared_loops(
        plan_of(lambda x: lax.while_loop(lambda x: (x > 1).any(), lambda x: x / 2, x), f32(100_000))
    )


def test_a_state_of_three_coordinates_becomes_three_arrays():
    def solve(y):
        return lax.fori_loop(0, 100, lambda _, y: y + 0.1 * jnp.stack([y[1], y[2] * y[0], -y[0]]), y)

    (outer,) = shared_loops(plan_of(jax.vmap(solve), f32(20_000, 3)))
    assert all(leaf.rank <= 1 for step in outer.blocks[1].all_steps() for leaf in step.instruction.shape.leaves())


def test_a_sum_over_pairs_is_one_step_with_no_array_of_pairs():
    def pull(x):
        apart = x[None] - x[:, None]
        return (apart * ((apart * apart).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)

    (step,) = steps_of(plan_of(pull, f32(2000, 3)), "power")
    assert [leaf.dims for leaf in step.instruction.shape.leaves()] == [(2000,)] * 3


def test_threads_share_the_trips_of_a_map_only_if_there_are_enough():
    def mapped(x):
        return lax.map(lambda y: jnp.tanh(y @ y), x)

    assert shared_loops(plan_of(mapped, f32(6, 256, 256)))
    assert not shared_loops(plan_of(mapped, f32(6, 256, 256), machine=MACHINE._replace(threads=16)))


@pytest.mark.parametrize("place", [lambda i: i // 2, lambda i: i + 9], ids=["twice", "moved back to fit"])
def test_trips_that_write_one_place_run_in_order(place):
    def write(x):
        return lax.fori_loop(
            0, 64, lambda i, out: lax.dynamic_update_slice(out, jnp.exp(x[i])[None], (place(i), 0)), x * 0
        )

    assert not shared_loops(plan_of(write, f32(64, 4096)))


def test_a_grid_alternates_between_two_buffers():
    def heat(u):
        return lax.fori_loop(0, 9, lambda _, u: u.at[1:-1, 1:-1].set(u[2:, 1:-1] + u[1:-1, :-2]), u)

    (loop,) = plan_of(heat, f32(256, 256)).entry.steps
    assert [move.shape.dims for move in loop.swaps] == [(256, 256)]
    assert not loop.blocks[1].leaving


def test_two_time_levels_and_the_next_take_turns_in_three_buffers():
    def wave(u):
        return lax.fori_loop(0, 9, lambda _, s: (s[1], jnp.roll(s[1], (1, 1), (0, 1)) * 2 - s[0][::-1]), (u, u))

    (loop,) = (step for step in plan_of(wave, f32(256, 256)).entry.steps if step.blocks)
    assert len(loop.swaps) == 2
    assert not loop.blocks[1].leaving


def test_a_scan_does_not_clear_what_it_stacks():
    (loop,) = plan_of(lambda x: lax.scan(lambda c, y: (c + y, c), x[0], x)[1], f32(1000)).entry.steps
    assert [buffer.shape.dims for buffer in loop.filled] == [(1000,)]


def test_the_gradient_of_a_batched_scan_keeps_its_residuals_in_the_tile():
    def path(x):
        return lax.scan(lambda c, y: (jnp.sin(c) * y, None), np.float32(1), x)[0]

    plan = plan_of(jax.vmap(jax.grad(path)), f32(4096, 200))
    assert len(shared_loops(plan)) == 1
    assert plan.arena_bytes < 4096 * 200


def test_a_layer_of_stacked_weights_is_read_where_it_lies():
    plan = plan_of(lambda x, w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0], f32(8, 512), f32(6, 512, 512))
    assert plan.arena_bytes < 512 * 512


@pytest.mark.parametrize("dtype", [np.int32, np.int16])
def test_take_along_axis_keeps_no_array_of_indices(dtype):
    def take(x, i):
        return jnp.take_along_axis(x, i, 1)

    assert plan_of(take, f32(500, 500), jax.ShapeDtypeStruct((500, 500), dtype)).arena_bytes == 0
    check_tiled(take, np.arange(8, dtype="f").reshape(2, 4), np.array([[0, -1, 4], [-5, 3, -4]], dtype))


def test_an_update_under_vmap_that_is_only_summed_takes_no_memory():
    plan = plan_of(lambda x: jax.vmap(lambda i: x.at[i].set(0).sum())(jnp.arange(len(x))), f32(1000))
    assert plan.arena_bytes < 1000 * 100
    check_tiled(
        lambda x, i: jax.vmap(lambda i, y: x.at[i].add(y))(i, x), np.arange(5, dtype="f"), np.int32([0, -1, 9, 2, 2])
    )


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize("lane", [0, 50_000, 99_999])
def test_ctrl_c_stops_a_lane_that_never_ends_on_whichever_thread(lane):
    x = np.full(100_000, 1000, np.float32)
    executable = mm.compile(mm.from_jax(jax.vmap(halvings), x), "native")
    endless = x.copy()
    endless[lane] = np.inf
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            executable(endless)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert (executable(x) == 10).all()


@pytest.mark.parametrize("kind", tiled_programs.VARYING_KINDS, ids=["attention", "chain", "loop"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_random_programs_agree_at_sizes_that_vary(kind, seed):
    with poisoned_memory(0xFF):
        check_any(np.random.default_rng(seed), kind, varies=True)


def test_attention_skips_tiles_of_padding_and_hidden_columns_at_sizes_that_vary():
    def causal(q, k, v):
        return jax.nn.softmax(jnp.where(jnp.tri(q.shape[0], dtype=bool), q @ k.T, -jnp.inf)) @ v

    qkv = np.random.default_rng(0).standard_normal((3, 37, 4), np.float32)
    with small_tiles(), poisoned_memory(0xFF):
        steps = check_tiled(causal, *qkv, tolerance=1e-5, bounds={37: 96})
    assert [step.instruction.op.name for step in steps if step.blocks] == ["while", "while", "conditional"]
    assert all(leaf.size < 96 * 96 for step in steps for leaf in step.instruction.shape.leaves())


def test_layers_run_by_tiles_at_sizes_that_vary():
    def layers(x, weights):
        def layer(x, w):
            x = x + jax.nn.softmax(x @ w @ x.T) @ x
            return x + jax.nn.softmax(x @ x.T / 9) @ x, None

        return lax.scan(layer, x, weights)[0]

    x, weights = np.split(np.random.default_rng(0).standard_normal((45, 4), np.float32) / 4, [37])
    with small_tiles(), poisoned_memory(0xFF):
        steps = check_tiled(layers, x, weights.reshape(2, 4, 4), tolerance=1e-5, bounds={37: 96})
    assert all(leaf.size < 96 * 96 for step in steps for leaf in step.instruction.shape.leaves())
