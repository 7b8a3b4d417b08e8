"""Ops that only pick other indices, as NumPy views. A broadcast leaves its new axes at size 1."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.types.shape import physical_order
from .source import PySource, Val, subscript


def crosses_layout(x: Instruction) -> bool:
    """Whether this is a broadcast whose result orders the operand's axes in another way than the operand does."""
    if x.op is not ops.broadcast or x.operands[0].shape.rank < 2:
        return False
    carried = [x.axis_maps()[0][axis] for axis in physical_order(x.operands[0].shape)]
    return carried != [axis for axis in physical_order(x.shape) if axis in carried]


def view(source: PySource, x: Instruction, base: Val, starts: Sequence[Val], tiled: Sequence[int]) -> Val:
    """`tiled` names the axes of `x` along which `base` is one tile already."""
    name = x.op.name
    if base.dims is None:
        return base
    if name in ("broadcast", "bitcast", "transpose"):
        return _moved(source, base, x.axis_maps()[0], x.shape.rank)
    if name == "reverse":
        parts = ["::-1" if axis in x.attrs["dimensions"] else ":" for axis in range(x.shape.rank)]
        return source.derive(base, subscript(parts), base.dims)
    parts = []
    dims = []
    for axis, (held, whole, size) in enumerate(zip(base.dims, x.operands[0].shape.dims, x.shape.dims)):
        kept = held == 1 or size == whole or axis in tiled
        dims.append(held if kept else size)
        if kept:
            parts.append(":")
        elif name == "slice":
            start, limit, stride = (x.attrs[key][axis] for key in ("starts", "limits", "strides"))
            parts.append(f"{start}:{limit}" + (f":{stride}" if stride > 1 else ""))
        else:
            parts.append(window(source, starts[axis], size, whole))
    if x.shape.size == 1:
        index = ", ".join(map(first_index, parts)) or "()"
        return Val(source.let("element", f"{base.name}[{index}]"), base.dtype, None)
    return source.derive(base, subscript(parts), dims, static=name == "slice")


def window(source: PySource, start: Val, size: int, whole: int) -> str:
    """The slice of a window whose start is clamped at run time."""
    if size == whole:
        return ":"
    corner = source.let("start", f"int({source.scalar(start).name})")
    source.line(f"if not 0 <= {corner} <= {whole - size}: {corner} = 0 if {corner} < 0 else {whole - size}")
    return f"{corner}:{corner} + {size}"


def first_index(part: str) -> str:
    return part.partition(":")[0] or "0"


def _moved(source: PySource, base: Val, targets: Sequence[int | None], rank: int) -> Val:
    """Axis i of `base` as axis `targets[i]` of `rank` axes. One with no target has size 1, and so do the new ones."""
    assert base.dims is not None
    kept = [axis for axis, target in enumerate(targets) if target is not None]
    places = [target for target in targets if target is not None]
    dims = [base.dims[kept[places.index(axis)]] if axis in places else 1 for axis in range(rank)]
    suffix = ""
    if len(kept) < len(targets):
        suffix += subscript([":" if axis in kept else "0" for axis in range(len(targets))] + ["..."] * (not kept))
    if places != sorted(places):
        suffix += f".transpose({', '.join(str(places.index(axis)) for axis in sorted(places))})"
    return source.derive(base, suffix + subscript([":" if axis in places else "None" for axis in range(rank)]), dims)
