"""The choices that change only the speed of a product, so that no test of values would notice a bad one."""

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor.ir.plan.machine import Machine
from minormajor.ir.types.dtypes import F32, S8, S32
from minormajor.runtime.codegen.launcher import Launcher
from minormajor.runtime.products import gemm
from minormajor.runtime.products.gemm_kernels import Streamed
from minormajor.runtime.products.matrices import Copying, Matrices, Product
from minormajor.runtime.products.methods import best_method

AVX2 = Machine("x86_64-unknown-linux-gnu", "znver3", frozenset({"avx2", "fma"}))
AVX512 = AVX2._replace(features=AVX2.features | {"avx512f"})


def matrix(rows, columns, row_major=True):
    strides = (4 * columns, 4) if row_major else (4, 4 * rows)
    return Matrices.of(F32, (), [(rows, strides[0])], [(columns, strides[1])])


def method(m, n, k, machine=AVX2, b_row_major=True):
    return best_method(Product(F32, matrix(m, k), matrix(k, n, b_row_major), matrix(m, n)), machine)


@pytest.mark.parametrize(("machine", "tile"), [(AVX2, (6, 16)), (AVX512, (6, 64))], ids=["avx2", "avx512"])
def test_a_large_product_fills_the_registers_and_packs_only_b(machine, tile):
    found = method(1020, 1024, 784, machine)
    assert (found.height, found.width) == tile and not found.is_transposed and not found.k_run
    assert (found.packs_a, found.packs_b, found.unpacks_c) == (None, Copying.ALONG, None)


def test_one_row_reads_the_matrix_in_place_with_a_wide_tile():
    found = method(1, 3072, 768)
    assert (found.height, found.width, found.packs_b, found.k_run) == (1, 64, None, 0)


def test_vectors_run_along_the_contraction_axis_where_that_is_adjacent():
    assert method(1, 3072, 768, b_row_major=False).k_run == 768
    found = method(2048, 1, 2048)
    assert found.is_transposed and found.k_run == 2048 and not (found.packs_a or found.packs_b)


def launched(monkeypatch, function, *dims):
    """The products that native code runs for a function, and the tasks' names beside whether they may use threads."""
    products, tasks = [], []
    multiply, launch = gemm.multiply, Launcher.launch

    def spy_multiply(launcher, product, *rest):
        products.append(product)
        multiply(launcher, product, *rest)

    def spy_launch(launcher, task, arguments, count, parallel, *rest, **named):
        tasks.append((task, parallel))
        launch(launcher, task, arguments, count, parallel, *rest, **named)

    monkeypatch.setenv("MINORMAJOR_CACHE", "off")
    monkeypatch.setattr(gemm, "multiply", spy_multiply)
    monkeypatch.setattr(Launcher, "launch", spy_launch)
    mm.compile(mm.trace(function, *(np.zeros(sizes, F32) for sizes in dims)), "native")
    return products, tasks


@pytest.mark.parametrize(("side", "threaded"), [(24, False), (256, True)])
def test_only_a_large_product_asks_for_threads(monkeypatch, side, threaded):
    _, tasks = launched(monkeypatch, lambda a, b: a @ b, (side, side), (side, side))
    assert [parallel for _, parallel in tasks] == [threaded]


def convolved(padding, groups=1):
    axes = ("NHWC", "HWIO", "NHWC")
    return lambda x, w: lax.conv_general_dilated(
        x, w, (1, 1), padding, dimension_numbers=axes, feature_group_count=groups
    )


def test_a_convolution_without_padding_is_one_product_on_its_input(monkeypatch):
    (product,), tasks = launched(monkeypatch, convolved("VALID"), (2, 18, 18, 32), (3, 3, 32, 64))
    assert product.sizes == (1, 2 * 16 * 16, 64, 3 * 3 * 32) and len(tasks) == 1


def test_a_depthwise_convolution_has_a_group_in_each_lane(monkeypatch):
    (product,), _ = launched(monkeypatch, convolved("SAME", 64), (2, 14, 14, 64), (3, 3, 1, 64))
    assert product.lanewise and product.a.columns[0][1] == 64 * 4  # the staged copy keeps the groups adjacent


def test_tiles_prefetch_the_operand_that_comes_from_memory():
    assert method(16, 32000, 576, AVX512).streamed is Streamed.B
    assert method(64, 32000, 576, AVX512, b_row_major=False).streamed is Streamed.A
    assert method(1024, 1024, 1024, AVX512).streamed is Streamed.NEITHER


def test_a_narrow_matrix_is_not_packed():
    assert method(96, 64, 2048, AVX512).packs_b is None


@pytest.mark.parametrize(("extension", "member"), [("avx512vnni", "uint8"), ("avx512bw", "int16")])
def test_bytes_share_lanes(extension, member):
    a, b, c = (
        Matrices.of(dtype, (), [(256, 256 * dtype.itemsize)], [(256, dtype.itemsize)]) for dtype in (S8, S8, S32)
    )
    found = best_method(Product(S32, a, b, c), AVX512._replace(features=AVX512.features | {extension}))
    assert found.product.b.member == member
