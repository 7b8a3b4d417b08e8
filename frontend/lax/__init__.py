"""The op set under the names of `jax.lax`: no promotion, and no broadcasting between ranks."""

# ruff: noqa: F403
from . import control, elementwise, movement, products, reductions, scattering
from .control import *
from .elementwise import *
from .movement import *
from .products import *
from .reductions import *
from .scattering import *

_FAMILIES = control, elementwise, movement, products, reductions, scattering
__all__ = sorted(name for family in _FAMILIES for name in family.__all__)
