"""Which products multiply two bf16 in each lane. The instruction flushes subnormals: see `gemm.unless_tiny`."""

from __future__ import annotations

import ml_dtypes

from ...ir.plan.machine import Machine
from ...ir.types.dtypes import BF16, F32, KIND, DType
from .elements import TINY
from .matrices import Product
from .methods import best_method

_PAIRING_FEATURES = frozenset({"avx512bf16", "sse4a"})  # pairs double the speed of AMD's CPUs, which alone have SSE4a
_THIN = 16  # of m, n or k, with which packing takes longer than pairs save
_LEAST_PAIRED = 1 << 18  # multiply-adds in one matrix product


def in_pairs(product: Product, machine: Machine) -> Product | None:
    """None unless that pays."""
    wide, a, b, *_ = product
    _, m, n, k = product.sizes
    large = min(m, n, k) > _THIN and m * n * k >= _LEAST_PAIRED
    narrow = wide == F32 and _fits_bf16(a.dtype) and _fits_bf16(b.dtype)
    paired = product.in_groups(BF16, BF16) if machine.features >= _PAIRING_FEATURES and large and narrow else None
    if paired and b.mapped and best_method(product, machine).cycles < best_method(paired, machine).cycles:
        return None  # its run may be too short for a vector of pairs
    return paired


def _fits_bf16(dtype: DType) -> bool:
    if dtype.itemsize > 1:
        return dtype == BF16
    return KIND[dtype] != "f" or float(ml_dtypes.finfo(dtype).smallest_subnormal) >= TINY
