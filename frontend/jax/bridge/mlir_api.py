"""MLIR as jaxlib offers it. `jax.extend` has the same modules, but takes long to import."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir as _ir
from jaxlib.mlir import passmanager as _passmanager
from jaxlib.mlir.dialects import stablehlo as _stablehlo

from ....ir.types.shape import Shape
from .spelling import read_type

# Their members are made at run time, out of a type checker's sight.
ir: Any = _ir
passmanager: Any = _passmanager
stablehlo: Any = _stablehlo


def shape_of_type(mlir_type: Any) -> Shape:
    if isinstance(mlir_type, ir.TupleType):
        return Shape.tuple_of(shape_of_type(mlir_type.get_type(at)) for at in range(mlir_type.num_types))
    return read_type(str(mlir_type))
