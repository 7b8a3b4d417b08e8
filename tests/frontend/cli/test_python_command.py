"""`minormajor python`, and its reports on whole scripts."""

import re
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(script, *options, arguments=()):
        (tmp_path / "script.py").write_text(textwrap.dedent(script).lstrip("\n"))
        target = ["script"] if "-m" in options else ["script.py"]
        command = [sys.executable, "-m", "minormajor", "python", *options, *target, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    return run


@pytest.mark.parametrize("options", [(), ("-m",)])
def test_the_script_keeps_its_arguments_settings_and_status(run, options):
    script = """
        import os, sys
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax.numpy as jnp
        print(__name__, sys.argv[1:], jnp.multiply(5e-324, 2.0), os.environ["MINORMAJOR_JAX"])
        sys.exit(7)
    """
    done = run(script, "--summary", *options, arguments=["--profile", "-m", "x"])
    assert (done.returncode, done.stdout) == (7, "__main__ ['--profile', '-m', 'x'] 1e-323 1\n")
    assert re.search(r"multiply +1 +[\d,]+ ms +minormajor", done.stderr)


def test_an_exception_shows_only_the_scripts_frames(run):
    done = run("1 / 0")
    assert done.returncode == 1 and done.stderr.count("File") == 1 and "ZeroDivisionError" in done.stderr


def test_diagnose_passes_meant_values_and_stops_at_the_first_nan(run):
    script = """
        import jax, jax.numpy as jnp
        best = jnp.full(3, jnp.inf)
        @jax.jit
        def step(w):
            masked = jnp.where(w > 100, jnp.sqrt(-w), 0)
            return w - 1, jnp.sqrt(w).sum() + masked.sum(), jnp.full(2, -jnp.inf)
        w = jnp.array([5.0, 2.5])
        for number in range(9):
            w, loss, _ = step(w)
            print(number, flush=True)
    """
    done = run(script, "--diagnose")
    assert done.returncode == 1 and done.stdout.split() == ["0", "1", "2"]
    assert re.search(r"(?s)A call of step.*sqrt.*script\.py:6", done.stderr) and "Traceback" not in done.stderr


def test_diagnose_finds_the_nan_behind_a_librarys_error(run):
    pytest.importorskip("diffrax")
    script = """
        import diffrax, jax.numpy as jnp
        def slope(t, y, _):
            return jnp.sqrt(1 - t) * y
        diffrax.diffeqsolve(
            diffrax.ODETerm(slope), diffrax.Tsit5(), 0, 2, 0.1, jnp.ones(2), max_steps=200,
            stepsize_controller=diffrax.PIDController(1e-3, 1e-3),
        )
    """
    done = run(script, "--diagnose")
    assert done.returncode == 1 and re.search(r"(?s)sqrt.*script\.py:3", done.stderr)


def test_profile_tells_tracing_and_compiling_from_running_and_finds_the_slow_line(run):
    script = """
        import time, jax, jax.numpy as jnp
        @jax.jit
        def step(x):
            time.sleep(0.5)
            y = x @ x
            return y / 1000
        x = jnp.ones((1000, 1000))
        for _ in range(20):
            x = step(x)
        print(x[0, 0])
    """
    done = run(script, "--profile")
    assert (done.returncode, done.stdout) == (0, "1.0\n")
    assert float(re.search(r"([\d.]+) s tracing", done.stderr)[1]) >= 0.45
    assert "y = x @ x" in done.stderr.partition("Inside compiled code")[2].splitlines()[2]
