"""Signals are handled while one large kernel runs, so Ctrl-C need not wait for its end."""

import signal

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp


def pairs(v):
    return mnp.sin(v[:, None] * v)


KERNELS = {  # each would run for many seconds
    "sum": ("native", lambda v: pairs(v).sum()),
    "maximum": ("native", lambda v: pairs(v).max()),
    "rows": ("native", lambda v: pairs(v).sum(1)),
    "columns": ("native", lambda v: pairs(v).sum(0)),
    "convolution": ("native", lambda v: lax.conv_general_dilated(v[None, None], v[None, None, ::2], (1,), "VALID")),
    "rows on numpy": ("numpy", lambda v: pairs(v).sum(1)),
}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize("name", KERNELS)
def test_a_handler_runs_several_times_within_one_kernel(name):
    backend, function = KERNELS[name]
    v = np.ones(300_000, np.float32)
    executable = mm.compile(mm.trace(function, v), backend)
    calls = []

    def handler(*_):  # signals that wait for the kernel's end come as one
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.03, 0.03)
    try:
        with pytest.raises(KeyboardInterrupt):
            executable(v)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
