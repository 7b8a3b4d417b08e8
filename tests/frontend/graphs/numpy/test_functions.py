"""Each function of `mnp` against JAX's, over types, empty arrays and NaNs."""

import inspect

import jax
import numpy as np
import pytest
from against_jax import BF16, check, evaluate, names_used

from minormajor import lax
from minormajor import numpy as mnp

UNARY = """
abs arccos arccosh arcsin arcsinh arctan arctanh angle bitwise_count invert cbrt ceil conjugate cos cosh deg2rad exp
exp2 expm1 fabs floor frexp imag iscomplex isfinite isinf isnan isneginf isposinf isreal log log10 log1p log2
logical_not nan_to_num negative positive rad2deg real reciprocal rint round sign signbit sin sinh sqrt square
tan tanh trunc
"""
BINARY = """
add arctan2 bitwise_and bitwise_or bitwise_xor copysign divmod equal float_power floor_divide fmax fmin fmod gcd greater
greater_equal heaviside hypot isclose lcm left_shift less less_equal logaddexp logaddexp2 logical_and logical_or
logical_xor maximum minimum multiply not_equal remainder right_shift subtract true_divide
"""
REDUCTIONS = "sum prod mean var std all any nansum nanprod nanmean nanvar nanstd count_nonzero"
EXTREMES = "max min argmax argmin nanmax nanmin nanargmax nanargmin ptp median"
CUMULATIVE = "cumsum cumprod nancumsum nancumprod sort argsort"

ARITHMETIC = [
    *(f"xp.{name}(n), xp.{name}(e)" for name in UNARY.split()),
    *(f"xp.{name}(n[:, None], n), xp.{name}(e, 2)" for name in BINARY.split()),
    *(f"xp.{name}(x), xp.{name}(n, -1, keepdims=True), xp.{name}(e, 0)" for name in REDUCTIONS.split()),
    *(f"xp.{name}(x), xp.{name}(n, 0, keepdims=True), xp.{name}(e, 1)" for name in EXTREMES.split()),
    *(f"xp.{name}(x, None), xp.{name}(n, -1), xp.{name}(e, 0)" for name in CUMULATIVE.split()),
    "xp.modf(x), xp.modf(e), xp.sinc(x), xp.sinc(e)",
    "xp.power(abs(n), abs(y)), x**3, x**0, 2**abs(x), abs(x)**0.5, x**abs(i)",
    "xp.ldexp(n, i), xp.round(x * 8, 1), xp.clip(n, 0, 1), xp.clip(x, max=y), xp.nan_to_num(n, True, 1, 2, 3)",
    "xp.where(p, n, 0), xp.where(v, 1.0, 2), xp.select([p, x > 0], [x, y], 1)",
    "xp.allclose(n, n), xp.allclose(n, n, equal_nan=True), xp.array_equal(n, n, True), xp.array_equal(x, v)",
    "xp.sum(t, (0, -1), np.float32), xp.sum(x, initial=1, where=p), xp.max(e, 0, initial=1), xp.sum(x, ())",
    "xp.mean(x, 1, where=p), xp.var(x, 0, ddof=1), xp.std(x, ddof=12), xp.min(x, 1, where=p, initial=1)",
    "xp.average(x), xp.average(x, 1, abs(v) + 1, returned=True)",
    "xp.quantile(n, xp.array([0.25, 1.0]), 1), xp.percentile(t, 40, (0, 2), method='nearest', keepdims=True)",
    "xp.cumulative_sum(x, axis=1, include_initial=True), xp.cumulative_prod(v), xp.diff(x), xp.diff(x, 2, 0, s, y)",
    "xp.sort(n, descending=True), xp.argsort(x, descending=True), xp.searchsorted(xp.sort(v), x, 'right')",
    "xp.nonzero(x > 0, size=9, fill_value=-1), xp.flatnonzero(p, size=3), xp.argwhere(p, size=9)",
    "xp.matmul(t, m), v @ m, m @ v, v @ v, e.T @ e, x @ t.mT, t[:1] @ t.mT, t[:, None] @ t.mT, v @ t.mT",
    "xp.matmul(x, m.astype(np.float32)), xp.matmul(x, m, preferred_element_type=np.complex64)",
    "xp.dot(t, t.mT), xp.dot(s, x), xp.inner(x, t), xp.vdot(x, y), xp.vecdot(t, v), xp.outer(x, v)",
    "xp.tensordot(t, x), xp.tensordot(t, x, ((2, 1), (1, 0))), xp.tensordot(v, v, 0), xp.trace(t, 1, 1, 2)",
    "xp.kron(x, v), xp.cross(t, y, -2, 0)",
    "xp.einsum('ii', m), xp.einsum('ii->i', m), xp.einsum('ba', x), xp.einsum('...a,ab->b...', t, m)",
    "xp.einsum('ab,bc,dc,c->da', x, m, y, v), xp.einsum('...a,...a', t, x[:1]), xp.einsum(x, [0, 1], v, [1], [0])",
    "xp.einsum('abc,bd->a', t, x), xp.einsum('a,->a', v, s), xp.einsum('ab,ac->bc', e, e)",
    "xp.pad(x, 2, 'maximum'), xp.pad(x, 1, 'mean', stat_length=2), xp.pad(x, (2, 4), 'linear_ramp', end_values=4)",
    "x + 1, 1.5 - x, x * True, x / y, 7 // x, x % 3, -x, +x, x < 1, 0 >= x, x == y, x != 1j, np.float32(2) * x",
    "x & y, x | 1, True ^ x, ~x, x << 1, 64 >> abs(x), np.ones((3, 3), np.int8) @ x",
    "x.sum(0), x.mean(), x.max(1), x.argmin(), x.cumsum(), x.clip(0, 1), x.dot(v), x.std(), x.real, x.imag, x.conj()",
]
MOVEMENT = [
    "xp.array([x, y]), xp.array([[s, 1], [2, s]]), xp.asarray([1, 2.5]), xp.array(1), xp.array(v, ndmin=3)",
    "xp.asarray([np.float32(1), 2.0]), xp.array([]), xp.array([True]), xp.array([2**63], np.uint64), xp.float32(x)",
    "xp.astype(x, np.int8), xp.copy(x), x.astype(bool), x.astype(xp.bfloat16), x.view(np.uint8).view(x.dtype)",
    "xp.zeros(3), xp.ones((2, 0), int), xp.full((2, 4), v), xp.full(2, 1.5), xp.full(2, 1.5, x.dtype)",
    "xp.zeros_like(x), xp.ones_like(2.0), xp.full_like(x, 3, shape=2), xp.full_like(x, v), xp.zeros_like(e, bool)",
    "0 * xp.empty(2, int), xp.empty_like(e)",
    "xp.arange(4), xp.arange(7, -2, -3), xp.arange(0.5, 2, 0.3), xp.arange(2, 5, dtype=x.dtype), xp.arange(3, 1)",
    "xp.linspace(0, 1, 5), xp.linspace(v, 8, 4, False, True, axis=1), xp.linspace(1, 9, 1), xp.logspace(0, 2, 3)",
    "xp.eye(3), xp.eye(2, 4, 1, x.dtype), xp.identity(0), xp.eye(3, k=k)",
    "xp.tri(3, 2, -1, np.float32), xp.tril(t), xp.triu(n, 1)",
    "xp.diag(v, -1), xp.diag(x, 1), xp.diagonal(t, -1, 2, 1), xp.diagonal(x, 5), xp.diagonal(x, -2), xp.diag(e)",
    "xp.meshgrid(v, i[:2], v[:3]), xp.meshgrid(v, i, sparse=True, indexing='ij'), xp.indices((2, 3))",
    "xp.reshape(t, (4, -1)), xp.reshape(t, (6, 4), 'F'), xp.ravel(x, 'F'), e.reshape(2, 0, 5), x.flatten()",
    "xp.transpose(t), t.transpose(1, -1, 0), xp.permute_dims(x, (1, 0)), xp.matrix_transpose(t), e.T",
    "xp.swapaxes(t, 0, -1), xp.moveaxis(t, (0, 1), (-1, 0)), xp.expand_dims(x, (0, -1)), xp.squeeze(t[:1, :, :1])",
    "xp.broadcast_to(v, (2, 0, 4)), xp.broadcast_arrays(x, v, 1), xp.atleast_1d(s), xp.atleast_2d(v, s)",
    "xp.atleast_3d(x), xp.concatenate([x, e, p]), xp.concatenate([x, v], None), xp.concat(t, axis=-1)",
    "xp.stack([x, y], -1), xp.stack([s, 1]), xp.vstack([v, x]), xp.hstack([x, y]), xp.hstack([v, s])",
    "xp.dstack([x, y]), xp.column_stack([v, m]), xp.append(x, v), xp.unstack(x, axis=1), list(x)",
    "xp.split(x, 2, 1), xp.split(x, [1, 3], -1), xp.array_split(v, 3), xp.vsplit(x, 3), xp.hsplit(x, [1])",
    "xp.flip(t), xp.flipud(x), xp.fliplr(x), xp.rot90(x), xp.rot90(t, 2), xp.rot90(t, 3, (2, 1))",
    "xp.roll(x, 5), xp.roll(t, (1, -1), (1, 2)), xp.roll(x, 1, (0, 1)), xp.roll(x, k, 1), xp.roll(e, 1, 0)",
    "xp.tile(x, 2), xp.tile(v, (2, 1, 2)), xp.tile(x, 0), xp.repeat(x, 2), xp.repeat(x, np.array([1, 0, 2]), 0)",
    "xp.repeat(v, abs(i), total_repeat_length=7), xp.unravel_index(j, (2, 3))",
    "xp.pad(x, 1), xp.pad(e, ((1, 0), (0, 2)), constant_values=s), xp.pad(x, 1, constant_values=((1, 2), (3, 4)))",
    "[xp.pad(x, ((1, 5), (2, 0)), mode) for mode in ('edge', 'wrap', 'reflect', 'symmetric')]",
    "xp.pad(x, ((1, 5), (2, 0)), 'reflect', reflect_type='odd'), xp.pad(v, 6, 'symmetric', reflect_type='odd')",
    "xp.take(x, j), xp.take(t, i, -1), xp.take(x, j, 0, mode='clip'), xp.take(x, j, 1, mode='wrap'), xp.take(x, 20)",
    "xp.take(v, far, fill_value=1), xp.take(e, i[:0], 0), xp.take_along_axis(x, j, 1), xp.take_along_axis(x, i, None)",
    "xp.take_along_axis(x[:1], j, 1, 'clip'), xp.put_along_axis(x, j, 1, 1, inplace=False)",
]
INDICES = """
1 | -1, 2 | 7 | ..., -9 | k | far, ::2 | :, k, None | ::-1, 1:, ::-3 | None, 1:1 | () | i | j, i | :, i | i, :, i
1, :, i | :, 1, i | ::-1, j, 1:4:2 | k, None, j | ..., i, ::2 | :, np.array([True, False, True]) | True, 0 | False
np.array([[True, False, True]] * 2) | i[:0] | :, [0, 2] | 0, ..., 1:3 | :, i, ..., i
"""
INDEXING = [
    f"t[{index}], t.at[{index}].get(mode='fill'), t.at[{index}].set(s), t.at[{index}].add(t[{index}])"
    for line in INDICES.strip().splitlines()
    for index in line.split(" | ")
] + [
    "x.at[i].multiply(v), x.at[j].min(1), x.at[:, i].max(y), x.at[k].subtract(1), x.at[i].add(0.5), e.at[:, 1].set(1)",
    "x.at[j].add(1, mode='clip'), x.at[far].set(v, mode='clip'), x.at[i].add(1, wrap_negative_indices=False)",
    "x.at[i].divide(2), x.at[1].power(2), x.at[i].apply(lambda z: z * 2)",
]
QUESTIONS = [
    "xp.shape(x), xp.ndim(1), xp.size(x), xp.size(x, 1), xp.broadcast_shapes((2, 1), (3,))",
    "xp.result_type(x, 1.0, np.int8), xp.result_type(int), xp.promote_types('uint8', xp.int8), xp.iscomplexobj(1j)",
    "xp.finfo(xp.bfloat16).eps, xp.iinfo(xp.int4).max, xp.isscalar(x), xp.isscalar(2), x.dtype == xp.float32",
    "xp.issubdtype(xp.bfloat16, xp.floating), xp.issubdtype(xp.integer, xp.number), xp.issubdtype(int, xp.inexact)",
]


@pytest.mark.parametrize("expression", ARITHMETIC)
def test_arithmetic(expression):
    complex_types = [] if "argm" in expression else [np.complex64]  # JAX refuses those only as it compiles
    check(expression, [np.float32, BF16, np.int32, np.uint8, np.bool_, *complex_types])


@pytest.mark.parametrize("expression", MOVEMENT + INDEXING)
def test_movement(expression):
    check(expression, [np.float32, np.int8])


@pytest.mark.parametrize("expression", QUESTIONS)
def test_questions(expression):
    inputs = {"x": np.ones((2, 3), np.float32)}
    with jax.enable_x64(True):
        assert evaluate(expression, mnp, None, inputs) == evaluate(expression, jax.numpy, None, inputs)


def test_the_infinities_on_which_versions_of_jax_differ():
    x = np.array([np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(mnp.modf(x), np.modf(x))
    np.testing.assert_array_equal(mnp.sinc(x), [0, 0, np.nan])


def test_nextafter():
    check("xp.nextafter(x, y)", [np.float32, np.float64])


def test_no_function_is_left_untested():
    tested = {getattr(mnp, name) for name in names_used("xp", ARITHMETIC + MOVEMENT + QUESTIONS)} | {mnp.nextafter}
    functions = {name for name in mnp.__all__ if inspect.isfunction(getattr(mnp, name))}
    assert not {name for name in functions if getattr(mnp, name) not in tested}


def test_an_alias_is_one_in_jax_too():
    for name in mnp.__all__:
        if inspect.isfunction(ours := getattr(mnp, name)) and ours.__name__ != name:
            operands = [np.array([3, 1], np.int32)] * (2 if "x2" in inspect.signature(ours).parameters else 1)
            np.testing.assert_allclose(ours(*operands), getattr(jax.numpy, name)(*operands), 1e-5, err_msg=name)


@pytest.mark.parametrize("namespace", [mnp, lax])
def test_no_function_is_missing_from_its_namespace(namespace):
    for family in filter(inspect.ismodule, vars(namespace).values()):
        own = {name: x for name, x in vars(family).items() if getattr(x, "__module__", None) == family.__name__}
        marked = {name for name, x in own.items() if hasattr(x, "_exported") and not name.startswith("_")}
        assert marked <= set(getattr(family, "__all__", ())), family.__name__
