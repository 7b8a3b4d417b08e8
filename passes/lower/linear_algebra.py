"""Linear algebra for a back end that runs LAPACK's routines itself."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.lapack import ROUTINES, TAKE_NORMS, norm_type
from ...ir.ops.linalg import not_positive_definite, solve_letters
from ...ir.program.program import Program
from ...ir.program.trace import Value, unpack
from ...ir.types.dtypes import C64, F32, S32, is_narrow_float
from ..cleanup.rewriting import Rule, apply_rules
from .building import like, on_tracers


def lower_linear_algebra(program: Program) -> bool:
    rules = {"cholesky": [cholesky_by_lapack], "triangular-solve": [solve_by_blas]}
    if not program.target.abilities.machine.is_x86:
        for name in TAKE_NORMS:
            rules |= {ROUTINES[name, dtype].name: [_in_double(name)] for dtype in (F32, C64)}
    return apply_rules(program, rules, "lower-linear-algebra")


def _in_double(name: str) -> Rule:
    @on_tracers
    def widen_long_norms(x: Instruction, a: Value, *others: Value) -> Value | None:
        """routine(a) -> convert(routine(convert(a))), where its norms would drift in f32"""
        wide = norm_type(a.dtype, x.operands[0].shape.dims, is_x86=False)
        if wide == a.dtype:
            return None
        results = unpack(ROUTINES[name, wide](ops.convert(a, dtype=wide), *others, **x.attrs))
        return ops.tuple_(*(ops.convert(y, dtype=shape.dtype) for y, shape in zip(results, x.shape.elements)))

    return widen_long_norms


def _widened(x: Value) -> Value:
    return ops.convert(x, dtype=F32) if is_narrow_float(x.dtype) else x


@on_tracers
def solve_by_blas(x: Instruction, *operands: Value) -> Value:
    """triangular-solve(a, b) -> trsm(a, b)"""
    a, b = map(_widened, operands)
    return ops.convert(ROUTINES["trsm", a.dtype](a, b, **solve_letters(**x.attrs)), dtype=x.shape.dtype)


@on_tracers
def cholesky_by_lapack(x: Instruction, operand: Value) -> Value:
    """cholesky(a) -> where(info == 0, the triangle of potrf(a), NaN)"""
    dims = x.shape.dims
    lower = x.attrs["lower"]
    a = _widened(operand)
    factor, info = unpack(ROUTINES["potrf", a.dtype](a, uplo=ord("UL"[lower])))
    rows, columns = (ops.iota(dtype=S32, dims=dims, iota_dimension=len(dims) - back) for back in (2, 1))
    inside = ops.compare(rows, columns, direction="GE" if lower else "LE")
    triangle = ops.select(inside, factor, like(0, a))
    succeeded = ops.compare(info, like(0, info), direction="EQ")
    everywhere = ops.broadcast(succeeded, dims=dims, dimensions=tuple(range(len(dims) - 2)))
    result = ops.select(everywhere, triangle, like(not_positive_definite(a.dtype), a))
    return ops.convert(result, dtype=x.shape.dtype)
