"""The names that come from JAX: they can be found, and give JAX's results at once and in a trace."""

import array
import importlib
import inspect
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jax.bridge import internals

X = np.array([0.5, -1.25, 3.0, 2.0], np.float32)
A = np.array([[4.0, 1.0], [1.5, 3.0]])
KEY = np.array([0, 7], np.uint32)


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert type(found) is np.ndarray
        rtol = 1e-5 if found.dtype in (np.float32, np.complex64) else 1e-11
        np.testing.assert_allclose(found, np.asarray(expected), rtol=rtol, strict=True)


@pytest.mark.parametrize(
    "path",
    ["numpy", "numpy.linalg", "numpy.fft", "lax", "lax.linalg", "nn", "nn.initializers", "random", "scipy.special"],
)
def test_every_name_of_jax_is_there(path):
    ours, theirs = importlib.import_module(f"minormajor.{path}"), importlib.import_module(f"jax.{path}")
    names = {name for name in dir(theirs) if not name.startswith("_")}
    assert names <= set(dir(ours))
    assert all(hasattr(ours, name) for name in names)


def test_imports_of_every_form():
    import minormajor.scipy.sparse.linalg
    from minormajor import random
    from minormajor.numpy.linalg import solve
    from minormajor.scipy.stats import norm

    assert random is mm.random and solve is mnp.linalg.solve and norm is mm.scipy.stats.norm
    assert callable(minormajor.scipy.sparse.linalg.cg) and callable(mm.scipy.optimize.minimize)
    assert pickle.loads(pickle.dumps(solve)) is solve
    assert inspect.signature(solve) == inspect.signature(jnp.linalg.solve)
    with pytest.raises(ModuleNotFoundError):
        import minormajor.scipy.nothing
    with pytest.raises(AttributeError, match=r"'minormajor\.numpy' has no attribute 'nothing'"):
        _ = mnp.nothing


def test_our_own_names_load_no_jax():
    script = """
from minormajor import *
from minormajor.numpy import *
from minormajor.lax import *
import sys, minormajor.random
assert minormajor.numpy.cross(ones(2), ones(2)) == 0 and "jax" not in sys.modules and "random" not in globals()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


CALLS = {
    "solve": (lambda xp, a: xp.numpy.linalg.solve(a, a[0]), A),
    "named tuple": (lambda xp, a: xp.numpy.linalg.slogdet(a), A),
    "static float": (lambda xp, a: xp.numpy.linalg.norm(a, ord=np.inf), A),
    "fft": (lambda xp, x: xp.numpy.fft.rfft(x), X),
    "static int": (lambda xp, x: xp.numpy.histogram(x, 3), X),
    "concrete array": (lambda xp, x: xp.numpy.delete(x, np.array([0, 2])), X),
    "weak": (lambda xp, x: xp.nn.leaky_relu(x, 0.5) * xp.nn.softplus(2.0).astype("f4"), X),
    "integers": (lambda xp, n: xp.nn.one_hot(n, 3), np.arange(3)),
    "random": (lambda xp, key: xp.random.normal(xp.random.fold_in(key, 3), (2,)), KEY),
    "factory": (lambda xp, key: xp.nn.initializers.uniform(0.5)(key, (2,)), KEY),
    "function": (lambda xp, a: xp.numpy.apply_along_axis(lambda row: xp.numpy.sum(row * a[0]), 1, a), A),
    "vectorize": (lambda xp, x: xp.numpy.vectorize(lambda y: xp.numpy.sin(y) + x[0])(x), X),
    "indexer": (lambda xp, x: xp.numpy.r_[x, 1:3], X),
    "ufunc": (lambda xp, x: xp.numpy.add.accumulate(x), X),
    "method": (lambda xp, x: xp.numpy.asarray(x).argpartition(1)[:1].astype("i4"), X),
    "class": (lambda xp, x: xp.scipy.stats.gaussian_kde(x).logpdf(x), X),
    "weights": (lambda xp, x: xp.numpy.quantile(x, 0.5, weights=abs(x), method="inverted_cdf"), A),
    "pad": (lambda xp, x: xp.numpy.pad(x, 1, lambda row, widths, axis, kwargs: row.at[0].set(x[2])), X),
    "keyword": (lambda xp, x: xp.numpy.zeros_like(x, device=None), X),
}


QUICK = {"solve", "weak", "function", "factory", "keyword"}


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CALLS])
def test_a_call_gives_jaxs_result(name):
    function, argument = CALLS[name]
    with jax.enable_x64():
        expected = jax.jit(lambda x: function(jax, x))(argument)
    assert_same(mm.jit(lambda x: function(mm, x))(argument), expected)
    assert_same(function(mm, argument), expected)


def test_a_weak_result_stays_weak_in_a_trace():
    assert mm.jit(lambda x: x * mm.nn.relu(2.0))(X).dtype == np.float32


def test_keys_are_plain_arrays_with_jaxs_bits():
    assert_same(mm.random.key(7), KEY)
    assert_same(mm.random.split(mm.random.PRNGKey(7)), jax.random.split(KEY))
    assert_same(mm.random.split(jax.random.key(7)), jax.random.split(KEY))


def test_sizes_that_depend_on_values():
    assert_same(mnp.unique(np.array([3, 1, 3])), np.array([1, 3]))
    assert mm.jit(lambda x: x[mnp.unique(np.array([3, 1, 3]))])(X).tolist() == [-1.25, 2]
    with pytest.raises(mm.Error, match="size") as caught:
        mm.jit(lambda x: mnp.unique(x))(X)
    assert caught.value.location.file == __file__


def test_subnormals_are_kept():
    assert mm.nn.relu(np.float32(1e-45)) == np.float32(1e-45) != 0


def test_each_use_has_its_own_line():
    def twice(x):
        x = mm.nn.softplus(x)
        return mm.nn.softplus(x)

    with mm.metadata(file="model.py"):
        assert {node.location.file for node in mm.trace(twice, X[:1]).instructions} == {"model.py"}
    first = twice.__code__.co_firstlineno
    nodes = [node for node in mm.trace(twice, X[:1]).instructions if node.op.name != "parameter"]
    assert {node.location[:2] for node in nodes} == {(__file__, first + 1), (__file__, first + 2)}


def test_repeated_calls_are_traced_once(monkeypatch):
    def step(n):
        key = mm.random.fold_in(KEY, n)
        return mm.random.uniform(key, (2,), minval=n / 8) + mm.nn.initializers.uniform(0.5)(key, (2,))

    first = step(1)
    monkeypatch.setattr(internals, "lower", None)
    assert not np.array_equal(step(2), first)
    assert np.array_equal(step(1), first)


def test_results_are_new_arrays():
    mnp.hanning(3)[:] = 5
    assert mnp.hanning(3).tolist() == [0, 1, 0]
    assert not np.shares_memory(mm.nn.identity(X), X)


def test_jaxs_complaints_are_ours():
    with pytest.raises(mm.Error, match="inv") as caught:
        mnp.linalg.inv(X)
    assert caught.value.location.file == __file__ and isinstance(caught.value, ValueError)
    with pytest.raises(mm.Error, match="partial shape"):
        mm.trace(mm.nn.relu, mm.Shape.parse("f32[*]"))


def test_functions_that_give_no_array_or_read_one(tmp_path):
    assert lax.broadcast_shapes((2, 1), (3,)) == (2, 3) and mnp.can_cast(mnp.int8, mnp.float32) is True
    mnp.save(tmp_path / "a.npy", A)
    assert_same(mnp.load(tmp_path / "a.npy"), A)
    assert_same(mnp.frombuffer(A.tobytes()), A.ravel())


def test_what_numpy_takes_too():
    u, v = np.array([1.0, 2.0]), np.array([3.0, 5.0, 7.0])
    assert mnp.cross(u, v[:2]) == -1 and mnp.cross(u, v).tolist() == [14, -7, -1]
    assert [mnp.argwhere(x).shape for x in (0, np.float32(2))] == [(0, 0), (1, 0)]
    assert_same(mnp.array(array.array("i", [2, 3])), np.array([2, 3], np.int32))
