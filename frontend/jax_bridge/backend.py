"""The `xla` back end: the graph handed to JAX, on its default device or wherever the arguments lie."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from ...ir.module import Module
from ...ir.values.memory import copy_of, require_fits
from .functions import JaxFunction
from .sources import jax_errors


class XlaProgram:
    def __init__(self, module: Module) -> None:
        require_fits(module.result_shape.nbytes or 0, module.result_shape)
        self._compiled = JaxFunction(module)

    @property
    def source(self) -> str:
        return self._compiled.program.text()

    def __call__(self, *leaves: Any) -> list[np.ndarray]:
        """JAX reads NumPy's strides on the way in. On the way out, one copy gives each result its layout."""
        with jax_errors("XLA cannot run this module"), jax.enable_x64():
            values = self._compiled.function(*leaves)
            pairs = zip(values, self._compiled.result_shape.leaves())
            return [copy_of(np.asarray(value.block_until_ready()), leaf) for value, leaf in pairs]
