"""What a step costs on this back end, counted and not timed, so that `auto` decides alike in every run.

The unit is a nanosecond of a typical machine. The figures were fitted to the steps of `benchmarks/workloads.py` and of
real libraries' programs, on two cores of an AMD Zen 3; `benchmarks/auto.py` shows how well they hold.
"""

from __future__ import annotations

import math

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in, walk
from ...ir.core.registry import Op
from ...ir.core.traits import Trait
from ...ir.plan.steps import Step
from ...ir.plan.tiling import is_view, space_of
from ...ir.types.dtypes import KIND, is_narrow_float

CALL = 1_100  # of one NumPy function on a small array
BLOCK = 150  # to count, and to go round a loop
_SCALAR_OP = 350
_PER_BYTE = 0.08  # of an array that a ufunc or a copy writes
_PER_NARROW_FLOAT = 1.8  # to widen and round it
_KERNEL = 8_000  # to enter a kernel of our own
_REFERENCE = 70_000  # and a reference kernel
_PER_BODY_OP = 30_000  # that a reference kernel interprets
_MULTIPLY_ADDS = 25  # of f32 in a nanosecond
_PER_UNFOLDED = 0.6  # element of a convolution's patches
_PER_MATRIX = 300  # of a stack
_PER_FACTORED = 10_000  # matrix, for which Python calls LAPACK

# For each element, beside its bytes.
_PER_ELEMENT: dict[Op, float] = {
    **dict.fromkeys((ops.exponential, ops.log, ops.tanh, ops.sine, ops.cosine, ops.logistic, ops.rsqrt), 1.5),
    **dict.fromkeys((ops.log_plus_one, ops.exponential_minus_one, ops.erf, ops.atan2, ops.tan, ops.cbrt), 5),
    **dict.fromkeys((ops.power, ops.remainder, ops.sinh, ops.cosh, ops.asin, ops.acos, ops.asinh, ops.atanh), 8),
    **dict.fromkeys((ops.select, ops.maximum, ops.minimum, ops.divide), 0.5),
    ops.reduce: 0.9,
    ops.pad: 2,
    ops.reduce_window: 3,
    ops.threefry: 25,
    ops.gather: 2,
    ops.scatter: 4,
    ops.sort: 6,
    ops.partial_sort: 6,
    ops.fft: 4,
}
_OTHER_PER_ELEMENT = 1.5  # of the operands and results of any other kernel
_CALLS: dict[Op, int] = {ops.threefry: 150, ops.maximum: 3, ops.minimum: 3, ops.reduce: 6, ops.select: 2}


def fusion_work(step: Step) -> int:
    return round(sum(map(_member_work, step.fusion.members)))


def _member_work(x: Instruction) -> float:
    space = space_of(x)
    calls = _CALLS.get(x.op, 1)
    if is_view(x):
        return _SCALAR_OP if x.op is ops.dynamic_slice else 0
    if space.size == 1 and calls < _CALLS[ops.threefry]:
        return _SCALAR_OP * calls
    per_element = _PER_BYTE * space.dtype.itemsize + _PER_ELEMENT.get(x.op, 0)
    if is_narrow_float(space.dtype):
        return 3 * CALL * calls + space.size * (per_element + _PER_NARROW_FLOAT)
    return CALL * calls + space.size * per_element


def copy_work(nbytes: int) -> int:
    return round(_SCALAR_OP + _PER_BYTE * nbytes)


def kernel_work(x: Instruction, is_reference: bool) -> int:
    """Of a step that is one call of a kernel."""
    shapes = leaves_in([x, *x.operands])
    entry = _REFERENCE + _PER_BODY_OP * len(walk([x])[1:]) // 3 if is_reference else _KERNEL
    if x.has(Trait.CONTRACTS):
        return round(entry + _product_work(x) + _PER_BYTE * sum(shape.nbytes for shape in shapes))
    if x.op in (ops.gather, ops.scatter):  # they touch only their windows
        windows = x if x.op is ops.gather else x.update
        return round(entry + windows.shape.size * _PER_ELEMENT[x.op] * (5 if is_reference else 1))
    elements = sum(shape.size for shape in shapes)
    if x.op.builtin and (x.op.target or x.op in (ops.cholesky, ops.triangular_solve)) and shapes[0].rank >= 2:
        *batch, rows, columns = x.operands[0].shape.dims if x.operands[0].shape.rank >= 2 else shapes[0].dims
        entry += math.prod(batch) * (_PER_FACTORED + rows * columns * min(rows, columns) // _MULTIPLY_ADDS)
    return round(entry + elements * _PER_ELEMENT.get(x.op, _OTHER_PER_ELEMENT))


def _product_work(x: Instruction) -> float:
    lhs, rhs, *_ = (operand.shape for operand in x.operands)
    is_dot = x.op is not ops.convolution
    if is_dot:
        depth = x.reduction_size
        matrices = math.prod(lhs.dims[axis] for axis in x.attrs["lhs_batch_dims"]) if depth > 1 else 0
    else:
        depth = rhs.size // max(rhs.dims[x.attrs["rhs_spec"][0]], 1)
        matrices = x.attrs["feature_group_count"] * x.attrs["batch_group_count"]
    slowdown = max(x.shape.dtype.itemsize // 4, 1) * (1 if KIND[x.shape.dtype] in "fc" else 20)  # integers have no BLAS
    multiply_adds = x.shape.size * depth
    taps = 0 if is_dot else math.prod(rhs.dims[axis] for axis in x.attrs["rhs_spec"][2:])
    unfolding = min(_PER_UNFOLDED * lhs.size * taps, multiply_adds)
    return slowdown * multiply_adds / _MULTIPLY_ADDS + _PER_MATRIX * matrices + unfolding
