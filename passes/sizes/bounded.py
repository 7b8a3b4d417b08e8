"""A program that pads its own arguments and cuts its own results, for those who take XLA's bounded shapes."""

from __future__ import annotations

from typing import Any

from ...ir import ops
from ...ir.core.registry import Op
from ...ir.expansions.building import full
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value, instruction_of, type_of
from ...ir.signatures.arguments import replaced
from ...ir.signatures.signature import Signature
from ...ir.support.errors import Unsupported
from ...ir.types.bounds import limits, with_bounds
from ...ir.types.dtypes import S32
from ...ir.types.shape import Shape
from ...ir.types.sizes import Size
from ...ir.types.tuples import leaves_of, nest
from .padder import Padder, fitted
from .symbolic import with_symbolic_sizes

# JAX's custom call of that name. It is in no registry, since it is only ever written as StableHLO.
shape_assertion = Op(
    "shape-assertion",
    Signature(["holds: bool"], [], ["message: string"]),
    lambda holds, *, message: Shape.tuple_of(()),
    builtin=True,
    stateful=True,
)


def padded_inside(program: Program) -> Program:
    """Its parameters and results are the leaves of the original's."""
    parameters = Shape.tuple_of(program.parameter_shapes)
    if any(leaf.dims is None or None in limits(leaf) for leaf in parameters.leaves()):
        raise Unsupported("StableHLO has none of mnp's ops on unknown sizes: give the sizes, or a bound on each")
    symbolic = with_symbolic_sizes(program)
    padder = Padder({}, symbolic)
    entry = symbolic.program.entry
    with Trace(location=entry.root.location).active() as trace:
        leaves = list(map(trace.parameter, parameters.leaves()))
        sizes = {(leaf, axis): ops.get_dimension_size(leaves[leaf], dimension=axis) for leaf, axis in symbolic.sizes}
        for variable, (axis, factor, offset) in symbolic.sources.items():
            value = ops.subtract(sizes[axis], full(offset, S32)) if offset else sizes[axis]
            padder.variables[variable] = ops.divide(value, full(factor, S32)) if factor > 1 else value
        for (leaf, axis), size in symbolic.sizes.items():
            if instruction_of(wanted := padder.value(size)) is not instruction_of(sizes[leaf, axis]):
                _check(sizes[leaf, axis], "EQ", wanted, f"axis {axis} of argument {leaf} must have the size {size}")
        for guard in symbolic.guards:
            _check(padder.value(guard), "GE", full(0, S32), f"the sizes are out of range: {guard} is negative")
        rooms = Shape.tuple_of(x.shape for x in entry.parameters).leaves()
        padded = (fitted(_at_bounds(x), padder.dims(room.dims)) for x, room in zip(leaves, rooms))
        results = leaves_of(padder.copy(entry, nest(parameters, padded)))
        cut = (_cut(padder, x, leaf.dims) for x, leaf in zip(results, entry.root.shape.leaves()))
        bounded = Program(trace.finish(tuple(cut)), program.name, program.registry)
    bounded.result_pins = program.result_pins
    return bounded


def _check(a: Value, direction: str, b: Value, message: str) -> None:
    shape_assertion(ops.compare(a, b, direction=direction), message=message)


def _at_bounds(x: Value) -> Value:
    """As in XLA, to set a size to its bound makes it static."""
    bounds = limits(type_of(x))
    for axis in (axis for axis, size in enumerate(x.shape) if size is None):
        x = ops.set_dimension_size(x, full(bounds[axis], S32), dimension=axis, bounds=bounds)
        shape = type_of(x)
        instruction_of(x).shape = with_bounds(shape.with_dims(replaced(shape.dims, axis, bounds[axis])), bounds)
    return x


def _cut(padder: Padder, x: Value, sizes: Any) -> Value:
    bounds = x.shape
    for axis in (axis for axis, size in enumerate(sizes) if isinstance(size, Size)):
        x = ops.set_dimension_size(x, padder.value(sizes[axis]), dimension=axis, bounds=bounds)
    return x
