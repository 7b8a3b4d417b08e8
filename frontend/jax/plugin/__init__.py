"""What JAX calls when its back ends start. It is installed as a package of its own, so that it costs nothing if off."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator

_PACKAGE = "minormajor"
_SWITCH = f"{_PACKAGE}.frontend.jax.takeover.switch"


def initialize() -> None:
    if os.environ.get("MINORMAJOR_JAX", "") not in ("", "0") or _SWITCH in sys.modules:
        with _without_the_front_door():
            importlib.import_module(_SWITCH).on_start_of_jax()


@contextlib.contextmanager
def _without_the_front_door() -> Iterator[None]:
    """The package's `__init__` loads every feature, and a script whose programs are all on disk needs none of them.

    It runs as usual when it is next imported.
    """
    if _PACKAGE in sys.modules or not (spec := importlib.util.find_spec(_PACKAGE)):
        yield
        return
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        yield
    finally:
        del sys.modules[_PACKAGE]
