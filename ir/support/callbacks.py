"""The kernel of one of JAX's callbacks. It holds nothing of the graph, so a stored program loads it alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class CallbackKernel(NamedTuple):
    function: Callable[..., Sequence[Any]]
    takes_tokens: Sequence[bool]
    gives_tokens: Sequence[bool]

    def __call__(self, *arrays: np.ndarray, **_: Any) -> tuple[np.ndarray, ...]:
        copies = (np.array(array, order="C") for array in arrays)
        values = self.function(*(None if is_token else next(copies) for is_token in self.takes_tokens))
        return tuple(np.asarray(value) for value, is_token in zip(values, self.gives_tokens) if not is_token)
