"""A program and its f64 shadow, run side by side, one op at a time. Only live values are held."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction, walk
from ....ir.core.interpreter import evaluate, run
from ....ir.core.registry import apply
from ....ir.module import Module
from ....ir.ops.control import branch_number
from ....ir.program.program import Program
from ....ir.program.trace import Trace
from ....ir.types.dtypes import F64, KIND, S32, real_type
from ....ir.types.shape import Shape
from ....ir.types.tuples import leaves_of, nest
from ....ir.values.sharing import distinct
from ...jit.executable import compile
from ..accuracy.measure import has_nan, relative_error
from ..accuracy.widening import Roles, cast, is_inexact, wider, wider_op
from ..rendering.text import percent
from .callbacks import CallbackRaised
from .origins import origins_in
from .retyping import Retyping, at_most, giving, is_print
from .symptoms import Magnitudes, symptoms_of
from .tracked import NAN, OVERFLOW, ROUNDING, Evaluation, Origins, Symptom, Tracked, sample, sample_stride

# A loop's trips are all watched until it has had this many, and this many ops. Later ones are compiled, and watched at
# growing intervals, and wherever the state gains a NaN or an infinity.
_WATCHED_TRIPS = 16
_WATCHED_OPS = 2000


def trip_limit(trips: int) -> int:
    """A loop that waits for a float may never end in another precision. This is when to give up on it."""
    return min(10 * trips + 1000, 2**31 - 1)


class ShadowRun:
    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self.symptoms: dict[tuple[Instruction, str], Symptom] = {}  # the run of each that touched most elements
        self.magnitudes: dict[Instruction, Magnitudes] = {}
        self.growths: dict[Instruction, tuple[float, Symptom]] = {}  # by how much an op's error passed its operands'
        self.runs: Counter[Instruction] = Counter()  # of each loop's body
        self.longest: Counter[Instruction] = Counter()  # the most trips that each loop made at once
        self.endless: list[Symptom] = []  # loops that end in the shadow alone
        self._first_origins: dict[tuple[Instruction, str], Symptom] = {}
        self._watched: Counter[Instruction] = Counter()
        self._wider_op = functools.cache(functools.partial(wider_op, floor=F64))
        self._runner = functools.cache(self._compiled_loop)

    def run(self, entry: Computation, arguments: Sequence[Any], names: Sequence[str]) -> list[Tracked]:
        owners = [x for x in entry.parameters for _ in x.shape.leaves()]
        given = map(_argument, owners, leaves_of(tuple(arguments)), names)
        return leaves_of(self._computation(entry, [nest(x.shape, given) for x in entry.parameters], ()))

    def _computation(self, computation: Computation, arguments: Sequence[Any], within: tuple[str, ...]) -> Any:
        return evaluate(computation, arguments, functools.partial(self._step, within))

    def _step(self, within: tuple[str, ...], x: Instruction, operands: list[Any]) -> Any:
        if x.op is ops.tuple_ or is_print(x):
            return tuple(operands)
        if x.op is ops.get_tuple_element:
            return operands[0][x.attrs["index"]]
        if x.op is ops.opt_barrier:
            return operands[0]
        if x.op is ops.while_:
            return self._loop(x, operands[0], within)
        if x.op is ops.conditional:
            return self._branch(x, operands, within)
        return self._op(x, operands, within)

    def _op(self, x: Instruction, operands: list[Any], within: tuple[str, ...]) -> Any:
        inputs = leaves_of(tuple(operands))
        tested = frozenset[Symptom]().union(*(y.tested for y in inputs))
        try:
            ours = run(x, _side(operands, "ours"))
        except CallbackRaised as raised:
            raised.origins |= tested | self._origins_of(inputs)
            raise
        is_untouched = all(y.exact is y.ours for y in inputs)
        is_wide = x in self._roles.rounding and wider(x.shape, F64) != x.shape
        exact = ours if is_untouched and not is_wide else self._in_shadow(x, _side(operands, "exact"))
        unrounded = functools.cache(lambda: exact if is_untouched else self._in_shadow(x, _side(operands, "ours")))
        results = [
            self._observed(Evaluation(x, within, inputs, *pair), lambda at=at: leaves_of(unrounded())[at])
            for at, pair in enumerate(zip(leaves_of(ours), leaves_of(exact)))
        ]
        if not all(y.is_finite for y in inputs) and not all(is_inexact(y.ours.dtype) for y in results):
            tested |= self._origins_of(inputs)
        return _after_testing(nest(x.shape, iter(results)), tested)

    def _origins_of(self, values: Sequence[Tracked]) -> Origins:
        """One for each op, however many trips of a loop have made them."""
        origins = (origin for y in values for origin in y.nans | y.infinities if not origin.is_written)
        return frozenset(self._first_origins.setdefault((x.instruction, x.kind), x) for x in origins)

    def _in_shadow(self, x: Instruction, operands: Sequence[Any]) -> Any:
        if x in self._roles.fixed:
            return run(x, [_cast_to(y.shape, value) for y, value in zip(x.operands, operands)])
        op, attrs = self._wider_op(x)
        return apply(op, wider(tuple(operands), F64), attrs)

    def _observed(self, step: Evaluation, unrounded: Callable[[], np.ndarray]) -> Tracked:
        x = step.instruction
        dtype = step.ours.dtype
        error = max((y.error for y in step.operands), default=0.0)
        coarsest = min((y.coarsest for y in step.operands), key=_precision, default=F64)
        if not is_inexact(dtype) or not step.ours.size:
            return Tracked(step.ours, step.exact)
        rounds = x in self._roles.rounding
        if rounds:
            coarsest = min(coarsest, real_type(dtype), key=_precision)
            error = self._note(step, error, unrounded)
        may_change = (
            rounds or x in self._roles.fixed or not step.operands or not all(y.is_finite for y in step.operands)
        )
        if not may_change or np.isfinite(distinct(step.ours)).all():
            return Tracked(step.ours, step.exact, error=error, coarsest=coarsest)
        return Tracked(step.ours, step.exact, False, *origins_in(step, unrounded), error, coarsest)

    def _note(self, step: Evaluation, error_before: float, unrounded: Callable[[], np.ndarray]) -> float:
        """Record what a rounding op did. Gives its result's error."""
        x = step.instruction
        ours, exact = sample(step.ours), sample(step.exact)
        error = relative_error(ours, exact)
        if (growth := error - error_before) > self.growths.get(x, (0.0,))[0]:
            self.growths[x] = growth, _rounding(step, ours, exact, error_before, error)
        magnitudes = Magnitudes.of(step)
        self.magnitudes[x] = self.magnitudes.get(x, Magnitudes()) | magnitudes
        if KIND[step.ours.dtype] == "f" and step.exact is not step.ours:
            for symptom in symptoms_of(step, magnitudes, error, unrounded):
                earlier = self.symptoms.get((x, symptom.kind))
                if earlier is None or symptom.share > earlier.share:
                    self.symptoms[x, symptom.kind] = symptom
        return error

    def _branch(self, x: Instruction, operands: list[Any], within: tuple[str, ...]) -> Any:
        index, *inputs = operands
        inside = (*within, f"a branch at {x.location}")
        ours, exact = (branch_number(side, len(inputs)) for side in (index.ours, index.exact))
        try:
            result = self._computation(x.regions[ours], [inputs[ours]], inside)
        except CallbackRaised as raised:
            raised.origins |= index.tested
            raised.is_inherent &= exact == ours
            raise
        if not any(has_nan(y.ours) for y in leaves_of(inputs[ours]) if not y.is_finite):
            result = nest(x.shape, (_with_chosen_nan(x, within, y) for y in leaves_of(result)))
        if exact != ours:
            with contextlib.suppress(CallbackRaised):  # a shadow that fails has nothing better to offer
                branch = self._shadow(x.regions[exact])
                result = _with(result, exact=evaluate(branch, [wider(_side(inputs[exact], "exact"), F64)]))
        return _after_testing(result, index.tested)

    def _loop(self, x: Instruction, state: Any, within: tuple[str, ...]) -> Any:
        allowance = max(_WATCHED_TRIPS, _WATCHED_OPS // len(walk([x])))
        trips = 0
        while (test := self._computation(x.attrs["condition"], [state], within)).ours and test.exact:
            inside = (*within, f"iteration {trips} of the loop at {x.location}")
            state = self._computation(x.attrs["body"], [state], inside)
            trips += 1
            self._watched[x] += 1
            if self._watched[x] > allowance:
                skipped, state = self._skip(x, state, max(trips // 2, self._watched[x] - allowance))
                trips += skipped
        if test.ours or test.exact:
            trips, state = self._finish_alone(x, state, trips, "ours" if test.ours else "exact", within)
        self.runs[x] += trips
        self.longest[x] = max(self.longest[x], trips)
        return _after_testing(state, test.tested)

    def _skip(self, x: Instruction, state: Any, trips: int) -> tuple[int, Any]:
        """Run at most so many trips unwatched. Stop short of the last, and of one that makes a NaN or raises."""
        done = 0
        stride = trips
        while (asked := min(stride, trips - done)) > 0:
            try:
                count, ours = self._runner(x, "ours")(asked, _side(state, "ours"))
                if any(map(_gained, leaves_of(state), leaves_of(ours))):
                    stride = count // 2
                    continue
                count, exact = self._runner(x, "exact")(count, wider(_side(state, "exact"), F64))
            except CallbackRaised:
                stride = asked // 2
                continue
            if count < asked:
                trips = done + count - 1
                continue
            state = _with(state, ours=ours, exact=exact)
            done += count
        return done, state

    def _finish_alone(
        self, x: Instruction, state: Any, trips: int, side: str, within: tuple[str, ...]
    ) -> tuple[int, Any]:
        start = _side(state, side)
        limit = trip_limit(trips)
        try:
            count, end = self._runner(x, side)(limit, start if side == "ours" else wider(start, F64))
        except CallbackRaised as raised:
            if side == "exact":
                return trips, state
            raised.origins |= self._origins_of(leaves_of(state)).union(*(y.tested for y in leaves_of(state)))
            raised.is_inherent = False
            raise
        if count == limit and side == "ours":
            detail = f"it ends after {trips:,} trips in f64, and still runs after {trips + count:,} as it is written"
            self.endless.append(Symptom(ROUNDING, x, within, (), (), None, None, 1.0, detail))
        if side == "ours":
            pairs = zip(leaves_of(state), leaves_of(end))
            state = nest(x.shape, (_with_late_origin(x, within, *pair) for pair in pairs))
        return trips + count * (count < limit), _with(state, **{side: end})

    def _shadow(self, computation: Computation) -> Computation:
        shapes = [wider(x.shape, F64).without_layout() for x in computation.parameters]
        shadow = Retyping(self._roles, F64, self._roles.rounding).computation(computation, shapes)
        return giving(shadow, wider(computation.root.shape, F64))

    def _compiled_loop(self, x: Instruction, side: str) -> Callable[[int, Any], tuple[int, Any]]:
        """From the most trips to make and a state, the trips that were made and the state after them."""
        state = x.shape.without_layout()
        regions = {name: x.attrs[name] for name in ("condition", "body")}
        if side == "exact":
            regions = {name: self._shadow(region) for name, region in regions.items()}
            state = wider(state, F64)
        else:
            quiet = Retyping(self._roles, F64, ())
            regions = {name: quiet.computation(region, [state]) for name, region in regions.items()}
        with Trace(location=x.location).active() as trace:
            entry = trace.finish(tuple(at_most(trace.parameter(Shape(S32, ())), trace.parameter(state), **regions)))
        executable = compile(Module(Program(entry)))

        def call(limit: int, start: Any) -> tuple[int, Any]:
            count, end = executable(np.int32(limit), start)
            return int(count), end

        return call


def _argument(parameter: Instruction, array: np.ndarray, name: str) -> Tracked:
    if not is_inexact(array.dtype) or np.isfinite(array).all():
        return Tracked(array, array)
    if not (is_nan := np.isnan(array)).any():
        return Tracked(array, array, is_finite=False)
    step = Evaluation(parameter, (), [], array, array)
    detail = f"the argument {name} holds NaN already"
    origin = step.symptom(NAN, int(is_nan.argmax()), float(is_nan.mean()), detail, is_inherent=True)
    return Tracked(array, array, is_finite=False, nans=frozenset([origin]))


def _rounding(step: Evaluation, ours: np.ndarray, exact: np.ndarray, before: float, after: float) -> Symptom:
    at = int(np.nan_to_num(np.abs(ours - exact)).argmax()) * sample_stride(step.ours.size)
    return step.symptom(ROUNDING, at, 1.0, f"the error grows here from {percent(before)} to {percent(after)}")


def _precision(dtype: np.dtype) -> int:
    return ml_dtypes.finfo(dtype).nmant


def _side(value: Any, side: str) -> Any:
    return tuple(_side(part, side) for part in value) if isinstance(value, tuple | list) else getattr(value, side)


def _with(value: Any, **sides: Any) -> Any:
    """Tracked values, with other arrays for one side or both."""
    if isinstance(value, tuple):
        return tuple(_with(part, **{name: x[at] for name, x in sides.items()}) for at, part in enumerate(value))
    value = dataclasses.replace(value, **{name: np.asarray(x) for name, x in sides.items()})
    if not is_inexact(value.ours.dtype):
        return value
    error = relative_error(sample(value.ours), sample(value.exact))
    if np.isfinite(value.ours).all():
        return Tracked(value.ours, value.exact, error=error, coarsest=value.coarsest, tested=value.tested)
    return dataclasses.replace(value, is_finite=False, error=error)


def _cast_to(shape: Shape, value: Any) -> Any:
    return nest(shape, (cast(x, leaf.dtype) for x, leaf in zip(leaves_of(value), shape.leaves())))


def _after_testing(value: Any, tested: Origins) -> Any:
    if not tested:
        return value
    if isinstance(value, tuple):
        return tuple(_after_testing(part, tested) for part in value)
    return value if tested <= value.tested else dataclasses.replace(value, tested=value.tested | tested)


def _gained(before: Tracked, after: np.ndarray) -> str | None:
    """NAN or OVERFLOW, if an array has new NaNs or infinities that none of its origins can account for."""
    if not is_inexact(after.dtype) or np.isfinite(after).all():
        return None
    if not before.has_computed_nan and (np.isnan(after) & ~np.isnan(before.ours)).any():
        return NAN
    has_origin = before.infinities or before.has_computed_nan
    return OVERFLOW if not has_origin and (np.isinf(after) & ~np.isinf(before.ours)).any() else None


def _with_late_origin(loop: Instruction, within: tuple[str, ...], before: Tracked, after: np.ndarray) -> Tracked:
    """Trips that the shadow does not make are not watched, so the loop stands for the op inside it."""
    if (kind := _gained(before, after)) is None:
        return before
    origins = frozenset(
        [Symptom(kind, loop, within, (), (), None, None, 1.0, "it arises in trips that f64 does not make")]
    )
    return dataclasses.replace(before, nans=origins) if kind == NAN else dataclasses.replace(before, infinities=origins)


def _with_chosen_nan(branch: Instruction, within: tuple[str, ...], result: Tracked) -> Tracked:
    if result.is_finite or result.nans or not has_nan(result.ours):
        return result
    detail = "it takes a branch that gives a NaN that is written in the program"
    origin = Symptom(NAN, branch, within, (), (), None, None, 1.0, detail, is_written=True)
    return dataclasses.replace(result, nans=frozenset([origin]))
