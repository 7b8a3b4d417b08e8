"""A program with some of its ops kept in a wider type.

A kept op takes wide operands and gives a wide result. That stays wide through ops that round nothing, through tuples,
loops and branches, until an op that is not kept rounds it to the type that was written. With `exp` and `divide` kept:

    w = exp(s)            f16 -> f32
    t = transpose(w)      f32, since it only moves
    p = t / total         f32
    y = dot(p, v)         rounds p to f16 first
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction
from ....ir.program import control_flow
from ....ir.program.custom_calls import PYTHON_CALLBACK
from ....ir.program.trace import Trace, Value, add_parameter, emit, type_of, unpack
from ....ir.support.errors import Location
from ....ir.types.convert import convert
from ....ir.types.dtypes import DType
from ....ir.types.shape import Shape
from ....ir.types.tuples import with_leaves
from ..accuracy.widening import HOLDERS, Roles, is_inexact, wider, wider_op

# From an op's result and its operands, which are wide if it is kept: what its users get instead.
Injection = Callable[[Value, Sequence[Value]], Value]


@dataclass(frozen=True)
class Retyping:
    roles: Roles
    floor: DType
    kept: Container[Instruction]
    altered: Mapping[Instruction, Sequence[Injection]] = field(default_factory=dict)
    trip_limits: Mapping[Instruction, int] = field(default_factory=dict)  # a loop that reaches its limit gives NaN
    is_quiet: bool = True  # whether to leave out prints

    def computation(self, source: Computation, parameters: Sequence[Shape]) -> Computation:
        """Its result may be wider than the source's."""
        built = Computation(source.name)
        values = {x: add_parameter(built, shape, x.location) for x, shape in zip(source.parameters, parameters)}
        for x, parameter in values.items():
            parameter.name = x.name
        casts = _Casts(built)
        for x in source:
            if x.op is ops.parameter:
                values[x] = self._altered(x, values[x], [], built)
            elif not (self.is_quiet and is_print(x)):
                values[x] = self._instruction(x, [values[y] for y in x.operands], built, casts)
        built.root = values[source.root]
        return built

    def _instruction(
        self, x: Instruction, operands: list[Instruction], built: Computation, casts: _Casts
    ) -> Instruction:
        if x.op in HOLDERS:
            return emit(built, x.op, operands, x.attrs, x.location)
        if x.op is ops.while_:
            return self._loop(x, operands[0], built, casts)
        if x.op is ops.conditional:
            return self._branches(x, operands, built)
        if not self._is_wide(x, operands):
            narrow = [casts.to(y.shape, new, x.location) for y, new in zip(x.operands, operands)]
            copy = x.clone(narrow)
            copy.shape = x.shape.without_layout()
            return self._altered(x, built.insert(copy), narrow, built)
        wide = [casts.to(wider(y.shape, self.floor), new, x.location) for y, new in zip(x.operands, operands)]
        op, attrs = wider_op(x, self.floor)
        return self._altered(x, emit(built, op, wide, attrs, x.location), wide, built)

    def _is_wide(self, x: Instruction, operands: Sequence[Instruction]) -> bool:
        if x in self.roles.rounding or x in self.roles.fixed:
            return x in self.kept
        return any(_types(y.shape) != _types(new.shape) for y, new in zip(x.operands, operands))

    def _altered(
        self, x: Instruction, value: Instruction, operands: list[Instruction], built: Computation
    ) -> Instruction:
        for alter in self.altered.get(x, ()):
            with Trace(built, location=x.location).active() as trace:
                value = trace.lift(alter(trace.wrap(value), list(map(trace.wrap, operands))))
        return value

    def _loop(self, x: Instruction, start: Instruction, built: Computation, casts: _Casts) -> Instruction:
        """The state is as wide as the start or any trip makes it."""
        state = start.shape.without_layout()
        while True:
            body = self.computation(x.attrs["body"], [state])
            if (joined := _widest(state, body.root.shape)) == state:
                break
            state = joined
        regions = {"body": giving(body, state), "condition": self.computation(x.attrs["condition"], [state])}
        start = casts.to(state, start, x.location)
        if x not in self.trip_limits:
            return emit(built, ops.while_, [start], regions, x.location)
        limit = np.int32(self.trip_limits[x])
        with Trace(built, location=x.location).active() as trace:
            trips, end = at_most(limit, trace.wrap(start), **regions)
            return trace.lift(_spoiled(ops.compare(trips, limit, direction="EQ"), end))

    def _branches(self, x: Instruction, operands: list[Instruction], built: Computation) -> Instruction:
        branches = [self.computation(branch, [y.shape.without_layout()]) for branch, y in zip(x.regions, operands[1:])]
        result = _widest(*(branch.root.shape for branch in branches))
        attrs = {"branch_computations": tuple(giving(branch, result) for branch in branches)}
        return emit(built, ops.conditional, operands, attrs, x.location)


def is_print(x: Instruction) -> bool:
    """An op that is there for its effect alone, such as `jax.debug.print`."""
    has_no_value = not x.shape.leaves() or x.op.target == PYTHON_CALLBACK
    return x.op.stateful and not x.uses and not x.is_root and has_no_value


def giving(computation: Computation, result: Shape) -> Computation:
    """Convert a new computation's result to these types."""
    computation.root = _Casts(computation).to(result, computation.root, computation.root.location)
    return computation


def at_most(limit: Value, start: Value, condition: Computation, body: Computation) -> list[Value]:
    """Trace a loop that also stops after so many trips. Gives its trips and its last state."""

    def goes_on(trips: Value, state: Value) -> Value:
        return ops.and_(ops.compare(trips, limit, direction="LT"), control_flow.inline(condition, [state]))

    def step(trips: Value, state: Value) -> list[Value]:
        return [ops.add(trips, np.int32(1)), control_flow.inline(body, [state])]

    return control_flow.while_loop(goes_on, step, [np.int32(0), start])


def filled(like: Value, number: float) -> Value:
    return ops.broadcast(convert(number, like.dtype), dims=like.shape, dimensions=())


def _spoiled(when: Value, value: Value) -> Value:
    if type_of(value).is_tuple:
        return ops.tuple_(*(_spoiled(when, part) for part in unpack(value)))
    if not is_inexact(value.dtype):
        return value
    return ops.select(ops.broadcast(when, dims=value.shape, dimensions=()), filled(value, np.nan), value)


def _types(shape: Shape) -> list[DType]:
    return [leaf.dtype for leaf in shape.leaves()]


def _widest(*shapes: Shape) -> Shape:
    alternatives = zip(*(shape.leaves() for shape in shapes))
    widest = (max(leaves, key=lambda leaf: leaf.dtype.itemsize) for leaves in alternatives)
    return with_leaves(shapes[0], widest).without_layout()


class _Casts:
    """The conversions in one computation. Each is made once."""

    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._made: dict[tuple[Instruction, DType], Instruction] = {}

    def to(self, shape: Shape, value: Instruction, location: Location) -> Instruction:
        if _types(shape) == _types(value.shape):
            return value
        if shape.is_tuple:
            parts = [self.to(part, self._element(value, at), location) for at, part in enumerate(shape.elements)]
            return emit(self._computation, ops.tuple_, parts, {}, location)
        if (value, shape.dtype) not in self._made:
            self._made[value, shape.dtype] = self._converted(value, shape.dtype, location)
        return self._made[value, shape.dtype]

    def _converted(self, value: Instruction, dtype: DType, location: Location) -> Instruction:
        if value.op is ops.broadcast:  # its operand is smaller
            small = self.to(value.operands[0].shape.with_dtype(dtype), value.operands[0], location)
            return emit(self._computation, ops.broadcast, [small], value.attrs, location)
        return emit(self._computation, ops.convert, [value], {"dtype": dtype}, location)

    def _element(self, whole: Instruction, index: int) -> Instruction:
        if whole.op is ops.tuple_:
            return whole.operands[index]
        return emit(self._computation, ops.get_tuple_element, [whole], {"index": index}, whole.location)
