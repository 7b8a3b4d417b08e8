"""The op set under the names of `jax.lax`: no promotion, and no broadcasting between ranks."""

# ruff: noqa: F403
import typing as _typing

if _typing.TYPE_CHECKING:  # so that editors see the names that are delegated to JAX
    from jax.lax import *  # pyright: ignore[reportWildcardImportFromLibrary]

from ..arrays.namespaces import delegating as _delegating
from . import control, effects, elementwise, linalg, movement, products, reductions, scattering, special
from .control import *
from .effects import *
from .elementwise import *
from .movement import *
from .products import *
from .reductions import *
from .scattering import *
from .special import *

__all__ = ["linalg"]
__all__ += control.__all__
__all__ += effects.__all__
__all__ += elementwise.__all__
__all__ += movement.__all__
__all__ += products.__all__
__all__ += reductions.__all__
__all__ += scattering.__all__
__all__ += special.__all__

globals().update(_delegating(__name__, "lax"))
