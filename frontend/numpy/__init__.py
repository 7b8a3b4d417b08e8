"""The functions of `jax.numpy`, with 64-bit types: recorded inside a trace, and computed at once outside one."""

# ruff: noqa: F403
from typing import TYPE_CHECKING, Any

from numpy import dtype, e, euler_gamma, inf, nan, ndarray, newaxis, pi

from . import creation, element_types, elementwise, indexing, methods, products, reductions, searching, shaping
from .creation import *
from .element_types import *
from .elementwise import *
from .indexing import *
from .products import *
from .reductions import *
from .searching import *
from .shaping import *

_FAMILIES = creation, element_types, elementwise, indexing, products, reductions, searching, shaping
__all__ = ["dtype", "e", "euler_gamma", "inf", "nan", "ndarray", "newaxis", "pi"]
__all__ += sorted([*element_types.TYPE_NAMES, *(name for family in _FAMILIES for name in family.__all__)])

globals().update(element_types.TYPE_NAMES)
methods.attach()


def __dir__() -> list[str]:
    return __all__


if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...  # the names of element types
