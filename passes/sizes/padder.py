"""Rebuild a program of symbolic sizes with static ones.

Each array gets room for the most that its sizes can be while the variables stay within their capacities. Its elements
lie at the start of each axis, and the rest is padding, which may hold anything. Each size is one more s32
parameter. Most ops then run as they are. The others have a rule, which masks the padding or moves the elements:

    sum(x)  ->  sum(select(iota < n, x, 0))

The back ends find the masks by that exact form, and need not compute what they hide.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, leaves_in
from ...ir.core.registry import DEFAULT, Op
from ...ir.expansions.building import as_type, full, positions, spread
from ...ir.ops import deferred
from ...ir.program import control_flow
from ...ir.program.program import LeafSizes, Program
from ...ir.program.trace import Trace, Tracer, Value, current_trace, unpack_all
from ...ir.support.errors import Error, Unsupported, blame
from ...ir.types.bounds import is_symbolic
from ...ir.types.dtypes import PRED, S32
from ...ir.types.shape import Ints, Shape, array_shape
from ...ir.types.sizes import (
    MAX_SIZE,
    Capacities,
    Size,
    SizeArithmetic,
    SizeVariable,
    evaluated,
    limits_of,
    variables_in,
)
from ...ir.types.tuples import leaves_of, nest
from .symbolic import Symbolic

PaddingRule = Callable[..., Any]  # from the padder, an instruction and its padded operands, to its padded value
_RULES: dict[Op, PaddingRule] = {}
_POSITION_BY_POSITION = (ops.bitcast_convert, ops.copy, ops.layout_constraint, ops.map_, ops.opt_barrier, ops.transpose)


class Padded(NamedTuple):
    """The program takes the leaves, the `sizes` and a flag (see `Program.dense_sizes`).

    It gives the leaves, and then the sizes that it computed.
    """

    program: Program
    symbolic: Symbolic
    capacities: Capacities
    sizes: Sequence[Size]  # the variables, and then each size that is no multiple of one of them


def rule(*for_ops: Op) -> Callable[[PaddingRule], PaddingRule]:
    def register(function: PaddingRule) -> PaddingRule:
        _RULES.update(dict.fromkeys(for_ops, function))
        return function

    return register


def pad_to_capacity(symbolic: Symbolic, capacities: Capacities) -> Padded:
    """Raises `Unsupported` for an op that has no rule."""
    original = symbolic.program
    padder = Padder(capacities, symbolic)
    shapes = Shape.tuple_of(original.parameter_shapes)
    with Trace(location=original.entry.root.location).active() as trace:
        leaves = [trace.parameter(padder.shape(leaf)) for leaf in shapes.leaves()]
        padder.take_sizes_as_parameters(trace)
        results = leaves_of(padder.copy(original.entry, nest(shapes, iter(leaves))))
        symbolic_leaves = leaves_in([*original.entry.parameters, original.entry.root])
        forms = [tuple(map(padder.in_one_parameter, leaf.dims)) for leaf in symbolic_leaves]
        trace.parameter(array_shape(S32))
        entry = trace.finish((*results, *map(padder.computed.get, symbolic.computed)))
    program = Program(entry, original.name, original.registry)
    program.result_pins = original.result_pins + (None,) * len(symbolic.computed)
    program.argument_names = original.argument_names
    program.narrowed = original.narrowed
    numbers = {size: number for number, size in enumerate(padder.parameters, len(leaves))}
    program.size_parameters = frozenset(numbers.values())
    sizes = [tuple([form and (numbers[form[0]], *form[1:]) for form in leaf]) for leaf in forms]
    program.result_sizes = (*sizes[len(leaves) :], *[()] * len(symbolic.computed))
    dense = [own if _has_all_sizes(leaf, own) else () for leaf, own in zip(symbolic_leaves, sizes)]
    program.dense_sizes = (*dense[: len(leaves)], *[()] * (len(numbers) + 1), *dense[len(leaves) :])
    return Padded(program, symbolic, capacities, list(numbers))


def _has_all_sizes(leaf: Shape, forms: LeafSizes) -> bool:
    return is_symbolic(leaf) and all(form or not isinstance(size, Size) for size, form in zip(leaf.dims, forms))


def varying_axes(x: Instruction, among: Iterable[int] | None = None) -> list[int]:
    dims = x.shape.leaves()[0].dims
    return [axis for axis in (range(len(dims)) if among is None else among) if isinstance(dims[axis], Size)]


def _varies(x: Instruction) -> bool:
    numbers = (number for value in x.attrs.values() if type(value) is tuple for number in value)
    return any(is_symbolic(y.shape) for y in (x, *x.operands)) or Size in map(type, numbers)


def again(x: Instruction, *operands: Value, **attrs: Any) -> Any:
    """The same op on other operands, with these attributes changed."""
    return unpack_all(x.op(*operands, **{**x.clone(()).attrs, **attrs}))


class Padder:
    def __init__(self, capacities: Capacities, symbolic: Symbolic) -> None:
        self.capacities = capacities
        self.variables: dict[SizeVariable, Value] = {}
        self.values: dict[Instruction, Any] = {}  # the padded form of each that has been copied
        self.computed: dict[Instruction, Value] = {}
        self.parameters: dict[Size, Value] = {}
        self._symbolic = symbolic
        self._entry: Trace | None = None  # if it takes sizes as parameters

    def take_sizes_as_parameters(self, entry: Trace) -> None:
        """A loop can stop only at a multiple of a parameter. So the caller works out `n*m` and `(n + 1) // 2` too."""
        self._entry = entry
        for variable in self._symbolic.sources:
            self.variables[variable] = self.parameters[Size.of(variable)] = entry.parameter(array_shape(S32))

    def in_one_parameter(self, size: Any) -> tuple[Size, int, int] | None:
        """What that parameter holds, which is never negative, and the factor and the offset that make it this size."""
        if not isinstance(size, Size) or self._entry is None or set(variables_in(size)) - self._symbolic.sources.keys():
            return None
        offset = size.terms.get((), 0)
        factor = math.gcd(*(size - offset).terms.values())
        held = (size - offset) // factor
        low, high = limits_of(held, self.capacities)
        if low < 0 or high > MAX_SIZE:
            return None
        if held not in self.parameters:
            self.parameters[held] = self._entry.parameter(array_shape(S32))
        return held, factor, offset

    def capacity(self, size: Any) -> int:
        if not isinstance(size, Size):
            return size
        most = limits_of(size, self.capacities)[1]
        if most > MAX_SIZE:
            raise Unsupported(f"a size that varies may reach {most:,}, which is no s32")
        return max(most, 1)

    def dims(self, sizes: Iterable[Any]) -> Ints:
        return tuple(map(self.capacity, sizes))

    def shape(self, leaf: Shape) -> Shape:
        return leaf.with_dims(self.dims(leaf.dims)).with_layout(leaf.layout)

    def value(self, size: Any) -> Value:
        """A size as an s32 scalar."""
        if form := self.in_one_parameter(size):
            held, factor, offset = form
            scaled = _TracedSize(self.parameters[held]) * factor if factor > 1 else _TracedSize(self.parameters[held])
            return (scaled + offset if offset else scaled).value
        found = evaluated(size, {x: _TracedSize(value) for x, value in self.variables.items()})
        return found.value if isinstance(found, _TracedSize) else full(found, S32)

    def copy(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        """Record the padded form of a computation. Tuples are Python's."""
        trace = current_trace()
        assert trace is not None
        values = self.values
        values |= zip(computation.parameters, arguments)
        for x in computation:
            trace.location = x.location
            if x.op is not ops.parameter:
                try:
                    values[x] = self._padded(x, [values[operand] for operand in x.operands])
                except Error as error:
                    if x.op not in (ops.while_, ops.conditional):  # or else an op inside has placed it
                        blame(error, x.location)
                    raise
            if variable := self._symbolic.computed.get(x):
                self.computed[x] = values[x]  # which the caller checks
                self.variables[variable] = ops.clamp(full(0, S32), values[x], full(variable.high, S32))
        return values[computation.root]

    def _padded(self, x: Instruction, operands: list[Any]) -> Any:
        if x.op is deferred.jax_call:
            raise Unsupported(f"{x.attrs['function']} has no rule for sizes that vary")
        if not x.shape.is_static:
            raise Unsupported(f"only a run can tell the sizes of this {x.op.name}")
        if x.op in _STRUCTURE:
            return _STRUCTURE[x.op](self, x, *operands)
        if x.op.elementwise or x.op in _POSITION_BY_POSITION or not _varies(x):
            return again(x, *operands)
        if x.op not in _RULES:
            raise Unsupported(f"{x.op.name} has no rule for sizes that vary")
        results = zip(leaves_of(_RULES[x.op](self, x, *operands)), x.shape.leaves(), strict=True)
        return nest(x.shape, (fitted(result, self.dims(leaf.dims)) for result, leaf in results))

    def masked(self, x: Value, sizes: Sequence[Any], axes: Iterable[int], filler: Any) -> Value:
        """`x` of these sizes, with `filler` in its padding on these axes. That is a number, a scalar or an array."""
        for axis in (axis for axis in axes if isinstance(sizes[axis], Size)):
            x = self.past(x, axis, sizes[axis], filler if isinstance(filler, Tracer) else full(filler, x.dtype))
        return x

    def trimmed(self, x: Value, sizes: Sequence[Any]) -> Value:
        """For an op that reads all of `x`. The mask changes no result, but spares computing the padding."""
        return self.masked(x, sizes, range(x.ndim), 0)

    def past(self, x: Value, axis: int, size: Any, filler: Value) -> Value:
        is_real = ops.compare(positions(x.shape, axis), spread(self.value(size), x.shape), direction="LT")
        return ops.select(is_real, x, filler if filler.ndim else spread(filler, x.shape))


def fitted(x: Value, dims: Sequence[int]) -> Value:
    """`x` with more or less padding."""
    if x.shape == tuple(dims):
        return x
    none = (0,) * x.ndim
    if all(new <= old for new, old in zip(dims, x.shape)):
        return ops.slice_(x, starts=none, limits=tuple(dims), strides=(1,) * x.ndim)
    high = tuple(new - old for new, old in zip(dims, x.shape))
    return ops.pad(x, full(0, x.dtype), low=none, high=high, interior=none)


class _TracedSize(SizeArithmetic):
    def combined(self, name: str, a: Any, b: Any) -> Value:
        return DEFAULT[name](*(full(x, S32) if isinstance(x, int) else x for x in (a, b)))


def _while(padder: Padder, x: Instruction, state: Any) -> Any:
    """The regions close over the variables that they use, which makes each an element of the state."""

    def through(region: Computation, leaves: Sequence[Value]) -> list[Value]:
        return leaves_of(padder.copy(region, [nest(x.shape, iter(leaves))]))

    test, body = x.regions
    final = control_flow.while_loop(lambda *xs: through(test, xs)[0], lambda *xs: through(body, xs), leaves_of(state))
    return nest(x.shape, iter(final))


def _conditional(padder: Padder, x: Instruction, index: Value, *inputs: Any) -> Any:
    branches = [lambda pair=pair: leaves_of(padder.copy(pair[0], pair[1:])) for pair in zip(x.regions, inputs)]
    results = control_flow.switch(as_type(index, S32), branches[::-1] if index.dtype == PRED else branches, ())
    return nest(x.shape, iter(results))


_STRUCTURE: dict[Op, PaddingRule] = {
    ops.tuple_: lambda padder, x, *elements: elements,
    ops.get_tuple_element: lambda padder, x, whole: whole[x.attrs["index"]],
    ops.while_: _while,
    ops.conditional: _conditional,
    deferred.symbolic_size: lambda padder, x: padder.value(x.attrs["size"]),
}
