"""The loop IR as text. An expression that is used once is shown in place, and any other is given a name."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ...ir.types.dtypes import NAME
from ...ir.values.literal import values_of
from . import nodes
from .affine import Element, Index, Variable
from .nodes import Expression, Statement, Task

_LONGEST_IN_PLACE = 60  # characters
_ACROSS_LANES = {"last": "last_lane", "any": "any_lane", "count": "count_lanes"}
_TRIVIAL = (nodes.Number, nodes.Constant, nodes.Read)


def print_task(task: Task) -> str:
    printer = _LoopPrinter(task)
    scratch = f", with {task.scratch_bytes:,} bytes of scratch" if task.scratch_bytes else ""
    with printer.under(f"task {task.name}{scratch}"):
        printer.block(task.body)
    return "\n".join(printer.lines)


class _LoopPrinter:
    def __init__(self, task: Task) -> None:
        self.lines: list[str] = []
        self._depth = 0
        users = (x for x in nodes.walk(task.body) if not isinstance(x, Variable))
        self._uses = collections.Counter(part for x in users for part in nodes.parts(x))
        self._names: dict[Any, str] = {}
        self._taken: collections.Counter[str] = collections.Counter()

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def under(self, heading: str) -> Iterator[None]:
        names = dict(self._names)
        taken = self._taken.copy()
        self._line(f"{heading}:")
        self._depth += 1
        yield
        self._depth -= 1
        self._names = names
        self._taken = taken

    def _name(self, thing: Any, hint: str) -> str:
        self._taken[hint] += 1
        self._names[thing] = name = hint if self._taken[hint] == 1 and hint != "t" else f"{hint}{self._taken[hint]}"
        return name

    def _index(self, index: Index) -> str:
        terms = [(self._term(term), factor) for term, factor in sorted(index.terms, key=lambda x: x[1] < 0)]
        parts = [f"{abs(factor)}*{name}".removeprefix("1*") for name, factor in terms] + [str(abs(index.constant))]
        signs = [factor for _, factor in terms] + [index.constant]
        text = " ".join(f"{'+' if sign > 0 else '-'} {part}" for part, sign in zip(parts, signs) if sign)
        return text.removeprefix("+ ") or "0"

    def _term(self, term: Variable | Expression) -> str:
        return self._names.get(term, term.name) if isinstance(term, Variable) else self._value(term)

    def _element(self, element: Element) -> str:
        return f"{element.memory.name}[{self._index(element.offset)}]"

    def _argument(self, x: Element | Index | Expression) -> str:
        if isinstance(x, Element):
            return f"&{self._element(x)}"
        return self._index(x) if isinstance(x, Index) else self._value(x)

    def _tests(self, tests: Sequence[tuple[Index, Index]]) -> str:
        return " and ".join(f"0 <= {self._index(index)} < {self._index(size)}" for index, size in tests) or "true"

    def _value(self, x: Expression, is_named: bool = False) -> str:
        if x in self._names:
            return self._names[x]
        text = self._spelled(x)
        is_plain = isinstance(x, _TRIVIAL) or text.isidentifier()
        if is_plain or not (is_named or self._uses[x] > 1 or len(text) > _LONGEST_IN_PLACE):
            return text
        self._line(f"{self._name(x, 't')} = {text}")
        return self._names[x]

    def _call(self, name: str, *operands: Expression) -> str:
        return f"{name}({', '.join(map(self._value, operands))})"

    def _spelled(self, x: Any) -> str:
        match x:
            case nodes.Number():
                return str(x.value)
            case nodes.Constant():
                return str(values_of(x.instruction.attrs["value"]).reshape(()))
            case nodes.Load():
                return self._element(x.element) + f"x{x.lanes}" * bool(x.lanes)
            case nodes.Lookup():
                return self._element(x.table.after(x.index))
            case nodes.Parameter():
                return x.name
            case nodes.Shuffle():
                return f"{self._call('lanes_of', *x.operands)}{list(x.picks)}"
            case nodes.Count():
                return f"{NAME[x.dtype]}({self._index(x.index)})"
            case nodes.Arithmetic():
                return f"{x.name}({self._index(x.index)}, {x.number})"
            case nodes.Compute():
                return self._call(x.instruction.op.name, *x.operands)
            case nodes.Combine():
                return self._call(x.op.name, x.left, x.right)
            case nodes.Cast():
                return self._call(f"{x.how}_as_" * (x.how in ("bits", "rank")) + NAME[x.dtype], x.operand)
            case nodes.InBounds():
                return self._tests(x.tests)
            case nodes.Guarded():
                tests = self._tests([(index, Index(size)) for index, size in zip(x.position, x.sizes) if size])
                return f"({self._value(x.inside)} if {tests} else {self._value(x.outside)})"
            case nodes.AcrossLanes():
                return self._call(_ACROSS_LANES.get(x.which, f"running_{x.op.name}"), x.operand)
            case nodes.FoldedLanes():
                return self._call(f"{x.op.name}_to_{x.lanes}_lanes", x.operand)
            case nodes.Compress():
                return self._call("compress", x.operand, x.chosen)
            case nodes.CallRegion():
                return self._call("body", *x.arguments) + f".{x.number}" * bool(x.number)
            case nodes.Read():
                return self._term(x.accumulator.variable)
            case nodes.After():
                self.block(x.statements)
                self._names[x] = self._value(x.value)
                return self._names[x]
        return self._call("select" if isinstance(x, nodes.Select) else "multiply_add", *nodes.parts(x))  # pyright: ignore[reportArgumentType]

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, x: Any) -> None:
        match x:
            case nodes.Let():
                self._value(x.value, is_named=True)
            case nodes.Store():
                values = list(map(self._value, x.values))
                test = f", only if {self._value(x.only_if)}" if x.only_if else ""
                for at, (element, value) in enumerate(zip(x.elements, values)):
                    place = self._element(element) + f"x{x.lanes}" * bool(x.lanes)
                    self._line(f"{place} = {value}{test}" + ", interleaved" * (at in x.interleaved))
            case nodes.Prefetch():
                self._line(f"prefetch {self._element(x.element)}")
            case nodes.Assign():
                names = ", ".join(self._term(total.variable) for total in x.accumulators)
                self._line(f"{names} = {', '.join(map(self._value, x.values))}")
            case nodes.Accumulate():
                self._accumulate(x)
            case nodes.Loop():
                self._loop(x)
            case nodes.Vector():
                real = f", {self._index(x.count)} real" if x.count else ""
                with self.under(f"vector {x.variable.name} = {self._index(x.start)}..+{x.lanes}{real}"):
                    self.block(x.body)
            case nodes.If():
                with self.under(f"if {self._value(x.condition)}"):
                    self.block(x.body)
                with self.under("else") if x.otherwise else contextlib.nullcontext():
                    self.block(x.otherwise)
            case nodes.CallFunction():
                self._line(f"call {x.symbol}({', '.join(map(self._argument, x.arguments))})")
            case _:
                with self.under(str(x)):
                    self.block(x.body)

    def _loop(self, x: nodes.Loop) -> None:
        word = "for" if x.kind == "serial" else x.kind
        step = f" step {x.step}" * (x.step > 1)
        bounds = f"{self._index(x.start)}..{self._index(x.stop)}{step}"
        is_shadowing = x.variable.name in self._names.values()
        with self.under(
            f"{word} {self._name(x.variable, x.variable.name) if is_shadowing else x.variable.name} in {bounds}"
        ):
            self._names.setdefault(x.variable, x.variable.name)
            self.block(x.body)

    def _accumulate(self, x: nodes.Accumulate) -> None:
        for total, initial in zip(x.accumulators, list(map(self._value, x.initial))):
            lanes = f"x{x.lanes}" * (x.lanes > 1)
            self._line(f"{self._name(total.variable, total.variable.name)}: {NAME[total.dtype]}{lanes} = {initial}")
        self.block(x.body)
        for total, op in x.across:
            name = self._term(total.variable)
            self._line(f"{name} = {op.name}_lanes({name})")
