"""Each copy's cause in a user's words, and the changes to the program that would remove it."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Instruction, walk
from ...ir.program.program import Program
from ...ir.support.errors import NOWHERE, Location, printable
from ...ir.types.layout import Layout
from ...ir.types.shape import Shape, order_of, physical_order
from ...passes.layouts import assign_layouts
from ...passes.layouts.clashes import Clash, Pressure
from ...passes.layouts.model import Access, Decision, Edge
from ...passes.layouts.orders import with_order
from ..optimizing.optimize import pin_layouts

_CHECKED_OPS, _FEWEST_CHECKS, _MOST_CHECKS = 100_000, 2, 64  # each check runs the pass on the whole module
_STREAMED_FROM = 1 << 20  # bytes: a smaller matrix stays in cache


@dataclass(frozen=True)
class Demand:
    """One side of a clash. `op` makes or reads the array in `layout`, for a `reason` that lies at `origin`."""

    layout: Layout
    op: str
    location: Location
    reason: str
    origin: Location


@dataclass(frozen=True)
class Fix:
    """A change that was tried, by running layout assignment again."""

    action: str
    saves: int  # of `bytes_copied`


@dataclass(frozen=True)
class Hint:
    """A large matrix that multiplies a vector, and that is read faster in `layout`: with the summed axis minor."""

    nbytes: int
    argument: int  # its place in `in_layouts`
    layout: Layout
    location: Location
    action: str


def layout_name(shape: Shape) -> str:
    order = physical_order(shape)
    if order == tuple(sorted(order, reverse=True)):
        return "row-major"
    return "column-major" if order == tuple(sorted(order)) else f"in the layout {shape.layout}"


def _clashes(program: Program) -> list[Clash]:
    return [note for _, note in program.notes if isinstance(note, Clash)]


def _bytes(clashes: list[Clash]) -> tuple[int, int]:
    """Copied bytes with loops weighted by their trips, and counted once."""
    return sum(x.made.shape.nbytes * x.runs for x in clashes), sum(x.made.shape.nbytes for x in clashes)


class Advisor:
    """Assigns layouts to a module that is ready for it, and tries what would happen without one pin or another."""

    def __init__(self, ready: Program) -> None:
        self._ready, self.assigned = ready, ready.clone()
        self._positions = {instruction: at for at, instruction in enumerate(walk(self.assigned.entry, CONTROL_FLOW))}
        assign_layouts(self.assigned)
        self.clashes = _clashes(self.assigned)
        self._bytes = _bytes(self.clashes)
        self._tried: dict[object, Fix | None] = {}
        self._checks = min(_MOST_CHECKS, max(_FEWEST_CHECKS, _CHECKED_OPS // len(self._positions)))
        self.gave_up = False  # on checking further fixes
        self._arguments = [
            self._argument_name(parameter, leaf)
            for parameter in ready.entry.parameters
            for leaf in range(len(parameter.shape.leaves()))
        ]

    @staticmethod
    def _argument_name(parameter: Instruction, leaf: int) -> str:
        name = f"`{printable(parameter.name)}`" if parameter.name else f"argument {parameter.attrs['number']}"
        return f"leaf {leaf} of {name}" if parameter.shape.is_tuple else name

    def _edge_name(self, side: str, number: int) -> str:
        if side == "parameter":
            return self._arguments[number]
        return "the result" if len(self._ready.result_pins) == 1 else f"result {number}"

    def hints(self) -> list[Hint]:
        """There are none if following them would cost a copy."""
        trial, hints, number = self._ready.clone(), [], 0
        for parameter in self.assigned.entry.parameters:
            if dot := _dot_that_reads_across(parameter):
                shape = parameter.shape.with_layout(layout := Layout(order_of(parameter.shape)[::-1]))
                action = self._pin(trial, ("parameter", number), shape)
                hints.append(Hint(shape.nbytes, number, layout, dot.location, action))
            number += len(parameter.shape.leaves())
        if hints:
            assign_layouts(trial)
        return hints if _bytes(_clashes(trial)) <= self._bytes else []

    def advise(self, clash: Clash) -> tuple[tuple[Demand, ...], tuple[Fix, ...]]:
        traced = clash.demands()
        source = clash.copy.operands[0]
        transpose = source if clash.askers[0].alias.axes else None
        demands = self._demand(traced[0], source.shape, transpose), self._demand(traced[1], clash.copy.shape, None)
        fixes = dict.fromkeys(filter(None, map(self._fix, traced)))
        return demands, tuple(sorted(fixes, key=lambda fix: -fix.saves))

    def _demand(self, found: Pressure, shape: Shape, transpose: Instruction | None) -> Demand:
        decision = found.access.decision
        op, location = self._op_name(decision), NOWHERE if decision.edge else decision.instruction.location
        if transpose:
            op, location = f"a transpose of {op}", transpose.location
        reason = self._reason(found.origin) if found.refused else "the array meets a transpose of itself"
        origin = NOWHERE if found.origin.decision.edge else found.origin.decision.instruction.location
        return Demand(Layout(order_of(shape)), op, location, reason, origin)

    def _op_name(self, decision: Decision) -> str:
        if decision.edge:
            return self._edge_name(*decision.edge)
        names = {ops.while_: "the loop's state", ops.layout_constraint: "with_layout"}
        return names.get(decision.op) or printable(decision.op.name)

    def _reason(self, access: Access) -> str:
        decision, shape = access.decision, with_order(access.shape.without_layout(), access.chosen)
        name, layout = self._op_name(decision), layout_name(shape)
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

    def _fix(self, found: Pressure) -> Fix | None:
        """Change the pin behind a demand, if it is the user's to change, and see what that saves."""
        decision = found.origin.decision
        if found.refused is None or not (decision.edge or decision.op in (ops.layout_constraint, ops.infeed)):
            return None
        key = (decision.edge, found.refused) if decision.edge else decision.instruction
        if key not in self._tried:
            if len(self._tried) == self._checks:
                self.gave_up = True
                return None
            self._tried[key] = self._try(decision, with_order(found.origin.shape, found.refused))
        return self._tried[key]

    def _try(self, decision: Decision, shape: Shape) -> Fix | None:
        if decision.edge:
            return self._try_edges({decision.edge: shape})
        trial = self._ready.clone()
        if (pinning := walk(trial.entry, CONTROL_FLOW)[self._positions[decision.instruction]]).op is ops.infeed:
            pinning.attrs = {"shape": pinning.attrs["shape"].without_layout()}
            action = f"leave out the layout_vector of the infeed at {pinning.location}"
        else:
            pinning.replace_with(pinning.operands[0])
            pinning.erase()
            action = f"remove the with_layout at {pinning.location}"
        return self._checked(trial, action)

    def _pin(self, trial: Program, edge: Edge, shape: Shape) -> str:
        """Give an argument or a result this layout, and say how a user would."""
        side, number = edge
        verb, option = ("pass", "in_layouts") if side == "parameter" else ("return", "out_layouts")
        pins: list[Layout | None] = [None] * len(self._arguments if side == "parameter" else trial.result_pins)
        pins[number] = shape.layout
        pin_layouts(trial, *((pins, None) if side == "parameter" else (None, pins)))
        return f"{verb} {self._edge_name(*edge)} {layout_name(shape)}, with {option}[{number}] = {order_of(shape)}"

    def _try_edges(self, changes: dict[Edge, Shape]) -> Fix | None:
        trial = self._ready.clone()
        actions = [self._pin(trial, edge, shape) for edge, shape in changes.items()]
        fix = self._checked(trial, ", and ".join(actions))
        if fix is None and len(changes) == 1 and (result := _result_tied_to(next(iter(changes)), trial)):
            return self._try_edges(changes | result)
        return fix

    def _checked(self, trial: Program, action: str) -> Fix | None:
        assign_layouts(trial)
        weighted, plain = (old - new for old, new in zip(self._bytes, _bytes(_clashes(trial))))
        return Fix(action, plain) if weighted > 0 and plain > 0 else None


def _result_tied_to(edge: Edge, assigned: Program) -> dict[Edge, Shape]:
    """A result that clashes with this argument. State that is passed in and returned must change on both sides."""
    for clash in _clashes(assigned):
        made, wanted = clash.demands()
        other = wanted.origin.decision.edge
        if made.origin.decision.edge == edge and other and other[0] == "result" and wanted.refused:
            return {other: with_order(wanted.origin.shape, wanted.refused)}
    return {}


def _dot_that_reads_across(matrix: Instruction) -> Instruction | None:
    """A product of this large matrix with a vector, if every such product sums over the matrix's major axis."""
    shape, found = matrix.shape, None
    if shape.is_tuple or not shape.is_static or shape.rank != 2 or 1 in shape.dims or shape.nbytes < _STREAMED_FROM:
        return None
    for view in (matrix, *(user for user, _ in matrix.uses if user.op is ops.bitcast and user.shape.rank == 2)):
        for dot, slot in view.uses:
            summed = dot.attrs[("lhs_contracting_dims", "rhs_contracting_dims")[slot]] if dot.op is ops.dot else ()
            if len(summed) == 1 and dot.operands[1 - slot].shape.size == view.shape.dims[summed[0]]:
                if summed[0] == order_of(view.shape)[0]:
                    return None
                found = dot
    return found
