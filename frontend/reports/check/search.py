"""Looking for arguments on which two programs differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction, leaves_in, walk
from ....ir.core.interpreter import OverBudget
from ....ir.core.registry import apply
from ....ir.program.program import Program
from ....ir.support.errors import BadValue
from ....ir.types.dtypes import BITS, KIND
from ....ir.types.layout import ceil_div
from ....ir.types.shape import Shape
from ....ir.types.tuples import nest
from .inputs import SMALL_BITS, Inputs, Leaves
from .running import CallArguments, results_of
from .sides import Inconclusive, Sides

# In the unit of `expected_work`, of which the interpreter does some 10**8 in a second.
_WORK_ON_ROUNDS = 1 << 21  # on one input of each; the first round runs whatever it costs
_WORK_ON_LEAVES = 1 << 28
_WORK_ON_TABLE = 1 << 23
_WORK_ON_EVERY_VALUE = 1 << 28
_MOST_ROUNDS = 16
_FEWEST_LEAVES = 8
_FIRST_SKIPS = 4  # an endless loop takes long to give up on, so after a few, each must be earned by a run that ends
_MOST_SKIPS = 12
_CARRIERS = (ops.parameter, ops.tuple_, ops.get_tuple_element, ops.fusion, ops.call, ops.copy)


class SearchResult(NamedTuple):
    arguments: CallArguments | None  # on which the sides differ
    tried: int = 0  # sets of arguments that the module ran on
    skipped: int = 0  # and those on which it did not finish, or failed
    rows: int = 0  # combinations of single values, if the programs are elementwise


def search(sides: Sides, given: CallArguments | None, seed: int) -> SearchResult:
    parameters = Shape.tuple_of(sides.written.parameter_shapes)
    if given is not None:
        if sides.mismatch(given, is_patient=True):
            return SearchResult(given, 1)
        if not parameters.leaves() or any(leaf.dtype.hasobject for leaf in parameters.leaves()):
            return SearchResult(None, 1)
    made_up, rows = _made_up(sides, Inputs(sides.written, seed))
    tried = int(given is not None)
    skipped: list[BaseException | None] = []
    for leaves in made_up:
        arguments = nest(parameters, iter(leaves))
        try:
            if sides.mismatch(arguments):
                return SearchResult(arguments, tried + 1, len(skipped))
            tried += 1
        except Inconclusive as error:
            skipped.append(error.__cause__)
            if len(skipped) > min(tried + _FIRST_SKIPS, _MOST_SKIPS):
                break
    if tried:
        return SearchResult(None, tried, len(skipped), rows)
    if isinstance(skipped[0], OverBudget) or skipped[0] is None:
        raise BadValue("the module's loops run too long on every input that check made up: pass the arguments")
    raise skipped[0]


def _made_up(sides: Sides, inputs: Inputs) -> tuple[Iterator[Leaves], int]:
    """As many inputs as the programs' sizes allow, and how many rows of single values those stand for."""
    rounds = min(max(_WORK_ON_ROUNDS // sides.work, 1), _MOST_ROUNDS)
    everyday = itertools.chain(
        inputs.one_round(),
        itertools.islice(inputs.one_leaf_at_a_time(), max(_WORK_ON_LEAVES // sides.work, _FEWEST_LEAVES)),
        *(inputs.one_round() for _ in range(rounds - 1)),
    )
    table = inputs.table()
    if _is_elementwise(sides.written) and _is_elementwise(sides.other):
        table = [np.concatenate(parts) for parts in zip(table, inputs.random_table())]
        return itertools.chain(everyday, _differing_rows(sides, table)), len(table[0])
    runs = _runs_on_table(leaves_in(sides.written.entry.parameters), sides.work)
    return itertools.chain(everyday, itertools.islice(inputs.packed(table), runs)), 0


def _runs_on_table(leaves: Sequence[Shape], work: int) -> int:
    """Small types get enough for all their combinations. Among wider ones, they get enough for each value."""
    counts = [
        2 if KIND[leaf.dtype] == "b" else 1 << BITS[leaf.dtype] for leaf in leaves if BITS[leaf.dtype] <= SMALL_BITS
    ]
    affordable = _WORK_ON_EVERY_VALUE // work
    step = min((leaf.size for leaf in leaves if leaf.size), default=1)
    wanted = affordable if len(counts) == len(leaves) else ceil_div(max(counts, default=0), step)
    return max(min(wanted, affordable), _WORK_ON_TABLE // work, 1)


def _is_elementwise(program: Program) -> bool:
    """Whether each element of a result depends only on the arguments' elements in the same place."""
    if any(KIND[leaf.dtype] == "o" or not leaf.size for leaf in leaves_in(walk(program.entry))):
        return False
    return all((x.op.elementwise and x.op.builtin) or x.op in _CARRIERS or _is_splat(x) for x in walk(program.entry))


def _is_splat(x: Instruction) -> bool:
    source = x.operands[0] if x.op is ops.broadcast else x
    return x.op in (ops.constant, ops.broadcast) and source.shape.dims == ()


def _differing_rows(sides: Sides, table: Leaves) -> Iterator[Leaves]:
    """Elementwise programs run on a whole table at once, whatever their own sizes. A row then fills the arguments."""
    count = len(table[0])
    parameters = Shape.tuple_of(sides.written.parameter_shapes)
    columns = nest(parameters, iter(table))
    wrong = np.zeros(count, bool)
    for x, y in zip(*(results_of(side, columns, _on_columns) for side in (sides.other, sides.written))):
        wrong |= sides.tolerance.exceeded(np.broadcast_to(x, count), np.broadcast_to(y, count))
    for row in np.flatnonzero(wrong)[:_MOST_ROUNDS]:
        yield [np.full(leaf.dims, column[row], leaf.dtype) for leaf, column in zip(parameters.leaves(), table)]


def _on_columns(x: Instruction, operands: Sequence[Any]) -> Any:
    return operands[0] if x.op in (ops.broadcast, ops.copy) else apply(x.op, operands, x.attrs)
