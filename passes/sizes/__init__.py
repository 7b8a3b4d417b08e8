"""Sizes that vary: a program for all of them, as an ordinary one at a capacity. `padder.py` says how."""

from . import movement, reductions  # noqa: F401 (they register their rules)
from .bounded import padded_inside
from .padder import Padded, pad_to_capacity
from .symbolic import Symbolic, has_varying_sizes, with_symbolic_sizes

__all__ = ["Padded", "Symbolic", "has_varying_sizes", "pad_to_capacity", "padded_inside", "with_symbolic_sizes"]
