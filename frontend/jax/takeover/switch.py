"""Turning the switch for the whole process. This file loads neither JAX nor the compiler."""

from __future__ import annotations

import os
import sys

from ....ir.support.errors import require
from .state import switch

VARIABLE = "MINORMAJOR_JAX"
_SETTINGS = {"": (False, False), "0": (False, False), "1": (True, False), "strict": (True, True)}


def turn(is_on: bool, is_strict: bool = False) -> None:
    """If JAX is not loaded yet, it stays so, since a script may still have settings to make. Its plugin comes later."""
    switch.is_on = is_on
    switch.is_strict = is_strict
    switch.was_turned = True
    if jax := sys.modules.get("jax"):
        _install()
        jax.clear_caches()


def on_start_of_jax() -> None:
    if not switch.was_turned:
        setting = os.environ.get(VARIABLE, "")
        require(setting in _SETTINGS, "{} must be 0, 1 or strict, not {!r}", VARIABLE, setting)
        switch.is_on, switch.is_strict = _SETTINGS[setting]
    if switch.is_on:
        _install()


def _install() -> None:
    from . import hook

    hook.install()
