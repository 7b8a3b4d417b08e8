"""Which NaNs, infinities and random numbers spoil a result, and which a program means."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import minormajor as mm
from minormajor.frontend.reports.diagnose import trials

X = np.array([4, -1, 9], np.float32)
KEY = jax.random.key(0)


def filled(filling, value):
    """A loop that fills the first 600 of 1,000 places, and so has trips that are not watched."""
    return jax.lax.fori_loop(0, 600, lambda at, buffer: buffer.at[at].set(value(at)), jnp.full(1000, filling))


MEANT = {
    "a buffer of NaN": lambda x: filled(jnp.nan, lambda at: x[0] * at) * 2,
    "a buffer of infinity": lambda x: filled(jnp.inf, lambda at: x[0] * at),
    "a constant": lambda x: (x, jnp.nan, jnp.full(2, jnp.inf)),
    "the start of a minimum": lambda x: jnp.min(x, where=x > 99, initial=jnp.inf),
    "a marking": lambda x: jnp.where(x > 0, jnp.sqrt(x), jnp.nan),
    "a marking that is skipped": lambda x: jnp.nanmean(jnp.where(x > 0, x, jnp.nan)),
}
LOST = {
    "a NaN late in a buffer of NaN": (lambda x: filled(jnp.nan, lambda at: jnp.sqrt(x[0] + 500 - at)), "sqrt"),
    "an overflow among infinities": (lambda x: filled(jnp.inf, lambda at: jnp.exp(x[0] + at / 5)), "exponential"),
    "a sum over a marking": (lambda x: jnp.where(x > 0, x, jnp.nan).sum(), "select"),
    "nothing but a marking": (lambda x: jax.scipy.stats.gamma.logpdf(x, 1.0) + jnp.where(x > 9, x, jnp.nan), "select"),
    "a branch": (lambda x: jax.lax.cond(x[1] < 0, lambda: jnp.nan, lambda: x[0]), "conditional"),
    "an index out of bounds": (lambda x: jnp.take(x, jnp.array([0, 7])), "select"),
    "one singular matrix": (lambda x: jnp.linalg.cholesky(x[:, None, None]), "select"),
    "one median": (lambda x: jnp.median(jnp.stack([jnp.sqrt(x), x]), axis=1), "sqrt"),
}


@pytest.mark.parametrize("name", MEANT)
def test_a_value_that_the_program_means_raises_no_alarm(name):
    report = mm.diagnose(jax.jit(MEANT[name]), X)
    assert report.ok and not report.findings


@pytest.mark.parametrize("name", LOST)
def test_a_failure_is_not_taken_for_a_meant_value(name):
    function, op = LOST[name]
    report = mm.diagnose(function, X, tolerance=math.inf)
    assert not report.ok and report.findings[0].op == op


def test_an_infinite_tolerance_asks_about_nans_and_infinities_alone():
    def function(x):
        return (x + 1e9) - 1e9, x * x

    assert not mm.diagnose(function, X).ok
    report = mm.diagnose(function, X, tolerance=math.inf)
    assert report.ok and report.error == 1
    report = mm.diagnose(function, X * 1e20, tolerance=math.inf)
    assert [result.ok for result in report.results] == [True, False] and report.findings[0].kind == "overflow"


def test_a_mask_hides_no_error():
    assert mm.diagnose(lambda x: jnp.where(x > 0, x / 3, -1e9), X.astype(jnp.bfloat16)).ok
    assert mm.diagnose(lambda x: jnp.where(x > 0, (x + 1e9) - 1e9, -1e9), X).error == 1


def test_an_error_that_a_callback_raises_is_traced_to_its_nan(capfd):
    def fail():
        raise RuntimeError("It did not\nconverge.\n\nMuch advice.")

    def solve(x, limit):
        jax.debug.print("side effect")
        io_callback(lambda x: print("another") or x, x, x)
        unused = jnp.where(x > 0, jnp.log(x), 0)
        steps = jnp.where(jnp.isnan(jnp.sqrt(x)).any(), 100, 1)
        return jax.lax.cond(steps > limit, lambda: jax.pure_callback(fail, unused), lambda: unused)

    report = mm.diagnose(mm.from_jax(solve, X, 10), X, 10)
    assert not report.ok and [finding.op for finding in report.findings] == ["sqrt"]
    assert report.remarks[0].endswith("it raises: It did not converge.") and report.to_dict()["results"] == []
    report = mm.diagnose(solve, abs(X), 0)
    assert not report.ok and not report.findings and "No NaN" in str(report)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("throws", [True, False])
def test_a_solver_that_gives_up_is_traced_to_the_line_in_its_vector_field(throws):
    diffrax = pytest.importorskip("diffrax")

    def field(t, y, drain):
        return -jnp.sqrt(y) - drain

    def solve(y, drain):
        options = {"stepsize_controller": diffrax.PIDController(1e-4, 1e-6), "throw": throws}
        saveat = diffrax.SaveAt(ts=jnp.linspace(0, 1.5, 4))
        term = diffrax.ODETerm(field)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1.5, 0.1, y, drain, saveat=saveat, **options).ys.sum()

    first = mm.diagnose(solve, jnp.ones(2), drain=1.0).findings[0]
    assert (first.op, first.location[:2]) == ("sqrt", (__file__, field.__code__.co_firstlineno + 1))
    assert mm.diagnose(solve, jnp.ones(2), drain=0.0).ok


def test_random_numbers_with_too_few_values_spoil_a_result():
    report = mm.diagnose(jax.random.categorical, KEY, jnp.zeros(3000, jnp.bfloat16))
    assert not report.ok and report.error > 0.5 and "only 128 values" in report.findings[0].detail
    assert not mm.diagnose(lambda key: jax.random.bernoulli(key, jnp.bfloat16(0.001), (4096,)), KEY).ok


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.categorical(key, jnp.zeros(3000)),
        lambda key: jax.random.categorical(key, jnp.zeros(4, jnp.bfloat16), shape=(500,)),
        lambda key: jax.random.normal(key, (64, 64), jnp.bfloat16),
    ],
)
def test_random_numbers_that_are_fine_enough_raise_no_alarm(draw):
    assert mm.diagnose(draw, KEY).ok


def test_a_large_program_tells_its_first_finding_early_and_widens_its_weights_once(monkeypatch, capsys):
    def model(x, weights):
        return (x * jax.lax.rsqrt((x * x).mean())) @ weights.T

    monkeypatch.setattr(trials, "_SLOW", 0)
    x = np.array([300, *[1] * 127], np.float16)
    weights = np.random.default_rng(0).standard_normal((128, 128)).astype(np.float16)
    report = mm.diagnose(model, x, weights)
    assert capsys.readouterr().err.startswith(f"First finding: overflow in multiply at {__file__}")
    expected = model(x.astype(np.float32), weights.astype(np.float32))
    np.testing.assert_allclose(mm.compile(report.fix.module)(x, weights), expected, atol=0.05)
    assert report.fix.error < 2e-3
