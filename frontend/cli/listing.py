"""A module's native code as text, which `minormajor opt --emit` shows."""

from __future__ import annotations

from ...ir.module import Module, program_of
from ...ir.ops.opaque import refuse_opaque
from ...ir.support.errors import Unsupported, require
from ..jit.backends import NATIVE
from ..jit.builds import Passes

FORMS = ("graph", "loops", "llvm")


def native_listing(module: Module, passes: Passes, form: str) -> str:
    """As `mm.compile(module, "native", passes=passes)` would write it. Nothing is compiled, or needs memory."""
    from ...runtime.native.emitter import listing

    require(all(x.is_static for x in module.parameter_shapes), "native code is written for arguments of known sizes")
    program = program_of(module).successor(None)
    refuse_opaque(program.entry)
    if (plan := NATIVE.plan(program, passes)) is None:
        raise Unsupported("an op has no shape rule, so this program has no native code")
    return listing(plan, form)
