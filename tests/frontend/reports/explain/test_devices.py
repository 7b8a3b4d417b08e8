"""`mm.explain` on programs for several devices, and the work that it counts."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_text import entry
from programs import random_program

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.module import program_of
from minormajor.ir.verifier import verify
from minormajor.passes.partitioning.partition import partition

S = mm.Shape.parse
SUM = "sum {\na = f32[] parameter(0)\nb = f32[] parameter(1)\nc = f32[] add(a, b)\n}\n"
ROWS, COLUMNS, WHOLE = "{devices=[4,1]<=[4]}", "{devices=[1,4]0,1,2,3}", "{replicated}"


def explained(*lines, **options):
    return mm.explain(mm.parse(entry(*lines, before=SUM)), **options)


def test_a_collective_does_not_make_a_dump():
    lines = ["x = f32[500,500] parameter(0)", "a = f32[500,500] copy(x)", "b = f32[500,500] exponential(a)"]
    lines += ["c = f32[500,500] add(a, b)", "d = f32[500,500] multiply(b, c)"]
    report = explained(*lines, "y = f32[500,500] all-reduce(d), replica_groups={}, to_apply=sum")
    assert "dump" not in str(report) and not report.bytes_per_call and len(report.fusions) == 1
    assert (report.peak_bytes, report.collective_bytes, report.flops) == (2_000_000, 1_000_000, 750_000)


@pytest.mark.parametrize(
    ("x", "w", "y", "flops", "collective", "result"),
    [
        (ROWS, WHOLE, None, 1 / 4, 0, 1 / 4),
        (WHOLE, COLUMNS, None, 1 / 4, 0, 1 / 4),
        (ROWS, ROWS, None, 1 / 4, 4 * 64 * 32, 1 / 4),  # the weights are gathered
        (COLUMNS, ROWS, None, 1 / 4, 4 * 400 * 32, 1),  # partial sums are added up
        (WHOLE, WHOLE, ROWS, 1 / 4, 0, 1 / 4),
        (ROWS, WHOLE, WHOLE, 1 / 4, 4 * 400 * 32, 1),
        ("{devices=[2,1,2]<=[4] last_tile_dim_replicate}", WHOLE, None, 1 / 2, 0, 1 / 2),
    ],
)
def test_a_product_is_split_by_its_shardings(x, w, y, flops, collective, result):
    report = explained(
        f"x = f32[400,64] parameter(0), sharding={x}",
        f"w = f32[64,32] parameter(1), sharding={w}",
        "p = f32[400,32] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        f'y = f32[400,32] custom-call(p), custom_call_target="Sharding", sharding={y}'
        if y
        else "y = f32[400,32] copy(p)",
    )
    assert (report.flops, report.collective_bytes) == (flops * 2 * 400 * 64 * 32, collective)
    assert max(x.nbytes for x in report.live_at_peak) == result * 4 * 400 * 32
    assert "on each of 4 devices" in str(report) and "Assumed: " in str(report)


def test_a_partitioned_module_is_not_split_again():
    report = explained(
        f"x = f32[100,64] parameter(0), sharding={ROWS}",
        "y = f32[400,64] all-gather(x), channel_id=1, replica_groups=[1,4]<=[4], dimensions={0}",
    )
    assert report.peak_bytes == report.collective_bytes == 4 * 400 * 64 and "Assumed" not in str(report)


@pytest.mark.parametrize("sharding", ["{devices=[4]<=[4]}", "{devices=[4,1]<=[3]}", "{devices=[2,2]<=[2,2]T(0,0)}"])
def test_a_sharding_that_does_not_fit_is_refused(sharding):
    with pytest.raises(mm.Error, match="does not fit"):
        explained(f"x = f32[8,8] parameter(0), sharding={sharding}", f"y = f32[8,8] negate(x), sharding={ROWS}")


@pytest.mark.parametrize("seed", range(17))
def test_any_program_can_be_partitioned(seed):
    program = program_of(random_program(seed).module).clone()
    rng = np.random.default_rng(seed)
    for x in program.entry:
        if not x.shape.is_tuple and x.shape.rank and rng.random() < 0.4:
            tiles = np.ones(x.shape.rank, int)
            for size in (2, 3):
                tiles[rng.integers(len(tiles))] *= size
            x.annotations = {"sharding": f"{{devices={tiles.tolist()}<=[6]}}"}
    before = program.result_shape
    partition(program)
    verify(program)
    assert all(
        part.size <= whole.size for part, whole in zip(program.result_shape.leaves(), before.leaves(), strict=True)
    )


@pytest.mark.slow
def test_sizes_and_collectives_are_near_xlas():
    script = Path(__file__).with_name("sharded_programs.py")
    output = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout
    for name, xla in json.loads(output).items():
        theirs = mm.explain(mm.parse(xla["compiled"]))
        for module in (mm.from_stablehlo(xla["stablehlo"]), mm.parse(xla["hlo"])):
            ours = mm.explain(module, backend="numpy")  # which, like XLA, stores what lies between two products
            assert mm.explain(module).peak_bytes <= ours.peak_bytes, name
            # XLA never stores attention's scores, and we compute the embedding's softmax in place.
            spread = 3 if name in ("attention", "embedding") else 1.35
            assert xla["peak"] / spread <= ours.peak_bytes <= xla["peak"] * spread, name
            assert ours.collective_bytes == pytest.approx(theirs.collective_bytes, rel=0.01), name
            assert ours.flops == pytest.approx(theirs.flops, rel=0.01), name
            assert f"take another {xla['arguments'] / 1e6:.3g} MB" in str(ours), name


def test_a_donation_in_the_stablehlo_is_not_advised_again():
    def update(table, row):
        return table.at[0].set(row)

    args = jax.ShapeDtypeStruct((1000, 1000), np.float32), jax.ShapeDtypeStruct((1000,), np.float32)
    kept, donated = (mm.from_stablehlo(jax.jit(update, donate_argnums=n).lower(*args).as_text()) for n in ((), 0))
    assert mm.explain(kept).bytes_per_call == 4_000_000 and "donate" in str(mm.explain(kept))
    assert mm.explain(donated).bytes_per_call == 0 and "donate" not in str(mm.explain(donated))


def test_a_gpu_packs_four_bit_types():
    module = mm.trace(lambda x: x.T.reshape(-1, 10).astype(mnp.uint4), S("s4[1000,200]"))
    packed = mm.optimize(module, target="gpu")
    assert packed.result_shape.layout.element_bits == packed.parameter_shapes[0].layout.element_bits == 4
    assert str(mm.optimize(mm.parse(str(packed)), target="gpu")) == str(packed)
    x = np.random.default_rng(0).integers(-8, 8, (1000, 200)).astype(mnp.int4)
    for backend in ("interpreter", "numpy", "native"):
        assert mm.compile(packed, backend)(x).tolist() == mm.compile(module)(x).tolist()
    report = mm.explain(lambda x: x.T, S("s4[1000,200]"), target="gpu")
    assert report.peak_bytes == report.bytes_copied == report.bytes_moved // 2 == 100_000 and not report.padding
    assert mm.explain(lambda x: x.T, S("s4[1000,200]")).peak_bytes == 200_000


def test_work_is_counted_by_layer_as_profile_counts_it():
    def model(x, w):
        with jax.named_scope("dense"):
            y = jax.lax.fori_loop(0, 5, lambda _, y: y @ w, x)
        with jax.named_scope("activation"):
            return jnp.tanh(y) + 1

    x, w = np.ones((100, 64), np.float32), np.ones((64, 64), np.float32)
    report, measured = mm.explain(model, x, w), mm.profile(model, x, w)
    layers = report.work_by_layer
    assert layers["dense"].flops == 5 * 2 * 100 * 64 * 64 and layers["activation"].flops == 2 * x.size
    assert layers["activation"].bytes_moved == 2 * x.nbytes
    assert report.flops == measured.flops and report.bytes_moved == pytest.approx(measured.nbytes, abs=8)
    assert report.to_dict()["work_by_layer"]["dense"]["flops"] == layers["dense"].flops


def test_what_cannot_be_counted_is_named():
    report = explained("x = f32[8] parameter(0)", 'y = f32[8] custom-call(x), custom_call_target="my_kernel"')
    assert report.bytes_moved == 64 and "The FLOPs of my_kernel are unknown" in str(report)
    assert "one trip for each loop" in str(
        mm.explain(lambda x: lax.while_loop(lambda x: x < 9, mnp.exp, x), S("f32[]"))
    )
