"""A run of launches as data. LLVM takes as long over the code that launches a small task as over the task itself.

Each row of a table is the task, its count, how many workers may share it, the number of its arguments, and then two
words for each argument: which field of the frame it starts from, and a number to add. A row of 0 ends the table.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..llvm import abi
from ..llvm.primitives import copy
from ..llvm.writer import FOREVER, Function, Unit, Value

MOST_ARGUMENTS = 256
_NO_FIELD = -1
_HEAD_WORDS = 4


class Address(Value):
    """A field of the frame plus a constant. It becomes instructions only if something other than a table uses it."""

    def __init__(self, function: Function, field: int, displacement: int = 0) -> None:
        self.function = function
        self.element = self.type = "ptr"
        self.lanes = 1
        self.field = field
        self.displacement = displacement

    @property
    def ref(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        f = self.function
        place = f.at_entry("ptr", f"getelementptr i8, {f.parameters[0]}, i64 {abi.WORD * self.field}")
        base = f.at_entry("ptr", f"load ptr, {place}")
        return (
            f.at_entry("ptr", f"getelementptr i8, {base}, i64 {self.displacement}") if self.displacement else base
        ).ref

    def offset(self, count: Value | float, element: str = "i8") -> Value:
        if isinstance(count, int) and element == "i8":
            return Address(self.function, self.field, self.displacement + count)
        return super().offset(count, element)


def _as_words(argument: Value) -> str | None:
    if isinstance(argument, Address):
        return f"i64 {argument.field}, i64 {argument.displacement}"
    if argument.element == "ptr" and not argument.ref.startswith("%"):
        return f"i64 {_NO_FIELD}, i64 ptrtoint ({argument} to i64)"
    return f"i64 {_NO_FIELD}, {argument}" if argument.element == "i64" and argument.constant is not None else None


def fits_a_table(arguments: Sequence[Value]) -> bool:
    return len(arguments) <= MOST_ARGUMENTS and all(map(_as_words, arguments))


class StepTable:
    """It is run at the place where it is made, and may grow until more code is written there."""

    def __init__(self, f: Function) -> None:
        self._name = f.unit.unique("steps.table")
        self._rows: list[str] = []
        self._words = 1
        f.unit.globals[self._name] = self
        f.call(f.unit.link(run_table), "void", f.parameters[0], f.address_of(self._name))
        self._end = f, f.length

    def is_last_in(self, f: Function) -> bool:
        return self._end == (f, f.length)

    def add(self, task: str, arguments: Sequence[Value], count: int, workers: int) -> None:
        head = f"i64 ptrtoint (ptr @{task} to i64), i64 {count}, i64 {workers}, i64 {len(arguments)}"
        self._rows.append("  " + "".join(f"{words}, " for words in (head, *map(_as_words, arguments))) + "\n")
        self._words += _HEAD_WORDS + 2 * len(arguments)

    def __str__(self) -> str:
        return f"@{self._name} = private constant [{self._words} x i64] [\n{''.join(self._rows)}  i64 0]"


def run_table(unit: Unit, name: str) -> None:
    f = Function(unit, name, {"frame": "ptr", "table": "ptr"}, flags="")
    frame, table = f.parameters
    block = f.alloca(abi.WORD * MOST_ARGUMENTS)

    def word(start: Value, number: Value | int, element: str = "i64") -> Value:
        return f.load(start.offset(number, "i64"), element)

    go_on, done = map(f.label, ("go_on", "done"))
    with f.loop(0, FOREVER, carried=[table], name="row") as rows:
        (row,) = rows.carried
        f.branch(word(row, 0).equals(0), done, go_on)
        f.begin(go_on)
        task = word(row, 0, "ptr")
        count = word(row, 1)
        workers = word(row, 2)
        arguments = word(row, 3)
        with f.loop(0, arguments, name="argument") as at:
            field = word(row, at.index * 2 + _HEAD_WORDS)
            base = field.equals(_NO_FIELD).select(0, word(frame, f.intrinsic("smax", field, 0)))
            f.store(block.offset(at.index, "i64"), base + word(row, at.index * 2 + _HEAD_WORDS + 1))
        work = block, count.like(0), count, word(frame, abi.SCRATCH, "ptr")
        with f.when(workers.equals(1)):
            f.call(task, "void", *work)
        with f.when(workers > 1):
            f.call(
                word(frame, abi.PARALLEL, "ptr"),
                "void",
                word(frame, abi.POOL, "ptr"),
                task,
                *work,
                word(frame, abi.STRIDE),
                workers,
            )
        rows.carried = [row.offset(arguments * 2 + _HEAD_WORDS, "i64")]
    f.jump(done)
    f.begin(done)
    f.ret()


def move_bytes(unit: Unit, name: str) -> None:
    """A copy as a task over its bytes, so that it can be a row. It is never cut."""
    f = Function(unit, name, abi.TASK, flags="")
    arguments, _, nbytes, _ = f.parameters
    copy(f.load(arguments, "ptr"), f.load(arguments.offset(1, "ptr"), "ptr"), nbytes)
    f.ret()
