"""Exported libraries, as their callers meet them."""

import ctypes.util
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from exported import Library, build, check_export, needs_cc, output_of, run_from_c
from programs import random_program
from properties import assert_results

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.ir.ops.elementwise import digamma, lgamma
from minormajor.ir.ops.linalg import csr_product

pytestmark = needs_cc
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's tools")
ROOT = Path(__file__).parents[3]
X = np.arange(8, dtype=np.float32)
SQUARE = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)


def layer(x):
    """It has a workspace, scratch, and work for several threads."""
    return mnp.tanh(x @ x.T) @ x


def native(function, *arguments):
    return jax.tree.leaves(mm.jit(function, "native")(*arguments))


@pytest.fixture(scope="module")
def threaded(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("threaded"), layer, SQUARE), native(layer, SQUARE)


def test_a_workspace_serves_any_number_of_threads(threaded):
    library, wanted = threaded
    workspace = library.workspace()
    for threads in (1, 2, 7, 3, 0, -5):
        library.set_threads(threads)
        result = np.zeros_like(SQUARE)
        assert library.call(SQUARE, result, workspace=workspace) == 0
        assert_results([result], wanted)


def test_calls_may_overlap_with_each_other_and_with_a_change_of_threads(threaded):
    library, wanted = threaded

    def call(number):
        library.set_threads(number % 4)
        assert_results(library.results([SQUARE], wanted), wanted)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(60)))
    library.set_threads(1)


def test_bad_pointers_give_a_status(tmp_path):
    library = Library(tmp_path, lambda x, empty: (x[::-1], x + empty.sum()), X, X[:0])
    a, b, c = np.zeros((3, 8), np.float32)
    assert library.call(a, None, b, c) == 0
    assert "NULL" in library.error(library.call(a, None, None, c))
    for arrays in ((a, None, a, c), (a, None, b, b), (a[1:], None, b, c)):
        assert "overlaps" in library.error(library.call(*arrays))


def test_a_donated_argument_may_be_its_result_and_is_otherwise_kept(tmp_path):
    library = Library(tmp_path, mm.jit(lambda state: state.at[2].add(10), donate_argnums=0), X)
    state, wanted = X.copy(), X + 10 * (X == 2).astype(np.float32)
    assert_results([*library.results([state], [X]), state], [wanted, X])
    assert library.call(state, state) == 0
    assert_results([state], [wanted])
    assert "may be the same pointer as state" in library.header


def test_a_long_sort(tmp_path):
    x = SQUARE.ravel()
    assert_results(Library(tmp_path, mnp.sort, x).results([x], [x]), [np.sort(x)])


def test_bad_sparse_indices_give_a_status(tmp_path):
    starts, dense = np.array([0, 1, 2], np.int32), X.reshape(2, 4)
    library = Library(tmp_path, lambda columns: csr_product(X[1:3], starts, columns, dense), starts[:2])
    assert_results(library.results([starts[:2]], [dense]), [dense * X[1:3, None]])
    assert "out of range" in library.error(library.call(starts[1:], np.zeros_like(dense)))


def test_each_call_draws_a_fresh_seed(tmp_path):
    module = mm.parse("ENTRY e { ROOT s = u64[2] rng-get-and-update-state(), delta=1 }")
    library = Library(tmp_path, module)
    assert len({library.results([], [np.zeros(2, np.uint64)])[0].tobytes() for _ in range(3)}) == 3


def test_the_gamma_functions_need_no_scipy(tmp_path):
    edges = [0, -0.0, -1, 1, 2, np.inf, -np.inf, np.nan, 1e-300, 1e300]
    x = np.array([*edges, *np.linspace(-30, 200, 990), *np.linspace(1.3, 1.6, 100)])
    wanted = native(both := lambda x: (lgamma(x), digamma(x)), x)
    for found, expected in zip(Library(tmp_path, both, x).results([x], wanted), wanted):
        np.testing.assert_allclose(found, expected, rtol=1e-13)


def factor_and_solve(a, b):
    positive = a @ a.conj().T
    lower = jnp.linalg.cholesky(positive)
    solves = [jax.scipy.linalg.solve_triangular(a, b, trans, trans == 1, trans == 2) for trans in range(3)]
    solves.append(jax.lax.linalg.triangular_solve(lower, b.T, lower=True, transpose_a=True, conjugate_a=True))
    banded = jax.lax.linalg.tridiagonal_solve(a[0].at[0].set(0), a[1], a[2].at[-1].set(0), b)
    return jnp.linalg.solve(a, b), *jax.scipy.linalg.lu_factor(a), lower, *solves, banded


@pytest.mark.parametrize(
    ("dtype", "rows"), [(np.float32, 3), *(pytest.param(*x, marks=pytest.mark.slow) for x in [("c8", 16), ("f4", 16)])]
)
def test_small_solves_need_no_lapack(dtype, rows, tmp_path):
    real, imaginary = np.random.default_rng(rows).normal(size=(2, rows, rows))
    regular = (real + 1j * imaginary if dtype == "c8" else real).astype(dtype) + 5 * np.eye(rows, dtype=dtype)
    b = regular[:, :2] + 1
    module = mm.from_jax(factor_and_solve, regular, b)
    library = Library(tmp_path, module)
    assert "LAPACK" not in library.header
    singular = regular * (np.arange(rows) != 1)[:, None]  # exactly so, whatever the rounding
    tied = regular.copy()
    tied[:2, 0] = 9, -9
    for a in (regular, singular, tied, regular * np.nan):
        wanted = mm.compile(module, "interpreter")(a, b)
        for found, expected in zip(library.results([a, b], wanted), wanted):
            if found.dtype == np.int32 and np.isnan(a).any():  # each LAPACK has its own choice of a pivot among NaNs
                continue
            found, expected = (np.where(np.isfinite(x), x, np.nan) for x in (found, expected))
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not ctypes.util.find_library("lapack"), reason="there is no LAPACK to link")
@pytest.mark.parametrize("library", ["./libf.so", "libf.a"])
def test_other_factorizations_link_to_any_lapack(library, tmp_path):
    mm.export(jnp.linalg.eigvalsh, SQUARE[:2, :2], to=tmp_path / library)
    assert "It calls ssyevd." in (tmp_path / "f.h").read_text()
    source = """
        #include <stdio.h>
        #include "f.h"
        int main(void) { float a[] = {2, 1, 1, 2}, w[2]; f(a, w, NULL); printf("%.3f %.3f", w[0], w[1]); }
    """
    assert output_of(build(tmp_path, source, library, "-llapack"), cwd=tmp_path) == "1.000 3.000"


@on_linux
@pytest.mark.parametrize("suffix", [".a", pytest.param(".so", marks=pytest.mark.slow)])
def test_two_libraries_link_into_one_program_and_export_only_their_prefix(suffix, tmp_path):
    for name, scale in (("one", 1), ("two", 2)):
        mm.export(lambda x, scale=scale: x @ np.full_like(SQUARE, scale), SQUARE, to=tmp_path / f"lib{name}{suffix}")
        listing = output_of(
            "nm", "-gD" if suffix == ".so" else "-g", "--defined-only", f"lib{name}{suffix}", cwd=tmp_path
        )
        symbols = [line.split()[2] for line in listing.splitlines() if len(line.split()) == 3]
        offered = {name, f"{name}_error", f"{name}_set_threads", f"{name}_workspace_bytes"}
        assert {symbol for symbol in symbols if suffix == ".so" or not symbol.startswith(f"{name}.")} == offered
    source = """
        #include <stdio.h>
        #include "one.h"
        #include "two.h"
        static float x[256 * 256] = {3}, y[256 * 256], z[256 * 256];
        int main(void) { one_set_threads(2); one(x, y, NULL); two(x, z, NULL); printf("%g %g", y[0], z[0]); }
    """
    assert output_of(build(tmp_path, source, f"./libone{suffix}", f"./libtwo{suffix}"), cwd=tmp_path) == "3 6"


@on_linux
def test_threads_end_with_the_library_and_a_fork_goes_on_without_them(threaded, tmp_path):
    source = """
        #include <dirent.h>
        #include <dlfcn.h>
        #include <stdio.h>
        #include <sys/wait.h>
        #include <unistd.h>
        static float x[256 * 256], y[256 * 256];
        static int threads(void) {
            usleep(50000);
            DIR *tasks = opendir("/proc/self/task");
            int count = -2;
            while (readdir(tasks)) count++;
            return count;
        }
        int main(int argc, char **argv) {
            void *library = dlopen(argv[argc - 1], RTLD_NOW);
            void (*set_threads)(int);
            int (*model)(float *, float *, void *), status;
            *(void **)&set_threads = dlsym(library, "model_set_threads");
            *(void **)&model = dlsym(library, "model");
            model(x, y, NULL);
            int before = threads();
            set_threads(5);
            model(x, y, NULL);
            int during = threads();
            if (!fork()) {
                status = model(x, y, NULL);
                set_threads(2);
                return status + model(x, y, NULL) + threads();
            }
            wait(&status);
            dlclose(library);
            printf("%d %d %d %d", before, during, WEXITSTATUS(status), threads());
        }
    """
    assert output_of(build(tmp_path, source, "-ldl"), threaded[0].dll._name) == "1 5 2 1"


@on_linux
def test_a_failed_allocation_is_a_status_and_a_workspace_avoids_it(tmp_path):
    mm.export(layer, SQUARE, to=tmp_path / "libf.a")
    source = """
        #include <stdio.h>
        #include "f.h"
        static float x[256 * 256], y[256 * 256];
        static char workspace[1 << 23];
        void *__wrap_malloc(void) { return NULL; }
        void *__wrap_calloc(void) { return NULL; }
        int main(void) {
            f_set_threads(4);
            if (f_workspace_bytes() >= sizeof workspace) return 1;
            printf("%s, %d", f_error(f(x, y, NULL)), f(x, y, workspace + 1));
        }
    """
    program = build(tmp_path, source, "libf.a", "-Wl,--wrap=malloc,--wrap=calloc")
    assert output_of(program) == "there is not enough memory for a workspace, 0"


# It computes in a mode that rounds up, and prints a sum that must round down, a subnormal, and a layer's first element.
IN_ANOTHER_MODE = """
    #include <fenv.h>
    #include <stdio.h>
    #include "f.h"
    static float x[256 * 256], y[256 * 256], sum, tiny;
    int main(void) {
        for (int i = 0; i < 256 * 256; i++) x[i] = i % 257 == 0;
        f_set_threads(2);
        fesetround(FE_UPWARD);
        int status = f(x, &sum, &tiny, y, NULL), is_kept = fegetround() == FE_UPWARD;
        volatile float one = 1;
        is_kept &= one + 1e-10f > one;
        fesetround(FE_TONEAREST);
        if (status) printf("%s", f_error(status));
        else printf("%d %a %d %.4f", is_kept, sum, tiny > 0, y[256 * 256 - 1]);
    }
"""
IN_IEEE_MODE = "1 0x1p+0 1 0.7616"


def export_for_modes(folder, cpu, library="libf.a"):
    mm.export(lambda x: (x[0, 0] + 1e-10, x[0, 0] * 1e-40, layer(x)), SQUARE, to=folder / library, cpu=cpu)


def test_the_callers_floating_point_mode_is_neither_used_nor_changed(tmp_path):
    export_for_modes(tmp_path, None)
    assert output_of(build(tmp_path, IN_ANOTHER_MODE, "libf.a")) == IN_IEEE_MODE


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"there is no {' or '.join(missing)}")


@pytest.mark.slow
@needs("qemu-x86_64-static")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it links for x86")
@pytest.mark.parametrize(("level", "runs_on"), [("v2", ["Nehalem", "Haswell"]), ("v3", ["Haswell"]), ("v4", [])])
def test_an_emulated_cpu_that_lacks_the_features_gets_a_status(level, runs_on, tmp_path):
    export_for_modes(tmp_path, f"x86-64-{level}")
    program = build(tmp_path, IN_ANOTHER_MODE, "libf.a")
    for model in ("core2duo", "Nehalem", "Haswell"):
        wanted = IN_IEEE_MODE if model in runs_on else "this CPU lacks features that the library was compiled for"
        assert output_of("qemu-x86_64-static", "-cpu", model, program) == wanted


needs_arm = needs("aarch64-linux-gnu-gcc", "qemu-aarch64-static")
ARM_CC = ["aarch64-linux-gnu-gcc"]
ARM_QEMU = ["qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu"]


@pytest.mark.slow
@needs_arm
@pytest.mark.parametrize("library", ["libf.a", "./libf.so"])
def test_an_emulated_aarch64_runs_a_library(library, tmp_path):
    export_for_modes(tmp_path, "aarch64", library)
    assert (
        output_of(*ARM_QEMU, build(tmp_path, IN_ANOTHER_MODE, library, compiler=ARM_CC), cwd=tmp_path) == IN_IEEE_MODE
    )


@pytest.mark.slow
@needs_arm
@pytest.mark.parametrize("seed", range(6))
def test_an_emulated_aarch64_runs_random_programs(seed, tmp_path):
    program = random_program(seed, large=seed % 3 == 0)
    expected = jax.tree.leaves(mm.compile(program.module, "interpreter")(*program.arguments))
    mm.export(program.module, to=tmp_path / "libmodel.a", cpu="aarch64")
    results = run_from_c(tmp_path, program.arguments, expected, "libmodel.a", compiler=ARM_CC, emulator=ARM_QEMU)
    assert_results(results, expected, program.ulps, "the library")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed, tmp_path):
    check_export(random_program(seed, large=seed % 4 == 0), tmp_path)


@pytest.mark.slow
def test_the_example_trains_a_policy_that_balances_the_pole_from_c(tmp_path):
    printed = output_of(sys.executable, os.fspath(ROOT / "examples/policy.py"), os.fspath(tmp_path))
    assert "the pole stood for all 1000 steps" in printed


@pytest.mark.slow
def test_the_example_encodes_texts_of_many_lengths_alike_from_python_and_from_c(tmp_path):
    printed = output_of(sys.executable, os.fspath(ROOT / "examples/text_encoder.py"), os.fspath(tmp_path))
    in_python, in_c = ([line.split()[:2] for line in part.splitlines()[1:]] for part in printed.split("\nFrom "))
    assert [length for _, length in in_c] == ["22", "18", "37", "3", "512"]
    np.testing.assert_allclose(np.array(in_c, float), np.array(in_python, float), atol=0.002)
    likeness = [float(number) for number, _ in in_c]
    assert likeness[0] == 1 and likeness[1] > 0.8 > max(likeness[2:])
