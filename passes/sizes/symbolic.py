"""Expand a program once for all sizes, by giving each unknown size of its parameters a variable.

A `?` does not say which others it equals. So each starts as its own variable, and whenever an op refuses its operands,
the last two sizes that were found to differ are made equal and the expansion starts again. For `x[1:] + y` that turns
the sizes (n, m) into (n, n - 1).
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in, walk
from ...ir.program.program import Program
from ...ir.support.errors import Error, Unsupported
from ...ir.types.shape import Shape
from ...ir.types.sizes import (
    MAX_SIZE,
    Assumptions,
    Division,
    Size,
    SizeVariable,
    affine_form,
    evaluated,
    example_of,
    variables_in,
)
from ...ir.types.tuples import with_leaves
from ..cleanup.infer import expand, specialized
from ..cleanup.inline import inline

ParameterAxis = tuple[int, int]  # a parameter leaf, and one of its axes


class SizeSource(NamedTuple):
    """Where a call has a variable: this axis has the size `factor * variable + offset`."""

    axis: ParameterAxis
    factor: int = 1
    offset: int = 0


class Symbolic(NamedTuple):
    program: Program  # expanded, with symbolic sizes in its shapes and attributes
    sizes: Mapping[ParameterAxis, Any]  # of each unknown axis
    sources: Mapping[SizeVariable, SizeSource]
    computed: Mapping[Instruction, SizeVariable]  # the sizes that are values of the program
    guards: Sequence[Size]

    def solve(self, dims: Sequence[Sequence[int]]) -> dict[SizeVariable, int] | None:
        """The variables, if the program holds for parameter leaves of these sizes."""
        values = {
            x: (dims[leaf][axis] - offset) // factor for x, ((leaf, axis), factor, offset) in self.sources.items()
        }
        holds = (
            all(x.low <= value <= x.high for x, value in values.items())
            and all(evaluated(size, values) == dims[leaf][axis] for (leaf, axis), size in self.sizes.items())
            and all(evaluated(guard, values) >= 0 for guard in self.guards)
        )
        return values if holds else None


def has_varying_sizes(program: Program) -> bool:
    is_resized = any(x.op in (ops.set_dimension_size, ops.dynamic_reshape) for x in walk(program.entry))
    return is_resized or not all(x.shape.is_static for x in program.entry.parameters)


def with_symbolic_sizes(program: Program, dims: Sequence[Sequence[int]] | None = None) -> Symbolic:
    """The program for sizes that are like `dims`, those of one call's leaves; by default, for sizes near the bounds.

    For a call, every size is taken to be 1 or more, which spares many guards.
    """
    _require_rules(program)
    assumptions = Assumptions()
    sources = {}
    for number, leaf in enumerate(leaves_in(program.entry.parameters)):
        for axis in (axis for axis, size in enumerate(leaf.dims) if size is None):
            bound = leaf.bounds[axis]
            high = MAX_SIZE if bound is None else min(bound, MAX_SIZE)
            example = high if dims is None else dims[number][axis]
            sources[SizeVariable(f"n{len(sources)}", int(dims is not None), high, example, assumptions)] = SizeSource(
                (number, axis)
            )
    sizes = {source.axis: Size.of(variable) for variable, source in sources.items()}
    while True:
        try:
            return _expanded(program, sizes, sources, assumptions)
        except Error as error:
            differences = () if isinstance(error, Unsupported) else reversed(assumptions.differences)
            solution = next((x for size in differences for x in _solutions(size, dims is not None)), None)
            if solution is None:
                raise
        assumptions = Assumptions()
        sizes, sources = _substituted(sizes, sources, solution, assumptions)


def _require_rules(program: Program) -> None:
    for x in program.entry.parameters:
        if any(leaf.dims is None for leaf in x.shape.leaves()):
            raise Unsupported("an argument has an unknown rank", x.location)
    for x in walk(program.entry):
        if not x.op.builtin and not all(y.shape.is_static for y in (x, *x.operands)):
            raise Unsupported(f"the op {x.op.name} needs known sizes", x.location)


def _expanded(
    original: Program,
    sizes: Mapping[ParameterAxis, Any],
    sources: Mapping[SizeVariable, SizeSource],
    assumptions: Assumptions,
) -> Symbolic:
    parameters = Shape.tuple_of(original.parameter_shapes)
    leaves = (
        leaf.with_dims(sizes.get((number, axis), size) for axis, size in enumerate(leaf.dims))
        for number, leaf in enumerate(parameters.leaves())
    )
    program = specialized(original, with_leaves(parameters, leaves).elements)
    computed: dict[Instruction, SizeVariable] = {}

    def name_size(value: Instruction, bound: int) -> Size:
        if value.parent is not program.entry or bound < 0:
            raise Unsupported("a size that depends on a value has no bound, or is set inside a loop or a branch")
        return Size.of(
            computed.setdefault(value, SizeVariable(f"computed{len(computed)}", 0, bound, None, assumptions))
        )

    inline(program)
    expand(program, name_size)
    return Symbolic(program, sizes, sources, computed, list(assumptions.guards))


class _Solution(NamedTuple):
    """`variable` is `size`. With a `factor`, it is `factor * other + size`, for a new variable."""

    variable: SizeVariable
    size: Any
    factor: int = 0


def _solutions(difference: Size, has_examples: bool) -> Iterator[_Solution]:
    """The ways to make it 0. Without examples, a test for a size of 0 or 1 is taken for a test of a special case."""
    example = example_of(difference)
    form = affine_form(difference)
    is_special_case = form is not None and abs(form[2]) <= 1
    if example is None or (example != 0 if has_examples else is_special_case):
        return
    for variable in sorted(set(variables_in(difference)), key=lambda x: (x.high, len(x.name), x.name), reverse=True):
        count = difference.terms.get((variable,), 0)
        rest = difference - count * Size.of(variable)
        divides = abs(count) == 1 or (count != 0 and isinstance(rest, int) and rest % count == 0)
        if divides and variable not in variables_in(rest):
            yield _Solution(variable, -rest // count)
    if len(difference.terms) == 2:  # as in n*m == k*l, where the arrays most likely have one shape
        for a, b in zip(*(sorted(set(x) - set(y), key=str) for x, y in itertools.permutations(difference.terms))):
            if isinstance(a, SizeVariable) and isinstance(b, SizeVariable) and a.example == b.example:
                yield _Solution(max(a, b, key=str), Size.of(min(a, b, key=str)))
    for factor in itertools.chain.from_iterable(difference.terms):
        if isinstance(factor, Division) and type(factor.divisor) is int and (form := affine_form(factor.dividend)):
            variable, _, offset = form
            yield _Solution(
                variable, (variable.example or 0 if has_examples else -offset) % factor.divisor, factor.divisor
            )


def _substituted(
    sizes: Mapping[ParameterAxis, Any],
    sources: Mapping[SizeVariable, SizeSource],
    solution: _Solution,
    assumptions: Assumptions,
) -> tuple[dict[ParameterAxis, Any], dict[SizeVariable, SizeSource]]:
    """All variables are new, or a cache of shape rules would answer without leaving its guards."""
    solved, rest, factor = solution
    renewed = {x: dataclasses.replace(x, assumptions=assumptions) for x in sources if factor or x is not solved}
    sources = dict(sources)
    if factor:
        low, high, example = ((n - rest) // factor for n in (solved.low + factor - 1, solved.high, solved.example))
        renewed[solved] = SizeVariable(solved.name, low, high, example, assumptions)
        axis, scale, offset = sources[solved]
        sources[solved] = SizeSource(axis, scale * factor, offset + scale * rest)
    values: dict[SizeVariable, Any] = {old: Size.of(new) for old, new in renewed.items()}
    values[solved] = factor * values[solved] + rest if factor else evaluated(rest, values)
    sizes = {axis: evaluated(size, values) for axis, size in sizes.items()}
    found = {renewed[x]: sources[x] for x in renewed}
    return sizes, dict(sorted(found.items(), key=lambda pair: _first_use(pair[0], sizes)))


def _first_use(variable: SizeVariable, sizes: Mapping[ParameterAxis, Any]) -> ParameterAxis:
    return min(axis for axis, size in sizes.items() if variable in variables_in(size))
