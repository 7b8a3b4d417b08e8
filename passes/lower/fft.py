"""FFTs that native kernels would be slow at, as other FFTs between elementwise ops that fuse."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.linalg import prime_factors
from ...ir.program.program import Program
from ...ir.program.trace import Value
from ...ir.types.dtypes import C64, real_type
from ...ir.types.layout import inverse, row_major
from ..cleanup.rewriting import apply_rules
from .building import like, on_tracers

_LARGEST_RADIX = 61  # a pass for the prime p costs p for each element; near here, two more FFTs cost less
_LONGEST_IN_CACHE = 8192  # of an axis that is transformed whole in each lane of a vector
# So few rows leave most lanes idle, which matters once they are this long.
_FEW_ROWS = 3
_LONG_ROW = 512


def expand_fft(program: Program) -> bool:
    return apply_rules(program, {"fft": [simpler_transforms]}, "expand-fft")


@on_tracers
def simpler_transforms(x: Instruction, operand: Value) -> Value | None:
    """fft(x) -> transforms of one axis, on complex numbers, of lengths that have only small factors"""
    kind = x.attrs["fft_type"]
    lengths = x.attrs["fft_length"]
    if not (x.shape.size and operand.size):
        return None
    has_large_prime = max(prime_factors(math.lcm(*lengths)), default=1) > _LARGEST_RADIX
    is_long = max(lengths) > _LONGEST_IN_CACHE
    is_lonely = math.prod(x.shape.dims[:-1]) <= _FEW_ROWS and lengths[-1] >= _LONG_ROW
    if len(lengths) == 1 and kind in ("FFT", "IFFT"):
        return _by_convolution(operand, kind) if has_large_prime else None
    if not (has_large_prime or is_long or is_lonely):
        return None
    if len(lengths) > 1:
        return _axis_by_axis(operand, kind, lengths)
    return _of_reals(operand) if kind == "RFFT" else _to_reals(operand, lengths[0])


def _transform(x: Value, kind: str) -> Value:
    return ops.fft(x, fft_type=kind, fft_length=x.shape[-1:])


def _axis_by_axis(x: Value, kind: str, lengths: Sequence[int]) -> Value:
    def last_axis(x: Value) -> Value:
        return ops.fft(x, fft_type=kind, fft_length=lengths[-1:])

    x = x if kind == "IRFFT" else last_axis(x)
    for axis in range(x.ndim - len(lengths), x.ndim - 1):
        order = (*range(axis), *range(axis + 1, x.ndim), axis)
        moved = _transform(ops.transpose(x, dimensions=order), kind.replace("R", ""))
        x = ops.transpose(moved, dimensions=inverse(order))
    return last_axis(x) if kind == "IRFFT" else x


# These work along the last axis.


def _in_each_row(row: np.ndarray, x: Value) -> Value:
    return ops.broadcast(row, dims=x.shape, dimensions=(x.ndim - 1,))


def _times(x: Value, row: np.ndarray) -> Value:
    return ops.multiply(x, _in_each_row(row.astype(x.dtype), x))


def _part(x: Value, start: int, stop: int, step: int = 1) -> Value:
    others = x.ndim - 1
    return ops.slice_(x, starts=(*[0] * others, start), limits=(*x.shape[:-1], stop), strides=(*[1] * others, step))


def _padded(x: Value, length: int) -> Value:
    none = (0,) * x.ndim
    return ops.pad(x, np.zeros((), x.dtype), low=none, high=(*none[1:], length - x.shape[-1]), interior=none)


def _mirrored(x: Value) -> Value:
    """Reversed, and conjugated."""
    backwards = ops.reverse(x, dimensions=(x.ndim - 1,))
    return ops.complex_(ops.real(backwards), ops.negate(ops.imag(backwards)))


def _by_convolution(x: Value, kind: str) -> Value:
    """Bluestein's method: as 2jk = j² + k² - (k - j)², the transform is a convolution, which may be of any length."""
    length = x.shape[-1]
    longer = _smooth_from(2 * length - 1)
    turn = np.pi / length * (-1j if kind == "FFT" else 1j)
    chirp = np.exp(turn * (np.arange(length, dtype=np.int64) ** 2 % (2 * length)))
    kernel = np.concatenate([chirp, np.zeros(longer - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _times(_transform(_padded(_times(x, chirp), longer), "FFT"), np.fft.fft(kernel))
    return _times(_part(_transform(spectrum, "IFFT"), 0, length), chirp if kind == "FFT" else chirp / length)


def _smooth_from(least: int) -> int:
    """A length that has a kernel for each of its factors, and wastes at most a quarter."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))


def _untangled(z: Value, mirrored: Value, length: int, sign: int) -> Value:
    """Between the spectrum of `length` reals, and that of half as many complex numbers with the same memory."""
    turns = 0.5j * sign * np.exp(2j * np.pi * sign / length * np.arange(z.shape[-1]))
    total = ops.add(z, mirrored)
    mean = ops.complex_(*(ops.multiply(part, like(0.5, part)) for part in (ops.real(total), ops.imag(total))))
    return ops.add(mean, _times(ops.subtract(z, mirrored), turns))


def _of_reals(x: Value) -> Value:
    length = x.shape[-1]
    if length % 2:
        return _part(_transform(ops.convert(x, dtype=np.result_type(x.dtype, C64)), "FFT"), 0, length // 2 + 1)
    z = _transform(ops.complex_(_part(x, 0, length, 2), _part(x, 1, length, 2)), "FFT")
    z = ops.concatenate(z, _part(z, 0, 1), dimension=x.ndim - 1)
    return _untangled(z, _mirrored(z), length, sign=-1)


def _to_reals(x: Value, length: int) -> Value:
    counts = np.arange(x.shape[-1])
    has_twin = 2 * counts % length > 0  # the others are real in any real signal's spectrum
    zeros = ops.broadcast(np.zeros((), real_type(x.dtype)), dims=x.shape, dimensions=())
    x = ops.complex_(ops.real(x), ops.select(_in_each_row(has_twin, x), ops.imag(x), zeros))
    if length % 2:
        return ops.real(_transform(_padded(_times(x, 1 + has_twin), length), "IFFT"))
    half = length // 2
    z = _transform(_untangled(_part(x, 0, half), _mirrored(_part(x, 1, half + 1)), length, sign=1), "IFFT")
    order = row_major(x.ndim).minor_to_major
    return ops.bitcast(z, dtype=zeros.dtype, dims=(*x.shape[:-1], length), operand_order=order, order=order)
