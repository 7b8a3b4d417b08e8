"""Building graphs by calling ops: tracers, traces, and regions that close over outer values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NoReturn

import numpy as np

from .. import ops
from ..core.graph import Computation, Instruction
from ..core.registry import Attrs, Op, handler
from ..support.errors import (
    BadType,
    BadValue,
    Error,
    Location,
    TooLarge,
    blame,
    traced_location,
    with_metadata,
)
from ..support.hooks import Hook
from ..support.stack import extra_frames
from ..types.shape import MAX_NESTING, Shape, shape_of
from ..values.arrays import as_array
from ..values.literal import Literal
from .constants import Constants
from .size_values import measured_sizes, size_from

Value = Any  # a tracer inside a trace, and a NumPy array outside

# They make objects of the subclasses of `Tracer` and `Node` that have the operators and the methods of arrays.
new_tracer = Hook()
new_node = Hook()

_FRAMES_PER_LEVEL = 32  # of ours, at most, between the body of one loop or branch and that of the next

# The (op_type, op_name, file, line) that the user asked for, on top of the line that we find.
asked_metadata: ContextVar[Mapping[str, Any] | None] = ContextVar("metadata", default=None)


class Tracer:
    """Stands for an array inside a trace."""

    __slots__ = ("_instruction", "_trace", "weak_type")

    def __init__(self, trace: Trace, instruction: Instruction, weak_type: bool = False) -> None:
        self._trace = trace
        self._instruction = instruction
        self.weak_type = weak_type

    @property
    def shape(self) -> Any:
        return self._instruction.shape.dims

    @property
    def dtype(self) -> np.dtype:
        return self._instruction.shape.dtype

    @property
    def ndim(self) -> Any:
        return self._instruction.shape.rank

    @property
    def size(self) -> Any:
        return self._instruction.shape.size

    def __repr__(self) -> str:
        return f"Traced<{self._instruction.shape}>"

    def __deepcopy__(self, memo: Any) -> Tracer:
        return self

    def __bool__(self) -> NoReturn:
        refuse_traced(self, "`if`, `while` or `bool()`", "use lax.cond, lax.while_loop or mnp.where")

    def __index__(self) -> int:
        """A size from `lax.dimension_size` is a number wherever the array's shape has it."""
        if is_size(self):
            return size_in(self, _known_size)
        refuse_traced(self, "a Python number", "list the argument in static_argnums, or keep it an array")

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __complex__(self) -> complex:
        return complex(self.__index__())

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        refuse_traced(
            self, "NumPy", "use minormajor.numpy inside a trace, and index a NumPy array as `mnp.asarray(x)[i]`"
        )


class VaryingSize(BadType):
    """A size that is unknown while tracing was asked for as a number."""


def _known_size(array: Tracer, axis: int) -> int:
    if (size := type_of(array).dim(axis)) is None:
        raise VaryingSize(f"a size of {array!r} is unknown while tracing, so only `mnp` and `lax` can take it as one")
    return size


def is_size(tracer: Tracer) -> bool:
    """Whether it is arithmetic on the sizes of arrays."""
    if tracer._instruction.shape.is_tuple or tracer.shape != () or tracer._trace.closed:
        return False
    return bool(measured_sizes(tracer._instruction, tracer._trace.all_captures()))


def size_in(tracer: Tracer, measure: Callable[[Tracer, int], Any]) -> Any:
    """The value of such a tracer, where `measure` gives the size of an array's axis."""

    def measured(x: Instruction) -> Any:
        trace = tracer._trace
        while trace.parent is not None and trace.computation is not x.parent:
            trace = trace.parent
        return measure(trace.wrap(x.operands[0]), x.attrs["dimension"])

    return size_from(tracer._instruction, tracer._trace.all_captures(), measured)


def _escaped(tracer: Tracer) -> Error:
    return BadValue(
        f"{tracer!r}, made at {tracer._instruction.location}, escaped its trace: "
        "return traced values from the function, and do not store them outside it"
    )


class Trace:
    """Records the ops that are called while it is active into one computation.

    It appends, or inserts `before` an instruction. With a `location`, all that it records comes from there.
    """

    def __init__(
        self,
        computation: Computation | None = None,
        *,
        parent: Trace | None = None,
        before: Instruction | None = None,
        location: Location | None = None,
        constants: Constants | None = None,
    ) -> None:
        self.computation = computation or Computation()
        self.parent = parent
        self.before = before
        self.closed = False
        self.location = location or (parent.location if parent else None)
        self.depth: int = parent.depth + 1 if parent else 0
        self.captures: dict[Instruction, Instruction] = {}  # the parent's value, and our parameter for it
        self.constants: Constants = parent.constants if parent else constants or Constants()
        if self.depth > MAX_NESTING:
            raise TooLarge(f"control flow nests past the limit of {MAX_NESTING}")

    @contextlib.contextmanager
    def active(self) -> Iterator[Trace]:
        token = handler.set(self)
        try:
            yield self
        finally:
            handler.reset(token)
            self.closed = True

    def __call__(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Tracer:
        location = self._here()
        inputs = [
            x._instruction if isinstance(x, Tracer) and x._trace is self else self.lift(x, location) for x in operands
        ]
        return new_tracer(self, emit(self.computation, op, inputs, attrs, location, self.before))

    def all_captures(self) -> Mapping[Instruction, Instruction]:
        """The outer value behind each parameter that stands for one, here and in the enclosing traces."""
        outer = self.parent.all_captures() if self.parent else {}
        return {**outer, **{parameter: value for value, parameter in self.captures.items()}}

    def _here(self) -> Location:
        return with_metadata(self.location or traced_location(), asked_metadata.get())

    def parameter(self, shape: Shape, weak_type: bool = False) -> Tracer:
        return new_tracer(self, add_parameter(self.computation, shape, self._here()), weak_type)

    def wrap(self, instruction: Instruction) -> Tracer:
        return new_tracer(self, instruction)

    def lift(self, value: Value, location: Location | None = None) -> Instruction:
        """The instruction that stands for `value` here: its own, a captured parameter, a tuple or a constant."""
        if isinstance(value, Tracer):
            if value._trace is self:
                return value._instruction
            if self.parent is None:
                raise _escaped(value)
            outer = self.parent.lift(value)
            if outer not in self.captures:
                self.captures[outer] = add_parameter(self.computation, outer.shape.without_layout(), outer.location)
            return self.captures[outer]
        if isinstance(value, Literal) and value.shape.is_tuple:
            value = value.elements
        if isinstance(value, tuple):
            return self(ops.tuple_, value, {})._instruction
        if isinstance(value, Node):
            if value._instruction.parent is not self.computation:
                if self.parent is None:
                    raise BadValue(f"{value!r} belongs to another graph")
                return self.lift(self.parent.wrap(self.parent.lift(value)))
            return value._instruction
        location = location or self._here()
        literal = value if isinstance(value, Literal) else self.constants.literal(value, location)
        constant = Instruction(ops.constant, (), {"value": literal}, literal.shape, location)
        return self.computation.insert(constant, self.before)

    def finish(self, result: Value) -> Computation:
        self.computation.root = self.lift(result)
        if self.parent is None:
            self.constants.finish()
        return self.computation


class Node:
    """An instruction as users see it: read-only. Inside a rewrite it is also a value for `mnp` and `lax`."""

    __slots__ = ("_instruction", "_nodes")

    def __init__(self, instruction: Instruction, nodes: Nodes) -> None:
        self._instruction = instruction
        self._nodes = nodes

    @property
    def name(self) -> str:
        """As in the module's text, less the `%`."""
        return self._nodes.name_of(self._instruction)

    @property
    def op(self) -> Op:
        return self._instruction.op

    @property
    def operands(self) -> tuple[Node, ...]:
        return tuple(self._nodes[operand] for operand in self._instruction.operands)

    @property
    def users(self) -> tuple[Node, ...]:
        """The nodes that read it, each once."""
        return tuple(self._nodes[user] for user in self._instruction.users if self._nodes.is_shown(user))

    def with_operands(self, *values: Value) -> Tracer:
        """The same op, attributes and bodies, on other operands."""
        trace = current_trace()
        if trace is None:
            raise BadValue("`with_operands` builds a node, so it works only inside a pass or a trace")
        if self.op is ops.parameter:
            raise BadValue("a parameter cannot be rebuilt")
        return trace(self.op, values, self._instruction.clone(()).attrs)

    @property
    def attrs(self) -> Attrs:
        """A computation among them shows as the tuple of its nodes."""
        return MappingProxyType({name: self._shown(value) for name, value in self._instruction.attrs.items()})

    def _shown(self, value: Any) -> Any:
        if isinstance(value, Computation):
            return tuple(self._nodes[instruction] for instruction in value)
        return tuple(map(self._shown, value)) if type(value) is tuple else value

    @property
    def shape(self) -> Shape:
        return self._instruction.shape

    dtype = Tracer.dtype
    ndim = Tracer.ndim

    @property
    def location(self) -> Location:
        return self._instruction.location

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{self.shape} {self.op.name} at {self.location}>"


class Nodes(dict[Instruction, Node]):
    """One node for each instruction, so that `is` tells whether two operands are one value."""

    def __init__(
        self,
        names_in: Callable[[Computation], dict[Instruction, str]],
        is_shown: Callable[[Instruction], bool] = lambda x: True,
    ) -> None:
        self.is_shown = is_shown  # among another node's users
        self._names_in = names_in
        self._names: dict[Instruction, str] = {}

    def __missing__(self, instruction: Instruction) -> Node:
        return self.setdefault(instruction, new_node(instruction, self))

    def name_all(self, computation: Computation) -> None:
        """Those that have a name keep it, however the computation has changed since."""
        taken = {name for x, name in self._names.items() if x.parent is computation}
        for x, name in self._names_in(computation).items():
            while name in taken:
                name += ".1"
            taken.add(self._names.setdefault(x, name))

    def name_of(self, instruction: Instruction) -> str:
        if instruction not in self._names and instruction.parent is not None:
            self.name_all(instruction.parent)
        return self._names.get(instruction, instruction.op.name)


def instruction_of(value: Tracer | Node) -> Instruction:
    return value._instruction


def trace_of(tracer: Tracer) -> Trace:
    return tracer._trace


def with_weak_type(tracer: Tracer, weak_type: bool) -> Tracer:
    return new_tracer(tracer._trace, tracer._instruction, weak_type)


def refuse_traced(tracer: Tracer, use: str, cure: str) -> NoReturn:
    """Say that this `use` needs a concrete value."""
    if tracer._trace.closed:
        raise _escaped(tracer)
    made = tracer._instruction.location
    raise BadType(f"{use} needs a concrete value, but {tracer!r} (made at {made}) is traced: {cure}")


def current_trace() -> Trace | None:
    active = handler.get()
    return active if isinstance(active, Trace) else None


def type_of(value: Value) -> Shape:
    """The shape of a tracer, a node, an array or a tuple of them, with no layout."""
    if isinstance(value, Tracer | Node):
        return value._instruction.shape.without_layout()
    return Shape.tuple_of(map(type_of, value)) if isinstance(value, tuple) else shape_of(as_array(value))


def unpack(value: Value) -> list[Value]:
    """The elements of a tuple, traced or not. Any other value is a list of one."""
    if isinstance(value, tuple):
        return list(value)
    shape = type_of(value)
    return [ops.get_tuple_element(value, index=i) for i in range(len(shape.elements))] if shape.is_tuple else [value]


def unpack_all(value: Value) -> Value:
    """A traced tuple as Python's, at every depth."""
    return tuple(map(unpack_all, unpack(value))) if type_of(value).is_tuple else value


def emit(
    computation: Computation,
    op: Op,
    operands: Sequence[Instruction],
    attrs: Attrs,
    location: Location,
    before: Instruction | None = None,
) -> Instruction:
    """Check one use of an op and insert it."""
    try:
        attrs, shape = op.infer(tuple([operand.shape for operand in operands]), attrs)
    except Error as error:
        blame(error, location)
        raise
    return computation.insert(Instruction(op, operands, attrs, shape, location), before)


def emit_before(anchor: Instruction, op: Op, *operands: Instruction, **attrs: Any) -> Instruction:
    """What a pass builds with: the new instruction takes the place and the source line of `anchor`."""
    assert anchor.parent is not None
    return emit(anchor.parent, op, operands, attrs, anchor.location, anchor)


def trace_before(anchor: Instruction) -> contextlib.AbstractContextManager[Trace]:
    """The same, for building with calls of ops, `mnp` or `lax`."""
    return Trace(anchor.parent, before=anchor, location=anchor.location).active()


def add_parameter(computation: Computation, shape: Shape, location: Location) -> Instruction:
    parameters = computation.parameters
    parameter = Instruction(ops.parameter, (), {"number": len(parameters)}, shape, location)
    computation.insert(parameter, parameters[-1].next if parameters else next(iter(computation), None))
    parameters.append(parameter)
    return parameter


def trace_closure(function: Callable[..., Value], shapes: Sequence[Shape]) -> tuple[Computation, list[Value]]:
    """Trace `function` on parameters of these shapes. Each outer value that it uses is one more parameter."""
    parent = current_trace()
    with extra_frames(_FRAMES_PER_LEVEL), Trace(parent=parent).active() as trace:
        computation = trace.finish(function(*map(trace.parameter, shapes)))
    return computation, [parent.wrap(outer) for outer in trace.captures] if parent else []


def trace_region(function: Callable[..., Value], shapes: Sequence[Shape]) -> Computation:
    """Trace the body of a reduction, a comparator or the like. HLO lets it use constants from outside, and no more."""
    computation, captured = trace_closure(function, shapes)
    for parameter, value in zip(computation.parameters[len(shapes) :], captured):
        source = value._instruction
        if source.op is not ops.constant:
            raise BadValue(f"a reduction's or a sort's function cannot use {value!r} from outside it")
        parameter.replace_with(computation.insert(source.clone(()), parameter))
        parameter.erase()
    del computation.parameters[len(shapes) :]
    return computation
