"""Ops and custom calls whose meaning is given by other ops, so that no back end needs to know them."""

# ruff: noqa: F401 (each file registers what it defines)
from . import attention, batch_norm, block_scaling, calls, cublas, cudnn, ragged
from .meanings import with_meaning
