"""Fourier transforms, triangular systems, Cholesky factors, and the sparse product that JAX calls on the CPU."""

from __future__ import annotations

import numpy as np

from ..core.registry import Layouts, apply, define
from ..support.errors import BadIndex, require
from ..types.convert import convert, widen
from ..types.dtypes import C64, C128, F32, F64, KIND, Array, DType, real_type
from ..types.shape import Ints, Shape, array_shape
from .lapack import ROUTINES
from .reductions import running_type
from .rules import ranked, require_kind, static

_TRANSFORMS = {"FFT": "fftn", "IFFT": "ifftn", "RFFT": "rfftn", "IRFFT": "irfftn"}
_TRANSPOSES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}


def _fft_shape(x: Shape, *, fft_type: str, fft_length: Ints) -> Shape:
    require(fft_type in _TRANSFORMS, "fft_type {!r} is none of {}", fft_type, list(_TRANSFORMS))
    require(1 <= len(fft_length) <= 3, "it transforms one to three axes, not {}", len(fft_length))
    require(x.dtype in ((F32, F64) if fft_type == "RFFT" else (C64, C128)), "{} is not defined on {}", fft_type, x)
    batch = ranked(x).with_rank_at_least(len(fft_length)).dims[: -len(fft_length)]
    full = (*batch, *fft_length)
    half = (*full[:-1], full[-1] and full[-1] // 2 + 1)
    wanted = x.with_dims(half if fft_type == "IRFFT" else full)
    require(x.is_compatible_with(wanted), "fft_length {} needs {}", list(fft_length), wanted)
    dtype = real_type(x.dtype) if fft_type == "IRFFT" else np.result_type(x.dtype, C64)
    return array_shape(dtype, half if fft_type == "RFFT" else full)


@define("fft", "x: T -> y", "fft_type: string", "fft_length: list(int)", shape=_fft_shape, layouts=Layouts.ROW_MAJOR)
def fft(x: Array, *, fft_type: str, fft_length: Ints) -> Array:
    """The discrete Fourier transform of the last axes."""
    result = _fft_shape(array_shape(x.dtype, x.shape), fft_type=fft_type, fft_length=fft_length)
    if not x.size:
        return np.zeros(result.dims, result.dtype)
    wide = np.ascontiguousarray(x, np.result_type(x.dtype, F64))
    return convert(getattr(np.fft, _TRANSFORMS[fft_type])(wide, fft_length, range(-len(fft_length), 0)), result.dtype)


def prime_factors(length: int) -> list[int]:
    """In rising order. They decide how a transform of this length is best computed."""
    factors = []
    prime = 2
    while prime * prime <= length:
        if length % prime:
            prime += 1
        else:
            factors.append(prime)
            length //= prime
    return [*factors, length] if length > 1 else factors


def _square(a: Shape) -> Shape:
    require_kind(ranked(a).with_rank_at_least(2), "fc")
    rows, columns = a.dims[-2:]
    require(None in (rows, columns) or rows == columns, "the matrices of {} must be square", a)
    return a


def _triangular_solve_shape(a: Shape, b: Shape, *, left_side: bool, transpose_a: str, **_: bool) -> Shape:
    require(transpose_a in _TRANSPOSES, "transpose_a {!r} is none of {}", transpose_a, list(_TRANSPOSES))
    *batch, size, _columns = _square(a).dims
    wanted = a.with_dims((*batch, size, None) if left_side else (*batch, None, size))
    require(b.is_compatible_with(wanted), "the right-hand side must be {}", wanted)
    return b.merge(wanted)


def solve_letters(*, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str) -> dict[str, int]:
    """The attributes of a triangular solve, as BLAS's routine takes them."""
    letters = {
        "side": "RL"[left_side],
        "uplo": "UL"[lower],
        "diag": "NU"[unit_diagonal],
        "trans_x": _TRANSPOSES[transpose_a],
    }
    return {name: ord(letter) for name, letter in letters.items()}


@define(
    "triangular-solve",
    "a: T, b: T -> x: T",
    "left_side: bool = false",
    "lower: bool = false",
    "unit_diagonal: bool = false",
    "transpose_a: string = 'NO_TRANSPOSE'",
    shape=_triangular_solve_shape,
    layouts=Layouts.FREE,
)
def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Array:
    """The x for which op(a) x = b, or x op(a) = b. It reads one triangle of `a`."""
    letters = solve_letters(left_side=left_side, lower=lower, unit_diagonal=unit_diagonal, transpose_a=transpose_a)
    wide = [widen(a), widen(b)]
    return convert(apply(ROUTINES["trsm", wide[0].dtype], wide, letters), a.dtype)


def not_positive_definite(dtype: DType) -> np.generic:
    """Each element of the factor of such a matrix."""
    return dtype.type(complex(np.nan, np.nan) if KIND[dtype] == "c" else np.nan)


@define("cholesky", "a: T -> y: T", "lower: bool = false", shape=lambda a, *, lower: _square(a), layouts=Layouts.FREE)
def cholesky(a: Array, *, lower: bool) -> Array:
    """The triangular factor of one triangle of `a`; all NaN for a matrix that is not positive definite."""
    wide = widen(a)
    factor, info = apply(ROUTINES["potrf", wide.dtype], [wide], {"uplo": ord("UL"[lower])})
    failure = not_positive_definite(wide.dtype)
    return convert(np.where(info[..., None, None] == 0, (np.tril if lower else np.triu)(factor), failure), a.dtype)


BAD_SPARSE_INDICES = "the indices of a sparse matrix are out of order or out of range"


def _csr_product_shape(values: Shape, row_starts: Shape, columns: Shape, dense: Shape) -> Shape:
    require_kind(values.with_rank(1).merge(columns), "iufc")
    require_kind(static(row_starts).with_rank(1), "iu")
    require(row_starts.size and ranked(dense).rank in (1, 2), "it multiplies a CSR matrix by a vector or a matrix")
    return dense.with_dims((row_starts.size - 1, *dense.dims[1:]))


@define(
    "cpu_csr_sparse_dense_ffi",
    "values: T, row_starts: I, columns: I, dense: T -> y: T",
    shape=_csr_product_shape,
    target="cpu_csr_sparse_dense_ffi",
)
def csr_product(values: Array, row_starts: Array, columns: Array, dense: Array) -> Array:
    """A matrix in compressed sparse rows, times a dense one."""
    from scipy.sparse import csr_array

    starts = row_starts.astype(np.int64)
    used = columns[: starts[-1]].astype(np.int64)
    if starts[0] or (np.diff(starts) < 0).any() or len(used) != starts[-1] or ((used < 0) | (used >= len(dense))).any():
        raise BadIndex(BAD_SPARSE_INDICES)
    wide = running_type(values.dtype, int(np.diff(starts).max(initial=0)))
    matrix = csr_array((convert(values[: len(used)], wide), used, starts), shape=(len(starts) - 1, len(dense)))
    return convert(matrix @ widen(dense), dense.dtype)
