"""The lowering table: the ops that fuse with nothing and have a kernel here, because a benchmark showed the need."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from .blocks import Kernel
from .convolution import convolution_kernel, convolution_scratch
from .indexing import gather_kernel, scatter_kernel
from .movement import pad_kernel
from .products import dot_kernel, dot_scratch
from .rows import argmax_kernel, sort_kernel, window_kernel

_KERNELS: dict[Op, Callable[[Instruction], Kernel | None]] = {
    ops.convolution: convolution_kernel,
    ops.dot: dot_kernel,
    ops.gather: gather_kernel,
    ops.pad: pad_kernel,
    ops.reduce: argmax_kernel,
    ops.reduce_window: window_kernel,
    ops.scatter: scatter_kernel,
    ops.select_and_scatter: window_kernel,
    ops.sort: sort_kernel,
    ops.topk: sort_kernel,
}
_SCRATCH = {ops.convolution: convolution_scratch, ops.dot: dot_scratch}


def kernel_for(instruction: Instruction) -> Kernel | None:
    """A function of the operands and then of one array to fill for each result; or None, to use the reference kernel.

    Every array is dense in the layout of its shape. The caller silences NumPy's warnings.
    """
    choose = _KERNELS.get(instruction.op)
    return choose(instruction) if choose else None


def scratch_bytes(instruction: Instruction) -> int:
    """The memory for copies that a kernel makes of its operands and results, so that BLAS can take them."""
    measure = _SCRATCH.get(instruction.op)
    return measure(instruction) if measure else 0
