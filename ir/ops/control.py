"""Parameters, tuples, and the ops that call computations on whole values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.graph import Computation
from ..core.interpreter import evaluate
from ..core.registry import Layouts, define
from ..core.traits import Trait
from ..support.errors import BadValue, require
from ..types.dtypes import PRED, S32
from ..types.shape import Shape, array_shape
from .rules import result_of


def _no_rule(**_: Any) -> Shape:
    raise BadValue("a parameter has the shape that its computation declares")


@define("parameter", "-> y", "number: int", shape=_no_rule, layouts=Layouts.PASS, traits=[Trait.NAMES_MEMORY])
def parameter(*, number: int) -> Any:
    """One argument of its computation."""
    raise BadValue(f"parameter {number} has no value outside its computation")


@define(
    "tuple",
    "elements: Ts -> y",
    shape=lambda *elements: Shape.tuple_of(elements),
    layouts=Layouts.PASS,
    traits=[Trait.NAMES_MEMORY],
)
def tuple_(*elements: Any) -> tuple[Any, ...]:
    return elements


def _element_shape(whole: Shape, *, index: int) -> Shape:
    require(0 <= index < len(whole.elements), "it has no element {}", index)
    return whole.elements[index]


@define(
    "get-tuple-element",
    "whole: T -> y",
    "index: int",
    shape=_element_shape,
    layouts=Layouts.PASS,
    traits=[Trait.NAMES_MEMORY],
)
def get_tuple_element(whole: tuple[Any, ...], *, index: int) -> Any:
    return whole[index]


@define("opt-barrier", "x: T -> y: T", shape=lambda x: x, layouts=Layouts.PASS, traits=[Trait.NAMES_MEMORY])
def opt_barrier(x: Any) -> Any:
    """The same value, which no pass sees through."""
    return x


def _call_shape(*arguments: Shape, to_apply: Computation) -> Shape:
    return result_of(to_apply, arguments, "the computation")


@define(
    "call",
    "arguments: Ts -> y",
    "to_apply: func",
    shape=_call_shape,
    layouts=Layouts.PASS,
    traits=[Trait.CALLS, Trait.CONTROL_FLOW],
)
def call(*arguments: Any, to_apply: Computation) -> Any:
    return evaluate(to_apply, arguments)


@define(
    "fusion",
    "arguments: Ts -> y",
    "calls: func",
    "kind: string = 'kLoop'",
    layouts=Layouts.PASS,
    shape=lambda *arguments, calls, kind: _call_shape(*arguments, to_apply=calls),
    traits=[Trait.CALLS],
)
def fusion(*arguments: Any, calls: Computation, kind: str) -> Any:
    """A call whose intermediate values need no buffers."""
    return evaluate(calls, arguments)


def _while_shape(state: Shape, *, condition: Computation, body: Computation) -> Shape:
    test = result_of(condition, [state], "the condition")
    after = result_of(body, [state], "the body")
    require(test.is_compatible_with(array_shape(PRED)), "the condition must give pred[], not {}", test)
    require(after.is_compatible_with(state), "the body must give {} back, not {}", state, after)
    return state


@define(
    "while",
    "state: T -> y: T",
    "condition: func",
    "body: func",
    shape=_while_shape,
    layouts=Layouts.PASS,
    traits=[Trait.CALLS, Trait.CONTROL_FLOW],
)
def while_(state: Any, *, condition: Computation, body: Computation) -> Any:
    while evaluate(condition, [state]):
        state = evaluate(body, [state])
    return state


def _conditional_shape(index: Shape, *inputs: Shape, branch_computations: tuple[Computation, ...]) -> Shape:
    branches = branch_computations
    require(len(branches) == len(inputs) > 0, "it needs one operand for each of its branches")
    by_pred = index.is_compatible_with(array_shape(PRED)) and len(branches) == 2
    require(by_pred or index.is_compatible_with(array_shape(S32)), "{} cannot pick a branch", index)
    first, *others = (result_of(branch, [x], "a branch") for branch, x in zip(branches, inputs))
    for other in others:
        require(other.is_compatible_with(first), "one branch gives {} and another {}", first, other)
    return first


def branch_number(index: Any, count: int) -> int:
    """A true pred picks the first branch, and an index out of range the last."""
    number = int(not index) if index.dtype == PRED else int(index)
    return number if 0 <= number < count else count - 1


@define(
    "conditional",
    "index: I, inputs: Ts -> y",
    "branch_computations: list(func)",
    shape=_conditional_shape,
    layouts=Layouts.PASS,
    traits=[Trait.CALLS, Trait.CONTROL_FLOW],
)
def conditional(index: np.ndarray, *inputs: Any, branch_computations: tuple[Computation, ...]) -> Any:
    number = branch_number(index, len(inputs))
    return evaluate(branch_computations[number], [inputs[number]])
