"""The op set under the names of `jax.lax`: no promotion, and no broadcasting between ranks."""

# ruff: noqa: F403
from . import control, effects, elementwise, linalg, movement, products, reductions, scattering, special
from .control import *
from .effects import *
from .elementwise import *
from .movement import *
from .products import *
from .reductions import *
from .scattering import *
from .special import *

_FAMILIES = control, effects, elementwise, movement, products, reductions, scattering, special
__all__ = ["linalg"]
__all__ += sorted(name for family in _FAMILIES for name in family.__all__)


def __dir__() -> list[str]:
    return __all__
