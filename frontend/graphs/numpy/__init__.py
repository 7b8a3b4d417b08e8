"""The functions of `jax.numpy`, with 64-bit types: recorded inside a trace, and computed at once outside one."""

# ruff: noqa: F403
import typing as _typing

if _typing.TYPE_CHECKING:  # so that editors see the names that are delegated to JAX
    from jax.numpy import *  # pyright: ignore[reportWildcardImportFromLibrary]
else:
    from numpy import dtype, e, euler_gamma, inf, nan, newaxis, pi

from ..arrays.namespaces import delegating as _delegating
from . import (
    creation,
    element_types,
    elementwise,
    indexing,
    methods,  # noqa: F401 (tracers get their methods there)
    padding,
    products,
    reductions,
    scalar_types,
    searching,
    shaping,
)
from .creation import *
from .element_types import *
from .elementwise import *
from .indexing import *
from .padding import *
from .products import *
from .reductions import *
from .scalar_types import *
from .searching import *
from .shaping import *

__all__ = ["dtype", "e", "euler_gamma", "inf", "nan", "newaxis", "pi"]
__all__ += creation.__all__
__all__ += element_types.__all__
__all__ += elementwise.__all__
__all__ += indexing.__all__
__all__ += padding.__all__
__all__ += products.__all__
__all__ += reductions.__all__
__all__ += scalar_types.__all__
__all__ += searching.__all__
__all__ += shaping.__all__

globals().update(scalar_types.BY_NAME)  # with any that a newer ml_dtypes adds

globals().update(_delegating(__name__, "numpy"))
