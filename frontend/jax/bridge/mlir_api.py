"""MLIR as jaxlib offers it. `jax.extend` has the same modules, but takes long to import."""

from __future__ import annotations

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


_USES_OF_A_CONTEXT = 10  # it frees no constant until it dies
_latest = threading.local()


def recent_context() -> Any:
    """One that this thread's last few programs may share, since making one takes longer than lowering a small one."""
    uses = getattr(_latest, "uses", 0)
    if uses % _USES_OF_A_CONTEXT == 0:
        _latest.context = mlir.make_ir_context()
    _latest.uses = uses + 1
    return _latest.context


def shape_of_type(mlir_type: Any) -> Shape:
    if isinstance(mlir_type, ir.TupleType):
        return Shape.tuple_of(shape_of_type(mlir_type.get_type(at)) for at in range(mlir_type.num_types))
    return read_type(str(mlir_type))
