"""MLIR as jaxlib offers it. `jax.extend` has the same modules, but takes long to import."""

from __future__ import annotations

import sys
import threading
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir as _ir
from jaxlib.mlir import passmanager as _passmanager
from jaxlib.mlir.dialects import stablehlo as _stablehlo

from ....ir.types.shape import Shape
from .spelling import read_type

# Their members are made at run time, out of a type checker's sight.
ir: Any = _ir
passmanager: Any = _passmanager
stablehlo: Any = _stablehlo


# A context frees no constant until it dies, so it serves only so many programs. A small one counts as a tenth.
_USES_OF_A_CONTEXT = 10
_SMALL = 1 << 14  # bytes of text
_SMALL_SHARE = 0.1
_new_context = getattr(sys.modules[mlir.make_ir_context.__module__], "_create_ir_context", mlir.make_ir_context)
_latest = threading.local()


def recent_context() -> Any:
    """One that this thread's last few programs may share, since making one takes longer than lowering a small one."""
    if getattr(_latest, "uses", _USES_OF_A_CONTEXT) >= _USES_OF_A_CONTEXT:
        _latest.context = _new_context()
        _latest.uses = 0
    _latest.uses += 1
    _latest.is_unmeasured = True
    return _latest.context


def note_size(context: Any, nbytes: int) -> None:
    """Of the text of the program that has just used it."""
    if context is getattr(_latest, "context", None) and _latest.is_unmeasured and nbytes < _SMALL:
        _latest.uses -= 1 - _SMALL_SHARE
    _latest.is_unmeasured = False


def shape_of_type(mlir_type: Any) -> Shape:
    if isinstance(mlir_type, ir.TupleType):
        return Shape.tuple_of(shape_of_type(mlir_type.get_type(at)) for at in range(mlir_type.num_types))
    return read_type(str(mlir_type))
