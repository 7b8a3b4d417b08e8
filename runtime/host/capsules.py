"""The C functions that Cython modules offer to one another."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any, NamedTuple


class Export(NamedTuple):
    signature: str  # in C
    address: int


def offered_by(module: str) -> dict[str, Any]:
    """A capsule for each name."""
    return vars(importlib.import_module(module))["__pyx_capi__"]


def opened(capsule: Any) -> Export:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_of(capsule)
    return Export(signature.decode(), prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature))
