"""A program compiled for one kind of call, and the way from a call's leaves to the arrays that it runs on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...ir.program.program import ArgumentName
from ...ir.support.errors import BadShape, BadValue
from ...ir.types import dtypes
from ...ir.types.convert import convert
from ...ir.types.shape import Shape, shape_of
from ...ir.values.arrays import weakly_fits
from ...ir.values.memory import copy_of, is_ready
from ...ir.values.sharing import read_elsewhere
from ...ir.values.tensor import Tensor, as_argument, may_reuse
from .builds import Compiled
from .entry_copies import WARNED_FROM, warn_of_copy
from .tracing import argument_array, describe

Rebuild = Callable[[Sequence[np.ndarray]], Any]  # what the caller gets, from the results' leaves
Guard = Callable[[tuple[Any, ...], dict[str, Any]], Sequence[Any] | None]

_PYTHON_SCALARS = (bool, int, float, complex)
_NARROWER = {dtypes.F64: dtypes.F32, dtypes.C128: dtypes.C64, dtypes.S64: dtypes.S32, dtypes.U64: dtypes.U32}


class Specialization:
    def __init__(self, compiled: Compiled, rebuild: Rebuild, intake: Intake) -> None:
        self.compiled = compiled
        self.rebuild = rebuild
        self.intake = intake
        self.guard: Guard = _knows_no_call

    @property
    def has_guard(self) -> bool:
        return self.guard is not _knows_no_call


def _knows_no_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    return None


class Intake:
    """Checks and converts leaves, and copies those that the program cannot run on as they are.

    Only where the caller `donates` may the program write over the leaves that it takes to be donated. A leaf
    whose size varies in `shapes` is left in any layout.
    """

    def __init__(
        self,
        compiled: Compiled,
        donates: bool,
        names: Callable[[], Sequence[ArgumentName]],
        shapes: Sequence[Shape] | None = None,
    ) -> None:
        build = compiled.build  # a later build keeps this one's layouts
        self.shapes = build.parameters if shapes is None else shapes
        self.overwritten = build.program.donated if build.backend.takes_layouts else frozenset[int]()
        self._donates = donates
        self._names = names
        self._has_warned = False
        self._narrowed = build.program.narrowed
        self._backend = build.backend

    def arrays(self, leaves: Sequence[Any], unchecked: Iterable[int]) -> list[Any]:
        """All the leaves but those numbered in `unchecked` are known to be arrays that the program can read."""
        # First, since the view that a Tensor gives below would count as one more user of its memory.
        spared = {at for at in self.overwritten if not (self._donates and _may_donate(leaves[at]))}
        arrays = list(leaves)
        for at in unchecked:
            shape = self.shapes[at]
            array = checked(at, leaves[at], shape, at in self._narrowed, self._backend.takes_devices)
            if self._backend.takes_layouts and shape.is_static and not is_ready(array, shape):
                self._warn_once(at, array)
                array = copy_of(array, shape)
                spared.discard(at)
            arrays[at] = array
        if self.overwritten:
            for at in spared | read_elsewhere(arrays, self.overwritten):
                arrays[at] = copy_of(arrays[at], self.shapes[at])
        return arrays

    def _warn_once(self, number: int, array: np.ndarray) -> None:
        if array.nbytes >= WARNED_FROM and not self._has_warned:
            self._has_warned = True
            names = self._names()
            warn_of_copy(names[number].text if names else f"args[{number}]", array, self.shapes[number])


def _may_donate(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return may_reuse(leaf)
    return isinstance(leaf, np.ndarray) and leaf.flags.writeable


def checked(number: int, leaf: Any, wanted: Shape, narrows: bool, takes_devices: bool) -> Any:
    """The leaf as an array of the type and sizes that its parameter wants, in any layout."""
    if takes_devices and hasattr(leaf, "sharding"):
        array = leaf
        given = describe(leaf)
    else:
        array = as_argument(leaf) if isinstance(leaf, Tensor) else argument_array(leaf)
        if narrows and array.dtype in _NARROWER and _NARROWER[array.dtype] == wanted.dtype:
            array = _narrowed(number, array)
        elif type(leaf) in _PYTHON_SCALARS and weakly_fits(array.dtype, wanted.dtype):
            converted = convert(array, wanted.dtype)
            if dtypes.KIND[wanted.dtype] in "fc" or int(converted) == leaf:
                array = converted
        if array.dtype == wanted.dtype and array.shape == wanted.dims:
            return array
        given = shape_of(array)
    if given != wanted.without_layout() and not wanted.is_compatible_with(given):
        past = any(bound is not None and size > bound for size, bound in zip(given.dims, wanted.bounds))
        raise BadShape(f"argument {number} is {given}, {'past the bound of' if past else 'but must be'} {wanted}")
    return array


def _narrowed(number: int, array: np.ndarray) -> np.ndarray:
    """In 32 bits, as JAX would take it. But where JAX would wrap an integer around, we refuse."""
    dtype = _NARROWER[array.dtype]
    if array.dtype.kind in "iu" and array.size:
        low, high = dtypes.integer_range(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not low <= extreme <= high:
                raise BadValue(
                    f"argument {number} holds {extreme}, which does not fit in the {dtypes.NAME[dtype]} that JAX "
                    "traced it as: turn on jax_enable_x64"
                )
    with np.errstate(all="ignore"):
        return array.astype(dtype)
