"""When `auto` moves to native code, and that moving loses nothing."""

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor.frontend.jit import backends
from minormajor.ir.module import program_of

X = np.arange(4.0)


def counting(x, trips):
    return lax.while_loop(lambda state: state[0] < trips, lambda state: (state[0] + 1, state[1] + 1), (0, x))[1]


def test_a_counted_loop_moves_before_the_first_call_only_if_it_is_long():
    for trips, backend in ((10, "numpy"), (10**7, "native")):
        executable = mm.compile(mm.trace(lambda x, trips=trips: counting(x, trips), X))
        assert [step.trips for step in program_of(executable.module).plan.entry.steps if step.blocks] == [trips]
        np.testing.assert_array_equal(executable(X), X + trips)
        assert executable.backend == backend


def test_one_large_call_moves_at_once():
    executable = mm.compile(mm.trace(lambda x: (x[:, None] * x).sum(), x := np.ones(30_000)))
    assert executable(x) == 9e8 and executable.backend == "native"


def test_a_loop_of_unknown_trips_moves_in_mid_call():
    executable = mm.compile(mm.trace(counting, X, 0))
    np.testing.assert_array_equal(executable(X, 10), X + 10)
    assert executable.backend == "numpy"
    np.testing.assert_array_equal(executable(X, 10**8), X + 10**8)
    assert executable.backend == "native"


def test_a_call_that_starts_again_gets_its_donated_argument_back():
    np.testing.assert_array_equal(mm.jit(counting, donate_argnums=0)(X.copy(), 10**7), X + 10**7)


def test_effects_happen_once():
    seen = []
    spec = {"inputs": ["x: double"], "outputs": ["y: double"], "shape": lambda x: x, "registry": mm.Registry()}
    record = mm.register_op("Record", **spec, kernel=lambda x: seen.append(1) or x, stateful=True)
    np.testing.assert_array_equal(mm.jit(lambda x, trips: counting(record(x), trips))(X, 10**7), X + 10**7)
    assert len(seen) == 1


def test_ctrl_c_while_it_moves_only_puts_the_move_off(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    executable = mm.compile(mm.trace(counting, X, 0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backends.NATIVE, "runner", interrupted)
        executable(X, 10**8)
    np.testing.assert_array_equal(executable(X, 1), X + 1)
    assert executable.backend == "native"


def test_where_native_code_cannot_load_a_long_loop_ends_on_numpy(monkeypatch):
    def refuse(*_):
        raise OSError("no executable memory")

    monkeypatch.setattr("minormajor.runtime.native.loader.LoadedCode", refuse)
    executable = mm.compile(module := mm.trace(counting, X, 0))
    np.testing.assert_array_equal(executable(X, 30_000), X + 30_000)
    assert executable.backend == "numpy"
    with pytest.raises(mm.Error, match="no executable memory"):
        mm.compile(module, "native")
