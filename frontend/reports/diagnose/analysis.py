"""The course of one diagnosis: the shadow run, the verdict, the causes, and the fix."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, Instruction, backward_slice, walk
from ....ir.program.program import Program
from ....ir.support.errors import printable
from ....ir.types.dtypes import F32, F64, NAME, DType, real_type
from ....ir.types.shape import shape_of
from ..accuracy.measure import DEFAULT_TOLERANCE, has_nan, largest_float, may_be_zero, relative_error
from ..accuracy.widening import Roles, cast, is_inexact
from ..rendering.progress import announce, progress
from ..subjects.subject import Subject
from .callbacks import CallbackRaised
from .causes import Cause, CauseTester, by_error, causes_of, without_repeats
from .fix_search import FixSearch, KeptSet
from .lines import groups_of, layer_of, library_line_of, line_of, whole_line
from .origins import is_lost
from .report import DiagnosedResult, Diagnosis, Finding, KeptLine, KeptOps, PrecisionFix, Range, room_of
from .sampling import coarse_draws
from .shadow_run import ShadowRun
from .symptoms import Magnitudes
from .tracked import ABSORPTION, CANCELLATION, NAN, Symptom, Tracked
from .trials import Reference, Trials

_MANY = 3  # causes


def analyse(subject: Subject, program: Program, arguments: Sequence[Any], tolerance: float) -> Diagnosis:
    roles = Roles(program.entry)
    seen = ShadowRun(roles)
    try:
        with progress("running beside f64"):
            results = seen.run(program.entry, arguments, [name.text for name in subject.names])
    except CallbackRaised as raised:
        return _of_failure(raised, walk(program.entry, CALLS), tolerance)
    return Analysis(subject, program, roles, seen, results, Trials(program, arguments, roles, seen), tolerance).report()


def _of_failure(raised: CallbackRaised, order: Sequence[Instruction], tolerance: float) -> Diagnosis:
    """The run gave no results, so the findings are the NaNs and infinities that led to the error."""
    # A solver divides by an error of zero as a matter of course.
    origins = [origin for origin in raised.origins if not origin.is_pole] or raised.origins
    causes = causes_of(origins, order)
    remarks = [f"At {raised.location} it raises: {printable(raised.cause)}"]
    if not causes:
        remarks.append("No NaN or infinity leads to that.")
    if not raised.is_inherent:
        remarks.append("In f64 the program takes another branch there, so a wider type may help.")
    return Diagnosis(False, tolerance, (), tuple(map(_finding, causes)), None, (), tuple(remarks))


class Analysis:
    def __init__(
        self,
        subject: Subject,
        program: Program,
        roles: Roles,
        seen: ShadowRun,
        results: list[Tracked],
        trials: Trials,
        tolerance: float,
    ) -> None:
        self._subject = subject
        self._asked = tolerance
        self._tolerance = tolerance if math.isfinite(tolerance) else DEFAULT_TOLERANCE  # which a fix must then meet
        self._entry = program.entry
        self._order = walk(program.entry, CALLS)
        self._roles = roles
        self._seen = seen
        self._results = results
        self._trials = trials
        self._remarks: list[str] = []
        self._has_announced = False
        self._lost = {at for at, result in enumerate(results) if is_lost(result)}
        self._reference = Reference([result.exact for result in results])
        others = set(range(len(results))) - self._lost
        self._reference.with_meant_nans = {at for at in others if has_nan(results[at].ours)}
        self._reference.ignored = set() if math.isfinite(tolerance) else others
        self._errors = self._judged()

    def report(self) -> Diagnosis:
        causes, fix = self._investigated() if self._is_wrong() else ([], None)
        if math.isfinite(self._asked) and not self._lost:
            causes += self._coarse_draws()
        self._remark_on_meant_values()
        if self._roles.rounding and not self._roles.narrower_than(F64):
            self._remarks.append("The program is in f64 already, so only NaNs and infinities are looked for.")
        results = tuple(map(self._result, range(len(self._results))))
        findings = tuple(map(_finding, causes))
        ranges = tuple(sorted(self._ranges(), key=room_of))
        return Diagnosis(not self._is_wrong(), self._asked, results, findings, fix, ranges, tuple(self._remarks))

    def _judged(self) -> list[float]:
        errors = self._reference.errors([result.ours for result in self._results])
        return [math.inf if at in self._lost else error for at, error in enumerate(errors)]

    def _coarse_draws(self) -> list[Cause]:
        with progress("testing random numbers"):
            causes, errors = coarse_draws(self._trials, self._roles, self._tolerance)
        self._errors = [max(error, errors.get(at, 0.0)) for at, error in enumerate(self._errors)]
        if causes:
            self._remarks.append("The random numbers are too coarse: draw them in f32, or from logits in f32.")
        return causes

    def _remark_on_meant_values(self) -> None:
        names = self._subject.result_names
        meant = [names[at] for at, x in enumerate(self._results) if not x.is_finite and at not in self._lost]
        if meant:
            name = printable(f"result {meant[0]}".strip()) + (f" and {len(meant) - 1} more" if meant[1:] else "")
            self._remarks.append(f"Not counted: NaNs or infinities that the program writes or is given, in the {name}.")

    def _announce(self, cause: Cause) -> None:
        """The rest takes many trials, so the user of a large program gets the first finding at once."""
        if self._trials.is_slow and not self._has_announced:
            self._has_announced = True
            first = cause.first
            x = first.instruction
            announce(f"First finding: {first.kind} in {x.op.name} at {x.location}: {first.detail}")

    def _is_wrong(self) -> bool:
        return bool(self._seen.endless) or any(error > self._tolerance for error in self._errors)

    def _investigated(self) -> tuple[list[Cause], PrecisionFix | None]:
        origins = causes_of((origin for x in self._wrong_results() for origin in _origins_of(x)), self._order)
        inherent = [origin for origin in origins if origin.first.is_inherent]
        if inherent:
            self._remarks.append("No wider type helps: f64 gives the same NaN or infinity.")
        if inherent and math.isinf(self._asked):
            return without_repeats([*inherent, *origins]), None
        if origins:
            self._announce(origins[0])
        floor, left = self._type_that_mends()
        if not self._is_wrong():
            return [], None
        tester = CauseTester(self._trials, self._reference, self._roles, floor, self._tolerance)
        sources = self._sources()
        endless = [Cause([loop], math.inf) for loop in self._seen.endless[:1]]
        with progress("testing causes"):
            symptoms = (symptom for symptom in self._seen.symptoms.values() if symptom.instruction in sources)
            harmful = tester.harmful(symptoms, math.inf if endless else max(self._errors), self._announce)
        grave = [cause for cause in harmful if cause.error > self._tolerance]
        mild = [cause for cause in harmful if cause.error <= self._tolerance]
        found = [*inherent, *self._magnifier(grave, sources), *grave, *origins, *endless]
        kept_set = self._kept_set(floor, left, [*found, *mild], sources)
        if not found:
            mild += tester.roundings(self._by_growth(kept_set.kept if kept_set else sources))
        return without_repeats([*found, *by_error(mild)]), kept_set and self._fix(floor, kept_set)

    def _sources(self) -> dict[Instruction, None]:
        """All that the wrong results are computed from."""
        root = self._entry.root
        if root.op is not ops.tuple_ or len(root.operands) != len(self._results) or self._seen.endless:
            return dict.fromkeys(self._order)
        wrong = [x for x, error in zip(root.operands, self._errors) if error > self._tolerance]
        return dict.fromkeys(walk(backward_slice(wrong), CALLS))

    def _by_growth(self, instructions: Iterable[Instruction]) -> list[Symptom]:
        growths = [self._seen.growths[x] for x in instructions if x in self._seen.growths]
        return [symptom for _, symptom in sorted(growths, key=lambda entry: -entry[0])]

    def _magnifier(self, grave: Sequence[Cause], sources: Iterable[Instruction]) -> list[Cause]:
        """Any sum of random terms cancels or absorbs here and there. If that is enough, blame what magnifies it."""
        everyday = [
            cause for cause in grave if cause.first.kind in (CANCELLATION, ABSORPTION) and cause.first.share < 0.5
        ]
        if not _MANY <= len(everyday) == len(grave):
            return []
        symptom = self._by_growth(sources)[0]
        if any(symptom.instruction is other.instruction for cause in grave for other in cause.symptoms):
            return []
        detail = f"it magnifies any small error: {symptom.detail}"
        return [Cause([dataclasses.replace(symptom, detail=detail)], grave[0].error)]

    def _wrong_results(self) -> list[Tracked]:
        return [result for result, error in zip(self._results, self._errors) if error > self._tolerance]

    def _type_that_mends(self) -> tuple[DType, float]:
        """f32 if that is enough, or else f64; and the error that is left with every op in it."""
        reference = self._reference
        trials = self._trials
        if self._roles.narrower_than(F32):
            in_f32 = trials.run(F32, self._roles.rounding, rounds_results=False)
        else:
            in_f32 = [result.ours for result in self._results]
        errors = [reference.error(at, x) for at, x in enumerate(in_f32)]
        if doubtful := [at for at, error in enumerate(errors) if error > self._tolerance]:
            self._question_the_shadow(doubtful)
        floor, best = (F32, in_f32) if reference.avoidable(in_f32) <= self._tolerance else (F64, reference.exact)
        rounded = [cast(x, result.ours.dtype) for x, result in zip(best, self._results)]
        errors = reference.errors(rounded)
        for at, x in enumerate(rounded):
            if reference.error(at, x) > self._tolerance and at not in reference.unknown:
                name = f"result {self._subject.result_names[at]}".strip()
                self._remarks.append(f"No wider type inside helps: {NAME[x.dtype]} cannot hold the {name} itself.")
                break
        is_hopeless = reference.unknown or any(
            origin.is_inherent for x in self._wrong_results() for origin in x.infinities
        )
        return floor, math.inf if is_hopeless else max(errors, default=0.0)

    def _question_the_shadow(self, doubtful: Sequence[int]) -> None:
        """A result that f32 gets wrong may be one that f64 gets wrong too, or one that should be zero."""
        reference = self._reference
        nudged = self._trials.nudged()
        others = largest_float(reference.exact)
        zeros = []
        for at in doubtful:
            is_unsteady = reference.error(at, nudged[at]) > self._tolerance
            is_noise = is_unsteady or not reference.scales[at]
            if is_noise and may_be_zero(self._results[at].ours, reference.exact[at], others):
                reference.scales[at] = others
                zeros.append(self._subject.result_names[at])
            elif is_unsteady:
                reference.unknown.add(at)
        if zeros:
            self._errors = self._judged()
            rest = f" and {len(zeros) - 1} more" if len(zeros) > 1 else ""
            self._remarks.append(f"Measured against the largest result, being zero but for rounding: {zeros[0]}{rest}.")
        if reference.unknown:
            self._remarks.append(
                "No wider type helps: the problem is ill-conditioned. "
                "In f64, a change in the arguments' 15th digit moves a result by more than the tolerance."
            )

    def _kept_set(
        self, floor: DType, left: float, found: Sequence[Cause], sources: Container[Instruction]
    ) -> KeptSet | None:
        candidates = self._roles.narrower_than(floor)
        if left > self._tolerance or not candidates:
            return None
        suspects = [symptom.instruction for cause in found[:_MANY] for symptom in cause.symptoms]
        growths = {x: growth for x, (growth, _) in self._seen.growths.items() if x in sources}
        with progress("looking for a fix"):
            search = FixSearch(self._trials, self._reference, floor, candidates, left)
            kept_set = search.fewest(suspects, sources, growths, self._tolerance)
        if not kept_set.is_fewest:
            self._remarks.append(f"The search stopped after {self._trials.made} trials, so fewer lines may do.")
        return kept_set

    def _fix(self, floor: DType, kept_set: KeptSet) -> PrecisionFix:
        sizes = {line_of(line[0]): len(line) for line in groups_of(self._roles.narrower_than(floor), line_of)}
        kept = set(kept_set.kept)
        lines = groups_of((x for x in self._order if x in kept), line_of)
        lines.sort(key=lambda line: line[0].location[:2])
        shown = tuple(_kept(line, len(line) == sizes[line_of(line[0])]) for line in lines)
        return PrecisionFix(NAME[floor], shown, kept_set.error, self._trials.module(floor, kept))

    def _result(self, at: int) -> DiagnosedResult:
        result = self._results[at]
        x = result.ours
        counts = (0, 0) if result.is_finite else (int(np.isnan(x).sum()), int(np.isinf(x).sum()))
        error = relative_error(x, result.exact) if at in self._reference.ignored else self._errors[at]
        ok = self._errors[at] <= self._tolerance
        return DiagnosedResult(self._subject.result_names[at], shape_of(x), ok, error, *counts)

    def _ranges(self) -> list[Range]:
        seen = self._seen.magnitudes
        found = []
        for line in groups_of((x for x in seen if seen[x].count), lambda x: (line_of(x), _type_of(x))):
            total = Magnitudes()
            for x in line:
                total |= seen[x]
            ends = total.smallest, total.largest
            found.append(Range(whole_line(line[0]), NAME[_type_of(line[0])], *ends, total.subnormal / total.count))
        return found


def _type_of(x: Instruction) -> DType:
    return next(real_type(leaf.dtype) for leaf in x.shape.leaves() if is_inexact(leaf.dtype))


def _origins_of(result: Tracked) -> Iterable[Symptom]:
    """A result may be lost to a NaN that it does not hold, as when a solver gives up and leaves its buffer unfilled."""
    if not is_lost(result):
        return ()
    tested = [origin for origin in result.tested if origin.kind == NAN]
    return (*result.nans, *result.infinities, *(() if result.has_computed_nan or result.infinities else tested))


def _finding(cause: Cause) -> Finding:
    first = cause.first
    x = first.instruction
    place = x.location, first.within
    values = first.index, first.operands, first.value, first.exact
    return Finding(
        first.kind, x.op.name, x.shape.without_layout(), *place, *values, first.share, first.detail, cause.error
    )


def _kept(line: Sequence[Instruction], is_whole: bool) -> KeptLine:
    parts = [] if is_whole and line[0].location.file else groups_of(line, lambda x: (layer_of(x), library_line_of(x)))
    return KeptLine(whole_line(line[0]), tuple(KeptOps(part[0].location, _op_names(part)) for part in parts))


def _op_names(instructions: Sequence[Instruction]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.op.name for x in instructions))
