"""A program whose sizes vary, as a report counts it: at its bounds."""

from __future__ import annotations

import contextlib

from ....ir.core.graph import walk
from ....ir.program.program import Program
from ....ir.support.errors import Error, Unsupported, printable
from ....ir.types.bounds import at_bounds
from ....ir.types.shape import Shape
from ....ir.types.sizes import MAX_SIZE, evaluated
from ....ir.types.tuples import with_leaves
from ....passes.cleanup.infer import infer_shapes, specialized
from ....passes.sizes import has_varying_sizes, pad_to_capacity, with_symbolic_sizes

_EXAMPLE_SIZE = 64  # for a size that has no bound


def at_its_bounds(program: Program) -> Program:
    """Sizes with no bound stay unknown. So do all, if the bounds are not sizes that the program takes together."""
    if not has_varying_sizes(program):
        return program
    parameters = Shape.tuple_of(program.parameter_shapes)
    leaves = list(at_bounds(parameters).leaves())
    with contextlib.suppress(Error):
        symbolic = with_symbolic_sizes(program)
        if all(x.high < MAX_SIZE for x in symbolic.sources):
            if symbolic.computed:
                return pad_to_capacity(symbolic, {}).program
            for (leaf, axis), size in symbolic.sizes.items():
                dims = list(leaves[leaf].dims)
                dims[axis] = evaluated(size, {x: x.high for x in symbolic.sources})
                leaves[leaf] = leaves[leaf].with_dims(dims)
    with contextlib.suppress(Error):
        largest = specialized(program, with_leaves(parameters, leaves).elements)
        infer_shapes(largest)
        return largest
    return program


def written_at_bounds(dump: Program) -> Program:
    """XLA gives each array of a dump the room for its bounds."""
    if all(x.shape.is_static for x in walk(dump.entry)):
        return dump
    dump = dump.clone()
    for x in walk(dump.entry):
        x.shape = at_bounds(x.shape)
    return dump


def remarks_on_sizes(program: Program) -> list[str]:
    if not has_varying_sizes(program):
        return []
    try:
        symbolic = with_symbolic_sizes(program)
        pad_to_capacity(symbolic, {x: min(x.high, _EXAMPLE_SIZE) for x in symbolic.sources if x.high == MAX_SIZE})
    except Unsupported as error:
        where = f", at {error.location}" if error.location.file else ""
        return [printable(f"The module is specialized and compiled again for each size, since {error.cause}{where}.")]
    except Error:
        return []
    return ["The module compiles a few times for all its sizes. Unless they were given, arrays count at their bounds."]
