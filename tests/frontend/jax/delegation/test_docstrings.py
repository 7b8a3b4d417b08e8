"""The examples in the docstrings of the installed jax.numpy give the same on `mnp`. Run this file to try them all."""

import ast
import contextlib
import doctest
import io
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm
from minormajor import numpy as mnp

SAMPLE_STEP = 25
# `copy`'s example donates an array, which JAX cannot delete if it is NumPy's. `tri` has the default type of JAX 0.10.
KNOWN_TO_DIFFER = {"copy", "tri"}


def documented():
    for prefix, module in {"": jnp, "linalg.": jnp.linalg, "fft.": jnp.fft}.items():
        for name in dir(module):
            value = getattr(module, name)
            if name[0] != "_" and ">>>" in (value.__doc__ or "") and value is not getattr(np, name, None):
                yield prefix + name, value.__doc__


def run(source, names):
    """What an example gives, prints and assigns."""
    before, printed = dict(names), []
    names["print"] = lambda *values, **_: printed.extend(x for x in values if not isinstance(x, str))
    tree = ast.parse(source)
    with contextlib.redirect_stdout(io.StringIO()):
        if tree.body and isinstance(tree.body[0], ast.Expr):
            return [eval(source, names), printed]
        exec(source, names)
    return [{name: x for name, x in names.items() if before.get(name) is not x and name[0] != "_"}, printed]


def compare(ours, theirs):
    ours, theirs = ([x for x in jax.tree.leaves(tree) if not callable(x)] for tree in (ours, theirs))
    assert len(ours) == len(theirs)
    for found, expected in zip(ours, theirs):
        if isinstance(expected, bool | int | float | np.dtype):
            np.testing.assert_equal(found, expected)
        elif isinstance(expected, jax.Array) and not jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
            found, expected = np.asarray(found), np.asarray(expected)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (found, expected)
            if jnp.issubdtype(expected.dtype, jnp.inexact):
                tolerance = 100 * float(jnp.finfo(expected.dtype).eps)
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1).astype(float)
                found, expected = found.astype(complex), expected.astype(complex)
                np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(found, expected)


def with_at(source):
    """An eager result is a NumPy array, which has no `.at`: such an example gets JAX's array for it."""

    class Wrapping(ast.NodeTransformer):
        def visit_Attribute(self, node):
            self.generic_visit(node)
            if node.attr == "at":
                node.value = ast.Call(ast.Name("_indexable"), [node.value], [])
            return node

    return ast.unparse(Wrapping().visit(ast.parse(source)))


def differences(docstring):
    """An example that JAX refuses is left out. After one that differs, the rest would only repeat it."""
    theirs, ours = {"jnp": jnp, "lax": jax.lax}, {"jnp": mnp, "lax": mm.lax}
    for names in (theirs, ours):
        names.update(jax=jax, np=np, _indexable=lambda x: x if callable(x) else jnp.asarray(x))
    for example in doctest.DocTestParser().get_examples(docstring):
        if example.source.endswith("numpy as jnp\n"):
            continue
        with warnings.catch_warnings(action="ignore"), jax.enable_x64():
            try:
                expected = run(example.source, theirs)
            except Exception:
                continue
            try:
                compare(run(with_at(example.source), ours), expected)
            except Exception as error:
                return [f"{example.source}{type(error).__name__}: {str(error)[:400]}"]
    return []


@pytest.mark.slow
def test_a_sample_of_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = list(documented())[::SAMPLE_STEP]
    assert len(sample) > 10
    assert not {name: found for name, text in sample if name not in KNOWN_TO_DIFFER and (found := differences(text))}


if __name__ == "__main__":
    chosen = [(name, text) for name, text in documented() if name in sys.argv[1:] or not sys.argv[1:]]
    for name, text in chosen:
        for found in differences(text):
            print(f"## {name}\n{found}", flush=True)
    print(len(chosen), "docstrings")
