"""A subject in which every rounding is an op. The shadow must see the 1e-8 that is 0 in f16."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from ....ir.core.graph import leaves_in, walk
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import Program
from ....ir.support.context import setting
from ....ir.support.errors import Unsupported
from ....ir.types.shape import Shape
from ....passes.cleanup.infer import expand
from ....passes.cleanup.inline import inline
from ...graphs.arrays.promotion import shows_rounding
from ...jit.tracing import trace
from ..subjects.subject import Subject, subject_of
from .retyping import is_print


def with_every_rounding(given: Any, args: Sequence[Any]) -> Subject:
    with setting(shows_rounding, True):
        if "jax" not in sys.modules:
            return subject_of(given, args)
        from ...jax.bridge.scalars import heeding_shows_rounding

        with heeding_shows_rounding():
            subject = subject_of(given, args)
            return _traced_by_jax(subject) or subject


def _traced_by_jax(subject: Subject) -> Subject | None:
    """If we trace `x * jnp.arange(999, dtype=bf16)`, JAX rounds the range at once, out of our sight."""
    import jax

    if subject.is_jax or subject.call is None:
        return None
    function, args = subject.call
    with contextlib.suppress(Exception):  # it fails if JAX's values meet ours
        if not jax.make_jaxpr(lambda: trace(function, *args) and None)().eqns:
            return None
    with contextlib.suppress(Exception):  # and this if the function needs `mnp` too
        theirs = subject_of(jax.jit(function), args)
        return theirs if _interface(theirs.program) == _interface(subject.program) else None


def _interface(program: Program) -> list[Shape]:
    return [leaf.without_layout() for leaf in leaves_in([*program.entry.parameters, program.entry.root])]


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
    return program
