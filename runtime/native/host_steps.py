"""The steps that native code leaves to Python: users' kernels, callbacks and feeds, and any op with no lowering."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.support.callbacks import CallbackKernel
from ...ir.types.layout import flatten, laid_out, unflatten
from ...ir.types.shape import Shape, order_of


class Place(NamedTuple):
    """Where an array lies: in the memory that a slot of the frame points at, or with no slot in the arena."""

    slot: int | None
    offset: int
    shape: Shape
    is_fed: bool = False  # the step that writes it brings its memory, as an infeed does


class HostStep(NamedTuple):
    reads: Sequence[Place]
    writes: Sequence[Place]
    kernel: Callable[..., Any]  # from the arrays that it reads to those that it writes
    takes_results: bool = False  # or else it is given both, and fills the second

    @property
    def is_callback(self) -> bool:
        return isinstance(self.kernel, CallbackKernel)


class HostCall:
    """Runs host steps on the very buffers that native code uses. `slots` is that part of the call's frame."""

    def __init__(
        self, steps: Mapping[int, HostStep], arena: np.ndarray, slots: np.ndarray, constants: Mapping[int, np.ndarray]
    ) -> None:
        self._steps = steps
        self._slots = slots
        self._held: dict[int | None, np.ndarray] = {None: arena, **constants}  # and later the bytes of what is fed

    def run(self, number: int, bytes_in: Callable[[int, int], np.ndarray]) -> None:
        """`bytes_in(slot, nbytes)` gives at least that much of the memory of an argument or a result."""
        step = self._steps[number]
        # One view for each, so that a kernel can tell when it works in place.
        in_memory = (*step.reads, *(place for place in step.writes if not place.is_fed))
        views = {place: self._view(place, bytes_in) for place in in_memory}
        operands = [views[place] for place in step.reads]
        with np.errstate(all="ignore"):
            if step.takes_results:
                step.kernel(*operands, *(views[place] for place in step.writes))
                return
            for place, value in zip(step.writes, step.kernel(*operands)):
                if place.is_fed:
                    self._held[place.slot] = bytes_of(value, place.shape)
                    self._slots[place.slot] = self._held[place.slot].ctypes.data
                else:
                    views[place][...] = value

    def _view(self, place: Place, bytes_in: Callable[[int, int], np.ndarray]) -> np.ndarray:
        slot, offset, shape, _ = place
        memory = self._held[slot] if slot is None or slot in self._held else bytes_in(slot, offset + shape.nbytes)
        return unflatten(memory[offset:][: shape.nbytes].view(shape.dtype), shape.dims, order_of(shape))


def bytes_of(values: np.ndarray, shape: Shape) -> np.ndarray:
    """An array's memory in the layout of `shape`. It is not copied if it lies so already."""
    order = order_of(shape)
    aligned = np.require(laid_out(values, order), requirements=["ALIGNED"])
    return np.ascontiguousarray(flatten(aligned, order)).view(np.uint8)
