"""`mm.check`: whether passes keep a module's results, or two modules agree; and if not, the smallest proof."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import walk
from ....ir.core.registry import compute, handler
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import Program
from ....ir.support.errors import BadShape, BadType, BadValue, Unsupported
from ....ir.types.shape import Shape
from ....passes.cleanup.infer import infer_shapes, specialized
from ....passes.pipeline import PIPELINE, Pass
from ..rendering.progress import progress
from ..subjects.subject import subject_of
from .blame import after_passes, culprit_of, where_they_part
from .report import Check, Counterexample
from .running import CallArguments
from .search import search
from .shrinking import Case, Shrinker
from .sides import Inconclusive, Sides

_UNKNOWN_SIZE = 3


def check(
    fn_or_module: Any,
    *args: Any,
    passes: Sequence[Any] | None = None,
    against: Any = None,
    ulps: int | None = None,
    seed: int = 0,
    **kwargs: Any,
) -> Check:
    """Run a module as written beside the module after `passes` (by default ours), or beside the module `against`.

    Both run on the interpreter, on `args` and on inputs that are made to be hard. They must give the same bits, but for
    NaNs and the order of sums. `ulps=n` allows n steps between floats.
    """
    _require_count("ulps", 0 if ulps is None else ulps)
    _require_count("seed", seed)
    if passes is not None and against is not None:
        raise BadValue("check compares with the module after `passes` or with `against`, so give only one of them")
    if handler.get() is not compute:
        raise BadValue("check needs concrete arrays: call it outside the traced function")
    with progress("checking"), np.errstate(all="ignore"):
        subject = subject_of(fn_or_module, args, kwargs)
        written = _runnable(subject.program, subject.program.parameter_shapes)
        given = None if subject.leaves is None else subject.arguments("check")
        if against is not None:
            other = _counterpart(written, subject_of(against, args, kwargs).program)
            return _check_modules(Sides(written, other, ulps), given, seed)
        if passes is None and (history := _users_history(subject.program)):
            first, passes = history
            written = _runnable(first, written.parameter_shapes)
        return _check_passes(written, passes, ulps, given, seed)


def _check_passes(
    written: Program, passes: Sequence[Any] | None, ulps: int | None, given: CallArguments | None, seed: int
) -> Check:
    @functools.lru_cache(maxsize=2)
    def sides_of(program: Program) -> Sides:
        return Sides(program, after_passes(program, passes), ulps)

    def fails(case: Case) -> bool:
        try:
            return sides_of(case.program).mismatch(case.arguments) is not None
        except Exception:  # a pass that raises on some smaller module has another fault than the one that we follow
            return False

    outcome = search(sides_of(written), given, seed)
    if outcome.arguments is None:
        return Check(outcome)
    with progress("shrinking"):
        case = Shrinker(Case(written, outcome.arguments), fails).shrink()
    culprit = culprit_of(case, passes, ulps)
    if culprit is None:
        raise BadValue("the passes changed a result, but only once: check needs passes that keep no state")
    sides = Sides(case.program, culprit.after, ulps)
    return Check(outcome, _counterexample(sides, case.arguments, culprit.pass_name, culprit.rule))


def _check_modules(sides: Sides, given: CallArguments | None, seed: int) -> Check:
    """The parameters stay as they are, so that the arguments also serve the two whole modules."""

    def fails(case: Case) -> bool:
        try:
            return sides.mismatch(case.arguments) is not None
        except Inconclusive:
            return False

    outcome = search(sides, given, seed)
    if outcome.arguments is None:
        return Check(outcome)
    with progress("shrinking"):
        shrinker = Shrinker(Case(sides.written, outcome.arguments), fails)
        shrinker.simplify_arguments()
        arguments = shrinker.case.arguments
        parts = where_they_part(sides, arguments, _counterexample(sides, arguments).mismatch)
    return Check(outcome, _counterexample(parts, arguments))


def _counterexample(sides: Sides, arguments: CallArguments, pass_name: str = "", rule: str = "") -> Counterexample:
    mismatch = sides.mismatch(arguments, is_patient=True)
    if mismatch is None:
        raise BadValue("a result differed, but only once: check needs kernels that keep no state")
    return Counterexample(sides, arguments, mismatch, pass_name, rule)


def _require_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral):
        raise BadType(f"`{name}` is a whole number, not {value!r}")
    if value < 0:
        raise BadValue(f"`{name}` is 0 or more, not {value}")


def _runnable(program: Program, shapes: Sequence[Shape]) -> Program:
    """With these sizes. One that is still unknown takes its bound, or else a small number."""
    refuse_opaque(program.entry)
    for x in walk(program.entry):
        if x.op.stateful and x.op is not ops.elided_constant:  # which says for itself why it cannot run
            raise Unsupported(f"check runs a program many times, and {x.op.name} has effects", x.location)
    result = specialized(program, [shape.map_leaves(_sized) for shape in shapes])
    result.origin = None
    infer_shapes(result)
    return result


def _sized(shape: Shape) -> Shape:
    if shape.dims is None:
        raise BadValue(f"check cannot make up an argument for {shape}, whose rank is unknown: pass the arguments")
    return shape.with_dims((bound or _UNKNOWN_SIZE) if n is None else n for n, bound in zip(shape.dims, shape.bounds))


def _counterpart(written: Program, other: Program) -> Program:
    ours, theirs = (Shape.tuple_of(x.parameter_shapes).without_layout() for x in (written, other))
    if not ours.is_compatible_with(theirs):
        raise BadShape(f"the modules must take the same arguments, but one takes {ours} and the other {theirs}")
    other = _runnable(other, written.parameter_shapes)
    ours, theirs = (Shape.tuple_of(x.result_shape.leaves()).without_layout() for x in (written, other))
    if not ours.is_compatible_with(theirs):
        raise BadShape(f"the modules must give the same shapes, but one gives {ours} and the other {theirs}")
    return other


def _users_history(program: Program) -> tuple[Program, list[Any]] | None:
    """If passes of the user's have made this program: the one that it came from, and all passes since."""
    first, history = program.origin or (program, ())
    stages = [stage for passes in history for stage in (PIPELINE if passes is None else passes)]
    return (first, stages) if any(isinstance(stage, Pass) and stage.is_users for stage in stages) else None
