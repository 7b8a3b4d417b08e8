"""What JAX calls when its back ends start. It is installed as a package of its own, so that it costs nothing if off."""

import importlib
import os
import sys

_SWITCH = "minormajor.frontend.jax.takeover.switch"


def initialize() -> None:
    if os.environ.get("MINORMAJOR_JAX", "") not in ("", "0") or _SWITCH in sys.modules:
        importlib.import_module(_SWITCH).on_start_of_jax()
