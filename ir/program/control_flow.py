"""Loops, branches and calls built from Python functions over flat lists of values, which may close over others."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .. import ops
from ..core.graph import Computation, Instruction
from ..types.shape import Shape
from .trace import Trace, Value, current_trace, emit, instruction_of, trace_closure, trace_of, type_of, unpack

Closure = tuple[Computation, list[Value]]


def while_loop(
    condition: Callable[..., Value], body: Callable[..., Sequence[Value]], init: Sequence[Value]
) -> list[Value]:
    """`condition(*state)` gives a scalar pred, and `body(*state)` the next state."""
    shapes = [type_of(value) for value in init]
    test = trace_closure(condition, shapes)
    step = trace_closure(lambda *state: tuple(body(*state)), shapes)
    state = _with_captures(init, [test, step])
    loop = ops.while_(state, condition=_on_tuple(test, state), body=_on_tuple(step, state, carries=len(init)))
    return [ops.get_tuple_element(loop, index=i) for i in range(len(init))]


def switch(index: Value, branches: Sequence[Callable[..., Sequence[Value]]], operands: Sequence[Value]) -> list[Value]:
    """Run the branch that an s32 scalar picks; the last one if it is out of range."""
    shapes = [type_of(value) for value in operands]
    closures = [trace_closure(lambda *xs, branch=branch: tuple(branch(*xs)), shapes) for branch in branches]
    inputs = [_with_captures(operands, [closure]) for closure in closures]
    return unpack(ops.conditional(index, *inputs, branch_computations=tuple(map(_on_tuple, closures, inputs))))


def inline(computation: Computation, arguments: Sequence[Value]) -> Value:
    """Call a finished computation: copy it into the trace, or outside one run it."""
    trace = current_trace()
    if trace is None:
        return ops.call(*arguments, to_apply=computation)
    return trace.wrap(trace.computation.splice(computation, [trace.lift(x) for x in arguments], trace.before))


def inline_results(computation: Computation, arguments: Sequence[Value]) -> list[Value]:
    """Copy a computation whose root is a `tuple` into the trace, less that root. Gives its elements."""
    whole = inline(computation, arguments)
    root = instruction_of(whole)
    results = list(map(trace_of(whole).wrap, root.operands))
    root.set_operands(())
    root.unlink()
    return results


def _with_captures(values: Sequence[Value], closures: Sequence[Closure]) -> tuple[Value, ...]:
    captured = {instruction_of(value): value for _, outer in closures for value in outer}
    return (*values, *captured.values())


def _on_tuple(closure: Closure, state: tuple[Value, ...], carries: int | None = None) -> Computation:
    """The closure as HLO wants it, with one tuple for a parameter. A loop body hands on what it does not carry."""
    computation, captured = closure
    explicit = len(computation.parameters) - len(captured)
    slots = {instruction_of(value): slot for slot, value in enumerate(state) if slot >= explicit}
    old = computation.parameters
    location = computation.root.location
    computation.parameters = []
    whole = instruction_of(Trace(computation, location=location).parameter(Shape.tuple_of(map(type_of, state))))
    first = whole.next
    elements: list[Instruction] = [
        emit(computation, ops.get_tuple_element, [whole], {"index": slot}, location, first)
        for slot in range(len(state))
    ]
    for parameter, slot in zip(old, [*range(explicit), *(slots[instruction_of(value)] for value in captured)]):
        parameter.replace_with(elements[slot])
        parameter.erase()
    if carries is not None:
        partial = computation.root
        computation.root = emit(computation, ops.tuple_, [*partial.operands, *elements[carries:]], {}, location)
        partial.erase()
    for element in elements:
        element.erase_if_dead()
    return computation
