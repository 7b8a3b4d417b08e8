"""What JAX calls when its back ends start. It is installed as a package of its own, so that it costs nothing if off."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType

_PACKAGE = "minormajor"
_SWITCH = f"{_PACKAGE}.frontend.jax.takeover.switch"


def initialize() -> None:
    if os.environ.get("MINORMAJOR_JAX", "") not in ("", "0") or _SWITCH in sys.modules:
        _import_switch().on_start_of_jax()


def _import_switch() -> ModuleType:
    """Without the package's `__init__`, which loads every feature. That still runs if the script imports it."""
    if _PACKAGE not in sys.modules and (spec := importlib.util.find_spec(_PACKAGE)):
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        try:
            for folder in ("ir", "passes", "runtime", "frontend"):
                importlib.import_module(f"{_PACKAGE}.{folder}")
        finally:
            del sys.modules[_PACKAGE]
    return importlib.import_module(_SWITCH)
