"""A tensor compiler that one person can read, with XLA's semantics. What this file exports is the public API."""

import sys as _sys

from .frontend import lax, numpy
from .frontend.compare import compare
from .frontend.executable import compile
from .frontend.explain import explain
from .frontend.interop import from_jax, from_stablehlo, to_jax, to_stablehlo
from .frontend.jit import jit
from .frontend.optimize import optimize, rewrite
from .frontend.tracing import metadata, trace
from .frontend.user_ops.register import register_op
from .ir.errors import Error
from .ir.layout import Layout
from .ir.literal import Literal
from .ir.module import Module
from .ir.registry import DEFAULT as ops
from .ir.registry import Registry
from .ir.shape import Shape
from .ir.tensor import Tensor
from .ir.text.parser import load, parse

__all__ = [
    "Error",
    "Layout",
    "Literal",
    "Module",
    "Registry",
    "Shape",
    "Tensor",
    "compare",
    "compile",
    "explain",
    "from_jax",
    "from_stablehlo",
    "jit",
    "lax",
    "load",
    "metadata",
    "numpy",
    "ops",
    "optimize",
    "parse",
    "register_op",
    "rewrite",
    "to_jax",
    "to_stablehlo",
    "trace",
]

# No file at the root may be called numpy.py, so `import minormajor.numpy` finds it here.
_sys.modules.update({f"{__name__}.numpy": numpy, f"{__name__}.lax": lax})


def __dir__() -> list[str]:
    return __all__
