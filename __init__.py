"""A tensor compiler in Python, with XLA's semantics. What this file exports is the public API."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from .frontend.export.entry import export
from .frontend.graphs import lax, numpy
from .frontend.graphs.arrays.namespaces import Finder as _Finder
from .frontend.graphs.optimizing.graph_passes import graph_pass
from .frontend.graphs.optimizing.optimize import optimize, rewrite
from .frontend.graphs.user_ops.register import register_op
from .frontend.jax import takeover as _takeover
from .frontend.jax.bridge.interop import from_jax, from_stablehlo, to_jax, to_stablehlo
from .frontend.jax.delegation import entry as _entry  # noqa: F401 (it implements hooks)
from .frontend.jax.delegation.transforms import grad, jacfwd, jacrev, jvp, value_and_grad, vjp, vmap
from .frontend.jax.takeover.switch import turn as _turn
from .frontend.jit.executable import compile
from .frontend.jit.jitted import jit
from .frontend.jit.tracing import metadata, trace
from .ir.core.registry import DEFAULT as ops
from .ir.core.registry import Registry
from .ir.module import Module
from .ir.plan.target import Target
from .ir.support.errors import Error
from .ir.text.parser import load, parse
from .ir.types.layout import Layout
from .ir.types.shape import Shape
from .ir.values.literal import Literal
from .ir.values.tensor import Tensor
from .passes.pipeline import PIPELINE as default_passes

__all__ = [
    "Error",
    "Layout",
    "Literal",
    "Module",
    "Registry",
    "Shape",
    "Target",
    "Tensor",
    "check",
    "compare",
    "compile",
    "default_passes",
    "diagnose",
    "explain",
    "export",
    "from_jax",
    "from_stablehlo",
    "grad",
    "graph_pass",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "lax",
    "load",
    "metadata",
    "numpy",
    "ops",
    "optimize",
    "parse",
    "profile",
    "register_op",
    "rewrite",
    "to_jax",
    "to_stablehlo",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
]

# No file at the root may be called numpy.py or random.py, so imports find these namespaces by another way.
# These four stay out of `__all__`, lest `from minormajor import *` hide their namesakes.
jax = _sys.modules[f"{__name__}.jax"] = _takeover
_sys.modules.update({f"{__name__}.numpy": numpy, f"{__name__}.lax": lax, f"{__name__}.lax.linalg": lax.linalg})
_sys.meta_path.insert(0, _Finder())
if _typing.TYPE_CHECKING:
    from jax import nn as nn
    from jax import random as random
    from jax import scipy as scipy

    from .frontend.reports.check.entry import check
    from .frontend.reports.compare.entry import compare
    from .frontend.reports.diagnose.entry import diagnose
    from .frontend.reports.explain.entry import explain
    from .frontend.reports.profile.entry import profile
else:
    nn, random, scipy = (_importlib.import_module(f"{__name__}.{name}") for name in ("nn", "random", "scipy"))

    def __getattr__(name: str) -> object:
        """The reports are a third of the package, and most programs ask for none."""
        if name not in ("check", "compare", "diagnose", "explain", "profile"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(f"{__name__}.frontend.reports.{name}.entry"), name)


def load_ipython_extension(_shell: object) -> None:
    """`%load_ext minormajor` is `mm.jax.enable()`."""
    _turn(is_on=True)


def unload_ipython_extension(_shell: object) -> None:
    _turn(is_on=False)


def __dir__() -> list[str]:
    return [*__all__, "jax", "nn", "random", "scipy"]
