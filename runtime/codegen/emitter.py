"""A task of the loop IR as an LLVM function. It follows the statements, and chooses only instructions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from ...ir import ops
from ...ir.core.registry import Op
from ...ir.types.dtypes import KIND, U64, DType, working_type
from ..llvm import elementwise
from ..llvm.abi import TASK, WORD
from ..llvm.conversions import convert, decode, encode, register_type, storage_type
from ..llvm.primitives import count_of, partitioned
from ..llvm.regions import call_region, constant
from ..llvm.writer import Function, Unit, Value, forgetting
from ..loops import nodes
from ..loops.affine import Element, Index, Memory, Variable
from ..loops.kernels import KernelBuilder
from ..loops.nests import Nest
from ..loops.nodes import Accumulator, Expression, Statement, Task
from ..loops.reductions import identity
from . import accesses
from .accesses import Square, Typed
from .lanes import Lanes, first_lanes, first_of, index_of, is_scattered, is_uniform, value_of

_SHORT = 2**30  # a constant or a step that leaves an index within 32 bits


def emit_task(unit: Unit, task: Task, linkage: str = "internal") -> str:
    """Gives the function's name."""
    emitter = _TaskEmitter(unit, task, linkage)
    emitter.block(task.body)
    emitter.f.ret()
    return emitter.f.name


def shared_task(build: Callable[..., None]) -> Callable[..., None]:
    """For `Unit.link`, from `build(kernel_builder, *variant)`. Such code is given its sizes when it is called."""

    @functools.wraps(build)
    def write(unit: Unit, name: str, *variant: Any) -> None:
        build(builder := KernelBuilder(unit.machine), *variant)
        emit_task(unit, builder.task(name), linkage="")

    return write


def _halved(vector: Value, op: Op, dtype: DType, lanes: int) -> Value:
    """With its halves combined until so many lanes are left."""
    while (half := vector.lanes // 2) >= lanes:
        vector = elementwise.combine(op, dtype, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


class _TaskEmitter:
    def __init__(self, unit: Unit, task: Task, linkage: str) -> None:
        own = {name: "ptr" if x is None else register_type(x) for name, x in (task.parameters or {}).items()}
        self.f = Function(unit, task.name, own or TASK, flags=linkage)
        self._parameters = dict(zip(own, self.f.parameters))
        self.lanes = Lanes()
        self._task = task
        self._variables: dict[Variable, Index] = {}
        self._own_memory: dict[Memory, Value] = {}
        self._known: dict[Any, Any] = {}  # by expression, or by that and the mask that it was computed under
        self._totals: dict[Accumulator, Value] = {}
        self._carried: list[Accumulator] = []  # those that the statements around may assign
        self._squares: dict[Value, Square] = {}  # by the counter of each block loop around
        self._held: dict[int, list[tuple[Typed, Index, Value]]] = {}  # interleaved stores, until their loop ends

    # Indices and memory.

    def _index(self, index: Index) -> Index:
        total = Index(index.constant)
        for term, factor in index.terms:
            emitted = self._variables[term] if type(term) is Variable else index_of(self.value(term))
            total = total.plus(emitted.times(factor))
        return total

    def _first(self, index: Index) -> Value:
        return first_of(self.f, self._index(index))

    def _pointer(self, memory: Memory) -> Value:
        f = self.f
        if memory.contents is not None or memory.stack_bytes:
            if memory not in self._own_memory:
                own = f.alloca(memory.stack_bytes) if memory.contents is None else f.table(memory.name, memory.contents)
                self._own_memory[memory] = own
            return self._own_memory[memory]
        if self._parameters:
            return self._parameters[memory.name]
        base = f.parameters[3]
        if memory.argument is not None:
            place = f.at_entry("ptr", f"getelementptr i8, {f.parameters[0]}, i64 {WORD * memory.argument}")
            base = f.at_entry("ptr", f"load ptr, {place}")
        return f.at_entry("ptr", f"getelementptr i8, {base}, i64 {memory.offset}") if memory.offset else base

    def _place(self, element: Element) -> tuple[Typed, Index]:
        return Typed(self._pointer(element.memory), element.dtype), self._index(element.offset)

    # Expressions.

    def value(self, x: Expression) -> Value:
        """In its register type. It is a scalar if every lane has the same."""
        found = self._found(x)
        return decode(found, x.dtype) if x.is_raw else found

    def raw(self, x: Expression) -> Value:
        found = self._found(x)
        return found if x.is_raw else encode(found, x.dtype)

    def _found(self, x: Expression) -> Value:
        found = self._known.get(x)
        if found is None:
            if type(x) is nodes.Read:
                return self._totals[x.accumulator]
            key = x if self.lanes.mask is None else (x, self.lanes.mask)
            found = self._known.get(key)
            if found is None:
                found = self._known[key] = self._EXPRESSIONS[type(x)](self, x)
        return found

    def _number(self, x: nodes.Number) -> Value:
        return self.f.value((storage_type if x.is_raw else register_type)(x.dtype), x.value)

    def _load(self, x: nodes.Load) -> Value:
        if x.lanes:
            return self.f.load(Typed.address(*self._place(x.element)), storage_type(x.dtype), x.lanes)
        return accesses.load(*self._place(x.element), self.lanes, self._squares)

    def _lookup(self, x: nodes.Lookup) -> Value:
        array, start = self._place(x.table)
        index = self._index(x.index)
        if is_uniform(start) and is_scattered(index) and accesses.can_pick(array, self.lanes.width):
            return accesses.pick(array, start, x.size, value_of(self.f, index, self.lanes.width))
        return accesses.load(array, start.plus(index), self.lanes, self._squares)

    def _shuffle(self, x: nodes.Shuffle) -> Value:
        first, *others = map(self.value, x.operands)
        if first.lanes > 1:
            return first.shuffle(x.picks, *others)
        return first.spread(2).shuffle([2 * pick for pick in x.picks], *(y.spread(2) for y in others))

    def _count(self, x: nodes.Count) -> Value:
        return value_of(self.f, self._index(x.index), self.lanes.width, register_type(x.dtype))

    def _arithmetic(self, x: nodes.Arithmetic) -> Value:
        f = self.f
        index = self._index(x.index)
        if index.is_constant:
            return f.value("i64", nodes.folded(x.name, index.constant, x.number))
        value = value_of(f, index, self.lanes.width)
        if x.name in ("min", "clamp"):
            return f.intrinsic("smin", f.intrinsic("smax", value, 0) if x.name == "clamp" else value, x.number)
        if x.name == "undilate":
            return ((value % x.number).equals(0) & (value >= 0)).select(value // x.number, -1)
        return value % x.number if x.name == "mod" else value // x.number

    def _compute(self, x: nodes.Compute) -> Value:
        operands = list(map(self.value, x.operands))
        self.f.hint = x.instruction.op.name.replace("-", "_")
        value = elementwise.apply(x.instruction, operands, self._task.inlines_functions)
        self.f.hint = "t"
        return value

    def _combine(self, x: nodes.Combine) -> Value:
        return elementwise.combine(x.op, x.dtype, self.value(x.left), self.value(x.right))

    def _multiply_add(self, x: nodes.MultiplyAdd) -> Value:
        left, right, total = map(self.value, (x.left, x.right, x.total))
        if KIND[x.dtype] == "f":
            return self.f.intrinsic("fmuladd", left, right, total)
        return elementwise.combine(ops.add, x.dtype, total, elementwise.combine(ops.multiply, x.dtype, left, right))

    def _cast(self, x: nodes.Cast) -> Value:
        source = x.operand.dtype
        if x.how == "bits":  # an integer narrower than a byte has its spare bits cleared on the way
            raw = encode(self.value(x.operand), source) if working_type(source).kind in "iu" else self.raw(x.operand)
            return raw.cast("bitcast", storage_type(x.dtype))
        value = self.value(x.operand)
        if x.how == "rank":
            is_signed = KIND[source] in "if"
            key = elementwise.total_order_key(value, source) if KIND[source] == "f" else value
            key = key.resize(register_type(x.dtype), is_signed)
            return key if is_signed else key ^ 1 << 8 * x.dtype.itemsize - 1
        if x.how == "index":  # a u64 that is too large stays so
            return (
                self.f.intrinsic("umin", value, 2**63 - 1)
                if source == U64
                else value.resize("i64", KIND[source] == "i")
            )
        return convert(value, source, x.dtype) if x.how == "convert" else value.cast("fpext", register_type(x.dtype))

    def _select(self, x: nodes.Select) -> Value:
        get = self.raw if x.is_raw else self.value
        condition = self.value(x.condition)
        if (known := condition.constant) is not None and type(x.condition) is nodes.InBounds:
            return get(x.chosen if known else x.otherwise)
        return condition.select(get(x.chosen), get(x.otherwise))

    def _in_bounds(self, x: nodes.InBounds) -> Value:
        checks = []
        for index, size in x.tests:
            first, limit = self._index(index), self._index(size)
            if first.terms or limit.terms:
                checks.append(first_of(self.f, first).compare("ult", first_of(self.f, limit)))
            elif not 0 <= first.constant < limit.constant:
                return self.f.value("i1", 0)
        return functools.reduce(Value.__and__, checks) if checks else self.f.value("i1", 1)

    def _guarded(self, x: nodes.Guarded) -> Value:
        """A test is a branch if it is the same in all lanes, and otherwise a mask, which may be known now."""
        f = self.f
        lanes = self.lanes
        get = self.raw if x.is_raw else self.value
        checks = []
        masks = []
        inside = real = lanes.maybe_real  # those that the tests which are known now leave
        for tested, size in zip(x.position, x.sizes):
            if size is None:
                continue
            index = self._index(tested)
            if not index.terms:
                inside = [lane for lane in inside if 0 <= index.constant + lane * index.step < size]
            elif is_uniform(index):
                checks.append(first_of(f, index).compare("ult", size))
            else:
                is_even = not is_scattered(index)
                is_short = (
                    self._task.has_short_axes and is_even and max(abs(index.constant), abs(index.step) << 10) < _SHORT
                )
                masks.append(value_of(f, index, lanes.width, "i32" if is_short else "i64").compare("ult", size))
                if x.skips and index.step == 1 and is_even:
                    checks.append(first_of(f, index.plus(lanes.width - 1)).compare("ult", size + lanes.width - 1))
        if not inside:
            return get(x.outside)
        if inside != real:
            masks.append(f.vector("i1", [lane in inside for lane in range(lanes.width)]))
        if not masks and not checks:
            return get(x.inside)
        old = get(x.outside)

        def chosen() -> Value:
            if not masks:
                return get(x.inside)
            mask = functools.reduce(Value.__and__, masks)
            self.lanes = lanes.only(mask)
            new = get(x.inside)
            self.lanes = lanes
            return mask.select(new, old)

        if not checks:
            return chosen()
        count = max(self._width(x.position), old.lanes)
        with f.when(functools.reduce(Value.__and__, checks), [old.spread(count)]) as branch, self._aside():
            branch.carried = [chosen().spread(count)]
        return branch.carried[0]

    def _width(self, position: Sequence[Index]) -> int:
        return 1 if self.lanes.width == 1 or all(is_uniform(self._index(x)) for x in position) else self.lanes.width

    @contextlib.contextmanager
    def _aside(self, forgets: bool = True) -> Iterator[None]:
        """For code that does not run exactly once in each round of a block, and so cannot load for the whole block."""
        around = self._squares, self._carried
        self._squares, self._carried = {}, []
        with forgetting(self._known) if forgets else contextlib.nullcontext():
            yield
        self._squares, self._carried = around

    def _after(self, x: nodes.After) -> Value:
        with self._aside(forgets=False):
            self.block(x.statements)
        return self.value(x.value)

    def _where_real(self, condition: Expression) -> Value:
        value = self.value(condition)
        value = value.spread(max(value.lanes, self.lanes.width))
        return value if self.lanes.mask is None else value & self.lanes.mask

    def _compress(self, x: nodes.Compress) -> Value:
        return partitioned(self.value(x.operand).spread(self.lanes.width), self._where_real(x.chosen))

    def _across_lanes(self, x: nodes.AcrossLanes) -> Value:
        if x.which in ("any", "count"):
            return (Value.any if x.which == "any" else count_of)(self._where_real(x.operand))
        count = self.lanes.width
        value = self.value(x.operand).spread(count)
        if x.which == "last":
            return value.shuffle([count - 1])
        nothing = self.f.value(value.element, identity(x.op, x.dtype), count)
        for shift in (1 << power for power in range(count.bit_length() - 1)):
            earlier = value.shuffle([lane - shift if lane >= shift else count for lane in range(count)], nothing)
            value = elementwise.combine(x.op, x.dtype, earlier, value)
        return value

    def _folded(self, x: nodes.FoldedLanes) -> Value:
        value = self.value(x.operand).spread(self.lanes.width)
        if self.lanes.mask is not None:
            value = self.lanes.mask.select(value, self.f.value(value.element, identity(x.op, x.dtype), value.lanes))
        return _halved(value, x.op, x.dtype, x.lanes)

    def _call_region(self, x: nodes.CallRegion) -> Value:
        key = x.region, id(x.arguments)
        if key not in self._known:
            self._known[key] = call_region(self.f, x.region, list(map(self.value, x.arguments)))
        return self._known[key][x.number]

    # Statements.

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._STATEMENTS[type(statement)](self, statement)

    def _scoped(self, statements: Sequence[Statement]) -> None:
        count = len(self._known)
        self.block(statements)
        while len(self._known) > count:
            self._known.popitem()

    def _nest(self, nest: Nest) -> None:
        self.f.comment(str(nest))
        self._scoped(nest.body)

    def _store(self, x: nodes.Store) -> None:
        for at, (element, raw) in enumerate(zip(x.elements, list(map(self.raw, x.values)))):
            if at in x.interleaved:
                self._held.setdefault(at, []).append((*self._place(element), raw.spread(self.lanes.width)))
            elif x.lanes:
                self.f.store(Typed.address(*self._place(element)), raw.spread(x.lanes))
            elif x.only_if:
                spare = self.f.alloca(element.dtype.itemsize)
                self.f.store(self.value(x.only_if).select(Typed.address(*self._place(element)), spare), raw)
            else:
                accesses.store(*self._place(element), self.lanes, raw)

    def _call(self, x: nodes.CallFunction) -> None:
        def passed(argument: Element | Index | Expression) -> Value:
            if isinstance(argument, Element):
                return Typed.address(*self._place(argument))
            return self._first(argument) if isinstance(argument, Index) else self.value(argument)

        self.f.call(x.symbol, "void", *map(passed, x.arguments))

    def _assign(self, x: nodes.Assign) -> None:
        mask = self.lanes.mask if x.is_masked else None
        for total, new in zip(x.accumulators, list(map(self.value, x.values))):
            old = self._totals[total]
            self._totals[total] = new.spread(old.lanes) if mask is None else mask.select(new, old)

    def _accumulate(self, x: nodes.Accumulate) -> None:
        lanes = max(x.lanes, self._width(x.like))
        self._totals |= {total: self.value(first).spread(lanes) for total, first in zip(x.accumulators, x.initial)}
        around = self._carried
        self._carried = [*around, *x.accumulators]
        self.block(x.body)
        self._carried = around
        for total, op in x.across:
            self._totals[total] = _halved(self._totals[total], op, total.dtype, 1)

    def _carrying(self, region: Callable[[list[Value]], Any], write: Callable[[Any], None]) -> None:
        """Write the body of a loop or a branch, through which the open accumulators pass."""
        carried = self._carried
        with region([self._totals[total] for total in carried]) as state:
            self._totals |= zip(carried, state.carried)
            write(state)
            state.carried = [self._totals[total] for total in carried]
        self._totals |= zip(carried, state.carried)

    def _loop(self, x: nodes.Loop) -> None:
        f = self.f
        start = self._index(x.start)
        if x.kind == "unrolled":
            return self._unrolled(x, start)
        first, stop = f.parameters[1:3] if x.kind == "parallel" else (first_of(f, start), self._first(x.stop))
        square = Square(first, self._first(x.stop.minus(x.start))) if x.kind == "block" else None

        def write(loop: Any) -> None:
            self._variables[x.variable] = Index.of(loop.index)
            if square:
                self._squares[loop.index] = square
            self._scoped(x.body)
            self._squares.pop(loop.index, None)

        self._carrying(lambda carried: f.loop(first, stop, x.step, carried, x.variable.name), write)

    def _unrolled(self, x: nodes.Loop, start: Index) -> None:
        for offset in range(0, x.stop.minus(x.start).constant, x.step):
            self._variables[x.variable] = start.plus(offset)
            self._scoped(x.body)
        for stores in self._held.values():
            accesses.store_interleaved(*stores[0][:2], [raw for _, _, raw in stores])
        self._held = {}

    def _vector(self, x: nodes.Vector) -> None:
        around = self.lanes
        self._variables[x.variable] = self._index(x.start)._replace(step=1)
        self.lanes = first_lanes(x.lanes, self._first(x.count)) if x.count else Lanes(x.lanes)
        self._scoped(x.body)
        self.lanes = around

    def _if(self, x: nodes.If) -> None:
        f = self.f
        condition = self.value(x.condition)
        if (known := condition.constant) is not None:
            return self._scoped(x.body if known else x.otherwise)
        if not x.otherwise:
            return self._carrying(lambda totals: f.when(condition, totals, x.is_rare), lambda _: self._scoped(x.body))
        usual, rare, done = map(f.label, ("usual", "rare", "done"))
        f.branch(~condition, rare, usual, rarely=True)
        for label, body in ((rare, x.otherwise), (usual, x.body)):
            f.begin(label)
            with f.scope():
                self._scoped(body)
            f.jump(done)
        f.begin(done)

    _EXPRESSIONS: ClassVar[dict[type, Callable[[_TaskEmitter, Any], Value]]] = {
        nodes.Number: _number,
        nodes.Constant: lambda self, x: constant(self.f, x.instruction),
        nodes.Parameter: lambda self, x: self._parameters[x.name],
        nodes.Load: _load,
        nodes.Lookup: _lookup,
        nodes.Shuffle: _shuffle,
        nodes.Count: _count,
        nodes.Arithmetic: _arithmetic,
        nodes.Compute: _compute,
        nodes.Combine: _combine,
        nodes.MultiplyAdd: _multiply_add,
        nodes.Cast: _cast,
        nodes.Select: _select,
        nodes.InBounds: _in_bounds,
        nodes.Guarded: _guarded,
        nodes.AcrossLanes: _across_lanes,
        nodes.FoldedLanes: _folded,
        nodes.Compress: _compress,
        nodes.CallRegion: _call_region,
        nodes.After: _after,
    }
    _STATEMENTS: ClassVar[dict[type, Callable[[_TaskEmitter, Any], object]]] = {
        Nest: _nest,
        nodes.Let: lambda self, x: self.value(x.value),
        nodes.Store: _store,
        nodes.Prefetch: lambda self, x: accesses.prefetch(*self._place(x.element), self.lanes),
        nodes.Assign: _assign,
        nodes.Accumulate: _accumulate,
        nodes.Loop: _loop,
        nodes.Vector: _vector,
        nodes.If: _if,
        nodes.CallFunction: _call,
    }
