"""The lowering table: the ops that fuse with nothing and have a kernel here, which at least doubles their speed."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from .argmax import argmax_kernel
from .blocks import Kernel
from .products import dot_kernel, dot_scratch
from .scatter import scatter_kernel

_KERNELS: dict[Op, Callable[[Instruction], Kernel | None]] = {
    ops.dot: dot_kernel,
    ops.reduce: argmax_kernel,
    ops.scatter: scatter_kernel,
}


def kernel_for(instruction: Instruction) -> Kernel | None:
    """A function of the operands and then of one array to fill for each result; or None, to use the reference kernel.

    Every array is dense in the layout of its shape. The caller silences NumPy's warnings.
    """
    choose = _KERNELS.get(instruction.op)
    return choose(instruction) if choose else None


def scratch_bytes(instruction: Instruction) -> int:
    """The memory for copies that a kernel makes of its operands and results, so that BLAS can take them."""
    return dot_scratch(instruction) if instruction.op is ops.dot else 0
