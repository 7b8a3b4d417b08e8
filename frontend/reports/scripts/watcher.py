"""`minormajor python --diagnose`: finds the first call that makes a NaN or an infinity, and diagnoses it.

An array's *grade* is 0 if it is finite, 1 if it holds an infinity, and 2 if it holds a NaN. Each program grades its own
results, in native code. Only if one is above 0 does it grade its arguments, and only if all of those are lower does it
call Python. If the program meant those values, Python notes their grades, and does not look at the like again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir.module import Module
from ....ir.program import control_flow
from ....ir.program.custom_calls import python_callback
from ....ir.program.program import Program
from ....ir.program.trace import Trace, Value
from ....ir.support.errors import Error
from ....ir.support.frames import StackFrame, is_users
from ....ir.types.dtypes import KIND, S32
from ....ir.types.shape import Shape
from ...graphs import numpy as mnp
from ...jax.takeover.compiling import built_from, imported
from ...jax.takeover.stored import Built, Source
from ..diagnose.entry import diagnose
from ..diagnose.report import Diagnosis, Finding

FINITE, INFINITE, NAN = range(3)

Alarm = Callable[[str, Diagnosis], None]


def _grade(x: Value) -> Value:
    if KIND[x.dtype] not in "fc" or not x.size:
        return mnp.asarray(FINITE, S32)
    return mnp.where(mnp.isnan(x), NAN, mnp.where(mnp.isinf(x), INFINITE, FINITE)).astype(S32).max()


def _when(condition: Value, then: Callable[[], object]) -> None:
    control_flow.switch(condition.astype(S32), [lambda: (), lambda: (then(), ())[1]], ())


class WatchedProgram:
    """`alarm` is told the diagnosis. Nothing is donated, since the arguments are needed after the call."""

    def __init__(self, name: str, source: Source, alarm: Alarm) -> None:
        self._name = name
        self._alarm = alarm
        self._source = source._replace(donations={})
        self._meant: set[bytes] = set()
        self._arguments: Sequence[np.ndarray] = ()  # of the latest call, if a callback may fail
        callbacks = [functools.partial(self._call_back, callback) for callback in source.callbacks]
        self.built: Built = built_from(self._watching(imported(self._source._replace(callbacks=callbacks))))

    def _watching(self, program: Program) -> Program:
        with Trace(location=program.entry.root.location).active() as trace:
            arguments = list(map(trace.parameter, program.parameter_shapes))
            if self._source.callbacks:
                python_callback(self._keep, arguments, [], has_effects=True)
            results = control_flow.inline_results(program.entry, arguments)
            grades = mnp.stack([mnp.asarray(FINITE, S32), *map(_grade, results)])

            def ask() -> None:
                (is_new,) = python_callback(self._is_new, [grades], [Shape(S32, ())], has_effects=True)
                _when(is_new, lambda: python_callback(self._examine, [grades, *arguments], [], has_effects=True))

            def compare() -> None:
                _when(grades.max() > functools.reduce(mnp.maximum, map(_grade, arguments), FINITE), ask)

            _when(grades.max() > FINITE, compare)
            watching = Program(trace.finish(tuple(results)))
        watching.result_pins = program.result_pins
        return watching

    def _keep(self, *arguments: np.ndarray) -> tuple[()]:
        self._arguments = arguments
        return ()

    def _call_back(self, callback: Callable[..., Any], *operands: Any) -> Any:
        """A library may raise because of a NaN, as a solver does that takes too many steps."""
        try:
            return callback(*operands)
        except Exception:
            if (found := self._diagnosis(self._arguments)) is not None and any(x.kind == "nan" for x in found.findings):
                self._alarm(self._name, found)
            raise

    def _is_new(self, grades: np.ndarray) -> list[np.ndarray]:
        return [np.array(grades.tobytes() not in self._meant, S32)]

    def _examine(self, grades: np.ndarray, *arguments: np.ndarray) -> tuple[()]:
        found = self._diagnosis(arguments)
        if found is not None and _is_alarming(found):
            self._alarm(self._name, found)
        self._meant.add(grades.tobytes())
        return ()

    def _diagnosis(self, arguments: Sequence[np.ndarray]) -> Diagnosis | None:
        try:
            return diagnose(Module(imported(self._source)), *arguments, tolerance=math.inf)
        except Error:  # the script must not end because of what only watches it
            return None


def _is_alarming(found: Diagnosis) -> bool:
    """A library makes infinities on purpose, such as the logarithm of a probability of 0, and masks them later."""
    spoiled = [result for result in found.results if not result.ok and (result.nans or result.infinities)]
    if any(result.nans for result in spoiled):
        return True
    return bool(spoiled) and any(finding.kind == "overflow" or _is_users(finding) for finding in found.findings)


def _is_users(finding: Finding) -> bool:
    return is_users(StackFrame(*finding.location[:2])) and not finding.location.library
