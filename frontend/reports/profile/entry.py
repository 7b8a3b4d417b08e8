"""`mm.profile`: the time of a call of native code, by line, by layer and by step."""

from __future__ import annotations

from typing import Any

from ....ir.core.graph import CONTROL_FLOW, leaves_in, walk
from ....ir.core.registry import compute, handler
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import Program
from ....ir.support.collector import collector_paused
from ....ir.support.errors import BadValue, Unsupported
from ....ir.types.tuples import leaves_of
from ....runtime.host.feeds import uses_feeds
from ....runtime.host.threads import thread_count
from ...jit.backends import NATIVE, PlanningBackend
from ..rendering.progress import progress
from ..subjects.subject import subject_of
from .findings import MachinePeaks
from .report import Profile, report_of


def profile(fn_or_module: Any, *args: Any, **kwargs: Any) -> Profile:
    """Run a function, a module or an executable as native code, and report where the time of one call goes.

    It is called several times, and the arguments are left as they are, even donated ones.
    Keywords go to the function.
    """
    if handler.get() is not compute:
        raise BadValue("profile needs concrete arrays: call it outside the traced function")
    from ....runtime.native.peaks import machine_peaks
    from . import shares, timing  # these load LLVM

    with progress("profiling"):
        with progress("compiling"), collector_paused():
            subject = subject_of(fn_or_module, args, kwargs)
            leaves = leaves_of(subject.arguments("profile"))
            _require_native(subject.program)
            # The cache of whole programs is passed by, since it has no plan to give.
            build = PlanningBackend.build(NATIVE, subject.program.successor(None), None)
            if (plan := build.program.plan) is None:
                raise Unsupported("an op has no shape rule, so this program has no native code to profile")
        readings = timing.time_calls(build, plan, leaves)
        root, measured = shares.timed_tree(plan, readings)
        return report_of(root, readings.seconds, measured, MachinePeaks(*machine_peaks(), thread_count()))


def _require_native(program: Program) -> None:
    refuse_opaque(program.entry)
    if uses_feeds(program):
        feed = next(x for x in walk(program.entry) if x.op.name in ("infeed", "outfeed"))
        cure = "profile a function that takes and returns those arrays"
        raise Unsupported(f"nobody would serve this {feed.op.name} during a profile: {cure}", feed.location)
    for x in walk(program.entry, CONTROL_FLOW):
        if any(leaf.dtype.hasobject for leaf in leaves_in([x])):
            raise Unsupported("strings and resources have no native code to profile", x.location)
