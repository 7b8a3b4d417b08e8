"""Writing LLVM IR as text, with Python's operators for arithmetic and `with` blocks for control flow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import spelling
from .abi import PUBLIC
from .intrinsics import require_intrinsic
from .spelling import FLOATS, constant_text, split_type, vector_type, width
from .unit import Unit

_WIDEST_ELEMENT = 16  # bytes
FOREVER = 2**63 - 1  # as the end of a loop


class Value:
    """A scalar or a vector in a function. A scalar or a Python number spreads over the lanes of the other operand.

    Integer operators wrap. `>>`, `//` and `%` are unsigned, and the comparisons signed (ordered, on floats).
    """

    __slots__ = ("element", "function", "lanes", "ref", "type")

    def __init__(self, function: Function, element: str, lanes: int, ref: str) -> None:
        self.function = function
        self.element = element
        self.lanes = lanes
        self.ref = ref
        self.type = vector_type(element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    @property
    def constant(self) -> float | None:
        """The number in every lane, if it is known now. Integers read as signed."""
        return spelling.constant_in(self.ref)

    @property
    def set_lanes(self) -> list[int] | None:
        """Those of a mask, if it is known now."""
        return spelling.set_lanes_in(self.ref)

    @property
    def bits(self) -> Value:
        """A float's bits, as an integer."""
        return self.cast("bitcast", f"i{width(self.element)}")

    def as_float(self) -> Value:
        return self.cast("bitcast", {16: "half", 32: "float", 64: "double"}[width(self.element)])

    def like(self, operand: Operand) -> Value:
        """A number, or a scalar, as a value of this one's type."""
        return self.function.value(self.element, operand, self.lanes)

    def any(self) -> Value:
        """Whether any lane of a mask is set."""
        if self.lanes == 1:
            return self
        return self.function.call(f"llvm.vector.reduce.or.{mangled(self)}", "i1", self, pure=True)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("an LLVM value has no truth value at compile time")

    def binary(self, opcode: str, other: Operand, result: str | None = None) -> Value:
        y = self.like(other)
        x = self.spread(y.lanes)
        return self.function.emit(result or x.element, x.lanes, f"{opcode} {x.type} {x.ref}, {y.ref}")

    def compare(self, predicate: str, other: Operand) -> Value:
        """`predicate` is LLVM's: "oeq", "une", "ult", ..."""
        return self.binary(f"{'fcmp' if self.is_float else 'icmp'} {predicate}", other, "i1")

    def cast(self, opcode: str, element: str) -> Value:
        if element == self.element:
            return self
        return self.function.emit(element, self.lanes, f"{opcode} {self} to {vector_type(element, self.lanes)}")

    def resize(self, element: str, signed: bool = False) -> Value:
        """An integer of another width."""
        widens = "sext" if signed else "zext"
        return self.cast("trunc" if width(element) < width(self.element) else widens, element)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if self.ref[0] not in "%@":
            return Value(self.function, self.element, lanes, f"splat ({self})")
        empty = f"{vector_type(self.element, lanes)} poison"
        one = self.function.emit(self.element, lanes, f"insertelement {empty}, {self}, i32 0")
        return self.function.emit(self.element, lanes, f"shufflevector {one}, {empty}, <{lanes} x i32> zeroinitializer")

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lanes by number; those of `other` follow this one's."""
        if len(picks) == 1 and other is None:
            return self.function.emit(self.element, 1, f"extractelement {self}, i32 {picks[0]}")
        second = f"{self.type} poison" if other is None else other
        return self.function.emit(
            self.element, len(picks), f"shufflevector {self}, {second}, {self.function.vector('i32', picks)}"
        )

    def select(self, on_true: Operand, on_false: Operand) -> Value:
        x, y = self.function.align(on_true, on_false, lanes=self.lanes)
        hint = ", !unpredictable !{}" if x.lanes == 1 else ""  # or LLVM may turn it into a jump
        if x.lanes == 1 and x.is_float and x.constant is None and "avx" in self.function.unit.features:
            # At its least effort, LLVM 22 would fold a load of x into AVX's blend, which reads 16 bytes.
            x = self.function.emit(x.element, 1, f"freeze {x}")
        return self.function.emit(x.element, x.lanes, f"select {self}, {x}, {y}{hint}")

    def multiply_add(self, factor: Operand, addend: Value) -> Value:
        """In one rounding, where the machine has an instruction for that."""
        return self.function.intrinsic("fmuladd", self, factor, addend)

    def offset(self, count: Operand, element: str = "i8") -> Value:
        """This pointer, `count` elements on."""
        if isinstance(count, int) and count == 0:
            return self
        step = self.function.value("i64", count)
        return self.function.emit("ptr", max(self.lanes, step.lanes), f"getelementptr {element}, {self}, {step}")

    def aligned(self, alignment: int) -> Value:
        """The first multiple of `alignment` from this address on."""
        return self.offset(-self.cast("ptrtoint", "i64") & (alignment - 1))

    def _arithmetic(self, name: str, other: Operand) -> Value:
        return self.binary("f" * self.is_float + name, other)

    def __add__(self, other: Operand) -> Value:
        return self if type(other) is int and other == 0 and not self.is_float else self._arithmetic("add", other)

    def __mul__(self, other: Operand) -> Value:
        return self if type(other) is int and other == 1 and not self.is_float else self._arithmetic("mul", other)

    def __sub__(self, other: Operand) -> Value:
        return self if type(other) is int and other == 0 and not self.is_float else self._arithmetic("sub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.function.value(self.element, other) - self

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.function.value(self.element, other) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self if type(other) is int and other == 1 else self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self.binary("urem", other)

    def __neg__(self) -> Value:
        return self.function.emit(self.element, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.function.intrinsic("fabs", self) if self.is_float else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("ogt" if self.is_float else "sgt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("oge" if self.is_float else "sge", other)

    def equals(self, other: Operand) -> Value:
        return self.compare("oeq" if self.is_float else "eq", other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | int | float


class LoopState:
    """The state of a loop's body. Assign `carried` to hand values to the next round; afterwards it holds the last."""

    def __init__(self, index: Value, carried: list[Value]) -> None:
        self.index = index
        self.carried = carried


class Function:
    """One function's text. Equal pure instructions are emitted once wherever the first dominates the second."""

    def __init__(
        self, unit: Unit, name: str, parameters: dict[str, str], result: str = "void", flags: str = "internal"
    ) -> None:
        self.unit = unit
        self.name = unit.unique(name)
        self.result = result
        self.is_hasty = False  # then LLVM gives it its least effort
        self._names = dict.fromkeys(parameters, 1)
        self.parameters = [Value(self, *split_type(kind), f"%{label}") for label, kind in parameters.items()]
        self._flags = flags
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._known: dict[str, Value] = {}
        self._entry_values: dict[str, Value] = {}
        self._comments = 0
        self.hint = "t"  # what new values are named after
        unit.functions[self.name] = self

    @property
    def signature(self) -> str:
        return f"{self.result} @{self.name}({', '.join(map(str, self.parameters))}) #0"

    @property
    def body(self) -> str:
        return "\n".join(["{\nentry:", *self._allocas, *self._lines, "}"])

    def __str__(self) -> str:
        return f"define {self._flags} {self.signature} {self.body}"

    def _fresh(self, hint: str) -> str:
        count = self._names[hint] = self._names.get(hint, 0) + 1
        return f"{hint}.{count}"

    def do(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def comment(self, text: str) -> None:
        self._comments += 1
        self.do(f"; {text.encode('unicode_escape').decode()}")

    @property
    def length(self) -> int:
        """In instructions and labels, without those at its entry."""
        return len(self._lines) - self._comments

    def emit(self, element: str, lanes: int, text: str, pure: bool = True) -> Value:
        if pure and text in self._known:
            return self._known[text]
        value = Value(self, element, lanes, f"%{self._fresh(self.hint)}")
        self._lines.append(f"  {value.ref} = {text}")
        if pure:
            self._known[text] = value
        return value

    def value(self, element: str, operand: Operand, lanes: int = 1) -> Value:
        """A value as it is, or a Python number as a constant."""
        if isinstance(operand, Value):
            return operand.spread(max(lanes, operand.lanes))
        return Value(self, element, 1, constant_text(element, operand)).spread(lanes)

    def vector(self, element: str, numbers: Sequence[float]) -> Value:
        if len(numbers) == 1:
            return self.value(element, numbers[0])
        return Value(self, element, len(numbers), spelling.vector_text(element, numbers))

    def align(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands as values of one type. Numbers alone are i64."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        element = values[0].element if values else "i64"
        lanes = max([lanes, *(value.lanes for value in values)])
        return [self.value(element, operand, lanes) for operand in operands]

    def call(self, callee: str | Value, result: str, *arguments: Value, pure: bool = False) -> Any:
        """Call a pointer, or a function by name; one that the unit does not define is declared."""
        if isinstance(callee, str) and callee not in self.unit.names and callee not in self.unit.linked:
            require_intrinsic(callee, self.unit.machine)
            self.unit.declarations[callee] = f"declare {result} @{callee}({', '.join(x.type for x in arguments)})"
        target = f"@{callee}" if isinstance(callee, str) else callee.ref
        text = f"call {result} {target}({', '.join(map(str, arguments))})"
        return self.do(text) if result == "void" else self.emit(*split_type(result), text, pure)

    def call_c(self, name: str, result: str, *arguments: Value) -> Any:
        """From a library, which leaves the symbol to whoever links it."""
        return self.call(PUBLIC + name, result, *arguments)

    def intrinsic(self, name: str, *operands: Operand, extra: Sequence[Value] = ()) -> Value:
        """`llvm.<name>` on operands of one type, which is also the result's: "fma", "fabs", "smin", ..."""
        values = self.align(*operands)
        return self.call(f"llvm.{name}.{mangled(values[0])}", values[0].type, *values, *extra, pure=True)

    def outlined(self, name: str, body: Callable[..., Value], *arguments: Value) -> Value:
        """`body(*arguments)` as a call to a pure function that is emitted once for each name and type."""
        key = ".".join([name, *map(mangled, arguments)])
        if key not in self.unit.outlined:
            function = Function(self.unit, key, {f"x{i}": x.type for i, x in enumerate(arguments)})
            result = body(*function.parameters)
            function.do(f"ret {result}")
            function.result = result.type
            self.unit.outlined[key] = function
        function = self.unit.outlined[key]
        return self.call(function.name, function.result, *arguments, pure=True)

    def at_entry(self, element: str, text: str) -> Value:
        """A pure instruction on the parameters, put at the function's start, where it dominates every use."""
        if text not in self._entry_values:
            value = self._entry_values[text] = Value(self, element, 1, f"%{self._fresh('base')}")
            self._allocas.append(f"  {value.ref} = {text}")
        return self._entry_values[text]

    def table(self, hint: str, data: bytes) -> Value:
        """A pointer to read-only bytes."""
        name = self.unit.unique(hint)
        self.unit.globals[name] = f"@{name} = private constant {spelling.bytes_text(data)}, align 64"
        return self.address_of(name)

    def external(self, symbol: str) -> Value:
        """The address of data that the loader finds."""
        self.unit.globals[symbol] = f"@{symbol} = external global i8"
        return self.address_of(symbol)

    def address_of(self, symbol: str) -> Value:
        return Value(self, "ptr", 1, f"@{symbol}")

    def atomic(self, operation: str, pointer: Value, operand: Operand) -> Value:
        """ "add", "sub" or "xchg" on a word. Gives what it held before."""
        value = self.value("i64", operand)
        return self.emit(value.element, 1, f"atomicrmw {operation} {pointer}, {value} seq_cst", pure=False)

    def alloca(self, nbytes: int) -> Value:
        pointer = Value(self, "ptr", 1, f"%{self._fresh('stack')}")
        self._allocas.append(f"  {pointer.ref} = alloca [{nbytes} x i8], align 64")
        return pointer

    def on_stack(self, *words: Operand) -> Value:
        """The address of a copy of these pointers and 64-bit integers."""
        block = self.alloca(8 * len(words))
        for at, word in enumerate(words):
            self.store(block.offset(8 * at), self.value("i64", word))
        return block

    def load(self, pointer: Value, element: str, lanes: int = 1, mask: Value | None = None) -> Value:
        """Consecutive elements, or one at each of a vector of pointers.

        Lanes outside `mask` are 0. No memory is read before the first lane inside it, or after the last.
        """
        kind = vector_type(element, lanes)
        if mask is None and pointer.lanes == 1:
            return self.emit(element, lanes, f"load {kind}, {pointer}, align 1", pure=False)
        zero = self.value(element, 0, lanes)
        if lanes == 1 and mask is not None:
            return mask.select(self.load(self._or_spare(pointer, mask), element), zero)
        if pointer.lanes == 1 and mask is not None and (chosen := mask.set_lanes):
            first = chosen[0]
            run = self.load(pointer.offset(first, element), element, chosen[-1] - first + 1)
            picks = [lane - first if lane in chosen else run.lanes for lane in range(lanes)]
            return mask.select(run, zero) if run.lanes == 1 else run.shuffle(picks, run.like(0))
        name = "load" if pointer.lanes == 1 else "gather"
        access = self._masked(pointer, mask, lanes)
        return self.call(f"llvm.masked.{name}.{mangled(zero)}.{mangled(pointer)}", kind, *access, zero)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        value = value.spread(max(value.lanes, pointer.lanes, 1 if mask is None else mask.lanes))
        chosen = mask.set_lanes if mask is not None and pointer.lanes == 1 else None
        if mask is None and pointer.lanes == 1:
            self.do(f"store {value}, {pointer}, align 1")
        elif value.lanes == 1 and mask is not None:
            self.store(self._or_spare(pointer, mask), value)
        elif chosen and chosen[-1] - chosen[0] < len(chosen):  # a plain store of a run is far quicker, on AMD's CPUs
            self.store(pointer.offset(chosen[0], value.element), value.shuffle(chosen))
        elif chosen and "avx512bw" not in self.unit.features:  # and so is a store for each lane
            for lane in chosen:
                self.store(pointer.offset(lane, value.element), value.shuffle([lane]))
        else:
            name = "store" if pointer.lanes == 1 else "scatter"
            access = self._masked(pointer, mask, value.lanes)
            self.call(f"llvm.masked.{name}.{mangled(value)}.{mangled(pointer)}", "void", value, *access)

    def _or_spare(self, pointer: Value, wanted: Value) -> Value:
        """For a masked access of one lane, on which LLVM aborts."""
        return wanted.select(pointer, self.alloca(_WIDEST_ELEMENT))

    def _masked(self, pointer: Value, mask: Value | None, lanes: int) -> list[Value]:
        """The pointer, the alignment and the mask. LLVM must not learn that a mask is constant.

        LLVM 22 then merges a load and a shuffle into an unmasked `vpermps`, and narrows a store to the wrong type.
        """
        assert lanes > 1 and pointer.lanes in (1, lanes), "LLVM would abort"
        if mask is not None:
            mask &= self.emit("i1", 1, "load i1, ptr @true, !invariant.load !{}")
        return [pointer, self.value("i32", 1), self.value("i1", 1 if mask is None else mask).spread(lanes)]

    # Control flow.

    def label(self, hint: str) -> str:
        return self._fresh(hint)

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Value, on_true: str, on_false: str, rarely: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.do(f"br {condition}, label %{on_true}, label %{on_false}{weights}")

    def ret(self, value: Value | None = None) -> None:
        self.do(f"ret {'void' if value is None else value}")

    def ret_if(self, condition: Value, result: Callable[[], Value | None] = lambda: None) -> None:
        leave, stay = map(self.label, ("leave", "stay"))
        self.branch(condition, leave, stay)
        self.begin(leave)
        with self.scope():
            self.ret(result())
        self.begin(stay)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Code that does not dominate what follows it."""
        return forgetting(self._known)

    @contextlib.contextmanager
    def when(self, condition: Value, carried: Sequence[Value] = (), rarely: bool = False) -> Iterator[LoopState]:
        """A block that may be skipped. Afterwards `carried` holds what it assigned, or else the old values."""
        then = self.label("then")
        after = self.label("after")
        start = self._block
        self.branch(condition, then, after, rarely)
        self.begin(then)
        state = LoopState(condition, list(carried))
        with self.scope():
            yield state
        end = self._block
        self.jump(after)
        self.begin(after)
        state.carried = [
            self.emit(old.element, old.lanes, f"phi {old.type} [{old.ref}, %{start}], [{new.ref}, %{end}]")
            for old, new in zip(carried, state.carried)
        ]

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, carried: Sequence[Value] = (), name: str = "i"
    ) -> Iterator[LoopState]:
        """`for index in range(start, stop, step)`, in i64, with a positive step."""
        head, body, after = (self.label(f"{name}.{part}") for part in ("head", "body", "done"))
        before = self._block
        initial = [self.value("i64", start), *carried]
        index, *current = (Value(self, x.element, x.lanes, f"%{self._fresh(name)}") for x in initial)
        self.jump(head)
        self.begin(head)
        phis = len(self._lines)
        self.do("")
        self.branch(index < stop, body, after)
        self.begin(body)
        state = LoopState(index, list(current))
        with self.scope():
            yield state
            following = [index + step, *state.carried]
        self._lines[phis] = "\n".join(
            f"  {now.ref} = phi {now.type} [{first.ref}, %{before}], [{then.ref}, %{self._block}]"
            for now, first, then in zip([index, *current], initial, following, strict=True)
        )
        self.jump(head)
        self.begin(after)
        state.carried = current


@contextlib.contextmanager
def forgetting(known: dict[Any, Value]) -> Iterator[None]:
    """Drop afterwards what is added to `known` meanwhile."""
    count = len(known)
    yield
    while len(known) > count:
        known.popitem()


def mangled(value: Value) -> str:
    return spelling.type_suffix(value.element, value.lanes)
