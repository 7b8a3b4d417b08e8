"""The ops that have a kernel of their own on this back end, because a benchmark showed the need."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.core.graph import Instruction
from .blocks import Kernel
from .convolution import convolution_kernel, convolution_scratch
from .indexing import gather_kernel, scatter_kernel
from .movement import pad_kernel
from .products import dot_kernel, dot_scratch
from .rows import argmax_kernel, sort_kernel, window_kernel

_KERNELS: dict[str, Callable[[Instruction], Kernel | None]] = {
    "convolution": convolution_kernel,
    "dot": dot_kernel,
    "gather": gather_kernel,
    "pad": pad_kernel,
    "reduce": argmax_kernel,
    "reduce-window": window_kernel,
    "scatter": scatter_kernel,
    "select-and-scatter": window_kernel,
    "sort": sort_kernel,
    "topk": sort_kernel,
}
_SCRATCH = {"convolution": convolution_scratch, "dot": dot_scratch}


def kernel_for(instruction: Instruction) -> Kernel | None:
    """A function of the operands and then of one array to fill for each result; or None, to use the reference kernel.

    Every array is dense in the layout of its shape. The caller silences NumPy's warnings.
    """
    choose = _KERNELS.get(instruction.op.name)
    return choose(instruction) if choose else None


def scratch_bytes(instruction: Instruction) -> int:
    """The memory for copies that a kernel makes of its operands and results, so that BLAS can take them."""
    measure = _SCRATCH.get(instruction.op.name)
    return measure(instruction) if measure else 0
