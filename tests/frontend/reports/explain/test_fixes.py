"""Every copy is counted with its trips, and a fix does what it says when it is followed to the letter."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

X = np.ones((20, 20), np.float32)


def test_copies_are_ranked_and_summed_by_their_trips():
    def f(x, large):
        return lax.fori_loop(0, 50, lambda _, x: mnp.tanh(x + x.T), x * 2), large.T + 1

    report = mm.explain(f, X, np.ones((40, 40), np.float32))
    assert [(copy.nbytes, copy.runs) for copy in report.copies] == [(1600, 50), (6400, 1)]
    moved = sum(copy.nbytes * copy.runs for copy in report.buffer_copies)
    assert report.bytes_per_call == 86_400 + moved and f"({report.bytes_per_call:,} bytes)" in str(report)


def test_a_loop_whose_trips_are_unknown_says_so():
    report = mm.explain(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x + x.T, x), X)
    assert [(copy.runs, copy.runs_known) for copy in report.copies] == [(1, False)] and "every trip" in str(report)


def test_a_buffer_that_is_copied_on_every_trip_is_shown():
    def f(a, b):
        return lax.fori_loop(0, 30, lambda i, s: (s[0].at[i % 20].set(s[1][0] + 1), s[0]), (a * 2, b * 2))

    report = mm.explain(f, X, X)
    assert not report.copies and report.buffer_copies[0].runs == 30 and report.bytes_per_call >= 30 * X.nbytes
    assert "Copies: none" not in str(report) and "30 times a call" in str(report)


def update(state, row):
    return {"cache": state["cache"].at[3].set(row), "steps": state["steps"] + 1}


@pytest.mark.parametrize("jit", [mm.jit, jax.jit, mm.jax.jit])
def test_an_updated_argument_wants_donating(jit):
    args = {"cache": X, "steps": np.int32(0)}, X[0]
    report = mm.explain(jit(update), *args)
    ((copy, (fix,)),) = [(copy, copy.fixes) for copy in report.buffer_copies]
    assert '`state["cache"]` is not donated' in copy.reason and report.bytes_per_call == fix.saves == X.nbytes
    assert "donate `state`" in fix.action and "donate_argnums=0" in fix.action and "donate_argnums=0" in fix.in_jax
    for fixed in (
        mm.explain(fix.module),
        mm.explain(mm.parse(str(fix.module))),
        mm.explain(jit(update, donate_argnums=0), *args),
    ):
        assert fixed.bytes_per_call == 0
    assert mm.compile(fix.module)(X, np.int32(0), X[0] * 5)[0][3, 0] == 5 and X[3, 0] == 1


@pytest.mark.parametrize("axes", [(1, 0), (2, 0, 1)])
def test_the_code_in_a_fix_gives_the_layout_here_and_in_jax(axes):
    def f(params):
        return params["w"].transpose(axes) + 1

    params = {"w": np.arange(24, dtype=np.float32).reshape((4, 6) if len(axes) == 2 else (2, 3, 4))}
    fix = mm.explain(f, params).copies[0].fixes[0]
    pin, code = re.fullmatch(r'pass `params\["w"\]` .*in_layouts\[0\] = (.*\)) and (.*) made once', fix.action).groups()
    scope = {"np": np, "jax": jax, "Format": Format, "Layout": Layout, "params": params}
    fixed = mm.jit(f, in_layouts=[eval(pin)])
    assert mm.explain(fixed, {"w": eval(code, scope)}).bytes_per_call == 0
    assert "copied on entry" in str(mm.explain(fixed, params))
    np.testing.assert_array_equal(mm.compile(fix.module)(eval(code, scope)), f(params))
    scope["params"] = {"w": jnp.asarray(params["w"])}
    stored = eval(fix.in_jax.removeprefix("pass ").removesuffix(", made once"), scope)
    assert stored.format.layout.major_to_minor == eval(pin)[::-1]


def test_a_large_argument_that_is_copied_on_entry_is_warned_of_once():
    double = mm.jit(lambda params: params["w"] * 2, backend="numpy")
    large = np.ones((600, 500), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for w in (large, X[:5].T, large.T, large.T, large.T):
            assert double({"w": w}).shape == w.shape
    (warning,) = caught
    assert 'np.ascontiguousarray(params["w"])' in str(warning.message) and warning.filename == __file__


def test_a_program_too_large_for_this_machine_is_explained():
    assert mm.explain(lambda x: x.T + 1, mm.Shape.parse("f32[1000000,1000000]")).peak_bytes == 4 * 10**12


def test_a_copy_that_pays_for_itself_says_so():
    report = mm.explain(lambda x, i: x.T[i].sum(0), mm.Shape.parse("f32[2048,2048]"), mm.Shape.parse("s32[4096]"))
    assert "through strides" in report.copies[0].demands[1].reason
