"""Writing the code that meets C: the functions that a library calls, those that it offers, and its global data."""

from __future__ import annotations

from typing import Any

from ..llvm.abi import PUBLIC
from ..llvm.writer import Function, Unit, Value


def call_c(f: Function, name: str, result: str, *arguments: Value) -> Any:
    return f.call(PUBLIC + name, result, *arguments)


def public_function(unit: Unit, name: str, parameters: dict[str, str], result: str = "void") -> Function:
    f = Function(unit, "public", parameters, result, flags="")
    f.name = PUBLIC + name
    return f


def address_of(f: Function, symbol: str) -> Value:
    return Value(f, "ptr", 1, f"@{symbol}")


def define_zeros(unit: Unit, symbol: str, nbytes: int) -> None:
    """Data that the code may write."""
    unit.globals[symbol] = f"@{symbol} = global [{nbytes} x i8] zeroinitializer, align 64"


def aligned(pointer: Value, alignment: int) -> Value:
    """The first multiple of `alignment` from this address on."""
    return pointer.offset(-pointer.cast("ptrtoint", "i64") & (alignment - 1))
