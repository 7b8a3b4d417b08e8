"""A signal does what it does under `jax.jit`, and an endless loop can be stopped."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")]

PRELUDE = """
import os, signal, sys, time
import jax, jax.numpy as jnp, numpy as np
from minormajor.jax import jit
signal.signal(signal.SIGINT, signal.default_int_handler)
def count(w, n):
    return jax.lax.while_loop(lambda s: s[0] != n, lambda s: (s[0] + 2, jnp.sin(s[1]) * 0 + s[1]), (0, w))[1] + 1
"""


def signalled(script, *signals):
    """What the script prints after its first line, which asks for the signals."""
    command = [sys.executable, "-W", "error::UserWarning", "-c", PRELUDE + textwrap.dedent(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            for number in signals:
                time.sleep(0.4)
                process.send_signal(number)
            return process.communicate(timeout=60)[0].split()
        finally:
            process.kill()


TRAINING = """
    step = jit(lambda w: count(w, 4000), donate_argnums=0)
    def save(*_):
        print(float(np.asarray(w)[0]) >= 2, flush=True)
        os._exit(0)
    signal.signal(signal.SIGTERM, save)
    w = step(jnp.ones(100_000)).block_until_ready()
    print(flush=True)
    try:
        while True:
            w = step(w)
            w.block_until_ready()
    except KeyboardInterrupt:
        save()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_donated_state_can_be_saved(number):
    assert signalled(TRAINING, number) == ["True"]


@pytest.mark.parametrize("wait", ["np.asarray", "jax.block_until_ready"])
def test_an_endless_loop_stops_and_later_calls_run(wait):
    script = f"""
        endless = jit(count, donate_argnums=0)
        endless(jnp.ones(1000), 2).block_until_ready()
        w = jnp.ones(1000).block_until_ready()
        print(flush=True)
        try:
            {wait}(endless(w, 1))
        except KeyboardInterrupt:
            print(endless(np.ones(1000, "f4"), 2)[0])
    """
    assert signalled(script, signal.SIGINT) == ["2.0"]


def test_a_loop_of_known_trips_takes_a_second_press():
    script = """
        long = jit(lambda w: jax.lax.fori_loop(0, 2**31 - 1, lambda _, w: jnp.sin(w), w))
        long = long.lower(np.ones(9999, "f4")).compile()
        print(flush=True)
        try:
            np.asarray(long(np.ones(9999, "f4")))
        except KeyboardInterrupt:
            print("stopped")
    """
    assert signalled(script, signal.SIGINT, signal.SIGINT) == ["stopped"]


def test_a_call_is_never_stopped_if_the_script_has_its_own_handler():
    script = """
        signal.signal(signal.SIGINT, lambda *_: None)
        result = jit(count)(np.ones(1000, "f4"), 1)
        print(flush=True)
        time.sleep(5)
        print(result.is_ready(), flush=True)
        os._exit(0)
    """
    assert signalled(script, signal.SIGINT) == ["False"]
