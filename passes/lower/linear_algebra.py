"""Linear algebra for a back end that runs LAPACK's routines itself."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.lapack import ROUTINES
from ...ir.ops.linalg import not_positive_definite, solve_letters
from ...ir.program.program import Program
from ...ir.program.trace import Value, trace_before, type_of, unpack
from ...ir.types.dtypes import F32, S32, is_narrow_float
from ..cleanup.rewriting import apply_rules
from .building import full


def lower_linear_algebra(program: Program) -> bool:
    rules = {"cholesky": [cholesky_by_lapack], "triangular-solve": [solve_by_blas]}
    return apply_rules(program, rules, "lower-linear-algebra")


def _widened(x: Value) -> Value:
    return ops.convert(x, dtype=F32) if is_narrow_float(type_of(x).dtype) else x


def solve_by_blas(x: Instruction) -> Instruction | None:
    """triangular-solve(a, b) -> trsm(a, b)"""
    if not all(operand.shape.is_static for operand in x.operands):
        return None
    with trace_before(x) as trace:
        a, b = (_widened(trace.wrap(operand)) for operand in x.operands)
        solution = ROUTINES["trsm", type_of(a).dtype](a, b, **solve_letters(**x.attrs))
        return trace.lift(ops.convert(solution, dtype=x.shape.dtype))


def cholesky_by_lapack(x: Instruction) -> Instruction | None:
    """cholesky(a) -> where(info == 0, the triangle of potrf(a), NaN)"""
    if not x.shape.is_static:
        return None
    dims = x.shape.dims
    lower = x.attrs["lower"]
    with trace_before(x) as trace:
        a = _widened(trace.wrap(x.operands[0]))
        dtype = type_of(a).dtype
        factor, info = unpack(ROUTINES["potrf", dtype](a, uplo=ord("UL"[lower])))
        rows, columns = (ops.iota(dtype=S32, dims=dims, iota_dimension=len(dims) - back) for back in (2, 1))
        inside = ops.compare(rows, columns, direction="GE" if lower else "LE")
        triangle = ops.select(inside, factor, full(0, dtype, dims))
        succeeded = ops.compare(info, full(0, S32, dims[:-2]), direction="EQ")
        everywhere = ops.broadcast(succeeded, dims=dims, dimensions=tuple(range(len(dims) - 2)))
        result = ops.select(everywhere, triangle, full(not_positive_definite(dtype), dtype, dims))
        return trace.lift(ops.convert(result, dtype=x.shape.dtype))
