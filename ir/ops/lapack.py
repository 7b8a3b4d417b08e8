"""The LAPACK custom calls that JAX makes on the CPU, run by SciPy. There is one op for each routine and element type.

The attributes are JAX's own. A letter, such as `uplo`, is its character code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.registry import Attrs, Op, define
from ..support.errors import TooLarge, require
from ..support.platform import IS_X86
from ..types.dtypes import C64, C128, F32, F64, KIND, S32, Array, DType, real_type
from ..types.layout import unflatten
from ..types.shape import Ints, Shape, array_shape
from ..types.tuples import one_or_tuple, pack
from .reductions import LONGEST_RUN
from .rules import static

MatrixFunction = Callable[..., Sequence[Any]]

ROUTINES: dict[tuple[str, DType], Op] = {}
_PREFIXES = {F32: "s", F64: "d", C64: "c", C128: "z"}
_COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "syrk": "herk", "sytrd": "hetrd"}
NOT_FINITE = -4  # the `info` for input that an iteration would never finish on
TAKE_NORMS = ("geqrf", "geqp3", "gesdd", "gesvd")  # of whole columns or rows
_BLOCK = 64  # workspace is asked for in multiples of LAPACK's largest block size
_USUAL_BLOCK = 32
_LARGEST_INTEGER = 2**31 - 1  # of LAPACK's
_EXACT_IN_F32 = 1 << 24
_ROUNDING = 1.001  # a greater length that is given as an f32 may have been rounded down


class _Library:
    """SciPy's routines for one element type, under the names of the real ones."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        from scipy.linalg import blas, lapack

        full = full_name(name, self.dtype)
        routine = getattr(blas if name == "trsm" else lapack, full)
        setattr(self, name, routine)
        return routine


def full_name(name: str, dtype: DType) -> str:
    """As in "zheevd" for "syevd"."""
    return _PREFIXES[dtype] + (_COMPLEX_NAMES.get(name, name) if KIND[dtype] == "c" else name)


def norm_type(dtype: DType, dims: Sequence[Any], is_x86: bool) -> DType:
    """What to factorize in, by a routine that takes norms. Only on x86 does OpenBLAS sum an f32 norm in f64."""
    return dtype if is_x86 or max(dims[-2:]) <= LONGEST_RUN else np.result_type(dtype, F64)


def _column_major(shapes: Sequence[Shape], rank: int) -> list[Ints]:
    """Matrices lie column by column, and everything else row-major."""
    matrix = (rank - 2, rank - 1, *reversed(range(rank - 2)))
    return [matrix if shape.rank == rank else tuple(reversed(range(shape.rank))) for shape in shapes]


def _results(form: str, dtype: DType, operands: Sequence[Shape], attrs: Attrs) -> list[Shape]:
    """Check operands against a form such as "mn -> mn i:k i:", which lists each array's axes after the batch ones.

    k is min(m, n) and j is n - 1, unless an operand says otherwise. u and v count an SVD's vectors. A prefix changes
    the element type: i(nteger), r(eal), c(omplex). What is marked `?` is there for real types only.
    """
    types = {"": dtype, "i": S32, "r": real_type(dtype), "c": np.result_type(dtype, C64), "?": dtype}
    inputs, outputs = ([spec.rpartition(":")[::2] for spec in side.split()] for side in form.split("->"))
    batch = static(operands[0]).dims[: max(operands[0].rank - len(inputs[0][1]), 0)]
    sizes: dict[str, int] = {}
    for (kind, axes), operand in zip(inputs, operands):
        own = static(operand).with_rank(len(batch) + len(axes)).dims[len(batch) :]
        wanted = array_shape(types[kind], [*batch, *map(sizes.setdefault, axes, own)])
        require(operand == wanted, "{} must be {}", operand, wanted)
    m, n = sizes.get("m", sizes["n"]), sizes["n"]
    is_thin = attrs.get("mode") == ord("S") or (attrs.get("mode") == ord("N") and attrs.get("thin"))
    u, v = (min(m, n),) * 2 if is_thin else (m, n)
    sizes = {"k": min(m, n), "j": max(n - 1, 0), "u": u, "v": v} | sizes
    present = [(kind, axes) for kind, axes in outputs if kind != "?" or KIND[dtype] == "f"]
    return [array_shape(types[kind], [*batch, *map(sizes.get, axes)]) for kind, axes in present]


def work_length(answer: Any) -> int:
    """The length for a work array, from LAPACK's answer to a query."""
    length = int(np.real(answer))  # exactly that, since some routines choose their steps by the room that they get
    return min(max(length, 1) if length < _EXACT_IN_F32 else int(length * _ROUNDING), _LARGEST_INTEGER)


def _blocks(count: int) -> int:
    return min(_BLOCK * count, _LARGEST_INTEGER)


def _workspace(name: str, operands: Sequence[Shape], attrs: Attrs) -> int:
    """The length of a routine's longest work array, by LAPACK's documentation. It is 0 for those that stay short."""
    if name == "ormqr":
        return _USUAL_BLOCK * operands[2].dims[-1 if attrs["left"] else -2] + _BLOCK * (_BLOCK + 1)
    if name in ("geqrf", "geqp3"):
        return (_USUAL_BLOCK + 2 * (name == "geqp3")) * (operands[0].dims[-1] + 1)
    if name not in ("syevd", "gesdd", "gesvd") or attrs["mode"] == ord("N"):
        return 0
    short, long = sorted(operands[0].dims[-2:])
    if name == "syevd":
        return 2 * short**2 + 6 * short + 1
    if name == "gesvd":  # a matrix that is far from square is first reduced to a triangle, which takes a square more
        return (5 * long >= 8 * short) * short**2 + 3 * _USUAL_BLOCK * short
    if KIND[operands[0].dtype] == "c":
        return short * max(5 * short + 5, 2 * long + 2 * short + 1)
    return (4 if long >= 11 * short // 6 else 3) * short**2 + 7 * short


def _require_32_bits(name: str, operands: Sequence[Shape], attrs: Attrs) -> None:
    """LAPACK's own arithmetic on sizes would wrap around unnoticed, even in a query for the workspace."""
    own_axes = [x.dims[max(y.rank for y in operands) - 2 :] for x in operands]
    needed = max(_workspace(name, operands, attrs), *(size for dims in own_axes for size in dims))
    if needed > _LARGEST_INTEGER:
        raise TooLarge(f"the matrix is too large for LAPACK: a size or workspace of {needed:,} overflows 32 bits")


def _routine(
    name: str, form: str, *, target: str = "", check: Callable[..., bool] | None = None, **choices: str
) -> Callable[[MatrixFunction], MatrixFunction]:
    """Define the ops that map a function of single matrices over the batch axes.

    Each attribute is given with the letters that it may be, or with its type. With a `target`, one op serves every
    element type.
    """
    letters = {attr: allowed for attr, allowed in choices.items() if allowed.isupper()}
    specs = [f"{attr}: {'int' if attr in letters else kind}" for attr, kind in choices.items()]
    inputs = ", ".join(f"{x}: {x.upper()}" for x, _ in zip("abcd", form.split("->")[0].split()))

    def shape(types: Sequence[DType], *operands: Shape, **attrs: Any) -> Shape:
        require(operands[0].dtype in types, "it is not defined on {}", operands[0])
        for attr, allowed in letters.items():
            require(attrs[attr] in allowed.encode(), "{} must be the code of one of the letters {}", attr, allowed)
        results = _results(form, operands[0].dtype, operands, attrs)
        require(check is None or check(*(x.dims for x in operands), **attrs), "the sizes and attributes do not fit")
        _require_32_bits(name, operands, attrs)
        return one_or_tuple(results)

    def layouts(*operands: Shape, **attrs: Any) -> tuple[list[Ints], list[Ints]]:
        plain = [x.without_layout() for x in operands]
        rank = max(x.rank for x in operands)
        return _column_major(operands, rank), _column_major(_results(form, plain[0].dtype, plain, attrs), rank)

    def register(function: MatrixFunction) -> MatrixFunction:
        def kernel(*operands: Array, **attrs: Any) -> Any:
            dtype = operands[0].dtype
            rank = max(x.ndim for x in operands)
            shapes = _results(form, dtype, [array_shape(x.dtype, x.shape) for x in operands], attrs)
            orders = _column_major(shapes, rank)
            results = [unflatten(np.zeros(s.size, s.dtype), s.dims, order) for s, order in zip(shapes, orders)]
            if name in TAKE_NORMS:
                dtype = norm_type(dtype, operands[0].shape, IS_X86)
                operands = operands[0].astype(dtype, copy=False), *operands[1:]
            library = _Library(dtype)
            attrs = attrs | {attr: chr(attrs[attr]) for attr in letters}
            for index in np.ndindex(operands[0].shape[: rank - 2]) if shapes[0].size else ():
                for result, value in zip(results, function(library, *(x[index] for x in operands), **attrs)):
                    result[index] = value
            return pack(results)

        kernel.__doc__ = function.__doc__
        targets = {f"lapack_{full_name(name, dtype)}_ffi": [dtype] for dtype in _PREFIXES}
        for called, types in ({target: list(_PREFIXES)} if target else targets).items():
            rule = functools.partial(shape, types)
            op = define(called, f"{inputs} -> y", *specs, shape=rule, layouts=layouts, target=called)(kernel)
            ROUTINES.update({(name, dtype): op for dtype in types})
        return function

    return register


def typed_config(attrs: Attrs) -> dict[str, np.generic]:
    """A routine's attributes with the types that XLA insists on."""
    kinds = {"low": np.int32, "high": np.int32, "left": np.bool_, "transpose": np.bool_}
    return {name: kinds.get(name, np.uint8)(value) for name, value in attrs.items() if name != "thin"}


@_routine("getrf", "mn -> mn i:k i:")
def _lu(lapack: _Library, a: Array) -> Sequence[Any]:
    """LU factors, with pivots that count from 1."""
    factors, pivots, info = lapack.getrf(a)
    return factors, pivots + 1, info


@_routine("potrf", "nn -> nn i:", uplo="LU")
def _cholesky(lapack: _Library, a: Array, uplo: str) -> Sequence[Any]:
    """A Cholesky factor, in one triangle."""
    return lapack.potrf(a, lower=uplo == "L", clean=False)


def _solvable(a: Ints, b: Ints, side: int, **_: int) -> bool:
    return a[-1] == b[-2 if side == ord("L") else -1]


@_routine("trsm", "nn pq -> pq", check=_solvable, side="LR", uplo="LU", trans_x="NTC", diag="NU")
def _triangular_solve(blas: _Library, a: Array, b: Array, side: str, uplo: str, trans_x: str, diag: str) -> list[Array]:
    """The solution of a triangular system."""
    return [blas.trsm(1, a, b, side=side == "R", lower=uplo == "L", trans_a="NTC".index(trans_x), diag=diag == "U")]


@_routine("geqrf", "mn -> mn k")
def _qr(lapack: _Library, a: Array) -> Sequence[Any]:
    """QR factors, with Q as Householder reflectors."""
    return lapack.geqrf(a, lwork=_blocks(a.shape[1]))


@_routine("geqp3", "mn i:n -> mn i:n k")
def _pivoted_qr(lapack: _Library, a: Array, fixed: Array) -> Sequence[Any]:
    """QR factors with column pivoting. The columns that the second operand marks stay in front."""
    if not fixed.any():
        return lapack.geqp3(a, lwork=_blocks(a.shape[1] + 1))
    # SciPy takes no marks: order the other columns by what the marked ones leave of them.
    front = np.flatnonzero(fixed)
    order = np.argsort(fixed == 0, kind="stable")
    rest = np.triu(lapack.geqrf(a[:, order])[0])[len(front) :, len(front) :]
    if rest.size:
        order[len(front) :] = order[len(front) :][lapack.geqp3(rest)[1] - 1]
    factors, taus, *_ = lapack.geqrf(a[:, order])
    return factors, order + 1, taus


@_routine("orgqr", "mn k -> mn", check=lambda a, taus: a[-2] >= a[-1] >= taus[-1])
def _householder_product(lapack: _Library, a: Array, taus: Array) -> Sequence[Any]:
    """The product of Householder reflectors."""
    return lapack.orgqr(a, taus, lwork=_blocks(a.shape[1])) if len(taus) else [np.eye(*a.shape)]


def _reflects(a: Ints, taus: Ints, c: Ints, left: bool, **_: bool) -> bool:
    return a[-2] == c[-2 if left else -1] and taus[-1] <= min(a[-2:])


@_routine("ormqr", "mn k pq -> pq", check=_reflects, left="bool", transpose="bool")
def _reflect(lapack: _Library, a: Array, taus: Array, c: Array, left: bool, transpose: bool) -> Sequence[Any]:
    """A matrix times the product of Householder reflectors."""
    adjoint = "C" if a.dtype.kind == "c" else "T"
    trans = adjoint if transpose else "N"
    work = _blocks(c.shape[left] + _BLOCK)
    return lapack.ormqr("RL"[left], trans, a[:, : len(taus)], taus, c, work) if len(taus) else [c]


def _svd(name: str, lapack: _Library, a: Array, mode: str, thin: bool) -> Sequence[Any]:
    if not np.isfinite(a).all():
        return a, np.nan, np.nan, np.nan, NOT_FINITE
    options = {"compute_uv": mode != "N", "full_matrices": mode == "A"}
    work, _ = getattr(lapack, f"{name}_lwork")(*a.shape, **options)
    u, s, vt, info = getattr(lapack, name)(a, lwork=work_length(work), **options)
    return (a, s, 0, 0, info) if mode == "N" else (a, s, u, vt, info)


for _name in ("gesdd", "gesvd"):
    _driver = functools.partial(_svd, _name)
    _driver.__doc__ = "Singular values and vectors. Mode N leaves the vectors zero, and `thin` sizes them as in mode S."
    _routine(_name, "mn -> mn r:k mu vn i:", mode="ASN", thin="bool = false")(_driver)


@_routine("syevd", "nn -> nn r:n i:", mode="VN", uplo="LU")
def _eigh(lapack: _Library, a: Array, mode: str, uplo: str) -> Sequence[Any]:
    """Eigenvectors and eigenvalues of a Hermitian matrix."""
    values, vectors, info = lapack.syevd(a, compute_v=mode == "V", lower=uplo == "L")
    return vectors, values, info


@_routine("geev", "nn -> n ?:n c:nn c:nn i:", compute_left="VN", compute_right="VN")
def _eig(lapack: _Library, a: Array, compute_left: str, compute_right: str) -> Sequence[Any]:
    """Eigenvalues (for a real matrix, their two parts), and left and right eigenvectors."""
    if not np.isfinite(a).all():
        return *[np.nan] * (3 if a.dtype.kind == "c" else 4), NOT_FINITE
    wanted = compute_left == "V", compute_right == "V"
    work, _ = lapack.geev_lwork(len(a), *wanted)
    *values, left, right, info = lapack.geev(a, *wanted, lwork=work_length(work))

    def unpacked(vectors: Array) -> Array:
        return vectors if len(values) == 1 else _paired(vectors, values[1])

    return *values, unpacked(left) if wanted[0] else 0, unpacked(right) if wanted[1] else 0, info


def _paired(packed: Array, imaginary: Array) -> Array:
    """LAPACK keeps two conjugate vectors as the real and the imaginary part of the first."""
    vectors = packed.astype(np.result_type(packed, C64))
    firsts = np.flatnonzero(imaginary > 0)
    vectors[:, firsts] += 1j * packed[:, firsts + 1]
    vectors[:, firsts + 1] = vectors[:, firsts].conj()
    return vectors


@_routine("gees", "nn -> nn nn n ?:n i: i:", mode="VN", sort="N")
def _schur(lapack: _Library, a: Array, mode: str, sort: str) -> Sequence[Any]:
    """The Schur form, its vectors, and the eigenvalues."""
    if not np.isfinite(a).all():
        return *[np.nan] * (3 if a.dtype.kind == "c" else 4), 0, NOT_FINITE
    gees = functools.partial(lapack.gees, lambda *_: 0, a, mode == "V")
    form, count, *values, vectors, _, info = gees(lwork=work_length(gees(lwork=-1)[-2][0]))
    return form, vectors if mode == "V" else 0, *values, count, info


@_routine("gehrd", "nn -> nn j i:", check=lambda a, low, high: 1 <= low <= high <= a[-1], low="int", high="int")
def _hessenberg(lapack: _Library, a: Array, low: int, high: int) -> Sequence[Any]:
    """The Hessenberg form, above the reflectors that lead to it."""
    return lapack.gehrd(a, low - 1, high - 1, lwork=_blocks(2 * len(a))) if len(a) > 1 else [a]


@_routine("sytrd", "nn -> nn r:n r:j j i:", uplo="LU")
def _tridiagonal(lapack: _Library, a: Array, uplo: str) -> Sequence[Any]:
    """The tridiagonal form of a Hermitian matrix, and the reflectors that lead to it."""
    return lapack.sytrd(a, lower=uplo == "L", lwork=_blocks(len(a))) if len(a) > 1 else [a.real, a.real[0]]


@_routine("gtsv", "n n n nq -> n n n nq i:")
def _tridiagonal_solve(lapack: _Library, below: Array, diagonal: Array, above: Array, b: Array) -> Sequence[Any]:
    """The solution of a tridiagonal system, as the fourth result."""
    if not b.size:
        return below, diagonal, above
    if len(b) == 1:  # SciPy refuses it
        return (below, diagonal, above, b, 1) if diagonal[0] == 0 else (below, diagonal, above, b / diagonal[0])
    return below, diagonal, above, *lapack.gtsv(below[1:], diagonal, above[:-1], b)[3:]


@_routine("perturbed", "n n n nq -> nq", target="tridiagonal_solve_perturbed_ffi")
def _perturbed_solve(lapack: _Library, below: Array, diagonal: Array, above: Array, b: Array) -> Sequence[Any]:
    """The solution of a tridiagonal system whose tiny pivots are raised, so that it is finite."""
    band = np.zeros((4, len(b)), b.dtype)
    band[1, 1:], band[2], band[3, :-1] = above[:-1], diagonal, below[1:]
    factors, pivots, _ = lapack.gbtrf(band, 1, 1)
    least = np.finfo(b.dtype).eps * (np.abs(factors[:3]).max() or 1)
    factors[2] = np.where(np.abs(factors[2]) < least, np.copysign(least, factors[2].real), factors[2])
    return lapack.gbtrs(factors, 1, 1, b, pivots)
