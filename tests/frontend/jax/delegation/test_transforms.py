"""`mm.grad` and its kin, JAX's own on `mnp` code, and modules as functions."""

import jax
import numpy as np
import optree
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

X = np.array([0.5, -1.25, 3.0], np.float32)
W = np.array([2.0, 3.0, -1.0], np.float32)
M = np.arange(6, dtype=np.float32).reshape(2, 3)


def check(function, expected, *args):
    for found in (function(*args), mm.jit(function)(*args)):
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def looped(x, w):
    """The sum of x * w**3, through each kind of control flow."""
    x = lax.fori_loop(0, 1, lambda _, y: y * w, x)
    x, _ = lax.scan(lambda y, _: (w * y, None), x, length=1)
    return lax.cond(w[0] > 0, lambda: x.dot(w), lambda: w.at[0].set(x[0]).sum())


def picking(i):
    return lambda y: y[i] + y.at[i].set(0)[[0, 1]].sum()


CASES = {
    "grad": (lambda x, w: mm.grad(lambda y: (y * y * w).sum())(x), 2 * X * W),
    "value": (lambda x, w: mm.value_and_grad(lambda p: mnp.vdot(p["y"], w))({"y": x})[0], X @ W),
    "aux": (lambda x, w: mm.grad(lambda y: (y.sum(), w), has_aux=True)(x)[1], W),
    "vmap": (lambda x, w: mm.vmap(lambda y, i: y * mnp.asarray(w)[i])(x, mnp.arange(3)), X * W),
    "jvp": (lambda x, w: mm.jvp(mnp.square, (x,), (w,))[1], 2 * X * W),
    "vjp": (lambda x, w: mm.vjp(lambda y: y * y * w, x)[1](w)[0], 2 * X * W * W),
    "jacfwd": (lambda x, w: mm.jacfwd(lambda y: y * w)(x), np.diag(W)),
    "nested": (lambda x, w: mm.jacrev(mm.grad(lambda y: (w * y**2).sum()))(x), 2 * np.diag(W)),
    "jitted": (lambda x, w: mm.grad(mm.jit(lambda y: mm.nn.relu(y * w).sum()))(x), W * (X * W > 0)),
    "stopped": (lambda x, w: mm.grad(lambda y: (y * lax.stop_gradient(y)).sum())(x), X),
    "loops": (lambda x, w: mm.grad(lambda y: looped(y, mnp.asarray(w)))(x), W**3),
    "in a loop": (lambda x, w: lax.fori_loop(0, 2, lambda _, y: y - mm.grad(lambda z: z @ w)(y), x), X - 2 * W),
    "static": (lambda x, w: mm.grad(lambda y, n: sum(y[i] for i in range(n)))(x, 2), np.float32([1, 1, 0])),
    "branch": (lambda x, w: mm.grad(lambda y: lax.cond(y[0] > 0, lambda: y @ w, lambda: np.float32(0)))(x), W),
    "index": (lambda x, w: mm.grad(picking(w.argmax()))(x), np.sign(W + 1)),
    "scalars": (lambda x, w: mm.grad(lambda y: lax.mul(y, y.dtype.type(2)).sum())(x), np.float32([2, 2, 2])),
}


@pytest.mark.parametrize("name", CASES)
def test_inside_and_outside_jit_over_a_closure(name):
    check(*CASES[name], X, W)


def test_a_body_that_jax_has_kept_still_finds_its_closure():
    def twice(x, w):
        def body(y, _):
            return y * w, None

        return sum(mm.grad(lambda y: lax.scan(body, y, length=2)[0].sum())(x) for _ in range(2))

    check(twice, 2 * W**2, X, W)


def test_an_eager_call_sees_what_its_closure_holds_now():
    scale = [np.ones(100), 1.0]
    gradient = mm.grad(lambda x: (x * scale[0]).sum() * scale[1])
    assert gradient(1.0) == 100
    scale[0] = 2 * scale[0]
    assert gradient(1.0) == 200
    scale[1] = 3.0
    assert gradient(1.0) == 600


@pytest.mark.slow
def test_python_may_branch_on_a_value_outside_a_trace():
    gradient = mm.grad(lambda x: x * x if x > 0 else -x)
    assert [gradient(3.0), gradient(-3.0)] == [6, -1]
    with pytest.raises(mm.Error, match="bool"):
        mm.jit(gradient)(3.0)


def test_each_call_has_its_own_callbacks():
    seen = [], []

    def square(x, log):
        jax.debug.callback(log, x, ordered=True)
        return x * x

    assert mm.grad(lambda x: square(x, seen[0].append))(2.0) == 4
    assert mm.grad(lambda x: square(x, seen[1].append))(3.0) == 6
    assert mm.jit(mm.grad(lambda x: square(x, seen[1].append)))(4.0) == 8
    assert seen == ([2], [3, 4])


@pytest.mark.slow
def test_the_stand_in_for_jax_jit_takes_our_code():
    assert mm.jax.jit(mm.grad(lambda x: looped(x, mnp.asarray(W))))(X).tolist() == (W**3).tolist()


def test_a_pin_survives():
    def pinned(x):
        return (lax.with_layout(x, (0, 1)) ** 2).sum()

    check(mm.grad(pinned), 2 * M, M)
    check(mm.vmap(mm.grad(pinned)), 2 * M[None], M[None])
    assert {x.attrs["order"] for x in mm.trace(mm.grad(pinned), M).instructions if "order" in x.attrs} == {(0, 1)}


def test_an_op_with_an_expansion():
    options = {"shape": lambda x: x, "registry": mm.Registry()}
    cube = mm.register_op("Cube", ["x: T"], ["y: T"], ["T: type"], expand=lambda x: mnp.square(x) * x, **options)
    check(mm.vmap(mm.grad(cube)), 3 * X**2, X)
    assert mm.grad(cube)(2.0) == jax.grad(cube)(2.0) == 12


@pytest.mark.slow
def test_a_kernel_gets_numpy_while_jax_traces():
    options = {"shape": lambda x: x, "registry": mm.Registry()}
    double = mm.register_op("Double", ["x: float"], ["y: float"], kernel=lambda x: mnp.add(x, x), **options)
    assert jax.jit(lambda x: x + double(W) + mm.jit(double)(W))(X).tolist() == (X + 4 * W).tolist()
    assert jax.vmap(double)(X).tolist() == (2 * X).tolist()


def test_a_class_that_optree_knows():
    class Pair:
        def __init__(self, *parts):
            self.parts = parts

    flatten, unflatten = lambda pair: (pair.parts, None), lambda _, parts: Pair(*parts)
    optree.register_pytree_node(Pair, flatten, unflatten, namespace=optree.registry.__dict__["__GLOBAL_NAMESPACE"])
    assert mm.grad(lambda pair: pair.parts[0] * pair.parts[1])(Pair(2.0, 3.0)).parts == (3, 2)


def test_ops_and_mistakes_have_the_users_line():
    def loss(x, w):
        return mnp.sin(x) @ w

    line = loss.__code__.co_firstlineno + 1
    (cosine,) = (x for x in mm.trace(mm.grad(loss), X, W).instructions if x.op.name == "cosine")
    assert cosine.location[:2] == (__file__, line)
    with pytest.raises(mm.Error, match="dot_general") as caught:
        mm.grad(loss)(X, M)
    assert caught.value.location[:2] == (__file__, line)
    with pytest.raises(mm.Error, match="scalar-output"):
        mm.grad(mnp.sin)(X)
    with pytest.raises(mm.Error, match="callable"):
        mm.grad(3)


def test_the_users_own_exception_passes_unchanged():
    def fails(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine") as caught:
        mm.grad(fails)(1.0)
    assert type(caught.value) is ValueError


@pytest.mark.slow
def test_jaxs_transformations_take_our_code():
    def function(x):
        return looped(mnp.zeros(3, x.dtype).at[:].add(mm.nn.identity(x)), mnp.asarray(W))

    for transformed in (jax.grad(function), jax.jit(jax.grad(mm.jit(function))), jax.jit(mm.grad(function))):
        assert isinstance(found := transformed(X), jax.Array)
        assert found.tolist() == (W**3).tolist()
    assert type(mnp.zeros(3)) is np.ndarray


def test_jax_still_refuses_our_tracers_in_a_plain_trace():
    mm.grad(mnp.sin)(1.0)
    for function in (jax.numpy.sin, jax.jit(lambda x: x), lambda x: jax.lax.add(x, x)):
        with pytest.raises(mm.Error):
            mm.jit(function)(X)


def test_a_module_is_a_function():
    def function(x, scale):
        return (x.T @ x).T.reshape(-1) * scale, x

    written = mm.trace(function, M, np.float32(0))
    expected = function(M, 2)[0]
    unknown = mm.trace(function, mm.Shape.parse("f32[?,3]"), np.float32(0))
    for module in (written, mm.optimize(written), unknown):
        check(lambda x, module=module: module(x, 2.0)[0], expected, M)
    check(mm.vmap(lambda x: written(x, 2.0)[0]), expected[None], M[None])
    with pytest.raises(mm.Error, match=r"takes \(f32\[2,3\], f32\[\]\), not \(f32\[3\]"):
        mm.trace(written, X, 2.0)


def test_under_jax_lax_wants_a_scalar_in_the_arrays_type():
    with pytest.raises(mm.Error, match="same dtypes") as caught:
        mm.grad(lambda y: lax.mul(y, 2.0).sum())(X)
    assert caught.value.location.file == __file__
