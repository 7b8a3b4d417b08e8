"""The `xla` back end: the graph handed to JAX, on its default device or wherever the arguments lie."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from ....ir.program.program import Program
from ....ir.values.memory import copy_of, require_fits
from ..real_xla import real_xla
from .functions import JaxFunction
from .sources import jax_errors


class XlaRunner:
    def __init__(self, program: Program, keeps_layouts: bool) -> None:
        require_fits(program.result_shape.nbytes or 0, program.result_shape)
        self._compiled = JaxFunction(program, keeps_layouts)

    @property
    def source(self) -> str:
        return self._compiled.stablehlo.text()

    def run(self, *leaves: Any) -> list[np.ndarray]:
        """JAX reads NumPy's strides on the way in. On the way out, one copy gives each result its layout."""
        with jax_errors("XLA cannot run this module"), jax.enable_x64(), real_xla():
            values = self._compiled.function(*leaves)
            pairs = zip(values, self._compiled.result_shape.leaves())
            return [copy_of(np.asarray(value.block_until_ready()), leaf) for value, leaf in pairs]
