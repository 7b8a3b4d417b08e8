"""What to tell a user whose argument lies in memory otherwise than the program takes it."""

from __future__ import annotations

import sys
import traceback
import warnings

import numpy as np

from ...ir.support.errors import printable, user_location
from ...ir.types.layout import inverse
from ...ir.types.shape import Shape, order_of, physical_order

WARNED_FROM = 1 << 20  # bytes: a smaller array is copied within the cache, in tens of microseconds


def layout_name(shape: Shape) -> str:
    order = physical_order(shape)
    if order == tuple(sorted(order, reverse=True)):
        return "row-major"
    return "column-major" if order == tuple(sorted(order)) else f"in the layout {shape.layout}"


def conversion(name: str, shape: Shape) -> str:
    """NumPy code that gives an array this layout."""
    major_to_minor = order_of(shape)[::-1]
    simple = {"row-major": f"np.ascontiguousarray({name})", "column-major": f"np.asfortranarray({name})"}
    return simple.get(layout_name(shape), f"{name}.transpose{major_to_minor}.copy().transpose{inverse(major_to_minor)}")


def warn_of_copy(name: str, array: np.ndarray, shape: Shape) -> None:
    name = printable(name)
    message = (
        f"`{name}` is copied on every call ({array.nbytes:,} bytes), since the program takes it dense and "
        f"{layout_name(shape)}: convert it once with {conversion(name, shape)}, or give its layout in in_layouts"
    )
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    users_file = user_location().file
    warnings.warn(message, stacklevel=next((level for level, file in enumerate(files, 1) if file == users_file), 1))
