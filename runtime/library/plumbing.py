"""Steps that compute nothing: they move bytes as they are, order effects, or draw a seed."""

from __future__ import annotations

import ctypes
import secrets

from ...ir.core.graph import Instruction, leaves_in
from ...ir.plan.steps import Step
from ...ir.support.platform import at_fork
from ...ir.types.shape import physical_order
from ..codegen.fusions import copy_bytes, copy_into
from ..codegen.launcher import Launcher, Pointers

ENTROPY = "entropy.words"
_entropy = (ctypes.c_uint64 * 2)()  # a random key, and a counter that starts at random
ENTROPY_BYTES = ctypes.sizeof(_entropy)


def writes_nothing(x: Instruction) -> bool:
    return not any(leaf.size for leaf in x.shape.leaves()) and x.op.builtin and not x.has_effects


def emit_nothing(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    """A token's bytes mean nothing, and steps run in order anyway."""


def holds_no_objects(x: Instruction) -> bool:
    return not any(leaf.dtype.hasobject for leaf in x.shape.leaves())


def emit_same_bytes(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    copy_bytes(launcher, operands[0], results[0], step.instruction.shape.nbytes)


def is_row_major_reshape(x: Instruction) -> bool:
    orders = (physical_order(y.shape) for y in (x, *x.operands))
    return all(list(order) == sorted(order, reverse=True) for order in orders)


def emit_each_leaf(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    """The copy of a tuple, or of a token."""
    x = step.instruction
    for old, source, new, target in zip(leaves_in(x.operands), operands, x.shape.leaves(), results):
        if physical_order(old) == physical_order(new):
            copy_bytes(launcher, source, target, new.nbytes)
        elif new.size:
            copy_into(launcher, old, source, new, target)


def emit_fresh_state(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    """Each run gets another key, so no two draws in a process overlap, however many bits each takes."""
    words = launcher.imported(ENTROPY)
    launcher.take_number(words, results[0])
    launcher.move(words.offset(8), results[0].offset(8), 8)


def address_of(name: str) -> int:
    return ctypes.addressof(_entropy)


def _reseed() -> None:
    _entropy[:] = secrets.randbits(64), secrets.randbits(64)


_reseed()
at_fork(after_in_child=_reseed)
