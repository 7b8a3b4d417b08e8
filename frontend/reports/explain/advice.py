"""Each copy's cause in a user's words, and the changes to the program that would remove it."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from ....ir import ops
from ....ir.core.graph import CONTROL_FLOW, Instruction, leaves_in, walk
from ....ir.program.program import ArgumentName, Program
from ....ir.support.errors import NOWHERE, printable
from ....ir.types.layout import Layout
from ....ir.types.shape import Shape, order_of
from ....passes.layouts.clashes import Clash, Pressure
from ....passes.layouts.model import Boundary, Decision, FamilyUse
from ....passes.layouts.orders import with_order
from ...jit.entry_copies import layout_name
from ..rendering.progress import progress
from ..subjects.subject import Subject
from . import changes
from .changes import Change
from .findings import Copy, Demand, Fix, Hint, Padding
from .memory import LiveArray
from .padding import Tiler, kind_of, least_padded, padding_of, wasted
from .planned import Planned, edge_shapes
from .usage import Usage

_CHECKED_OPS = 50_000  # in all: each check plans the whole module again
_FEWEST_CHECKS = 2
_MOST_CHECKS = 64
_STREAMED_FROM = 1 << 20  # bytes: a smaller matrix stays in cache
_WORTH_DONATING = 1 << 20  # bytes saved at the peak, of which they must also be a tenth
_MOST_DONATED = 4  # arguments that one sentence can name


class Advisor:
    """Plans a program that is ready for its layouts, and tries what one change or another would save."""

    def __init__(self, subject: Subject, ready: Program) -> None:
        self._subject = subject
        self._ready = ready
        self.planned = Planned(ready.clone(), subject.names)
        self._tried: dict[Hashable, Fix | None] = {}
        size = len(walk(ready.entry, CONTROL_FLOW))
        self._checks = min(_MOST_CHECKS, max(_FEWEST_CHECKS, _CHECKED_OPS // size))
        self.gave_up = False  # on checking further fixes

    def copies(self) -> tuple[Copy, ...]:
        """Fusion clones copies, so each finds its clash by its line and its shapes."""
        clashes = defaultdict(list)
        for clash in reversed(self.planned.clashes):
            clashes[clash.copy.location, clash.copy.operands[0].shape, clash.copy.shape].append(clash)
        explained = []
        for copy in self.planned.copies:
            if alike := clashes[copy.location, copy.source, copy.shape]:
                demands, fixes = self._advise(alike.pop() if len(alike) > 1 else alike[0])
                copy = dataclasses.replace(copy, demands=demands, fixes=fixes)
            explained.append(copy)
        return tuple(explained)

    def buffer_copies(self) -> list[Copy]:
        explained = []
        for copy, leaf in self.planned.buffer_copies:
            fix = None if leaf is None else self._donation(self._subject.names[leaf].argument)
            explained.append(dataclasses.replace(copy, fixes=(fix,) if fix else ()))
        return explained

    def padding(self, tiler: Tiler) -> tuple[Padding, ...]:
        def fixes(array: LiveArray) -> tuple[Fix, ...]:
            best = least_padded(array.shape, tiler)
            fix = best and self._once(kind_of(array.shape), lambda: self._try_unpadding(array.shape, best))
            return (fix,) if fix else ()

        return padding_of(self.planned.memory.arrays, fixes)

    def hints(self) -> tuple[Hint, ...]:
        """There are none if following them would cost a copy."""
        hints = []
        pins = []
        number = 0
        for parameter in self.planned.assigned.entry.parameters:
            if dot := _dot_that_reads_across(parameter):
                layout = Layout(order_of(parameter.shape)[::-1])
                pins.append(self._pinned(("parameter", number), parameter.shape.with_layout(layout)))
                hints.append(Hint(parameter.shape.nbytes, number, layout, dot.location, pins[-1].action))
            number += len(parameter.shape.leaves())
        if not hints or self._with(changes.together(pins)).weight > self.planned.weight:
            return ()
        return tuple(sorted(hints, key=lambda hint: -hint.nbytes))

    def memory_fixes(self, usage: Usage) -> tuple[Fix, ...]:
        """Donate the state: each argument that comes back among the results, array for array."""
        state = _state_arguments(self._ready, self._subject.names)
        if usage.peak_bytes < _WORTH_DONATING or not 0 < len(state) <= _MOST_DONATED:
            return ()
        change = changes.donated(state, self._subject.names)
        trial = self._with(change)
        saves = usage.peak_bytes - trial.usage().peak_bytes
        is_worth_it = saves >= max(_WORTH_DONATING, usage.peak_bytes // 10) and trial.weight <= self.planned.weight
        return (self._made(change, trial, saves),) if is_worth_it else ()

    def _edge_name(self, side: str, number: int) -> str:
        if side == "parameter":
            return f"`{printable(self._subject.names[number].text)}`"
        return changes.result_name(number, self._ready)

    def _advise(self, clash: Clash) -> tuple[tuple[Demand, ...], tuple[Fix, ...]]:
        traced = clash.demands()
        source = clash.copy.operands[0]
        transpose = source if clash.askers[0].alias.axes else None
        demands = self._demand(traced[0], source.shape, transpose), self._demand(traced[1], clash.copy.shape, None)
        fixes = dict.fromkeys(filter(None, map(self._fix, traced)))
        return demands, tuple(sorted(fixes, key=lambda fix: -fix.saves_per_call))

    def _demand(self, found: Pressure, shape: Shape, transpose: Instruction | None) -> Demand:
        decision = found.access.decision
        op = self._op_name(decision)
        location = NOWHERE if decision.edge else decision.instruction.location
        if transpose:
            op = f"a transpose of {op}"
            location = transpose.location
        if found.shunned:
            price = "be read through strides, which is slower" if found.shunned == "strides" else "be padded more"
            array = f"{found.origin.shape.without_layout()} at {self._op_name(found.origin.decision)}"
            reason = f"in the other order {array} would {price}"
        else:
            reason = self._reason(found.origin) if found.refused else "the array meets a transpose of itself"
        origin = NOWHERE if found.origin.decision.edge else found.origin.decision.instruction.location
        return Demand(Layout(order_of(shape)), op, location, reason, origin)

    def _op_name(self, decision: Decision) -> str:
        if decision.edge:
            return self._edge_name(*decision.edge)
        names = {ops.while_: "the loop's state", ops.layout_constraint: "with_layout"}
        own = decision.instruction.opcode if decision.op is ops.opaque else decision.op.name
        return names.get(decision.op) or printable(own)

    def _reason(self, access: FamilyUse) -> str:
        decision = access.decision
        shape = with_order(access.shape.without_layout(), access.chosen)
        name = self._op_name(decision)
        layout = layout_name(shape)
        if decision.edge:
            return f"{name} is {'passed' if decision.edge[0] == 'parameter' else 'returned'} {layout}"
        if decision.op is ops.reshape:
            sizes = (list(x.shape.dims) for x in (decision.instruction.operands[0], decision.instruction))
            return "a reshape from {} to {} needs its axes in order".format(*sizes)
        if decision.op is ops.dot:
            return f"a dot needs {shape.without_layout()} as matrices that BLAS can take"
        if decision.op is ops.layout_constraint or decision.op is ops.bitcast:
            return f"{'a bitcast' if decision.op is ops.bitcast else name} pins {shape}"
        return f"{name} {'gives' if access is access.family.made else 'takes'} {shape.without_layout()} {layout}"

    def _once(self, key: Hashable, check: Callable[[], Fix | None]) -> Fix | None:
        if key not in self._tried:
            if len(self._tried) == self._checks:
                self.gave_up = True
                return None
            self._tried[key] = check()
        return self._tried[key]

    def _fix(self, found: Pressure) -> Fix | None:
        """Change the pin behind a demand, if it is the user's to change, and see what that saves."""
        decision = found.origin.decision
        if found.refused is None:
            return None
        if edge := decision.edge:
            shape = with_order(found.origin.shape, found.refused)
            return self._once((edge, found.refused), lambda: self._try_edge(edge, shape))
        if decision.op in (ops.layout_constraint, ops.infeed):
            change = changes.unpinned(decision.instruction)
            return self._once(decision.instruction, lambda: self._if_it_saves(change, self._with(change)))
        return None

    def _pinned(self, edge: Boundary, shape: Shape) -> Change:
        side, number = edge
        if side == "parameter":
            return changes.argument_pinned(number, self._subject.names[number], shape)
        return changes.result_pinned(number, self._edge_name(*edge), shape)

    def _try_edge(self, edge: Boundary, shape: Shape) -> Fix | None:
        change = self._pinned(edge, shape)
        trial = self._with(change)
        fix = self._if_it_saves(change, trial)
        if fix is None and (tied := _result_tied_to(edge, trial)):
            change = changes.together([change, self._pinned(*tied)])
            return self._if_it_saves(change, self._with(change))
        return fix

    def _donation(self, argument: int | str) -> Fix | None:
        def check() -> Fix | None:
            change = changes.donated([argument], self._subject.names)
            trial = self._with(change)
            before, after = (sum(x.copy.nbytes for x in planned.buffer_copies) for planned in (self.planned, trial))
            return self._made(change, trial, before - after) if trial.weight < self.planned.weight else None

        return self._once(("donation", argument), check)

    def _try_unpadding(self, shape: Shape, best: Shape) -> Fix | None:
        """The pass has weighed the padding of what it may choose, so only pins are left to change."""
        edges = [edge for edge, leaf in edge_shapes(self.planned.assigned) if kind_of(leaf) == kind_of(shape)]
        pins = [x for x in walk(self._ready.entry) if x.op is ops.layout_constraint]
        pins = [x for x in pins if (x.shape.dims, x.attrs["order"]) == kind_of(shape)]
        if not edges and not pins:
            return None
        order = shape.with_layout(order_of(best))
        change = changes.together([*(self._pinned(edge, order) for edge in edges), *map(changes.unpinned, pins)])
        trial = self._with(change)
        before, after = (sum(wasted(x.shape) for x in planned.memory.arrays) for planned in (self.planned, trial))
        return self._made(change, trial, before - after) if after < before else None

    def _with(self, change: Change) -> Planned:
        with progress("trying a fix"):
            return Planned(change.applied(self._ready), self._subject.names)

    def _if_it_saves(self, change: Change, trial: Planned) -> Fix | None:
        saves = self.planned.bytes_copied - trial.bytes_copied
        is_better = trial.weight < self.planned.weight and trial.time <= self.planned.time
        return self._made(change, trial, saves) if is_better else None

    def _made(self, change: Change, trial: Planned, saves: int) -> Fix:
        per_call = self.planned.bytes_per_call - trial.bytes_per_call
        return Fix(change.action, saves, per_call, change.in_jax, change.module_maker(self._subject.program))


def _state_arguments(program: Program, names: Sequence[ArgumentName]) -> list[int]:
    held: dict[int, Counter[Shape]] = defaultdict(Counter)
    spare = Counter(leaf.without_layout() for leaf in program.result_shape.leaves())
    for at, (name, leaf) in enumerate(zip(names, leaves_in(program.entry.parameters))):
        if at in program.donated:
            spare[leaf.without_layout()] -= 1
        elif isinstance(name.argument, int):
            held[name.argument][leaf.without_layout()] += 1
    state = []
    for argument, shapes in held.items():
        if shapes <= +spare:
            state.append(argument)
            spare -= shapes
    return state


def _result_tied_to(edge: Boundary, planned: Planned) -> tuple[Boundary, Shape] | None:
    """A result that clashes with this argument. State that is passed in and returned must change on both sides."""
    for clash in planned.clashes:
        made, wanted = clash.demands()
        other = wanted.origin.decision.edge
        if made.origin.decision.edge == edge and other and other[0] == "result" and wanted.refused:
            return other, with_order(wanted.origin.shape, wanted.refused)
    return None


def _dot_that_reads_across(matrix: Instruction) -> Instruction | None:
    """A product of this large matrix with a vector, if every such product sums over the matrix's major axis."""
    shape = matrix.shape
    found = None
    if shape.is_tuple or not shape.is_static or shape.rank != 2 or 1 in shape.dims or shape.nbytes < _STREAMED_FROM:
        return None
    for view in (matrix, *(user for user, _ in matrix.uses if user.op is ops.bitcast and user.shape.rank == 2)):
        for dot, slot in view.uses:
            contracted = dot.attrs[("lhs_contracting_dims", "rhs_contracting_dims")[slot]] if dot.op is ops.dot else ()
            if len(contracted) == 1 and dot.operands[1 - slot].shape.size == view.shape.dims[contracted[0]]:
                if contracted[0] == order_of(view.shape)[0]:
                    return None
                found = dot
    return found
