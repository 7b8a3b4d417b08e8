"""A subject in which every rounding is an op. The shadow must see the 1e-8 that is 0 in f16."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ....ir.core.graph import walk
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import Program
from ....ir.support.context import setting
from ....ir.support.errors import Unsupported
from ....passes.cleanup.infer import expand
from ....passes.cleanup.inline import inline
from ...graphs.arrays.promotion import shows_rounding
from ..subjects.subject import Subject, subject_of
from .callbacks import guard_callbacks
from .retyping import is_print


def with_every_rounding(given: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    with setting(shows_rounding, True):
        if "jax" not in sys.modules:
            return subject_of(given, args, kwargs)
        from ...jax.bridge.scalars import heeding_shows_rounding

        with heeding_shows_rounding():
            return subject_of(given, args, kwargs)


def prepared(program: Program) -> Program:
    """With no calls, and nothing that the results do not need."""
    refuse_opaque(program.entry)
    program = program.clone()
    expand(program)
    inline(program)
    for x in reversed(walk(program.entry)):
        x.erase_if_dead()
    for x in walk(program.entry):
        if x.op.stateful and not is_print(x):
            raise Unsupported(f"diagnose runs a program several times, and {x.op.name} has effects", x.location)
        if not x.shape.is_static:
            raise Unsupported(f"diagnose needs every size, and {x.op.name} gives {x.shape}", x.location)
    guard_callbacks(program.entry)
    return program
