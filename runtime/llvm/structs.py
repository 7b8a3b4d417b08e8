"""C structs that generated code reads and writes by their fields' names. `ctypes` lays them out."""

from __future__ import annotations

import ctypes
from typing import Any

from .writer import Function, Operand, Value


def struct(name: str, **fields: Any) -> Any:
    """A `ctypes.Structure` with these fields, in order."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


class Fields:
    """A struct at an address: `s["x"]` loads a number or a pointer, `s["x"] = 1` stores one, and "a.b" goes inside."""

    def __init__(self, layout: Any, pointer: Value) -> None:
        self.layout = layout
        self.pointer = pointer

    @staticmethod
    def on_stack(f: Function, layout: Any, **values: Operand) -> Fields:
        """Every field that is not named is 0."""
        fresh = Fields(layout, f.alloca(ctypes.sizeof(layout)))
        for name, _ in layout._fields_:
            fresh[name] = values.get(name, 0)
        return fresh

    def _find(self, path: str) -> tuple[Value, str]:
        kind = self.layout
        offset = 0
        for name in path.split("."):
            offset += getattr(kind, name).offset
            kind = dict(kind._fields_)[name]
        return self.pointer.offset(offset), "ptr" if kind is ctypes.c_void_p else f"i{8 * ctypes.sizeof(kind)}"

    def address_of(self, path: str) -> Value:
        return self._find(path)[0]

    def __getitem__(self, path: str) -> Value:
        return self.pointer.function.load(*self._find(path))

    def __setitem__(self, path: str, value: Operand) -> None:
        f = self.pointer.function
        address, element = self._find(path)
        f.store(address, f.value(element, value))
