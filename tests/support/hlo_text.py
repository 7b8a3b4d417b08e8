"""Small helpers for tests that write HLO text."""

from pathlib import Path

import numpy as np

import minormajor as mm

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.hlo"


def entry(*lines, before=""):
    """A module of these instructions. With nothing `before`, the first one is on line 3."""
    return f"HloModule m\n{before}ENTRY main {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def run(module, *arguments, backend="interpreter"):
    return mm.compile(mm.parse(module) if isinstance(module, str) else module, backend=backend)(*arguments)


def round_trip(module, registry=None):
    """The module that `module`'s text reads as, which must print the same."""
    again = mm.parse(str(module), registry)
    assert str(again) == str(module)
    return again


def format_1_registry():
    """The user's op that the saved module calls."""
    registry = mm.Registry()
    mm.register_op(
        "Scale",
        inputs=["x: T"],
        outputs=["y: T"],
        attrs=["T: {float, int32}", "by: float = 1.0", "label: string = ''", "axes: list(int) = []"],
        shape=lambda x: x,
        kernel=lambda x, *, by, **_: (x * by).astype(x.dtype),
        registry=registry,
    )
    return registry


def format_1_arguments():
    return np.arange(6, dtype=np.float32).reshape(2, 3), np.int32(1), -np.ones((1, 2), np.float32)
